//! What tasks and methods print reaches their own driver, in whole lines, before the result.

mod common;

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::process::{self, Command, Stdio};
use std::{env, hint};

use common::{Cluster, Gate, MIB, Process, Scratch, programs, this_binary, until};
use dista::{Client, ErrorKind, Runtime};
use nix::sys::signal::{Signal, raise};
use serde::{Deserialize, Serialize};

programs![
    print_every_way,
    print_between_results,
    print_long_lines,
    print_own_name,
    print_at_gate,
    crash_once,
    print_flood,
    hold_stdout,
    print_to_slow_reader
];

fn runtime() -> Runtime {
    Runtime::builder().workers(2).start().unwrap()
}

fn argument() -> String {
    env::args().nth(2).unwrap()
}

#[track_caller]
fn finish(mut driver: Process) -> Process {
    assert!(driver.await_exit().success());
    driver
}

#[track_caller]
fn run(command: &mut Command) -> Process {
    finish(Process::spawn(command))
}

/// Runs `program` in local mode, and then on a cluster of two workers.
fn in_both_modes(program: &str, check: impl Fn(&Process)) -> [Process; 2] {
    check(&run(&mut this_binary(program)));
    let cluster = Cluster::start();
    let mut workers = cluster.workers();
    check(&run(cluster.aim(&mut this_binary(program))));
    cluster.admin().stop().unwrap();
    for worker in &mut workers {
        assert!(worker.await_exit().success());
    }
    workers
}

fn print_in_c(text: &str) {
    let text = CString::new(text).unwrap();
    // SAFETY: the format takes one string, and gets one.
    unsafe { nix::libc::printf(c"%s".as_ptr(), text.as_ptr()) };
}

#[dista::task]
fn every_way() {
    println!("Rust");
    print_in_c("C\n");
    eprintln!("Rust's {}", hint::black_box("stderr"));
    let script = "echo child; echo \"child's stderr\" >/dev/stderr";
    Command::new("sh").args(["-c", script]).status().unwrap();
    print!("unfinished ");
    print_in_c("twice, ");
}

#[derive(Serialize, Deserialize)]
struct Speaker;

#[dista::actor]
impl Speaker {
    fn new() -> Self {
        println!("constructor");
        Self
    }

    fn speak(&self) {
        println!("method");
    }
}

fn print_every_way() {
    let rt = runtime();
    rt.get(&SpeakerHandle::new(&rt).speak(&rt)).unwrap();
    println!("answer");
    rt.get(&every_way::remote(&rt)).unwrap();
    println!("result");
    eprintln!("result");
    // Nothing may depend on the runtime being dropped.
    process::exit(0);
}

#[test]
fn rust_c_and_children_are_heard_before_the_result() {
    let workers = in_both_modes("print_every_way", |driver| {
        assert_eq!(
            driver.stdout(),
            "constructor\nmethod\nanswer\nRust\nC\nchild\nunfinished twice, result\n"
        );
        assert_eq!(driver.stderr(), "Rust's stderr\nchild's stderr\nresult\n");
    });
    let stdout = workers.each_ref().map(Process::stdout).concat();
    assert!(stdout.contains("Rust\nC\nchild\nunfinished twice, "));
    assert!(stdout.contains("constructor\nmethod\n"));
    let stderr = workers.each_ref().map(Process::stderr).concat();
    assert_eq!(stderr, "Rust's stderr\nchild's stderr\n");
}

#[dista::task]
fn say(text: String) {
    println!("{text}");
}

#[dista::task]
fn say_through_child(client: &Client, text: String) -> dista::Result<()> {
    println!("{text} before");
    client.get(&say::remote(client, format!("{text} child")))?;
    println!("{text} after");
    Ok(())
}

fn print_between_results() {
    let rt = runtime();
    for round in 0..300 {
        let parent = say_through_child::remote(&rt, round.to_string());
        rt.get(&parent).unwrap();
        println!("{round} result");
    }
}

#[test]
fn no_result_overtakes_the_text_of_its_task() {
    let lines = |n| format!("{n} before\n{n} child\n{n} after\n{n} result\n");
    in_both_modes("print_between_results", |driver| {
        assert_eq!(driver.stdout(), (0..300).map(lines).collect::<String>());
    });
}

const LONG_LINE: usize = 100_000;
const LINES: usize = 20;

#[dista::task]
fn long_lines(letter: char, gate: Gate) {
    gate.arrivals.mark();
    gate.await_arrival(2);
    let piece = letter.to_string().repeat(LONG_LINE / 4);
    for _ in 0..LINES {
        println!("{piece}{piece}{piece}{piece}");
        eprintln!("{piece}{piece}{piece}{piece}");
    }
}

fn print_long_lines() {
    let rt = runtime();
    let scratch = Scratch::new();
    let alone = rt.with_retries(0);
    let both = ['a', 'b'].map(|letter| long_lines::remote(&alone, letter, scratch.gate("gate")));
    rt.get_all(&both).unwrap();
}

#[test]
fn the_lines_of_two_workers_are_never_torn() {
    in_both_modes("print_long_lines", |driver| {
        for text in [driver.stdout(), driver.stderr()] {
            let count = |letter: &str| {
                let whole = letter.repeat(LONG_LINE);
                text.lines().filter(|line| *line == whole).count()
            };
            let counts = (count("a"), count("b"), text.lines().count());
            assert_eq!(counts, (LINES, LINES, 2 * LINES));
        }
    });
}

fn print_own_name() {
    let rt = runtime();
    until("both drivers have joined", || {
        let stats = rt.stats().unwrap();
        stats.drivers == 2 || stats.tasks_done > 0
    });
    let tasks = Vec::from_fn(200, |_| say_through_child::remote(&rt, argument()));
    rt.get_all(&tasks).unwrap();
}

#[test]
fn drivers_that_share_a_worker_hear_only_their_own_tasks() {
    let cluster = Cluster::start();
    let _worker = cluster.worker();
    let drivers = ["one", "two"].map(|name| {
        let mut command = this_binary("print_own_name");
        (name, Process::spawn(cluster.aim(command.arg(name))))
    });
    for (name, driver) in drivers {
        let stdout = finish(driver).stdout();
        let own = stdout.lines().filter(|line| line.starts_with(name));
        assert_eq!((own.count(), stdout.lines().count()), (600, 600));
    }
}

#[dista::task]
fn say_between(text: String, first: Gate, second: Gate) {
    first.pass();
    println!("{text}");
    second.pass();
}

fn print_at_gate() {
    let rt = runtime();
    let (text, first, second): (String, Gate, Gate) = serde_json::from_str(&argument()).unwrap();
    rt.get(&say_between::remote(&rt, text, first, second))
        .unwrap();
}

#[test]
fn text_that_may_be_another_drivers_stays_with_the_worker_and_is_counted() {
    let cluster = Cluster::start();
    let worker = cluster.worker_with(&[("DISTA_WORKER_SLOTS", "2")]);
    let gates = ["first", "second"].map(|name| cluster.scratch.gate(name));
    let drivers = ["one", "two"].map(|name| {
        let argument = serde_json::to_string(&(name, &gates[0], &gates[1])).unwrap();
        Process::spawn(cluster.aim(this_binary("print_at_gate").arg(argument)))
    });
    for gate in &gates {
        gate.await_arrival(2);
        gate.open();
    }
    for driver in drivers.map(finish) {
        assert_eq!(driver.stdout(), "");
        assert!(driver.stderr().contains("see that worker's own output"));
    }
    worker.await_line("one");
    worker.await_line("two");
}

#[allow(unconditional_recursion, reason = "it is meant to overflow")]
fn recurse(depth: usize) -> usize {
    hint::black_box(recurse(hint::black_box(depth + 1))) + 1
}

#[dista::task]
fn crash(how: String) {
    eprint!("last words");
    match &*how {
        "abort" => process::abort(),
        "exit" => process::exit(3),
        "overflow" => _ = recurse(0),
        // SAFETY: it is not, and the fault is the point.
        "fault" => unsafe { hint::black_box(std::ptr::dangling_mut::<u64>()).write_volatile(1) },
        _ => raise(Signal::SIGKILL).unwrap(),
    }
}

fn crash_once() {
    let rt = runtime();
    let outcome = rt.get(&crash::remote(&rt.with_retries(0), argument()));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::WorkerDied);
    eprintln!("[error]");
}

#[test]
fn the_last_words_of_a_crash_reach_the_driver_before_the_error() {
    let cluster = Cluster::start();
    for how in ["abort", "exit", "overflow", "fault"] {
        let worker = cluster.worker();
        let local = run(this_binary("crash_once").arg(how));
        let remote = run(cluster.aim(this_binary("crash_once").arg(how)));
        for stderr in [local.stderr(), remote.stderr()] {
            let (before, _) = stderr.split_once("[error]").unwrap();
            assert!(before.starts_with("last words"), "{how}: {stderr}");
        }
        assert_eq!(worker.stderr().matches("last words").count(), 1);
    }
}

#[test]
fn the_last_words_of_a_killed_worker_stay_in_its_own_output() {
    let local = run(this_binary("crash_once").arg("kill"));
    assert!(local.stderr().contains("last words"));

    let cluster = Cluster::start();
    let worker = cluster.worker();
    run(cluster.aim(this_binary("crash_once").arg("kill")));
    until("they are written", || worker.stderr() == "last words");
}

const FLOOD_LINES: usize = 64 * 1024;

#[dista::task]
fn flood(lines: usize) {
    let block = format!("{}\n", "x".repeat(1023)).repeat(64);
    for _ in 0..lines / 64 {
        io::stdout().write_all(block.as_bytes()).unwrap();
    }
}

fn print_flood() {
    let rt = runtime();
    rt.get(&flood::remote(&rt, FLOOD_LINES)).unwrap();
}

/// The sum of the counts in a driver's notices.
fn lines_left_out(stderr: &str) -> usize {
    let count = |line: &str| -> Option<usize> {
        let rest = line.strip_prefix("dista: left out ")?;
        rest.split(' ').next()?.parse().ok()
    };
    stderr.lines().filter_map(count).sum()
}

#[test]
fn a_flood_is_cut_and_every_line_is_shown_or_counted() {
    let workers = in_both_modes("print_flood", |driver| {
        let stdout = driver.stdout();
        assert!(stdout.len() > 7 * MIB && stdout.lines().all(|line| line.len() == 1023));
        assert!(driver.stderr().contains("2 MiB a second"));
        let total = stdout.lines().count() + lines_left_out(&driver.stderr());
        assert_eq!(total, FLOOD_LINES);
    });
    let kept = workers.map(|worker| worker.stdout().lines().count());
    assert_eq!(kept.iter().sum::<usize>(), FLOOD_LINES);
}

#[dista::task]
fn nothing() {}

#[dista::task]
fn wait_with_stdout(client: &Client) -> dista::Result<()> {
    let mut stdout = io::stdout().lock();
    client.get(&nothing::remote(client))?;
    Ok(writeln!(stdout, "parent")?)
}

fn hold_stdout() {
    let rt = Runtime::builder().workers(1).start().unwrap();
    let mut stdout = io::stdout().lock();
    rt.get(&wait_with_stdout::remote(&rt)).unwrap();
    writeln!(stdout, "result").unwrap();
}

#[test]
fn a_driver_or_a_task_may_hold_stdout_while_it_waits() {
    in_both_modes("hold_stdout", |driver| {
        assert_eq!(driver.stdout(), "parent\nresult\n");
    });
}

fn print_to_slow_reader() {
    let rt = runtime();
    let done: Gate = serde_json::from_str(&argument()).unwrap();
    rt.get(&flood::remote(&rt, 1024)).unwrap();
    rt.get(&nothing::remote(&rt)).unwrap();
    done.arrivals.mark();
}

#[test]
fn a_job_goes_on_while_nobody_reads_its_drivers_stdout() {
    let scratch = Scratch::new();
    let done = scratch.gate("done");
    let mut driver = this_binary("print_to_slow_reader")
        .arg(serde_json::to_string(&done).unwrap())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    done.await_arrival(1);
    let mut text = Vec::new();
    driver
        .stdout
        .take()
        .unwrap()
        .read_to_end(&mut text)
        .unwrap();
    assert!(driver.wait().unwrap().success());
    assert_eq!(text.len(), MIB);
}
