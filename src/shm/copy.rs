//! Copying values.

use std::io;
use std::sync::{Arc, Mutex};
use std::thread;

use crate::codec::Shared;
use crate::config::cores;
use crate::util::lock;

/// A chunk is large enough to be worth a thread. It is small enough that a thread which gets no
/// core leaves most of its share to the others.
const CHUNK_BYTES: usize = 4 << 20;
const MAX_THREADS: usize = 4;

/// Uses several cores for a large value, because one cannot use all of memory's bandwidth.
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

/// Bytes on the heap, aligned for any column of a batch.
struct Aligned {
    words: Box<[u128]>,
    len: usize,
}

impl AsRef<[u8]> for Aligned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the words are initialised, and span at least `len` bytes.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), self.len) }
    }
}

/// A small value of `len` bytes, which `fill` provides.
pub(crate) fn on_heap(
    len: usize,
    fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
) -> io::Result<Shared> {
    let mut words = vec![0_u128; len.div_ceil(size_of::<u128>())].into_boxed_slice();
    // SAFETY: the words span at least `len` bytes, and any bytes make a word.
    fill(unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), len) })?;
    Ok(Arc::new(Aligned { words, len }))
}
