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
//!   worker's one spare slot.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Instruction, Instructions, Limits, StayId};
use crate::error::{Error, ErrorKind, Result};
use crate::id::CallId;
use crate::protocol::{Abandonment, Run, RunKind, Wait, WaitEnd, WorkerReport};

/// How often stalled slots are looked at, in each [`Limits::stall`].
const LOOKS_PER_STALL: u32 = 4;
/// A task that is blocked on a pipe or a socket is most likely just slow, so it gets this many times
/// as long as one that is blocked on a lock.
const IO_PATIENCE: u32 = 20;

pub(super) struct Slots {
    count: usize,
    limits: Limits,
    calls: FxHashMap<CallId, Started>,
    /// How many calls have each kind of seat.
    in_slot: usize,
    waiting: usize,
    lent: usize,
    is_spare_taken: bool,
    /// The tasks that want a slot back, oldest first.
    resuming: VecDeque<CallId>,
    /// When a slot last changed hands.
    changed_at: Duration,
    looked_at: Duration,
}

struct Started {
    seat: Seat,
    /// How many of its threads are waiting.
    waits: u32,
    is_cancelled: bool,
    alarm: Option<(Duration, Alarm)>,
    /// At how many looks in a row it was blocked.
    blocked_looks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    Slot,
    Waiting,
    Resuming(WaitEnd),
    /// It is blocked, and nothing will say when it goes on.
    Lent,
    Spare,
    /// A method needs no slot.
    Actor(StayId),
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
enum Alarm {
    Overdue,
    Evict,
}

impl Started {
    fn evict_at(&mut self, time: Duration) {
        if !matches!(self.alarm, Some((_, Alarm::Evict))) {
            self.alarm = Some((time, Alarm::Evict));
        }
    }

    /// A task that is kept from a slot cannot return, so it is not evicted for that.
    fn alarm_time(&self) -> Option<Duration> {
        match (self.alarm?, self.seat) {
            ((_, Alarm::Evict), Seat::Resuming(_)) => None,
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
            looked_at: Duration::ZERO,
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
            .is_some_and(|call| call.seat == Seat::Slot)
    }

    pub(super) fn is_resuming(&self, id: CallId) -> bool {
        self.calls
            .get(&id)
            .is_some_and(|call| matches!(call.seat, Seat::Resuming(_)))
    }

    #[inline]
    pub(super) fn start(&mut self, run: &Run, seat: Seat, now: Duration) {
        let limit = run
            .options
            .timeout()
            .filter(|_| run.kind != RunKind::Replay);
        let alarm = limit.map(|limit| (now.saturating_add(limit), Alarm::Overdue));
        self.calls.insert(
            run.id,
            Started {
                seat,
                waits: 0,
                is_cancelled: false,
                alarm,
                blocked_looks: 0,
            },
        );
        self.take_seat(run.id, seat, now);
    }

    /// Returns the seat that the call had, unless it had been evicted.
    #[inline]
    pub(super) fn end(
        &mut self,
        id: CallId,
        now: Duration,
        instructions: &mut Instructions,
    ) -> Option<Seat> {
        let seat = self.calls.remove(&id)?.seat;
        self.leave_seat(id, seat, instructions);
        self.grant(now, instructions);
        Some(seat)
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
            return Ok(false);
        };
        let seat = call.seat;
        if is_full && matches!(seat, Seat::Slot | Seat::Lent | Seat::Spare) {
            let most = self.limits.waiters;
            let text =
                format!("this task cannot wait: {most} already do on its worker; nest less deeply");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        call.waits += 1;
        instructions.report(WorkerReport::Waiting(id, wait));
        if !matches!(seat, Seat::Waiting | Seat::Actor(_)) {
            self.reseat(id, Seat::Waiting, now, instructions);
            self.grant(now, instructions);
        }
        Ok(seat == Seat::Slot)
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
        if call.waits == 0 && call.seat == Seat::Waiting {
            self.reseat(id, Seat::Resuming(end), now, instructions);
            self.grant(now, instructions);
        }
    }

    /// Gives free slots to the tasks that want theirs back.
    #[inline]
    fn grant(&mut self, now: Duration, instructions: &mut Instructions) {
        while let Some(&id) = self.resuming.front()
            && self.free() > 0
        {
            self.resume(id, Seat::Slot, now, instructions);
        }
    }

    fn resume(&mut self, id: CallId, seat: Seat, now: Duration, instructions: &mut Instructions) {
        // The head must know this before the task can crash, or it would blame another.
        instructions.report(WorkerReport::Resumed(id));
        self.reseat(id, seat, now, instructions);
        if let Some(Started {
            alarm: Some((time, Alarm::Evict)),
            ..
        }) = self.calls.get_mut(&id)
        {
            *time = now + self.limits.eviction_grace;
        }
    }

    fn reseat(&mut self, id: CallId, seat: Seat, now: Duration, instructions: &mut Instructions) {
        let call = self.calls.get_mut(&id).expect("a started call");
        call.blocked_looks = 0;
        let before = std::mem::replace(&mut call.seat, seat);
        self.leave_seat(id, before, instructions);
        self.take_seat(id, seat, now);
    }

    #[inline]
    fn take_seat(&mut self, id: CallId, seat: Seat, now: Duration) {
        match seat {
            Seat::Slot => {
                self.in_slot += 1;
                self.changed_at = now;
            }
            Seat::Waiting => self.waiting += 1,
            Seat::Resuming(_) => self.resuming.push_back(id),
            Seat::Lent => self.lent += 1,
            Seat::Spare => self.is_spare_taken = true,
            Seat::Actor(_) => {}
        }
    }

    #[inline]
    fn leave_seat(&mut self, id: CallId, seat: Seat, instructions: &mut Instructions) {
        match seat {
            Seat::Slot => self.in_slot -= 1,
            Seat::Waiting => self.waiting -= 1,
            Seat::Resuming(_) => {
                self.resuming.retain(|&other| other != id);
                instructions.push(Instruction::Resume(id));
            }
            Seat::Lent => self.lent -= 1,
            Seat::Spare => self.is_spare_taken = false,
            Seat::Actor(_) => {}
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
        let can_yield = |call: &Started| call.seat == Seat::Slot && !call.is_cancelled;
        if self.resuming.is_empty() || !self.calls.get(&id).is_some_and(can_yield) {
            return;
        }
        let now = now();
        if self.has_stalled(now) {
            self.reseat(id, Seat::Resuming(WaitEnd::Complete), now, instructions);
            self.grant(now, instructions);
        }
    }

    fn next_look(&self) -> Option<Duration> {
        (self.waiters() > 0).then(|| self.looked_at + self.limits.stall / LOOKS_PER_STALL)
    }

    /// Looks at the slots, if that is due. Returns whether one was lent.
    pub(super) fn relieve_stall(
        &mut self,
        now: Duration,
        mut observe: impl FnMut(CallId) -> Activity,
        instructions: &mut Instructions,
    ) -> bool {
        if self.next_look().is_none_or(|due| now < due) {
            return false;
        }
        self.looked_at = now;
        // Even if a slot is free, for the head may be keeping the worker until no task is active.
        let mut blocked = None;
        for (&id, call) in self
            .calls
            .iter_mut()
            .filter(|(_, call)| matches!(call.seat, Seat::Slot | Seat::Spare))
        {
            let activity = observe(id);
            call.blocked_looks = if activity == Activity::Working {
                0
            } else {
                call.blocked_looks + 1
            };
            let patience = if activity == Activity::BlockedOnIo {
                IO_PATIENCE
            } else {
                1
            };
            if call.blocked_looks >= LOOKS_PER_STALL * patience {
                blocked = blocked.max(Some(id));
            }
        }
        if let Some(id) = blocked {
            instructions.report(WorkerReport::Blocked(id));
            self.reseat(id, Seat::Lent, now, instructions);
            self.grant(now, instructions);
        } else if self.has_stalled(now) && !self.is_spare_taken {
            let left_early = |id: &&CallId| self.calls[id].seat == Seat::Resuming(WaitEnd::Early);
            if let Some(&id) = self.resuming.iter().find(left_early) {
                self.resume(id, Seat::Spare, now, instructions);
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
        if !matches!(call.seat, Seat::Actor(_)) {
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
            .filter(|call| matches!(call.seat, Seat::Actor(_)))
        {
            call.evict_at(now + self.limits.eviction_grace);
        }
    }

    /// Reports the calls that are overdue, and gives up on those that are stuck. Returns their seats.
    pub(super) fn ring_alarms(
        &mut self,
        now: Duration,
        instructions: &mut Instructions,
    ) -> Vec<Seat> {
        let is_due = |call: &Started| call.alarm_time().is_some_and(|time| time <= now);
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
            if let Some((_, Alarm::Overdue)) = call.alarm {
                call.is_cancelled |= !matches!(call.seat, Seat::Actor(_));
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
            .filter_map(Started::alarm_time)
            .chain(self.next_look())
            .min()
    }
}
