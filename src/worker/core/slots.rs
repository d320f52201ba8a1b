//! The calls that have started: who has a slot, who waits, and whose time is up.
//!
//! A task runs only in a slot. It gives that up to wait, and afterwards gets one before any new task.
//! That alone could hang, because the task in the slot may never end without the one that wants it.
//! So once the slots have *stalled* while a task waits, the worker steps in, in the least way that
//! lets the waiter go on:
//!
//! - A task that is blocked, perhaps on the waiter's lock, lends its slot.
//! - A task that polls `is_cancelled` takes turns with the waiter.
//! - A waiter that has left a wait early, perhaps to cancel the very task in the slot, runs in the
//!   worker's one spare slot. After a long stall so does any waiter, because the task in the slot may
//!   be polling for its lock.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Instruction, Instructions, Limits, StayId};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{CallId, ObjectId};
use crate::protocol::{Abandonment, Run, RunKind, Wait, WaitEnd, WorkerReport};

/// How often the running tasks are sampled, in each [`Limits::stall`].
const SAMPLES_PER_STALL: u32 = 4;
/// A task that is blocked on a pipe or a socket is most likely just slow, so it gets this many times
/// as long as one that is blocked on a lock.
const IO_PATIENCE: u32 = 20;
/// A call that polls for a week must not remember every result. Forgetting costs a repeated report.
const MAX_REMEMBERED_WANTS: usize = 1 << 16;

pub(super) struct Slots {
    count: usize,
    limits: Limits,
    calls: FxHashMap<CallId, Started>,
    /// How many calls are in each state.
    in_slot: usize,
    waiting: usize,
    lent: usize,
    is_spare_taken: bool,
    /// The tasks that want a slot back, oldest first.
    resuming: VecDeque<CallId>,
    /// When a slot last changed hands.
    changed_at: Duration,
    sampled_at: Duration,
}

struct Started {
    state: CallState,
    /// How many of its threads are waiting.
    waits: u32,
    is_cancelled: bool,
    deadline: Option<(Duration, OnDeadline)>,
    /// How many samples in a row have found it blocked.
    blocked_samples: u32,
    /// The results that the head knows it to poll for.
    wanted: FxHashSet<ObjectId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallState {
    InSlot,
    Waiting,
    Resuming(WaitEnd),
    /// It is blocked, and nothing will say when it goes on.
    Lent,
    InSpareSlot,
    /// A method needs no slot.
    OnActor(StayId),
}

/// What a task's thread has been doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// It has used the CPU, or waits for something that no task here can be holding up.
    Working,
    BlockedOnLock,
    BlockedOnIo,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OnDeadline {
    Overdue,
    Evict,
}

impl Started {
    fn evict_at(&mut self, time: Duration) {
        if !matches!(self.deadline, Some((_, OnDeadline::Evict))) {
            self.deadline = Some((time, OnDeadline::Evict));
        }
    }

    /// A task that is kept from a slot cannot return, so it is not evicted for that.
    fn next_deadline(&self) -> Option<Duration> {
        match (self.deadline?, self.state) {
            ((_, OnDeadline::Evict), CallState::Resuming(_)) => None,
            ((time, _), _) => Some(time),
        }
    }
}

impl Slots {
    pub(super) fn new(count: usize, limits: Limits) -> Self {
        Self {
            count,
            limits,
            calls: FxHashMap::default(),
            in_slot: 0,
            waiting: 0,
            lent: 0,
            is_spare_taken: false,
            resuming: VecDeque::new(),
            changed_at: Duration::ZERO,
            sampled_at: Duration::ZERO,
        }
    }

    pub(super) fn started(&self) -> usize {
        self.calls.len()
    }

    fn waiters(&self) -> usize {
        self.waiting + self.resuming.len()
    }

    /// A slot is lent only for as long as some task waits.
    #[inline]
    pub(super) fn free(&self) -> usize {
        let reclaimed = if self.waiters() == 0 { self.lent } else { 0 };
        self.count.saturating_sub(self.in_slot + reclaimed)
    }

    pub(super) fn is_cancelled(&self, id: CallId) -> bool {
        self.calls.get(&id).is_none_or(|call| call.is_cancelled)
    }

    pub(super) fn has_slot(&self, id: CallId) -> bool {
        self.calls
            .get(&id)
            .is_some_and(|call| call.state == CallState::InSlot)
    }

    pub(super) fn is_resuming(&self, id: CallId) -> bool {
        self.calls
            .get(&id)
            .is_some_and(|call| matches!(call.state, CallState::Resuming(_)))
    }

    #[inline]
    pub(super) fn start(&mut self, run: &Run, state: CallState, now: Duration) {
        let limit = run
            .options
            .timeout()
            .filter(|_| run.kind != RunKind::Replay);
        let deadline = limit.map(|limit| (now.saturating_add(limit), OnDeadline::Overdue));
        self.calls.insert(
            run.id,
            Started {
                state,
                waits: 0,
                is_cancelled: false,
                deadline,
                blocked_samples: 0,
                wanted: FxHashSet::default(),
            },
        );
        self.enter(run.id, state, now);
    }

    /// Returns the state that the call was in, unless it had been evicted.
    #[inline]
    pub(super) fn end(
        &mut self,
        id: CallId,
        now: Duration,
        instructions: &mut Instructions,
    ) -> Option<CallState> {
        let state = self.calls.remove(&id)?.state;
        self.leave(id, state, instructions);
        self.grant(now, instructions);
        Some(state)
    }

    /// Returns whether the task has given up a slot.
    pub(super) fn begin_wait(
        &mut self,
        id: CallId,
        wait: Wait,
        now: Duration,
        instructions: &mut Instructions,
    ) -> Result<bool> {
        let is_full = self.waiters() >= self.limits.waiters;
        let Some(call) = self.calls.get_mut(&id) else {
            self.want(id, wait.results, instructions);
            return Ok(false);
        };
        let state = call.state;
        if is_full
            && matches!(
                state,
                CallState::InSlot | CallState::Lent | CallState::InSpareSlot
            )
        {
            let most = self.limits.waiters;
            let text =
                format!("this task cannot wait: {most} already do on its worker; nest less deeply");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        call.waits += 1;
        instructions.report(WorkerReport::Waiting(id, wait));
        if !matches!(state, CallState::Waiting | CallState::OnActor(_)) {
            self.set_state(id, CallState::Waiting, now, instructions);
            self.grant(now, instructions);
        }
        Ok(state == CallState::InSlot)
    }

    /// Tells the head, once, that `id` needs `results`. An actor may keep the client of a call that
    /// has ended, so what such a call needs, the running method needs.
    pub(super) fn want(
        &mut self,
        id: CallId,
        mut results: Vec<ObjectId>,
        instructions: &mut Instructions,
    ) {
        let is_method = |call: &Started| matches!(call.state, CallState::OnActor(_));
        let caller = if self.calls.contains_key(&id) {
            self.calls.get_mut(&id).map(|call| (id, call))
        } else {
            self.calls
                .iter_mut()
                .find(|(_, call)| is_method(call))
                .map(|(&id, call)| (id, call))
        };
        let Some((id, call)) = caller else { return };
        if call.wanted.len() >= MAX_REMEMBERED_WANTS {
            call.wanted.clear();
        }
        results.retain(|&result| call.wanted.insert(result));
        if !results.is_empty() {
            instructions.report(WorkerReport::Wanted(id, results));
        }
    }

    pub(super) fn end_wait(
        &mut self,
        id: CallId,
        end: WaitEnd,
        now: Duration,
        instructions: &mut Instructions,
    ) {
        let Some(call) = self.calls.get_mut(&id) else {
            return;
        };
        call.waits -= 1;
        if call.waits == 0 && call.state == CallState::Waiting {
            self.set_state(id, CallState::Resuming(end), now, instructions);
            self.grant(now, instructions);
        }
    }

    /// Gives free slots to the tasks that want theirs back.
    #[inline]
    fn grant(&mut self, now: Duration, instructions: &mut Instructions) {
        while let Some(&id) = self.resuming.front()
            && self.free() > 0
        {
            self.resume(id, CallState::InSlot, now, instructions);
        }
    }

    fn resume(
        &mut self,
        id: CallId,
        state: CallState,
        now: Duration,
        instructions: &mut Instructions,
    ) {
        // The head must know this before the task can crash, or it would blame another.
        instructions.report(WorkerReport::Resumed(id));
        self.set_state(id, state, now, instructions);
        if let Some(Started {
            deadline: Some((time, OnDeadline::Evict)),
            ..
        }) = self.calls.get_mut(&id)
        {
            *time = now + self.limits.eviction_grace;
        }
    }

    fn set_state(
        &mut self,
        id: CallId,
        state: CallState,
        now: Duration,
        instructions: &mut Instructions,
    ) {
        let call = self.calls.get_mut(&id).expect("a started call");
        call.blocked_samples = 0;
        let before = std::mem::replace(&mut call.state, state);
        self.leave(id, before, instructions);
        self.enter(id, state, now);
    }

    #[inline]
    fn enter(&mut self, id: CallId, state: CallState, now: Duration) {
        match state {
            CallState::InSlot => {
                self.in_slot += 1;
                self.changed_at = now;
            }
            CallState::Waiting => self.waiting += 1,
            CallState::Resuming(_) => self.resuming.push_back(id),
            CallState::Lent => self.lent += 1,
            CallState::InSpareSlot => self.is_spare_taken = true,
            CallState::OnActor(_) => {}
        }
    }

    #[inline]
    fn leave(&mut self, id: CallId, state: CallState, instructions: &mut Instructions) {
        match state {
            CallState::InSlot => self.in_slot -= 1,
            CallState::Waiting => self.waiting -= 1,
            CallState::Resuming(_) => {
                self.resuming.retain(|&other| other != id);
                instructions.push(Instruction::Resume(id));
            }
            CallState::Lent => self.lent -= 1,
            CallState::InSpareSlot => self.is_spare_taken = false,
            CallState::OnActor(_) => {}
        }
    }

    fn has_stalled(&self, now: Duration) -> bool {
        now >= self.changed_at + self.limits.stall
    }

    /// `id` can pause here, and does if a task has long wanted its slot back.
    pub(super) fn offer(
        &mut self,
        id: CallId,
        now: impl FnOnce() -> Duration,
        instructions: &mut Instructions,
    ) {
        let can_yield = |call: &Started| call.state == CallState::InSlot && !call.is_cancelled;
        if self.resuming.is_empty() || !self.calls.get(&id).is_some_and(can_yield) {
            return;
        }
        let now = now();
        if self.has_stalled(now) {
            self.set_state(
                id,
                CallState::Resuming(WaitEnd::Complete),
                now,
                instructions,
            );
            self.grant(now, instructions);
        }
    }

    fn next_sample(&self) -> Option<Duration> {
        (self.waiters() > 0).then(|| self.sampled_at + self.limits.stall / SAMPLES_PER_STALL)
    }

    /// Samples the running tasks, if that is due. Returns whether a slot was lent.
    pub(super) fn relieve_stall(
        &mut self,
        now: Duration,
        mut observe: impl FnMut(CallId) -> Activity,
        instructions: &mut Instructions,
    ) -> bool {
        if self.next_sample().is_none_or(|due| now < due) {
            return false;
        }
        self.sampled_at = now;
        // Even if a slot is free, for the head may be keeping the worker until no task is active.
        let mut blocked = None;
        for (&id, call) in self
            .calls
            .iter_mut()
            .filter(|(_, call)| matches!(call.state, CallState::InSlot | CallState::InSpareSlot))
        {
            let activity = observe(id);
            call.blocked_samples = if activity == Activity::Working {
                0
            } else {
                call.blocked_samples + 1
            };
            let patience = if activity == Activity::BlockedOnIo {
                IO_PATIENCE
            } else {
                1
            };
            if call.blocked_samples >= SAMPLES_PER_STALL * patience {
                blocked = blocked.max(Some(id));
            }
        }
        if let Some(id) = blocked {
            instructions.report(WorkerReport::Blocked(id));
            self.set_state(id, CallState::Lent, now, instructions);
            self.grant(now, instructions);
        } else if self.has_stalled(now) && !self.is_spare_taken {
            let has_stalled_long = now >= self.changed_at + self.limits.stall * IO_PATIENCE;
            let may_go_on = |id: &&CallId| {
                has_stalled_long || self.calls[id].state == CallState::Resuming(WaitEnd::Early)
            };
            if let Some(&id) = self.resuming.iter().find(may_go_on) {
                self.resume(id, CallState::InSpareSlot, now, instructions);
            }
        }
        blocked.is_some()
    }

    /// Returns whether the call has started.
    pub(super) fn abandon(&mut self, id: CallId, how: Abandonment, now: Duration) -> bool {
        let Some(call) = self.calls.get_mut(&id) else {
            return false;
        };
        // A method's effect on the state must not depend on who wants its result.
        if !matches!(call.state, CallState::OnActor(_)) {
            call.is_cancelled = true;
            if how == Abandonment::Evict {
                call.evict_at(now + self.limits.eviction_grace);
            }
        }
        true
    }

    pub(super) fn evict_methods(&mut self, now: Duration) {
        for call in self
            .calls
            .values_mut()
            .filter(|call| matches!(call.state, CallState::OnActor(_)))
        {
            call.evict_at(now + self.limits.eviction_grace);
        }
    }

    /// Reports the calls that are overdue, and gives up on those that are stuck. Returns their states.
    pub(super) fn enforce_deadlines(
        &mut self,
        now: Duration,
        instructions: &mut Instructions,
    ) -> Vec<CallState> {
        let is_due = |call: &Started| call.next_deadline().is_some_and(|time| time <= now);
        let mut due: Vec<_> = self
            .calls
            .iter()
            .filter(|(_, call)| is_due(call))
            .map(|(&id, _)| id)
            .collect();
        due.sort_unstable();
        let mut evicted = Vec::new();
        for id in due {
            let call = self.calls.get_mut(&id).expect("just listed");
            if let Some((_, OnDeadline::Overdue)) = call.deadline {
                call.is_cancelled |= !matches!(call.state, CallState::OnActor(_));
                call.evict_at(now + self.limits.eviction_grace);
                instructions.report(WorkerReport::Overdue(id));
            } else {
                instructions.report(WorkerReport::Stuck(id));
                evicted.extend(self.end(id, now, instructions));
            }
        }
        evicted
    }

    pub(super) fn next_due(&self) -> Option<Duration> {
        self.calls
            .values()
            .filter_map(Started::next_deadline)
            .chain(self.next_sample())
            .min()
    }
}
