//! Room for large values. Filling new memory is mostly page faults, and a huge page takes one
//! where small ones take 512.

use nix::libc::{MADV_HUGEPAGE, madvise};

const PAGE_BYTES: usize = 4 << 10;
/// Less than this may hold no whole huge page.
const LARGE_BYTES: usize = 4 << 20;

/// As [`Vec::reserve`], for a caller that is about to fill the room.
#[inline]
pub(super) fn reserve<T>(items: &mut Vec<T>, count: usize) {
    items.reserve(count);
    if count * size_of::<T>() >= LARGE_BYTES {
        // The advice covers the whole vector. Advice for a part would split its mapping, and
        // growing the vector would then copy it.
        let start = items.as_mut_ptr().cast::<u8>();
        let before = start.addr() % PAGE_BYTES;
        let len = before + items.capacity() * size_of::<T>();
        // SAFETY: this advice changes no byte, of the vector or of what shares its outer pages.
        unsafe { madvise(start.wrapping_sub(before).cast(), len, MADV_HUGEPAGE) };
    }
}
