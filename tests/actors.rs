//! Actors, while no process fails.

mod common;

use std::rc::Rc;
use std::time::Duration;

use common::*;
use dista::{Client, Error, ErrorKind, Result};
use nix::sys::signal::{Signal, raise};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Counter {
    total: i64,
}

#[dista::actor]
impl Counter {
    fn new(start: i64) -> Self {
        Counter { total: start }
    }

    fn parse(text: String) -> Result<Self, std::num::ParseIntError> {
        Ok(Self::new(text.parse().map(|start: i64| 100 / start)?))
    }

    fn following(client: &Client, other: CounterHandle) -> Result<Self> {
        client.get(&other.total(client)).map(Self::new)
    }

    fn crashing(runs: Tally) -> Self {
        runs.mark();
        raise(Signal::SIGKILL).unwrap();
        unreachable!()
    }

    fn add(&mut self, n: i64) -> i64 {
        self.total += n;
        self.total
    }

    fn add_all(&mut self, all: Vec<i64>) -> i64 {
        self.add(all.iter().sum())
    }

    fn total(&self) -> i64 {
        self.total
    }

    fn divide(&mut self, by: i64) -> Result<i64, String> {
        if by < 0 {
            return Err(format!("{by} is negative"));
        }
        self.total /= by;
        Ok(self.total)
    }

    fn add_after(&mut self, client: &Client, gate: Gate, n: i64) -> i64 {
        gate.pass();
        self.add(if client.is_cancelled() { 0 } else { n })
    }

    fn echo(&self, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }

    fn crash(&self, runs: Tally) {
        Self::crashing(runs);
    }

    fn ask(&self, client: &Client, gate: Gate, other: CounterHandle) -> Result<i64> {
        gate.pass();
        client.get(&other.total(client))
    }

    fn bump_by_task(&self, client: &Client, other: CounterHandle) -> Result<i64> {
        client.get(&bump::remote(client, other))
    }
}

#[dista::task]
fn bump(client: &Client, counter: CounterHandle) -> Result<i64> {
    client.get(&counter.add(client, 1))
}

#[dista::task]
fn after(gate: Gate, n: i64) -> Result<i64> {
    gate.pass();
    if n < 0 {
        Err(Error::codec("negative"))
    } else {
        Ok(n)
    }
}

#[dista::task]
fn pid() -> u32 {
    std::process::id()
}

#[test]
fn calls_run_in_order_and_tasks_share_the_handle() {
    let rt = local(2);
    let counter = CounterHandle::new(&rt.with_checkpoint_every(100), 0);
    let totals: Vec<_> = (0..1000).map(|_| counter.add(&rt, 5)).collect();
    assert_eq!(
        rt.get_all(&totals),
        Ok((1..=1000).map(|calls| 5 * calls).collect())
    );
    assert_eq!(rt.get(&bump::remote(&rt, counter)), Ok(5001));
    assert_fails(
        rt.get(&rt.checkpoint(counter)),
        ErrorKind::Config,
        "URI is not set",
    );
    assert_eq!(rt.get(&counter.total(&rt)), Ok(5001));
}

#[test]
fn constructors_and_methods_take_refs_clients_and_large_values() {
    let rt = local(1);
    let first = CounterHandle::new(&rt, rt.put(&7));
    let second = CounterHandle::following(&rt, first);
    let totals = [first.total(&rt), second.total(&rt)];
    assert_eq!(rt.get(&second.add_all(&rt, &totals)), Ok(21));
    let bytes: Vec<u8> = (0..1 << 20).map(|index: u32| index as u8).collect();
    let echoed = second.echo(&rt, first.echo(&rt, &bytes));
    assert!(rt.location(&echoed).unwrap().is_some());
    // The spare workers go, and hand over what they hold.
    rt.kill(first);
    rt.kill(second);
    until("one worker is left", || {
        rt.stats().unwrap().workers.len() == 1
    });
    assert!(rt.get(&echoed).unwrap() == bytes);
}

#[test]
fn a_call_that_waits_for_an_input_keeps_its_place_and_holds_up_no_other_caller() {
    let (rt, scratch) = (local(2), Scratch::new());
    let (counter, gate) = (CounterHandle::new(&rt, 0), scratch.gate("input"));
    let calls = [
        counter.add(&rt, after::remote(&rt, &gate, 100)),
        counter.add(&rt, 10),
    ];
    assert_eq!(rt.get(&bump::remote(&rt, counter)), Ok(1));
    gate.open();
    assert_eq!(rt.get_all(&calls), Ok(vec![101, 111]));
}

#[test]
fn a_call_that_fails_does_not_end_the_actor() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (counter, gate) = (CounterHandle::new(&rt, 12), scratch.gate("input"));
    assert_fails(
        rt.get(&counter.divide(&rt, -1)),
        ErrorKind::Task,
        "-1 is negative",
    );
    assert_fails(
        rt.get(&counter.divide(&rt, 0)),
        ErrorKind::Panicked,
        "tests/actors.rs",
    );
    let (starved, next) = (
        counter.add(&rt, after::remote(&rt, &gate, -1)),
        counter.divide(&rt, 2),
    );
    gate.open();
    assert_fails(rt.get(&starved), ErrorKind::Codec, "input failed: ");
    assert_eq!(rt.get(&next), Ok(6));
}

/// Its state is not even `Send`.
struct Front {
    counter: Rc<CounterHandle>,
}

#[dista::actor]
impl Front {
    fn new(client: &Client) -> Self {
        Self {
            counter: CounterHandle::new(client, 40).into(),
        }
    }

    fn add(&self, client: &Client, n: i64) -> Result<i64> {
        client.get(&self.counter.add(client, n))
    }

    fn counter(&self) -> CounterHandle {
        *self.counter
    }
}

#[dista::task]
fn make_counter(client: &Client) -> CounterHandle {
    CounterHandle::new(client, 3)
}

#[test]
fn actors_and_tasks_make_actors_that_outlive_them() {
    let rt = local(1);
    let front = FrontHandle::new(&rt);
    assert_eq!(rt.get(&front.add(&rt, 2)), Ok(42));
    let counter = rt.get(&front.counter(&rt)).unwrap();
    rt.kill(front);
    assert_fails(
        rt.get(&front.add(&rt, 1)),
        ErrorKind::ActorDied,
        "was killed",
    );
    let text = serde_json::to_string(&counter).unwrap();
    assert_eq!(
        rt.get(
            &serde_json::from_str::<CounterHandle>(&text)
                .unwrap()
                .total(&rt)
        ),
        Ok(42)
    );
    assert_eq!(rt.get(&bump::remote(&rt, make_counter::remote(&rt))), Ok(4));
}

#[test]
fn calls_made_before_kill_still_run() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (counter, gate) = (CounterHandle::new(&rt, 0), scratch.gate("input"));
    let before = [
        counter.add(&rt, 1),
        counter.add(&rt, after::remote(&rt, &gate, 2)),
    ];
    rt.kill(counter);
    assert_fails(
        rt.get(&counter.add(&rt, 4)),
        ErrorKind::ActorDied,
        "was killed",
    );
    gate.open();
    assert_eq!(rt.get_all(&before), Ok(vec![1, 3]));
    rt.kill(counter);
    assert_fails(
        rt.get(&bump::remote(&rt, counter)),
        ErrorKind::ActorDied,
        "was killed",
    );
}

#[test]
fn local_mode_forks_a_worker_for_each_actor() {
    let (rt, scratch) = (local(2), Scratch::new());
    let counters = [0, 1, 2].map(|start| CounterHandle::new(&rt, start));
    let hosts = rt
        .get_all(&counters.map(|counter| counter.pid(&rt)))
        .unwrap();
    let gate = scratch.gate("tasks");
    let _both = [1, 2].map(|n| after::remote(&rt, &gate, n));
    gate.await_arrival(2);
    gate.open();
    let pids: std::collections::HashSet<_> =
        hosts.into_iter().chain(gate.arrivals.pids()).collect();
    assert_eq!(pids.len(), 5);
}

#[test]
fn local_mode_has_a_limit_on_actors() {
    let (rt, scratch) = (local(1), Scratch::new());
    let counters: Vec<_> = (0..257)
        .map(|start| CounterHandle::new(&rt, start))
        .collect();
    assert_fails(
        rt.get(&counters[256].total(&rt)),
        ErrorKind::Limit,
        "at most 256 actors",
    );
    let totals: Vec<_> = counters[..256]
        .iter()
        .map(|counter| counter.total(&rt))
        .collect();
    assert_eq!(rt.get_all(&totals), Ok((0..256).collect()));
    let gate = scratch.gate("open");
    gate.open();
    rt.kill(counters[0]);
    assert_eq!(rt.get(&after::remote(&rt, gate, 1)), Ok(1));
    assert_eq!(rt.get(&CounterHandle::new(&rt, 9).total(&rt)), Ok(9));
}

#[test]
fn on_a_cluster_an_actor_takes_a_whole_worker_and_waits_for_one() {
    let cluster = Cluster::with(&[("DISTA_WORKER_SLOTS", "2")]);
    let (worker, rt) = (cluster.worker(), cluster.driver());
    let first = CounterHandle::new(&rt, 0);
    assert_eq!(rt.get(&first.pid(&rt)), Ok(worker.pid()));
    let second = CounterHandle::new(&rt, 0);
    let (task, call) = (pid::remote(&rt), second.pid(&rt));
    let stats = rt.stats().unwrap();
    assert_eq!((stats.actors_waiting, stats.tasks_running), (1, 0));
    assert_eq!(
        format!("CounterHandle({})", stats.workers[0].actor),
        format!("{first:?}")
    );
    rt.kill(first);
    assert_eq!(rt.get(&call), Ok(worker.pid()));
    assert!(!rt.ready(&task));
    rt.kill(second);
    assert_eq!(rt.get(&task), Ok(worker.pid()));
}

#[test]
fn an_actor_goes_with_its_driver_even_in_the_middle_of_a_call() {
    let cluster = Cluster::watched(&[]);
    let (_worker, owner, other) = (cluster.worker(), cluster.driver(), cluster.driver());
    let (counter, gate) = (CounterHandle::new(&owner, 0), cluster.scratch.gate("never"));
    counter.add_after(&owner, &gate, 1);
    gate.await_arrival(1);
    let call = counter.total(&other);
    drop(owner);
    assert_fails(
        other.get(&call),
        ErrorKind::ActorDied,
        "its driver has left",
    );
    drop(call);
    cluster.await_emptiness();
    assert_eq!(
        other.get(&CounterHandle::new(&other, 5).total(&other)),
        Ok(5)
    );
}

#[test]
fn cancelling_or_timing_out_a_started_call_fails_only_its_ref() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (counter, gate) = (CounterHandle::new(&rt, 0), scratch.gate("cancelled"));
    let (started, unstarted) = (counter.add_after(&rt, &gate, 1), counter.add(&rt, 10));
    gate.await_arrival(1);
    rt.cancel(&started);
    assert_fails(rt.get(&started), ErrorKind::Cancelled, "cancelled");
    gate.open();
    assert_eq!(rt.get(&unstarted), Ok(11));

    let gate = scratch.gate("overdue");
    let overdue = counter.add_after(&rt.with_timeout(Duration::from_millis(20)), &gate, 100);
    assert_fails(rt.get(&overdue), ErrorKind::TimedOut, "timed out");
    gate.open();
    assert_eq!(rt.get(&counter.total(&rt)), Ok(111));
}

#[test]
fn a_call_that_is_cancelled_before_it_can_start_never_runs() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (counter, gate) = (CounterHandle::new(&rt, 0), scratch.gate("input"));
    let (blocked, next) = (
        counter.add(&rt, after::remote(&rt, &gate, 100)),
        counter.add(&rt, 1),
    );
    rt.cancel(&blocked);
    assert_eq!(rt.get(&next), Ok(1));
    gate.open();
}

#[test]
fn a_constructor_that_fails_fails_every_call_and_frees_the_worker() {
    let cluster = Cluster::start();
    let (worker, rt) = (cluster.worker(), cluster.driver());
    for (text, cause) in [("x", "invalid digit"), ("0", "divide by zero")] {
        let counter = CounterHandle::parse(&rt, text);
        for text in ["actor failed to start: ", cause] {
            assert_fails(rt.get(&counter.total(&rt)), ErrorKind::ActorDied, text);
        }
        assert_eq!(rt.get(&pid::remote(&rt)), Ok(worker.pid()));
    }
}

#[test]
fn an_actor_that_always_crashes_its_worker_ends_after_its_retries() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (client, runs) = (rt.with_retries(2), scratch.tally("constructor"));
    let call = CounterHandle::crashing(&client, &runs).total(&rt);
    for text in ["actor failed to start: ", "SIGKILL", "3 attempts"] {
        assert_fails(rt.get(&call), ErrorKind::ActorDied, text);
    }
    assert_eq!(runs.count(), 3);

    let (counter, runs) = (CounterHandle::new(&client, 0), scratch.tally("method"));
    let calls = (
        counter.add(&rt, 1),
        counter.crash(&rt, &runs),
        counter.add(&rt, 1),
    );
    assert_fails(rt.get(&calls.1), ErrorKind::ActorDied, "SIGKILL");
    assert_fails(rt.get(&calls.2), ErrorKind::ActorDied, "3 attempts");
    assert_eq!(rt.get(&calls.0), Ok(1));
    assert!((3..=6).contains(&runs.count()));
    rt.get(&pid::remote(&rt)).unwrap();
    until("one worker is left", || {
        rt.stats().unwrap().workers.len() == 1
    });
}

#[test]
fn an_actor_that_waits_for_itself_is_a_deadlock() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (counter, gate) = (CounterHandle::new(&rt, 1), scratch.gate("open"));
    gate.open();
    assert_fails(
        rt.get(&counter.ask(&rt, gate, counter)),
        ErrorKind::Deadlock,
        "Counter",
    );
    assert_fails(
        rt.get(&counter.bump_by_task(&rt, counter)),
        ErrorKind::Deadlock,
        "for itself",
    );
    assert!(rt.get(&counter.total(&rt)).is_ok());
}

#[test]
fn actors_that_wait_for_each_other_are_a_deadlock_that_names_them() {
    for size in [2, 3] {
        let (rt, scratch) = (local(1), Scratch::new());
        let ring: Vec<_> = (0..size).map(|_| CounterHandle::new(&rt, 7)).collect();
        let gate = scratch.gate("gate");
        let ask = |at: usize| ring[at].ask(&rt, &gate, ring[(at + 1) % size]);
        let calls: Vec<_> = (0..size).map(ask).collect();
        gate.await_arrival(size);
        gate.open();
        let error = rt.get_all(&calls).unwrap_err();
        for counter in ring {
            let name = format!("Counter {}", serde_json::to_string(&counter).unwrap());
            assert_fails::<()>(Err(error.clone()), ErrorKind::Deadlock, &name);
            assert_eq!(rt.get(&counter.total(&rt)), Ok(7));
        }
    }
}
