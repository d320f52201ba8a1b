//! Functions that cannot fail, and functions that cannot return.

#![deny(warnings)]

mod common;

use std::convert::Infallible;

use common::{assert_fails, local};
use dista::ErrorKind;

#[dista::setup]
fn prepare() -> Result<(), Infallible> {
    Ok(())
}

#[dista::task]
fn parse(text: String) -> Result<String, Infallible> {
    text.parse()
}

#[dista::task]
fn digits(count: u8) -> Result<Vec<u8>, !> {
    Ok((0..count).collect())
}

#[dista::task]
fn give_up() -> ! {
    panic!("no way back")
}

#[dista::task]
fn serve() -> Result<!, String> {
    Err("the port is taken".into())
}

#[dista::task]
fn listen() -> Result<Infallible, String> {
    Err("the line is dead".into())
}

struct Counter(u8);

#[dista::actor]
impl Counter {
    fn new(start: u8) -> Result<Self, Infallible> {
        Ok(Self(start))
    }

    fn add(&mut self, amount: u8) -> Result<u8, !> {
        self.0 += amount;
        Ok(self.0)
    }

    fn run(&self) -> Result<!, String> {
        Err(format!("stopped at {}", self.0))
    }
}

#[test]
fn an_error_type_may_have_no_values() {
    let rt = local(1);
    assert_eq!(rt.get(&parse::remote(&rt, "a")).unwrap(), "a");
    assert_eq!(rt.get_all(&digits::remote_many(&rt, 2, 2)).unwrap(), [0, 1]);
    assert_eq!(rt.get(&CounterHandle::new(&rt, 1).add(&rt, 2)), Ok(3));
}

#[test]
fn a_function_that_never_returns_a_value_gives_its_failure() {
    let rt = local(1);
    let error = rt.get(&give_up::remote(&rt)).unwrap_err();
    assert!(error.to_string().contains("no way back"), "{error}");
    assert_fails(rt.get(&serve::remote(&rt)), ErrorKind::Task, "is taken");
    assert_fails(rt.get(&listen::remote(&rt)), ErrorKind::Task, "is dead");
    let run = CounterHandle::new(&rt, 1).run(&rt);
    assert_fails(rt.get(&run), ErrorKind::Task, "stopped at 1");
}
