//! What this process knows about its own calls, and who waits to hear of them.
//!
//! The table has no thread and no link. It only lists the [`Sleeper`]s that are to be woken.

use rustc_hash::FxHashMap;

use super::quota::Receipt;
pub(crate) use super::quota::{Account, Limits, Quota, Size};
pub(crate) use super::watch::{Goal, Sleeper};
use super::watch::{Watch, Watcher};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, IdMap, ObjectId};
use crate::net::uplink::Waker;
use crate::protocol::{Answer, Inlining, Settlement, Ticket, Value, Wait};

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
        receipt: Receipt,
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

    /// Records a call with `count` results. If its account is full, this opens a watch for
    /// [room](Goal::Room) instead.
    #[inline]
    pub(crate) fn try_insert(
        &mut self,
        call: CallId,
        count: u32,
        charge: Option<(Account, Size)>,
    ) -> Result<(), Ticket> {
        if let Some(error) = self.ended.clone() {
            for id in call.results(count) {
                self.insert_settled(id, Err(error.clone()));
            }
            return Ok(());
        }
        let mut receipt = Receipt::Free;
        if let Some((account, size)) = charge {
            let is_unfinished = |id| matches!(self.slots.get(id), Some(Slot::Pending { .. }));
            let charged = self.quota.charge(account, call, size, is_unfinished);
            receipt = charged.ok_or_else(|| self.watch_for_room(account))?;
        }
        for id in call.results(count) {
            let receipt = std::mem::replace(&mut receipt, Receipt::Free);
            self.slots.insert(
                id,
                Slot::Pending {
                    is_wanted: true,
                    receipt,
                    watcher: None,
                },
            );
        }
        Ok(())
    }

    fn watch_for_room(&mut self, account: Account) -> Ticket {
        let ticket = self.ticket();
        let spare = self.quota.block(account, ticket);
        self.watches
            .insert(ticket, Watch::for_room(account, spare as usize));
        ticket
    }

    /// A watch for room, if the driver has spent its share of the head's budget.
    pub(super) fn watch_for_share(&mut self) -> Option<Ticket> {
        self.quota
            .has_driver_spent_its_share()
            .then(|| self.watch_for_room(Account::Driver))
    }

    /// The head has found that a wait for room would never end.
    pub(crate) fn overdraw(&mut self, watch: Ticket) {
        if let Some(watch) = self.watches.get_mut(&watch)
            && let Some(account) = watch.account()
        {
            self.quota.overdraw(account);
            watch.make_room(&mut self.woken);
        }
    }

    pub(crate) fn set_inlining(&mut self, inlining: Inlining) {
        self.quota.set_inlining(inlining);
    }

    /// How many of the driver's own tasks and methods are unfinished.
    pub(super) fn driver_calls(&self) -> u64 {
        self.quota.driver_calls()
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
            (Settlement::FailedAgain { .. }, _) => unreachable!("the session has expanded it"),
            (Settlement::Released, _) => Err(Error::released(id)),
        };
        let has_failed = outcome.is_err();
        let before = std::mem::replace(slot, Slot::Settled(outcome));
        let Slot::Pending {
            is_wanted,
            receipt,
            watcher,
        } = before
        else {
            return;
        };
        if !is_wanted {
            self.slots.remove(id);
        }
        self.quota.refund(receipt, |watch| {
            self.watches
                .get_mut(&watch)
                .expect("an open watch")
                .make_room(&mut self.woken);
        });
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
        let results = match state.account() {
            Some(account) => self
                .quota
                .results(account)
                .filter(|&id| self.is_unfinished(id))
                .collect(),
            None if state.is_known_to_head() => Vec::new(),
            None => ids.filter(|&id| self.is_pending(id)).collect(),
        };
        Wait {
            watch,
            results,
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
        let state = self.watches.remove(&watch).expect("an open watch");
        if let Some(account) = state.account() {
            self.quota.unblock(account, watch);
        }
        state.is_known_to_head()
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
            .in_namespace(actor.into())
            .map(|(id, _)| id)
            .filter(|&id| self.is_unfinished(id));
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
        let mut table = Table::new(Quota::new(Limits {
            calls: 1,
            bytes: 1,
            inline_bytes: 1,
        }));
        let id = Namespace::from(PeerId::from_number(1)).object(0);
        table
            .try_insert(CallId::of_first_result(id), 1, None)
            .unwrap();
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
