//! What one table asks of the others, and what the head asks of the world.

use std::collections::VecDeque;
use std::time::Duration;

use super::moves::Purpose;
use super::objects::Pins;
use super::placement::{PoolId, Turn};
use crate::error::{Error, Result};
use crate::id::{ActorId, CallId, JobId, ObjectId, PeerId, SnapshotId};
use crate::protocol::{Answer, Ending, FromHead, Settlement, Ticket, Value, Welcome};

/// Effects are routed in the order that they were made. By then their subject may have gone, so
/// every route copes with that.
pub(super) enum Effect {
    /// One of a call's inputs has its value.
    InputReady(CallId),
    /// One of a call's inputs has failed, or is lost.
    InputFailed(CallId, Error),
    /// A call has all of its inputs, and is on no worker.
    Ready(CallId, Turn),
    /// A newer waiter needs this call.
    DemandRaised(CallId),
    /// A task is to be sent to a worker.
    Start(CallId, PeerId),
    /// A call has ended as its worker says.
    Finish(CallId, Ending),
    /// A call fails, whatever its worker says later.
    Abort(CallId, Reason),
    /// A task's attempt counts for nothing, so what it began must end.
    CutShort(CallId),

    Unpin(Pins),
    /// An actor will make this value again, and holds it until then.
    Hold(ObjectId),
    Release(ObjectId),
    /// A holder has a value that the head will not record.
    Discard(CallId, Ending),
    /// A snapshot must move to its actor's driver.
    Secure(SnapshotId, JobId),
    /// A move has ended, and the value is now here.
    Moved(Purpose, Box<Result<Value>>),

    /// An actor's own object has settled, with this many new bytes; or it has moved or is lost.
    ActorResult(ActorId, ObjectId, Box<Settlement>, u64),
    /// A value that an actor's replay would need is lost.
    ReplayInputLost(ActorId, ObjectId),
    NeedsHost(ActorId, JobId),
    Host(ActorId, PeerId),
    /// The actor's worker drains, and another can take it; or no longer.
    SetMoving(ActorId, bool),
    /// An actor has left a worker, and its refs and the call that it was running with it.
    LeftHost(ActorId, PeerId, Option<CallId>),
    EndActor(ActorId, Error),
    ActorEnded(ActorId, JobId),
    /// Any worker of the pool may delete this checkpoint.
    CheckpointStale(PoolId, SnapshotId),
    /// This worker may still write the checkpoint, so only it can safely delete it.
    CheckpointUnreported(PoolId, SnapshotId, PeerId),

    /// Something for a job's user to read.
    Notice(JobId, String),
}

/// Why a call fails. The route adds the function's name.
pub(super) enum Reason {
    /// The error is complete.
    Verbatim(Error),
    /// The error is about the call itself.
    Own(Error),
    /// The error is that of an input.
    Input(Error),
}

#[derive(Default)]
pub(super) struct Effects {
    queue: VecDeque<Effect>,
    pub(super) output: Output,
}

/// What the head wants done.
#[derive(Debug, Default)]
pub(crate) struct Output {
    /// The answers to hellos.
    pub(crate) admissions: Vec<Result<Welcome>>,
    pub(crate) messages: Vec<(PeerId, FromHead)>,
    /// Links to close.
    pub(crate) closings: Vec<PeerId>,
    /// When to decide again, even if nothing happens.
    pub(crate) wake_at: Duration,
    /// The head's process should end, once the messages are written.
    pub(crate) is_finished: bool,
}

impl Effects {
    #[inline]
    pub(super) fn push(&mut self, effect: Effect) {
        self.queue.push_back(effect);
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Effect> {
        self.queue.pop_front()
    }

    pub(super) fn has_any(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub(super) fn unpin(&mut self, pins: Pins) {
        if !pins.is_empty() {
            self.push(Effect::Unpin(pins));
        }
    }

    #[inline]
    pub(super) fn send(&mut self, to: PeerId, message: impl Into<FromHead>) {
        self.output.messages.push((to, message.into()));
    }

    pub(super) fn answer(&mut self, to: PeerId, ticket: Ticket, answer: Result<Answer>) {
        self.send(to, FromHead::Answer(ticket, answer.into()));
    }

    /// Has the head decide again at `time`, or sooner.
    pub(super) fn wake_at(&mut self, time: Duration) {
        self.output.wake_at = self.output.wake_at.min(time);
    }

    /// Gives back the memory that a burst of effects took.
    pub(super) fn shrink(&mut self) {
        self.queue.shrink_to(1 << 12);
    }
}
