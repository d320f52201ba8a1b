//! What a reader and a holder say to each other.

use serde::{Deserialize, Serialize};

use crate::id::{ObjectId, PeerId};
use crate::shm::Tier;

/// The dialler's first message.
#[derive(Serialize, Deserialize)]
pub(super) enum Opening {
    /// The dialler will read.
    Reader,
    /// The dialler is this driver, which was asked to connect and will serve.
    Holder(PeerId),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Answered with a list of offers, then the bytes of the small values, and then what each of
    /// the other offers announces, in order.
    Fetch { ids: Vec<ObjectId>, may_map: bool },
    /// The reader no longer sees this range.
    Return(LeaseId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct LeaseId(pub(super) u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Offer {
    Missing,
    Small {
        len: u32,
    },
    /// The file's descriptor follows, if this is the link's first lease in that tier.
    Lent {
        lease: LeaseId,
        tier: Tier,
        start: u64,
        len: u64,
    },
    /// The bytes follow.
    Streamed {
        len: u64,
    },
}
