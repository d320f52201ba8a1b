//! The head: it decides what runs where, and knows where every result is.
//!
//! [`Head`] does no I/O and reads no clock. It is told the time and what peers have said, and it
//! leaves messages in its outbox. It never decodes a user's value or carries a large one. An event
//! costs what it touches; only a peer's departure looks through the tables. [`server`] is the thin
//! loop that connects it to sockets.

mod actors;
mod blocked;
mod drain;
mod fleet;
mod history;
mod objects;
mod peers;
mod ready;
mod schedule;
mod server;
#[cfg(test)]
mod simulation;
mod start;
mod status;
mod tasks;
mod workers;

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use self::actors::{Actor, Entrusting};
use self::fleet::Fleet;
use self::history::History;
use self::objects::Object;
use self::peers::{Crew, CrewId, Job, Peer};
pub(crate) use self::start::{serve_cluster, serve_local};
use self::status::Counters;
use self::tasks::Task;
use self::workers::Worker;
use crate::error::Error;
use crate::id::{Id, IdMap, Origin};
use crate::protocol::{
    Answer, BEATS_PER_KEEPALIVE, Build, Dismissal, FromHead, Query, Ticket, ToHead, WorkerOrder,
};

pub(crate) const DEFAULT_PIPELINE: u32 = 2;
/// How often the head looks at what no event announces, such as a driver that has waited long.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Settings {
    /// The one build that is let in, or `None` for any.
    pub(crate) build: Option<Build>,
    pub(crate) pipeline: u32,
    pub(crate) keepalive: Duration,
    pub(crate) has_checkpoint_uri: bool,
    /// In local mode, how many workers run tasks.
    pub(crate) local_workers: Option<usize>,
}

/// What the head wants done.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) messages: Vec<(Origin, FromHead)>,
    /// Links to close, so that nothing more is heard from them.
    pub(crate) closings: Vec<Origin>,
    /// The head's process should end, once the messages are written.
    pub(crate) is_finished: bool,
}

impl Outbox {
    #[inline]
    fn send(&mut self, to: Origin, message: impl Into<FromHead>) {
        self.messages.push((to, message.into()));
    }
}

pub(crate) struct Head {
    settings: Settings,
    pub(crate) outbox: Outbox,
    /// The time since the head started.
    now: Duration,
    next_beat: Duration,
    next_sweep: Duration,
    /// When scheduling must look again, even if nothing happens.
    next_review: Option<Duration>,

    peers: FxHashMap<Origin, Peer>,
    crews: FxHashMap<CrewId, Crew>,
    jobs: FxHashMap<Origin, Job>,
    workers: FxHashMap<Origin, Worker>,
    fleet: Option<Fleet>,

    tasks: IdMap<Task>,
    /// The unfinished calls that each running task has made.
    children: FxHashMap<Id, FxHashSet<Id>>,
    /// Tasks that must fail. A list rather than recursion, because chains can be long.
    doomed: Vec<(Id, Error)>,

    objects: IdMap<Object>,
    /// Who has asked to hear when a value is freed.
    cachers: FxHashMap<Id, Vec<Origin>>,
    /// Who is copying a value, in order to hold it.
    adopters: FxHashMap<Id, Origin>,

    actors: FxHashMap<Origin, Actor>,
    /// Actors that may have something to send to their hosts.
    stirred_actors: Vec<Origin>,
    /// Actors' values that are on their way to their drivers.
    entrusting: FxHashMap<Id, Entrusting>,
    /// The id of the next snapshot.
    next_snapshot: Id,

    counters: Counters,
    history: History,
}

impl Head {
    pub(crate) fn new(settings: Settings, origin: Origin) -> Self {
        Self {
            outbox: Outbox::default(),
            now: Duration::ZERO,
            next_beat: settings.keepalive / BEATS_PER_KEEPALIVE,
            next_sweep: SWEEP_INTERVAL,
            next_review: None,
            peers: FxHashMap::default(),
            crews: FxHashMap::default(),
            jobs: FxHashMap::default(),
            workers: FxHashMap::default(),
            fleet: settings.local_workers.map(Fleet::new),
            tasks: IdMap::default(),
            children: FxHashMap::default(),
            doomed: Vec::new(),
            objects: IdMap::default(),
            cachers: FxHashMap::default(),
            adopters: FxHashMap::default(),
            actors: FxHashMap::default(),
            stirred_actors: Vec::new(),
            entrusting: FxHashMap::default(),
            next_snapshot: Id { origin, serial: 0 },
            counters: Counters::default(),
            history: History::default(),
            settings,
        }
    }

    /// Sets the time for the events that follow.
    pub(crate) fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    #[inline]
    pub(crate) fn handle(&mut self, from: Origin, message: ToHead) {
        match message {
            _ if self.outbox.is_finished => {}
            ToHead::Heartbeat => {}
            ToHead::Submit(call) => self.submit(from, call),
            ToHead::Put {
                id,
                outcome,
                parent,
            } => self.put(from, id, outcome, parent),
            ToHead::Release(id) | ToHead::Cancel(id) if !self.is_owner(from, id) => {}
            ToHead::Release(id) => self.release(id),
            ToHead::Cancel(id) => self.cancel(id),
            ToHead::Ask(ticket, query) => self.answer(from, ticket, query),
            ToHead::Holder(report) => self.hear_holder(from, report),
            ToHead::Worker(report) => self.hear_worker(from, report),
            ToHead::Exited { pid, signal } => self.process_exited(pid, signal),
        }
        self.fail_doomed();
    }

    /// Acts on all that has been handled since the last call. Returns when to call again at the
    /// latest.
    pub(crate) fn decide(&mut self) -> Duration {
        if self.outbox.is_finished {
            return self.now;
        }
        if self.now >= self.next_beat {
            self.next_beat = self.now + self.settings.keepalive / BEATS_PER_KEEPALIVE;
            self.beat();
        }
        if self.now >= self.next_sweep {
            self.next_sweep = self.now + SWEEP_INTERVAL;
            self.hint();
            self.unblock_slots();
        }
        self.schedule();
        self.next_beat
            .min(self.next_sweep)
            .min(self.next_review.unwrap_or(Duration::MAX))
    }

    fn answer(&mut self, to: Origin, ticket: Ticket, query: Query) {
        let answer = match query {
            Query::Status => Ok(Answer::Status(self.stats())),
            Query::Timeline(driver) => Ok(Answer::Timeline(self.history.timeline(driver))),
            Query::Drain(address) => self.drain_on_request(&address).map(|()| Answer::Done),
            Query::Locate { holder, ids } => return self.doubt(to, ticket, holder, ids),
            Query::Entrust(id) => return self.entrust(to, ticket, id),
            Query::Stop => {
                self.stop();
                Ok(Answer::Done)
            }
        };
        self.outbox
            .send(to, FromHead::Answer(ticket, answer.into()));
    }

    fn stop(&mut self) {
        // Actors end first, so that their checkpoints go too. Their drivers just lose the head.
        let drivers: Vec<_> = self.jobs.keys().copied().collect();
        drivers
            .iter()
            .for_each(|&driver| self.end_actors_of(driver));
        for crew in self.crews.keys().copied().collect::<Vec<_>>() {
            self.delete_stale_checkpoints(crew);
        }
        self.doomed.clear();
        for &worker in self.workers.keys() {
            self.outbox
                .send(worker, WorkerOrder::Dismiss(Dismissal::Stop));
        }
        self.outbox.is_finished = true;
    }
}

/// Looks up a record that the head's own invariants promise.
trait Known<K, V> {
    fn at(&mut self, key: K) -> &mut V;
}

impl<K: Eq + std::hash::Hash, V> Known<K, V> for FxHashMap<K, V> {
    #[inline]
    #[track_caller]
    fn at(&mut self, key: K) -> &mut V {
        self.get_mut(&key).expect("a known record")
    }
}
