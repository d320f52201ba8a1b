//! What this process knows about its own calls, and who waits to hear of them.
//!
//! The table has no thread and no link. It only lists the [`Sleeper`]s that are to be woken.

use rustc_hash::FxHashMap;

pub(crate) use super::quota::{Charge, Quota};
pub(crate) use super::watch::{Goal, Sleeper};
use super::watch::{Watch, Watcher};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, IdMap, ObjectId, Owner};
use crate::net::uplink::Waker;
use crate::protocol::{Answer, Settlement, Ticket, Value, Wait};

pub(crate) struct Table {
    slots: IdMap<ObjectId, Slot>,
    watches: FxHashMap<Ticket, Watch>,
    questions: FxHashMap<Ticket, Question>,
    tickets: u64,
    quota: Quota,
    /// Why nothing more will be heard.
    ended: Option<Error>,
    woken: Vec<Sleeper>,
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

enum Question {
    Open(Option<Waker>),
    Answered(Result<Answer>),
}

impl Table {
    pub(crate) fn new(quota: Quota) -> Self {
        Self {
            slots: IdMap::default(),
            watches: FxHashMap::default(),
            questions: FxHashMap::default(),
            tickets: 0,
            quota,
            ended: None,
            woken: Vec::new(),
        }
    }

    /// Those whose waits have ended since the last call, in that order.
    #[inline]
    pub(crate) fn take_woken(&mut self) -> impl Iterator<Item = Sleeper> {
        self.woken.drain(..)
    }

    /// Records a call with `count` results. If the quota is full it does not, and leaves `waker`.
    #[inline]
    pub(crate) fn try_insert(
        &mut self,
        call: CallId,
        count: u32,
        mut charge: Charge,
        waker: Option<&Waker>,
    ) -> bool {
        if let Some(error) = self.ended.clone() {
            for id in call.results(count) {
                self.insert_settled(id, Err(error.clone()));
            }
            return true;
        }
        if !self.quota.try_add(charge, waker) {
            return false;
        }
        for id in call.results(count) {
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

    pub(crate) fn insert_settled(&mut self, id: ObjectId, outcome: Result<Value>) {
        self.slots.insert(id, Slot::Settled(outcome));
    }

    #[inline]
    pub(crate) fn settle(&mut self, id: ObjectId, settlement: Settlement) {
        let Some(slot) = self.slots.get_mut(id) else {
            return;
        };
        let outcome = match (settlement, &slot) {
            (_, Slot::Settled(Err(_))) => return,
            (Settlement::Value(value), _) => Ok(value),
            (Settlement::Failed(error), _) => Err(error),
            // Nobody will read this, so it need not cost an error's text.
            (
                Settlement::Released,
                Slot::Pending {
                    is_wanted: false, ..
                },
            ) => Ok(Value::Inline(Default::default())),
            (Settlement::Released, _) => Err(Error::released(id)),
        };
        let has_failed = outcome.is_err();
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
        self.woken
            .extend(self.quota.remove(charge).map(Sleeper::Thread));
        self.notify(watcher, has_failed);
    }

    /// Returns whether the head has yet to be told.
    #[inline]
    pub(crate) fn release(&mut self, id: ObjectId) -> bool {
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
                self.notify(watcher, true);
            }
        }
        true
    }

    /// `None` while it is pending.
    #[inline]
    pub(crate) fn outcome(&self, id: ObjectId) -> Option<Result<Value>> {
        match self.slots.get(id) {
            Some(Slot::Settled(outcome)) => Some(outcome.clone()),
            Some(Slot::Pending {
                is_wanted: true, ..
            }) => None,
            _ => Some(Err(Error::released(id))),
        }
    }

    pub(super) fn is_unfinished(&self, id: ObjectId) -> bool {
        matches!(self.slots.get(id), Some(Slot::Pending { .. }))
    }

    /// Whether a `get` of it would wait.
    pub(crate) fn is_pending(&self, id: ObjectId) -> bool {
        matches!(
            self.slots.get(id),
            Some(Slot::Pending {
                is_wanted: true,
                ..
            })
        )
    }

    pub(crate) fn has_failed(&self, id: ObjectId) -> bool {
        !self.is_pending(id) && !matches!(self.slots.get(id), Some(Slot::Settled(Ok(_))))
    }

    fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    /// Starts to collect the positions of `ids` as they finish.
    pub(crate) fn watch(&mut self, ids: impl ExactSizeIterator<Item = ObjectId>) -> Ticket {
        let ticket = self.ticket();
        let mut watch = Watch::new(ids.len());
        for (position, id) in ids.enumerate() {
            if let Some(Slot::Pending {
                is_wanted: true,
                watcher,
                ..
            }) = self.slots.get_mut(id)
            {
                let is_open = |other| self.watches.contains_key(&other);
                *watcher = Some(Watcher::prepend(watcher.take(), ticket, position, is_open));
            } else {
                watch.finish(position, self.has_failed(id), &mut self.woken);
            }
        }
        self.watches.insert(ticket, watch);
        ticket
    }

    pub(crate) fn has_met(&self, watch: Ticket, goal: Goal) -> bool {
        self.watches[&watch].has_met(goal)
    }

    /// The positions that have finished since the last call.
    pub(crate) fn take_finished(&mut self, watch: Ticket) -> Vec<usize> {
        self.watch_mut(watch).take_finished()
    }

    /// Whether the goal is met. If it is not, `waker` is woken once it is.
    pub(super) fn poll(&mut self, watch: Ticket, goal: Goal, waker: &Waker) -> bool {
        self.watch_mut(watch).poll(goal, waker)
    }

    /// What the head must be told, if a call is to wait for `goal`. `ids` are those of the watch.
    pub(crate) fn describe_wait(
        &self,
        watch: Ticket,
        ids: impl Iterator<Item = ObjectId>,
        goal: Goal,
        has_deadline: bool,
    ) -> Wait {
        let state = &self.watches[&watch];
        let results = ids
            .take_while(|_| !state.is_known_to_head())
            .filter(|&id| self.is_pending(id));
        Wait {
            watch,
            results: results.collect(),
            until: state.until(goal, has_deadline),
        }
    }

    /// `call` waits from now on, until the goal is met or it [stops](Self::stop_waiting).
    pub(crate) fn begin_wait(&mut self, watch: Ticket, goal: Goal, call: CallId) {
        self.watch_mut(watch).begin_wait(goal, call);
    }

    pub(crate) fn stop_waiting(&mut self, watch: Ticket) {
        self.watches
            .get_mut(&watch)
            .expect("an open watch")
            .wake(&mut self.woken);
    }

    /// Returns whether the head knows of the watch.
    pub(crate) fn unwatch(&mut self, watch: Ticket) -> bool {
        self.watches
            .remove(&watch)
            .is_some_and(|watch| watch.is_known_to_head())
    }

    fn watch_mut(&mut self, watch: Ticket) -> &mut Watch {
        self.watches.get_mut(&watch).expect("an open watch")
    }

    #[inline]
    fn notify(&mut self, watchers: Option<Watcher>, has_failed: bool) {
        for (ticket, position) in Watcher::unchain(watchers) {
            if let Some(watch) = self.watches.get_mut(&ticket) {
                watch.finish(position, has_failed, &mut self.woken);
            }
        }
    }

    pub(crate) fn open_question(&mut self) -> Ticket {
        let ticket = self.ticket();
        let question = self
            .ended
            .clone()
            .map_or(Question::Open(None), |why| Question::Answered(Err(why)));
        self.questions.insert(ticket, question);
        ticket
    }

    pub(crate) fn answer(&mut self, ticket: Ticket, answer: Result<Answer>) {
        if let Some(question @ Question::Open(_)) = self.questions.get_mut(&ticket)
            && let Question::Open(Some(waker)) =
                std::mem::replace(question, Question::Answered(answer))
        {
            self.woken.push(Sleeper::Thread(waker));
        }
    }

    /// If there is no answer yet, this leaves `waker`.
    pub(crate) fn take_answer(
        &mut self,
        ticket: Ticket,
        waker: Option<&Waker>,
    ) -> Option<Result<Answer>> {
        if let Some(Question::Answered(answer)) = self.questions.remove(&ticket) {
            return Some(answer);
        }
        self.questions
            .insert(ticket, Question::Open(waker.cloned()));
        None
    }

    /// Fails the unfinished calls of an actor that has left this worker.
    pub(crate) fn disown(&mut self, actor: ActorId) {
        let why = Error::new(ErrorKind::ActorDied, "this actor has ended");
        let unfinished = self
            .slots
            .iter()
            .map(|(id, _)| id)
            .filter(|&id| id.owner() == Owner::Actor(actor) && self.is_unfinished(id));
        for id in unfinished.collect::<Vec<_>>() {
            self.settle(id, Settlement::Failed(why.clone()));
        }
    }

    /// Fails everything that still depends on the head, now and later.
    pub(super) fn end(&mut self, why: Error) {
        let why = self.ended.get_or_insert(why).clone();
        let is_final = |slot: &Slot| matches!(slot, Slot::Settled(Ok(Value::Inline(_)) | Err(_)));
        let dependent = self
            .slots
            .iter()
            .filter(|(_, slot)| !is_final(slot))
            .map(|(id, _)| id);
        for id in dependent.collect::<Vec<_>>() {
            self.settle(id, Settlement::Failed(why.clone()));
        }
        for ticket in self.questions.keys().copied().collect::<Vec<_>>() {
            self.answer(ticket, Err(why.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::{Namespace, PeerId};

    #[test]
    fn waits_that_overlap_leave_no_watchers_behind() {
        let mut table = Table::new(Quota::new(1, 1));
        let id = Namespace::from(PeerId::from_number(1)).object(0);
        assert!(table.try_insert(CallId::of_first_result(id), 1, Charge::Free, None));
        let mut open = table.watch([id].into_iter());
        for _ in 0..100 {
            let ended = std::mem::replace(&mut open, table.watch([id].into_iter()));
            table.unwatch(ended);
        }
        let Slot::Pending { watcher, .. } = &table.slots[id] else {
            panic!("it has settled")
        };
        assert_eq!(Watcher::unchain(watcher.clone()).count(), 2);
        table.settle(id, Settlement::Released);
        assert_eq!(table.take_finished(open), [0]);
    }
}
