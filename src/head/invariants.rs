//! What must hold across the head's tables between any two events, and in the end.

use super::Head;
use super::route::tables;
use crate::id::{ActorId, CallId, PeerId, SnapshotId};

impl Head {
    pub(crate) fn check(&self) {
        assert!(!self.effects.has_any(), "effects were left unrouted");
        let mut pinned = Vec::new();
        for (_, call) in self.calls.iter() {
            pinned.extend_from_slice(&call.spec().inputs);
        }
        for (id, actor) in self.actors.iter() {
            pinned.extend(actor.pinned());
            assert!(
                actor
                    .worker()
                    .is_none_or(|worker| self.actor_hosted_by(worker) == Some(id))
            );
        }
        for worker in self.placement.workers() {
            let actor = worker
                .actor()
                .map(|actor| self.actors.get(actor).expect("a living actor"));
            assert!(actor.is_none_or(|actor| actor.worker() == Some(worker.id())));
        }
        self.objects.check(
            &pinned,
            |call| self.calls.contains(call),
            |peer| self.members.contains(peer),
        );
        self.calls.check(&self.objects);
        self.placement.check(tables!(self));
    }

    pub(crate) fn is_unfinished(&self, call: CallId) -> bool {
        self.calls.contains(call)
    }

    pub(crate) fn actor_hosted_by(&self, worker: PeerId) -> Option<ActorId> {
        self.placement.worker(worker)?.actor()
    }

    pub(crate) fn unplaced_actors(&self) -> usize {
        self.placement.unplaced_actors()
    }

    pub(crate) fn means_to_delete(&self, checkpoint: SnapshotId) -> bool {
        self.checkpoints
            .undeleted()
            .any(|other| other == checkpoint)
    }

    /// Names a table that is not empty, though every driver has left.
    pub(crate) fn leftover(&self) -> Option<&'static str> {
        let tables = [
            ("jobs", self.jobs.ids().next().is_none()),
            ("calls", self.calls.is_empty()),
            ("objects", self.objects.len() == 0),
            ("moves", self.moves.is_empty()),
            ("probes", self.probes.is_empty()),
            ("backlogs", self.backlogs.is_empty()),
            ("demand", self.demand.is_empty()),
            ("placement", self.placement.is_at_rest()),
            ("actors", self.actors.has_no_records()),
            ("checkpoints", self.checkpoints.undeleted().next().is_none()),
        ];
        tables
            .into_iter()
            .find_map(|(name, is_empty)| (!is_empty).then_some(name))
    }
}
