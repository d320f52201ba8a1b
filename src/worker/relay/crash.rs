//! Holds a dying worker back until its last words are with the head, and so ahead of its error.
//!
//! Nothing runs after SIGKILL or `_exit`. The keeper then saves them, in the worker's own output.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use nix::libc::{self, siginfo_t};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use super::{RELAY, flush_c_stdout};

const FATAL: [Signal; 6] = [
    Signal::SIGABRT,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGSEGV,
    Signal::SIGTRAP,
];
/// Rust's own alternate stack is too small for its report of an overflow and our handler together.
const SIGNAL_STACK_BYTES: usize = 128 << 10;

static EARLIER: [OnceLock<SigAction>; FATAL.len()] = [const { OnceLock::new() }; FATAL.len()];

pub(super) fn install_handlers() {
    // After a stack overflow, only the alternate stack has room.
    let handler = SigHandler::SigAction(on_signal);
    let action = SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty());
    for (signal, earlier) in FATAL.into_iter().zip(&EARLIER) {
        // SAFETY: the handler uses only atomics, and calls that a signal handler may make.
        if let Ok(replaced) = unsafe { sigaction(signal, &action) } {
            let _ = earlier.set(replaced);
        }
    }
    // SAFETY: the function may run at any time.
    unsafe { libc::atexit(on_exit) };
}

/// Lets the handlers run on this thread after its stack has overflowed, until this is dropped.
pub(in crate::worker) struct SignalStack {
    _memory: Vec<u8>,
    earlier: libc::stack_t,
}

impl SignalStack {
    pub(in crate::worker) fn install() -> Self {
        crate::linux::overflow::watch_this_thread();
        let mut memory = Vec::<u8>::with_capacity(SIGNAL_STACK_BYTES);
        let stack = libc::stack_t {
            ss_sp: memory.as_mut_ptr().cast(),
            ss_flags: 0,
            ss_size: SIGNAL_STACK_BYTES,
        };
        let mut earlier = libc::stack_t {
            ss_sp: ptr::null_mut(),
            ss_flags: libc::SS_DISABLE,
            ss_size: 0,
        };
        // SAFETY: the memory is freed only after `drop`, which cannot run on another thread.
        unsafe { libc::sigaltstack(&raw const stack, &raw mut earlier) };
        Self {
            _memory: memory,
            earlier,
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: this was the thread's alternate stack before, and its owner outlives us.
        unsafe { libc::sigaltstack(&raw const self.earlier, ptr::null_mut()) };
    }
}

fn settle() {
    if let Some(relay) = RELAY.get() {
        relay.settle();
    }
}

extern "C" fn on_exit() {
    flush_c_stdout();
    settle();
}

extern "C" fn on_signal(number: c_int, info: *mut siginfo_t, _: *mut c_void) {
    settle();
    for (signal, earlier) in FATAL.into_iter().zip(&EARLIER) {
        if signal as c_int == number
            && let Some(earlier) = earlier.get()
        {
            // SAFETY: this was the signal's action before.
            let _ = unsafe { sigaction(signal, earlier) };
            // A fault happens again on return, with the address that Rust's own handler looks at.
            // SAFETY: the kernel passes a valid `info`.
            if unsafe { (*info).si_code } <= 0 || signal == Signal::SIGTRAP {
                let _ = raise(signal);
            }
        }
    }
}
