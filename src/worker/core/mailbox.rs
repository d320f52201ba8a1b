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

enum Letter {
    Step(Step),
    /// A call that must be answered in its turn, without being run.
    Abandoned(CallId),
}

#[derive(Default)]
pub(super) struct Mailbox {
    latest: StayId,
    /// `None` unless the latest stay lasts.
    letters: Option<VecDeque<Letter>>,
}

impl Mailbox {
    pub(super) fn is_open(&self) -> bool {
        self.letters.is_some()
    }

    pub(super) fn is_open_for(&self, stay: StayId) -> bool {
        self.is_open() && stay == self.latest
    }

    pub(super) fn has_step(&self, stay: StayId) -> bool {
        !self.is_open_for(stay)
            || self
                .letters
                .as_ref()
                .is_some_and(|letters| !letters.is_empty())
    }

    pub(super) fn open(&mut self) -> StayId {
        assert!(
            self.letters.replace(VecDeque::new()).is_none(),
            "a worker hosts one actor"
        );
        self.latest.0 += 1;
        self.latest
    }

    pub(super) fn close(&mut self) {
        self.letters = None;
    }

    /// The head may send more before it hears that the stay is over. That is dropped.
    #[inline]
    pub(super) fn push(&mut self, step: Step) {
        if let Some(letters) = &mut self.letters {
            letters.push_back(Letter::Step(step));
        }
    }

    pub(super) fn skip(&mut self, calls: &FxHashSet<CallId>) {
        for letter in self.letters.iter_mut().flatten() {
            if let Letter::Step(Step::Call(run)) = letter
                && calls.contains(&run.id)
            {
                *letter = Letter::Abandoned(run.id);
            }
        }
    }

    #[inline]
    pub(super) fn pop(&mut self, stay: StayId, instructions: &mut Instructions) -> Option<Next> {
        let Some(letters) = self.letters.as_mut().filter(|_| stay == self.latest) else {
            return Some(Next::End);
        };
        loop {
            match letters.pop_front()? {
                Letter::Step(step) => return Some(Next::Step(step)),
                Letter::Abandoned(call) => instructions.not_run(call, NotRun::Abandoned),
            }
        }
    }
}
