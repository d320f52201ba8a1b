//! Checkpoint files that nobody needs any more. Only workers can reach them, so workers delete them.

use std::collections::{BTreeMap, BTreeSet};

use super::effect::Effects;
use super::placement::PoolId;
use crate::id::{PeerId, SnapshotId};
use crate::protocol::WorkerOrder;

#[derive(Default)]
pub(super) struct Checkpoints {
    /// Those that wait for a worker of their build.
    stale: BTreeMap<PoolId, Vec<SnapshotId>>,
    /// Those that a worker has been told to delete. They fall to another if it goes first.
    deleting: BTreeMap<PeerId, BTreeSet<SnapshotId>>,
}

impl Checkpoints {
    pub(super) fn discard(&mut self, pool: PoolId, checkpoint: SnapshotId) {
        self.stale.entry(pool).or_default().push(checkpoint);
    }

    pub(super) fn delete_on(
        &mut self,
        worker: PeerId,
        checkpoint: SnapshotId,
        effects: &mut Effects,
    ) {
        self.deleting.entry(worker).or_default().insert(checkpoint);
        effects.send(worker, WorkerOrder::DeleteCheckpoint(checkpoint));
    }

    /// Hands each pool's stale checkpoints to the worker that `choose` gives for it.
    pub(super) fn delete_stale(
        &mut self,
        choose: impl Fn(PoolId) -> Option<PeerId>,
        effects: &mut Effects,
    ) {
        for (pool, checkpoints) in std::mem::take(&mut self.stale) {
            let Some(worker) = choose(pool) else {
                self.stale.insert(pool, checkpoints);
                continue;
            };
            for checkpoint in checkpoints {
                self.delete_on(worker, checkpoint, effects);
            }
        }
    }

    pub(super) fn deleted(&mut self, worker: PeerId, checkpoint: SnapshotId) {
        if let Some(checkpoints) = self.deleting.get_mut(&worker) {
            checkpoints.remove(&checkpoint);
        }
    }

    pub(super) fn worker_left(&mut self, worker: PeerId, pool: PoolId) {
        for checkpoint in self.deleting.remove(&worker).unwrap_or_default() {
            self.discard(pool, checkpoint);
        }
    }

    #[cfg(test)]
    pub(super) fn undeleted(&self) -> impl Iterator<Item = SnapshotId> {
        self.stale
            .values()
            .flatten()
            .chain(self.deleting.values().flatten())
            .copied()
    }
}
