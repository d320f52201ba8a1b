//! What this process knows about its own calls, and who waits to hear of them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::id::{Id, IdMap};
use crate::net::uplink::{Uplink, Waker};
use crate::protocol::{Answer, Ticket, Value};

pub(super) struct Table {
    uplink: Arc<Uplink>,
    slots: IdMap<Slot>,
    watches: FxHashMap<Ticket, Watch>,
    questions: FxHashMap<Ticket, Question>,
    tickets: u64,
    quota: Quota,
    /// Why nothing more will be heard.
    ended: Option<Error>,
}

/// A result is forgotten once it has settled and is not wanted.
enum Slot {
    Pending {
        is_wanted: bool,
        charge: Charge,
        watcher: Option<Watcher>,
    },
    Settled(Result<Value>),
}

/// What a call adds to the quota until it finishes.
#[derive(Clone, Copy)]
pub(super) enum Charge {
    Free,
    Call { argument_bytes: u64 },
}

/// One position in a watch. Most results have one at most, so that case allocates nothing.
struct Watcher {
    watch: Ticket,
    position: usize,
    next: Option<Box<Watcher>>,
}

impl Watcher {
    /// What is left of this chain, without the watches that are not open.
    fn retain(self, is_open: impl Fn(Ticket) -> bool) -> Option<Self> {
        let (mut unseen, mut kept) = (Some(self), None);
        while let Some(Self {
            watch,
            position,
            next,
        }) = unseen
        {
            if is_open(watch) {
                kept = Some(Self {
                    watch,
                    position,
                    next: kept.map(Box::new),
                });
            }
            unseen = next.map(|next| *next);
        }
        kept
    }
}

struct Watch {
    finished: Vec<usize>,
    /// Who sleeps, and until how many have finished.
    sleeper: Option<(Waker, usize)>,
}

enum Question {
    Open(Option<Waker>),
    Answered(Result<Answer>),
}

struct Quota {
    calls: u64,
    bytes: u64,
    max_calls: u64,
    max_bytes: u64,
    /// A call larger than the limit is counted apart, so that small ones can pass it.
    has_oversized: bool,
    blocked: Vec<Waker>,
}

impl Quota {
    fn try_add(&mut self, bytes: u64) -> bool {
        let is_oversized = bytes > self.max_bytes;
        let fits = if is_oversized {
            !self.has_oversized
        } else {
            bytes <= self.max_bytes - self.bytes
        };
        if !fits || self.calls >= self.max_calls {
            return false;
        }
        self.calls += 1;
        self.has_oversized |= is_oversized;
        self.bytes += if is_oversized { 0 } else { bytes };
        true
    }

    fn remove(&mut self, bytes: u64) {
        self.calls -= 1;
        match bytes > self.max_bytes {
            true => self.has_oversized = false,
            false => self.bytes -= bytes,
        }
    }
}

impl Table {
    pub(super) fn new(uplink: Arc<Uplink>, config: &Config) -> Self {
        let quota = Quota {
            calls: 0,
            bytes: 0,
            max_calls: config.max_queued(),
            max_bytes: config.max_queued_bytes(),
            has_oversized: false,
            blocked: Vec::new(),
        };
        Self {
            uplink,
            slots: IdMap::default(),
            watches: FxHashMap::default(),
            questions: FxHashMap::default(),
            tickets: 0,
            quota,
            ended: None,
        }
    }

    /// Records a call with `count` results. If the quota is full it does not, and leaves `waker`.
    #[inline]
    pub(super) fn try_insert(
        &mut self,
        id: Id,
        count: u32,
        charge: Charge,
        waker: Option<&Waker>,
    ) -> bool {
        if let Some(error) = self.ended.clone() {
            id.parts(count)
                .for_each(|id| self.insert_settled(id, Err(error.clone())));
            return true;
        }
        if let Charge::Call { argument_bytes } = charge
            && !self.quota.try_add(argument_bytes)
        {
            let is_new = |waker: &&Waker| !self.quota.blocked.iter().any(|other| other.is(waker));
            self.quota.blocked.extend(waker.filter(is_new).cloned());
            return false;
        }
        let mut charge = charge;
        for id in id.parts(count) {
            let charge = std::mem::replace(&mut charge, Charge::Free);
            self.slots.insert(
                id,
                Slot::Pending {
                    is_wanted: true,
                    charge,
                    watcher: None,
                },
            );
        }
        true
    }

    pub(super) fn insert_settled(&mut self, id: Id, outcome: Result<Value>) {
        self.slots.insert(id, Slot::Settled(outcome));
    }

    #[inline]
    pub(super) fn settle(&mut self, id: Id, outcome: Option<Result<Value>>) {
        let Some(slot) = self.slots.get_mut(id) else {
            return;
        };
        let outcome = outcome.unwrap_or_else(|| match slot {
            // Nobody will read this, so it need not cost a message.
            Slot::Pending {
                is_wanted: false, ..
            } => Ok(Value::Inline(Default::default())),
            _ => Err(Error::released(id)),
        });
        let before = std::mem::replace(slot, Slot::Settled(outcome));
        let Slot::Pending {
            is_wanted,
            charge,
            watcher,
        } = before
        else {
            return;
        };
        if !is_wanted {
            self.slots.remove(id);
        }
        if let Charge::Call { argument_bytes } = charge {
            self.quota.remove(argument_bytes);
            self.quota
                .blocked
                .drain(..)
                .for_each(|waker| self.uplink.wake(&waker));
        }
        self.notify(watcher);
    }

    /// Returns whether the head has yet to be told.
    #[inline]
    pub(super) fn release(&mut self, id: Id) -> bool {
        match self.slots.get_mut(id) {
            None
            | Some(Slot::Pending {
                is_wanted: false, ..
            }) => return false,
            Some(Slot::Settled(_)) => drop(self.slots.remove(id)),
            Some(Slot::Pending {
                is_wanted, watcher, ..
            }) => {
                *is_wanted = false;
                let watcher = watcher.take();
                self.notify(watcher);
            }
        }
        true
    }

    /// `None` while it is pending.
    #[inline]
    pub(super) fn outcome(&self, id: Id) -> Option<Result<Value>> {
        match self.slots.get(id) {
            Some(Slot::Settled(outcome)) => Some(outcome.clone()),
            Some(Slot::Pending {
                is_wanted: true, ..
            }) => None,
            _ => Some(Err(Error::released(id))),
        }
    }

    pub(super) fn is_unfinished(&self, id: Id) -> bool {
        matches!(self.slots.get(id), Some(Slot::Pending { .. }))
    }

    fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Starts to collect the positions of `ids` as they finish.
    pub(super) fn watch(&mut self, ids: impl Iterator<Item = Id>) -> Ticket {
        let (watch, mut finished) = (self.ticket(), Vec::new());
        for (position, id) in ids.enumerate() {
            let Some(Slot::Pending {
                is_wanted: true,
                watcher,
                ..
            }) = self.slots.get_mut(id)
            else {
                finished.push(position);
                continue;
            };
            // Watches that have ended leave their watchers behind, and repeated waits must not
            // pile those up. Once for each watch is enough, however often it names a result.
            let next = match watcher.take() {
                Some(first) if first.watch != watch => {
                    first.retain(|other| self.watches.contains_key(&other))
                }
                next => next,
            };
            *watcher = Some(Watcher {
                watch,
                position,
                next: next.map(Box::new),
            });
        }
        self.watches.insert(
            watch,
            Watch {
                finished,
                sleeper: None,
            },
        );
        watch
    }

    /// Takes the positions collected so far if there are `needed`, and else leaves `waker`.
    pub(super) fn take_finished(
        &mut self,
        watch: Ticket,
        needed: usize,
        waker: Option<&Waker>,
    ) -> Option<Vec<usize>> {
        let watch = self.watches.get_mut(&watch).expect("an open watch");
        let has_enough = watch.finished.len() >= needed;
        watch.sleeper = waker
            .filter(|_| !has_enough)
            .map(|waker| (waker.clone(), needed));
        has_enough.then(|| std::mem::take(&mut watch.finished))
    }

    pub(super) fn unwatch(&mut self, watch: Ticket) {
        self.watches.remove(&watch);
    }

    #[inline]
    fn notify(&mut self, mut watcher: Option<Watcher>) {
        while let Some(Watcher {
            watch,
            position,
            next,
        }) = watcher
        {
            if let Some(Watch { finished, sleeper }) = self.watches.get_mut(&watch) {
                finished.push(position);
                if let Some((waker, _)) = sleeper.take_if(|(_, needed)| finished.len() >= *needed) {
                    self.uplink.wake(&waker);
                }
            }
            watcher = next.map(|next| *next);
        }
    }

    pub(super) fn open_question(&mut self) -> Ticket {
        let ticket = self.ticket();
        let question = self
            .ended
            .clone()
            .map_or(Question::Open(None), |why| Question::Answered(Err(why)));
        self.questions.insert(ticket, question);
        ticket
    }

    pub(super) fn answer(&mut self, ticket: Ticket, answer: Result<Answer>) {
        if let Some(question @ Question::Open(_)) = self.questions.get_mut(&ticket)
            && let Question::Open(Some(waker)) =
                std::mem::replace(question, Question::Answered(answer))
        {
            self.uplink.wake(&waker);
        }
    }

    pub(super) fn take_answer(&mut self, ticket: Ticket, waker: &Waker) -> Option<Result<Answer>> {
        if let Some(Question::Answered(answer)) = self.questions.remove(&ticket) {
            return Some(answer);
        }
        self.questions
            .insert(ticket, Question::Open(Some(waker.clone())));
        None
    }

    /// Fails everything that still depends on the head, now and later.
    pub(super) fn end(&mut self, why: Error) {
        let why = self.ended.get_or_insert(why).clone();
        let is_final = |slot: &Slot| matches!(slot, Slot::Settled(Ok(Value::Inline(_)) | Err(_)));
        for id in self.slots.select(|_, slot| !is_final(slot)) {
            self.settle(id, Some(Err(why.clone())));
        }
        for ticket in self.questions.keys().copied().collect::<Vec<_>>() {
            self.answer(ticket, Err(why.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Builder;
    use crate::id::Origin;

    #[test]
    fn waits_that_overlap_leave_no_watchers_behind() {
        let (uplink, _head) = Uplink::unattended();
        let mut table = Table::new(uplink, &Config::new(Builder::default()).unwrap());
        let id = Id {
            origin: Origin(1),
            serial: 0,
        };
        assert!(table.try_insert(id, 1, Charge::Free, None));
        let mut open = table.watch([id].into_iter());
        for _ in 0..100 {
            let ended = std::mem::replace(&mut open, table.watch([id].into_iter()));
            table.unwatch(ended);
        }
        let Slot::Pending { watcher, .. } = &table.slots[id] else {
            panic!("it has settled")
        };
        assert_eq!(
            std::iter::successors(watcher.as_ref(), |it| it.next.as_deref()).count(),
            2
        );
        table.settle(id, None);
        assert_eq!(table.take_finished(open, 1, None), Some(vec![0]));
    }
}
