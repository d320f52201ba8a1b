//! In local mode, how many worker processes there should be. The supervisor forks and kills them.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::effect::Effects;
use super::placement::Census;
use crate::error::{Error, Result};
use crate::id::PeerId;
use crate::protocol::{Pid, SupervisorOrder};

/// The least time between two attempts, while workers keep failing to start.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Provisioner {
    supervisor: Option<PeerId>,
    task_workers: usize,
    /// Processes that have been asked for, and have neither joined nor ended.
    forking: usize,
    joined: FxHashSet<Pid>,
    /// Processes that ended without having joined. A hello of theirs may yet be read.
    ended_early: FxHashSet<Pid>,
    /// When the next attempt may be made, while workers keep failing to start.
    retry_at: Duration,
}

impl Provisioner {
    /// The supervisor forks the first workers unasked.
    pub(super) fn new(task_workers: usize) -> Self {
        Self {
            supervisor: None,
            task_workers,
            forking: task_workers,
            joined: FxHashSet::default(),
            ended_early: FxHashSet::default(),
            retry_at: Duration::ZERO,
        }
    }

    pub(super) fn set_supervisor(&mut self, supervisor: PeerId) {
        self.supervisor = Some(supervisor);
    }

    pub(super) fn is_forking(&self) -> bool {
        self.forking > 0
    }

    /// Refuses a worker whose end has been reported, or the head would await it until the keepalive.
    pub(super) fn admit(&mut self, pid: Pid) -> Result<()> {
        if self.ended_early.remove(&pid) {
            return Err(Error::io(
                "the head",
                "it was told that this process has ended",
            ));
        }
        self.joined.insert(pid);
        self.forking = self.forking.saturating_sub(1);
        Ok(())
    }

    /// Returns whether it had joined.
    pub(super) fn exited(&mut self, pid: Pid) -> bool {
        let had_joined = self.joined.remove(&pid);
        if !had_joined {
            self.ended_early.insert(pid);
            self.forking = self.forking.saturating_sub(1);
        }
        had_joined
    }

    /// Returns whether there is a supervisor to do it.
    pub(super) fn kill(&self, pid: Pid, effects: &mut Effects) -> bool {
        if let Some(supervisor) = self.supervisor {
            effects.send(supervisor, SupervisorOrder::Kill(pid));
        }
        self.supervisor.is_some()
    }

    /// Whether a task that may crash its worker can have a spare one, away from waiting tasks.
    pub(super) fn has_room_for_spare(&self, census: &Census, actors: usize) -> bool {
        census.serving <= self.task_workers + actors
    }

    /// Keeps one worker for each actor, beside those for tasks. Returns whether there are too many.
    pub(super) fn provide(
        &mut self,
        census: &Census,
        actors: usize,
        has_work: bool,
        now: Duration,
        effects: &mut Effects,
    ) -> bool {
        let Some(supervisor) = self.supervisor else {
            return false;
        };
        // An unfit worker is not replaced, because its replacement would most likely fail too.
        let have = census.serving + census.starting + census.unfit;
        let want = self.task_workers + actors + usize::from(census.wants_spare);
        // Tasks may have taken the worker that was meant for an actor, and be waiting for that actor.
        let hosts = if census.has_failed_setup {
            0
        } else {
            census.unplaced_actors
        };
        while have + self.forking < want || self.forking + census.starting < hosts {
            if census.is_crash_looping && !(has_work && self.may_retry(census, now, effects)) {
                break;
            }
            self.forking += 1;
            effects.send(supervisor, SupervisorOrder::Fork);
        }
        let is_settled =
            census.starting == 0 && census.unplaced_actors == 0 && !census.has_suspects;
        is_settled && census.serving > want
    }

    /// The cause may pass, so work that wants a worker leads to one more attempt at a time.
    fn may_retry(&mut self, census: &Census, now: Duration, effects: &mut Effects) -> bool {
        if self.forking + census.starting > 0 {
            return false;
        }
        if now < self.retry_at {
            effects.wake_at(self.retry_at);
            return false;
        }
        self.retry_at = now + RETRY_PAUSE;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_whose_end_overtakes_its_hello_is_not_let_in() {
        let mut provisioner = Provisioner::new(2);
        provisioner.exited(Pid(7));
        assert!(provisioner.admit(Pid(7)).is_err());
        assert_eq!(provisioner.forking, 1);
        // Its number may be used again.
        assert!(provisioner.admit(Pid(7)).is_ok());
    }

    #[test]
    fn workers_that_cannot_start_are_forked_only_for_work_and_after_a_pause() {
        let mut provisioner = Provisioner::new(2);
        provisioner.set_supervisor(PeerId::from_number(1));
        provisioner.exited(Pid(1));
        provisioner.exited(Pid(2));
        let census = Census {
            has_failed_setup: true,
            is_crash_looping: true,
            ..Census::default()
        };
        let mut forks = |has_work, now| {
            provisioner.provide(&census, 0, has_work, now, &mut Effects::default());
            std::mem::take(&mut provisioner.forking)
        };
        assert_eq!(forks(false, Duration::ZERO), 0);
        assert_eq!(forks(true, Duration::ZERO), 1);
        assert_eq!(forks(true, RETRY_PAUSE / 2), 0);
        assert_eq!(forks(false, RETRY_PAUSE), 0);
        assert_eq!(forks(true, RETRY_PAUSE), 1);
    }
}
