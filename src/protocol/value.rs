//! Values as the head sees them: small ones whole, large ones by where they are.

use serde::{Deserialize, Serialize};

use super::{Payload, Pid};
use crate::id::PeerId;

/// The largest value that travels through the head.
pub(crate) const MAX_INLINE_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Value {
    Inline(Payload),
    Stored(Box<Stored>),
}

impl Value {
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Stored(stored) => stored.len,
        }
    }

    pub(crate) fn stored(&self) -> Option<&Stored> {
        match self {
            Self::Inline(_) => None,
            Self::Stored(stored) => Some(stored),
        }
    }
}

/// Where a large value is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub(crate) len: u64,
    pub(crate) holder: Contact,
    /// The holder's process, and its descriptor of the file that has the value.
    pub(crate) file: (Pid, i32),
}

/// How to reach a holder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub(crate) peer: PeerId,
    /// `None` for a driver, which does not listen but dials those who ask.
    pub(crate) address: Option<String>,
}
