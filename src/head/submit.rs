//! Enters a new call, or a `put` value, into the tables.

use super::Head;
use super::actors::{Actor, Admission, Birth, Caller, Maker, Submission};
use super::calls::Spec;
use super::effect::Reason;
use super::objects::{Pins, Reader};
use super::placement::Turn;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, JobId, ObjectId, Owner, PeerId};
use crate::protocol::{Abandonment, Call, Ending, FromHead, Settlement, Target, Value};

impl Head {
    #[inline]
    pub(super) fn submit(&mut self, from: PeerId, call: Call) {
        // The task that makes the call. An actor's calls are its own, whichever method makes them.
        let task = match call.id.namespace().owner() {
            Owner::Actor(actor) if self.admit_actor_call(from, actor, &call) => None,
            Owner::Peer(owner) if owner == from => {
                self.objects.declare(call.id, call.target.results());
                call.parent.map(|parent| parent.call)
            }
            _ => return,
        };
        let Call {
            id,
            target,
            function,
            arguments,
            inputs,
            options,
            parent,
        } = call;
        let job = parent.map_or(JobId::started_by(from), |parent| parent.job);
        let parent = task.filter(|&task| self.calls.contains(task));
        let is_orphan = parent.is_none()
            && task.is_some_and(|task| {
                self.placement
                    .worker(from)
                    .is_some_and(|it| it.has_attempt(task))
            });
        // An actor must still be killed when the task that kills it has been cancelled.
        if self.jobs.driver_of(job).is_none() || is_orphan && !matches!(target, Target::Kill(_)) {
            for result in id.results(target.results()) {
                self.objects
                    .settle(result, Err(Error::cancelled()), &mut self.effects);
            }
            return;
        }

        let (missing, inputs, failure) = match self.objects.count_pending(&inputs) {
            Ok(missing) => (missing, self.pin(inputs, Reader::Call(id)), None),
            Err(error) => (0, Pins::default(), Some(Reason::Input(error))),
        };
        let spec = Spec {
            job,
            target,
            function,
            arguments,
            inputs,
            options,
        };
        let failure = self.calls.insert(id, spec, parent, missing).or(failure);
        match (target.actor(id), failure) {
            (None, None) if missing > 0 => {}
            (None, None) => self.ready(id, Turn::Last),
            (None, Some(reason)) => self.abort(id, reason, Abandonment::Cancel),
            (Some(actor), failure) => {
                let caller = Caller {
                    namespace: id.namespace(),
                    task,
                };
                self.submit_to_actor(actor, id, caller, missing == 0, failure);
            }
        }
    }

    #[inline]
    fn pin(&mut self, ids: Vec<ObjectId>, reader: Reader) -> Pins {
        self.objects.pin(ids, reader, |reader| match reader {
            Reader::Call(call) => self.calls.contains(call),
            Reader::Actor(actor) => self.actors.get(actor).is_some(),
        })
    }

    #[inline]
    fn submit_to_actor(
        &mut self,
        actor: ActorId,
        id: CallId,
        caller: Caller,
        has_inputs: bool,
        failure: Option<Reason>,
    ) {
        let spec = self.calls.get(id).expect("just inserted").spec();
        let Spec {
            job,
            target,
            function,
            options,
            ..
        } = *spec;
        let arguments = spec.arguments.clone();
        let inputs = spec.inputs.to_vec();
        if let Target::Constructor { .. } = target {
            self.create_actor(actor, id);
        }
        let is_reachable = |it: &&Actor| it.job() == job || it.pool() == self.jobs[job].pool();
        let (owner, failure) = match self.actors.get(actor).filter(is_reachable) {
            None => (
                job,
                Some(Reason::Verbatim(self.actors.death_reason(job, actor))),
            ),
            Some(it) if it.is_killed() => (job, Some(Reason::Verbatim(it.death("was killed")))),
            Some(it) => (it.job(), failure),
        };
        if let Some(reason) = failure {
            return self.abort(id, reason, Abandonment::Cancel);
        }
        if let Target::Kill(_) = target {
            self.actors
                .notify(actor, &mut self.effects, |actor, _| actor.kill());
            return self.finish(id, Ending::nothing());
        }
        // The log keeps the inputs for longer than the call does. What a method calls in turn
        // belongs to its actor's job.
        let inputs = self.pin(inputs, Reader::Actor(actor));
        let spec = Spec {
            job: owner,
            target,
            function,
            arguments,
            inputs,
            options,
        };
        if has_inputs {
            self.backlogs.add(id, actor, &spec, &self.objects);
        }
        self.actors
            .notify(actor, &mut self.effects, |actor, effects| {
                actor.accept(id, caller, spec, has_inputs, effects)
            });
    }

    fn create_actor(&mut self, id: ActorId, constructor: CallId) {
        let call = self.calls.get(constructor).expect("just inserted");
        let spec = call.spec();
        let Target::Constructor { checkpoint_every } = spec.target else {
            unreachable!("a constructor")
        };
        let job = &self.jobs[spec.job];
        let name = job.build().name(spec.function);
        let type_name = name
            .rsplit_once("::")
            .map_or(name, |(type_name, _)| type_name);
        let most = self.settings.limits.local_actors;
        if self.provisioner.is_some() && self.actors.len() >= most {
            let text =
                format!("local mode runs at most {most} actors, each in a process; kill some");
            return self.actors.refuse(
                spec.job,
                id,
                Error::new(ErrorKind::Limit, text).in_task(type_name),
            );
        }
        let birth = Birth {
            id,
            job: spec.job,
            pool: job.pool(),
            type_name: type_name.to_owned(),
            constructor: spec.function,
            checkpoint_every,
            retries: spec.options.retries,
        };
        self.actors
            .create(birth, self.maker_of(constructor, call.parent()));
    }

    /// Who has made `call`, which was submitted by the task `parent`, unless that maker has ended.
    pub(super) fn maker_of(&self, call: CallId, parent: Option<CallId>) -> Option<Maker> {
        match call.namespace().owner() {
            Owner::Actor(actor) => self.actors.get(actor).map(|_| Maker::Actor(actor)),
            _ => parent
                .filter(|&parent| self.calls.contains(parent))
                .map(Maker::Task),
        }
    }

    fn admit_for_actor(
        &mut self,
        from: PeerId,
        actor: ActorId,
        submission: Submission,
    ) -> Admission {
        let admission = self.actors.update(actor, &mut self.effects, |actor, _| {
            actor.admit(from, submission)
        });
        admission.unwrap_or(Admission::Refused)
    }

    /// Whether a call that an actor makes is new. A repeat, or a stray, is answered here.
    fn admit_actor_call(&mut self, from: PeerId, actor: ActorId, call: &Call) -> bool {
        let results = call.id.results(call.target.results());
        match self.admit_for_actor(from, actor, Submission::of_call(call)) {
            Admission::New => {
                self.objects.declare(call.id, call.target.results());
                let results = self.pin(results.collect(), Reader::Actor(actor));
                self.actors.notify(actor, &mut self.effects, |actor, _| {
                    actor.keep_results(call.id, results)
                });
                return true;
            }
            Admission::Repeat => {
                for id in results {
                    self.objects.hold(id);
                    if let Some(outcome) = self.objects.outcome(id) {
                        self.effects
                            .send(from, FromHead::Settled(id, outcome.into()));
                    }
                }
            }
            Admission::Refused => {
                let error = Error::new(ErrorKind::ActorDied, "this actor has ended");
                for id in results {
                    self.effects.send(
                        from,
                        FromHead::Settled(id, Settlement::Failed(error.clone())),
                    );
                }
            }
        }
        false
    }

    pub(super) fn put(
        &mut self,
        from: PeerId,
        id: ObjectId,
        outcome: Result<Value>,
        parent: Option<CallId>,
    ) {
        let admission = match id.owner() {
            Owner::Actor(actor) => {
                self.admit_for_actor(from, actor, Submission::of_put(id, &outcome, parent))
            }
            owner if owner == Owner::Peer(from) => Admission::New,
            _ => Admission::Refused,
        };
        match (admission, self.objects.outcome(id)) {
            (Admission::New, _) | (Admission::Repeat, None) => {
                return self.objects.put(id, outcome);
            }
            // A repeat takes the place of the first only if that is lost.
            (Admission::Repeat, Some(first)) => {
                self.objects
                    .settle(id, first.or_else(|_| outcome.clone()), &mut self.effects);
            }
            (Admission::Refused, _) => {}
        }
        if let Ok(Value::Stored(stored)) = outcome {
            self.objects
                .discard(id, stored.holder().peer, &mut self.effects);
        }
    }
}
