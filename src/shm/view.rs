//! Reading a store's file, whether it is ours or another process's.

use std::fs::File;
use std::io;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{MmapOptions, MmapRaw};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::budget::address_space;
use crate::codec::Shared;
use crate::util::lock;

/// The values within one segment of a file share a mapping, because a process may have only about
/// 65,000. Where address space is scarce, segments are so small that this many would fill it.
const MAX_SEGMENTS: u64 = 32 << 10;
const MIN_SEGMENT_BYTES: u64 = 64 << 10;
const MAX_SEGMENT_BYTES: u64 = 64 << 20;

/// Which of a store's two files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Tier {
    Memory,
    Disk,
}

pub(crate) struct View {
    pub(super) file: File,
    /// A memory file is mapped once, so that a range which is reused needs no page faults. A disk
    /// file has no bound, and is mapped only where it is being read. So is any file if address
    /// space is scarce.
    pub(super) whole: Option<Arc<MmapRaw>>,
    segment_bytes: u64,
    /// The mappings of segments, by where they start.
    segments: Mutex<FxHashMap<u64, Weak<MmapRaw>>>,
}

impl View {
    pub(super) fn new(file: File, whole: Option<MmapRaw>) -> Self {
        let segment_bytes = (address_space().unwrap_or(u64::MAX) / MAX_SEGMENTS)
            .clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES)
            .next_power_of_two();
        Self {
            file,
            segment_bytes,
            whole: whole.map(Arc::new),
            segments: Mutex::default(),
        }
    }

    /// A read-only view of another process's file.
    pub(crate) fn of(file: File, tier: Tier) -> io::Result<Self> {
        let maps_whole = tier == Tier::Memory && address_space().is_none();
        let whole = maps_whole.then(|| MmapOptions::new().map_raw_read_only(&file));
        Ok(Self::new(file, whole.transpose()?))
    }

    /// The `len` bytes at `start`, which keep `owner` alive.
    ///
    /// # Safety
    ///
    /// Nobody may write to that range, or give its pages back, until `owner` is dropped.
    pub(crate) unsafe fn bytes<K>(&self, start: u64, len: u64, owner: K) -> io::Result<Shared>
    where
        K: Send + Sync + RefUnwindSafe + 'static,
    {
        let size = match &self.whole {
            Some(whole) => whole.len() as u64,
            None => self.file.metadata()?.len(),
        };
        if start.checked_add(len).is_none_or(|end| end > size) {
            return Err(io::Error::other("a value lies outside its store"));
        }
        let len = usize::try_from(len).map_err(io::Error::other)?;
        let (mapping, start) = match &self.whole {
            Some(whole) => (Arc::clone(whole), start as usize),
            None => self.map_around(start, len)?,
        };
        Ok(Arc::new(Window {
            mapping,
            start,
            len,
            _owner: owner,
        }))
    }

    /// A mapping that has the `len` bytes at `start`, and where they are in it.
    fn map_around(&self, start: u64, len: usize) -> io::Result<(Arc<MmapRaw>, usize)> {
        let map = |start, len| {
            MmapOptions::new()
                .offset(start)
                .len(len)
                .map_raw_read_only(&self.file)
                .map(Arc::new)
        };
        let offset = start % self.segment_bytes;
        if offset + len as u64 > self.segment_bytes {
            return Ok((map(start, len)?, 0));
        }
        let mut segments = lock(&self.segments);
        if segments.len() == segments.capacity() {
            segments.retain(|_, segment| segment.strong_count() > 0);
        }
        let known = segments.entry(start - offset).or_default();
        // A segment may reach past the end of the file. Nothing is read there until the file grows.
        let segment = known
            .upgrade()
            .map_or_else(|| map(start - offset, self.segment_bytes as usize), Ok)?;
        *known = Arc::downgrade(&segment);
        Ok((segment, offset as usize))
    }
}

struct Window<K> {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
    _owner: K,
}

impl<K> AsRef<[u8]> for Window<K> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range was checked against the mapping, which lives as long as `self`, and
        // the owner keeps the bytes unchanged.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.start), self.len) }
    }
}
