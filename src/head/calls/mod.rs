//! Unfinished calls, of tasks and of actors alike: their arguments, their state and their retries.
//!
//! A record lasts from a call's submission until its results settle. A worker may still be running
//! the call after that. That is an attempt, which the placement or the actor keeps track of.

mod family;
#[cfg(test)]
mod invariants;
mod progress;

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use self::family::{Families, Lineage};
pub(super) use self::progress::Progress;
use super::effect::{Effect, Effects, Reason};
use super::objects::Pins;
use super::placement::Turn;
use super::settings::Limits;
use crate::error::{Error, ErrorKind};
use crate::id::{CallId, IdMap, JobId, PeerId};
use crate::protocol::{FunctionId, Options, Payload, Run, RunKind, Target};
use crate::util::counted;

pub(super) struct Calls {
    calls: IdMap<CallId, Call>,
    jobs: FxHashMap<JobId, JobCalls>,
    families: Families,
    /// Of the jobs that have ended.
    past: Progress,
    retried: u64,
    limits: Limits,
}

#[derive(Default)]
struct JobCalls {
    progress: Progress,
    /// The calls of the job's tasks and actors. Its driver's own are found by their namespace.
    nested: BTreeSet<CallId>,
    /// Work that goes with its driver has not failed.
    is_ending: bool,
}

/// What was asked for. It never changes.
pub(super) struct Spec {
    pub(super) job: JobId,
    pub(super) target: Target,
    pub(super) function: FunctionId,
    pub(super) arguments: Payload,
    pub(super) inputs: Pins,
    pub(super) options: Options,
}

pub(super) struct Call {
    spec: Spec,
    state: State,
    /// `None` unless a task made this call.
    lineage: Option<Box<Lineage>>,
    /// How many deaths of its worker it has been charged for.
    deaths: u16,
    /// How many it has not.
    excused_deaths: u8,
}

// A million may be queued.
const _: () = assert!(size_of::<Call>() <= 120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Waiting {
        missing_inputs: u32,
    },
    /// It has its inputs. A task is then in its job's queue, and any other call is with its actor.
    Ready,
    Sent(PeerId),
}

/// How far a task is suspected of killing workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Suspicion {
    None,
    Suspect,
    LastAttempt,
}

/// What a task had to do with the loss of its worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    /// It may have been running, and so may be the cause.
    Suspect,
    /// It was waiting, while another task ran.
    Bystander,
    /// The worker left because its drain ran out of time.
    Nobody,
}

impl Spec {
    /// The order to run it, without its inputs' values.
    #[inline]
    pub(super) fn to_run(&self, id: CallId, kind: RunKind) -> Run {
        Run {
            id,
            kind,
            function: self.function,
            arguments: self.arguments.clone(),
            inputs: Vec::with_capacity(self.inputs.len()),
            options: self.options,
            job: Some(self.job).filter(|job| job.namespace() != id.namespace()),
        }
    }
}

impl Call {
    pub(super) fn spec(&self) -> &Spec {
        &self.spec
    }

    pub(super) fn into_spec(self) -> Spec {
        self.spec
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    /// Whether it is in its job's queue.
    pub(super) fn is_ready_task(&self) -> bool {
        self.state == State::Ready && matches!(self.spec.target, Target::Task(_))
    }

    /// The task that made this call.
    pub(super) fn parent(&self) -> Option<CallId> {
        Some(self.lineage.as_ref()?.parent)
    }

    /// How many tasks it descends from.
    pub(super) fn depth(&self) -> u16 {
        self.lineage.as_ref().map_or(0, |lineage| lineage.depth)
    }

    #[inline]
    pub(super) fn suspicion(&self) -> Suspicion {
        match u32::from(self.deaths) {
            0 => Suspicion::None,
            deaths if deaths < self.spec.options.retries => Suspicion::Suspect,
            _ => Suspicion::LastAttempt,
        }
    }

    /// A task that cannot afford the blame for another's crash is not queued behind one.
    #[inline]
    pub(super) fn needs_free_slot(&self) -> bool {
        self.deaths > 0 || self.spec.options.retries == 0
    }

    /// The error of a task that has no retry left.
    fn exhaustion(&self, how: &str) -> Option<Reason> {
        (u32::from(self.deaths) > self.spec.options.retries).then(|| {
            let attempts = counted(self.deaths, "attempt");
            let text = format!("worker lost while running this task ({attempts}): {how}");
            Reason::Own(Error::new(ErrorKind::WorkerDied, text))
        })
    }
}

impl Calls {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            calls: IdMap::default(),
            jobs: FxHashMap::default(),
            families: Families::default(),
            past: Progress::default(),
            retried: 0,
            limits,
        }
    }

    #[inline]
    pub(super) fn get(&self, id: CallId) -> Option<&Call> {
        self.calls.get(id)
    }

    #[inline]
    pub(super) fn contains(&self, id: CallId) -> bool {
        self.calls.contains(id)
    }

    pub(super) fn progress(&self, job: JobId) -> &Progress {
        &self.jobs[&job].progress
    }

    /// Of all jobs, past and present.
    pub(super) fn totals(&self) -> Progress {
        self.jobs
            .values()
            .fold(self.past, |sum, job| sum.plus(job.progress))
    }

    pub(super) fn retried(&self) -> u64 {
        self.retried
    }

    pub(super) fn open_job(&mut self, job: JobId) {
        self.jobs.insert(job, JobCalls::default());
    }

    /// Returns the job's calls, for the caller to abort.
    pub(super) fn begin_closing_job(&mut self, id: JobId) -> Vec<CallId> {
        let job = self.jobs.get_mut(&id).expect("an open job");
        job.is_ending = true;
        let own = self
            .calls
            .in_namespace(id.namespace())
            .map(|(call, _)| call);
        own.chain(job.nested.iter().copied()).collect()
    }

    pub(super) fn close_job(&mut self, id: JobId) {
        let job = self.jobs.remove(&id).expect("an open job");
        assert!(job.nested.is_empty(), "a job ends after its calls");
        self.past = self.past.plus(job.progress);
    }

    /// Records a call. `parent` is the task that made it, if that is unfinished.
    ///
    /// Returns why the call must fail at once, if earlier runs of its parent have spent its retries.
    #[inline]
    pub(super) fn insert(
        &mut self,
        id: CallId,
        spec: Spec,
        parent: Option<CallId>,
        missing_inputs: u32,
    ) -> Option<Reason> {
        let state = match missing_inputs {
            0 => State::Ready,
            _ => State::Waiting { missing_inputs },
        };
        let mut call = Call {
            spec,
            state,
            lineage: None,
            deaths: 0,
            excused_deaths: 0,
        };
        let mut exhaustion = None;
        if let Some(parent) = parent {
            let grandparents = self.calls[parent].lineage.as_deref();
            let lineage = self
                .families
                .add_child(parent, grandparents, id, &call.spec);
            if let Some(record) = self.families.crash_record(&lineage) {
                call.deaths = record.deaths;
                exhaustion = call.exhaustion(&record.how);
            }
            call.lineage = Some(lineage.into());
        }
        let job = self.jobs.get_mut(&call.spec.job).expect("an open job");
        if id.namespace() != call.spec.job.namespace() {
            job.nested.insert(id);
        }
        job.progress.add(&call);
        self.calls.insert(id, call);
        exhaustion
    }

    #[inline]
    pub(super) fn remove(&mut self, id: CallId, has_succeeded: bool) -> Option<Call> {
        let call = self.calls.remove(id)?;
        let job = self.jobs.get_mut(&call.spec.job).expect("an open job");
        if id.namespace() != call.spec.job.namespace() {
            job.nested.remove(&id);
        }
        job.progress.leave(&call);
        if !job.is_ending {
            job.progress.count_end(&call, has_succeeded);
        }
        self.families
            .remove(id, call.lineage.as_deref(), has_succeeded);
        Some(call)
    }

    #[inline]
    pub(super) fn input_ready(&mut self, id: CallId, effects: &mut Effects) {
        match self.calls.get_mut(id).map(|call| &mut call.state) {
            Some(State::Waiting { missing_inputs: 1 }) => self.requeue(id, Turn::Last, effects),
            Some(State::Waiting { missing_inputs }) => *missing_inputs -= 1,
            _ => {}
        }
    }

    #[inline]
    pub(super) fn mark_sent(&mut self, id: CallId, worker: PeerId) -> &Spec {
        &self.set_state(id, State::Sent(worker)).spec
    }

    /// Makes a call ready, if it is unfinished.
    pub(super) fn requeue(&mut self, id: CallId, turn: Turn, effects: &mut Effects) {
        if self.contains(id) {
            self.set_state(id, State::Ready);
            effects.push(Effect::Ready(id, turn));
        }
    }

    /// A task's attempt has gone with its worker, in the way that `how` tells.
    pub(super) fn attempt_lost(
        &mut self,
        id: CallId,
        blame: Blame,
        how: &str,
        effects: &mut Effects,
    ) {
        let Some(call) = self.calls.get_mut(id) else {
            return;
        };
        effects.push(Effect::CutShort(id));
        let is_excused = match blame {
            // Whoever asks for no retries wants no second run, whatever the cause.
            _ if call.spec.options.retries == 0 => false,
            Blame::Suspect => false,
            Blame::Bystander => call.excused_deaths < self.limits.excused_deaths,
            Blame::Nobody => true,
        };
        if is_excused {
            call.excused_deaths += u8::from(blame == Blame::Bystander);
        } else {
            call.deaths = call.deaths.saturating_add(1);
        }
        let call = &self.calls[id];
        if let Some(lineage) = call
            .lineage
            .as_deref()
            .filter(|it| !is_excused && self.calls.contains(it.root))
        {
            self.families.record_crash(lineage, call.deaths, how);
        }
        if let Some(reason) = call.exhaustion(how) {
            return effects.push(Effect::Abort(id, reason));
        }
        self.retried += 1;
        self.requeue(id, Turn::First, effects);
    }

    /// The unfinished tasks and methods that the current attempt at `parent` has called.
    pub(super) fn take_children(&mut self, parent: CallId) -> BTreeSet<CallId> {
        self.families.take_children(parent)
    }

    #[inline]
    fn set_state(&mut self, id: CallId, state: State) -> &Call {
        let call = &mut self.calls[id];
        let job = self.jobs.get_mut(&call.spec.job).expect("an open job");
        job.progress.leave(call);
        call.state = state;
        job.progress.enter(call);
        call
    }
}
