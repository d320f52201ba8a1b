//! The CPU time of one thread, as any other can read it.

use std::time::Duration;

use nix::libc::{pthread_getcpuclockid, pthread_self};
use nix::time::ClockId;

#[derive(Clone, Copy)]
pub(super) struct CpuClock(ClockId);

impl CpuClock {
    #[inline]
    pub(super) fn of_this_thread() -> Self {
        let mut id = 0;
        // SAFETY: this thread is alive, and the call writes only to `id`.
        unsafe { pthread_getcpuclockid(pthread_self(), &raw mut id) };
        Self(ClockId::from_raw(id))
    }

    /// `None` once the thread has ended.
    pub(super) fn read(self) -> Option<Duration> {
        self.0.now().ok().map(Duration::from)
    }
}
