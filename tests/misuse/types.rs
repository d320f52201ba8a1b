use dista::ObjectRef;

struct Plain;

#[dista::task]
fn takes_plain(_x: Plain) {}

#[dista::task]
fn returns_plain() -> Plain {
    Plain
}

#[dista::task]
fn returns_plains() -> Vec<Plain> {
    Vec::new()
}

#[derive(serde::Serialize)]
struct Job {
    input: ObjectRef<u8>,
}

type Outcome<T> = Result<T, String>;

#[dista::task]
fn aliased() -> Outcome<u8> {
    Ok(1)
}

#[dista::task]
fn fails_mutely() -> Result<u8, Plain> {
    Err(Plain)
}

#[dista::task]
fn square(x: i64) -> i64 {
    x * x
}

fn main() {
    let rt = dista::Runtime::start().unwrap();
    square::remote(&rt, "seven");
    square::remote(&rt, rt.put(&7u8));
    square::remote_many(&rt, 7, 2);
}
