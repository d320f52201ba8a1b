//! Keeps a replayed method from applying anything twice.
//!
//! An actor numbers its own calls, and a replay gives the same numbers again. The head remembers
//! each call until a snapshot covers it, and answers a repeat with the first answer.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::actor::Actor;
use super::log::{Fate, Trace};
use crate::error::Result;
use crate::head::effect::Effects;
use crate::head::objects::Pins;
use crate::id::{ActorId, CallId, Namespace, ObjectId, PeerId};
use crate::protocol::{Call, Ending, FromHead, Settlement, Value};

const DIVERGED: &str = "a replayed method made other calls than the first time";
/// About what remembering one result costs.
const SUBMISSION_BYTES: u64 = 128;

/// What an actor has submitted since its last snapshot, by serial.
#[derive(Default)]
pub(super) struct Submissions {
    /// A call's results are pinned. A `put` value is not, for a replay makes that again.
    made: BTreeMap<u64, (Submission, Pins)>,
    /// The serial after the highest ever made.
    end: u64,
    /// Results that a method may have seen, and that have been lost since.
    lost: BTreeSet<u64>,
}

/// A call or a `put`, as far as is needed to recognise it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::head) struct Submission {
    serial: u64,
    method: Option<CallId>,
    kind: Kind,
    fingerprint: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Call { results: u32 },
    Put,
}

pub(in crate::head) enum Admission {
    New,
    Repeat,
    /// It comes from a worker that does not host the actor.
    Refused,
}

impl Submission {
    pub(in crate::head) fn of_call(call: &Call) -> Self {
        Self {
            serial: call.id.first_result().serial,
            method: call.parent.map(|parent| parent.call),
            kind: Kind::Call {
                results: call.target.results(),
            },
            fingerprint: FxBuildHasher.hash_one((
                call.target,
                call.function,
                &call.arguments[..],
                &call.inputs,
            )),
        }
    }

    pub(in crate::head) fn of_put(
        id: ObjectId,
        outcome: &Result<Value>,
        method: Option<CallId>,
    ) -> Self {
        let fingerprint = match outcome {
            Ok(Value::Inline(bytes)) => FxBuildHasher.hash_one(&bytes[..]),
            Ok(Value::Stored(stored)) => stored.len,
            Err(_) => 0,
        };
        Self {
            serial: id.serial,
            method,
            kind: Kind::Put,
            fingerprint,
        }
    }

    /// The serial after its last.
    fn end(&self) -> u64 {
        match self.kind {
            Kind::Call { results } => self.serial + u64::from(results),
            Kind::Put => self.serial + 1,
        }
    }
}

impl Submissions {
    /// Forgets what came before `serial`.
    pub(super) fn trim(&mut self, serial: u64, effects: &mut Effects) {
        self.lost = self.lost.split_off(&serial);
        for (_, (_, pins)) in self.made.extract_if(..serial, |_, _| true) {
            effects.unpin(pins);
        }
    }

    pub(super) fn puts(&self, actor: ActorId) -> impl Iterator<Item = ObjectId> {
        let puts = self
            .made
            .values()
            .filter(|(made, _)| made.kind == Kind::Put);
        puts.map(move |(made, _)| Namespace::from(actor).object(made.serial))
    }

    /// Whether a call that has just ended can have left the state as it did the first time.
    #[inline]
    pub(super) fn check_end(
        &self,
        fate: Fate,
        ending: &Ending,
        trace: Trace,
    ) -> Result<(), String> {
        match (fate, ending) {
            (Fate::Open, _) => Ok(()),
            (_, Ending::NotRun(why)) => Err(why.cause().to_string()),
            (Fate::Answered(first), _) if first.has_failed_io != trace.has_failed_io => {
                Err("a method met an I/O error in only one of its two runs".into())
            }
            (Fate::Answered(first), _) if first != trace => Err(DIVERGED.into()),
            (Fate::Answered(_), _) if self.lost.range(..trace.next_serial).next().is_some() => {
                Err("a result that one of its methods had read is lost".into())
            }
            (Fate::Begun, _) if trace.next_serial < self.end => Err(DIVERGED.into()),
            _ => Ok(()),
        }
    }

    #[cfg(test)]
    pub(super) fn pins(&self) -> impl Iterator<Item = &Pins> {
        self.made.values().map(|(_, pins)| pins)
    }
}

impl Actor {
    /// Judges something that `worker` has submitted in the actor's name.
    pub(in crate::head) fn admit(&mut self, worker: PeerId, new: Submission) -> Result<Admission> {
        let Some(host) = self.place.host_mut().filter(|host| host.worker == worker) else {
            return Ok(Admission::Refused);
        };
        host.next_serial = host.next_serial.max(new.end());
        let nearest = self
            .submissions
            .made
            .range(..new.end())
            .next_back()
            .map(|(_, (made, _))| made);
        if nearest == Some(&new) {
            return Ok(Admission::Repeat);
        }
        let overlaps = nearest.is_some_and(|made| made.end() > new.serial);
        let running = host.running().filter(|&(call, _)| Some(call) == new.method);
        let position = running.map(|(_, position)| position);
        let is_replay =
            position.is_some_and(|position| matches!(self.log[position].fate, Fate::Answered(_)));
        if overlaps || is_replay {
            return Err(self.unrestorable(DIVERGED));
        }
        if let Some(position) = position {
            self.log.begin(position);
        }
        self.log
            .add_bytes(SUBMISSION_BYTES * (new.end() - new.serial));
        self.submissions.end = self.submissions.end.max(new.end());
        self.submissions
            .made
            .insert(new.serial, (new, Pins::default()));
        Ok(Admission::New)
    }

    /// Keeps the results of a call that it has just been [allowed](Self::admit), for a replay.
    pub(in crate::head) fn keep_results(&mut self, call: CallId, results: Pins) {
        let made = self.submissions.made.get_mut(&call.first_result().serial);
        made.expect("it was admitted").1 = results;
    }

    /// One of its own results has settled with `new_bytes`, or has moved or is lost.
    pub(in crate::head) fn own_result(
        &mut self,
        id: ObjectId,
        settlement: Settlement,
        new_bytes: u64,
        effects: &mut Effects,
    ) {
        self.log.add_bytes(new_bytes);
        // A host that has yet to repeat the call is told when it does.
        if let Some(host) = self
            .place
            .host()
            .filter(|host| id.serial < host.next_serial)
        {
            effects.send(host.worker, FromHead::Settled(id, settlement));
        }
    }

    /// A value that a replay would need is lost. A snapshot now makes it unnecessary.
    pub(in crate::head) fn replay_input_lost(&mut self, id: ObjectId) {
        let first = self
            .submissions
            .made
            .first_key_value()
            .map(|(&serial, _)| serial);
        if id.namespace == self.birth.id.into() && first.is_some_and(|first| id.serial >= first) {
            self.submissions.lost.insert(id.serial);
        }
        if let Some(host) = self.place.host_mut() {
            host.saving.is_wanted = true;
        }
    }
}
