//! Finding an actor a worker, feeding it its log, and going on when that worker goes.

use std::collections::VecDeque;

use super::log::{Entry, Fate, Log};
use super::snapshots::{Save, Travelling};
use super::{Actor, nothing};
use crate::error::{Error, ErrorKind};
use crate::head::peers::CrewId;
use crate::head::schedule::{Cost, WINDOW_NANOS};
use crate::head::tasks::send_run;
use crate::head::workers::Departure;
use crate::head::{Head, Known};
use crate::id::{Id, Origin};
use crate::protocol::{Activity, Done, Ending, Hosting, Run, RunKind, Target, WorkerOrder};
use crate::util::counted;

/// An actor's stay on one worker.
pub(super) struct Host {
    pub(super) worker: Origin,
    /// The position of the next call to send.
    pub(super) next: u64,
    /// What it has been sent, in the order that it answers.
    pub(super) in_flight: VecDeque<Sent>,
    load: u64,
    /// The serial of the next id that the actor makes there.
    pub(super) next_serial: u64,
    /// The result that the running call waits for.
    pub(super) awaits: Option<Id>,
    /// Methods sent since the last save.
    pub(super) unsaved_calls: u64,
    /// The size of the log at which a save is next tried, if the last one failed.
    pub(super) retry_save_at_bytes: u64,
    /// The log is at risk, or the actor is about to move.
    pub(super) wants_save: bool,
    /// A snapshot that is on its way to the driver.
    pub(super) travelling: Option<Travelling>,
    /// Its worker drains, and it can go elsewhere.
    pub(super) is_moving: bool,
}

pub(super) enum Sent {
    Call { id: Id, position: u64, cost: Cost },
    Save(Save),
}

impl Host {
    /// The position of the call that is running, if that is `call`.
    pub(super) fn position_of_running(&self, call: Id) -> Option<u64> {
        match self.in_flight.front()? {
            &Sent::Call { id, position, .. } if id == call => Some(position),
            _ => None,
        }
    }

    /// Whether the worker has `call`, and is free not to run it.
    pub(super) fn may_skip(&self, call: Id, log: &Log) -> bool {
        self.in_flight.iter().any(|sent| {
            matches!(*sent, Sent::Call { id, position, .. } if id == call && log[position].fate == Fate::Open)
        })
    }
}

impl Head {
    /// Gives free workers to actors. On a cluster, an actor that finds none reserves one, so that
    /// a flood of tasks cannot starve it. In local mode one is being forked for it.
    pub(in crate::head) fn place_actors(&mut self, id: CrewId) {
        let (crew, is_local) = (self.crews.at(id), self.fleet.is_some());
        if crew.homeless_actors.is_empty() && !std::mem::take(&mut crew.has_reservations) {
            return;
        }
        crew.workers
            .iter()
            .for_each(|&origin| self.workers.at(origin).is_reserved = false);
        let mut workers: Vec<_> = crew
            .workers
            .iter()
            .copied()
            .filter(|origin| self.workers[origin].is_available())
            .collect();
        workers.sort_by_key(|origin| {
            let worker = &self.workers[origin];
            (worker.active(), worker.waiter_count, worker.held_bytes)
        });
        for (actor, origin) in crew.homeless_actors.clone().into_iter().zip(workers) {
            // On a cluster, tasks that only wait may stay: they may be waiting for this actor.
            let worker = self.workers.at(origin);
            if worker.active() == 0 && (!is_local || worker.waiter_count == 0) {
                self.host(actor, origin);
            } else if !is_local {
                worker.is_reserved = true;
                self.crews.at(id).has_reservations = true;
            }
        }
    }

    fn host(&mut self, origin: Origin, worker: Origin) {
        let actor = self.actors.at(origin);
        self.crews
            .at(actor.crew)
            .homeless_actors
            .retain(|&other| other != origin);
        self.workers.at(worker).actor = Some(origin);
        actor.host = Some(Host {
            worker,
            next: actor.log.start(),
            in_flight: VecDeque::new(),
            load: 0,
            next_serial: actor
                .snapshot
                .as_ref()
                .map_or(0, |snapshot| snapshot.next_serial),
            awaits: None,
            unsaved_calls: 0,
            retry_save_at_bytes: 0,
            wants_save: false,
            travelling: None,
            is_moving: false,
        });
        let hosting = Hosting {
            actor: origin,
            constructor: actor.constructor,
            snapshot: actor.snapshot.clone(),
        };
        self.outbox.send(worker, WorkerOrder::Host(hosting.into()));
        self.stir(origin);
    }

    pub(in crate::head) fn set_moving(&mut self, origin: Origin, is_moving: bool) {
        let host = self
            .actors
            .at(origin)
            .host
            .as_mut()
            .expect("a worker's actor");
        host.wants_save |= is_moving && !host.is_moving;
        host.is_moving = is_moving;
        self.stir(origin);
    }

    pub(in crate::head) fn advance_actors(&mut self) {
        while let Some(origin) = self.stirred_actors.pop() {
            if let Some(actor) = self.actors.get_mut(&origin) {
                actor.is_stirred = false;
                self.advance(origin);
                self.fail_doomed();
            }
        }
    }

    fn advance(&mut self, origin: Origin) {
        while self.send_save_if_due(origin) || self.send_next_call(origin) {}
        let Some(actor) = self.actors.get(&origin) else {
            return;
        };
        if actor.is_killed && self.has_run_everything(actor) {
            self.end_actor(origin, actor.death("was killed"));
        } else if actor.host.as_ref().is_some_and(|host| {
            host.is_moving && host.in_flight.is_empty() && host.travelling.is_none()
        }) {
            self.counters.actors_moved += 1;
            self.seek_new_host(origin);
        }
    }

    fn has_run_everything(&self, actor: &Actor) -> bool {
        let is_wanted = |position| {
            let Entry { id, target, .. } = actor.log[position];
            // A constructor alone is not worth waiting for a worker.
            self.tasks.get(id).is_some()
                && (actor.host.is_some() || !matches!(target, Target::Constructor { .. }))
        };
        let mut unanswered = actor.log.answered.max(actor.log.start())..actor.log.end();
        actor.lanes.is_empty()
            && !unanswered.any(is_wanted)
            && actor
                .host
                .as_ref()
                .is_none_or(|host| host.travelling.is_none())
    }

    /// Moves on by one call of the log, if the host has room. Returns whether it did.
    fn send_next_call(&mut self, origin: Origin) -> bool {
        let Some(Actor {
            host: Some(host),
            log,
            driver,
            ..
        }) = self.actors.get(&origin)
        else {
            return false;
        };
        let has_room =
            host.in_flight.len() < self.settings.pipeline as usize || host.load < WINDOW_NANOS;
        let is_held_back = host.is_moving || self.jobs[driver].is_congested;
        if host.next == log.end() || !has_room || is_held_back {
            return false;
        }
        let (position, entry) = (host.next, &log[host.next]);
        let (id, fate, target, failed_input) = (
            entry.id,
            entry.fate,
            entry.target,
            self.failed_input(&entry.inputs),
        );
        let is_wanted = self.tasks.get(id).is_some();
        let actor = self.actors.at(origin);
        let host = actor.host.as_mut().expect("seen above");
        host.next += 1;
        match (fate, failed_input) {
            (Fate::Skipped, _) => {}
            (Fate::Open, _) if !is_wanted => actor.log[position].fate = Fate::Skipped,
            (Fate::Open, Some(error)) => {
                actor.log[position].fate = Fate::Skipped;
                self.doom_by_input(id, &error);
            }
            (_, Some(error)) => {
                let why = actor.death(format!(
                    "cannot be restored, as a call's input failed: {error}"
                ));
                self.end_actor(origin, why);
            }
            _ if matches!(target, Target::Checkpoint(_)) => self.send_save(origin, Some(id)),
            (_, None) => {
                let Entry {
                    function,
                    arguments,
                    inputs,
                    options,
                    ..
                } = &actor.log[position];
                let kind = if is_wanted {
                    RunKind::Actor
                } else {
                    RunKind::Replay
                };
                let driver = Some(actor.driver).filter(|&driver| driver != id.origin);
                let (function, arguments, options) = (*function, arguments.clone(), *options);
                let run = Run {
                    id,
                    kind,
                    function,
                    arguments,
                    inputs: Vec::new(),
                    options,
                    driver,
                };
                let bytes = send_run(&self.objects, &mut self.outbox, host.worker, run, inputs);
                let cost = self.crews[&actor.crew].cost(function, bytes);
                host.in_flight.push_back(Sent::Call { id, position, cost });
                host.load += cost.nanos();
                host.unsaved_calls += u64::from(matches!(target, Target::Method(_)));
            }
        }
        true
    }

    /// A worker has finished a call that is none of its tasks.
    pub(in crate::head) fn actor_call_done(&mut self, worker: Origin, done: Done) {
        let Some((origin, position)) = self.running_on(worker, done.id) else {
            return self.discard_ending(done.id, done.ending);
        };
        self.stir(origin);
        let actor = self.actors.at(origin);
        let host = actor.host.as_mut().expect("it runs there");
        if let Some(Sent::Call { cost, .. }) = host.in_flight.pop_front() {
            host.load -= cost.nanos();
        }
        let (next_serial, entry) = (host.next_serial, &mut actor.log[position]);
        let (function, target) = (entry.function, entry.target);
        let checked = actor
            .submissions
            .check_end(entry.fate, &done.ending, next_serial);
        if let Err(why) = checked {
            let why = actor.death(format!("cannot be restored: {why}"));
            self.discard_ending(done.id, done.ending);
            return self.end_actor(origin, why);
        }
        if matches!(entry.fate, Fate::Answered { .. }) {
            return;
        }

        let has_run = !matches!(done.ending, Ending::NotRun(_));
        entry.fate = if has_run {
            Fate::Answered { next_serial }
        } else {
            Fate::Skipped
        };
        actor.fruitless_hosts = 0;
        let driver = actor.driver;
        self.note_answered(origin, position);
        self.observe(worker, driver, function, Activity::ActorCall, &done);
        match (target, done.ending) {
            (Target::Constructor { .. }, Ending::Whole(_)) => self.finish(done.id, nothing()),
            (_, ending) => self.finish(done.id, ending),
        }
    }

    /// The actor on `worker` and the position of `call`, if that is what the actor is running.
    pub(super) fn running_on(&self, worker: Origin, call: Id) -> Option<(Origin, u64)> {
        let origin = self.workers.get(&worker)?.actor?;
        Some((
            origin,
            self.actors[&origin]
                .host
                .as_ref()?
                .position_of_running(call)?,
        ))
    }

    pub(in crate::head) fn restore_failed(
        &mut self,
        worker: Origin,
        origin: Origin,
        cause: &Error,
    ) {
        if self.workers[&worker].actor == Some(origin) {
            self.end_actor(
                origin,
                self.actors[&origin].death(format!("cannot be restored: {cause}")),
            );
        }
    }

    pub(in crate::head) fn host_died(&mut self, origin: Origin, departure: Departure, how: &str) {
        let actor = self.actors.at(origin);
        actor.fruitless_hosts += u32::from(actor.is_busy() && departure != Departure::Overrun);
        if actor.fruitless_hosts > actor.retries {
            let attempts = counted(actor.fruitless_hosts, "attempt");
            let why = match (actor.log.answered, &actor.snapshot) {
                (0, None) => Error::new(
                    ErrorKind::ActorDied,
                    format!("actor failed to start: {how} ({attempts})"),
                ),
                _ => actor.death(format!(
                    "lost its worker without finishing a call ({attempts}): {how}"
                )),
            };
            return self.end_actor(origin, why);
        }
        self.counters.actor_restarts += 1;
        self.seek_new_host(origin);
    }

    fn seek_new_host(&mut self, origin: Origin) {
        self.leave_host(origin);
        let actor = self.actors.at(origin);
        if actor.log.has_gap {
            let why = match actor.is_unsavable {
                true => {
                    "cannot be restored: its log passed its limit, and its type has neither serde nor `Codec`"
                }
                false => {
                    "cannot be restored: its log passed its limit, and its state could not be saved"
                }
            };
            let why = actor.death(why);
            return self.end_actor(origin, why);
        }
        self.crews.at(actor.crew).homeless_actors.push(origin);
        self.hold_for_replay(origin);
        self.stir(origin);
    }

    /// Ends an actor's stay on its worker, dead or alive.
    pub(super) fn leave_host(&mut self, origin: Origin) {
        let actor = self.actors.at(origin);
        let Some(host) = actor.host.take() else {
            return;
        };
        if let Some(worker) = self.workers.get_mut(&host.worker) {
            worker.actor = None;
            worker.progress(self.now);
            self.outbox.send(host.worker, WorkerOrder::Unhost);
        }
        // A save that was never reported may have left a file, whole or torn.
        let unreported = host.in_flight.iter().filter_map(|sent| match sent {
            Sent::Save(save) => Some((origin, save.id.serial)),
            Sent::Call { .. } => None,
        });
        if self.workers.contains_key(&host.worker) {
            // Any other worker might delete the file before this one writes it.
            unreported.for_each(|checkpoint| self.delete_checkpoint(host.worker, checkpoint));
        } else {
            self.crews
                .at(actor.crew)
                .stale_checkpoints
                .extend(unreported);
        }
        if let Some(travelling) = host.travelling {
            self.unpin(travelling.snapshot.id);
        }
        // The refs that the actor had were in that process.
        self.release_all_of(origin);
    }
}
