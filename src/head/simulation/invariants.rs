//! What must hold of the head's tables between any two of its steps, and in the end.

use crate::head::Head;
use crate::head::objects::State as ObjectState;
use crate::head::status::Progress;
use crate::head::tasks::{State, Task};
use crate::head::workers::Worker;
use crate::id::{Id, Origin};
use crate::protocol::{FromHead, RunKind, Value, WorkerOrder};

impl Head {
    pub(super) fn check(&self) {
        assert!(self.doomed.is_empty(), "doomed calls were left to live");
        let tasks: Vec<_> = self.tasks.iter().collect();
        let mut references = self.check_actors();
        for &(id, task) in &tasks {
            self.check_task(id, task);
            references.extend_from_slice(&task.inputs);
        }
        self.check_objects(&references);
        self.check_progress(&tasks);
        self.workers
            .iter()
            .for_each(|(&origin, worker)| self.check_worker(origin, worker));
        self.check_sent_ahead();
    }

    fn check_task(&self, id: Id, task: &Task) {
        let is_pending = |&id: &Id| self.objects[id].outcome().is_none();
        let is_whole = id
            .parts(task.target.results())
            .all(|part| is_pending(&part));
        assert!(is_whole, "a result of the unfinished {id} has settled");
        let pending = task.inputs.iter().filter(|input| is_pending(input)).count() as u32;
        match task.state {
            State::Waiting { missing } => assert!(missing == pending && missing > 0, "{id} waits"),
            State::Sent { worker } => assert!(self.workers[&worker].runs(id), "{id} is nowhere"),
            State::Ready | State::WithActor => assert_eq!(pending, 0, "{id} lacks inputs"),
        }
    }

    fn check_objects(&self, references: &[Id]) {
        let (mut inline_bytes, mut held, mut pins) = (0, 0, 0);
        for (id, object) in self.objects.iter() {
            if object.pins > 0 {
                let count = references.iter().filter(|&&other| other == id).count();
                assert_eq!(object.pins as usize, count, "the pins of {id}");
                pins += count;
            }
            let ObjectState::Settled(outcome) = &object.state else {
                let maker = self.maker_of(id).and_then(|call| self.tasks.get(call));
                assert!(maker.is_some(), "{id} is pending, and its call has ended");
                continue;
            };
            assert!(object.is_held || object.pins > 0, "nobody needs {id}");
            match outcome {
                Ok(Value::Inline(bytes)) => inline_bytes += bytes.len() as u64,
                Ok(Value::Stored(stored)) => match self.workers.get(&stored.holder.origin) {
                    Some(worker) => {
                        assert_eq!(
                            worker.held.get(&id),
                            Some(&stored.len),
                            "the holder of {id}"
                        );
                        held += 1;
                    }
                    None => assert!(
                        self.jobs.contains_key(&stored.holder.origin),
                        "{id} is lost"
                    ),
                },
                Err(_) => {}
            }
        }
        assert_eq!(
            pins,
            references.len(),
            "some of {references:?} are not pinned"
        );
        assert_eq!(self.counters.inline_bytes, inline_bytes);
        assert_eq!(
            self.workers
                .values()
                .map(|worker| worker.held.len())
                .sum::<usize>(),
            held
        );
    }

    fn check_progress(&self, tasks: &[(Id, &Task)]) {
        for (&driver, job) in &self.jobs {
            let Progress { done, failed, .. } = job.progress;
            let submitted = done + failed;
            let mut counted = Progress {
                submitted,
                done,
                failed,
                ..Progress::default()
            };
            for (_, task) in tasks.iter().filter(|(_, task)| task.driver == driver) {
                counted.enter(task);
                counted.submitted += u64::from(task.is_counted());
            }
            assert_eq!(job.progress, counted);
        }
    }

    fn check_worker(&self, origin: Origin, worker: &Worker) {
        let (mut load, mut waiters) = (0, 0);
        for (id, assignment) in worker.assigned.iter() {
            match assignment.wait {
                Some(_) => waiters += 1,
                None => load += assignment.cost.nanos(),
            }
            let is_here = |task: &Task| task.state == State::Sent { worker: origin };
            assert!(
                self.tasks.get(id).is_none_or(is_here),
                "{id} is also elsewhere"
            );
        }
        assert_eq!((worker.load, worker.waiter_count), (load, waiters));
        assert_eq!(worker.held_bytes, worker.held.values().sum::<u64>());
        assert_eq!(
            worker.adopting,
            self.adopters.values().filter(|&&to| to == origin).count()
        );
        assert!(worker.exclusive.is_none_or(|id| worker.runs(id)));
        assert!(
            worker
                .actor
                .is_none_or(|actor| self.actors.contains_key(&actor))
        );
    }

    /// A task with no retries must have had a free slot when it was sent, and one that has used
    /// up its retries must have the worker to itself.
    fn check_sent_ahead(&self) {
        let mut later = Vec::new();
        for (to, message) in self.outbox.messages.iter().rev() {
            let FromHead::Worker(WorkerOrder::Run(run)) = message else {
                continue;
            };
            let (RunKind::Task(_), Some(worker)) = (run.kind, self.workers.get(to)) else {
                continue;
            };
            let active = worker.active() - later.iter().filter(|&&other| other == to).count();
            assert!(
                run.options.retries > 0 || active <= worker.slots,
                "{} went ahead",
                run.id
            );
            let deaths = self
                .tasks
                .get(run.id)
                .map_or(0, |task| u32::from(task.deaths));
            let is_last_chance = deaths > 0 && deaths == run.options.retries;
            assert!(
                !is_last_chance || worker.active() == 1,
                "{} has company",
                run.id
            );
            later.push(to);
        }
    }

    pub(super) fn means_to_delete(&self, checkpoint: &(Origin, u64)) -> bool {
        self.crews
            .values()
            .any(|crew| crew.stale_checkpoints.contains(checkpoint))
            || self
                .workers
                .values()
                .any(|worker| worker.deleting.contains(checkpoint))
    }

    /// Names a table that is not empty, though every driver has left.
    pub(super) fn leftover(&self) -> Option<&'static str> {
        let workers = |test: fn(&Worker) -> bool| self.workers.values().any(test);
        let tables = [
            ("jobs", !self.jobs.is_empty()),
            ("tasks", self.tasks.len() > 0),
            ("children", !self.children.is_empty()),
            ("objects", self.objects.len() > 0),
            ("cachers", !self.cachers.is_empty()),
            ("adopters", !self.adopters.is_empty()),
            ("entrusted values", !self.entrusting.is_empty()),
            ("actors", !self.actors.is_empty()),
            (
                "doubts",
                self.peers.values().any(|peer| !peer.doubts.is_empty()),
            ),
            ("assignments", workers(|worker| worker.assigned.len() > 0)),
            ("deletions", workers(|worker| !worker.deleting.is_empty())),
            (
                "unavailable workers",
                workers(|worker| !worker.is_available() || worker.is_reserved),
            ),
            (
                "homeless actors",
                self.crews
                    .values()
                    .any(|crew| !crew.homeless_actors.is_empty()),
            ),
            (
                "checkpoints",
                self.crews
                    .values()
                    .any(|crew| !crew.stale_checkpoints.is_empty()),
            ),
        ];
        tables
            .into_iter()
            .find_map(|(name, remains)| remains.then_some(name))
    }
}
