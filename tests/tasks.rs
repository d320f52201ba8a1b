//! Declaring tasks, calling them, and what the client does with their refs.

mod common;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{process, thread};

use common::{Cluster, Gate, Scratch, Tally, assert_fails, local, until};
use dista::{Client, ErrorKind, ObjectRef, Result, Runtime};
use serde::{Deserialize, Serialize};

const INLINE_LIMIT: usize = 64 << 10;
const LARGE: usize = 1 << 20;

#[dista::task]
fn square(x: i64) -> i64 {
    x * x
}

#[dista::task]
fn echo(xs: Vec<i64>) -> Vec<i64> {
    xs
}

#[dista::task]
fn pid() -> u32 {
    process::id()
}

#[dista::task]
fn held(gate: Gate, x: i64) -> i64 {
    gate.pass();
    x
}

#[dista::task]
fn filled(len: usize) -> Vec<u8> {
    vec![7; len]
}

#[dista::task]
fn length(bytes: Vec<u8>, _after: i64) -> usize {
    bytes.len()
}

fn held_bytes(client: &Client) -> u64 {
    client
        .stats()
        .unwrap()
        .workers
        .iter()
        .map(|worker| worker.held_bytes)
        .sum()
}

#[test]
fn a_task_runs_in_another_process_and_stays_a_function() {
    let rt = local(2);
    let seven = square::remote(&rt, 7);
    assert_eq!([rt.get(&seven), rt.get(&seven)], [Ok(square(7)), Ok(49)]);
    assert_ne!(rt.get(&pid::remote(&rt)).unwrap(), pid());
}

#[dista::task]
#[allow(clippy::too_many_arguments)]
#[rustfmt::skip]
fn twelve(
    _client: &Client, a: u8, b: u16, c: u32, d: u64, e: i8, f: char, g: bool, h: String,
    i: Vec<i64>, j: Option<u8>, k: (), l: Arc<i64>,
) -> String {
    format!("{a} {b} {c} {d} {e} {f} {g} {h} {i:?} {j:?} {k:?} {l}")
}

#[test]
fn twelve_parameters_take_values_and_refs_in_any_position() {
    let rt = local(1);
    let (a, h, k, l) = (
        rt.put(&1),
        rt.put(&"h".into()),
        rt.put(&()),
        square::remote(&rt, 3),
    );
    let text = twelve::remote(&rt, a, 2, 3, 4, -5, 'f', true, &h, [&l, &l], None, k, &l);
    assert_eq!(
        rt.get(&text).unwrap(),
        "1 2 3 4 -5 f true h [9, 9] None () 9"
    );
}

#[dista::task]
fn join(folder: PathBuf, name: String) -> PathBuf {
    folder.join(name)
}

#[test]
#[allow(
    clippy::needless_borrows_for_generic_args,
    reason = "the borrows are what is tested"
)]
fn borrowed_forms_stand_for_owned_ones() {
    let rt = local(1);
    let (folder, name) = (PathBuf::from("a"), String::from("b"));
    let joined = [
        join::remote(&rt, Path::new("a"), "b"),
        join::remote(&rt, &folder, &name),
        join::remote(&rt, folder, name),
    ];
    assert_eq!(rt.get_all(&joined), Ok(vec![PathBuf::from("a/b"); 3]));
}

#[test]
#[allow(
    clippy::needless_borrows_for_generic_args,
    reason = "the borrows are what is tested"
)]
fn a_vec_parameter_takes_values_a_ref_or_any_list_of_refs() {
    let rt = local(2);
    let (values, array) = (vec![4, 1], [square::remote(&rt, 2), square::remote(&rt, 1)]);
    let (owned, borrowed) = (array.to_vec(), array.iter().collect::<Vec<_>>());
    let echoes = [
        echo::remote(&rt, &values),
        echo::remote(&rt, &values[..]),
        echo::remote(&rt, &[4, 1]),
        echo::remote(&rt, rt.put(&values)),
        echo::remote(&rt, values.clone()),
        echo::remote(&rt, &owned),
        echo::remote(&rt, &owned[..]),
        echo::remote(&rt, owned),
        echo::remote(&rt, &borrowed),
        echo::remote(&rt, &borrowed[..]),
        echo::remote(&rt, borrowed),
        echo::remote(&rt, array.each_ref()),
        echo::remote(&rt, &array.each_ref()),
        echo::remote(&rt, &array),
        echo::remote(&rt, array),
    ];
    assert_eq!(rt.get_all(&echoes), Ok(vec![values; echoes.len()]));
    assert_eq!(
        rt.get(&echo::remote(&rt, Vec::<ObjectRef<i64>>::new())),
        Ok(vec![])
    );
}

#[test]
fn a_task_waits_for_all_its_inputs_and_gets_them_in_order() {
    let (rt, scratch) = (local(2), Scratch::new());
    let gate = scratch.gate("first");
    let mut inputs = vec![held::remote(&rt, &gate, 0)];
    gate.await_arrival(1);
    inputs.extend((1..1000).map(|x| square::remote(&rt, x)));
    let gathered = echo::remote(&rt, &inputs);
    rt.get_all(&inputs[1..]).unwrap();

    let stats = rt.stats().unwrap();
    assert_eq!(
        (stats.tasks_done, stats.tasks_running, stats.tasks_waiting),
        (999, 1, 1)
    );
    assert_eq!((stats.drivers, stats.workers.len()), (1, 2));
    assert!(rt.ready(&inputs[1]) && !rt.ready(&inputs[0]) && !rt.ready(&gathered));
    gate.open();
    until("it is ready", || rt.ready(&gathered));
    assert_eq!(rt.get(&gathered), Ok((0..1000).map(square).collect()));
}

/// Marks one tally when it is decoded, and another when a decoded one is dropped.
struct Model(Tally, Tally);

impl dista::Codec for Model {
    fn encode(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(out, &(&self.0, &self.1)).unwrap();
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let (decoded, dropped): (Tally, _) = serde_json::from_slice(bytes).unwrap();
        decoded.mark();
        Ok(Self(decoded, dropped))
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.1.mark();
    }
}

#[dista::task]
fn predict(_model: Arc<Model>, gate: Gate) {
    gate.pass();
}

#[test]
fn an_arc_parameter_is_decoded_once_in_each_worker_and_dropped_on_release() {
    let rt = Runtime::builder()
        .workers(2)
        .worker_slots(2)
        .start()
        .unwrap();
    let scratch = Scratch::new();
    let (decoded, dropped, gate) = (
        scratch.tally("in"),
        scratch.tally("out"),
        scratch.gate("run"),
    );
    let original = Model(decoded.clone(), dropped.clone());
    let model = rt.put(&original);
    let uses: Vec<_> = (0..40)
        .map(|_| predict::remote(&rt, &model, &gate))
        .collect();
    gate.await_arrival(4);
    gate.open();
    rt.get_all(&uses).unwrap();
    assert_eq!((decoded.count(), dropped.count()), (2, 0));
    rt.release(&model);
    until("both copies are dropped", || dropped.count() == 2);
}

#[derive(Serialize, Deserialize)]
struct Brittle(Shard);

impl Drop for Brittle {
    fn drop(&mut self) {
        panic!("it broke");
    }
}

/// Marks its tally while that panic unwinds, which it never does in a process that aborts.
#[derive(Serialize, Deserialize)]
struct Shard(Tally);

impl Drop for Shard {
    fn drop(&mut self) {
        self.0.mark();
    }
}

#[dista::task]
fn handle_with_care(_shared: Arc<Brittle>) -> u32 {
    std::process::id()
}

#[test]
fn a_panic_in_the_drop_of_an_arc_parameter_spares_the_worker() {
    let (rt, scratch) = (local(1), Scratch::new());
    let drops = scratch.tally("drops");
    let brittle = std::mem::ManuallyDrop::new(Brittle(Shard(drops.clone())));
    let workers = Vec::from_iter((1..=2).map(|round| {
        let worker = rt
            .get(&handle_with_care::remote(&rt, rt.put(&*brittle)))
            .unwrap();
        until("the value is dropped", || drops.count() >= round);
        worker
    }));
    assert_eq!(workers[0], workers[1]);
}

type Numbers = Vec<i64>;

#[dista::task]
fn repeated(xs: Numbers, shared: Arc<Numbers>) -> Result<Numbers> {
    Ok([xs, shared.to_vec()].concat())
}

#[test]
fn an_alias_of_vec_gathers_and_scatters_too() {
    let rt = local(1);
    let refs = [square::remote(&rt, 2), square::remote(&rt, 3)];
    assert_eq!(
        rt.get_all(&repeated::remote_many(&rt, &refs, &refs, 4)),
        Ok(vec![4, 9, 4, 9])
    );
    assert_eq!(
        rt.get(&repeated::remote(&rt, vec![1], vec![2])),
        Ok(vec![1, 2])
    );
}

macro_rules! adder {
    ($name:ident($x:ident: $shared:ty, $client:ty) -> $result:ty) => {
        #[dista::task]
        fn $name(_: $client, $x: $shared, x: u8) -> $result {
            Ok(vec![*$x + x])
        }
    };
}

adder!(add_bytes(x: Arc<u8>, &Client) -> Result<Vec<u8>>);

#[derive(Serialize, Deserialize)]
struct Marker;

#[dista::task]
fn call(_: u8, client: u8, mut count: u8, r#type: u8, (value, _): (u8, u8)) -> Vec<u8> {
    count += 1;
    vec![client, count, r#type, value]
}

#[dista::task]
#[allow(clippy::duplicate_underscore_argument)]
fn r#match(x: u8, _x: u8, Marker: Marker, argument0: u8, error: u8) -> Result<u8, String> {
    Ok(x + argument0 + error)
}

#[test]
fn no_name_or_pattern_collides_with_the_macro() {
    let rt = local(1);
    assert_eq!(
        rt.get_all(&add_bytes::remote_many(&rt, 1, 2, 1)),
        Ok(vec![3])
    );
    assert_eq!(
        rt.get_all(&call::remote_many(&rt, 0, 1, 1, 3, (4, 0), 4)),
        Ok(vec![1, 2, 3, 4])
    );
    assert_eq!(rt.get(&r#match::remote(&rt, 1, 100, Marker, 2, 4)), Ok(7));
}

macro_rules! constant {
    ($client:expr, $value:expr) => {{
        #[dista::task]
        fn constant() -> u8 {
            $value
        }
        constant::remote($client)
    }};
}

mod elsewhere {
    #[dista::task]
    pub fn square(x: i64) -> i64 {
        -x
    }
}

#[test]
fn tasks_of_one_name_stay_apart() {
    use elsewhere::square as negate;

    let rt = local(1);
    assert_eq!(
        rt.get_all(&[constant!(&rt, 1), constant!(&rt, 2)]),
        Ok(vec![1, 2])
    );
    assert_eq!(
        rt.get(&negate::remote(&rt, square::remote(&rt, 3))),
        Ok(negate(9))
    );
}

#[dista::task]
fn pieces(count: usize) -> Vec<Vec<u8>> {
    (0..count).map(|piece| vec![piece as u8; LARGE]).collect()
}

#[test]
fn each_part_is_fetched_and_released_on_its_own() {
    let rt = Runtime::builder().workers(1).shm(false).start().unwrap();
    let parts = pieces::remote_many(&rt, 3, 3);
    assert_eq!(rt.get(&parts[1]), Ok(vec![1; LARGE]));
    assert_eq!(
        (
            rt.bytes_fetched() / LARGE as u64,
            held_bytes(&rt) / LARGE as u64
        ),
        (1, 3)
    );
    rt.release(&parts[..2]);
    until("two parts are freed", || {
        held_bytes(&rt) / LARGE as u64 == 1
    });
    assert_fails(rt.get(&parts[0]), ErrorKind::Released, "released");
    assert_eq!(rt.get(&parts[2]), Ok(vec![2; LARGE]));
}

#[test]
fn another_count_than_was_asked_for_fails_every_part() {
    let rt = local(1);
    let parts = echo::remote_many(&rt, vec![1], 2);
    assert_eq!(parts.len(), 2);
    for part in &parts {
        assert_fails(rt.get(part), ErrorKind::Task, "returned 1 results, not 2");
    }
    assert_eq!(echo::remote_many(&rt, Numbers::new(), 0), []);
}

#[test]
fn only_a_large_result_has_a_location() {
    let rt = local(1);
    assert_eq!(
        rt.location(&filled::remote(&rt, INLINE_LIMIT - 16)),
        Ok(None)
    );
    let large = filled::remote(&rt, INLINE_LIMIT + 1);
    let location = rt.location(&large).unwrap().unwrap();
    assert_eq!(location.address, rt.stats().unwrap().workers[0].address);
    assert!(location.file.exists());
    assert_eq!(rt.get(&large).unwrap().len(), INLINE_LIMIT + 1);
    assert_eq!(rt.bytes_fetched(), 0, "it was mapped");
}

#[test]
fn the_driver_fetches_only_what_it_gets() {
    let cluster = Cluster::with(&[("DISTA_SHM", "0")]);
    let (_worker, rt) = (
        cluster.worker(),
        cluster.builder().shm(false).start().unwrap(),
    );
    let (made, put) = (filled::remote(&rt, LARGE), rt.put(&vec![1; LARGE]));
    let lengths = [length::remote(&rt, &made, 0), length::remote(&rt, &put, 0)];
    assert_eq!(rt.get_all(&lengths), Ok(vec![LARGE; 2]));
    assert_eq!(
        (rt.check(&made), rt.get(&put)),
        (Ok(()), Ok(vec![1; LARGE]))
    );
    assert_eq!(rt.bytes_fetched(), 0);
    assert_eq!(rt.get(&made), Ok(vec![7; LARGE]));
    assert_eq!(rt.bytes_fetched() / LARGE as u64, 1);
}

#[test]
fn a_released_result_stays_while_a_pending_task_needs_it() {
    let (rt, scratch) = (local(1), Scratch::new());
    let (gate, large) = (scratch.gate("wait"), filled::remote(&rt, LARGE));
    rt.check(&large).unwrap();
    let pending = length::remote(&rt, &large, held::remote(&rt, &gate, 0));
    rt.release(&large);
    assert_fails(rt.get(&large), ErrorKind::Released, "released");
    assert!(held_bytes(&rt) > 0);
    gate.open();
    assert_eq!(rt.get(&pending), Ok(LARGE));
    until("it is freed", || held_bytes(&rt) == 0);
    assert_fails(
        rt.get(&length::remote(&rt, &large, 0)),
        ErrorKind::Released,
        "input failed: ",
    );
}

#[test]
fn dropping_the_last_clone_releases_the_result_and_does_not_cancel() {
    let (rt, scratch) = (local(1), Scratch::new());
    let first = filled::remote(&rt, LARGE);
    let second = first.clone();
    drop(first);
    assert_eq!(rt.get(&second).unwrap().len(), LARGE);
    drop(second);
    until("it is freed", || held_bytes(&rt) == 0);

    let gate = scratch.gate("unwanted");
    (0..5).for_each(|x| drop(held::remote(&rt, &gate, x)));
    gate.open();
    gate.await_arrival(5);
}

#[test]
fn remote_blocks_while_the_queue_is_full() {
    let (rt, scratch) = (
        Runtime::builder().workers(1).max_queued(3).start(),
        Scratch::new(),
    );
    let (rt, gate, submitted) = (rt.unwrap(), scratch.gate("full"), AtomicUsize::new(0));
    let submit = |x| (held::remote(&rt, &gate, x), submitted.fetch_add(1, SeqCst)).0;
    thread::scope(|scope| {
        let submitter = scope.spawn(|| (0..10).map(submit).collect::<Vec<_>>());
        gate.await_arrival(1);
        until("the queue is full", || submitted.load(SeqCst) >= 3);
        // Each round trip gives a fourth call the time to get through.
        assert!((0..100).all(|_| rt.stats().unwrap().builds[0].drivers[0].submitted <= 3));
        assert_eq!(submitted.load(SeqCst), 3);
        gate.open();
        assert_eq!(
            rt.get_all(&submitter.join().unwrap()),
            Ok((0..10).collect())
        );
    });
}

static SETUPS_RUN: AtomicUsize = AtomicUsize::new(0);

#[dista::setup]
fn count_setups() {
    SETUPS_RUN.fetch_add(1, SeqCst);
}

#[dista::task]
fn setups_run() -> usize {
    SETUPS_RUN.load(SeqCst)
}

#[test]
fn a_setup_function_runs_once_in_each_worker_before_its_tasks() {
    let cluster = Cluster::with(&[("DISTA_WORKER_SLOTS", "4")]);
    let _worker = cluster.worker();
    for rt in [local(2), cluster.driver()] {
        let counts: Vec<_> = (0..50).map(|_| setups_run::remote(&rt)).collect();
        assert_eq!(rt.get_all(&counts), Ok(vec![1; 50]));
    }
    assert_eq!(setups_run(), 0, "a driver runs none");
}

#[test]
fn runtimes_clients_refs_and_errors_cross_threads() {
    fn shared<T: Send + Sync + std::fmt::Debug + 'static>(value: T) -> T {
        thread::spawn(|| value).join().unwrap()
    }

    let rt = shared(local(1));
    let client = shared(Client::clone(&rt));
    assert_eq!(shared(rt.get(&shared(square::remote(&client, 2)))), Ok(4));
}
