//! The signals of local mode's processes. The driver's own are left alone.
//!
//! These are handlers rather than masks, because a mask holds for one thread only, and a library's
//! constructor may have started others.

use std::ffi::c_int;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::close;

/// The socket to which SIGCHLD's handler writes, or -1.
static CHILD_EXITS: AtomicI32 = AtomicI32::new(-1);

/// Returns the handler that it had.
///
/// # Safety
///
/// `handler` must do only what a signal handler may.
unsafe fn set(signal: Signal, handler: SigHandler) -> io::Result<SigHandler> {
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the caller vouches for the new handler, and the old one is never called.
    Ok(unsafe { sigaction(signal, &action) }?.handler())
}

/// systemd and Slurm signal every process of a job. Whether the run ends then is for the driver to
/// decide, and the others end with it.
pub(super) fn outlast_requests_to_stop() -> io::Result<()> {
    /// Tasks' children would inherit an ignored signal, but do not inherit a handler.
    extern "C" fn do_nothing(_: c_int) {}

    // SAFETY: each of these runs no code, or an empty function.
    unsafe {
        // Rust does this just before `main`.
        set(Signal::SIGPIPE, SigHandler::SigIgn)?;
        // We are not in the terminal's group, and writing to it must not stop us.
        set(Signal::SIGTTOU, SigHandler::SigIgn)?;
        for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
            // What `nohup` has ignored stays ignored.
            if let SigHandler::SigIgn = set(signal, SigHandler::Handler(do_nothing))? {
                set(signal, SigHandler::SigIgn)?;
            }
        }
    }
    Ok(())
}

/// Becomes readable when a child ends. A process makes one at most.
pub(super) struct ChildExits(UnixStream);

impl ChildExits {
    pub(super) fn watch() -> io::Result<Self> {
        extern "C" fn note(_: c_int) {
            let errno = Errno::last_raw();
            // SAFETY: this reads one byte of a literal. If the socket is full, it is readable anyway.
            unsafe { libc::write(CHILD_EXITS.load(SeqCst), b"!".as_ptr().cast(), 1) };
            Errno::set_raw(errno);
        }

        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        CHILD_EXITS.store(writer.into_raw_fd(), SeqCst);
        // SAFETY: `note` only calls `write`, and leaves errno as it was.
        unsafe { set(Signal::SIGCHLD, SigHandler::Handler(note)) }?;
        Ok(Self(reader))
    }

    /// Call this before reaping, so that no later exit goes unseen.
    pub(super) fn clear(&self) {
        while (&self.0).read(&mut [0; 256]).is_ok_and(|len| len > 0) {}
    }
}

impl AsFd for ChildExits {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Undoes [`ChildExits::watch`] in a fork, which has one thread.
pub(super) fn forget_children() -> io::Result<()> {
    // SAFETY: the default runs no code.
    unsafe { set(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    Ok(close(CHILD_EXITS.swap(-1, SeqCst))?)
}
