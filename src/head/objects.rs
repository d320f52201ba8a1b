//! Results: who wants each, where it is, and when it can go.
//!
//! Only its maker can have a ref to a result. So a result lives while its maker holds it, while a
//! call or an actor's log pins it, and until the call that makes it has ended.

use super::{Head, Known};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{Id, Origin};
use crate::protocol::{
    Answer, Contact, FromHead, HolderOrder, HolderReport, Stored, Ticket, Value,
};

pub(super) struct Object {
    pub(super) state: State,
    pub(super) pins: u32,
    /// Which of its call's results it is.
    pub(super) part: u32,
    pub(super) is_held: bool,
}

pub(super) enum State {
    Pending { dependants: Vec<Id> },
    Settled(Result<Value>),
}

impl Object {
    pub(super) fn pending(part: u32) -> Self {
        Self {
            state: State::Pending {
                dependants: Vec::new(),
            },
            pins: 0,
            part,
            is_held: true,
        }
    }

    pub(super) fn outcome(&self) -> Option<&Result<Value>> {
        match &self.state {
            State::Pending { .. } => None,
            State::Settled(outcome) => Some(outcome),
        }
    }

    pub(super) fn stored(&self) -> Option<&Stored> {
        self.outcome()?.as_ref().ok()?.stored()
    }

    fn is_garbage(&self) -> bool {
        !self.is_held && self.pins == 0 && self.outcome().is_some()
    }
}

impl Head {
    pub(super) fn put(&mut self, from: Origin, id: Id, outcome: Result<Value>, parent: Option<Id>) {
        if id.origin == from || self.admit_actor_put(from, id, &outcome, parent) {
            self.insert_object(id, outcome, true);
        }
    }

    pub(super) fn insert_object(&mut self, id: Id, outcome: Result<Value>, is_held: bool) {
        self.note_arrival(id, &outcome);
        self.objects.insert(
            id,
            Object {
                state: State::Settled(outcome),
                pins: 0,
                part: 0,
                is_held,
            },
        );
    }

    /// Gives a result its outcome: for the first time, or because it has moved or is lost.
    #[inline]
    pub(super) fn settle(&mut self, id: Id, outcome: Result<Value>) {
        self.note_arrival(id, &outcome);
        let owner = self.link_of_owner(id, outcome.as_ref().map_or(0, Value::len));
        let object = &mut self.objects[id];
        let is_news = object.is_held || object.outcome().is_none();
        if let Some(owner) = owner.filter(|_| is_news) {
            self.outbox.send(
                owner,
                FromHead::Settled(id, object.is_held.then(|| outcome.clone())),
            );
        }
        let before = std::mem::replace(&mut object.state, State::Settled(outcome));
        let is_garbage = object.is_garbage();
        match before {
            State::Pending { dependants } => dependants
                .into_iter()
                .for_each(|task| self.input_settled(task, id)),
            State::Settled(old) => self.note_departure(id, old),
        }
        if is_garbage {
            self.free(id);
        }
    }

    /// Accounts for a value where it now is.
    #[inline]
    fn note_arrival(&mut self, id: Id, outcome: &Result<Value>) {
        match outcome {
            Ok(Value::Inline(bytes)) => self.counters.inline_bytes += bytes.len() as u64,
            Ok(Value::Stored(stored)) => {
                if let Some(worker) = self.workers.get_mut(&stored.holder.origin) {
                    worker.hold(id, stored.len);
                }
            }
            Err(_) => {}
        }
    }

    #[inline]
    fn note_departure(&mut self, id: Id, outcome: Result<Value>) {
        match outcome {
            Ok(Value::Inline(bytes)) => self.counters.inline_bytes -= bytes.len() as u64,
            Ok(Value::Stored(stored)) => self.vacate(id, stored.holder.origin),
            Err(_) => {}
        }
    }

    /// Tells `holder` to let go of `id`, unless it is still the place where that is.
    pub(super) fn vacate(&mut self, id: Id, holder: Origin) {
        let place = self.objects.get(id).and_then(Object::stored);
        if place.is_none_or(|stored| stored.holder.origin != holder) {
            self.outbox.send(holder, HolderOrder::Free(id));
            if let Some(worker) = self.workers.get_mut(&holder) {
                worker.let_go(id);
            }
        }
    }

    /// Throws away a value that nobody is waiting for.
    pub(super) fn discard(&mut self, id: Id, value: &Value) {
        if let Some(stored) = value.stored() {
            self.vacate(id, stored.holder.origin);
        }
    }

    #[inline]
    pub(super) fn release(&mut self, id: Id) {
        let Some(object) = self.objects.get_mut(id) else {
            return;
        };
        object.is_held = false;
        if object.is_garbage() {
            self.free(id);
        }
    }

    pub(super) fn release_all_of(&mut self, maker: Origin) {
        for id in self
            .objects
            .select(|id, object| id.origin == maker && object.is_held)
        {
            self.release(id);
        }
    }

    #[inline]
    pub(super) fn unpin(&mut self, id: Id) {
        let object = &mut self.objects[id];
        object.pins -= 1;
        if object.is_garbage() {
            self.free(id);
        }
    }

    fn free(&mut self, id: Id) {
        if let Some(Object {
            state: State::Settled(outcome),
            ..
        }) = self.objects.remove(id)
        {
            self.note_departure(id, outcome);
        }
        if !self.cachers.is_empty() {
            for cacher in self.cachers.remove(&id).unwrap_or_default() {
                self.outbox.send(cacher, HolderOrder::Free(id));
            }
        }
    }

    /// These values have gone with their holder.
    pub(super) fn lose(&mut self, ids: Vec<Id>) {
        let were_needed = ids.iter().any(|&id| self.objects[id].pins > 0);
        for &id in &ids {
            let text = format!("result {id} lost: its worker went away");
            self.settle(id, Err(Error::new(ErrorKind::Lost, text)));
        }
        if were_needed {
            self.doom_readers_of_failed_inputs();
            self.tell_actors_of_loss(&ids);
        }
    }

    pub(super) fn hear_holder(&mut self, from: Origin, report: HolderReport) {
        match report {
            HolderReport::Cached(id) if self.objects.get(id).is_some() => {
                self.cachers.entry(id).or_default().push(from);
            }
            HolderReport::Cached(id) => self.outbox.send(from, HolderOrder::Free(id)),
            HolderReport::Adopted(values) => {
                values
                    .into_iter()
                    .for_each(|(id, stored)| self.adopted(from, id, stored));
            }
            HolderReport::Alive => {
                // Each probe answers the doubt that caused it, and no later one.
                let doubts = &mut self.peers.at(from).doubts;
                let oldest = doubts.drain(..doubts.len().min(1)).collect();
                self.settle_doubts(oldest);
            }
            HolderReport::DialMe(driver) => match (self.jobs.get(&driver), self.workers.get(&from))
            {
                (Some(_), Some(worker)) => {
                    let reader = Contact {
                        origin: from,
                        address: Some(worker.site.address.clone()),
                    };
                    self.outbox.send(driver, HolderOrder::Dial(reader));
                }
                _ => self.outbox.send(from, HolderOrder::Gone(driver)),
            },
            HolderReport::DialFailed(reader, cause) => {
                self.outbox
                    .send(reader, HolderOrder::DialFailed(from, cause));
            }
        }
    }

    /// A reader has failed to fetch `ids`. Its answer waits for the holder's word, or its death.
    pub(super) fn doubt(&mut self, reader: Origin, ticket: Ticket, holder: Origin, ids: Vec<Id>) {
        let is_there = |&id: &Id| {
            self.objects
                .get(id)
                .and_then(Object::stored)
                .is_some_and(|stored| stored.holder.origin == holder)
        };
        if ids.iter().any(is_there) {
            self.peers.at(holder).doubts.push((reader, ticket, ids));
            self.outbox.send(holder, HolderOrder::Probe);
        } else {
            self.settle_doubts(vec![(reader, ticket, ids)]);
        }
    }

    pub(super) fn settle_doubts(&mut self, doubts: Vec<(Origin, Ticket, Vec<Id>)>) {
        for (reader, ticket, ids) in doubts {
            let place = |id| self.objects.get(id).and_then(Object::outcome).cloned();
            let places = ids
                .into_iter()
                .map(|id| place(id).unwrap_or_else(|| Err(Error::released(id))));
            self.outbox.send(
                reader,
                FromHead::Answer(ticket, Ok(Answer::Located(places.collect())).into()),
            );
        }
    }
}
