//! Finding a way to a holder, and fetching each value from it once.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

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
use crate::util::lock;

/// Whether a fetched value stays at hand for later readers in this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    Yes,
    No,
}

/// Another holder's value, kept for later readers in this process.
pub(super) struct Kept {
    value: Fetched,
    holder: PeerId,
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

    pub(super) fn give_up(&self) {
        self.set(Reach::Gone);
    }
}

impl Exchange {
    /// The value `id`, if this process holds it or has a copy.
    pub(crate) fn at_hand(&self, id: ObjectId) -> Option<Result<Shared>> {
        self.find(id).map(|value| value.bytes())
    }

    pub(crate) fn has(&self, id: ObjectId) -> bool {
        self.find(id).is_some()
    }

    fn find(&self, id: ObjectId) -> Option<Fetched> {
        let held = lock(&self.held).get(&id).cloned().map(Fetched::Copied);
        held.or_else(|| Some(lock(&self.copies).get(&id)?.value.clone()))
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
            Fetched::Copied(extent) => Ok(extent),
            Fetched::Mapped(bytes) => {
                let bytes = (*bytes).as_ref();
                self.write(bytes.len(), [bytes].into_iter()).map(Arc::new)
            }
        };
        let mut adopted = Vec::new();
        for run in values.chunk_by(|a, b| a.1.holder.peer == b.1.holder.peer) {
            let ids: Vec<_> = run.iter().map(|&(id, _)| id).collect();
            let obtain = || self.obtain(&run[0].1.holder, &ids, Keep::No);
            // A link that has aged fails once, and is then made anew.
            let values = Some(obtain()).filter(|values| values.iter().any(Result::is_ok));
            for (&id, value) in ids.iter().zip(values.unwrap_or_else(obtain)) {
                adopted.push((id, own(value).map(|extent| self.hold(id, extent))));
                let _copy = lock(&self.copies).remove(&id);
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
        for (&id, value) in fetched.iter().flatten() {
            if let Ok(Fetched::Copied(extent)) = value {
                self.bytes_fetched
                    .fetch_add(extent.len(), Ordering::Relaxed);
            }
            if let (Ok(value), Keep::Yes) = (value, keep) {
                lock(&self.copies).insert(
                    id,
                    Kept {
                        value: value.clone(),
                        holder: holder.peer,
                    },
                );
                self.uplink
                    .send_soon(&ToHead::Holder(HolderReport::Cached(id)));
            }
        }
        let value = |(id, found): (&ObjectId, Option<Fetched>)| {
            found.map_or_else(|| fetched.as_ref().map_err(Error::clone)?[id].clone(), Ok)
        };
        ids.iter().zip(found).map(value).collect()
    }

    fn request(
        &self,
        remote: &Remote,
        holder: &Contact,
        ids: Vec<ObjectId>,
    ) -> Result<Vec<Result<Fetched>>> {
        let link = self.link(remote, holder)?;
        link.fetch(ids, self.holder.shm, &self.holder.store)
            .map_err(|cause| {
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
                Some(_) => remote.set(self.reach(self.dial(holder, &Opening::Reader))),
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

    fn reach(&self, stream: Result<Stream>) -> Reach {
        let link = stream.and_then(|stream| {
            stream.set_read_timeout(Some(self.uplink.keepalive() * 2))?;
            Ok(Link::new(stream))
        });
        link.map_or_else(Reach::Failed, Reach::Linked)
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
            remote.set(self.reach(stream));
        }
    }

    /// Stops waiting for a holder that has left, and lets go of its memory.
    pub(crate) fn forget(&self, holder: PeerId) {
        let Some(remote) = lock(&self.remotes).remove(&holder) else {
            return;
        };
        remote.give_up();
        let is_its_memory = |_: &ObjectId, copy: &mut Kept| {
            copy.holder == holder && matches!(copy.value, Fetched::Mapped(_))
        };
        let _copies: Vec<_> = lock(&self.copies).extract_if(is_its_memory).collect();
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
    use crate::shm::Store;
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
            store: Store::open(&Config::new(Builder::default()).unwrap(), 1).unwrap(),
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
