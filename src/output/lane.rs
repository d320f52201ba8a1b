//! A bounded queue of output, and the thread that shows it. Adding to it never waits.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{Sender, unbounded};

use crate::id::PeerId;
use crate::protocol::{Omission, Printed};
use crate::util::{lock, spawn};

/// What does not fit is left out, and counted.
const MAX_BYTES: usize = 16 << 20;

/// Output, and the worker that it comes from.
pub(super) type Item = (Option<PeerId>, Printed);

/// Where a lane leads.
pub(super) trait Destination: Default {
    fn show(&mut self, item: Item);
}

pub(super) struct Lane {
    /// The thread starts with the first item, and ends with this value.
    sender: Mutex<Option<Sender<Item>>>,
    start: fn(Arc<Shared>) -> Option<Sender<Item>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    counts: Mutex<Counts>,
    progress: Condvar,
    /// Something is still to be shown, and nobody has given up on it.
    is_behind: AtomicBool,
}

#[derive(Default)]
struct Counts {
    added: u64,
    shown: u64,
    bytes: usize,
    omitted: u64,
    /// A wait has run out, and nothing has been shown since.
    is_stalled: bool,
}

impl Lane {
    pub(super) fn new<D: Destination>() -> Self {
        Self {
            sender: Mutex::default(),
            start: start::<D>,
            shared: Arc::default(),
        }
    }

    pub(super) fn push(&self, item: Item) {
        let mut sender = lock(&self.sender);
        if sender.is_none() {
            *sender = (self.start)(Arc::clone(&self.shared));
        }
        let mut counts = lock(&self.shared.counts);
        match &*sender {
            Some(sender) if counts.bytes < MAX_BYTES => {
                counts.added += 1;
                counts.bytes += item.1.bytes();
                self.shared.is_behind.store(!counts.is_stalled, SeqCst);
                let _ = sender.send(item);
            }
            _ => counts.omitted += item.1.lines(),
        }
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.shared.is_behind.load(SeqCst)
    }

    /// Waits until all that was added so far has been shown, one item takes `patience`, or the
    /// deadline passes.
    pub(super) fn catch_up(&self, patience: Duration, deadline: Option<Instant>) {
        let shared = &self.shared;
        let mut counts = lock(&shared.counts);
        let goal = counts.added;
        while counts.shown < goal {
            let before = counts.shown;
            let left = deadline.map_or(Duration::MAX, |it| {
                it.saturating_duration_since(Instant::now())
            });
            (counts, _) = shared
                .progress
                .wait_timeout_while(counts, patience.min(left), |counts| counts.shown == before)
                .unwrap_or_else(PoisonError::into_inner);
            if deadline.is_some_and(|it| Instant::now() >= it) {
                return;
            }
            if counts.shown == before {
                counts.is_stalled = true;
                return shared.is_behind.store(false, SeqCst);
            }
        }
    }
}

fn start<D: Destination>(shared: Arc<Shared>) -> Option<Sender<Item>> {
    let (sender, items) = unbounded::<Item>();
    let serve = move || {
        let mut destination = D::default();
        for item in items {
            let bytes = item.1.bytes();
            destination.show(item);
            let omitted = std::mem::take(&mut lock(&shared.counts).omitted);
            if omitted > 0 {
                destination.show((None, Printed::Omitted(omitted, Omission::SlowDriver)));
            }
            let mut counts = lock(&shared.counts);
            counts.shown += 1;
            counts.bytes -= bytes;
            counts.is_stalled = false;
            shared.is_behind.store(counts.shown < counts.added, SeqCst);
            shared.progress.notify_all();
        }
    };
    spawn("output", serve).ok().map(|()| sender)
}
