//! One process's dealings with one head.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Instant;

use super::background::Background;
use super::table::{Limits, Quota, Sleeper, Table};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::heap;
use crate::id::{CallId, Namespace, ObjectId, Owner};
use crate::net::uplink::{Handler, Uplink, Waker};
use crate::output::Console;
use crate::protocol::{
    Answer, FromHead, HolderOrder, HolderReport, Inlining, Query, RecentErrors, ToHead, Wait,
    WaitEnd, Welcome, WorkerOrder,
};
use crate::transfer::{Exchange, Holder};
use crate::util::{counted, lock};

/// The worker in which a session lives, if it is not a driver's.
pub(crate) trait Home: Send + Sync {
    fn obey(&self, orders: &mut dyn Iterator<Item = WorkerOrder>);

    /// All the orders that have come are in, so no task starts that one of them has cancelled.
    fn orders_ended(self: Arc<Self>);

    /// Nobody will read this value again.
    fn freed(&self, id: ObjectId);

    fn head_lost(&self, why: &str);

    /// As [`Handler::tick`].
    fn tick(self: Arc<Self>, now: Instant) -> Option<Instant>;

    /// One of `call`'s threads is about to wait. This and `end_wait` are called under the table's lock.
    fn begin_wait(self: Arc<Self>, call: CallId, wait: Wait) -> Result<()>;

    fn end_wait(self: Arc<Self>, call: CallId, end: WaitEnd);

    /// `call` has found `result` unfinished, and goes on.
    fn want(self: Arc<Self>, call: CallId, result: ObjectId);

    /// Returns once `call`, whose wait has ended, may go on.
    fn await_slot(&self, call: CallId);

    fn is_cancelled(self: Arc<Self>, call: CallId) -> bool;
}

/// Makes the ids of a process, or of an actor.
pub(crate) struct IdSource {
    namespace: Namespace,
    next: AtomicU64,
}

impl IdSource {
    pub(crate) fn new(namespace: Namespace, next: u64) -> Arc<Self> {
        Arc::new(Self {
            namespace,
            next: next.into(),
        })
    }

    pub(super) fn owner(&self) -> Owner {
        self.namespace.owner()
    }

    /// The first of `count` new ids.
    #[inline]
    pub(super) fn take(&self, count: u32) -> ObjectId {
        self.namespace
            .object(self.next.fetch_add(count.into(), Relaxed))
    }
}

pub(crate) struct Session {
    this: Weak<Self>,
    pub(crate) uplink: Arc<Uplink>,
    pub(crate) exchange: Arc<Exchange>,
    pub(crate) background: Background,
    /// What the head last said of its budget.
    pub(super) inlining: Mutex<Inlining>,
    /// The driver has waited in vain for its share of that, and stores its arguments until it has it.
    pub(super) is_stalled: AtomicBool,
    has_budget_recovered: AtomicBool,
    recent_errors: Mutex<RecentErrors>,
    /// The folder in which workers start a job. A cluster's driver does not know it.
    pub(super) workers_folder: OnceLock<super::paths::Folder>,
    pub(crate) console: Console,
    table: Mutex<Table>,
    home: OnceLock<Arc<dyn Home>>,
}

/// The locked table. Before the lock is given up, those whose waits have ended are woken.
pub(super) struct TableGuard<'a> {
    session: &'a Session,
    table: MutexGuard<'a, Table>,
}

impl Deref for TableGuard<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

impl DerefMut for TableGuard<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        &mut self.table
    }
}

impl Drop for TableGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        for sleeper in self.table.take_woken() {
            match sleeper {
                Sleeper::Thread(waker) => self.session.uplink.wake(&waker),
                Sleeper::Call(call, end) => self.session.worker().end_wait(call, end),
            }
        }
    }
}

impl Session {
    pub(crate) fn new(
        uplink: Arc<Uplink>,
        holder: Holder,
        config: &Config,
        welcome: Welcome,
    ) -> Arc<Self> {
        let limits = Limits {
            calls: config.max_queued(),
            bytes: config.max_queued_bytes(),
            inline_bytes: welcome.budget_share,
        };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            exchange: Exchange::new(holder, Arc::clone(&uplink)),
            table: Table::new(Quota::new(limits)).into(),
            uplink,
            background: Background::new(),
            inlining: Inlining::All.into(),
            is_stalled: AtomicBool::new(false),
            has_budget_recovered: false.into(),
            recent_errors: Mutex::default(),
            workers_folder: OnceLock::new(),
            console: Console::new(),
            home: OnceLock::new(),
        })
    }

    pub(crate) fn set_home(&self, home: Arc<dyn Home>) {
        assert!(self.home.set(home).is_ok(), "a session has one home");
    }

    pub(super) fn home(&self) -> Option<&Arc<dyn Home>> {
        self.home.get()
    }

    fn worker(&self) -> Arc<dyn Home> {
        Arc::clone(
            self.home()
                .expect("only a worker has orders and running calls"),
        )
    }

    #[inline]
    pub(super) fn table(&self) -> TableGuard<'_> {
        TableGuard {
            session: self,
            table: lock(&self.table),
        }
    }

    /// As [`Uplink::wait`].
    pub(crate) fn wait<T>(
        &self,
        deadline: Option<Instant>,
        check: impl FnMut(&Waker) -> Option<T>,
    ) -> Option<T> {
        self.uplink.wait(self, deadline, check)
    }

    pub(crate) fn wait_forever<T>(&self, check: impl FnMut(&Waker) -> Option<T>) -> T {
        self.wait(None, check).expect("there is no deadline")
    }

    pub(crate) fn ask(&self, query: Query) -> Result<Answer> {
        let ticket = self.table().open_question();
        self.uplink.send(ToHead::Ask(ticket, query));
        self.wait_forever(|waker| self.table().take_answer(ticket, Some(waker)))
    }

    /// Ends a driver's session. Whatever is still pending fails.
    pub(crate) fn shut_down(&self) {
        // The answer comes after word of every call that has ended or was cancelled by now.
        if { self.table().driver_calls() } > 0 && self.ask(Query::Status).is_ok() {
            let unfinished = self.table().driver_calls();
            if unfinished > 0 {
                let calls = counted(unfinished, "unfinished call");
                self.console.notice(&format!(
                    "the runtime was dropped with {calls}, which it cancels"
                ));
            }
        }
        self.table().end(Error::new(
            ErrorKind::HeadLost,
            "the runtime has been shut down",
        ));
        self.uplink.close(self, "");
    }

    fn obey(&self, order: HolderOrder) {
        match order {
            HolderOrder::Free(id) => {
                self.exchange.free(id);
                if let Some(home) = self.home() {
                    home.freed(id);
                }
            }
            HolderOrder::Adopt(values) => {
                let session = self.this.upgrade().expect("we are alive");
                self.background.run(move || {
                    session
                        .uplink
                        .send(HolderReport::Adopted(session.exchange.adopt(&values)));
                });
            }
            HolderOrder::Probe => self.uplink.send(HolderReport::Alive),
            HolderOrder::Dial(reader) => self.exchange.dial_reader(reader),
            HolderOrder::DialFailed(driver, cause) => self.exchange.dialled_by(driver, Err(cause)),
            HolderOrder::Gone(holder) => self.exchange.forget(holder),
        }
    }
}

impl Handler for Session {
    fn receive(&self, messages: &mut Vec<FromHead>) {
        // Results come in runs, and so do orders. Each run shares one lock.
        let mut messages = messages.drain(..).peekable();
        let mut had_orders = false;
        while let Some(message) = messages.next() {
            match message {
                FromHead::Settled(id, settlement) => {
                    let mut recent_errors = lock(&self.recent_errors);
                    let mut table = self.table();
                    table.settle(id, recent_errors.expand(settlement));
                    while let Some((id, settlement)) =
                        messages.next_if_map(FromHead::into_settlement)
                    {
                        table.settle(id, recent_errors.expand(settlement));
                    }
                }
                FromHead::Worker(order) => {
                    let rest =
                        std::iter::from_fn(|| messages.next_if_map(FromHead::into_worker_order));
                    self.worker().obey(&mut std::iter::once(order).chain(rest));
                    had_orders = true;
                }
                FromHead::Inline(inlining) => {
                    *lock(&self.inlining) = inlining;
                    self.table().set_inlining(inlining);
                    self.has_budget_recovered
                        .store(inlining == Inlining::All, Relaxed);
                }
                // By now the values that filled the budget have been dropped here too.
                FromHead::Heartbeat if self.has_budget_recovered.swap(false, Relaxed) => {
                    self.background.run(heap::give_back)
                }
                FromHead::Overdraft(watch) => self.table().overdraw(watch),
                FromHead::Holder(order) => self.obey(order),
                FromHead::ActorLeft(actor) => self.table().disown(actor),
                FromHead::Answer(ticket, answer) => self.table().answer(ticket, *answer),
                FromHead::Notice(text) => self.console.notice(&text),
                FromHead::Printed(worker, printed) => self.console.show(worker, printed),
                FromHead::Heartbeat | FromHead::Supervisor(_) => {}
            }
        }
        if had_orders {
            self.worker().orders_ended();
        }
    }

    fn closed(&self, why: &str) {
        if let Some(home) = self.home() {
            return home.head_lost(why);
        }
        let text = format!("the head went away ({why}); start a new runtime once it is back");
        self.table().end(Error::new(ErrorKind::HeadLost, text));
        self.exchange.close();
    }

    fn tick(&self, now: Instant) -> Option<Instant> {
        self.home().cloned()?.tick(now)
    }
}
