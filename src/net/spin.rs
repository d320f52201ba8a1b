//! Polls briefly before a thread sleeps, unless the machine is busy.
//!
//! Waking an idle core costs more than a whole round trip, so a short poll pays. But yielding to a
//! busy neighbour loses a time slice. A slow yield shows that, and polling then rests for a while
//! that doubles each time it happens again.

use std::thread;
use std::time::{Duration, Instant};

const POLL_TIME: Duration = Duration::from_micros(50);
const SLOW_YIELD: Duration = Duration::from_micros(400);
const SHORTEST_REST: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_millis(256);
/// This many polls without a slow yield show that the machine is quiet again.
const QUIET_POLLS: u32 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Spinner {
    resting_until: Instant,
    rest: Duration,
    quiet_polls: u32,
}

impl Spinner {
    pub(crate) fn new() -> Self {
        Self {
            resting_until: Instant::now(),
            rest: SHORTEST_REST,
            quiet_polls: 0,
        }
    }

    /// Repeats `attempt` for a moment. Returns whether it succeeded.
    pub(crate) fn poll(&mut self, mut attempt: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        if start < self.resting_until {
            return false;
        }
        self.quiet_polls = self.quiet_polls.saturating_add(1);
        let mut before = start;
        while before - start < POLL_TIME {
            thread::yield_now();
            let after = Instant::now();
            if after - before > SLOW_YIELD {
                self.take_rest(after);
            }
            if attempt() {
                return true;
            }
            before = after;
        }
        false
    }

    fn take_rest(&mut self, now: Instant) {
        let was_quiet = std::mem::take(&mut self.quiet_polls) > QUIET_POLLS;
        self.rest = if was_quiet {
            SHORTEST_REST
        } else {
            (self.rest * 2).min(LONGEST_REST)
        };
        self.resting_until = now + self.rest;
    }
}
