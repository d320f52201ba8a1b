//! Saving an actor's state, so that its log can be trimmed.
//!
//! A snapshot counts only once it is somewhere that does not die with a worker: at the checkpoint
//! URI, or else with the head if it is small and with the actor's driver if it is large.

use super::Actor;
use super::hosting::{Host, Sent};
use super::log::{Entry, Fate};
use crate::codec::{self, Data};
use crate::error::{Error, Result};
use crate::head::peers::CrewId;
use crate::head::workers::Phase;
use crate::head::{Head, Known};
use crate::id::{Id, Origin};
use crate::protocol::{Ending, FromHead, Saved, Snapshot, Value, WorkerOrder};

/// A log is worth a snapshot at this size, or at the size of the state if that is more.
const SAVE_AT_BYTES: u64 = 16 << 20;
/// A log that no snapshot relieves is dropped at this size, or at four times the state's.
const MAX_LOG_BYTES: u64 = 256 << 20;

/// A save that a host has been asked for.
pub(super) struct Save {
    pub(super) id: Id,
    /// It covers the calls before this one.
    position: u64,
    /// The call of `checkpoint` that it answers.
    request: Option<Id>,
}

/// A snapshot that does not count yet.
pub(super) struct Travelling {
    pub(super) snapshot: Snapshot,
    position: u64,
    log_bytes: u64,
    len: u64,
}

impl Host {
    fn is_saving(&self) -> bool {
        self.travelling.is_some()
            || self
                .in_flight
                .iter()
                .any(|sent| matches!(sent, Sent::Save(_)))
    }
}

impl Head {
    /// Returns whether it sent one.
    pub(super) fn send_save_if_due(&mut self, origin: Origin) -> bool {
        let Some(
            actor @ Actor {
                host: Some(_),
                is_unsavable: false,
                ..
            },
        ) = self.actors.get_mut(&origin)
        else {
            return false;
        };
        let host = actor.host.as_mut().expect("matched");
        let is_full = actor.log.bytes
            > SAVE_AT_BYTES
                .max(actor.state_bytes)
                .max(host.retry_save_at_bytes)
            && host.next >= actor.log.answered
            && !host.is_saving();
        // Snapshots that kept overtaking each other on their way to the driver would never count.
        let is_periodic = host.travelling.is_none()
            && actor
                .checkpoint_every
                .is_some_and(|every| host.unsaved_calls >= every.get());
        let has_news = host.next > actor.log.start() || actor.log.has_gap;
        let is_due = (is_full || is_periodic || std::mem::take(&mut host.wants_save)) && has_news;
        if is_due {
            self.send_save(origin, None);
        }
        is_due
    }

    pub(super) fn send_save(&mut self, origin: Origin, request: Option<Id>) {
        let (actor, id) = (self.actors.at(origin), self.next_snapshot);
        self.next_snapshot.serial += 1;
        let host = actor.host.as_mut().expect("a hosted actor");
        host.in_flight.push_back(Sent::Save(Save {
            id,
            position: host.next,
            request,
        }));
        (host.unsaved_calls, host.wants_save) = (0, false);
        host.retry_save_at_bytes = actor.log.bytes.saturating_mul(2);
        self.outbox.send(
            host.worker,
            WorkerOrder::Save {
                id,
                must_persist: request.is_some(),
            },
        );
    }

    pub(in crate::head) fn actor_saved(&mut self, worker: Origin, id: Id, saved: Result<Saved>) {
        let Some((
            origin,
            Save {
                position, request, ..
            },
        )) = self.take_save(worker, id)
        else {
            if let Ok(Saved::State {
                state: Some(state), ..
            }) = &saved
            {
                self.discard(id, state);
            }
            return;
        };
        self.stir(origin);
        let actor = self.actors.at(origin);
        let (driver, name) = (actor.driver, actor.type_name.clone());
        let outcome = match saved {
            Ok(Saved::State {
                calls,
                len,
                state,
                checkpoint,
            }) => {
                let next_serial = actor.host.as_ref().expect("it answered").next_serial;
                let snapshot = Snapshot {
                    id,
                    calls,
                    next_serial,
                    state,
                };
                let log_bytes = actor.log.bytes;
                self.secure(
                    origin,
                    Travelling {
                        snapshot,
                        position,
                        log_bytes,
                        len,
                    },
                );
                checkpoint.map(|()| calls)
            }
            Ok(Saved::Unsupported) => {
                actor.is_unsavable = true;
                if request.is_none() && actor.checkpoint_every.is_none() {
                    return;
                }
                Err(Error::codec(format!(
                    "`{name}` has neither serde nor `Codec`, so it has no state to save"
                )))
            }
            Err(error) => Err(error),
        };
        match (request, outcome) {
            (Some(request), outcome) => self.answer_checkpoint(origin, request, position, outcome),
            (None, Err(error)) => self.outbox.send(
                driver,
                FromHead::Notice(format!("a checkpoint of {name} failed: {error}")),
            ),
            (None, Ok(_)) => {}
        }
    }

    fn take_save(&mut self, worker: Origin, id: Id) -> Option<(Origin, Save)> {
        let origin = self.workers[&worker].actor?;
        let in_flight = &mut self.actors.at(origin).host.as_mut()?.in_flight;
        match in_flight.pop_front_if(|sent| matches!(sent, Sent::Save(save) if save.id == id))? {
            Sent::Save(save) => Some((origin, save)),
            Sent::Call { .. } => None,
        }
    }

    fn answer_checkpoint(
        &mut self,
        origin: Origin,
        request: Id,
        position: u64,
        calls: Result<u64>,
    ) {
        let log = &mut self.actors.at(origin).log;
        if position > log.start() {
            log[position - 1].fate = Fate::Skipped;
        }
        let value = calls
            .and_then(|calls| Ok(codec::encode::<u64>(|sink| calls.write(sink))?.to_payload()));
        self.finish(
            request,
            value.map_or_else(Ending::Failed, |value| Ending::Whole(Value::Inline(value))),
        );
    }

    /// Makes a snapshot count: now, or once the driver has it.
    fn secure(&mut self, origin: Origin, new: Travelling) {
        let (id, state) = (new.snapshot.id, new.snapshot.state.clone());
        let actor = self.actors.at(origin);
        let (driver, crew) = (actor.driver, actor.crew);
        if let Some(overtaken) = actor.host.as_mut().expect("it answered").travelling.take() {
            self.unpin(overtaken.snapshot.id);
        }
        let Some(state) = state else {
            self.counters.checkpoints += 1;
            let old = self.actors.at(origin).checkpoint.replace(id.serial);
            self.crews
                .at(crew)
                .stale_checkpoints
                .extend(old.map(|serial| (origin, serial)));
            return self.commit(origin, new);
        };
        self.insert_object(id, Ok(state.clone()), false);
        self.objects[id].pins = 1;
        match state {
            Value::Inline(_) => self.commit(origin, new),
            Value::Stored(stored) => {
                self.move_to_driver(driver, id, *stored);
                self.actors
                    .at(origin)
                    .host
                    .as_mut()
                    .expect("it answered")
                    .travelling = Some(new);
            }
        }
    }

    /// `adopter` has tried to copy the value `id`, which may be a snapshot.
    pub(in crate::head) fn snapshot_adopted(
        &mut self,
        id: Id,
        adopter: Origin,
        outcome: Result<()>,
    ) {
        let awaited = self
            .actors
            .iter_mut()
            .filter(|(_, actor)| actor.driver == adopter)
            .find_map(|(&origin, actor)| {
                Some((
                    origin,
                    actor
                        .host
                        .as_mut()?
                        .travelling
                        .take_if(|new| new.snapshot.id == id)?,
                ))
            });
        let Some((origin, mut new)) = awaited else {
            return;
        };
        self.stir(origin);
        match outcome.and_then(|()| self.objects[id].outcome().expect("settled").clone()) {
            Ok(state) => {
                new.snapshot.state = Some(state);
                self.commit(origin, new);
            }
            Err(error) => {
                self.unpin(id);
                let text = format!(
                    "a snapshot of {} failed: {error}",
                    self.actors[&origin].type_name
                );
                self.outbox.send(adopter, FromHead::Notice(text));
            }
        }
    }

    fn commit(
        &mut self,
        origin: Origin,
        Travelling {
            snapshot,
            position,
            log_bytes,
            len,
        }: Travelling,
    ) {
        let actor = self.actors.at(origin);
        let mut unpinned = actor.submissions.trim(origin, snapshot.next_serial);
        actor.log.has_gap = false;
        unpinned.extend(actor.log.trim(position));
        actor.log.bytes = actor.log.bytes.saturating_sub(log_bytes);
        actor.log.counted.clear();
        actor.state_bytes = len;
        if let Some(host) = &mut actor.host {
            host.retry_save_at_bytes = 0;
        }
        let old = actor
            .snapshot
            .replace(snapshot)
            .filter(|old| old.state.is_some());
        unpinned
            .into_iter()
            .chain(old.map(|old| old.id))
            .for_each(|id| self.unpin(id));
    }

    /// The call at `position` has had its answer, so only a replay needs it now.
    pub(super) fn note_answered(&mut self, origin: Origin, position: u64) {
        let Actor {
            log,
            submissions,
            state_bytes,
            host,
            is_unsavable,
            ..
        } = self.actors.at(origin);
        log.answered = position + 1;
        log.bytes += (size_of::<Entry>() + log[position].arguments.len()) as u64;
        for index in 0..log[position].inputs.len() {
            let input = log[position].inputs[index];
            if let (Some(Ok(value)), true) =
                (self.objects[input].outcome(), log.counted.insert(input))
            {
                log.bytes += value.len() + size_of::<Id>() as u64;
            }
        }
        let host = host.as_ref().expect("it answered");
        // One call may pass the limit alone, and a save gets its chance before that counts.
        let has_tried = *is_unsavable || host.retry_save_at_bytes > 0;
        if (log.has_gap || log.bytes > MAX_LOG_BYTES.max(*state_bytes * 4) && has_tried)
            && !host.is_saving()
        {
            log.has_gap = true;
            log.counted.clear();
            let unpinned = [
                log.trim(position + 1),
                submissions.trim(origin, host.next_serial),
            ]
            .concat();
            unpinned.into_iter().for_each(|id| self.unpin(id));
        }
    }

    pub(in crate::head) fn delete_stale_checkpoints(&mut self, crew: CrewId) {
        let crew = self.crews.at(crew);
        if crew.stale_checkpoints.is_empty() {
            return;
        }
        // A draining worker finishes such errands before it exits.
        let is_there = |origin: &&Origin| self.workers[origin].phase != Phase::Leaving;
        if let Some(&worker) = crew.workers.iter().find(is_there) {
            for checkpoint in std::mem::take(&mut crew.stale_checkpoints) {
                self.delete_checkpoint(worker, checkpoint);
            }
        }
    }

    pub(super) fn delete_checkpoint(&mut self, worker: Origin, (actor, serial): (Origin, u64)) {
        self.workers.at(worker).deleting.insert((actor, serial));
        self.outbox
            .send(worker, WorkerOrder::DeleteCheckpoint { actor, serial });
    }
}
