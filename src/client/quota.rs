//! Limits on unfinished calls, past which `remote` waits for room.
//!
//! Each call is charged to one account. A caller is held up only by calls that do not need it to
//! end first: its own tasks, or what this process has sent to the same actor.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::id::{ActorId, CallId, ObjectId, Owner};
use crate::protocol::{Inlining, Parent, Target, Ticket};

/// Shares are this many times smaller while the head's budget is spent, so that many callers fit.
const SHRINKAGE: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Account {
    Driver,
    /// The tasks that a task has called.
    OfTask(CallId),
    /// The tasks that an actor has called, from any of its methods.
    OfActor(ActorId),
    /// What the tasks and the actor of this worker have sent to one actor.
    ToActor(ActorId),
}

impl Account {
    /// `None` for a call that only manages an actor.
    pub(crate) fn for_call(id: CallId, target: Target, parent: Option<Parent>) -> Option<Self> {
        Some(match (target, parent, id.namespace().owner()) {
            _ if !target.is_work() => return None,
            (_, None, _) => Self::Driver,
            (Target::Method(actor), ..) => Self::ToActor(actor),
            (_, _, Owner::Actor(actor)) => Self::OfActor(actor),
            (_, Some(parent), _) => Self::OfTask(parent.call),
        })
    }
}

/// The size of a call's arguments.
#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    /// What passes through the head.
    pub(crate) inline: u32,
    pub(crate) stored: u64,
}

impl Size {
    fn total(self) -> u64 {
        u64::from(self.inline) + self.stored
    }
}

/// What is given back when a call ends.
pub(super) enum Receipt {
    Free,
    Driver(Size),
    Nested(Box<(Account, Size)>),
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) calls: u64,
    pub(crate) bytes: u64,
    /// One account's share of the head's budget.
    pub(crate) inline_bytes: u64,
}

pub(crate) struct Quota {
    limits: Limits,
    driver: Balance,
    nested: FxHashMap<Account, Balance>,
    inlining: Inlining,
}

struct Balance {
    limits: Limits,
    calls: u64,
    bytes: u64,
    inline_bytes: u64,
    /// How many calls are larger than the limit. They are counted apart, so that small ones can pass.
    oversized: u64,
    /// A result of each unfinished call, and of some finished ones. Only a worker needs this.
    results: VecDeque<ObjectId>,
    /// The watches that wait for room, each with how many more calls must end first.
    blocked: Vec<(Ticket, u64)>,
    /// How often an overdraft has doubled the limits.
    doublings: u32,
}

impl Balance {
    fn new(limits: Limits) -> Self {
        Self {
            limits,
            calls: 0,
            bytes: 0,
            inline_bytes: 0,
            oversized: 0,
            results: VecDeque::new(),
            blocked: Vec::new(),
            doublings: 0,
        }
    }

    #[inline]
    fn has_room(&self, size: Size, inlining: Inlining) -> bool {
        let raised = |limit: u64| limit.saturating_mul(1 << self.doublings);
        let fits = if size.total() > self.limits.bytes {
            self.oversized < raised(1)
        } else {
            self.bytes + size.total() <= raised(self.limits.bytes)
        };
        let inline_bytes = match inlining {
            Inlining::All | Inlining::Arguments => self.limits.inline_bytes,
            Inlining::Nothing => self.limits.inline_bytes.div_ceil(SHRINKAGE),
        };
        fits && self.calls < raised(self.limits.calls) && self.inline_bytes <= raised(inline_bytes)
    }

    #[inline]
    fn add(&mut self, size: Size) {
        self.calls += 1;
        self.inline_bytes += u64::from(size.inline);
        if size.total() > self.limits.bytes {
            self.oversized += 1;
        } else {
            self.bytes += size.total();
        }
    }

    #[inline]
    fn remove(&mut self, size: Size, mut unblock: impl FnMut(Ticket)) {
        self.calls -= 1;
        self.inline_bytes -= u64::from(size.inline);
        if size.total() > self.limits.bytes {
            self.oversized -= 1;
        } else {
            self.bytes -= size.total();
        }
        self.blocked.retain_mut(|(watch, remaining)| {
            *remaining -= 1;
            if *remaining == 0 {
                unblock(*watch);
            }
            *remaining > 0
        });
    }
}

impl Quota {
    pub(crate) fn new(limits: Limits) -> Self {
        // A driver stores its arguments rather than wait for ever on their account.
        let driver = Balance::new(Limits {
            inline_bytes: u64::MAX,
            ..limits
        });
        Self {
            limits,
            driver,
            nested: FxHashMap::default(),
            inlining: Inlining::All,
        }
    }

    pub(super) fn set_inlining(&mut self, inlining: Inlining) {
        self.inlining = inlining;
    }

    pub(super) fn driver_calls(&self) -> u64 {
        self.driver.calls
    }

    /// Whether the driver's unfinished calls take up its share of the head's budget.
    pub(super) fn has_driver_spent_its_share(&self) -> bool {
        self.driver.inline_bytes > self.limits.inline_bytes
    }

    fn balance(&mut self, account: Account) -> &mut Balance {
        let limits = match account {
            Account::Driver => return &mut self.driver,
            Account::OfTask(_) | Account::OfActor(_) => self.limits,
            // An actor takes one call at a time, so a long queue gains nothing.
            Account::ToActor(_) => Limits {
                bytes: self.limits.bytes.min(self.limits.inline_bytes),
                ..self.limits
            },
        };
        self.nested
            .entry(account)
            .or_insert_with(|| Balance::new(limits))
    }

    /// `None` if there is no room. `is_unfinished` says which earlier results are still pending.
    #[inline]
    pub(super) fn charge(
        &mut self,
        account: Account,
        call: CallId,
        size: Size,
        is_unfinished: impl Fn(ObjectId) -> bool,
    ) -> Option<Receipt> {
        let inlining = self.inlining;
        let balance = self.balance(account);
        if !balance.has_room(size, inlining) {
            return None;
        }
        balance.add(size);
        if account == Account::Driver {
            return Some(Receipt::Driver(size));
        }
        if balance.results.len() as u64 > 2 * balance.calls {
            balance.results.retain(|&result| is_unfinished(result));
        }
        balance.results.push_back(call.first_result());
        Some(Receipt::Nested(Box::new((account, size))))
    }

    /// Calls `unblock` for each watch whose wait for room is over.
    #[inline]
    pub(super) fn refund(&mut self, receipt: Receipt, unblock: impl FnMut(Ticket)) {
        match receipt {
            Receipt::Free => {}
            Receipt::Driver(size) => self.driver.remove(size, unblock),
            Receipt::Nested(charge) => {
                let (account, size) = *charge;
                let balance = self.balance(account);
                balance.remove(size, unblock);
                if balance.calls == 0 {
                    self.nested.remove(&account);
                }
            }
        }
    }

    /// Has `watch` wait for room in an account that is full. Returns how many of the account's calls
    /// may still be unfinished when that wait ends.
    pub(super) fn block(&mut self, account: Account, watch: Ticket) -> u64 {
        let balance = self.balance(account);
        // A wait costs a task its slot, so it waits for enough room to be worth that.
        let remaining = if account == Account::Driver {
            1
        } else {
            balance.calls.div_ceil(2)
        };
        balance.blocked.push((watch, remaining));
        balance.calls - remaining
    }

    pub(super) fn results(&self, account: Account) -> impl Iterator<Item = ObjectId> {
        self.nested
            .get(&account)
            .into_iter()
            .flat_map(|balance| balance.results.iter().copied())
    }

    /// `watch` waits for room no longer.
    pub(super) fn unblock(&mut self, account: Account, watch: Ticket) {
        let balance = if account == Account::Driver {
            Some(&mut self.driver)
        } else {
            self.nested.get_mut(&account)
        };
        if let Some(balance) = balance {
            balance.blocked.retain(|&(other, _)| other != watch);
        }
    }

    /// Doubles an account's limits, until it is next empty.
    pub(super) fn overdraw(&mut self, account: Account) {
        if let Some(balance) = self.nested.get_mut(&account) {
            balance.doublings = (balance.doublings + 1).min(u64::BITS - 1);
        }
    }
}
