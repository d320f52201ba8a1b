//! Calls that wait for other calls: what runs meanwhile, and which waits can never end.

mod common;

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, hint, thread};

use common::samples::held;
use common::{Cluster, Gate, PATIENCE, Scratch, Tally, assert_fails, local, until};
use dista::{Client, ErrorKind, ObjectRef, Result};
use serde::{Deserialize, Serialize};

#[dista::task]
fn increment(x: u64) -> u64 {
    x + 1
}

/// Each call that waits without a time limit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Wait {
    Get,
    GetAll,
    Check,
    Location,
    AsCompleted,
    ForAll,
}

impl Wait {
    const ALL: [Self; 6] = [
        Self::Get,
        Self::GetAll,
        Self::Check,
        Self::Location,
        Self::AsCompleted,
        Self::ForAll,
    ];

    /// Waits for every result in this way alone, and returns the values or an error.
    fn on<T>(self, client: &Client, refs: &[ObjectRef<T>]) -> Result<Vec<T>> {
        match self {
            Self::Get => return refs.iter().map(|result| client.get(result)).collect(),
            Self::GetAll => return client.get_all(refs),
            Self::AsCompleted => return client.as_completed(refs).map(|done| done.1).collect(),
            Self::Check => {
                for result in refs {
                    client.check(result)?;
                }
            }
            Self::Location => {
                for result in refs {
                    client.location(result)?;
                }
            }
            Self::ForAll => assert_eq!(client.wait(refs, refs.len(), None).len(), refs.len()),
        }
        assert!(refs.iter().all(|result| client.ready(result)));
        client.get_all(refs)
    }

    fn on_one(self, client: &Client, result: ObjectRef<u64>) -> Result<u64> {
        Ok(self.on(client, &[result])?[0])
    }
}

#[derive(Serialize, Deserialize)]
struct Adder(u64);

#[dista::actor]
impl Adder {
    fn new(base: u64) -> Self {
        Self(base)
    }

    fn add(&self, x: u64) -> u64 {
        self.0 + x
    }

    fn add_after(&self, gate: Gate, x: u64) -> u64 {
        gate.pass();
        self.add(x)
    }
}

// Work that is waited for runs, however many tasks wait.

/// How the result that a method awaits depends on the task that it submitted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Route {
    Direct,
    TaskInput,
    EarlierCall(AdderHandle),
    ConstructorInput,
}

#[derive(Serialize, Deserialize)]
struct Service;

#[dista::actor]
impl Service {
    fn new() -> Self {
        Self
    }

    /// Returns `x + 1`, which takes a task.
    fn answer(&self, client: &Client, route: Route, x: u64) -> Result<u64> {
        match route {
            Route::Direct => client.get(&increment::remote(client, x)),
            Route::TaskInput => {
                let input = increment::remote(client, x);
                Ok(client.get(&increment::remote(client, input))? - 1)
            }
            Route::EarlierCall(adder) => {
                adder.add(client, increment::remote(client, x));
                client.get(&adder.add(client, x + 1))
            }
            Route::ConstructorInput => client.scope(|client| {
                let adder = AdderHandle::new(client, increment::remote(client, x));
                client.get(&adder.add(client, 0))
            }),
        }
    }
}

/// Tasks that each ask a service.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Requests {
    count: u64,
    service: ServiceHandle,
    route: Route,
    wait: Wait,
}

impl Requests {
    fn new(client: &Client, count: u64) -> Self {
        Self {
            count,
            service: ServiceHandle::new(client),
            route: Route::Direct,
            wait: Wait::GetAll,
        }
    }

    fn submit(self, client: &Client) -> ObjectRef<(u64, usize)> {
        DispatcherHandle::new(client).dispatch(client, self)
    }

    #[track_caller]
    fn assert_answered(self, client: &Client, result: &ObjectRef<(u64, usize)>) {
        let limit = PATIENCE * (1 + self.count / 20_000) as u32;
        let (sum, threads) = client.get_timeout(result, limit).unwrap();
        assert_eq!(sum, self.count * (self.count + 1) / 2);
        assert!(threads < 200, "{threads} threads");
    }

    #[track_caller]
    fn assert_finish(self, client: &Client) {
        self.assert_answered(client, &self.submit(client));
    }
}

fn threads() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let count = status
        .lines()
        .find_map(|line| line.strip_prefix("Threads:"));
    count.unwrap().trim().parse().unwrap()
}

/// Returns the answer, and its worker's threads.
#[dista::task]
fn request(client: &Client, requests: Requests, x: u64) -> Result<(u64, usize)> {
    let answer = client.get(&requests.service.answer(client, requests.route, x))?;
    Ok((answer, threads()))
}

#[derive(Serialize, Deserialize)]
struct Dispatcher;

#[dista::actor]
impl Dispatcher {
    fn new() -> Self {
        Self
    }

    /// Returns the sum of the answers, and the most threads that a worker had.
    fn dispatch(&self, client: &Client, requests: Requests) -> Result<(u64, usize)> {
        let tasks: Vec<_> = (0..requests.count)
            .map(|x| request::remote(client, requests, x))
            .collect();
        let answers = requests.wait.on(client, &tasks)?;
        let sum = answers.iter().map(|&(answer, _)| answer).sum();
        let threads = answers.iter().map(|&(_, threads)| threads).max();
        Ok((sum, threads.unwrap()))
    }
}

#[dista::task]
fn await_dispatcher(client: &Client, requests: Requests) -> Result<(u64, usize)> {
    client.get(&requests.submit(client))
}

#[test]
fn a_few_tasks_may_ask_an_actor_that_awaits_a_task_by_any_route() {
    let rt = local(2);
    for route in [
        Route::Direct,
        Route::TaskInput,
        Route::EarlierCall(AdderHandle::new(&rt, 0)),
        Route::ConstructorInput,
    ] {
        let mut requests = Requests::new(&rt, 20);
        requests.route = route;
        requests.assert_finish(&rt);
    }
}

#[test]
fn hundreds_of_tasks_may_ask_an_actor_that_awaits_a_task() {
    for workers in [2, 1] {
        let rt = local(workers);
        Requests::new(&rt, 300).assert_finish(&rt);
    }
}

#[test]
fn thousands_of_tasks_may_ask_an_actor_that_awaits_a_task() {
    let rt = local(2);
    Requests::new(&rt, 3_000).assert_finish(&rt);
}

#[test]
#[ignore = "slow without optimisation"]
fn a_hundred_thousand_tasks_may_ask_an_actor_that_awaits_a_task_at_full_size() {
    let rt = local(2);
    Requests::new(&rt, 100_000).assert_finish(&rt);
}

#[test]
fn the_asking_tasks_may_be_awaited_in_any_way() {
    for wait in [Wait::AsCompleted, Wait::ForAll] {
        let rt = local(2);
        let mut requests = Requests::new(&rt, 300);
        requests.wait = wait;
        requests.assert_finish(&rt);
    }
}

#[test]
fn a_task_may_await_the_actor_that_submits_the_asking_tasks() {
    let rt = local(2);
    let requests = Requests::new(&rt, 300);
    requests.assert_answered(&rt, &await_dispatcher::remote(&rt, requests));
}

#[test]
fn the_input_of_an_awaited_task_runs_among_hundreds_that_wait() {
    let rt = local(2);
    let mut requests = Requests::new(&rt, 300);
    requests.route = Route::TaskInput;
    requests.assert_finish(&rt);
}

#[test]
fn the_input_of_an_earlier_call_runs_among_hundreds_that_wait() {
    let rt = local(2);
    let mut requests = Requests::new(&rt, 300);
    requests.route = Route::EarlierCall(AdderHandle::new(&rt, 0));
    requests.assert_finish(&rt);
}

#[test]
fn the_input_of_a_constructor_runs_among_hundreds_that_wait() {
    let rt = local(2);
    // More, because the worker that is forked for the new actor takes tasks too.
    let mut requests = Requests::new(&rt, 600);
    requests.route = Route::ConstructorInput;
    requests.assert_finish(&rt);
}

// A task that is blocked on a waiting task lends its slot.

static LOCK: Mutex<()> = Mutex::new(());

/// Opens `started`, then takes the lock. Returns whether another task had it.
#[dista::task]
fn take_lock(started: Gate) -> bool {
    let was_held = LOCK.try_lock().is_err();
    started.open();
    drop(LOCK.lock().unwrap());
    was_held
}

#[dista::task]
fn await_child_under_lock(client: &Client, started: Gate) -> Result<u64> {
    let locker = take_lock::remote(client, started);
    let guard = LOCK.lock().unwrap();
    let answer = client.get(&increment::remote(client, 1))?;
    drop(guard);
    client.get(&locker)?;
    Ok(answer)
}

#[test]
fn a_task_may_await_one_child_while_it_holds_a_lock_that_another_needs() {
    let (rt, scratch) = (local(1), Scratch::new());
    let parent = await_child_under_lock::remote(&rt, scratch.gate("started"));
    assert_eq!(rt.get_timeout(&parent, PATIENCE), Ok(2));
}

/// The awaited child has no input until a child that needs the lock has taken the slot.
#[dista::task]
fn await_late_child_under_lock(
    client: &Client,
    adder: AdderHandle,
    started: Gate,
    lockers: usize,
) -> Result<Vec<bool>> {
    let lockers: Vec<_> = (0..lockers)
        .map(|_| take_lock::remote(client, &started))
        .collect();
    let guard = LOCK.lock().unwrap();
    let input = adder.add_after(client, started, 1);
    client.get(&increment::remote(client, input))?;
    drop(guard);
    client.get_all(&lockers)
}

#[test]
fn a_child_that_is_blocked_on_its_parents_lock_lends_its_slot() {
    for lockers in [1, 3] {
        let (rt, scratch) = (local(1), Scratch::new());
        let adder = AdderHandle::new(&rt, 0);
        let parent =
            await_late_child_under_lock::remote(&rt, adder, scratch.gate("started"), lockers);
        let were_blocked = rt.get_timeout(&parent, PATIENCE).unwrap();
        assert!(were_blocked.contains(&true));
    }
}

static RECEIVER: Mutex<Option<mpsc::Receiver<u64>>> = Mutex::new(None);

#[dista::task]
fn receive(started: Gate) -> u64 {
    let receiver = RECEIVER.lock().unwrap().take().unwrap();
    started.open();
    receiver.recv().unwrap()
}

#[dista::task]
fn send_late_answer(client: &Client, adder: AdderHandle, started: Gate) -> Result<u64> {
    let (sender, receiver) = mpsc::channel();
    *RECEIVER.lock().unwrap() = Some(receiver);
    let received = receive::remote(client, &started);
    let input = adder.add_after(client, started, 1);
    let answer = client.get(&increment::remote(client, input))?;
    sender.send(answer).unwrap();
    client.get(&received)
}

#[test]
fn a_child_that_is_blocked_on_its_parents_channel_lends_its_slot() {
    let (rt, scratch) = (local(1), Scratch::new());
    let parent = send_late_answer::remote(&rt, AdderHandle::new(&rt, 0), scratch.gate("started"));
    assert_eq!(rt.get_timeout(&parent, PATIENCE), Ok(2));
}

#[dista::task]
fn mark(runs: Tally, x: u64) -> u64 {
    runs.mark();
    x
}

#[dista::task]
fn await_late_mark(client: &Client, adder: AdderHandle, gate: Gate, runs: Tally) -> Result<u64> {
    let input = adder.add_after(client, gate, 1);
    client.get(&mark::remote(client, runs, input))
}

/// Ways to use no CPU that end without another task's help.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Pause {
    Sleep,
    ChildProcess,
}

/// Opens `started`, then pauses. Returns how many `runs` there were by the end.
#[dista::task]
fn pause_in_slot(pause: Pause, started: Gate, runs: Tally) -> usize {
    started.open();
    match pause {
        Pause::Sleep => thread::sleep(Duration::from_secs(5)),
        Pause::ChildProcess => assert!(Command::new("sleep").arg("5").status().unwrap().success()),
    }
    runs.count()
}

fn assert_keeps_its_slot(pause: Pause) {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("input");
    let runs = scratch.tally("runs");
    let waiter = await_late_mark::remote(&rt, AdderHandle::new(&rt, 0), &gate, &runs);
    gate.await_arrival(1);

    let runs_meanwhile = pause_in_slot::remote(&rt, pause, &gate, &runs);
    assert_eq!(rt.get_timeout(&runs_meanwhile, PATIENCE), Ok(0));
    assert_eq!(rt.get_timeout(&waiter, PATIENCE), Ok(1));
}

#[test]
fn a_task_that_sleeps_keeps_its_slot() {
    assert_keeps_its_slot(Pause::Sleep);
}

#[test]
fn a_task_that_waits_for_a_child_process_keeps_its_slot() {
    assert_keeps_its_slot(Pause::ChildProcess);
}

// Tasks that have waited take turns, and are never kept waiting for good.

/// Returns how many tasks were computing when it began to, itself included.
#[dista::task]
fn wait_then_compute(
    client: &Client,
    adder: AdderHandle,
    gate: Gate,
    starts: Tally,
    time: Duration,
) -> Result<usize> {
    static COMPUTING: AtomicUsize = AtomicUsize::new(0);
    starts.mark();
    client.get(&adder.add_after(client, gate, 0))?;

    let computing = COMPUTING.fetch_add(1, SeqCst) + 1;
    let start = Instant::now();
    while start.elapsed() < time {
        hint::spin_loop();
    }
    COMPUTING.fetch_sub(1, SeqCst);
    Ok(computing)
}

fn assert_compute_in_turn(count: usize, time: Duration) {
    let (rt, scratch) = (local(1), Scratch::new());
    let adder = AdderHandle::new(&rt, 0);
    let gate = scratch.gate("answers");
    let starts = scratch.tally("starts");
    // Once the actor has its worker, the other worker gets every task.
    assert_eq!(rt.get_timeout(&adder.add(&rt, 0), PATIENCE), Ok(0));
    let tasks: Vec<_> = (0..count)
        .map(|_| wait_then_compute::remote(&rt, adder, &gate, &starts, time))
        .collect();
    until("every task has started", || starts.count() == count);
    assert!(starts.pids().array_windows().all(|[a, b]| a == b));

    gate.open();
    let computing: Vec<_> = tasks
        .iter()
        .map(|task| rt.get_timeout(task, PATIENCE).unwrap())
        .collect();
    assert_eq!(computing, vec![1; count]);
}

#[test]
fn tasks_that_have_waited_compute_briefly_one_at_a_time() {
    assert_compute_in_turn(8, Duration::from_millis(10));
}

#[test]
fn tasks_that_have_waited_compute_one_at_a_time_however_long_the_queue() {
    assert_compute_in_turn(8, Duration::from_millis(500));
}

#[test]
fn tasks_that_have_waited_compute_one_at_a_time_however_long_each_takes() {
    assert_compute_in_turn(2, Duration::from_secs(3));
}

/// Opens `started`, then polls at that interval until it is cancelled.
#[dista::task]
fn endless(client: &Client, started: Gate, interval: Duration) -> u64 {
    started.open();
    while !client.is_cancelled() {
        thread::sleep(interval);
    }
    0
}

/// One that keeps a core busy, and one that uses almost no CPU.
const INTERVALS: [Duration; 2] = [Duration::ZERO, Duration::from_millis(100)];

#[dista::task]
fn give_up_on_child(client: &Client, started: Gate, interval: Duration) {
    let child = endless::remote(client, &started, interval);
    while !started.is_open() {
        let result = client.get_timeout(&child, Duration::from_millis(100));
        assert_fails(result, ErrorKind::TimedOut, "");
    }
    client.cancel(&child);
}

#[test]
fn a_task_goes_on_after_a_timeout_although_its_endless_child_has_the_slot() {
    for interval in INTERVALS {
        let (rt, scratch) = (local(1), Scratch::new());
        let parent = give_up_on_child::remote(&rt, scratch.gate("started"), interval);
        assert_eq!(rt.get_timeout(&parent, PATIENCE), Ok(()));
    }
}

#[dista::task]
fn race_child(
    client: &Client,
    adder: AdderHandle,
    started: Gate,
    interval: Duration,
) -> Vec<usize> {
    let both = [
        endless::remote(client, &started, interval),
        adder.add_after(client, &started, 1),
    ];
    let finished = client.wait(&both, 1, None);
    client.cancel(&both[0]);
    finished
}

#[test]
fn a_task_goes_on_after_a_first_result_although_its_endless_child_has_the_slot() {
    for interval in INTERVALS {
        let (rt, scratch) = (local(1), Scratch::new());
        let adder = AdderHandle::new(&rt, 0);
        let parent = race_child::remote(&rt, adder, scratch.gate("started"), interval);
        assert_eq!(rt.get_timeout(&parent, PATIENCE), Ok(vec![1]));
    }
}

#[dista::task]
fn await_late_answer(client: &Client, adder: AdderHandle, gate: Gate) -> Result<u64> {
    client.get(&adder.add_after(client, gate, 1))
}

#[test]
fn a_task_that_has_waited_goes_on_although_a_background_task_has_the_slot() {
    for interval in INTERVALS {
        let (rt, scratch) = (local(1), Scratch::new());
        let gate = scratch.gate("answer");
        let waiter = await_late_answer::remote(&rt, AdderHandle::new(&rt, 0), &gate);
        gate.await_arrival(1);

        let background = endless::remote(&rt, &gate, interval);
        assert_eq!(rt.get_timeout(&waiter, PATIENCE), Ok(1));
        assert!(!rt.ready(&background));
        rt.cancel(&background);
    }
}

// Waits that can never end, and waits that only look so.

/// Long enough for the head to find a cycle, if it were going to.
const TIME_TO_DETECT: Duration = Duration::from_millis(1500);

/// How a method comes to wait for a later call to its own actor.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Cycle {
    Itself,
    ThroughActor(PeerHandle),
    /// Each of this many tasks waits for the next.
    ThroughTasks(u32),
    /// Each of this many tasks is the input of the next.
    ThroughInputs(u32),
    /// This many calls queue behind one that lacks its input.
    ThroughQueue(AdderHandle, u32),
}

#[derive(Serialize, Deserialize)]
struct Peer;

#[dista::actor]
impl Peer {
    fn new() -> Self {
        Self
    }

    fn echo(&self, x: u64) -> u64 {
        x
    }

    fn mark(&self, runs: Tally) -> u64 {
        runs.mark() as u64
    }

    /// Waits for a call to `target`, which closes the cycle if that is this actor.
    fn call(&self, client: &Client, target: PeerHandle, cycle: Cycle, wait: Wait) -> Result<u64> {
        let awaited = match cycle {
            Cycle::Itself => target.echo(client, 0),
            Cycle::ThroughActor(other) => other.call(client, target, Cycle::Itself, wait),
            Cycle::ThroughTasks(count) => relay::remote(client, target, count, wait),
            Cycle::ThroughInputs(count) => (0..count).fold(target.echo(client, 0), |input, _| {
                increment::remote(client, input)
            }),
            Cycle::ThroughQueue(adder, count) => {
                adder.add(client, target.echo(client, 0));
                for _ in 0..count {
                    adder.add(client, 0);
                }
                adder.add(client, 0)
            }
        };
        wait.on_one(client, awaited)
    }

    fn await_itself_and_a_task(&self, client: &Client, me: PeerHandle, wait: Wait) -> Result<u64> {
        let both = [increment::remote(client, 0), me.echo(client, 0)];
        Ok(wait.on(client, &both)?.iter().sum())
    }

    /// Waits for its own actor or for a task, which asks `target` once the gate is open.
    fn await_either(
        &self,
        client: &Client,
        me: PeerHandle,
        target: PeerHandle,
        gate: Gate,
        runs: Tally,
    ) -> Result<u64> {
        let both = [
            me.mark(client, runs),
            echo_after::remote(client, target, gate),
        ];
        let finished = client.wait(&both, 1, None);
        client.get(&both[finished[0]])
    }

    /// Waits twice for a call to `other`, each time with a limit. That call waits for this actor.
    fn await_cycle_with_limits(
        &self,
        client: &Client,
        me: PeerHandle,
        other: PeerHandle,
        runs: Tally,
    ) {
        let awaited = [other.call(client, me, Cycle::Itself, Wait::Get)];
        let result = client.get_timeout(&awaited[0], TIME_TO_DETECT);
        assert_fails(result, ErrorKind::TimedOut, "");
        assert!(client.wait(&awaited, 1, Some(TIME_TO_DETECT)).is_empty());
        mark::remote(client, runs, &awaited[0]);
    }
}

#[dista::task]
fn relay(client: &Client, target: PeerHandle, count: u32, wait: Wait) -> Result<u64> {
    let awaited = if count == 1 {
        target.echo(client, 0)
    } else {
        relay::remote(client, target, count - 1, wait)
    };
    wait.on_one(client, awaited)
}

#[dista::task]
fn echo_after(client: &Client, target: PeerHandle, gate: Gate) -> Result<u64> {
    gate.pass();
    client.get(&target.echo(client, 7))
}

/// Also checks that the actor goes on.
#[track_caller]
fn assert_deadlock(client: &Client, peer: PeerHandle, result: &ObjectRef<u64>) {
    let result = client.get_timeout(result, PATIENCE);
    assert_fails(result, ErrorKind::Deadlock, "Peer");
    assert_eq!(client.get_timeout(&peer.echo(client, 1), PATIENCE), Ok(1));
}

fn short_cycles(client: &Client) -> [Cycle; 5] {
    [
        Cycle::Itself,
        Cycle::ThroughActor(PeerHandle::new(client)),
        Cycle::ThroughTasks(3),
        Cycle::ThroughInputs(3),
        Cycle::ThroughQueue(AdderHandle::new(client, 0), 3),
    ]
}

fn assert_finds_short_cycles(wait: Wait) {
    let rt = local(1);
    let peer = PeerHandle::new(&rt);
    for cycle in short_cycles(&rt) {
        println!("{wait:?}, {cycle:?}");
        assert_deadlock(&rt, peer, &peer.call(&rt, peer, cycle, wait));
    }
    assert_deadlock(&rt, peer, &peer.await_itself_and_a_task(&rt, peer, wait));
}

#[test]
fn a_cycle_of_calls_for_a_value_or_an_outcome_is_a_deadlock() {
    for wait in [Wait::Get, Wait::GetAll, Wait::Check, Wait::Location] {
        assert_finds_short_cycles(wait);
    }
}

#[test]
fn a_cycle_of_as_completed_is_a_deadlock() {
    assert_finds_short_cycles(Wait::AsCompleted);
}

#[test]
fn a_cycle_of_wait_is_a_deadlock() {
    assert_finds_short_cycles(Wait::ForAll);
}

#[test]
fn a_cycle_through_twenty_thousand_inputs_is_a_deadlock() {
    let rt = local(1);
    let peer = PeerHandle::new(&rt);
    let cycle = Cycle::ThroughInputs(20_000);
    assert_deadlock(&rt, peer, &peer.call(&rt, peer, cycle, Wait::Get));
}

#[test]
fn a_cycle_through_twenty_thousand_queued_calls_is_a_deadlock() {
    let rt = local(1);
    let peer = PeerHandle::new(&rt);
    let cycle = Cycle::ThroughQueue(AdderHandle::new(&rt, 0), 20_000);
    assert_deadlock(&rt, peer, &peer.call(&rt, peer, cycle, Wait::Get));
}

#[test]
fn a_chain_of_waits_that_does_not_close_is_no_deadlock() {
    let rt = local(1);
    let (peer, target) = (PeerHandle::new(&rt), PeerHandle::new(&rt));
    for cycle in short_cycles(&rt) {
        for wait in Wait::ALL {
            let result = rt.get_timeout(&peer.call(&rt, target, cycle, wait), PATIENCE);
            assert!(result.is_ok(), "{wait:?}, {cycle:?}: {result:?}");
        }
    }
}

#[test]
fn a_cycle_that_has_a_wait_with_a_time_limit_is_no_deadlock() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (peer, other) = (PeerHandle::new(&rt), PeerHandle::new(&rt));
    let runs = scratch.tally("runs");
    let result = peer.await_cycle_with_limits(&rt, peer, other, &runs);
    assert_eq!(rt.get_timeout(&result, PATIENCE), Ok(()));
    until("the awaited call succeeds", || runs.count() == 1);
}

#[test]
fn a_wait_for_any_result_is_no_deadlock_while_one_can_finish() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (peer, other) = (PeerHandle::new(&rt), PeerHandle::new(&rt));
    let gate = scratch.gate("task");
    let runs = scratch.tally("runs");
    let result = peer.await_either(&rt, peer, other, &gate, &runs);
    gate.await_arrival(1);
    let early = rt.get_timeout(&result, TIME_TO_DETECT);
    assert_fails(early, ErrorKind::TimedOut, "");

    gate.open();
    assert_eq!(rt.get_timeout(&result, PATIENCE), Ok(7));
    until("the call to itself runs", || runs.count() == 1);
}

#[test]
fn a_wait_for_any_result_is_a_deadlock_once_none_can_finish() {
    let (rt, scratch) = (local(1), Scratch::new());
    let peer = PeerHandle::new(&rt);
    let gate = scratch.gate("task");
    let result = peer.await_either(&rt, peer, peer, &gate, scratch.tally("runs"));
    gate.await_arrival(1);
    gate.open();
    assert_deadlock(&rt, peer, &result);
}

// A task that waits for a worker of its own holds up no other task.

const SLOTS: usize = 16;

/// Waits at `all`. Then one task on each worker stays, and waits at `long`.
#[dista::task]
fn stay_if_first(all: Gate, long: Gate) {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    all.pass();
    if !IS_TAKEN.swap(true, SeqCst) {
        long.arrivals.mark();
        // Unlike `pass`, this outlasts the test's patience.
        while !long.is_open() {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

#[derive(Clone, Copy)]
enum Submitter {
    SameDriver,
    AnotherDriver,
}

/// Every worker runs a long task when a task with `retries` loses its first attempt.
fn assert_work_goes_on(workers: usize, retries: u32, submitter: Submitter) {
    let cluster = Cluster::start();
    let [first_attempt, all, long] =
        ["first", "all", "long"].map(|name| cluster.scratch.gate(name));
    let victim = cluster.worker();
    let rt = cluster.driver();
    let another = cluster.driver();
    let retried = held::remote(&rt.with_retries(retries), &first_attempt);
    first_attempt.await_arrival(1);

    let slots = SLOTS.to_string();
    let _workers: Vec<_> = (0..workers)
        .map(|_| cluster.worker_with(&[("DISTA_WORKER_SLOTS", &slots)]))
        .collect();
    // Filling every slot is the way to get a task onto each worker.
    let fillers: Vec<_> = (0..workers * SLOTS)
        .map(|_| stay_if_first::remote(&rt.with_retries(0), &all, &long))
        .collect();
    all.await_arrival(fillers.len());
    all.open();
    long.await_arrival(workers);
    let short = fillers.len() - workers;
    assert_eq!(rt.wait(&fillers, short, Some(PATIENCE)).len(), short);

    cluster.kill_worker(victim.pid());
    first_attempt.open();
    assert_eq!(cluster.stats().tasks_retried, 1);
    let client = match submitter {
        Submitter::SameDriver => &rt,
        Submitter::AnotherDriver => &another,
    };
    for round in 0..3 {
        let tasks: Vec<_> = (0..100).map(|_| increment::remote(client, round)).collect();
        for task in &tasks {
            assert_eq!(client.get_timeout(task, PATIENCE), Ok(round + 1));
        }
    }

    long.open();
    assert_eq!(rt.get_timeout(&retried, PATIENCE), Ok(()));
}

#[test]
fn work_goes_on_beside_long_tasks_and_an_early_retry() {
    assert_work_goes_on(2, 3, Submitter::SameDriver);
}

#[test]
fn a_drivers_work_goes_on_beside_long_tasks_and_its_last_retry() {
    for workers in [1, 2] {
        assert_work_goes_on(workers, 1, Submitter::SameDriver);
    }
}

#[test]
fn a_drivers_work_goes_on_beside_long_tasks_and_another_drivers_last_retry() {
    for workers in [1, 2] {
        assert_work_goes_on(workers, 1, Submitter::AnotherDriver);
    }
}

/// Ways for a method to wait that are not a plain `get` on its own client.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Detour {
    KeptClient,
    OtherThread,
    Polling,
}

struct Keeper(Client);

#[dista::actor]
impl Keeper {
    fn new(client: &Client) -> Self {
        Self(client.clone())
    }

    fn increment(&mut self, detour: Detour, gate: Gate, x: u64) -> Result<u64> {
        gate.pass();
        let client = &self.0;
        let result = increment::remote(client, x);
        match detour {
            Detour::KeptClient => {}
            Detour::OtherThread => thread::scope(|scope| {
                scope.spawn(|| client.check(&result).unwrap());
            }),
            Detour::Polling => {
                while !client.ready(&result) {
                    thread::sleep(Duration::from_millis(1));
                }
            }
        }
        client.get(&result)
    }

    fn await_self(&mut self, me: KeeperHandle) -> Result<u64> {
        self.0.get(&me.zero(&self.0))
    }

    fn zero(&mut self) -> u64 {
        0
    }
}

#[dista::task]
fn ask_keeper(
    client: &Client,
    keeper: KeeperHandle,
    detour: Detour,
    gate: Gate,
    started: Tally,
    x: u64,
) -> Result<u64> {
    started.mark();
    client.get(&keeper.increment(client, detour, gate, x))
}

#[test]
fn what_a_method_needs_runs_however_the_method_waits() {
    for detour in [Detour::KeptClient, Detour::OtherThread, Detour::Polling] {
        let (rt, scratch) = (local(1), Scratch::new());
        let (gate, started) = (scratch.gate("go"), scratch.tally("started"));
        let keeper = KeeperHandle::new(&rt);
        let answers: Vec<_> = (0..200)
            .map(|x| ask_keeper::remote(&rt, keeper, detour, &gate, &started, x))
            .collect();
        until("the worker is crowded", || started.count() >= 128);
        gate.open();
        assert_eq!(
            rt.wait(&answers, 200, Some(PATIENCE)).len(),
            200,
            "{detour:?}"
        );
        assert_eq!(rt.get_all(&answers), Ok((1..=200).collect()));
    }
}

#[test]
fn a_deadlock_through_a_kept_client_is_found() {
    let rt = local(1);
    let keeper = KeeperHandle::new(&rt);
    let error = rt
        .get_timeout(&keeper.await_self(&rt, keeper), PATIENCE)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock);
}

#[dista::task]
fn poll_for_lock(started: Gate) {
    started.open();
    while LOCK.try_lock().is_err() {
        thread::sleep(Duration::from_millis(10));
    }
}

#[dista::task]
fn await_method_under_polled_lock(
    client: &Client,
    adder: AdderHandle,
    started: Gate,
) -> Result<u64> {
    let guard = LOCK.lock().unwrap();
    let poller = poll_for_lock::remote(client, &started);
    let answer = client.get(&adder.add_after(client, started, 1));
    drop(guard);
    client.get(&poller)?;
    answer
}

#[test]
fn a_child_that_polls_for_its_parents_lock_ends() {
    let (rt, scratch) = (local(1), Scratch::new());
    let adder = AdderHandle::new(&rt, 0);
    let parent = await_method_under_polled_lock::remote(&rt, adder, scratch.gate("started"));
    assert_eq!(rt.get_timeout(&parent, PATIENCE * 2), Ok(1));
}

struct Mourned(Gate);

#[dista::actor]
impl Mourned {
    fn new(dropped: Gate) -> Self {
        Self(dropped)
    }

    fn await_task(&mut self, client: &Client, started: Gate, never: Gate) -> Result<()> {
        client.get(&open_then_wait::remote(client, started, never))
    }
}

impl Drop for Mourned {
    fn drop(&mut self) {
        self.0.open();
    }
}

#[dista::task]
fn open_then_wait(first: Gate, second: Gate) {
    first.open();
    second.pass();
}

#[test]
fn a_waiting_method_is_woken_when_its_actor_ends() {
    // Local mode would dismiss the actor's worker, perhaps before the state is dropped.
    let (cluster, scratch) = (Cluster::start(), Scratch::new());
    let _workers = [cluster.worker(), cluster.worker()];
    let rt = cluster.driver();
    let [dropped, started, never] = ["dropped", "started", "never"].map(|name| scratch.gate(name));
    let actor = MournedHandle::new(&rt, &dropped);
    let call = actor.await_task(&rt, &started, &never);
    until("the task has started", || started.is_open());
    rt.cancel(&call);
    rt.kill(actor);
    until("the actor is dropped", || dropped.is_open());
}
