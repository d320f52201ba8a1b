//! Counts of calls, for status and metrics.

use super::{Call, State};
use crate::protocol::Target;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::head) struct Progress {
    /// These three count tasks and methods.
    pub(in crate::head) submitted: u64,
    pub(in crate::head) done: u64,
    pub(in crate::head) failed: u64,
    /// These two count the tasks in those states.
    pub(in crate::head) waiting: u64,
    pub(in crate::head) ready: u64,
    /// The inline arguments of unfinished calls.
    pub(in crate::head) queued_bytes: u64,
}

impl Progress {
    pub(in crate::head) fn unfinished(&self) -> u64 {
        self.submitted - self.done - self.failed
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            submitted: self.submitted + other.submitted,
            done: self.done + other.done,
            failed: self.failed + other.failed,
            waiting: self.waiting + other.waiting,
            ready: self.ready + other.ready,
            queued_bytes: self.queued_bytes + other.queued_bytes,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, call: &Call) {
        self.submitted += u64::from(call.spec.target.is_work());
        self.enter(call);
    }

    #[inline]
    pub(super) fn count_end(&mut self, call: &Call, has_succeeded: bool) {
        let count = if has_succeeded {
            &mut self.done
        } else {
            &mut self.failed
        };
        *count += u64::from(call.spec.target.is_work());
    }

    /// Counts `call` in its present state.
    #[inline]
    pub(super) fn enter(&mut self, call: &Call) {
        self.queued_bytes += call.spec.arguments.len() as u64;
        if let Some(count) = self.count_of_state(call) {
            *count += 1;
        }
    }

    #[inline]
    pub(super) fn leave(&mut self, call: &Call) {
        self.queued_bytes -= call.spec.arguments.len() as u64;
        if let Some(count) = self.count_of_state(call) {
            *count -= 1;
        }
    }

    #[inline]
    fn count_of_state(&mut self, call: &Call) -> Option<&mut u64> {
        match (call.spec.target, call.state) {
            (Target::Task(_), State::Waiting { .. }) => Some(&mut self.waiting),
            (Target::Task(_), State::Ready) => Some(&mut self.ready),
            _ => None,
        }
    }
}
