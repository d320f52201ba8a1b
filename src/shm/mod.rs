//! The store: where a process keeps its large values.
//!
//! A store is two private files without names, one in shared memory and one on disk for what does
//! not fit. Values are ranges of those files, so their number costs no descriptors, and the kernel
//! frees everything when the last process that uses a file ends.

mod arena;
mod budget;
mod copy;
mod ranges;
mod view;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use self::arena::Arena;
pub(crate) use self::arena::{Draft, Extent};
pub(crate) use self::view::{Tier, View};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::util::lock;

/// No disk is larger, and a file this long is made only by writing there.
const MAX_SPILL_BYTES: u64 = 1 << 60;

pub(crate) struct Store {
    memory: Arc<Arena>,
    /// Made on first use, because the temporary folder may be read-only and never needed.
    disk: Mutex<Option<Arc<Arena>>>,
    spill_dir: PathBuf,
    spilled: AtomicU64,
}

impl Store {
    /// Opens the store of one of `sharers` processes that divide the host's memory.
    pub(crate) fn open(config: &Config, sharers: usize) -> Result<Self> {
        let folder = config.store_dir();
        let budget = config
            .store_bytes
            .unwrap_or_else(|| budget::default(&folder, sharers));
        let memory = Arena::create(&folder, Tier::Memory, budget)
            .map_err(|cause| unusable("DISTA_STORE_DIR", &folder, cause))?;
        let store = Self {
            memory,
            disk: Mutex::default(),
            spill_dir: config.spill_dir(),
            spilled: AtomicU64::new(0),
        };
        if let Some(folder) = &config.spill_dir {
            store
                .disk()
                .map_err(|cause| unusable("DISTA_SPILL_DIR", folder, cause))?;
        }
        Ok(store)
    }

    /// Room for `len` bytes, in memory if the budget and the folder have it.
    pub(crate) fn allocate(&self, len: u64) -> Result<Draft> {
        if let Ok(draft) = self.memory.allocate(len) {
            return Ok(draft);
        }
        let spilled = self.disk().and_then(|disk| disk.allocate(len));
        let draft = spilled.map_err(|cause| {
            let folder = self.spill_dir.display();
            Error::io(
                format!("the store is full, and {len} bytes cannot spill to {folder}"),
                format!("{cause}; free space there, or set DISTA_SPILL_DIR"),
            )
        })?;
        self.spilled.fetch_add(1, Ordering::Relaxed);
        Ok(draft)
    }

    fn disk(&self) -> io::Result<Arc<Arena>> {
        let mut disk = lock(&self.disk);
        if let Some(arena) = &*disk {
            return Ok(Arc::clone(arena));
        }
        let arena = Arena::create(&self.spill_dir, Tier::Disk, MAX_SPILL_BYTES)?;
        *disk = Some(Arc::clone(&arena));
        Ok(arena)
    }

    /// Gives back, now, every page that holds no value.
    pub(crate) fn trim(&self) {
        self.memory.trim();
        if let Some(disk) = &*lock(&self.disk) {
            disk.trim();
        }
    }

    /// The shared memory in use, whether it holds values or waits to be reused.
    pub(crate) fn resident_bytes(&self) -> u64 {
        self.memory.resident_bytes()
    }

    /// How many values have gone to disk.
    pub(crate) fn spilled(&self) -> u64 {
        self.spilled.load(Ordering::Relaxed)
    }
}

fn unusable(variable: &str, folder: &Path, cause: io::Error) -> Error {
    Error::config(format!(
        "cannot use {variable} {}: {cause}; set it to a folder that exists and that this user can \
         write",
        folder.display()
    ))
}
