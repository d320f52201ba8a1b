//! Which task goes to which worker, and when it is asked back.
//!
//! Tasks are sent ahead by time, not by count: many short ones, few long ones. That is safe only
//! together with taking them back, for any task may turn out to be long.

use std::time::Duration;

use super::peers::CrewId;
use super::ready::Lane;
use super::tasks::{State, Task, send_run};
use super::workers::{Backlog, NodeId, Phase, Worker};
use super::{Head, Known};
use crate::id::{Id, Origin};
use crate::protocol::{
    Activity, Done, Ending, FunctionId, MAX_INLINE_BYTES, RunKind, Target, Value, WorkerOrder,
};

/// How much work a slot is sent ahead. It outlasts a time slice of the head or the driver.
pub(super) const WINDOW_NANOS: u64 = 12_000_000;
/// How much work a worker is given before the next one's turn: enough to be worth waking it for.
const QUANTUM_NANOS: u64 = 100_000;
/// A backlog worth more than this is shared with an idle worker at once.
const SHARED_BACKLOG_NANOS: u64 = 1_000_000;
/// How long a smaller backlog may stand still while another worker idles.
const IDLE_PATIENCE: Duration = Duration::from_millis(2);
/// How much longer than expected a backlog may stand still while the others are busy.
const BUSY_PATIENCE: Duration = Duration::from_millis(20);
/// With this many waiting tasks, a worker starts only tasks that are deeper than they are.
const MANY_WAITERS: usize = 128;

/// The time that a call takes, with a nanosecond for each byte that it moves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cost(u32);

impl Cost {
    /// Until a function has run, its calls fill the window.
    const UNKNOWN: Self = Self(WINDOW_NANOS as u32);

    fn new(nanos: u64) -> Self {
        // The floor bounds the number of calls in a window.
        Self(nanos.clamp(1_000, u32::MAX.into()) as u32)
    }

    pub(super) fn nanos(self) -> u64 {
        self.0.into()
    }
}

/// The rounds of a dispatch, in order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    /// Free slots take tasks that have no better node.
    Near,
    /// Slots that are still free take any task, so that no node has to do everything.
    Far,
    Ahead,
}

impl Worker {
    fn takes_tasks(&self) -> bool {
        self.is_available() && !self.is_reserved && self.exclusive.is_none()
    }

    pub(super) fn has_free_slot(&self) -> bool {
        self.active() < self.slots
    }

    fn has_room_ahead(&self, pipeline: u32) -> bool {
        let is_short = self.active() < self.slots * pipeline as usize
            || self.load < WINDOW_NANOS * self.slots as u64;
        pipeline > 1 && self.backlog == Backlog::Flowing && is_short
    }

    fn suits(&self, lane: &Lane, round: Round) -> bool {
        let must_descend = !self.has_free_slot() || self.waiter_count >= MANY_WAITERS;
        let is_deep_enough =
            !must_descend || self.deepest_waiter().is_none_or(|depth| lane.depth > depth);
        is_deep_enough && (round == Round::Far || lane.node.is_none_or(|node| node == self.node))
    }

    /// A task that cannot afford another's crash is not queued behind one. A suspect's last attempt
    /// does not even run beside one, so only a task that kills its worker fails for it.
    fn can_start(&self, task: &Task) -> bool {
        match (task.deaths, task.options.retries) {
            _ if task.is_on_last_retry() => self.active() == 0,
            (0, 1..) => true,
            _ => self.has_free_slot(),
        }
    }
}

impl Task {
    fn is_on_last_retry(&self) -> bool {
        self.deaths > 0 && u32::from(self.deaths) == self.options.retries
    }
}

impl Head {
    pub(super) fn schedule(&mut self) {
        self.next_review = None;
        self.advance_actors();
        for crew in self.crews.keys().copied().collect::<Vec<_>>() {
            self.tend_drains(crew);
            self.place_actors(crew);
            self.advance_actors();
            self.dispatch(crew);
            self.recall(crew);
            self.delete_stale_checkpoints(crew);
        }
        self.tend_fleet();
    }

    fn dispatch(&mut self, crew: CrewId) {
        for round in [Round::Near, Round::Far, Round::Ahead] {
            let (count, mut position, mut passes) = (self.crews[&crew].workers.len(), 0, 0);
            while passes < count && self.has_ready_tasks(crew) {
                let worker = self.crews[&crew].workers[position];
                passes = if self.feed(worker, round) {
                    0
                } else {
                    passes + 1
                };
                position = (position + 1) % count;
            }
        }
    }

    fn has_ready_tasks(&self, crew: CrewId) -> bool {
        self.crews[&crew]
            .jobs
            .iter()
            .any(|job| self.jobs[job].progress.ready > 0)
    }

    /// Gives `worker` a quantum of the least served job's tasks. Returns whether it got any.
    fn feed(&mut self, origin: Origin, round: Round) -> bool {
        let worker = &self.workers[&origin];
        let has_room = worker.has_free_slot()
            || round == Round::Ahead && worker.has_room_ahead(self.settings.pipeline);
        if !has_room || !worker.takes_tasks() {
            return false;
        }
        let crew = self.crews.at(worker.crew);
        let jobs = crew.jobs.iter().map(|driver| (*driver, &self.jobs[driver]));
        let jobs = jobs.filter(|(_, job)| {
            !job.is_congested && job.ready.peek(|lane| worker.suits(lane, round)).is_some()
        });
        let Some((driver, job)) = jobs.min_by_key(|(_, job)| job.service) else {
            return false;
        };
        // A job earns no credit while it has nothing to run.
        crew.service = crew.service.max(job.service);
        let service = crew.service;

        let (mut given, mut has_advanced) = (0, false);
        while given < QUANTUM_NANOS {
            let Some(cost) = self.send_next(driver, origin, round) else {
                break;
            };
            (given, has_advanced) = (given + cost, true);
        }
        self.jobs.at(driver).service = service + given;
        has_advanced
    }

    /// Takes one task off `driver`'s queue, if `worker` can have it, and returns its cost.
    #[inline]
    fn send_next(&mut self, driver: Origin, origin: Origin, round: Round) -> Option<u64> {
        let (job, worker) = (self.jobs.at(driver), self.workers.at(origin));
        if worker.exclusive.is_some()
            || !worker.has_free_slot() && !worker.has_room_ahead(self.settings.pipeline)
        {
            return None;
        }
        let (lane, id) = job.ready.peek(|lane| worker.suits(lane, round))?;
        let Some(task) = self.tasks.get_mut(id) else {
            job.ready.pop(lane);
            return Some(0);
        };
        let Target::Task(shape) = task.target else {
            unreachable!("only tasks are queued")
        };
        if !worker.can_start(task) {
            return None;
        }
        job.ready.pop(lane);
        worker.exclusive = task.is_on_last_retry().then_some(id);
        job.progress.leave(task);
        task.state = State::Sent { worker: origin };
        job.progress.enter(task);

        let (crew, function, run) = (
            job.crew,
            task.function,
            task.to_run(id, RunKind::Task(shape)),
        );
        let bytes = send_run(&self.objects, &mut self.outbox, origin, run, &task.inputs);
        let cost = self.crews[&crew].cost(function, bytes);
        worker.assign(id, cost, lane.depth, self.now);
        Some(cost.nanos())
    }

    /// Asks for unstarted tasks that would run sooner elsewhere.
    fn recall(&mut self, crew: CrewId) {
        let members = &self.crews[&crew].workers;
        let (mut takers, mut has_idle, mut has_backlog) = (0, false, false);
        for worker in members.iter().map(|origin| &self.workers[origin]) {
            takers += usize::from(worker.takes_tasks());
            has_idle |= worker.takes_tasks()
                && worker.has_free_slot()
                && worker.waiter_count < MANY_WAITERS;
            has_backlog |= worker.queued() > 0;
        }
        for &origin in members.iter().filter(|_| has_backlog) {
            let worker = self.workers.at(origin);
            let is_leaving = !worker.is_live() || worker.is_reserved;
            if worker.queued() == 0
                || worker.backlog != Backlog::Flowing
                || takers < 2 && !is_leaving
            {
                continue;
            }
            let load_per_slot = worker.load / worker.slots as u64;
            let patience = match has_idle {
                true => IDLE_PATIENCE,
                false => BUSY_PATIENCE + Duration::from_nanos(load_per_slot) * 2,
            };
            let due = worker.progressed_at + patience;
            let all = is_leaving || self.now >= due;
            if all || has_idle && load_per_slot > SHARED_BACKLOG_NANOS {
                let count = if all {
                    u32::MAX
                } else {
                    worker.queued().div_ceil(2) as u32
                };
                worker.backlog = Backlog::Recalling { all };
                self.outbox.send(origin, WorkerOrder::Recall(count));
            } else {
                self.next_review = Some(self.next_review.map_or(due, |next| next.min(due)));
            }
        }
    }

    /// The node that has two thirds of these inputs' stored bytes. An input counts less for each
    /// task that reads it, because it has to cross to a node only once.
    pub(super) fn node_with_most_of(&self, inputs: &[Id]) -> Option<NodeId> {
        let shares = inputs.iter().filter_map(|&input| {
            let object = &self.objects[input];
            let stored = object.stored()?;
            let worker = self
                .workers
                .get(&stored.holder.origin)
                .filter(|worker| worker.phase == Phase::Serving)?;
            Some((worker.node, stored.len / u64::from(object.pins)))
        });
        let mut by_node = std::collections::BTreeMap::<_, u64>::new();
        shares.for_each(|(node, bytes)| *by_node.entry(node).or_default() += bytes);
        let total: u64 = by_node.values().sum();
        let is_most = |bytes: u64| bytes > MAX_INLINE_BYTES as u64 && bytes * 3 >= total * 2;
        by_node
            .into_iter()
            .find_map(|(node, bytes)| is_most(bytes).then_some(node))
    }

    /// Learns from a call that has run.
    #[inline]
    pub(super) fn observe(
        &mut self,
        worker: Origin,
        driver: Origin,
        function: FunctionId,
        activity: Activity,
        done: &Done,
    ) {
        let (bytes, error) = match &done.ending {
            Ending::Whole(value) => (value.len(), None),
            Ending::Parts(values) => (values.iter().map(Value::len).sum(), None),
            Ending::Failed(error) => (0, Some(error)),
            Ending::NotRun(_) => return,
        };
        let worker = &self.workers[&worker];
        self.history
            .record(driver, &worker.site, function, activity, done.timing, error);
        self.counters.durations.record(done.timing.nanos);
        if let Some(cost) = self
            .crews
            .at(worker.crew)
            .costs
            .get_mut(function.0 as usize)
        {
            let latest = done.timing.nanos + bytes;
            *cost = Some(Cost::new(
                cost.map_or(latest, |cost| (cost.nanos() * 7 + latest) / 8),
            ));
        }
    }
}

impl super::peers::Crew {
    /// The expected cost of a call that comes with `bytes`.
    #[inline]
    pub(super) fn cost(&self, function: FunctionId, bytes: u64) -> Cost {
        let known = self.costs.get(function.0 as usize).copied().flatten();
        Cost::new(known.unwrap_or(Cost::UNKNOWN).nanos() + bytes)
    }
}
