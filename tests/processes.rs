//! Local mode's processes: how they start, what they inherit, and that nothing outlives them.
//!
//! Only a program with one thread forks, and the usual test harness has more. So this file has a
//! `main` of its own, which either runs the tests or is the program that one of them starts.

mod common;

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{env, fs, thread};

use common::{Process, Scratch, is_alive, local, until};
use dista::{Client, Runtime};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, Signal, killpg, signal};
use nix::unistd::Pid;
use rayon::prelude::*;

type Named<F> = &'static [(&'static str, F)];

macro_rules! by_name {
    ($($function:ident),* $(,)?) => { &[$((stringify!($function), $function)),*] };
}

const TESTS: Named<fn(Launch)> = by_name![
    nothing_outlives_a_driver_that_is_killed_or_interrupted,
    dropping_the_runtime_leaves_no_process_or_file,
    a_runtime_starts_beside_rayon_and_on_threads_that_end,
    each_text_is_printed_once,
    workers_do_not_repeat_the_random_numbers_of_the_driver,
    one_allowed_cpu_means_one_worker,
    the_store_fits_within_ulimits,
    workers_hold_no_pipe_of_the_program,
    tasks_and_their_children_see_the_environment_of_the_program,
];

const PROGRAMS: Named<fn()> = by_name![
    hang,
    drop_runtime,
    use_threads,
    print_around,
    draw_numbers,
    count_workers,
    limit_sizes,
    close_pipe,
    compare_env
];

/// How a program's local mode gets its processes.
#[derive(Clone, Copy, Debug)]
enum Launch {
    Fork,
    Exec,
}

static MAIN_HAS_RUN: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    MAIN_HAS_RUN.store(true, SeqCst);
    let Ok(name) = env::var("TEST_PROGRAM") else {
        return run_tests();
    };
    if !should_fork() {
        thread::spawn(|| thread::sleep(std::time::Duration::MAX));
    }
    PROGRAMS.iter().find(|program| program.0 == name).unwrap().1();
    ExitCode::SUCCESS
}

fn run_tests() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let has = |flag| arguments.iter().any(|argument| argument == flag);
    let filter = arguments.first().filter(|first| !first.starts_with('-'));
    let is_chosen = |name: &str| !has("--ignored") && filter.is_none_or(|part| name.contains(part));
    let mut status = ExitCode::SUCCESS;
    for &(name, test) in TESTS.iter().filter(|test| is_chosen(test.0)) {
        if has("--list") {
            println!("{name}: test");
            continue;
        }
        for launch in [Launch::Fork, Launch::Exec] {
            let has_passed = std::panic::catch_unwind(|| test(launch)).is_ok();
            println!(
                "test {name} ({launch:?}) ... {}",
                if has_passed { "ok" } else { "FAILED" }
            );
            status = if has_passed {
                status
            } else {
                ExitCode::FAILURE
            };
        }
    }
    status
}

/// A run of one of the programs, with a folder for everything that it writes.
struct Run {
    process: Process,
    folder: Scratch,
}

impl Run {
    fn start(program: &str, launch: Launch) -> Self {
        let (folder, mut command) = (Scratch::new(), Command::new(env::current_exe().unwrap()));
        command
            .env("TEST_PROGRAM", program)
            .env("TEST_LAUNCH", format!("{launch:?}"));
        command.envs(["DISTA_STORE_DIR", "TMPDIR", "HOME"].map(|name| (name, folder.path())));
        Self {
            process: Process::spawn(command.process_group(0)),
            folder,
        }
    }

    /// Returns its stdout, once it has ended well and said nothing on stderr.
    fn finish(mut self) -> String {
        assert!(self.process.await_exit().success());
        assert_eq!((self.process.stderr(), self.files()), (String::new(), 0));
        self.process.stdout()
    }

    fn files(&self) -> usize {
        fs::read_dir(self.folder.path()).unwrap().count()
    }
}

fn descendants(ancestor: u32) -> Vec<u32> {
    let has_parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{ancestor}\n"))
    };
    let pids = fs::read_dir("/proc").unwrap().flatten();
    let children = pids
        .filter_map(|pid| pid.file_name().to_str()?.parse().ok())
        .filter(has_parent);
    children
        .flat_map(|child| [vec![child], descendants(child)].concat())
        .collect()
}

fn should_fork() -> bool {
    env::var("TEST_LAUNCH").unwrap() == "Fork"
}

#[dista::task]
fn main_has_run() -> bool {
    MAIN_HAS_RUN.load(SeqCst)
}

/// Also checks that the runtime was launched in the way that the test means.
fn checked(rt: Runtime) -> Runtime {
    assert_eq!(rt.get(&main_has_run::remote(&rt)), Ok(should_fork()));
    rt
}

#[dista::task]
fn large() -> Vec<u8> {
    vec![1; 1 << 20]
}

#[dista::task]
fn wait_for_children() {
    let sleeper = || Command::new("sleep");
    let children = [
        sleeper().arg("120").spawn(),
        sleeper().arg("120").process_group(0).spawn(),
    ];
    children
        .into_iter()
        .for_each(|child| drop(child.unwrap().wait()));
}

/// Stores a result and starts a long task. Returns the processes, with the task's two children.
fn get_busy(client: &Client) -> (Vec<u32>, impl Sized + use<>) {
    let stored = large::remote(client);
    assert!(client.location(&stored).unwrap().is_some());
    wait_for_children::remote(client);
    // The others are the supervisor, the head and two workers.
    until("the children start", || {
        descendants(process::id()).len() == 6
    });
    (descendants(process::id()), stored)
}

fn hang() {
    // SAFETY: the default runs no code. A shell ignores this signal for a background job.
    unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();
    let rt = checked(local(2));
    let _busy = get_busy(&rt);
    println!("busy");
    until("it is ended", || false);
}

fn nothing_outlives_a_driver_that_is_killed_or_interrupted(launch: Launch) {
    for signal in [Signal::SIGKILL, Signal::SIGINT] {
        let mut run = Run::start("hang", launch);
        run.process.await_line("busy");
        let others = descendants(run.process.pid());
        assert_eq!((others.len(), run.files()), (6, 1));
        // To the whole group, as a terminal does.
        killpg(Pid::from_raw(run.process.pid() as i32), signal).unwrap();
        assert_eq!(run.process.await_exit().signal(), Some(signal as i32));
        until("all have ended", || {
            !others.iter().any(|&pid| is_alive(pid))
        });
        assert_eq!((run.process.stderr(), run.files()), (String::new(), 0));
    }
}

fn drop_runtime() {
    let count = |folder: &str| fs::read_dir(folder).unwrap().count();
    let usage = || {
        [
            "/proc/self/fd",
            "/proc/self/task",
            &env::var("TMPDIR").unwrap(),
        ]
        .map(count)
    };
    let before = usage();
    let rt = checked(local(2));
    let (others, stored) = get_busy(&rt);
    rt.get(&large::remote(&rt)).unwrap();
    drop((stored, rt));
    assert!(!others.into_iter().any(is_alive));
    assert_eq!((descendants(process::id()), usage()[2]), (vec![], 0));
    until("its threads and descriptors have gone", || {
        usage() == before
    });
}

fn dropping_the_runtime_leaves_no_process_or_file(launch: Launch) {
    Run::start("drop_runtime", launch).finish();
}

#[dista::task]
fn parallel_sum(end: u64) -> u64 {
    (0..end).into_par_iter().sum()
}

fn use_threads() {
    let before_rayon = checked(local(1));
    let sum = parallel_sum(1000);
    let starters: Vec<_> = (0..8).map(|_| thread::spawn(|| local(1))).collect();
    let runtimes = starters.into_iter().map(|starter| starter.join().unwrap());
    for rt in [before_rayon, local(1)].into_iter().chain(runtimes) {
        assert_eq!(rt.get(&parallel_sum::remote(&rt, 1000)), Ok(sum));
    }
}

fn a_runtime_starts_beside_rayon_and_on_threads_that_end(launch: Launch) {
    Run::start("use_threads", launch).finish();
}

/// Neither Rust nor C writes a line out before it ends.
#[dista::task]
fn print_unflushed(who: String) {
    print!("[{who} in Rust]");
    let text = std::ffi::CString::new(format!("[{who} in C]")).unwrap();
    // SAFETY: the format takes one string, and gets one.
    unsafe { nix::libc::printf(c"%s".as_ptr(), text.as_ptr()) };
}

fn print_around() {
    print_unflushed("driver".into());
    let rt = checked(local(2));
    rt.get(&print_unflushed::remote(&rt, "task")).unwrap();
}

fn each_text_is_printed_once(launch: Launch) {
    let stdout = Run::start("print_around", launch).finish();
    let mut texts: Vec<_> = stdout.split_inclusive(']').collect();
    texts.sort_unstable();
    assert_eq!(
        texts,
        [
            "[driver in C]",
            "[driver in Rust]",
            "[task in C]",
            "[task in Rust]"
        ]
    );
}

#[dista::task]
fn draw() -> u64 {
    fastrand::u64(..)
}

fn draw_numbers() {
    draw();
    let rt = checked(local(1));
    assert_ne!(rt.get(&draw::remote(&rt)).unwrap(), draw());
}

fn workers_do_not_repeat_the_random_numbers_of_the_driver(launch: Launch) {
    Run::start("draw_numbers", launch).finish();
}

fn count_workers() {
    let mut allowed = CpuSet::new();
    allowed.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &allowed).unwrap();
    let rt = checked(Runtime::builder().worker_slots(0).start().unwrap());
    rt.stats()
        .unwrap()
        .workers
        .iter()
        .for_each(|worker| println!("{} slot", worker.slots));
}

fn one_allowed_cpu_means_one_worker(launch: Launch) {
    assert_eq!(Run::start("count_workers", launch).finish(), "1 slot\n");
}

fn limit_sizes() {
    setrlimit(Resource::RLIMIT_AS, 2 << 30, 2 << 30).unwrap();
    setrlimit(Resource::RLIMIT_FSIZE, 1 << 30, 1 << 30).unwrap();
    let rt = checked(local(2));
    assert!(rt.get(&large::remote(&rt)) == Ok(large()));
}

fn the_store_fits_within_ulimits(launch: Launch) {
    Run::start("limit_sizes", launch).finish();
}

fn close_pipe() {
    // Unlike Rust's own pipes, this one survives an exec.
    let (reader, writer) = nix::unistd::pipe().unwrap();
    let _rt = checked(local(2));
    drop(writer);
    assert_eq!(fs::File::from(reader).read(&mut [0]).unwrap(), 0);
}

fn workers_hold_no_pipe_of_the_program(launch: Launch) {
    Run::start("close_pipe", launch).finish();
}

/// The variables of a child of this process, and this process's arguments.
#[dista::task]
fn surroundings() -> io::Result<(BTreeSet<Vec<u8>>, Vec<String>)> {
    let listing = Command::new("env").output()?.stdout;
    Ok((
        listing
            .split(|&byte| byte == b'\n')
            .map(Vec::from)
            .collect(),
        env::args().collect(),
    ))
}

fn compare_env() {
    let before = surroundings().unwrap();
    let rt = checked(local(1));
    assert!(
        rt.get(&surroundings::remote(&rt)).unwrap() == before,
        "a task sees another"
    );
    assert!(
        surroundings().unwrap() == before,
        "the driver's has changed"
    );
}

fn tasks_and_their_children_see_the_environment_of_the_program(launch: Launch) {
    Run::start("compare_env", launch).finish();
}
