//! The `dista` command: what it prints, and how it exits.

mod common;

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use common::samples::{LodgerHandle, after, bytes, held};
use common::{Cluster, Process, until};
use serde_json::{Value, json};

#[dista::task]
fn fail(text: String) -> Result<(), String> {
    Err(text)
}

/// The command, with words between spaces.
fn dista(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dista"));
    command.args(words.split_whitespace());
    command
}

fn generic_head() -> Cluster {
    Cluster::with_head(dista("head"), &[])
}

/// Returns stdout after a success, and else stderr. The other one must be empty.
#[track_caller]
fn exits(code: i32, command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    assert_eq!(process.await_exit().code(), Some(code), "{command:?}");
    let (stdout, stderr) = (process.stdout(), process.stderr());
    let (text, other) = if code == 0 {
        (stdout, stderr)
    } else {
        (stderr, stdout)
    };
    assert_eq!(other, "");
    text
}

#[track_caller]
fn ask(cluster: &Cluster, words: &str) -> String {
    exits(0, cluster.aim(&mut dista(words)))
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

#[track_caller]
fn await_status(cluster: &Cluster, text: &str) {
    until(&format!("status says {text:?}"), || {
        ask(cluster, "status").contains(text)
    });
}

fn address_of(cluster: &Cluster, worker: &Process) -> String {
    let mut workers = cluster.stats().workers.into_iter();
    workers
        .find(|it| it.pid == u64::from(worker.pid()))
        .unwrap()
        .address
}

#[test]
fn help_names_every_command_and_each_has_its_own() {
    let cluster = generic_head();
    let help = ask(&cluster, "--help");
    assert_has(&help, "DISTA_ROLE=worker");
    for command in ["head", "status", "drain", "scale", "timeline", "stop"] {
        assert_has(&help, &format!("\n  {command} "));
        for words in [
            format!("{command} -h"),
            format!("{command} --help"),
            format!("help {command}"),
        ] {
            assert_has(&ask(&cluster, &words), &format!("Usage: dista {command}"));
        }
    }
    assert_eq!(
        ask(&cluster, "--version"),
        format!("dista {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn misuse_exits_with_2_and_names_the_fault() {
    let cluster = generic_head();
    for (words, fault) in [
        ("", "name a command"),
        ("dance", "dance"),
        ("status --loud", "--loud"),
        ("head --port 70000", "--port"),
        ("head --port 0 --pipeline 0", "--pipeline"),
        ("drain", "address"),
        ("timeline", "--output"),
        ("scale", "--once"),
        ("scale --once --min 3 --max 2", "--min is above --max"),
        ("scale --once --idle soon", "--idle"),
    ] {
        assert_has(&exits(2, cluster.aim(&mut dista(words))), fault);
    }
}

#[test]
fn without_a_head_every_command_says_where_it_looked() {
    // The near end of a connection is a port that is ours and on which nobody listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let nowhere = stream.local_addr().unwrap().to_string();
    for words in [
        "status",
        "status --watch",
        "drain a:1",
        "scale --once",
        "timeline -o x",
        "stop",
    ] {
        // If it kept trying, as workers do, the test would run out of patience.
        let settings = [
            ("DISTA_HEAD", &*nowhere),
            ("DISTA_TOKEN", "t"),
            ("DISTA_CONNECT_TIMEOUT", "1h"),
        ];
        let error = exits(1, dista(words).envs(settings));
        assert_has(&error, &format!("no head answered at {nowhere}"));
    }
}

#[test]
#[ignore = "needs root, for a network namespace in which the default port is free"]
fn the_default_head_is_on_port_6390_of_this_host() {
    let script = r#"ip link set lo up; "$0" status; "$0" head & until "$0" stop; do :; done; wait"#;
    let mut command = Command::new("unshare");
    command.args([
        "--net",
        "--pid",
        "--kill-child",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_dista"),
    ]);
    let mut shell = Process::spawn(command.env("DISTA_TOKEN", "t").env_remove("DISTA_HEAD"));
    assert!(shell.await_exit().success());
    assert_has(&shell.stderr(), "no head answered at localhost:6390");
    assert_eq!(shell.stdout(), "dista head listening on port 6390\n");
}

#[test]
fn the_head_option_wins_over_the_variable_in_every_spelling() {
    let (cluster, other) = (generic_head(), generic_head());
    let head = &other.address;
    for words in ["status --head H", "--head H status", "status --head=H"] {
        assert_has(
            &ask(&cluster, &words.replace('H', head)),
            &format!("head {head}: 0 workers"),
        );
    }
}

#[test]
fn a_wrong_token_or_a_taken_port_is_a_failure() {
    let cluster = generic_head();
    assert_has(
        &exits(
            1,
            cluster.aim(&mut dista("stop")).env("DISTA_TOKEN", "other"),
        ),
        "token",
    );
    let port = cluster.address.rsplit(':').next().unwrap();
    let error = exits(1, cluster.aim(&mut dista(&format!("head --port {port}"))));
    assert_has(&error, &format!("cannot listen on port {port}"));
}

#[test]
fn a_reader_that_leaves_ends_the_command_quietly() {
    let cluster = generic_head();
    for words in [
        "--help",
        "status",
        "status --watch",
        "status --json --watch",
        "scale --once",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = cluster
            .aim(&mut dista(words))
            .stdout(writer)
            .output()
            .unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{words}: {output:?}"
        );
    }
}

#[test]
fn watching_shows_changes_and_fails_when_the_head_goes() {
    let cluster = generic_head();
    let mut watch = Process::spawn(cluster.aim(&mut dista("status --watch")));
    watch.await_line(": 0 workers");
    let _worker = cluster.worker();
    watch.await_line(": 1 worker,");
    ask(&cluster, "stop");
    assert_eq!(watch.await_exit().code(), Some(1));
    assert_has(&watch.stderr(), "lost the head");
}

#[test]
fn json_status_is_one_line_with_every_promised_field() {
    let cluster = Cluster::with_head(dista("head --pipeline 3"), &[]);
    let worker = cluster.worker_with(&[("DISTA_NODE", "attic")]);
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    let stored = bytes::remote(&rt, 1_000_000);
    let holder = rt.location(&stored).unwrap().unwrap().address;
    rt.check(&fail::remote(&rt, "no")).unwrap_err();
    let tasks: Vec<_> = (0..4).map(|_| held::remote(&rt, &gate)).collect();
    let _dependants = [after::remote(&rt, &tasks[0]), after::remote(&rt, &tasks[1])];
    gate.await_arrival(1);
    await_status(
        &cluster,
        "1 running, 3 ready, 2 waiting for inputs; 1 done, 1 failed",
    );

    let line = ask(&cluster, "status --json");
    assert_eq!(line.lines().count(), 1);
    let status: Value = serde_json::from_str(&line).unwrap();
    let assert_fields = |actual: &Value, expected: Value| {
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(actual[name], *value, "{name} in {line}");
        }
    };
    assert_fields(
        &status,
        json!({
            "tasks_ready": 3, "tasks_waiting": 2, "tasks_running": 1, "actors_waiting": 0,
            "tasks_done": 1, "tasks_failed": 1, "tasks_retried": 0,
            "drivers": 1, "pipeline": 3, "checkpoints": false,
        }),
    );
    let listed = &status["workers"][0];
    assert_fields(
        listed,
        json!({
            "address": holder, "node": "attic", "pid": worker.pid(), "slots": 1, "running": 1,
            "idle_seconds": 0.0, "actor": 0, "draining": false,
        }),
    );
    assert!(listed["registry"].is_string());
    assert!((1_000_000..1_001_000).contains(&listed["held_bytes"].as_u64().unwrap()));
}

#[test]
fn status_says_why_work_is_waiting() {
    let cluster = generic_head();
    await_status(&cluster, "start a worker with");
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    let first = held::remote(&rt, &gate);
    await_status(
        &cluster,
        "1 task waiting for a worker: the head has no worker",
    );
    let _stranger = cluster.worker_with(&[("DISTA_BUILD_ID", "another")]);
    await_status(&cluster, "the head has 1 worker of another build");

    let _worker = cluster.worker();
    gate.await_arrival(1);
    let second = after::remote(&rt, &first);
    await_status(&cluster, "    1 task waiting for inputs");
    let more: Vec<_> = (0..5).map(|_| held::remote(&rt, &gate)).collect();
    await_status(&cluster, "5 tasks waiting for a free slot");
    gate.open();
    rt.get_all(&more).and(rt.get(&second)).unwrap();
    await_status(&cluster, "7 of 7 done");

    rt.get(&LodgerHandle::new(&rt).knock(&rt)).unwrap();
    assert_has(&ask(&cluster, "status"), "Lodger");
    LodgerHandle::new(&rt);
    await_status(
        &cluster,
        "1 actor waiting for a worker: every worker of this build hosts an actor",
    );
}

#[test]
fn drain_shows_at_once_and_the_worker_exits_when_its_task_ends() {
    let cluster = generic_head();
    let mut worker = cluster.worker();
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    let task = held::remote(&rt, &gate);
    gate.await_arrival(1);
    let _relief = cluster.worker();

    let address = address_of(&cluster, &worker);
    for _twice in 0..2 {
        assert_eq!(
            ask(&cluster, &format!("drain {address}")),
            format!("draining {address}\n")
        );
        assert_has(&ask(&cluster, "status"), "draining, busy");
    }
    gate.open();
    rt.get(&task).unwrap();
    assert!(worker.await_exit().success());
    assert_has(&worker.stdout(), "dista worker: drained\n");
}

#[test]
fn drain_refuses_a_stranger_and_the_last_worker_while_anything_remains() {
    let cluster = generic_head();
    let mut worker = cluster.worker();
    let _of_no_help = cluster.worker_with(&[("DISTA_BUILD_ID", "another")]);
    let address = address_of(&cluster, &worker);
    let error = exits(1, cluster.aim(&mut dista("drain nobody:1")));
    assert_has(&error, "no worker has the address nobody:1");
    assert_has(&error, &address);

    let drain = format!("drain {address}");
    let is_refused = || {
        assert_has(
            &exits(1, cluster.aim(&mut dista(&drain))),
            "the last worker",
        )
    };
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    held::remote(&rt, &gate);
    gate.await_arrival(1);
    is_refused();

    gate.open();
    let stored = bytes::remote(&rt, 1_000_000);
    rt.check(&stored).unwrap();
    is_refused();

    drop(stored);
    let lodger = LodgerHandle::new(&rt);
    rt.get(&lodger.knock(&rt)).unwrap();
    is_refused();

    rt.kill(lodger);
    until("the actor is gone", || {
        cluster.stats().workers.iter().all(|it| it.actor == 0)
    });
    ask(&cluster, &drain);
    assert!(worker.await_exit().success());
}

#[test]
fn scale_advises_starting_workers_and_then_draining_them() {
    let cluster = generic_head();
    let scale = |flags: &str| ask(&cluster, &format!("scale --once {flags}"));
    assert_eq!(scale(""), "want 1\nstart 1\nshort_since 0\n");
    let rt = cluster.driver();
    let tasks: Vec<_> = (0..100).map(|_| bytes::remote(&rt, 1)).collect();
    await_status(&cluster, "100 ready");
    assert_eq!(scale("--min 0 --max 6"), "want 6\nstart 4\nshort_since 0\n");
    assert_eq!(
        scale("--max 50 --per 10 --step 7"),
        "want 10\nstart 7\nshort_since 0\n"
    );

    let waiting = scale("--max 6 --pending 4 --up-after 1h");
    let since = waiting
        .strip_prefix("want 6\nstart 0\nshort_since ")
        .unwrap()
        .trim();
    assert_ne!(since, "0");
    let flags = format!("--max 6 --pending 4 --short-since {since} --up-after");
    assert_eq!(scale(&format!("{flags} 1h")), waiting);
    assert_eq!(
        scale(&format!("{flags} 0")),
        "want 6\nstart 2\nshort_since 0\n"
    );

    let worker = cluster.worker();
    rt.get_all(&tasks).unwrap();
    assert_eq!(
        scale("--min 0 --idle 1h"),
        "want 0\nstart 0\nshort_since 0\n"
    );
    let address = address_of(&cluster, &worker);
    assert_eq!(
        scale("--min 0 --idle 0"),
        format!("want 0\nstart 0\ndrain {address}\nshort_since 0\n")
    );
}

#[test]
fn stop_ends_the_head_and_every_worker() {
    let mut cluster = generic_head();
    let workers = [
        cluster.worker(),
        cluster.worker_with(&[("DISTA_BUILD_ID", "another")]),
    ];
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    let task = held::remote(&rt, &gate);
    gate.await_arrival(1);
    assert_eq!(ask(&cluster, "stop"), "");
    assert!(cluster.head.await_exit().success());
    workers
        .into_iter()
        .for_each(|mut worker| assert!(worker.await_exit().success()));
    assert_eq!(
        rt.get(&task).unwrap_err().kind(),
        dista::ErrorKind::HeadLost
    );
}

#[test]
fn quotes_newlines_and_escape_codes_stay_text_everywhere() {
    const NASTY: &str = "a\"b\\c\nd\x1b[2Je\u{9b}f";
    const SHOWN: &str = r#"a"b\c\nd\u{1b}[2Je\u{9b}f"#;
    let cluster = generic_head();
    let _worker = cluster.worker_with(&[("DISTA_NODE", NASTY)]);
    let rt = cluster.builder().node(NASTY).start().unwrap();
    rt.check(&fail::remote(&rt, NASTY)).unwrap_err();

    let page = ask(&cluster, "status");
    assert_eq!(page.matches(SHOWN).count(), 2, "{page}");
    let json = ask(&cluster, "status --json");
    assert_eq!(
        serde_json::from_str::<Value>(&json).unwrap()["workers"][0]["node"],
        NASTY
    );
    let refusal = exits(1, cluster.aim(dista("drain").arg(NASTY)));
    assert_has(&refusal, SHOWN);
    let misuse = exits(2, cluster.aim(dista("status").arg(NASTY)));
    for text in [page, json, refusal, misuse] {
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n'),
            "{text:?}"
        );
    }

    let path = cluster.scratch.path().join("trace.json");
    exits(0, cluster.aim(dista("timeline -o").arg(&path)));
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    for field in ["name", "error"] {
        let mut texts = events
            .iter()
            .filter_map(|event| event["args"][field].as_str());
        assert!(texts.any(|text| text.ends_with(NASTY)), "{trace}");
    }
}
