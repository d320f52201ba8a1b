//! Names for processes, calls, results and actors, and a table keyed by them.
//!
//! Whoever submits a call names it, from a random origin and a counter, so a call needs no round
//! trip and a name means nothing to another head.

use std::fmt::{self, Display};
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

/// Someone who makes ids: a connected process, or an actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Origin(#[serde(with = "bytes_of")] pub(crate) u64);

impl Origin {
    pub(crate) fn random() -> Self {
        Self(u64::from_le_bytes(random_bytes()))
    }

    /// The actor that the call `constructor` makes. A replay of that call names the same one.
    pub(crate) fn of_actor(constructor: Id) -> Self {
        // Never 0, and exact as a JSON number.
        Self(FxBuildHasher.hash_one(constructor) >> 11 | 1)
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Random numbers gain nothing from a variable-length encoding.
mod bytes_of {
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(bits: &u64, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&bits.to_le_bytes())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        let bytes = <&[u8]>::deserialize(from)?
            .try_into()
            .map_err(serde::de::Error::custom)?;
        Ok(u64::from_le_bytes(bytes))
    }
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: the kernel writes at most `N` bytes there. It does not cut a request this small short.
    let count = unsafe { nix::libc::getrandom(bytes.as_mut_ptr().cast(), N, 0) };
    assert_eq!(count, N as isize, "the kernel gives random bytes");
    bytes
}

/// A result. A call has the id of its first result, and further ones follow in sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Id {
    pub(crate) origin: Origin,
    pub(crate) serial: u64,
}

impl Id {
    /// The ids of this call's `count` results.
    pub(crate) fn parts(self, count: u32) -> impl Iterator<Item = Self> {
        (0..count).map(move |part| Self {
            serial: self.serial + u64::from(part),
            ..self
        })
    }
}

impl Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.origin, self.serial)
    }
}

const PAGE_SLOTS: u64 = 16;

/// A map from ids that keeps neighbours together.
///
/// Ids are made and used in runs, so pages of them cost less memory and fewer cache misses than a
/// bucket for each.
pub(crate) struct IdMap<T> {
    pages: FxHashMap<(Origin, u64), Box<Page<T>>>,
    len: usize,
}

struct Page<T> {
    filled: u8,
    slots: [Option<T>; PAGE_SLOTS as usize],
}

fn locate(id: Id) -> ((Origin, u64), usize) {
    (
        (id.origin, id.serial / PAGE_SLOTS),
        (id.serial % PAGE_SLOTS) as usize,
    )
}

impl<T> Default for IdMap<T> {
    fn default() -> Self {
        Self {
            pages: FxHashMap::default(),
            len: 0,
        }
    }
}

impl<T> IdMap<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        let (page, slot) = locate(id);
        self.pages.get(&page)?.slots[slot].as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let (page, slot) = locate(id);
        self.pages.get_mut(&page)?.slots[slot].as_mut()
    }

    pub(crate) fn insert(&mut self, id: Id, value: T) {
        let (page, slot) = locate(id);
        let empty = || {
            Box::new(Page {
                filled: 0,
                slots: [const { None }; _],
            })
        };
        let page = self.pages.entry(page).or_insert_with(empty);
        if page.slots[slot].replace(value).is_none() {
            page.filled += 1;
            self.len += 1;
        }
    }

    pub(crate) fn remove(&mut self, id: Id) -> Option<T> {
        let (key, slot) = locate(id);
        let page = self.pages.get_mut(&key)?;
        let value = page.slots[slot].take()?;
        page.filled -= 1;
        self.len -= 1;
        if page.filled == 0 {
            self.pages.remove(&key);
        }
        Some(value)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.pages.iter().flat_map(|(&(origin, page), contents)| {
            let serials = page * PAGE_SLOTS..;
            let slots = contents.slots.iter().zip(serials);
            slots.filter_map(move |(slot, serial)| Some((Id { origin, serial }, slot.as_ref()?)))
        })
    }

    /// The ids whose entries pass `test`, in order. This visits every entry.
    pub(crate) fn select(&self, test: impl Fn(Id, &T) -> bool) -> Vec<Id> {
        let mut ids: Vec<_> = self
            .iter()
            .filter(|&(id, value)| test(id, value))
            .map(|(id, _)| id)
            .collect();
        ids.sort_unstable();
        ids
    }
}

impl<T> std::ops::Index<Id> for IdMap<T> {
    type Output = T;

    #[track_caller]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("a known id")
    }
}

impl<T> std::ops::IndexMut<Id> for IdMap<T> {
    #[track_caller]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("a known id")
    }
}
