//! Tells a task that is blocked from one that is at work, by what Linux says of its thread.

use std::fs;
use std::time::{Duration, Instant};

use nix::libc::{self, c_long, pthread_getcpuclockid, pthread_self};
use nix::time::ClockId;
use nix::unistd::{Pid, gettid};

use super::core::Activity;

/// A process that uses less than this share of a core is doing only its own housekeeping.
const IDLE_SHARE: f64 = 0.05;

/// Watches one thread, from any other.
pub(super) struct Observer {
    thread: Pid,
    clock: ClockId,
    last: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    at: Instant,
    thread_cpu: Duration,
    process_cpu: Duration,
}

impl Observer {
    pub(super) fn of_this_thread() -> Self {
        let mut clock = 0;
        // SAFETY: this thread is alive, and the call writes only to `clock`.
        unsafe { pthread_getcpuclockid(pthread_self(), &raw mut clock) };
        Self {
            thread: gettid(),
            clock: ClockId::from_raw(clock),
            last: None,
        }
    }

    /// What the thread has been doing since the last call.
    pub(super) fn observe(&mut self) -> Activity {
        let reading = self.read();
        let Some((before, after)) = std::mem::replace(&mut self.last, reading).zip(reading) else {
            return Activity::Working;
        };
        // A task that has handed its work to other threads, as with rayon, uses no CPU itself.
        let is_process_idle =
            after.process_cpu - before.process_cpu < (after.at - before.at).mul_f64(IDLE_SHARE);
        if is_process_idle && after.thread_cpu == before.thread_cpu {
            self.blockage()
        } else {
            Activity::Working
        }
    }

    fn read(&self) -> Option<Reading> {
        Some(Reading {
            at: Instant::now(),
            thread_cpu: self.clock.now().ok()?.into(),
            process_cpu: ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok()?.into(),
        })
    }

    /// What a thread that uses no CPU is waiting for.
    fn blockage(&self) -> Activity {
        let read = |name| {
            fs::read_to_string(format!("/proc/self/task/{}/{name}", self.thread))
                .unwrap_or_default()
        };
        // The system call's number, and then its arguments.
        let call = read("syscall");
        let mut words = call.split(' ');
        let number = words.next().and_then(|word| word.parse::<c_long>().ok());
        let has_timeout = words.nth(3) != Some("0x0");
        match number {
            Some(libc::SYS_futex) if !has_timeout => Activity::BlockedOnLock,
            Some(libc::SYS_flock | libc::SYS_fcntl) => Activity::BlockedOnLock,
            Some(libc::SYS_clock_nanosleep | libc::SYS_nanosleep) => Activity::Working,
            _ if !read("children").is_empty() => Activity::Working,
            _ => Activity::BlockedOnIo,
        }
    }
}
