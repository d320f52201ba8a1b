//! What must hold of the placement between any two events.

use super::{Placement, Tables};
use crate::head::calls::State;

impl Placement {
    pub(in crate::head) fn check(&self, tables: Tables<'_>) {
        for worker in self.workers() {
            worker.check();
            for (id, _) in worker.attempts() {
                let is_here = tables
                    .calls
                    .get(id)
                    .is_none_or(|call| call.state() == State::Sent(worker.id()));
                assert!(is_here, "{id:?} is also elsewhere");
            }
        }
        let queued: Vec<_> = self
            .queues
            .values()
            .flat_map(|queue| queue.ready.tasks(tables))
            .collect();
        for (id, call) in tables.calls.iter() {
            let entries = queued.iter().filter(|&&other| other == id).count();
            assert_eq!(
                entries,
                usize::from(call.is_ready_task()),
                "the queue's entries for {id:?}"
            );
            if let State::Sent(worker) = call.state() {
                assert!(self.workers[&worker].has_attempt(id), "{id:?} is nowhere");
            }
        }
        for (call, worker) in self.abandoned.values().flatten() {
            assert!(self.workers[worker].has_attempt(*call));
        }
    }

    /// Whether it has nothing but workers that are ready for a new job.
    pub(in crate::head) fn is_at_rest(&self) -> bool {
        self.queues.is_empty()
            && self.abandoned.is_empty()
            && self.refusals.is_empty()
            && self.unplaced_actors() == 0
            && self
                .workers()
                .all(|it| it.is_idle() && it.is_serving() && it.reservation.is_none())
    }
}
