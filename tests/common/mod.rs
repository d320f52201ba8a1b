//! What the tests share: waiting for conditions, gates, and real processes.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod cap;
mod cluster;
mod gate;
mod memory;
mod network;
mod process;
mod program;
pub mod samples;
mod watch;

use std::time::{Duration, Instant};

use dista::{ErrorKind, Runtime};

pub use self::cap::Cap;
pub use self::cluster::Cluster;
pub use self::gate::{Gate, Scratch, Tally};
pub use self::memory::{MIB, is_filled_with, occupied_bytes, private_bytes};
pub use self::network::{NEAR_IP, ip, isolate, on_far_host};
pub use self::process::{Process, is_alive, send_signal};
pub(crate) use self::program::programs;
pub use self::program::{PROGRAMS, this_binary};
pub use self::watch::{SHORT_KEEPALIVE, files_in};

/// How long anything may take on a loaded machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn local(workers: usize) -> Runtime {
    Runtime::builder().workers(workers).start().unwrap()
}

/// Waits until `check` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_fails<T>(result: dista::Result<T>, kind: ErrorKind, text: &str) {
    let Err(error) = result else {
        panic!("expected {kind:?} with {text:?}, and it succeeded")
    };
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "expected {kind:?} with {text:?}: {error:?}"
    );
}
