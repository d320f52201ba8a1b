//! A worker: it runs tasks on a fixed pool of threads, or hosts one actor.
//!
//! [`core`] makes every decision. The rest gives it threads, a clock and the link to the head. The
//! core and the pool share one lock, under which reports are also queued, so the head hears of
//! things in the order that they happened.

mod activity;
mod actor;
pub(crate) mod core;
mod descendants;
mod execute;
mod keeper;
mod life;
mod metrics;
mod panics;
mod pool;
mod relay;
mod start;
mod surroundings;

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use self::core::{Core, Exit, Instruction, StayId};
use self::execute::Inputs;
use self::pool::Pool;
use self::relay::Relay;
pub(crate) use self::start::{is_this_process, serve_cluster, serve_local};
pub(crate) use self::surroundings::CoreShare;
use self::surroundings::{Surroundings, stack_bytes};
use crate::checkpoint::Checkpoints;
use crate::client::{Home, IdSource, Session};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{CallId, ObjectId};
use crate::metrics::Histogram;
use crate::net::uplink::Waker;
use crate::protocol::{Timing, Wait, WaitEnd, WorkerOrder, WorkerReport};
use crate::registry::Decoded;
use crate::util::lock;

struct Worker {
    session: Arc<Session>,
    ids: Arc<IdSource>,
    clock: Clock,
    state: Mutex<State>,
    /// The actor has gone, so the pool's threads may read the link again.
    unhosted: Condvar,
    decoded: Decoded,
    checkpoints: Option<Checkpoints>,
    life: life::Life,
    relay: &'static Relay,
    surroundings: Surroundings,
}

struct State {
    core: Core<Inputs>,
    pool: Pool,
    /// The actor's thread, while it has no step.
    sleeping_actor: Option<(StayId, Waker)>,
    /// The threads whose calls lack a slot.
    parked: Vec<(CallId, Thread)>,
    was_hosting: bool,
    /// Ending the process takes long, so that is done once the lock is free.
    exit: Option<Exit>,
    durations: Histogram,
}

impl State {
    fn new(slots: usize, limits: core::Limits) -> Self {
        Self {
            core: Core::new(slots, limits),
            pool: Pool::new(slots),
            sleeping_actor: None,
            parked: Vec::new(),
            was_hosting: false,
            exit: None,
            durations: Histogram::default(),
        }
    }
}

/// The time since the worker joined.
struct Clock {
    joined: Instant,
    head_time_then: Duration,
}

impl Clock {
    #[inline]
    fn now(&self) -> Duration {
        self.joined.elapsed()
    }

    #[inline]
    fn at(&self, instant: Instant) -> Duration {
        instant - self.joined
    }

    /// By the head's clock.
    #[inline]
    fn timing(&self, start: Duration, end: Duration, thread: u16) -> Timing {
        Timing {
            start_nanos: (start + self.head_time_then).as_nanos() as u64,
            nanos: (end - start).as_nanos() as u64,
            thread,
        }
    }
}

impl Worker {
    #[inline]
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Tells the core something, and does all that follows from it.
    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut Core<Inputs>, Duration) -> T) -> T {
        let mut state = self.state();
        let now = self.clock.now();
        let outcome = event(&mut state.core, now);
        self.start_tasks(&mut state, now);
        self.carry_out(&mut state);
        outcome
    }

    #[inline]
    fn start_tasks(&self, state: &mut State, now: Duration) {
        while let Some(task) = state.core.next_task(now) {
            state.pool.submit(task);
        }
    }

    /// Follows the core's instructions, and wakes the threads that have something to do.
    #[inline]
    fn carry_out(self: &Arc<Self>, state: &mut State) {
        let uplink = &self.session.uplink;
        while let Some(instruction) = state.core.next_instruction() {
            self.follow(instruction, state);
        }
        state.pool.wake_one(uplink);
        if let Some((_, waker)) = state
            .sleeping_actor
            .take_if(|(stay, _)| state.core.has_step(*stay))
        {
            uplink.wake(&waker);
        }
        if state.was_hosting != state.core.is_hosting() {
            state.was_hosting = state.core.is_hosting();
            state.pool.wake_all(uplink);
            self.unhosted.notify_all();
        }
    }

    fn follow(self: &Arc<Self>, instruction: Instruction, state: &mut State) {
        let uplink = &self.session.uplink;
        match instruction {
            // The waiting thread writes this, with whatever else it has to say.
            Instruction::Report(report @ WorkerReport::Waiting(..)) => {
                uplink.send_soon(&report.into())
            }
            Instruction::Report(report) => uplink.send(report),
            Instruction::Fetch(task, inputs) => self.fetch(task, inputs),
            Instruction::Resume(call) => {
                for (_, thread) in state.parked.extract_if(.., |(parked, _)| *parked == call) {
                    thread.unpark();
                }
            }
            Instruction::Host(stay, hosting) => self.host(stay, *hosting),
            Instruction::DeleteCheckpoint(checkpoint) => self.delete_checkpoint(checkpoint),
            Instruction::Exit(exit) => state.exit = state.exit.or(Some(exit)),
        }
    }

    fn exit_if_told(&self, mut state: MutexGuard<'_, State>) {
        let exit = state.exit.take();
        drop(state);
        match exit {
            Some(Exit::Dismissed(reason)) => self.dismissed(reason),
            Some(Exit::Overrun) => self.overrun(),
            None => {}
        }
    }

    /// Returns once `call` may go on.
    fn park_for_slot<'a>(
        &'a self,
        call: CallId,
        mut state: MutexGuard<'a, State>,
    ) -> MutexGuard<'a, State> {
        while state.core.lacks_slot(call) {
            state.parked.push((call, thread::current()));
            drop(state);
            thread::park();
            state = self.state();
        }
        state
    }
}

impl Home for Worker {
    #[inline]
    fn obey(&self, orders: &mut dyn Iterator<Item = WorkerOrder>) {
        let mut state = self.state();
        let now = self.clock.now();
        for order in orders {
            // An eviction or a drain sets a deadline, which the pump must learn of.
            if !matches!(order, WorkerOrder::Run(_)) {
                self.session.uplink.nudge();
            }
            state
                .core
                .obey(order, now, |id| self.session.exchange.has(id));
        }
    }

    #[inline]
    fn orders_ended(self: Arc<Self>) {
        let mut state = self.state();
        self.start_tasks(&mut state, self.clock.now());
        self.carry_out(&mut state);
        self.exit_if_told(state);
    }

    fn freed(&self, id: ObjectId) {
        if let Some(value) = self.decoded.remove(id) {
            self.session.background.run(|| panics::discard(value));
        }
    }

    fn head_lost(&self, why: &str) {
        self.rejoin(why);
    }

    fn tick(self: Arc<Self>, now: Instant) -> Option<Instant> {
        self.relay.tick();
        let mut state = self.state();
        let State { core, pool, .. } = &mut *state;
        let now = self.clock.at(now);
        let due = core.tick(now, |task| pool.observe(task));
        self.start_tasks(&mut state, now);
        // Without a thread, a slot that was lent or taken back stays empty until the next tick.
        let _ = self.add_threads(&mut state, 0);
        self.carry_out(&mut state);
        self.exit_if_told(state);
        self.clock.joined.checked_add(due?)
    }

    fn begin_wait(self: Arc<Self>, call: CallId, wait: Wait) -> Result<()> {
        let mut state = self.state();
        let has_slot = state.core.has_slot(call);
        self.add_threads(&mut state, has_slot.into())
            .map_err(|cause| {
                let text = format!("this task cannot wait: no thread can take its slot: {cause}");
                Error::new(ErrorKind::Limit, text)
            })?;
        let outcome = state.core.begin_wait(call, wait, self.clock.now());
        if outcome.is_ok() {
            self.relay.pause(call);
        }
        self.carry_out(&mut state);
        outcome
    }

    fn end_wait(self: Arc<Self>, call: CallId, end: WaitEnd) {
        let mut state = self.state();
        state.core.end_wait(call, end, self.clock.now());
        self.carry_out(&mut state);
    }

    fn want(self: Arc<Self>, call: CallId, result: ObjectId) {
        let mut state = self.state();
        state.core.want(call, vec![result]);
        self.carry_out(&mut state);
    }

    fn await_slot(&self, call: CallId) {
        drop(self.park_for_slot(call, self.state()));
        if let Some(job) = self.relay.resume(call) {
            self.surroundings.resume(job);
        }
    }

    fn is_cancelled(self: Arc<Self>, call: CallId) -> bool {
        let mut state = self.state();
        state.core.offer_slot(call, || self.clock.now());
        self.carry_out(&mut state);
        self.park_for_slot(call, state).core.is_cancelled(call)
    }
}
