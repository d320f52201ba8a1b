//! What peers and the head say to each other.
//!
//! A peer opens with [`Hello`] and is answered with a [`Welcome`] or an error. After that it sends
//! [`ToHead`] and receives [`FromHead`]. A link keeps its order and is never resumed, so whatever a
//! peer says after the head has given up on it goes unheard.

mod call;
mod output;
mod payload;
mod peer;
mod recent_errors;
mod status;
mod value;

use serde::{Deserialize, Serialize};

pub(crate) use self::call::*;
pub(crate) use self::output::*;
pub(crate) use self::payload::Payload;
pub(crate) use self::peer::*;
pub(crate) use self::recent_errors::RecentErrors;
pub(crate) use self::status::{Activity, Span, Timeline, Track};
pub use self::status::{BuildStats, DriverStats, Stats, WorkerStats};
pub(crate) use self::value::*;
use crate::error::{Error, Result};
use crate::id::{ActorId, CallId, JobId, ObjectId, PeerId, SnapshotId};

/// Raised whenever a message changes its shape or its meaning.
pub(crate) const VERSION: u16 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToHead {
    Heartbeat,
    /// From anyone who makes calls: a driver, or a worker for its tasks and its actor.
    Submit(Call),
    /// A value that no call makes, or the error of a call that could not be sent.
    Put {
        id: ObjectId,
        #[serde(with = "crate::error::wire")]
        outcome: Result<Value>,
        parent: Option<CallId>,
    },
    Release(ObjectId),
    /// Cancels the call that makes this result.
    Cancel(ObjectId),
    Ask(Ticket, Query),
    /// From anyone who holds values.
    Holder(HolderReport),
    Worker(WorkerReport),
    /// From the supervisor of local mode.
    Exited {
        pid: Pid,
        signal: Option<i32>,
        /// Why, unless it ended well.
        failure: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum FromHead {
    Heartbeat,
    /// A result exists, has moved or is lost.
    Settled(ObjectId, Settlement),
    Answer(Ticket, Box<Result<Answer>>),
    /// Something for the driver's user to read.
    Notice(String),
    /// The head's budget has run low, or has recovered.
    Inline(Inlining),
    /// This wait for room would never end, so the caller may go past its limit.
    Overdraft(Ticket),
    /// This worker no longer hosts the actor, so it will hear no more of the actor's calls.
    ActorLeft(ActorId),
    /// What the driver's calls have printed or logged, and on which worker.
    Printed(Option<PeerId>, Printed),
    Holder(HolderOrder),
    Worker(WorkerOrder),
    Supervisor(SupervisorOrder),
}

impl FromHead {
    #[inline]
    pub(crate) fn into_settlement(self) -> Result<(ObjectId, Settlement), Self> {
        match self {
            Self::Settled(id, settlement) => Ok((id, settlement)),
            other => Err(other),
        }
    }

    #[inline]
    pub(crate) fn into_worker_order(self) -> Result<WorkerOrder, Self> {
        match self {
            Self::Worker(order) => Ok(order),
            other => Err(other),
        }
    }
}

/// What a result's owner is told of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Settlement {
    Value(Value),
    Failed(#[serde(with = "crate::error::wire")] Error),
    /// Stands for `Failed` on the link alone. See [`RecentErrors`].
    FailedAgain {
        position: u8,
        dependant: Option<Box<str>>,
    },
    /// The owner had released it, and only needs to know that its call has ended.
    Released,
}

impl From<Result<Value>> for Settlement {
    #[inline]
    fn from(outcome: Result<Value>) -> Self {
        outcome.map_or_else(Self::Failed, Self::Value)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum HolderReport {
    /// The sender keeps a copy, a mapping or a decoded form, and wants to hear when it is freed.
    Cached(ObjectId),
    Adopted(Vec<(ObjectId, Result<Stored>)>),
    /// The answer to [`HolderOrder::Probe`].
    Alive,
    /// Asks a driver, which does not listen, to connect to the sender.
    DialMe(PeerId),
    DialFailed(PeerId, Error),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum HolderOrder {
    Free(ObjectId),
    /// Copy these values, to hold them from now on.
    Adopt(Vec<(ObjectId, Stored)>),
    Probe,
    Dial(Contact),
    DialFailed(PeerId, Error),
    /// This holder has left, so nobody should wait for it.
    Gone(PeerId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WorkerReport {
    /// How the setup functions fared. A worker gets no work before they have passed.
    SetUp(#[serde(with = "crate::error::wire")] Result<()>),
    Done(Done),
    /// Tasks given back without having started.
    Returned(Vec<CallId>),
    /// The answer to [`WorkerOrder::Recall`].
    Recalled(Vec<CallId>),
    /// A call waits, and a task has given up its slot for that.
    Waiting(CallId, Wait),
    /// A task that waited has a slot again, and its code is about to go on.
    Resumed(CallId),
    /// A call needs these results, but polls for them or waits on another thread.
    Wanted(CallId, Vec<ObjectId>),
    /// A call will not wait on this watch again.
    Unwatched(CallId, Ticket),
    /// A task seems blocked on something that a waiting task holds, so its slot is lent.
    Blocked(CallId),
    /// A call has passed its time limit.
    Overdue(CallId),
    /// A call that nobody wants does not return. Only a new process is rid of its thread.
    Stuck(CallId),
    Saved(SnapshotId, Box<Result<Saved>>),
    /// The actor's state could not be brought back.
    RestoreFailed(ActorId, Error),
    /// The answer to [`WorkerOrder::DeleteCheckpoint`], whether or not that worked.
    CheckpointDeleted(SnapshotId),
    /// A task's inputs have been fetched.
    Fetched(CallId, Timing),
    /// For the driver of this job.
    Printed(JobId, Printed),
    Draining,
    /// The drain has run out of time and the worker is about to exit.
    Overrun,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WorkerOrder {
    Run(Run),
    /// The leading inputs of the next `Run`, which has too many for one frame and keeps the rest.
    Inputs(Vec<(ObjectId, Value)>),
    /// Give back up to this many tasks that have not started.
    Recall(u32),
    /// Nobody wants this call's result.
    Abandon(CallId, Abandonment),
    Host(Box<Hosting>),
    Save(Save),
    Unhost,
    DeleteCheckpoint(SnapshotId),
    Drain,
    Dismiss(Dismissal),
}

/// What becomes of an abandoned task that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Abandonment {
    /// It keeps its slot until it returns.
    Cancel,
    /// It loses its slot unless it returns soon.
    Evict,
}

/// Why a worker's time with a head is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Dismissal {
    /// It was asked to drain, and has.
    Drained,
    /// It has a stuck thread, and has handed everything over so that it can start afresh.
    Restart,
    /// It is not needed any more.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SupervisorOrder {
    Fork,
    Kill(Pid),
}

/// Names one of a peer's queries or watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Ticket(pub(crate) u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Query {
    Status,
    /// The history of one job, or of all.
    Timeline(Option<JobId>),
    Drain(String),
    Stop,
    /// Where these values are, now that fetching them from `holder` has failed. The answer waits
    /// until the head knows whether that holder lives.
    Locate {
        holder: PeerId,
        ids: Vec<ObjectId>,
    },
    /// Moves an actor's stored value to the actor's driver. The answer waits until it is there.
    Replicate(ObjectId),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Status(Stats),
    Timeline(Timeline),
    Located(Vec<Result<Value>>),
}

macro_rules! wraps {
    ($($outer:ident::$variant:ident($inner:ty)),*) => {$(
        impl From<$inner> for $outer {
            fn from(inner: $inner) -> Self {
                Self::$variant(inner)
            }
        }
    )*};
}

wraps!(
    ToHead::Holder(HolderReport),
    ToHead::Worker(WorkerReport),
    FromHead::Holder(HolderOrder),
    FromHead::Worker(WorkerOrder),
    FromHead::Supervisor(SupervisorOrder)
);

impl Answer {
    pub(crate) fn into_stats(self) -> Stats {
        let Self::Status(stats) = self else {
            unreachable!("the answer to `Query::Status`")
        };
        stats
    }

    pub(crate) fn into_timeline(self) -> Timeline {
        let Self::Timeline(timeline) = self else {
            unreachable!("the answer to `Query::Timeline`")
        };
        timeline
    }

    pub(crate) fn into_locations(self) -> Vec<Result<Value>> {
        let Self::Located(values) = self else {
            unreachable!("the answer to `Query::Locate`")
        };
        values
    }
}
