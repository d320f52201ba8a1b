//! Small values, stored side by side.
//!
//! Values are appended to the *open* pack, which is on the heap. A full pack is *sealed*: it becomes
//! one extent of the store, in memory or on disk. A pack goes when its last value is freed, and the
//! survivors of a pack that is mostly freed move to the open one.
//!
//! Values can move because they are never lent. A reader takes a [`Slice`], which keeps the sealed
//! pack as it was, and copies the bytes.

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::arena::Extent;
use super::tiers::Tiers;
use crate::error::Result;
use crate::util::{lock, spawn};

const PACK_BYTES: usize = 256 << 10;
/// Bounds a pack of empty or tiny values.
const PACK_VALUES: usize = 8 << 10;
/// How long a sparse pack is left alone. Values are often freed in runs, which soon empty it.
const GRACE: Duration = Duration::from_millis(500);

pub(super) struct Packs {
    tiers: Arc<Tiers>,
    /// Held by whoever appends, so that the table need not be locked while a pack goes to disk.
    writer: Mutex<()>,
    table: Mutex<Table>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct PackId(u64);

/// An index into [`Table::places`].
#[derive(Clone, Copy)]
struct Slot(u32);

#[derive(Clone, Copy)]
struct Place {
    pack: PackId,
    offset: u32,
    len: u32,
}

#[derive(Default)]
struct Table {
    places: Vec<Option<Place>>,
    vacant: Vec<Slot>,
    packs: FxHashMap<PackId, Pack>,
    open: PackId,
    open_bytes: Vec<u8>,
    /// The sealed packs of which less than half is alive.
    sparse: FxHashSet<PackId>,
    /// Whether a thread is in `compact_while_sparse`.
    has_compactor: bool,
    /// The file that the latest pack went to.
    latest_file: Option<RawFd>,
}

#[derive(Default)]
struct Pack {
    /// `None` while it is open.
    extent: Option<Arc<Extent>>,
    /// Every slot that has pointed here. Some have been freed or reused since.
    slots: Vec<Slot>,
    live_values: u32,
    live_bytes: u32,
}

impl Table {
    fn place(&self, slot: Slot) -> Place {
        self.places[slot.0 as usize].expect("a slot in use")
    }

    fn place_in(&self, pack: PackId, slot: Slot) -> Option<Place> {
        let place = *self.places.get(slot.0 as usize)?;
        place.filter(|place| place.pack == pack)
    }

    fn has_room(&self, len: usize) -> bool {
        self.packs.get(&self.open).is_none_or(|pack| {
            pack.slots.len() < PACK_VALUES && self.open_bytes.len() + len <= PACK_BYTES
        })
    }

    fn vacant_slot(&mut self) -> Slot {
        self.vacant.pop().unwrap_or_else(|| {
            self.places.push(None);
            Slot(u32::try_from(self.places.len() - 1).expect("fewer than 2^32 values"))
        })
    }

    fn append<'a>(&mut self, slot: Slot, pieces: impl Iterator<Item = &'a [u8]>) {
        let offset = self.open_bytes.len();
        for piece in pieces {
            self.open_bytes.extend_from_slice(piece);
        }
        let place = Place {
            pack: self.open,
            offset: offset as u32,
            len: (self.open_bytes.len() - offset) as u32,
        };
        self.places[slot.0 as usize] = Some(place);
        let pack = self.packs.entry(self.open).or_default();
        pack.slots.push(slot);
        pack.live_values += 1;
        pack.live_bytes += place.len;
    }

    /// Takes a value out of its pack.
    fn detach(&mut self, place: Place) {
        let pack = self.packs.get_mut(&place.pack).expect("a pack in use");
        pack.live_values -= 1;
        pack.live_bytes -= place.len;
        if pack.live_values > 0 {
            return self.note_if_sparse(place.pack);
        }
        self.packs.remove(&place.pack);
        self.sparse.remove(&place.pack);
        if place.pack == self.open {
            self.open_bytes.clear();
        }
    }

    fn note_if_sparse(&mut self, id: PackId) {
        let pack = &self.packs[&id];
        if let Some(extent) = &pack.extent
            && u64::from(pack.live_bytes) * 2 < extent.len()
        {
            self.sparse.insert(id);
        }
    }

    fn free(&mut self, slot: Slot) {
        self.detach(self.place(slot));
        self.places[slot.0 as usize] = None;
        self.vacant.push(slot);
        if self.packs.is_empty() {
            self.places = Vec::new();
            self.vacant = Vec::new();
        }
    }
}

impl Packs {
    pub(super) fn new(tiers: Arc<Tiers>) -> Arc<Self> {
        Arc::new(Self {
            tiers,
            writer: Mutex::default(),
            table: Mutex::default(),
        })
    }

    pub(super) fn write<'a>(
        self: &Arc<Self>,
        len: usize,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Packed> {
        let _writer = lock(&self.writer);
        let mut table = self.make_room(len)?;
        let slot = table.vacant_slot();
        table.append(slot, pieces);
        Ok(Packed {
            packs: Arc::clone(self),
            slot,
            len: len as u32,
        })
    }

    /// Seals the open pack unless `len` more bytes fit in it. The caller holds `writer`.
    fn make_room(self: &Arc<Self>, len: usize) -> Result<MutexGuard<'_, Table>> {
        let table = lock(&self.table);
        if table.has_room(len) {
            return Ok(table);
        }
        let id = table.open;
        let values = table.packs[&id].live_values;
        let bytes = table.open_bytes.clone();
        drop(table);
        let extent = self.tiers.write_pack(&bytes, values)?;

        let mut table = lock(&self.table);
        table.latest_file = Some(extent.descriptor());
        table.open = PackId(id.0 + 1);
        table.open_bytes.clear();
        // All of its values may have been freed meanwhile.
        if let Some(pack) = table.packs.get_mut(&id) {
            pack.extent = Some(Arc::new(extent));
            pack.slots.shrink_to_fit();
            table.note_if_sparse(id);
            self.start_compactor(&mut table);
        }
        Ok(table)
    }

    fn start_compactor(self: &Arc<Self>, table: &mut Table) {
        if !table.has_compactor && !table.sparse.is_empty() {
            let packs = Arc::downgrade(self);
            table.has_compactor =
                spawn("compact", move || Self::compact_while_sparse(&packs)).is_ok();
        }
    }

    fn compact_while_sparse(packs: &Weak<Self>) {
        let mut due = Vec::new();
        while let Some(packs) = packs.upgrade() {
            // If there is no room to move to, the values stay where they are until the next round.
            let _ = due.into_iter().try_for_each(|id| packs.compact(id));
            let mut table = lock(&packs.table);
            table.has_compactor = !table.sparse.is_empty();
            if !table.has_compactor {
                return;
            }
            due = table.sparse.iter().copied().collect();
            drop(table);
            drop(packs);
            thread::sleep(GRACE);
        }
    }

    /// Moves what is alive in a sealed pack to the open one.
    fn compact(self: &Arc<Self>, id: PackId) -> Result<()> {
        let contents = |pack: &Pack| Some((pack.extent.clone()?, pack.slots.clone()));
        let Some((extent, slots)) = lock(&self.table).packs.get(&id).and_then(contents) else {
            return Ok(());
        };
        let mut bytes = vec![0; extent.len() as usize];
        extent.read_at(0, &mut bytes)?;

        let _writer = lock(&self.writer);
        for slot in slots {
            let Some(place) = lock(&self.table).place_in(id, slot) else {
                continue;
            };
            let mut table = self.make_room(place.len as usize)?;
            if table.place_in(id, slot).is_some() {
                let value = &bytes[place.offset as usize..][..place.len as usize];
                table.append(slot, [value].into_iter());
                table.detach(place);
            }
        }
        Ok(())
    }
}

/// A small stored value. Dropping it frees it.
pub(crate) struct Packed {
    packs: Arc<Packs>,
    slot: Slot,
    len: u32,
}

impl Packed {
    pub(super) fn len(&self) -> u64 {
        self.len.into()
    }

    /// The file that packs go to at present. The value itself may move.
    pub(super) fn descriptor(&self) -> RawFd {
        let latest = lock(&self.packs.table).latest_file;
        latest.unwrap_or_else(|| self.packs.tiers.memory().descriptor())
    }

    pub(super) fn slice(&self) -> Slice {
        let table = lock(&self.packs.table);
        let Place { pack, offset, len } = table.place(self.slot);
        match &table.packs[&pack].extent {
            Some(extent) => Slice::Sealed {
                extent: Arc::clone(extent),
                offset,
                len,
            },
            None => Slice::Open(table.open_bytes[offset as usize..][..len as usize].into()),
        }
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        let mut table = lock(&self.packs.table);
        table.free(self.slot);
        self.packs.start_compactor(&mut table);
    }
}

/// Packed bytes that can be read with no lock, even after their value has moved or been freed.
pub(crate) enum Slice {
    Open(Box<[u8]>),
    Sealed {
        extent: Arc<Extent>,
        offset: u32,
        len: u32,
    },
}

impl Slice {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Open(bytes) => bytes.len(),
            Self::Sealed { len, .. } => *len as usize,
        }
    }

    /// Grows to cover `next`, if that directly follows, so that one read gets both.
    pub(crate) fn absorb(&mut self, next: &Self) -> bool {
        if let Self::Sealed {
            extent,
            offset,
            len,
        } = self
            && let Self::Sealed {
                extent: next_extent,
                offset: next_offset,
                len: next_len,
            } = next
            && Arc::ptr_eq(extent, next_extent)
            && *offset + *len == *next_offset
        {
            *len += next_len;
            return true;
        }
        false
    }

    /// Fills `out`, which is as long as this slice.
    pub(crate) fn read(&self, out: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Open(bytes) => out.copy_from_slice(bytes),
            Self::Sealed { extent, offset, .. } => extent.read_at(u64::from(*offset), out)?,
        }
        Ok(())
    }
}
