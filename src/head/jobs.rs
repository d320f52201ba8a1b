//! Jobs: which program each runs, and who drives it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::effect::Effects;
use super::placement::PoolId;
use super::settings::Limits;
use crate::id::{JobId, PeerId};
use crate::protocol::{Build, FromHead, Pid};

pub(super) struct Jobs {
    jobs: BTreeMap<JobId, Job>,
    limits: Limits,
    next_sweep: Duration,
}

pub(super) struct Job {
    build: Rc<Build>,
    pool: PoolId,
    /// `None` once it has left. The job lasts until its calls and actors have ended.
    driver: Option<Driver>,
    hint: Hint,
}

pub(super) struct Driver {
    pub(super) peer: PeerId,
    pub(super) node: String,
    pub(super) pid: Pid,
}

/// A driver is told once that its work has no worker.
#[derive(Clone, Copy)]
enum Hint {
    Unneeded,
    StarvedSince(Duration),
    Given,
}

impl Job {
    pub(super) fn build(&self) -> &Build {
        &self.build
    }

    pub(super) fn pool(&self) -> PoolId {
        self.pool
    }

    pub(super) fn driver(&self) -> Option<&Driver> {
        self.driver.as_ref()
    }
}

impl Jobs {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            jobs: BTreeMap::new(),
            limits,
            next_sweep: Duration::ZERO,
        }
    }

    pub(super) fn start(&mut self, id: JobId, build: Rc<Build>, driver: Driver) {
        let job = Job {
            pool: PoolId::of(&build),
            build,
            driver: Some(driver),
            hint: Hint::Unneeded,
        };
        self.jobs.insert(id, job);
    }

    pub(super) fn driver_left(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.driver = None;
        }
    }

    pub(super) fn remove(&mut self, id: JobId) {
        self.jobs.remove(&id);
    }

    pub(super) fn driver_of(&self, id: JobId) -> Option<PeerId> {
        Some(self.jobs.get(&id)?.driver.as_ref()?.peer)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    /// Tells each driver whose work has long had no worker what `starvation` says about that.
    pub(super) fn hint(
        &mut self,
        now: Duration,
        starvation: impl Fn(JobId) -> Option<String>,
        effects: &mut Effects,
    ) {
        let patience = self.limits.no_worker_patience;
        if now >= self.next_sweep {
            self.next_sweep = now + patience / 10;
            for (&id, job) in &mut self.jobs {
                let Some(driver) = &job.driver else { continue };
                job.hint = match (job.hint, starvation(id)) {
                    (Hint::Given, _) => Hint::Given,
                    (_, None) => Hint::Unneeded,
                    (Hint::Unneeded, Some(_)) => Hint::StarvedSince(now),
                    (Hint::StarvedSince(since), Some(_)) if now < since + patience => job.hint,
                    (Hint::StarvedSince(_), Some(why)) => {
                        effects.send(driver.peer, FromHead::Notice(why));
                        Hint::Given
                    }
                };
            }
        }
        effects.wake_at(self.next_sweep);
    }
}

impl std::ops::Index<JobId> for Jobs {
    type Output = Job;

    #[track_caller]
    fn index(&self, id: JobId) -> &Job {
        &self.jobs[&id]
    }
}
