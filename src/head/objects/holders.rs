//! Which processes have the bytes of which objects.
//!
//! A stored object has one holder that answers for it. Any object may also have copies, which their
//! processes keep until they are told that it is freed.

use rustc_hash::FxHashMap;

use crate::id::{IdMap, ObjectId, PeerId};

#[derive(Default)]
pub(super) struct Holders {
    holdings: FxHashMap<PeerId, Holding>,
    copies: FxHashMap<ObjectId, Vec<PeerId>>,
}

#[derive(Default)]
struct Holding {
    objects: IdMap<ObjectId, ()>,
    bytes: u64,
}

impl Holders {
    pub(super) fn add(&mut self, holder: PeerId, id: ObjectId, size: u64) {
        let holding = self.holdings.entry(holder).or_default();
        holding.bytes += size;
        holding.objects.insert(id, ());
    }

    /// A value has gone, though the same holder may have another under its id.
    pub(super) fn subtract(&mut self, holder: PeerId, size: u64) {
        self.holdings
            .get_mut(&holder)
            .expect("a known holder")
            .bytes -= size;
    }

    pub(super) fn remove(&mut self, holder: PeerId, id: ObjectId) {
        let holding = self.holdings.get_mut(&holder).expect("a known holder");
        holding.objects.remove(id).expect("an object that it holds");
        if holding.objects.is_empty() {
            self.holdings.remove(&holder);
        }
    }

    pub(super) fn objects_of(&self, holder: PeerId) -> impl Iterator<Item = ObjectId> {
        let holding = self.holdings.get(&holder);
        holding
            .into_iter()
            .flat_map(|it| it.objects.iter().map(|(id, ())| id))
    }

    pub(super) fn count_of(&self, holder: PeerId) -> usize {
        self.holdings.get(&holder).map_or(0, |it| it.objects.len())
    }

    pub(super) fn bytes_of(&self, holder: PeerId) -> u64 {
        self.holdings
            .get(&holder)
            .map_or(0, |holding| holding.bytes)
    }

    pub(super) fn add_copy(&mut self, id: ObjectId, peer: PeerId) {
        self.copies.entry(id).or_default().push(peer);
    }

    #[inline]
    pub(super) fn take_copies(&mut self, id: ObjectId) -> Vec<PeerId> {
        if self.copies.is_empty() {
            return Vec::new();
        }
        self.copies.remove(&id).unwrap_or_default()
    }

    /// How many objects have a holder, and their bytes.
    #[cfg(test)]
    pub(super) fn totals(&self) -> (usize, u64) {
        let holdings = self.holdings.values();
        (
            holdings.clone().map(|it| it.objects.len()).sum(),
            holdings.map(|it| it.bytes).sum(),
        )
    }

    #[cfg(test)]
    pub(super) fn copied(&self) -> impl Iterator<Item = ObjectId> {
        self.copies.keys().copied()
    }
}
