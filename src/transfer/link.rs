//! The reader's side of a link to one holder.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::wire::{LeaseId, Offer, Request};
use crate::codec::Shared;
use crate::error::{Error, Result};
use crate::id::ObjectId;
use crate::net::descriptor;
use crate::net::frame::{self, FrameWriter};
use crate::net::stream::{Hurried, Stream};
use crate::shm::{Draft, Extent, MAX_PACKED_BYTES, Tier, View, on_heap};
use crate::util::{lock, spawn};

const READ_BUFFER_BYTES: u64 = 256 << 10;

/// Stays open while any of its leases lives: the holder takes its closing as their end.
pub(super) struct Link {
    stream: Stream,
    /// Descriptors are short, and a driver may not raise its limit. So this link takes no lease,
    /// and closes after one fetch.
    pub(super) is_transient: bool,
    outbox: Mutex<Outbox>,
    last_fetch: Mutex<Instant>,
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
    Small(Shared),
}

impl Fetched {
    pub(super) fn bytes(&self) -> Result<Shared> {
        match self {
            Self::Mapped(bytes) | Self::Small(bytes) => Ok(Arc::clone(bytes)),
            Self::Copied(extent) => Ok(extent.bytes()?),
        }
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Mapped(bytes) | Self::Small(bytes) => (**bytes).as_ref().len() as u64,
            Self::Copied(extent) => extent.len(),
        }
    }

    /// Whether anything else keeps these bytes.
    pub(super) fn is_being_read(&self) -> bool {
        match self {
            Self::Mapped(bytes) | Self::Small(bytes) => Arc::strong_count(bytes) > 1,
            Self::Copied(extent) => Arc::strong_count(extent) > 1,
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
            is_transient: stream.was_opened_in_shortage(),
            stream,
            outbox: Mutex::default(),
            last_fetch: Mutex::new(Instant::now()),
            views: Default::default(),
        })
    }

    pub(super) fn unused_for(&self) -> Duration {
        lock(&self.last_fetch).elapsed()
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
        allocate: impl Fn(u64) -> Result<Draft>,
    ) -> io::Result<Vec<Result<Fetched>>> {
        *lock(&self.last_fetch) = Instant::now();
        let count = ids.len();
        self.send(&Request::Fetch { ids, may_map });
        let offers: Vec<Offer> = frame::receive(&self.stream)?;
        if offers.len() != count {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut small = self.read_small(&offers)?.into_iter();
        offers
            .into_iter()
            .map(|offer| self.take(offer, &mut small, &allocate))
            .collect()
    }

    /// Reads the small values in few system calls, and nothing beyond them.
    fn read_small(&self, offers: &[Offer]) -> io::Result<Vec<Shared>> {
        let lens = offers.iter().filter_map(|offer| match offer {
            Offer::Small { len } => Some(u64::from(*len)),
            _ => None,
        });
        if lens.clone().any(|len| len > MAX_PACKED_BYTES as u64) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let total: u64 = lens.clone().sum();
        let capacity = total.min(READ_BUFFER_BYTES) as usize;
        let mut source = BufReader::with_capacity(capacity, (&self.stream).take(total));
        lens.map(|len| on_heap(len as usize, |bytes| source.read_exact(bytes)))
            .collect()
    }

    fn take(
        self: &Arc<Self>,
        offer: Offer,
        small: &mut impl Iterator<Item = Shared>,
        allocate: impl Fn(u64) -> Result<Draft>,
    ) -> io::Result<Result<Fetched>> {
        Ok(match offer {
            Offer::Small { .. } => Ok(Fetched::Small(small.next().expect("one for each offer"))),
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
            Offer::Streamed { len } => match allocate(len) {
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
