//! What the hosted actor has been sent and has not started, in the order that it must answer.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::Instructions;
use crate::id::CallId;
use crate::protocol::{NotRun, Run, Save};

/// One actor's time on this worker. Its thread may outlast it, and see another begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StayId(u64);

pub(crate) enum Step {
    Call(Run),
    Save(Save),
}

/// What an actor's thread is told.
pub(crate) enum Next {
    Step(Step),
    End,
}

enum Entry {
    Step(Step),
    /// A call that must be answered in its turn, without being run.
    Abandoned(CallId),
}

#[derive(Default)]
pub(super) struct Mailbox {
    latest: StayId,
    /// `None` unless the latest stay lasts.
    entries: Option<VecDeque<Entry>>,
}

impl Mailbox {
    pub(super) fn is_open(&self) -> bool {
        self.entries.is_some()
    }

    pub(super) fn is_open_for(&self, stay: StayId) -> bool {
        self.is_open() && stay == self.latest
    }

    pub(super) fn has_step(&self, stay: StayId) -> bool {
        !self.is_open_for(stay)
            || self
                .entries
                .as_ref()
                .is_some_and(|entries| !entries.is_empty())
    }

    pub(super) fn open(&mut self) -> StayId {
        assert!(
            self.entries.replace(VecDeque::new()).is_none(),
            "a worker hosts one actor"
        );
        self.latest.0 += 1;
        self.latest
    }

    pub(super) fn close(&mut self) {
        self.entries = None;
    }

    /// The head may send more before it hears that the stay is over. That is dropped.
    #[inline]
    pub(super) fn push(&mut self, step: Step) {
        if let Some(entries) = &mut self.entries {
            entries.push_back(Entry::Step(step));
        }
    }

    pub(super) fn skip(&mut self, calls: &FxHashSet<CallId>) {
        for entry in self.entries.iter_mut().flatten() {
            if let Entry::Step(Step::Call(run)) = entry
                && calls.contains(&run.id)
            {
                *entry = Entry::Abandoned(run.id);
            }
        }
    }

    #[inline]
    pub(super) fn pop(&mut self, stay: StayId, instructions: &mut Instructions) -> Option<Next> {
        let Some(entries) = self.entries.as_mut().filter(|_| stay == self.latest) else {
            return Some(Next::End);
        };
        loop {
            match entries.pop_front()? {
                Entry::Step(step) => return Some(Next::Step(step)),
                Entry::Abandoned(call) => instructions.not_run(call, NotRun::Abandoned),
            }
        }
    }
}
