//! The store: where a process keeps the values that do not travel through the head.
//!
//! A store is two private files without names, one in shared memory and one on disk for what does
//! not fit. A large value is a range of one file, and small values share a range. So their number
//! costs no descriptors, and the kernel frees everything when the last process that uses a file
//! ends.

mod arena;
mod budget;
mod copy;
mod packs;
mod ranges;
mod spill;
mod tiers;
mod view;

use std::os::fd::RawFd;
use std::sync::Arc;

pub(crate) use self::arena::{Draft, Extent};
pub(crate) use self::budget::{Share, memory_limit};
pub(crate) use self::copy::on_heap;
pub(crate) use self::packs::Slice;
use self::packs::{Packed, Packs};
use self::tiers::Tiers;
pub(crate) use self::view::{Tier, View};
use crate::config::Config;
use crate::error::Result;

/// The largest value that is packed with others, and copied to its readers rather than lent.
pub(crate) const MAX_PACKED_BYTES: usize = 64 << 10;

pub(crate) struct Store {
    tiers: Arc<Tiers>,
    packs: Arc<Packs>,
    budget: u64,
}

/// A stored value. Dropping it frees it, once its readers are done.
pub(crate) enum Blob {
    Large(Arc<Extent>),
    Small(Packed),
}

/// A reader's hold on the bytes of a [`Blob`].
pub(crate) enum Contents {
    Large(Arc<Extent>),
    Small(Slice),
}

impl Store {
    pub(crate) fn open(config: &Config, share: Share) -> Result<Self> {
        let budget = config
            .store_bytes
            .unwrap_or_else(|| budget::default(&config.store_dir(), share));
        let tiers = Arc::new(Tiers::open(config, budget)?);
        Ok(Self {
            packs: Packs::new(Arc::clone(&tiers)),
            tiers,
            budget,
        })
    }

    /// Stores the `len` bytes of `pieces`.
    pub(crate) fn write<'a>(
        &self,
        len: usize,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Blob> {
        Ok(match len {
            ..=MAX_PACKED_BYTES => Blob::Small(self.packs.write(len, pieces)?),
            _ => Blob::Large(Arc::new(self.tiers.write(len, pieces, 1)?)),
        })
    }

    /// Room for one large value.
    pub(crate) fn allocate(&self, len: u64) -> Result<Draft> {
        self.tiers.allocate(len, 1)
    }

    /// Gives back, now, every page that holds no value.
    pub(crate) fn trim(&self) {
        self.tiers.trim();
    }

    /// The shared memory that it may use.
    pub(crate) fn budget(&self) -> u64 {
        self.budget
    }

    /// The shared memory in use, whether it holds values or waits to be reused.
    pub(crate) fn resident_bytes(&self) -> u64 {
        self.tiers.memory().resident_bytes()
    }

    /// How many values have gone to disk.
    pub(crate) fn spilled(&self) -> u64 {
        self.tiers.spilled()
    }
}

impl Blob {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Large(extent) => extent.len(),
            Self::Small(packed) => packed.len(),
        }
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        match self {
            Self::Large(extent) => extent.descriptor(),
            Self::Small(packed) => packed.descriptor(),
        }
    }

    pub(crate) fn contents(&self) -> Contents {
        match self {
            Self::Large(extent) => Contents::Large(Arc::clone(extent)),
            Self::Small(packed) => Contents::Small(packed.slice()),
        }
    }
}
