//! The bytes that wait for each actor, so that the tasks that feed a slow one can be held back.
//!
//! A *feeder* is a task whose result nobody will read but one call to an actor, directly or through
//! further such tasks. It does not start while that actor is behind, unless someone waits for it.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::calls::{Calls, Spec};
use super::objects::Objects;
use crate::id::{ActorId, CallId};

/// The longest chain of tasks that is recognised as feeding an actor.
const MAX_STAGES: usize = 16;

pub(super) struct Backlogs {
    limit: u64,
    /// The unfinished calls to actors that have their inputs, and the bytes of those.
    calls: FxHashMap<CallId, (ActorId, u64)>,
    actors: BTreeMap<ActorId, Backlog>,
    behind: BTreeSet<ActorId>,
}

#[derive(Default)]
struct Backlog {
    calls: u64,
    bytes: u64,
}

impl Backlogs {
    pub(super) fn new(limit: u64) -> Self {
        Self {
            limit,
            calls: FxHashMap::default(),
            actors: BTreeMap::new(),
            behind: BTreeSet::new(),
        }
    }

    pub(super) fn behind(&self) -> impl Iterator<Item = ActorId> {
        self.behind.iter().copied()
    }

    pub(super) fn is_behind(&self, actor: ActorId) -> bool {
        self.behind.contains(&actor)
    }

    /// A call to `actor` has its inputs.
    #[inline]
    pub(super) fn add(&mut self, call: CallId, actor: ActorId, spec: &Spec, objects: &Objects) {
        if spec.inputs.is_empty() {
            return;
        }
        // The call and the actor's log each pin an input. One that many calls share counts once.
        let shares = spec
            .inputs
            .iter()
            .map(|&input| objects.size(input) / u64::from(objects.pin_count(input).div_ceil(2)));
        let bytes = shares.sum();
        self.calls.insert(call, (actor, bytes));
        let backlog = self.actors.entry(actor).or_default();
        backlog.calls += 1;
        backlog.bytes += bytes;
        self.review(actor);
    }

    #[inline]
    pub(super) fn call_ended(&mut self, call: CallId) {
        if !self.calls.is_empty()
            && let Some((actor, bytes)) = self.calls.remove(&call)
        {
            let backlog = self.actors.get_mut(&actor).expect("it had this call");
            backlog.calls -= 1;
            backlog.bytes -= bytes;
            self.review(actor);
        }
    }

    fn review(&mut self, actor: ActorId) {
        let Backlog { calls, bytes } = self.actors[&actor];
        // However large its calls, the next one is made while the actor works on the last.
        if bytes > self.limit && calls > 1 {
            self.behind.insert(actor);
        } else {
            self.behind.remove(&actor);
        }
        if calls == 0 {
            self.actors.remove(&actor);
        }
    }

    /// The actor that `task` feeds, if that actor is behind.
    #[inline]
    pub(super) fn overfed_by(
        &self,
        task: CallId,
        calls: &Calls,
        objects: &Objects,
    ) -> Option<ActorId> {
        if self.behind.is_empty() {
            return None;
        }
        let mut call = task;
        for _ in 0..=MAX_STAGES {
            let target = calls.get(call)?.spec().target;
            if let Some(actor) = target.actor(call) {
                return self.is_behind(actor).then_some(actor);
            }
            call = objects
                .sole_reader(call.first_result())
                .filter(|_| target.results() == 1)?;
        }
        None
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.actors.is_empty() && self.behind.is_empty()
    }
}
