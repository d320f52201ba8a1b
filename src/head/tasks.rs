//! A call's life, from its submission to its results. Tasks and actor calls share it.
//!
//! A record exists until the call's results settle. A worker may still be running the call after
//! that, and keeps its own account of it.

use super::objects::{self, Object};
use super::ready::Lane;
use super::status::Progress;
use super::{Head, Known, Outbox};
use crate::error::{Error, Result};
use crate::id::{Id, IdMap, Origin};
use crate::protocol::{
    Call, Ending, FunctionId, Options, Payload, Run, RunKind, Target, Value, WorkerOrder,
};

/// Inputs beyond this many bytes go to the worker in several frames.
const INPUT_FRAME_BYTES: u64 = 4 << 20;
/// The depth of what actors submit. Any task may be waiting for an actor, so these come first.
const ACTOR_DEPTH: u16 = 1 << 15;

pub(super) struct Task {
    pub(super) driver: Origin,
    pub(super) target: Target,
    pub(super) function: FunctionId,
    pub(super) arguments: Payload,
    /// Each is pinned.
    pub(super) inputs: Box<[Id]>,
    pub(super) options: Options,
    /// The task that made this call.
    pub(super) parent: Option<Box<Id>>,
    pub(super) state: State,
    /// How many workers have died with it.
    pub(super) deaths: u16,
    /// How many calls it descends from.
    pub(super) depth: u16,
}

// A million may be queued.
const _: () = assert!(size_of::<Task>() + size_of::<Object>() <= 160);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Waiting {
        missing: u32,
    },
    /// In its job's ready queue.
    Ready,
    Sent {
        worker: Origin,
    },
    /// An actor call that has its inputs. The actor knows the rest.
    WithActor,
}

impl Task {
    pub(super) fn actor(&self, id: Id) -> Option<Origin> {
        match self.target {
            Target::Task(_) => None,
            Target::Constructor { .. } => Some(Origin::of_actor(id)),
            Target::Method(actor) | Target::Checkpoint(actor) | Target::Kill(actor) => Some(actor),
        }
    }

    pub(super) fn to_run(&self, id: Id, kind: RunKind) -> Run {
        let driver = Some(self.driver).filter(|&driver| driver != id.origin);
        let Self {
            function, options, ..
        } = *self;
        let inputs = Vec::with_capacity(self.inputs.len());
        Run {
            id,
            kind,
            function,
            arguments: self.arguments.clone(),
            inputs,
            options,
            driver,
        }
    }

    /// Whether it shows in the counts of tasks.
    pub(super) fn is_counted(&self) -> bool {
        matches!(self.target, Target::Task(_) | Target::Method(_))
    }
}

impl Head {
    #[inline]
    pub(super) fn submit(&mut self, from: Origin, call: Call) {
        let is_from_actor = call.id.origin != from;
        if is_from_actor && !self.admit_actor_call(from, &call) {
            return;
        }
        let Call {
            id,
            target,
            function,
            arguments,
            mut inputs,
            options,
            parent,
        } = call;
        let count = target.results();
        for (id, part) in id.parts(count).zip(0..) {
            // An actor's replay may ask for the result again.
            self.objects.insert(
                id,
                Object {
                    pins: is_from_actor.into(),
                    ..Object::pending(part)
                },
            );
        }

        let driver = parent.map_or(from, |parent| parent.driver);
        let parent = parent.filter(|_| !is_from_actor).map(|parent| parent.call);
        let parent_depth = parent.and_then(|parent| Some(self.tasks.get(parent)?.depth));
        let is_orphan = parent_depth.is_none()
            && parent.is_some_and(|parent| {
                self.workers
                    .get(&from)
                    .is_some_and(|worker| worker.runs(parent))
            });
        // An actor must still be killed when the task that kills it has been cancelled.
        if !self.jobs.contains_key(&driver) || is_orphan && !matches!(target, Target::Kill(_)) {
            return id
                .parts(count)
                .for_each(|id| self.settle(id, Err(Error::cancelled())));
        }
        let depth = match (is_from_actor, parent) {
            (true, _) => ACTOR_DEPTH,
            (false, Some(_)) => parent_depth.unwrap_or(0).saturating_add(1),
            (false, None) => 0,
        };
        if let (Some(parent), Some(_), Target::Task(_) | Target::Method(_)) =
            (parent, parent_depth, target)
        {
            self.children.entry(parent).or_default().insert(id);
        }

        let missing = self.pin_inputs(id, &inputs);
        if missing.is_err() {
            inputs.clear();
        }
        let state = State::Waiting {
            missing: *missing.as_ref().unwrap_or(&0),
        };
        let (inputs, parent) = (inputs.into(), parent.map(Box::new));
        let task = Task {
            driver,
            target,
            function,
            arguments,
            inputs,
            options,
            parent,
            state,
            deaths: 0,
            depth,
        };
        let (is_counted, is_task) = (task.is_counted(), matches!(target, Target::Task(_)));
        self.jobs.at(driver).progress.enter(&task);
        self.tasks.insert(id, task);
        self.count(driver, |progress| {
            progress.submitted += u64::from(is_counted)
        });
        match missing {
            _ if !is_task => self.submit_to_actor(id, missing.err()),
            Ok(0) => self.make_ready(id, false),
            Ok(_) => {}
            Err(error) => self.doom_by_input(id, &error),
        }
    }

    /// Pins all of `inputs` and returns how many are pending, or pins none because one has failed.
    fn pin_inputs(&mut self, task: Id, inputs: &[Id]) -> Result<u32> {
        for &input in inputs {
            let object = self.objects.get(input).filter(|object| object.is_held);
            if let Some(Err(error)) = object.ok_or_else(|| Error::released(input))?.outcome() {
                return Err(error.clone());
            }
        }
        let mut missing = 0;
        for &input in inputs {
            let object = &mut self.objects[input];
            object.pins += 1;
            if let objects::State::Pending { dependants } = &mut object.state {
                dependants.reserve_exact(usize::from(dependants.is_empty()));
                dependants.push(task);
                missing += 1;
            }
        }
        Ok(missing)
    }

    pub(super) fn input_settled(&mut self, id: Id, input: Id) {
        let Some(Task {
            state: State::Waiting { missing },
            ..
        }) = self.tasks.get_mut(id)
        else {
            return;
        };
        if let Some(Err(error)) = self.objects[input].outcome() {
            return self.doom_by_input(id, &error.clone());
        }
        *missing -= 1;
        if *missing == 0 {
            match self.tasks[id].actor(id) {
                Some(actor) => self.actor_call_is_ready(actor, id),
                None => self.make_ready(id, false),
            }
        }
    }

    pub(super) fn failed_input(&self, inputs: &[Id]) -> Option<Error> {
        inputs
            .iter()
            .find_map(|&input| self.objects[input].outcome()?.as_ref().err().cloned())
    }

    pub(super) fn doom_by_input(&mut self, id: Id, error: &Error) {
        self.doomed.push((id, error.as_input_of(self.name_of(id))));
    }

    /// After a loss. A call that has been sent finds out when it fetches.
    pub(super) fn doom_readers_of_failed_inputs(&mut self) {
        let is_unsent = |task: &Task| matches!(task.state, State::Waiting { .. } | State::Ready);
        for id in self
            .tasks
            .select(|_, task| is_unsent(task) && !task.inputs.is_empty())
        {
            if let Some(error) = self.failed_input(&self.tasks[id].inputs) {
                self.doom_by_input(id, &error);
            }
        }
    }

    pub(super) fn name_of(&self, id: Id) -> &str {
        let task = &self.tasks[id];
        match task.target {
            Target::Checkpoint(_) => "checkpoint",
            _ => self.crews[&self.jobs[&task.driver].crew].name(task.function),
        }
    }

    /// Queues a task that has its inputs. One that `was_sent` goes before those that were not.
    #[inline]
    pub(super) fn make_ready(&mut self, id: Id, was_sent: bool) {
        let task = &self.tasks[id];
        let (driver, is_consumer) = (task.driver, !task.inputs.is_empty());
        let mut lane = Lane {
            depth: task.depth,
            is_consumer,
            node: None,
        };
        if is_consumer {
            lane.node = self.node_with_most_of(&task.inputs);
            if let Some(error) = self.failed_input(&task.inputs) {
                self.doom_by_input(id, &error);
            }
        }
        self.set_state(id, State::Ready);
        self.jobs.at(driver).ready.push(lane, id, was_sent);
    }

    #[inline]
    pub(super) fn set_state(&mut self, id: Id, state: State) {
        let task = &mut self.tasks[id];
        let progress = &mut self.jobs.at(task.driver).progress;
        progress.leave(task);
        task.state = state;
        progress.enter(task);
    }

    /// Counts an event for a driver, and for the head as a whole.
    #[inline]
    fn count(&mut self, driver: Origin, event: impl Fn(&mut Progress)) {
        event(&mut self.counters.progress);
        event(&mut self.jobs.at(driver).progress);
    }

    /// Ends a call as its worker says. Its results come all together or not at all.
    #[inline]
    pub(super) fn finish(&mut self, id: Id, ending: Ending) {
        let Some(task) = self.tasks.get(id) else {
            return self.discard_ending(id, ending);
        };
        let count = task.target.results();
        match ending {
            Ending::Whole(value) => {
                self.remove_task(id, true);
                self.settle(id, Ok(value));
            }
            Ending::Parts(values) => {
                self.remove_task(id, true);
                // A call for no parts still has one result, which nobody reads.
                let values = values
                    .into_iter()
                    .chain([Value::Inline(Payload::default())]);
                id.parts(count)
                    .zip(values)
                    .for_each(|(id, value)| self.settle(id, Ok(value)));
            }
            Ending::Failed(error) | Ending::NotRun(error) => self.fail(id, error),
        }
    }

    pub(super) fn discard_ending(&mut self, id: Id, ending: Ending) {
        match ending {
            Ending::Whole(value) => self.discard(id, &value),
            Ending::Parts(values) => id
                .parts(u32::MAX)
                .zip(&values)
                .for_each(|(id, value)| self.discard(id, value)),
            Ending::Failed(_) | Ending::NotRun(_) => {}
        }
    }

    pub(super) fn fail(&mut self, id: Id, error: Error) {
        let task = self.remove_task(id, false);
        id.parts(task.target.results())
            .for_each(|id| self.settle(id, Err(error.clone())));
        if let Some(actor) = task.actor(id) {
            self.actor_call_failed(actor, id, &task, &error);
        }
    }

    /// Ends a call before its worker does, if it has not ended. With `evict`, a task that goes on
    /// running loses its slot.
    pub(super) fn abort(&mut self, id: Id, error: Error, evict: bool) {
        let Some(task) = self.tasks.get(id) else {
            return;
        };
        if let State::Sent { worker } = task.state {
            self.outbox
                .send(worker, WorkerOrder::Abandon { call: id, evict });
        }
        self.cancel_children(id);
        self.fail(id, error);
    }

    pub(super) fn cancel_children(&mut self, parent: Id) {
        let children = self.children.remove(&parent).into_iter().flatten();
        self.doomed
            .extend(children.map(|child| (child, Error::cancelled())));
    }

    /// Cancels the call that makes the result `id`.
    pub(super) fn cancel(&mut self, id: Id) {
        let is_cancellable = |&call: &Id| {
            !matches!(
                self.tasks[call].target,
                Target::Constructor { .. } | Target::Kill(_)
            )
        };
        if let Some(call) = self.maker_of(id).filter(is_cancellable) {
            self.abort(call, Error::cancelled().in_task(self.name_of(call)), false);
        }
    }

    /// The unfinished call that makes the result `id`.
    pub(super) fn maker_of(&self, id: Id) -> Option<Id> {
        let object = self
            .objects
            .get(id)
            .filter(|object| object.outcome().is_none())?;
        Some(Id {
            serial: id.serial - u64::from(object.part),
            ..id
        })
    }

    #[inline]
    pub(super) fn fail_doomed(&mut self) {
        while let Some((id, error)) = self.doomed.pop() {
            self.abort(id, error, false);
        }
    }

    #[inline]
    fn remove_task(&mut self, id: Id, has_succeeded: bool) -> Task {
        let task = self.tasks.remove(id).expect("an unfinished call");
        let job = self.jobs.at(task.driver);
        job.progress.leave(&task);
        if task.state == State::Ready {
            job.ready
                .forget_some(job.progress.ready, |id| self.tasks.get(id).is_some());
        }
        if task.is_counted() {
            self.count(task.driver, |progress| progress.finished(has_succeeded));
        }
        if !self.children.is_empty() {
            self.children.remove(&id);
            let siblings = task
                .parent
                .as_deref()
                .and_then(|parent| self.children.get_mut(parent));
            if let Some(siblings) = siblings {
                siblings.remove(&id);
            }
        }
        task.inputs.iter().for_each(|&input| self.unpin(input));
        task
    }
}

/// Sends a call to `worker`, with its inputs. Returns the inline bytes that this took.
#[inline]
pub(super) fn send_run(
    objects: &IdMap<Object>,
    outbox: &mut Outbox,
    worker: Origin,
    mut run: Run,
    inputs: &[Id],
) -> u64 {
    let (mut total, mut in_frame) = (run.arguments.len() as u64, 0);
    for &input in inputs {
        let Some(Ok(value)) = objects[input].outcome() else {
            unreachable!("a ready input")
        };
        let bytes = if value.stored().is_some() {
            100
        } else {
            value.len() + 20
        };
        if in_frame > INPUT_FRAME_BYTES {
            outbox.send(worker, WorkerOrder::Inputs(std::mem::take(&mut run.inputs)));
            in_frame = 0;
        }
        run.inputs.push((input, value.clone()));
        (total, in_frame) = (total + bytes, in_frame + bytes);
    }
    outbox.send(worker, WorkerOrder::Run(run));
    total
}
