//! The store: when it spills, when it gives memory back, and what a reader can rely on.

#![cfg(feature = "arrow")]

mod common;

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::UInt8Type;
use arrow_array::{ArrayRef, RecordBatch, UInt8Array};
use common::{
    Cluster, Gate, MIB, Process, Scratch, assert_fails, is_filled_with, local, occupied_bytes,
    private_bytes, this_binary, until,
};
use dista::{Client, ErrorKind, ObjectRef, Runtime};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

/// A file system may round a file up to large pages.
const SLACK: usize = 3 * MIB;

/// A batch, so that its readers see the store's own bytes.
#[dista::task]
fn filled(len: usize, byte: u8) -> RecordBatch {
    let column: ArrayRef = Arc::new(UInt8Array::from(vec![byte; len]));
    RecordBatch::try_from_iter([("bytes", column)]).unwrap()
}

/// The length of a filled batch and its byte, or `None` if it has others.
#[dista::task]
fn filling(batch: RecordBatch) -> Option<(usize, u8)> {
    let bytes = batch.column(0).as_primitive::<UInt8Type>().values();
    is_filled_with(bytes, bytes[0]).then(|| (bytes.len(), bytes[0]))
}

#[dista::task]
fn fillings(batches: Vec<RecordBatch>) -> Vec<Option<(usize, u8)>> {
    batches.into_iter().map(filling).collect()
}

#[dista::task]
fn parts(count: usize, len: usize, first: u8) -> Vec<RecordBatch> {
    (0..count)
        .map(|part| filled(len, first.wrapping_add(part as u8)))
        .collect()
}

fn file_of<T>(client: &Client, result: &ObjectRef<T>) -> PathBuf {
    client
        .location(result)
        .unwrap()
        .expect("a stored result")
        .file
}

fn is_in<T>(folder: &Path, client: &Client, result: &ObjectRef<T>) -> bool {
    fs::read_link(file_of(client, result))
        .unwrap()
        .starts_with(folder.canonicalize().unwrap())
}

/// One worker, with a store that no other test can fill.
fn alone_in(scratch: &Scratch) -> Runtime {
    Runtime::builder()
        .workers(1)
        .store_dir(scratch.path())
        .start()
        .unwrap()
}

fn await_no_results(client: &Client) {
    until("no result is held", || {
        client
            .stats()
            .unwrap()
            .workers
            .iter()
            .all(|w| w.held_bytes == 0)
    });
}

/// Runs `test` with a store and a spill folder of these sizes, which only it and its children see.
fn with_small_folders(sizes: [&str; 2], test: impl FnOnce(Runtime, &Path, &Path) + Send) {
    let scratch = Scratch::new();
    let [store, spill] = ["store", "spill"].map(|name| scratch.folder(name));
    let isolated = || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        for (folder, size) in [&store, &spill].into_iter().zip(sizes) {
            let options = format!("size={size}");
            mount(
                Some("tmpfs"),
                folder,
                Some("tmpfs"),
                MsFlags::empty(),
                Some(&*options),
            )
            .unwrap();
        }
        let builder = Runtime::builder().workers(1).task_retries(0);
        test(
            builder.store_dir(&store).spill_dir(&spill).start().unwrap(),
            &store,
            &spill,
        );
    };
    std::thread::scope(|scope| drop(scope.spawn(isolated)));
}

/// Takes all the room that is left in `folder`.
fn fill_up(folder: &Path) -> PathBuf {
    let filler = folder.join("filler");
    let end = std::io::copy(
        &mut std::io::repeat(0),
        &mut fs::File::create(&filler).unwrap(),
    );
    assert_eq!(end.unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    filler
}

#[test]
#[ignore = "mounts file systems, which needs root"]
fn a_value_larger_than_a_small_store_spills() {
    with_small_folders(["64m", "1g"], |rt, store, spill| {
        let (small, large) = (
            filled::remote(&rt, MIB, 1),
            filled::remote(&rt, 200 * MIB, 2),
        );
        assert!(is_in(store, &rt, &small) && is_in(spill, &rt, &large));
        assert_eq!(filling(rt.get(&large).unwrap()), Some((200 * MIB, 2)));
        assert_eq!(
            rt.get(&filling::remote(&rt, filled(200 * MIB, 3))),
            Ok(Some((200 * MIB, 3)))
        );
    });
}

#[test]
#[ignore = "mounts file systems, which needs root"]
fn a_store_that_fills_up_spills_and_a_full_disk_fails_only_that_call() {
    with_small_folders(["64m", "32m"], |rt, store, spill| {
        let early = filled::remote(&rt, 8 * MIB, 1);
        assert!(is_in(store, &rt, &early));
        let filler = fill_up(store);
        let late = filled::remote(&rt, 8 * MIB, 2);
        assert!(is_in(spill, &rt, &late));

        assert_fails(
            rt.check(&filled::remote(&rt, 200 * MIB, 3)),
            ErrorKind::Io,
            "DISTA_SPILL_DIR",
        );
        fill_up(spill);
        assert_fails(
            rt.check(&filled::remote(&rt, MIB, 3)),
            ErrorKind::Io,
            "DISTA_SPILL_DIR",
        );
        assert_fails(
            rt.check(&filling::remote(&rt, filled(MIB, 3))),
            ErrorKind::Io,
            "DISTA_SPILL_DIR",
        );

        fs::remove_file(filler).unwrap();
        let all = fillings::remote(&rt, [early, late, filled::remote(&rt, 8 * MIB, 4)]);
        assert_eq!(
            rt.get(&all).unwrap(),
            [1, 2, 4].map(|byte| Some((8 * MIB, byte)))
        );
    });
}

#[test]
#[ignore = "mounts file systems, which needs root"]
fn a_store_folder_with_no_size_limit_is_used() {
    with_small_folders(["0", "1g"], |rt, store, _| {
        assert!(is_in(store, &rt, &filled::remote(&rt, MIB, 1)));
    });
}

common::programs![gather_with_few_descriptors];

fn gather_with_few_descriptors() {
    setrlimit(Resource::RLIMIT_NOFILE, 256, 256).unwrap();
    // About half of them spill.
    let rt = Runtime::builder()
        .workers(2)
        .store_bytes(80 * MIB as u64)
        .start()
        .unwrap();
    let results: Vec<_> = (0..5000)
        .map(|at| filled::remote(&rt, 64 << 10, at as u8))
        .collect();
    let expected: Vec<_> = (0..5000).map(|at| Some((64 << 10, at as u8))).collect();
    assert!(rt.get(&fillings::remote(&rt, &results)).unwrap() == expected);
    let batches = rt.get_all(&results).unwrap();
    let mappings = fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .count();
    assert!(mappings < 256, "{mappings} mappings");
    assert!(fillings(batches) == expected);
    println!("gathered {}", results.len());
}

#[test]
fn thousands_of_results_need_few_descriptors_and_mappings() {
    let mut driver = Process::spawn(&mut this_binary("gather_with_few_descriptors"));
    assert!(driver.await_exit().success());
    assert_eq!(driver.await_line("gathered "), "5000");
}

#[dista::task]
fn reversed_ends(mut bytes: Vec<u8>, gate: Gate) -> Vec<u8> {
    gate.pass();
    let last = bytes.len() - 1;
    bytes.swap(0, last);
    bytes
}

#[test]
#[ignore = "needs 13 GiB of memory and 13 GiB of disk"]
fn a_value_of_over_4_gib_travels_while_small_tasks_flow() {
    const LEN: usize = 4199 * MIB;
    let cluster = Cluster::start();
    let _workers = [cluster.worker(), cluster.worker()];
    // The argument goes over a socket, and so does the result.
    let rt = cluster.builder().shm(false).store_bytes(0).start().unwrap();
    let gate = cluster.scratch.gate("huge");
    let mut bytes = vec![0u8; LEN];
    bytes[0] = 1;
    let result = reversed_ends::remote(&rt, bytes, &gate);
    let flow = || {
        assert_eq!(
            rt.get(&filling::remote(&rt, filled(1, 7))),
            Ok(Some((1, 7)))
        )
    };
    let mut flowed = 0;
    while gate.arrivals.count() == 0 && !rt.ready(&result) {
        flow();
        flowed += 1;
    }
    assert!(
        flowed > 10,
        "{flowed} small tasks ran while it was on its way"
    );
    gate.open();
    let bytes = std::thread::scope(|scope| {
        let getter = scope.spawn(|| rt.get(&result).unwrap());
        while !getter.is_finished() {
            flow();
        }
        getter.join().unwrap()
    });
    assert!(bytes.len() == LEN && bytes[LEN - 1] == 1 && is_filled_with(&bytes[..LEN - 1], 0));
    assert!(rt.bytes_fetched() > LEN as u64);
}

/// All the memory of this worker: its heap, and each store that it has open.
#[dista::task]
fn footprint(_batch: RecordBatch) -> usize {
    let is_store = |file: &PathBuf| {
        fs::read_link(file).is_ok_and(|target| target.to_string_lossy().ends_with("(deleted)"))
    };
    let files = fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let stored: usize = files
        .filter(is_store)
        .map(|file| occupied_bytes(&file))
        .sum();
    stored + private_bytes(std::process::id())
}

#[test]
fn peak_memory_follows_the_workers_and_not_the_tasks() {
    let rt = local(2);
    let summarise = |_| footprint::remote(&rt, filled::remote(&rt, 20_000_000, 1));
    let summaries: Vec<_> = (0..500).map(summarise).collect();
    let peak = rt.get_all(&summaries).unwrap().into_iter().max().unwrap();
    assert!(
        (20_000_000..400_000_000).contains(&peak),
        "{peak} bytes, for 10 GB of loads"
    );
}

#[test]
fn freed_memory_is_reused_and_handed_back_when_idle() {
    let scratch = Scratch::new();
    let rt = alone_in(&scratch);
    let file = file_of(&rt, &filled::remote(&rt, 8 * MIB, 1));
    let mut was_warm = false;
    for byte in 2..30 {
        await_no_results(&rt);
        // A small result comes after the order to free, and takes no room.
        rt.check(&filled::remote(&rt, 1, 0)).unwrap();
        was_warm |= occupied_bytes(&file) >= 8 * MIB;
        let result = filled::remote(&rt, 8 * MIB, byte);
        assert_eq!(
            rt.get(&filling::remote(&rt, &result)),
            Ok(Some((8 * MIB, byte)))
        );
        assert!(occupied_bytes(&file) < 16 * MIB + SLACK);
    }
    assert!(was_warm);
    until("the memory is handed back", || {
        occupied_bytes(&file) < SLACK
    });
}

/// Fills blocks of heap and frees them.
#[dista::task]
fn use_heap(blocks: usize, len: usize) -> u32 {
    drop(std::hint::black_box(vec![vec![1_u8; len]; blocks]));
    std::process::id()
}

/// It runs on another thread than tasks do, with another heap.
struct HeapUser;

#[dista::actor]
impl HeapUser {
    fn new() -> Self {
        Self
    }

    fn use_heap(&self, blocks: usize, len: usize) -> u32 {
        use_heap(blocks, len)
    }
}

#[test]
fn a_workers_heap_is_handed_back_when_idle() {
    let rt = common::local(1);
    let actor = HeapUserHandle::new(&rt);
    for (blocks, len) in [(1, 40 * MIB), (1, 200 * MIB), (8, 20 * MIB)] {
        let uses = [
            use_heap::remote(&rt, blocks, len),
            actor.use_heap(&rt, blocks, len),
        ];
        for worker in rt.get_all(&uses).unwrap() {
            until("its heap has shrunk", || {
                common::private_bytes(worker) < 16 * MIB
            });
        }
    }
}

#[test]
fn a_released_part_is_freed_although_its_siblings_live() {
    let scratch = Scratch::new();
    let rt = alone_in(&scratch);
    let parts = parts::remote_many(&rt, 4, 4 * MIB, 0, 4);
    let file = file_of(&rt, &parts[0]);
    assert!(
        parts.iter().all(|part| file_of(&rt, part) == file) && occupied_bytes(&file) > 16 * MIB
    );
    rt.release(&parts[1..3]);
    until("their pages are freed", || {
        occupied_bytes(&file) < 8 * MIB + SLACK
    });
    for part in [0, 3] {
        assert_eq!(
            filling(rt.get(&parts[part]).unwrap()),
            Some((4 * MIB, part as u8))
        );
    }
}

common::programs![keep_a_batch];

fn keep_a_batch() {
    let gate: Gate = serde_json::from_str(&std::env::var("READER_GATE").unwrap()).unwrap();
    let rt = Runtime::start().unwrap();
    let result = filled::remote(&rt, 8 * MIB, 1);
    let batch = rt.get(&result).unwrap();
    assert_eq!(rt.bytes_fetched(), 0);
    println!("it lies in {}", file_of(&rt, &result).display());
    gate.pass();
    assert_eq!(filling(batch), Some((8 * MIB, 1)));
}

/// Starts a driver that maps a result, and checks it once `gate` opens. Returns the result's file.
fn reader(cluster: &Cluster, gate: &Gate) -> (Process, PathBuf) {
    let gate = serde_json::to_string(gate).unwrap();
    let reader = Process::spawn(
        cluster
            .aim(&mut this_binary("keep_a_batch"))
            .env("READER_GATE", gate),
    );
    let file = reader.await_line("it lies in ").into();
    (reader, file)
}

/// Makes results that would take the place of a freed one.
fn churn(client: &Client) {
    for byte in 2..10 {
        let result = filled::remote(client, 8 * MIB, byte);
        assert_eq!(
            client.get(&filling::remote(client, result)),
            Ok(Some((8 * MIB, byte)))
        );
    }
}

#[test]
fn a_reader_that_is_taken_for_dead_keeps_its_bytes() {
    let cluster = Cluster::with(&[("DISTA_KEEPALIVE_SECONDS", "2")]);
    let (_worker, gate) = (cluster.worker(), cluster.scratch.gate("reader"));
    let (mut reader, file) = reader(&cluster, &gate);
    reader.freeze();
    until("the head gives up on the reader", || {
        cluster.stats().drivers == 0
    });
    churn(&cluster.driver());
    until("all else is handed back", || {
        occupied_bytes(&file) < 8 * MIB + SLACK
    });
    gate.open();
    reader.thaw();
    assert!(reader.await_exit().success());
    until("its bytes are handed back too", || {
        occupied_bytes(&file) < SLACK
    });
}

#[test]
fn a_killed_reader_gives_up_its_lease() {
    let cluster = Cluster::start();
    let _worker = cluster.worker();
    let (reader, file) = reader(&cluster, &cluster.scratch.gate("reader"));
    assert!(occupied_bytes(&file) > 8 * MIB);
    reader.signal(Signal::SIGKILL);
    until("its bytes are handed back", || {
        occupied_bytes(&file) < SLACK
    });
}

#[test]
fn a_reader_keeps_its_bytes_when_their_holder_is_taken_for_dead_and_returns() {
    let cluster = Cluster::with(&[("DISTA_KEEPALIVE_SECONDS", "2")]);
    let (holder, rt) = (cluster.worker(), cluster.driver());
    let result = filled::remote(&rt, 8 * MIB, 1);
    let batch = rt.get(&result).unwrap();
    holder.freeze();
    until("the head gives up on the holder", || {
        rt.check(&result).is_err()
    });
    assert_fails(rt.get(&result), ErrorKind::Lost, "its worker went away");
    holder.thaw();
    churn(&rt);
    assert_eq!(
        (filling(batch), rt.bytes_fetched()),
        (Some((8 * MIB, 1)), 0)
    );
}

#[test]
fn stored_and_spilled_bytes_are_private_and_have_no_name() {
    let cluster = Cluster::start();
    let spill = cluster.scratch.folder("spill");
    let settings = [
        ("DISTA_STORE_BYTES", "2MiB"),
        ("DISTA_SPILL_DIR", spill.to_str().unwrap()),
    ];
    let (_worker, rt) = (cluster.worker_with(&settings), cluster.driver());
    for (folder, len) in [(cluster.store_dir(), MIB), (spill.clone(), 4 * MIB)] {
        let result = filled::remote(&rt, len, 5);
        assert!(is_in(&folder, &rt, &result));
        let (file, mut middle) = (fs::File::open(file_of(&rt, &result)).unwrap(), [0]);
        file.read_exact_at(&mut middle, len as u64 / 2).unwrap();
        let metadata = file.metadata().unwrap();
        assert_eq!(
            (middle, metadata.mode() & 0o777, metadata.nlink()),
            ([5], 0o600, 0)
        );
        for entry in fs::read_dir(folder).unwrap() {
            assert_eq!(entry.unwrap().metadata().unwrap().mode() & 0o077, 0);
        }
    }
}

#[test]
fn a_shuffle_of_ten_times_the_store_finishes_by_spilling() {
    const STORE_BYTES: usize = 8 * MIB;
    const PART_BYTES: usize = 2 * 10 * STORE_BYTES / (20 * 16);
    for shm in [true, false] {
        let scratch = Scratch::new();
        let builder = Runtime::builder()
            .workers(2)
            .shm(shm)
            .store_bytes(STORE_BYTES as u64);
        let spill = scratch.folder("spill");
        let rt = builder
            .store_dir(scratch.folder("store"))
            .spill_dir(&spill)
            .start()
            .unwrap();
        let maps: Vec<_> = (0..20)
            .map(|map| parts::remote_many(&rt, 16, PART_BYTES, map * 10, 16))
            .collect();
        let reduce = |part: usize| {
            fillings::remote(&rt, maps.iter().map(|map| &map[part]).collect::<Vec<_>>())
        };
        let reduced = rt
            .get_all(&(0..16).map(reduce).collect::<Vec<_>>())
            .unwrap();
        for (part, column) in (0..).zip(reduced) {
            assert!(
                column
                    .into_iter()
                    .eq((0..20).map(|map| Some((PART_BYTES, map * 10 + part))))
            );
        }
        let (spilled, kept): (Vec<_>, Vec<_>) = maps
            .iter()
            .flatten()
            .partition(|part| is_in(&spill, &rt, part));
        assert!(
            spilled.len() >= 9 * kept.len() && !kept.is_empty(),
            "{} kept",
            kept.len()
        );
        assert!(
            kept.iter()
                .all(|part| occupied_bytes(&file_of(&rt, part)) <= STORE_BYTES + SLACK)
        );
    }
}
