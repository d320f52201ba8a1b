//! What the head can say about itself: status and metrics. Nothing here changes a table.

use super::Head;
use super::calls::Progress;
use super::placement::{PoolId, Worker};
use crate::id::{ActorId, JobId};
use crate::metrics::Page;
use crate::protocol::{BuildStats, DriverStats, Stats, WorkerStats};
use crate::util::counted;

impl Head {
    pub(super) fn stats(&self) -> Stats {
        let mut pools = self.placement.pools();
        pools.sort_by_key(|&pool| {
            let build = self.placement.build(pool);
            (&build.program, &build.digest)
        });
        let workers = || {
            pools
                .iter()
                .flat_map(|&pool| self.placement.workers_of(pool))
        };
        let totals = self.calls.totals();
        // A dead worker is listed until what it had has been dealt with.
        let is_listed = |worker: &&Worker| {
            worker.is_present() || !worker.is_idle() || self.objects.count_held_by(worker.id()) > 0
        };
        Stats {
            tasks_ready: totals.ready + workers().map(Worker::queued).sum::<usize>() as u64,
            tasks_waiting: totals.waiting,
            tasks_running: workers().map(Worker::running).sum::<usize>() as u64,
            actors_waiting: self.placement.unplaced_actors() as u64,
            tasks_done: totals.done,
            tasks_failed: totals.failed,
            tasks_retried: self.calls.retried(),
            drivers: self
                .jobs
                .ids()
                .filter_map(|job| self.jobs.driver_of(job))
                .count() as u64,
            pipeline: self.settings.pipeline.into(),
            checkpoints: self.settings.has_checkpoint_uri,
            workers: workers()
                .filter(is_listed)
                .map(|worker| self.worker_stats(worker))
                .collect(),
            builds: pools.iter().map(|&pool| self.build_stats(pool)).collect(),
        }
    }

    fn worker_stats(&self, worker: &Worker) -> WorkerStats {
        let actor = worker.actor().and_then(|actor| self.actors.get(actor));
        let running = worker.running() + usize::from(actor.is_some_and(|actor| actor.is_busy()));
        let idle_millis = if running > 0 {
            0
        } else {
            (self.now - worker.progressed_at()).as_millis()
        };
        let site = worker.site();
        WorkerStats {
            address: site.address.clone(),
            node: site.node.clone(),
            registry: site.build.digest.clone(),
            pid: worker.pid().0.into(),
            slots: worker.slots() as u64,
            running: running as u64,
            idle_seconds: idle_millis as f64 / 1e3,
            held_bytes: self.objects.bytes_held_by(worker.id()),
            actor: worker.actor().map_or(0, ActorId::number),
            actor_type: actor.map_or_default(|actor| actor.type_name().to_owned()),
            draining: !worker.is_staying(),
            problem: worker.problem().map(ToString::to_string),
        }
    }

    fn build_stats(&self, pool: PoolId) -> BuildStats {
        let build = self.placement.build(pool);
        BuildStats {
            registry: build.digest.clone(),
            program: build.program.clone(),
            drivers: self
                .placement
                .jobs_of(pool)
                .iter()
                .filter_map(|&job| self.driver_stats(job))
                .collect(),
        }
    }

    fn driver_stats(&self, job: JobId) -> Option<DriverStats> {
        let driver = self.jobs[job].driver()?;
        let Progress {
            submitted,
            done,
            failed,
            ready,
            ..
        } = *self.calls.progress(job);
        Some(DriverStats {
            node: driver.node.clone(),
            pid: driver.pid.0.into(),
            submitted,
            done,
            failed,
            waiting: self
                .placement
                .starvation(job, ready)
                .or_else(|| self.delay(job)),
        })
    }

    /// Why a job that has workers is held up, if it is.
    fn delay(&self, job: JobId) -> Option<String> {
        let progress = self.calls.progress(job);
        match (
            progress.ready + self.placement.sent_ahead(job) as u64,
            progress.waiting,
        ) {
            _ if self.placement.is_congested(job) => {
                Some("the driver is not reading its results".into())
            }
            (ready @ 1.., _) => Some(format!(
                "{} waiting for a free slot",
                counted(ready, "task")
            )),
            (_, waiting @ 1..) => Some(format!("{} waiting for inputs", counted(waiting, "task"))),
            _ => None,
        }
    }

    pub(crate) fn metrics(&self) -> String {
        let stats = self.stats();
        let totals = self.calls.totals();
        let actors = self.actors.counts();
        let workers = |test: fn(&WorkerStats) -> bool| {
            stats.workers.iter().filter(|worker| test(worker)).count()
        };
        let stored = self
            .placement
            .workers()
            .map(|worker| self.objects.count_held_by(worker.id()));
        let outcomes = [
            (r#"{outcome="ok"}"#, totals.done),
            (r#"{outcome="error"}"#, totals.failed),
        ];

        let mut page = Page::new("dista_");
        page.counter(
            "tasks_submitted_total",
            "Tasks and methods called.",
            totals.submitted,
        );
        page.counters("tasks_finished_total", "Tasks and methods ended.", outcomes);
        page.counter(
            "tasks_retried_total",
            "Tasks queued again as their worker left.",
            stats.tasks_retried,
        );
        page.histogram(
            "task_duration_seconds",
            "Time spent in a call.",
            self.history.durations(),
        );
        page.gauge(
            "queue_depth",
            "Tasks ready or running.",
            stats.tasks_ready + stats.tasks_running,
        );
        page.gauge(
            "tasks_ready",
            "Tasks that have their inputs and no slot.",
            stats.tasks_ready,
        );
        page.gauge(
            "tasks_waiting",
            "Tasks that wait for inputs.",
            stats.tasks_waiting,
        );
        page.gauge(
            "tasks_running",
            "Tasks that have started.",
            stats.tasks_running,
        );
        page.gauge(
            "queued_bytes",
            "Inline arguments of unfinished calls.",
            totals.queued_bytes,
        );
        page.gauge("drivers", "Connected drivers.", stats.drivers);
        page.gauge("workers", "Connected workers.", stats.workers.len());
        page.gauge(
            "workers_idle",
            "Workers with no task and no actor.",
            workers(|it| it.running + it.actor == 0),
        );
        page.gauge(
            "workers_draining",
            "Workers that are draining.",
            workers(|it| it.draining),
        );
        page.gauge("objects", "Results, finished or not.", self.objects.len());
        page.gauge(
            "stored_results",
            "Results that workers hold.",
            stored.sum::<usize>(),
        );
        page.gauge(
            "head_result_bytes",
            "Inline results that the head holds.",
            self.objects.inline_bytes(),
        );
        page.counter(
            "results_moved_total",
            "Results handed over in drains.",
            self.moves.drained(),
        );
        page.gauge("actors", "Living actors.", self.actors.len());
        page.gauge(
            "actors_waiting",
            "Actors that need a worker.",
            stats.actors_waiting,
        );
        page.counter(
            "actor_restarts_total",
            "Actors restored after a worker died.",
            actors.restarts,
        );
        page.counter(
            "actors_moved_total",
            "Actors handed over in drains.",
            actors.moves,
        );
        page.counter(
            "checkpoints_total",
            "Checkpoints written.",
            actors.checkpoints,
        );
        page.finish()
    }
}
