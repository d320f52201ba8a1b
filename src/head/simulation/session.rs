//! What every simulated process has: a link to the head, a table of its refs, and a store.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::tally::Event;
use super::world::Env;
use crate::error::{Error, Result};
use crate::id::{Id, Origin};
use crate::protocol::{
    Answer, Contact, FromHead, Hello, HolderOrder, HolderReport, Payload, Pid, Query, Stored,
    Ticket, ToHead, Value,
};

/// One direction of a link: messages in order, each with the time that it arrives.
pub(super) struct Wire<T>(pub(super) VecDeque<(Duration, T)>);

impl<T> Wire<T> {
    fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn push(&mut self, env: &mut Env<'_>, message: T) {
        let latest = self
            .0
            .back()
            .map_or(Duration::ZERO, |&(arrival, _)| arrival);
        // Messages often share a write.
        let shares = latest > env.now && env.rng.u8(..4) > 0;
        let arrival = if shares {
            latest
        } else {
            latest.max(env.now + env.delay())
        };
        self.0.push_back((arrival, message));
    }

    pub(super) fn due(&self) -> Duration {
        self.0
            .front()
            .map_or(Duration::MAX, |&(arrival, _)| arrival)
    }

    pub(super) fn pop(&mut self, now: Duration) -> Option<T> {
        self.0
            .pop_front_if(|(arrival, _)| *arrival <= now)
            .map(|(_, message)| message)
    }
}

pub(super) enum Upward {
    Hello(Hello),
    Message(ToHead),
    Closed,
}

/// The large values of one process. Others read it directly.
#[derive(Default)]
pub(super) struct Store {
    pub(super) held: FxHashMap<Id, u64>,
    pub(super) copies: FxHashMap<Id, u64>,
    pub(super) is_unreachable: bool,
}

pub(super) struct Session {
    pub(super) origin: Origin,
    pub(super) up: Wire<Upward>,
    /// `None` is the end of the link.
    pub(super) down: Wire<Option<FromHead>>,
    /// `None` while a result is pending.
    pub(super) refs: FxHashMap<Id, Option<Result<Value>>>,
    pub(super) next_id: Id,
    /// Copying takes time.
    adoptions: Wire<Vec<(Id, Stored)>>,
    is_listening: bool,
    tickets: u64,
    pub(super) answers: FxHashMap<Ticket, Result<Answer>>,
}

/// A value that is being fetched.
pub(super) struct Load {
    id: Id,
    value: Value,
    /// The open question about where it has gone.
    ticket: Option<Ticket>,
    /// The holder that last answered, and did not have it.
    denied_by: Option<Origin>,
}

impl Load {
    pub(super) fn new(id: Id, value: Value) -> Self {
        Self {
            id,
            value,
            ticket: None,
            denied_by: None,
        }
    }
}

pub(super) fn to_payload(words: &[u64]) -> Payload {
    words
        .iter()
        .flat_map(|word| word.to_le_bytes())
        .collect::<Vec<_>>()[..]
        .into()
}

pub(super) fn to_words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_le_bytes(word))
}

pub(super) fn pid(origin: Origin) -> Pid {
    Pid(origin.0 as u32)
}

pub(super) fn address(origin: Origin) -> String {
    format!("worker:{}", origin.0)
}

impl Session {
    pub(super) fn open(env: &mut Env<'_>, hello: Hello) -> Self {
        let origin = hello.origin;
        let is_listening = matches!(hello.role, crate::protocol::Role::Worker { .. });
        let (mut up, down, adoptions) = (Wire::new(), Wire::new(), Wire::new());
        up.push(env, Upward::Hello(hello));
        let (refs, tickets, answers) = Default::default();
        let next_id = Id { origin, serial: 0 };
        Self {
            origin,
            up,
            down,
            refs,
            next_id,
            adoptions,
            is_listening,
            tickets,
            answers,
        }
    }

    pub(super) fn due(&self) -> Duration {
        self.down.due().min(self.adoptions.due())
    }

    pub(super) fn send(&mut self, env: &mut Env<'_>, message: impl Into<ToHead>) {
        self.up.push(env, Upward::Message(message.into()));
    }

    pub(super) fn ask(&mut self, env: &mut Env<'_>, query: Query) -> Ticket {
        self.tickets += 1;
        self.send(env, ToHead::Ask(Ticket(self.tickets), query));
        Ticket(self.tickets)
    }

    pub(super) fn release(&mut self, env: &mut Env<'_>, id: Id) {
        if self.refs.remove(&id).is_some() {
            self.send(env, ToHead::Release(id));
        }
    }

    pub(super) fn publish(&self, env: &mut Env<'_>, id: Id, word: u64, len: Option<u64>) -> Value {
        match len {
            Some(len) => Value::Stored(self.hold(env, id, word, len).into()),
            None => Value::Inline(word.to_le_bytes()[..].into()),
        }
    }

    fn hold(&self, env: &mut Env<'_>, id: Id, word: u64, len: u64) -> Stored {
        let Self {
            origin,
            is_listening,
            ..
        } = *self;
        env.store(origin).held.insert(id, word);
        let holder = Contact {
            origin,
            address: is_listening.then(|| address(origin)),
        };
        Stored {
            len,
            holder,
            file: (pid(origin), 0),
        }
    }

    fn fetch(&self, env: &mut Env<'_>, id: Id, stored: &Stored) -> Option<u64> {
        let own = env.store(self.origin);
        own.held
            .get(&id)
            .or(own.copies.get(&id))
            .copied()
            .or_else(|| {
                let theirs = env.store(stored.holder.origin);
                theirs
                    .held
                    .get(&id)
                    .copied()
                    .filter(|_| !theirs.is_unreachable)
            })
    }

    /// The value, or `None` while the head is being asked where it has gone.
    pub(super) fn poll(&mut self, env: &mut Env<'_>, load: &mut Load) -> Option<Result<u64>> {
        if let Some(ticket) = load.ticket {
            match self
                .answers
                .remove(&ticket)?
                .and_then(|answer| answer.into_locations().remove(0))
            {
                Ok(value) => (load.value, load.ticket) = (value, None),
                Err(error) => return Some(Err(error)),
            }
        }
        let (id, stored) = match &load.value {
            Value::Inline(bytes) => return Some(Ok(to_words(bytes).next().expect("a word"))),
            Value::Stored(stored) => (load.id, stored),
        };
        if let Some(word) = self.fetch(env, id, stored) {
            let own = env.store(self.origin);
            if self.is_listening
                && !own.held.contains_key(&id)
                && own.copies.insert(id, word).is_none()
            {
                self.send(env, HolderReport::Cached(id));
            }
            return Some(Ok(word));
        }
        let holder = stored.holder.origin;
        let denier = Some(holder).filter(|_| !env.store(holder).is_unreachable);
        let before = std::mem::replace(&mut load.denied_by, denier);
        assert!(
            denier.is_none() || denier != before,
            "the head insists that {holder} has {id}"
        );
        env.tally.note(Event::FetchFailed);
        load.ticket = Some(self.ask(
            env,
            Query::Locate {
                holder,
                ids: vec![id],
            },
        ));
        None
    }

    /// Takes any message that is not an order for a worker or the supervisor.
    pub(super) fn receive(&mut self, env: &mut Env<'_>, message: FromHead) {
        match message {
            FromHead::Heartbeat => self.send(env, ToHead::Heartbeat),
            FromHead::Settled(id, outcome) => self.settle(id, outcome),
            FromHead::Answer(ticket, answer) => drop(self.answers.insert(ticket, *answer)),
            FromHead::Holder(HolderOrder::Free(id)) => {
                let store = env.store(self.origin);
                store.held.remove(&id);
                store.copies.remove(&id);
            }
            FromHead::Holder(HolderOrder::Adopt(values)) => self.adoptions.push(env, values),
            FromHead::Holder(HolderOrder::Probe) => self.send(env, HolderReport::Alive),
            FromHead::Holder(_) | FromHead::Notice(_) => {}
            FromHead::Worker(_) | FromHead::Supervisor(_) => panic!("misaddressed: {message:?}"),
        }
    }

    pub(super) fn finish_adoptions(&mut self, env: &mut Env<'_>) {
        while let Some(values) = self.adoptions.pop(env.now) {
            let adopt = |(id, stored): (Id, Stored)| {
                let word = self.fetch(env, id, &stored);
                env.store(self.origin).copies.remove(&id);
                let copy = word.map(|word| self.hold(env, id, word, stored.len));
                (
                    id,
                    copy.ok_or_else(|| Error::io("cannot fetch", "no answer")),
                )
            };
            let copies = values.into_iter().map(adopt).collect();
            self.send(env, HolderReport::Adopted(copies));
        }
    }

    fn settle(&mut self, id: Id, outcome: Option<Result<Value>>) {
        let Some(slot) = self.refs.get_mut(&id) else {
            return;
        };
        // Only a stored value can move or be lost. An actor also hears again of what it puts again.
        let is_final = matches!(slot, Some(Ok(Value::Inline(_)) | Err(_)));
        assert!(
            !is_final || id.origin != self.origin,
            "{id} was answered twice"
        );
        *slot = Some(outcome.unwrap_or_else(|| Err(Error::released(id))));
    }
}
