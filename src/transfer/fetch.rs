//! Finding a way to a holder, and fetching each value from it once.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Exchange;
use super::link::{Fetched, Link};
use super::wire::Opening;
use crate::codec::Shared;
use crate::error::{Error, Result};
use crate::id::{ObjectId, PeerId};
use crate::net::rendezvous::socket_name;
use crate::net::stream::Stream;
use crate::net::{address, frame, handshake};
use crate::protocol::{Contact, HolderReport, Stored, ToHead};
use crate::shm::{Blob, Contents, on_heap};
use crate::util::lock;

/// Small values pass through the heap when they are adopted, so only this many go at once.
const ADOPTED_AT_ONCE: usize = 256;

/// Whether a fetched value stays at hand for later readers in this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    Yes,
    No,
}

/// Our dealings with one other holder.
#[derive(Default)]
pub(super) struct Remote {
    /// Held for a whole fetch, so that whoever comes next finds the copy.
    turn: Mutex<()>,
    reach: Mutex<Reach>,
    changed: Condvar,
}

#[derive(Default)]
enum Reach {
    #[default]
    Unknown,
    Linked(Arc<Link>),
    Failed(Error),
    Gone,
}

impl Remote {
    fn set(&self, new: Reach) {
        let mut reach = lock(&self.reach);
        match std::mem::replace(&mut *reach, new) {
            Reach::Linked(link) => link.interrupt(),
            Reach::Gone => *reach = Reach::Gone,
            _ => {}
        }
        self.changed.notify_all();
    }

    /// Closes the link if nothing has used it for `idle`. Returns whether there still is one.
    pub(super) fn close_if_idle(&self, idle: Duration) -> bool {
        let mut reach = lock(&self.reach);
        let Reach::Linked(link) = &*reach else {
            return false;
        };
        // Every lease and every fetch has a clone of the link.
        let stays = Arc::strong_count(link) > 1 || link.unused_for() < idle;
        if !stays {
            *reach = Reach::Unknown;
        }
        stays
    }

    pub(super) fn give_up(&self) {
        self.set(Reach::Gone);
    }
}

impl Exchange {
    /// The value `id`, if this process holds it or has a copy.
    pub(crate) fn at_hand(&self, id: ObjectId) -> Option<Result<Shared>> {
        self.find(id).map(|value| value?.bytes())
    }

    pub(crate) fn has(&self, id: ObjectId) -> bool {
        let is_held = lock(&self.held).values.contains(id);
        is_held || lock(&self.copies).has(id)
    }

    fn find(&self, id: ObjectId) -> Option<Result<Fetched>> {
        let held = lock(&self.held).values.get(id).map(Blob::contents);
        match held {
            Some(Contents::Large(extent)) => Some(Ok(Fetched::Copied(extent))),
            Some(Contents::Small(slice)) => {
                let bytes = on_heap(slice.len(), |bytes| slice.read(bytes));
                Some(bytes.map(Fetched::Small).map_err(Error::from))
            }
            None => lock(&self.copies).get(id).map(Ok),
        }
    }

    /// The values `ids`, which are all with `holder`, in one request.
    pub(crate) fn fetch(
        &self,
        holder: &Contact,
        ids: &[ObjectId],
        keep: Keep,
    ) -> Vec<Result<Shared>> {
        self.obtain(holder, ids, keep)
            .into_iter()
            .map(|value| value?.bytes())
            .collect()
    }

    /// Copies values into our own store, to hold them from now on.
    pub(crate) fn adopt(&self, values: &[(ObjectId, Stored)]) -> Vec<(ObjectId, Result<Stored>)> {
        let own = |value: Result<Fetched>| match value? {
            Fetched::Copied(extent) => Ok(Blob::Large(extent)),
            Fetched::Mapped(bytes) | Fetched::Small(bytes) => {
                let bytes = (*bytes).as_ref();
                self.holder.store.write(bytes.len(), [bytes].into_iter())
            }
        };
        let mut adopted = Vec::new();
        let runs = values.chunk_by(|a, b| a.1.holder().peer == b.1.holder().peer);
        for run in runs.flat_map(|run| run.chunks(ADOPTED_AT_ONCE)) {
            let ids: Vec<_> = run.iter().map(|&(id, _)| id).collect();
            let obtain = || self.obtain(run[0].1.holder(), &ids, Keep::No);
            // A link that has aged fails once, and is then made anew.
            let values = Some(obtain()).filter(|values| values.iter().any(Result::is_ok));
            for (&id, value) in ids.iter().zip(values.unwrap_or_else(obtain)) {
                adopted.push((id, own(value).map(|blob| self.hold(id, blob))));
                let _copy = lock(&self.copies).evict(id);
            }
        }
        let count = adopted.iter().filter(|(_, stored)| stored.is_ok()).count();
        self.adopted.fetch_add(count as u64, Ordering::Relaxed);
        adopted
    }

    fn obtain(&self, holder: &Contact, ids: &[ObjectId], keep: Keep) -> Vec<Result<Fetched>> {
        let remote = self.remote(holder.peer);
        let _turn = lock(&remote.turn);
        let found: Vec<_> = ids.iter().map(|&id| self.find(id)).collect();
        let mut seen = FxHashSet::default();
        let missing = ids
            .iter()
            .zip(&found)
            .filter(|(id, found)| found.is_none() && seen.insert(**id));
        let missing: Vec<_> = missing.map(|(&id, _)| id).collect();

        let fetched = match missing.is_empty() {
            true => Ok(Vec::new()),
            false => self.request(&remote, holder, missing.clone()),
        };
        let fetched =
            fetched.map(|values| missing.into_iter().zip(values).collect::<FxHashMap<_, _>>());
        let mut has_kept = false;
        for (&id, value) in fetched.iter().flatten() {
            let Ok(value) = value else { continue };
            if !matches!(value, Fetched::Mapped(_)) {
                self.bytes_fetched.fetch_add(value.len(), Ordering::Relaxed);
            }
            if keep == Keep::Yes {
                has_kept |= self.keep(id, value, holder.peer);
            }
        }
        if has_kept {
            let _evicted = lock(&self.copies).make_room(0);
        }
        let value = |(id, found): (&ObjectId, Option<Result<Fetched>>)| {
            found.unwrap_or_else(|| fetched.as_ref().map_err(Error::clone)?[id].clone())
        };
        ids.iter().zip(found).map(value).collect()
    }

    /// Returns whether `value` was worth keeping.
    fn keep(&self, id: ObjectId, value: &Fetched, holder: PeerId) -> bool {
        let mut copies = lock(&self.copies);
        if !copies.admits(id, value) {
            return false;
        }
        let is_new = copies.insert(id, value.clone(), holder);
        drop(copies);
        if is_new {
            self.uplink
                .send_soon(&ToHead::Holder(HolderReport::Cached(id)));
        }
        true
    }

    fn request(
        &self,
        remote: &Remote,
        holder: &Contact,
        ids: Vec<ObjectId>,
    ) -> Result<Vec<Result<Fetched>>> {
        let link = self.link(remote, holder)?;
        let allocate = |len| {
            // Old copies go first, so that the new one can take their place.
            let evicted = lock(&self.copies).make_room(len);
            drop(evicted);
            self.holder.store.allocate(len)
        };
        let fetched = link.fetch(ids, self.holder.shm && !link.is_transient, allocate);
        if link.is_transient {
            remote.set(Reach::Unknown);
        }
        fetched.map_err(|cause| {
            remote.set(Reach::Unknown);
            let doing = format!("cannot fetch from {}", describe(holder));
            match cause.kind() {
                io::ErrorKind::WouldBlock => Error::io(doing, "it has stopped sending"),
                _ => Error::io(doing, cause),
            }
        })
    }

    fn remote(&self, holder: PeerId) -> Arc<Remote> {
        Arc::clone(lock(&self.remotes).entry(holder).or_default())
    }

    fn link(&self, remote: &Remote, holder: &Contact) -> Result<Arc<Link>> {
        let is_unknown = |reach: &mut Reach| matches!(reach, Reach::Unknown);
        let mut reach = lock(&remote.reach);
        while is_unknown(&mut reach) {
            drop(reach);
            match holder.address {
                Some(_) => self.connect(remote, self.dial(holder, &Opening::Reader)),
                // `close` may have come before `remote` was made, and then nothing would end the wait.
                None if self.uplink.has_ended() => remote.give_up(),
                None => self.uplink.send(HolderReport::DialMe(holder.peer)),
            }
            // A driver's call can get lost on the way in, so it is asked again.
            let waited = remote.changed.wait_timeout_while(
                lock(&remote.reach),
                self.uplink.keepalive(),
                is_unknown,
            );
            reach = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        match &*reach {
            Reach::Linked(link) => Ok(Arc::clone(link)),
            Reach::Failed(cause) => {
                let cause = cause.clone();
                *reach = Reach::Unknown;
                Err(cause)
            }
            Reach::Gone | Reach::Unknown => Err(Error::io(describe(holder), "it has left")),
        }
    }

    fn connect(&self, remote: &Remote, stream: Result<Stream>) {
        let link = stream.and_then(|stream| {
            stream.set_read_timeout(Some(self.uplink.keepalive() * 2))?;
            Ok(Link::new(stream))
        });
        remote.set(link.map_or_else(Reach::Failed, Reach::Linked));
        self.watch_links();
    }

    /// Connects to a worker: through the store's folder if it listens there, and else over TCP.
    pub(super) fn dial(&self, worker: &Contact, opening: &Opening) -> Result<Stream> {
        let name = describe(worker);
        let near = self
            .holder
            .neighbours
            .as_ref()
            .map(|folder| folder.connect(&socket_name(worker.peer)));
        let stream = match (near, self.uplink.head_ip()) {
            (Some(Ok(stream)), _) => Ok(stream),
            // Local mode has no other way, and no setting that could be wrong.
            (Some(Err(cause)), None) => Err(cause.to_string()),
            (_, head) => {
                let address = worker.address.as_deref().unwrap_or_default();
                let remedy = "check its DISTA_ADVERTISE and DISTA_BIND, and any firewall";
                address::connect_to_worker(address, head)
                    .map_err(|cause| format!("{cause}; {remedy}"))
            }
        };
        let stream = stream.map_err(|why| Error::io(format!("cannot reach {name}"), why))?;
        handshake::dial(&stream, &self.holder.token, &name)?;
        frame::send(&stream, opening).map_err(|cause| Error::io(name, cause))?;
        Ok(stream)
    }

    /// The outcome of asking `driver` to connect to us.
    pub(crate) fn dialled_by(&self, driver: PeerId, stream: Result<Stream>) {
        let remote = lock(&self.remotes).get(&driver).cloned();
        // A driver that was asked twice calls twice, and the first link may be in use.
        if let Some(remote) = remote.filter(|remote| matches!(*lock(&remote.reach), Reach::Unknown))
        {
            self.connect(&remote, stream);
        }
    }

    /// Stops waiting for a holder that has left, and lets go of its memory.
    pub(crate) fn forget(&self, holder: PeerId) {
        let Some(remote) = lock(&self.remotes).remove(&holder) else {
            return;
        };
        remote.give_up();
        let _copies = lock(&self.copies).unmap(holder);
    }
}

fn describe(holder: &Contact) -> String {
    holder
        .address
        .as_ref()
        .map_or("the driver".into(), |address| {
            format!("the worker at {address}")
        })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::config::{Builder, Config};
    use crate::id::Namespace;
    use crate::net::token::Token;
    use crate::net::uplink::Uplink;
    use crate::shm::{Share, Store};
    use crate::transfer::Holder;

    #[test]
    fn a_driver_is_not_awaited_once_the_head_has_gone() {
        let (uplink, head) = Uplink::unattended();
        let driver = Contact {
            peer: PeerId::from_number(1),
            address: None,
        };
        let holder = Holder {
            contact: driver.clone(),
            store: Store::open(&Config::new(Builder::default()).unwrap(), Share::Whole).unwrap(),
            token: Token::random(),
            neighbours: None,
            shm: true,
        };
        let exchange = Exchange::new(holder, uplink);
        drop(head);
        exchange.close();

        let (sender, outcome) = mpsc::channel();
        let id = Namespace::from(driver.peer).object(0);
        thread::spawn(move || {
            sender.send(exchange.fetch(&driver, &[id], Keep::No).remove(0).err())
        });
        let error = outcome
            .recv_timeout(Duration::from_secs(20))
            .unwrap()
            .unwrap();
        assert_eq!(error.to_string(), "the driver: it has left");
    }
}
