//! A driver that leaves, or an actor that ends, costs the head only what it owned.

mod common;

use std::fs;

use common::samples::bytes;
use common::{Cluster, MIB, PATIENCE, SHORT_KEEPALIVE, until};
use dista::{Client, ObjectRef};
use serde::{Deserialize, Serialize};

const DRIVERS: usize = 200;
const ACTORS: usize = 250;
/// Few enough that no one message keeps the head busy for a keepalive.
const PARTS_PER_CALL: usize = 20_000;

#[dista::task]
fn ones(count: usize) -> Vec<u8> {
    vec![1; count]
}

#[dista::task]
fn total(parts: Vec<u8>) -> usize {
    parts.into_iter().map(usize::from).sum()
}

#[derive(Serialize, Deserialize)]
struct Echo;

#[dista::actor]
impl Echo {
    fn new() -> Self {
        Self
    }

    fn echo(&self, x: usize) -> usize {
        x
    }
}

/// Each driver owns one result, and they all leave together.
fn drivers_leave(cluster: &Cluster, _: &Client) {
    let drivers: Vec<_> = (0..DRIVERS).map(|_| cluster.driver()).collect();
    let results: Vec<_> = drivers.iter().map(|rt| ones::remote(rt, 1)).collect();
    for (rt, result) in drivers.iter().zip(&results) {
        assert_eq!(rt.get_timeout(result, PATIENCE), Ok(vec![1]));
    }
    assert_eq!(cluster.stats().drivers, DRIVERS as u64 + 1);
    drop(drivers);
    drop(results);
    until("the drivers have left", || cluster.stats().drivers <= 1);
}

/// The actors belong to the driver that holds the results.
fn actors_end(cluster: &Cluster, holder: &Client) {
    for x in 0..ACTORS {
        let actor = EchoHandle::new(holder);
        assert_eq!(holder.get_timeout(&actor.echo(holder, x), PATIENCE), Ok(x));
        holder.kill(actor);
    }
    until("the actors have ended", || {
        let workers = cluster.stats().workers;
        workers.iter().all(|worker| worker.actor == 0)
    });
}

/// A process's user and system time, in hundredths of a second.
fn cpu_ticks(pid: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let (_, after_name) = stat.rsplit_once(") ").unwrap();
    let times = after_name.split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

fn hold_results(client: &Client, count: usize) -> Vec<ObjectRef<u8>> {
    let mut held = Vec::with_capacity(count);
    while held.len() < count {
        held.extend(ones::remote_many(client, PARTS_PER_CALL, PARTS_PER_CALL));
        assert_eq!(client.get_timeout(held.last().unwrap(), PATIENCE), Ok(1));
    }
    held
}

/// Runs `depart` before and after one driver comes to hold `count` results.
fn assert_cost_ignores_held_results(count: usize, depart: fn(&Cluster, &Client)) {
    let cluster = Cluster::with(&[SHORT_KEEPALIVE]);
    let _workers = cluster.workers::<2>();
    let holder = cluster.driver();
    // This stays with its worker, so it shows whether the head ever took that worker for dead.
    let stored = bytes::remote(&holder.with_retries(0), MIB);
    until("the large result is made", || holder.ready(&stored));
    let head_ticks = || {
        let before = cpu_ticks(cluster.head.pid());
        depart(&cluster, &holder);
        cpu_ticks(cluster.head.pid()) - before
    };

    let alone = head_ticks();
    let held = hold_results(&holder, count);
    let beside_results = head_ticks();

    let sample: Vec<_> = held.iter().step_by(1000).collect();
    let sum = total::remote(&holder, sample);
    assert_eq!(holder.get_timeout(&sum, PATIENCE), Ok(count / 1000));
    assert_eq!(holder.get_timeout(&stored, PATIENCE).unwrap().len(), MIB);
    let stats = cluster.stats();
    assert_eq!((stats.drivers, stats.workers.len()), (1, 2));
    assert_eq!((stats.tasks_retried, stats.tasks_failed), (0, 0));
    assert!(
        beside_results <= 3 * alone + 50,
        "the head took {alone} ticks alone, and {beside_results} beside {count} results"
    );
}

#[test]
fn drivers_and_actors_may_depart_beside_a_few_results() {
    assert_cost_ignores_held_results(PARTS_PER_CALL, |cluster, holder| {
        drivers_leave(cluster, holder);
        actors_end(cluster, holder);
    });
}

#[test]
fn drivers_leave_as_cheaply_beside_many_results() {
    assert_cost_ignores_held_results(400_000, drivers_leave);
}

#[test]
fn actors_end_as_cheaply_beside_many_results() {
    assert_cost_ignores_held_results(400_000, actors_end);
}

#[test]
#[ignore = "slow without optimisation, and takes much memory"]
fn drivers_and_actors_depart_as_cheaply_beside_four_million_results_at_full_size() {
    assert_cost_ignores_held_results(4_000_000, |cluster, holder| {
        drivers_leave(cluster, holder);
        actors_end(cluster, holder);
    });
}
