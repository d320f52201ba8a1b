//! An actor's calls since its last snapshot, in the order that they run.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::head::tasks::Task;
use crate::id::Id;
use crate::protocol::{FunctionId, Options, Payload, Target};

/// Positions count every call that the actor has ever had.
#[derive(Default)]
pub(super) struct Log {
    entries: VecDeque<Entry>,
    start: u64,
    /// The position after the last call that has been answered.
    pub(super) answered: u64,
    /// What the answered calls and all that they keep alive take up.
    pub(super) bytes: u64,
    /// The stored inputs that `bytes` includes. Many calls may share one.
    pub(super) counted: FxHashSet<Id>,
    /// Calls that a replay would need have been dropped.
    pub(super) has_gap: bool,
}

pub(super) struct Entry {
    pub(super) id: Id,
    pub(super) target: Target,
    pub(super) function: FunctionId,
    pub(super) arguments: Payload,
    /// Each is pinned.
    pub(super) inputs: Box<[Id]>,
    pub(super) options: Options,
    pub(super) fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Open,
    /// It has made calls of its own, so it must run even if its result is not wanted.
    Begun,
    /// When it ended, the actor's next id had this serial.
    Answered {
        next_serial: u64,
    },
    /// It has not touched the state, and never will.
    Skipped,
}

impl Entry {
    pub(super) fn new(id: Id, task: &Task) -> Self {
        let Task {
            target,
            function,
            options,
            ..
        } = *task;
        let (arguments, inputs) = (task.arguments.clone(), task.inputs.clone());
        Self {
            id,
            target,
            function,
            arguments,
            inputs,
            options,
            fate: Fate::Open,
        }
    }
}

impl Log {
    pub(super) fn start(&self) -> u64 {
        self.start
    }

    pub(super) fn end(&self) -> u64 {
        self.start + self.entries.len() as u64
    }

    pub(super) fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter()
    }

    /// Drops the calls before `position`. Returns their inputs, to be unpinned.
    pub(super) fn trim(&mut self, position: u64) -> Vec<Id> {
        let count = position.clamp(self.start, self.end()) - self.start;
        self.start += count;
        self.entries
            .drain(..count as usize)
            .flat_map(|entry| entry.inputs)
            .collect()
    }
}

impl std::ops::Index<u64> for Log {
    type Output = Entry;

    fn index(&self, position: u64) -> &Entry {
        &self.entries[(position - self.start) as usize]
    }
}

impl std::ops::IndexMut<u64> for Log {
    fn index_mut(&mut self, position: u64) -> &mut Entry {
        &mut self.entries[(position - self.start) as usize]
    }
}
