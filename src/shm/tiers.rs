//! A store's two files, and the choice between them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::arena::{Arena, Draft, Extent};
use super::spill;
use super::view::Tier;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::util::lock;

/// No disk is larger, and a file this long is made only by writing there.
const MAX_SPILL_BYTES: u64 = 1 << 60;
const PACKS_SPILL_AT_ONE_IN: u64 = 16;

pub(super) struct Tiers {
    memory: Arc<Arena>,
    /// Made on first use, because the folder may be read-only and never needed.
    disk: Mutex<Option<Arc<Arena>>>,
    spill_dir: PathBuf,
    spilled: AtomicU64,
}

impl Tiers {
    pub(super) fn open(config: &Config, budget: u64) -> Result<Self> {
        let folder = config.store_dir();
        let memory = Arena::create(&folder, Tier::Memory, budget)
            .map_err(|cause| unusable("DISTA_STORE_DIR", &folder, cause))?;
        let tiers = Self {
            memory,
            disk: Mutex::default(),
            // A task may change the current folder.
            spill_dir: std::path::absolute(spill::folder(config))?,
            spilled: AtomicU64::new(0),
        };
        if let Some(folder) = &config.spill_dir {
            tiers
                .disk()
                .map_err(|cause| unusable("DISTA_SPILL_DIR", folder, cause))?;
        }
        Ok(tiers)
    }

    /// Room for so many `values` of `len` bytes in all: in memory if the budget and the folder have
    /// it, and else on disk.
    pub(super) fn allocate(&self, len: u64, values: u32) -> Result<Draft> {
        if let Ok(draft) = self.memory.allocate(len) {
            return Ok(draft);
        }
        self.allocate_on_disk(len, values)
    }

    fn allocate_on_disk(&self, len: u64, values: u32) -> Result<Draft> {
        let spilled = self.disk().and_then(|disk| disk.allocate(len));
        let draft = spilled.map_err(|cause| self.cannot_spill(len, cause))?;
        self.spilled.fetch_add(values.into(), Ordering::Relaxed);
        Ok(draft)
    }

    pub(super) fn write<'a>(
        &self,
        len: usize,
        pieces: impl Iterator<Item = &'a [u8]>,
        values: u32,
    ) -> Result<Extent> {
        self.allocate(len as u64, values)?
            .write_from(pieces)
            .map_err(|cause| self.cannot_spill(len as u64, cause))
    }

    /// Packs spill early. Their values are copied to readers, which the page cache serves as well,
    /// and the record of each value needs memory that cannot spill.
    pub(super) fn write_pack(&self, bytes: &[u8], values: u32) -> Result<Extent> {
        if self.memory.is_fuller_than_one_in(PACKS_SPILL_AT_ONE_IN)
            && let Ok(draft) = self.allocate_on_disk(bytes.len() as u64, values)
            && let Ok(extent) = draft.write_from([bytes].into_iter())
        {
            return Ok(extent);
        }
        self.write(bytes.len(), [bytes].into_iter(), values)
    }

    fn cannot_spill(&self, len: u64, cause: io::Error) -> Error {
        let folder = self.spill_dir.display();
        Error::io(
            format!("the store is full, and {len} bytes cannot spill to {folder}"),
            format!("{cause}; free space there, or set DISTA_SPILL_DIR"),
        )
    }

    pub(super) fn memory(&self) -> &Arena {
        &self.memory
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

    pub(super) fn trim(&self) {
        self.memory.trim();
        if let Some(disk) = &*lock(&self.disk) {
            disk.trim();
        }
    }

    pub(super) fn spilled(&self) -> u64 {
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
