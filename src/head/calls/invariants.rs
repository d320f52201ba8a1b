//! What must hold of the calls between any two events.

use super::{Call, Calls, Progress, State};
use crate::head::objects::Objects;
use crate::id::CallId;

impl Calls {
    pub(in crate::head) fn iter(&self) -> impl Iterator<Item = (CallId, &Call)> {
        self.calls.iter()
    }

    pub(in crate::head) fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.jobs.is_empty() && self.families.is_empty()
    }

    pub(in crate::head) fn check(&self, objects: &Objects) {
        for (id, call) in self.iter() {
            let mut results = id.results(call.spec.target.results());
            let is_whole = results.all(|result| objects.maker(result) == Some(id));
            assert!(is_whole, "a result of the unfinished {id:?} has settled");
            let inputs = call.spec.inputs.iter();
            let pending = inputs
                .filter(|&&input| objects.maker(input).is_some())
                .count() as u32;
            match call.state {
                State::Waiting { missing_inputs } => {
                    assert!(
                        missing_inputs == pending && pending > 0,
                        "{id:?} waits for nothing"
                    );
                }
                State::Ready | State::Sent(_) => assert_eq!(pending, 0, "{id:?} lacks inputs"),
            }
        }
        for (&id, job) in &self.jobs {
            let Progress { done, failed, .. } = job.progress;
            let mut counted = Progress {
                submitted: done + failed,
                done,
                failed,
                ..Progress::default()
            };
            for (_, call) in self.iter().filter(|(_, call)| call.spec.job == id) {
                counted.add(call);
            }
            assert_eq!(job.progress, counted);
            assert!(job.nested.iter().all(|&call| self.contains(call)));
        }
    }
}
