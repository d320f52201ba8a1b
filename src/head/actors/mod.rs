//! Actors: their birth, the order of their calls, their hosts and their end.
//!
//! Every call passes through the head, which gives the calls one order and logs them. A new host
//! starts from the last snapshot and runs the log again.

mod deadlock;
mod entrust;
mod hosting;
#[cfg(test)]
mod invariants;
mod log;
mod replay;
mod snapshots;

use std::collections::VecDeque;
use std::num::NonZeroU64;

use rustc_hash::FxHashMap;

pub(super) use self::entrust::Entrusting;
use self::hosting::Host;
use self::log::{Entry, Log};
use self::replay::Submissions;
use super::fleet::MAX_LOCAL_ACTORS;
use super::peers::CrewId;
use super::tasks::{State, Task};
use super::{Head, Known};
use crate::error::{Error, ErrorKind};
use crate::id::{Id, Origin};
use crate::protocol::{Ending, FunctionId, Payload, Snapshot, Target, Value, WorkerOrder};

/// Whose calls keep their order: a driver's, an actor's, or one task's.
type Caller = (Origin, Option<Id>);

pub(super) struct Actor {
    pub(super) driver: Origin,
    crew: CrewId,
    pub(super) type_name: String,
    constructor: FunctionId,
    checkpoint_every: Option<NonZeroU64>,
    /// How many hosts in a row may die without answering a call.
    retries: u32,
    fruitless_hosts: u32,

    /// Calls that wait for inputs, each with those that its caller made after it.
    lanes: FxHashMap<Caller, VecDeque<Id>>,
    log: Log,
    submissions: Submissions,
    /// Where the log begins. Without one it begins with the constructor.
    snapshot: Option<Snapshot>,
    /// The size of that snapshot.
    state_bytes: u64,
    /// The serial of its last good checkpoint.
    checkpoint: Option<u64>,
    /// Its type has neither serde nor `Codec`.
    is_unsavable: bool,

    host: Option<Host>,
    /// It takes no new calls, and ends when the others have run.
    is_killed: bool,
    is_stirred: bool,
}

impl Actor {
    pub(super) fn is_busy(&self) -> bool {
        self.host
            .as_ref()
            .is_some_and(|host| !host.in_flight.is_empty())
    }

    fn death(&self, why: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::ActorDied,
            format!("actor {} {why}", self.type_name),
        )
    }
}

fn caller(id: Id, task: &Task) -> Caller {
    (id.origin, task.parent.as_deref().copied())
}

fn nothing() -> Ending {
    Ending::Whole(Value::Inline(Payload::default()))
}

impl Head {
    /// Takes a new call that is not a task. `failed_input` is the error of one of its inputs.
    pub(super) fn submit_to_actor(&mut self, id: Id, failed_input: Option<Error>) {
        let task = &self.tasks[id];
        let (origin, target) = (task.actor(id).expect("not a task"), task.target);
        if let Target::Constructor { checkpoint_every } = target {
            self.create_actor(origin, id, checkpoint_every);
        }
        let (task, job) = (&self.tasks[id], &self.jobs[&self.tasks[id].driver]);
        let Some(actor) = self
            .actors
            .get_mut(&origin)
            .filter(|actor| actor.crew == job.crew)
        else {
            let gone = || {
                Error::new(
                    ErrorKind::ActorDied,
                    "the actor was killed, or its driver has left",
                )
            };
            return self
                .doomed
                .push((id, job.epitaphs.get(&origin).cloned().unwrap_or_else(gone)));
        };
        if actor.is_killed {
            self.doomed.push((id, actor.death("was killed")));
        } else if let Some(error) = failed_input {
            self.doom_by_input(id, &error);
        } else if let Target::Kill(_) = target {
            actor.is_killed = true;
            self.finish(id, nothing());
            self.stir(origin);
        } else {
            let is_ready = task.state == State::Waiting { missing: 0 };
            let is_constructor = matches!(target, Target::Constructor { .. });
            if is_constructor || is_ready && !actor.lanes.contains_key(&caller(id, task)) {
                self.append_to_log(origin, id);
            } else {
                actor
                    .lanes
                    .entry(caller(id, task))
                    .or_default()
                    .push_back(id);
            }
            if is_ready {
                self.actor_call_is_ready(origin, id);
            }
        }
    }

    fn create_actor(
        &mut self,
        origin: Origin,
        constructor: Id,
        checkpoint_every: Option<NonZeroU64>,
    ) {
        let (task, name) = (&self.tasks[constructor], self.name_of(constructor));
        let type_name = name
            .rsplit_once("::")
            .map_or(name, |(type_name, _)| type_name)
            .to_owned();
        let job = self.jobs.at(task.driver);
        if self.fleet.is_some() && self.actors.len() >= MAX_LOCAL_ACTORS {
            let text = format!(
                "local mode runs at most {MAX_LOCAL_ACTORS} actors, each in a process; kill some"
            );
            job.epitaphs.insert(
                origin,
                Error::new(ErrorKind::Limit, text).in_task(&type_name),
            );
            return;
        }
        let actor = Actor {
            driver: task.driver,
            crew: job.crew,
            type_name,
            constructor: task.function,
            checkpoint_every,
            retries: task.options.retries,
            fruitless_hosts: 0,
            lanes: FxHashMap::default(),
            log: Log::default(),
            submissions: Submissions::default(),
            snapshot: None,
            state_bytes: 0,
            checkpoint: None,
            is_unsavable: false,
            host: None,
            is_killed: false,
            is_stirred: false,
        };
        self.actors.insert(origin, actor);
    }

    pub(super) fn actor_call_is_ready(&mut self, origin: Origin, id: Id) {
        self.set_state(id, State::WithActor);
        let (task, Some(actor)) = (&self.tasks[id], self.actors.get(&origin)) else {
            return;
        };
        match task.target {
            // Only now, lest the actor take the worker that its inputs need.
            Target::Constructor { .. } => self.crews.at(actor.crew).homeless_actors.push(origin),
            _ if actor.lanes.is_empty() => {}
            _ => self.advance_lane(origin, caller(id, task)),
        }
    }

    fn advance_lane(&mut self, origin: Origin, caller: Caller) {
        while let Some(lane) = self.actors.at(origin).lanes.get_mut(&caller) {
            match lane
                .front()
                .map(|&id| (id, self.tasks.get(id).map(|task| task.state)))
            {
                Some((_, Some(State::Waiting { .. }))) => return,
                Some((id, state)) => {
                    lane.pop_front();
                    if state.is_some() {
                        self.append_to_log(origin, id);
                    }
                }
                None => drop(self.actors.at(origin).lanes.remove(&caller)),
            }
        }
    }

    fn append_to_log(&mut self, origin: Origin, id: Id) {
        let task = &self.tasks[id];
        task.inputs
            .iter()
            .for_each(|&input| self.objects[input].pins += 1);
        self.actors.at(origin).log.push(Entry::new(id, task));
        self.stir(origin);
    }

    /// A call's ref has failed, whether or not the call has run.
    pub(super) fn actor_call_failed(&mut self, origin: Origin, id: Id, task: &Task, error: &Error) {
        let Some(actor) = self.actors.get(&origin) else {
            return;
        };
        if let Target::Constructor { .. } = task.target {
            let why = Error::new(
                ErrorKind::ActorDied,
                format!("actor failed to start: {error}"),
            );
            return self.end_actor(origin, why);
        }
        if let Some(host) = actor
            .host
            .as_ref()
            .filter(|host| host.may_skip(id, &actor.log))
        {
            self.outbox.send(
                host.worker,
                WorkerOrder::Abandon {
                    call: id,
                    evict: false,
                },
            );
        }
        self.advance_lane(origin, caller(id, task));
        self.stir(origin);
    }

    /// Has the actor looked at in the next round of scheduling.
    #[inline]
    fn stir(&mut self, origin: Origin) {
        if !std::mem::replace(&mut self.actors.at(origin).is_stirred, true) {
            self.stirred_actors.push(origin);
        }
    }

    fn actors_of(&self, driver: Origin) -> Vec<Origin> {
        self.actors
            .iter()
            .filter(|(_, actor)| actor.driver == driver)
            .map(|(&origin, _)| origin)
            .collect()
    }

    pub(super) fn stir_actors_of(&mut self, driver: Origin) {
        self.actors_of(driver)
            .into_iter()
            .for_each(|actor| self.stir(actor));
    }

    pub(super) fn end_actors_of(&mut self, driver: Origin) {
        for actor in self.actors_of(driver) {
            self.end_actor(
                actor,
                self.actors[&actor].death("was killed, as its driver has left"),
            );
        }
    }

    /// Fails all of an actor's calls with `why`, and frees all that it has.
    fn end_actor(&mut self, origin: Origin, why: Error) {
        self.leave_host(origin);
        let mut actor = self.actors.remove(&origin).expect("a living actor");
        let crew = self.crews.at(actor.crew);
        crew.homeless_actors.retain(|&other| other != origin);
        crew.stale_checkpoints
            .extend(actor.checkpoint.map(|serial| (origin, serial)));

        let waiting = actor.lanes.values().flatten().copied();
        let unanswered = actor.log.iter().map(|entry| entry.id).chain(waiting);
        self.doomed.extend(
            unanswered
                .filter(|&id| self.tasks.get(id).is_some())
                .map(|id| (id, why.clone())),
        );
        let snapshot = actor
            .snapshot
            .filter(|snapshot| snapshot.state.is_some())
            .map(|snapshot| snapshot.id);
        actor
            .submissions
            .puts(origin)
            .for_each(|id| self.release(id));
        let pinned = [
            actor.log.trim(u64::MAX),
            actor.submissions.trim(origin, u64::MAX),
        ]
        .concat();
        pinned
            .into_iter()
            .chain(snapshot)
            .for_each(|id| self.unpin(id));
        if !actor.is_killed {
            self.jobs.at(actor.driver).epitaphs.insert(origin, why);
        }
    }
}
