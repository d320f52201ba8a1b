//! `/metrics` on heads and workers.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use common::samples::{LodgerHandle, after, bytes, held};
use common::{Cluster, Gate, PATIENCE, Process, Scratch, eventually, this_binary, until};
use dista::{Client, Runtime};
use nix::sys::signal::Signal;

const HEAD_SERIES: &str = r#"
    tasks_submitted_total tasks_finished_total{outcome="ok"} tasks_finished_total{outcome="error"}
    tasks_retried_total task_duration_seconds_count task_duration_seconds_sum
    task_duration_seconds_bucket{le="+Inf"} queue_depth tasks_ready tasks_waiting tasks_running
    queued_bytes drivers workers workers_idle workers_draining objects stored_results
    head_result_bytes results_moved_total actors actors_waiting actor_restarts_total
    actors_moved_total checkpoints_total"#;
const WORKER_SERIES: &str = r#"
    tasks_finished_total task_duration_seconds_count task_duration_seconds_sum
    task_duration_seconds_bucket{le="+Inf"} queue_depth results result_bytes store_bytes
    results_spilled_total results_adopted_total draining hosts_actor"#;

#[dista::task]
fn fail() -> Result<(), String> {
    Err("no".into())
}

fn with_metrics() -> Cluster {
    Cluster::with(&[("DISTA_METRICS_PORT", "0")])
}

/// The metrics port of one process.
struct Endpoint {
    address: String,
    prefix: &'static str,
}

impl Endpoint {
    fn head(process: &Process) -> Self {
        let port = process.await_line("dista metrics on port ");
        Self {
            address: format!("127.0.0.1:{port}"),
            prefix: "dista_",
        }
    }

    fn worker(process: &Process) -> Self {
        Self {
            prefix: "dista_worker_",
            ..Self::head(process)
        }
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    fn try_page(&self) -> Option<String> {
        let (mut stream, mut response) = (self.connect(), String::new());
        stream
            .write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n")
            .ok()?;
        stream.read_to_string(&mut response).ok()?;
        let (header, page) = response.split_once("\r\n\r\n")?;
        header.starts_with("HTTP/1.1 200").then(|| page.to_owned())
    }

    fn page(&self) -> String {
        eventually("a scrape is answered", || self.try_page())
    }

    /// By name, without the prefix.
    fn series(&self) -> BTreeMap<String, f64> {
        let sample = |line: &str| {
            let (name, value) = line
                .strip_prefix(self.prefix)
                .unwrap()
                .split_once(' ')
                .unwrap();
            (name.to_owned(), value.parse().unwrap())
        };
        self.page()
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(sample)
            .collect()
    }

    #[track_caller]
    fn reaches(&self, expected: &[(&str, u32)]) {
        for &(name, value) in expected {
            until(&format!("{name} is {value}"), || {
                self.series()[name] == f64::from(value)
            });
        }
    }
}

#[test]
fn every_series_is_there_from_the_start_at_zero() {
    let cluster = with_metrics();
    let head = Endpoint::head(&cluster.head).series();
    let process = cluster.worker();
    let worker = Endpoint::worker(&process).series();
    for (series, names) in [(head, HEAD_SERIES), (worker, WORKER_SERIES)] {
        for name in names.split_whitespace() {
            assert_eq!(series.get(name), Some(&0.0), "{name}");
        }
    }
}

#[test]
fn tasks_are_counted_as_they_queue_run_and_end() {
    let cluster = with_metrics();
    let process = cluster.worker();
    let (head, worker) = (Endpoint::head(&cluster.head), Endpoint::worker(&process));
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    head.reaches(&[("drivers", 1), ("workers", 1), ("workers_idle", 1)]);

    let first = held::remote(&rt, &gate);
    gate.await_arrival(1);
    worker.reaches(&[("queue_depth", 1)]);
    let rest = [
        held::remote(&rt, &gate),
        fail::remote(&rt),
        after::remote(&rt, &first),
    ];
    head.reaches(&[
        ("tasks_submitted_total", 4),
        ("objects", 4),
        ("workers_idle", 0),
    ]);
    head.reaches(&[
        ("tasks_running", 1),
        ("tasks_ready", 2),
        ("tasks_waiting", 1),
        ("queue_depth", 3),
    ]);
    assert!(head.series()["queued_bytes"] > 0.0);

    gate.open();
    rt.wait(&rest, rest.len(), None);
    head.reaches(&[
        (r#"tasks_finished_total{outcome="ok"}"#, 3),
        (r#"tasks_finished_total{outcome="error"}"#, 1),
        ("queued_bytes", 0),
    ]);
    worker.reaches(&[("tasks_finished_total", 4)]);
    for endpoint in [&head, &worker] {
        endpoint.reaches(&[("task_duration_seconds_count", 4), ("queue_depth", 0)]);
        assert!(endpoint.series()["task_duration_seconds_sum"] > 0.0);
    }
    drop(rt);
    head.reaches(&[("drivers", 0), ("objects", 0)]);
}

#[test]
fn results_are_counted_as_they_are_stored_spilled_moved_and_released() {
    let cluster = with_metrics();
    let process = cluster.worker_with(&[("DISTA_STORE_BYTES", "8MiB")]);
    let (head, first) = (Endpoint::head(&cluster.head), Endpoint::worker(&process));
    let rt = cluster.driver();
    let results = [1000, 1_000_000, 10_000_000].map(|len| bytes::remote(&rt, len));
    rt.wait(&results, results.len(), None);
    head.reaches(&[("stored_results", 2)]);
    first.reaches(&[("results", 2), ("results_spilled_total", 1)]);
    assert!(head.series()["head_result_bytes"] >= 1e3);
    assert!(first.series()["result_bytes"] >= 11e6 && first.series()["store_bytes"] >= 1e6);

    process.signal(Signal::SIGTERM);
    first.reaches(&[("draining", 1)]);
    head.reaches(&[("workers_draining", 1)]);
    let relief = cluster.worker();
    let second = Endpoint::worker(&relief);
    second.reaches(&[("results_adopted_total", 2), ("results", 2)]);
    head.reaches(&[
        ("results_moved_total", 2),
        ("workers_draining", 0),
        ("workers", 1),
    ]);

    drop(results);
    second.reaches(&[("results", 0), ("result_bytes", 0)]);
    head.reaches(&[("stored_results", 0), ("head_result_bytes", 0)]);
}

#[test]
fn actors_are_counted_as_they_wait_move_and_restart() {
    let checkpoints = Scratch::new();
    let uri = checkpoints.path().to_str().unwrap();
    let cluster = Cluster::with(&[("DISTA_METRICS_PORT", "0"), ("DISTA_CHECKPOINT_URI", uri)]);
    let (head, rt) = (Endpoint::head(&cluster.head), cluster.driver());
    let lodger = LodgerHandle::new(&rt);
    head.reaches(&[("actors", 1), ("actors_waiting", 1)]);

    let host = || {
        let worker = cluster.worker();
        Endpoint::worker(&worker).reaches(&[("hosts_actor", 1)]);
        rt.get(&lodger.knock(&rt)).unwrap();
        worker
    };
    let first = host();
    rt.get(&rt.checkpoint(lodger)).unwrap();
    head.reaches(&[("actors_waiting", 0), ("checkpoints_total", 1)]);
    first.signal(Signal::SIGTERM);
    let second = host();
    head.reaches(&[("actors_moved_total", 1), ("actor_restarts_total", 0)]);
    second.signal(Signal::SIGKILL);
    let third = host();
    head.reaches(&[("actors_moved_total", 1), ("actor_restarts_total", 1)]);

    rt.kill(lodger);
    head.reaches(&[("actors", 0)]);
    Endpoint::worker(&third).reaches(&[("hosts_actor", 0)]);
}

#[test]
fn a_retry_is_counted() {
    let cluster = with_metrics();
    let (worker, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("gate"),
    );
    let _task = held::remote(&rt, &gate);
    gate.await_arrival(1);
    worker.signal(Signal::SIGKILL);
    Endpoint::head(&cluster.head).reaches(&[("tasks_retried_total", 1), ("workers", 0)]);
}

fn assert_serves(client: &Client) {
    assert_eq!(
        client
            .get_timeout(&bytes::remote(client, 2), PATIENCE)
            .unwrap(),
        [7, 7]
    );
}

#[test]
fn a_taken_port_is_only_a_warning() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let cluster = Cluster::with(&[("DISTA_METRICS_PORT", &port)]);
    let worker = cluster.worker();
    assert_serves(&cluster.driver());
    for process in [&cluster.head, &worker] {
        assert!(
            process
                .stderr()
                .contains(&format!("no metrics on port {port}"))
        );
        assert!(!process.stdout().contains("metrics"));
    }
}

common::programs![local_driver];

fn local_driver() {
    let gate: Gate = serde_json::from_str(&std::env::var("GATE").unwrap()).unwrap();
    let rt = Runtime::builder().workers(2).start().unwrap();
    rt.get(&held::remote(&rt, gate)).unwrap();
}

#[test]
fn local_mode_serves_the_head_metrics_and_keeps_stdout_for_the_driver() {
    let scratch = Scratch::new();
    let gate = scratch.gate("gate");
    let settings = [
        ("DISTA_METRICS_PORT", "0"),
        ("GATE", &serde_json::to_string(&gate).unwrap()),
    ];
    let mut driver = Process::spawn(this_binary("local_driver").envs(settings));
    gate.await_arrival(1);
    let port = driver.stderr().replace("dista metrics on port ", "");
    let head = Endpoint {
        address: format!("127.0.0.1:{}", port.trim()),
        prefix: "dista_",
    };
    head.reaches(&[("workers", 2), ("tasks_running", 1)]);
    gate.open();
    assert!(driver.await_exit().success());
    assert!(!driver.stdout().contains("metrics"));
}

/// A number from `/proc/PID/status`.
fn usage(process: &Process, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    status
        .split(field)
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn silent_clients_and_endless_headers_cost_little_and_jobs_go_on() {
    let cluster = with_metrics();
    let (worker, rt) = (cluster.worker(), cluster.driver());
    let endpoints = [Endpoint::head(&cluster.head), Endpoint::worker(&worker)];
    for (process, endpoint) in [&cluster.head, &worker].into_iter().zip(endpoints) {
        assert_serves(&rt);
        endpoint.page();
        let (peak_kib, threads) = (usage(process, "VmHWM:"), usage(process, "Threads:"));

        let silent: Vec<_> = (0..500).map(|_| endpoint.connect()).collect();
        assert_serves(&rt);
        let mut endless = endpoint.connect();
        let _ = endless.write_all(b"GET /metrics HTTP/1.1\r\nEndless: ");
        let is_cut_off = (0..4096).any(|_| endless.write_all(&[b'x'; 1 << 16]).is_err());
        assert!(is_cut_off, "it read a header of 256 MiB");
        assert_serves(&rt);
        assert!(usage(process, "VmHWM:") < peak_kib + 16 * 1024);
        assert!(usage(process, "Threads:") < threads + 16);

        drop(silent);
        assert!(endpoint.series().contains_key("queue_depth"));
    }
}

#[test]
#[ignore = "needs promtool, from Debian's package prometheus"]
fn promtool_accepts_a_live_head_and_worker() {
    let cluster = with_metrics();
    let (worker, rt) = (
        cluster.worker_with(&[("DISTA_NODE", "a\"b\nc")]),
        cluster.driver(),
    );
    assert_serves(&rt);
    for endpoint in [Endpoint::head(&cluster.head), Endpoint::worker(&worker)] {
        let mut promtool = Command::new("promtool");
        let promtool = promtool.args(["check", "metrics"]).stdin(Stdio::piped());
        let mut promtool = promtool.spawn().expect("promtool is on the PATH");
        promtool
            .stdin
            .take()
            .unwrap()
            .write_all(endpoint.page().as_bytes())
            .unwrap();
        assert!(promtool.wait().unwrap().success());
    }
}
