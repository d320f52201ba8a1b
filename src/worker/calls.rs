//! Calls that have started: their waits, their time limits and their cancellation.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::Worker;
use super::cpu_clock::CpuClock;
use super::pool::{Pool, State};
use crate::error::{Error, ErrorKind, Result};
use crate::id::Id;
use crate::protocol::{Run, RunKind, ToHead, WorkerReport};

/// Each holds a thread.
const MAX_WAITERS: usize = 1024;
/// How long a call that nobody wants may keep its slot, where it is to be evicted.
const EVICTION_GRACE: Duration = Duration::from_millis(1500);
/// How long a task that has waited queues for a slot before it runs without one. The task in the
/// slot may be blocked on a lock that this one holds.
const RESUME_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Call {
    seat: Seat,
    /// How many of its threads are waiting.
    waits: u32,
    is_cancelled: bool,
    alarm: Option<(Instant, Alarm)>,
    clock: CpuClock,
    /// What that showed when the call was last asked to make way.
    cpu_time: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seat {
    Slot,
    /// A task that has given up its slot.
    Aside,
    Actor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Alarm {
    Overdue,
    Evict,
}

impl Call {
    fn evict_soon(&mut self) {
        if !matches!(self.alarm, Some((_, Alarm::Evict))) {
            self.alarm = Some((Instant::now() + EVICTION_GRACE, Alarm::Evict));
        }
    }
}

impl Pool {
    /// A call that has ended counts as cancelled, for the sake of threads that it left behind.
    pub(super) fn is_cancelled(&self, call: Id) -> bool {
        self.state()
            .calls
            .get(&call)
            .is_none_or(|call| call.is_cancelled)
    }
}

impl Worker {
    #[inline]
    pub(super) fn begin_call(&self, state: &mut State, run: &Run, seat: Seat) {
        let limit = run
            .options
            .timeout()
            .filter(|_| run.kind != RunKind::Replay);
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        if deadline.is_some() {
            self.session.uplink.nudge();
        }
        let alarm = deadline.map(|deadline| (deadline, Alarm::Overdue));
        let (clock, cpu_time) = (CpuClock::of_this_thread(), None);
        let call = Call {
            seat,
            waits: 0,
            is_cancelled: false,
            alarm,
            clock,
            cpu_time,
        };
        state.calls.insert(run.id, call);
    }

    /// Frees a call's seat. Returns whether it still had one, which an evicted call has not.
    #[inline]
    pub(super) fn end_call(&self, state: &mut State, id: Id) -> bool {
        let Some(call) = state.calls.remove(&id) else {
            return false;
        };
        match call.seat {
            Seat::Slot => self.free_slot(state),
            Seat::Aside => state.waiting -= 1,
            Seat::Actor => {}
        }
        true
    }

    #[inline]
    fn free_slot(&self, state: &mut State) {
        state.busy_slots -= 1;
        if state.resuming > 0 {
            self.pool.changed.notify_all();
        }
    }

    pub(super) fn give_up_slot(self: &Arc<Self>, id: Id, on: Option<Id>) -> Result<()> {
        let mut guard = self.pool.state();
        let state = &mut *guard;
        let Some(call) = state.calls.get_mut(&id) else {
            return Ok(());
        };
        if call.seat == Seat::Slot {
            let refuse =
                |why| Error::new(ErrorKind::Limit, format!("this task cannot wait: {why}"));
            if state.waiting == MAX_WAITERS {
                return Err(refuse(format!(
                    "{MAX_WAITERS} already do on its worker; nest less deeply"
                )));
            }
            state.busy_slots -= 1;
            let staffed = self.staff(state);
            state.busy_slots += 1;
            staffed.map_err(|cause| refuse(format!("no thread can take its slot: {cause}")))?;
            self.free_slot(state);
            state.waiting += 1;
            // What it waits for must come before what was sent ahead.
            let unstarted = self.pool.take_unstarted(state, usize::MAX);
            if !unstarted.is_empty() {
                self.session
                    .uplink
                    .send_soon(&ToHead::Worker(WorkerReport::Returned(unstarted)));
            }
        }
        let call = state.calls.get_mut(&id).expect("seen above");
        if call.seat == Seat::Slot {
            call.seat = Seat::Aside;
        }
        call.waits += 1;
        // With several threads waiting, no one result decides whether the call goes on.
        let on = on.filter(|_| call.waits == 1);
        self.session
            .uplink
            .send_soon(&ToHead::Worker(WorkerReport::Waiting { call: id, on }));
        Ok(())
    }

    /// A task that is blocked counts as waiting from now on, for nothing will say when it goes on.
    pub(super) fn make_way(self: &Arc<Self>, id: Id) {
        let is_blocked = self.pool.state().calls.get_mut(&id).is_some_and(|call| {
            let before = std::mem::replace(&mut call.cpu_time, call.clock.read());
            call.seat == Seat::Slot && before == call.cpu_time
        });
        if is_blocked {
            // Past the limit on waiters it keeps its slot.
            let _ = self.give_up_slot(id, None);
        }
    }

    pub(super) fn retake_slot(&self, id: Id) {
        let mut state = self.pool.state();
        let Some(call) = state.calls.get_mut(&id) else {
            return;
        };
        call.waits -= 1;
        if call.waits > 0 {
            return;
        }
        self.session
            .uplink
            .send_soon(&ToHead::Worker(WorkerReport::Resumed(id)));
        if call.seat == Seat::Actor {
            return;
        }
        state.resuming += 1;
        let is_full = |state: &mut State| state.busy_slots >= self.pool.slots;
        let waited = self
            .pool
            .changed
            .wait_timeout_while(state, RESUME_PATIENCE, is_full);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.resuming -= 1;
        if let Some(call) = state
            .calls
            .get_mut(&id)
            .filter(|call| call.seat == Seat::Aside && call.waits == 0)
        {
            call.seat = Seat::Slot;
            (state.busy_slots, state.waiting) = (state.busy_slots + 1, state.waiting - 1);
        }
        self.wake_one(&mut state);
    }

    pub(super) fn abandon(&self, id: Id, evict: bool) {
        let mut state = self.pool.state();
        match state.calls.get_mut(&id) {
            None => drop(state.abandoned.insert(id)),
            // A method's effect on the state must not depend on who wants its result.
            Some(Call {
                seat: Seat::Actor, ..
            }) => {}
            Some(call) => {
                call.is_cancelled = true;
                if evict {
                    call.evict_soon();
                }
            }
        }
        self.session.uplink.nudge();
    }

    /// The actor has ended, so a method that is still running has no more claim on this process.
    pub(super) fn evict_actor_call(&self) {
        let mut state = self.pool.state();
        state
            .calls
            .values_mut()
            .filter(|call| call.seat == Seat::Actor)
            .for_each(Call::evict_soon);
        self.session.uplink.nudge();
    }

    /// Reports the calls that are overdue and gives up on those that are stuck. Returns when the
    /// next alarm is due.
    pub(super) fn ring_alarms(self: &Arc<Self>, now: Instant) -> Option<Instant> {
        let mut state = self.pool.state();
        let mut stuck = Vec::new();
        for (&id, call) in &mut state.calls {
            match call.alarm.take_if(|(due, _)| *due <= now) {
                Some((_, Alarm::Overdue)) => {
                    self.session.uplink.send(WorkerReport::Overdue(id));
                    if call.seat != Seat::Actor {
                        call.is_cancelled = true;
                        call.evict_soon();
                    }
                }
                Some((_, Alarm::Evict)) => stuck.push(id),
                None => {}
            }
        }
        for id in stuck {
            self.end_call(&mut state, id);
            // Without a thread the slot stays empty, until this worker is replaced.
            let _ = self.staff(&mut state);
            self.wake_one(&mut state);
            self.session.uplink.send(WorkerReport::Stuck(id));
        }
        state
            .calls
            .values()
            .filter_map(|call| Some(call.alarm?.0))
            .min()
    }
}
