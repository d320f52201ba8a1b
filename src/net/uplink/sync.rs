//! The primitives that [`turns`](super::turns) and [`pump`](super::pump) are built from.
//!
//! `tests/loom` compiles those two files over models of these, so they may import nothing else
//! that blocks or is shared between threads.

pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence};
/// A lock that is only ever tried, never waited for.
pub(super) use std::sync::{Mutex as TryLock, MutexGuard as TryLockGuard};
pub(super) use std::{sync::Mutex, thread, thread_local};

pub(super) use crate::util::lock;
