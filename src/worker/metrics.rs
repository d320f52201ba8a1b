//! A worker's page of metrics.

use super::Worker;
use crate::metrics::Page;

/// `worker` is `None` until it has joined.
pub(super) fn page(worker: Option<&Worker>) -> String {
    let gauge = |read: fn(&Worker) -> u64| worker.map_or(0, read);
    let durations = worker.map_or_default(|worker| worker.state().durations.clone());
    let (results, result_bytes) =
        worker.map_or_default(|worker| worker.session.exchange.holdings());

    let mut page = Page::new("dista_worker_");
    page.counter(
        "tasks_finished_total",
        "Tasks and methods run here.",
        durations.count(),
    );
    page.histogram("task_duration_seconds", "Time spent in a call.", &durations);
    page.gauge(
        "queue_depth",
        "Tasks here that have not ended.",
        gauge(|it| it.state().core.unfinished() as u64),
    );
    page.gauge("results", "Stored results held here.", results);
    page.gauge("result_bytes", "The size of those results.", result_bytes);
    page.gauge(
        "store_bytes",
        "Shared memory in use.",
        gauge(|it| it.session.exchange.store().resident_bytes()),
    );
    page.counter(
        "results_spilled_total",
        "Values written to disk.",
        gauge(|it| it.session.exchange.store().spilled()),
    );
    page.counter(
        "results_adopted_total",
        "Results taken over in drains.",
        gauge(|it| it.session.exchange.adopted()),
    );
    page.gauge(
        "draining",
        "Whether this worker is draining.",
        gauge(|it| it.state().core.is_draining().into()),
    );
    page.gauge(
        "hosts_actor",
        "Whether this worker hosts an actor.",
        gauge(|it| it.state().core.is_hosting().into()),
    );
    page.finish()
}
