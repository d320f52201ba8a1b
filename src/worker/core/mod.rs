//! A worker's decisions: which task starts, who has a slot, and what the head is told.
//!
//! [`Core`] has no thread, no socket and no clock. It is told what has happened, and leaves
//! [`Instruction`]s. The rest of `worker` carries those out with real threads, and the simulation
//! with scripts.

mod mailbox;
mod queue;
mod slots;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashSet;

use self::mailbox::Mailbox;
pub(crate) use self::mailbox::{Next, StayId, Step};
use self::queue::Queue;
pub(crate) use self::queue::Task;
pub(crate) use self::slots::Activity;
use self::slots::{CallState, Slots};
use crate::error::{Error, Result};
use crate::id::{CallId, ObjectId, SnapshotId};
use crate::protocol::{
    Abandonment, Dismissal, Done, Ending, Hosting, NotRun, Run, RunKind, Timing, Value, Wait,
    WaitEnd, WorkerOrder, WorkerReport,
};

/// A worker's limits. They are settings so that the simulation can make them small enough to reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Each holds a thread.
    pub(crate) waiters: usize,
    /// How long a call that is to be evicted may take to return by itself.
    pub(crate) eviction_grace: Duration,
    /// How long the slots may stand still while a task waits, before the worker steps in.
    pub(crate) stall: Duration,
    pub(crate) drain: Duration,
}

impl Limits {
    pub(crate) fn new(drain: Duration) -> Self {
        Self {
            waiters: 1024,
            eviction_grace: Duration::from_millis(1500),
            stall: Duration::from_secs(1),
            drain,
        }
    }
}

#[derive(Debug)]
pub(crate) enum Instruction {
    Report(WorkerReport),
    /// Get these inputs while other tasks run, and then call [`Core::fetched`].
    Fetch(CallId, Vec<(ObjectId, Value)>),
    /// This call no longer [lacks a slot](Core::lacks_slot).
    Resume(CallId),
    /// Start a thread for an actor, which then asks for [its steps](Core::next_step).
    Host(StayId, Box<Hosting>),
    DeleteCheckpoint(SnapshotId),
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Dismissed(Dismissal),
    /// The drain has run out of time. The head must still be told.
    Overrun,
}

/// `F` is what a fetch gives.
pub(crate) struct Core<F> {
    limits: Limits,
    queue: Queue<F>,
    slots: Slots,
    mailbox: Mailbox,
    /// Inputs that have come ahead of their call.
    early_inputs: Vec<(ObjectId, Value)>,
    /// Calls that must not start. They are weeded out together, so that many cost one pass.
    abandoned: FxHashSet<CallId>,
    drain_deadline: Option<Duration>,
    instructions: Instructions,
}

#[derive(Default)]
struct Instructions(VecDeque<Instruction>);

impl Instructions {
    fn push(&mut self, instruction: Instruction) {
        self.0.push_back(instruction);
    }

    fn report(&mut self, report: WorkerReport) {
        self.push(Instruction::Report(report));
    }

    fn give_back(&mut self, tasks: Vec<CallId>) {
        if !tasks.is_empty() {
            self.report(WorkerReport::Returned(tasks));
        }
    }

    fn not_run(&mut self, id: CallId, why: NotRun) {
        self.report(WorkerReport::Done(Done {
            id,
            ending: Ending::NotRun(why),
            timing: Timing::default(),
        }));
    }
}

impl<F> Core<F> {
    pub(crate) fn new(slots: usize, limits: Limits) -> Self {
        Self {
            limits,
            queue: Queue::default(),
            slots: Slots::new(slots, limits),
            mailbox: Mailbox::default(),
            early_inputs: Vec::new(),
            abandoned: FxHashSet::default(),
            drain_deadline: None,
            instructions: Instructions::default(),
        }
    }

    #[inline]
    pub(crate) fn next_instruction(&mut self) -> Option<Instruction> {
        self.instructions.0.pop_front()
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.drain_deadline.is_some()
    }

    pub(crate) fn is_hosting(&self) -> bool {
        self.mailbox.is_open()
    }

    /// How many calls have not ended, apart from those in the actor's mailbox.
    pub(crate) fn unfinished(&self) -> usize {
        self.queue.len() + self.slots.started()
    }

    pub(crate) fn free_slots(&self) -> usize {
        self.slots.free()
    }

    pub(crate) fn is_fetching(&self, task: CallId) -> bool {
        self.queue.is_fetching(task)
    }

    /// A call that has ended counts as cancelled, for the sake of threads that it left behind.
    pub(crate) fn is_cancelled(&self, call: CallId) -> bool {
        self.slots.is_cancelled(call)
    }

    pub(crate) fn has_slot(&self, call: CallId) -> bool {
        self.slots.has_slot(call)
    }

    /// Whether `call` must not go on yet. [`Instruction::Resume`] says when it may.
    pub(crate) fn lacks_slot(&self, call: CallId) -> bool {
        self.slots.is_resuming(call)
    }

    /// `is_at_hand` says whether this process has an object, and need not fetch it.
    #[inline]
    pub(crate) fn obey(
        &mut self,
        order: WorkerOrder,
        now: Duration,
        is_at_hand: impl Fn(ObjectId) -> bool,
    ) {
        match order {
            WorkerOrder::Run(mut run) => {
                if !self.early_inputs.is_empty() {
                    run.inputs
                        .splice(..0, std::mem::take(&mut self.early_inputs));
                }
                match run.kind {
                    RunKind::Task(_) => self.accept(run, is_at_hand),
                    RunKind::Actor | RunKind::Replay => self.mailbox.push(Step::Call(run)),
                }
            }
            WorkerOrder::Inputs(inputs) => self.early_inputs.extend(inputs),
            WorkerOrder::Recall(count) => {
                // A free slot is about to start its task anyway.
                let spare = self.queue.len().saturating_sub(self.slots.free());
                let tasks = self.queue.take_back(spare.min(count as usize));
                self.instructions.report(WorkerReport::Recalled(tasks));
            }
            WorkerOrder::Abandon(call, how) => self.abandon(call, how, now),
            WorkerOrder::Host(hosting) => self
                .instructions
                .push(Instruction::Host(self.mailbox.open(), hosting)),
            WorkerOrder::Save(save) => self.mailbox.push(Step::Save(save)),
            WorkerOrder::Unhost => self.unhost(now),
            WorkerOrder::DeleteCheckpoint(checkpoint) => self
                .instructions
                .push(Instruction::DeleteCheckpoint(checkpoint)),
            WorkerOrder::Drain => self.begin_drain(now),
            WorkerOrder::Dismiss(reason) => self
                .instructions
                .push(Instruction::Exit(Exit::Dismissed(reason))),
        }
    }

    #[inline]
    fn accept(&mut self, mut run: Run, is_at_hand: impl Fn(ObjectId) -> bool) {
        // The head sends a task without retries only to a free slot, so that it is not blamed for
        // another's crash. A task that has waited may have taken that slot since.
        let is_misplaced = run.options.retries == 0 && self.queue.len() >= self.slots.free();
        if self.is_draining() || is_misplaced {
            self.instructions.give_back(vec![run.id]);
        } else if run
            .inputs
            .iter()
            .all(|(id, value)| value.stored().is_none() || is_at_hand(*id))
        {
            self.queue.push(Task { run, fetched: None });
        } else {
            self.instructions
                .push(Instruction::Fetch(run.id, std::mem::take(&mut run.inputs)));
            self.queue.push_fetching(run);
        }
    }

    pub(crate) fn fetched(&mut self, task: CallId, inputs: Result<F, Error>) {
        let Some(run) = self.queue.take_fetching(task) else {
            return;
        };
        match inputs {
            Ok(inputs) => self.queue.push(Task {
                run,
                fetched: Some(inputs),
            }),
            Err(cause) => self
                .instructions
                .not_run(task, NotRun::for_want_of_input(cause)),
        }
    }

    fn abandon(&mut self, call: CallId, how: Abandonment, now: Duration) {
        if !self.slots.abandon(call, how, now) {
            self.abandoned.insert(call);
        }
    }

    #[inline]
    fn weed_out_abandoned(&mut self) {
        if !self.abandoned.is_empty() {
            let abandoned = std::mem::take(&mut self.abandoned);
            self.instructions
                .give_back(self.queue.take_those(&abandoned));
            self.mailbox.skip(&abandoned);
        }
    }

    /// The next task that can start. It has a slot from now on.
    #[inline]
    pub(crate) fn next_task(&mut self, now: Duration) -> Option<Task<F>> {
        self.weed_out_abandoned();
        if self.slots.free() == 0 {
            return None;
        }
        let task = self.queue.pop()?;
        self.slots.start(&task.run, CallState::InSlot, now);
        Some(task)
    }

    /// Whether [`next_step`](Self::next_step) would give anything.
    pub(crate) fn has_step(&self, stay: StayId) -> bool {
        self.mailbox.has_step(stay)
    }

    pub(crate) fn has_ended(&self, stay: StayId) -> bool {
        !self.mailbox.is_open_for(stay)
    }

    /// What the thread of `stay` does next. A call counts as started from now on.
    #[inline]
    pub(crate) fn next_step(&mut self, stay: StayId, now: Duration) -> Option<Next> {
        self.weed_out_abandoned();
        let next = self.mailbox.pop(stay, &mut self.instructions)?;
        if let Next::Step(Step::Call(run)) = &next {
            self.slots.start(run, CallState::OnActor(stay), now);
        }
        Some(next)
    }

    /// The actor, if there is one, starts nothing more. A method that is still running has no more
    /// claim on this process.
    pub(crate) fn unhost(&mut self, now: Duration) {
        self.mailbox.close();
        self.slots.evict_methods(now);
    }

    /// A call has returned. Returns whether to report that, which it is not if it was evicted.
    #[inline]
    pub(crate) fn finish(&mut self, call: CallId, now: Duration) -> bool {
        self.slots.end(call, now, &mut self.instructions).is_some()
    }

    /// One of `call`'s threads waits. [`end_wait`](Self::end_wait) must follow, unless this fails.
    pub(crate) fn begin_wait(&mut self, call: CallId, wait: Wait, now: Duration) -> Result<()> {
        if self
            .slots
            .begin_wait(call, wait, now, &mut self.instructions)?
        {
            self.give_back_all();
        }
        Ok(())
    }

    /// `call` needs `results`, but does not wait for them.
    pub(crate) fn want(&mut self, call: CallId, results: Vec<ObjectId>) {
        self.slots.want(call, results, &mut self.instructions);
    }

    pub(crate) fn end_wait(&mut self, call: CallId, end: WaitEnd, now: Duration) {
        self.slots.end_wait(call, end, now, &mut self.instructions);
    }

    /// `call` is at a point where it can pause. It may [lack a slot](Self::lacks_slot) afterwards.
    pub(crate) fn offer_slot(&mut self, call: CallId, now: impl FnOnce() -> Duration) {
        self.slots.offer(call, now, &mut self.instructions);
    }

    /// What waiting tasks need must come before what was sent ahead, and only the head knows which
    /// is which.
    fn give_back_all(&mut self) {
        self.instructions
            .give_back(self.queue.take_back(usize::MAX));
    }

    pub(crate) fn begin_drain(&mut self, now: Duration) {
        self.begin_drain_until(now + self.limits.drain);
    }

    pub(crate) fn begin_drain_until(&mut self, deadline: Duration) {
        if !self.is_draining() {
            self.drain_deadline = Some(deadline);
            self.instructions.report(WorkerReport::Draining);
            self.give_back_all();
        }
    }

    /// Does what is due, and says when more will be. `observe` says what a task's thread has been
    /// doing since it was last asked.
    pub(crate) fn tick(
        &mut self,
        now: Duration,
        observe: impl FnMut(CallId) -> Activity,
    ) -> Option<Duration> {
        self.weed_out_abandoned();
        for state in self.slots.enforce_deadlines(now, &mut self.instructions) {
            // The actor's state is with the stuck thread. The head will restore it elsewhere.
            if matches!(state, CallState::OnActor(stay) if self.mailbox.is_open_for(stay)) {
                self.mailbox.close();
            }
        }
        if self
            .slots
            .relieve_stall(now, observe, &mut self.instructions)
        {
            self.give_back_all();
        }
        if self.drain_deadline.is_some_and(|deadline| deadline <= now) {
            self.instructions.push(Instruction::Exit(Exit::Overrun));
        }
        [self.slots.next_due(), self.drain_deadline]
            .into_iter()
            .flatten()
            .min()
    }
}
