//! Encoded bytes, and a cursor over them.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use serde::Deserialize;

use super::Fault;
use crate::protocol::Payload;

/// Aligned bytes that stay as they are while anyone has a clone. A batch can point into them.
pub(crate) type Shared = Arc<dyn AsRef<[u8]> + Send + Sync + RefUnwindSafe>;

/// A value's bytes, at hand in this process.
#[derive(Clone)]
pub(crate) enum Encoded {
    Inline(Payload),
    Shared(Shared),
}

impl Encoded {
    #[inline]
    pub(crate) fn source(&self) -> Source<'_> {
        match self {
            Self::Inline(bytes) => Source::new(bytes),
            Self::Shared(owner) => Source {
                owner: Some(owner),
                ..Source::new((**owner).as_ref())
            },
        }
    }
}

/// The unread part of one encoded value.
pub struct Source<'a> {
    rest: &'a [u8],
    #[cfg_attr(
        not(feature = "arrow"),
        expect(dead_code, reason = "only batches keep their bytes")
    )]
    pub(super) owner: Option<&'a Shared>,
}

impl<'a> Source<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self {
            rest: bytes,
            owner: None,
        }
    }

    /// Reads a number, a string or a byte slice as postcard wrote it.
    #[inline]
    pub(super) fn scalar<T: Deserialize<'a>>(&mut self) -> Result<T, Fault> {
        let (value, rest) = postcard::take_from_bytes(self.rest).map_err(|_| misread())?;
        self.rest = rest;
        Ok(value)
    }

    #[inline]
    pub(super) fn take(&mut self, count: usize) -> Result<&'a [u8], Fault> {
        self.rest.split_off(..count).ok_or_else(misread)
    }

    #[inline]
    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        Ok(self.take(N)?.try_into().expect("as many as were asked for"))
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub(super) fn is_finished(&self) -> bool {
        self.rest.is_empty()
    }
}

fn misread() -> Fault {
    Fault::shape("it does not read what it writes")
}
