//! Moving an actor's large arguments and `put` values to its driver.
//!
//! An actor outlives its worker, and so must they: a replay does not make again a call that reads
//! one. The method waits for the move, so until then no call or snapshot depends on the value.

use crate::error::Result;
use crate::head::Head;
use crate::head::objects::Object;
use crate::id::{Id, Origin};
use crate::protocol::{Answer, FromHead, HolderOrder, Stored, Ticket};

/// A method that waits for a value to reach the driver.
pub(in crate::head) struct Entrusting {
    host: Origin,
    ticket: Ticket,
    /// The copy that is under way is from a former host, or for a drain, so it decides nothing.
    is_queued: bool,
}

impl Head {
    pub(in crate::head) fn entrust(&mut self, host: Origin, ticket: Ticket, id: Id) {
        let actor = self
            .actors
            .get(&id.origin)
            .filter(|_| self.is_owner(host, id));
        let driver = actor.map(|actor| actor.driver);
        let stored = self.objects.get(id).and_then(Object::stored).cloned();
        match driver
            .zip(stored)
            .filter(|(driver, stored)| stored.holder.origin != *driver)
        {
            None => self
                .outbox
                .send(host, FromHead::Answer(ticket, Ok(Answer::Done).into())),
            Some((driver, stored)) => {
                let is_queued = self.adopters.contains_key(&id);
                self.entrusting.insert(
                    id,
                    Entrusting {
                        host,
                        ticket,
                        is_queued,
                    },
                );
                if !is_queued {
                    self.move_to_driver(driver, id, stored);
                }
            }
        }
    }

    pub(super) fn move_to_driver(&mut self, driver: Origin, id: Id, stored: Stored) {
        self.adopters.insert(id, driver);
        self.outbox
            .send(driver, HolderOrder::Adopt(vec![(id, stored)]));
    }

    /// Nobody is copying `id` any more. `outcome` is an error if an attempt has failed.
    pub(in crate::head) fn resume_entrusting(&mut self, id: Id, outcome: Result<()>) {
        let Some(Entrusting {
            host,
            ticket,
            is_queued,
        }) = self.entrusting.remove(&id)
        else {
            return;
        };
        match outcome {
            Err(cause) if !is_queued => {
                self.outbox
                    .send(host, FromHead::Answer(ticket, Err(cause).into()));
            }
            _ => self.entrust(host, ticket, id),
        }
    }
}
