//! Finds and ends every process that a worker's tasks have started.
//!
//! A child may leave the worker's process group, clear its environment and lose its parent. It still
//! inherits resource limits. Linux has not enforced the limit on file locks since 2.4, so a worker
//! sets that one to a random number, its *mark*.

use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::ptr;

use nix::fcntl::{OFlag, open};
use nix::libc::{self, dirent64, rlim_t};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::Pid;

use crate::id::random_bytes;

/// Each sweep finds those that were started during the one before.
const MAX_SWEEPS: usize = 100;

#[derive(Clone, Copy)]
pub(super) struct Mark {
    value: rlim_t,
    /// The soft and the hard limit that the process started with.
    original: (rlim_t, rlim_t),
}

impl Mark {
    pub(super) fn random() -> nix::Result<Self> {
        Ok(Self {
            // Far from both the small numbers that people choose, and infinity.
            value: rlim_t::from_ne_bytes(random_bytes()) >> 2 | 1 << (rlim_t::BITS - 2),
            original: getrlimit(Resource::RLIMIT_LOCKS)?,
        })
    }

    /// Marks this process, and all that it starts from now on.
    pub(super) fn apply(self) {
        let _ = setrlimit(Resource::RLIMIT_LOCKS, self.value, self.original.1);
    }

    pub(super) fn remove(self) {
        let _ = setrlimit(Resource::RLIMIT_LOCKS, self.original.0, self.original.1);
    }

    fn is_on(self, process: Pid) -> bool {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        let pid = process.as_raw();
        // SAFETY: the call writes only to `limit`.
        let status = unsafe { libc::prlimit(pid, libc::RLIMIT_LOCKS, ptr::null(), &raw mut limit) };
        status == 0 && limit.rlim_cur == self.value
    }

    /// Kills every marked process but `worker`. This neither allocates nor locks.
    pub(super) fn kill_all(self, worker: Pid, mut killed: impl FnMut(Pid)) {
        // Zombies stay listed, so the end is a sweep that finds the same ones as the last.
        let mut last_sum = 0;
        for _ in 0..MAX_SWEEPS {
            let mut sum = 0;
            for_each_process(|process| {
                if process != worker && self.is_on(process) {
                    let _ = kill(process, Signal::SIGKILL);
                    killed(process);
                    sum += i64::from(process.as_raw());
                }
            });
            if std::mem::replace(&mut last_sum, sum) == sum {
                break;
            }
        }
    }
}

/// `read_dir` would allocate.
fn for_each_process(mut visit: impl FnMut(Pid)) {
    let Ok(folder) = open(c"/proc", OFlag::O_CLOEXEC, Mode::empty()) else {
        return;
    };
    let mut buffer = [0_u8; 4096];
    loop {
        let (start, room) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the call writes no more than `room` bytes.
        let len = unsafe { libc::syscall(libc::SYS_getdents64, folder.as_raw_fd(), start, room) };
        let Ok(len @ 1..) = usize::try_from(len) else {
            return;
        };
        let mut entries = &buffer[..len];
        while let Some(&[low, high, ..]) = entries.get(offset_of!(dirent64, d_reclen)..) {
            let (entry, rest) = entries.split_at(u16::from_ne_bytes([low, high]).into());
            let name = entry[offset_of!(dirent64, d_name)..].split(|&byte| byte == 0);
            let number = name
                .take(1)
                .find_map(|name| str::from_utf8(name).ok()?.parse().ok());
            if let Some(number @ 1..) = number {
                visit(Pid::from_raw(number));
            }
            entries = rest;
        }
    }
}
