//! What every simulated process has: a link to the head, the real table of its refs, and a store.

use std::time::Duration;

use super::env::Env;
use super::link::{Upward, Wire};
use super::tally::Event;
use crate::client::table::{Limits, Quota, Table};
use crate::error::{Error, Result};
use crate::id::{Namespace, ObjectId, Owner, PeerId};
use crate::protocol::{
    Answer, Contact, FromHead, Hello, HolderOrder, HolderReport, Inlining, Origin, Payload, Pid,
    Query, Role, Settlement, Stored, Ticket, ToHead, Value,
};

pub(super) struct Session {
    pub(super) peer: PeerId,
    pub(super) up: Wire<Upward>,
    /// `None` is the end of the link.
    pub(super) down: Wire<Option<FromHead>>,
    pub(super) table: Table,
    pub(super) next_id: ObjectId,
    /// Until then it can fetch from nobody.
    pub(super) isolated_until: Duration,
    /// Copying takes time.
    adoptions: Wire<Vec<(ObjectId, Stored)>>,
    is_listening: bool,
    inlining: Inlining,
}

/// A value that is being fetched.
pub(super) struct Load {
    id: ObjectId,
    value: Value,
    /// The open question about where it has gone.
    ticket: Option<Ticket>,
    /// The holder that last answered, and did not have it.
    denied_by: Option<PeerId>,
}

impl Load {
    pub(super) fn new(id: ObjectId, value: Value) -> Self {
        Self {
            id,
            value,
            ticket: None,
            denied_by: None,
        }
    }
}

/// A call's inputs, as they are fetched.
pub(super) struct Loads {
    /// Last first.
    pending: Vec<Load>,
    words: Vec<u64>,
}

impl Loads {
    pub(super) fn new(inputs: Vec<(ObjectId, Value)>) -> Self {
        let pending = inputs
            .into_iter()
            .rev()
            .map(|(id, value)| Load::new(id, value));
        Self {
            pending: pending.collect(),
            words: Vec::new(),
        }
    }

    pub(super) fn loaded(words: Vec<u64>) -> Self {
        Self {
            pending: Vec::new(),
            words,
        }
    }

    pub(super) fn poll(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
    ) -> Option<Result<Vec<u64>>> {
        while let Some(load) = self.pending.last_mut() {
            match session.poll(env, load)? {
                Ok(word) => self.words.push(word),
                Err(error) => return Some(Err(error)),
            }
            self.pending.pop();
        }
        Some(Ok(std::mem::take(&mut self.words)))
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

pub(super) fn pid(peer: PeerId) -> Pid {
    Pid(peer.number() as u32)
}

pub(super) fn address(peer: PeerId) -> String {
    format!("worker:{}", peer.number())
}

fn unreachable_holder() -> Error {
    Error::io("cannot fetch", "no answer")
}

impl Session {
    pub(super) fn open(env: &mut Env<'_>, hello: Hello) -> Self {
        let mut session = Self {
            peer: hello.peer,
            up: Wire::new(),
            down: Wire::new(),
            table: Table::new(Quota::new(Limits {
                calls: env.plan.max_queued,
                bytes: u64::MAX,
                inline_bytes: u64::MAX,
            })),
            next_id: Namespace::from(hello.peer).object(0),
            isolated_until: Duration::ZERO,
            adoptions: Wire::new(),
            inlining: Inlining::All,
            is_listening: matches!(hello.role, Role::Worker { .. }),
        };
        session.up.push(env, Upward::Hello(hello));
        session
    }

    pub(super) fn due(&self) -> Duration {
        self.down.due().min(self.adoptions.due())
    }

    pub(super) fn send(&mut self, env: &mut Env<'_>, message: impl Into<ToHead>) {
        self.up.push(env, Upward::Message(message.into()));
    }

    pub(super) fn ask(&mut self, env: &mut Env<'_>, query: Query) -> Ticket {
        let ticket = self.table.open_question();
        self.send(env, ToHead::Ask(ticket, query));
        ticket
    }

    pub(super) fn release(&mut self, env: &mut Env<'_>, id: ObjectId) {
        if self.table.release(id) {
            self.send(env, ToHead::Release(id));
        }
    }

    /// The size at which a result is stored, given the size at which its body would store it.
    pub(super) fn stored_size(&self, planned: Option<u64>) -> Option<u64> {
        planned.or((self.inlining != Inlining::All).then_some(8))
    }

    pub(super) fn publish(
        &self,
        env: &mut Env<'_>,
        id: ObjectId,
        word: u64,
        len: Option<u64>,
    ) -> Value {
        match len {
            Some(len) => Value::Stored(self.hold(env, id, word, len)),
            None => Value::Inline(word.to_le_bytes()[..].into()),
        }
    }

    fn hold(&self, env: &mut Env<'_>, id: ObjectId, word: u64, len: u64) -> Stored {
        let peer = self.peer;
        env.store(peer).held.insert(id, word);
        let holder = Contact {
            peer,
            address: self.is_listening.then(|| address(peer)),
        };
        Stored {
            len,
            origin: Origin {
                holder,
                file: (pid(peer), 0),
            }
            .into(),
        }
    }

    pub(super) fn at_hand(&self, env: &Env<'_>, id: ObjectId) -> Option<u64> {
        let own = &env.stores[self.peer.number() as usize];
        own.held.get(&id).or(own.copies.get(&id)).copied()
    }

    fn fetch(&self, env: &mut Env<'_>, id: ObjectId, stored: &Stored) -> Option<u64> {
        let is_isolated = env.now < self.isolated_until;
        self.at_hand(env, id).or_else(|| {
            let theirs = env.store(stored.holder().peer);
            theirs
                .held
                .get(&id)
                .copied()
                .filter(|_| !theirs.is_unreachable && !is_isolated)
        })
    }

    /// The value, or `None` while the head is being asked where it has gone.
    pub(super) fn poll(&mut self, env: &mut Env<'_>, load: &mut Load) -> Option<Result<u64>> {
        if let Some(ticket) = load.ticket {
            let answer = self.table.take_answer(ticket, None)?;
            load.ticket = None;
            match answer.and_then(|answer| answer.into_locations().remove(0)) {
                Ok(value) => load.value = value,
                Err(error) => return Some(Err(error)),
            }
        }
        let id = load.id;
        let stored = match &load.value {
            Value::Inline(bytes) => return Some(Ok(to_words(bytes).next().expect("a word"))),
            Value::Stored(stored) => stored,
        };
        if let Some(word) = self.fetch(env, id, stored) {
            let own = env.store(self.peer);
            if self.is_listening
                && !own.held.contains_key(&id)
                && own.copies.insert(id, word).is_none()
            {
                self.send(env, HolderReport::Cached(id));
            }
            return Some(Ok(word));
        }
        if env.now < self.isolated_until {
            return Some(Err(unreachable_holder()));
        }
        let holder = stored.holder().peer;
        let denier = (!env.store(holder).is_unreachable).then_some(holder);
        let before = std::mem::replace(&mut load.denied_by, denier);
        assert!(
            denier.is_none() || denier != before,
            "the head insists that {holder:?} has {id:?}"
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
            FromHead::Settled(id, settlement) => self.settle(id, settlement),
            FromHead::ActorLeft(actor) => self.table.disown(actor),
            FromHead::Answer(ticket, answer) => {
                let has_dropped =
                    matches!(&*answer, Ok(Answer::Timeline(timeline)) if timeline.dropped > 0);
                env.tally.add(Event::HistoryDropped, has_dropped.into());
                self.table.answer(ticket, *answer);
            }
            FromHead::Holder(HolderOrder::Free(id)) => {
                let store = env.store(self.peer);
                store.held.remove(&id);
                store.copies.remove(&id);
            }
            FromHead::Holder(HolderOrder::Adopt(values)) => self.adoptions.push(env, values),
            FromHead::Holder(HolderOrder::Probe) => self.send(env, HolderReport::Alive),
            FromHead::Holder(_) | FromHead::Printed(..) => {}
            FromHead::Inline(inlining) => {
                env.tally.note(Event::BudgetChanged);
                self.inlining = inlining;
                self.table.set_inlining(inlining);
            }
            FromHead::Overdraft(watch) => {
                env.tally.note(Event::OverdraftGranted);
                self.table.overdraw(watch);
            }
            FromHead::Notice(text) => env.tally.add(
                Event::DriverHinted,
                text.contains("waiting for a worker").into(),
            ),
            FromHead::Worker(_) | FromHead::Supervisor(_) => panic!("misaddressed: {message:?}"),
        }
    }

    pub(super) fn finish_adoptions(&mut self, env: &mut Env<'_>) {
        while let Some(values) = self.adoptions.pop(env.now) {
            let adopt = |(id, stored): (ObjectId, Stored)| {
                let word = self.fetch(env, id, &stored);
                env.store(self.peer).copies.remove(&id);
                let copy = word.map(|word| self.hold(env, id, word, stored.len));
                (id, copy.ok_or_else(unreachable_holder))
            };
            let copies = values.into_iter().map(adopt).collect();
            self.send(env, HolderReport::Adopted(copies));
        }
    }

    fn settle(&mut self, id: ObjectId, settlement: Settlement) {
        // Only a stored value can move or be lost. An actor also hears again of what it puts again.
        let is_final = matches!(self.table.outcome(id), Some(Ok(Value::Inline(_))));
        assert!(
            !is_final || id.owner() != Owner::Peer(self.peer),
            "{id:?} was answered twice"
        );
        self.table.settle(id, settlement);
    }
}
