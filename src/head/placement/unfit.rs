//! Workers that cannot run a task through no fault of the task.
//!
//! A worker may have failed its setup, or be unable to reach an input. Other workers then run the
//! task, at no cost to its retries. If none can, it fails with that cause.

use std::time::Duration;

use super::queue::Lane;
use super::worker::{Setup, Worker};
use super::{Placement, PoolId, Tables};
use crate::error::{Error, ErrorKind, Result};
use crate::head::effect::{Effect, Effects, Reason};
use crate::id::{CallId, PeerId};

/// The workers that could not reach a task's inputs.
pub(super) struct Refusal {
    /// Sorted, so that tasks with the same troubles share a lane.
    workers: Vec<PeerId>,
    cause: Error,
}

/// The workers of a pool that have died in their setup since one last passed it.
#[derive(Default)]
pub(super) struct SetupDeaths {
    count: u32,
    last: Option<Error>,
    /// Since when the pool has had unfit workers only.
    unfit_since: Option<Duration>,
}

impl SetupDeaths {
    pub(super) fn record(&mut self, how: &str) {
        self.count += 1;
        let text = format!("setup failed: {how}, before its setup functions had passed");
        self.last = Some(Error::new(ErrorKind::WorkerDied, text));
    }
}

/// Whether workers that are not here yet can be expected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::head) enum Prospect {
    /// A cluster's workers may join at any time.
    Unknown,
    Forking,
    Nobody,
}

impl Worker {
    /// Why it does not run tasks as it should.
    pub(in crate::head) fn problem(&self) -> Option<&Error> {
        self.setup_failure().or(self.fetch_problem.as_ref())
    }

    pub(super) fn setup_failure(&self) -> Option<&Error> {
        match &self.setup {
            Setup::Failed(cause) => Some(cause),
            Setup::Running | Setup::Passed => None,
        }
    }
}

impl Placement {
    pub(in crate::head) fn setup_ended(&mut self, id: PeerId, outcome: Result<()>) {
        let worker = self.worker_mut(id);
        let pool = worker.pool();
        match outcome {
            Ok(()) => {
                worker.setup = Setup::Passed;
                self.pool_mut(pool).setup_deaths = SetupDeaths::default();
            }
            Err(cause) => worker.setup = Setup::Failed(cause),
        }
    }

    /// A process of local mode, which has one pool, has ended before it joined.
    pub(in crate::head) fn start_failed(&mut self, why: &str) {
        for pool in self.pools.values_mut() {
            let text = format!("workers cannot start: {why}");
            pool.setup_deaths.count += 1;
            pool.setup_deaths.last = Some(Error::new(ErrorKind::WorkerDied, text));
        }
    }

    /// Adds what the supervisor knows to the death that has just been recorded.
    pub(in crate::head) fn explain_setup_death(&mut self, why: &str) {
        for pool in self.pools.values_mut() {
            if let Some(last) = &mut pool.setup_deaths.last {
                *last = Error::new(last.kind(), format!("{last}: {why}"));
            }
        }
    }

    pub(in crate::head) fn fetched(&mut self, worker: PeerId) {
        self.worker_mut(worker).fetch_problem = None;
    }

    /// `worker` cannot reach an input of the unfinished `call`.
    pub(in crate::head) fn refuse(&mut self, worker: PeerId, call: CallId, cause: Error) {
        self.worker_mut(worker).fetch_problem = Some(cause.clone());
        let mut workers = self
            .refusals
            .remove(&call)
            .map_or_default(|earlier| earlier.workers);
        workers.push(worker);
        workers.sort_unstable();
        self.refusals.insert(call, Refusal { workers, cause });
    }

    #[inline]
    pub(super) fn refused_by(&self, call: CallId) -> Option<Box<[PeerId]>> {
        if self.refusals.is_empty() {
            return None;
        }
        Some(self.refusals.get(&call)?.workers[..].into())
    }

    #[inline]
    pub(in crate::head) fn call_ended(&mut self, call: CallId) {
        if !self.refusals.is_empty() {
            self.refusals.remove(&call);
        }
    }

    /// The cause, if workers keep dying in their setup.
    pub(super) fn crash_loop(&self, pool: PoolId) -> Option<&Error> {
        let deaths = &self.pools[&pool].setup_deaths;
        deaths
            .last
            .as_ref()
            .filter(|_| deaths.count >= self.limits.setup_deaths)
    }

    /// Why a pool has no worker that is or will be fit, if a setup is the cause.
    pub(super) fn unfitness(&self, pool: PoolId, prospect: Prospect) -> Option<&Error> {
        let workers = || self.workers_of(pool);
        if workers().any(Worker::is_available) {
            return None;
        }
        let has_hope = prospect == Prospect::Forking || workers().any(Worker::is_candidate);
        let failure = workers()
            .find_map(Worker::setup_failure)
            .filter(|_| !has_hope);
        self.crash_loop(pool).or(failure)
    }

    /// Fails the work that no worker of the pool can run.
    pub(in crate::head) fn reject_hopeless(
        &mut self,
        pool: PoolId,
        prospect: Prospect,
        now: Duration,
        tables: Tables<'_>,
        effects: &mut Effects,
    ) {
        if !self.refusals.is_empty() {
            self.reject_refused(pool, tables, effects);
        }
        let cause = self.unfitness(pool, prospect).cloned();
        let patience = if prospect == Prospect::Unknown {
            self.limits.no_worker_patience
        } else {
            Duration::ZERO
        };
        let unfit_since = &mut self.pool_mut(pool).setup_deaths.unfit_since;
        let Some(cause) = cause else {
            *unfit_since = None;
            return;
        };
        let due = *unfit_since.get_or_insert(now) + patience;
        if now < due {
            effects.wake_at(due);
            return;
        }
        for job in self.jobs_of(pool).to_vec() {
            for call in self.queue_mut(job).ready.take_all(|_| true, tables) {
                effects.push(Effect::Abort(call, Reason::Own(cause.clone())));
            }
        }
        for (actor, _) in self.pools[&pool].unplaced.iter() {
            let why = Error::new(
                ErrorKind::ActorDied,
                format!("actor failed to start: {cause}"),
            );
            effects.push(Effect::EndActor(actor, why));
        }
    }

    fn reject_refused(&mut self, pool: PoolId, tables: Tables<'_>, effects: &mut Effects) {
        let candidates = self.workers_of(pool).filter(|worker| worker.is_candidate());
        let candidates: Vec<_> = candidates.map(Worker::id).collect();
        let is_hopeless = |lane: &Lane| {
            !candidates.is_empty() && candidates.iter().all(|&worker| lane.is_refused_by(worker))
        };
        for job in self.jobs_of(pool).to_vec() {
            for call in self.queue_mut(job).ready.take_all(is_hopeless, tables) {
                let cause = self.refusals[&call].cause.clone();
                effects.push(Effect::Abort(call, Reason::Input(cause)));
            }
        }
    }
}
