//! The queue of tasks, and the threads that run them.
//!
//! At most `slots` tasks run at once. The pool has that many threads, and one more for each task
//! that waits or is stuck.

use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender, unbounded};
use rustc_hash::{FxHashMap, FxHashSet};

use super::calls::{Call, Seat};
use super::execute::{Inputs, Runnable};
use super::{Worker, heap};
use crate::id::Id;
use crate::metrics::Histogram;
use crate::net::uplink::Waker;
use crate::protocol::{Run, ToHead, WorkerReport};
use crate::transfer::Keep;
use crate::util::lock;

/// As much as a main thread has.
pub(crate) const STACK_BYTES: usize = 8 << 20;
/// A thread that has had no task for this long gives back its heap, or ends if it is spare.
const IDLE: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    pub(super) slots: usize,
    /// Tasks that have their inputs. They are popped under the lock, so that each is always either
    /// here or among the calls.
    queue: Queue,
    has_sleepers: AtomicBool,
    state: Mutex<State>,
    /// A slot has come free, or the actor has gone.
    pub(super) changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    /// What is running or waiting, the actor's call included.
    pub(super) calls: FxHashMap<Id, Call>,
    pub(super) busy_slots: usize,
    /// Tasks that have waited and want a slot again. They go before new ones.
    pub(super) resuming: usize,
    pub(super) waiting: usize,
    /// How many threads run no task.
    pub(super) free_threads: usize,
    thread_numbers: Vec<bool>,
    sleepers: Vec<Waker>,
    /// Idle threads stay off the link, which the actor's thread then has to itself.
    pub(super) is_hosting: bool,
    /// Tasks whose inputs are being fetched, oldest first.
    fetching: Vec<Id>,
    /// Calls that must not start.
    pub(super) abandoned: FxHashSet<Id>,
    pub(super) durations: Histogram,
}

struct Queue(Sender<Runnable>, Receiver<Runnable>);

impl Queue {
    #[inline]
    fn push(&self, runnable: Runnable) {
        self.0.send(runnable).expect("we keep a receiver");
    }

    #[inline]
    fn pop(&self) -> Option<Runnable> {
        self.1.try_recv().ok()
    }

    fn len(&self) -> usize {
        self.1.len()
    }
}

enum Next {
    Run(Runnable),
    Pause,
}

impl Pool {
    pub(super) fn new(slots: usize) -> Self {
        let (sender, receiver) = unbounded();
        Self {
            slots,
            queue: Queue(sender, receiver),
            has_sleepers: AtomicBool::new(false),
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    #[inline]
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The calls' durations so far, and how many calls have not ended.
    pub(super) fn measure(&self) -> (Histogram, usize) {
        let state = self.state();
        (
            state.durations.clone(),
            state.calls.len() + state.fetching.len() + self.queue.len(),
        )
    }

    /// Takes back up to `count` unstarted tasks: first those that still lack their inputs.
    pub(super) fn take_unstarted(&self, state: &mut State, count: usize) -> Vec<Id> {
        let mut ids = state
            .fetching
            .split_off(state.fetching.len().saturating_sub(count));
        let queued = std::iter::from_fn(|| self.queue.pop()).take(count - ids.len());
        ids.splice(..0, queued.map(|runnable| runnable.run.id));
        ids
    }
}

impl Worker {
    /// Takes a task from the head. Its inputs are fetched while other tasks run.
    #[inline]
    pub(super) fn accept(self: Arc<Self>, mut run: Run) {
        if self.drain.has_begun() {
            return self
                .session
                .uplink
                .send(WorkerReport::Returned(vec![run.id]));
        }
        if self.session.has_at_hand(&run.inputs) {
            return self.enqueue(Runnable {
                run,
                inputs: Inputs::AtHand,
            });
        }
        self.pool.state().fetching.push(run.id);
        Arc::clone(&self).session.chores.run(move || {
            static FETCHERS: AtomicU16 = AtomicU16::new(0);
            thread_local!(static NUMBER: u16 = FETCHERS.fetch_add(1, SeqCst));

            if !self.pool.state().fetching.contains(&run.id) {
                return;
            }
            let start = Instant::now();
            let inputs = Inputs::Fetched(self.load(std::mem::take(&mut run.inputs), Keep::Yes));
            let timing = self
                .clock
                .timing(start, Instant::now(), NUMBER.with(|number| *number));
            self.session
                .uplink
                .send_soon(&ToHead::Worker(WorkerReport::Fetched {
                    task: run.id,
                    timing,
                }));

            let mut state = self.pool.state();
            if let Some(position) = state.fetching.iter().position(|&id| id == run.id) {
                state.fetching.remove(position);
                self.pool.queue.push(Runnable { run, inputs });
                self.wake_one(&mut state);
            }
        });
    }

    #[inline]
    fn enqueue(&self, runnable: Runnable) {
        self.pool.queue.push(runnable);
        if self.pool.has_sleepers.load(SeqCst) {
            self.wake_one(&mut self.pool.state());
        }
    }

    /// Wakes a thread if a task could start: this one if it is among the sleepers, for it is awake.
    pub(super) fn wake_one(&self, state: &mut State) {
        if !state.sleepers.is_empty() && self.pool.queue.len() > 0 {
            let current = Waker::current();
            let position = state
                .sleepers
                .iter()
                .position(|sleeper| sleeper.is(&current));
            let sleeper = state
                .sleepers
                .remove(position.unwrap_or(state.sleepers.len() - 1));
            self.session.uplink.wake(&sleeper);
        }
        self.pool
            .has_sleepers
            .store(!state.sleepers.is_empty(), SeqCst);
    }

    pub(super) fn set_hosting(&self, is_hosting: bool) {
        let mut state = self.pool.state();
        state.is_hosting = is_hosting;
        state
            .sleepers
            .drain(..)
            .for_each(|sleeper| self.session.uplink.wake(&sleeper));
        self.pool.changed.notify_all();
    }

    /// Gives back tasks, apart from those that a free slot is about to start.
    pub(super) fn recall(&self, count: usize) {
        let mut state = self.pool.state();
        let free_slots = if self.drain.has_begun() {
            0
        } else {
            self.pool.slots.saturating_sub(state.busy_slots)
        };
        let spare = (state.fetching.len() + self.pool.queue.len()).saturating_sub(free_slots);
        let ids = self.pool.take_unstarted(&mut state, count.min(spare));
        self.session.uplink.send(WorkerReport::Recalled(ids));
    }

    /// Gives back the unstarted tasks that will never start here.
    pub(super) fn return_abandoned(&self) {
        let mut state = self.pool.state();
        let ids = if self.drain.has_begun() {
            self.pool.take_unstarted(&mut state, usize::MAX)
        } else if state.abandoned.is_empty() {
            return;
        } else {
            let State {
                fetching,
                abandoned,
                ..
            } = &mut *state;
            let mut ids: Vec<_> = fetching
                .extract_if(.., |id| abandoned.contains(id))
                .collect();
            for runnable in (0..self.pool.queue.len()).filter_map(|_| self.pool.queue.pop()) {
                if abandoned.contains(&runnable.run.id) {
                    ids.push(runnable.run.id)
                } else {
                    self.pool.queue.push(runnable)
                }
            }
            ids
        };
        // The rest had ended, unless they are in the actor's mailbox.
        if !state.is_hosting {
            state.abandoned.clear();
        }
        if !ids.is_empty() {
            self.session.uplink.send(WorkerReport::Returned(ids));
        }
    }

    /// Makes sure that each free slot has a thread.
    pub(super) fn staff(self: &Arc<Self>, state: &mut State) -> io::Result<()> {
        while state.free_threads + state.busy_slots < self.pool.slots {
            let (worker, number) = (Arc::clone(self), state.enlist());
            spawn_roomy("slot", move || worker.work(number))
                .inspect_err(|_| state.discharge(number))?;
        }
        Ok(())
    }

    /// Runs tasks on this thread until it is not needed.
    pub(super) fn work(&self, number: u16) {
        let _ = self.setup.wait();
        let mut is_warm = true;
        loop {
            let next = self.try_start(None).or_else(|| {
                let deadline = is_warm.then(|| Instant::now() + IDLE);
                let next = self
                    .session
                    .wait(deadline, |waker| self.try_start(Some(waker)));
                next.or_else(|| self.stop_sleeping())
            });
            is_warm = next.is_some();
            match next {
                Some(Next::Run(runnable)) => {
                    if !self.run_task(runnable, number) {
                        return self.pool.state().thread_numbers[usize::from(number)] = false;
                    }
                }
                Some(Next::Pause) => drop(
                    self.pool
                        .changed
                        .wait_while(self.pool.state(), |state| state.is_hosting),
                ),
                None if self.try_retire(number) => return,
                None => heap::give_back(),
            }
        }
    }

    #[inline]
    fn try_start(&self, waker: Option<&Waker>) -> Option<Next> {
        let mut state = self.pool.state();
        if let Some(waker) = waker {
            // Before looking, so that whoever pushes next sees a sleeper.
            state.sleepers.retain(|sleeper| !sleeper.is(waker));
            state.sleepers.push(waker.clone());
            self.pool.has_sleepers.store(true, SeqCst);
        }
        let next = self.next(&mut state)?;
        if waker.is_some() {
            state.sleepers.pop();
            self.wake_one(&mut state);
        }
        Some(next)
    }

    #[inline]
    fn next(&self, state: &mut State) -> Option<Next> {
        if state.is_hosting {
            return Some(Next::Pause);
        }
        while state.busy_slots + state.resuming < self.pool.slots && !self.drain.has_begun() {
            let runnable = self.pool.queue.pop()?;
            if !state.abandoned.is_empty() && state.abandoned.remove(&runnable.run.id) {
                self.session
                    .uplink
                    .send_soon(&ToHead::Worker(WorkerReport::Returned(vec![
                        runnable.run.id,
                    ])));
                continue;
            }
            (state.busy_slots, state.free_threads) = (state.busy_slots + 1, state.free_threads - 1);
            self.begin_call(state, &runnable.run, Seat::Slot);
            return Some(Next::Run(runnable));
        }
        None
    }

    /// A wake-up may have crossed the deadline, so this looks once more.
    fn stop_sleeping(&self) -> Option<Next> {
        let (mut state, current) = (self.pool.state(), Waker::current());
        state.sleepers.retain(|sleeper| !sleeper.is(&current));
        self.next(&mut state)
    }

    fn try_retire(&self, number: u16) -> bool {
        let mut state = self.pool.state();
        let is_spare =
            usize::from(number) >= self.pool.slots && state.free_threads > self.pool.slots;
        if is_spare {
            state.discharge(number);
        }
        is_spare
    }
}

impl State {
    /// Counts a new thread, and gives it the lowest free number.
    pub(super) fn enlist(&mut self) -> u16 {
        let number = self
            .thread_numbers
            .iter()
            .position(|is_taken| !is_taken)
            .unwrap_or_else(|| {
                self.thread_numbers.push(false);
                self.thread_numbers.len() - 1
            });
        self.thread_numbers[number] = true;
        self.free_threads += 1;
        number as u16
    }

    fn discharge(&mut self, number: u16) {
        self.thread_numbers[usize::from(number)] = false;
        self.free_threads -= 1;
    }
}

/// Starts a thread for user code.
pub(super) fn spawn_roomy(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new()
        .name(format!("dista-{name}"))
        .stack_size(STACK_BYTES)
        .spawn(work)
        .map(drop)
}
