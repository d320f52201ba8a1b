//! The limit on a driver's unfinished calls, past which `remote` blocks.

use crate::net::uplink::Waker;

/// What a call adds to the quota until it finishes.
#[derive(Clone, Copy)]
pub(crate) enum Charge {
    Free,
    Call { argument_bytes: u64 },
}

pub(crate) struct Quota {
    calls: u64,
    bytes: u64,
    max_calls: u64,
    max_bytes: u64,
    /// A call larger than the limit is counted apart, so that small ones can pass it.
    has_oversized: bool,
    blocked: Vec<Waker>,
}

impl Quota {
    pub(crate) fn new(max_calls: u64, max_bytes: u64) -> Self {
        Self {
            calls: 0,
            bytes: 0,
            max_calls,
            max_bytes,
            has_oversized: false,
            blocked: Vec::new(),
        }
    }

    /// If there is no room, this leaves `waker`.
    #[inline]
    pub(super) fn try_add(&mut self, charge: Charge, waker: Option<&Waker>) -> bool {
        let Charge::Call {
            argument_bytes: bytes,
        } = charge
        else {
            return true;
        };
        let is_oversized = bytes > self.max_bytes;
        let fits = if is_oversized {
            !self.has_oversized
        } else {
            bytes <= self.max_bytes - self.bytes
        };
        if !fits || self.calls >= self.max_calls {
            let is_new = |waker: &&Waker| !self.blocked.iter().any(|other| other.is(waker));
            self.blocked.extend(waker.filter(is_new).cloned());
            return false;
        }
        self.calls += 1;
        if is_oversized {
            self.has_oversized = true;
        } else {
            self.bytes += bytes;
        }
        true
    }

    /// Returns the threads that should try again.
    #[inline]
    pub(super) fn remove(&mut self, charge: Charge) -> impl Iterator<Item = Waker> {
        let Charge::Call {
            argument_bytes: bytes,
        } = charge
        else {
            return self.blocked.drain(..0);
        };
        self.calls -= 1;
        if bytes > self.max_bytes {
            self.has_oversized = false;
        } else {
            self.bytes -= bytes;
        }
        self.blocked.drain(..)
    }
}
