//! The orchestrator of `examples/pipeline.rs`, when a step's result is lost.

mod common;
#[allow(dead_code, reason = "its `main`")]
#[path = "../examples/pipeline.rs"]
mod pipeline;

use common::{assert_fails, is_alive, local, send_signal, until};
use dista::{Client, ErrorKind, ObjectRef};
use nix::sys::signal::Signal;

fn kill_holder<T>(client: &Client, result: &ObjectRef<T>) {
    let holder = client
        .location(result)
        .unwrap()
        .expect("a stored result")
        .address;
    let workers = client.stats().unwrap().workers;
    let pid = workers
        .iter()
        .find(|worker| worker.address == holder)
        .unwrap()
        .pid as u32;
    assert!(send_signal(pid, Signal::SIGKILL));
    until("the holder is dead", || !is_alive(pid));
}

#[test]
fn a_step_whose_result_died_with_its_worker_runs_again_and_gives_the_same_total() {
    let rt = local(2);
    let undisturbed = pipeline::run(&rt, |_, outcome, _| assert!(outcome.is_ok())).unwrap();
    assert_eq!(undisturbed, (0..400_000).step_by(2).sum::<u64>());

    let mut attempts = Vec::new();
    let total = pipeline::run(&rt, |step, outcome, outputs| {
        attempts.push((
            step.to_owned(),
            outcome.as_ref().err().map(dista::Error::kind),
        ));
        if attempts.len() == 2 {
            kill_holder(&rt, &outputs.filtered[0]);
        }
    });
    assert_eq!(total.unwrap(), undisturbed);
    assert_eq!(attempts[2], ("total".into(), Some(ErrorKind::Lost)));
    assert_eq!(attempts[3].0, "filter");
}

#[test]
fn a_step_whose_input_is_always_lost_ends_the_run() {
    let rt = local(1);
    let total = pipeline::run(&rt, |step, _, outputs| {
        if step == "load" {
            kill_holder(&rt, &outputs.loaded[0]);
        }
    });
    assert_fails(total, ErrorKind::Lost, "its worker went away");
}
