//! Reports a stack overflow as Rust does, in a process that never enters `main`.
//!
//! Rust sets up its own report just before `main`. Without it an overflow is a bare SIGSEGV.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr};

use nix::libc::{self, siginfo_t};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction, signal};

/// A fault this near the end of a stack is an overflow. Rust touches each page of a frame in turn.
const NEAR_BYTES: usize = 64 << 10;
const MESSAGE: &[u8] = b"a thread of a dista worker has overflowed its stack\n";

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The lowest address of this thread's stack, if it is watched.
    static STACK_END: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Like Rust, this leaves alone a handler that a library has installed.
pub(crate) fn install() -> io::Result<()> {
    let handler = SigHandler::SigAction(on_fault);
    let action = SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty());
    // SAFETY: `on_fault` makes only calls that a handler may, and the other action was in place.
    unsafe {
        let earlier = sigaction(Signal::SIGSEGV, &action)?;
        if let SigHandler::SigDfl = earlier.handler() {
            IS_INSTALLED.store(true, Relaxed);
        } else {
            sigaction(Signal::SIGSEGV, &earlier)?;
        }
    }
    Ok(())
}

extern "C" fn on_fault(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`.
    let address = unsafe { (*info).si_addr() }.addr();
    let stack_end = STACK_END.get();
    if stack_end.is_some_and(|end| end.abs_diff(address) < NEAR_BYTES) {
        // SAFETY: this reads only the constant.
        unsafe { libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len()) };
        std::process::abort();
    }
    // SAFETY: the default runs no code.
    let _ = unsafe { signal(Signal::SIGSEGV, SigHandler::SigDfl) };
    let _ = raise(Signal::SIGSEGV);
}

/// Has an overflow of this thread's stack reported, where Rust would not. The thread also needs an
/// alternate signal stack.
pub(crate) fn watch_this_thread() {
    if IS_INSTALLED.load(Relaxed) {
        STACK_END.set(stack_end());
    }
}

fn stack_end() -> Option<usize> {
    let mut attributes = MaybeUninit::uninit();
    let mut lowest = ptr::null_mut();
    let mut size = 0;
    // SAFETY: the attributes are read and destroyed only once the first call has filled them.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &raw mut lowest, &raw mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(lowest.addr())
}
