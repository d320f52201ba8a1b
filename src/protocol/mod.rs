//! What peers and the head say to each other.
//!
//! A peer opens with [`Hello`] and is answered with a [`Welcome`] or an error. After that it sends
//! [`ToHead`] and receives [`FromHead`]. A link keeps its order and is never resumed, so whatever a
//! peer says after the head has given up on it goes unheard.

mod call;
mod payload;
mod peer;
mod status;
mod value;

use serde::{Deserialize, Serialize};

pub(crate) use self::call::*;
pub(crate) use self::payload::Payload;
pub(crate) use self::peer::*;
pub(crate) use self::status::{Activity, Span, Timeline, Track};
pub use self::status::{BuildStats, DriverStats, Stats, WorkerStats};
pub(crate) use self::value::*;
use crate::error::{Error, Result};
use crate::id::{Id, Origin};

/// Raised whenever a message changes its shape or its meaning.
pub(crate) const VERSION: u16 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToHead {
    Heartbeat,
    /// From anyone who makes calls: a driver, or a worker for its tasks and its actor.
    Submit(Call),
    /// A value that no call makes, or the error of a call that could not be sent.
    Put {
        id: Id,
        outcome: Result<Value>,
        parent: Option<Id>,
    },
    Release(Id),
    Cancel(Id),
    Ask(Ticket, Query),
    /// From anyone who holds values.
    Holder(HolderReport),
    Worker(WorkerReport),
    /// From the supervisor of local mode.
    Exited {
        pid: Pid,
        signal: Option<i32>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum FromHead {
    Heartbeat,
    /// A result exists, has moved or is lost. `None` if its owner had released it.
    Settled(Id, Option<Result<Value>>),
    Answer(Ticket, Box<Result<Answer>>),
    /// Something for the driver's user to read.
    Notice(String),
    Holder(HolderOrder),
    Worker(WorkerOrder),
    Supervisor(SupervisorOrder),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum HolderReport {
    /// The sender keeps a copy, a mapping or a decoded form, and wants to hear when it is freed.
    Cached(Id),
    Adopted(Vec<(Id, Result<Stored>)>),
    /// The answer to [`HolderOrder::Probe`].
    Alive,
    /// Asks a driver, which does not listen, to connect to the sender.
    DialMe(Origin),
    DialFailed(Origin, Error),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum HolderOrder {
    Free(Id),
    /// Copy these values, to hold them from now on.
    Adopt(Vec<(Id, Stored)>),
    Probe,
    Dial(Contact),
    DialFailed(Origin, Error),
    /// This holder has left, so nobody should wait for it.
    Gone(Origin),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WorkerReport {
    Done(Done),
    /// Tasks given back without having started.
    Returned(Vec<Id>),
    /// The answer to [`WorkerOrder::Recall`].
    Recalled(Vec<Id>),
    /// A call has given up its slot to wait: for the one result `on`, if nothing else can wake it.
    Waiting {
        call: Id,
        on: Option<Id>,
    },
    Resumed(Id),
    /// A call has passed its time limit.
    Overdue(Id),
    /// A call that nobody wants does not return. Only a new process is rid of its thread.
    Stuck(Id),
    Saved(Id, Box<Result<Saved>>),
    /// The actor's state could not be brought back.
    RestoreFailed(Origin, Error),
    /// The answer to [`WorkerOrder::DeleteCheckpoint`], whether or not that worked.
    CheckpointDeleted {
        actor: Origin,
        serial: u64,
    },
    Fetched {
        task: Id,
        timing: Timing,
    },
    Draining,
    /// The drain has run out of time and the worker is about to exit.
    Overrun,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WorkerOrder {
    Run(Run),
    /// The leading inputs of the next `Run`, which has too many for one frame and keeps the rest.
    Inputs(Vec<(Id, Value)>),
    /// Give back up to this many tasks that have not started.
    Recall(u32),
    /// Nobody wants this call's result. With `evict`, it must not keep its slot either.
    Abandon {
        call: Id,
        evict: bool,
    },
    /// This task loses its slot, and runs on, if it has not moved since the last such order.
    MakeWay(Id),
    Host(Box<Hosting>),
    /// Save the actor's state once the calls sent so far have run.
    Save {
        id: Id,
        must_persist: bool,
    },
    Unhost,
    DeleteCheckpoint {
        actor: Origin,
        serial: u64,
    },
    Drain,
    Dismiss(Dismissal),
}

/// Why a worker's time with a head is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Dismissal {
    /// It was asked to drain, and has.
    Drained,
    /// It has a stuck thread, and has handed everything over so that it can start afresh.
    Renew,
    /// It is not needed any more.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SupervisorOrder {
    Fork,
    Kill(Pid),
}

/// Pairs an answer with its query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Ticket(pub(crate) u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Query {
    Status,
    /// The history of one driver, or of all.
    Timeline(Option<Origin>),
    Drain(String),
    Stop,
    /// Where these values are, now that fetching them from `holder` has failed. The answer waits
    /// until the head knows whether that holder lives.
    Locate {
        holder: Origin,
        ids: Vec<Id>,
    },
    /// Moves an actor's stored value to the actor's driver. The answer waits until it is there.
    Entrust(Id),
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
