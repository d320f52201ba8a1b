//! Stored values on their way to another holder, and why.
//!
//! The new holder copies a value, and only then does the old one let go. An object has one move at
//! a time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::effect::{Effect, Effects};
use super::objects::Objects;
use super::settings::Limits;
use crate::error::{Error, Result};
use crate::id::{ObjectId, PeerId, SnapshotId};
use crate::protocol::{HolderOrder, Ticket};

/// A worker that has failed to adopt a value is not asked again for this long.
const ADOPTION_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Moves {
    under_way: FxHashMap<ObjectId, Move>,
    traffic: BTreeMap<PeerId, Traffic>,
    limits: Limits,
    drained: u64,
}

struct Move {
    to: PeerId,
    purpose: Purpose,
    /// A move that was asked for meanwhile. How this one ends decides nothing for it.
    next: Option<(PeerId, Purpose)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    /// This worker is leaving.
    Drain(PeerId),
    /// A method has made a large argument or `put` value, and waits for this answer. The value must
    /// outlive the method's worker, because a replay does not make again a call that reads it.
    Replicate { host: PeerId, ticket: Ticket },
    /// A snapshot counts only once it is somewhere that does not die with a worker.
    Snapshot(SnapshotId),
}

/// The moves that concern one peer.
#[derive(Default)]
struct Traffic {
    incoming: BTreeSet<ObjectId>,
    /// How many of its values are moving because it drains.
    outgoing: usize,
    paused_until: Duration,
}

impl Moves {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            under_way: FxHashMap::default(),
            traffic: BTreeMap::new(),
            limits,
            drained: 0,
        }
    }

    /// How many values have been handed over in drains.
    pub(super) fn drained(&self) -> u64 {
        self.drained
    }

    /// How many values `peer` is copying.
    pub(super) fn incoming(&self, peer: PeerId) -> usize {
        self.traffic
            .get(&peer)
            .map_or(0, |traffic| traffic.incoming.len())
    }

    /// Moves `id` to `to`, unless it is there already. [`Effect::Moved`] follows in either case.
    pub(super) fn request(
        &mut self,
        id: ObjectId,
        to: PeerId,
        purpose: Purpose,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        match (
            objects.stored(id).filter(|it| it.holder().peer != to),
            self.under_way.get_mut(&id),
        ) {
            (None, _) => report(id, purpose, Ok(()), objects, effects),
            // Only a former host of the same actor can have asked before, and it needs no answer.
            (Some(_), Some(earlier)) => earlier.next = Some((to, purpose)),
            (Some(stored), None) => {
                self.begin(id, to, purpose);
                effects.send(to, HolderOrder::Adopt(vec![(id, stored.clone())]));
            }
        }
    }

    /// Shares what `from` holds among `targets`, unless the last such round is still under way.
    pub(super) fn evacuate(
        &mut self,
        from: PeerId,
        targets: &[PeerId],
        now: Duration,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        if self
            .traffic
            .get(&from)
            .is_some_and(|traffic| traffic.outgoing > 0)
        {
            return;
        }
        let mut held = objects.held_by(from).peekable();
        while held.peek().is_some() {
            let Some(target) = self.least_busy(targets, now, objects, effects) else {
                return;
            };
            let mut values = Vec::new();
            let mut bytes = 0;
            while bytes < self.limits.move_bytes
                && let Some(id) = held.next()
            {
                if !self.under_way.contains_key(&id) {
                    let stored = objects.stored(id).expect("a held object is stored");
                    bytes += stored.len;
                    values.push((id, stored.clone()));
                    self.begin(id, target, Purpose::Drain(from));
                }
            }
            if !values.is_empty() {
                effects.send(target, HolderOrder::Adopt(values));
            }
        }
    }

    fn least_busy(
        &self,
        targets: &[PeerId],
        now: Duration,
        objects: &Objects,
        effects: &mut Effects,
    ) -> Option<PeerId> {
        let willing = targets.iter().copied().filter(|target| {
            let paused_until = self
                .traffic
                .get(target)
                .map_or_default(|it| it.paused_until);
            if now < paused_until {
                effects.wake_at(paused_until);
            }
            now >= paused_until
        });
        willing.min_by_key(|&target| (self.incoming(target), objects.bytes_held_by(target)))
    }

    fn begin(&mut self, id: ObjectId, to: PeerId, purpose: Purpose) {
        self.under_way.insert(
            id,
            Move {
                to,
                purpose,
                next: None,
            },
        );
        self.traffic.entry(to).or_default().incoming.insert(id);
        if let Purpose::Drain(from) = purpose {
            self.traffic.entry(from).or_default().outgoing += 1;
        }
    }

    /// The attempt to copy `id` is over. If it has worked, `objects` has the new place already.
    pub(super) fn end(
        &mut self,
        id: ObjectId,
        outcome: Result<()>,
        now: Duration,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        let Some(Move { to, purpose, next }) = self.under_way.remove(&id) else {
            return;
        };
        if let Some(traffic) = self.traffic.get_mut(&to) {
            traffic.incoming.remove(&id);
            if outcome.is_err() {
                traffic.paused_until = now + ADOPTION_PAUSE;
            }
        }
        if let Purpose::Drain(from) = purpose {
            self.drained += u64::from(outcome.is_ok() && objects.contains(id));
            if let Some(traffic) = self.traffic.get_mut(&from) {
                traffic.outgoing -= 1;
            }
        }
        report(id, purpose, outcome, objects, effects);
        if let Some((to, purpose)) = next {
            self.request(id, to, purpose, objects, effects);
        }
    }

    /// `peer` has left, with whatever it was copying.
    pub(super) fn peer_left(
        &mut self,
        peer: PeerId,
        now: Duration,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        for id in self
            .traffic
            .remove(&peer)
            .map_or_default(|traffic| traffic.incoming)
        {
            let cause = Error::io("cannot move a value", "its new holder has left");
            self.end(id, Err(cause), now, objects, effects);
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        let is_quiet = |traffic: &Traffic| traffic.incoming.is_empty() && traffic.outgoing == 0;
        self.under_way.is_empty() && self.traffic.values().all(is_quiet)
    }
}

fn report(
    id: ObjectId,
    purpose: Purpose,
    outcome: Result<()>,
    objects: &Objects,
    effects: &mut Effects,
) {
    // A drain looks at what is still held, and needs no word.
    if !matches!(purpose, Purpose::Drain(_)) {
        let place = || {
            objects
                .outcome(id)
                .unwrap_or_else(|| Err(Error::released(id)))
        };
        effects.push(Effect::Moved(
            purpose,
            outcome.and_then(|()| place()).into(),
        ));
    }
}
