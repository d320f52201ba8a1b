//! One process's dealings with one head.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::Instant;

use super::chores::Chores;
use super::table::Table;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{Id, Origin};
use crate::net::uplink::{Handler, Uplink, Waker};
use crate::protocol::{Answer, FromHead, HolderOrder, HolderReport, Query, ToHead, WorkerOrder};
use crate::transfer::{Exchange, Holder};
use crate::util::{lock, warn};

/// The worker in which a session lives, if it is not a driver's.
pub(crate) trait Home: Send + Sync {
    fn obey(self: Arc<Self>, order: WorkerOrder);

    /// Nobody will read this value again.
    fn freed(&self, id: Id);

    fn head_lost(&self, why: &str);

    /// As [`Handler::tick`].
    fn tick(self: Arc<Self>, now: Instant) -> Option<Instant>;

    /// `call` is about to wait, for the result `on` if nothing else can wake it.
    fn begin_wait(self: Arc<Self>, call: Id, on: Option<Id>) -> Result<()>;

    /// Returns once `call` may go on.
    fn end_wait(&self, call: Id);

    fn is_cancelled(&self, call: Id) -> bool;
}

/// Makes the ids of a process, or of an actor.
pub(crate) struct IdSource {
    origin: Origin,
    next: AtomicU64,
}

impl IdSource {
    pub(crate) fn new(origin: Origin, next: u64) -> Arc<Self> {
        Arc::new(Self {
            origin,
            next: next.into(),
        })
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    /// The first of `count` new ids.
    #[inline]
    pub(super) fn take(&self, count: u32) -> Id {
        Id {
            origin: self.origin,
            serial: self.next.fetch_add(count.into(), Relaxed),
        }
    }
}

pub(crate) struct Session {
    this: Weak<Self>,
    pub(crate) uplink: Arc<Uplink>,
    pub(crate) exchange: Arc<Exchange>,
    pub(crate) chores: Chores,
    table: Mutex<Table>,
    home: OnceLock<Arc<dyn Home>>,
}

impl Session {
    pub(crate) fn new(uplink: Arc<Uplink>, holder: Holder, config: &Config) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            exchange: Exchange::new(holder, Arc::clone(&uplink)),
            table: Table::new(Arc::clone(&uplink), config).into(),
            uplink,
            chores: Chores::new(),
            home: OnceLock::new(),
        })
    }

    pub(crate) fn set_home(&self, home: Arc<dyn Home>) {
        assert!(self.home.set(home).is_ok(), "a session has one home");
    }

    pub(super) fn home(&self) -> Option<&Arc<dyn Home>> {
        self.home.get()
    }

    #[inline]
    pub(super) fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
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
        self.wait_forever(|waker| self.table().take_answer(ticket, waker))
    }

    /// Ends a driver's session. Whatever is still pending fails.
    pub(crate) fn shut_down(&self) {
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
                self.chores.run(move || {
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
        // Results come in runs, and each run shares one lock.
        let mut table = None;
        for message in messages.drain(..) {
            if let FromHead::Settled(id, outcome) = message {
                table
                    .get_or_insert_with(|| self.table())
                    .settle(id, outcome);
                continue;
            }
            table = None;
            match message {
                FromHead::Worker(order) => {
                    self.home().cloned().expect("sent to workers").obey(order)
                }
                FromHead::Holder(order) => self.obey(order),
                FromHead::Answer(ticket, answer) => self.table().answer(ticket, *answer),
                FromHead::Notice(text) => warn(format_args!("dista: {text}")),
                FromHead::Heartbeat | FromHead::Supervisor(_) | FromHead::Settled(..) => {}
            }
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
