//! Copies large values on several cores, because one core cannot use all of memory's bandwidth.

use std::sync::Mutex;
use std::thread;

use crate::config::cores;
use crate::util::lock;

/// A chunk is large enough to be worth a thread. It is small enough that a thread which gets no
/// core leaves most of its share to the others.
const CHUNK_BYTES: usize = 4 << 20;
const MAX_THREADS: usize = 4;

pub(super) fn copy(from: &[u8], to: &mut [u8]) {
    if from.len() < 4 * CHUNK_BYTES {
        return to.copy_from_slice(from);
    }
    let chunks = Mutex::new(from.chunks(CHUNK_BYTES).zip(to.chunks_mut(CHUNK_BYTES)));
    let work = || {
        for (from, to) in std::iter::from_fn(|| lock(&chunks).next()) {
            to.copy_from_slice(from);
        }
    };
    thread::scope(|scope| {
        for _ in 1..cores().min(MAX_THREADS) {
            // If a thread cannot start, the others copy its share.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}
