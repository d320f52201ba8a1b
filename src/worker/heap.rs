//! Keeps a busy worker's heap warm. Page faults, not copies, are most of what a large value costs.
//! This is for glibc's allocator; with any other it does nothing.

/// From now on, freed memory stays in the process until [`give_back`].
pub(super) fn keep_warm() {
    #[cfg(target_env = "gnu")]
    glibc::keep(true);
}

/// Gives back the free memory of this thread's heap, and what can be reached of the others'.
pub(super) fn give_back() {
    #[cfg(target_env = "gnu")]
    glibc::give_back();
}

#[cfg(target_env = "gnu")]
mod glibc {
    use nix::libc::{self, M_MMAP_MAX, M_TOP_PAD, M_TRIM_THRESHOLD, c_int};

    /// A thread's heap is a chain of pieces of this size. An empty one is kept only as padding.
    const PIECE_BYTES: c_int = 64 << 20;
    /// Only freeing this much makes the allocator look at the top of a thread's heap.
    const NUDGE_BYTES: usize = 64 << 10;

    pub(super) fn keep(keeps: bool) {
        let (threshold, padding) = if keeps { (-1, PIECE_BYTES) } else { (0, 0) };
        for (name, value) in [
            (M_MMAP_MAX, 0),
            (M_TRIM_THRESHOLD, threshold),
            (M_TOP_PAD, padding),
        ] {
            // SAFETY: this only tunes the allocator, under its own lock.
            unsafe { libc::mallopt(name, value) };
        }
    }

    pub(super) fn give_back() {
        keep(false);
        drop(std::hint::black_box(Vec::<u8>::with_capacity(NUDGE_BYTES)));
        // SAFETY: this touches only free memory, under the allocator's own lock.
        unsafe { libc::malloc_trim(0) };
        keep(true);
    }
}
