//! Listens to all that the head hears and says, and judges it without trusting the head's tables.

use rustc_hash::{FxHashMap, FxHashSet};

use super::actor::State;
use super::program::Mix;
use super::session::to_words;
use super::tally::{Event, Tally};
use super::world::HEAD;
use crate::error::{Error, ErrorKind};
use crate::id::{Id, Origin};
use crate::protocol::{
    Call, Done, Ending, FromHead, HolderReport, RunKind, Saved, Target, ToHead, WorkerOrder,
    WorkerReport,
};

#[derive(Default)]
pub(super) struct Oracle {
    mix: Mix,
    calls: FxHashMap<Id, CallRecord>,
    /// The call that makes each result.
    makers: FxHashMap<Id, Id>,
    actors: FxHashMap<Origin, ActorRecord>,
    released: FxHashSet<Id>,
    /// Values that were with a holder when it went without being dismissed.
    lost: FxHashSet<Id>,
    /// Actors' stored values. No living peer may hear that one is lost, unless it is `stranded`.
    pub(super) entrusted: FxHashSet<Id>,
    /// Those that their host was told could not be moved.
    pub(super) stranded: Vec<Id>,
    dismissed: Vec<Origin>,
    overrun: Vec<Origin>,
    departed: Vec<Origin>,
    /// Calls that the head must have ended by the end of its step.
    pub(super) condemned: Vec<Id>,
    /// The state in which each call left its actor, on each worker.
    witnessed: FxHashMap<(Origin, Id), State>,
}

struct CallRecord {
    call: Call,
    /// Errors that this call has itself given cause for.
    causes: Vec<ErrorKind>,
    /// The results of the calls that it has made.
    children: Vec<Id>,
    /// The worker that has it, if it is a task.
    worker: Option<Origin>,
    runs: u32,
    deaths: u32,
    overruns: u32,
    /// A run of this task was given up, and its children with it.
    was_cut_short: bool,
}

#[derive(Default)]
struct ActorRecord {
    constructor: Option<Id>,
    host: Option<Origin>,
    hostings: u32,
    lost_hosts: u32,
    is_killed: bool,
    has_failed_to_save: bool,
    /// The longest history that the head has accepted.
    history: State,
}

impl CallRecord {
    fn driver(&self) -> Origin {
        self.call
            .parent
            .map_or(self.call.id.origin, |parent| parent.driver)
    }

    fn actor(&self) -> Option<Origin> {
        match self.call.target {
            Target::Task(_) => None,
            Target::Constructor { .. } => Some(Origin::of_actor(self.call.id)),
            Target::Method(actor) | Target::Checkpoint(actor) | Target::Kill(actor) => Some(actor),
        }
    }
}

impl Oracle {
    pub(super) fn new(mix: Mix) -> Self {
        Self {
            mix,
            ..Self::default()
        }
    }

    pub(super) fn has_left(&self, peer: Origin) -> bool {
        self.departed.contains(&peer)
    }

    pub(super) fn runs(&self, call: Id) -> u32 {
        self.calls[&call].runs
    }

    pub(super) fn is_constructor(&self, call: Id) -> bool {
        matches!(self.calls[&call].call.target, Target::Constructor { .. })
    }

    pub(super) fn body_of(&self, call: Id) -> usize {
        to_words(&self.calls[&call].call.arguments)
            .next()
            .expect("a body's number") as usize
    }

    fn record(&mut self, call: Id) -> &mut CallRecord {
        self.calls
            .get_mut(&call)
            .expect("a call that the head has heard of")
    }

    fn hosted_by(&mut self, worker: Origin) -> Option<&mut ActorRecord> {
        self.actors
            .values_mut()
            .find(|actor| actor.host == Some(worker))
    }

    /// A worker enters a call's function.
    pub(super) fn enters(&mut self, id: Id) {
        self.record(id).runs += 1;
        let record @ &CallRecord {
            runs,
            deaths,
            overruns,
            ..
        } = &self.calls[&id];
        let repeats = match record.actor().map(|actor| &self.actors[&actor]) {
            Some(actor) if actor.has_failed_to_save => actor.hostings - 1,
            Some(actor) => actor.lost_hosts,
            None if record.call.options.retries == 0 => 0,
            None => deaths.min(record.call.options.retries) + overruns,
        };
        assert!(runs <= repeats + 1, "{id} has run {runs} times");
    }

    pub(super) fn witness(&mut self, worker: Origin, call: Id, state: State) {
        self.witnessed.insert((worker, call), state);
    }

    /// The head has taken `worker`'s word that `call` has ended, and the actor lives on.
    pub(super) fn accepted(&mut self, worker: Origin, actor: Origin, call: Id) {
        let Some(state) = self.witnessed.remove(&(worker, call)) else {
            return;
        };
        if self.calls[&call].actor() != Some(actor) {
            return;
        }
        let caller = |id: Id| {
            let task = self.calls[&id]
                .call
                .parent
                .filter(|_| !self.actors.contains_key(&id.origin));
            (id.origin, task.map(|task| task.call))
        };
        for &(earlier, _) in &state[..state.len() - 1] {
            let is_in_order = caller(earlier) != caller(call) || earlier.serial < call.serial;
            assert!(is_in_order, "{actor} ran {call} after {earlier}");
        }
        let history = &mut self.actors.get_mut(&actor).expect("a known actor").history;
        let shared = history.len().min(state.len());
        assert_eq!(
            history[..shared],
            state[..shared],
            "{actor} came back with another state"
        );
        history.extend(&state[shared..]);
    }

    pub(super) fn head_hears(&mut self, from: Origin, message: &ToHead, tally: &mut Tally) {
        match message {
            ToHead::Submit(call) if self.calls.contains_key(&call.id) => {
                tally.note(Event::SubmissionRepeated);
                call.id
                    .parts(call.target.results())
                    .for_each(|id| _ = self.released.remove(&id));
            }
            ToHead::Submit(call) => self.submitted(call),
            ToHead::Put { id, parent, .. } => {
                self.released.remove(id);
                parent.inspect(|&parent| self.record(parent).children.push(*id));
            }
            ToHead::Release(id) => drop(self.released.insert(*id)),
            ToHead::Cancel(id) => {
                if let Some(&call) = self.makers.get(id) {
                    self.record(call).causes.push(ErrorKind::Cancelled);
                    self.condemn(call);
                }
            }
            ToHead::Holder(HolderReport::Adopted(copies)) => {
                let has_failed = copies
                    .iter()
                    .any(|(id, copy)| id.origin == HEAD && copy.is_err());
                self.actors
                    .values_mut()
                    .for_each(|actor| actor.has_failed_to_save |= has_failed);
            }
            ToHead::Worker(report) => self.reported(from, report),
            _ => {}
        }
    }

    fn submitted(&mut self, call: &Call) {
        let results = || call.id.parts(call.target.results());
        self.makers
            .extend(results().map(|result| (result, call.id)));
        call.parent
            .inspect(|parent| self.record(parent.call).children.extend(results()));
        let (causes, children, worker, runs, deaths, overruns, was_cut_short) = Default::default();
        let mut record = CallRecord {
            call: call.clone(),
            causes,
            children,
            worker,
            runs,
            deaths,
            overruns,
            was_cut_short,
        };
        if call
            .inputs
            .iter()
            .any(|input| self.released.contains(input))
        {
            record.causes.push(ErrorKind::Released);
        }
        if let Some(actor) = record.actor() {
            let actor = self.actors.entry(actor).or_default();
            // Calls that were made before the kill must still run.
            record
                .causes
                .extend(actor.is_killed.then_some(ErrorKind::ActorDied));
            match call.target {
                Target::Constructor { .. } => actor.constructor = Some(call.id),
                Target::Kill(_) => actor.is_killed = true,
                Target::Checkpoint(_) => {
                    record
                        .causes
                        .extend([ErrorKind::Config, ErrorKind::Codec, ErrorKind::Io]);
                }
                _ => {}
            }
        }
        self.calls.insert(call.id, record);
    }

    fn reported(&mut self, from: Origin, report: &WorkerReport) {
        match report {
            WorkerReport::Done(Done { id, ending, .. }) => {
                let record = self.record(*id);
                record.worker = None;
                if matches!(ending, Ending::Failed(error) if error.kind() == ErrorKind::Task) {
                    record.causes.push(ErrorKind::Task);
                }
            }
            WorkerReport::Returned(ids) | WorkerReport::Recalled(ids) => {
                ids.iter().for_each(|&id| self.record(id).worker = None);
            }
            WorkerReport::Overdue(id) => {
                self.record(*id).causes.push(ErrorKind::TimedOut);
                self.condemned.push(*id);
            }
            WorkerReport::Saved(_, saved) if !matches!(**saved, Ok(Saved::State { .. })) => {
                self.hosted_by(from)
                    .into_iter()
                    .for_each(|actor| actor.has_failed_to_save = true);
            }
            WorkerReport::Overrun => self.overrun.push(from),
            _ => {}
        }
    }

    pub(super) fn head_says(&mut self, to: Origin, message: &FromHead) {
        let FromHead::Worker(order) = message else {
            return;
        };
        match order {
            WorkerOrder::Run(run) if matches!(run.kind, RunKind::Task(_)) => {
                let before = self.record(run.id).worker.replace(to);
                let is_free = before.is_none_or(|worker| self.has_left(worker));
                assert!(is_free, "{} was sent to two workers at once", run.id);
            }
            WorkerOrder::Abandon { call, .. } if self.calls[call].actor().is_none() => {
                self.cut_short(*call)
            }
            WorkerOrder::Host(hosting) => {
                let actor = self.actors.get_mut(&hosting.actor).expect("a known actor");
                (actor.host, actor.hostings) = (Some(to), actor.hostings + 1);
            }
            WorkerOrder::Unhost => self.hosted_by(to).into_iter().for_each(|a| a.host = None),
            WorkerOrder::Dismiss(_) => self.dismissed.push(to),
            _ => {}
        }
    }

    /// The head has given up on `peer`, which had `held`.
    pub(super) fn head_drops(&mut self, peer: Origin, held: impl Iterator<Item = Id>) {
        self.departed.push(peer);
        if self.dismissed.contains(&peer) {
            return;
        }
        self.lost
            .extend(held.filter(|id| !self.entrusted.contains(id) || self.stranded.contains(id)));
        let has_overrun = self.overrun.contains(&peer);
        let tasks = self
            .calls
            .iter()
            .filter(|(_, record)| record.worker == Some(peer));
        for task in tasks.map(|(&task, _)| task).collect::<Vec<_>>() {
            let record = self.record(task);
            *if has_overrun {
                &mut record.overruns
            } else {
                &mut record.deaths
            } += 1;
            self.cut_short(task);
        }
        if let Some(actor) = self.hosted_by(peer) {
            (actor.host, actor.lost_hosts) = (None, actor.lost_hosts + 1);
        }
    }

    fn cut_short(&mut self, task: Id) {
        self.record(task).was_cut_short = true;
        self.calls[&task]
            .children
            .clone()
            .into_iter()
            .for_each(|child| self.condemn(child));
    }

    fn condemn(&mut self, call: Id) {
        let target = self.calls.get(&call).map(|record| record.call.target);
        if let Some(Target::Task(_) | Target::Method(_)) = target {
            self.condemned.push(call);
        }
    }

    /// The head has told `owner` that the result `id` has failed.
    pub(super) fn judge(&self, owner: Origin, id: Id, error: &Error, tally: &mut Tally) {
        if self.entrusted.contains(&id) && self.has_left(owner) {
            return;
        }
        assert!(
            self.explains(id, error.kind()),
            "nothing explains that {id} failed: {error:?}"
        );
        tally.note(match error.kind() {
            ErrorKind::Task => Event::ErrorTask,
            ErrorKind::WorkerDied => Event::ErrorWorkerDied,
            ErrorKind::Lost => Event::ErrorLost,
            ErrorKind::Cancelled => Event::ErrorCancelled,
            ErrorKind::TimedOut => Event::ErrorTimedOut,
            ErrorKind::Released => Event::ErrorReleased,
            ErrorKind::ActorDied => Event::ErrorActorDied,
            ErrorKind::Deadlock => Event::ErrorDeadlock,
            _ => return,
        });
    }

    fn explains(&self, result: Id, kind: ErrorKind) -> bool {
        self.explains_once(result, kind, &mut Vec::new())
    }

    /// `asked` keeps an actor's death from explaining itself.
    fn explains_once(&self, result: Id, kind: ErrorKind, asked: &mut Vec<(Id, ErrorKind)>) -> bool {
        if asked.contains(&(result, kind)) {
            return false;
        }
        asked.push((result, kind));
        if kind == ErrorKind::Lost && self.lost.contains(&result) {
            return true;
        }
        let Some(record) = self.makers.get(&result).map(|call| &self.calls[call]) else {
            return false;
        };
        let Call {
            id,
            inputs,
            options,
            parent,
            ..
        } = &record.call;
        let is_its_own = match kind {
            _ if record.causes.contains(&kind) || self.has_left(record.driver()) => true,
            ErrorKind::Cancelled => parent.is_some_and(|task| self.calls[&task.call].was_cut_short),
            ErrorKind::WorkerDied => {
                record.deaths > options.retries || options.retries == 0 && record.overruns > 0
            }
            ErrorKind::Deadlock => self.mix.has_cycles,
            ErrorKind::ActorDied => {
                self.actors
                    .get(&id.origin)
                    .is_some_and(|owner| owner.is_killed)
                    || self.may_have_died(id.origin, asked)
                    || record
                        .actor()
                        .is_some_and(|actor| self.may_have_died(actor, asked))
                    || self.is_constructor(*id)
                        && record
                            .actor()
                            .is_some_and(|actor| self.actors[&actor].is_killed)
            }
            _ => false,
        };
        let mut sources = inputs.iter().chain(&record.children);
        is_its_own || sources.any(|&source| self.explains_once(source, kind, asked))
    }

    fn may_have_died(&self, actor: Origin, asked: &mut Vec<(Id, ErrorKind)>) -> bool {
        use ErrorKind::*;
        let Some(actor) = self.actors.get(&actor) else {
            return false;
        };
        let constructor = actor
            .constructor
            .expect("a handle comes from a constructor");
        let has_left_a_host = actor.hostings > u32::from(actor.host.is_some());
        actor.lost_hosts > self.calls[&constructor].call.options.retries
            || has_left_a_host && actor.has_failed_to_save && self.mix.has_huge_values
            || (actor.lost_hosts > 0 || actor.has_failed_to_save) && !self.lost.is_empty()
            || [
                Task, WorkerDied, Lost, Cancelled, TimedOut, Released, ActorDied, Deadlock,
            ]
            .into_iter()
            .any(|kind| self.explains_once(constructor, kind, asked))
    }
}
