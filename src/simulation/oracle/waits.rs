//! Who waits for what, worked out plainly and afresh each time.

use super::{CallRecord, Oracle, TaskState, Waiter, WorkerRecord};
use crate::error::ErrorKind;
use crate::head::Head;
use crate::id::{CallId, ObjectId, Owner};
use crate::protocol::{Target, Until};
use crate::simulation::tally::{Event, Tally};

impl Oracle<'_> {
    fn waiter(&self, call: CallId) -> Option<&Waiter> {
        self.workers
            .values()
            .find_map(|worker| worker.waiters.get(&call))
    }

    fn unfinished_makers(&self, results: &[ObjectId], head: &Head) -> Vec<CallId> {
        let makers = results
            .iter()
            .filter_map(|result| self.makers.get(result).copied());
        makers.filter(|&call| head.is_unfinished(call)).collect()
    }

    /// The calls that must end before `id` can start.
    fn predecessors(&self, id: CallId, head: &Head) -> Vec<CallId> {
        if !head.is_unfinished(id) {
            return Vec::new();
        }
        let record = &self.calls[&id];
        let mut calls = self.unfinished_makers(&record.call.inputs, head);
        if let Some(actor) = record.actor() {
            let is_before = |other: &CallRecord| {
                other.has_same_caller(record)
                    || matches!(other.call.target, Target::Constructor { .. })
            };
            let earlier = self
                .open
                .iter()
                .take_while(|&&other| other != id)
                .map(|other| &self.calls[other]);
            calls.extend(
                earlier
                    .filter(|other| other.actor() == Some(actor) && is_before(other))
                    .map(|it| it.call.id),
            );
            let running = self.actors[&actor]
                .host
                .and_then(|host| self.workers[&host].mailbox.front());
            calls.extend(running.filter(|&&running| running != id));
        }
        calls
    }

    /// Notes `Deadlock` as a cause for each call that can never end.
    pub(in crate::simulation) fn find_deadlocks(&mut self, head: &Head) {
        let has_waiting_method = |worker: &WorkerRecord| {
            worker
                .mailbox
                .front()
                .is_some_and(|call| worker.waiters.contains_key(call))
        };
        if !self.workers.values().any(has_waiting_method) {
            return;
        }
        let waiters = self
            .workers
            .values()
            .flat_map(|worker| worker.waiters.keys());
        let mut stuck: Vec<_> = self
            .open
            .iter()
            .chain(waiters)
            .map(|&call| (call, self.needs(call, head)))
            .collect();
        loop {
            let calls: Vec<_> = stuck.iter().map(|(call, _)| *call).collect();
            let is_unmet = |(awaited, spare): &(Vec<CallId>, usize)| {
                awaited.iter().filter(|call| calls.contains(call)).count() > *spare
            };
            stuck.retain(|(_, needs)| needs.iter().any(is_unmet));
            if stuck.len() == calls.len() {
                break;
            }
        }
        for (call, _) in stuck {
            self.record(call).causes.push(ErrorKind::Deadlock);
        }
    }

    /// Sets of calls that must end for `call` to end, each with how many of them need not.
    fn needs(&self, call: CallId, head: &Head) -> Vec<(Vec<CallId>, usize)> {
        let watches = self
            .waiter(call)
            .into_iter()
            .flat_map(|waiter| waiter.watches.values());
        let waits = watches.filter_map(|(results, until)| match *until {
            Until::Pending(spare) => Some((self.unfinished_makers(results, head), spare as usize)),
            Until::FirstError => Some((self.unfinished_makers(results, head), 0)),
            Until::Room(_) | Until::Deadline => None,
        });
        waits.chain([(self.predecessors(call, head), 0)]).collect()
    }

    /// Everything that `call` waits for, directly or not.
    fn needed_by(&self, call: CallId, head: &Head) -> Vec<CallId> {
        let mut found = vec![call];
        let mut position = 0;
        while let Some(&call) = found.get(position) {
            for other in self
                .needs(call, head)
                .into_iter()
                .flat_map(|(awaited, _)| awaited)
            {
                if !found.contains(&other) {
                    found.push(other);
                }
            }
            position += 1;
        }
        found
    }

    /// After the head has decided, no slot may be free while a task could start in it.
    pub(in crate::simulation) fn check_free_slots(&self, head: &Head, tally: &mut Tally) {
        if self.has_had_surplus {
            return;
        }
        for build in (0..self.plan.builds).map(|build| build.to_string()) {
            let workers = self.workers.values().filter(|worker| worker.build == build);
            let takers: Vec<_> = workers
                .filter(|it| it.is_set_up && !it.is_leaving && it.actor.is_none())
                .collect();
            let ready = self.ready_tasks(&build, head);
            let plain: Vec<_> = ready
                .iter()
                .filter(|task| {
                    self.charges(task) == 0
                        && !task.was_refused
                        && !self.may_be_held_back(task, head)
                })
                .collect();
            let is_kept_from_a_slot = |task: &&CallRecord| {
                self.may_be_held_back(task, head)
                    && takers.iter().any(|worker| worker.tasks.is_empty())
            };
            tally.add(
                Event::FeederHeldBack,
                ready.iter().any(is_kept_from_a_slot).into(),
            );
            let wasted = takers.iter().filter(|worker| {
                plain
                    .iter()
                    .any(|task| self.could_start(worker, task, head, tally))
            });

            // A worker may be left to run empty for each actor that needs one, and for a last attempt
            // if other work has somewhere to go.
            let has_last_attempt = ready.iter().any(|task| self.may_be_last_attempt(task));
            let reserved =
                head.unplaced_actors() + usize::from(has_last_attempt && takers.len() > 1);
            assert!(
                wasted.count() <= reserved,
                "a slot is free, and {:?} is ready",
                plain[0].call.id
            );
        }
    }

    fn ready_tasks(&self, build: &str, head: &Head) -> Vec<&CallRecord> {
        let is_ready = |task: &&CallRecord| {
            let job = &self.jobs[&task.job];
            task.actor().is_none()
                && job.build == build
                && !job.is_congested
                && self
                    .workers
                    .values()
                    .all(|worker| !worker.tasks.contains_key(&task.call.id))
                && self.unfinished_makers(&task.call.inputs, head).is_empty()
        };
        self.open
            .iter()
            .map(|call| &self.calls[call])
            .filter(is_ready)
            .collect()
    }

    /// Whether nobody holds the task's result, and it leads to an actor that has two calls with inputs.
    fn may_be_held_back(&self, task: &CallRecord, head: &Head) -> bool {
        let open = || self.open.iter().map(|call| &self.calls[call]);
        let has_inputs = |call: &&CallRecord| {
            !call.call.inputs.is_empty()
                && self.unfinished_makers(&call.call.inputs, head).is_empty()
        };
        let is_behind = |actor| {
            open()
                .filter(|call| call.actor() == Some(actor))
                .filter(has_inputs)
                .count()
                > 1
        };
        let result = task.call.id.first_result();
        // The refs of a process or a host that has gone are released without a message.
        let is_held = !self.released.contains(&result) && self.is_with_its_first_owner(task);
        // A feeder stays held back when its reader is cancelled, for then nothing needs it at all.
        let mut readers = self
            .calls
            .values()
            .filter(|reader| reader.call.inputs.contains(&result));
        !is_held
            && readers.any(|reader| {
                reader
                    .actor()
                    .map_or_else(|| self.may_be_held_back(reader, head), is_behind)
            })
    }

    fn is_with_its_first_owner(&self, call: &CallRecord) -> bool {
        match call.call.id.namespace().owner() {
            Owner::Peer(peer) => !self.has_left(peer),
            Owner::Actor(actor) => {
                self.actors[&actor].hostings == 1 && self.actors[&actor].host.is_some()
            }
            Owner::Nobody => false,
        }
    }

    fn may_be_last_attempt(&self, task: &CallRecord) -> bool {
        self.charges(task) >= task.call.options.retries.max(1)
    }

    fn could_start(
        &self,
        worker: &WorkerRecord,
        task: &CallRecord,
        head: &Head,
        tally: &mut Tally,
    ) -> bool {
        let is_exclusive = |(other, state): (&CallId, &TaskState)| {
            *state == TaskState::Active && self.may_be_last_attempt(&self.calls[other])
        };
        let taken = worker.count(TaskState::Active) + worker.count(TaskState::Blocked);
        if worker.has_stuck_thread || taken >= worker.slots || worker.tasks.iter().any(is_exclusive)
        {
            return false;
        }
        if worker.waiting() < self.plan.head.limits.crowded_waiters
            && taken + worker.count(TaskState::Throttled) < worker.slots
        {
            return true;
        }
        tally.note(Event::WorkerCrowded);
        let waiting = worker.waiters.iter().filter(|(call, _)| {
            worker
                .tasks
                .get(call)
                .is_some_and(|state| state.is_waiting())
        });
        let (&newest, _) = waiting
            .max_by_key(|(_, waiter)| waiter.number)
            .expect("it is crowded");
        self.needed_by(newest, head).contains(&task.call.id)
    }
}
