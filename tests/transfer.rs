//! Large values between stores, where their readers run, and the bounds on what is queued.
//!
//! Processes with different store folders behave as on different hosts.

mod common;

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use common::samples::held;
use common::{
    Cluster, Gate, MIB, NEAR_IP, Process, Scratch, Tally, assert_fails, is_filled_with, isolate,
    local, on_far_host, private_bytes, this_binary, until,
};
use dista::{Client, ErrorKind, ObjectRef, Runtime};
use serde::{Deserialize, Serialize};

const LEN: usize = 4 * MIB;

#[dista::task]
fn filled(len: usize, byte: u8) -> Vec<u8> {
    vec![byte; len]
}

/// Who read a value, and how many values of [`LEN`] bytes it has ever fetched.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Reading {
    pid: u32,
    fetched: usize,
}

fn fetched(client: &Client) -> usize {
    client.bytes_fetched() as usize / LEN
}

#[dista::task]
fn read(client: &Client, bytes: Vec<u8>, byte: u8) -> Reading {
    assert!(bytes.len() == LEN && is_filled_with(&bytes, byte));
    Reading {
        pid: std::process::id(),
        fetched: fetched(client),
    }
}

#[dista::task]
fn read_at(client: &Client, gate: Gate, bytes: Vec<u8>, byte: u8) -> Reading {
    gate.pass();
    read(client, bytes, byte)
}

/// A worker on the host `name`.
fn worker_on(cluster: &Cluster, name: &str, settings: &[(&str, &str)]) -> Process {
    let store = cluster.scratch.folder(name);
    let place = [
        ("DISTA_NODE", name),
        ("DISTA_STORE_DIR", store.to_str().unwrap()),
    ];
    cluster.worker_with(&[&place, settings].concat())
}

/// Has the only worker make a value of ones, and then keeps it busy until the gate opens.
fn made_by_a_busy_worker(cluster: &Cluster, client: &Client) -> (ObjectRef<Vec<u8>>, Gate) {
    let (value, gate) = (
        filled::remote(client, LEN, 1),
        cluster.scratch.gate("holder"),
    );
    client.check(&value).unwrap();
    held::remote(client, &gate);
    gate.await_arrival(1);
    (value, gate)
}

#[test]
fn memory_is_shared_by_a_common_store_and_never_by_a_name() {
    for (node, expected) in [("one name", 1), ("another name", 0)] {
        let cluster = Cluster::start();
        let (_holder, rt) = (
            cluster.worker_with(&[("DISTA_NODE", "one name")]),
            cluster.driver(),
        );
        let (value, _gate) = made_by_a_busy_worker(&cluster, &rt);
        let reader = match expected {
            0 => cluster.worker_with(&[("DISTA_NODE", node)]),
            _ => worker_on(&cluster, node, &[]),
        };
        let reading = rt.get(&read::remote(&rt, &value, 1));
        assert_eq!(
            reading,
            Ok(Reading {
                pid: reader.pid(),
                fetched: expected
            })
        );
    }
}

#[test]
fn a_result_crosses_once_for_each_worker_however_many_read_it() {
    let cluster = Cluster::start();
    let (_holder, rt) = (worker_on(&cluster, "near", &[]), cluster.driver());
    let (value, _gate) = made_by_a_busy_worker(&cluster, &rt);
    let workers =
        ["1", "4"].map(|slots| worker_on(&cluster, "far", &[("DISTA_WORKER_SLOTS", slots)]));
    let gate = cluster.scratch.gate("readers");
    let readers: Vec<_> = (0..12)
        .map(|_| read_at::remote(&rt, &gate, &value, 1))
        .collect();
    gate.await_arrival(5);
    gate.open();
    let readings = rt.get_all(&readers).unwrap();
    assert!(
        readings.iter().all(|reading| reading.fetched == 1),
        "{readings:?}"
    );
    assert!(
        workers
            .iter()
            .all(|worker| readings.iter().any(|reading| reading.pid == worker.pid()))
    );
    assert_eq!(rt.bytes_fetched(), 0);
}

#[test]
fn values_cross_over_ipv6() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let mut cluster = Cluster::with(&[("DISTA_BIND", "::1")]);
    cluster.address = cluster.address.replace("127.0.0.1", "[::1]");
    let (_worker, rt) = (worker_on(&cluster, "far", &[]), cluster.driver());
    let value = filled::remote(&rt, LEN, 1);
    assert!(
        rt.location(&value)
            .unwrap()
            .unwrap()
            .address
            .starts_with("[::1]:")
    );
    assert_eq!(read(&rt, rt.get(&value).unwrap(), 1).fetched, 1);
    assert_eq!(
        rt.get(&read::remote(&rt, vec![2; LEN], 2)).unwrap().fetched,
        1
    );
}

#[test]
fn an_address_that_nobody_can_reach_is_named_in_the_error() {
    let cluster = Cluster::start();
    // It listens on 127.0.0.1 alone, so this port of loopback is closed.
    let holder = worker_on(&cluster, "far", &[("DISTA_ADVERTISE", "127.0.0.2")]);
    let rt = cluster.driver();
    let address = cluster.stats().workers.remove(0).address;
    assert!(address.starts_with("127.0.0.2:"));
    assert_fails(
        rt.get(&read::remote(&rt, vec![1; LEN], 1)),
        ErrorKind::Io,
        &address,
    );

    let (value, gate) = made_by_a_busy_worker(&cluster, &rt);
    assert_fails(rt.get(&value), ErrorKind::Io, &address);
    assert_fails(rt.get(&value), ErrorKind::Io, "DISTA_ADVERTISE");
    let _reader = cluster.worker();
    let reading = read::remote(&rt, &value, 1);
    let names_it = |worker: &dista::WorkerStats| {
        worker
            .problem
            .as_ref()
            .is_some_and(|why| why.contains(&address))
    };
    until("the reader gives up", || {
        cluster.stats().workers.iter().any(names_it)
    });
    gate.open();
    assert_eq!(rt.get(&reading).unwrap().pid, holder.pid());
    assert_eq!(cluster.stats().workers.len(), 2);
}

#[test]
#[ignore = "needs root and ip"]
fn another_host_fetches_from_a_worker_that_joined_over_loopback() {
    isolate();
    let cluster = Cluster::with(&[("DISTA_BIND", "0.0.0.0")]);
    let (_holder, rt) = (cluster.worker(), cluster.driver());
    assert!(cluster.stats().workers[0].address.starts_with("127.0.0.1:"));
    let (value, gate) = made_by_a_busy_worker(&cluster, &rt);

    let mut worker = Cluster::role("worker");
    cluster
        .aim(&mut worker)
        .env("DISTA_HEAD", cluster.address.replace("127.0.0.1", NEAR_IP));
    worker.env("DISTA_STORE_DIR", cluster.scratch.folder("far"));
    let far = on_far_host(|| Process::spawn(&mut worker));
    until("it joins", || cluster.stats().workers.len() == 2);
    assert_eq!(
        rt.get(&read::remote(&rt, &value, 1)),
        Ok(Reading {
            pid: far.pid(),
            fetched: 1
        })
    );
    gate.open();
}

#[test]
fn without_shared_memory_values_go_over_sockets() {
    let rt = Runtime::builder().workers(1).shm(false).start().unwrap();
    assert_eq!(
        read(&rt, rt.get(&filled::remote(&rt, LEN, 1)).unwrap(), 1).fetched,
        1
    );
    assert_eq!(
        rt.get(&read::remote(&rt, vec![2; LEN], 2)).unwrap().fetched,
        1
    );

    let cluster = Cluster::start();
    let (_worker, rt) = (cluster.worker_with(&[("DISTA_SHM", "0")]), cluster.driver());
    assert_eq!(
        read(&rt, rt.get(&filled::remote(&rt, LEN, 1)).unwrap(), 1).fetched,
        1
    );
    assert_eq!(
        rt.get(&read::remote(&rt, vec![2; LEN], 2)).unwrap().fetched,
        1
    );
}

#[test]
fn a_drivers_large_values_are_mapped_nearby_and_sent_afar() {
    for (store, copies) in [("store", 0), ("far", 1)] {
        let cluster = Cluster::start();
        let (_worker, rt) = (worker_on(&cluster, store, &[]), cluster.driver());
        let shared = rt.put(&vec![1u8; LEN]);
        for _ in 0..3 {
            assert_eq!(
                rt.get(&read::remote(&rt, &shared, 1)).unwrap().fetched,
                copies
            );
        }
        assert_eq!(
            rt.get(&read::remote(&rt, vec![2; LEN], 2)).unwrap().fetched,
            2 * copies
        );
        assert_eq!(read(&rt, rt.get(&shared).unwrap(), 1).fetched, 0);
        assert_eq!(cluster.stats().workers[0].held_bytes, 0);
    }
}

#[dista::task]
fn filled_at(gate: Gate, byte: u8) -> Vec<u8> {
    gate.pass();
    vec![byte; LEN]
}

#[test]
fn a_task_runs_on_the_node_that_has_its_input() {
    let cluster = Cluster::start();
    let _workers = ["a", "b", "c"].map(|node| worker_on(&cluster, node, &[]));
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("makers"));
    let values = [0, 1, 2].map(|byte| filled_at::remote(&rt, &gate, byte));
    gate.await_arrival(3);
    gate.open();
    rt.wait(&values, 3, None);
    let mut pids = Vec::new();
    for byte in [2, 0, 0, 1, 2] {
        let reading = rt
            .get(&read::remote(&rt, &values[usize::from(byte)], byte))
            .unwrap();
        assert_eq!(reading.fetched, 0);
        pids.push(reading.pid);
    }
    assert!(
        gate.arrivals
            .pids()
            .iter()
            .all(|maker| pids.contains(maker))
    );
}

#[test]
fn the_readers_of_one_value_spread_over_all_nodes() {
    let cluster = Cluster::start();
    let _workers = ["a", "b", "c"].map(|node| worker_on(&cluster, node, &[]));
    let (rt, gate) = (cluster.driver(), cluster.scratch.gate("readers"));
    let value = filled::remote(&rt, LEN, 1);
    let readers: Vec<_> = (0..9)
        .map(|_| read_at::remote(&rt, &gate, &value, 1))
        .collect();
    gate.await_arrival(3);
    gate.open();
    let by_worker: BTreeMap<_, _> = rt
        .get_all(&readers)
        .unwrap()
        .iter()
        .map(|reading| (reading.pid, reading.fetched))
        .collect();
    assert_eq!((by_worker.len(), by_worker.values().sum()), (3, 2));
}

#[dista::task]
fn produce(produced: Tally) -> Vec<u8> {
    produced.mark();
    vec![1; LEN]
}

/// Returns how many values had been produced.
#[dista::task]
fn consume(_value: Vec<u8>, produced: Tally) -> usize {
    produced.count()
}

#[test]
fn consumers_run_before_new_producers() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (gate, produced) = (scratch.gate("start"), scratch.tally("produced"));
    held::remote(&rt, &gate);
    let values: Vec<_> = (0..50).map(|_| produce::remote(&rt, &produced)).collect();
    let consumers: Vec<_> = values
        .into_iter()
        .map(|value| consume::remote(&rt, value, &produced))
        .collect();
    until("all are submitted", || {
        rt.stats().unwrap().tasks_waiting == 50
    });
    gate.open();
    let counts = rt.get_all(&consumers).unwrap();
    assert!(
        counts
            .iter()
            .enumerate()
            .all(|(at, &count)| count <= at + 5),
        "{counts:?}"
    );
}

/// Checks that `submit` returns only after `gate` has opened.
fn assert_blocks<T: Send>(rt: &Client, gate: &Gate, submit: impl FnOnce() -> T + Send) -> T {
    let has_begun = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let submitter = scope.spawn(|| {
            has_begun.store(true, SeqCst);
            (submit(), gate.is_open())
        });
        until("it submits", || has_begun.load(SeqCst));
        for _ in 0..200 {
            assert_eq!(rt.get(&filled::remote(rt, 1, 7)), Ok(vec![7]));
        }
        gate.open();
        let (submitted, was_open) = submitter.join().unwrap();
        assert!(was_open, "it did not block");
        submitted
    })
}

#[test]
fn an_argument_past_the_queue_limit_blocks_its_like_and_no_small_one() {
    // First each is larger than the limit, and then only both together.
    for limit in [LEN / 4, LEN * 3 / 2] {
        let rt = Runtime::builder()
            .workers(2)
            .max_queued_bytes(limit as u64)
            .start()
            .unwrap();
        let scratch = Scratch::new();
        let gate = scratch.gate("first");
        let first = read_at::remote(&rt, &gate, vec![1; LEN], 1);
        gate.await_arrival(1);
        let second = assert_blocks(&rt, &gate, || read::remote(&rt, vec![2; LEN], 2));
        rt.get_all(&[first, second]).unwrap();
    }
}

const INLINE_LEN: usize = 60 << 10;
const FLOOD: usize = 5000;

#[dista::task]
fn inline_after(_start: (), byte: u8) -> Vec<u8> {
    vec![byte; INLINE_LEN]
}

common::programs![ask_for_many_results];

fn ask_for_many_results() {
    let gate = std::env::var("FLOOD_GATE").unwrap();
    let rt = Runtime::start().unwrap();
    let start = held::remote(&rt, serde_json::from_str::<Gate>(&gate).unwrap());
    let results: Vec<_> = (0..FLOOD)
        .map(|at| inline_after::remote(&rt, &start, at as u8))
        .collect();
    for (at, result) in results.into_iter().enumerate() {
        assert!(is_filled_with(&rt.get(&result).unwrap(), at as u8));
    }
}

#[test]
fn a_driver_that_does_not_read_costs_the_head_little_and_stalls_nobody() {
    let cluster = Cluster::with(&[("DISTA_KEEPALIVE_SECONDS", "600")]);
    let (_worker, gate) = (cluster.worker(), cluster.scratch.gate("start"));
    let mut command = this_binary("ask_for_many_results");
    command.env("FLOOD_GATE", serde_json::to_string(&gate).unwrap());
    let mut stopped = Process::spawn(cluster.aim(&mut command));
    until("all are submitted", || {
        cluster.stats().tasks_waiting == FLOOD as u64
    });
    stopped.freeze();
    gate.open();
    until("its work is held back", || {
        let stats = cluster.stats();
        assert!(stats.tasks_done < FLOOD as u64);
        stats.tasks_done > 100 && stats.workers[0].idle_seconds > 0.2
    });

    let rt = cluster.driver();
    for byte in 0..100 {
        assert_eq!(rt.get(&filled::remote(&rt, 1, byte)), Ok(vec![byte]));
    }
    let used = private_bytes(cluster.head.pid());
    assert!(used < 100 * MIB, "{used} bytes, for 300 MB of results");
    stopped.thaw();
    assert!(stopped.await_exit().success());
}

#[dista::task]
fn firsts(values: Vec<Vec<u8>>) -> Vec<u8> {
    assert!(
        values
            .iter()
            .all(|value| value.len() == INLINE_LEN && is_filled_with(value, value[0]))
    );
    values.iter().map(|value| value[0]).collect()
}

#[test]
fn a_task_gathers_more_small_results_than_fit_in_a_message() {
    let rt = local(2);
    let values: Vec<_> = (0..2000)
        .map(|at| filled::remote(&rt, INLINE_LEN, at as u8))
        .collect();
    assert!(
        rt.get(&firsts::remote(&rt, &values))
            .unwrap()
            .into_iter()
            .eq((0..2000).map(|at| at as u8))
    );
}

#[cfg(feature = "arrow")]
mod damage {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use arrow_array::{ArrayRef, RecordBatch, StringArray};

    use super::{Cluster, ErrorKind, assert_fails, worker_on};

    const WORD: &str = "a word of 20 letters";

    #[dista::task]
    fn words() -> RecordBatch {
        let column: ArrayRef = Arc::new(StringArray::from(vec![WORD; 10_000]));
        RecordBatch::try_from_iter([("words", column)]).unwrap()
    }

    #[dista::task]
    fn rows(batch: RecordBatch) -> usize {
        batch.num_rows()
    }

    #[test]
    fn damaged_arrow_bytes_are_a_codec_error_for_every_reader() {
        let cluster = Cluster::start();
        let (_worker, rt) = (worker_on(&cluster, "far", &[]), cluster.driver());
        let batch = words::remote(&rt);
        let store = rt.location(&batch).unwrap().unwrap().file;
        let store = File::options().read(true).write(true).open(store).unwrap();
        let mut intact = vec![0; 100_000];
        store.read_exact_at(&mut intact, 0).unwrap();

        let (offset, text) = (2000i32.to_le_bytes(), WORD.as_bytes());
        for target in [&offset[..], text, b"words"] {
            let at = intact
                .windows(target.len())
                .position(|bytes| bytes == target)
                .unwrap();
            store
                .write_all_at(&[0xff, 0xff, 0xff, 0x7f], at as u64)
                .unwrap();
            assert_fails(rt.get(&batch), ErrorKind::Codec, "RecordBatch");
            assert_fails(
                rt.get(&rows::remote(&rt, &batch)),
                ErrorKind::Codec,
                "RecordBatch",
            );
            store.write_all_at(&intact, 0).unwrap();
        }
        assert_eq!(rt.get(&batch), Ok(words()));
        assert_eq!(rt.stats().unwrap().tasks_retried, 0);
    }
}
