//! The holder's side of a link, on a thread of its own.
//!
//! A lease keeps its range from reuse until the reader returns it, or until the reader's end of the
//! socket is closed. A reader keeps that end open for as long as it sees any lent byte, so only its
//! death closes it early. Silence and errors prove nothing, and free nothing.

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Exchange;
use super::wire::{LeaseId, Offer, Opening, Request};
use crate::error::{Error, Result};
use crate::id::ObjectId;
use crate::net::stream::Stream;
use crate::net::{descriptor, frame};
use crate::protocol::{Contact, HolderReport};
use crate::shm::Extent;
use crate::util::{lock, spawn};

#[derive(Default)]
struct Leases {
    lent: FxHashMap<LeaseId, Arc<Extent>>,
    count: u64,
    /// For each tier, whether the reader has its file.
    has_file: [bool; 2],
}

impl Exchange {
    /// Takes a connection that has proved the token.
    pub(crate) fn accept(self: &Arc<Self>, stream: Stream) {
        let exchange = Arc::clone(self);
        // Without a thread the connection is dropped, and the reader tries again.
        let _ = spawn("serve", move || match frame::receive(&stream) {
            Ok(Opening::Reader) => exchange.serve(&stream),
            Ok(Opening::Holder(driver)) => exchange.dialled_by(driver, Ok(stream)),
            Err(_) => {}
        });
    }

    /// Connects to a worker that wants our values, and serves it.
    pub(crate) fn dial_reader(self: &Arc<Self>, reader: Contact) {
        let (exchange, peer) = (Arc::clone(self), reader.peer);
        let failed = move |exchange: &Self, cause: Error| {
            let cause = Error::io("the driver cannot send a large argument", cause);
            exchange.uplink.send(HolderReport::DialFailed(peer, cause));
        };
        let spawned = spawn("serve", move || {
            match exchange.dial(&reader, &Opening::Holder(exchange.holder.contact.peer)) {
                Ok(stream) => exchange.serve(&stream),
                Err(cause) => failed(&exchange, cause),
            }
        });
        spawned.unwrap_or_else(|cause| failed(self, cause.into()));
    }

    fn serve(&self, stream: &Stream) {
        let mut leases = Leases::default();
        let _ = self.answer_requests(stream, &mut leases);
        if !leases.lent.is_empty() {
            stream.shutdown(Shutdown::Write);
            let end = io::copy(&mut { stream }, &mut io::sink());
            if end.is_err_and(|error| error.kind() != io::ErrorKind::ConnectionReset) {
                std::mem::forget(leases);
            }
        }
    }

    fn answer_requests(&self, stream: &Stream, leases: &mut Leases) -> Result<()> {
        stream.expect_bulk()?;
        stream.set_read_timeout(None)?;
        stream.set_write_timeout(Some(self.uplink.keepalive() * 3))?;
        let mut requests = BufReader::new(stream);
        loop {
            match frame::receive(&mut requests)? {
                Request::Return(lease) => drop(leases.lent.remove(&lease)),
                Request::Fetch { ids, may_map } => {
                    let lends = may_map && self.holder.shm && matches!(stream, Stream::Unix(_));
                    self.answer(stream, &ids, lends.then_some(leases))?;
                }
            }
        }
    }

    fn answer(
        &self,
        mut stream: &Stream,
        ids: &[ObjectId],
        mut leases: Option<&mut Leases>,
    ) -> Result<()> {
        let held = lock(&self.held);
        let extents: Vec<_> = ids.iter().map(|id| held.get(id).cloned()).collect();
        drop(held);
        let offer = |extent: &Option<Arc<Extent>>| match (extent, &mut leases) {
            (None, _) => Offer::Missing,
            (Some(extent), None) => Offer::Streamed { len: extent.len() },
            (Some(extent), Some(leases)) => leases.lend(extent),
        };
        frame::send(stream, &extents.iter().map(offer).collect::<Vec<_>>())?;
        for extent in extents.into_iter().flatten() {
            match &mut leases {
                None => stream.write_all((*extent.bytes()?).as_ref())?,
                Some(leases) => {
                    if !std::mem::replace(&mut leases.has_file[extent.tier() as usize], true) {
                        descriptor::send(stream, extent.file())?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Leases {
    fn lend(&mut self, extent: &Arc<Extent>) -> Offer {
        self.count += 1;
        let lease = LeaseId(self.count);
        self.lent.insert(lease, Arc::clone(extent));
        Offer::Lent {
            lease,
            tier: extent.tier(),
            start: extent.start(),
            len: extent.len(),
        }
    }
}
