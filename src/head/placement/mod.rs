//! Workers, and what goes where: each job's ready tasks, and each worker's attempts and actor.
//!
//! An attempt lasts from when a task is sent until its worker says that it has ended, even if its
//! call has failed meanwhile. So a slot is never thought free while a thread still has it.
//!
//! [`dispatch`] sends tasks, [`recall`] takes them back, [`hosts`] gives workers to actors, [`unfit`]
//! deals with work that no worker can run, and [`drain`] lets workers go.

mod cost;
mod dispatch;
mod drain;
mod hosts;
#[cfg(test)]
mod invariants;
mod queue;
mod recall;
mod status;
mod unfit;
mod worker;

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub(super) use self::cost::{Cost, Costs, WINDOW_NANOS};
pub(super) use self::dispatch::Tables;
use self::hosts::Unplaced;
use self::queue::{Lane, ReadyQueue};
pub(super) use self::status::Census;
pub(super) use self::unfit::Prospect;
use self::unfit::{Refusal, SetupDeaths};
pub(super) use self::worker::{Attempt, Worker};
use super::calls::Call;
use super::demand::Rank;
use super::effect::Effects;
use super::history::Site;
use super::settings::Limits;
use crate::id::{CallId, JobId, PeerId};
use crate::protocol::{Abandonment, Build, FunctionId, MAX_INLINE_BYTES, Member, Pid, WorkerOrder};

pub(super) struct Placement {
    pools: BTreeMap<PoolId, Pool>,
    workers: FxHashMap<PeerId, Worker>,
    queues: FxHashMap<JobId, JobQueue>,
    /// The attempts whose calls have ended, so that their job's end can find them.
    abandoned: FxHashMap<JobId, BTreeMap<CallId, PeerId>>,
    refusals: FxHashMap<CallId, Refusal>,
    pipeline: u32,
    limits: Limits,
}

/// A build's digest, as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PoolId(u64);

impl PoolId {
    pub(super) fn of(build: &Build) -> Self {
        Self(FxBuildHasher.hash_one(&build.digest))
    }
}

/// A node's name, as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct NodeId(u64);

/// The workers and the jobs of one build.
struct Pool {
    build: Rc<Build>,
    /// In the order that they joined.
    workers: Vec<PeerId>,
    jobs: Vec<JobId>,
    unplaced: Unplaced,
    costs: Costs,
    /// A job that has been idle resumes with this much service, so it cannot save up credit.
    service_floor: u64,
    setup_deaths: SetupDeaths,
}

struct JobQueue {
    pool: PoolId,
    ready: ReadyQueue,
    /// The cost of what the job has been sent. The least served job goes first.
    service: u64,
    /// Its driver is not reading its results, so no more are made.
    is_congested: bool,
}

/// Where a task joins its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    /// It has been sent before.
    First,
    Last,
}

impl Placement {
    pub(super) fn new(pipeline: u32, limits: Limits) -> Self {
        Self {
            pools: BTreeMap::new(),
            workers: FxHashMap::default(),
            queues: FxHashMap::default(),
            abandoned: FxHashMap::default(),
            refusals: FxHashMap::default(),
            pipeline,
            limits,
        }
    }

    pub(super) fn pools(&self) -> Vec<PoolId> {
        self.pools.keys().copied().collect()
    }

    #[inline]
    pub(super) fn worker(&self, id: PeerId) -> Option<&Worker> {
        self.workers.get(&id)
    }

    /// In the order that they joined within each pool.
    pub(super) fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.pools.keys().flat_map(|&pool| self.workers_of(pool))
    }

    pub(super) fn workers_of(&self, pool: PoolId) -> impl Iterator<Item = &Worker> + Clone {
        let members = self
            .pools
            .get(&pool)
            .map_or_default(|pool| &pool.workers[..]);
        members.iter().map(|id| &self.workers[id])
    }

    pub(super) fn jobs_of(&self, pool: PoolId) -> &[JobId] {
        self.pools.get(&pool).map_or_default(|pool| &pool.jobs[..])
    }

    pub(super) fn worker_with_pid(&self, pid: Pid) -> Option<PeerId> {
        self.workers()
            .find(|worker| worker.pid() == pid)
            .map(Worker::id)
    }

    pub(super) fn costs(&self, pool: PoolId) -> &Costs {
        &self.pools[&pool].costs
    }

    pub(super) fn is_congested(&self, job: JobId) -> bool {
        self.queues[&job].is_congested
    }

    /// Returns the build, shared with the pool's other members.
    pub(super) fn add_job(&mut self, job: JobId, build: Build) -> Rc<Build> {
        let id = PoolId::of(&build);
        let queue = JobQueue {
            pool: id,
            ready: ReadyQueue::default(),
            service: 0,
            is_congested: false,
        };
        self.queues.insert(job, queue);
        let pool = self.pool_of(build);
        pool.jobs.push(job);
        Rc::clone(&pool.build)
    }

    pub(super) fn add_worker(
        &mut self,
        id: PeerId,
        member: Member,
        address: String,
        slots: u32,
        now: Duration,
    ) {
        let pool = self.pool_of(member.build);
        pool.workers.push(id);
        let site = Site {
            address,
            node: member.node,
            build: Rc::clone(&pool.build),
        };
        self.workers
            .insert(id, Worker::new(id, site, member.pid, slots, now));
    }

    fn pool_of(&mut self, build: Build) -> &mut Pool {
        self.pools
            .entry(PoolId::of(&build))
            .or_insert_with(|| Pool {
                costs: Costs::new(build.functions.len()),
                build: build.into(),
                workers: Vec::new(),
                jobs: Vec::new(),
                unplaced: Unplaced::default(),
                service_floor: 0,
                setup_deaths: SetupDeaths::default(),
            })
    }

    /// The job's calls have ended. Any that still run must give up their slots.
    pub(super) fn remove_job(&mut self, job: JobId, effects: &mut Effects) {
        for (call, worker) in self.abandoned.remove(&job).unwrap_or_default() {
            effects.send(worker, WorkerOrder::Abandon(call, Abandonment::Evict));
        }
        let pool = self.queues.remove(&job).expect("a known job").pool;
        self.pool_mut(pool).jobs.retain(|&other| other != job);
        self.remove_if_empty(pool);
    }

    /// `how` says how the worker went.
    pub(super) fn remove_worker(&mut self, id: PeerId, how: &str) -> Worker {
        let worker = self.workers.remove(&id).expect("a known worker");
        for (call, attempt) in worker.attempts() {
            self.forget_abandoned(attempt.job, call);
        }
        let pool = self.pool_mut(worker.pool());
        pool.workers.retain(|&other| other != id);
        if worker.has_died_in_setup() {
            pool.setup_deaths.record(how);
        }
        self.remove_if_empty(worker.pool());
        worker
    }

    fn remove_if_empty(&mut self, id: PoolId) {
        let pool = &self.pools[&id];
        if pool.workers.is_empty() && pool.jobs.is_empty() {
            self.pools.remove(&id);
        }
    }

    pub(super) fn set_congested(&mut self, job: JobId, is_congested: bool) {
        self.queue_mut(job).is_congested = is_congested;
    }

    /// Queues a ready task. If it is queued already, this entry replaces that one, whose rank is
    /// then out of date.
    #[inline]
    pub(super) fn enqueue(&mut self, id: CallId, call: &Call, turn: Turn, tables: Tables<'_>) {
        let inputs = &call.spec().inputs;
        let lane = Lane {
            suspicion: call.suspicion(),
            refused_by: self.refused_by(id),
            demand: tables.demand.rank(id),
            depth: call.depth(),
            feeds: None,
            is_consumer: !inputs.is_empty(),
            node: if inputs.is_empty() {
                None
            } else {
                self.node_with_most_of(call, tables)
            },
        };
        let job = call.spec().job;
        self.queue_mut(job).ready.push(lane, id, turn);
    }

    /// Drops the entries of a job's queue that are out of date, if they have become many.
    pub(super) fn tidy_queue(&mut self, job: JobId, tables: Tables<'_>) {
        self.queue_mut(job)
            .ready
            .tidy(tables.calls.progress(job).ready, tables);
    }

    /// The node that has two thirds of a call's stored inputs. An input counts less for each task
    /// that reads it, because it has to cross to a node only once.
    fn node_with_most_of(&self, call: &Call, tables: Tables<'_>) -> Option<NodeId> {
        let mut by_node = BTreeMap::<_, u64>::new();
        for &input in call.spec().inputs.iter() {
            if let Some(stored) = tables.objects.stored(input)
                && let Some(holder) = self
                    .worker(stored.holder().peer)
                    .filter(|it| it.is_serving())
            {
                *by_node.entry(holder.node()).or_default() +=
                    stored.len / u64::from(tables.objects.pin_count(input));
            }
        }
        let total: u64 = by_node.values().sum();
        let is_most = |bytes: u64| bytes > MAX_INLINE_BYTES as u64 && bytes * 3 >= total * 2;
        by_node
            .into_iter()
            .find_map(|(node, bytes)| is_most(bytes).then_some(node))
    }

    /// A task's call has ended while `worker` still has an attempt at it.
    pub(super) fn abandon(
        &mut self,
        call: CallId,
        job: JobId,
        worker: PeerId,
        how: Abandonment,
        effects: &mut Effects,
    ) {
        if self
            .workers
            .get(&worker)
            .is_some_and(|worker| worker.has_attempt(call))
        {
            effects.send(worker, WorkerOrder::Abandon(call, how));
            if how == Abandonment::Cancel {
                self.abandoned.entry(job).or_default().insert(call, worker);
            }
        }
    }

    #[inline]
    fn forget_abandoned(&mut self, job: JobId, call: CallId) {
        if !self.abandoned.is_empty()
            && let Some(attempts) = self.abandoned.get_mut(&job)
        {
            attempts.remove(&call);
        }
    }

    /// `worker` has finished, or given up, `call`. Returns the attempt, if that was one of its tasks.
    #[inline]
    pub(super) fn end_attempt(
        &mut self,
        worker: PeerId,
        call: CallId,
        now: Duration,
    ) -> Option<Attempt> {
        let worker = self.worker_mut(worker);
        worker.note_progress(now);
        let attempt = worker.remove_attempt(call)?;
        self.forget_abandoned(attempt.job, call);
        Some(attempt)
    }

    /// `worker` has given `call` back without starting it. Returns whether it had it.
    pub(super) fn take_back(&mut self, worker: PeerId, call: CallId) -> bool {
        let attempt = self.worker_mut(worker).remove_attempt(call);
        attempt
            .inspect(|attempt| self.forget_abandoned(attempt.job, call))
            .is_some()
    }

    pub(super) fn task_waits(
        &mut self,
        worker: PeerId,
        call: CallId,
        rank: Rank,
        is_for_room: bool,
        now: Duration,
    ) {
        self.worker_mut(worker).set_state(
            call,
            worker::AttemptState::Waiting { rank, is_for_room },
            now,
        );
    }

    pub(super) fn task_resumed(&mut self, worker: PeerId, call: CallId, now: Duration) {
        self.worker_mut(worker)
            .set_state(call, worker::AttemptState::Active, now);
    }

    pub(super) fn task_blocked(&mut self, worker: PeerId, call: CallId, now: Duration) {
        self.worker_mut(worker)
            .set_state(call, worker::AttemptState::Blocked, now);
    }

    /// Learns from a call that has run for `nanos` and given `bytes`.
    #[inline]
    pub(super) fn observe(&mut self, worker: PeerId, function: FunctionId, nanos: u64, bytes: u64) {
        self.pool_mut(self.workers[&worker].pool())
            .costs
            .observe(function, nanos + bytes);
    }

    #[inline]
    #[track_caller]
    fn worker_mut(&mut self, id: PeerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("a known worker")
    }

    #[inline]
    #[track_caller]
    fn pool_mut(&mut self, id: PoolId) -> &mut Pool {
        self.pools.get_mut(&id).expect("a known pool")
    }

    #[inline]
    #[track_caller]
    fn queue_mut(&mut self, job: JobId) -> &mut JobQueue {
        self.queues.get_mut(&job).expect("a known job")
    }
}
