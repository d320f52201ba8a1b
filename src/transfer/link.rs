//! The reader's side of a link to one holder.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::wire::{LeaseId, Offer, Request};
use crate::codec::Shared;
use crate::error::{Error, Result};
use crate::id::ObjectId;
use crate::net::descriptor;
use crate::net::frame::{self, FrameWriter};
use crate::net::stream::{Hurried, Stream};
use crate::shm::{Extent, Store, Tier, View};
use crate::util::{lock, spawn};

/// Stays open while any of its leases lives: the holder takes its closing as their end.
pub(super) struct Link {
    stream: Stream,
    outbox: Mutex<Outbox>,
    /// The holder's file for each tier, once it has sent it.
    views: [OnceLock<View>; 2],
}

#[derive(Default)]
struct Outbox {
    frames: FrameWriter,
    has_flusher: bool,
}

/// Another process's value, now at hand.
#[derive(Clone)]
pub(super) enum Fetched {
    Mapped(Shared),
    Copied(Arc<Extent>),
}

impl Fetched {
    pub(super) fn bytes(&self) -> Result<Shared> {
        match self {
            Self::Mapped(bytes) => Ok(Arc::clone(bytes)),
            Self::Copied(extent) => Ok(extent.bytes()?),
        }
    }
}

struct Lease(Arc<Link>, LeaseId);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.send(&Request::Return(self.1));
    }
}

impl Link {
    pub(super) fn new(stream: Stream) -> Arc<Self> {
        Arc::new(Self {
            stream,
            outbox: Mutex::default(),
            views: Default::default(),
        })
    }

    /// Ends a fetch that is under way. The other direction stays open, and with it the leases.
    pub(super) fn interrupt(&self) {
        self.stream.shutdown(Shutdown::Read);
    }

    /// Fetches `ids`, for one caller at a time. After an error the link is of no further use.
    pub(super) fn fetch(
        self: &Arc<Self>,
        ids: Vec<ObjectId>,
        may_map: bool,
        store: &Store,
    ) -> io::Result<Vec<Result<Fetched>>> {
        let count = ids.len();
        self.send(&Request::Fetch { ids, may_map });
        let offers: Vec<Offer> = frame::receive(&self.stream)?;
        if offers.len() != count {
            return Err(io::ErrorKind::InvalidData.into());
        }
        offers
            .into_iter()
            .map(|offer| self.take(offer, store))
            .collect()
    }

    fn take(self: &Arc<Self>, offer: Offer, store: &Store) -> io::Result<Result<Fetched>> {
        Ok(match offer {
            Offer::Missing => Err(Error::io(
                "cannot fetch a value",
                "its holder does not have it",
            )),
            Offer::Lent {
                lease,
                tier,
                start,
                len,
            } => {
                let lease = Lease(Arc::clone(self), lease);
                // SAFETY: the holder leaves the range alone until the lease is dropped.
                Ok(Fetched::Mapped(unsafe {
                    self.view(tier)?.bytes(start, len, lease)
                }?))
            }
            Offer::Streamed { len } => match store.allocate(len) {
                Ok(draft) => Ok(Fetched::Copied(Arc::new(draft.read_from(&self.stream)?))),
                Err(no_room) => {
                    io::copy(&mut (&self.stream).take(len), &mut io::sink())?;
                    Err(no_room)
                }
            },
        })
    }

    fn view(&self, tier: Tier) -> io::Result<&View> {
        let known = &self.views[tier as usize];
        if let Some(view) = known.get() {
            return Ok(view);
        }
        let view = View::of(descriptor::receive(&self.stream)?, tier)?;
        Ok(known.get_or_init(|| view))
    }

    /// Never blocks, because any thread may drop a lease and the holder may be frozen.
    fn send(self: &Arc<Self>, request: &Request) {
        let mut outbox = lock(&self.outbox);
        outbox.frames.push(request);
        if !outbox.has_flusher && !outbox.frames.flush_or_drop(Hurried(&self.stream)) {
            let link = Arc::clone(self);
            outbox.has_flusher = spawn("flush", move || link.flush_patiently()).is_ok();
        }
    }

    fn flush_patiently(&self) {
        loop {
            let writable = PollFd::new(self.stream.as_fd(), PollFlags::POLLOUT);
            let _ = poll(&mut [writable], PollTimeout::NONE);
            let mut outbox = lock(&self.outbox);
            outbox.has_flusher = !outbox.frames.flush_or_drop(Hurried(&self.stream));
            if !outbox.has_flusher {
                return;
            }
        }
    }
}
