//! Gives an idle process's free heap back to the system.
//!
//! No setting of the allocator is changed, so that a task needs the memory that it would in `main`.

/// This is for glibc's allocator; with any other it does nothing.
pub(crate) fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches only free memory, under the allocator's own lock.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
