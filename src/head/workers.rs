//! What the head knows about each worker, and what it does when one reports or dies.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::history::Site;
use super::peers::CrewId;
use super::schedule::Cost;
use super::{Head, Known};
use crate::error::{Error, ErrorKind};
use crate::id::{Id, IdMap, Origin};
use crate::protocol::{Activity, Build, Dismissal, Done, Pid, Timing, WorkerReport};
use crate::util::counted;

/// A node's name, as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(u64);

pub(super) struct Worker {
    pub(super) crew: CrewId,
    pub(super) site: Rc<Site>,
    pub(super) node: NodeId,
    pub(super) pid: Pid,
    pub(super) slots: usize,
    pub(super) phase: Phase,
    pub(super) actor: Option<Origin>,
    /// It gets no tasks, so that it will be free for an actor.
    pub(super) is_reserved: bool,

    /// The tasks that it has been sent and has not finished, wanted or not.
    pub(super) assigned: IdMap<Assignment>,
    /// The expected cost of those that are not waiting.
    pub(super) load: u64,
    /// How many of them wait, at each depth.
    waiters: BTreeMap<u16, usize>,
    pub(super) waiter_count: usize,
    /// A task that must run alone.
    pub(super) exclusive: Option<Id>,
    /// When it last finished something, or stopped being idle.
    pub(super) progressed_at: Duration,
    pub(super) backlog: Backlog,

    /// The values that it holds, with their sizes.
    pub(super) held: FxHashMap<Id, u64>,
    pub(super) held_bytes: u64,
    /// While it drains: the values that nobody has been asked to adopt.
    pub(super) unmoved: Vec<Id>,
    /// How many values it has been asked to adopt.
    pub(super) adopting: usize,
    /// It has failed to adopt something, and is not asked again before this time.
    pub(super) adopts_after: Duration,
    /// The checkpoints that it has been told to delete, which fall to another if it goes first.
    pub(super) deleting: FxHashSet<(Origin, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Serving,
    /// It has a stuck thread, and serves until another worker can take its results.
    Worn,
    Draining(Dismissal),
    /// It has been dismissed or is dead, and its removal is on the way.
    Leaving,
}

/// What may be done about the tasks that a worker has not started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backlog {
    Flowing,
    /// Some have been asked back. With `all`, the worker is stalled once it has answered.
    Recalling {
        all: bool,
    },
    /// Its slots are taken for long, so nothing is sent ahead until one comes free.
    Stalled,
}

pub(super) struct Assignment {
    pub(super) cost: Cost,
    pub(super) depth: u16,
    /// If it waits: the result that alone can wake it, where there is one.
    pub(super) wait: Option<Box<Option<Id>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Departure {
    Died {
        signal: Option<i32>,
    },
    Silent(Duration),
    /// Its drain ran out of time, which is no fault of its tasks.
    Overrun,
}

impl std::fmt::Display for Departure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Died { signal: None } => f.write_str("ended"),
            Self::Died {
                signal: Some(number),
            } => {
                let name = Signal::try_from(number).map_or("unnamed", Signal::as_str);
                let hint = if name == "SIGSEGV" {
                    ", as on a stack overflow"
                } else {
                    ""
                };
                write!(f, "was killed by signal {number} ({name}){hint}")
            }
            Self::Silent(time) => write!(f, "was silent for {time:?}"),
            Self::Overrun => f.write_str("ran out of time to drain"),
        }
    }
}

impl Worker {
    pub(super) fn new(
        crew: CrewId,
        build: &Rc<Build>,
        node: String,
        pid: Pid,
        address: String,
        slots: u32,
        now: Duration,
    ) -> Self {
        Self {
            crew,
            node: NodeId(FxBuildHasher.hash_one(&node)),
            site: Rc::new(Site {
                address,
                node,
                build: Rc::clone(build),
            }),
            pid,
            slots: slots.max(1) as usize,
            phase: Phase::Serving,
            actor: None,
            is_reserved: false,
            assigned: IdMap::default(),
            load: 0,
            waiters: BTreeMap::new(),
            waiter_count: 0,
            exclusive: None,
            progressed_at: now,
            backlog: Backlog::Flowing,
            held: FxHashMap::default(),
            held_bytes: 0,
            unmoved: Vec::new(),
            adopting: 0,
            adopts_after: Duration::ZERO,
            deleting: FxHashSet::default(),
        }
    }

    /// Whether it will stay, as far as anyone knows.
    pub(super) fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Worn)
    }

    /// Whether it is live, and not taken by an actor.
    pub(super) fn is_available(&self) -> bool {
        self.is_live() && self.actor.is_none()
    }

    pub(super) fn runs(&self, task: Id) -> bool {
        self.assigned.get(task).is_some()
    }

    /// The tasks that have a slot or want one.
    pub(super) fn active(&self) -> usize {
        self.assigned.len() - self.waiter_count
    }

    /// The tasks that were sent ahead.
    pub(super) fn queued(&self) -> usize {
        self.active().saturating_sub(self.slots)
    }

    pub(super) fn deepest_waiter(&self) -> Option<u16> {
        self.waiters.last_key_value().map(|(&depth, _)| depth)
    }

    #[inline]
    pub(super) fn assign(&mut self, id: Id, cost: Cost, depth: u16, now: Duration) {
        if self.active() < self.slots {
            self.progressed_at = now;
        }
        self.assigned.insert(
            id,
            Assignment {
                cost,
                depth,
                wait: None,
            },
        );
        self.load += cost.nanos();
    }

    /// Returns whether it had the task.
    #[inline]
    fn unassign(&mut self, id: Id) -> bool {
        if self.waiter_count > 0 {
            self.set_wait(id, None);
        }
        self.exclusive.take_if(|exclusive| *exclusive == id);
        let Some(assignment) = self.assigned.remove(id) else {
            return false;
        };
        self.load -= assignment.cost.nanos();
        true
    }

    fn set_wait(&mut self, id: Id, wait: Option<Option<Id>>) {
        let Some(assignment) = self.assigned.get_mut(id) else {
            return;
        };
        let was_waiting = std::mem::replace(&mut assignment.wait, wait.map(Box::new)).is_some();
        let (cost, depth) = (assignment.cost.nanos(), assignment.depth);
        if wait.is_some() && !was_waiting {
            *self.waiters.entry(depth).or_default() += 1;
            (self.waiter_count, self.load) = (self.waiter_count + 1, self.load - cost);
            // Its children may need this very worker.
            self.exclusive.take_if(|exclusive| *exclusive == id);
        } else if wait.is_none() && was_waiting {
            self.waiters.entry(depth).and_modify(|count| *count -= 1);
            self.waiters.retain(|_, count| *count > 0);
            (self.waiter_count, self.load) = (self.waiter_count - 1, self.load + cost);
        }
    }

    /// A slot has come free.
    #[inline]
    pub(super) fn progress(&mut self, now: Duration) {
        self.progressed_at = now;
        self.backlog = match self.backlog {
            Backlog::Recalling { .. } => Backlog::Recalling { all: false },
            _ => Backlog::Flowing,
        };
    }

    pub(super) fn hold(&mut self, id: Id, len: u64) {
        self.let_go(id);
        self.held.insert(id, len);
        self.held_bytes += len;
        if let Phase::Draining(_) = self.phase {
            self.unmoved.push(id);
        }
    }

    pub(super) fn let_go(&mut self, id: Id) {
        self.held_bytes -= self.held.remove(&id).unwrap_or(0);
    }
}

impl Head {
    #[inline]
    pub(super) fn hear_worker(&mut self, from: Origin, report: WorkerReport) {
        let Some(worker) = self.workers.get_mut(&from) else {
            return;
        };
        match report {
            WorkerReport::Done(done) => {
                worker.progress(self.now);
                match worker.unassign(done.id) {
                    true => self.task_done(from, done),
                    false => self.actor_call_done(from, done),
                }
            }
            WorkerReport::Returned(ids) => self.take_back(from, ids),
            WorkerReport::Recalled(ids) => {
                // If nothing could be given back, asking again at once would not help either.
                let is_stalled =
                    worker.backlog == Backlog::Recalling { all: true } || ids.is_empty();
                worker.backlog = if is_stalled {
                    Backlog::Stalled
                } else {
                    Backlog::Flowing
                };
                self.take_back(from, ids);
            }
            WorkerReport::Waiting { call, on } => {
                worker.progress(self.now);
                worker.set_wait(call, Some(on));
                self.note_wait(from, call, on);
            }
            WorkerReport::Resumed(call) => {
                worker.set_wait(call, None);
                self.note_wait(from, call, None);
            }
            WorkerReport::Overdue(id) => self.time_out(id),
            WorkerReport::Stuck(id) => {
                worker.progress(self.now);
                worker.unassign(id);
                if worker.phase == Phase::Serving {
                    worker.phase = Phase::Worn;
                }
            }
            WorkerReport::Saved(id, saved) => self.actor_saved(from, id, *saved),
            WorkerReport::RestoreFailed(actor, cause) => self.restore_failed(from, actor, &cause),
            WorkerReport::CheckpointDeleted { actor, serial } => {
                worker.deleting.remove(&(actor, serial));
            }
            WorkerReport::Fetched { task, timing } => {
                if let Some(task) = self.tasks.get(task) {
                    self.history.record(
                        task.driver,
                        &worker.site,
                        task.function,
                        Activity::Fetch,
                        timing,
                        None,
                    );
                }
            }
            WorkerReport::Draining => self.begin_drain(from, Dismissal::Drained),
            WorkerReport::Overrun => self.remove_peer(from, Departure::Overrun),
        }
    }

    #[inline]
    fn task_done(&mut self, from: Origin, done: Done) {
        if let Some(task) = self.tasks.get(done.id) {
            self.observe(from, task.driver, task.function, Activity::Task, &done);
        }
        self.finish(done.id, done.ending);
    }

    fn take_back(&mut self, from: Origin, ids: Vec<Id>) {
        for id in ids.into_iter().rev() {
            if self.workers.at(from).unassign(id) && self.tasks.get(id).is_some() {
                self.make_ready(id, true);
            }
        }
    }

    fn time_out(&mut self, id: Id) {
        let Some(limit) = self.tasks.get(id).and_then(|task| task.options.timeout()) else {
            return;
        };
        let error = Error::new(ErrorKind::TimedOut, format!("timed out after {limit:?}"));
        self.abort(id, error.in_task(self.name_of(id)), true);
    }

    pub(super) fn remove_worker(&mut self, origin: Origin, departure: Departure) -> Option<CrewId> {
        let worker = self.workers.remove(&origin)?;
        let crew = self.crews.at(worker.crew);
        crew.workers.retain(|&other| other != origin);
        crew.stale_checkpoints.extend(worker.deleting);
        let mut held: Vec<_> = worker.held.keys().copied().collect();
        held.sort_unstable();
        self.lose(held);
        let how = format!("the worker at {} {departure}", worker.site.address);
        let loss = Error::new(ErrorKind::WorkerDied, &how);
        let timing = Timing {
            start_nanos: self.now.as_nanos() as u64,
            ..Timing::default()
        };
        for id in worker
            .assigned
            .select(|id, _| self.tasks.get(id).is_some())
            .into_iter()
            .rev()
        {
            let (driver, function) = (self.tasks[id].driver, self.tasks[id].function);
            self.history.record(
                driver,
                &worker.site,
                function,
                Activity::Loss,
                timing,
                Some(&loss),
            );
            self.cancel_children(id);
            self.retry(id, departure, &how);
        }
        if let Some(actor) = worker.actor {
            self.host_died(actor, departure, &how);
        }
        Some(worker.crew)
    }

    /// Nobody knows which of a dead worker's tasks had started, so each is charged an attempt.
    fn retry(&mut self, id: Id, departure: Departure, how: &str) {
        let task = &mut self.tasks[id];
        if departure != Departure::Overrun || task.options.retries == 0 {
            task.deaths = task.deaths.saturating_add(1);
        }
        if u32::from(task.deaths) <= task.options.retries {
            self.counters.retried += 1;
            return self.make_ready(id, true);
        }
        let attempts = counted(task.deaths, "attempt");
        let text = format!("worker lost while running this task ({attempts}): {how}");
        self.doomed.push((
            id,
            Error::new(ErrorKind::WorkerDied, text).in_task(self.name_of(id)),
        ));
    }
}
