//! When the link's background thread, the *pump*, runs.
//!
//! While other threads use the link, the pump runs once in each *interval*, so they need no system
//! call to wake it. When they stop, it blocks on the socket. Every nudge is followed by a round.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::sync::{AtomicBool, thread};

/// What the pump does with the link.
pub(super) trait Duties {
    /// Does one round of work. Returns when the next is due, or `None` if the link has ended.
    fn perform(&mut self) -> Option<Instant>;

    fn since_last_write(&self) -> Duration;

    /// Writes what the socket takes. Returns whether that was everything.
    fn flush(&self) -> bool;

    /// Blocks until the socket is readable or the pump is interrupted, and then returns true.
    /// Returns false at `deadline`.
    fn sleep(&self, deadline: Instant) -> bool;
}

/// The flags through which other threads keep the pump awake.
#[derive(Default)]
pub(super) struct Pump {
    /// A thread has nudged the pump since its last round began.
    is_nudged: AtomicBool,
    /// The pump is in [`Duties::sleep`], or about to be.
    is_asleep: AtomicBool,
}

impl Pump {
    /// Asks for a round within an interval. `interrupt` must end the pump's current
    /// [`sleep`](Duties::sleep), or else its next one.
    #[inline]
    pub(super) fn nudge(&self, interrupt: impl FnOnce()) {
        if !self.is_nudged.load(SeqCst) {
            self.is_nudged.store(true, SeqCst);
            if self.is_asleep.swap(false, SeqCst) {
                interrupt();
            }
        }
    }

    /// Performs `duties` until the link ends.
    pub(super) fn run(&self, duties: &mut impl Duties, interval: Duration) {
        let mut was_woken = false;
        loop {
            // Cleared before the round, so that a nudge during the round causes another.
            let was_nudged = self.is_nudged.swap(false, SeqCst);
            let Some(due) = duties.perform() else {
                return;
            };
            let since_write = duties.since_last_write();
            if was_nudged && since_write < interval {
                // A thread that has just written will write again, and one write for both spares
                // the head a wake-up.
                thread::sleep(interval - since_write);
            } else if !duties.flush() || was_nudged || std::mem::take(&mut was_woken) {
                // Watching the socket while others read it would wake the pump for every message.
                thread::sleep(interval);
            } else {
                // `nudge` writes and reads the flags in the opposite order, so either the pump
                // sees the nudge, or the nudger sees that the pump is asleep.
                self.is_asleep.store(true, SeqCst);
                was_woken = !self.is_nudged.load(SeqCst) && duties.sleep(due);
                self.is_asleep.store(false, SeqCst);
            }
        }
    }
}
