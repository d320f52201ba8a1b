//! Hands what a peer says to the tables that it concerns.

use std::rc::Rc;

use super::Head;
use super::demand::{Graph, Who};
use super::effect::Reason;
use super::history::Entry;
use super::members::Departure;
use super::moves::Purpose;
use super::objects::Pins;
use super::placement::Turn;
use super::probes::Question;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, JobId, ObjectId, Owner, PeerId, SnapshotId};
use crate::protocol::{
    Abandonment, Activity, Answer, Contact, Dismissal, Done, Ending, FunctionId, HolderOrder,
    HolderReport, NotRun, Query, Saved, Stored, Target, Ticket, Timing, ToHead, Until, Value, Wait,
    WorkerReport,
};

impl Head {
    #[inline]
    pub(super) fn receive(&mut self, from: PeerId, message: ToHead) {
        match message {
            ToHead::Heartbeat => {}
            ToHead::Submit(call) => self.submit(from, call),
            ToHead::Put {
                id,
                outcome,
                parent,
            } => self.put(from, id, outcome, parent),
            ToHead::Release(id) | ToHead::Cancel(id) if !self.is_owner(from, id) => {}
            ToHead::Release(id) => self.objects.release(id, &mut self.effects),
            ToHead::Cancel(id) => self.cancel(id),
            ToHead::Ask(ticket, query) => self.answer(from, ticket, query),
            ToHead::Holder(report) => self.hear_holder(from, report),
            ToHead::Worker(_) if self.placement.worker(from).is_none() => {}
            ToHead::Worker(report) => self.hear_worker(from, report),
            ToHead::Exited {
                pid,
                signal,
                failure,
            } => self.process_exited(pid, signal, failure),
        }
    }

    /// Whether `peer` has the ref to `id`. An actor's former host has only a stale one.
    #[inline]
    fn is_owner(&self, peer: PeerId, id: ObjectId) -> bool {
        match id.owner() {
            Owner::Peer(owner) => owner == peer,
            Owner::Actor(actor) => self
                .actors
                .get(actor)
                .is_none_or(|it| it.worker() == Some(peer)),
            Owner::Nobody => false,
        }
    }

    fn cancel(&mut self, result: ObjectId) {
        let Some(call) = self.objects.maker(result) else {
            return;
        };
        let target = self
            .calls
            .get(call)
            .expect("an unfinished call")
            .spec()
            .target;
        if !matches!(target, Target::Constructor { .. } | Target::Kill(_)) {
            self.abort(call, Reason::Own(Error::cancelled()), Abandonment::Cancel);
        }
    }

    fn answer(&mut self, from: PeerId, ticket: Ticket, query: Query) {
        let answer = match query {
            Query::Status => Ok(Answer::Status(self.stats())),
            Query::Timeline(job) => Ok(Answer::Timeline(self.history.timeline(job))),
            Query::Drain(address) => {
                let has_work = |job| self.calls.progress(job).unfinished() > 0;
                let holds_values =
                    |worker| self.objects.count_held_by(worker) + self.moves.incoming(worker) > 0;
                let outcome = self.placement.drain_on_request(
                    &address,
                    has_work,
                    holds_values,
                    &mut self.effects,
                );
                outcome.map(|()| Answer::Done)
            }
            Query::Locate { holder, ids } => {
                let question = Question {
                    reader: from,
                    ticket,
                    ids,
                };
                return self
                    .probes
                    .ask(holder, question, &self.objects, &mut self.effects);
            }
            Query::Replicate(id) => match self.driver_for(from, id) {
                Some(driver) => {
                    let purpose = Purpose::Replicate { host: from, ticket };
                    return self.moves.request(
                        id,
                        driver,
                        purpose,
                        &self.objects,
                        &mut self.effects,
                    );
                }
                None => Ok(Answer::Done),
            },
            Query::Stop => {
                self.stop();
                Ok(Answer::Done)
            }
        };
        self.effects.answer(from, ticket, answer);
    }

    /// The driver of the actor that owns `id`, if `host` hosts that actor.
    fn driver_for(&self, host: PeerId, id: ObjectId) -> Option<PeerId> {
        let Owner::Actor(actor) = id.owner() else {
            return None;
        };
        let actor = self
            .actors
            .get(actor)
            .filter(|actor| actor.worker() == Some(host))?;
        self.jobs.driver_of(actor.job())
    }

    fn hear_holder(&mut self, from: PeerId, report: HolderReport) {
        match report {
            HolderReport::Cached(id) => self.objects.add_copy(id, from, &mut self.effects),
            HolderReport::Adopted(copies) => {
                for (id, copy) in copies {
                    self.adopted(from, id, copy);
                }
            }
            HolderReport::Alive => {
                self.probes
                    .holder_answered(from, &self.objects, &mut self.effects)
            }
            HolderReport::DialMe(driver) => match self.placement.worker(from) {
                Some(worker) if self.members.contains(driver) => {
                    let reader = Contact {
                        peer: from,
                        address: Some(worker.site().address.clone()),
                    };
                    self.effects.send(driver, HolderOrder::Dial(reader));
                }
                _ => self.effects.send(from, HolderOrder::Gone(driver)),
            },
            HolderReport::DialFailed(reader, cause) => self
                .effects
                .send(reader, HolderOrder::DialFailed(from, cause)),
        }
    }

    fn adopted(&mut self, adopter: PeerId, id: ObjectId, copy: Result<Stored>) {
        let outcome = copy.map(|copy| {
            if self.objects.stored(id).is_some() {
                self.objects
                    .settle(id, Ok(Value::Stored(copy)), &mut self.effects);
            } else {
                self.objects.discard(id, adopter, &mut self.effects);
            }
        });
        self.moves
            .end(id, outcome, self.now, &self.objects, &mut self.effects);
    }

    #[inline]
    fn hear_worker(&mut self, from: PeerId, report: WorkerReport) {
        match report {
            WorkerReport::SetUp(outcome) => self.placement.setup_ended(from, outcome),
            WorkerReport::Done(done) => self.attempt_done(from, done),
            WorkerReport::Returned(tasks) => self.take_back(from, tasks),
            WorkerReport::Recalled(tasks) => {
                self.placement.recall_answered(from, tasks.len());
                self.take_back(from, tasks);
            }
            WorkerReport::Waiting(call, wait) => self.attempt_waits(from, call, wait),
            WorkerReport::Wanted(call, results) => self.attempt_wants(from, call, results),
            WorkerReport::Resumed(call) => self.placement.task_resumed(from, call, self.now),
            WorkerReport::Unwatched(call, watch) if self.is_attempt(from, call) => {
                self.demand.unwatch(call, watch)
            }
            WorkerReport::Unwatched(..) => {}
            WorkerReport::Blocked(call) => self.placement.task_blocked(from, call, self.now),
            WorkerReport::Overdue(call) => self.time_out(call),
            WorkerReport::Stuck(call) => self.attempt_stuck(from, call),
            WorkerReport::Saved(id, saved) => self.saved(from, id, *saved),
            WorkerReport::RestoreFailed(actor, cause) if self.actor_on(from) == Some(actor) => {
                self.actors.update(actor, &mut self.effects, |actor, _| {
                    actor.restore_failed(&cause)
                });
            }
            WorkerReport::RestoreFailed(..) => {}
            WorkerReport::CheckpointDeleted(checkpoint) => {
                self.checkpoints.deleted(from, checkpoint)
            }
            WorkerReport::Fetched(task, timing) => {
                self.placement.fetched(from);
                if let Some(spec) = self.calls.get(task).map(|call| call.spec()) {
                    let entry =
                        self.history_entry(from, spec.job, spec.function, Activity::Fetch, timing);
                    self.history.record(entry, None);
                }
            }
            WorkerReport::Printed(job, printed) => {
                if let Some(driver) = self.jobs.driver_of(job) {
                    self.members
                        .pass_on(from, driver, printed, &mut self.effects);
                }
            }
            WorkerReport::Draining => self.placement.begin_drain(from, Dismissal::Drained),
            WorkerReport::Overrun => self.remove_peer(from, Departure::Overrun),
        }
    }

    fn actor_on(&self, worker: PeerId) -> Option<ActorId> {
        self.placement.worker(worker)?.actor()
    }

    /// The actor on `worker`, if `call` is what it is running.
    #[inline]
    fn actor_running(&self, worker: PeerId, call: CallId) -> Option<ActorId> {
        self.actor_on(worker).filter(|&actor| {
            self.actors
                .get(actor)
                .is_some_and(|it| it.running() == Some(call))
        })
    }

    fn is_attempt(&self, worker: PeerId, call: CallId) -> bool {
        self.placement
            .worker(worker)
            .is_some_and(|worker| worker.has_attempt(call))
            || self.actor_running(worker, call).is_some()
    }

    #[inline]
    fn attempt_done(&mut self, worker: PeerId, done: Done) {
        if let Some(attempt) = self.placement.end_attempt(worker, done.id, self.now) {
            self.demand.attempt_ended(done.id);
            let is_wanted = self.calls.contains(done.id);
            match done.ending {
                Ending::NotRun(NotRun::InputUnreachable(cause)) if is_wanted => {
                    self.placement.refuse(worker, done.id, cause);
                    self.calls.requeue(done.id, Turn::First, &mut self.effects);
                }
                _ if is_wanted => {
                    self.observe(worker, attempt.job, attempt.function, Activity::Task, &done);
                    self.finish(done.id, done.ending);
                }
                _ => self
                    .objects
                    .discard_results(done.id, &done.ending, &mut self.effects),
            }
        } else if let Some(id) = self.actor_running(worker, done.id) {
            self.demand.attempt_ended(done.id);
            let actor = self.actors.get(id).expect("it is running");
            if let Some(function) = actor.running_for_the_first_time() {
                self.observe(worker, actor.job(), function, Activity::ActorCall, &done);
            }
            self.actors.update(id, &mut self.effects, |actor, effects| {
                actor.call_ended(done.ending, &self.objects, &self.settings.limits, effects)
            });
        } else {
            self.objects
                .discard_results(done.id, &done.ending, &mut self.effects);
        }
    }

    /// Learns from a call that has run.
    #[inline]
    fn observe(
        &mut self,
        worker: PeerId,
        job: JobId,
        function: FunctionId,
        activity: Activity,
        done: &Done,
    ) {
        let error = match &done.ending {
            Ending::NotRun(_) => return,
            Ending::Failed(error) => Some(error),
            Ending::Whole(_) | Ending::Parts(_) => None,
        };
        let entry = self.history_entry(worker, job, function, activity, done.timing);
        self.history.record(entry, error);
        let bytes = done.ending.values().iter().map(Value::len).sum();
        self.placement
            .observe(worker, function, done.timing.nanos, bytes);
    }

    #[inline]
    fn history_entry(
        &self,
        worker: PeerId,
        job: JobId,
        function: FunctionId,
        activity: Activity,
        timing: Timing,
    ) -> Entry {
        let site = Rc::clone(
            self.placement
                .worker(worker)
                .expect("a known worker")
                .site(),
        );
        Entry {
            job,
            site,
            function,
            activity,
            timing,
        }
    }

    fn take_back(&mut self, worker: PeerId, tasks: Vec<CallId>) {
        // Each goes to the front of its lane, so the last goes first.
        for task in tasks.into_iter().rev() {
            if self.placement.take_back(worker, task) {
                self.calls.requeue(task, Turn::First, &mut self.effects);
            }
        }
    }

    fn attempt_waits(&mut self, worker: PeerId, call: CallId, wait: Wait) {
        if self.is_attempt(worker, call) {
            let actor = self.actor_running(worker, call);
            let is_for_room = matches!(wait.until, Until::Room(_));
            let graph = Graph {
                calls: &self.calls,
                objects: &self.objects,
                actors: &self.actors,
            };
            let rank = self.demand.wait(
                Who {
                    call,
                    worker,
                    actor,
                },
                wait,
                graph,
                &mut self.effects,
            );
            self.placement
                .task_waits(worker, call, rank, is_for_room, self.now);
        }
    }

    fn attempt_wants(&mut self, worker: PeerId, call: CallId, results: Vec<ObjectId>) {
        if self.is_attempt(worker, call) {
            let actor = self.actor_running(worker, call);
            let graph = Graph {
                calls: &self.calls,
                objects: &self.objects,
                actors: &self.actors,
            };
            self.demand.want(
                Who {
                    call,
                    worker,
                    actor,
                },
                results,
                graph,
                &mut self.effects,
            );
        }
    }

    fn time_out(&mut self, call: CallId) {
        if let Some(limit) = self
            .calls
            .get(call)
            .and_then(|call| call.spec().options.timeout())
        {
            let error = Error::new(ErrorKind::TimedOut, format!("timed out after {limit:?}"));
            self.abort(call, Reason::Own(error), Abandonment::Evict);
        }
    }

    fn attempt_stuck(&mut self, worker: PeerId, call: CallId) {
        self.placement.taint(worker);
        if self.placement.end_attempt(worker, call, self.now).is_some() {
            self.demand.attempt_ended(call);
        } else if let Some(actor) = self.actor_running(worker, call) {
            self.actors
                .update(actor, &mut self.effects, |actor, effects| {
                    actor.method_stuck(effects)
                });
        }
    }

    fn saved(&mut self, worker: PeerId, id: SnapshotId, saved: Result<Saved>) {
        let pins = match &saved {
            Ok(Saved::State {
                state: Some(state), ..
            }) => self.objects.put_pinned(id.object(), state.clone()),
            _ => Pins::default(),
        };
        let is_awaited = self
            .actors
            .get(id.actor)
            .is_some_and(|it| it.worker() == Some(worker) && it.is_awaiting(id));
        if is_awaited {
            self.actors
                .notify(id.actor, &mut self.effects, |actor, effects| {
                    actor.saved(saved, pins, effects)
                });
        } else {
            self.effects.unpin(pins);
        }
    }
}
