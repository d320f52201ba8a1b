//! Reading a store's file, whether it is ours or another process's.

use std::fs::File;
use std::io;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use serde::{Deserialize, Serialize};

use crate::codec::Shared;

/// Which of a store's two files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Tier {
    Memory,
    Disk,
}

pub(crate) struct View {
    pub(super) file: File,
    /// A memory file is mapped once, so that a range which is reused needs no page faults. A disk
    /// file has no bound, and is mapped a value at a time.
    pub(super) whole: Option<Arc<MmapRaw>>,
}

impl View {
    /// A read-only view of another process's file.
    pub(crate) fn of(file: File, tier: Tier) -> io::Result<Self> {
        let whole = (tier == Tier::Memory).then(|| MmapOptions::new().map_raw_read_only(&file));
        Ok(Self { whole: whole.transpose()?.map(Arc::new), file })
    }

    /// The `len` bytes at `start`, which keep `keeper` alive.
    ///
    /// # Safety
    ///
    /// Nobody may write to that range, or give its pages back, until `keeper` is dropped.
    pub(crate) unsafe fn bytes<K>(&self, start: u64, len: u64, keeper: K) -> io::Result<Shared>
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
            None => {
                let own =
                    MmapOptions::new().offset(start).len(len).map_raw_read_only(&self.file)?;
                (Arc::new(own), 0)
            }
        };
        Ok(Arc::new(Window { mapping, start, len, _keeper: keeper }))
    }
}

struct Window<K> {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
    _keeper: K,
}

impl<K> AsRef<[u8]> for Window<K> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range was checked against the mapping, which lives as long as `self`, and
        // the keeper holds the bytes still.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.start), self.len) }
    }
}
