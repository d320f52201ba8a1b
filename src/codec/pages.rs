//! Room for large values. Filling new memory is mostly page faults, and a huge page takes one
//! where small ones take 512.

use nix::libc::{MADV_HUGEPAGE, madvise};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// As [`Vec::reserve`], for a caller that is about to fill the room.
#[inline]
pub(super) fn reserve<T>(items: &mut Vec<T>, count: usize) {
    items.reserve(count);
    let bytes = count * size_of::<T>();
    if bytes >= 2 * HUGE_PAGE_BYTES {
        let room = items.spare_capacity_mut().as_mut_ptr().cast::<u8>();
        let skipped = room.align_offset(HUGE_PAGE_BYTES);
        let len = (bytes - skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        // SAFETY: the range lies within the vector's room, and the advice changes no byte.
        unsafe { madvise(room.add(skipped).cast(), len, MADV_HUGEPAGE) };
    }
}
