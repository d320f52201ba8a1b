//! Tasks that submit tasks, and wait for them.

mod common;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use common::samples::{held, until_cancelled};
use common::{Cluster, Gate, PATIENCE, Scratch, Tally, assert_fails, local, send_signal, until};
use dista::{Client, ErrorKind, Result, Runtime};
use nix::sys::signal::Signal;

#[dista::task]
fn double(x: u64) -> u64 {
    2 * x
}

#[dista::task]
fn add(a: u64, b: u64) -> u64 {
    a + b
}

#[dista::task]
fn total(xs: Vec<u64>) -> u64 {
    xs.iter().sum()
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// Returns the children's sum, and the worker's threads.
#[dista::task]
fn parent(client: &Client, x: u64) -> Result<(u64, usize)> {
    let children: Vec<_> = (0..10)
        .map(|child| double::remote(client, x + child))
        .collect();
    Ok((client.get_all(&children)?.iter().sum(), threads()))
}

#[dista::task]
fn leaves(client: &Client, depth: u32) -> Result<(u64, usize)> {
    let Some(depth) = depth.checked_sub(1) else {
        return Ok((1, threads()));
    };
    let halves = client.get_all(&[leaves::remote(client, depth), leaves::remote(client, depth)])?;
    Ok((halves[0].0 + halves[1].0, halves[0].1.max(halves[1].1)))
}

#[dista::task]
fn descend(client: &Client, depth: u32) -> Result<u32> {
    if depth == 0 {
        Ok(0)
    } else {
        Ok(client.get(&descend::remote(client, depth - 1))? + 1)
    }
}

#[test]
fn many_waiting_parents_finish_on_one_worker_with_few_threads() {
    let rt = local(1);
    let parents: Vec<_> = (0..500).map(|x| parent::remote(&rt, x)).collect();
    for (x, (sum, threads)) in (0..).zip(rt.get_all(&parents).unwrap()) {
        assert_eq!(sum, 20 * x + 90);
        assert!(threads < 200, "{threads} threads");
    }
}

#[test]
fn a_recursion_fifteen_deep_finishes_with_few_threads() {
    for workers in [1, 2] {
        let rt = local(workers);
        let (count, threads) = rt.get(&leaves::remote(&rt, 15)).unwrap();
        assert_eq!(count, 1 << 15);
        assert!(threads < 200, "{threads} threads");
    }
}

#[test]
fn nesting_past_the_limit_fails_and_the_worker_goes_on() {
    let rt = local(1);
    assert_eq!(rt.get(&descend::remote(&rt, 1000)), Ok(1000));
    assert_fails(
        rt.get(&descend::remote(&rt, 1100)),
        ErrorKind::Limit,
        "1024 already do",
    );
    assert_eq!(rt.get(&descend::remote(&rt, 3)), Ok(3));
}

#[test]
fn a_tiny_queue_limit_blocks_nothing_for_good() {
    let rt = Runtime::builder().workers(1).max_queued(4).start().unwrap();
    let chain = (0..100).fold(rt.put(&0), |sum, _| add::remote(&rt, &sum, 1));
    let doubles: Vec<_> = (0..100).map(|x| double::remote(&rt, x)).collect();
    let parents: Vec<_> = (0..20).map(|x| parent::remote(&rt, x)).collect();
    assert_eq!(
        rt.get(&add::remote(&rt, chain, total::remote(&rt, doubles))),
        Ok(100 + 9900)
    );
    assert_eq!(rt.get(&parents[19]).unwrap().0, 470);
}

/// Returns the most tasks that it saw running at once.
#[dista::task]
fn crowd(client: &Client, has_child: bool) -> Result<usize> {
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    let work = || {
        let running = RUNNING.fetch_add(1, SeqCst) + 1;
        std::thread::sleep(Duration::from_micros(200));
        RUNNING.fetch_sub(1, SeqCst);
        running
    };
    let before = work();
    let below = if has_child {
        client.get(&crowd::remote(client, false))?
    } else {
        0
    };
    Ok(before.max(below).max(work()))
}

#[test]
fn no_more_tasks_run_than_there_are_slots() {
    let rt = Runtime::builder()
        .workers(1)
        .worker_slots(3)
        .start()
        .unwrap();
    let tasks: Vec<_> = (0..300).map(|_| crowd::remote(&rt, true)).collect();
    assert_eq!(rt.get_all(&tasks).unwrap().into_iter().max(), Some(3));
}

#[dista::task]
fn wait_under_lock(client: &Client, x: u64) -> Result<u64> {
    static LOCK: Mutex<()> = Mutex::new(());
    let _held = LOCK.lock().unwrap();
    client.get(&double::remote(client, x))
}

#[test]
fn a_task_may_hold_a_lock_while_it_waits() {
    let rt = local(1);
    let tasks: Vec<_> = (0..3).map(|x| wait_under_lock::remote(&rt, x)).collect();
    assert_eq!(rt.get_all(&tasks), Ok(vec![0, 2, 4]));
}

struct Porter;

#[dista::actor]
impl Porter {
    fn new() -> Self {
        Self
    }

    fn pass(&self, gate: Gate) -> u64 {
        gate.pass();
        1
    }
}

/// Its child cannot start before the gate opens, so the next task gets the slot first.
#[dista::task]
fn wait_long_under_lock(
    client: &Client,
    porter: PorterHandle,
    gate: Gate,
    starts: Tally,
) -> Result<u64> {
    static LOCK: Mutex<()> = Mutex::new(());
    starts.mark();
    let _held = LOCK.lock().unwrap();
    client.get(&double::remote(client, porter.pass(client, gate)))
}

#[test]
fn a_task_that_is_blocked_on_a_waiters_lock_makes_way_for_its_child() {
    for retries in [0, 3] {
        let (rt, scratch) = (local(1), Scratch::new());
        let (porter, gate, starts) = (
            PorterHandle::new(&rt),
            scratch.gate("gate"),
            scratch.tally("n"),
        );
        let submit =
            || wait_long_under_lock::remote(&rt.with_retries(retries), porter, &gate, &starts);
        let tasks = [submit(), submit()];
        until("the second has the slot", || starts.count() == 2);
        gate.open();
        tasks
            .iter()
            .for_each(|task| assert_eq!(rt.get_timeout(task, PATIENCE), Ok(2)));
    }
}

#[test]
fn a_task_that_is_at_work_keeps_its_slot_from_a_waiters_child() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (porter, [gate, work]) = (
        PorterHandle::new(&rt),
        ["a", "b"].map(|name| scratch.gate(name)),
    );
    let waiter = wait_long_under_lock::remote(&rt, porter, &gate, scratch.tally("n"));
    gate.await_arrival(1);
    held::remote(&rt, &work);
    work.await_arrival(1);
    gate.open();
    assert_fails(
        rt.get_timeout(&waiter, Duration::from_secs(3)),
        ErrorKind::TimedOut,
        "",
    );
    work.open();
    assert_eq!(rt.get(&waiter), Ok(2));
}

#[dista::task]
fn from_threads(client: &Client) -> u64 {
    std::thread::scope(|scope| {
        let ask = |x| scope.spawn(move || client.get(&double::remote(client, x)).unwrap());
        (0..8)
            .map(ask)
            .collect::<Vec<_>>()
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    })
}

#[test]
fn a_task_may_wait_on_several_threads() {
    let rt = local(1);
    let tasks: Vec<_> = (0..20).map(|_| from_threads::remote(&rt)).collect();
    assert_eq!(rt.get_all(&tasks), Ok(vec![56; 20]));
}

#[dista::task]
fn length(bytes: Vec<u8>) -> usize {
    bytes.len()
}

#[dista::task]
fn share_large(client: &Client) -> Result<usize> {
    let shared = client.put(&vec![7u8; 1 << 20]);
    let mut readers: Vec<_> = (0..20).map(|_| length::remote(client, &shared)).collect();
    readers.push(length::remote(client, vec![0; 1 << 20]));
    Ok(client.get_all(&readers)?.iter().sum())
}

#[test]
fn a_task_passes_large_values_to_its_children() {
    let rt = local(3);
    assert_eq!(rt.get(&share_large::remote(&rt)), Ok(21 << 20));
}

#[dista::task]
fn await_child(client: &Client, started: Gate, child_ended: Gate) -> Result<()> {
    let child = until_cancelled::remote(client, child_ended);
    started.pass();
    client.get(&child)
}

#[test]
fn the_children_of_a_cancelled_task_are_cancelled() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (started, child) = (scratch.gate("parent"), scratch.gate("child"));
    started.open();
    let parent = await_child::remote(&rt, &started, &child);
    child.await_arrival(1);
    rt.cancel(&parent);
    assert_fails(rt.get(&parent), ErrorKind::Cancelled, "cancelled");
    until("the child ends", || child.is_open());
}

#[test]
fn the_children_of_a_dead_task_are_cancelled() {
    let cluster = Cluster::start();
    let (_workers, rt) = ([cluster.worker(), cluster.worker()], cluster.driver());
    let (started, child) = (
        cluster.scratch.gate("parent"),
        cluster.scratch.gate("child"),
    );
    let parent = await_child::remote(&rt.with_retries(0), &started, &child);
    let parent_pid = started.await_arrival(1);
    assert_ne!(child.await_arrival(1), parent_pid);
    send_signal(parent_pid, Signal::SIGKILL);
    assert_fails(rt.get(&parent), ErrorKind::WorkerDied, "1 attempt");
    until("the child ends", || child.is_open());
}

#[dista::task]
fn fire_and_forget(client: &Client, gate: Gate) {
    held::remote(client, gate);
}

#[test]
fn a_child_outlives_a_parent_that_ends_well() {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("child");
    rt.get(&fire_and_forget::remote(&rt, &gate)).unwrap();
    gate.await_arrival(1);
    gate.open();
    until("both are done", || rt.stats().unwrap().tasks_done == 2);
}
