//! `as_completed`, `wait` and `get_timeout`.

mod common;

use std::thread;
use std::time::Duration;

use common::{Gate, PATIENCE, Scratch, assert_fails, local, until};
use dista::{Client, ErrorKind};

#[dista::task]
fn echo(x: u64) -> u64 {
    x
}

#[dista::task]
fn gated(gate: Gate, x: u64) -> Result<u64, String> {
    gate.pass();
    if x == 13 {
        Err("unlucky".into())
    } else {
        Ok(x)
    }
}

#[dista::task]
fn large(len: usize) -> Vec<u8> {
    vec![1; len]
}

#[test]
fn as_completed_gives_each_result_as_it_finishes() {
    let (rt, scratch) = (local(3), Scratch::new());
    let gates = ["a", "b", "c"].map(|name| scratch.gate(name));
    let refs: Vec<_> = gates
        .iter()
        .zip([10, 13, 30])
        .map(|(gate, x)| gated::remote(&rt, gate, x))
        .collect();
    let mut finished = rt.as_completed(&refs);
    for (position, expected) in [(2, Ok(30)), (1, Err(ErrorKind::Task)), (0, Ok(10))] {
        gates[position].open();
        let (at, value) = finished.next().unwrap();
        assert_eq!(
            (at, value.map_err(|error| error.kind())),
            (position, expected)
        );
    }
    assert!(finished.next().is_none());
}

#[test]
fn as_completed_takes_finished_repeated_and_released_refs() {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("gate");
    let (stored, released, pending) = (rt.put(&1), rt.put(&2), gated::remote(&rt, &gate, 3));
    rt.release(&released);
    let refs = [pending.clone(), stored, released, pending];
    let mut finished = rt
        .as_completed(&refs)
        .map(|(at, value)| (at, value.map_err(|error| error.kind())));
    assert_eq!(
        finished.by_ref().take(2).collect::<Vec<_>>(),
        [(1, Ok(1)), (2, Err(ErrorKind::Released))]
    );
    gate.open();
    let mut rest: Vec<_> = finished.collect();
    rest.sort_by_key(|&(at, _)| at);
    assert_eq!(rest, [(0, Ok(3)), (3, Ok(3))]);
    assert_eq!(rt.as_completed::<u64>(&[]).count(), 0);
}

#[test]
fn one_ref_may_be_watched_in_very_many_positions() {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("gate");
    let refs = vec![gated::remote(&rt, &gate, 3); 200_000];
    assert_eq!(rt.wait(&refs, 1, Some(Duration::ZERO)), [0; 0]);
    gate.open();
    assert_eq!(rt.wait(&refs, usize::MAX, None).len(), refs.len());
}

#[test]
fn wait_gives_the_finished_positions_once_there_are_enough() {
    let (rt, scratch) = (local(2), Scratch::new());
    let gate = scratch.gate("gate");
    let refs = [
        gated::remote(&rt, &gate, 0),
        echo::remote(&rt, 1),
        echo::remote(&rt, 2),
    ];
    assert_eq!(rt.wait(&refs, 2, None), [1, 2]);
    assert_eq!(rt.wait(&refs, 0, None), [1, 2]);
    assert_eq!(rt.wait(&refs, 3, Some(Duration::from_millis(20))), [1, 2]);
    gate.open();
    assert_eq!(rt.wait(&refs, 99, Some(Duration::MAX)), [0, 1, 2]);
}

#[test]
fn wait_fetches_nothing() {
    let rt = dista::Runtime::builder()
        .workers(1)
        .shm(false)
        .start()
        .unwrap();
    let refs = [large::remote(&rt, 1 << 20)];
    assert_eq!((rt.wait(&refs, 1, None), rt.bytes_fetched()), (vec![0], 0));
    assert_eq!(
        rt.as_completed(&refs).next().unwrap().1.unwrap().len(),
        1 << 20
    );
    assert!(rt.bytes_fetched() >= 1 << 20);
}

#[test]
fn get_timeout_leaves_the_ref_usable() {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("gate");
    let result = gated::remote(&rt, &gate, 7);
    for limit in [Duration::ZERO, Duration::from_millis(20)] {
        assert_fails(
            rt.get_timeout(&result, limit),
            ErrorKind::TimedOut,
            "timed out",
        );
    }
    gate.open();
    until("polling sees the result", || {
        rt.get_timeout(&result, Duration::ZERO) == Ok(7)
    });
    assert_eq!(rt.get_timeout(&result, Duration::MAX), Ok(7));
}

#[test]
fn releasing_a_ref_ends_the_waits_for_it() {
    let (rt, scratch) = (local(1), Scratch::new());
    let gate = scratch.gate("gate");
    let result = gated::remote(&rt, &gate, 7);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| rt.get(&result));
        gate.await_arrival(1);
        rt.release(&result);
        assert_fails(waiter.join().unwrap(), ErrorKind::Released, "released");
    });
}

#[test]
fn many_threads_wait_at_once_in_every_way() {
    let rt = local(2);
    let shared: Vec<_> = (0..2000).map(|x| echo::remote(&rt, x)).collect();
    let check = |way: u64| {
        for round in 0..100 {
            let own: Vec<_> = (0..5).map(|x| echo::remote(&rt, way * round + x)).collect();
            let sum: u64 = match way % 4 {
                0 => rt.get_all(&own).unwrap().iter().sum(),
                1 => rt.as_completed(&own).map(|(_, value)| value.unwrap()).sum(),
                2 => rt
                    .wait(&own, 5, None)
                    .iter()
                    .map(|&at| rt.get_timeout(&own[at], Duration::ZERO).unwrap())
                    .sum(),
                _ => own
                    .iter()
                    .map(|result| rt.get_timeout(result, PATIENCE).unwrap())
                    .sum(),
            };
            assert_eq!(sum, 5 * way * round + 10);
        }
    };
    thread::scope(|scope| {
        for way in 0..16 {
            let (rt, shared) = (&rt, &shared);
            scope.spawn(move || {
                assert!(
                    rt.as_completed(shared)
                        .all(|(at, value)| value == Ok(at as u64))
                );
                check(way);
            });
        }
    });
}

#[dista::task]
fn wait_in_every_way(client: &Client) -> dista::Result<u64> {
    let refs = [echo::remote(client, 1), echo::remote(client, 2)];
    let first: u64 = client
        .as_completed(&refs)
        .map(|(_, value)| value)
        .sum::<dista::Result<_>>()?;
    let second = client.wait(&[echo::remote(client, 0)], 1, None).len() as u64;
    Ok(first + second + client.get_timeout(&echo::remote(client, 4), PATIENCE)?)
}

#[test]
fn every_kind_of_wait_frees_a_tasks_slot() {
    let rt = local(1);
    assert_eq!(rt.get(&wait_in_every_way::remote(&rt)), Ok(8));
}
