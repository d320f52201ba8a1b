//! A call on its way from its submitter to a worker, and its results on their way back.

use std::num::NonZeroU64;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Payload, Ticket, Value, Verbosity};
use crate::error::{Error, Result};
use crate::id::{ActorId, CallId, JobId, ObjectId, Owner, SnapshotId};

/// The most results of one call.
pub(crate) const MAX_RESULTS: usize = 1_000_000;
/// The most refs among one call's arguments.
pub(crate) const MAX_INPUTS: usize = 10_000_000;

/// A position in the build's sorted table of tasks, constructors and methods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FunctionId(pub(crate) u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) id: CallId,
    pub(crate) target: Target,
    pub(crate) function: FunctionId,
    pub(crate) arguments: Payload,
    /// The refs among the arguments, in order.
    pub(crate) inputs: Vec<ObjectId>,
    pub(crate) options: Options,
    /// `None` for a driver's own call.
    pub(crate) parent: Option<Parent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Target {
    Task(Shape),
    /// Makes the actor [`ActorId::made_by`].
    Constructor {
        checkpoint_every: Option<NonZeroU64>,
    },
    Method(ActorId),
    Checkpoint(ActorId),
    Kill(ActorId),
}

impl Target {
    /// How many results a call has. Each call has at least one, even if nobody gets a ref to it.
    #[inline]
    pub(crate) fn results(self) -> u32 {
        match self {
            Self::Task(shape) => shape.results(),
            _ => 1,
        }
    }

    /// The actor that `call`, which has this target, makes or is addressed to.
    #[inline]
    pub(crate) fn actor(self, call: CallId) -> Option<ActorId> {
        match self {
            Self::Task(_) => None,
            Self::Constructor { .. } => Some(ActorId::made_by(call)),
            Self::Method(actor) | Self::Checkpoint(actor) | Self::Kill(actor) => Some(actor),
        }
    }

    /// Tasks and methods are work. The other calls manage an actor.
    #[inline]
    pub(crate) fn is_work(self) -> bool {
        matches!(self, Self::Task(_) | Self::Method(_))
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
    pub(crate) verbosity: Verbosity,
    /// An argument names a file by way of the worker's folder.
    pub(crate) has_relative_path: bool,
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

/// The running call that submits another, and the job that both belong to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub(crate) call: CallId,
    pub(crate) job: JobId,
}

/// The order to make one attempt at a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) id: CallId,
    pub(crate) kind: RunKind,
    pub(crate) function: FunctionId,
    pub(crate) arguments: Payload,
    pub(crate) inputs: Vec<(ObjectId, Value)>,
    pub(crate) options: Options,
    /// `None` for a driver's own call, whose id names the job.
    pub(crate) job: Option<JobId>,
}

impl Run {
    /// What the calls that this one makes name as their parent.
    #[inline]
    pub(crate) fn as_parent(&self) -> Parent {
        let job = match (self.job, self.id.namespace().owner()) {
            (Some(job), _) => job,
            (None, Owner::Peer(driver)) => JobId::started_by(driver),
            (None, _) => unreachable!("an actor's call names its job"),
        };
        Parent { call: self.id, job }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RunKind {
    Task(Shape),
    /// A constructor or method of the hosted actor.
    Actor,
    /// The same, run again only for its effect on the state. It has ended once before, so its time
    /// limit does not apply.
    Replay,
}

/// The end of an attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Done {
    pub(crate) id: CallId,
    pub(crate) ending: Ending,
    pub(crate) timing: Timing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Ending {
    Whole(Value),
    Parts(Vec<Value>),
    Failed(#[serde(with = "crate::error::wire")] Error),
    /// The function was not entered, so no retry is spent, and an actor's state is as it was.
    NotRun(NotRun),
}

impl Ending {
    /// The ending of a call whose result nobody reads.
    pub(crate) fn nothing() -> Self {
        Self::Whole(Value::Inline(Payload::default()))
    }

    pub(crate) fn values(&self) -> &[Value] {
        match self {
            Self::Whole(value) => std::slice::from_ref(value),
            Self::Parts(values) => values,
            Self::Failed(_) | Self::NotRun(_) => &[],
        }
    }
}

/// Why a worker did not enter a function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum NotRun {
    /// The head had said that nobody wants the result.
    Abandoned,
    /// No worker would fare better.
    InputFailed(Error),
    /// This worker cannot fetch an input, but another may.
    InputUnreachable(Error),
}

impl NotRun {
    /// Classifies the failure to load an input.
    pub(crate) fn for_want_of_input(cause: Error) -> Self {
        use crate::error::ErrorKind::{Io, Unauthorized};
        match cause.kind() {
            Io | Unauthorized => Self::InputUnreachable(cause),
            _ => Self::InputFailed(cause),
        }
    }

    pub(crate) fn cause(&self) -> Error {
        match self {
            Self::Abandoned => Error::cancelled(),
            Self::InputFailed(cause) | Self::InputUnreachable(cause) => cause.clone(),
        }
    }
}

/// What a running call waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Wait {
    /// Several waits may share one watch, as those of `as_completed` do.
    pub(crate) watch: Ticket,
    /// The watch's pending results. They are listed only with its first wait.
    pub(crate) results: Vec<ObjectId>,
    pub(crate) until: Until,
}

/// What ends a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Until {
    /// No more than this many of the results are pending.
    Pending(u32),
    /// Every result has settled, or one has failed and all before it have settled.
    FirstError,
    /// As `Pending`, so that the caller has room to make more calls. The results need not be held.
    Room(u32),
    /// The results or a deadline, so the wait ends whatever happens to them.
    Deadline,
}

/// How a wait has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitEnd {
    Complete,
    /// Some of what it waited for is still pending.
    Early,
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
    pub(crate) actor: ActorId,
    pub(crate) constructor: FunctionId,
    /// Without one, the constructor's call follows.
    pub(crate) snapshot: Option<Snapshot>,
}

/// An actor's state after some of its calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) id: SnapshotId,
    /// How many methods it covers.
    pub(crate) calls: u64,
    /// The serial of the next id that the actor makes.
    pub(crate) next_serial: u64,
    /// `None` if it is in a checkpoint.
    pub(crate) state: Option<Value>,
}

/// The order to save an actor's state, once the calls sent so far have run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Save {
    pub(crate) id: SnapshotId,
    /// A user has asked for a checkpoint, so having no place for one is an error.
    pub(crate) must_persist: bool,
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
