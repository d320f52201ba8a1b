//! Decides how many workers a cluster should have. Starting and stopping them is up to the caller.
//!
//! [`decide`] has no clock and no I/O. Call it every few seconds, each time with the
//! [`short_since`](Decision::short_since) that it last gave.
//!
//! ```
//! use dista::scale::{Demand, Policy, decide};
//!
//! let demand = Demand::parse(r#"{"tasks_ready":100,"pipeline":2,"workers":[]}"#)?;
//! let policy = Policy { min_workers: 0, max_workers: 6, ..Policy::default() };
//! let got = decide(&demand, &policy, 10.0, 0, 0.0);
//! assert_eq!((got.want, got.start, got.drain.len()), (6, 4, 0));
//! # Ok::<(), dista::Error>(())
//! ```

use serde::Deserialize;

use crate::error::{Error, Result};

/// The part of `dista status --json` that scaling depends on.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct Demand {
    /// Tasks that have their inputs and no slot.
    pub tasks_ready: u64,
    /// Tasks that wait for inputs, which more workers would not help.
    pub tasks_waiting: u64,
    /// Tasks that have started and not ended.
    pub tasks_running: u64,
    /// Actors that need a worker.
    pub actors_waiting: u64,
    /// The least number of tasks that the head keeps in flight for each slot: 2.
    pub pipeline: u64,
    /// Whether the head has a checkpoint URI.
    pub checkpoints: bool,
    /// Every worker, including those that drain.
    pub workers: Vec<Worker>,
}

/// One worker in a [`Demand`].
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct Worker {
    /// Its name in `dista drain`.
    pub address: String,
    /// Its build.
    pub registry: String,
    /// How many tasks it runs at once: 1.
    pub slots: u64,
    /// The calls that it has started.
    pub running: u64,
    /// How long it has had nothing to do.
    pub idle_seconds: f64,
    /// The size of the results that a drain would have to move.
    pub held_bytes: u64,
    /// The id of the actor that it hosts, or 0.
    pub actor: u64,
    /// Whether it is already leaving.
    pub draining: bool,
}

/// The bounds and the pace of scaling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policy {
    /// The fewest workers to keep: 1.
    pub min_workers: u64,
    /// The most workers to ask for: 4. It wins over a larger minimum.
    pub max_workers: u64,
    /// How many ready or running tasks call for one worker. The default, 0, takes the head's
    /// pipeline times the workers' mean slots.
    pub tasks_per_worker: u64,
    /// The seconds that a shortage must last before workers are started: 5.
    pub up_after: f64,
    /// The seconds that a worker must idle before it is drained: 60.
    pub idle_before_down: f64,
    /// The most workers to start in one decision: 4.
    pub max_step: u64,
}

/// What to do now. It never both starts and drains.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    /// How many workers the demand calls for, within the policy's bounds.
    pub want: u64,
    /// How many workers to start.
    pub start: u64,
    /// The addresses of the workers to drain, the cheapest first.
    pub drain: Vec<String>,
    /// When the shortage that is being waited out began, or 0. Pass it to the next [`decide`].
    pub short_since: f64,
}

/// Applies `policy` to `demand`.
///
/// `now` is in seconds, on any clock that is past 0. `pending` counts the workers that were started
/// and have not yet joined. `short_since` comes from the last decision, and is 0 at first. If the
/// clock has stepped back to before it, the shortage counts from `now`.
#[must_use]
pub fn decide(
    demand: &Demand,
    policy: &Policy,
    now: f64,
    pending: u64,
    short_since: f64,
) -> Decision {
    let want = demand
        .workers_needed(policy)
        .max(policy.min_workers)
        .min(policy.max_workers);
    let have = pending.saturating_add(demand.live().count() as u64);
    let is_urgent = have == 0 || have < policy.min_workers;
    let is_short =
        want > have && (is_urgent || demand.tasks_ready > 0 || demand.actors_waiting > 0);
    // A shortage that seems to begin in the future means that the clock has stepped back.
    let is_new = short_since == 0.0 || short_since > now;
    let short_since = if is_new { now } else { short_since };
    let mut decision = Decision {
        want,
        ..Decision::default()
    };
    if !is_short {
        decision.drain = demand.surplus(policy, want, pending);
    } else if is_urgent || now - short_since >= policy.up_after {
        decision.start = (want - have).min(policy.max_step);
    } else {
        decision.short_since = short_since;
    }
    decision
}

impl Demand {
    /// Reads the output of `dista status --json`. Missing fields take their defaults, and unknown
    /// ones are ignored.
    ///
    /// # Errors
    ///
    /// [`Codec`](crate::ErrorKind::Codec), if `json` is malformed or a field has another type.
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json)
            .map_err(|why| Error::codec(format_args!("not a line of `dista status --json`: {why}")))
    }

    fn live(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().filter(|worker| !worker.draining)
    }

    fn workers_needed(&self, policy: &Policy) -> u64 {
        let tasks_per_worker = match policy.tasks_per_worker {
            0 => self.pipeline.max(1).saturating_mul(self.mean_slots()),
            chosen => chosen,
        };
        let tasks = self.tasks_ready.saturating_add(self.tasks_running);
        let hosts = self.live().filter(|worker| worker.actor != 0).count() as u64;
        tasks
            .div_ceil(tasks_per_worker)
            .saturating_add(self.actors_waiting)
            .saturating_add(hosts)
    }

    fn mean_slots(&self) -> u64 {
        let slots = self
            .workers
            .iter()
            .map(|worker| worker.slots)
            .fold(0, u64::saturating_add);
        slots
            .checked_div(self.workers.len() as u64)
            .unwrap_or(1)
            .max(1)
    }

    /// The workers that can go, leaving at least `want`.
    fn surplus(&self, policy: &Policy, want: u64, pending: u64) -> Vec<String> {
        let may_go = |worker: &&Worker| {
            let is_idle = worker.running == 0 && worker.idle_seconds >= policy.idle_before_down;
            is_idle && (worker.actor == 0 || self.checkpoints)
        };
        let mut idle: Vec<_> = self.live().filter(may_go).collect();
        idle.sort_by_key(|worker| worker.held_bytes);

        // Status does not say which build a task is for, so any work keeps every build alive.
        let builds_may_end = pending == 0 && !self.has_work();
        let mut staying: Vec<_> = self.live().collect();
        let mut drain = Vec::new();
        for worker in idle {
            let in_build = staying
                .iter()
                .filter(|other| other.registry == worker.registry)
                .count();
            if staying.len() as u64 > want && (in_build > 1 || builds_may_end) {
                staying.retain(|&other| !std::ptr::eq(other, worker));
                drain.push(worker.address.clone());
            }
        }
        drain
    }

    fn has_work(&self) -> bool {
        let queues = [
            self.tasks_ready,
            self.tasks_waiting,
            self.tasks_running,
            self.actors_waiting,
        ];
        let held = self
            .workers
            .iter()
            .flat_map(|it| [it.running, it.held_bytes, it.actor]);
        queues.into_iter().chain(held).any(|count| count != 0)
    }
}

impl Default for Demand {
    fn default() -> Self {
        Self {
            tasks_ready: 0,
            tasks_waiting: 0,
            tasks_running: 0,
            actors_waiting: 0,
            pipeline: 2,
            checkpoints: false,
            workers: Vec::new(),
        }
    }
}

impl Default for Worker {
    fn default() -> Self {
        Self {
            address: String::new(),
            registry: String::new(),
            slots: 1,
            running: 0,
            idle_seconds: 0.0,
            held_bytes: 0,
            actor: 0,
            draining: false,
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            min_workers: 1,
            max_workers: 4,
            tasks_per_worker: 0,
            up_after: 5.0,
            idle_before_down: 60.0,
            max_step: 4,
        }
    }
}
