//! One `dista head`, shared by several programs and drivers.

mod common;

use std::process::Command;
use std::time::Duration;

use common::{Cluster, Gate, PATIENCE, Process, Scratch, this_binary, until};
use dista::{DriverStats, Runtime};
use nix::sys::signal::Signal;

#[dista::task]
fn pid() -> u32 {
    std::process::id()
}

#[dista::task]
fn nap() {
    std::thread::sleep(Duration::from_millis(20));
}

#[dista::task]
fn largest_inline_result(gate: Gate) -> Vec<u8> {
    gate.pass();
    vec![7; 60_000]
}

fn generic_head(settings: &[(&str, &str)]) -> Cluster {
    let mut head = Command::new(env!("CARGO_BIN_EXE_dista"));
    head.arg("head");
    Cluster::with_head(head, settings)
}

#[test]
fn two_programs_run_at_once_and_each_only_on_its_own_workers() {
    let cluster = generic_head(&[]);
    let drivers = ["one", "two"].map(|build| cluster.builder().build_id(build).start().unwrap());
    let tasks = drivers
        .each_ref()
        .map(|rt| Vec::from_iter((0..500).map(|_| pid::remote(rt))));
    let workers = ["one", "two"].map(|build| cluster.worker_with(&[("DISTA_BUILD_ID", build)]));
    for ((rt, tasks), worker) in drivers.iter().zip(tasks).zip(&workers) {
        assert_eq!(rt.get_all(&tasks).unwrap(), [worker.pid(); 500]);
    }
    let stats = cluster.stats();
    assert_eq!(
        (stats.builds.len(), stats.drivers, stats.tasks_done),
        (2, 2, 1000)
    );
    assert_ne!(stats.workers[0].registry, stats.workers[1].registry);
}

const UNREAD_RESULTS: u64 = 2000;

common::programs![greedy_driver];

fn greedy_driver() {
    let gate: Gate = serde_json::from_str(&std::env::var("GATE").unwrap()).unwrap();
    let rt = Runtime::start().unwrap();
    let results = (0..UNREAD_RESULTS).map(|_| largest_inline_result::remote(&rt, &gate));
    println!(
        "read {}",
        rt.get_all(&results.collect::<Vec<_>>()).unwrap().len()
    );
}

#[test]
fn a_driver_is_served_beside_one_that_floods_and_one_that_never_reads() {
    let (cluster, scratch) = (
        generic_head(&[("DISTA_KEEPALIVE_SECONDS", "600")]),
        Scratch::new(),
    );
    let (worker, gate) = (cluster.worker(), scratch.gate("gate"));
    let deaf = Process::spawn(
        cluster
            .aim(&mut this_binary("greedy_driver"))
            .env("GATE", serde_json::to_string(&gate).unwrap()),
    );
    let deaf_driver_is = |test: fn(&DriverStats) -> bool| {
        let mut drivers = cluster
            .stats()
            .builds
            .into_iter()
            .flat_map(|build| build.drivers);
        drivers.any(|driver| driver.pid == u64::from(deaf.pid()) && test(&driver))
    };
    until("it has submitted", || {
        deaf_driver_is(|it| it.submitted == UNREAD_RESULTS)
    });
    deaf.signal(Signal::SIGSTOP);
    gate.open();
    until("its results back up", || {
        deaf_driver_is(|it| it.waiting.as_deref() == Some("the driver is not reading its results"))
    });

    // Far more than a test's patience, for a driver that had to wait its turn.
    let flooder = cluster.driver();
    let _flood: Vec<_> = (0..20_000).map(|_| nap::remote(&flooder)).collect();
    until("the flood has arrived", || {
        cluster.stats().tasks_ready >= 19_000
    });

    let (rt, done_before) = (cluster.driver(), cluster.stats().tasks_done);
    for _ in 0..10 {
        assert_eq!(
            rt.get_timeout(&pid::remote(&rt), PATIENCE).unwrap(),
            worker.pid()
        );
    }
    let overtakers = cluster.stats().tasks_done - done_before;
    assert!(
        overtakers < 1000,
        "{overtakers} tasks ran before ten of the third driver's"
    );
    assert!(
        deaf_driver_is(|it| it.done < UNREAD_RESULTS),
        "the head hoards its results"
    );

    drop(flooder);
    deaf.signal(Signal::SIGCONT);
    assert_eq!(deaf.await_line("read "), UNREAD_RESULTS.to_string());
}
