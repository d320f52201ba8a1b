//! What every actor handle can do.

use super::{Client, ObjectRef, Submission};
use crate::id::ActorId;
use crate::protocol::{FunctionId, Target};

/// A handle made by [`#[dista::actor]`](macro@crate::actor). Nothing else can implement this.
pub trait ActorHandle: Copy + Handle {}

impl<H: Copy + Handle> ActorHandle for H {}

/// What the macro implements.
pub trait Handle {
    /// The actor that this handle calls.
    fn actor_id(&self) -> ActorId;
}

impl Handle for ActorId {
    fn actor_id(&self) -> ActorId {
        *self
    }
}

impl<H: Handle> Handle for &H {
    fn actor_id(&self) -> ActorId {
        H::actor_id(self)
    }
}

impl Client {
    /// Saves an actor's state to the checkpoint URI, after this caller's earlier calls. The result
    /// is the number of calls that the checkpoint covers.
    pub fn checkpoint(&self, actor: impl ActorHandle) -> ObjectRef<u64> {
        Submission::new(self, FunctionId::default()).single(Target::Checkpoint(actor.actor_id()))
    }

    /// Ends an actor once the calls made so far have run. Later calls fail with `ActorDied`.
    pub fn kill(&self, actor: impl ActorHandle) {
        let kill = Target::Kill(actor.actor_id());
        let _: ObjectRef<()> = Submission::new(self, FunctionId::default()).single(kill);
        self.session.uplink.flush();
    }
}
