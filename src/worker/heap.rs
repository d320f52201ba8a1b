//! Keeps a busy worker's heap warm. Page faults, not copies, are most of what a large value costs.
//! This is for glibc's allocator; with any other it does nothing.

/// From now on, freed memory stays in the process until [`give_back`].
pub(super) fn keep_warm() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only tune the allocator, under its own lock.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_MAX, 0);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, -1);
    }
}

pub(super) fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches only free memory, under the allocator's own lock.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
