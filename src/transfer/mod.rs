//! Large values: holding our own, and getting at those of other processes.
//!
//! A reader asks the holder directly, never the head. If it reaches the holder through the store's
//! folder, it is lent a range of the holder's file and maps it. Otherwise the bytes are streamed
//! into its own store.

mod fetch;
mod link;
mod serve;
mod wire;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

pub(crate) use self::fetch::Keep;
use self::fetch::{Kept, Remote};
use crate::codec::Sink;
use crate::error::{Error, Result};
use crate::id::{ObjectId, PeerId};
use crate::net::rendezvous::Rendezvous;
use crate::net::token::Token;
use crate::net::uplink::Uplink;
use crate::protocol::{Contact, MAX_INLINE_BYTES, Payload, Pid, Stored, Value};
use crate::shm::{Extent, Store};
use crate::util::lock;

/// What a process needs in order to hold and fetch values.
pub(crate) struct Holder {
    pub(crate) contact: Contact,
    pub(crate) store: Store,
    pub(crate) token: Token,
    /// Where the holders that share our memory listen.
    pub(crate) neighbours: Option<Rendezvous>,
    /// Whether values may be mapped, rather than streamed.
    pub(crate) shm: bool,
}

pub(crate) struct Exchange {
    holder: Holder,
    uplink: Arc<Uplink>,
    /// The values for which the head names us.
    held: Mutex<FxHashMap<ObjectId, Arc<Extent>>>,
    /// Others' values, kept until the head frees them.
    copies: Mutex<FxHashMap<ObjectId, Kept>>,
    remotes: Mutex<FxHashMap<PeerId, Arc<Remote>>>,
    bytes_fetched: AtomicU64,
    adopted: AtomicU64,
}

/// An encoded value that nobody has been told about. Dropping it leaves no trace.
pub(crate) enum Prepared {
    Inline(Payload),
    Stored(Extent),
}

impl Exchange {
    pub(crate) fn new(holder: Holder, uplink: Arc<Uplink>) -> Arc<Self> {
        Arc::new(Self {
            holder,
            uplink,
            held: Mutex::default(),
            copies: Mutex::default(),
            remotes: Mutex::default(),
            bytes_fetched: AtomicU64::new(0),
            adopted: AtomicU64::new(0),
        })
    }

    /// Keeps `value` inline if it is small, and else stores it.
    #[inline]
    pub(crate) fn prepare(&self, value: &Sink<'_>) -> Result<Prepared> {
        match value.len() {
            ..=MAX_INLINE_BYTES => Ok(Prepared::Inline(value.to_payload())),
            _ => self.prepare_stored(value),
        }
    }

    pub(crate) fn prepare_stored(&self, value: &Sink<'_>) -> Result<Prepared> {
        self.write(value.len(), value.pieces())
            .map(Prepared::Stored)
    }

    fn write<'a>(&self, len: usize, pieces: impl Iterator<Item = &'a [u8]>) -> Result<Extent> {
        let draft = self.holder.store.allocate(len as u64)?;
        draft
            .write_from(pieces)
            .map_err(|cause| Error::io("cannot spill a value", cause))
    }

    /// Makes `value` available as `id`, until the head frees it.
    #[inline]
    pub(crate) fn publish(&self, id: ObjectId, value: Prepared) -> Value {
        match value {
            Prepared::Inline(bytes) => Value::Inline(bytes),
            Prepared::Stored(extent) => Value::Stored(Box::new(self.hold(id, Arc::new(extent)))),
        }
    }

    fn hold(&self, id: ObjectId, extent: Arc<Extent>) -> Stored {
        let file = (Pid(std::process::id()), extent.descriptor());
        let stored = Stored {
            len: extent.len(),
            holder: self.holder.contact.clone(),
            file,
        };
        lock(&self.held).insert(id, extent);
        stored
    }

    pub(crate) fn free(&self, id: ObjectId) {
        // Bound first, so that they are dropped after the locks.
        let _held = lock(&self.held).remove(&id);
        let _copy = lock(&self.copies).remove(&id);
    }

    /// Lets go of everything. What a reader still sees stays until it is done.
    pub(crate) fn close(&self) {
        let _held = std::mem::take(&mut *lock(&self.held));
        let _copies = std::mem::take(&mut *lock(&self.copies));
        std::mem::take(&mut *lock(&self.remotes))
            .values()
            .for_each(|remote| remote.give_up());
    }

    pub(crate) fn peer(&self) -> PeerId {
        self.holder.contact.peer
    }

    pub(crate) fn neighbours(&self) -> Option<&Rendezvous> {
        self.holder.neighbours.as_ref()
    }

    pub(crate) fn store(&self) -> &Store {
        &self.holder.store
    }

    /// How many values we hold, and their bytes.
    pub(crate) fn holdings(&self) -> (usize, u64) {
        let held = lock(&self.held);
        (held.len(), held.values().map(|extent| extent.len()).sum())
    }

    pub(crate) fn adopted(&self) -> u64 {
        self.adopted.load(Ordering::Relaxed)
    }

    pub(crate) fn bytes_fetched(&self) -> u64 {
        self.bytes_fetched.load(Ordering::Relaxed)
    }
}
