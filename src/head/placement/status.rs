//! What the placement can say about its workers, and about why work waits.

use std::rc::Rc;

use super::worker::{Setup, Worker};
use super::{Placement, PoolId, Prospect, Tables};
use crate::head::calls::Suspicion;
use crate::id::JobId;
use crate::protocol::Build;
use crate::util::counted;

/// What local mode has, and what it lacks.
#[derive(Default)]
pub(in crate::head) struct Census {
    pub(in crate::head) serving: usize,
    pub(in crate::head) starting: usize,
    pub(in crate::head) unfit: usize,
    pub(in crate::head) unplaced_actors: usize,
    pub(in crate::head) has_failed_setup: bool,
    pub(in crate::head) is_crash_looping: bool,
    /// A task that may crash its worker is ready.
    pub(in crate::head) has_suspects: bool,
    /// Such a task would take waiting tasks with it.
    pub(in crate::head) wants_spare: bool,
}

impl Placement {
    pub(in crate::head) fn census(&self, tables: Tables<'_>) -> Census {
        let mut census = Census::default();
        for (&id, pool) in &self.pools {
            let mut has_waiters = false;
            for worker in self.workers_of(id).filter(|worker| worker.is_serving()) {
                match worker.setup {
                    Setup::Passed => census.serving += 1,
                    Setup::Running => census.starting += 1,
                    Setup::Failed(_) => census.unfit += 1,
                }
                has_waiters |= worker.waiting() > 0;
            }
            census.unplaced_actors += pool.unplaced.len();
            census.is_crash_looping |= self.crash_loop(id).is_some();
            census.has_failed_setup |= census.unfit > 0 || census.is_crash_looping;
            census.has_suspects |= self
                .retry_lanes(id, tables)
                .any(|lane| lane.suspicion != Suspicion::None);
            census.wants_spare |= census.has_suspects && has_waiters && !census.has_failed_setup;
        }
        census
    }

    pub(in crate::head) fn build(&self, pool: PoolId) -> &Rc<Build> {
        &self.pools[&pool].build
    }

    pub(in crate::head) fn unplaced_actors(&self) -> usize {
        self.pools.values().map(|pool| pool.unplaced.len()).sum()
    }

    /// How many of a job's tasks are on workers that have no slot for them. Where jobs share a
    /// worker this is an upper bound, because only the worker knows which tasks have started.
    pub(in crate::head) fn sent_ahead(&self, job: JobId) -> usize {
        let backed_up = self
            .workers_of(self.queues[&job].pool)
            .filter(|worker| worker.queued() > 0);
        let count = |worker: &Worker| {
            worker
                .attempts()
                .filter(|(_, attempt)| attempt.job == job)
                .take(worker.queued())
                .count()
        };
        backed_up.map(count).sum()
    }

    /// Why no worker can take a job's `ready` tasks or its actors, if that is so.
    pub(in crate::head) fn starvation(&self, job: JobId, ready: u64) -> Option<String> {
        let id = self.queues[&job].pool;
        let pool = &self.pools[&id];
        let workers = || self.workers_of(id);
        let available = || workers().filter(|worker| worker.is_available());
        let actors = pool
            .unplaced
            .iter()
            .filter(|&(actor, owner)| {
                owner == job && !available().any(|worker| worker.may_host(actor))
            })
            .count();
        let work = match (ready, actors) {
            (1.., _) if available().next().is_none() => counted(ready, "task"),
            (_, 1..) => counted(actors, "actor"),
            _ => return None,
        };
        let strangers = self.workers.len() - pool.workers.len();
        let why = if let Some(cause) = self.unfitness(id, Prospect::Unknown) {
            format!("no worker of this build is fit: {cause}")
        } else if available().next().is_some() {
            "the only free worker must first be rid of a stuck method; start another".into()
        } else if workers().any(Worker::is_candidate) {
            "the setup functions are still running".into()
        } else if workers().any(Worker::is_staying) {
            "every worker of this build hosts an actor; start another".into()
        } else if !pool.workers.is_empty() {
            "every worker of this build is draining; start another".into()
        } else if strangers > 0 {
            let strangers = counted(strangers, "worker");
            let build = &pool.build;
            format!(
                "the head has {strangers} of another build, and none of {build}; start one from this binary"
            )
        } else {
            "the head has no worker; start this binary with DISTA_ROLE=worker and DISTA_HEAD".into()
        };
        Some(format!("{work} waiting for a worker: {why}"))
    }
}
