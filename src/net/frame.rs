//! Messages as frames: four bytes of length, then postcard.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::Append;

const HEADER_BYTES: usize = 4;
const MAX_FRAME_BYTES: usize = 1 << 30;
/// What a buffer starts with, so that an idle link costs little.
const FIRST_BUFFER_BYTES: usize = 4 << 10;
/// A reader's buffer grows to this size while reads fill it, and further only for one large frame.
const FULL_BUFFER_BYTES: usize = 256 << 10;
/// An empty buffer above this size is given back.
const KEPT_BUFFER_BYTES: usize = 8 << 20;

/// Frames that wait to be written.
#[derive(Default)]
pub(crate) struct FrameWriter {
    buffer: Vec<u8>,
    written: usize,
}

impl FrameWriter {
    pub(crate) fn push(&mut self, message: &impl Serialize) {
        let start = self.buffer.len();
        self.buffer.extend_from_slice(&[0; HEADER_BYTES]);
        postcard::serialize_with_flavor(message, Append(&mut self.buffer))
            .expect("messages are plain data");
        let len = self.buffer.len() - start - HEADER_BYTES;
        assert!(len <= MAX_FRAME_BYTES, "senders keep to the frame limit");
        self.buffer[start..][..HEADER_BYTES].copy_from_slice(&(len as u32).to_le_bytes());
    }

    /// Queues `messages` after the first `position` pending bytes, which must end with a frame.
    pub(crate) fn insert(&mut self, position: usize, messages: &[impl Serialize]) {
        let later = self.buffer.split_off(self.written + position);
        for message in messages {
            self.push(message);
        }
        self.buffer.extend_from_slice(&later);
    }

    pub(crate) fn pending_bytes(&self) -> usize {
        self.buffer.len() - self.written
    }

    /// As [`flush`](Self::flush), but drops what a broken link cannot take. The link's reader
    /// reports the break, after it has read the peer's last messages. Returns whether nothing is
    /// left.
    pub(crate) fn flush_or_drop(&mut self, sink: impl Write) -> bool {
        if self.flush(sink).is_err() {
            *self = Self::default();
        }
        self.pending_bytes() == 0
    }

    /// Writes as much as `sink` takes without blocking.
    pub(crate) fn flush(&mut self, mut sink: impl Write) -> io::Result<()> {
        while self.pending_bytes() > 0 {
            match sink.write(&self.buffer[self.written..]) {
                Ok(count) => self.written += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        // The unwritten bytes move only when they are the smaller part, which keeps copying linear.
        if self.written >= self.pending_bytes() {
            self.buffer.drain(..std::mem::take(&mut self.written));
        }
        if self.buffer.is_empty() && self.buffer.capacity() > KEPT_BUFFER_BYTES {
            self.buffer = Vec::new();
        }
        Ok(())
    }
}

/// What one read brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fill {
    Nothing,
    /// All that the socket had.
    Some,
    /// As much as fitted, so there may be more.
    Full,
}

/// Bytes that have been read and not yet decoded. Memory follows what has arrived, not what a
/// header claims.
#[derive(Default)]
pub(crate) struct FrameReader {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl FrameReader {
    /// Reads once. The end of the stream is an error.
    pub(crate) fn fill(&mut self, mut source: impl Read) -> io::Result<Fill> {
        self.make_room();
        match source.read(&mut self.buffer[self.end..]) {
            Ok(0) => Err(closed()),
            Ok(count) => {
                self.end += count;
                Ok(if self.end == self.buffer.len() {
                    Fill::Full
                } else {
                    Fill::Some
                })
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Fill::Nothing),
            Err(error) => Err(error),
        }
    }

    fn make_room(&mut self) {
        let was_full = self.end == self.buffer.len();
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == 0 && self.buffer.len() > KEPT_BUFFER_BYTES {
            self.buffer = Vec::new();
        }
        if self.end == self.buffer.len() || was_full && self.buffer.len() < FULL_BUFFER_BYTES {
            let len = (self.buffer.len() * 2).max(FIRST_BUFFER_BYTES);
            self.buffer.resize(len, 0);
        }
    }

    /// The next message, if all of it has arrived.
    #[inline]
    pub(crate) fn next<M: DeserializeOwned>(&mut self) -> io::Result<Option<M>> {
        let Some((header, rest)) = self.buffer[self.start..self.end].split_first_chunk() else {
            return Ok(None);
        };
        let Some(body) = rest.get(..body_len(*header)?) else {
            return Ok(None);
        };
        self.start += HEADER_BYTES + body.len();
        decode(body).map(Some)
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}

fn body_len(header: [u8; HEADER_BYTES]) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        len @ ..=MAX_FRAME_BYTES => Ok(len),
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            "a frame is too long",
        )),
    }
}

#[inline]
fn decode<M: DeserializeOwned>(body: &[u8]) -> io::Result<M> {
    match postcard::take_from_bytes(body) {
        Ok((message, [])) => Ok(message),
        _ => Err(io::Error::new(
            ErrorKind::InvalidData,
            "a frame is malformed",
        )),
    }
}

/// Writes one message to a blocking socket.
pub(crate) fn send(mut sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut writer = FrameWriter::default();
    writer.push(message);
    sink.write_all(&writer.buffer)
}

/// Reads one message from a blocking socket, and nothing beyond it.
pub(crate) fn receive<M: DeserializeOwned>(mut source: impl Read) -> io::Result<M> {
    let mut header = [0; HEADER_BYTES];
    source
        .read_exact(&mut header)
        .map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => closed(),
            _ => error,
        })?;
    let len = body_len(header)?;
    let mut body = Vec::with_capacity(len.min(FULL_BUFFER_BYTES));
    if source.take(len as u64).read_to_end(&mut body)? < len {
        return Err(closed());
    }
    decode(&body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ToHead;

    #[test]
    fn messages_survive_any_cutting_of_the_stream() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let text = |_| "x".repeat(random.usize(..1 << 14) >> random.u32(..14));
            let sent: Vec<String> = (0..20).map(text).collect();
            let mut wire = Vec::new();
            for message in &sent {
                send(&mut wire, message).unwrap();
            }

            let mut reader = FrameReader::default();
            let mut rest = &wire[..];
            let mut received = vec![];
            while !rest.is_empty() {
                reader.fill((&mut rest).take(random.u64(1..9000))).unwrap();
                received.extend(std::iter::from_fn(|| reader.next::<String>().unwrap()));
            }
            assert_eq!(received, sent, "seed {seed}");
        }
    }

    #[test]
    fn noise_never_panics_or_sizes_the_buffer() {
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut wire: Vec<u8> = (0..64).map(|_| random.u8(..) >> random.u32(..8)).collect();
            let claimed = if random.bool() {
                random.u32(..61)
            } else {
                random.u32(..)
            };
            wire[..4].copy_from_slice(&claimed.to_le_bytes());

            let mut reader = FrameReader::default();
            reader.fill(&wire[..]).unwrap();
            while let Ok(Some(_)) = reader.next::<ToHead>() {}
            assert!(reader.fill(io::empty()).is_err());
            assert_eq!(reader.buffer.len(), FIRST_BUFFER_BYTES, "seed {seed}");
        }
    }
}
