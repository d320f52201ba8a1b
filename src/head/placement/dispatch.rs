//! Which task goes to which worker.
//!
//! Tasks are sent ahead by time, not by count: many short ones, few long ones. That is safe only
//! together with [taking them back](super::recall), for any task may turn out to be long.

use std::time::Duration;

use super::queue::{Lane, Taken};
use super::worker::{Reservation, Worker};
use super::{Placement, PoolId};
use crate::head::backlog::Backlogs;
use crate::head::calls::{Call, Calls, Suspicion};
use crate::head::demand::Demand;
use crate::head::effect::{Effect, Effects};
use crate::head::objects::Objects;
use crate::id::{JobId, PeerId};

/// How much work a worker is given before the next one's turn: enough to be worth waking it for.
const QUANTUM_NANOS: u64 = 100_000;

/// The tables that the placement reads.
#[derive(Clone, Copy)]
pub(in crate::head) struct Tables<'a> {
    pub(in crate::head) calls: &'a Calls,
    pub(in crate::head) objects: &'a Objects,
    pub(in crate::head) demand: &'a Demand,
    pub(in crate::head) backlogs: &'a Backlogs,
}

/// The rounds of a dispatch, in order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    /// Free slots take the tasks that have no better place.
    Preferred,
    /// Slots that are still free take any task, so that no worker has to do everything.
    Anywhere,
    Ahead,
}

/// One round over one pool.
#[derive(Clone, Copy)]
struct Pass<'a> {
    round: Round,
    /// A worker can be forked for a task that may crash the one that it runs on.
    can_isolate: bool,
    now: Duration,
    tables: Tables<'a>,
}

impl Pass<'_> {
    /// Whether `worker` may take a task of `lane`, its rank apart.
    #[inline]
    fn suits(self, worker: &Worker, lane: &Lane) -> bool {
        // A suspect is kept away from waiting tasks, which would have to start again.
        let may_endanger =
            worker.waiting() == 0 || self.round == Round::Anywhere && !self.can_isolate;
        let is_safe = match lane.suspicion {
            Suspicion::None => worker.reservation.is_none(),
            Suspicion::Suspect => worker.reservation.is_none() && may_endanger,
            // It runs beside no other task, so only one that kills its worker fails for that.
            Suspicion::LastAttempt => worker.active() == 0 && may_endanger,
        };
        let is_near =
            self.round == Round::Anywhere || lane.node.is_none_or(|node| node == worker.node());
        let is_needed = lane
            .feeds
            .is_none_or(|actor| !self.tables.backlogs.is_behind(actor));
        is_safe && is_near && is_needed && !lane.is_refused_by(worker.id())
    }
}

impl Placement {
    pub(in crate::head) fn dispatch(
        &mut self,
        pool: PoolId,
        can_isolate: bool,
        now: Duration,
        tables: Tables<'_>,
        effects: &mut Effects,
    ) {
        self.reserve_for_last_attempt(pool, tables);
        for round in [Round::Preferred, Round::Anywhere, Round::Ahead] {
            let pass = Pass {
                round,
                can_isolate,
                now,
                tables,
            };
            let count = self.pools[&pool].workers.len();
            let mut position = 0;
            let mut idle_turns = 0;
            while idle_turns < count && self.has_ready_tasks(pool) {
                let worker = self.pools[&pool].workers[position];
                idle_turns = if self.send_quantum(worker, pass, effects) {
                    0
                } else {
                    idle_turns + 1
                };
                position = (position + 1) % count;
            }
        }
    }

    fn has_ready_tasks(&self, pool: PoolId) -> bool {
        self.jobs_of(pool)
            .iter()
            .any(|job| !self.queues[job].ready.is_empty())
    }

    /// The retry lanes of the jobs that may start tasks.
    pub(super) fn retry_lanes(
        &self,
        pool: PoolId,
        tables: Tables<'_>,
    ) -> impl Iterator<Item = &Lane> {
        let queues = self.jobs_of(pool).iter().map(|job| &self.queues[job]);
        queues
            .filter(|queue| !queue.is_congested)
            .flat_map(move |queue| queue.ready.retry_lanes(tables))
    }

    /// Lets a busy worker run empty, if a last attempt needs that and other work has somewhere to go.
    fn reserve_for_last_attempt(&mut self, pool: PoolId, tables: Tables<'_>) {
        let last_attempt = self
            .retry_lanes(pool, tables)
            .find(|lane| lane.suspicion == Suspicion::LastAttempt);
        let Some(lane) = last_attempt else { return };
        let takers = self.workers_of(pool).filter(|worker| worker.takes_tasks());
        let is_only_taker = takers.clone().count() == 1;
        let suitable = takers.filter(|worker| !lane.is_refused_by(worker.id()));
        let chosen = suitable.min_by_key(|worker| worker.active());
        let chosen =
            chosen.filter(|worker| worker.active() > 0 && (!is_only_taker || worker.slots() == 1));
        if let Some(worker) = chosen.map(Worker::id) {
            self.worker_mut(worker).reservation = Some(Reservation::LastAttempt);
        }
    }

    #[inline]
    fn has_room(&self, worker: &Worker, round: Round) -> bool {
        let has_room =
            worker.has_free_slot() || round == Round::Ahead && worker.has_room_ahead(self.pipeline);
        has_room && worker.takes_tasks()
    }

    /// Gives a worker a quantum of the least served job's tasks. Returns whether anything changed.
    fn send_quantum(&mut self, id: PeerId, pass: Pass<'_>, effects: &mut Effects) -> bool {
        let worker = &self.workers[&id];
        if !self.has_room(worker, pass.round) {
            return false;
        }
        let pool = worker.pool();
        let least = |job| worker.least_rank(job, self.limits.crowded_waiters);
        let queues = self
            .jobs_of(pool)
            .iter()
            .map(|&job| (job, &self.queues[&job]));
        let least_served = queues
            .filter(|&(job, queue)| {
                !queue.is_congested && queue.ready.has(least(job), |lane| pass.suits(worker, lane))
            })
            .map(|(job, queue)| (job, queue.service))
            .min_by_key(|&(_, service)| service);
        let Some((job, service)) = least_served else {
            return false;
        };
        // A job earns no credit while it has nothing to run.
        let floor = &mut self.pool_mut(pool).service_floor;
        *floor = service.max(*floor);
        let service = *floor;

        let mut given = 0;
        let mut has_changed = false;
        while given < QUANTUM_NANOS
            && let Some(cost) = self.start_next(job, id, pass, effects)
        {
            given += cost;
            has_changed = true;
        }
        self.queue_mut(job).service = service + given;
        has_changed
    }

    /// Takes one entry off `job`'s queue, if the worker can have it, and returns its cost.
    #[inline]
    fn start_next(
        &mut self,
        job: JobId,
        id: PeerId,
        pass: Pass<'_>,
        effects: &mut Effects,
    ) -> Option<u64> {
        let worker = self.workers.get_mut(&id).expect("a known worker");
        let has_free_slot = worker.has_free_slot();
        if !worker.takes_tasks() || !has_free_slot && !worker.has_room_ahead(self.pipeline) {
            return None;
        }
        let queue = self.queues.get_mut(&job).expect("a known job");
        let least = worker.least_rank(job, self.limits.crowded_waiters);
        // A task that needs a free slot stops its queue. The worker then runs dry, and has one.
        let can_start = |call: &Call| has_free_slot || !call.needs_free_slot();
        let (task, call) = match queue.ready.take(
            least,
            |lane| pass.suits(worker, lane),
            can_start,
            pass.tables,
        ) {
            Taken::Task(task, call) => (task, call),
            Taken::Skipped => return Some(0),
            Taken::Nothing => return None,
        };
        let spec = call.spec();
        let bytes = pass.tables.objects.run_bytes(&spec.arguments, &spec.inputs);
        let cost = self.pools[&queue.pool].costs.estimate(spec.function, bytes);
        worker.add_attempt(task, job, spec.function, cost, pass.now);
        if call.suspicion() == Suspicion::LastAttempt {
            worker.keep_for(task);
        }
        effects.push(Effect::Start(task, id));
        Some(cost.nanos())
    }
}
