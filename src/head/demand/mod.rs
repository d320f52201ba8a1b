//! Who waits for what.
//!
//! A running call says which results it awaits. That demand passes on to whatever stands in their
//! way: their inputs, the calls before them in an actor's queue, that actor's constructor or running
//! method, and what those await in turn. Demanded tasks run first, and [`deadlock`] looks for cycles
//! in the same graph.

mod deadlock;

use std::collections::BTreeMap;

use self::deadlock::Pacing;
use super::actors::Actors;
use super::calls::{Call, Calls, State};
use super::effect::{Effect, Effects};
use super::objects::Objects;
use crate::id::{ActorId, CallId, IdMap, ObjectId, PeerId};
use crate::protocol::{Ticket, Until, Wait};

/// Orders waiters by when they first waited. A call has the rank of the newest waiter that needs it.
///
/// Serving the newest first is depth-first, so the number of waiting threads follows the depth of a
/// job and not its width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(u64);

impl Rank {
    /// Nobody waits for it.
    pub(super) const NONE: Self = Self(0);
    pub(super) const LOWEST: Self = Self(1);
}

#[derive(Default)]
pub(super) struct Demand {
    /// The attempts that have waited, and have not ended.
    waiters: BTreeMap<CallId, Waiter>,
    /// Of the unfinished calls that someone has waited for. A rank never falls.
    ranks: IdMap<CallId, Rank>,
    newest: Rank,
    pacing: Pacing,
}

/// An attempt that waits.
#[derive(Clone, Copy)]
pub(super) struct Who {
    pub(super) call: CallId,
    pub(super) worker: PeerId,
    /// The actor whose method it is.
    pub(super) actor: Option<ActorId>,
}

struct Waiter {
    who: Who,
    own_rank: Rank,
    /// What it passes on: its own rank, or that of a newer waiter that needs it.
    rank: Rank,
    watches: BTreeMap<Ticket, Watch>,
    /// What it polls for. Demand passes on to these, but they are part of no deadlock.
    wanted: Vec<ObjectId>,
}

struct Watch {
    results: Vec<ObjectId>,
    until: Until,
}

/// The tables that have the graph's other edges.
#[derive(Clone, Copy)]
pub(super) struct Graph<'a> {
    pub(super) calls: &'a Calls,
    pub(super) objects: &'a Objects,
    pub(super) actors: &'a Actors,
}

impl<'a> Graph<'a> {
    fn makers(self, results: &'a [ObjectId]) -> impl Iterator<Item = CallId> {
        results
            .iter()
            .filter_map(move |&result| self.objects.maker(result))
    }

    /// The calls that must end before `id` can start.
    fn predecessors(self, id: CallId) -> impl Iterator<Item = CallId> {
        let call = self.calls.get(id);
        let waiting = call.filter(|call| matches!(call.state(), State::Waiting { .. }));
        let inputs = waiting.map_or_default(|call| &call.spec().inputs[..]);
        let actor = call.and_then(|call| call.spec().target.actor(id));
        let ahead = actor.map_or([None; 2], |actor| self.actors.calls_ahead_of(actor, id));
        self.makers(inputs).chain(ahead.into_iter().flatten())
    }
}

impl Demand {
    #[inline]
    pub(super) fn rank(&self, call: CallId) -> Rank {
        if self.ranks.is_empty() {
            return Rank::NONE;
        }
        self.ranks.get(call).copied().unwrap_or_default()
    }

    /// Returns the rank that the attempt has as a waiter.
    pub(super) fn wait(
        &mut self,
        who: Who,
        wait: Wait,
        graph: Graph<'_>,
        effects: &mut Effects,
    ) -> Rank {
        let waiter = self.waiter(who);
        let Wait {
            watch,
            results,
            until,
        } = wait;
        let awaited = graph.makers(&results).collect();
        waiter
            .watches
            .entry(watch)
            .or_insert(Watch { results, until })
            .until = until;
        let Waiter { own_rank, rank, .. } = *waiter;
        self.raise(awaited, rank, graph, effects);
        self.pacing.note_new_edges();
        own_rank
    }

    /// An attempt needs `results`, but is free to go on without them.
    pub(super) fn want(
        &mut self,
        who: Who,
        results: Vec<ObjectId>,
        graph: Graph<'_>,
        effects: &mut Effects,
    ) {
        let needed = graph.makers(&results).collect();
        let waiter = self.waiter(who);
        if waiter.wanted.len() == waiter.wanted.capacity() {
            waiter
                .wanted
                .retain(|&result| graph.objects.maker(result).is_some());
            waiter.wanted.reserve(waiter.wanted.len());
        }
        waiter.wanted.extend(results);
        let rank = waiter.rank;
        self.raise(needed, rank, graph, effects);
        self.pacing.note_new_edges();
    }

    fn waiter(&mut self, who: Who) -> &mut Waiter {
        self.waiters.entry(who.call).or_insert_with(|| {
            self.newest.0 += 1;
            Waiter {
                who,
                own_rank: self.newest,
                rank: self.newest,
                watches: BTreeMap::new(),
                wanted: Vec::new(),
            }
        })
    }

    /// Gives `rank` to `pending`, and to all that they wait for.
    pub(super) fn raise(
        &mut self,
        mut pending: Vec<CallId>,
        rank: Rank,
        graph: Graph<'_>,
        effects: &mut Effects,
    ) {
        let mut raised = Vec::new();
        while let Some(call) = pending.pop() {
            if let Some(waiter) = self
                .waiters
                .get_mut(&call)
                .filter(|waiter| waiter.rank < rank)
            {
                waiter.rank = rank;
                let watches = waiter.watches.values();
                pending.extend(watches.flat_map(|watch| graph.makers(&watch.results)));
                pending.extend(graph.makers(&waiter.wanted));
            }
            if graph.calls.contains(call) && self.rank(call) < rank {
                self.ranks.insert(call, rank);
                if graph.calls.get(call).is_some_and(Call::is_ready_task) {
                    raised.push(call);
                }
                pending.extend(graph.predecessors(call));
            }
        }
        // Calls of one rank start in the order that they were made.
        raised.sort_unstable();
        for call in raised {
            effects.push(Effect::DemandRaised(call));
        }
    }

    pub(super) fn unwatch(&mut self, call: CallId, watch: Ticket) {
        if let Some(waiter) = self.waiters.get_mut(&call) {
            waiter.watches.remove(&watch);
        }
    }

    #[inline]
    pub(super) fn attempt_ended(&mut self, call: CallId) {
        self.waiters.remove(&call);
    }

    #[inline]
    pub(super) fn call_ended(&mut self, call: CallId) {
        if !self.ranks.is_empty() {
            self.ranks.remove(call);
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.ranks.is_empty()
    }
}
