//! What a head or a worker does to its own process. A driver does none of this.

use std::io::Write;

use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Writes out what Rust and C have buffered.
pub(crate) fn flush_output() {
    let _ = std::io::stdout().flush();
    // SAFETY: a null stream means all of them.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Ends the process without its exit handlers: tasks may still be running, and after a fork the
/// handlers are the supervisor's.
pub(crate) fn exit(status: i32) -> ! {
    signal_hook::low_level::exit(status)
}

/// A large cluster has more links than the usual soft limit allows.
pub(crate) fn allow_many_descriptors() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 16).max(soft), hard);
    }
}
