//! Many small values, in every place that they can pile up, under caps that the kernel enforces.
//!
//! Run those at full size with `cargo test --release --tests -- --ignored at_full_size`.

mod common;

use std::time::Duration;
use std::{fs, thread};

use common::{Cap, MIB, Process, local, this_binary};
use dista::{Client, ErrorKind, Result, Runtime};

/// The head's budget, unless it is set.
const BUDGET: usize = 64 * MIB;
/// What a process takes beside users' bytes: its code, its buffers, and a record of each call.
const OVERHEAD: usize = 48 * MIB;

common::programs![
    hold_results,
    shuffle,
    submit_from_a_task,
    submit_from_a_method,
    feed_a_slow_actor,
    spread_an_error,
    hold_small_results,
];

fn number() -> usize {
    std::env::var("NUMBER").unwrap().parse().unwrap()
}

fn private_bytes(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    line.map_or(0, |line| {
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    })
}

/// The most private memory that any one of a program's processes has now.
fn largest_process(pid: u32) -> usize {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let children: String = threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    let children = children
        .split_whitespace()
        .map(|child| largest_process(child.parse().unwrap()));
    children.fold(private_bytes(pid), usize::max)
}

/// Runs a helper program to its end, and returns the most that one of its processes took.
fn peak(cap: &Cap, mut command: std::process::Command, number: usize) -> usize {
    let mut process = Process::spawn(cap.apply(command.env("NUMBER", number.to_string())));
    let start = std::time::Instant::now();
    let mut peak = 0;
    while common::is_alive(process.pid()) {
        assert!(start.elapsed() < Duration::from_secs(300), "it hangs");
        peak = peak.max(largest_process(process.pid()));
        thread::sleep(Duration::from_millis(10));
    }
    assert!(process.await_exit().success());
    assert_eq!(cap.kills(), 0);
    println!("{number}: the largest process took {} MiB", peak / MIB);
    peak
}

fn assert_within_budget(command: std::process::Command, number: usize) {
    let peak = peak(&Cap::new(768 * MIB), command, number);
    assert!(peak < BUDGET + OVERHEAD, "{} MiB", peak / MIB);
}

#[dista::task]
fn bytes(number: usize, len: usize) -> Vec<u8> {
    vec![number as u8; len]
}

#[dista::task]
fn length(value: Vec<u8>) -> usize {
    value.len()
}

fn hold_results() {
    const LEN: usize = 60 << 10;
    let rt = local(2);
    let results: Vec<_> = (0..number())
        .map(|at| bytes::remote(&rt, at, LEN))
        .collect();
    rt.wait(&results, results.len(), None);
    for (at, result) in results.iter().enumerate() {
        assert!(rt.get(result).unwrap() == bytes(at, LEN));
    }
    drop(results);
    common::until("the memory has come back", || {
        rt.stats()
            .unwrap()
            .workers
            .iter()
            .all(|worker| worker.held_bytes == 0)
            && largest_process(std::process::id()) < OVERHEAD
    });
    // Small results travel through the head again.
    let small = bytes::remote(&rt, 0, LEN);
    rt.check(&small).unwrap();
    assert!(
        rt.stats()
            .unwrap()
            .workers
            .iter()
            .all(|worker| worker.held_bytes == 0)
    );
}

#[test]
fn unread_results_spill_and_their_memory_comes_back() {
    assert_within_budget(this_binary("hold_results"), 3_000);
}

#[test]
#[ignore = "needs 2 GiB of disk"]
fn thirty_thousand_unread_results_spill_at_full_size() {
    assert_within_budget(this_binary("hold_results"), 30_000);
}

const PART: usize = 8 << 10;

#[dista::task]
fn split(mapper: usize, parts: usize) -> Vec<Vec<u8>> {
    (0..parts).map(|part| bytes(mapper + part, PART)).collect()
}

#[dista::task]
fn gather(part: usize, values: Vec<Vec<u8>>) -> usize {
    let is_right = |(mapper, value): &(usize, Vec<u8>)| *value == bytes(mapper + part, PART);
    values.into_iter().enumerate().filter(is_right).count()
}

fn shuffle() {
    let (rt, width) = (local(2), number());
    let parts: Vec<_> = (0..width)
        .map(|mapper| split::remote_many(&rt, mapper, width, width))
        .collect();
    let column = |part: usize| -> Vec<_> { parts.iter().map(|row| row[part].clone()).collect() };
    let counts: Vec<_> = (0..width)
        .map(|part| gather::remote(&rt, part, column(part)))
        .collect();
    assert_eq!(rt.get_all(&counts), Ok(vec![width; width]));
}

#[test]
fn a_shuffle_of_small_parts_fits_in_little_address_space() {
    let peak = peak(
        &Cap::AddressSpace(1_500_000 << 10),
        this_binary("shuffle"),
        158,
    );
    assert!(peak < BUDGET + OVERHEAD);
}

#[test]
#[ignore = "needs 2 GiB of disk"]
fn a_shuffle_of_500_by_500_parts_fits_in_little_address_space_at_full_size() {
    let peak = peak(
        &Cap::AddressSpace(1_500_000 << 10),
        this_binary("shuffle"),
        500,
    );
    // The head has a record of each of the 250,000 parts.
    assert!(peak < BUDGET + 2 * OVERHEAD);
}

/// Makes calls far faster than they run, and keeps only the last result.
fn flood(client: &Client, count: usize, len: usize) -> Result<usize> {
    let argument = vec![0; len];
    let mut last = None;
    for _ in 0..count {
        last = Some(length::remote(client, &argument));
    }
    client.get(&last.unwrap())
}

#[dista::task]
fn flood_in_task(client: &Client, count: usize, len: usize) -> Result<usize> {
    flood(client, count, len)
}

/// The large calls, and the tiny ones, as a count and a length.
fn floods() -> [(usize, usize); 2] {
    [(number(), 60_000), (number() * 500 / 3, 1)]
}

fn submit_from_a_task() {
    // With one slot, nothing runs unless the caller gives way.
    let rt = local(1);
    for (count, len) in floods() {
        assert_eq!(rt.get(&flood_in_task::remote(&rt, count, len)), Ok(len));
    }
}

#[test]
fn a_task_that_makes_many_calls_waits_for_room() {
    assert_within_budget(this_binary("submit_from_a_task"), 3_000);
}

#[test]
#[ignore = "is slow without optimisation"]
fn a_task_that_makes_five_million_calls_waits_for_room_at_full_size() {
    assert_within_budget(this_binary("submit_from_a_task"), 30_000);
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Slow(usize);

#[dista::actor]
impl Slow {
    fn new() -> Self {
        Self(0)
    }

    fn take(&mut self, value: Vec<u8>) {
        thread::sleep(Duration::from_millis(5));
        self.0 += value.len();
    }

    fn total(&mut self) -> usize {
        self.0
    }

    fn flood(&mut self, client: &Client, count: usize, len: usize) -> Result<usize> {
        flood(client, count, len)
    }

    /// Polls for a task whose calls queue behind this method.
    fn poll_for_feeder(&mut self, client: &Client, me: SlowHandle, is_timed: bool) -> Result<()> {
        let feeder = send_much_to::remote(client, me);
        let pause = Duration::from_millis(5);
        if is_timed {
            while client.get_timeout(&feeder, pause).is_err() {}
        }
        while !client.ready(&feeder) {
            thread::sleep(pause);
        }
        client.get(&feeder)
    }

    /// Calls itself more often than its limit allows. None of those can run until it returns.
    fn flood_self(&mut self, client: &Client, me: SlowHandle, count: usize) {
        for _ in 0..count {
            drop(me.take(client, vec![0]));
        }
    }
}

fn submit_from_a_method() {
    let rt = local(1);
    let actor = SlowHandle::new(&rt);
    assert_eq!(
        rt.get(&actor.flood(&rt, number(), 60_000_usize)),
        Ok(60_000)
    );
}

#[test]
fn a_method_that_makes_many_calls_waits_for_room() {
    assert_within_budget(this_binary("submit_from_a_method"), 3_000);
}

#[test]
fn a_wait_for_room_that_would_never_end_is_let_through() {
    let rt = Runtime::builder().workers(1).max_queued(8).start().unwrap();
    let actor = SlowHandle::new(&rt);
    rt.get_timeout(&actor.flood_self(&rt, actor, 100_usize), common::PATIENCE)
        .unwrap();
    assert_eq!(rt.get(&actor.total(&rt)), Ok(100));
}

#[dista::task]
fn send_to(client: &Client, actor: SlowHandle) {
    drop(actor.take(client, bytes(0, MIB)));
}

#[dista::task]
fn send_much_to(client: &Client, actor: SlowHandle) {
    for _ in 0..5 {
        drop(actor.take(client, bytes(0, 10 * MIB)));
    }
}

#[test]
fn a_wait_for_room_is_let_through_when_a_method_polls_for_it() {
    let rt = local(1);
    for is_timed in [false, true] {
        let actor = SlowHandle::new(&rt);
        rt.get_timeout(
            &actor.poll_for_feeder(&rt, actor, is_timed),
            common::PATIENCE,
        )
        .unwrap();
        assert_eq!(rt.get(&actor.total(&rt)), Ok(50 * MIB));
    }
}

fn feed_a_slow_actor() {
    let (rt, count) = (local(2), number());
    for is_by_ref in [true, false] {
        let feed = |actor: SlowHandle| {
            if is_by_ref {
                actor.take(&rt, bytes::remote(&rt, 0_usize, MIB))
            } else {
                send_to::remote(&rt, actor)
            }
        };
        let actor = SlowHandle::new(&rt);
        let calls: Vec<_> = (0..count).map(|_| feed(actor)).collect();
        let mut most = 0;
        while rt
            .wait(&calls, count, Some(Duration::from_millis(20)))
            .len()
            < count
        {
            let workers = rt.stats().unwrap().workers;
            most = most.max(workers.iter().map(|it| it.held_bytes as usize).sum());
        }
        assert_eq!(rt.get(&actor.total(&rt)), Ok(count * MIB));
        assert!(most < 100 * MIB, "{} MiB were held", most / MIB);
        rt.kill(actor);
    }
}

#[test]
fn tasks_that_feed_a_slow_actor_are_held_back() {
    assert_within_budget(this_binary("feed_a_slow_actor"), 200);
}

#[test]
#[ignore = "takes half a minute"]
fn two_thousand_tasks_that_feed_a_slow_actor_are_held_back_at_full_size() {
    assert_within_budget(this_binary("feed_a_slow_actor"), 2_000);
}

#[dista::task]
fn fail_at_length(len: usize) -> std::result::Result<Vec<u8>, String> {
    thread::sleep(Duration::from_millis(300));
    Err("x".repeat(len))
}

fn spread_an_error() {
    const LEN: usize = 65_000;
    let rt = local(1);
    let failure = fail_at_length::remote(&rt, LEN);
    let dependants: Vec<_> = (0..number())
        .map(|_| length::remote(&rt, &failure))
        .collect();
    for dependant in &dependants {
        let error = rt.get(dependant).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Task);
        assert!(error.to_string().len() > LEN);
    }
}

#[test]
fn an_error_with_many_dependants_is_kept_once() {
    for dependants in [1_500, 15_000] {
        let peak = peak(
            &Cap::new(768 * MIB),
            this_binary("spread_an_error"),
            dependants,
        );
        assert!(peak < OVERHEAD);
    }
}

fn hold_small_results() {
    const LEN: usize = 1 << 10;
    let rt = Runtime::builder()
        .workers(2)
        .task_retries(0)
        .start()
        .unwrap();
    let results: Vec<_> = (0..number() / LEN)
        .map(|at| bytes::remote(&rt, at, LEN))
        .collect();
    for result in &results {
        rt.check(result).unwrap();
    }
    for (batch, results) in results.chunks(LEN).enumerate() {
        let expected = (0..results.len()).map(|at| bytes(batch * LEN + at, LEN));
        assert!(rt.get_all(results).unwrap().into_iter().eq(expected));
    }
}

#[test]
#[ignore = "needs 2 GiB of disk"]
fn a_job_that_holds_three_times_its_cap_in_results_of_a_kib_spills_at_full_size() {
    peak(
        &Cap::new(512 * MIB),
        this_binary("hold_small_results"),
        1536 * MIB,
    );
}
