//! An actor's calls since its last snapshot, in the order that they run.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::head::calls::Spec;
use crate::head::effect::Effects;
use crate::head::objects::Objects;
use crate::id::{CallId, ObjectId};

/// Positions count every call that the actor has ever had.
#[derive(Default)]
pub(super) struct Log {
    entries: VecDeque<Entry>,
    start: u64,
    /// The position after the last call that has been answered.
    answered: u64,
    /// The call whose fate is [`Fate::Begun`].
    begun: Option<CallId>,
    /// What the answered calls, and all that they keep alive, take up.
    bytes: u64,
    /// The inputs that `bytes` includes. Many calls may share one.
    counted: FxHashSet<ObjectId>,
    /// Calls that a replay would need have been dropped.
    has_gap: bool,
}

pub(super) struct Entry {
    pub(super) id: CallId,
    pub(super) spec: Spec,
    pub(super) fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Open,
    /// It has made calls of its own, so it must run even if its result is not wanted.
    Begun,
    Answered(Trace),
    /// It has not touched the state, and never will.
    Skipped,
}

/// How a call ended, as far as a replay must repeat it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Trace {
    /// The serial of the actor's next id.
    pub(super) next_serial: u64,
    /// A value may be out of reach on one host, and not on the next.
    pub(super) has_failed_io: bool,
}

impl Log {
    pub(super) fn start(&self) -> u64 {
        self.start
    }

    pub(super) fn end(&self) -> u64 {
        self.start + self.entries.len() as u64
    }

    pub(super) fn answered(&self) -> u64 {
        self.answered
    }

    pub(super) fn has_answers(&self) -> bool {
        self.answered > 0
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn has_gap(&self) -> bool {
        self.has_gap
    }

    pub(super) fn has_begun(&self, call: CallId) -> bool {
        self.begun == Some(call)
    }

    pub(super) fn unanswered(&self) -> impl Iterator<Item = &Entry> {
        self.entries
            .range(self.answered.saturating_sub(self.start) as usize..)
    }

    #[inline]
    pub(super) fn push(&mut self, id: CallId, spec: Spec) {
        self.entries.push_back(Entry {
            id,
            spec,
            fate: Fate::Open,
        });
    }

    pub(super) fn add_bytes(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    /// No replay will need the call, so only its place is kept.
    pub(super) fn skip(&mut self, position: u64, effects: &mut Effects) {
        self.bytes += size_of::<Entry>() as u64;
        let entry = self.entry_mut(position);
        entry.fate = Fate::Skipped;
        entry.spec.arguments = Default::default();
        effects.unpin(std::mem::take(&mut entry.spec.inputs));
    }

    pub(super) fn begin(&mut self, position: u64) {
        let entry = self.entry_mut(position);
        entry.fate = Fate::Begun;
        self.begun = Some(entry.id);
    }

    /// The call at `position` has had its answer, so only a replay needs it now.
    #[inline]
    pub(super) fn answer(&mut self, position: u64, fate: Fate, objects: &Objects) {
        self.answered = position + 1;
        self.begun = None;
        let entry = &mut self.entries[(position - self.start) as usize];
        entry.fate = fate;
        self.bytes += (size_of::<Entry>() + entry.spec.arguments.len()) as u64;
        for &input in entry.spec.inputs.iter() {
            if self.counted.insert(input) {
                self.bytes += objects.size(input) + size_of::<ObjectId>() as u64;
            }
        }
    }

    /// A snapshot covers the calls before `position`, which took up `bytes`.
    pub(super) fn cover(&mut self, position: u64, bytes: u64, effects: &mut Effects) {
        self.trim(position, effects);
        self.bytes = self.bytes.saturating_sub(bytes);
        self.has_gap = false;
    }

    /// Drops the answered calls, although no snapshot covers them.
    pub(super) fn abandon_answered(&mut self, effects: &mut Effects) {
        self.trim(self.answered, effects);
        self.has_gap = true;
    }

    /// Drops the calls before `position`.
    pub(super) fn trim(&mut self, position: u64, effects: &mut Effects) {
        let count = position.clamp(self.start, self.end()) - self.start;
        self.start += count;
        self.counted.clear();
        for entry in self.entries.drain(..count as usize) {
            effects.unpin(entry.spec.inputs);
        }
    }

    fn entry_mut(&mut self, position: u64) -> &mut Entry {
        &mut self.entries[(position - self.start) as usize]
    }

    #[cfg(test)]
    pub(super) fn pins(&self) -> impl Iterator<Item = &crate::head::objects::Pins> {
        self.entries.iter().map(|entry| &entry.spec.inputs)
    }
}

impl std::ops::Index<u64> for Log {
    type Output = Entry;

    fn index(&self, position: u64) -> &Entry {
        &self.entries[(position - self.start) as usize]
    }
}
