//! Tasks go where they can run, and run again when their worker dies.

mod common;

use std::hint::black_box;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::{process, thread};

use common::{Cluster, Gate, Scratch, Tally, assert_fails, is_alive, local, send_signal, until};
use dista::{ErrorKind, Runtime};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

const LARGE: usize = 1 << 20;
/// Where a worker listens behind a relay on 127.0.0.1.
const HIDDEN_HOST: &str = "127.0.0.2";

/// Tiny without a gate, so the head learns to send many ahead.
#[dista::task]
fn step(gate: Option<Gate>) -> u32 {
    gate.inspect(Gate::pass);
    process::id()
}

#[test]
fn one_slow_call_among_many_tiny_ones_holds_up_none_of_them() {
    let (rt, scratch) = (local(2), Scratch::new());
    let gate = scratch.gate("slow");
    let call = |position| step::remote(&rt, (position == 50_000).then(|| gate.clone()));
    let mut calls: Vec<_> = (0..100_000).map(call).collect();
    let slow = calls.remove(50_000);
    rt.get_all(&calls).unwrap();
    let slow_worker = gate.await_arrival(1);
    assert!(!rt.ready(&slow));
    gate.open();
    assert_eq!(rt.get(&slow), Ok(slow_worker));
}

#[test]
fn a_worker_that_joins_takes_the_tasks_that_wait_at_another() {
    let cluster = Cluster::start();
    let (first, rt, gate) = (
        cluster.worker(),
        cluster.driver(),
        cluster.scratch.gate("slow"),
    );
    let tiny = || {
        (0..500)
            .map(|_| step::remote(&rt, None))
            .collect::<Vec<_>>()
    };
    rt.get_all(&tiny()).unwrap();
    let (slow, waiting) = (step::remote(&rt, Some(gate.clone())), tiny());
    assert_eq!(gate.await_arrival(1), first.pid());
    until("all are queued", || rt.stats().unwrap().tasks_ready == 500);

    let second = cluster.worker();
    assert_eq!(rt.get_all(&waiting), Ok(vec![second.pid(); 500]));
    gate.open();
    assert_eq!(rt.get(&slow), Ok(first.pid()));
    assert_eq!(rt.stats().unwrap().tasks_retried, 0);
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Death {
    Kill,
    Abort,
    Overflow,
    Exit,
}

fn recurse(depth: u64) -> u64 {
    if black_box(true) {
        black_box(recurse(black_box([depth; 64])[0] + 1))
    } else {
        depth
    }
}

/// Ends its worker on each of its first `deaths` attempts.
#[dista::task]
fn fragile(death: Death, deaths: usize, attempts: Tally) -> u32 {
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
    if attempts.mark() <= deaths {
        match death {
            Death::Kill => _ = send_signal(process::id(), Signal::SIGKILL),
            Death::Abort => process::abort(),
            Death::Overflow => _ = recurse(0),
            Death::Exit => process::exit(0),
        }
    }
    process::id()
}

#[test]
fn a_task_that_kills_its_worker_once_runs_again_on_a_new_one() {
    let rt = local(1);
    for death in [Death::Kill, Death::Abort, Death::Overflow, Death::Exit] {
        let scratch = Scratch::new();
        let attempts = scratch.tally("attempts");
        let survivor = rt.get(&fragile::remote(&rt, death, 1, &attempts)).unwrap();
        let [dead, last] = attempts.pids()[..] else {
            panic!("{death:?}: not two attempts")
        };
        assert!(last == survivor && !is_alive(dead), "{death:?}");
    }
    let stats = rt.stats().unwrap();
    assert_eq!(
        (stats.tasks_retried, stats.tasks_failed, stats.workers.len()),
        (4, 0, 1)
    );
}

#[test]
fn a_task_that_kills_a_cluster_worker_runs_again_on_another() {
    let cluster = Cluster::start();
    let (_workers, rt) = ([cluster.worker(), cluster.worker()], cluster.driver());
    let attempts = cluster.scratch.tally("attempts");
    let survivor = rt
        .get(&fragile::remote(&rt, Death::Kill, 1, &attempts))
        .unwrap();
    assert!(attempts.count() == 2 && attempts.pids()[0] != survivor);
}

#[test]
fn when_its_retries_are_spent_the_error_names_the_attempts_and_the_signal() {
    let (rt, scratch) = (
        Runtime::builder().workers(1).task_retries(1).start(),
        Scratch::new(),
    );
    let (rt, attempts) = (rt.unwrap(), scratch.tally("attempts"));
    let result = rt.get(&fragile::remote(&rt, Death::Abort, usize::MAX, &attempts));
    let text = "fragile: worker lost while running this task (2 attempts)";
    assert_fails(result.clone(), ErrorKind::WorkerDied, text);
    assert_fails(result, ErrorKind::WorkerDied, "SIGABRT");
    assert_eq!(
        (attempts.count(), rt.check(&step::remote(&rt, None))),
        (2, Ok(()))
    );
}

#[dista::task]
fn make() -> Vec<u8> {
    vec![7; LARGE]
}

#[dista::task]
fn length(bytes: Vec<u8>, _after: u32) -> usize {
    bytes.len()
}

#[test]
fn a_result_is_lost_with_its_holder_and_everything_else_goes_on() {
    for shm in ["1", "0"] {
        let cluster = Cluster::with(&[("DISTA_SHM", shm)]);
        let (holder, rt, gate) = (
            cluster.worker(),
            cluster.driver(),
            cluster.scratch.gate("wait"),
        );
        let (large, small) = (make::remote(&rt), step::remote(&rt, None));
        assert_eq!((rt.check(&large), rt.check(&small)), (Ok(()), Ok(())));
        let unrelated = step::remote(&rt, Some(gate.clone()));
        let dependant = length::remote(&rt, &large, &unrelated);
        gate.await_arrival(1);
        holder.signal(Signal::SIGKILL);

        assert_fails(rt.get(&dependant), ErrorKind::Lost, "input failed: ");
        assert_fails(
            rt.get(&large),
            ErrorKind::Lost,
            "lost: its worker went away",
        );
        assert_fails(
            rt.get(&length::remote(&rt, &large, 0)),
            ErrorKind::Lost,
            "input failed: ",
        );
        let other = cluster.worker();
        gate.open();
        assert_eq!(
            rt.get_all(&[small, unrelated]),
            Ok(vec![holder.pid(), other.pid()])
        );
        assert_eq!(
            rt.get(&length::remote(&rt, make::remote(&rt), 0)),
            Ok(LARGE)
        );
    }
}

/// Connects the next reader to the holder, and returns once half of a result has passed.
fn relay_half(relay: &TcpListener) -> TcpStream {
    let (mut reader, _) = relay.accept().unwrap();
    let holder = TcpStream::connect((HIDDEN_HOST, relay.local_addr().unwrap().port())).unwrap();
    let (mut from, mut to) = (reader.try_clone().unwrap(), holder.try_clone().unwrap());
    thread::spawn(move || io::copy(&mut from, &mut to));
    let half = LARGE as u64 / 2;
    assert_eq!(io::copy(&mut holder.take(half), &mut reader).unwrap(), half);
    reader
}

#[test]
fn a_result_is_lost_when_its_holder_dies_halfway_through_sending_it() {
    let cluster = Cluster::with(&[("DISTA_SHM", "0")]);
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = relay.local_addr().unwrap().to_string();
    let holder = cluster.worker_with(&[("DISTA_BIND", HIDDEN_HOST), ("DISTA_ADVERTISE", &address)]);
    let (rt, gate) = (
        cluster.builder().shm(false).start().unwrap(),
        cluster.scratch.gate("busy"),
    );
    let large = make::remote(&rt);
    rt.check(&large).unwrap();
    let busy = step::remote(&rt, Some(gate.clone()));
    gate.await_arrival(1);
    let reader = cluster.worker();

    let dependant = length::remote(&rt, &large, 0);
    thread::scope(|scope| {
        let fetch = scope.spawn(|| rt.get(&large));
        // Left open, as by a host that has vanished: only the head can say that it is over.
        let _stalled = [relay_half(&relay), relay_half(&relay)];
        holder.signal(Signal::SIGKILL);
        assert_fails(
            fetch.join().unwrap(),
            ErrorKind::Lost,
            "its worker went away",
        );
        assert_fails(rt.get(&dependant), ErrorKind::Lost, "input failed: ");
    });
    gate.open();
    assert_eq!(rt.get(&busy), Ok(reader.pid()));
}
