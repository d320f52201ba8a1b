//! Forming a cluster: start order, tokens, builds, strangers, and settings.

mod common;

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use common::{Cluster, PATIENCE, Process, Scratch, assert_fails, this_binary, until};
use dista::{ErrorKind, Runtime};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};

#[dista::task]
fn pid() -> u32 {
    std::process::id()
}

#[dista::task]
fn large() -> Vec<u8> {
    vec![7; 1 << 20]
}

common::programs![main_of_program];

/// A user's program, in the role that its environment gives it.
fn main_of_program() {
    let settings = std::env::var("TEST_PROGRAM").unwrap();
    let builder = match &*settings {
        "builder" => Runtime::builder().worker_slots(3).max_queued(0),
        "token file" => Runtime::builder().token_file("/dev/null"),
        _ => Runtime::builder(),
    };
    println!("starting");
    let outcome = builder.workers(1).start().and_then(|rt| {
        let worker = rt.get(&pid::remote(&rt))?;
        println!("ran on {worker}\nslots {}", rt.stats()?.workers[0].slots);
        Ok(())
    });
    std::process::exit(
        outcome
            .inspect_err(|error| eprintln!("{error:?}"))
            .is_err()
            .into(),
    );
}

/// A user who has set nothing up, and a port of loopback that nothing else can take.
struct Host {
    home: Scratch,
    port: u16,
    _reservation: OwnedFd,
}

impl Host {
    fn new() -> Self {
        // It never listens, so connections are refused until a head shares the port.
        let (family, flags) = (AddressFamily::Inet, SockFlag::SOCK_CLOEXEC);
        let reservation = socket::socket(family, SockType::Stream, flags, None).unwrap();
        socket::setsockopt(&reservation, sockopt::ReuseAddr, &true).unwrap();
        socket::bind(reservation.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0)).unwrap();
        let port = socket::getsockname::<SockaddrIn>(reservation.as_raw_fd())
            .unwrap()
            .port();
        Self {
            home: Scratch::new(),
            port,
            _reservation: reservation,
        }
    }

    /// The program as `role`: `head`, `worker`, `driver` or `local`.
    fn command(&self, role: &str) -> Command {
        let mut command = this_binary("main_of_program");
        command
            .env_clear()
            .env("TEST_PROGRAM", "plain")
            .env("HOME", self.home.folder("home"));
        command
            .env("DISTA_BIND", "127.0.0.1")
            .env("DISTA_PORT", self.port.to_string());
        command.env("DISTA_STORE_DIR", self.home.folder("store"));
        if matches!(role, "worker" | "driver") {
            command.env("DISTA_HEAD", format!("127.0.0.1:{}", self.port));
        }
        if matches!(role, "head" | "worker") {
            command.env("DISTA_ROLE", role);
        }
        command
    }

    fn run(&self, role: &str, settings: &[(&str, &str)]) -> Process {
        Process::spawn(self.command(role).envs(settings.iter().copied()))
    }

    fn file(&self, name: &str, content: &str) -> String {
        let file = self.home.path().join(name);
        fs::write(&file, content).unwrap();
        file.to_str().unwrap().to_owned()
    }
}

#[track_caller]
fn assert_runs_on(mut driver: Process, worker: &Process) {
    assert_eq!(driver.await_line("ran on "), worker.pid().to_string());
    assert!(driver.await_exit().success());
}

#[track_caller]
fn assert_refused(mut process: Process, kind: ErrorKind, texts: &[&str]) {
    assert_eq!(process.await_exit().code(), Some(1));
    let stderr = process.stderr();
    assert!(stderr.ends_with(&format!("({kind:?})\n")) && stderr.lines().count() == 1);
    texts
        .iter()
        .for_each(|text| assert!(stderr.contains(text), "expected {text:?}"));
}

#[test]
fn roles_start_in_any_order() {
    let roles = ["head", "worker", "driver"];
    for order in [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ] {
        let (host, mut processes) = (Host::new(), [None, None, None]);
        for role in order {
            let process = processes[role].insert(host.run(roles[role], &[]));
            process.await_line(if role == 0 {
                "listening on port "
            } else {
                "starting"
            });
        }
        let [_head, worker, driver] = processes.map(Option::unwrap);
        assert_runs_on(driver, &worker);
    }
}

#[test]
fn a_role_that_finds_no_head_gives_up_and_says_where_it_looked() {
    let host = Host::new();
    for role in ["worker", "driver"] {
        let process = host.run(role, &[("DISTA_CONNECT_TIMEOUT", " 200MS ")]);
        assert_refused(
            process,
            ErrorKind::HeadLost,
            &[&host.port.to_string(), "200ms"],
        );
    }
}

#[test]
fn roles_that_start_together_make_one_private_token() {
    let host = Host::new();
    let others = ["head", "worker"].map(|role| host.run(role, &[]));
    for driver in [(); 8].map(|()| host.run("driver", &[])) {
        assert_runs_on(driver, &others[1]);
    }
    let folder = host.home.path().join("home/.config/dista");
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&folder), mode(&folder.join("token"))), (0o700, 0o600));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_token_is_the_same_whichever_editor_saved_it() {
    let host = Host::new();
    let (unix, windows) = (
        host.file("lf", "secret\n"),
        host.file("crlf", "\u{feff}secret\r\n"),
    );
    let _head = host.run(
        "head",
        &[("DISTA_TOKEN", "secret"), ("DISTA_TOKEN_FILE", "unused")],
    );
    let worker = host.run(
        "worker",
        &[("DISTA_TOKEN_FILE", &unix), ("DISTA_TOKEN", "")],
    );
    assert_runs_on(
        host.run("driver", &[("DISTA_TOKEN_FILE", &windows)]),
        &worker,
    );
    assert!(!host.home.path().join("home/.config").exists());
}

#[test]
fn there_is_no_cluster_without_a_token() {
    let host = Host::new();
    let empty = host.file("empty", " \r\n");
    let (missing, no_home) = (format!("{empty}.missing"), format!("{empty}/home"));
    for role in ["head", "worker", "driver"] {
        for (setting, texts) in [
            (
                ("DISTA_TOKEN_FILE", &*empty),
                [&*empty, "is empty; give this user"],
            ),
            (("DISTA_TOKEN_FILE", &missing), [&missing, "cannot read"]),
            (("HOME", &no_home), [&no_home, "set DISTA_TOKEN"]),
        ] {
            assert_refused(host.run(role, &[setting]), ErrorKind::Config, &texts);
        }
    }
    let mut local = host.run(
        "local",
        &[("HOME", &no_home), ("DISTA_TOKEN_FILE", &missing)],
    );
    assert!(local.await_exit().success(), "local mode needs none");
}

#[test]
fn a_wrong_token_is_refused_at_once_with_what_to_copy() {
    let host = Host::new();
    let _head = host.run("head", &[("DISTA_TOKEN", "right")]);
    for role in ["worker", "driver"] {
        let process = host.run(role, &[("DISTA_CONNECT_TIMEOUT", "1h")]);
        assert_refused(
            process,
            ErrorKind::Unauthorized,
            &["home/.config/dista/token", "copy"],
        );
    }
}

fn is_dropped(mut stranger: &TcpStream) -> bool {
    stranger.set_read_timeout(Some(PATIENCE)).unwrap();
    let outcome = stranger.read_to_end(&mut Vec::new());
    outcome.map_or_else(
        |error| error.kind() == io::ErrorKind::ConnectionReset,
        |len| len < 100,
    )
}

#[test]
fn strangers_are_dropped_from_every_port_and_jobs_go_on() {
    let cluster = Cluster::with(&[("DISTA_SHM", "0")]);
    let (_worker, rt) = (
        cluster.worker(),
        cluster.builder().shm(false).start().unwrap(),
    );
    let addresses = [
        cluster.address.clone(),
        cluster.stats().workers[0].address.clone(),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = (0..100_000).map(|_| random.u8(..)).collect();
    let mut silent = Vec::new();
    for address in &addresses {
        let connect = || TcpStream::connect(address).unwrap();
        for opening in [
            b"GET / HTTP/1.1\r\n\r\n",
            &noise[..],
            &[0xff; 8],
            &[0, 0, 0, 0x40],
        ] {
            let mut stranger = connect();
            // It may be dropped before it has finished.
            let _ = stranger.write_all(opening);
            assert!(is_dropped(&stranger));
        }
        let wrong_token = cluster.builder().head(address).token("wrong").start();
        assert_fails(wrong_token, ErrorKind::Unauthorized, address);
        silent.extend((0..150).map(|_| connect()));
    }
    for rt in [&rt, &cluster.builder().shm(false).start().unwrap()] {
        assert_eq!(rt.get(&large::remote(rt)), Ok(large()));
        assert!(rt.bytes_fetched() > 0);
    }
    assert!(silent.iter().all(is_dropped));
}

/// `command`, run from a copy of this binary with another identity, as an edit would give it.
fn rebuilt(command: &Command, scratch: &Scratch) -> Command {
    let mut binary = fs::read(command.get_program()).unwrap();
    let note = [&3u32.to_ne_bytes()[..], b"GNU\0"].concat();
    match binary[..1 << 16]
        .windows(note.len())
        .position(|bytes| bytes == note)
    {
        Some(position) => binary[position + note.len()] ^= 1,
        // Without the linker's build id, the whole file counts.
        None => binary.push(0),
    }
    // A file cannot run while it is open for writing, as it may be in another test's fork.
    let (draft, copy) = (scratch.path().join("draft"), scratch.path().join("edited"));
    fs::write(&draft, binary).unwrap();
    assert!(
        Command::new("install")
            .args([&draft, &copy])
            .status()
            .unwrap()
            .success()
    );
    let mut rebuilt = Command::new(copy);
    rebuilt.args(command.get_args());
    rebuilt.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    rebuilt
}

#[test]
fn a_head_refuses_another_build_unless_both_are_given_one_id() {
    const MISMATCH: &str = "registry mismatch: this peer was built with different tasks";
    let cluster = Cluster::start();
    let mut edited = rebuilt(&Cluster::role("worker"), &cluster.scratch);
    let mut worker = Process::spawn(cluster.aim(&mut edited));
    assert!(!worker.await_exit().success());
    let stderr = worker.stderr();
    assert!(
        [MISMATCH, "edited (build ", "cluster-"]
            .iter()
            .all(|text| stderr.contains(text))
    );
    assert_fails(
        cluster.builder().build_id("other").start(),
        ErrorKind::Mismatch,
        MISMATCH,
    );

    let lenient = Cluster::with(&[("DISTA_BUILD_ID", "v1")]);
    let worker = Process::spawn(lenient.aim(&mut edited));
    let rt = lenient.builder().build_id("v1").start().unwrap();
    assert_eq!(rt.get(&pid::remote(&rt)), Ok(worker.pid()));
}

#[test]
fn a_generic_head_gives_no_task_to_another_build() {
    let mut head = Command::new(env!("CARGO_BIN_EXE_dista"));
    head.arg("head");
    let cluster = Cluster::with_head(head, &[]);
    let _edited =
        Process::spawn(cluster.aim(&mut rebuilt(&Cluster::role("worker"), &cluster.scratch)));
    until("it joins", || cluster.stats().workers.len() == 1);
    let rt = cluster.driver();
    let tasks: Vec<_> = (0..20).map(|_| pid::remote(&rt)).collect();
    let stats = rt.stats().unwrap();
    let why = stats
        .builds
        .iter()
        .find_map(|build| build.drivers.first()?.waiting.as_ref());
    assert!(why.unwrap().contains("1 worker of another build"));
    let worker = cluster.worker();
    assert_eq!(rt.get_all(&tasks), Ok(vec![worker.pid(); 20]));
}

#[test]
fn a_driver_without_workers_says_why_once_and_only_on_stderr() {
    let (host, start) = (Host::new(), Instant::now());
    let _head = host.run("head", &[]);
    let mut driver = host.run("driver", &[]);
    until("it hints", || !driver.stderr().is_empty());
    assert!(start.elapsed() >= Duration::from_secs(5));
    // Only time can show that it does not say so again.
    std::thread::sleep(Duration::from_secs(2));
    let worker = host.run("worker", &[]);
    assert!(driver.await_exit().success());
    assert!(
        driver
            .stdout()
            .ends_with(&format!("starting\nran on {}\nslots 1\n", worker.pid()))
    );
    let hint = driver.stderr();
    assert!(hint.lines().count() == 1 && hint.contains("1 task waiting for a worker"));
    assert!(hint.contains("DISTA_ROLE=worker"));
}

#[test]
fn settings_are_read_as_people_type_them() {
    let host = Host::new();
    let address = format!(" http://127.0.0.1:{}/ ", host.port);
    let typed = [
        ("DISTA_HEAD", &*address),
        ("DISTA_WORKER_SLOTS", " 2 "),
        ("DISTA_STORE_BYTES", "512m"),
        ("DISTA_MAX_QUEUED", "100,000"),
        ("DISTA_MAX_QUEUED_BYTES", "1 GiB"),
        ("DISTA_DRAIN_SECONDS", "25S"),
        ("DISTA_TASK_TIMEOUT", ""),
        ("DISTA_METRICS_PORT", " "),
        ("DISTA_SHM", "Off"),
    ];
    let _head = host.run("head", &[("DISTA_ROLE", " Head")]);
    let _worker = host.run("worker", &typed);
    assert_eq!(host.run("driver", &typed).await_line("slots "), "2");
}

#[test]
fn a_bad_setting_is_an_error_that_names_its_variable() {
    let host = Host::new();
    for setting @ (name, _) in [
        ("DISTA_ROLE", "driver"),
        ("DISTA_HEAD", "127.0.0.1:port"),
        ("DISTA_PORT", "70000"),
        ("DISTA_BIND", "127.0.0.1:7000"),
        ("DISTA_METRICS_PORT", "yes"),
        ("DISTA_CONNECT_TIMEOUT", "soon"),
        ("DISTA_WORKER_SLOTS", "-1"),
        ("DISTA_WORKER_SLOTS", "1000000"),
        ("DISTA_TASK_RETRIES", "1.5"),
        ("DISTA_TASK_TIMEOUT", "-3"),
        ("DISTA_KEEPALIVE_SECONDS", "0"),
        ("DISTA_DRAIN_SECONDS", "nan"),
        ("DISTA_CHECKPOINT_URI", "tape://drive"),
        ("DISTA_SHM", "maybe"),
        ("DISTA_STORE_BYTES", "lots"),
        ("DISTA_MAX_QUEUED", "many"),
        ("DISTA_MAX_QUEUED_BYTES", "1,5G"),
    ] {
        assert_refused(host.run("local", &[setting]), ErrorKind::Config, &[name]);
    }
    let no_text = <OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"\xff");
    let garbled = Process::spawn(host.command("local").env("DISTA_NODE", no_text));
    assert_refused(garbled, ErrorKind::Config, &["DISTA_NODE"]);
    assert_refused(
        host.run("worker", &[("DISTA_HEAD", "")]),
        ErrorKind::Config,
        &["DISTA_HEAD"],
    );
    assert_fails(
        Runtime::builder().workers(0).start(),
        ErrorKind::Config,
        "workers",
    );
}

#[test]
fn the_builder_wins_over_the_environment() {
    let host = Host::new();
    let settings = [
        ("TEST_PROGRAM", "builder"),
        ("DISTA_WORKER_SLOTS", "2"),
        ("DISTA_MAX_QUEUED", "bad"),
    ];
    assert_eq!(host.run("local", &settings).await_line("slots "), "3");
    let settings = [("TEST_PROGRAM", "token file"), ("DISTA_TOKEN", "overruled")];
    assert_refused(
        host.run("head", &settings),
        ErrorKind::Config,
        &["/dev/null is empty"],
    );
}

#[test]
fn a_taken_port_is_an_error_that_says_what_to_do() {
    let (host, taken) = (Host::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port().to_string();
    let head = host.run("head", &[("DISTA_PORT", &port)]);
    assert_refused(head, ErrorKind::Io, &[&port, "set DISTA_PORT to another"]);
    let worker = host.run(
        "worker",
        &[("DISTA_ADVERTISE", &format!("127.0.0.1:{port}"))],
    );
    assert_refused(
        worker,
        ErrorKind::Io,
        &[&port, "its own in DISTA_ADVERTISE"],
    );
}

#[test]
fn a_folder_that_cannot_be_written_is_an_error_at_the_start() {
    let host = Host::new();
    // Not even root can make this one.
    let folder = host.file("plain", "") + "/folder";
    for role in ["local", "worker", "driver"] {
        for name in ["DISTA_STORE_DIR", "DISTA_SPILL_DIR"] {
            let texts = [name, &folder, "set it to a folder"];
            assert_refused(
                host.run(role, &[(name, &folder)]),
                ErrorKind::Config,
                &texts,
            );
        }
    }
}
