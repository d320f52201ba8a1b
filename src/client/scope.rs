//! Work that ends with a closure.

use std::sync::{Arc, Mutex};

use super::{Client, Session};
use crate::id::{ActorId, ObjectId};
use crate::protocol::ToHead;
use crate::util::lock;

#[derive(Default)]
pub(super) struct Scope {
    calls: Mutex<Vec<ObjectId>>,
    actors: Mutex<Vec<ActorId>>,
}

impl Scope {
    pub(super) fn add_call(&self, id: ObjectId, session: &Session) {
        let mut calls = lock(&self.calls);
        // A long scope remembers about as much as is unfinished.
        if calls.len() == calls.capacity() {
            let table = session.table();
            calls.retain(|&id| table.is_unfinished(id));
            let unfinished = calls.len();
            calls.reserve(unfinished);
        }
        calls.push(id);
    }

    pub(super) fn add_actor(&self, actor: ActorId) {
        lock(&self.actors).push(actor);
    }
}

/// Ends a scope, even if its closure panics.
struct Guard<'a> {
    outer: &'a Client,
    scope: Arc<Scope>,
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let uplink = &self.outer.session.uplink;
        // Latest first, so that no call starts because the one before it has gone.
        for id in lock(&self.scope.calls).drain(..).rev() {
            uplink.send_soon(&ToHead::Cancel(id));
        }
        for actor in lock(&self.scope.actors).drain(..) {
            self.outer.kill(actor);
        }
        uplink.flush();
    }
}

impl Client {
    /// Runs `work`, then cancels the unfinished calls and kills the actors that were made through
    /// the client it was given. Results that have finished stay usable.
    pub fn scope<R>(&self, work: impl FnOnce(&Self) -> R) -> R {
        let guard = Guard {
            outer: self,
            scope: Arc::default(),
        };
        work(&Self {
            scope: Some(Arc::clone(&guard.scope)),
            ..self.clone()
        })
    }
}
