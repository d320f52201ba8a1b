use std::sync::Arc;

use dista::{Client, ObjectRef};

#[dista::task]
fn borrows(_name: &str) {}

#[dista::task]
fn borrows_inside(_names: Vec<&str>) {}

#[dista::task]
fn lends<'a>() -> &'a str {
    ""
}

#[dista::task]
fn generic<T>(_x: T) {}

#[dista::task]
fn generic_unnamed(_x: impl Sized) {}

#[dista::task]
async fn asynchronous() {}

#[dista::task]
unsafe fn dangerous() {}

#[dista::task]
fn takes_ref(_x: ObjectRef<u8>) {}

#[dista::task]
fn returns_refs() -> dista::Result<Vec<ObjectRef<u8>>> {
    Ok(Vec::new())
}

#[dista::task]
fn shares_slice(_xs: Arc<[u8]>) {}

#[dista::task]
fn late_client(_x: u8, _client: &Client) {}

#[dista::task]
fn wide(_: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: u8, _: i8) {}

#[dista::task(retries = 3)]
fn with_options() {}

#[dista::task]
struct NoFunction;

#[dista::setup]
fn prepare(_x: u8) {}

// Using what was refused adds no errors.
fn main() {
    let rt = dista::Runtime::start().unwrap();
    rt.get(&borrows::remote(&rt, "x")).unwrap();
    generic::remote(&rt, 1);
    with_options::remote(&rt);
    borrows("x");
}
