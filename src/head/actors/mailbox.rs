//! Calls that cannot enter an actor's log yet.
//!
//! A call waits here for its inputs, and its caller's later calls wait behind it. Other callers are
//! not held up.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::log::Log;
use crate::head::calls::Spec;
use crate::head::effect::Effects;
use crate::id::{CallId, Namespace};

/// Whose calls keep their order: a driver's, an actor's, or one task's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::head) struct Caller {
    pub(in crate::head) namespace: Namespace,
    pub(in crate::head) task: Option<CallId>,
}

#[derive(Default)]
pub(super) struct Mailbox {
    lanes: BTreeMap<Caller, VecDeque<CallId>>,
    queued: FxHashMap<CallId, Queued>,
}

struct Queued {
    caller: Caller,
    spec: Spec,
    /// The call before it in its lane, when it came.
    previous: Option<CallId>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    LacksInputs,
    Ready,
    Withdrawn,
}

impl Mailbox {
    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    #[inline]
    pub(super) fn has_calls_of(&self, caller: Caller) -> bool {
        self.lanes.contains_key(&caller)
    }

    pub(super) fn calls(&self) -> impl Iterator<Item = CallId> {
        self.lanes.values().flatten().copied()
    }

    /// The call that holds up each lane.
    pub(super) fn first_calls(&self) -> impl Iterator<Item = CallId> {
        self.lanes.values().map(|lane| lane[0])
    }

    /// The nearest call that `call` waits behind.
    pub(super) fn call_before(&self, call: CallId) -> Option<CallId> {
        let mut previous = self.queued.get(&call)?.previous?;
        loop {
            let queued = self.queued.get(&previous)?;
            if queued.state != State::Withdrawn {
                return Some(previous);
            }
            previous = queued.previous?;
        }
    }

    pub(super) fn push(&mut self, id: CallId, caller: Caller, spec: Spec) {
        let lane = self.lanes.entry(caller).or_default();
        let previous = lane.back().copied();
        lane.push_back(id);
        self.queued.insert(
            id,
            Queued {
                caller,
                spec,
                previous,
                state: State::LacksInputs,
            },
        );
    }

    pub(super) fn mark_ready(&mut self, id: CallId, log: &mut Log, effects: &mut Effects) {
        self.set_state(id, State::Ready, log, effects);
    }

    /// Returns whether the call was here.
    pub(super) fn withdraw(&mut self, id: CallId, log: &mut Log, effects: &mut Effects) -> bool {
        self.set_state(id, State::Withdrawn, log, effects)
    }

    /// Then moves to `log` whatever no longer has to wait.
    fn set_state(
        &mut self,
        id: CallId,
        state: State,
        log: &mut Log,
        effects: &mut Effects,
    ) -> bool {
        let Some(queued) = self.queued.get_mut(&id) else {
            return false;
        };
        queued.state = state;
        let caller = queued.caller;
        let lane = self
            .lanes
            .get_mut(&caller)
            .expect("a queued call has a lane");
        while let Some(id) = lane.pop_front_if(|id| self.queued[id].state != State::LacksInputs) {
            let queued = self.queued.remove(&id).expect("it was in a lane");
            if queued.state == State::Ready {
                log.push(id, queued.spec);
            } else {
                effects.unpin(queued.spec.inputs);
            }
        }
        if lane.is_empty() {
            self.lanes.remove(&caller);
        }
        true
    }

    pub(super) fn clear(&mut self, effects: &mut Effects) {
        for id in std::mem::take(&mut self.lanes).into_values().flatten() {
            effects.unpin(
                self.queued
                    .remove(&id)
                    .expect("it was in a lane")
                    .spec
                    .inputs,
            );
        }
    }

    #[cfg(test)]
    pub(super) fn pins(&self) -> impl Iterator<Item = &crate::head::objects::Pins> {
        self.queued.values().map(|queued| &queued.spec.inputs)
    }
}
