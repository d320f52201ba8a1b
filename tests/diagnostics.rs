//! What dista itself tells a driver's user.

mod common;

use std::time::Duration;

use common::{Process, Scratch, Tally, local, this_binary};

common::programs![lose_a_task, lose_an_actor, leave_work, finish_work];

#[track_caller]
fn stderr_of(program: &str) -> String {
    let mut process = Process::spawn(&mut this_binary(program));
    assert!(process.await_exit().success());
    assert_eq!(process.stdout(), "");
    process.stderr()
}

#[dista::task]
fn abort_once(runs: Tally) {
    runs.mark();
    if runs.count() == 1 {
        std::process::abort();
    }
}

fn lose_a_task() {
    let (rt, scratch) = (local(1), Scratch::new());
    rt.get(&abort_once::remote(&rt, scratch.tally("runs")))
        .unwrap();
}

#[test]
fn a_workers_death_is_told_although_the_retry_succeeds() {
    let text = stderr_of("lose_a_task");
    assert!(
        text.contains("SIGABRT") && text.contains("abort_once"),
        "{text}"
    );
}

struct Fragile;

#[dista::actor]
impl Fragile {
    fn new() -> Self {
        Self
    }

    fn abort_once(&mut self, runs: Tally) {
        abort_once(runs);
    }
}

fn lose_an_actor() {
    let (rt, scratch) = (local(1), Scratch::new());
    let actor = FragileHandle::new(&rt);
    rt.get(&actor.abort_once(&rt, scratch.tally("runs")))
        .unwrap();
}

#[test]
fn an_actors_restoration_is_told() {
    let text = stderr_of("lose_an_actor");
    assert!(
        text.contains("Fragile") && text.contains("restored"),
        "{text}"
    );
}

#[dista::task]
fn sleep(time: Duration) {
    std::thread::sleep(time);
}

fn leave_work() {
    let rt = local(1);
    for _ in 0..3 {
        sleep::remote(&rt, Duration::from_secs(60));
    }
}

#[test]
fn work_that_a_driver_leaves_is_counted() {
    let text = stderr_of("leave_work");
    assert!(text.contains("3 unfinished calls"), "{text}");
}

fn finish_work() {
    let rt = local(2);
    rt.get(&sleep::remote(&rt, Duration::ZERO)).unwrap();
    rt.cancel(&sleep::remote(&rt, Duration::from_secs(60)));
    rt.kill(FragileHandle::new(&rt));
}

#[test]
fn a_run_in_which_nothing_goes_wrong_says_nothing() {
    assert_eq!(stderr_of("finish_work"), "");
}
