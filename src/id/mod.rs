//! Names for peers, jobs, actors, calls and objects.
//!
//! Whoever submits a call names it, from its own namespace and a counter. So a call needs no round
//! trip, and a name means nothing to another head.

mod map;

use std::fmt::{self, Display};
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

pub(crate) use self::map::IdMap;

/// Set in a peer's namespace.
const PEER_BIT: u64 = 1 << 63;
/// Set in the namespace of an actor's snapshots. An actor's own namespace has neither bit.
const SNAPSHOT_BIT: u64 = 1 << 62;

/// A process, for as long as its link to the head lasts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PeerId(#[serde(with = "fixed_width")] u64);

impl PeerId {
    pub(crate) fn random() -> Self {
        Self::from_number(u64::from_le_bytes(random_bytes()))
    }

    pub(crate) const fn from_number(number: u64) -> Self {
        Self(number & !PEER_BIT)
    }

    pub(crate) fn number(self) -> u64 {
        self.0
    }
}

impl Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {:x}", self.0)
    }
}

/// All the work that descends from one driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct JobId(#[serde(with = "fixed_width")] u64);

impl JobId {
    pub(crate) fn started_by(driver: PeerId) -> Self {
        Self(driver.0)
    }

    /// The namespace of the calls that the job's driver made itself.
    pub(crate) fn namespace(self) -> Namespace {
        PeerId(self.0).into()
    }
}

/// An actor, on whichever worker it is. Handles hold one, and so users' checkpoints may.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ActorId(u64);

impl ActorId {
    /// The actor that `constructor` makes. A replay of that call names the same one.
    pub(crate) fn made_by(constructor: CallId) -> Self {
        // Never 0, and exact as a JSON number.
        Self(FxBuildHasher.hash_one(constructor) >> 11 | 1)
    }

    #[cfg(test)]
    pub(crate) fn from_number(number: u64) -> Self {
        Self(number)
    }

    pub(crate) fn number(self) -> u64 {
        self.0
    }
}

/// As `dista status` shows it.
impl fmt::Debug for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.0, f)
    }
}

/// One saved state of an actor. It names a checkpoint's file, or the object that has the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct SnapshotId {
    pub(crate) actor: ActorId,
    pub(crate) serial: u64,
}

impl SnapshotId {
    pub(crate) fn object(self) -> ObjectId {
        Namespace(self.actor.0 | SNAPSHOT_BIT).object(self.serial)
    }
}

/// The ids that one peer or one actor makes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Namespace(#[serde(with = "fixed_width")] u64);

/// Who has the refs to a namespace's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Peer(PeerId),
    Actor(ActorId),
    /// Snapshots have no refs.
    Nobody,
}

impl Namespace {
    #[inline]
    pub(crate) fn object(self, serial: u64) -> ObjectId {
        ObjectId {
            namespace: self,
            serial,
        }
    }

    #[inline]
    pub(crate) fn owner(self) -> Owner {
        if self.0 & PEER_BIT != 0 {
            Owner::Peer(PeerId::from_number(self.0))
        } else if self.0 & SNAPSHOT_BIT != 0 {
            Owner::Nobody
        } else {
            Owner::Actor(ActorId(self.0))
        }
    }
}

impl From<PeerId> for Namespace {
    fn from(peer: PeerId) -> Self {
        Self(peer.0 | PEER_BIT)
    }
}

impl From<ActorId> for Namespace {
    fn from(actor: ActorId) -> Self {
        Self(actor.0)
    }
}

/// A result, a `put` value, a large argument or a snapshot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ObjectId {
    pub(crate) namespace: Namespace,
    pub(crate) serial: u64,
}

impl ObjectId {
    #[inline]
    pub(crate) fn owner(self) -> Owner {
        self.namespace.owner()
    }
}

impl Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.namespace.0, self.serial)
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{}", self.namespace.0 & !PEER_BIT, self.serial)
    }
}

/// A call of a task or of an actor. It has the number of its first result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct CallId(ObjectId);

impl CallId {
    #[inline]
    pub(crate) fn of_first_result(result: ObjectId) -> Self {
        Self(result)
    }

    #[inline]
    pub(crate) fn first_result(self) -> ObjectId {
        self.0
    }

    #[inline]
    pub(crate) fn results(self, count: u32) -> impl Iterator<Item = ObjectId> + Clone {
        let ObjectId { namespace, serial } = self.0;
        (0..count).map(move |part| namespace.object(serial + u64::from(part)))
    }

    #[inline]
    pub(crate) fn namespace(self) -> Namespace {
        self.0.namespace
    }
}

impl fmt::Debug for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// Random numbers gain nothing from a variable-length encoding.
mod fixed_width {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(bits: &u64, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&bits.to_le_bytes())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        let bytes = <&[u8]>::deserialize(from)?;
        Ok(u64::from_le_bytes(bytes.try_into().map_err(Error::custom)?))
    }
}

/// A part of a file's name that no other process will choose.
pub(crate) fn unique_name() -> String {
    crate::util::hex(&random_bytes::<8>())
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: the kernel writes at most `N` bytes there. It does not cut a request this small short.
    let count = unsafe { nix::libc::getrandom(bytes.as_mut_ptr().cast(), N, 0) };
    assert_eq!(count, N as isize, "the kernel gives random bytes");
    bytes
}
