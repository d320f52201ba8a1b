//! A set of results that someone is waiting on.

use super::quota::Account;
use crate::id::CallId;
use crate::net::uplink::Waker;
use crate::protocol::{Ticket, Until, WaitEnd};

pub(super) struct Watch {
    /// The positions that have finished, and have not been taken.
    finished: Vec<usize>,
    pending: usize,
    has_failure: bool,
    /// What those below wait for.
    goal: Goal,
    thread: Option<Waker>,
    call: Option<CallId>,
    is_known_to_head: bool,
    /// For a watch that is not on results: the full account, and whether it has room again.
    room: Option<(Account, bool)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Goal {
    /// This many have finished, beyond those that were taken.
    Count(usize),
    AllOrFailure,
    Room,
}

/// Someone whose wait has ended.
pub(crate) enum Sleeper {
    Thread(Waker),
    /// Its worker must hear of this before any later order, so that the call has first claim on a slot.
    Call(CallId, WaitEnd),
}

impl Watch {
    pub(super) fn new(results: usize) -> Self {
        Self {
            finished: Vec::new(),
            pending: results,
            has_failure: false,
            goal: Goal::AllOrFailure,
            thread: None,
            call: None,
            is_known_to_head: false,
            room: None,
        }
    }

    /// There is room once only `spare` of the account's calls are unfinished.
    pub(super) fn for_room(account: Account, spare: usize) -> Self {
        Self {
            room: Some((account, false)),
            ..Self::new(spare)
        }
    }

    pub(super) fn account(&self) -> Option<Account> {
        Some(self.room?.0)
    }

    pub(super) fn make_room(&mut self, woken: &mut Vec<Sleeper>) {
        self.room = self.account().map(|account| (account, true));
        self.wake(woken);
    }

    pub(super) fn is_known_to_head(&self) -> bool {
        self.is_known_to_head
    }

    pub(super) fn has_met(&self, goal: Goal) -> bool {
        match goal {
            Goal::Count(count) => self.finished.len() >= count,
            Goal::AllOrFailure => self.pending == 0 || self.has_failure,
            Goal::Room => self.room.is_some_and(|(_, has_room)| has_room),
        }
    }

    /// An unmet goal, in the head's terms.
    pub(super) fn until(&self, goal: Goal, has_deadline: bool) -> Until {
        match goal {
            _ if has_deadline => Until::Deadline,
            Goal::Count(count) => {
                Until::Pending((self.pending + self.finished.len() - count) as u32)
            }
            Goal::AllOrFailure => Until::FirstError,
            Goal::Room => Until::Room(self.pending as u32),
        }
    }

    pub(super) fn take_finished(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.finished)
    }

    pub(super) fn poll(&mut self, goal: Goal, waker: &Waker) -> bool {
        let has_met = self.has_met(goal);
        self.goal = goal;
        self.thread = (!has_met).then(|| waker.clone());
        has_met
    }

    pub(super) fn begin_wait(&mut self, goal: Goal, call: CallId) {
        self.goal = goal;
        self.call = Some(call);
        self.is_known_to_head = true;
    }

    #[inline]
    pub(super) fn finish(&mut self, position: usize, has_failed: bool, woken: &mut Vec<Sleeper>) {
        self.finished.push(position);
        self.pending -= 1;
        self.has_failure |= has_failed;
        if self.has_met(self.goal) {
            self.wake(woken);
        }
    }

    pub(super) fn wake(&mut self, woken: &mut Vec<Sleeper>) {
        let end = if self.pending == 0 {
            WaitEnd::Complete
        } else {
            WaitEnd::Early
        };
        woken.extend(self.call.take().map(|call| Sleeper::Call(call, end)));
        woken.extend(self.thread.take().map(Sleeper::Thread));
    }
}

/// A chain of the watches on one result, each with the result's position in it. Most results have
/// one at most, so that case allocates nothing.
#[derive(Clone)]
pub(super) struct Watcher {
    watch: Ticket,
    position: usize,
    next: Option<Box<Watcher>>,
}

impl Watcher {
    /// Adds to `chain`, and drops the watches in it that are not open.
    pub(super) fn prepend(
        chain: Option<Self>,
        watch: Ticket,
        position: usize,
        is_open: impl Fn(Ticket) -> bool,
    ) -> Self {
        let link = |next: Option<Self>, (watch, position)| {
            Some(Self {
                watch,
                position,
                next: next.map(Box::new),
            })
        };
        // Weeding once for each watch is enough, however often that watch names the result.
        let next = match chain {
            Some(first) if first.watch != watch => Self::unchain(Some(first))
                .filter(|&(other, _)| is_open(other))
                .fold(None, link),
            chain => chain,
        };
        Self {
            watch,
            position,
            next: next.map(Box::new),
        }
    }

    #[inline]
    pub(super) fn unchain(mut chain: Option<Self>) -> impl Iterator<Item = (Ticket, usize)> {
        std::iter::from_fn(move || {
            let Self {
                watch,
                position,
                next,
            } = chain.take()?;
            chain = next.map(|next| *next);
            Some((watch, position))
        })
    }
}
