//! What values cost in memory, threads and descriptors, under caps that the kernel enforces.
//!
//! Run those at full size with `cargo test --release --tests -- --ignored at_full_size`.

mod common;

use std::fs;
use std::hint::black_box;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::samples::held;
use common::{
    Cap, Cluster, Gate, MIB, Process, Scratch, is_filled_with, local, this_binary, until,
};
use dista::{Client, ObjectRef, Runtime};
use nix::sys::signal::{Signal, raise};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

const GIB: usize = 1 << 30;
const ULIMIT: Cap = Cap::AddressSpace(1_500_000 << 10);

common::programs![
    return_many_parts,
    hold_and_read,
    use_heap_in_main,
    use_heap_in_a_task,
    spill_a_value,
    read_from_afar,
    stop_while_reading,
];

/// Runs a helper program to its end. It gets `numbers` from [`numbers`].
fn run(cap: &Cap, mut command: Command, numbers: &[usize]) -> Process {
    command.env("NUMBERS", serde_json::to_string(numbers).unwrap());
    let mut process = Process::spawn(cap.apply(&mut command));
    // Progress is what must not stall, however long the whole takes.
    loop {
        let printed = process.stdout().len();
        until("it makes progress", || {
            process.stdout().len() > printed || !common::is_alive(process.pid())
        });
        if !common::is_alive(process.pid()) {
            break;
        }
    }
    assert!(process.await_exit().success());
    assert_eq!(cap.kills(), 0);
    for line in process.stdout().lines().filter(|line| line.contains(':')) {
        println!("{line}");
    }
    process
}

fn numbers<const N: usize>() -> [usize; N] {
    let numbers: Vec<usize> = serde_json::from_str(&std::env::var("NUMBERS").unwrap()).unwrap();
    numbers.try_into().unwrap()
}

fn descriptors(pid: u32) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// What the store files that a process has open take, in memory and on disk.
fn stored_bytes(pid: u32) -> usize {
    let is_store = |file: &PathBuf| {
        fs::read_link(file).is_ok_and(|target| target.to_string_lossy().ends_with("(deleted)"))
    };
    let stores = descriptors(pid).into_iter().filter(is_store);
    // A file may be closed meanwhile.
    let sizes = stores.filter_map(|file| fs::metadata(file).ok());
    sizes.map(|size| size.blocks() as usize * 512).sum()
}

fn status(pid: u32, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    line.unwrap().trim_end_matches("kB").trim().parse().unwrap()
}

fn workers(client: &Client) -> Vec<u32> {
    let workers = client.stats().unwrap().workers;
    workers.iter().map(|worker| worker.pid as u32).collect()
}

fn held_bytes(client: &Client) -> usize {
    let workers = client.stats().unwrap().workers;
    workers.iter().map(|it| it.held_bytes as usize).sum()
}

/// Bytes that no other number gives, as far as their length allows.
#[dista::task]
fn value(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![number as u8; len];
    let marked = len.min(size_of::<usize>());
    bytes[..marked].copy_from_slice(&number.to_le_bytes()[..marked]);
    bytes
}

#[dista::task]
fn values(first: usize, count: usize, len: usize) -> Vec<Vec<u8>> {
    (first..first + count).map(|at| value(at, len)).collect()
}

fn submit_values(
    client: &Client,
    first: usize,
    count: usize,
    len: usize,
) -> Vec<ObjectRef<Vec<u8>>> {
    let parts = values::remote_many(client, first, count, len, count);
    client.check(&parts[0]).unwrap();
    parts
}

fn return_many_parts() {
    const LEN: usize = 200;
    let [count, store_bytes] = numbers();
    let builder = Runtime::builder().workers(1).task_retries(0);
    let rt = builder.store_bytes(store_bytes as u64).start().unwrap();
    let worker = workers(&rt)[0];
    let parts = submit_values(&rt, 0, count, LEN);
    let (held, stored) = (held_bytes(&rt), stored_bytes(worker));
    println!("{count} parts: {held} bytes are held, in {stored} bytes of store");
    assert!(held > 2 * MIB && stored < held + held / 20 + MIB);

    let read = rt.get_all(&parts).unwrap();
    assert!(read.into_iter().eq((0..count).map(|at| value(at, LEN))));
    println!("read");

    // Every pack has survivors.
    let survivors: Vec<_> = parts.into_iter().step_by(100).collect();
    until("the others' room comes back", || {
        stored_bytes(worker) < held / 10
    });
    let expected = (0..count).step_by(100).map(|at| value(at, LEN));
    assert!(rt.get_all(&survivors).unwrap().into_iter().eq(expected));
    drop(survivors);
    until("all of it comes back", || stored_bytes(worker) < 64 << 10);
}

fn small_parts_are_packed(count: usize) {
    for store_bytes in [GIB, 0] {
        run(
            &ULIMIT,
            this_binary("return_many_parts"),
            &[count, store_bytes],
        );
    }
}

#[test]
fn small_parts_are_packed_in_memory_and_on_disk_and_their_room_comes_back() {
    small_parts_are_packed(100_000);
}

#[test]
#[ignore = "is slow without optimisation"]
fn a_million_small_parts_are_packed_at_full_size() {
    small_parts_are_packed(1_000_000);
}

/// Lengths on both sides of each boundary, after enough bytes that they are all stored.
fn uneven_len(at: usize) -> usize {
    const LENS: [usize; 9] = [0, 1, 15, 200, 4096, 60_000, 65_533, 65_534, 70_000];
    if at < 300 {
        60_000
    } else {
        LENS[at % LENS.len()]
    }
}

#[dista::task]
fn uneven_values(count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|at| value(at, uneven_len(at))).collect()
}

#[dista::task]
fn are_uneven(values: Vec<Vec<u8>>) -> bool {
    values == uneven_values(values.len())
}

/// A worker that shares no memory with others.
fn far_worker(cluster: &Cluster, name: &str, store_bytes: &str) -> Process {
    let store = cluster.scratch.folder(name);
    cluster.worker_with(&[
        ("DISTA_STORE_DIR", store.to_str().unwrap()),
        ("DISTA_STORE_BYTES", store_bytes),
    ])
}

/// Keeps the only worker busy, so that later tasks go to the next.
fn occupy(cluster: &Cluster, client: &Client) -> Gate {
    let gate = cluster.scratch.gate("holder");
    held::remote(client, &gate);
    gate.await_arrival(1);
    gate
}

#[test]
fn values_of_every_size_are_read_together_and_survive_a_drain() {
    let cluster = Cluster::start();
    let (mut holder, rt) = (far_worker(&cluster, "store", "4MiB"), cluster.driver());
    let parts = uneven_values::remote_many(&rt, 1000, 1000);
    assert!(are_uneven(rt.get_all(&parts).unwrap()));

    let gate = occupy(&cluster, &rt);
    let _reader = far_worker(&cluster, "far", "4MiB");
    assert_eq!(rt.get(&are_uneven::remote(&rt, &parts)), Ok(true));
    gate.open();
    holder.signal(Signal::SIGTERM);
    assert!(holder.await_exit().success());
    assert!(are_uneven(rt.get_all(&parts).unwrap()));
    assert_eq!(rt.get(&are_uneven::remote(&rt, &parts)), Ok(true));
}

/// Returns how many bytes this worker has ever fetched.
#[dista::task]
fn verify(client: &Client, values: Vec<Vec<u8>>, first: usize, len: usize) -> usize {
    for (at, bytes) in (first..).zip(values) {
        assert!(bytes == value(at, len));
    }
    client.bytes_fetched() as usize
}

#[test]
fn a_small_value_is_kept_only_by_a_worker_that_reads_it_again() {
    const LEN: usize = 8 << 10;
    let cluster = Cluster::start();
    let (_holder, rt) = (cluster.worker(), cluster.driver());
    let parts = submit_values(&rt, 0, 3000, LEN);
    let _gate = occupy(&cluster, &rt);
    let reader = far_worker(&cluster, "far", "1GiB");
    let read = || rt.get(&verify::remote(&rt, &parts[2900..], 2900, LEN));
    let fetched = [(); 4].map(|()| read().unwrap() / (100 * LEN));
    assert_eq!(fetched, [1, 2, 2, 2]);
    assert_eq!(stored_bytes(reader.pid()), 0);
}

fn hold_and_read() {
    let [total, len, per_call] = numbers();
    let rt = Runtime::builder()
        .workers(2)
        .task_retries(0)
        .start()
        .unwrap();
    let firsts = (0..total.div_ceil(len)).step_by(per_call);
    let mut calls = Vec::new();
    for first in firsts.clone() {
        calls.push(submit_values(&rt, first, per_call, len));
        println!("made");
    }
    // The driver's store counts against the same cap.
    let own: Vec<_> = (0..total / 8 / MIB)
        .map(|at| rt.put(&value(at, MIB)))
        .collect();
    let stored: usize = workers(&rt).into_iter().map(stored_bytes).sum();
    println!("values of {len} bytes: {} MiB are stored", stored / MIB);
    for (first, parts) in firsts.zip(&calls) {
        rt.get(&verify::remote(&rt, parts, first, len)).unwrap();
        println!("read");
    }
    // One value from each part of each file, all at once.
    let scattered: Vec<_> = calls
        .iter()
        .map(|parts| parts[per_call - 1].clone())
        .collect();
    for (call, bytes) in rt.get_all(&scattered).unwrap().into_iter().enumerate() {
        assert!(bytes == value((call + 1) * per_call - 1, len));
    }
    rt.get(&verify::remote(&rt, &own[..4], 0, MIB)).unwrap();
}

fn hold(cap: &Cap, total: usize) {
    let len = 128 << 10;
    run(
        cap,
        this_binary("hold_and_read"),
        &[total, len, 8 * MIB / len],
    );
}

fn hold_three_times(bytes: usize) {
    match Cap::new(bytes) {
        Cap::AddressSpace(bytes) => hold(&Cap::AddressSpace(bytes), 3 * bytes),
        cgroup => hold(&cgroup, 3 * bytes),
    }
}

#[test]
fn a_job_that_holds_three_times_its_cap_spills() {
    hold_three_times(128 * MIB);
}

#[test]
#[ignore = "needs 5 GiB of disk"]
fn a_job_that_holds_three_times_a_large_cap_spills_at_full_size() {
    hold_three_times(1280 * MIB);
}

#[test]
#[ignore = "needs 5 GiB of disk"]
fn several_gib_are_stored_and_read_in_little_address_space_at_full_size() {
    hold(&ULIMIT, 4 * GIB);
}

#[test]
fn a_budget_larger_than_the_address_space_is_not_mapped() {
    let mut command = this_binary("hold_and_read");
    command.env("DISTA_STORE_BYTES", "8GiB");
    run(&ULIMIT, command, &[400 * MIB, MIB, 8]);
}

/// Returns this process's peak of resident memory.
#[dista::task]
fn use_heap(pattern: usize, len: usize) -> usize {
    if pattern == 0 {
        for _ in 0..2 {
            let mut sparse = black_box(vec![0_u8; len]);
            for at in (0..len).step_by(MIB) {
                sparse[at] = 1;
            }
            black_box(&sparse);
        }
    } else {
        let mut vectors = vec![Vec::new(); 4];
        let chunk = vec![1_u8; 64 << 10];
        for at in 0..len / chunk.len() {
            vectors[at % 4].extend_from_slice(&chunk);
        }
        black_box(&vectors);
    }
    status(std::process::id(), "VmHWM:") << 10
}

fn use_heap_in_main() {
    let [pattern, len] = numbers();
    println!("peak in main: {}", use_heap(pattern, len));
}

fn use_heap_in_a_task() {
    let [pattern, len] = numbers();
    let rt = local(1);
    // Decoding a large argument must leave nothing behind that changes the next task.
    rt.get(&verify::remote(&rt, vec![value(1, 5 * MIB)], 1, 5 * MIB))
        .unwrap();
    let peak = rt.get(&use_heap::remote(&rt, pattern, len)).unwrap();
    println!("peak in a task: {peak}");
}

fn tasks_need_the_memory_of_main(len: usize) {
    for pattern in 0..2 {
        let [in_main, in_task] = ["use_heap_in_main", "use_heap_in_a_task"].map(|program| {
            let cap = Cap::new(4 * len);
            let process = run(&cap, this_binary(program), &[pattern, len]);
            process.await_line(": ").parse::<usize>().unwrap()
        });
        assert!(
            in_task <= in_main + in_main / 10 + 64 * MIB,
            "{in_task} bytes in a task, and {in_main} in main"
        );
    }
}

#[test]
fn sparse_and_growing_vectors_cost_a_task_what_they_cost_main() {
    tasks_need_the_memory_of_main(GIB / 10);
}

#[test]
#[ignore = "needs 2 GiB of memory"]
fn vectors_of_a_gib_cost_a_task_what_they_cost_main_at_full_size() {
    tasks_need_the_memory_of_main(GIB);
}

fn is_tmpfs(path: &Path) -> bool {
    statfs(path).unwrap().filesystem_type() == TMPFS_MAGIC
}

fn spill_a_value() {
    let rt = Runtime::builder()
        .workers(1)
        .store_bytes(0)
        .start()
        .unwrap();
    let result = value::remote(&rt, 1, MIB);
    let file = rt.location(&result).unwrap().unwrap().file;
    assert!(!is_tmpfs(&file));
    assert!(is_filled_with(&rt.get(&result).unwrap()[8..], 1));
    println!("it lies in {}", fs::read_link(file).unwrap().display());
}

#[test]
fn spills_go_to_the_temporary_folder_only_if_it_is_on_a_disk() {
    let on_disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    assert!(is_tmpfs(in_memory.path()) && !is_tmpfs(on_disk.path()));
    for (folder, is_used) in [(&in_memory, false), (&on_disk, true)] {
        let mut command = this_binary("spill_a_value");
        command.env("TMPDIR", folder.path());
        let file = run(&ULIMIT, command, &[]).await_line("it lies in ");
        assert_eq!(Path::new(&file).starts_with(folder), is_used);
    }
}

fn read_from_afar() {
    const LEN: usize = 2 * MIB;
    let [total] = numbers();
    let cluster = Cluster::start();
    let (_holder, rt) = (far_worker(&cluster, "near", "0"), cluster.driver());
    let results: Vec<_> = (0..total / LEN)
        .map(|at| value::remote(&rt, at, LEN))
        .collect();
    rt.wait(&results, results.len(), None);
    let _gate = occupy(&cluster, &rt);
    let reader = far_worker(&cluster, "far", "32MiB");
    let read = |at: usize| {
        rt.get(&verify::remote(&rt, &results[at..=at], at, LEN))
            .unwrap()
            / LEN
    };
    let mut peak = 0;
    for at in 0..results.len() {
        assert_eq!(read(at), at + 1);
        assert_eq!(read(0), at + 1, "a copy that is in demand stays");
        peak = peak.max(stored_bytes(reader.pid()));
        println!("read");
    }
    println!(
        "{} MiB were read: the copies took {} MiB",
        total / MIB,
        peak / MIB
    );
    assert!((LEN..32 * MIB).contains(&peak));
    assert_eq!(
        read(1),
        results.len() + 1,
        "an evicted one is fetched again"
    );
}

#[test]
fn copies_of_other_hosts_values_are_evicted() {
    run(
        &Cap::new(256 * MIB),
        this_binary("read_from_afar"),
        &[200 * MIB],
    );
}

#[test]
#[ignore = "needs 2 GiB of disk"]
fn copies_of_2_gib_are_evicted_at_full_size() {
    run(
        &Cap::new(256 * MIB),
        this_binary("read_from_afar"),
        &[2000 * MIB],
    );
}

#[dista::task]
fn value_at(gate: Gate, len: usize) -> Vec<u8> {
    gate.pass();
    value(1, len)
}

#[dista::task]
fn gather_at(gate: Gate, values: Vec<Vec<u8>>) -> usize {
    gate.pass();
    values
        .iter()
        .filter(|it| **it == value(1, it.len()))
        .count()
}

fn links_cost_no_threads_and_close(count: usize) {
    let (rt, scratch) = (local(count), Scratch::new());
    // The gates put one task on each worker.
    let gate = scratch.gate("makers");
    let results: Vec<_> = (0..count)
        .map(|_| value_at::remote(&rt, &gate, 100_000))
        .collect();
    gate.await_arrival(count);
    gate.open();
    rt.wait(&results, count, None);
    let pids = workers(&rt);
    let threads = || {
        pids.iter()
            .map(|&pid| status(pid, "Threads:"))
            .sum::<usize>()
    };
    let files = || {
        pids.iter()
            .map(|&pid| descriptors(pid).len())
            .sum::<usize>()
    };
    let (threads_before, files_before) = (threads(), files());

    // The second round makes the links again.
    for round in ["first", "second"] {
        let gate = scratch.gate(round);
        let readers: Vec<_> = (0..count)
            .map(|_| gather_at::remote(&rt, &gate, &results))
            .collect();
        gate.await_arrival(count);
        let (threads_during, files_during) = (threads(), files());
        assert!(
            threads_during <= threads_before + 7 * count,
            "{threads_during} threads"
        );
        assert!(files_during > files_before + count * count);
        gate.open();
        assert_eq!(rt.get_all(&readers).unwrap(), vec![count; count]);
        if round == "first" {
            until("the links close, although the results live", || {
                files() <= files_before && threads() <= threads_before + 2 * count
            });
            println!("threads: {threads_before}, {threads_during}, {}", threads());
            println!("descriptors: {files_before}, {files_during}, {}", files());
        }
    }
}

#[test]
fn a_shuffle_takes_no_thread_for_each_peer_and_its_links_close() {
    links_cost_no_threads_and_close(12);
}

#[test]
#[ignore = "starts 80 workers"]
fn a_shuffle_of_80_workers_takes_no_thread_for_each_peer_at_full_size() {
    links_cost_no_threads_and_close(80);
}

const STALLED_LEN: usize = 100 * MIB;

fn stop_while_reading() {
    let rt = Runtime::builder().shm(false).start().unwrap();
    let result = value::remote(&rt, 1, STALLED_LEN);
    rt.check(&result).unwrap();
    std::thread::spawn(|| {
        // The room is taken before the first byte is read.
        while stored_bytes(std::process::id()) < MIB {}
        println!("stopping now");
        raise(Signal::SIGSTOP).unwrap();
    });
    rt.get(&result).unwrap();
}

#[test]
fn readers_that_stop_half_way_hold_up_nobody_and_are_let_go() {
    let cluster = Cluster::with(&[("DISTA_KEEPALIVE_SECONDS", "2")]);
    let holder = cluster.worker();
    let stopped = [(); 5].map(|()| {
        let reader = Process::spawn(cluster.aim(&mut this_binary("stop_while_reading")));
        reader.await_line("stopping ");
        reader
    });
    assert!(stored_bytes(holder.pid()) > STALLED_LEN);
    let rt = cluster.builder().shm(false).start().unwrap();
    assert!(rt.get(&value::remote(&rt, 2, MIB)).unwrap() == value(2, MIB));
    until("their values are freed", || {
        stored_bytes(holder.pid()) < MIB
    });
    assert!(stopped.iter().all(|reader| common::is_alive(reader.pid())));
}
