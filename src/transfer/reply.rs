//! What a holder has yet to write to one reader.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use super::wire::Offer;
use crate::codec::Shared;
use crate::net::stream::Stream;
use crate::net::{descriptor, frame};
use crate::shm::{Extent, Slice};

/// Small values are gathered until there is this much to write.
const BATCH_BYTES: usize = 256 << 10;
/// The most that one write takes, so that a fast reader does not keep a thread to itself.
const WRITE_BYTES: usize = 4 << 20;

/// What follows the small values.
pub(super) enum Attachment {
    Bytes(Arc<Extent>),
    /// The descriptor of the file that this lies in.
    File(Arc<Extent>),
}

#[derive(Default)]
pub(super) struct Reply {
    /// The bytes that are being written, and how many of them have been.
    current: Option<(Shared, usize)>,
    small: VecDeque<Slice>,
    attachments: VecDeque<Attachment>,
}

impl Reply {
    pub(super) fn add_small(&mut self, slice: Slice) {
        let is_absorbed = self
            .small
            .back_mut()
            .is_some_and(|last| last.absorb(&slice));
        if !is_absorbed {
            self.small.push_back(slice);
        }
    }

    pub(super) fn attach(&mut self, attachment: Attachment) {
        self.attachments.push_back(attachment);
    }

    /// Puts `offers` in front of what has been added.
    pub(super) fn begin(&mut self, offers: &[Offer]) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame::send(&mut bytes, &offers)?;
        self.gather(bytes)
    }

    fn gather(&mut self, mut bytes: Vec<u8>) -> io::Result<()> {
        while bytes.len() < BATCH_BYTES
            && let Some(slice) = self.small.pop_front()
        {
            let start = bytes.len();
            bytes.resize(start + slice.len(), 0);
            slice.read(&mut bytes[start..])?;
        }
        self.current = Some((Arc::new(bytes), 0));
        Ok(())
    }

    pub(super) fn is_written(&self) -> bool {
        self.current.is_none() && self.small.is_empty() && self.attachments.is_empty()
    }

    /// Takes one step. A full socket is [`ErrorKind::WouldBlock`], and the step can be repeated.
    pub(super) fn advance(&mut self, mut stream: &Stream) -> io::Result<()> {
        if let Some((bytes, written)) = &mut self.current {
            let rest = &(**bytes).as_ref()[*written..];
            let count = match stream.write(&rest[..rest.len().min(WRITE_BYTES)]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => 0,
                count => count?,
            };
            *written += count;
            if count == rest.len() {
                self.current = None;
            }
        } else if !self.small.is_empty() {
            self.gather(Vec::new())?;
        } else if let Some(attachment) = self.attachments.front() {
            match attachment {
                Attachment::Bytes(extent) => self.current = Some((extent.bytes()?, 0)),
                Attachment::File(extent) => descriptor::send(stream, extent.file())?,
            }
            self.attachments.pop_front();
        }
        Ok(())
    }
}
