//! Room for large values. Filling new memory is mostly page faults, and asking for all of the pages
//! at once saves them.
//!
//! Huge pages would save more. But that advice stays with the addresses, and whatever a task later
//! puts there would take 2 MiB for each byte that it touches.

use nix::libc::{_SC_PAGESIZE, MADV_POPULATE_WRITE, madvise, sysconf};

/// Less than this is likely to reuse memory that has its pages.
const LARGE_BYTES: usize = 4 << 20;

pub(crate) fn page_bytes() -> usize {
    // SAFETY: this only reads a constant of the system.
    unsafe { sysconf(_SC_PAGESIZE) as usize }
}

/// As [`Vec::reserve`], for a caller that is about to fill the room.
#[inline]
pub(super) fn reserve<T>(items: &mut Vec<T>, count: usize) {
    items.reserve(count);
    let len = count * size_of::<T>();
    if len >= LARGE_BYTES {
        let start = items.spare_capacity_mut().as_mut_ptr().cast::<u8>();
        let before = start.addr() % page_bytes();
        let first_page = start.wrapping_sub(before).cast();
        // SAFETY: this changes no byte, of the vector or of what shares its outer pages.
        unsafe { madvise(first_page, before + len, MADV_POPULATE_WRITE) };
    }
}
