//! Asking for tasks that were sent ahead, and would run sooner elsewhere.

use std::time::Duration;

use super::worker::Backlog;
use super::{Placement, PoolId};
use crate::head::effect::Effects;
use crate::id::PeerId;
use crate::protocol::WorkerOrder;

/// A backlog worth more than this is shared with an idle worker at once.
const SHARED_BACKLOG_NANOS: u64 = 1_000_000;
/// How long a smaller backlog may stand still while another worker idles.
const IDLE_PATIENCE: Duration = Duration::from_millis(2);
/// How much longer than expected a backlog may stand still while the others are busy.
const BUSY_PATIENCE: Duration = Duration::from_millis(20);

impl Placement {
    pub(in crate::head) fn recall(&mut self, pool: PoolId, now: Duration, effects: &mut Effects) {
        let mut takers = 0;
        let mut has_idle = false;
        let mut has_backlog = false;
        for worker in self.workers_of(pool) {
            let takes_tasks = worker.takes_tasks() && worker.reservation.is_none();
            takers += usize::from(takes_tasks);
            has_idle |= takes_tasks
                && worker.has_free_slot()
                && worker.waiting() < self.limits.crowded_waiters;
            has_backlog |= worker.queued() > 0;
        }
        if !has_backlog {
            return;
        }
        for id in &self.pools[&pool].workers {
            let worker = self.workers.get_mut(id).expect("a known worker");
            let must_empty = !worker.is_staying() || worker.reservation.is_some();
            if worker.queued() == 0
                || worker.backlog != Backlog::Flowing
                || takers < 2 && !must_empty
            {
                continue;
            }
            let load = worker.load_per_slot();
            let patience = if has_idle {
                IDLE_PATIENCE
            } else {
                BUSY_PATIENCE + Duration::from_nanos(load) * 2
            };
            let due = worker.progressed_at() + patience;
            if must_empty || now >= due {
                worker.backlog = Backlog::RecallingAll;
                effects.send(*id, WorkerOrder::Recall(u32::MAX));
            } else if has_idle && load > SHARED_BACKLOG_NANOS {
                worker.backlog = Backlog::RecallingSome;
                effects.send(*id, WorkerOrder::Recall(worker.queued().div_ceil(2) as u32));
            } else {
                effects.wake_at(due);
            }
        }
    }

    /// `worker` has answered a recall with `count` tasks.
    pub(in crate::head) fn recall_answered(&mut self, worker: PeerId, count: usize) {
        let worker = self.worker_mut(worker);
        // If nothing could be given back, asking again at once would not help either.
        let is_stalled = worker.backlog == Backlog::RecallingAll || count == 0;
        worker.backlog = if is_stalled {
            Backlog::Stalled
        } else {
            Backlog::Flowing
        };
    }
}
