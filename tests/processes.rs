//! Local mode's processes: how they start, what they inherit, and that nothing outlives them.

mod common;

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command};
use std::{env, fs, thread};

use common::{Process, Scratch, is_alive, local, programs, this_binary, until};
use dista::{Client, Runtime};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, Signal, killpg, signal};
use nix::unistd::Pid;
use rayon::prelude::*;

programs![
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

/// A run of one of the programs, with a folder for everything that it writes.
struct Run {
    process: Process,
    folder: Scratch,
}

impl Run {
    fn start(program: &str) -> Self {
        let folder = Scratch::new();
        let mut command = this_binary(program);
        command.envs(["DISTA_STORE_DIR", "TMPDIR", "HOME"].map(|name| (name, folder.path())));
        Self {
            process: Process::spawn(command.process_group(0)),
            folder,
        }
    }

    /// Returns its stdout, once it has ended well and said nothing on stderr.
    fn finish(self) -> String {
        self.finish_saying("")
    }

    fn finish_saying(mut self, stderr: &str) -> String {
        assert!(self.process.await_exit().success());
        assert_eq!((self.process.stderr(), self.files()), (stderr.into(), 0));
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
    // The others are the supervisor, the head, two workers and their keepers.
    until("the children start", || {
        descendants(process::id()).len() == 8
    });
    (descendants(process::id()), stored)
}

fn hang() {
    // SAFETY: the default runs no code. A shell ignores this signal for a background job.
    unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();
    let rt = local(2);
    let _busy = get_busy(&rt);
    println!("busy");
    until("it is ended", || false);
}

#[test]
fn nothing_outlives_a_driver_that_is_killed_or_interrupted() {
    for signal in [Signal::SIGKILL, Signal::SIGINT] {
        let mut run = Run::start("hang");
        run.process.await_line("busy");
        let others = descendants(run.process.pid());
        assert_eq!((others.len(), run.files()), (8, 0));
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
    let rt = local(2);
    let (others, stored) = get_busy(&rt);
    rt.get(&large::remote(&rt)).unwrap();
    drop((stored, rt));
    assert!(!others.into_iter().any(is_alive));
    assert_eq!((descendants(process::id()), usage()[2]), (vec![], 0));
    until("its threads and descriptors have gone", || {
        usage() == before
    });
}

#[test]
fn dropping_the_runtime_leaves_no_process_or_file() {
    Run::start("drop_runtime")
        .finish_saying("dista: the runtime was dropped with 1 unfinished call, which it cancels\n");
}

#[dista::task]
fn parallel_sum(end: u64) -> u64 {
    (0..end).into_par_iter().sum()
}

fn use_threads() {
    let before_rayon = local(1);
    let sum = parallel_sum(1000);
    let starters: Vec<_> = (0..8).map(|_| thread::spawn(|| local(1))).collect();
    let runtimes = starters.into_iter().map(|starter| starter.join().unwrap());
    for rt in [before_rayon, local(1)].into_iter().chain(runtimes) {
        assert_eq!(rt.get(&parallel_sum::remote(&rt, 1000)), Ok(sum));
    }
}

#[test]
fn a_runtime_starts_beside_rayon_and_on_threads_that_end() {
    Run::start("use_threads").finish();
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
    let rt = local(2);
    rt.get(&print_unflushed::remote(&rt, "task")).unwrap();
}

#[test]
fn each_text_is_printed_once() {
    let stdout = Run::start("print_around").finish();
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
    let rt = local(1);
    assert_ne!(rt.get(&draw::remote(&rt)).unwrap(), draw());
}

#[test]
fn workers_do_not_repeat_the_random_numbers_of_the_driver() {
    Run::start("draw_numbers").finish();
}

fn count_workers() {
    let mut allowed = CpuSet::new();
    allowed.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(Pid::from_raw(0), &allowed).unwrap();
    let rt = Runtime::builder().worker_slots(0).start().unwrap();
    rt.stats()
        .unwrap()
        .workers
        .iter()
        .for_each(|worker| println!("{} slot", worker.slots));
}

#[test]
fn one_allowed_cpu_means_one_worker() {
    assert_eq!(Run::start("count_workers").finish(), "1 slot\n");
}

fn limit_sizes() {
    setrlimit(Resource::RLIMIT_AS, 2 << 30, 2 << 30).unwrap();
    setrlimit(Resource::RLIMIT_FSIZE, 1 << 30, 1 << 30).unwrap();
    let rt = local(2);
    assert!(rt.get(&large::remote(&rt)) == Ok(large()));
}

#[test]
fn the_store_fits_within_ulimits() {
    Run::start("limit_sizes").finish();
}

fn close_pipe() {
    // Unlike Rust's own pipes, this one survives an exec.
    let (reader, writer) = nix::unistd::pipe().unwrap();
    let _rt = local(2);
    drop(writer);
    assert_eq!(fs::File::from(reader).read(&mut [0]).unwrap(), 0);
}

#[test]
fn workers_hold_no_pipe_of_the_program() {
    Run::start("close_pipe").finish();
}

/// The variables of a child of this process, and this process's arguments.
#[dista::task]
fn surroundings() -> io::Result<(BTreeSet<Vec<u8>>, Vec<String>)> {
    let listing = Command::new("env").output()?.stdout;
    Ok((
        listing
            .split(|&byte| byte == b'\n')
            // Workers share the cores by these.
            .filter(|line| !String::from_utf8_lossy(line).contains("_NUM_THREADS="))
            .map(Vec::from)
            .collect(),
        env::args().collect(),
    ))
}

fn compare_env() {
    let before = surroundings().unwrap();
    let rt = local(1);
    assert!(
        rt.get(&surroundings::remote(&rt)).unwrap() == before,
        "a task sees another"
    );
    assert!(
        surroundings().unwrap() == before,
        "the driver's has changed"
    );
}

#[test]
fn tasks_and_their_children_see_the_environment_of_the_program() {
    Run::start("compare_env").finish();
}
