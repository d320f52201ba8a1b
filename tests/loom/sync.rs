//! Stands in for `src/net/uplink/sync.rs`, with loom's types or models built from them.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use loom::cell::{MutPtr, UnsafeCell};
use loom::sync::MutexGuard;
pub use loom::sync::atomic::{AtomicU8, AtomicUsize, fence};
pub use loom::{sync::Mutex, thread_local};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// Loom takes `SeqCst` loads and stores for weaker ones, and would report races that cannot happen.
/// Here they are read-modify-writes, which see the latest value. Other orderings stay weak.
#[derive(Default)]
pub struct AtomicBool(loom::sync::atomic::AtomicBool);

impl AtomicBool {
    pub fn new(value: bool) -> Self {
        Self(value.into())
    }

    pub fn load(&self, order: Ordering) -> bool {
        match order {
            SeqCst => self.0.fetch_or(false, Acquire),
            _ => self.0.load(order),
        }
    }

    pub fn store(&self, value: bool, order: Ordering) {
        match order {
            SeqCst => _ = self.0.swap(value, Release),
            _ => self.0.store(value, order),
        }
    }

    pub fn swap(&self, value: bool, order: Ordering) -> bool {
        self.0.swap(value, order)
    }
}

/// The `try_lock` of the standard mutex. Loom's own can block, and never sees a stale state.
pub struct TryLock<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the one guard reaches the value, and loom's cell checks that.
unsafe impl<T: Send> Sync for TryLock<T> {}

impl<T> TryLock<T> {
    pub fn new(value: T) -> Self {
        Self {
            is_locked: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    pub fn try_lock(&self) -> Result<TryLockGuard<'_, T>, ()> {
        // A compare-and-swap that fails is only a relaxed load, which may be out of date.
        if self.is_locked.load(Relaxed) || self.is_locked.swap(true, Acquire) {
            return Err(());
        }
        Ok(TryLockGuard {
            value: self.value.get_mut(),
            _unlock: Unlock(&self.is_locked),
        })
    }
}

pub struct TryLockGuard<'a, T> {
    value: MutPtr<T>,
    /// Last, so that the access to the value ends first.
    _unlock: Unlock<'a>,
}

struct Unlock<'a>(&'a AtomicBool);

impl Drop for Unlock<'_> {
    fn drop(&mut self) {
        // Loom allows no operation once it has found a deadlock.
        if !std::thread::panicking() {
            self.0.swap(false, Release);
        }
    }
}

impl<T> Deref for TryLockGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        self.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for TryLockGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed mutably.
        self.value.with(|value| unsafe { &mut *value })
    }
}

/// Parking with a token. Loom's own `unpark` also wakes a thread that waits for a mutex.
pub mod thread {
    use std::sync::Arc;
    use std::time::Duration;

    use loom::sync::{Condvar, Mutex};

    use super::lock;

    #[derive(Clone, Default)]
    pub struct Thread(Arc<Parker>);

    #[derive(Default)]
    struct Parker {
        has_token: Mutex<bool>,
        unparked: Condvar,
    }

    impl Thread {
        pub fn unpark(&self) {
            *lock(&self.0.has_token) = true;
            self.0.unparked.notify_one();
        }
    }

    pub fn current() -> Thread {
        loom::thread_local! {
            static CURRENT: Thread = Thread::default();
        }
        CURRENT.with(Thread::clone)
    }

    pub fn park() {
        let Thread(parker) = current();
        let mut has_token = lock(&parker.has_token);
        while !std::mem::take(&mut *has_token) {
            has_token = parker.unparked.wait(has_token).unwrap();
        }
    }

    /// The model has no clock, so any time passes at once.
    pub fn park_timeout(_: Duration) {}

    pub fn sleep(_: Duration) {
        loom::thread::yield_now();
    }
}
