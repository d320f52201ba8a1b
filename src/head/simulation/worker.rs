//! A simulated worker, which says to the head what `crate::worker` would.

use std::collections::VecDeque;
use std::time::Duration;

use super::actor::Hosted;
use super::program::mix;
use super::script::{Poll, Script};
use super::session::Session;
use super::tally::Event;
use super::world::{Env, Exit};
use crate::id::Id;
use crate::protocol::{
    Dismissal, Done, Ending, Run, RunKind, Shape, Timing, Value, WorkerOrder, WorkerReport,
};

const EVICTION_GRACE: Duration = Duration::from_millis(15);

#[derive(Default)]
pub(super) struct Worker {
    slots: usize,
    queue: VecDeque<Run>,
    pub(super) calls: Vec<Running>,
    pub(super) actor: Option<Hosted>,
    pub(super) is_draining: bool,
    is_worn: bool,
}

pub(super) struct Running {
    id: Id,
    pub(super) kind: RunKind,
    script: Script,
    started: Duration,
    awaits: Option<Id>,
    alarm: Option<(Duration, Alarm)>,
}

#[derive(Clone, Copy)]
enum Alarm {
    Overdue,
    Evict,
}

enum Turn {
    Until(Duration),
    Over,
    Crash,
}

impl Running {
    pub(super) fn new(run: Run, actor_ids: Option<Id>, now: Duration) -> Self {
        let limit = run
            .options
            .timeout()
            .filter(|_| run.kind != RunKind::Replay);
        let (id, kind, alarm) = (
            run.id,
            run.kind,
            limit.map(|time| (now + time, Alarm::Overdue)),
        );
        Self {
            id,
            kind,
            script: Script::of_call(run, actor_ids),
            started: now,
            awaits: None,
            alarm,
        }
    }

    fn is_task(&self) -> bool {
        matches!(self.kind, RunKind::Task(_))
    }

    fn evict_soon(&mut self, now: Duration) {
        if !matches!(self.alarm, Some((_, Alarm::Evict))) {
            self.alarm = Some((now + EVICTION_GRACE, Alarm::Evict));
        }
    }

    fn results(&self, env: &mut Env<'_>, session: &Session, digest: u64) -> Ending {
        let len = env.bodies[self.script.body].stored_bytes;
        let mut part = |(id, part)| session.publish(env, id, mix(digest, part), len);
        match self.kind {
            RunKind::Task(Shape::Parts(count)) => {
                Ending::Parts(self.id.parts(count).zip(0..).map(part).collect())
            }
            RunKind::Task(Shape::Whole) | RunKind::Actor => Ending::Whole(part((self.id, 0))),
            RunKind::Replay => Ending::Whole(Value::Inline(Default::default())),
        }
    }
}

impl Worker {
    pub(super) fn new(slots: usize) -> Self {
        Self {
            slots,
            ..Self::default()
        }
    }

    /// Whether tasks can count on it.
    pub(super) fn is_fit(&self) -> bool {
        !self.is_draining && !self.is_worn && self.actor.is_none()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.is_fit() && self.calls.is_empty() && self.queue.is_empty()
    }

    fn free_slots(&self) -> usize {
        let busy = self
            .calls
            .iter()
            .filter(|call| call.is_task() && call.awaits.is_none());
        self.slots.saturating_sub(busy.count())
    }

    pub(super) fn obey(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        order: WorkerOrder,
    ) -> Result<(), Exit> {
        match order {
            WorkerOrder::Run(run) if matches!(run.kind, RunKind::Task(_)) => {
                assert!(self.actor.is_none(), "an actor's host was sent a task");
                self.queue.push_back(run);
            }
            WorkerOrder::Run(_) | WorkerOrder::Save { .. } => {
                self.actor
                    .as_mut()
                    .expect("sent to a host")
                    .mailbox
                    .push_back(order);
            }
            WorkerOrder::Inputs(_) => unreachable!("no call has that many inputs"),
            WorkerOrder::Recall(count) => {
                let spare = self.queue.len().saturating_sub(self.free_slots());
                let ids = self.take_unstarted(env, spare.min(count as usize));
                session.send(env, WorkerReport::Recalled(ids));
            }
            WorkerOrder::Abandon { call, evict } => self.abandon(env, session, call, evict),
            // No script takes a lock.
            WorkerOrder::MakeWay(_) => {}
            WorkerOrder::Host(hosting) => {
                assert!(
                    self.actor.replace(Hosted::new(*hosting)).is_none(),
                    "two actors"
                );
            }
            WorkerOrder::Unhost => {
                self.actor.take().expect("sent to a host");
                let methods = self.calls.iter_mut().filter(|call| !call.is_task());
                methods.for_each(|call| call.evict_soon(env.now));
            }
            WorkerOrder::DeleteCheckpoint { actor, serial } => {
                env.checkpoints.remove(&(actor, serial));
                session.send(env, WorkerReport::CheckpointDeleted { actor, serial });
            }
            WorkerOrder::Drain => {
                env.tally
                    .add(Event::DrainOnRequest, (!self.is_draining).into());
                self.begin_drain(env, session);
            }
            WorkerOrder::Dismiss(Dismissal::Renew) if !self.is_draining => {
                return Err(Exit::Renewed);
            }
            WorkerOrder::Dismiss(_) => {
                env.tally
                    .add(Event::DrainCompleted, self.is_draining.into());
                return Err(Exit::Dismissed);
            }
        }
        Ok(())
    }

    pub(super) fn begin_drain(&mut self, env: &mut Env<'_>, session: &mut Session) {
        if !std::mem::replace(&mut self.is_draining, true) {
            session.send(env, WorkerReport::Draining);
        }
    }

    fn abandon(&mut self, env: &mut Env<'_>, session: &mut Session, id: Id, evict: bool) {
        if let Some(call) = self.calls.iter_mut().find(|call| call.id == id) {
            if evict && call.is_task() {
                call.evict_soon(env.now);
            }
        } else if let Some(position) = self.queue.iter().position(|run| run.id == id) {
            self.queue.remove(position);
            session.send(env, WorkerReport::Returned(vec![id]));
        } else if let Some(actor) = &mut self.actor {
            actor.abandoned.push(id);
        }
    }

    fn take_unstarted(&mut self, env: &mut Env<'_>, count: usize) -> Vec<Id> {
        env.tally.add(Event::TaskGivenBack, count as u64);
        self.queue.drain(..count).map(|run| run.id).collect()
    }

    fn return_unstarted(&mut self, env: &mut Env<'_>, session: &mut Session) {
        if !self.queue.is_empty() {
            let ids = self.take_unstarted(env, self.queue.len());
            session.send(env, WorkerReport::Returned(ids));
        }
    }

    /// Does all that can be done now. Returns when there is more, if no message comes first.
    pub(super) fn work(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
    ) -> Result<Duration, Exit> {
        if self.is_draining {
            self.return_unstarted(env, session);
        }
        let (mut due, mut position) = (Duration::MAX, 0);
        while position < self.calls.len() || self.start_next(env, session) {
            let mut call = self.calls.remove(position);
            match self.advance(env, session, &mut call) {
                Turn::Until(time) => {
                    due = due
                        .min(time)
                        .min(call.alarm.map_or(Duration::MAX, |(due, _)| due));
                    self.calls.insert(position, call);
                    position += 1;
                }
                Turn::Over => {}
                Turn::Crash => return Err(Exit::Crashed),
            }
        }
        Ok(due)
    }

    fn start_next(&mut self, env: &mut Env<'_>, session: &mut Session) -> bool {
        let call = match &mut self.actor {
            Some(actor) => actor.next_call(env, session),
            None if self.queue.is_empty() => None,
            None => (self.free_slots() > 0)
                .then(|| Running::new(self.queue.pop_front().expect("seen above"), None, env.now)),
        };
        call.map(|call| self.calls.push(call)).is_some()
    }

    fn advance(&mut self, env: &mut Env<'_>, session: &mut Session, call: &mut Running) -> Turn {
        match call.alarm.take_if(|(due, _)| *due <= env.now) {
            Some((_, Alarm::Overdue)) => {
                session.send(env, WorkerReport::Overdue(call.id));
                call.is_task().then(|| call.evict_soon(env.now));
            }
            Some((_, Alarm::Evict)) => {
                self.is_worn = true;
                env.tally.note(Event::CallStuck);
                session.send(env, WorkerReport::Stuck(call.id));
                return Turn::Over;
            }
            None => {}
        }
        if let Some(awaited) = call.awaits {
            if session.refs[&awaited].is_none() {
                return Turn::Until(Duration::MAX);
            }
            call.awaits = None;
            session.send(env, WorkerReport::Resumed(call.id));
        }
        let outcome = match call.script.poll(env, session) {
            Poll::Busy(until) => return Turn::Until(until),
            Poll::Blocked => return Turn::Until(Duration::MAX),
            Poll::Waits(on) => {
                if call.is_task() {
                    self.return_unstarted(env, session);
                }
                call.awaits = Some(on);
                env.tally.note(Event::CallWaited);
                session.send(
                    env,
                    WorkerReport::Waiting {
                        call: call.id,
                        on: Some(on),
                    },
                );
                return Turn::Until(Duration::MAX);
            }
            Poll::Enters => {
                env.oracle.enters(call.id);
                env.tally
                    .add(Event::MethodReplayed, (call.kind == RunKind::Replay).into());
                return self.advance(env, session, call);
            }
            Poll::NotRun(error) => Err(error),
            Poll::Ended(_) if env.oracle.runs(call.id) <= env.bodies[call.script.body].crashes => {
                env.tally.note(Event::CallKilledItsWorker);
                return Turn::Crash;
            }
            Poll::Ended(result) => Ok(result),
        };
        self.end(env, session, call, outcome);
        Turn::Over
    }

    /// `outcome` is an error if the function was not entered.
    fn end(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        call: &Running,
        outcome: crate::Result<crate::Result<u64>>,
    ) {
        call.script.drop_refs(env, session);
        let is_its_own = |actor: &&mut Hosted| {
            call.script
                .actor_ids
                .is_some_and(|ids| ids.origin == actor.origin())
        };
        if let Some(actor) = self.actor.as_mut().filter(is_its_own) {
            actor.call_ended(env, session, call.id, &call.script, outcome.as_ref().ok());
        }
        let ending = match outcome {
            Ok(Ok(_)) if env.oracle.is_constructor(call.id) => {
                Ending::Whole(Value::Inline(Default::default()))
            }
            Ok(Ok(digest)) => call.results(env, session, digest),
            Ok(Err(error)) => Ending::Failed(error),
            Err(error) => Ending::NotRun(error),
        };
        let nanos = (env.now - call.started).as_nanos() as u64;
        let timing = Timing {
            nanos,
            ..Timing::default()
        };
        session.send(
            env,
            WorkerReport::Done(Done {
                id: call.id,
                ending,
                timing,
            }),
        );
    }
}
