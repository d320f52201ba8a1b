//! What the head can say about itself: status, metrics, and why a job is waiting.

use std::time::Duration;

use super::peers::Job;
use super::tasks::{State, Task};
use super::workers::{Phase, Worker};
use super::{Head, Known};
use crate::id::Origin;
use crate::metrics::{Histogram, Page};
use crate::protocol::{BuildStats, DriverStats, FromHead, Stats, Target, WorkerStats};
use crate::util::counted;

/// How long a driver's work may have no worker before the driver is told why.
const HINT_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Counters {
    /// Of all drivers, past and present. Only the totals are kept up.
    pub(super) progress: Progress,
    pub(super) retried: u64,
    pub(super) inline_bytes: u64,
    pub(super) results_moved: u64,
    pub(super) actor_restarts: u64,
    pub(super) actors_moved: u64,
    pub(super) checkpoints: u64,
    pub(super) durations: Histogram,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    pub(super) submitted: u64,
    pub(super) done: u64,
    pub(super) failed: u64,
    /// Tasks in those states.
    pub(super) waiting: u64,
    pub(super) ready: u64,
    /// The inline arguments of unfinished calls.
    pub(super) queued_bytes: u64,
}

impl Progress {
    #[inline]
    pub(super) fn enter(&mut self, task: &Task) {
        self.queued_bytes += task.arguments.len() as u64;
        if let Some(count) = self.tally(task) {
            *count += 1;
        }
    }

    #[inline]
    pub(super) fn leave(&mut self, task: &Task) {
        self.queued_bytes -= task.arguments.len() as u64;
        if let Some(count) = self.tally(task) {
            *count -= 1;
        }
    }

    #[inline]
    fn tally(&mut self, task: &Task) -> Option<&mut u64> {
        match (task.state, task.target) {
            (State::Waiting { .. }, Target::Task(_)) => Some(&mut self.waiting),
            (State::Ready, _) => Some(&mut self.ready),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn finished(&mut self, has_succeeded: bool) {
        if has_succeeded {
            self.done += 1;
        } else {
            self.failed += 1;
        }
    }

    pub(super) fn unfinished(&self) -> u64 {
        self.submitted - self.done - self.failed
    }
}

impl Head {
    pub(super) fn stats(&self) -> Stats {
        let mut crews: Vec<_> = self.crews.values().collect();
        crews.sort_by_key(|crew| (&crew.build.program, &crew.build.digest));
        let of_jobs = |count: fn(&Progress) -> u64| {
            self.jobs
                .values()
                .map(|job| count(&job.progress))
                .sum::<u64>()
        };
        let of_workers =
            |count: fn(&Worker) -> usize| self.workers.values().map(count).sum::<usize>() as u64;
        let workers = crews
            .iter()
            .flat_map(|crew| &crew.workers)
            .map(|origin| &self.workers[origin]);
        Stats {
            tasks_ready: of_jobs(|progress| progress.ready) + of_workers(Worker::queued),
            tasks_waiting: of_jobs(|progress| progress.waiting),
            tasks_running: of_workers(|worker| worker.assigned.len() - worker.queued()),
            actors_waiting: crews
                .iter()
                .map(|crew| crew.homeless_actors.len() as u64)
                .sum(),
            tasks_done: self.counters.progress.done,
            tasks_failed: self.counters.progress.failed,
            tasks_retried: self.counters.retried,
            drivers: self.jobs.len() as u64,
            pipeline: self.settings.pipeline.into(),
            checkpoints: self.settings.has_checkpoint_uri,
            workers: workers
                // A dead worker is listed until what it had has been dealt with.
                .filter(|worker| worker.phase != Phase::Leaving || !worker.is_empty())
                .map(|worker| self.worker_stats(worker))
                .collect(),
            builds: Vec::from_iter(crews.iter().map(|crew| {
                BuildStats {
                    registry: crew.build.digest.clone(),
                    program: crew.build.program.clone(),
                    drivers: crew
                        .jobs
                        .iter()
                        .map(|&driver| self.driver_stats(driver))
                        .collect(),
                }
            })),
        }
    }

    fn worker_stats(&self, worker: &Worker) -> WorkerStats {
        let actor = worker.actor.map(|actor| &self.actors[&actor]);
        let running = worker.assigned.len() - worker.queued()
            + usize::from(actor.is_some_and(|actor| actor.is_busy()));
        WorkerStats {
            address: worker.site.address.clone(),
            node: worker.site.node.clone(),
            registry: worker.site.build.digest.clone(),
            pid: worker.pid.0.into(),
            slots: worker.slots as u64,
            running: running as u64,
            idle_seconds: if running > 0 {
                0.0
            } else {
                (self.now - worker.progressed_at).as_millis() as f64 / 1e3
            },
            held_bytes: worker.held_bytes,
            actor: worker.actor.map_or(0, |actor| actor.0),
            actor_type: actor
                .map(|actor| actor.type_name.clone())
                .unwrap_or_default(),
            draining: !worker.is_live(),
        }
    }

    fn driver_stats(&self, driver: Origin) -> DriverStats {
        let job = &self.jobs[&driver];
        let Progress {
            submitted,
            done,
            failed,
            ..
        } = job.progress;
        let waiting = self
            .starvation(driver)
            .or_else(|| delay(job, self.sent_ahead(driver)));
        DriverStats {
            node: job.node.clone(),
            pid: job.pid.0.into(),
            submitted,
            done,
            failed,
            waiting,
        }
    }

    /// How many of a driver's tasks are on workers that have no slot for them. Where drivers share
    /// a worker this is an upper bound, because only the worker knows which tasks have started.
    fn sent_ahead(&self, driver: Origin) -> u64 {
        let is_its = |id| self.tasks.get(id).is_some_and(|task| task.driver == driver);
        let members = &self.crews[&self.jobs[&driver].crew].workers;
        let backed_up = members
            .iter()
            .map(|it| &self.workers[it])
            .filter(|it| it.queued() > 0);
        backed_up
            .map(|it| {
                it.assigned
                    .select(|id, _| is_its(id))
                    .len()
                    .min(it.queued()) as u64
            })
            .sum()
    }

    /// Why no worker can take a driver's work, if that is so.
    fn starvation(&self, driver: Origin) -> Option<String> {
        let job = &self.jobs[&driver];
        let crew = &self.crews[&job.crew];
        let actors = crew
            .homeless_actors
            .iter()
            .filter(|actor| self.actors[actor].driver == driver)
            .count();
        let work = match (job.progress.ready, actors) {
            (0, 0) => return None,
            (0, actors) => counted(actors, "actor"),
            (tasks, _) => counted(tasks, "task"),
        };
        let workers = || crew.workers.iter().map(|origin| &self.workers[origin]);
        let strangers = self.workers.len() - crew.workers.len();
        let why = if workers().any(Worker::is_available) {
            return None;
        } else if workers().any(Worker::is_live) {
            "every worker of this build hosts an actor; start another".into()
        } else if !crew.workers.is_empty() {
            "every worker of this build is draining; start another".into()
        } else if strangers > 0 {
            let (strangers, build) = (counted(strangers, "worker"), &crew.build);
            format!(
                "the head has {strangers} of another build, and none of {build}; start one from this binary"
            )
        } else {
            "the head has no worker; start this binary with DISTA_ROLE=worker and DISTA_HEAD".into()
        };
        Some(format!("{work} waiting for a worker: {why}"))
    }

    /// Tells each driver, once, that its work has had no worker for a while.
    pub(super) fn hint(&mut self) {
        let unhinted = self.jobs.iter().filter(|(_, job)| !job.was_hinted);
        for (driver, why) in unhinted
            .map(|(&driver, _)| (driver, self.starvation(driver)))
            .collect::<Vec<_>>()
        {
            let job = self.jobs.at(driver);
            let Some(why) = why else {
                job.starved_since = None;
                continue;
            };
            if self.now - *job.starved_since.get_or_insert(self.now) >= HINT_AFTER {
                job.was_hinted = true;
                self.outbox.send(driver, FromHead::Notice(why));
            }
        }
    }

    pub(crate) fn metrics(&self) -> String {
        let (stats, counters) = (self.stats(), &self.counters);
        let workers = |test: fn(&WorkerStats) -> bool| {
            stats.workers.iter().filter(|worker| test(worker)).count()
        };
        let queued_bytes: u64 = self
            .jobs
            .values()
            .map(|job| job.progress.queued_bytes)
            .sum();
        let outcomes = [
            (r#"{outcome="ok"}"#, stats.tasks_done),
            (r#"{outcome="error"}"#, stats.tasks_failed),
        ];

        let mut page = Page::new("dista_");
        page.counter(
            "tasks_submitted_total",
            "Tasks and methods called.",
            counters.progress.submitted,
        );
        page.counters("tasks_finished_total", "Tasks and methods ended.", outcomes);
        page.counter(
            "tasks_retried_total",
            "Tasks queued again as their worker left.",
            counters.retried,
        );
        page.histogram(
            "task_duration_seconds",
            "Time spent in a call.",
            &counters.durations,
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
            queued_bytes,
        );
        page.gauge("drivers", "Connected drivers.", stats.drivers);
        page.gauge("workers", "Connected workers.", stats.workers.len());
        page.gauge(
            "workers_idle",
            "Workers with no task and no actor.",
            workers(|w| w.running + w.actor == 0),
        );
        page.gauge(
            "workers_draining",
            "Workers that are draining.",
            workers(|w| w.draining),
        );
        page.gauge("objects", "Results, finished or not.", self.objects.len());
        page.gauge(
            "stored_results",
            "Results that workers hold.",
            self.workers.values().map(|w| w.held.len()).sum::<usize>(),
        );
        page.gauge(
            "head_result_bytes",
            "Inline results that the head holds.",
            counters.inline_bytes,
        );
        page.counter(
            "results_moved_total",
            "Results handed over in drains.",
            counters.results_moved,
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
            counters.actor_restarts,
        );
        page.counter(
            "actors_moved_total",
            "Actors handed over in drains.",
            counters.actors_moved,
        );
        page.counter(
            "checkpoints_total",
            "Checkpoints written.",
            counters.checkpoints,
        );
        page.finish()
    }
}

/// Why a job that has workers is held up, if it is.
fn delay(job: &Job, sent_ahead: u64) -> Option<String> {
    match (job.progress.ready + sent_ahead, job.progress.waiting) {
        _ if job.is_congested => Some("the driver is not reading its results".into()),
        (ready @ 1.., _) => Some(format!(
            "{} waiting for a free slot",
            counted(ready, "task")
        )),
        (_, waiting @ 1..) => Some(format!("{} waiting for inputs", counted(waiting, "task"))),
        _ => None,
    }
}
