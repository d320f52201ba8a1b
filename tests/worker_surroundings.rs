//! What tasks and their children find around them in a worker, and what they cannot do to it.

mod common;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, fs, hint, thread};

use common::{Cluster, Gate, MIB, Process, Scratch, Tally, is_alive, programs, this_binary, until};
use dista::{Client, ErrorKind, Runtime};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

programs![print_threads, run_own_runtime, recurse_everywhere];

const THREAD_VARIABLES: [&str; 4] = [
    "RAYON_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
];

#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    assert!(process.await_exit().success());
    process.stdout()
}

/// Runs `inner` as `"$@"` in a shell script.
fn in_shell(script: &str, inner: &Command) -> Command {
    let mut shell = Command::new("bash");
    shell.args(["-c", script, "bash"]);
    shell.arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell
}

fn without_thread_limits(mut command: Command) -> Command {
    for name in THREAD_VARIABLES {
        command.env_remove(name);
    }
    command
}

/// Rayon's threads, and then what the other libraries are told.
#[dista::task]
fn threads() -> String {
    let [_, openmp, openblas, mkl] =
        THREAD_VARIABLES.map(|name| env::var(name).unwrap_or("-".into()));
    format!("{} {openmp} {openblas} {mkl}", rayon::current_num_threads())
}

fn print_threads() {
    let workers = env::args().nth(2).unwrap().parse().unwrap();
    let rt = Runtime::builder().workers(workers).start().unwrap();
    print!("{}", rt.get(&threads::remote(&rt)).unwrap());
    assert!(env::var_os("MKL_NUM_THREADS").is_none());
}

fn share_of(workers: usize) -> String {
    let threads = (thread::available_parallelism().unwrap().get() / workers).max(1);
    format!("{threads} {threads} {threads} {threads}")
}

#[test]
fn local_workers_share_the_cores_unless_the_user_has_said_otherwise() {
    let program = || without_thread_limits(this_binary("print_threads"));
    assert_eq!(stdout_of(program().arg("1")), share_of(1));
    assert_eq!(stdout_of(program().arg("2")), share_of(2));
    let told = [("RAYON_NUM_THREADS", "5"), ("OMP_NUM_THREADS", "7")];
    assert_eq!(stdout_of(program().arg("2").envs(told)), "5 7 - -");
}

#[test]
fn the_workers_of_one_node_share_its_cores() {
    for (nodes, sharers) in [(["a", "a"], 2), (["a", "b"], 1)] {
        let cluster = Cluster::start();
        let _workers = nodes.map(|node| {
            let mut command = without_thread_limits(Cluster::role("worker"));
            Process::spawn(cluster.aim(&mut command).env("DISTA_NODE", node))
        });
        until("both join", || cluster.stats().workers.len() == 2);
        let rt = cluster.driver();
        let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
        let allowed = (0..1024)
            .filter(|&cpu| allowed.is_set(cpu).unwrap())
            .count();
        let quota = thread::available_parallelism().unwrap().get();
        let share = (allowed / sharers).clamp(1, quota);
        let expected = format!("{share} {share} {share} {share}");
        assert_eq!(rt.get(&threads::remote(&rt)), Ok(expected));
    }
}

#[dista::task]
fn openmp_threads() -> Option<i32> {
    use nix::libc::{RTLD_DEFAULT, c_void, dlsym};
    // SAFETY: OpenMP gives the function this signature.
    let function = unsafe {
        let symbol = dlsym(RTLD_DEFAULT, c"omp_get_max_threads".as_ptr());
        std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> i32>>(symbol)
    };
    function.map(|function| function())
}

#[test]
fn openmp_is_limited_although_it_was_loaded_before_main() {
    let cluster = Cluster::start();
    let mut command = without_thread_limits(Cluster::role("worker"));
    // GCC, which links this test, brings the library. With a slot for each core, each has one.
    let settings = [("LD_PRELOAD", "libgomp.so.1"), ("DISTA_WORKER_SLOTS", "0")];
    let _worker = Process::spawn(cluster.aim(&mut command).envs(settings));
    let rt = cluster.driver();
    let answers = Vec::from_fn(50, |_| openmp_threads::remote(&rt));
    assert_eq!(rt.get_all(&answers), Ok(vec![Some(1); 50]));
}

#[dista::task]
fn pid() -> u32 {
    process::id()
}

fn run_own_runtime() {
    let rt = Runtime::builder().workers(1).start().unwrap();
    rt.get(&pid::remote(&rt)).unwrap();
    let has_token = env::vars().any(|(_, value)| value == Cluster::TOKEN);
    print!(
        "workers: {}, token: {has_token}",
        rt.stats().unwrap().workers.len()
    );
}

#[dista::task]
fn run_dista_program() -> String {
    stdout_of(&mut this_binary("run_own_runtime"))
}

#[test]
fn a_child_that_is_a_dista_program_gets_neither_role_nor_token() {
    let cluster = Cluster::start();
    let _workers: [_; 2] = cluster.workers();
    let rt = cluster.driver();
    let report = rt.get(&run_dista_program::remote(&rt)).unwrap();
    assert_eq!(report, "workers: 1, token: false");
}

#[dista::task]
fn shell(script: String) -> String {
    let mut command = Command::new("sh");
    let child = command.args(["-c", &script]).stdin(Stdio::inherit());
    String::from_utf8(child.output().unwrap().stdout).unwrap()
}

#[test]
fn a_child_that_reads_stdin_or_the_terminal_does_not_stop_a_background_worker() {
    let cluster = Cluster::start();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let name = nix::unistd::ttyname(&terminal.slave).unwrap();
    // The first terminal that a session's leader opens becomes the session's own.
    let script = format!(
        r#"exec <>{0} 2>{0}; set -m; "$@" & wait -f"#,
        name.display()
    );
    let mut session = in_shell(&script, cluster.aim(&mut Cluster::role("worker")));
    // SAFETY: `setsid` is safe after a fork.
    unsafe { session.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let _session = Process::spawn(&mut session);
    let rt = cluster.driver();
    let script = "cat; echo stdin; cat /dev/tty; echo terminal";
    let outcome = rt.get_timeout(&shell::remote(&rt, script), common::PATIENCE);
    cluster.admin().stop().unwrap();
    assert_eq!(outcome.unwrap(), "stdin\nterminal\n");
}

/// Starts a plain child, and an orphan with a session and an environment of its own. Never returns.
#[dista::task]
fn start_children(list: PathBuf, started: Tally) {
    let script = "sleep 120 & echo $! >>\"$0\"; (env -i setsid sleep 120 & echo $! >>\"$0\")";
    let mut command = Command::new("sh");
    let shell = command.args(["-c", script]).arg(list);
    let quiet = shell.stdout(Stdio::null()).stderr(Stdio::null());
    assert!(quiet.status().unwrap().success());
    started.mark();
    until("it is ended", || false);
}

fn children_end_when(
    end_worker: impl FnOnce(&Cluster, &Process, &Client, dista::ObjectRef<()>),
    limit: Duration,
) {
    let cluster = Cluster::start();
    let worker = cluster.worker();
    let rt = cluster.driver();
    let list = cluster.scratch.path().join("children");
    let started = cluster.scratch.tally("started");
    let client = rt.with_retries(0).with_timeout(limit);
    let task = start_children::remote(&client, &list, &started);
    until("the children start", || started.count() == 1);
    let list = fs::read_to_string(list).unwrap();
    let children: Vec<u32> = list.lines().map(|pid| pid.parse().unwrap()).collect();
    assert_eq!(children.iter().filter(|&&pid| is_alive(pid)).count(), 2);
    end_worker(&cluster, &worker, &rt, task);
    until("they end", || !children.iter().any(|&pid| is_alive(pid)));
}

#[test]
fn children_end_with_a_worker_that_is_killed_or_stopped() {
    let limit = common::PATIENCE;
    children_end_when(|_, worker, _, _| worker.signal(Signal::SIGKILL), limit);
    children_end_when(|cluster, _, _, _| cluster.admin().stop().unwrap(), limit);
}

#[test]
fn children_end_when_their_task_outlives_its_time_limit() {
    let restart = |cluster: &Cluster, worker: &Process, rt: &Client, task| {
        assert_eq!(rt.get(&task).unwrap_err().kind(), ErrorKind::TimedOut);
        let _other = cluster.worker();
        until("it restarts", || worker.stderr().contains("afresh"));
        // It has kept its own role and token.
        until("it is back", || {
            let listing = cluster.listing(worker.pid());
            listing.is_some_and(|listing| !listing.draining)
        });
    };
    children_end_when(restart, Duration::from_millis(100));
}

fn recurse(bytes: usize) -> usize {
    let mut frame = [0_u8; 1 << 16];
    hint::black_box(&mut frame);
    bytes.checked_sub(frame.len()).map_or(0, recurse) + usize::from(hint::black_box(&frame)[0])
}

/// The child runs on another thread of the same worker.
#[dista::task]
fn deep(client: &Client, has_child: bool) -> dista::Result<usize> {
    if has_child {
        client.get(&deep::remote(client, false))?;
    }
    Ok(recurse(20 * MIB))
}

#[derive(Serialize, Deserialize)]
struct Diver;

#[dista::actor]
impl Diver {
    fn new() -> Self {
        Self
    }

    fn dive(&self) -> usize {
        recurse(20 * MIB)
    }
}

fn recurse_everywhere() {
    let rt = Runtime::builder()
        .workers(1)
        .task_retries(0)
        .start()
        .unwrap();
    rt.get(&deep::remote(&rt, true)).unwrap();
    rt.get(&DiverHandle::new(&rt).dive(&rt)).unwrap();
}

#[test]
fn stacks_follow_ulimit_and_rust_min_stack() {
    for raise in [
        "ulimit -s 65536",
        "ulimit -s hard",
        "export RUST_MIN_STACK=67108864",
    ] {
        let script = format!(r#"{raise} && exec "$@""#);
        stdout_of(&mut in_shell(&script, &this_binary("recurse_everywhere")));
        let cluster = Cluster::start();
        let mut worker = in_shell(&script, &Cluster::role("worker"));
        let _worker = Process::spawn(cluster.aim(&mut worker));
        stdout_of(cluster.aim(&mut this_binary("recurse_everywhere")));
    }
}

#[dista::task]
fn held(gate: Gate) {
    gate.pass();
}

#[test]
fn two_sigterms_at_once_are_one() {
    let cluster = Cluster::start();
    let mut worker = cluster.worker();
    let rt = cluster.driver();
    let gate = cluster.scratch.gate("gate");
    let task = held::remote(&rt.with_retries(0), &gate);
    gate.await_arrival(1);
    worker.signal(Signal::SIGTERM);
    // The kernel would merge a second one that came before the first was handled.
    while !rt.stats().unwrap().workers[0].draining {}
    worker.signal(Signal::SIGTERM);
    gate.open();
    assert_eq!(rt.get(&task), Ok(()));
    worker.await_drained();
}

#[dista::task]
fn folder() -> PathBuf {
    env::current_dir().unwrap()
}

#[dista::task]
fn move_and_wait(
    client: &Client,
    to: PathBuf,
    door: DoorHandle,
    gate: Gate,
) -> dista::Result<PathBuf> {
    env::set_current_dir(to)?;
    client.get(&door.pass(client, gate))?;
    Ok(folder())
}

#[dista::task]
fn move_and_run(to: PathBuf, gate: Gate) -> PathBuf {
    env::set_current_dir(to).unwrap();
    gate.pass();
    folder()
}

#[derive(Serialize, Deserialize)]
struct Door;

#[dista::actor]
impl Door {
    fn new() -> Self {
        Self
    }

    fn pass(&self, gate: Gate) {
        gate.pass();
    }
}

#[test]
fn a_task_that_changes_folder_never_moves_another_job() {
    let cluster = Cluster::start();
    let _workers: [_; 2] = cluster.workers();
    let (mover, other) = (cluster.driver(), cluster.driver());
    let elsewhere = cluster.scratch.folder("elsewhere").canonicalize().unwrap();
    let gate = cluster.scratch.gate("gate");
    let door = DoorHandle::new(&mover);
    until("the actor has a worker", || {
        cluster.stats().workers.iter().any(|it| it.actor != 0)
    });
    let moved = move_and_wait::remote(&mover, &elsewhere, door, &gate);
    gate.await_arrival(1);
    assert_eq!(other.get(&folder::remote(&other)), Ok(folder()));
    gate.open();
    assert_eq!(mover.get(&moved), Ok(elsewhere));
    assert_eq!(other.get(&folder::remote(&other)), Ok(folder()));
}

#[test]
fn tasks_that_run_at_once_have_a_folder_each() {
    let can_unshare = || nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).is_ok();
    if !thread::spawn(can_unshare).join().unwrap() {
        return eprintln!("skipped: this sandbox gives a thread no folder of its own");
    }
    let cluster = Cluster::start();
    let _worker = cluster.worker_with(&[("DISTA_WORKER_SLOTS", "2")]);
    let (mover, other) = (cluster.driver(), cluster.driver());
    let scratch = Scratch::new();
    let elsewhere = scratch.path().canonicalize().unwrap();
    let gate = scratch.gate("gate");
    let moved = move_and_run::remote(&mover, &elsewhere, &gate);
    gate.await_arrival(1);
    assert_eq!(other.get(&folder::remote(&other)), Ok(folder()));
    gate.open();
    assert_eq!(mover.get(&moved), Ok(elsewhere));
    let later = Vec::from_fn(20, |_| folder::remote(&other));
    assert_eq!(other.get_all(&later), Ok(vec![folder(); 20]));
}

#[dista::task]
fn leave_and_pass_on(client: &dista::Client, folder: std::path::PathBuf) -> dista::Result<bool> {
    std::env::set_current_dir(folder).unwrap();
    client.get(&exists::remote(client, std::path::Path::new("Cargo.toml")))
}

#[dista::task]
fn exists(path: std::path::PathBuf) -> bool {
    path.exists()
}

#[test]
fn a_relative_path_is_refused_once_a_task_has_changed_its_workers_folder() {
    let (rt, scratch) = (common::local(1), common::Scratch::new());
    let relative = std::path::Path::new("Cargo.toml");
    assert_eq!(rt.get(&exists::remote(&rt, relative)), Ok(true));
    let from_the_task = rt.get(&leave_and_pass_on::remote(&rt, scratch.path()));
    common::assert_fails(
        from_the_task,
        dista::ErrorKind::Config,
        "a task has changed folder",
    );
    let from_the_driver = rt.get(&exists::remote(&rt, relative));
    common::assert_fails(
        from_the_driver,
        dista::ErrorKind::Config,
        "changed this worker's folder",
    );
}
