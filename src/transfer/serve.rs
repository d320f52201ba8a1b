//! The holder's side of a link. It never blocks on its socket, so a few threads serve all links.
//!
//! A lease keeps its range from reuse until the reader returns it, or until the reader's end of the
//! socket is closed. A reader keeps that end open for as long as it sees any lent byte, so only its
//! death closes it early. Silence and errors prove nothing, and free nothing.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Exchange;
use super::reply::{Attachment, Reply};
use super::wire::{LeaseId, Offer, Opening, Request};
use crate::id::{ObjectId, PeerId};
use crate::net::frame::{Fill, FrameReader};
use crate::net::stream::Stream;
use crate::shm::{Blob, Contents, Extent};
use crate::util::lock;

/// After this many steps, other links get the thread.
const STEPS_IN_A_TURN: usize = 16;

/// A process that reads our values.
pub(super) struct Reader {
    pub(super) stream: Stream,
    phase: Phase,
    requests: FrameReader,
    reply: Reply,
    leases: Leases,
    last_step: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// It has dialled us, and not yet said why.
    Opening,
    Serving,
    /// Nothing more is written. The link is kept only to see its leases end.
    Broken,
}

/// What a link needs after its turn.
pub(super) enum Next {
    Readable,
    Writable,
    Close,
    /// It is no reader but this driver, which we asked to connect.
    ReadFrom(PeerId),
}

#[derive(Default)]
struct Leases {
    lent: FxHashMap<LeaseId, Arc<Extent>>,
    count: u64,
    /// For each tier, whether the reader has its file.
    has_file: [bool; 2],
}

impl Reader {
    pub(super) fn new(stream: Stream, phase: Phase) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.expect_bulk()?;
        Ok(Self {
            stream,
            phase,
            requests: FrameReader::default(),
            reply: Reply::default(),
            leases: Leases::default(),
            last_step: Instant::now(),
        })
    }

    pub(super) fn turn(&mut self, exchange: &Exchange) -> Next {
        for _ in 0..STEPS_IN_A_TURN {
            let step = match self.phase {
                Phase::Broken => return self.await_end(),
                _ if self.reply.is_written() => self.read(exchange),
                _ => self.reply.advance(&self.stream).map(|()| None),
            };
            match step {
                Ok(Some(next)) => return next,
                Ok(None) => self.last_step = Instant::now(),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Next::Writable,
                Err(_) => self.break_off(),
            }
        }
        if self.phase == Phase::Broken {
            return self.await_end();
        }
        // Requests may wait in our own buffer, where the kernel does not see them.
        Next::Writable
    }

    /// Handles requests until one needs a reply, or else reads more.
    fn read(&mut self, exchange: &Exchange) -> io::Result<Option<Next>> {
        if self.phase == Phase::Opening {
            match self.requests.next()? {
                Some(Opening::Reader) => self.phase = Phase::Serving,
                Some(Opening::Holder(driver)) => return Ok(Some(Next::ReadFrom(driver))),
                None => {}
            }
        }
        while self.phase == Phase::Serving
            && let Some(request) = self.requests.next()?
        {
            match request {
                Request::Return(lease) => drop(self.leases.lent.remove(&lease)),
                Request::Fetch { ids, may_map } => {
                    self.answer(exchange, &ids, may_map)?;
                    return Ok(None);
                }
            }
        }
        let fill = self.requests.fill(&self.stream)?;
        Ok((fill == Fill::Nothing).then_some(Next::Readable))
    }

    fn answer(&mut self, exchange: &Exchange, ids: &[ObjectId], may_map: bool) -> io::Result<()> {
        let lends = may_map && exchange.holder.shm && matches!(self.stream, Stream::Unix(_));
        let offer = |&id| {
            let contents = lock(&exchange.held).values.get(id).map(Blob::contents);
            match contents {
                None => Offer::Missing,
                Some(Contents::Small(slice)) => {
                    let len = slice.len() as u32;
                    self.reply.add_small(slice);
                    Offer::Small { len }
                }
                Some(Contents::Large(extent)) if lends => self.lend(extent),
                Some(Contents::Large(extent)) => {
                    let len = extent.len();
                    self.reply.attach(Attachment::Bytes(extent));
                    Offer::Streamed { len }
                }
            }
        };
        let offers: Vec<_> = ids.iter().map(offer).collect();
        self.reply.begin(&offers)
    }

    fn lend(&mut self, extent: Arc<Extent>) -> Offer {
        let leases = &mut self.leases;
        if !std::mem::replace(&mut leases.has_file[extent.tier() as usize], true) {
            self.reply.attach(Attachment::File(Arc::clone(&extent)));
        }
        leases.count += 1;
        let lease = LeaseId(leases.count);
        let offer = Offer::Lent {
            lease,
            tier: extent.tier(),
            start: extent.start(),
            len: extent.len(),
        };
        leases.lent.insert(lease, extent);
        offer
    }

    /// Drops a reply that the reader has not taken for `limit`, and so lets go of its values.
    pub(super) fn break_off_if_stalled(&mut self, limit: Duration) -> bool {
        let is_stalled = !self.reply.is_written() && self.last_step.elapsed() > limit;
        if is_stalled {
            self.break_off();
        }
        is_stalled
    }

    fn break_off(&mut self) {
        self.phase = Phase::Broken;
        self.reply = Reply::default();
        self.stream.shutdown(Shutdown::Write);
    }

    fn await_end(&mut self) -> Next {
        if self.leases.lent.is_empty() {
            return Next::Close;
        }
        match io::copy(&mut &self.stream, &mut io::sink()).map_err(|error| error.kind()) {
            Err(ErrorKind::WouldBlock) => return Next::Readable,
            Ok(_) | Err(ErrorKind::ConnectionReset) => self.leases.lent.clear(),
            Err(_) => {}
        }
        Next::Close
    }
}

impl Drop for Leases {
    /// The reader may still see what is lent, and nobody is left to hear it stop.
    fn drop(&mut self) {
        for (_, extent) in self.lent.drain() {
            std::mem::forget(extent);
        }
    }
}
