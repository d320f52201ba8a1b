//! Roundabout ways of waiting for an actor, which the simulation meets too rarely to guard.

mod common;

use common::{Gate, PATIENCE, Scratch, assert_fails, local};
use dista::{Client, ErrorKind, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Adder(u64);

#[dista::actor]
impl Adder {
    fn new(base: u64) -> Self {
        Self(base)
    }

    fn add(&self, n: u64) -> u64 {
        self.0 + n
    }

    fn add_later(&self, gate: Gate, n: u64) -> u64 {
        gate.pass();
        self.add(n)
    }

    /// The second call to `other` needs nothing, but must follow the first, which needs `me`.
    fn queue_behind_itself(
        &self,
        client: &Client,
        me: AdderHandle,
        other: AdderHandle,
    ) -> Result<u64> {
        other.add(client, me.add(client, 1));
        client.get(&other.add(client, 2))
    }

    fn construct_from_itself(&self, client: &Client, me: AdderHandle) -> Result<u64> {
        client.get(&AdderHandle::new(client, me.add(client, 1)).add(client, 2))
    }
}

#[dista::task]
fn ask(client: &Client, gate: Gate, adder: AdderHandle) -> Result<u64> {
    gate.pass();
    client.get(&adder.add(client, 1))
}

#[test]
fn a_cycle_through_a_callers_order_is_a_deadlock() {
    let rt = local(1);
    let (first, second) = (AdderHandle::new(&rt, 0), AdderHandle::new(&rt, 0));
    let result = first.queue_behind_itself(&rt, first, second);
    assert_fails(
        rt.get_timeout(&result, PATIENCE),
        ErrorKind::Deadlock,
        "Adder",
    );
}

#[test]
fn a_cycle_through_a_constructors_input_is_a_deadlock() {
    let rt = local(1);
    let adder = AdderHandle::new(&rt, 0);
    let result = adder.construct_from_itself(&rt, adder);
    assert_fails(
        rt.get_timeout(&result, PATIENCE),
        ErrorKind::Deadlock,
        "Adder",
    );
}

#[test]
fn a_local_actor_starts_although_every_worker_has_a_task_that_waits_for_it() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (input, asking) = (scratch.gate("input"), scratch.gate("asking"));
    let source = AdderHandle::new(&rt, 0);
    let base = source.add_later(&rt, &input, 10);
    input.await_arrival(1);

    // While its constructor lacks an input, the worker that was forked for this actor takes tasks.
    let adder = AdderHandle::new(&rt, &base);
    let answers = [(); 2].map(|()| ask::remote(&rt, &asking, adder));
    asking.await_arrival(2);
    asking.open();
    input.open();
    for answer in &answers {
        assert_eq!(rt.get_timeout(answer, PATIENCE).unwrap(), 11);
    }
}
