//! Keeps tasks and their children from the worker's input.
//!
//! When a background process reads its terminal, the kernel stops that process's whole group.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use nix::libc;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{dup2_stdin, getpid, getsid};

use crate::linux::descriptors::placeholder;

/// Ctrl-C still reaches the worker, because it stays in its process group.
pub(super) fn detach() -> io::Result<()> {
    dup2_stdin(placeholder()?)?;
    for stop in [Signal::SIGTTIN, Signal::SIGTTOU] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { signal(stop, SigHandler::SigIgn) }?;
    }
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NONBLOCK);
    // A session's leader would hang up on the whole session.
    if getsid(None) != Ok(getpid())
        && let Ok(terminal) = options.open("/dev/tty")
    {
        // SAFETY: the request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
    Ok(())
}
