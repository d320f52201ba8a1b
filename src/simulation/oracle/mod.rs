//! Listens to all that the head hears and says, and judges it by a model of its own.
//!
//! The model is built from messages. It asks the head only whether a call is unfinished, because a
//! result that nobody holds ends without a message. [`errors`] requires a cause for each error, and
//! [`waits`] knows which calls are deadlocked and which should have been given a slot.

mod errors;
mod waits;

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::{FxHashMap, FxHashSet};

use super::actor::State;
use super::plan::Plan;
use super::session::to_words;
use super::tally::{Event, Tally};
use crate::error::ErrorKind;
use crate::head::{Head, Output};
use crate::id::{ActorId, CallId, JobId, ObjectId, Owner, PeerId};
use crate::protocol::{
    Call, Done, Ending, FromHead, Hello, HolderOrder, HolderReport, NotRun, Role, RunKind, Saved,
    Settlement, Target, Ticket, ToHead, Until, WorkerOrder, WorkerReport,
};

pub(super) struct Oracle<'a> {
    plan: &'a Plan,
    calls: FxHashMap<CallId, CallRecord>,
    /// The calls that may be unfinished, in the order that the head heard of them.
    open: Vec<CallId>,
    /// The call that makes each result.
    makers: FxHashMap<ObjectId, CallId>,
    actors: FxHashMap<ActorId, ActorRecord>,
    workers: BTreeMap<PeerId, WorkerRecord>,
    jobs: FxHashMap<JobId, JobRecord>,
    /// For each place in a program that calls a task: the deaths that the head may hold against it.
    charges: FxHashMap<usize, u32>,
    released: FxHashSet<ObjectId>,
    /// Values that were with a holder when it went without being dismissed.
    lost: FxHashSet<ObjectId>,
    /// Actors' stored values, which must not be lost with their hosts.
    replicated: FxHashSet<ObjectId>,
    departed: Vec<PeerId>,
    /// Calls that the head must have ended once it has applied the present event.
    condemned: Vec<CallId>,
    /// The state in which each call left its actor, on each worker.
    witnessed: FxHashMap<(PeerId, CallId), State>,
    has_seen_bad_setup: bool,
    /// Local mode may be retiring a worker, which no message shows.
    has_had_surplus: bool,
}

struct JobRecord {
    build: String,
    is_congested: bool,
    has_ended: bool,
}

struct CallRecord {
    call: Call,
    job: JobId,
    /// Errors that this call has itself given cause for.
    causes: Vec<ErrorKind>,
    /// The results of the calls that it has made.
    children: Vec<ObjectId>,
    runs: u32,
    /// How often its worker went away under it, and how often of those it was only waiting.
    losses: u32,
    excuses: u32,
    was_refused: bool,
    /// An attempt at this task was given up, and its children with it.
    was_cut_short: bool,
}

#[derive(Default)]
struct ActorRecord {
    constructor: Option<CallId>,
    host: Option<PeerId>,
    hostings: u32,
    /// Hosts that died, or on which a method got stuck.
    lost_hosts: u32,
    lost_hosts_in_a_row: u32,
    most_lost_hosts_in_a_row: u32,
    is_killed: bool,
    has_failed_to_save: bool,
    has_had_stuck_method: bool,
    has_failed_to_fetch: bool,
    /// The longest history that the head has accepted.
    history: State,
}

#[derive(Default)]
struct WorkerRecord {
    build: String,
    slots: usize,
    is_set_up: bool,
    /// It drains, is dismissed or has hung up.
    is_leaving: bool,
    is_dismissed: bool,
    has_overrun: bool,
    has_stuck_thread: bool,
    actor: Option<ActorId>,
    /// The actor's unanswered calls.
    mailbox: VecDeque<CallId>,
    tasks: BTreeMap<CallId, TaskState>,
    waiters: BTreeMap<CallId, Waiter>,
    waiters_ever: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskState {
    Active,
    Waiting,
    /// It waits for room to make more calls.
    Throttled,
    Blocked,
}

impl TaskState {
    fn is_waiting(self) -> bool {
        matches!(self, Self::Waiting | Self::Throttled)
    }
}

struct Waiter {
    /// Among its worker's.
    number: u64,
    watches: BTreeMap<Ticket, (Vec<ObjectId>, Until)>,
}

impl CallRecord {
    fn actor(&self) -> Option<ActorId> {
        self.call.target.actor(self.call.id)
    }

    fn body(&self) -> usize {
        to_words(&self.call.arguments)
            .next()
            .expect("a body's number") as usize
    }

    /// The task that made this call. An actor's calls are its own, whichever method makes them.
    fn parent_task(&self) -> Option<CallId> {
        let is_a_process = matches!(self.call.id.namespace().owner(), Owner::Peer(_));
        self.call
            .parent
            .filter(|_| is_a_process)
            .map(|parent| parent.call)
    }

    fn has_same_caller(&self, other: &Self) -> bool {
        self.call.id.namespace() == other.call.id.namespace()
            && self.parent_task() == other.parent_task()
    }
}

impl<'a> Oracle<'a> {
    pub(super) fn new(plan: &'a Plan) -> Self {
        Self {
            plan,
            calls: FxHashMap::default(),
            open: Vec::new(),
            makers: FxHashMap::default(),
            actors: FxHashMap::default(),
            workers: BTreeMap::new(),
            jobs: FxHashMap::default(),
            charges: FxHashMap::default(),
            released: FxHashSet::default(),
            lost: FxHashSet::default(),
            replicated: FxHashSet::default(),
            departed: Vec::new(),
            condemned: Vec::new(),
            witnessed: FxHashMap::default(),
            has_seen_bad_setup: false,
            has_had_surplus: false,
        }
    }

    pub(super) fn has_left(&self, peer: PeerId) -> bool {
        self.departed.contains(&peer)
    }

    pub(super) fn runs(&self, call: CallId) -> u32 {
        self.calls[&call].runs
    }

    pub(super) fn is_constructor(&self, call: CallId) -> bool {
        matches!(self.calls[&call].call.target, Target::Constructor { .. })
    }

    pub(super) fn body_of(&self, call: CallId) -> usize {
        self.calls[&call].body()
    }

    fn record(&mut self, call: CallId) -> &mut CallRecord {
        self.calls
            .get_mut(&call)
            .expect("a call that the head has heard of")
    }

    fn worker(&mut self, peer: PeerId) -> &mut WorkerRecord {
        self.workers
            .get_mut(&peer)
            .expect("a worker that has joined")
    }

    fn actor_on(&mut self, worker: PeerId) -> Option<&mut ActorRecord> {
        self.actors.get_mut(&self.workers.get(&worker)?.actor?)
    }

    /// The deaths that the head may hold against a task, in earlier runs of its parent too.
    fn charges(&self, task: &CallRecord) -> u32 {
        self.charges.get(&task.body()).copied().unwrap_or(0)
    }

    /// `call` has met with an error of this kind that no message shows.
    pub(super) fn gives_cause(&mut self, call: CallId, kind: ErrorKind) {
        let record = self.record(call);
        record.causes.push(kind);
        if let Some(actor) = record.actor().filter(|_| kind == ErrorKind::Io) {
            self.actors.entry(actor).or_default().has_failed_to_fetch = true;
        }
    }

    pub(super) fn must_outlive_its_host(&mut self, value: ObjectId) {
        self.replicated.insert(value);
    }

    /// The host was told that the value could not be moved.
    pub(super) fn stays_with_its_host(&mut self, value: ObjectId) {
        self.replicated.remove(&value);
    }

    /// A worker enters a call's function.
    pub(super) fn enters(&mut self, id: CallId) {
        self.record(id).runs += 1;
        let record = &self.calls[&id];
        let repeats = match record.actor().map(|actor| &self.actors[&actor]) {
            Some(actor) if actor.has_failed_to_save => actor.hostings - 1,
            Some(actor) => actor.lost_hosts,
            None if record.call.options.retries == 0 => 0,
            None => {
                (record.losses - record.excuses).min(record.call.options.retries) + record.excuses
            }
        };
        assert!(
            record.runs <= repeats + 1,
            "{id:?} has run {} times",
            record.runs
        );
    }

    pub(super) fn witness(&mut self, worker: PeerId, call: CallId, state: State) {
        self.witnessed.insert((worker, call), state);
    }

    /// The head has taken `worker`'s word that `call` has ended, and the actor lives on.
    pub(super) fn accepted(&mut self, worker: PeerId, actor: ActorId, call: CallId) {
        let Some(state) = self.witnessed.remove(&(worker, call)) else {
            return;
        };
        let record = &self.calls[&call];
        if record.actor() != Some(actor) {
            return;
        }
        for &(earlier, _) in &state[..state.len() - 1] {
            let is_in_order = !record.has_same_caller(&self.calls[&earlier]) || earlier < call;
            assert!(is_in_order, "{actor:?} ran {call:?} after {earlier:?}");
        }
        let record = self.actors.get_mut(&actor).expect("a known actor");
        let shared = record.history.len().min(state.len());
        assert_eq!(
            record.history[..shared],
            state[..shared],
            "{actor:?} came back with another state"
        );
        if shared < state.len() {
            record.history.extend(&state[shared..]);
            record.lost_hosts_in_a_row = 0;
        }
    }

    pub(super) fn joined(&mut self, Hello { peer, role }: Hello) {
        match role {
            Role::Driver(member) => {
                let job = JobRecord {
                    build: member.build.digest,
                    is_congested: false,
                    has_ended: false,
                };
                self.jobs.insert(JobId::started_by(peer), job);
            }
            Role::Worker { member, slots, .. } => {
                let worker = WorkerRecord {
                    build: member.build.digest,
                    slots: slots as usize,
                    ..WorkerRecord::default()
                };
                self.workers.insert(peer, worker);
                self.has_had_surplus |=
                    self.plan.is_local && self.workers.len() > self.plan.workers;
            }
            Role::Admin | Role::Supervisor => {}
        }
    }

    pub(super) fn set_congested(&mut self, driver: PeerId, is_congested: bool) {
        if let Some(job) = self.jobs.get_mut(&JobId::started_by(driver)) {
            job.is_congested = is_congested;
        }
    }

    pub(super) fn link_closed(&mut self, peer: PeerId) {
        if let Some(worker) = self.workers.get_mut(&peer) {
            worker.is_leaving = true;
        }
    }

    /// Whether `peer` has the refs of `id`'s namespace.
    fn owns(&self, peer: PeerId, id: ObjectId) -> bool {
        match id.owner() {
            Owner::Actor(actor) => self.actors[&actor].host == Some(peer),
            owner => owner == Owner::Peer(peer),
        }
    }

    pub(super) fn head_hears(
        &mut self,
        from: PeerId,
        message: &ToHead,
        head: &Head,
        tally: &mut Tally,
    ) {
        match message {
            ToHead::Submit(call) if !self.owns(from, call.id.first_result()) => {}
            ToHead::Put { id, .. } | ToHead::Release(id) if !self.owns(from, *id) => {}
            ToHead::Submit(call) if self.calls.contains_key(&call.id) => {
                tally.note(Event::SubmissionRepeated);
                for id in call.id.results(call.target.results()) {
                    self.released.remove(&id);
                }
            }
            ToHead::Submit(call) => self.submitted(from, call),
            ToHead::Put { id, parent, .. } => {
                self.released.remove(id);
                if let Some(parent) = *parent {
                    self.record(parent).children.push(*id);
                }
            }
            ToHead::Release(id) => _ = self.released.insert(*id),
            ToHead::Cancel(id) => {
                if let Some(&call) = self.makers.get(id) {
                    self.record(call).causes.push(ErrorKind::Cancelled);
                    if self.owns(from, *id) {
                        self.condemn(call, head);
                    }
                }
            }
            ToHead::Holder(HolderReport::Adopted(copies)) => {
                let has_failed = copies
                    .iter()
                    .any(|(id, copy)| id.owner() == Owner::Nobody && copy.is_err());
                for actor in self.actors.values_mut() {
                    actor.has_failed_to_save |= has_failed;
                }
            }
            ToHead::Worker(report) => self.reported(from, report, tally),
            _ => {}
        }
    }

    fn submitted(&mut self, from: PeerId, call: &Call) {
        let results = call.id.results(call.target.results());
        self.makers
            .extend(results.clone().map(|result| (result, call.id)));
        if let Some(parent) = call.parent {
            self.record(parent.call).children.extend(results);
        }
        let mut record = CallRecord {
            call: call.clone(),
            job: call
                .parent
                .map_or(JobId::started_by(from), |parent| parent.job),
            causes: Vec::new(),
            children: Vec::new(),
            runs: 0,
            losses: 0,
            excuses: 0,
            was_refused: false,
            was_cut_short: false,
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
                        .extend([ErrorKind::Config, ErrorKind::Codec, ErrorKind::Io])
                }
                Target::Task(_) | Target::Method(_) => {}
            }
        }
        self.calls.insert(call.id, record);
        self.open.push(call.id);
    }

    fn reported(&mut self, from: PeerId, report: &WorkerReport, tally: &mut Tally) {
        match report {
            WorkerReport::SetUp(outcome) => {
                self.worker(from).is_set_up = outcome.is_ok();
                self.has_seen_bad_setup |= outcome.is_err();
            }
            WorkerReport::Done(done) => self.attempt_done(from, done, tally),
            WorkerReport::Returned(tasks) | WorkerReport::Recalled(tasks) => {
                tally.add(Event::TaskGivenBack, tasks.len() as u64);
                self.worker(from)
                    .tasks
                    .retain(|task, _| !tasks.contains(task));
            }
            WorkerReport::Waiting(call, wait) => {
                tally.note(Event::CallWaited);
                self.worker(from).begin_wait(*call, wait);
            }
            WorkerReport::Wanted(..) => tally.note(Event::ResultPolled),
            WorkerReport::Unwatched(call, watch) => {
                if let Some(waiter) = self.worker(from).waiters.get_mut(call) {
                    waiter.watches.remove(watch);
                }
            }
            WorkerReport::Resumed(task) => self.worker(from).set_state(*task, TaskState::Active),
            WorkerReport::Blocked(task) => {
                tally.note(Event::SlotLent);
                self.worker(from).set_state(*task, TaskState::Blocked);
            }
            WorkerReport::Overdue(call) => {
                self.record(*call).causes.push(ErrorKind::TimedOut);
                self.condemned.push(*call);
            }
            WorkerReport::Stuck(call) => self.attempt_stuck(from, *call, tally),
            WorkerReport::Saved(id, saved) if !matches!(**saved, Ok(Saved::State { .. })) => {
                self.actors.entry(id.actor).or_default().has_failed_to_save = true;
            }
            WorkerReport::RestoreFailed(actor, cause) => {
                self.actors.entry(*actor).or_default().has_failed_to_fetch |=
                    cause.to_string().contains("cannot fetch");
            }
            WorkerReport::Draining => self.worker(from).is_leaving = true,
            WorkerReport::Overrun => self.worker(from).has_overrun = true,
            WorkerReport::Saved(..)
            | WorkerReport::CheckpointDeleted(_)
            | WorkerReport::Printed(..)
            | WorkerReport::Fetched(..) => {}
        }
    }

    fn attempt_done(&mut self, worker: PeerId, Done { id, ending, .. }: &Done, tally: &mut Tally) {
        self.worker(worker).end_attempt(*id);
        match ending {
            Ending::Failed(error) if error.to_string() == "as planned" => {
                self.record(*id).causes.push(ErrorKind::Task)
            }
            Ending::NotRun(NotRun::InputUnreachable(_)) => {
                tally.note(Event::InputUnreachable);
                self.record(*id).was_refused = true;
                self.gives_cause(*id, ErrorKind::Io);
            }
            _ => {}
        }
    }

    fn attempt_stuck(&mut self, peer: PeerId, call: CallId, tally: &mut Tally) {
        tally.note(Event::CallStuck);
        let worker = self.worker(peer);
        worker.has_stuck_thread = true;
        let is_method = worker.mailbox.front() == Some(&call);
        worker.end_attempt(call);
        if is_method && let Some(actor) = self.actor_on(peer) {
            tally.note(Event::MethodStuck);
            actor.has_had_stuck_method = true;
            actor.lost_hosts += 1;
        }
    }

    /// Judges what the head has made of one event.
    pub(super) fn head_says(&mut self, output: &Output, head: &Head, tally: &mut Tally) {
        for (to, message) in &output.messages {
            match message {
                FromHead::Worker(order) if self.workers.contains_key(to) => {
                    self.ordered(*to, order, head, tally)
                }
                FromHead::Holder(HolderOrder::Adopt(values)) if self.workers.contains_key(to) => {
                    tally.add(Event::ResultMoved, values.len() as u64);
                }
                _ => {}
            }
        }
        for call in self.condemned.drain(..) {
            assert!(
                !head.is_unfinished(call),
                "{call:?} should have been cancelled"
            );
        }
        for (to, message) in &output.messages {
            if let FromHead::Settled(id, Settlement::Failed(error)) = message
                && self.owns(*to, *id)
                && !self.has_left(*to)
            {
                self.judge(*id, error, tally);
            }
        }
        self.open.retain(|&call| head.is_unfinished(call));
    }

    fn ordered(&mut self, to: PeerId, order: &WorkerOrder, head: &Head, tally: &mut Tally) {
        match order {
            WorkerOrder::Run(run) if matches!(run.kind, RunKind::Task(_)) => {
                self.task_sent(to, run.id, tally)
            }
            WorkerOrder::Run(run) => self.worker(to).mailbox.push_back(run.id),
            WorkerOrder::Abandon(call, _) if self.calls[call].actor().is_none() => {
                self.cut_short(*call, head)
            }
            WorkerOrder::Host(hosting) => {
                self.worker(to).actor = Some(hosting.actor);
                let actor = self.actor_on(to).expect("a known actor");
                actor.host = Some(to);
                actor.hostings += 1;
                let has_moved = actor.hostings > actor.lost_hosts + 1;
                tally.add(Event::ActorMoved, has_moved.into());
                tally.add(Event::ActorRestarted, (actor.lost_hosts > 0).into());
            }
            WorkerOrder::Unhost => {
                self.actor_on(to).expect("a host").host = None;
                let worker = self.worker(to);
                worker.actor = None;
                for call in std::mem::take(&mut worker.mailbox) {
                    worker.end_attempt(call);
                }
            }
            WorkerOrder::Drain => self.worker(to).is_leaving = true,
            WorkerOrder::Dismiss(_) => {
                let worker = self.worker(to);
                worker.is_leaving = true;
                worker.is_dismissed = true;
            }
            _ => {}
        }
    }

    fn task_sent(&mut self, to: PeerId, task: CallId, tally: &mut Tally) {
        let is_elsewhere = self
            .workers
            .values()
            .any(|worker| worker.tasks.contains_key(&task));
        assert!(!is_elsewhere, "{task:?} was sent to two workers at once");
        let record = &self.calls[&task];
        let worker = &self.workers[&to];
        let retries = record.call.options.retries;
        let charged = record.losses - record.excuses;
        let company = worker.count(TaskState::Active);
        assert!(
            retries > 0 && charged == 0 || company < worker.slots,
            "{task:?} was sent ahead"
        );
        assert!(
            charged == 0 || charged < retries || company == 0,
            "the last attempt at {task:?} has company"
        );
        tally.add(Event::TaskRetried, (record.losses > 0).into());
        self.worker(to).tasks.insert(task, TaskState::Active);
    }

    /// The head has given up on `peer`, which had `held`.
    pub(super) fn head_drops(
        &mut self,
        peer: PeerId,
        held: impl Iterator<Item = ObjectId>,
        tally: &mut Tally,
    ) {
        self.departed.push(peer);
        let Some(worker) = self.workers.remove(&peer) else {
            if let Some(job) = self.jobs.get_mut(&JobId::started_by(peer)) {
                job.has_ended = true;
            }
            return self.lost.extend(held);
        };
        self.has_seen_bad_setup |= !worker.is_set_up;
        if worker.is_dismissed {
            return;
        }
        self.lost
            .extend(held.filter(|id| !self.replicated.contains(id)));
        let has_suspect = worker.tasks.iter().any(|(_, &state)| !state.is_waiting());
        let most_excuses = u32::from(self.plan.head.limits.excused_deaths);
        for (&task, &state) in &worker.tasks {
            let record = self.record(task);
            let was_waiting = state.is_waiting();
            let has_retries = record.call.options.retries > 0;
            let must_be_excused =
                worker.has_overrun || was_waiting && has_suspect && record.losses < most_excuses;
            record.losses += 1;
            record.excuses += u32::from(has_retries && (worker.has_overrun || was_waiting));
            record.was_cut_short = true;
            let body = record.body();
            tally.add(
                Event::BystanderExcused,
                (has_retries && was_waiting && must_be_excused).into(),
            );
            tally.add(
                Event::BystanderOutOfExcuses,
                (was_waiting && has_suspect && !must_be_excused).into(),
            );
            *self.charges.entry(body).or_default() += u32::from(!(has_retries && must_be_excused));
            if self.open.contains(&task) {
                self.condemn_children(task);
            }
        }
        if let Some(actor) = worker.actor.and_then(|actor| self.actors.get_mut(&actor)) {
            actor.host = None;
            actor.lost_hosts += 1;
            actor.lost_hosts_in_a_row += u32::from(!worker.has_overrun);
            actor.most_lost_hosts_in_a_row = actor
                .most_lost_hosts_in_a_row
                .max(actor.lost_hosts_in_a_row);
        }
    }

    fn cut_short(&mut self, task: CallId, head: &Head) {
        assert!(
            !head.is_unfinished(task),
            "{task:?} was abandoned, and is still wanted"
        );
        self.record(task).was_cut_short = true;
        self.condemn_children(task);
    }

    fn condemn_children(&mut self, task: CallId) {
        let children = self.calls[&task]
            .children
            .iter()
            .filter_map(|result| self.makers.get(result));
        self.condemned
            .extend(children.filter(|child| self.calls[child].call.target.is_work()));
    }

    fn condemn(&mut self, call: CallId, head: &Head) {
        if self.calls[&call].call.target.is_work() && head.is_unfinished(call) {
            self.condemned.push(call);
        }
    }
}

impl WorkerRecord {
    fn count(&self, state: TaskState) -> usize {
        self.tasks.values().filter(|&&other| other == state).count()
    }

    fn waiting(&self) -> usize {
        self.count(TaskState::Waiting) + self.count(TaskState::Throttled)
    }

    fn set_state(&mut self, task: CallId, state: TaskState) {
        self.tasks.entry(task).and_modify(|old| *old = state);
    }

    fn begin_wait(&mut self, call: CallId, wait: &crate::protocol::Wait) {
        if !self.tasks.contains_key(&call) && self.mailbox.front() != Some(&call) {
            return;
        }
        self.set_state(
            call,
            if matches!(wait.until, Until::Room(_)) {
                TaskState::Throttled
            } else {
                TaskState::Waiting
            },
        );
        self.waiters_ever += 1;
        let waiter = self.waiters.entry(call).or_insert(Waiter {
            number: self.waiters_ever,
            watches: BTreeMap::new(),
        });
        waiter
            .watches
            .entry(wait.watch)
            .or_insert((wait.results.clone(), wait.until))
            .1 = wait.until;
    }

    fn end_attempt(&mut self, call: CallId) {
        self.tasks.remove(&call);
        self.waiters.remove(&call);
        self.mailbox.pop_front_if(|first| *first == call);
    }
}
