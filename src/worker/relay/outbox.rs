//! What waits for the next write to the head, cut to each job's rate.

use std::time::{Duration, Instant};

use crate::id::JobId;
use crate::output::{BURST_BYTES, BYTES_PER_SECOND};
use crate::protocol::{Omission, Printed};

/// While calls run, a driver hears this often how much was left out.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Outbox {
    queue: Vec<(JobId, Printed)>,
    /// Only those that are not full.
    allowances: Vec<Allowance>,
    omitted: Vec<Omitted>,
}

/// A token bucket, for one job's text or for its records.
struct Allowance {
    job: JobId,
    excess: Omission,
    full_at: Instant,
}

struct Omitted {
    job: JobId,
    why: Omission,
    count: u64,
    since: Instant,
}

fn time_for(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND as f64)
}

impl Outbox {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues `printed` if the job's rate allows, and else counts it as `excess`.
    pub(super) fn push(&mut self, job: JobId, printed: Printed, excess: Omission) {
        let now = Instant::now();
        let allowances = &mut self.allowances;
        allowances.retain(|allowance| allowance.full_at > now);
        let position = allowances
            .iter()
            .position(|it| (it.job, it.excess) == (job, excess));
        let allowance = match position {
            Some(position) => &mut allowances[position],
            None => allowances.push_mut(Allowance {
                job,
                excess,
                full_at: now,
            }),
        };
        let full_at = allowance.full_at + time_for(printed.bytes());
        if full_at <= now + time_for(BURST_BYTES) {
            allowance.full_at = full_at;
            self.queue.push((job, printed));
        } else {
            self.omit(job, printed.lines(), excess);
        }
    }

    pub(super) fn omit(&mut self, job: JobId, count: u64, why: Omission) {
        let mut known = self.omitted.iter_mut();
        match known.find(|it| (it.job, it.why) == (job, why)) {
            Some(omitted) => omitted.count += count,
            None => self.omitted.push(Omitted {
                job,
                why,
                count,
                since: Instant::now(),
            }),
        }
    }

    /// Everything that is due. The count of a job that is not `is_running` is due at once.
    #[inline]
    pub(super) fn take(&mut self, is_running: impl Fn(JobId) -> bool) -> Vec<(JobId, Printed)> {
        let is_due = |it: &mut Omitted| !is_running(it.job) || it.since.elapsed() >= COUNT_INTERVAL;
        for it in self.omitted.extract_if(.., is_due) {
            self.queue
                .push((it.job, Printed::Omitted(it.count, it.why)));
        }
        std::mem::take(&mut self.queue)
    }
}
