//! Tasks that crash or hang, and workers that are unfit: who pays for them, and what is left over.

mod common;

use std::time::Duration;
use std::{env, io, process, thread};

use common::samples::{bytes, held};
use common::{
    Cluster, Gate, MIB, PATIENCE, Process, Scratch, Tally, assert_fails, eventually, is_alive,
    local, send_signal, until,
};
use dista::{Client, ErrorKind, ObjectRef, Result, WorkerStats};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

/// The default number of retries, plus one.
const ATTEMPTS: usize = 4;

#[dista::task]
fn pid() -> u32 {
    process::id()
}

fn hang() -> ! {
    loop {
        thread::sleep(PATIENCE);
    }
}

#[derive(Serialize, Deserialize)]
struct Counter(u64);

#[dista::actor]
impl Counter {
    fn new() -> Self {
        Self(0)
    }

    fn add(&mut self, amount: u64) -> u64 {
        self.0 += amount;
        self.0
    }

    fn pid(&self) -> u32 {
        process::id()
    }

    fn add_and_pass(&mut self, amount: u64, gate: Gate) {
        self.0 += amount;
        gate.pass();
    }

    fn add_and_hang(&mut self, amount: u64, runs: Tally) {
        self.0 += amount;
        runs.mark();
        hang();
    }

    fn call_and_hang(&self, client: &Client, other: CounterHandle, runs: Tally) {
        client.get(&other.add(client, 1)).unwrap();
        runs.mark();
        hang();
    }
}

/// Starts a worker without waiting for the head to list it.
fn spawn_worker(cluster: &Cluster, settings: &[(&str, &str)]) -> Process {
    let mut command = Cluster::role("worker");
    Process::spawn(cluster.aim(&mut command).envs(settings.iter().copied()))
}

// A task that always crashes fails alone.

#[dista::task]
fn abort(runs: Tally) -> u32 {
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
    runs.mark();
    process::abort()
}

#[dista::task]
fn await_counter(client: &Client, counter: CounterHandle, gate: Gate, starts: Tally) -> Result<()> {
    starts.mark();
    client.get(&counter.add_and_pass(client, 1, gate))
}

fn assert_waiters_survive(retries: u32) {
    const WAITERS: usize = 4;
    let (rt, scratch) = (local(1), Scratch::new());
    let counter = CounterHandle::new(&rt);
    let gate = scratch.gate("answers");
    let [starts, runs] = ["starts", "runs"].map(|name| scratch.tally(name));
    // Once the actor has its worker, the other worker gets every task.
    assert_eq!(rt.get_timeout(&counter.add(&rt, 0), PATIENCE), Ok(0));
    let waiters = [(); WAITERS].map(|()| await_counter::remote(&rt, counter, &gate, &starts));
    until("every waiter has started", || starts.count() == WAITERS);

    let crash = rt.get_timeout(&abort::remote(&rt.with_retries(retries), &runs), PATIENCE);
    assert_fails(crash, ErrorKind::WorkerDied, "SIGABRT");
    assert!(starts.pids().contains(&runs.pids()[0]));
    gate.open();
    for waiter in &waiters {
        assert_eq!(rt.get_timeout(waiter, PATIENCE), Ok(()));
    }
    assert!(runs.count() <= retries as usize + 1, "{:?}", runs.pids());
}

#[test]
fn tasks_that_wait_survive_one_crash_of_their_worker() {
    assert_waiters_survive(0);
}

#[test]
fn tasks_that_wait_survive_a_task_that_always_crashes() {
    for retries in [3, 8] {
        assert_waiters_survive(retries);
    }
}

/// A parent's children, of which some always abort.
#[derive(Clone, Serialize, Deserialize)]
struct Family {
    /// The runs of each child that aborts.
    bad: Vec<Tally>,
    /// How many tasks lie above the parent, each waiting for the next.
    ancestors: u32,
    parent_runs: Tally,
}

impl Family {
    fn new(scratch: &Scratch, bad: usize, ancestors: u32) -> Self {
        let bad = (0..bad)
            .map(|child| scratch.tally(&format!("child-{child}")))
            .collect();
        Self {
            bad,
            ancestors,
            parent_runs: scratch.tally("parent"),
        }
    }

    #[track_caller]
    fn assert_only_the_bad_failed(&self, outcomes: Result<Vec<Option<ErrorKind>>>) {
        let mut expected = vec![None];
        for _ in &self.bad {
            expected.extend([Some(ErrorKind::WorkerDied), None]);
        }
        assert_eq!(outcomes, Ok(expected));
        let runs: Vec<_> = self.bad.iter().map(Tally::count).collect();
        // When one child takes the parent with it, a run of another, elsewhere, is cancelled and
        // not charged.
        let cancelled = if self.bad.len() > 1 {
            self.parent_runs.count() - 1
        } else {
            0
        };
        let is_within_retries = |runs| (1..=ATTEMPTS + cancelled).contains(runs);
        assert!(runs.iter().all(is_within_retries), "runs: {runs:?}");
    }
}

/// Puts each bad child between two good ones, and returns how each child failed, if it did.
#[dista::task]
fn tolerant_parent(client: &Client, mut family: Family) -> Result<Vec<Option<ErrorKind>>> {
    if family.ancestors > 0 {
        family.ancestors -= 1;
        return client.get(&tolerant_parent::remote(client, family));
    }
    family.parent_runs.mark();
    let mut children = vec![pid::remote(client)];
    for runs in &family.bad {
        children.extend([abort::remote(client, runs), pid::remote(client)]);
    }
    let failure = |child| client.get(child).err().map(|error| error.kind());
    Ok(children.iter().map(failure).collect())
}

fn assert_parent_survives_locally(workers: usize, bad: usize, ancestors: u32) {
    let (rt, scratch) = (local(workers), Scratch::new());
    let family = Family::new(&scratch, bad, ancestors);
    let parent = tolerant_parent::remote(&rt, &family);
    family.assert_only_the_bad_failed(rt.get_timeout(&parent, PATIENCE));
}

fn assert_parent_survives_on_a_restarted_worker(bad: usize, ancestors: u32) {
    let cluster = Cluster::start();
    let mut worker = cluster.worker();
    let rt = cluster.driver();
    let family = Family::new(&cluster.scratch, bad, ancestors);
    let parent = tolerant_parent::remote(&rt, &family);
    until("the parent ends", || {
        if !is_alive(worker.pid()) {
            worker = spawn_worker(&cluster, &[]);
        }
        rt.ready(&parent)
    });
    family.assert_only_the_bad_failed(rt.get(&parent));
}

#[test]
fn a_parent_with_no_crashing_child_succeeds() {
    assert_parent_survives_locally(1, 0, 1);
    assert_parent_survives_on_a_restarted_worker(0, 1);
}

#[test]
fn a_parent_survives_a_crashing_child_on_one_worker() {
    assert_parent_survives_locally(1, 1, 0);
}

#[test]
fn a_parent_survives_a_crashing_child_on_two_workers() {
    assert_parent_survives_locally(2, 1, 0);
}

#[test]
fn a_parent_survives_six_crashing_children_on_one_worker() {
    assert_parent_survives_locally(1, 6, 0);
}

#[test]
fn a_parent_survives_six_crashing_children_on_two_workers() {
    assert_parent_survives_locally(2, 6, 0);
}

#[test]
fn a_grandparent_survives_crashing_grandchildren() {
    for workers in [1, 2] {
        for bad in [1, 6] {
            assert_parent_survives_locally(workers, bad, 1);
        }
    }
}

#[test]
fn a_parent_survives_crashing_children_on_a_clusters_only_worker() {
    for (bad, ancestors) in [(1, 0), (6, 0), (1, 1)] {
        assert_parent_survives_on_a_restarted_worker(bad, ancestors);
    }
}

// A worker that cannot run a call leaves it to the others.

const FAILING_SETUP: (&str, &str) = ("TEST_SETUP_FAILS", "1");
/// Its value is a gate, as JSON.
const SETUP_GATE: &str = "TEST_SETUP_GATE";

#[dista::setup]
fn load_model() -> io::Result<()> {
    if let Ok(gate) = env::var(SETUP_GATE) {
        serde_json::from_str::<Gate>(&gate)?.pass();
    }
    if env::var_os(FAILING_SETUP.0).is_some() {
        return Err(io::Error::other("no such model"));
    }
    Ok(())
}

fn problem(worker: &WorkerStats) -> Option<String> {
    let worker = serde_json::to_value(worker).unwrap();
    worker["problem"].as_str().map(str::to_owned)
}

/// Runs many tasks that have no retry to spend, and checks where.
#[track_caller]
fn assert_tasks_run_on(client: &Client, workers: &[u32]) {
    let client = client.with_retries(0);
    let tasks: Vec<_> = (0..100).map(|_| pid::remote(&client)).collect();
    for task in &tasks {
        assert!(workers.contains(&client.get_timeout(task, PATIENCE).unwrap()));
    }
}

/// Starts an actor that has no retry to spend, and returns its worker.
#[track_caller]
fn host_of_new_actor(client: &Client) -> u32 {
    let counter = CounterHandle::new(&client.with_retries(0));
    client.get_timeout(&counter.pid(client), PATIENCE).unwrap()
}

#[test]
fn a_worker_whose_setup_failed_gets_no_task() {
    let cluster = Cluster::start();
    let _unfit = cluster.worker_with(&[FAILING_SETUP]);
    let fit = cluster.workers::<2>();
    assert_tasks_run_on(&cluster.driver(), &fit.each_ref().map(Process::pid));
    let stats = cluster.stats();
    assert_eq!((stats.tasks_retried, stats.tasks_failed), (0, 0));
}

#[test]
fn a_worker_whose_setup_failed_gets_no_actor() {
    let cluster = Cluster::start();
    // In the middle, so that it is met from whichever end the workers are tried.
    let first = cluster.worker();
    let _unfit = cluster.worker_with(&[FAILING_SETUP]);
    let last = cluster.worker();
    let rt = cluster.driver();
    for _ in 0..2 {
        assert!([first.pid(), last.pid()].contains(&host_of_new_actor(&rt)));
    }
}

#[test]
fn the_status_says_why_a_workers_setup_failed() {
    let cluster = Cluster::start();
    let fit = cluster.worker();
    let unfit = cluster.worker_with(&[FAILING_SETUP]);
    let cause = eventually("the status has a problem", || {
        problem(&cluster.listing(unfit.pid())?)
    });
    assert!(cause.contains("no such model"), "{cause}");
    assert_eq!(problem(&cluster.listing(fit.pid()).unwrap()), None);
}

#[test]
fn a_worker_gets_no_work_until_its_setup_has_ended() {
    let cluster = Cluster::start();
    let gate = cluster.scratch.gate("setup");
    let setting = serde_json::to_string(&gate).unwrap();
    let first = cluster.worker();
    let slow = spawn_worker(&cluster, &[(SETUP_GATE, &setting)]);
    gate.await_arrival(1);
    let last = cluster.worker();
    let rt = cluster.driver();

    let ready = [first.pid(), last.pid()];
    assert_tasks_run_on(&rt, &ready);
    for _ in 0..2 {
        assert!(ready.contains(&host_of_new_actor(&rt)));
    }
    gate.open();
    assert_tasks_run_on(&rt, &[slow.pid()]);
}

#[test]
fn a_task_waits_for_a_busy_worker_rather_than_fail_on_an_unfit_one() {
    let cluster = Cluster::start();
    let fit = cluster.worker();
    let rt = cluster.driver();
    let gate = cluster.scratch.gate("busy");
    held::remote(&rt, &gate);
    gate.await_arrival(1);

    let _unfit = cluster.worker_with(&[FAILING_SETUP]);
    let task = pid::remote(&rt.with_retries(0));
    // Longer than a task waits when no worker is fit.
    let early = rt.get_timeout(&task, Duration::from_secs(6));
    assert_fails(early, ErrorKind::TimedOut, "");
    gate.open();
    assert_eq!(rt.get_timeout(&task, PATIENCE), Ok(fit.pid()));
}

#[test]
fn tasks_fail_with_the_setups_error_if_no_worker_is_fit() {
    let cluster = Cluster::with(&[FAILING_SETUP]);
    let _unfit = cluster.workers::<2>();
    let rt = cluster.driver();
    for task in [(); 10].map(|()| pid::remote(&rt)) {
        let result = rt.get_timeout(&task, PATIENCE);
        assert_fails(result, ErrorKind::Task, "load_model failed: no such model");
    }
}

#[dista::task]
fn read(input: Vec<u8>) -> u32 {
    assert_eq!(input.len(), MIB);
    process::id()
}

/// Starts a worker on a host of its own, and returns it with the address that it advertises. It
/// listens on 127.0.0.1 alone, so that address is closed.
fn unreachable_worker(cluster: &Cluster, node: &str) -> (Process, String) {
    let store = cluster.scratch.folder(node);
    let worker = cluster.worker_with(&[
        ("DISTA_NODE", node),
        ("DISTA_STORE_DIR", store.to_str().unwrap()),
        ("DISTA_ADVERTISE", "127.0.0.2"),
    ]);
    let address = cluster.listing(worker.pid()).unwrap().address;
    (worker, address)
}

/// Keeps the only worker busy until the gate opens.
fn occupy(cluster: &Cluster, client: &Client) -> Gate {
    let gate = cluster.scratch.gate("busy");
    held::remote(client, &gate);
    gate.await_arrival(1);
    gate
}

/// Waits until `reader` has been tried on a worker that cannot use `address`.
#[track_caller]
fn await_problem(cluster: &Cluster, client: &Client, reader: &ObjectRef<u32>, address: &str) {
    until("the status names the address", || {
        assert!(!client.ready(reader), "{:?}", client.get(reader));
        let workers = cluster.stats().workers;
        let mut problems = workers.iter().filter_map(problem);
        problems.any(|problem| problem.contains(address))
    });
}

#[test]
fn a_task_whose_worker_cannot_reach_a_result_runs_on_one_that_can() {
    for retries in [0, 3] {
        let cluster = Cluster::start();
        let (holder, address) = unreachable_worker(&cluster, "far");
        let rt = cluster.driver();
        let input = bytes::remote(&rt, MIB);
        until("the input is made", || rt.ready(&input));
        let busy = occupy(&cluster, &rt);

        let _cut_off = cluster.worker();
        let reader = read::remote(&rt.with_retries(retries), &input);
        await_problem(&cluster, &rt, &reader, &address);
        busy.open();
        assert_eq!(rt.get_timeout(&reader, PATIENCE), Ok(holder.pid()));
        assert_eq!(cluster.stats().tasks_retried, 0);
    }
}

#[test]
fn a_task_whose_worker_cannot_get_its_argument_runs_on_one_that_can() {
    let cluster = Cluster::start();
    let near = cluster.worker();
    let rt = cluster.driver();
    let busy = occupy(&cluster, &rt);

    let (_far, address) = unreachable_worker(&cluster, "far");
    let reader = read::remote(&rt.with_retries(0), vec![1; MIB]);
    await_problem(&cluster, &rt, &reader, &address);
    busy.open();
    assert_eq!(rt.get_timeout(&reader, PATIENCE), Ok(near.pid()));
    assert_eq!(cluster.stats().tasks_retried, 0);
}

#[test]
fn a_task_fails_with_the_address_if_no_worker_can_get_its_input() {
    let cluster = Cluster::start();
    let workers = ["far", "farther"].map(|node| unreachable_worker(&cluster, node));
    let rt = cluster.driver();
    let result = rt.get_timeout(&read::remote(&rt, vec![1; MIB]), PATIENCE);
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io, "{error}");
    let is_named = |(_, address): &(Process, String)| error.to_string().contains(address);
    assert!(workers.iter().any(is_named), "{error}");

    // They are still fit for a task that needs no such input.
    assert_tasks_run_on(&rt, &workers.each_ref().map(|(worker, _)| worker.pid()));
}

// An attempt that dies takes its actors with it.

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Maker {
    Task,
    Scope,
    FinishedChild,
}

/// Returns once the actor has a worker.
#[dista::task]
fn start_counter(client: &Client) -> Result<CounterHandle> {
    let counter = CounterHandle::new(client);
    client.get(&counter.add(client, 0))?;
    Ok(counter)
}

#[dista::task]
fn start_counter_and_pass(client: &Client, maker: Maker, gate: Gate) -> Result<CounterHandle> {
    let pass = |_: &CounterHandle| gate.pass();
    match maker {
        Maker::Task => start_counter(client).inspect(pass),
        Maker::Scope => client.scope(|client| start_counter(client).inspect(pass)),
        Maker::FinishedChild => client.get(&start_counter::remote(client)).inspect(pass),
    }
}

/// Those that have a worker, and those that need one.
fn actors(client: &Client) -> usize {
    let stats = client.stats().unwrap();
    let hosts = stats.workers.iter().filter(|worker| worker.actor != 0);
    hosts.count() + stats.actors_waiting as usize
}

fn assert_one_attempts_actors_remain(maker: Maker, deaths: usize) {
    let (rt, scratch) = (local(2), Scratch::new());
    let gate = scratch.gate("made");
    let task = start_counter_and_pass::remote(&rt, maker, &gate);
    for attempt in 1..=deaths {
        assert!(send_signal(gate.await_arrival(attempt), Signal::SIGKILL));
    }
    gate.await_arrival(deaths + 1);
    gate.open();

    let counter = rt.get_timeout(&task, PATIENCE).unwrap();
    if let Maker::Scope = maker {
        until("no actor is left", || actors(&rt) == 0);
    } else {
        until("one actor is left", || actors(&rt) == 1);
        assert_eq!(rt.get_timeout(&counter.add(&rt, 1), PATIENCE), Ok(1));
    }
}

#[test]
fn an_actor_outlives_the_task_that_made_it_unless_in_a_scope() {
    for maker in [Maker::Task, Maker::Scope, Maker::FinishedChild] {
        assert_one_attempts_actors_remain(maker, 0);
    }
}

#[test]
fn an_actor_ends_with_the_attempt_that_made_it() {
    assert_one_attempts_actors_remain(Maker::Task, 2);
}

#[test]
fn an_actor_ends_with_the_attempt_whose_scope_made_it() {
    assert_one_attempts_actors_remain(Maker::Scope, 2);
}

#[test]
fn an_actor_ends_with_the_attempt_whose_finished_child_made_it() {
    assert_one_attempts_actors_remain(Maker::FinishedChild, 2);
}

#[test]
fn no_actor_is_left_by_a_task_that_died_with_no_retry() {
    for maker in [Maker::Task, Maker::Scope, Maker::FinishedChild] {
        let (rt, scratch) = (local(2), Scratch::new());
        let gate = scratch.gate("made");
        let task = start_counter_and_pass::remote(&rt.with_retries(0), maker, &gate);
        let worker = gate.await_arrival(1);
        assert_eq!(actors(&rt), 1);
        assert!(send_signal(worker, Signal::SIGKILL));
        assert_fails(rt.get_timeout(&task, PATIENCE), ErrorKind::WorkerDied, "");
        until("no actor is left", || actors(&rt) == 0);
    }
}

#[test]
fn an_actor_survives_the_worker_of_a_finished_task_that_made_it() {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("made");
    gate.open();
    let task = start_counter_and_pass::remote(&rt, Maker::Task, &gate);
    let counter = rt.get_timeout(&task, PATIENCE).unwrap();

    let worker = gate.await_arrival(1);
    assert!(send_signal(worker, Signal::SIGKILL));
    until("the head knows", || {
        let workers = rt.stats().unwrap().workers;
        workers.iter().all(|listed| listed.pid != u64::from(worker))
    });
    assert_eq!(rt.get_timeout(&counter.add(&rt, 1), PATIENCE), Ok(1));
}

// A call that never returns does not keep its slot, or its actor, for good.

#[dista::task]
fn mark_and_hang(runs: Tally) {
    runs.mark();
    hang();
}

/// A driver hangs the only slot, does `before_leaving`, and leaves.
fn assert_slot_comes_back(before_leaving: impl FnOnce(&Client, &ObjectRef<()>)) {
    let cluster = Cluster::start();
    let _worker = cluster.worker();
    let runs = cluster.scratch.tally("runs");
    let first = cluster.driver();
    let hung = mark_and_hang::remote(&first, &runs);
    until("the task hangs", || runs.count() == 1);
    before_leaving(&first, &hung);
    drop(hung);
    drop(first);
    until("the driver has left", || cluster.stats().drivers == 0);

    let second = cluster.driver();
    second.get_timeout(&pid::remote(&second), PATIENCE).unwrap();
    assert_eq!(runs.count(), 1);
}

#[test]
fn the_slot_of_a_hung_task_comes_back_when_its_driver_leaves() {
    assert_slot_comes_back(|_, _| {});
}

#[test]
fn the_slot_of_a_hung_task_that_was_cancelled_comes_back_when_its_driver_leaves() {
    assert_slot_comes_back(|client, hung| {
        client.cancel(hung);
        assert_fails(client.get_timeout(hung, PATIENCE), ErrorKind::Cancelled, "");
        until("the head knows", || {
            client.stats().unwrap().tasks_failed == 1
        });
    });
}

const TIME_LIMIT: Duration = Duration::from_millis(300);

/// The method's own limit, rather than that of the wait for it.
#[track_caller]
fn assert_times_out(client: &Client, call: &ObjectRef<()>) {
    until("the call ends", || client.ready(call));
    assert_fails(client.get(call), ErrorKind::TimedOut, "");
}

#[test]
fn a_method_that_returns_soon_after_its_time_limit_keeps_its_effect() {
    let (rt, scratch) = (local(1), Scratch::new());
    let counter = CounterHandle::new(&rt);
    let gate = scratch.gate("late");
    let late = counter.add_and_pass(&rt.with_timeout(TIME_LIMIT), 100, &gate);
    assert_times_out(&rt, &late);
    gate.open();
    assert_eq!(rt.get_timeout(&counter.add(&rt, 1), PATIENCE), Ok(101));
    let host = rt.get_timeout(&counter.pid(&rt), PATIENCE);
    assert_eq!(host, Ok(gate.await_arrival(1)));
}

fn assert_restored_without_hung_call(client: &Client, runs: &Tally) {
    let counter = CounterHandle::new(client);
    counter.add(client, 1);
    let hung = counter.add_and_hang(&client.with_timeout(TIME_LIMIT), 100, runs);
    let queued = counter.add(client, 1);
    assert_times_out(client, &hung);
    let later = counter.add(client, 1);

    assert_eq!(client.get_timeout(&queued, PATIENCE), Ok(2));
    assert_eq!(client.get_timeout(&later, PATIENCE), Ok(3));
    let host = client.get_timeout(&counter.pid(client), PATIENCE).unwrap();
    assert_eq!(runs.count(), 1);
    assert_ne!(runs.pids()[0], host);
}

#[test]
fn a_local_actor_is_restored_without_a_method_that_hangs_past_its_time_limit() {
    let (rt, scratch) = (local(1), Scratch::new());
    assert_restored_without_hung_call(&rt, &scratch.tally("runs"));
}

#[test]
fn a_clusters_actor_is_restored_without_a_method_that_hangs_past_its_time_limit() {
    let cluster = Cluster::start();
    let _workers = cluster.workers::<2>();
    assert_restored_without_hung_call(&cluster.driver(), &cluster.scratch.tally("runs"));
}

#[test]
fn an_actor_ends_if_a_method_that_made_calls_hangs_past_its_time_limit() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (counter, other) = (CounterHandle::new(&rt), CounterHandle::new(&rt));
    let runs = scratch.tally("runs");
    // The other actor starts first, so that its start does not use up the time limit.
    assert_eq!(rt.get_timeout(&other.add(&rt, 0), PATIENCE), Ok(0));
    let hung = counter.call_and_hang(&rt.with_timeout(Duration::from_secs(1)), other, &runs);
    let queued = counter.add(&rt, 1);
    until("the method hangs", || runs.count() == 1);
    assert_times_out(&rt, &hung);

    assert_fails(rt.get_timeout(&queued, PATIENCE), ErrorKind::ActorDied, "");
    let later = rt.get_timeout(&counter.add(&rt, 1), PATIENCE);
    assert_fails(later, ErrorKind::ActorDied, "");
    assert_eq!(rt.get_timeout(&other.add(&rt, 0), PATIENCE), Ok(1));
    assert_eq!(runs.count(), 1);
}

// A crash that loses results is named in their errors.

/// Ends as a process does when the kernel finds no memory for it.
#[dista::task]
fn greedy_reducer(_parts: Vec<Vec<u8>>, runs: Tally) {
    runs.mark();
    send_signal(process::id(), Signal::SIGKILL);
    hang();
}

/// The only worker holds the reducer's inputs, which may not be made again.
fn assert_loss_names(client: &Client, runs: &Tally, causes: &[&str]) {
    let parts = [(); 3].map(|()| bytes::remote(&client.with_retries(0), MIB));
    let reduced = client.get_timeout(&greedy_reducer::remote(client, &parts, runs), PATIENCE);
    assert_eq!(runs.count(), 1);
    // An error begins with its own task's name, so only another's shows that the culprit is named.
    let read_later = client.get_timeout(&read::remote(client, &parts[0]), PATIENCE);
    for cause in causes {
        assert_fails(reduced.clone(), ErrorKind::Lost, cause);
        assert_fails(read_later.clone(), ErrorKind::Lost, cause);
    }
}

#[test]
fn a_local_reducer_that_kills_the_holder_of_its_inputs_is_named_with_the_signal() {
    let (rt, scratch) = (local(1), Scratch::new());
    assert_loss_names(&rt, &scratch.tally("runs"), &["SIGKILL", "greedy_reducer"]);
}

#[test]
fn a_clusters_reducer_that_kills_the_holder_of_its_inputs_is_named() {
    let cluster = Cluster::start();
    let _worker = cluster.worker();
    let runs = cluster.scratch.tally("runs");
    assert_loss_names(&cluster.driver(), &runs, &["greedy_reducer"]);
}
