//! A table keyed by objects or by calls.

use std::collections::BTreeSet;
use std::marker::PhantomData;

use rustc_hash::FxHashMap;

use super::{CallId, Namespace, ObjectId};

const PAGE_SLOTS: u64 = 16;

/// An id that is a namespace and a serial.
pub(crate) trait Key: Copy {
    fn to_object(self) -> ObjectId;
    fn from_object(id: ObjectId) -> Self;
}

impl Key for ObjectId {
    fn to_object(self) -> ObjectId {
        self
    }

    fn from_object(id: ObjectId) -> Self {
        id
    }
}

impl Key for CallId {
    fn to_object(self) -> ObjectId {
        self.first_result()
    }

    fn from_object(id: ObjectId) -> Self {
        Self::of_first_result(id)
    }
}

/// A map that keeps neighbouring ids together, and iterates in their order.
///
/// Ids are made and used in runs, so pages of them cost less memory and fewer cache misses than a
/// bucket for each.
pub(crate) struct IdMap<K, T> {
    pages: FxHashMap<PageId, Box<Page<T>>>,
    /// The keys of `pages`, so that one namespace can be visited without the others.
    order: BTreeSet<PageId>,
    len: usize,
    key: PhantomData<K>,
}

type PageId = (Namespace, u64);

struct Page<T> {
    filled: u8,
    slots: [Option<T>; PAGE_SLOTS as usize],
}

#[inline]
fn locate(id: impl Key) -> (PageId, usize) {
    let ObjectId { namespace, serial } = id.to_object();
    (
        (namespace, serial / PAGE_SLOTS),
        (serial % PAGE_SLOTS) as usize,
    )
}

impl<K, T> Default for IdMap<K, T> {
    fn default() -> Self {
        Self {
            pages: FxHashMap::default(),
            order: BTreeSet::new(),
            len: 0,
            key: PhantomData,
        }
    }
}

impl<K: Key, T> IdMap<K, T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn contains(&self, id: K) -> bool {
        self.get(id).is_some()
    }

    #[inline]
    pub(crate) fn get(&self, id: K) -> Option<&T> {
        let (page, slot) = locate(id);
        self.pages.get(&page)?.slots[slot].as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, id: K) -> Option<&mut T> {
        let (page, slot) = locate(id);
        self.pages.get_mut(&page)?.slots[slot].as_mut()
    }

    #[inline]
    pub(crate) fn insert(&mut self, id: K, value: T) {
        let (key, slot) = locate(id);
        let page = self.pages.entry(key).or_insert_with(|| {
            self.order.insert(key);
            Box::new(Page {
                filled: 0,
                slots: [const { None }; _],
            })
        });
        if page.slots[slot].replace(value).is_none() {
            page.filled += 1;
            self.len += 1;
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: K) -> Option<T> {
        let (key, slot) = locate(id);
        let page = self.pages.get_mut(&key)?;
        let value = page.slots[slot].take()?;
        page.filled -= 1;
        self.len -= 1;
        if page.filled == 0 {
            self.pages.remove(&key);
            self.order.remove(&key);
        }
        Some(value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.order.iter().flat_map(|&page| self.entries_of(page))
    }

    pub(crate) fn in_namespace(&self, namespace: Namespace) -> impl Iterator<Item = (K, &T)> {
        let pages = self.order.range((namespace, 0)..=(namespace, u64::MAX));
        pages.flat_map(|&page| self.entries_of(page))
    }

    fn entries_of(&self, page: PageId) -> impl Iterator<Item = (K, &T)> {
        let (namespace, number) = page;
        let slots = self.pages[&page].slots.iter().zip(number * PAGE_SLOTS..);
        slots.filter_map(move |(slot, serial)| {
            Some((K::from_object(namespace.object(serial)), slot.as_ref()?))
        })
    }
}

impl<K: Key, T> std::ops::Index<K> for IdMap<K, T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, id: K) -> &T {
        self.get(id).expect("a known id")
    }
}

impl<K: Key, T> std::ops::IndexMut<K> for IdMap<K, T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, id: K) -> &mut T {
        self.get_mut(id).expect("a known id")
    }
}
