//! What every actor handle can do.

use serde::{Deserialize, Serialize};

use super::{Client, ObjectRef, Submission};
use crate::id::Origin;
use crate::protocol::{FunctionId, Target};

/// What a handle holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "u64", into = "u64")]
pub struct ActorId(pub(super) Origin);

impl From<u64> for ActorId {
    fn from(number: u64) -> Self {
        Self(Origin(number))
    }
}

impl From<ActorId> for u64 {
    fn from(actor: ActorId) -> Self {
        actor.0.0
    }
}

/// As `dista status` shows it.
impl std::fmt::Debug for ActorId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.0.fmt(f)
    }
}

/// A handle made by [`#[dista::actor]`](macro@crate::actor).
pub trait ActorHandle: Copy {
    #[doc(hidden)]
    fn actor_id(self) -> ActorId;
}

impl ActorHandle for ActorId {
    fn actor_id(self) -> ActorId {
        self
    }
}

impl<H: ActorHandle> ActorHandle for &H {
    fn actor_id(self) -> ActorId {
        H::actor_id(*self)
    }
}

impl Client {
    /// Saves an actor's state to the checkpoint URI, after this caller's earlier calls. The result
    /// is the number of calls that the checkpoint covers.
    pub fn checkpoint(&self, actor: impl ActorHandle) -> ObjectRef<u64> {
        Submission::new(self, FunctionId::default()).single(Target::Checkpoint(actor.actor_id().0))
    }

    /// Ends an actor once the calls made so far have run. Later calls fail with `ActorDied`.
    pub fn kill(&self, actor: impl ActorHandle) {
        let kill = Target::Kill(actor.actor_id().0);
        let _: ObjectRef<()> = Submission::new(self, FunctionId::default()).single(kill);
        self.session.uplink.flush();
    }
}
