//! In local mode, how many worker processes there should be. The supervisor forks and kills them.

use rustc_hash::FxHashSet;

use super::workers::{Departure, Phase};
use super::{Head, Known};
use crate::error::{Error, Result};
use crate::id::Origin;
use crate::protocol::{Dismissal, Pid, SupervisorOrder};

/// Each takes a process.
pub(super) const MAX_LOCAL_ACTORS: usize = 256;

pub(super) struct Fleet {
    pub(super) supervisor: Option<Origin>,
    task_workers: usize,
    /// Processes that have been asked for, and have neither joined nor ended.
    forking: usize,
    joined: FxHashSet<Pid>,
    /// Processes that ended without having joined. A hello of theirs may yet be read.
    stillborn: FxHashSet<Pid>,
}

impl Fleet {
    /// The supervisor forks the first workers unasked.
    pub(super) fn new(task_workers: usize) -> Self {
        let (supervisor, joined, stillborn) = Default::default();
        Self {
            supervisor,
            task_workers,
            forking: task_workers,
            joined,
            stillborn,
        }
    }

    /// A worker whose end has been reported would be awaited until the keepalive.
    pub(super) fn admit(&mut self, pid: Pid) -> Result<()> {
        if self.stillborn.remove(&pid) {
            return Err(Error::io(
                "the head",
                "it was told that this process has ended",
            ));
        }
        self.joined.insert(pid);
        self.forking = self.forking.saturating_sub(1);
        Ok(())
    }

    fn exited(&mut self, pid: Pid) {
        if !self.joined.remove(&pid) {
            self.stillborn.insert(pid);
            self.forking = self.forking.saturating_sub(1);
        }
    }
}

impl Head {
    /// Keeps one worker for each actor, beside those for tasks.
    pub(super) fn tend_fleet(&mut self) {
        let Some(Fleet {
            supervisor: Some(supervisor),
            task_workers,
            forking,
            ..
        }) = &mut self.fleet
        else {
            return;
        };
        let serving = self
            .workers
            .iter()
            .filter(|(_, worker)| worker.phase == Phase::Serving);
        let (have, want) = (serving.clone().count(), *task_workers + self.actors.len());
        // Tasks may have taken the worker that was meant for an actor, and be waiting for that actor.
        let homeless: usize = self
            .crews
            .values()
            .map(|crew| crew.homeless_actors.len())
            .sum();
        while have + *forking < want || *forking < homeless {
            *forking += 1;
            self.outbox.send(*supervisor, SupervisorOrder::Fork);
        }
        if have > want {
            let idle =
                serving.filter(|(_, worker)| worker.actor.is_none() && worker.assigned.len() == 0);
            if let Some((&spare, _)) = idle.min_by_key(|(_, worker)| worker.held_bytes) {
                self.begin_drain(spare, Dismissal::Stop);
                self.next_review = Some(self.now);
            }
        }
    }

    /// Returns whether `peer` is a local worker.
    pub(super) fn kill_process_of(&mut self, peer: Origin) -> bool {
        let supervisor = self.fleet.as_ref().and_then(|fleet| fleet.supervisor);
        let (Some(supervisor), Some(worker)) = (supervisor, self.workers.get(&peer)) else {
            return false;
        };
        self.outbox
            .send(supervisor, SupervisorOrder::Kill(worker.pid));
        true
    }

    /// A local worker's link has closed. Its tasks' errors should name the signal, which only the
    /// supervisor knows. Returns whether its removal waits for that.
    pub(super) fn await_exit_of(&mut self, peer: Origin) -> bool {
        let is_unexpected = self
            .workers
            .get(&peer)
            .is_some_and(|worker| worker.phase != Phase::Leaving);
        let waits = is_unexpected && self.kill_process_of(peer);
        if waits {
            self.workers.at(peer).phase = Phase::Leaving;
        }
        waits
    }

    pub(super) fn process_exited(&mut self, pid: Pid, signal: Option<i32>) {
        let Some(fleet) = &mut self.fleet else { return };
        fleet.exited(pid);
        if let Some((&origin, _)) = self.workers.iter().find(|(_, worker)| worker.pid == pid) {
            self.remove_peer(origin, Departure::Died { signal });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_whose_end_overtakes_its_hello_is_not_let_in() {
        let mut fleet = Fleet::new(2);
        fleet.exited(Pid(7));
        assert!(fleet.admit(Pid(7)).is_err());
        assert_eq!(fleet.forking, 1);
        // Its number may be used again.
        assert!(fleet.admit(Pid(7)).is_ok());
    }
}
