//! Actors: which exist, who made them, and why those that have ended did.
//!
//! Every call to an actor passes through the head, which gives the calls one order and logs them. A
//! new host starts from the last snapshot and runs the log again. Each [`Actor`] is a state machine
//! of its own, and this table only finds it and clears up after it.

mod actor;
mod host;
mod log;
mod mailbox;
mod replay;
mod snapshots;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

pub(super) use self::actor::{Actor, Birth, Surroundings};
pub(super) use self::mailbox::Caller;
pub(super) use self::replay::{Admission, Submission};
use super::effect::{Effect, Effects};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, JobId};

/// A call to an actor that died longer ago learns only that it is gone.
const DEATH_REASONS: usize = 1024;

#[derive(Default)]
pub(super) struct Actors {
    actors: FxHashMap<ActorId, Record>,
    jobs: FxHashMap<JobId, JobActors>,
    by_maker: BTreeMap<Maker, BTreeSet<ActorId>>,
    /// Actors that may have something to send to their hosts.
    dirty: Vec<ActorId>,
    /// Of the actors that have ended.
    past_counts: Counts,
}

struct Record {
    actor: Actor,
    maker: Option<Maker>,
    is_dirty: bool,
}

#[derive(Default)]
struct JobActors {
    living: BTreeSet<ActorId>,
    /// Why the last few have died, unless they were killed.
    death_reasons: VecDeque<(ActorId, Error)>,
}

impl JobActors {
    fn record_death(&mut self, actor: ActorId, why: Error) {
        self.death_reasons.truncate(DEATH_REASONS - 1);
        self.death_reasons.push_front((actor, why));
    }
}

/// What an actor goes with. A task that runs again makes its actors again, so those of an attempt
/// that is cut short must end. Once no unfinished task stands behind an actor, it is its job's alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Maker {
    Task(CallId),
    Actor(ActorId),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) restarts: u64,
    pub(super) moves: u64,
    pub(super) checkpoints: u64,
}

impl Counts {
    fn plus(self, other: Self) -> Self {
        Self {
            restarts: self.restarts + other.restarts,
            moves: self.moves + other.moves,
            checkpoints: self.checkpoints + other.checkpoints,
        }
    }
}

impl Actors {
    pub(super) fn len(&self) -> usize {
        self.actors.len()
    }

    #[inline]
    pub(super) fn get(&self, id: ActorId) -> Option<&Actor> {
        Some(&self.actors.get(&id)?.actor)
    }

    pub(super) fn type_name(&self, id: ActorId) -> &str {
        self.get(id).map_or("", Actor::type_name)
    }

    pub(super) fn calls_ahead_of(&self, id: ActorId, call: CallId) -> [Option<CallId>; 2] {
        self.get(id)
            .map_or([None; 2], |actor| actor.calls_ahead_of(call))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.actors.is_empty()
    }

    pub(super) fn counts(&self) -> Counts {
        self.actors.values().fold(self.past_counts, |sum, record| {
            sum.plus(record.actor.counts())
        })
    }

    /// What a call of `job` to an actor that does not exist fails with.
    pub(super) fn death_reason(&self, job: JobId, id: ActorId) -> Error {
        let known = self
            .jobs
            .get(&job)
            .and_then(|job| job.death_reasons.iter().find(|(dead, _)| *dead == id));
        let unknown = || {
            Error::new(
                ErrorKind::ActorDied,
                "the actor was killed, or its driver has left",
            )
        };
        known.map_or_else(unknown, |(_, why)| why.clone())
    }

    pub(super) fn create(&mut self, birth: Birth, maker: Option<Maker>) {
        let id = birth.id;
        self.jobs.entry(birth.job).or_default().living.insert(id);
        if let Some(maker) = maker {
            self.by_maker.entry(maker).or_default().insert(id);
        }
        self.actors.insert(
            id,
            Record {
                actor: Actor::new(birth),
                maker,
                is_dirty: false,
            },
        );
    }

    /// The actor `id` will not be made.
    pub(super) fn refuse(&mut self, job: JobId, id: ActorId, why: Error) {
        self.jobs.entry(job).or_default().record_death(id, why);
    }

    /// Applies `change` to an actor, if it lives. An error ends the actor, and is its death reason.
    #[inline]
    pub(super) fn update<T>(
        &mut self,
        id: ActorId,
        effects: &mut Effects,
        change: impl FnOnce(&mut Actor, &mut Effects) -> Result<T>,
    ) -> Option<T> {
        let record = self.actors.get_mut(&id)?;
        if !std::mem::replace(&mut record.is_dirty, true) {
            self.dirty.push(id);
        }
        change(&mut record.actor, effects)
            .map_err(|why| self.end(id, why, effects))
            .ok()
    }

    /// As [`update`](Self::update), for a change that cannot end the actor.
    #[inline]
    pub(super) fn notify(
        &mut self,
        id: ActorId,
        effects: &mut Effects,
        change: impl FnOnce(&mut Actor, &mut Effects),
    ) {
        self.update(id, effects, |actor, effects| {
            change(actor, effects);
            Ok(())
        });
    }

    pub(super) fn touch_all_of(&mut self, job: JobId, effects: &mut Effects) {
        for id in self.living(job) {
            self.notify(id, effects, |_, _| {});
        }
    }

    /// An actor that has changed since it last advanced, and its job.
    pub(super) fn next_dirty(&mut self) -> Option<(ActorId, JobId)> {
        std::iter::from_fn(|| self.dirty.pop())
            .find_map(|id| Some((id, self.actors.get(&id)?.actor.job())))
    }

    pub(super) fn advance(
        &mut self,
        id: ActorId,
        surroundings: Surroundings<'_>,
        effects: &mut Effects,
    ) {
        let record = self.actors.get_mut(&id).expect("a living actor");
        record.is_dirty = false;
        if let Err(why) = record.actor.advance(surroundings, effects) {
            self.end(id, why, effects);
        }
    }

    /// Fails all of an actor's calls with `why`, and frees all that it has.
    pub(super) fn end(&mut self, id: ActorId, why: Error, effects: &mut Effects) {
        let Some(Record { actor, maker, .. }) = self.actors.remove(&id) else {
            return;
        };
        if let Some(maker) = maker
            && let Some(siblings) = self.by_maker.get_mut(&maker)
        {
            siblings.remove(&id);
            if siblings.is_empty() {
                self.by_maker.remove(&maker);
            }
        }
        self.hand_over(Maker::Actor(id), maker);
        self.past_counts = self.past_counts.plus(actor.counts());
        let job = self.jobs.get_mut(&actor.job()).expect("a job with actors");
        job.living.remove(&id);
        if !actor.is_killed() {
            job.record_death(id, why.clone());
        }
        effects.push(Effect::ActorEnded(id, actor.job()));
        actor.end(&why, effects);
    }

    /// `from` has ended in order, so its actors now go with `to`.
    #[inline]
    pub(super) fn hand_over(&mut self, from: Maker, to: Option<Maker>) {
        let Some(actors) = self.by_maker.remove(&from) else {
            return;
        };
        for id in &actors {
            self.actors.get_mut(id).expect("a living actor").maker = to;
        }
        if let Some(to) = to {
            self.by_maker.entry(to).or_default().extend(actors);
        }
    }

    pub(super) fn has_made_any(&self, task: CallId) -> bool {
        self.by_maker.contains_key(&Maker::Task(task))
    }

    /// Ends the actors that the current attempt at `task` has made, and those that they have made.
    pub(super) fn end_those_made_by(&mut self, task: CallId, effects: &mut Effects) {
        // Each one that ends hands its own to the task.
        while let Some(&id) = self
            .by_maker
            .get(&Maker::Task(task))
            .and_then(BTreeSet::first)
        {
            let why = self.actors[&id]
                .actor
                .death("was killed, as the task that made it did not finish");
            self.end(id, why, effects);
        }
    }

    pub(super) fn end_job(&mut self, job: JobId, effects: &mut Effects) {
        for id in self.living(job) {
            let why = self.actors[&id]
                .actor
                .death("was killed, as its driver has left");
            self.end(id, why, effects);
        }
        self.jobs.remove(&job);
    }

    fn living(&self, job: JobId) -> Vec<ActorId> {
        self.jobs
            .get(&job)
            .map_or_default(|job| job.living.iter().copied().collect())
    }

    #[cfg(test)]
    pub(super) fn iter(&self) -> impl Iterator<Item = (ActorId, &Actor)> {
        self.actors.iter().map(|(&id, record)| (id, &record.actor))
    }

    #[cfg(test)]
    pub(super) fn has_no_records(&self) -> bool {
        self.actors.is_empty() && self.jobs.is_empty() && self.by_maker.is_empty()
    }
}
