//! `cancel`, time limits and `scope`.

mod common;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use common::samples::until_cancelled;
use common::{Cluster, Gate, Scratch, Tally, assert_fails, is_alive, local, until};
use dista::{Client, ErrorKind, ObjectRef, Runtime};

const LIMIT: Duration = Duration::from_millis(100);

#[dista::task]
fn mark(tally: Tally) -> usize {
    tally.mark()
}

#[dista::task]
fn echo(x: usize) -> usize {
    x
}

#[dista::task]
fn gated(gate: Gate) -> usize {
    gate.pass();
    1
}

#[dista::task]
fn gated_parts(gate: Gate) -> Vec<usize> {
    gate.pass();
    vec![1, 2, 3]
}

#[dista::task]
fn never_return(started: Tally) {
    started.mark();
    loop {
        std::thread::park();
    }
}

#[dista::task]
fn large() -> Vec<u8> {
    vec![7; 1 << 20]
}

struct Steps(usize);

#[dista::actor]
impl Steps {
    fn new() -> Self {
        Self(0)
    }

    fn step(&mut self) -> usize {
        self.0 += 1;
        self.0
    }

    fn gated_step(&mut self, client: &Client, gate: Gate) -> usize {
        gate.pass();
        self.0 += usize::from(!client.is_cancelled());
        self.0
    }
}

/// Waits until the worker has given back what was cancelled.
fn await_empty_queue(rt: &Runtime) {
    until("nothing is ready", || rt.stats().unwrap().tasks_ready == 0);
}

#[test]
fn cancelled_work_that_has_not_started_never_does() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (gate, ran) = (scratch.gate("gate"), scratch.tally("ran"));
    let first = gated::remote(&rt, &gate);
    gate.await_arrival(1);
    // One of these is sent ahead, and the others stay at the head.
    let queued: Vec<_> = (0..5).map(|_| mark::remote(&rt, &ran)).collect();
    let dependant = echo::remote(&rt, &queued[0]);
    rt.cancel(&queued);
    queued
        .iter()
        .for_each(|result| assert_fails(rt.get(result), ErrorKind::Cancelled, "cancelled"));
    assert_fails(rt.get(&dependant), ErrorKind::Cancelled, "input failed: ");
    await_empty_queue(&rt);
    gate.open();
    assert_eq!(
        rt.get_all(&[first, mark::remote(&rt, &ran)]),
        Ok(vec![1, 1])
    );
}

#[test]
fn running_work_sees_that_it_is_cancelled() {
    let (rt, scratch) = (local(1), Scratch::new());
    let ended = scratch.gate("ended");
    let result = until_cancelled::remote(&rt, &ended);
    let pid = ended.await_arrival(1);
    assert!(!rt.is_cancelled() && !ended.is_open());
    rt.cancel(&result);
    assert_fails(
        rt.get(&result),
        ErrorKind::Cancelled,
        "until_cancelled: cancelled",
    );
    assert_eq!(rt.get(&echo::remote(&rt, 5)), Ok(5));
    assert!(ended.is_open() && is_alive(pid));
}

#[test]
fn cancelling_one_part_cancels_its_call_and_a_finished_call_stays() {
    let (rt, scratch) = (local(1), Scratch::new());
    let finished = echo::remote(&rt, 5);
    rt.check(&finished).unwrap();
    let parts = gated_parts::remote_many(&rt, scratch.gate("gate"), 3);
    rt.cancel(&[&finished, &parts[2]]);
    parts
        .iter()
        .for_each(|part| assert_fails(rt.get(part), ErrorKind::Cancelled, "cancelled"));
    assert_eq!(rt.get(&finished), Ok(5));
}

#[test]
fn cancelling_the_start_of_a_long_chain_fails_all_of_it() {
    let (rt, scratch) = (local(1), Scratch::new());
    let start = gated::remote(&rt, scratch.gate("gate"));
    let end = (0..50_000).fold(start.clone(), |link, _| echo::remote(&rt, link));
    rt.cancel(&start);
    let error = rt.get(&end).unwrap_err();
    assert_eq!(
        error.to_string(),
        "cancelling::echo: input failed: cancelling::gated: cancelled"
    );
}

#[test]
fn a_time_limit_fails_the_ref_and_tells_the_task() {
    let scratch = Scratch::new();
    let by_default = Runtime::builder()
        .workers(1)
        .task_timeout(LIMIT)
        .start()
        .unwrap();
    let plain = local(1);
    for (name, client) in [
        ("default", by_default.clone()),
        ("option", plain.with_timeout(LIMIT)),
    ] {
        let ended = scratch.gate(name);
        assert_fails(
            client.get(&until_cancelled::remote(&client, &ended)),
            ErrorKind::TimedOut,
            "timed out after 100ms",
        );
        until("the task ends", || ended.is_open());
        assert_eq!(ended.arrivals.count(), 1);
    }
}

#[test]
fn a_time_limit_counts_from_the_tasks_start() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (gate, limit) = (scratch.gate("gate"), Duration::from_secs(1));
    let _first = gated::remote(&rt, &gate);
    gate.await_arrival(1);
    let limited = echo::remote(&rt.with_timeout(limit), 5);
    assert_fails(
        rt.get_timeout(&limited, limit * 3 / 2),
        ErrorKind::TimedOut,
        "waiting for",
    );
    gate.open();
    assert_eq!(rt.get(&limited), Ok(5));
}

/// Leaves a stored result and a stuck task on the only worker. Returns the result and the process.
fn get_stuck(rt: &Runtime, scratch: &Scratch) -> (ObjectRef<Vec<u8>>, u32) {
    let (stored, started) = (large::remote(rt), scratch.tally("stuck"));
    rt.check(&stored).unwrap();
    assert_fails(
        rt.get(&never_return::remote(&rt.with_timeout(LIMIT), &started)),
        ErrorKind::TimedOut,
        "timed out",
    );
    assert_eq!(rt.get(&echo::remote(rt, 5)), Ok(5), "the slot comes back");
    (stored, started.pids()[0])
}

#[test]
fn a_local_worker_with_a_stuck_task_is_replaced_and_its_results_survive() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (stored, pid) = get_stuck(&rt, &scratch);
    until("the worker is replaced", || {
        !is_alive(pid) && rt.stats().unwrap().workers.len() == 1
    });
    assert_eq!(rt.get(&stored), Ok(large()));
}

#[test]
fn a_cluster_worker_with_a_stuck_task_starts_afresh_once_it_has_a_peer() {
    let cluster = Cluster::start();
    let (worker, rt) = (cluster.worker(), cluster.driver());
    let (stored, pid) = get_stuck(&rt, &cluster.scratch);
    assert!(!worker.stderr().contains("afresh"));

    let _peer = cluster.worker();
    until("it starts afresh", || {
        worker.stderr().contains("starting afresh")
    });
    let has_rejoined =
        |joined: &dista::WorkerStats| joined.pid == u64::from(pid) && !joined.draining;
    until("it rejoins", || {
        cluster.stats().workers.iter().any(has_rejoined)
    });
    assert_eq!(
        (rt.get(&stored), cluster.stats().tasks_retried),
        (Ok(large()), 0)
    );
}

#[test]
fn cancelling_or_timing_out_a_started_method_fails_only_its_ref() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (steps, gates) = (
        StepsHandle::new(&rt),
        [scratch.gate("a"), scratch.gate("b")],
    );
    let cancelled = steps.gated_step(&rt, &gates[0]);
    gates[0].await_arrival(1);
    rt.cancel(&cancelled);
    assert_fails(rt.get(&cancelled), ErrorKind::Cancelled, "cancelled");
    gates[0].open();

    let overdue = steps.gated_step(&rt.with_timeout(LIMIT), &gates[1]);
    assert_fails(rt.get(&overdue), ErrorKind::TimedOut, "timed out");
    gates[1].open();
    assert_eq!(rt.get(&steps.step(&rt)), Ok(3));
}

#[test]
fn a_cancelled_method_that_has_not_started_never_does() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (steps, gate) = (StepsHandle::new(&rt), scratch.gate("gate"));
    let _first = steps.gated_step(&rt, &gate);
    gate.await_arrival(1);
    // The second is not sent while the first two are in flight.
    let queued = [steps.step(&rt), steps.step(&rt)];
    rt.cancel(&queued[1]);
    assert_fails(rt.get(&queued[1]), ErrorKind::Cancelled, "cancelled");
    gate.open();
    assert_eq!(rt.get(&steps.step(&rt)), Ok(3));
}

#[test]
fn a_scope_leaves_no_work_and_no_actor_behind() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (ended, ran) = (scratch.gate("ended"), scratch.tally("ran"));
    let outsider = StepsHandle::new(&rt);
    let (finished, running, steps) = rt.scope(|client| {
        let (finished, steps) = (
            echo::remote(client, 5),
            StepsHandle::new(&client.with_retries(1)),
        );
        client
            .get_all(&[finished.clone(), steps.step(client), outsider.step(client)])
            .unwrap();
        let running = until_cancelled::remote(client, &ended);
        ended.await_arrival(1);
        (0..100).for_each(|_| drop(mark::remote(client, &ran)));
        (finished, running, steps)
    });
    assert_eq!(rt.get(&finished), Ok(5));
    assert_fails(rt.get(&running), ErrorKind::Cancelled, "cancelled");
    assert_fails(rt.get(&steps.step(&rt)), ErrorKind::ActorDied, "was killed");
    assert_eq!(rt.get(&outsider.step(&rt)), Ok(2));
    until("only the outsider's worker is extra", || {
        rt.stats().unwrap().workers.len() == 2
    });
    assert_eq!(rt.get(&mark::remote(&rt, &ran)), Ok(1));
}

#[test]
fn a_scope_ends_its_work_when_its_closure_panics() {
    let (rt, scratch) = (local(1), Scratch::new());
    let ended = scratch.gate("ended");
    let attempt = |client: &Client| {
        until_cancelled::remote(client, &ended);
        ended.await_arrival(1);
        std::panic::resume_unwind(Box::new("a failed step"))
    };
    assert!(catch_unwind(AssertUnwindSafe(|| rt.scope(attempt))).is_err());
    until("the task ends", || ended.is_open());
}
