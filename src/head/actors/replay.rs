//! Keeps a replayed method from applying anything twice.
//!
//! An actor numbers its own calls, and a replay gives the same numbers again. The head remembers
//! each call until a snapshot covers it, and answers a repeat with the first answer.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Actor;
use super::log::Fate;
use crate::error::{Error, ErrorKind, Result};
use crate::head::{Head, Known};
use crate::id::{Id, Origin};
use crate::protocol::{Call, Ending, FromHead, Value};

const DIVERGED: &str = "a replayed method made other calls than the first time";
/// About what remembering one call costs.
const SUBMISSION_BYTES: u64 = 128;

/// What an actor has submitted since its last snapshot, by serial.
#[derive(Default)]
pub(super) struct Submissions {
    made: BTreeMap<u64, Submission>,
    /// The serial after the highest ever made.
    end: u64,
    /// Results that a method may have seen, and that have been lost since.
    lost: BTreeSet<u64>,
}

#[derive(PartialEq, Eq)]
struct Submission {
    kind: Kind,
    /// Of the method that made it, and of what was asked.
    fingerprint: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Its results are pinned.
    Call { results: u32 },
    /// Its value is not, for a replay makes that again.
    Put,
}

impl Submission {
    fn id_count(&self) -> u64 {
        match self.kind {
            Kind::Call { results } => results.into(),
            Kind::Put => 1,
        }
    }
}

enum Admission {
    New,
    Repeat,
    Refused,
}

impl Submissions {
    /// Forgets what came before `serial`. Returns the results, to be unpinned.
    pub(super) fn trim(&mut self, origin: Origin, serial: u64) -> Vec<Id> {
        self.lost = self.lost.split_off(&serial);
        let kept = self.made.split_off(&serial);
        let dropped = self.results(origin).collect();
        self.made = kept;
        dropped
    }

    pub(super) fn results(&self, origin: Origin) -> impl Iterator<Item = Id> {
        self.made
            .iter()
            .flat_map(move |(&serial, made)| match made.kind {
                Kind::Call { results } => Id { origin, serial }.parts(results),
                Kind::Put => Id { origin, serial }.parts(0),
            })
    }

    pub(super) fn puts(&self, origin: Origin) -> impl Iterator<Item = Id> {
        let puts = self.made.iter().filter(|(_, made)| made.kind == Kind::Put);
        puts.map(move |(&serial, _)| Id { origin, serial })
    }

    /// Whether a call that has just ended can have left the state as it did the first time.
    pub(super) fn check_end(
        &self,
        fate: Fate,
        ending: &Ending,
        next_serial: u64,
    ) -> Result<(), String> {
        match (fate, ending) {
            (Fate::Open, _) => Ok(()),
            (_, Ending::NotRun(cause)) => Err(cause.to_string()),
            (Fate::Answered { next_serial: first }, _) if first != next_serial => {
                Err(DIVERGED.into())
            }
            (Fate::Answered { .. }, _) if self.lost.range(..next_serial).next().is_some() => {
                Err("a result that one of its methods had read is lost".into())
            }
            (Fate::Begun, _) if next_serial < self.end => Err(DIVERGED.into()),
            _ => Ok(()),
        }
    }
}

impl Head {
    /// Whether a call from an actor is new. A repeat, or a stray, is answered here.
    pub(in crate::head) fn admit_actor_call(&mut self, from: Origin, call: &Call) -> bool {
        let Call {
            id,
            target,
            function,
            arguments,
            inputs,
            parent,
            ..
        } = call;
        let parent = parent.map(|parent| parent.call);
        let fingerprint =
            FxBuildHasher.hash_one((parent, target, function, &arguments[..], inputs));
        let kind = Kind::Call {
            results: target.results(),
        };
        let admission = self.admit(from, *id, parent, Submission { kind, fingerprint });
        for id in id.parts(target.results()) {
            let outcome = match admission {
                Admission::New => return true,
                Admission::Refused => Some(Err(Error::new(
                    ErrorKind::ActorDied,
                    "this actor has ended",
                ))),
                Admission::Repeat => {
                    self.objects[id].is_held = true;
                    self.objects[id].outcome().cloned()
                }
            };
            if let Some(outcome) = outcome {
                self.outbox.send(from, FromHead::Settled(id, Some(outcome)));
            }
        }
        false
    }

    /// The same for a `put`. A repeat takes the place of the first only if that has gone.
    pub(in crate::head) fn admit_actor_put(
        &mut self,
        from: Origin,
        id: Id,
        outcome: &Result<Value>,
        parent: Option<Id>,
    ) -> bool {
        let content = outcome.as_ref().ok().map(|value| match value {
            Value::Inline(bytes) => FxBuildHasher.hash_one(&bytes[..]),
            Value::Stored(stored) => stored.len,
        });
        let fingerprint = FxBuildHasher.hash_one((parent, content));
        match self.admit(
            from,
            id,
            parent,
            Submission {
                kind: Kind::Put,
                fingerprint,
            },
        ) {
            Admission::New => return true,
            Admission::Repeat => {
                self.actors
                    .at(id.origin)
                    .submissions
                    .lost
                    .remove(&id.serial);
                let Some(first) = self.objects.get(id) else {
                    return true;
                };
                self.settle(
                    id,
                    first
                        .outcome()
                        .filter(|it| it.is_ok())
                        .unwrap_or(outcome)
                        .clone(),
                );
            }
            Admission::Refused => {}
        }
        if let Ok(value) = outcome {
            self.discard(id, value);
        }
        false
    }

    fn admit(
        &mut self,
        from: Origin,
        id: Id,
        parent: Option<Id>,
        submission: Submission,
    ) -> Admission {
        let Some(actor) = self.actors.get_mut(&id.origin) else {
            return Admission::Refused;
        };
        let Some(host) = actor.host.as_mut().filter(|host| host.worker == from) else {
            return Admission::Refused;
        };
        let end = id.serial + submission.id_count();
        host.next_serial = host.next_serial.max(end);
        let running = parent.and_then(|parent| host.position_of_running(parent));
        let fate = running.map(|position| &mut actor.log[position].fate);
        let submissions = &mut actor.submissions;
        let overlaps = submissions
            .made
            .range(..end)
            .next_back()
            .is_some_and(|(serial, made)| serial + made.id_count() > id.serial);
        if submissions.made.get(&id.serial) == Some(&submission) {
            Admission::Repeat
        } else if overlaps || matches!(fate, Some(Fate::Answered { .. })) {
            let why = actor.death(format!("cannot be restored: {DIVERGED}"));
            self.end_actor(id.origin, why);
            Admission::Refused
        } else {
            if let Some(fate) = fate {
                *fate = Fate::Begun;
            }
            actor.log.bytes += SUBMISSION_BYTES * submission.id_count();
            submissions.end = submissions.end.max(end);
            submissions.made.insert(id.serial, submission);
            Admission::New
        }
    }

    /// Keeps the values that a replay will put again until its host lets go of them. Freeing one
    /// meanwhile could take the new value with it.
    pub(super) fn hold_for_replay(&mut self, origin: Origin) {
        for id in self.actors[&origin].submissions.puts(origin) {
            if let Some(object) = self.objects.get_mut(id) {
                object.is_held = true;
            }
        }
    }

    /// Whether `peer` has the ref to `id`. An actor's former host has only a stale one.
    #[inline]
    pub(in crate::head) fn is_owner(&self, peer: Origin, id: Id) -> bool {
        let is_hosted_there =
            |actor: &Actor| actor.host.as_ref().is_some_and(|it| it.worker == peer);
        id.origin == peer || self.actors.get(&id.origin).is_none_or(is_hosted_there)
    }

    /// The peer that should hear of the result `id`, which has `len` bytes.
    #[inline]
    pub(in crate::head) fn link_of_owner(&mut self, id: Id, len: u64) -> Option<Origin> {
        let Some(actor) = self.actors.get_mut(&id.origin) else {
            return Some(id.origin);
        };
        // A result counts when it first settles, and not when it moves.
        actor.log.bytes += if self.objects[id].outcome().is_none() {
            len
        } else {
            0
        };
        // A host that has yet to repeat the call is told when it does.
        actor
            .host
            .as_ref()
            .filter(|host| id.serial < host.next_serial)
            .map(|host| host.worker)
    }

    /// Values that some log may pin are lost. A snapshot now makes them unnecessary.
    pub(in crate::head) fn tell_actors_of_loss(&mut self, ids: &[Id]) {
        for id in ids {
            if let Some(actor) = self.actors.get_mut(&id.origin)
                && actor
                    .submissions
                    .made
                    .first_key_value()
                    .is_some_and(|(&first, _)| id.serial >= first)
            {
                actor.submissions.lost.insert(id.serial);
            }
        }
        for origin in self.actors.keys().copied().collect::<Vec<_>>() {
            if let Some(host) = &mut self.actors.at(origin).host {
                host.wants_save = true;
            }
            self.stir(origin);
        }
    }
}
