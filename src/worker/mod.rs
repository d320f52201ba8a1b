//! A worker: it runs tasks on a fixed pool of threads, or hosts one actor.

mod actor;
mod calls;
mod cpu_clock;
mod execute;
mod heap;
mod life;
mod panics;
mod pool;
mod start;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use self::actor::{Mailbox, Step};
use self::life::Drain;
use self::pool::Pool;
pub(crate) use self::pool::STACK_BYTES;
pub(crate) use self::start::{is_this_process, serve_cluster, serve_local};
use crate::checkpoint::Checkpoints;
use crate::client::{Home, IdSource, Session};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::metrics::Page;
use crate::protocol::{RunKind, Timing, Value, WorkerOrder};
use crate::registry::Decoded;
use crate::util::lock;

struct Worker {
    session: Arc<Session>,
    ids: Arc<IdSource>,
    clock: Clock,
    pool: Pool,
    /// The hosted actor's.
    mailbox: Mutex<Option<Arc<Mailbox>>>,
    /// Inputs that have come ahead of their call.
    early_inputs: Mutex<Vec<(Id, Value)>>,
    decoded: Decoded,
    checkpoints: Option<Checkpoints>,
    /// How the setup functions fared. Calls wait for this.
    setup: OnceLock<Result<(), Error>>,
    drain: Drain,
    life: life::Life,
}

/// Tells the time as the head does.
struct Clock {
    joined: Instant,
    head_time_then: Duration,
}

impl Clock {
    #[inline]
    fn timing(&self, start: Instant, end: Instant, thread: u16) -> Timing {
        let start_nanos = (start - self.joined + self.head_time_then).as_nanos() as u64;
        Timing {
            start_nanos,
            nanos: (end - start).as_nanos() as u64,
            thread,
        }
    }
}

impl Home for Worker {
    #[inline]
    fn obey(self: Arc<Self>, order: WorkerOrder) {
        match order {
            WorkerOrder::Run(mut run) => {
                if !run.inputs.is_empty() {
                    run.inputs
                        .splice(..0, std::mem::take(&mut *lock(&self.early_inputs)));
                }
                match run.kind {
                    RunKind::Task(_) => self.accept(run),
                    RunKind::Actor | RunKind::Replay => self.post(Step::Call(run)),
                }
            }
            WorkerOrder::Inputs(inputs) => lock(&self.early_inputs).extend(inputs),
            WorkerOrder::Recall(count) => self.recall(count as usize),
            WorkerOrder::Abandon { call, evict } => self.abandon(call, evict),
            WorkerOrder::MakeWay(task) => self.make_way(task),
            WorkerOrder::Host(hosting) => self.host(*hosting),
            WorkerOrder::Save { id, must_persist } => self.post(Step::Save { id, must_persist }),
            WorkerOrder::Unhost => self.unhost(),
            WorkerOrder::DeleteCheckpoint { actor, serial } => {
                self.delete_checkpoint(actor, serial)
            }
            WorkerOrder::Drain => self.begin_drain(),
            WorkerOrder::Dismiss(reason) => self.dismissed(reason),
        }
    }

    fn freed(&self, id: Id) {
        if let Some(value) = self.decoded.remove(id) {
            self.session.chores.run(|| panics::discard(value));
        }
    }

    fn head_lost(&self, why: &str) {
        self.rejoin(why);
    }

    fn tick(self: Arc<Self>, now: Instant) -> Option<Instant> {
        self.return_abandoned();
        [self.ring_alarms(now), self.watch_drain(now)]
            .into_iter()
            .flatten()
            .min()
    }

    fn begin_wait(self: Arc<Self>, call: Id, on: Option<Id>) -> Result<()> {
        self.give_up_slot(call, on)
    }

    fn end_wait(&self, call: Id) {
        self.retake_slot(call);
    }

    fn is_cancelled(&self, call: Id) -> bool {
        self.pool.is_cancelled(call)
    }
}

/// The page of a worker, which may not have joined yet.
fn metrics(worker: Option<&Worker>) -> String {
    let gauge = |read: fn(&Worker) -> u64| worker.map_or(0, read);
    let (durations, depth) = worker
        .map(|worker| worker.pool.measure())
        .unwrap_or_default();
    let (results, result_bytes) = worker
        .map(|worker| worker.session.exchange.holdings())
        .unwrap_or_default();

    let mut page = Page::new("dista_worker_");
    page.counter(
        "tasks_finished_total",
        "Tasks and methods run here.",
        durations.count(),
    );
    page.histogram("task_duration_seconds", "Time spent in a call.", &durations);
    page.gauge("queue_depth", "Tasks here that have not ended.", depth);
    page.gauge("results", "Stored results held here.", results);
    page.gauge("result_bytes", "The size of those results.", result_bytes);
    page.gauge(
        "store_bytes",
        "Shared memory in use.",
        gauge(|w| w.session.exchange.store().resident_bytes()),
    );
    page.counter(
        "results_spilled_total",
        "Values written to disk.",
        gauge(|w| w.session.exchange.store().spilled()),
    );
    page.counter(
        "results_adopted_total",
        "Results taken over in drains.",
        gauge(|w| w.session.exchange.adopted()),
    );
    page.gauge(
        "draining",
        "Whether this worker is draining.",
        gauge(|w| w.drain.has_begun().into()),
    );
    page.gauge(
        "hosts_actor",
        "Whether this worker hosts an actor.",
        gauge(|w| lock(&w.mailbox).is_some().into()),
    );
    page.finish()
}
