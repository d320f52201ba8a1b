//! Closes the links that a reader has stopped using, so that a shuffle leaves no descriptors behind.
//!
//! Only the reader closes a link, and only one that has no lease.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::Exchange;
use crate::util::{lock, spawn};

const IDLE: Duration = Duration::from_secs(5);

impl Exchange {
    /// Called after a link has been made.
    pub(super) fn watch_links(&self) {
        if !self.has_link_watcher.swap(true, SeqCst) {
            let exchange = Weak::clone(&self.this);
            if spawn("links", move || watch(&exchange)).is_err() {
                self.has_link_watcher.store(false, SeqCst);
            }
        }
    }

    /// Returns whether any link is left.
    fn close_idle_links(&self) -> bool {
        let unmapped = lock(&self.copies).unmap_idle(IDLE);
        drop(unmapped);
        let remotes: Vec<_> = lock(&self.remotes).values().map(Arc::clone).collect();
        let mut is_any_left = false;
        for remote in remotes {
            is_any_left |= remote.close_if_idle(IDLE);
        }
        is_any_left
    }
}

fn watch(exchange: &Weak<Exchange>) {
    loop {
        thread::sleep(IDLE / 5);
        let Some(exchange) = exchange.upgrade() else {
            return;
        };
        // Cleared first, so that a link which this pass misses starts a watcher of its own.
        exchange.has_link_watcher.store(false, SeqCst);
        if !exchange.close_idle_links() || exchange.has_link_watcher.swap(true, SeqCst) {
            return;
        }
    }
}
