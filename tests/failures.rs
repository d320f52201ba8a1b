//! Workers, heads and drivers that die or freeze.

mod common;

use std::time::{Duration, Instant};
use std::{env, thread};

use common::*;
use dista::{ErrorKind, Result, Runtime};
use nix::sys::signal::{Signal, raise};

const LARGE: usize = 200_000;
/// Twice the short keepalive.
const LONG_SILENCE: Duration = Duration::from_secs(2);

#[dista::task]
fn double(x: u64) -> u64 {
    2 * x
}

#[dista::task]
fn large(byte: u8) -> Vec<u8> {
    vec![byte; LARGE]
}

#[dista::task]
fn length(bytes: Vec<u8>) -> usize {
    bytes.len()
}

#[dista::task]
fn pid_after(gate: Gate) -> u32 {
    gate.pass();
    std::process::id()
}

#[dista::task]
fn crash(runs: Tally, times: usize) -> usize {
    let run = runs.mark();
    if run <= times {
        raise(Signal::SIGKILL).unwrap();
    }
    run
}

#[dista::task]
fn double_unless_poisoned(x: u64, poison: Option<Tally>) -> u64 {
    poison.map(|runs| crash(runs, usize::MAX));
    2 * x
}

#[test]
fn a_task_runs_at_most_once_more_than_its_retries() {
    let (rt, scratch) = (local(2), Scratch::new());
    for (retries, attempts) in [(0, "(1 attempt)"), (1, "(2 attempts)"), (5, "(6 attempts)")] {
        let runs = scratch.tally(attempts);
        let result = crash::remote(&rt.with_retries(retries), &runs, usize::MAX);
        for text in [
            "crash",
            "worker lost while running this task",
            attempts,
            "SIGKILL",
        ] {
            assert_fails(rt.get(&result), ErrorKind::WorkerDied, text);
        }
        assert_eq!(runs.count(), retries as usize + 1);
    }
    let stats = rt.stats().unwrap();
    assert_eq!((stats.tasks_failed, stats.tasks_retried), (3, 6));
}

#[dista::task]
fn raise_by_number(signal: i32) {
    // SAFETY: this signal has no handler, so it only ends the process.
    unsafe { nix::libc::raise(signal) };
}

#[test]
fn a_death_by_a_signal_without_a_name_is_reported_too() {
    let (rt, signal) = (local(1), nix::libc::SIGRTMAX());
    let result = raise_by_number::remote(&rt.with_retries(0), signal);
    assert_fails(
        rt.get(&result),
        ErrorKind::WorkerDied,
        &format!("killed by signal {signal}"),
    );
    assert_eq!(rt.get(&double::remote(&rt, 2)), Ok(4));
}

#[test]
fn a_task_may_succeed_on_its_last_attempt() {
    let (rt, scratch) = (local(1), Scratch::new());
    assert_eq!(
        rt.get(&crash::remote(&rt, scratch.tally("three"), 3)),
        Ok(4)
    );
    let doomed = crash::remote(&rt, scratch.tally("four"), 4);
    assert_fails(rt.get(&doomed), ErrorKind::WorkerDied, "4 attempts");
}

#[test]
fn one_deadly_task_among_ten_thousand_fails_alone() {
    for (slots, retries) in [(1, 3), (3, 1)] {
        let rt = Runtime::builder()
            .workers(2)
            .worker_slots(slots)
            .start()
            .unwrap();
        let (client, scratch) = (rt.with_retries(retries), Scratch::new());
        let runs = scratch.tally("runs");
        let submit =
            |x| double_unless_poisoned::remote(&client, x, (x == 5000).then(|| runs.clone()));
        let results: Vec<_> = (0..10_000).map(submit).collect();
        for (x, result) in (0..).zip(&results) {
            match x {
                5000 => assert_fails(rt.get(result), ErrorKind::WorkerDied, "SIGKILL"),
                _ => assert_eq!(rt.get(result), Ok(2 * x)),
            }
        }
        assert!((1..=retries as usize + 1).contains(&runs.count()));
    }
}

#[test]
fn a_task_without_retries_is_never_queued_behind_another() {
    let cluster = Cluster::start();
    let (first, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let once = rt.with_retries(0);
    let running = pid_after::remote(&once, &gate);
    let queued: Vec<_> = (0..3).map(|x| double::remote(&once, x)).collect();
    gate.await_arrival(1);
    assert_eq!(rt.stats().unwrap().tasks_ready, 3);
    cluster.kill_worker(first.pid());
    let _second = cluster.worker();
    assert_fails(rt.get(&running), ErrorKind::WorkerDied, "1 attempt");
    assert_eq!(rt.get_all(&queued), Ok(vec![0, 2, 4]));
    assert_eq!(gate.arrivals.count(), 1);
}

/// A part that may kill the worker while it is being encoded, after the parts before it.
struct Part(u8, Option<Tally>);

impl dista::Codec for Part {
    fn encode(&self, out: &mut Vec<u8>) {
        self.1.clone().map(|runs| crash(runs, 1));
        out.extend([self.0; LARGE]);
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        Ok(Self(bytes[0], None))
    }
}

/// Each part holds the number of the attempt that made it.
#[dista::task]
fn three_parts(runs: Tally) -> Vec<Part> {
    let attempt = runs.count() as u8 + 1;
    vec![
        Part(attempt, None),
        Part(attempt, None),
        Part(attempt, Some(runs)),
    ]
}

#[test]
fn the_parts_of_a_result_come_from_one_attempt_or_not_at_all() {
    let (rt, scratch) = (local(1), Scratch::new());
    for part in three_parts::remote_many(&rt.with_retries(0), scratch.tally("none"), 3) {
        assert_fails(rt.get(&part), ErrorKind::WorkerDied, "three_parts");
    }
    let parts = rt
        .get_all(&three_parts::remote_many(&rt, scratch.tally("all"), 3))
        .unwrap();
    assert_eq!(
        parts.iter().map(|part| part.0).collect::<Vec<_>>(),
        [2, 2, 2]
    );
}

#[test]
fn a_pause_of_every_process_kills_nobody() {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE]);
    let (worker, gate) = (cluster.worker(), cluster.scratch.gate("gate"));
    let mut driver = spawn_driver(&cluster, "a_patient_driver");
    gate.await_arrival(1);
    let everyone = [&cluster.head, &worker, &driver];
    everyone.iter().for_each(|process| process.freeze());
    thread::sleep(LONG_SILENCE);
    everyone.iter().for_each(|process| process.thaw());
    gate.open();
    assert!(driver.await_exit().success());
    assert_eq!((gate.arrivals.count(), worker.stderr()), (1, String::new()));
}

#[dista::task]
fn compute_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        std::hint::spin_loop();
    }
}

#[test]
fn a_busy_worker_and_an_idle_driver_are_not_silent() {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE]);
    let (_worker, rt) = (cluster.worker(), cluster.driver());
    let result = compute_for::remote(&rt.with_retries(0), LONG_SILENCE);
    until("it is done", || cluster.stats().tasks_done == 1);
    assert_eq!(rt.get(&result), Ok(()));
}

#[test]
fn a_frozen_worker_loses_its_task_and_its_late_result_is_refused() {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE]);
    let (frozen, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let result = pid_after::remote(&rt, &gate);
    gate.await_arrival(1);
    frozen.freeze();
    let relief = cluster.worker();
    assert_eq!(gate.await_arrival(2), relief.pid());
    gate.open();
    frozen.thaw();
    until("it rejoins", || cluster.listing(frozen.pid()).is_some());
    assert_eq!(rt.get(&result), Ok(relief.pid()));
    let stats = cluster.stats();
    assert_eq!((stats.tasks_done, stats.tasks_retried), (1, 1));
}

#[test]
fn a_frozen_local_worker_is_replaced() {
    let rt = Runtime::builder()
        .workers(1)
        .keepalive(Duration::from_secs(1))
        .start()
        .unwrap();
    let scratch = Scratch::new();
    let gate = scratch.gate("gate");
    let result = pid_after::remote(&rt.with_retries(0), &gate);
    let frozen = gate.await_arrival(1);
    send_signal(frozen, Signal::SIGSTOP);
    assert_fails(rt.get(&result), ErrorKind::WorkerDied, "was silent for 1s");
    assert_eq!(rt.get(&double::remote(&rt, 2)), Ok(4));
    until("it is killed", || !is_alive(frozen));
}

#[test]
fn a_fetch_from_a_frozen_holder_ends_as_lost() {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE, ("DISTA_SHM", "0")]);
    let (holder, linked) = (
        cluster.worker(),
        cluster.builder().shm(false).start().unwrap(),
    );
    let results = [large::remote(&linked, 1), large::remote(&linked, 2)];
    linked.check(&results[1]).unwrap();
    assert_eq!(linked.get(&results[0]), Ok(vec![1; LARGE]));
    holder.freeze();
    // The driver has a link to the holder by now, and the new worker has to dial it.
    let _reader = cluster.worker();
    let dependant = length::remote(&linked, &results[1]);
    assert_fails(
        linked.get(&results[1]),
        ErrorKind::Lost,
        "its worker went away",
    );
    assert_fails(linked.get(&dependant), ErrorKind::Lost, "input failed: ");
    holder.thaw();
    until("it rejoins", || cluster.listing(holder.pid()).is_some());
    assert_fails(
        linked.get(&results[1]),
        ErrorKind::Lost,
        "its worker went away",
    );
    assert_eq!(
        linked.get(&length::remote(&linked, large::remote(&linked, 3))),
        Ok(LARGE)
    );
}

/// Strikes the head while a `get` waits.
fn lose_the_head(cluster: &Cluster, signal: Signal, text: &str) {
    let (_worker, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let result = pid_after::remote(&rt, &gate);
    thread::scope(|scope| {
        scope.spawn(|| assert_fails(rt.get(&result), ErrorKind::HeadLost, text));
        gate.await_arrival(1);
        cluster.head.signal(signal);
    });
    assert_fails(rt.get(&double::remote(&rt, 1)), ErrorKind::HeadLost, text);
    assert_fails(rt.stats(), ErrorKind::HeadLost, text);
}

#[test]
fn a_dead_head_fails_every_call_and_the_application_lives() {
    lose_the_head(&Cluster::start(), Signal::SIGKILL, "head");
}

#[test]
fn a_frozen_head_is_lost_too() {
    lose_the_head(
        &Cluster::with(&[SHORT_KEEPALIVE]),
        Signal::SIGSTOP,
        "silent for 1s",
    );
}

#[test]
fn workers_drop_their_work_and_rejoin_a_restarted_head() {
    let mut cluster = Cluster::start();
    let (worker, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("never"),
    );
    let held = large::remote(&rt, 1);
    rt.check(&held).unwrap();
    pid_after::remote(&rt, &gate);
    gate.await_arrival(1);
    for _ in 0..2 {
        cluster.head.signal(Signal::SIGKILL);
        cluster.head.await_exit();
        let port = cluster.address.rsplit_once(':').unwrap().1;
        let mut head = Cluster::role("head");
        cluster
            .aim(&mut head)
            .env_remove("DISTA_HEAD")
            .env("DISTA_PORT", port);
        cluster.head = Process::spawn(&mut head);
        cluster.head.await_line("dista head listening on port ");

        let listing = eventually("it rejoins", || cluster.listing(worker.pid()));
        assert_eq!((listing.running, listing.held_bytes), (0, 0));
        let rt = cluster.driver();
        assert_eq!(rt.get(&large::remote(&rt, 2)), Ok(vec![2; LARGE]));
    }
    assert_eq!(worker.stderr().matches("lost the head").count(), 2);
    assert_eq!(files_in(cluster.store_dir()).len(), 1);
}

#[test]
fn a_worker_gives_up_on_a_head_that_stays_away() {
    let cluster = Cluster::start();
    let mut worker = cluster.worker_with(&[("DISTA_CONNECT_TIMEOUT", "200ms")]);
    cluster.head.signal(Signal::SIGKILL);
    assert_eq!(worker.await_exit().code(), Some(1));
    assert!(worker.stderr().contains("DISTA_CONNECT_TIMEOUT"));
}

/// Runs one of the drivers below, which meets the test at the gate called `gate`.
fn spawn_driver(cluster: &Cluster, name: &str) -> Process {
    let gate = serde_json::to_string(&cluster.scratch.gate("gate")).unwrap();
    Process::spawn(cluster.aim(&mut this_binary(name)).env("TEST_GATE", gate))
}

fn as_driver() -> (Runtime, Gate) {
    let gate = serde_json::from_str(&env::var("TEST_GATE").unwrap()).unwrap();
    (Runtime::start().unwrap(), gate)
}

common::programs![a_patient_driver];

fn a_patient_driver() {
    let (rt, gate) = as_driver();
    rt.get(&pid_after::remote(&rt.with_retries(0), gate))
        .unwrap();
}

struct Hoard(Vec<u8>);

#[dista::actor]
impl Hoard {
    fn new(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    fn size(&self) -> usize {
        self.0.len()
    }
}

#[dista::task]
fn until_cancelled(client: &dista::Client) -> Vec<u8> {
    until("it is cancelled", || client.is_cancelled());
    Vec::new()
}

#[dista::task]
fn join(a: Vec<u8>, b: Vec<u8>) -> usize {
    a.len() + b.len()
}

common::programs![a_busy_driver];

/// Stops with an actor, stored results, and running, ready and waiting tasks.
fn a_busy_driver() {
    let (rt, gate) = as_driver();
    let (stored, own) = (large::remote(&rt, 1), rt.put(&vec![2u8; LARGE]));
    assert_eq!(rt.get(&HoardHandle::new(&rt, &stored).size(&rt)), Ok(LARGE));
    let blockers: Vec<_> = (0..10).map(|_| until_cancelled::remote(&rt)).collect();
    let _waiting: Vec<_> = (0..200)
        .map(|_| join::remote(&rt, &blockers[0], &own))
        .collect();
    let _heavy: Vec<_> = (0..10)
        .map(|_| join::remote(&rt, &blockers[0], vec![0; 20_000]))
        .collect();
    assert!(rt.stats().unwrap().tasks_waiting >= 210);
    gate.pass();
}

#[test]
fn a_hundred_killed_drivers_leave_nothing_behind() {
    let cluster = Cluster::watched(&[]);
    let (_workers, gate) = (cluster.workers::<2>(), cluster.scratch.gate("gate"));
    let kill_drivers = |count| {
        for _ in 0..count {
            let arrivals = gate.arrivals.count();
            let _killed_when_dropped = spawn_driver(&cluster, "a_busy_driver");
            gate.await_arrival(arrivals + 1);
        }
        cluster.await_emptiness();
        cluster.head.anonymous_bytes()
    };
    let (warm, after) = (kill_drivers(20), kill_drivers(80));
    // The arguments alone of those drivers' calls come to 16 MB.
    assert!(after < warm + (3 << 20), "from {warm} to {after} bytes");
    let stats = cluster.stats();
    assert_eq!((stats.drivers, stats.tasks_failed), (0, 0));
}

#[test]
fn a_frozen_driver_leaves_nothing_behind() {
    let cluster = Cluster::watched(&[SHORT_KEEPALIVE]);
    let (_workers, driver) = (
        cluster.workers::<2>(),
        spawn_driver(&cluster, "a_busy_driver"),
    );
    cluster.scratch.gate("gate").await_arrival(1);
    driver.freeze();
    until("it is given up", || cluster.stats().drivers == 0);
    cluster.await_emptiness();
}
