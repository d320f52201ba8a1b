//! Freeing a slot whose task may be blocked on a lock that a waiting task holds.
//!
//! The waiter's children need a slot, and the blocked task has it. The head sees only that deeper
//! tasks are held up. The worker sees whether the task in their way is doing anything.

use std::time::Duration;

use super::Head;
use crate::protocol::WorkerOrder;

/// How long a worker's slots must have stood still.
const PATIENCE: Duration = Duration::from_secs(1);

impl Head {
    pub(super) fn unblock_slots(&mut self) {
        for (&origin, worker) in &self.workers {
            let is_still = !worker.has_free_slot() && self.now >= worker.progressed_at + PATIENCE;
            if worker.waiter_count == 0 || !is_still {
                continue;
            }
            let active = || {
                worker
                    .assigned
                    .iter()
                    .filter(|(_, task)| task.wait.is_none())
            };
            let jobs = self.crews[&worker.crew]
                .jobs
                .iter()
                .map(|driver| &self.jobs[driver]);
            let ready = jobs.filter_map(|job| Some(job.ready.peek(|_| true)?.0.depth));
            let queued = active()
                .filter(|_| worker.queued() > 0)
                .map(|(_, task)| task.depth);
            let deepest = ready.chain(queued).max().unwrap_or(0);
            for (id, _) in active().filter(|(_, task)| task.depth < deepest) {
                self.outbox.send(origin, WorkerOrder::MakeWay(id));
            }
        }
    }
}
