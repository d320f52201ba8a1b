//! Random kills, freezes and drains of real workers during a checked job.
//!
//! `DISTA_CHAOS_RUNS=N` makes more runs, and `DISTA_CHAOS_SEED=S` starts from a seed that one
//! printed. A seed fixes the settings, the job and the faults, but not how they interleave.

mod common;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use common::*;
use dista::{Client, ErrorKind, ObjectRef, Result};
use fastrand::Rng;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

const RUNS_AT_ONCE: usize = 4;
const WORKERS: usize = 4;
/// More than a run has faults, so that no task or actor may fail for lack of them.
const RETRIES: u32 = 20;
/// Every run that kills workers must raise both of these series.
const RECOVERIES: [&str; 2] = ["tasks_retried_total", "actor_restarts_total"];
const WIDTH: u64 = 3;
/// Too large to pass through the head.
const PART_BYTES: usize = 70_000;

/// Depends on the order of its arguments.
fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(17) ^ b).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

#[dista::task]
fn node(a: u64, b: u64) -> u64 {
    thread::sleep(Duration::from_millis(3));
    mix(a, b)
}

#[dista::task]
fn tree(client: &Client, salt: u64, depth: u32) -> Result<u64> {
    let Some(depth) = depth.checked_sub(1) else {
        return Ok(node(salt, 0));
    };
    let halves =
        client.get_all(&[1, 2].map(|side| tree::remote(client, mix(salt, side), depth)))?;
    Ok(mix(halves[0], halves[1]))
}

fn expected_tree(salt: u64, depth: u32) -> u64 {
    let half = |side| expected_tree(mix(salt, side), depth - 1);
    if depth == 0 {
        mix(salt, 0)
    } else {
        mix(half(1), half(2))
    }
}

#[dista::task]
fn held(gate: Gate) {
    gate.pass();
}

fn part(salt: u64, index: u64) -> Vec<u8> {
    mix(salt, index).to_le_bytes().repeat(PART_BYTES / 8)
}

#[dista::task]
fn scatter(salt: u64) -> Vec<Vec<u8>> {
    (0..WIDTH).map(|index| part(salt, index)).collect()
}

#[dista::task]
fn gather(parts: Vec<Vec<u8>>) -> Vec<u8> {
    parts.concat()
}

#[derive(Serialize, Deserialize)]
struct Chain {
    digest: u64,
    padding: Vec<u8>,
}

#[dista::actor]
impl Chain {
    fn new(padding: usize) -> Self {
        Self {
            digest: 0,
            padding: vec![0; padding],
        }
    }

    fn link(&mut self, value: u64) -> u64 {
        self.digest = mix(self.digest, value);
        self.digest
    }

    fn link_by_task(&mut self, client: &Client, value: u64) -> Result<u64> {
        self.digest = client.get(&node::remote(client, self.digest, value))?;
        Ok(self.digest)
    }
}

/// A task graph, a shuffle, nested tasks and an actor, in rounds.
struct Job {
    client: Client,
    rng: Rng,
    chain: ChainHandle,
    digest: u64,
    rounds: u64,
    /// How many stored results came back as `Lost`, the only error that a fault excuses.
    losses: u64,
}

impl Job {
    fn new(client: &Client, mut rng: Rng) -> Self {
        let client = client.with_retries(RETRIES);
        let every = [0, 3, 20][rng.usize(..3)];
        let padding = [0, PART_BYTES][rng.usize(..2)];
        let chain = ChainHandle::new(&client.with_checkpoint_every(every), padding);
        Self {
            client,
            rng,
            chain,
            digest: 0,
            rounds: 0,
            losses: 0,
        }
    }

    fn round(&mut self) {
        let salt = self.rng.u64(..);
        let columns = self.shuffle(salt);
        let mut expected = self.graph(salt);
        expected.extend(self.links(&expected));
        expected.push((tree::remote(&self.client, salt, 2), expected_tree(salt, 2)));
        for (result, value) in expected {
            assert_eq!(self.client.get_timeout(&result, PATIENCE), Ok(value));
        }
        for (column, index) in columns.iter().zip(0..) {
            match self.client.get_timeout(column, PATIENCE) {
                Err(error) if error.kind() == ErrorKind::Lost => self.losses += 1,
                bytes => {
                    let parts = (0..WIDTH).map(|map| part(mix(salt, map), index));
                    assert!(bytes.unwrap() == gather(parts.collect()));
                }
            }
        }
        self.rounds += 1;
    }

    fn graph(&mut self, salt: u64) -> Vec<(ObjectRef<u64>, u64)> {
        let mut nodes = vec![(self.client.put(&salt), salt)];
        for _ in 0..16 {
            let [a, b] = [(); 2].map(|()| &nodes[self.rng.usize(..nodes.len())]);
            nodes.push((node::remote(&self.client, &a.0, &b.0), mix(a.1, b.1)));
        }
        nodes
    }

    fn links(&mut self, nodes: &[(ObjectRef<u64>, u64)]) -> Vec<(ObjectRef<u64>, u64)> {
        let link = |(input, value): &(ObjectRef<u64>, u64)| {
            self.digest = mix(self.digest, *value);
            match self.rng.u8(..4) {
                0 => (self.chain.link_by_task(&self.client, input), self.digest),
                _ => (self.chain.link(&self.client, input), self.digest),
            }
        };
        nodes.iter().step_by(2).map(link).collect()
    }

    fn shuffle(&self, salt: u64) -> Vec<ObjectRef<Vec<u8>>> {
        let scatter = |map| scatter::remote_many(&self.client, mix(salt, map), WIDTH as usize);
        let maps: Vec<_> = (0..WIDTH).map(scatter).collect();
        let column = |index: usize| {
            maps.iter()
                .map(|map| map[index].clone())
                .collect::<Vec<_>>()
        };
        (0..WIDTH as usize)
            .map(|index| gather::remote(&self.client, column(index)))
            .collect()
    }

    /// Runs rounds until `faults` returns, and one more. Then nothing may be left.
    fn run_during(mut self, cluster: &Cluster, faults: impl FnOnce() + Send) -> Counts {
        self.round();
        thread::scope(|scope| {
            let faults = scope.spawn(faults);
            while !faults.is_finished() {
                self.round();
                thread::sleep(Duration::from_millis(10));
            }
        });
        self.round();
        self.client.kill(self.chain);
        cluster.await_emptiness();
        let series = [
            "tasks_retried_total",
            "results_moved_total",
            "actor_restarts_total",
            "actors_moved_total",
        ];
        let counts = series.map(|name| (name, cluster.head_metric(name)));
        counts
            .into_iter()
            .chain([("rounds", self.rounds), ("lost", self.losses)])
            .collect()
    }
}

type Counts = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    /// SIGSTOP, and SIGCONT soon after.
    Pause,
    /// SIGSTOP, and SIGCONT once the head has given the worker up.
    Freeze,
    Drain,
}

/// Which worker a fault hits.
#[derive(Clone, Copy)]
enum Target {
    Any,
    /// One that is held in the middle of a task.
    Busy,
    ActorHost,
}

/// The workers of a run, and what has been done to them.
struct Injector<'a> {
    cluster: &'a Cluster,
    client: Client,
    rng: Rng,
    serving: Vec<Process>,
    frozen: Vec<Process>,
    draining: Vec<Process>,
    /// The tasks that have kept workers busy. Each must still succeed.
    held_tasks: Vec<ObjectRef<()>>,
    injected: Counts,
}

impl Injector<'_> {
    fn inject(&mut self, fault: Fault, target: Target) {
        thread::sleep(Duration::from_millis(self.rng.u64(..150)));
        match target {
            Target::Any => {
                let position = self.rng.usize(..self.serving.len());
                self.inject_at(fault, position);
            }
            Target::Busy => {
                let (position, gate) = self.occupy_worker();
                self.inject_at(fault, position);
                gate.open();
            }
            Target::ActorHost => self.inject_at(fault, self.await_actor_host()),
        }
    }

    fn position_of(&self, pid: u64) -> Option<usize> {
        let has_pid = |worker: &Process| u64::from(worker.pid()) == pid;
        self.serving.iter().position(has_pid)
    }

    /// Returns a serving worker, and the gate at which it runs a task.
    fn occupy_worker(&mut self) -> (usize, Gate) {
        eventually("a serving worker is busy", || {
            let name = format!("held-{}", self.held_tasks.len());
            let gate = self.cluster.scratch.gate(&name);
            self.held_tasks.push(held::remote(&self.client, &gate));
            let Some(position) = self.position_of(gate.await_arrival(1).into()) else {
                // The task went to a worker that had yet to notice its SIGTERM.
                gate.open();
                return None;
            };
            Some((position, gate))
        })
    }

    fn await_actor_host(&self) -> usize {
        eventually("a serving worker hosts the actor", || {
            let workers = self.cluster.stats().workers;
            let mut hosts = workers.iter().filter(|worker| worker.actor != 0);
            hosts.find_map(|host| self.position_of(host.pid))
        })
    }

    fn inject_at(&mut self, fault: Fault, position: usize) {
        let victim = self.serving.swap_remove(position);
        eventually("it has joined", || self.cluster.listing(victim.pid()));
        let name = match fault {
            Fault::Kill => {
                drop(victim);
                "kills"
            }
            Fault::Pause => {
                victim.freeze();
                thread::sleep(Duration::from_millis(self.rng.u64(..200)));
                victim.thaw();
                self.serving.push(victim);
                "pauses"
            }
            Fault::Freeze => {
                victim.freeze();
                self.frozen.push(victim);
                "freezes"
            }
            Fault::Drain => {
                victim.signal(Signal::SIGTERM);
                self.draining.push(victim);
                "drains"
            }
        };
        *self.injected.entry(name).or_default() += 1;
        if fault != Fault::Pause {
            let replacement = Process::spawn(self.cluster.aim(&mut Cluster::role("worker")));
            self.serving.push(replacement);
        }
    }

    /// Ends every fault, and waits until the cluster is whole again.
    fn heal(&mut self) {
        for worker in self.frozen.drain(..) {
            until("it is given up", || {
                self.cluster.listing(worker.pid()).is_none()
            });
            worker.thaw();
            self.serving.push(worker);
        }
        for worker in &mut self.draining {
            worker.await_drained();
        }
        for worker in &self.serving {
            until("all have joined", || {
                self.cluster.listing(worker.pid()).is_some()
            });
        }
        for task in self.held_tasks.drain(..) {
            assert_eq!(self.client.get_timeout(&task, PATIENCE), Ok(()));
        }
    }
}

/// Whether a run only drains and pauses its workers. Two seeds in a row never both do.
fn is_graceful(seed: u64) -> bool {
    seed.is_multiple_of(4)
}

fn run(seed: u64) -> Counts {
    let mut rng = Rng::with_seed(seed);
    let checkpoints = Scratch::new();
    // A graceful run must lose and repeat nothing, so nobody may be taken for dead in it.
    let is_graceful = is_graceful(seed);
    let cluster = Cluster::watched(&[
        if is_graceful {
            ("DISTA_KEEPALIVE_SECONDS", "60")
        } else {
            SHORT_KEEPALIVE
        },
        ("DISTA_SHM", ["0", "1"][rng.usize(..2)]),
        ("DISTA_WORKER_SLOTS", ["1", "3"][rng.usize(..2)]),
        (
            "DISTA_CHECKPOINT_URI",
            ["", checkpoints.path().to_str().unwrap()][rng.usize(..2)],
        ),
    ]);
    let kinds = [
        Fault::Drain,
        Fault::Pause,
        Fault::Drain,
        Fault::Kill,
        Fault::Kill,
        Fault::Freeze,
    ];
    let kinds = if is_graceful {
        &kinds[..3]
    } else {
        &kinds[1..]
    };
    let targets = [Target::Any, Target::Any, Target::Busy, Target::ActorHost];
    let mut faults: Vec<_> = (0..rng.usize(3..=7))
        .map(|_| (*rng.choice(kinds).unwrap(), rng.choice(targets).unwrap()))
        .collect();
    if !is_graceful {
        // These two force a retry and a restart, however the rest interleave.
        faults.extend([
            (Fault::Kill, Target::Busy),
            (Fault::Kill, Target::ActorHost),
        ]);
        rng.shuffle(&mut faults);
    }

    let rt = cluster.driver();
    let serving = cluster.workers::<WORKERS>().into();
    let job = Job::new(&rt, rng.fork());
    let mut injector = Injector {
        cluster: &cluster,
        client: rt.with_retries(RETRIES),
        rng,
        serving,
        frozen: Vec::new(),
        draining: Vec::new(),
        held_tasks: Vec::new(),
        injected: Counts::new(),
    };
    let mut counts = job.run_during(&cluster, || {
        for (fault, target) in faults {
            injector.inject(fault, target);
        }
        injector.heal();
    });
    let recoveries = RECOVERIES.map(|series| counts[series]);
    if is_graceful {
        assert_eq!(recoveries, [0, 0]);
        assert_eq!((counts["lost"], cluster.stats().tasks_failed), (0, 0));
    } else {
        assert!(!recoveries.contains(&0), "{counts:?}");
    }
    until("no checkpoint is left", || {
        files_in(checkpoints.path()).is_empty()
    });
    counts.append(&mut injector.injected);
    counts
}

#[test]
fn a_job_gives_the_right_values_under_random_faults() {
    let number = |name| {
        env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect(name))
    };
    let first = number("DISTA_CHAOS_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let seeds = first..first + number("DISTA_CHAOS_RUNS").unwrap_or(8);
    let runs_with_kills = seeds.clone().filter(|&seed| !is_graceful(seed)).count() as u64;
    let seeds = Mutex::new(seeds);
    let total = Mutex::new(Counts::new());
    let has_failed = AtomicBool::new(false);
    let next_seed = || {
        seeds
            .lock()
            .unwrap()
            .next()
            .filter(|_| !has_failed.load(SeqCst))
    };
    let runner = || {
        while let Some(seed) = next_seed() {
            let named = thread::Builder::new().name(format!("seed {seed}"));
            let Ok(counts) = named.spawn(move || run(seed)).unwrap().join() else {
                has_failed.store(true, SeqCst);
                panic!("it failed with DISTA_CHAOS_SEED={seed}");
            };
            println!("seed {seed}: {counts:?}");
            let mut total = total.lock().unwrap();
            for (name, count) in counts {
                *total.entry(name).or_default() += count;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..RUNS_AT_ONCE {
            scope.spawn(runner);
        }
    });
    let total = total.into_inner().unwrap();
    println!("in all: {total:?}");
    for series in RECOVERIES {
        assert!(total[series] >= runs_with_kills, "too few of {series}");
    }
}

#[test]
#[ignore = "needs root and ip"]
fn a_job_gives_the_right_values_across_a_partition() {
    isolate();
    let cluster = Cluster::watched(&[
        SHORT_KEEPALIVE,
        ("DISTA_BIND", "0.0.0.0"),
        ("DISTA_SHM", "0"),
    ]);
    let head = cluster.address.replace("127.0.0.1", NEAR_IP);
    let spawn = |()| {
        Process::spawn(
            cluster
                .aim(&mut Cluster::role("worker"))
                .env("DISTA_HEAD", &head),
        )
    };
    let far = on_far_host(|| [(); 2].map(spawn));
    let far_count = || {
        far.iter()
            .filter_map(|worker| cluster.listing(worker.pid()))
            .count()
    };
    until("they join", || far_count() == 2);

    // The actor starts on the far side, as there is no other worker yet.
    let rt = cluster.builder().shm(false).start().unwrap();
    let mut job = Job::new(&rt, Rng::new());
    job.round();
    let _near = [(); 2].map(|()| cluster.worker_with(&[("DISTA_HEAD", &head)]));
    let counts = job.run_during(&cluster, || {
        for cuts in 1..=2 {
            ip("link set near down");
            let has_noticed = |worker: &Process| worker.stderr().matches("silent").count() >= cuts;
            until("both sides notice", || {
                far_count() == 0 && far.iter().all(has_noticed)
            });
            ip("link set near up");
            until("they rejoin", || far_count() == 2);
        }
    });
    println!("{counts:?}");
    assert!(counts["actor_restarts_total"] >= 1);
}
