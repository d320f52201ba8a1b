//! Timelines, from a client and from the `dista` command.

mod common;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use common::samples::{LodgerHandle, held};
use common::{Cluster, Scratch, assert_fails, local};
use dista::{Client, ErrorKind};
use serde::Deserialize;

#[dista::task]
fn nothing() {}

#[dista::task]
fn parent(client: &Client) -> dista::Result<()> {
    client.get(&nothing::remote(client))
}

#[dista::task]
fn length(bytes: Vec<u8>) -> usize {
    bytes.len()
}

#[dista::task]
fn fail() -> Result<(), String> {
    Err("out of cheese".into())
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Event {
    name: String,
    cat: String,
    ph: String,
    pid: u32,
    tid: u32,
    ts: f64,
    dur: f64,
    args: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event>,
}

impl Trace {
    /// Checks what the format asks for too: tracks have names, and a track's slices never cross.
    fn read(path: &Path) -> Self {
        let trace: Self = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let mut tracks = BTreeMap::<_, Vec<_>>::new();
        for slice in trace.events.iter().filter(|event| event.ph == "X") {
            assert!(slice.ts >= 0.0 && slice.dur >= 0.0, "{slice:?}");
            tracks.entry(slice.tid).or_default().push(slice);
        }
        for slices in tracks.values_mut() {
            assert!(!trace.track(slices[0]).is_empty());
            slices.sort_by(|a, b| a.ts.total_cmp(&b.ts));
            for [a, b] in slices.array_windows() {
                assert!(
                    a.pid == b.pid && a.ts + a.dur <= b.ts + 0.001,
                    "{a:?} crosses {b:?}"
                );
            }
        }
        trace
    }

    fn of(client: &Client) -> (usize, Self) {
        let scratch = Scratch::new();
        let path = scratch.path().join("trace.json");
        (client.timeline(&path).unwrap(), Self::read(&path))
    }

    fn named(&self, name: &str) -> Vec<&Event> {
        self.events
            .iter()
            .filter(|event| event.name.ends_with(name))
            .collect()
    }

    fn track(&self, slice: &Event) -> &str {
        let label = self
            .named("thread_name")
            .into_iter()
            .find(|label| label.tid == slice.tid);
        &label.unwrap().args["name"]
    }
}

#[test]
fn each_slot_of_each_worker_has_a_track() {
    let cluster = Cluster::with(&[("DISTA_WORKER_SLOTS", "2")]);
    let _workers = ["attic", "cellar"].map(|node| cluster.worker_with(&[("DISTA_NODE", node)]));
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("gate"));
    let tasks: Vec<_> = (0..40).map(|_| held::remote(&rt, &gate)).collect();
    gate.await_arrival(4);
    gate.open();
    rt.get_all(&tasks).unwrap();

    let (count, trace) = Trace::of(&rt);
    assert_eq!((count, trace.named("held").len()), (40, 40));
    let tracks: BTreeSet<_> = trace
        .named("held")
        .iter()
        .map(|it| (it.pid, trace.track(it)))
        .collect();
    assert_eq!(
        Vec::from_iter(tracks),
        [(1, "slot 0"), (1, "slot 1"), (2, "slot 0"), (2, "slot 1")]
    );
    for node in ["attic", "cellar"] {
        assert!(
            trace
                .named("process_name")
                .iter()
                .any(|it| it.args["name"].ends_with(node))
        );
    }
}

#[test]
fn failures_actor_calls_and_nested_tasks_are_shown() {
    let rt = local(1);
    rt.check(&fail::remote(&rt)).unwrap_err();
    rt.get_all(&[parent::remote(&rt), parent::remote(&rt)])
        .unwrap();
    rt.get(&LodgerHandle::new(&rt).knock(&rt)).unwrap();

    let (_, trace) = Trace::of(&rt);
    assert!(trace.named("fail")[0].args["error"].contains("out of cheese"));
    assert_eq!(
        (trace.named("parent").len(), trace.named("nothing").len()),
        (2, 2)
    );
    let knock = trace.named("Lodger::knock")[0];
    assert_eq!((&*knock.cat, trace.track(knock)), ("actor", "actor"));
}

#[test]
fn a_fetch_is_shown_before_its_task_and_is_not_counted_as_one() {
    let cluster = Cluster::with(&[("DISTA_SHM", "0")]);
    let (_worker, rt) = (cluster.worker(), cluster.driver());
    rt.get(&length::remote(&rt, rt.put(&vec![7u8; 1_000_000])))
        .unwrap();

    let (count, trace) = Trace::of(&rt);
    let [fetch, task] = trace.named("length")[..] else {
        panic!("{trace:?}")
    };
    assert_eq!((count, &*fetch.cat, &*task.cat), (1, "fetch", "task"));
    assert!(fetch.ts + fetch.dur <= task.ts);
}

#[test]
fn a_task_that_died_with_its_worker_is_shown_as_a_failure() {
    let scratch = Scratch::new();
    let (rt, gate) = (local(1), scratch.gate("gate"));
    let task = held::remote(&rt.with_retries(0), &gate);
    assert!(common::send_signal(
        gate.await_arrival(1),
        nix::sys::signal::Signal::SIGKILL
    ));
    assert_fails(rt.get(&task), ErrorKind::WorkerDied, "worker lost");

    let (count, trace) = Trace::of(&rt);
    let loss = trace.named("held")[0];
    assert_eq!((count, trace.track(loss)), (0, "lost"));
    assert!(loss.args["error"].starts_with("the worker at "), "{loss:?}");
}

#[test]
fn a_client_sees_its_own_tasks_and_the_command_those_of_every_driver() {
    let cluster = Cluster::start();
    let (_worker, rt) = (cluster.worker(), cluster.driver());
    assert_eq!(Trace::of(&rt).0, 0);
    for driver in [&rt, &cluster.driver(), &cluster.driver()] {
        driver.get(&nothing::remote(driver)).unwrap();
    }
    assert_eq!(Trace::of(&rt).0, 1);

    let timeline = |path: &Path| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dista"));
        cluster
            .aim(&mut command)
            .args(["timeline", "-o"])
            .arg(path)
            .output()
            .unwrap()
    };
    let path = cluster.scratch.path().join("trace.json");
    assert_eq!(
        timeline(&path).stdout,
        format!("wrote 3 tasks to {}\n", path.display()).as_bytes()
    );
    assert_eq!(Trace::read(&path).named("nothing").len(), 3);

    let nowhere = path.join("nowhere");
    assert_eq!(timeline(&nowhere).status.code(), Some(1));
    assert_fails(rt.timeline(&nowhere), ErrorKind::Io, "cannot write");
}

#[test]
fn a_full_history_says_how_much_it_dropped() {
    const TASKS: usize = 135_000;
    let rt = local(1);
    rt.get_all(&Vec::from_iter((0..TASKS).map(|_| nothing::remote(&rt))))
        .unwrap();
    let (count, trace) = Trace::of(&rt);
    assert!((100_000..TASKS).contains(&count), "{count}");
    assert_eq!(
        trace
            .named(&format!("{} earlier entries were dropped", TASKS - count))
            .len(),
        1
    );
}
