//! One budget for the users' bytes that the head keeps: inline results, arguments and errors.
//!
//! The head cannot refuse what has been sent. So as its budget runs out, it tells every peer to keep
//! further values itself, where they spill like large ones. A driver is pushed only what the head
//! keeps, so the same budget bounds that too.

use crate::protocol::Inlining;

pub(super) struct Budget {
    bytes: u64,
    inlining: Inlining,
    /// It has been spent since the heap was last given back.
    was_spent: bool,
}

/// What the head keeps now.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) results: u64,
    pub(super) arguments: u64,
}

impl Budget {
    pub(super) fn new(bytes: u64) -> Self {
        Self {
            bytes,
            inlining: Inlining::All,
            was_spent: false,
        }
    }

    pub(super) fn inlining(&self) -> Inlining {
        self.inlining
    }

    /// Whether much has been freed since this last said so.
    pub(super) fn take_recovery(&mut self) -> bool {
        self.inlining == Inlining::All && std::mem::take(&mut self.was_spent)
    }

    /// Returns what peers must be told, if that has changed.
    pub(super) fn update(&mut self, usage: Usage) -> Option<Inlining> {
        // The last quarter is for what is on its way. The marks differ, so that peers are seldom told.
        let quarter = self.bytes / 4;
        let total_mark = if self.inlining == Inlining::All {
            3 * quarter
        } else {
            2 * quarter
        };
        // One caller's share of arguments always passes, for it is soon gone again.
        let argument_mark = if self.inlining == Inlining::Nothing {
            quarter
        } else {
            quarter + quarter / 2
        };
        let inlining = if usage.results + usage.arguments <= total_mark {
            Inlining::All
        } else if usage.arguments <= argument_mark {
            Inlining::Arguments
        } else {
            Inlining::Nothing
        };
        self.was_spent |= inlining != Inlining::All;
        (std::mem::replace(&mut self.inlining, inlining) != inlining).then_some(inlining)
    }
}
