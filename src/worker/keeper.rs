//! A process that sleeps until its worker has gone, however that came about. It then writes the
//! worker's last words, and ends what the worker's tasks had started.
//!
//! The worker may have threads when it forks the keeper, so the keeper only makes system calls.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc::{self, c_uint};
use nix::sys::prctl::set_name;
use nix::sys::signal::SigSet;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpid, pipe2, setsid};

use super::descendants::Mark;
use super::relay::Relay;
use crate::process::exit;
use crate::util::uninterrupted;

/// No descriptor that was opened this early has a higher number.
const MAX_DESCRIPTOR: RawFd = 1 << 16;

/// The keeper wakes when this is closed, which running the executable again does too.
pub(super) struct Keeper {
    _lifeline: OwnedFd,
}

impl Keeper {
    /// The first process of a container gets none, because the kernel ends all others with it.
    pub(super) fn start(relay: &mut Relay, mark: Mark) -> io::Result<Option<Self>> {
        let worker = getpid();
        if worker.as_raw() == 1 {
            return Ok(None);
        }
        let (watched, lifeline) = pipe2(OFlag::O_CLOEXEC)?;
        let mut kept: Vec<_> = relay.descriptors().chain([watched.as_raw_fd()]).collect();
        kept.sort_unstable();
        // SAFETY: the child neither allocates nor locks, and never returns.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            let _ = uninterrupted(|| waitpid(child, None));
            return Ok(Some(Self {
                _lifeline: lifeline,
            }));
        }
        // Signals for the worker's group must not end it, and a task's `wait` must not find it.
        let _ = SigSet::all().thread_block();
        let _ = setsid();
        let _ = set_name(c"dista-keeper");
        // SAFETY: as above.
        if let Ok(ForkResult::Child) = unsafe { fork() } {
            close_all_but(&kept);
            await_end(worker, &watched);
            relay.write_remains();
            mark.kill_all(worker, |_| {});
        }
        exit(0)
    }
}

/// `kept` is sorted.
fn close_all_but(kept: &[RawFd]) {
    let mut first = 0;
    for &next in kept.iter().chain(&[RawFd::MAX]) {
        // SAFETY: the owners of these descriptors never run again in this process.
        unsafe {
            let (low, high) = (first as c_uint, (next - 1) as c_uint);
            if first < next && libc::syscall(libc::SYS_close_range, low, high, 0) != 0 {
                for descriptor in first..next.min(MAX_DESCRIPTOR) {
                    libc::close(descriptor);
                }
            }
        }
        first = next.saturating_add(1);
    }
}

fn await_end(worker: Pid, lifeline: &OwnedFd) {
    // A child that a task has forked keeps the lifeline open. `poll` skips this if it has failed.
    // SAFETY: the call takes no pointer.
    let process = unsafe { libc::syscall(libc::SYS_pidfd_open, worker.as_raw(), 0) } as RawFd;
    let mut watched = [lifeline.as_raw_fd(), process].map(|fd| libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    });
    // SAFETY: the array has two entries.
    let _ = uninterrupted(|| Errno::result(unsafe { libc::poll(watched.as_mut_ptr(), 2, -1) }));
}
