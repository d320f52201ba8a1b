//! Stored values: holding our own, and getting at those of other processes.
//!
//! A reader asks the holder directly, never the head. Small values are copied to its heap. For a
//! large one, if it reaches the holder through the store's folder, it is lent a range of the
//! holder's file and maps it. Otherwise the bytes are streamed into its own store.

mod copies;
mod fetch;
mod idle;
mod link;
mod reply;
mod serve;
mod server;
mod wire;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use self::copies::Copies;
pub(crate) use self::fetch::Keep;
use self::fetch::Remote;
use self::server::Server;
use crate::codec::Sink;
use crate::error::Result;
use crate::id::{IdMap, ObjectId, PeerId};
use crate::net::rendezvous::Rendezvous;
use crate::net::token::Token;
use crate::net::uplink::Uplink;
use crate::protocol::{Contact, MAX_INLINE_BYTES, Origin, Payload, Pid, Stored, Value};
use crate::shm::{Blob, Store};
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
    this: Weak<Self>,
    holder: Holder,
    uplink: Arc<Uplink>,
    /// The values for which the head names us.
    held: Mutex<Held>,
    copies: Mutex<Copies>,
    remotes: Mutex<FxHashMap<PeerId, Arc<Remote>>>,
    /// Whether a thread is closing idle links.
    has_link_watcher: AtomicBool,
    server: Mutex<Server>,
    bytes_fetched: AtomicU64,
    adopted: AtomicU64,
}

#[derive(Default)]
struct Held {
    values: IdMap<ObjectId, Blob>,
    bytes: u64,
}

impl Held {
    fn remove(&mut self, id: ObjectId) -> Option<Blob> {
        let blob = self.values.remove(id)?;
        self.bytes -= blob.len();
        Some(blob)
    }
}

/// An encoded value that nobody has been told about. Dropping it leaves no trace.
pub(crate) enum Prepared {
    Inline(Payload),
    Stored(Blob),
}

impl Exchange {
    pub(crate) fn new(holder: Holder, uplink: Arc<Uplink>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: Weak::clone(this),
            copies: Mutex::new(Copies::new(holder.store.budget())),
            holder,
            uplink,
            held: Mutex::default(),
            remotes: Mutex::default(),
            has_link_watcher: AtomicBool::new(false),
            server: Mutex::default(),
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
        let blob = self.holder.store.write(value.len(), value.pieces())?;
        Ok(Prepared::Stored(blob))
    }

    /// Makes `value` available as `id`, until the head frees it.
    #[inline]
    pub(crate) fn publish(&self, id: ObjectId, value: Prepared) -> Value {
        match value {
            Prepared::Inline(bytes) => Value::Inline(bytes),
            Prepared::Stored(blob) => Value::Stored(self.hold(id, blob)),
        }
    }

    fn hold(&self, id: ObjectId, blob: Blob) -> Stored {
        let file = (Pid(std::process::id()), blob.descriptor());
        let stored = Stored {
            len: blob.len(),
            origin: Origin {
                holder: self.holder.contact.clone(),
                file,
            }
            .into(),
        };
        let mut held = lock(&self.held);
        held.remove(id);
        held.bytes += blob.len();
        held.values.insert(id, blob);
        stored
    }

    pub(crate) fn free(&self, id: ObjectId) {
        // Bound first, so that they are dropped after the locks.
        let _held = lock(&self.held).remove(id);
        let _copy = lock(&self.copies).free(id);
    }

    /// Lets go of everything. What a reader still sees stays until it is done.
    pub(crate) fn close(&self) {
        let _held = std::mem::take(&mut *lock(&self.held));
        let _copies = std::mem::replace(&mut *lock(&self.copies), Copies::new(0));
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
        (held.values.len(), held.bytes)
    }

    pub(crate) fn adopted(&self) -> u64 {
        self.adopted.load(Ordering::Relaxed)
    }

    pub(crate) fn bytes_fetched(&self) -> u64 {
        self.bytes_fetched.load(Ordering::Relaxed)
    }
}
