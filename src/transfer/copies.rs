//! Other holders' values, kept for later readers in this process.
//!
//! The copies have a limit, past which the least recently used go. A copy that someone is reading
//! stays, because dropping it would free nothing. So does the newest, however large it is.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::link::Fetched;
use crate::id::{ObjectId, PeerId};

/// The limit of a process with little or no store. Its copies spill.
const MIN_LIMIT_BYTES: u64 = 16 << 20;
/// What the tables spend on one copy.
const OVERHEAD_BYTES: u64 = 256;
/// How many small values are remembered as having been fetched once.
const MAX_SEEN: usize = 4096;
/// Keeps a task that reads thousands of values at once from scanning them all for each.
const MAX_SKIPS: usize = 64;

pub(super) struct Copies {
    kept: FxHashMap<ObjectId, Kept>,
    /// Least recently used first.
    order: BTreeMap<u64, ObjectId>,
    uses: u64,
    bytes: u64,
    limit: u64,
    /// The values whose freeing the head will report, whether or not they are still kept.
    watched: FxHashSet<ObjectId>,
    seen: FxHashSet<ObjectId>,
}

struct Kept {
    value: Fetched,
    holder: PeerId,
    /// Its key in `order`.
    last_use: u64,
    used_at: Instant,
}

impl Copies {
    /// Copies may take half of a store's budget.
    pub(super) fn new(store_budget: u64) -> Self {
        Self {
            kept: FxHashMap::default(),
            order: BTreeMap::new(),
            uses: 0,
            bytes: 0,
            limit: (store_budget / 2).max(MIN_LIMIT_BYTES),
            watched: FxHashSet::default(),
            seen: FxHashSet::default(),
        }
    }

    pub(super) fn has(&self, id: ObjectId) -> bool {
        self.kept.contains_key(&id)
    }

    pub(super) fn get(&mut self, id: ObjectId) -> Option<Fetched> {
        self.touch(id).map(|kept| kept.value.clone())
    }

    fn touch(&mut self, id: ObjectId) -> Option<&Kept> {
        let kept = self.kept.get_mut(&id)?;
        self.order.remove(&kept.last_use);
        self.uses += 1;
        self.order.insert(self.uses, id);
        kept.last_use = self.uses;
        kept.used_at = Instant::now();
        Some(kept)
    }

    /// A small value is kept only from its second fetch, because most have one reader.
    pub(super) fn admits(&mut self, id: ObjectId, value: &Fetched) -> bool {
        if !matches!(value, Fetched::Small(_)) || self.seen.remove(&id) {
            return true;
        }
        if self.seen.len() == MAX_SEEN {
            self.seen.clear();
        }
        self.seen.insert(id);
        false
    }

    /// Returns whether the head has yet to hear that we keep `id`.
    pub(super) fn insert(&mut self, id: ObjectId, value: Fetched, holder: PeerId) -> bool {
        self.evict(id);
        self.uses += 1;
        self.order.insert(self.uses, id);
        self.bytes += value.len() + OVERHEAD_BYTES;
        let kept = Kept {
            value,
            holder,
            last_use: self.uses,
            used_at: Instant::now(),
        };
        self.kept.insert(id, kept);
        self.watched.insert(id)
    }

    /// Evicts copies until `len` more bytes fit, or the rest seem to be being read.
    pub(super) fn make_room(&mut self, len: u64) -> Vec<Fetched> {
        let mut evicted = Vec::new();
        let mut skips = MAX_SKIPS.min(self.kept.len());
        while self.bytes.saturating_add(len) > self.limit
            && skips > 0
            && let Some((_, &id)) = self.order.first_key_value()
        {
            if self.kept[&id].value.is_being_read() {
                self.touch(id);
                skips -= 1;
            } else {
                evicted.extend(self.evict(id));
            }
        }
        evicted
    }

    /// Evicts what is mapped from `holder`.
    pub(super) fn unmap(&mut self, holder: PeerId) -> Vec<Fetched> {
        self.unmap_if(|kept| kept.holder == holder)
    }

    /// Evicts the mapped values that have not been used for `idle`, so that their links can close.
    pub(super) fn unmap_idle(&mut self, idle: Duration) -> Vec<Fetched> {
        self.unmap_if(|kept| !kept.value.is_being_read() && kept.used_at.elapsed() >= idle)
    }

    fn unmap_if(&mut self, goes: impl Fn(&Kept) -> bool) -> Vec<Fetched> {
        let victims: Vec<_> = self
            .kept
            .iter()
            .filter(|(_, kept)| matches!(kept.value, Fetched::Mapped(_)) && goes(kept))
            .map(|(&id, _)| id)
            .collect();
        victims
            .into_iter()
            .filter_map(|id| self.evict(id))
            .collect()
    }

    pub(super) fn free(&mut self, id: ObjectId) -> Option<Fetched> {
        self.watched.remove(&id);
        self.evict(id)
    }

    pub(super) fn evict(&mut self, id: ObjectId) -> Option<Fetched> {
        let kept = self.kept.remove(&id)?;
        self.order.remove(&kept.last_use);
        self.bytes -= kept.value.len() + OVERHEAD_BYTES;
        Some(kept.value)
    }
}
