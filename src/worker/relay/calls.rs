//! Which calls are running, and so whose driver gets what the process prints.

use log::Level;
use rustc_hash::FxHashMap;

use crate::id::{CallId, JobId};

#[derive(Clone, Copy)]
pub(in crate::worker) struct Call {
    pub(in crate::worker) id: CallId,
    pub(in crate::worker) job: JobId,
    pub(in crate::worker) name: &'static str,
    pub(in crate::worker) log_level: Level,
}

/// Whose the text in the pipes is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Audience {
    /// No call has run yet.
    #[default]
    Nobody,
    /// The job whose calls are running, or ran last.
    Job(JobId),
    /// A pipe does not say which thread wrote to it.
    Several,
}

#[derive(Default)]
pub(super) struct Calls {
    pub(super) running: Vec<Call>,
    pub(super) waiting: FxHashMap<CallId, Call>,
    pub(super) audience: Audience,
}

impl Calls {
    #[inline]
    pub(super) fn stop_running(&mut self, id: CallId) -> Option<Call> {
        let position = self.running.iter().position(|call| call.id == id)?;
        Some(self.running.swap_remove(position))
    }

    /// Who the audience should be, given the calls that are running.
    pub(super) fn next_audience(&self) -> Audience {
        match self.running.split_first() {
            None => self.audience,
            Some((first, rest)) if rest.iter().all(|call| call.job == first.job) => {
                Audience::Job(first.job)
            }
            Some(_) => Audience::Several,
        }
    }

    /// The job and the task of a thread that some task has started, as far as they can be told.
    pub(super) fn guess(&self) -> Option<(JobId, &'static str)> {
        let Audience::Job(job) = self.audience else {
            return None;
        };
        let name = self.running.first().map_or("", |call| call.name);
        let is_sure = self.running.iter().all(|call| call.name == name);
        Some((job, if is_sure { name } else { "" }))
    }
}
