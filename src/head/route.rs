//! Carries each effect to the tables that it concerns.

use super::Head;
use super::actors::Maker;
use super::calls::{Call, State};
use super::effect::{Effect, Reason};
use super::moves::Purpose;
use super::placement::Turn;
use crate::error::Error;
use crate::id::{CallId, PeerId};
use crate::protocol::{
    Abandonment, Answer, Ending, FromHead, Inlining, NotRun, RunKind, Target, Value,
};

/// Borrows the tables that the placement reads, and leaves the head's other fields free.
macro_rules! tables {
    ($head:ident) => {
        $crate::head::placement::Tables {
            calls: &$head.calls,
            objects: &$head.objects,
            demand: &$head.demand,
            backlogs: &$head.backlogs,
        }
    };
}
pub(super) use tables;

impl Head {
    #[inline]
    pub(super) fn route_effects(&mut self) {
        while let Some(effect) = self.effects.pop() {
            self.route(effect);
        }
    }

    #[inline]
    pub(super) fn route(&mut self, effect: Effect) {
        let effects = &mut self.effects;
        match effect {
            Effect::InputReady(call) => self.calls.input_ready(call, effects),
            Effect::InputFailed(call, error) => self.input_failed(call, error),
            Effect::Ready(call, turn) => self.ready(call, turn),
            Effect::DemandRaised(call) => self.reprioritize(call),
            Effect::Start(call, worker) => self.start(call, worker),
            Effect::Finish(call, ending) => self.finish(call, ending),
            Effect::Abort(call, reason) => self.abort(call, reason, Abandonment::Cancel),
            Effect::CutShort(task) => self.cut_short(task),

            Effect::Unpin(pins) => self.objects.unpin(pins, effects),
            Effect::Hold(id) => self.objects.hold(id),
            Effect::Release(id) => self.objects.release(id, effects),
            Effect::Discard(call, ending) => self.objects.discard_results(call, &ending, effects),
            Effect::Secure(snapshot, job) => {
                if let Some(driver) = self.jobs.driver_of(job) {
                    let purpose = Purpose::Snapshot(snapshot);
                    self.moves
                        .request(snapshot.object(), driver, purpose, &self.objects, effects);
                }
            }
            Effect::Moved(Purpose::Snapshot(id), place) => {
                self.actors.notify(id.actor, effects, |actor, effects| {
                    actor.snapshot_moved(id, *place, effects)
                });
            }
            Effect::Moved(Purpose::Replicate { host, ticket }, place) => {
                effects.answer(host, ticket, place.map(|_| Answer::Done));
            }
            Effect::Moved(Purpose::Drain(_), _) => {}

            Effect::ActorResult(actor, id, settlement, new_bytes) => {
                self.actors.notify(actor, effects, |actor, effects| {
                    actor.own_result(id, *settlement, new_bytes, effects)
                });
            }
            Effect::ReplayInputLost(actor, id) => self
                .actors
                .notify(actor, effects, |actor, _| actor.replay_input_lost(id)),
            Effect::NeedsHost(actor, job) => self.placement.needs_host(actor, job),
            Effect::Host(actor, worker) => self.actors.notify(actor, effects, |actor, effects| {
                actor.move_in(worker, effects)
            }),
            Effect::SetMoving(actor, is_moving) => {
                self.actors
                    .notify(actor, effects, |actor, _| actor.set_moving(is_moving))
            }
            Effect::LeftHost(actor, worker, running) => {
                self.placement.unhost(worker, self.now, effects);
                self.objects.release_all(actor.into(), effects);
                if let Some(call) = running {
                    self.demand.attempt_ended(call);
                }
            }
            Effect::EndActor(actor, why) => self.actors.end(actor, why, effects),
            Effect::ActorEnded(actor, job) => self.placement.actor_ended(actor, job),
            Effect::CheckpointUnreported(_, checkpoint, worker)
                if self.placement.worker(worker).is_some() =>
            {
                self.checkpoints.delete_on(worker, checkpoint, effects);
            }
            Effect::CheckpointUnreported(pool, checkpoint, _)
            | Effect::CheckpointStale(pool, checkpoint) => {
                self.checkpoints.discard(pool, checkpoint);
            }

            Effect::Notice(job, text) => {
                if let Some(driver) = self.jobs.driver_of(job) {
                    effects.send(driver, FromHead::Notice(text));
                }
            }
        }
    }

    /// A call that may be on a worker finds out when it fetches, if it has not fetched already.
    fn input_failed(&mut self, id: CallId, error: Error) {
        let Some(call) = self.calls.get(id) else {
            return;
        };
        if matches!(call.state(), State::Waiting { .. }) || call.is_ready_task() {
            self.abort(id, Reason::Input(error), Abandonment::Cancel);
        }
    }

    #[inline]
    pub(super) fn ready(&mut self, id: CallId, turn: Turn) {
        let Some(call) = self.calls.get(id) else {
            return;
        };
        if let Some(actor) = call.spec().target.actor(id) {
            self.backlogs.add(id, actor, call.spec(), &self.objects);
            self.actors
                .notify(actor, &mut self.effects, |actor, effects| {
                    actor.inputs_ready(id, effects)
                });
        } else if let Some(error) = self.objects.first_failure(&call.spec().inputs) {
            self.abort(id, Reason::Input(error), Abandonment::Cancel);
        } else {
            self.placement.enqueue(id, call, turn, tables!(self));
        }
    }

    fn reprioritize(&mut self, id: CallId) {
        if let Some(call) = self.calls.get(id).filter(|call| call.is_ready_task()) {
            self.placement.enqueue(id, call, Turn::Last, tables!(self));
            self.placement.tidy_queue(call.spec().job, tables!(self));
        }
    }

    #[inline]
    fn start(&mut self, id: CallId, worker: PeerId) {
        let spec = self.calls.mark_sent(id, worker);
        let Target::Task(shape) = spec.target else {
            unreachable!("only tasks are queued")
        };
        let run = spec.to_run(id, RunKind::Task(shape));
        let frame_bytes = self.settings.limits.input_frame_bytes;
        self.objects
            .send_run(worker, run, &spec.inputs, frame_bytes, &mut self.effects);
    }

    /// Ends a call as its worker says. Its results come all together or not at all.
    #[inline]
    pub(super) fn finish(&mut self, id: CallId, ending: Ending) {
        let has_succeeded = matches!(ending, Ending::Whole(_) | Ending::Parts(_));
        let Some(call) = self.remove_call(id, has_succeeded) else {
            return self.objects.discard_results(id, &ending, &mut self.effects);
        };
        if self.actors.has_made_any(id) {
            self.actors
                .hand_over(Maker::Task(id), self.maker_of(id, call.parent()));
        }
        match ending {
            Ending::Whole(value) => self.succeed(id, call, [value]),
            // A call for no parts still has one result, which nobody reads.
            Ending::Parts(values) => self.succeed(
                id,
                call,
                values
                    .into_iter()
                    .chain([Value::Inline(Default::default())]),
            ),
            Ending::Failed(error) if self.budget.inlining() != Inlining::All => {
                self.fail(id, call, Reason::Verbatim(error.shortened()))
            }
            Ending::Failed(error) => self.fail(id, call, Reason::Verbatim(error)),
            Ending::NotRun(NotRun::Abandoned) => {
                self.fail(id, call, Reason::Own(Error::cancelled()))
            }
            Ending::NotRun(why) => self.fail(id, call, Reason::Input(why.cause())),
        }
    }

    /// Ends a call before its worker does, if it has not ended.
    pub(super) fn abort(&mut self, id: CallId, reason: Reason, abandonment: Abandonment) {
        self.cut_short(id);
        let Some(call) = self.remove_call(id, false) else {
            return;
        };
        let job = call.spec().job;
        if let State::Sent(worker) = call.state() {
            self.placement
                .abandon(id, job, worker, abandonment, &mut self.effects);
        } else if call.is_ready_task() {
            self.placement.tidy_queue(job, tables!(self));
        }
        self.fail(id, call, reason);
    }

    fn cut_short(&mut self, task: CallId) {
        for child in self.calls.take_children(task) {
            self.effects
                .push(Effect::Abort(child, Reason::Verbatim(Error::cancelled())));
        }
        self.actors.end_those_made_by(task, &mut self.effects);
    }

    #[inline]
    fn remove_call(&mut self, id: CallId, has_succeeded: bool) -> Option<Call> {
        self.demand.call_ended(id);
        self.placement.call_ended(id);
        self.backlogs.call_ended(id);
        self.calls.remove(id, has_succeeded)
    }

    #[inline]
    fn succeed(&mut self, id: CallId, call: Call, values: impl IntoIterator<Item = Value>) {
        let spec = call.into_spec();
        self.objects.unpin(spec.inputs, &mut self.effects);
        for (result, value) in id.results(spec.target.results()).zip(values) {
            self.objects.settle(result, Ok(value), &mut self.effects);
        }
    }

    fn fail(&mut self, id: CallId, call: Call, reason: Reason) {
        let spec = call.into_spec();
        let name = match spec.target {
            Target::Checkpoint(_) => "checkpoint",
            _ => self.jobs[spec.job].build().name(spec.function),
        };
        let error = match reason {
            Reason::Verbatim(error) => error,
            Reason::Own(error) => error.in_task(name),
            Reason::Input(error) => error.as_input_of(name),
        };
        self.objects.unpin(spec.inputs, &mut self.effects);
        for result in id.results(spec.target.results()) {
            self.objects
                .settle(result, Err(error.clone()), &mut self.effects);
        }
        if let Some(actor) = spec.target.actor(id) {
            self.actors
                .update(actor, &mut self.effects, |actor, effects| {
                    actor.withdraw(id, spec.target, &error, effects)
                });
        }
    }
}
