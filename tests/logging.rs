//! Records of `log` and `tracing` reach the logger of their task's driver.

mod common;

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::{env, fmt, io, thread};

use common::{Cluster, Process, Scratch, programs, this_binary};
use dista::{Client, Runtime};
use log::{LevelFilter, Log, Metadata, Record};

programs![
    log_late,
    log_after_submitting,
    log_nothing_unwanted,
    log_with_stdout_held,
    log_flood,
    log_with_setup
];

/// Prints each record after its own name.
struct Printer(&'static str);

impl Log for Printer {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let (level, target) = (record.level(), record.target());
        println!("{} {level} {target} {}", self.0, record.args());
    }

    fn flush(&self) {}
}

fn install(name: &'static str, level: LevelFilter) {
    log::set_logger(Box::leak(Box::new(Printer(name)))).unwrap();
    log::set_max_level(level);
}

#[dista::setup]
fn own_logger() {
    if env::var_os("TEST_OWN_LOGGER").is_some() {
        install("worker", LevelFilter::Debug);
    }
}

fn runtime() -> Runtime {
    Runtime::builder().workers(1).start().unwrap()
}

/// The stdout of `program`, which must be the same in local mode and on a cluster.
#[track_caller]
fn stdout_with(program: &str, settings: &[(&str, &str)]) -> String {
    let run = |command: &mut Command| {
        let mut driver = Process::spawn(command);
        assert!(driver.await_exit().success());
        assert_eq!(driver.stderr(), "");
        driver.stdout()
    };
    let local = run(this_binary(program).envs(settings.iter().copied()));
    let cluster = Cluster::start();
    let _worker = cluster.worker_with(settings);
    assert_eq!(run(cluster.aim(&mut this_binary(program))), local);
    local
}

#[track_caller]
fn stdout_of(program: &str) -> String {
    stdout_with(program, &[])
}

#[dista::task]
fn child() {
    log::debug!(target: "db", rows = 3; "read");
    log::trace!("unwanted");
}

#[dista::task]
fn parent(client: &Client) -> dista::Result<()> {
    client.get(&child::remote(client))?;
    thread::spawn(|| log::warn!("helper")).join().unwrap();
    Ok(())
}

fn log_late() {
    let rt = runtime();
    rt.get(&parent::remote(&rt)).unwrap();
    install("driver", LevelFilter::Debug);
    rt.get(&parent::remote(&rt)).unwrap();
    println!("result");
}

#[test]
fn a_logger_that_is_set_up_late_gets_records_with_their_task_before_the_result() {
    assert_eq!(
        stdout_of("log_late"),
        "driver DEBUG db logging::child: read rows=3\n\
         driver WARN logging logging::parent: helper\n\
         result\n"
    );
}

#[dista::task]
fn after(gate: common::Gate) {
    gate.pass();
    log::info!("open");
}

fn log_after_submitting() {
    let rt = runtime();
    let scratch = Scratch::new();
    let gate = scratch.gate("gate");
    let task = after::remote(&rt, &gate);
    gate.await_arrival(1);
    install("driver", LevelFilter::Info);
    gate.open();
    rt.get(&task).unwrap();
}

#[test]
fn a_logger_may_be_set_up_while_the_task_runs() {
    let stdout = stdout_of("log_after_submitting");
    assert_eq!(stdout, "driver INFO logging logging::after: open\n");
}

#[dista::task]
fn count_formattings() -> u64 {
    let count = AtomicU64::new(0);
    let counted = fmt::from_fn(|_| Ok(_ = count.fetch_add(1, SeqCst)));
    log::info!("{counted}");
    tracing::info!("{counted}");
    count.load(SeqCst)
}

fn log_nothing_unwanted() {
    let rt = runtime();
    install("driver", LevelFilter::Warn);
    println!("{}", rt.get(&count_formattings::remote(&rt)).unwrap());
}

#[test]
fn a_record_that_the_driver_does_not_want_is_never_formatted() {
    assert_eq!(stdout_of("log_nothing_unwanted"), "0\n");
}

fn log_with_stdout_held() {
    let rt = runtime();
    install("driver", LevelFilter::Debug);
    let _held = io::stdout().lock();
    rt.get(&child::remote(&rt)).unwrap();
    println!("result");
}

#[test]
fn a_logger_that_waits_for_the_driver_does_not_hang_it() {
    assert_eq!(
        stdout_of("log_with_stdout_held"),
        "result\ndriver DEBUG db logging::child: read rows=3\n"
    );
}

const FLOOD_RECORDS: usize = 4000;

#[dista::task]
fn flood() {
    let text = "x".repeat(16_000);
    for _ in 0..FLOOD_RECORDS {
        log::info!("{text}");
    }
}

fn log_flood() {
    let rt = runtime();
    install("driver", LevelFilter::Info);
    rt.get(&flood::remote(&rt)).unwrap();
}

#[test]
fn a_flood_of_records_is_cut_with_a_count() {
    let mut driver = Process::spawn(&mut this_binary("log_flood"));
    assert!(driver.await_exit().success());
    let count = |line: &str| -> Option<usize> {
        let (_, rest) = line.split_once("left out ")?;
        rest.split(' ').next()?.parse().ok()
    };
    let text = driver.stdout() + &driver.stderr();
    let left_out: usize = text.lines().filter_map(count).sum();
    assert!(left_out > 0);
    assert_eq!(
        text.matches("logging::flood: ").count() + left_out,
        FLOOD_RECORDS
    );
}

fn log_with_setup() {
    let rt = runtime();
    install("driver", LevelFilter::Error);
    rt.get(&child::remote(&rt)).unwrap();
}

#[test]
fn the_logger_of_a_setup_function_wins() {
    let stdout = stdout_with("log_with_setup", &[("TEST_OWN_LOGGER", "1")]);
    assert_eq!(stdout, "worker DEBUG db read\n");
}

#[cfg(feature = "tracing")]
mod events {
    use super::*;

    programs![subscribe_late, log_events];

    #[dista::task]
    fn traced() {
        let _span = tracing::info_span!("span").entered();
        tracing::debug!(target: "db", rows = 3, "read");
        tracing::trace!("unwanted");
        log::info!("from log");
    }

    fn subscribe_late() {
        let rt = runtime();
        rt.get(&traced::remote(&rt)).unwrap();
        let subscriber = tracing_subscriber::fmt().without_time().with_ansi(false);
        let subscriber = subscriber.with_max_level(tracing::Level::DEBUG).finish();
        tracing::subscriber::set_global_default(subscriber).unwrap();
        rt.get(&traced::remote(&rt)).unwrap();
        println!("result");
    }

    #[test]
    fn a_subscriber_gets_events_and_records_with_their_target_and_task() {
        assert_eq!(
            stdout_of("subscribe_late"),
            "DEBUG db: read rows=3 task=\"logging::events::traced\"\n \
             INFO logging::events: from log task=\"logging::events::traced\"\n\
             result\n"
        );
    }

    fn log_events() {
        let rt = runtime();
        install("driver", LevelFilter::Debug);
        rt.get(&traced::remote(&rt)).unwrap();
    }

    #[test]
    fn a_driver_without_a_subscriber_gets_events_in_its_logger() {
        assert_eq!(
            stdout_of("log_events"),
            "driver DEBUG db logging::events::traced: read rows=3\n\
             driver INFO logging::events logging::events::traced: from log\n"
        );
    }
}
