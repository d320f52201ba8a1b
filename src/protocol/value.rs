//! Values as the head sees them: small ones whole, large ones by where they are.

use std::cell::RefCell;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::{Payload, Pid};
use crate::id::PeerId;

/// The largest value that travels through the head.
pub(crate) const MAX_INLINE_BYTES: usize = 64 << 10;

/// A value of this size travels through the head whatever its budget, because a record of where it
/// is stored would be no smaller.
pub(crate) const TINY_BYTES: usize = 128;

/// Which small values may still travel through the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Inlining {
    All,
    Arguments,
    Nothing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Value {
    Inline(Payload),
    Stored(Stored),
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

/// Where a stored value is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stored {
    pub(crate) len: u64,
    #[serde(
        serialize_with = "Origin::serialize",
        deserialize_with = "shared_origin"
    )]
    pub(crate) origin: Arc<Origin>,
}

impl Stored {
    pub(crate) fn holder(&self) -> &Contact {
        &self.origin.holder
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) holder: Contact,
    /// The holder's process, and its descriptor of the file that has the value.
    pub(crate) file: (Pid, i32),
}

/// Millions of values may be known, and those of one holder share one record of it.
fn shared_origin<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Origin>, D::Error> {
    const HOLDERS: usize = 256;
    thread_local! {
        static RECENT: RefCell<Vec<Option<Arc<Origin>>>> = RefCell::new(vec![None; HOLDERS]);
    }

    let origin = Origin::deserialize(from)?;
    Ok(RECENT.with_borrow_mut(|recent| {
        let entry = &mut recent[origin.holder.peer.number() as usize % HOLDERS];
        entry.take_if(|known| **known != origin);
        Arc::clone(entry.get_or_insert_with(|| origin.into()))
    }))
}

/// How to reach a holder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub(crate) peer: PeerId,
    /// `None` for a driver, which does not listen but dials those who ask.
    pub(crate) address: Option<String>,
}
