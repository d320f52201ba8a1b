//! Actors whose workers die, freeze or drain.

mod common;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use common::samples::held;
use common::*;
use dista::{Client, Codec, ErrorKind, ObjectRef, Result};
use nix::sys::signal::{Signal, raise};
use serde::{Deserialize, Serialize};

const LARGE: usize = 200_000;
const NEVER: Vec<usize> = Vec::new();

/// Kills this worker on each of the runs that `deadly` numbers.
fn crash_on(runs: &Tally, deadly: &[usize]) {
    if deadly.contains(&runs.mark()) {
        raise(Signal::SIGKILL).unwrap();
    }
}

/// Kills the worker of the only actor, and waits until the head knows.
fn kill_host(client: &Client) {
    let workers = || client.stats().unwrap().workers.into_iter();
    let pid = eventually("it has a host", || {
        workers().find(|worker| worker.actor != 0)
    })
    .pid;
    kill(client, pid as u32);
}

fn kill(client: &Client, pid: u32) {
    assert!(send_signal(pid, Signal::SIGKILL));
    let is_gone = || {
        client
            .stats()
            .unwrap()
            .workers
            .iter()
            .all(|other| other.pid != u64::from(pid))
    };
    until("the head knows", is_gone);
}

#[derive(Default, Serialize, Deserialize)]
struct Journal {
    entries: Vec<u64>,
    ballast: Vec<u8>,
}

#[dista::actor]
impl Journal {
    fn new(ballast: usize) -> Self {
        Self {
            entries: Vec::new(),
            ballast: vec![1; ballast],
        }
    }

    fn append(&mut self, entry: u64) -> u64 {
        self.entries.push(entry);
        self.entries.len() as u64
    }

    fn append_counted(&mut self, entry: u64, runs: Tally, deadly: Vec<usize>) -> u64 {
        let len = self.append(entry);
        crash_on(&runs, &deadly);
        len
    }

    fn append_after(&mut self, entry: u64, gate: Gate) -> u32 {
        gate.pass();
        self.append(entry);
        std::process::id()
    }

    fn append_length(&mut self, bytes: Vec<u8>) {
        self.append(bytes.len() as u64);
    }

    fn append_and_panic(&mut self, entry: u64) {
        self.append(entry);
        panic!("too late");
    }

    /// Calls a task and another actor, puts a value, and only then may crash.
    fn relay(&mut self, client: &Client, to: JournalHandle, runs: [Tally; 2]) -> Result<()> {
        let number = client.get(&numbered::remote(client, &runs[0]))?;
        let len = client.get(&to.append(client, client.put(&number)))?;
        client.get(&to.append_length(client, vec![0; LARGE]))?;
        self.entries.extend([number, len]);
        crash_on(&runs[1], &[2]);
        Ok(())
    }

    /// Sends a large argument, and does not wait for the call.
    fn post(&self, client: &Client, to: JournalHandle) -> u32 {
        to.append_length(client, vec![0; LARGE]);
        to.append(client, 2);
        std::process::id()
    }

    /// Passes large arguments to tasks, and then waits at the gate.
    fn stream(&self, client: &Client, gate: Gate) -> Result<()> {
        (0..20).try_for_each(|_| client.check(&length::remote(client, vec![0; LARGE])))?;
        gate.pass();
        Ok(())
    }

    /// Makes `counts[n]` calls on its run `n`, each with `arguments[n]`.
    fn waver(&self, client: &Client, runs: Tally, counts: [u64; 2], arguments: [u8; 2]) {
        let run = runs.mark() - 1;
        (0..counts[run]).for_each(|_| drop(large::remote(client, arguments[run])));
    }

    fn entries(&self) -> Vec<u64> {
        assert!(self.ballast.iter().all(|&byte| byte == 1));
        self.entries.clone()
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

#[dista::task]
fn numbered(runs: Tally) -> u64 {
    100 * runs.mark() as u64
}

#[dista::task]
fn length(bytes: Vec<u8>) -> usize {
    bytes.len()
}

#[dista::task]
fn large(byte: u8) -> Vec<u8> {
    vec![byte; LARGE]
}

#[test]
fn a_thousand_appends_survive_deaths_during_calls_and_replays() {
    for (every, ballast) in [(0, 0), (64, 0), (64, LARGE)] {
        let (rt, scratch) = (local(1), Scratch::new());
        let journal = JournalHandle::new(&rt.with_checkpoint_every(every).with_retries(9), ballast);
        let [replayed, early, late] = ["replayed", "early", "late"].map(|name| scratch.tally(name));
        let append = |entry| match entry {
            // No snapshot covers it yet, so its second run is in the replay that the next causes.
            20 => journal.append_counted(&rt, entry, &replayed, vec![2]),
            30 => journal.append_counted(&rt, entry, &early, vec![1]),
            530 => journal.append_counted(&rt, entry, &late, vec![1, 2]),
            _ => journal.append(&rt, entry),
        };
        let lengths: Vec<_> = (1..=1000).map(append).collect();
        assert_eq!(rt.get_all(&lengths), Ok((1..=1000).collect()));
        assert_eq!(rt.get(&journal.entries(&rt)), Ok((1..=1000).collect()));
        assert!(replayed.count() >= 3 && early.count() >= 2);
        assert_eq!(late.count(), 3);
        assert_eq!(rt.stats().unwrap().tasks_done, 1001);
    }
}

#[test]
fn a_snapshot_spares_the_calls_that_it_covers() {
    for ballast in [0, 10 * LARGE] {
        let cluster = Cluster::watched(&[]);
        let (_workers, rt) = (cluster.workers::<3>(), cluster.driver());
        let journal = JournalHandle::new(&rt.with_checkpoint_every(10), ballast);
        let runs = cluster.scratch.tally("runs");
        (0..13).for_each(|entry| drop(journal.append_counted(&rt, entry, &runs, NEVER)));
        assert_eq!(rt.get(&journal.entries(&rt)), Ok((0..13).collect()));
        until("the driver has it", || {
            cluster.stats().workers.iter().all(|w| w.held_bytes == 0)
        });
        assert!(cluster.head_metric("head_result_bytes") < LARGE as u64);
        for replays in 1..=2 {
            kill_host(&rt);
            assert_eq!(rt.get(&journal.entries(&rt)), Ok((0..13).collect()));
            assert_eq!(runs.count(), 13 + 3 * replays);
        }
        assert_eq!(cluster.head_metric("actor_restarts_total"), 2);
        rt.kill(journal);
        cluster.await_emptiness();
    }
}

#[dista::task]
fn append_after(client: &Client, journal: JournalHandle, entry: u64, gate: Gate) -> Result<u64> {
    gate.pass();
    client.get(&journal.append(client, entry))
}

#[test]
fn a_hundred_tasks_each_see_another_count_while_the_host_is_killed() {
    for every in [0, 7] {
        let (rt, scratch) = (local(3), Scratch::new());
        let journal = JournalHandle::new(&rt.with_checkpoint_every(every), 0);
        let gates = ["a", "b", "c", "d", "e"].map(|name| scratch.gate(name));
        let submit = |entry| append_after::remote(&rt, journal, entry, &gates[entry as usize / 20]);
        // Lest the host be a worker that tasks wait on.
        rt.get(&journal.pid(&rt)).unwrap();
        let mut counts = Vec::new();
        for (wave, gate) in (0..).zip(&gates) {
            counts.extend((20 * wave..20 * (wave + 1)).map(submit));
            gate.open();
            rt.wait(&counts, counts.len() - 15, None);
            kill_host(&rt);
        }
        let counts = rt.get_all(&counts).unwrap();
        let entries = rt.get(&journal.entries(&rt)).unwrap();
        // Each entry is where its task was told, so the replays kept the first order.
        assert!((0..100).eq(counts.iter().map(|&count| entries[count as usize - 1])));
        assert_eq!(entries.len(), 100);
    }
}

#[test]
fn a_replay_repeats_calls_that_failed_or_were_cancelled_after_they_began() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (journal, gate) = (JournalHandle::new(&rt, 0), scratch.gate("gate"));
    assert_fails(
        rt.get(&journal.append_and_panic(&rt, 1)),
        ErrorKind::Panicked,
        "too late",
    );
    let cancelled = journal.append_after(&rt, 2, &gate);
    gate.await_arrival(1);
    rt.cancel(&cancelled);
    assert_fails(rt.get(&cancelled), ErrorKind::Cancelled, "cancelled");
    gate.open();
    assert_eq!(rt.get(&journal.entries(&rt)), Ok(vec![1, 2]));
    kill_host(&rt);
    assert_eq!(rt.get(&journal.entries(&rt)), Ok(vec![1, 2]));
}

#[test]
fn what_a_replayed_method_had_called_is_applied_once() {
    let (rt, scratch) = (local(1), Scratch::new());
    let [relay, sink] = [0, 0].map(|ballast| JournalHandle::new(&rt, ballast));
    let runs = ["task", "method"].map(|name| scratch.tally(name));
    let calls = [0, 1].map(|_| relay.relay(&rt, sink, &runs));
    rt.get_all(&calls).unwrap();
    kill(&rt, rt.get(&relay.pid(&rt)).unwrap());
    assert_eq!(rt.get(&relay.entries(&rt)), Ok(vec![100, 1, 200, 3]));
    assert_eq!(
        rt.get(&sink.entries(&rt)),
        Ok(vec![100, LARGE as u64, 200, LARGE as u64])
    );
    assert_eq!((runs[0].count(), runs[1].count()), (2, 6));
}

#[test]
fn a_large_argument_outlives_the_worker_of_the_actor_that_sent_it() {
    // With a snapshot after the call, no replay makes the argument again.
    for every in [0, 1] {
        let (rt, scratch) = (local(1), Scratch::new());
        let [sender, sink] =
            [0, 0].map(|_| JournalHandle::new(&rt.with_checkpoint_every(every), 0));
        let gate = scratch.gate("gate");
        sink.append_after(&rt, 1, &gate);
        gate.await_arrival(1);
        let host = rt.get(&sender.post(&rt, sink)).unwrap();
        rt.get(&sender.pid(&rt)).unwrap();
        kill(&rt, host);
        gate.open();
        assert_ne!(rt.get(&sender.pid(&rt)).unwrap(), host);
        assert_eq!(rt.get(&sink.entries(&rt)), Ok(vec![1, LARGE as u64, 2]));
    }
}

#[test]
fn a_long_method_keeps_none_of_the_large_arguments_that_have_been_read() {
    let cluster = Cluster::watched(&[]);
    let (_workers, rt) = (cluster.workers::<3>(), cluster.driver());
    let gate = cluster.scratch.gate("gate");
    let streamed = JournalHandle::new(&rt, 0).stream(&rt, &gate);
    for run in 1..=2 {
        let host = gate.await_arrival(run);
        // The results that a replay needs, and the method's own.
        until("the arguments are freed", || {
            cluster.head_metric("objects") == 20 + 1
        });
        if run == 1 {
            cluster.kill_worker(host);
        }
    }
    gate.open();
    assert_eq!(rt.get(&streamed), Ok(()));
}

/// Keeps a ref in its state, and cannot be saved.
struct Keeper {
    kept: ObjectRef<Vec<u8>>,
    client: Client,
    /// It passes the first before it lets go of the ref, and the second after.
    farewell: [Gate; 2],
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.farewell[0].pass();
        self.client.release(&self.kept);
        // The answer shows that the head has read all that came before.
        if self.client.stats().is_ok() {
            self.farewell[1].pass();
        }
    }
}

#[dista::actor]
impl Keeper {
    fn new(client: &Client, farewell: [Gate; 2]) -> Self {
        Self {
            kept: client.put(&vec![0; 5]),
            client: client.clone(),
            farewell,
        }
    }

    fn read(&self, client: &Client) -> Result<usize> {
        client.get(&length::remote(client, &self.kept))
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

/// Waits for a child on another worker. That keeps its own from leaving, but not from hosting.
#[dista::task]
fn linger(client: &Client, gate: Gate) -> Result<()> {
    let child = held::remote(client, &gate);
    gate.await_arrival(1);
    client.check(&child)
}

#[test]
fn a_former_host_releases_nothing_of_its_heir() {
    let cluster = Cluster::start();
    let (_first, rt) = (cluster.workers::<2>(), cluster.driver());
    let [stay, before, after] = ["stay", "before", "after"].map(|name| cluster.scratch.gate(name));
    linger::remote(&rt, &stay);
    stay.await_arrival(1);
    let keeper = KeeperHandle::new(&rt, [before.clone(), after.clone()]);
    let former = rt.get(&keeper.pid(&rt)).unwrap();
    let _others = cluster.workers::<2>();
    assert!(send_signal(former, Signal::SIGTERM));
    assert_eq!(before.await_arrival(1), former);
    assert_eq!(rt.get(&keeper.read(&rt)), Ok(5));
    before.open();
    after.await_arrival(1);
    assert_eq!(rt.get(&keeper.read(&rt)), Ok(5));
}

#[test]
fn a_replay_that_makes_other_calls_ends_the_actor() {
    for (counts, arguments) in [([1, 1], [1, 2]), ([1, 2], [1, 1]), ([2, 1], [1, 1])] {
        let (rt, scratch) = (local(1), Scratch::new());
        let journal = JournalHandle::new(&rt, 0);
        rt.get(&journal.waver(&rt, scratch.tally("runs"), counts, arguments))
            .unwrap();
        kill_host(&rt);
        assert_fails(
            rt.get(&journal.entries(&rt)),
            ErrorKind::ActorDied,
            "made other calls",
        );
    }
}

#[test]
fn a_replay_finds_inputs_that_were_released() {
    let rt = local(1);
    let journal = JournalHandle::new(&rt, 0);
    journal.append_length(&rt, vec![0; LARGE + 1]);
    journal.append_length(&rt, rt.put(&vec![0; 5]));
    rt.get(&journal.pid(&rt)).unwrap();
    journal.append_length(&rt, large::remote(&rt, 1));
    for _ in 0..2 {
        assert_eq!(
            rt.get(&journal.entries(&rt)),
            Ok(vec![LARGE as u64 + 1, 5, LARGE as u64])
        );
        kill_host(&rt);
    }
}

#[test]
fn an_actor_whose_input_is_lost_never_comes_back_with_other_state() {
    let cluster = Cluster::start();
    let (host, rt) = (cluster.worker(), cluster.driver());
    let input = large::remote(&rt, 1);
    rt.check(&input).unwrap();
    let journal = JournalHandle::new(&rt, 0);
    rt.get(&journal.append_length(&rt, &input)).unwrap();
    cluster.kill_worker(host.pid());
    let _heir = cluster.worker();
    for text in ["cannot be restored", "lost: its worker went away"] {
        assert_fails(rt.get(&journal.entries(&rt)), ErrorKind::ActorDied, text);
    }
}

#[test]
fn an_actor_that_outlives_an_input_is_saved_before_it_needs_that() {
    let rt = local(1);
    let journal = JournalHandle::new(&rt, 0);
    let host = rt.get(&journal.pid(&rt)).unwrap();
    rt.get(&journal.append_length(&rt, large::remote(&rt, 1)))
        .unwrap();
    let holder = rt
        .stats()
        .unwrap()
        .workers
        .into_iter()
        .find(|worker| worker.held_bytes > 0);
    kill(&rt, holder.unwrap().pid as u32);
    assert_eq!(rt.get(&journal.pid(&rt)), Ok(host));
    kill(&rt, host);
    assert_eq!(rt.get(&journal.entries(&rt)), Ok(vec![LARGE as u64]));
}

#[test]
fn a_frozen_host_loses_its_actor_and_its_late_work_is_refused() {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE]);
    let (frozen, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let journal = JournalHandle::new(&rt.with_checkpoint_every(1), 0);
    journal.append(&rt, 1);
    let (held, next) = (journal.append_after(&rt, 2, &gate), journal.append(&rt, 3));
    gate.await_arrival(1);
    frozen.freeze();
    let heir = cluster.worker();
    gate.await_arrival(2);
    gate.open();
    frozen.thaw();
    until("it rejoins", || cluster.listing(frozen.pid()).is_some());
    assert_eq!((rt.get(&held), rt.get(&next)), (Ok(heir.pid()), Ok(3)));
    cluster.kill_worker(heir.pid());
    assert_eq!(rt.get(&journal.entries(&rt)), Ok(vec![1, 2, 3]));
}

#[test]
fn a_draining_host_hands_its_actor_over_and_no_call_runs_twice() {
    for (ballast, has_uri) in [(0, false), (LARGE, false), (LARGE, true)] {
        let scratch = Scratch::new();
        let uri = if has_uri {
            scratch.path().to_str().unwrap()
        } else {
            ""
        };
        let cluster = Cluster::watched(&[("DISTA_CHECKPOINT_URI", uri)]);
        let (mut leaver, rt) = (cluster.worker(), cluster.driver());
        let (journal, runs) = (
            JournalHandle::new(&rt, ballast),
            cluster.scratch.tally("runs"),
        );
        let append = |entry| drop(journal.append_counted(&rt, entry, &runs, NEVER));
        rt.get(&journal.pid(&rt)).unwrap();
        leaver.signal(Signal::SIGTERM);
        until("it drains", || {
            cluster.listing(leaver.pid()).unwrap().draining
        });

        // With nowhere to go, it serves on.
        (0..100).for_each(append);
        assert_eq!(rt.get(&journal.pid(&rt)), Ok(leaver.pid()));
        let gate = cluster.scratch.gate("gate");
        journal.append_after(&rt, 100, &gate);
        (101..300).for_each(append);
        gate.await_arrival(1);
        let heir = cluster.worker();
        gate.open();
        leaver.await_drained();

        assert_eq!(rt.get(&journal.entries(&rt)), Ok((0..300).collect()));
        assert_eq!(rt.get(&journal.pid(&rt)), Ok(heir.pid()));
        assert_eq!((runs.count(), gate.arrivals.count()), (299, 1));
        let counts = ["actors_moved_total", "actor_restarts_total"];
        assert_eq!(counts.map(|name| cluster.head_metric(name)), [1, 0]);
    }
}

/// Saved through `Codec`. It can tell whether this process decoded it.
struct Coded(u64);

static WAS_DECODED: AtomicBool = AtomicBool::new(false);

impl Codec for Coded {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.0.to_le_bytes());
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        WAS_DECODED.store(true, SeqCst);
        Ok(Self(u64::from_le_bytes(
            bytes.try_into().map_err(dista::Error::codec)?,
        )))
    }
}

#[dista::actor]
impl Coded {
    fn new() -> Self {
        Self(0)
    }

    fn take(&mut self, bytes: Vec<u8>) -> (u64, bool) {
        self.0 += 1 + bytes.len() as u64;
        (self.0, WAS_DECODED.load(SeqCst))
    }
}

/// Makes `calls` calls of `bytes` each, and then kills the actor's host.
fn outgrow_the_log(calls: u64, bytes: usize) {
    let cluster = Cluster::start();
    let (_workers, rt) = (cluster.workers::<2>(), cluster.driver());
    let (coded, argument) = (CodedHandle::new(&rt), vec![0; bytes]);
    let mut peak = 0;
    for _ in 0..calls / 100 {
        let last = (0..100)
            .map(|_| coded.take(&rt, &argument))
            .reduce(|_, last| last);
        rt.get(&last.unwrap()).unwrap();
        peak = peak.max(cluster.head.anonymous_bytes());
    }
    assert!(peak < 80 << 20, "the head grew to {peak} bytes");
    kill_host(&rt);
    assert_eq!(
        rt.get(&coded.take(&rt, vec![0; 0])),
        Ok((calls * (1 + bytes as u64) + 1, true))
    );
}

#[test]
fn a_log_that_grows_is_trimmed_by_snapshots() {
    outgrow_the_log(3000, 50_000);
}

#[test]
#[ignore = "takes minutes"]
fn ten_million_calls_need_no_more_memory() {
    outgrow_the_log(10_000_000, 0);
}

/// Has neither serde nor `Codec`.
struct Plain(usize);

#[dista::actor]
impl Plain {
    fn new() -> Self {
        Self(0)
    }

    fn take(&mut self, bytes: Vec<u8>, runs: Tally) -> usize {
        runs.mark();
        self.0 += bytes.len();
        self.0
    }
}

#[test]
fn a_type_that_cannot_be_saved_replays_everything_on_a_death_or_a_drain() {
    let scratch = Scratch::new();
    let cluster = Cluster::with(&[("DISTA_CHECKPOINT_URI", scratch.path().to_str().unwrap())]);
    let (mut leaver, rt, runs) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.tally("runs"),
    );
    let plain = PlainHandle::new(&rt);
    let take = || rt.get(&plain.take(&rt, vec![0; 10], &runs));
    assert_eq!(take(), Ok(10));
    assert_fails(
        rt.get(&rt.checkpoint(plain)),
        ErrorKind::Codec,
        "neither serde nor `Codec`",
    );
    let _heirs = cluster.workers::<2>();
    leaver.signal(Signal::SIGTERM);
    leaver.await_drained();
    assert_eq!((take(), runs.count()), (Ok(20), 1 + 2));
    kill_host(&rt);
    assert_eq!((take(), runs.count()), (Ok(30), 1 + 2 + 3));
}

#[test]
fn past_its_logs_limit_a_type_that_cannot_be_saved_runs_on_but_cannot_be_restored() {
    const BYTES: usize = 8 << 20;
    let (rt, scratch) = (local(1), Scratch::new());
    let (plain, runs, bytes) = (PlainHandle::new(&rt), scratch.tally("runs"), vec![0; BYTES]);
    for calls in 1..=36 {
        assert_eq!(rt.get(&plain.take(&rt, &bytes, &runs)), Ok(calls * BYTES));
    }
    kill_host(&rt);
    assert_fails(
        rt.get(&plain.take(&rt, vec![0; 0], runs)),
        ErrorKind::ActorDied,
        "passed its limit",
    );
}
