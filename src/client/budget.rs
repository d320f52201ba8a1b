//! Whether a small value travels through the head, or stays here for the sake of the head's budget.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Client, Session};
use crate::codec::Sink;
use crate::error::Result;
use crate::id::Owner;
use crate::protocol::{Inlining, TINY_BYTES};
use crate::transfer::Prepared;
use crate::util::lock;

/// How long a driver that has spent its share waits for a call to end. A stored argument costs a
/// fetch, which matters only to calls that end much faster than this.
const SHARE_PATIENCE: Duration = Duration::from_millis(20);

impl Session {
    /// Keeps a result or a `put` value inline if it is small and the head has room, and else stores it.
    #[inline]
    pub(crate) fn prepare(&self, value: &Sink<'_>) -> Result<Prepared> {
        if value.len() <= TINY_BYTES || *lock(&self.inlining) == Inlining::All {
            self.exchange.prepare(value)
        } else {
            self.exchange.prepare_stored(value)
        }
    }
}

impl Client {
    /// A replay must make the very same calls, so what an actor sends never depends on the budget.
    /// Its accounts and its log have limits of their own.
    pub(super) fn is_actor(&self) -> bool {
        matches!(self.ids.owner(), Owner::Actor(_))
    }

    /// A call may outlive the task that makes it, and that task's worker. So only a driver, whose
    /// calls end with it, keeps small arguments itself. Any other caller waits for room.
    pub(super) fn may_inline_argument(&self) -> bool {
        self.parent.is_some()
            || *lock(&self.session.inlining) != Inlining::Nothing && self.await_share()
    }

    /// Whether a driver's queued arguments are within its share, or soon come to be. It does not
    /// wait for long, because its calls may be waiting for something that it has yet to do.
    fn await_share(&self) -> bool {
        let is_stalled = &self.session.is_stalled;
        while let Some(watch) = { self.session.table().watch_for_share() } {
            let patience = if is_stalled.load(Relaxed) {
                Duration::ZERO
            } else {
                SHARE_PATIENCE
            };
            if !self.await_room(watch, Some(patience)) {
                is_stalled.store(true, Relaxed);
                return false;
            }
        }
        is_stalled.store(false, Relaxed);
        true
    }
}
