//! The threads that run tasks.
//!
//! The pool has a thread for each slot, and one more for each task that waits or is stuck. Tasks
//! reach it through a crossbeam channel, once the core has given them a slot.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender, unbounded};

use super::activity::Observer;
use super::core::Activity;
use super::execute::{Place, Task};
use super::relay::SignalStack;
use super::{State, Worker, stack_bytes};
use crate::heap;
use crate::id::CallId;
use crate::net::uplink::{Uplink, Waker};

/// A thread that has had nothing to do for this long gives back its heap, or ends if it is spare.
pub(super) const IDLE: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    slots: usize,
    sender: Sender<Task>,
    receiver: Receiver<Task>,
    /// By number. A number is used again once its thread has ended.
    threads: Vec<Option<Thread>>,
    /// How many threads run no task.
    idle: usize,
    sleepers: Vec<Waker>,
}

#[derive(Default)]
struct Thread {
    task: Option<CallId>,
    observer: Option<Observer>,
}

/// A thread's place in the pool, and its track in the timeline.
#[derive(Clone, Copy)]
pub(super) struct ThreadNumber(pub(super) u16);

enum Next {
    /// With the time at which it was taken.
    Run(Task, Duration),
    /// Idle threads stay off the link, which the actor's thread then has to itself.
    Pause,
}

impl Pool {
    pub(super) fn new(slots: usize) -> Self {
        let (sender, receiver) = unbounded();
        Self {
            slots,
            sender,
            receiver,
            threads: Vec::new(),
            idle: 0,
            sleepers: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn submit(&self, task: Task) {
        self.sender.send(task).expect("the pool keeps a receiver");
    }

    /// Wakes a thread if a task needs one. If the caller is itself a sleeper, it takes the task.
    #[inline]
    pub(super) fn wake_one(&mut self, uplink: &Uplink) {
        if !self.sleepers.is_empty() && !self.receiver.is_empty() {
            let current = Waker::current();
            let position = self
                .sleepers
                .iter()
                .position(|sleeper| sleeper.is(&current));
            uplink.wake(
                &self
                    .sleepers
                    .remove(position.unwrap_or(self.sleepers.len() - 1)),
            );
        }
    }

    pub(super) fn wake_all(&mut self, uplink: &Uplink) {
        for sleeper in self.sleepers.drain(..) {
            uplink.wake(&sleeper);
        }
    }

    /// Counts a new thread, and gives it the lowest free number.
    pub(super) fn add_thread(&mut self) -> ThreadNumber {
        let number = self
            .threads
            .iter()
            .position(Option::is_none)
            .unwrap_or_else(|| {
                self.threads.push(None);
                self.threads.len() - 1
            });
        self.threads[number] = Some(Thread::default());
        self.idle += 1;
        ThreadNumber(number as u16)
    }

    fn remove_thread(&mut self, number: ThreadNumber) {
        self.threads[usize::from(number.0)] = None;
        self.idle -= 1;
    }

    #[inline]
    fn thread(&mut self, number: ThreadNumber) -> &mut Thread {
        self.threads[usize::from(number.0)]
            .as_mut()
            .expect("a thread of the pool")
    }

    #[inline]
    pub(super) fn task_returned(&mut self, number: ThreadNumber) {
        self.thread(number).task = None;
        self.idle += 1;
    }

    pub(super) fn observe(&mut self, task: CallId) -> Activity {
        let thread = self
            .threads
            .iter_mut()
            .flatten()
            .find(|thread| thread.task == Some(task));
        thread
            .and_then(|thread| thread.observer.as_mut())
            .map_or(Activity::Working, Observer::observe)
    }
}

impl Worker {
    /// Makes sure that each free slot has a thread, and that there are `extra` more.
    pub(super) fn add_threads(self: &Arc<Self>, state: &mut State, extra: usize) -> io::Result<()> {
        while state.pool.idle < state.core.free_slots() + state.pool.receiver.len() + extra {
            let worker = Arc::clone(self);
            let number = state.pool.add_thread();
            spawn_for_user_code("slot", move || worker.work(number))
                .inspect_err(|_| state.pool.remove_thread(number))?;
        }
        Ok(())
    }

    /// Runs tasks on this thread until it is not needed.
    pub(super) fn work(self: &Arc<Self>, number: ThreadNumber) {
        self.state().pool.thread(number).observer = Some(Observer::of_this_thread());
        let mut is_warm = true;
        loop {
            let next = self.take(number, None).or_else(|| {
                let deadline = is_warm.then(|| Instant::now() + IDLE);
                let next = self
                    .session
                    .wait(deadline, |waker| self.take(number, Some(waker)));
                // A wake-up may have crossed the deadline, so this looks once more.
                next.or_else(|| self.stop_sleeping(number))
            });
            is_warm = next.is_some();
            match next {
                Some(Next::Run(task, start)) => _ = self.run(task, Place::Pool(number), start),
                Some(Next::Pause) => {
                    let is_hosting = |state: &mut State| state.core.is_hosting();
                    drop(self.unhosted.wait_while(self.state(), is_hosting));
                }
                None if self.try_retire(number) => return,
                None => heap::give_back(),
            }
        }
    }

    /// The next thing for a thread to do. If there is none, it leaves `waker`.
    #[inline]
    fn take(self: &Arc<Self>, number: ThreadNumber, waker: Option<&Waker>) -> Option<Next> {
        let mut state = self.state();
        if let Some(waker) = waker {
            state.pool.sleepers.retain(|sleeper| !sleeper.is(waker));
        }
        let now = self.clock.now();
        self.start_tasks(&mut state, now);
        let task = state.pool.receiver.try_recv().ok();
        if let Some(task) = &task {
            state.pool.idle -= 1;
            state.pool.thread(number).task = Some(task.run.id);
        }
        let next = task
            .map(|task| Next::Run(task, now))
            .or_else(|| state.core.is_hosting().then_some(Next::Pause));
        self.carry_out(&mut state);
        if next.is_none() {
            state.pool.sleepers.extend(waker.cloned());
        }
        next
    }

    fn stop_sleeping(self: &Arc<Self>, number: ThreadNumber) -> Option<Next> {
        let current = Waker::current();
        self.state()
            .pool
            .sleepers
            .retain(|sleeper| !sleeper.is(&current));
        self.take(number, None)
    }

    fn try_retire(&self, number: ThreadNumber) -> bool {
        let pool = &mut self.state().pool;
        let is_spare = usize::from(number.0) >= pool.slots
            && pool.idle > pool.slots
            && pool.receiver.is_empty();
        if is_spare {
            pool.remove_thread(number);
        }
        is_spare
    }
}

pub(super) fn spawn_for_user_code(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    thread::Builder::new()
        .name(format!("dista-{name}"))
        .stack_size(stack_bytes())
        .spawn(|| {
            let _signal_stack = SignalStack::install();
            work();
        })
        .map(drop)
}
