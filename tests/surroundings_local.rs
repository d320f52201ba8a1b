//! Local mode in odd surroundings: what the program, its shell and its host do around it.

mod common;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use common::{
    Cluster, Gate, MIB, PATIENCE, Process, Scratch, assert_fails, eventually, files_in, is_alive,
    local, programs, send_signal, this_binary, until,
};
use dista::{Builder, Client, ErrorKind, Runtime};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Uid, getpid, gettid, seteuid};
use serde::{Deserialize, Serialize};

programs![
    fill_static_and_lock_stdout,
    overflow_each_slot,
    run_beside_a_library,
    read_descriptors,
    change_folder,
    start_read_only,
    connect_as_two_users,
    handle_signals,
    start_many_workers,
    start_at_each_limit,
    fetch_at_the_limit,
    serve_with_few_descriptors,
];

#[track_caller]
fn succeeds(command: &mut Command) -> Process {
    let mut process = Process::spawn(command);
    assert!(process.await_exit().success());
    process
}

#[dista::task]
fn pid() -> u32 {
    process::id()
}

#[dista::task]
fn large(byte: u8) -> Vec<u8> {
    vec![byte; MIB]
}

#[dista::task]
fn len(bytes: Vec<u8>) -> usize {
    bytes.len()
}

#[dista::task]
fn held(gate: Gate) -> Vec<u8> {
    gate.pass();
    large(1)
}

/// Large values go from the driver to a worker, between workers, and back.
#[track_caller]
fn assert_large_values_travel(client: &Client) {
    let results = [1, 2, 3, 4].map(|byte| large::remote(client, byte));
    for (byte, result) in (1..).zip(&results) {
        assert!(client.get_timeout(result, PATIENCE).unwrap() == large(byte));
        assert_eq!(client.get(&len::remote(client, result)), Ok(MIB));
    }
    assert_eq!(client.get(&len::remote(client, large(5))), Ok(MIB));
}

fn worker_pids(client: &Client) -> Vec<u32> {
    let workers = client.stats().unwrap().workers;
    workers.iter().map(|worker| worker.pid as u32).collect()
}

fn kill_workers(client: &Client) {
    let victims = worker_pids(client);
    for &victim in &victims {
        assert!(send_signal(victim, Signal::SIGKILL));
    }
    until("the head knows", || {
        !worker_pids(client).iter().any(|pid| victims.contains(pid))
    });
}

fn children_of(parent: u32) -> Vec<u32> {
    fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))
        .unwrap()
        .split_whitespace()
        .map(|pid| pid.parse().unwrap())
        .collect()
}

static IS_FILLED: AtomicBool = AtomicBool::new(false);

#[dista::task]
fn print_static() -> bool {
    println!("from a task");
    IS_FILLED.load(SeqCst)
}

fn fill_static_and_lock_stdout() {
    IS_FILLED.store(true, SeqCst);
    let _stdout = io::stdout().lock();
    let ask = |rt: Runtime| rt.get_timeout(&print_static::remote(&rt), PATIENCE);
    assert_eq!(files_in("/proc/self/task").len(), 1);
    assert_eq!(ask(local(1)), Ok(false));
    thread::spawn(|| thread::sleep(Duration::MAX));
    assert_eq!(ask(local(1)), Ok(false));
}

#[test]
fn tasks_see_no_static_or_lock_of_the_program_with_or_without_threads() {
    let process = succeeds(&mut this_binary("fill_static_and_lock_stdout"));
    assert_eq!(process.stdout(), "from a task\n".repeat(2));
}

fn recurse(depth: u64) -> u64 {
    match black_box(depth) {
        u64::MAX => 0,
        _ => black_box(recurse(depth + 1)),
    }
}

/// Once both slots have a task, overflows the stack of the process's first thread, or of the other.
#[dista::task]
fn overflow(gate: Gate, on_first_thread: bool) {
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
    gate.pass();
    if (gettid() == getpid()) == on_first_thread {
        recurse(0);
    }
    thread::sleep(PATIENCE);
}

fn overflow_each_slot() {
    let builder = Runtime::builder().workers(1).worker_slots(2);
    let rt = builder.task_retries(0).start().unwrap();
    let scratch = Scratch::new();
    for on_first_thread in [true, false] {
        let gate = scratch.gate(&on_first_thread.to_string());
        let tasks = [(); 2].map(|()| overflow::remote(&rt, &gate, on_first_thread));
        gate.await_arrival(2);
        gate.open();
        assert_fails(rt.get_all(&tasks), ErrorKind::WorkerDied, "SIGABRT");
    }
}

#[test]
fn a_stack_overflow_is_reported_as_it_is_in_main() {
    let stderr = succeeds(&mut this_binary("overflow_each_slot")).stderr();
    assert_eq!(stderr.matches("has overflowed its stack").count(), 2);
}

/// Starts a thread that takes any signal, and opens a file, as profilers and BLAS libraries do.
const LIBRARY: &str = r#"
    #define _GNU_SOURCE
    #include <fcntl.h>
    #include <pthread.h>
    #include <signal.h>
    #include <unistd.h>

    static void *idle(void *nothing) {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_UNBLOCK, &all, 0);
        for (;;) pause();
    }

    __attribute__((constructor)) static void start(void) {
        pthread_t thread;
        pthread_create(&thread, 0, idle, 0);
        pthread_setname_np(thread, "library");
        open("/dev/full", O_RDONLY | O_CLOEXEC);
    }
"#;

#[dista::task]
fn library_is_whole() -> bool {
    let is_its_thread = |thread: &PathBuf| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "library\n")
    };
    let is_its_file = |link: &PathBuf| fs::read_link(link).is_ok_and(|file| file == *"/dev/full");
    files_in("/proc/self/task").iter().any(is_its_thread)
        && files_in("/proc/self/fd").iter().any(is_its_file)
}

#[dista::task]
fn abort() {
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
    process::abort();
}

fn run_beside_a_library() {
    assert!(library_is_whole());
    // So a death must be seen as such, and not as silence.
    let builder = Runtime::builder().keepalive(PATIENCE * 100);
    let rt = builder.workers(2).task_retries(0).start().unwrap();
    for _ in 0..5 {
        assert_eq!(rt.get(&library_is_whole::remote(&rt)), Ok(true));
        let crash = rt.get_timeout(&abort::remote(&rt), PATIENCE);
        assert_fails(crash, ErrorKind::WorkerDied, "SIGABRT");
    }
    assert_large_values_travel(&rt);
    let workers = worker_pids(&rt);
    drop(rt);
    assert!(!workers.into_iter().any(is_alive));
}

#[test]
fn a_preloaded_library_has_its_thread_in_every_worker_and_hides_no_death() {
    let scratch = Scratch::new();
    fs::write(scratch.path().join("library.c"), LIBRARY).unwrap();
    let build = ["-shared", "-fPIC", "-pthread", "library.c", "-olibrary.so"];
    succeeds(Command::new("cc").args(build).current_dir(scratch.path()));
    let library = scratch.path().join("library.so");
    succeeds(this_binary("run_beside_a_library").env("LD_PRELOAD", library));
}

#[dista::task]
fn read(path: PathBuf) -> io::Result<String> {
    fs::read_to_string(path)
}

/// dista cannot tell that this is a path.
#[dista::task]
fn read_named(name: String) -> io::Result<String> {
    fs::read_to_string(name)
}

#[dista::task]
fn read_stdin() -> io::Result<String> {
    io::read_to_string(io::stdin())
}

#[dista::task]
fn append(path: PathBuf) -> io::Result<()> {
    File::options()
        .append(true)
        .open(path)?
        .write_all(b"logged")
}

fn read_descriptors() {
    let substituted = env::args().nth(2).unwrap();
    let earlier = File::open("/proc/self/status").unwrap();
    let rt = local(1);
    let later = File::open("/proc/self/status").unwrap();
    let name_of = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());

    let names = [&substituted, "/dev/stdin", "/dev/fd/7", &name_of(&earlier)];
    for name in names {
        let text = rt.get(&read_named::remote(&rt, name));
        assert_fails(text, ErrorKind::Task, "No such device or address");
    }
    for name in names.into_iter().chain([&*name_of(&later)]) {
        let text = rt.get(&read::remote(&rt, Path::new(name)));
        assert_fails(text, ErrorKind::Config, name);
    }
    assert_eq!(rt.get(&read_stdin::remote(&rt)).as_deref(), Ok(""));
    rt.get(&append::remote(&rt, Path::new("/dev/fd/8")))
        .unwrap();

    // Nothing has been taken from the driver.
    assert_eq!(read(substituted.into()).unwrap().lines().count(), 1000);
    assert_eq!(read_stdin().unwrap(), "1\n2\n");
}

#[test]
fn a_path_to_a_descriptor_of_the_driver_is_an_error_and_never_empty() {
    const SCRIPT: &str = r#"seq 2 | "$@" <(seq 1000) 7</proc/version 8>>log"#;
    let scratch = Scratch::new();
    let program = this_binary("read_descriptors");
    let mut shell = Command::new("bash");
    shell.args(["-c", SCRIPT, "bash"]);
    shell.arg(program.get_program()).args(program.get_args());
    succeeds(shell.current_dir(scratch.path()));
    assert_eq!(read(scratch.path().join("log")).unwrap(), "logged");
}

#[derive(Serialize, Deserialize)]
struct Inputs {
    by_name: BTreeMap<String, Vec<Option<PathBuf>>>,
}

#[dista::task]
fn read_inputs(inputs: Inputs) -> io::Result<String> {
    let paths = inputs.by_name.into_values().flatten().flatten();
    paths.map(read).collect()
}

#[dista::task]
fn read_all(paths: Vec<PathBuf>) -> io::Result<String> {
    paths.into_iter().map(read).collect()
}

/// Reads `path`, passed in every way.
fn read_each_way(client: &Client, path: &Path) -> Vec<dista::Result<String>> {
    let owned = path.to_owned();
    let inputs = Inputs {
        by_name: [("a".into(), vec![None, Some(owned.clone())])].into(),
    };
    let texts = [
        read::remote(client, path),
        read::remote(client, &owned),
        read::remote(client, client.put(&owned)),
        read_all::remote(client, vec![owned.clone()]),
        read_all::remote(client, &[owned]),
        read_inputs::remote(client, inputs),
    ];
    texts.iter().map(|text| client.get(text)).collect()
}

fn change_folder() {
    let scratch = Scratch::new();
    let [first, second] = ["first", "second"].map(|name| {
        fs::write(scratch.folder(name).join("data"), name).unwrap();
        scratch.folder(name)
    });
    env::set_current_dir(&first).unwrap();
    let rt = local(1);
    let assert_reads = |path: &Path, expected: &str| {
        for text in read_each_way(&rt, path) {
            assert_eq!(text.as_deref(), Ok(expected));
        }
    };
    assert_reads(Path::new("data"), "first");

    env::set_current_dir(&second).unwrap();
    for text in read_each_way(&rt, Path::new("data")) {
        assert_fails(text, ErrorKind::Config, "has changed folder");
    }
    assert_reads(&second.join("data"), "second");

    env::set_current_dir(&first).unwrap();
    assert_reads(Path::new("data"), "first");
}

#[test]
fn a_relative_path_gives_the_drivers_file_or_an_error() {
    succeeds(&mut this_binary("change_folder"));
}

#[test]
fn a_job_goes_on_when_the_stores_folder_is_emptied_or_removed() {
    let scratch = Scratch::new();
    let store = scratch.folder("store");
    let builder = Runtime::builder().workers(2).store_dir(&store);
    let rt = builder.start().unwrap();
    let unread = large::remote(&rt, 9);
    rt.check(&unread).unwrap();

    fs::remove_dir_all(&store).unwrap();
    assert!(rt.get_timeout(&unread, PATIENCE).unwrap() == large(9));
    assert_large_values_travel(&rt);
    kill_workers(&rt);
    assert_large_values_travel(&rt);
}

fn start_read_only() {
    let none = None::<&str>;
    let mount_shm = |flags| mount(Some("tmpfs"), "/dev/shm", Some("tmpfs"), flags, none).unwrap();
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
    mount_shm(MsFlags::empty());
    let earlier = local(2);
    mount_shm(MsFlags::MS_RDONLY);
    assert!(File::create("/dev/shm/probe").is_err());

    kill_workers(&earlier);
    assert_large_values_travel(&earlier);
    assert_large_values_travel(&local(2));
    let named = Runtime::builder().store_dir("/dev/shm").start();
    assert_fails(named, ErrorKind::Config, "Read-only file system");
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_job_goes_on_when_shared_memory_is_read_only() {
    succeeds(&mut this_binary("start_read_only"));
}

fn connect_as_two_users() {
    let rt = local(1);
    let name = rt.stats().unwrap().workers.remove(0).address;
    let address = SocketAddr::from_abstract_name(name).unwrap();
    let is_greeted = || {
        let mut socket = UnixStream::connect_addr(&address).unwrap();
        socket.read(&mut [0]).unwrap() > 0
    };
    assert!(is_greeted());
    seteuid(Uid::from_raw(65534)).unwrap();
    assert!(!is_greeted());
}

#[test]
#[ignore = "needs root, to be another user"]
fn the_sockets_of_a_run_are_closed_to_other_users() {
    succeeds(&mut this_binary("connect_as_two_users"));
}

struct Idle;

#[dista::actor]
impl Idle {
    fn new() -> Self {
        Self
    }

    fn ping(&self) {}
}

#[test]
fn work_fails_with_the_cause_while_workers_cannot_start() {
    let scratch = Scratch::new();
    let spill = scratch.folder("spill");
    let builder = Runtime::builder().workers(2).spill_dir(&spill);
    let rt = builder.start().unwrap();
    fs::remove_dir(&spill).unwrap();
    kill_workers(&rt);

    let cause = "workers cannot start: cannot use DISTA_SPILL_DIR";
    let task = rt.get_timeout(&pid::remote(&rt), PATIENCE);
    assert_fails(task, ErrorKind::WorkerDied, cause);
    let method = rt.get_timeout(&IdleHandle::new(&rt).ping(&rt), PATIENCE);
    assert_fails(method, ErrorKind::ActorDied, cause);

    fs::create_dir(&spill).unwrap();
    until("a task runs again", || rt.get(&pid::remote(&rt)).is_ok());
    until("both are back", || worker_pids(&rt).len() == 2);
}

fn handle_signals() {
    let signals = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
    let was_handled = Arc::new(AtomicBool::new(false));
    for signal in signals {
        signal_hook::flag::register(signal as i32, Arc::clone(&was_handled)).unwrap();
    }
    let scratch = Scratch::new();
    for signal in signals {
        let rt = Runtime::builder().workers(2).task_retries(0).start();
        let rt = rt.unwrap();
        let stored = large::remote(&rt, 7);
        rt.check(&stored).unwrap();
        let gate = scratch.gate(signal.as_str());
        let running = [(); 2].map(|()| held::remote(&rt, &gate));
        gate.await_arrival(2);

        let supervisor = children_of(process::id())[0];
        let everybody = [vec![process::id(), supervisor], children_of(supervisor)].concat();
        // The others are the head, two workers and their keepers.
        assert_eq!(everybody.len(), 7);
        for process in everybody {
            assert!(send_signal(process, signal));
        }
        until("the driver handles it", || was_handled.swap(false, SeqCst));
        if signal == Signal::SIGTERM {
            until("the workers drain", || {
                let workers = rt.stats().unwrap().workers;
                workers.iter().filter(|worker| worker.draining).count() == 2
            });
        }

        gate.open();
        assert!(rt.get_all(&running).unwrap() == [large(1), large(1)]);
        assert!(rt.get(&stored).unwrap() == large(7));
        assert_large_values_travel(&rt);
        assert_eq!(gate.arrivals.count(), 2);
    }
}

#[test]
fn a_driver_that_handles_a_signal_to_every_process_finishes() {
    succeeds(&mut this_binary("handle_signals"));
}

fn set_soft_limit(descriptors: u64) {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, descriptors, hard).unwrap();
}

#[track_caller]
fn assert_says_too_many_files(error: &dista::Error) {
    let text = error.to_string();
    assert!(
        text.to_lowercase().contains("too many open files"),
        "{text}"
    );
}

fn number(variable: &str) -> u64 {
    env::var(variable).unwrap().parse().unwrap()
}

fn start_many_workers() {
    let workers = number("WORKERS") as usize;
    set_soft_limit(number("LIMIT"));
    let rt = local(workers);
    assert_eq!(worker_pids(&rt).len(), workers);

    let scratch = Scratch::new();
    let gate = scratch.gate("all");
    let results: Vec<_> = (0..workers).map(|_| held::remote(&rt, &gate)).collect();
    gate.await_arrival(workers);
    gate.open();
    let lens: Vec<_> = results.iter().map(|it| len::remote(&rt, it)).collect();
    assert_eq!(rt.get_all(&lens), Ok(vec![MIB; workers]));
    // The driver's limit is not dista's to raise.
    let limit = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    assert_eq!(limit.0, number("LIMIT"));
    assert!(rt.get_all(&results).unwrap() == vec![large(1); workers]);
}

#[test]
fn a_soft_limit_on_descriptors_does_not_limit_the_workers() {
    succeeds(this_binary("start_many_workers").envs([("WORKERS", "30"), ("LIMIT", "26")]));
}

#[test]
#[ignore = "starts 200 processes"]
fn two_hundred_workers_start_under_a_soft_limit_of_256() {
    succeeds(this_binary("start_many_workers").envs([("WORKERS", "200"), ("LIMIT", "256")]));
}

fn start_at_each_limit() {
    let limit = number("LIMIT");
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
    let run = |builder: Builder| {
        let rt = builder.workers(number("WORKERS") as usize).start()?;
        rt.get_timeout(&len::remote(&rt, large::remote(&rt, 1)), PATIENCE)?;
        rt.get_timeout(&len::remote(&rt, large(1)), PATIENCE)?;
        rt.get_timeout(&large::remote(&rt, 1), PATIENCE)
    };
    match run(Runtime::builder()) {
        Ok(_) => print!("worked"),
        Err(error) => assert_says_too_many_files(&error),
    }
}

#[test]
fn at_any_hard_limit_local_mode_works_or_says_too_many_open_files() {
    let works = |workers: u32, limit: u32| {
        let mut command = this_binary("start_at_each_limit");
        command.env("WORKERS", workers.to_string());
        succeeds(command.env("LIMIT", limit.to_string())).stdout() == "worked"
    };
    let outcomes: Vec<_> = (3..=40).map(|limit| works(2, limit)).collect();
    assert_eq!((outcomes[0], outcomes.last()), (false, Some(&true)));
    // Only the head runs out here.
    assert!(!works(40, 40));
}

fn fetch_at_the_limit() {
    set_soft_limit(64);
    let rt = local(1);
    let result = large::remote(&rt, 1);
    rt.check(&result).unwrap();
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    assert_says_too_many_files(&rt.get_timeout(&result, PATIENCE).map(drop).unwrap_err());
    files.pop();
    assert!(rt.get(&result).unwrap() == large(1));
}

#[test]
fn a_driver_without_descriptors_says_so_and_loses_nothing() {
    succeeds(&mut this_binary("fetch_at_the_limit"));
}

fn serve_with_few_descriptors() {
    setrlimit(Resource::RLIMIT_NOFILE, 16, 16).unwrap();
    Runtime::start().unwrap();
}

#[test]
fn a_head_without_descriptors_tells_those_it_turns_away() {
    let mut head = this_binary("serve_with_few_descriptors");
    head.env("DISTA_ROLE", "head");
    let cluster = Cluster::with_head(head, &[]);
    let join = || cluster.builder().connect_timeout(Duration::ZERO).start();
    let mut drivers = Vec::new();
    let refusal = eventually("the head is full", || {
        join().map(|driver| drivers.push(driver)).err()
    });
    assert_says_too_many_files(&refusal);
    drivers.pop().unwrap();
    until("there is room again", || join().is_ok());
}
