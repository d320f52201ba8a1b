//! Polls briefly before a thread sleeps, unless the machine is busy.
//!
//! Waking an idle core costs more than a whole round trip, so a short poll pays. But yielding to a
//! busy neighbour loses a time slice. A slow yield shows that, and polling then backs off, for
//! twice as long each time.

use std::thread;
use std::time::{Duration, Instant};

const POLL_TIME: Duration = Duration::from_micros(50);
const SLOW_YIELD: Duration = Duration::from_micros(400);
const MIN_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_millis(256);
/// This many polls without a slow yield show that the machine is quiet again.
const QUIET_POLLS: u32 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Spinner {
    paused_until: Instant,
    backoff: Duration,
    quiet_polls: u32,
}

impl Spinner {
    pub(crate) fn new() -> Self {
        Self {
            paused_until: Instant::now(),
            backoff: MIN_BACKOFF,
            quiet_polls: 0,
        }
    }

    /// Repeats `attempt` for a moment. Returns whether it succeeded.
    pub(crate) fn poll(&mut self, mut attempt: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        if start < self.paused_until {
            return false;
        }
        self.quiet_polls = self.quiet_polls.saturating_add(1);
        let mut before = start;
        while before - start < POLL_TIME {
            thread::yield_now();
            let after = Instant::now();
            if after - before > SLOW_YIELD {
                self.back_off(after);
            }
            if attempt() {
                return true;
            }
            before = after;
        }
        false
    }

    fn back_off(&mut self, now: Instant) {
        let was_quiet = std::mem::take(&mut self.quiet_polls) > QUIET_POLLS;
        self.backoff = if was_quiet {
            MIN_BACKOFF
        } else {
            (self.backoff * 2).min(MAX_BACKOFF)
        };
        self.paused_until = now + self.backoff;
    }
}
