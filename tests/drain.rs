//! Workers that are asked to leave.

mod common;

use std::process::Command;
use std::thread;
use std::time::Duration;

use common::*;
use dista::{Client, ErrorKind, ObjectRef, Result};
use nix::sys::signal::Signal;

const LARGE: usize = 100_000;

#[dista::task]
fn large(byte: u8) -> Vec<u8> {
    vec![byte; LARGE]
}

#[dista::task]
fn pid_after(gate: Gate) -> u32 {
    gate.pass();
    std::process::id()
}

#[dista::task]
fn counted(runs: Tally) -> u32 {
    runs.mark();
    std::process::id()
}

fn stored(client: &Client, count: u8) -> Vec<ObjectRef<Vec<u8>>> {
    let results: Vec<_> = (0..count).map(|byte| large::remote(client, byte)).collect();
    results
        .iter()
        .for_each(|result| client.check(result).unwrap());
    results
}

#[track_caller]
fn assert_intact(client: &Client, results: &[ObjectRef<Vec<u8>>]) {
    for (byte, result) in (0..).zip(results) {
        assert!(client.get(result).unwrap() == [byte; LARGE]);
    }
}

#[track_caller]
fn assert_no_harm(client: &Client) {
    let stats = client.stats().unwrap();
    assert_eq!((stats.tasks_failed, stats.tasks_retried), (0, 0));
}

/// Sends SIGTERM, and waits until the head knows.
fn terminate(cluster: &Cluster, worker: &Process) {
    worker.signal(Signal::SIGTERM);
    until("it drains", || {
        cluster
            .listing(worker.pid())
            .is_none_or(|worker| worker.draining)
    });
}

#[test]
fn an_idle_worker_leaves_at_once_with_no_file() {
    let cluster = Cluster::start();
    let mut worker = cluster.worker();
    worker.signal(Signal::SIGTERM);
    worker.await_drained();
    assert_eq!(
        (worker.stderr(), files_in(cluster.store_dir())),
        (String::new(), Vec::new())
    );
}

#[test]
fn a_worker_finishes_what_it_runs_and_gives_back_the_rest() {
    let cluster = Cluster::start();
    let (mut leaver, rt) = (cluster.worker(), cluster.driver());
    let (gate, runs) = (cluster.scratch.gate("gate"), cluster.scratch.tally("runs"));
    let running = pid_after::remote(&rt, &gate);
    let mut others: Vec<_> = (0..10).map(|_| counted::remote(&rt, &runs)).collect();
    gate.await_arrival(1);
    terminate(&cluster, &leaver);
    others.push(counted::remote(&rt, &runs));
    gate.open();
    assert_eq!(rt.get(&running), Ok(leaver.pid()));
    leaver.await_drained();

    let heir = cluster.worker();
    assert_eq!(rt.get_all(&others), Ok(vec![heir.pid(); 11]));
    assert_eq!((gate.arrivals.count(), runs.count()), (1, 11));
    assert_no_harm(&rt);
}

#[dista::task]
fn large_after(gate: Gate, byte: u8) -> Vec<u8> {
    gate.pass();
    large(byte)
}

#[test]
fn results_move_while_a_long_task_still_runs() {
    for shm in ["0", "1"] {
        let cluster = Cluster::watched(&[("DISTA_SHM", shm)]);
        let (mut leaver, rt) = (cluster.worker(), cluster.driver());
        let (mut results, gate) = (stored(&rt, 5), cluster.scratch.gate("gate"));
        results.push(large_after::remote(&rt, &gate, 5));
        gate.await_arrival(1);
        let _heir = cluster.worker();
        leaver.signal(Signal::SIGTERM);
        until("they move", || {
            cluster.head_metric("results_moved_total") == 5
        });
        gate.open();
        leaver.await_drained();
        assert_intact(&rt, &results);
        assert_no_harm(&rt);
    }
}

#[dista::task]
fn parent(client: &Client, gate: Gate) -> Result<u32> {
    client.get(&pid_after::remote(client, gate))
}

#[test]
fn a_task_that_waits_for_its_child_is_finished_too() {
    let cluster = Cluster::start();
    let (mut leaver, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let result = parent::remote(&rt, &gate);
    gate.await_arrival(1);
    terminate(&cluster, &leaver);
    gate.open();
    assert_eq!(rt.get(&result), Ok(leaver.pid()));
    leaver.await_drained();
}

#[test]
fn when_all_drain_they_wait_for_a_worker_to_join() {
    let cluster = Cluster::start();
    let (mut leavers, rt) = (cluster.workers::<3>(), cluster.driver());
    let (results, runs) = (stored(&rt, 30), cluster.scratch.tally("runs"));
    leavers
        .iter()
        .for_each(|leaver| terminate(&cluster, leaver));
    let late = counted::remote(&rt.with_retries(0), &runs);
    assert_fails(
        rt.get_timeout(&late, Duration::from_secs(5)),
        ErrorKind::TimedOut,
        "timed out",
    );
    assert!(leavers.iter().any(|leaver| is_alive(leaver.pid())));
    assert_intact(&rt, &results[..10]);

    let heir = cluster.worker();
    leavers.iter_mut().for_each(Process::await_drained);
    assert_intact(&rt, &results);
    assert_eq!((rt.get(&late), runs.count()), (Ok(heir.pid()), 1));
    assert_no_harm(&rt);
}

#[dista::task]
fn first_bytes(runs: Tally, results: Vec<Vec<u8>>) -> Vec<u8> {
    runs.mark();
    results.iter().map(|bytes| bytes[0]).collect()
}

#[test]
fn results_pass_down_a_chain_of_drains_while_they_are_fetched() {
    let cluster = Cluster::with(&[("DISTA_SHM", "0")]);
    let (first, rt) = (
        cluster.worker(),
        cluster.builder().shm(false).start().unwrap(),
    );
    let (results, runs) = (stored(&rt, 40), cluster.scratch.tally("runs"));
    let mut chain = vec![first];
    for round in 1..=4 {
        // The heir is frozen, so that it is told to drain before it has adopted anything.
        let heir = cluster.worker();
        heir.freeze();
        terminate(&cluster, chain.last().unwrap());
        let next = cluster.worker();
        let reader = first_bytes::remote(&rt, &runs, &results);
        heir.signal(Signal::SIGTERM);
        heir.thaw();
        assert_intact(&rt, &results);
        assert_eq!(
            (rt.get(&reader), runs.count()),
            (Ok((0..40).collect()), round)
        );
        chain.extend([heir, next]);
    }
    let _last = chain.pop();
    chain.iter_mut().for_each(Process::await_drained);
    assert_intact(&rt, &results);
    assert_no_harm(&rt);
}

#[test]
fn an_overrun_names_what_it_leaves_and_costs_no_retry() {
    let cluster = Cluster::start();
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    let hasty = [
        ("DISTA_DRAIN_SECONDS", "200ms"),
        ("DISTA_WORKER_SLOTS", "3"),
    ];
    let mut leaver = cluster.worker_with(&hasty);
    let left = stored(&rt, 1);
    let [once, twice] = [0, 1].map(|retries| pid_after::remote(&rt.with_retries(retries), &gate));
    gate.await_arrival(2);
    leaver.signal(Signal::SIGTERM);
    assert_eq!(leaver.await_exit().code(), Some(1));
    assert!(
        leaver
            .stderr()
            .contains("leaving behind 2 running tasks and 1 result of")
    );
    assert!(leaver.stderr().contains("needs another worker"));
    assert!(!leaver.stdout().contains("drained"));
    assert_fails(
        rt.get(&once),
        ErrorKind::WorkerDied,
        "ran out of time to drain",
    );
    assert_fails(rt.get(&left[0]), ErrorKind::Lost, "its worker went away");

    // Its one retry is still there to be spent.
    let [_victim, _survivor] = cluster.workers();
    cluster.kill_worker(gate.await_arrival(3));
    gate.open();
    assert_eq!(rt.get(&twice), Ok(gate.await_arrival(4)));
}

#[test]
fn an_overrun_is_never_taken_for_a_drain() {
    let cluster = Cluster::start();
    let rt = cluster.driver();
    // The head hangs up on hearing of it, and the worker's idle threads see that.
    for _ in 0..20 {
        let mut leaver = cluster.worker_with(&[("DISTA_DRAIN_SECONDS", "10ms")]);
        let _left = stored(&rt, 1);
        leaver.signal(Signal::SIGTERM);
        assert_eq!(leaver.await_exit().code(), Some(1));
        assert!(!leaver.stdout().contains("drained"));
    }
}

#[test]
fn a_second_sigterm_ends_a_worker_at_once() {
    let cluster = Cluster::with(&[("DISTA_DRAIN_SECONDS", "1h")]);
    let (mut leaver, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let result = pid_after::remote(&rt, &gate);
    gate.await_arrival(1);
    terminate(&cluster, &leaver);
    // One that follows the first at once counts as the same.
    std::thread::sleep(std::time::Duration::from_millis(250));
    leaver.signal(Signal::SIGTERM);
    assert_eq!(leaver.await_exit().code(), Some(143));
    assert!(files_in(cluster.store_dir()).is_empty());
    gate.open();
    let heir = cluster.worker();
    assert_eq!(rt.get(&result), Ok(heir.pid()));
}

#[test]
fn a_sigterm_while_joining_costs_no_task() {
    let cluster = Cluster::start();
    let (rt, runs) = (cluster.driver(), cluster.scratch.tally("runs"));
    let result = counted::remote(&rt.with_retries(0), &runs);
    rt.stats().unwrap();
    // A frozen head holds the worker in the middle of its greeting.
    cluster.head.freeze();
    let mut leaver = Process::spawn(cluster.aim(&mut Cluster::role("worker")));
    let is_socket = |file: &_| {
        std::fs::read_link(file).is_ok_and(|to| to.to_string_lossy().starts_with("socket:"))
    };
    // Two carry signals, one listens, and one goes to the head.
    let descriptors = format!("/proc/{}/fd", leaver.pid());
    until("it dials", || {
        files_in(&descriptors).into_iter().filter(is_socket).count() >= 4
    });
    leaver.signal(Signal::SIGTERM);
    cluster.head.thaw();
    leaver.await_drained();
    let _heir = cluster.worker();
    assert_eq!(vec![rt.get(&result).unwrap()], runs.pids());
    assert_no_harm(&rt);
}

#[test]
fn a_sigterm_is_not_forgotten_by_a_worker_that_has_lost_its_head() {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE]);
    let mut workers = cluster.workers::<8>();
    workers.iter().for_each(Process::freeze);
    until("they are given up", || cluster.stats().workers.is_empty());
    for worker in &mut workers {
        worker.signal(Signal::SIGTERM);
        worker.thaw();
        worker.await_drained();
    }
}

#[test]
fn a_head_exits_on_sigterm_and_so_does_a_worker_that_seeks_it() {
    let mut cluster = Cluster::start();
    let mut worker = cluster.worker();
    cluster.head.signal(Signal::SIGTERM);
    assert!(cluster.head.await_exit().success());
    until("it notices", || worker.stderr().contains("lost the head"));
    worker.signal(Signal::SIGTERM);
    worker.await_drained();
}

#[test]
fn a_local_worker_drains_and_is_replaced() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (results, gate) = (stored(&rt, 5), scratch.gate("gate"));
    let running = pid_after::remote(&rt, &gate);
    let leaver = gate.await_arrival(1);
    send_signal(leaver, Signal::SIGTERM);
    assert_ne!(
        rt.get(&counted::remote(&rt, scratch.tally("runs")))
            .unwrap(),
        leaver
    );
    gate.open();
    assert_eq!(rt.get(&running), Ok(leaver));
    until("it exits", || !is_alive(leaver));
    assert_intact(&rt, &results);
    assert_no_harm(&rt);
}

#[dista::task]
fn scatter(runs: Tally, map: u8, parts: u8) -> Vec<Vec<u8>> {
    runs.mark();
    thread::sleep(Duration::from_millis(5));
    (0..parts).map(|part| large(map * parts + part)).collect()
}

#[test]
fn replacing_every_worker_during_a_shuffle_harms_nothing() {
    const WIDTH: u8 = 8;
    for shm in ["0", "1"] {
        let cluster = Cluster::watched(&[("DISTA_SHM", shm)]);
        let (mut workers, rt) = (cluster.workers::<3>(), cluster.driver());
        let runs = cluster.scratch.tally("runs");
        for worker in &mut workers {
            let scatter = |map| scatter::remote_many(&rt, &runs, map, WIDTH, WIDTH.into());
            let maps: Vec<_> = (0..WIDTH).map(scatter).collect();
            let column = |part: usize| maps.iter().map(|map| map[part].clone()).collect::<Vec<_>>();
            let reduce = |part: u8| first_bytes::remote(&rt, &runs, column(part.into()));
            let columns: Vec<_> = (0..WIDTH).map(reduce).collect();
            until("it holds parts", || {
                cluster.listing(worker.pid()).unwrap().held_bytes > 0
            });
            worker.signal(Signal::SIGTERM);
            std::mem::replace(worker, cluster.worker()).await_drained();
            for (part, column) in (0..).zip(rt.get_all(&columns).unwrap()) {
                assert!(
                    column
                        .into_iter()
                        .eq((0..WIDTH).map(|map| map * WIDTH + part))
                );
            }
        }
        assert_eq!(runs.count(), 3 * 2 * usize::from(WIDTH));
        assert!(cluster.head_metric("results_moved_total") >= 3 * u64::from(WIDTH));
        assert_no_harm(&rt);
    }
}

/// This binary in a role, as PID 1 of a new namespace.
fn as_init(role: &str) -> Command {
    let (role, mut command) = (Cluster::role(role), Command::new("unshare"));
    command
        .args(["--pid", "--fork", "--kill-child"])
        .arg(role.get_program())
        .args(role.get_args());
    command.envs(
        role.get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    command
}

fn terminate_child_of(parent: &Process) {
    let is_child = |process: &std::path::PathBuf| {
        let status = std::fs::read_to_string(process.join("status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{}\n", parent.pid()))
    };
    let child = files_in("/proc").into_iter().find(is_child).unwrap();
    let pid = child
        .file_name()
        .unwrap()
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(send_signal(pid, Signal::SIGTERM));
}

#[test]
#[ignore = "needs root and unshare"]
fn sigterm_reaches_a_worker_and_a_head_that_are_pid_1() {
    let mut cluster = Cluster::with_head(as_init("head"), &[]);
    let mut leaver = Process::spawn(cluster.aim(&mut as_init("worker")));
    let rt = cluster.driver();
    let results = stored(&rt, 3);
    assert!(cluster.listing(1).is_some());
    let _heir = cluster.worker();
    terminate_child_of(&leaver);
    leaver.await_drained();
    assert_intact(&rt, &results);
    terminate_child_of(&cluster.head);
    assert!(cluster.head.await_exit().success());
}
