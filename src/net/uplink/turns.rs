//! Waiting threads take turns at reading one socket: the leader/follower pattern.
//!
//! The *leader* reads the socket, and sleeps in `poll` while it is empty. *Followers* park. No
//! wake-up is lost, and while any thread waits, some thread leads or has been woken to lead.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use super::sync::{
    AtomicU8, AtomicUsize, Mutex, TryLock, TryLockGuard, fence, lock, thread, thread_local,
};

/// What a waiting thread does with the socket.
pub(super) trait Socket {
    /// The state that only the leader may touch.
    type Reader;

    fn is_closed(&self) -> bool;

    /// Writes what the socket takes. Returns whether that was everything.
    fn flush(&self) -> bool;

    /// Handles what has arrived, without blocking. Returns whether anything had.
    fn read(&self, reader: &mut Self::Reader) -> bool;

    /// Reads for a moment, or not at all. Returns true as soon as a message comes or `is_woken`.
    fn spin(&self, reader: &mut Self::Reader, is_woken: impl Fn() -> bool) -> bool;

    /// Blocks until the socket is ready, the leader is interrupted, or `deadline` passes.
    fn sleep(&self, deadline: Option<Instant>, interest: Interest);

    /// Ends the leader's current [`sleep`](Self::sleep), or else its next one.
    fn interrupt_leader(&self);
}

/// What makes the socket ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Interest {
    Read,
    ReadOrWrite,
}

/// Wakes one waiting thread.
#[derive(Clone)]
pub(crate) struct Waker(Arc<Waiter>);

struct Waiter {
    state: AtomicU8,
    thread: thread::Thread,
}

/// The thread runs, and has not been woken since it last checked its condition.
const AWAKE: u8 = 0;
/// The thread must check its condition again before it sleeps.
const WOKEN: u8 = 1;
/// The thread sleeps as a follower.
const PARKED: u8 = 2;
/// The thread sleeps as the leader.
const POLLING: u8 = 3;

impl Waker {
    pub(crate) fn current() -> Self {
        thread_local! {
            static CURRENT: Waker = Waker::new();
        }
        CURRENT
            .try_with(Self::clone)
            .unwrap_or_else(|_| Self::new())
    }

    fn new() -> Self {
        Self(Arc::new(Waiter {
            state: AtomicU8::new(AWAKE),
            thread: thread::current(),
        }))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Makes the thread check its condition again.
    pub(super) fn wake(&self, interrupt_leader: impl FnOnce()) {
        match self.0.state.swap(WOKEN, SeqCst) {
            PARKED => self.0.thread.unpark(),
            POLLING => interrupt_leader(),
            _ => {}
        }
    }

    fn reset(&self) {
        self.0.state.store(AWAKE, SeqCst);
    }

    fn is_woken(&self) -> bool {
        self.0.state.load(SeqCst) == WOKEN
    }

    /// Announces a sleep. Returns false if the thread has been woken, and so must not sleep.
    fn prepare(&self, sleep: u8) -> bool {
        let state = &self.0.state;
        state.compare_exchange(AWAKE, sleep, SeqCst, SeqCst).is_ok()
    }
}

/// Who leads, and who follows.
pub(super) struct Turns<R> {
    /// Whoever holds this leads.
    reader: TryLock<R>,
    followers: Mutex<Vec<Waker>>,
    /// Spares a leader that has no followers their lock.
    follower_count: AtomicUsize,
}

impl<R> Turns<R> {
    pub(super) fn new(reader: R) -> Self {
        Self {
            reader: TryLock::new(reader),
            followers: Mutex::default(),
            follower_count: AtomicUsize::new(0),
        }
    }

    /// Waits until `check` gives a value, or until `deadline`.
    pub(super) fn wait<T>(
        &self,
        socket: &impl Socket<Reader = R>,
        deadline: Option<Instant>,
        mut check: impl FnMut(&Waker) -> Option<T>,
    ) -> Option<T> {
        let waker = Waker::current();
        let mut is_late = false;
        let value = loop {
            // The reset comes first, so that it cannot erase a wake-up for what `check` missed.
            waker.reset();
            let value = check(&waker);
            if value.is_some() || is_late {
                break value;
            }
            // Even a wait of no time reads once.
            is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            let interest = if socket.flush() {
                Interest::Read
            } else {
                Interest::ReadOrWrite
            };
            let reader = self
                .try_lead(socket)
                .or_else(|| self.follow(socket, &waker, deadline));
            match reader {
                Some(mut reader) if is_late => _ = socket.read(&mut reader),
                Some(mut reader) => Self::lead(socket, &mut reader, &waker, deadline, interest),
                None => {}
            }
        };
        // Even a thread that never led does this, because it may have been woken to lead.
        self.pass_lead(socket);
        value
    }

    /// Handles what has arrived, unless another thread is doing so. Never waits.
    pub(super) fn poll(&self, socket: &impl Socket<Reader = R>) {
        if let Some(mut reader) = self.try_lead(socket) {
            socket.read(&mut reader);
            drop(reader);
            self.pass_lead(socket);
        }
    }

    fn try_lead(&self, socket: &impl Socket) -> Option<TryLockGuard<'_, R>> {
        self.reader.try_lock().ok().filter(|_| !socket.is_closed())
    }

    fn lead(
        socket: &impl Socket<Reader = R>,
        reader: &mut R,
        waker: &Waker,
        deadline: Option<Instant>,
        interest: Interest,
    ) {
        let has_news = socket.spin(reader, || waker.is_woken());
        if !has_news && waker.prepare(POLLING) {
            socket.sleep(deadline, interest);
            // This read may wake this very thread, which then needs no interrupt.
            waker.reset();
            socket.read(reader);
        }
    }

    /// Sleeps while another thread leads, or takes the lead if that thread has just left.
    fn follow(
        &self,
        socket: &impl Socket,
        waker: &Waker,
        deadline: Option<Instant>,
    ) -> Option<TryLockGuard<'_, R>> {
        lock(&self.followers).push(waker.clone());
        self.follower_count.fetch_add(1, SeqCst);
        // Pairs with the fence in `pass_lead`: the leader sees us, or we see that it has left.
        fence(SeqCst);
        let reader = self.try_lead(socket);
        if reader.is_none() && waker.prepare(PARKED) {
            match deadline {
                Some(end) => thread::park_timeout(end.saturating_duration_since(Instant::now())),
                None => thread::park(),
            }
        }
        lock(&self.followers).retain(|follower| !follower.is(waker));
        self.follower_count.fetch_sub(1, SeqCst);
        reader
    }

    /// Wakes a follower to lead, if there is one and nobody leads.
    fn pass_lead(&self, socket: &impl Socket) {
        fence(SeqCst);
        // Its own statement, so that the lead is free again before the follower wakes.
        let is_vacant = self.follower_count.load(Relaxed) > 0 && self.try_lead(socket).is_some();
        if is_vacant && let Some(follower) = lock(&self.followers).last() {
            follower.wake(|| socket.interrupt_leader());
        }
    }
}
