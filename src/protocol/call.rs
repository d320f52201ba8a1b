//! A call on its way from its submitter to a worker, and its results on their way back.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Payload, Value};
use crate::error::{Error, Result};
use crate::id::{Id, Origin};

/// The most results of one call.
pub(crate) const MAX_RESULTS: usize = 1_000_000;
/// The most refs among one call's arguments.
pub(crate) const MAX_INPUTS: usize = 10_000_000;

/// A position in the build's sorted table of tasks, constructors and methods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FunctionId(pub(crate) u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) id: Id,
    pub(crate) target: Target,
    pub(crate) function: FunctionId,
    pub(crate) arguments: Payload,
    /// The refs among the arguments, in order.
    pub(crate) inputs: Vec<Id>,
    pub(crate) options: Options,
    /// `None` for a driver's own call.
    pub(crate) parent: Option<Parent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Target {
    Task(Shape),
    /// Makes the actor [`Origin::of_actor`].
    Constructor {
        checkpoint_every: Option<NonZeroU64>,
    },
    Method(Origin),
    Checkpoint(Origin),
    Kill(Origin),
}

impl Target {
    /// How many results a call has. Each call has at least one, even if nobody gets a ref to it.
    pub(crate) fn results(self) -> u32 {
        match self {
            Self::Task(shape) => shape.results(),
            _ => 1,
        }
    }
}

/// Whether what a function returns is one result, or a vector to be cut into parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Shape {
    Whole,
    Parts(u32),
}

impl Shape {
    pub(crate) fn results(self) -> u32 {
        match self {
            Self::Whole => 1,
            Self::Parts(count) => count.max(1),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Options {
    pub(crate) retries: u32,
    pub(crate) timeout_micros: Option<NonZeroU64>,
}

impl Options {
    pub(crate) fn set_timeout(&mut self, limit: Duration) {
        let micros = u64::try_from(limit.as_micros()).unwrap_or(u64::MAX);
        self.timeout_micros = NonZeroU64::new(micros.max(1));
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.timeout_micros
            .map(|micros| Duration::from_micros(micros.get()))
    }
}

/// The running call that submits another, and the driver that both belong to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub(crate) call: Id,
    pub(crate) driver: Origin,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) id: Id,
    pub(crate) kind: RunKind,
    pub(crate) function: FunctionId,
    pub(crate) arguments: Payload,
    pub(crate) inputs: Vec<(Id, Value)>,
    pub(crate) options: Options,
    /// `None` if that is who made `id`.
    pub(crate) driver: Option<Origin>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RunKind {
    Task(Shape),
    /// A constructor or method of the hosted actor.
    Actor,
    /// The same, already answered, and run again only for its effect on the state.
    Replay,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Done {
    pub(crate) id: Id,
    pub(crate) ending: Ending,
    pub(crate) timing: Timing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Ending {
    Whole(Value),
    Parts(Vec<Value>),
    Failed(Error),
    /// The function was not entered, so an actor's state is as it was.
    NotRun(Error),
}

/// When something happened, by the head's clock, and on which of a worker's threads.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub(crate) start_nanos: u64,
    pub(crate) nanos: u64,
    pub(crate) thread: u16,
}

/// Makes a worker the host of an actor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hosting {
    pub(crate) actor: Origin,
    pub(crate) constructor: FunctionId,
    /// Without one, the constructor's call follows.
    pub(crate) snapshot: Option<Snapshot>,
}

/// An actor's state after some of its calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) id: Id,
    /// How many methods it covers.
    pub(crate) calls: u64,
    /// The serial of the next id that the actor makes.
    pub(crate) next_serial: u64,
    /// `None` if it is in a checkpoint.
    pub(crate) state: Option<Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Saved {
    /// The actor's type has neither serde nor `Codec`.
    Unsupported,
    State {
        calls: u64,
        len: u64,
        /// `None` if it is in a checkpoint.
        state: Option<Value>,
        /// An error if a checkpoint should have been written, and was not.
        checkpoint: Result<()>,
    },
}
