//! Threads for work that may block, and so belongs neither on the link nor in a slot.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender, unbounded};

use crate::util::spawn;

const MAX_THREADS: usize = 16;

type Work = Box<dyn FnOnce() + Send>;

/// Starts a thread only when all others are busy. They end with this value.
pub(crate) struct Background {
    queue: (Sender<Work>, Receiver<Work>),
    threads: AtomicUsize,
    unfinished: Arc<AtomicUsize>,
}

impl Background {
    pub(super) fn new() -> Self {
        Self {
            queue: unbounded(),
            threads: AtomicUsize::new(0),
            unfinished: Arc::default(),
        }
    }

    pub(crate) fn run(&self, work: impl FnOnce() + Send + 'static) {
        let wanted = MAX_THREADS.min(self.unfinished.fetch_add(1, SeqCst) + 1);
        self.queue
            .0
            .send(Box::new(work))
            .expect("we keep a receiver");
        let grow = |threads| (threads < wanted).then_some(threads + 1);
        if self.threads.try_update(SeqCst, SeqCst, grow).is_ok() {
            let queue = self.queue.1.clone();
            let unfinished = Arc::clone(&self.unfinished);
            let serve = move || {
                for work in queue {
                    work();
                    unfinished.fetch_sub(1, SeqCst);
                }
            };
            // The work waits for a thread that exists, or for the next attempt.
            if spawn("background", serve).is_err() {
                self.threads.fetch_sub(1, SeqCst);
            }
        }
    }
}
