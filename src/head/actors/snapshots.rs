//! Saving an actor's state, so that its log can be trimmed.
//!
//! A snapshot counts only once it is *secured*, somewhere that does not die with a worker: at the
//! checkpoint URI, or else with the head if it is small and with the actor's driver if it is large.

use super::actor::Actor;
use super::host::{Host, Sent};
use crate::codec::{self, Data};
use crate::error::{Error, Result};
use crate::head::effect::{Effect, Effects};
use crate::head::objects::Pins;
use crate::head::placement::PoolId;
use crate::head::settings::Limits;
use crate::id::{CallId, SnapshotId};
use crate::protocol::{Ending, Save, Saved, Snapshot, Value, WorkerOrder};

#[derive(Default)]
pub(super) struct Snapshots {
    /// Where the log begins. Without one it begins with the constructor.
    latest: Option<(Snapshot, Pins)>,
    state_bytes: u64,
    /// The last good checkpoint.
    checkpoint: Option<SnapshotId>,
    next_serial: u64,
    /// The actor's type has neither serde nor `Codec`.
    is_unsupported: bool,
}

/// How far one host is with saving.
#[derive(Default)]
pub(super) struct Saving {
    /// Methods sent since the last save.
    pub(super) unsaved_calls: u64,
    /// The log is at risk, or the actor is about to move.
    pub(super) is_wanted: bool,
    /// The size of the log at which a save is next tried, if the last one has not been secured.
    retry_at_bytes: u64,
    /// A snapshot on its way to the driver.
    pub(super) unsecured: Option<Unsecured>,
}

/// A save that a host has been asked for.
pub(super) struct PendingSave {
    pub(super) id: SnapshotId,
    /// It covers the calls before this one.
    position: u64,
    /// The call of `checkpoint` that it answers.
    request: Option<CallId>,
}

pub(super) struct Unsecured {
    snapshot: Snapshot,
    pins: Pins,
    position: u64,
    log_bytes: u64,
    state_bytes: u64,
}

impl Unsecured {
    pub(super) fn into_pins(self) -> Pins {
        self.pins
    }

    #[cfg(test)]
    pub(super) fn pins(&self) -> &Pins {
        &self.pins
    }
}

impl Snapshots {
    pub(super) fn latest(&self) -> Option<&Snapshot> {
        Some(&self.latest.as_ref()?.0)
    }

    pub(super) fn is_unsupported(&self) -> bool {
        self.is_unsupported
    }

    pub(super) fn clear(self, pool: PoolId, effects: &mut Effects) {
        if let Some((_, pins)) = self.latest {
            effects.unpin(pins);
        }
        if let Some(checkpoint) = self.checkpoint {
            effects.push(Effect::CheckpointStale(pool, checkpoint));
        }
    }

    #[cfg(test)]
    pub(super) fn pins(&self) -> Option<&Pins> {
        Some(&self.latest.as_ref()?.1)
    }
}

impl Host {
    fn is_saving(&self) -> bool {
        self.saving.unsecured.is_some() || self.saves().next().is_some()
    }
}

impl Actor {
    /// Returns whether it asked for a save.
    #[inline]
    pub(super) fn save_if_due(&mut self, limits: &Limits, effects: &mut Effects) -> bool {
        let Some(host) = self
            .place
            .host_mut()
            .filter(|_| !self.snapshots.is_unsupported)
        else {
            return false;
        };
        let threshold = limits
            .snapshot_at_bytes
            .max(self.snapshots.state_bytes)
            .max(host.saving.retry_at_bytes);
        let is_full =
            self.log.bytes() > threshold && host.next >= self.log.answered() && !host.is_saving();
        // Snapshots that kept overtaking each other on their way to the driver would never count.
        let is_periodic = host.saving.unsecured.is_none()
            && self
                .birth
                .checkpoint_every
                .is_some_and(|every| host.saving.unsaved_calls >= every.get());
        let has_news = host.next > self.log.start() || self.log.has_gap();
        let is_due =
            (is_full || is_periodic || std::mem::take(&mut host.saving.is_wanted)) && has_news;
        if is_due {
            self.send_save(None, effects);
        }
        is_due
    }

    pub(super) fn send_save(&mut self, request: Option<CallId>, effects: &mut Effects) {
        let id = SnapshotId {
            actor: self.birth.id,
            serial: self.snapshots.next_serial,
        };
        self.snapshots.next_serial += 1;
        let host = self.place.host_mut().expect("a hosted actor");
        host.in_flight.push_back(Sent::Save(PendingSave {
            id,
            position: host.next,
            request,
        }));
        host.saving.unsaved_calls = 0;
        host.saving.is_wanted = false;
        host.saving.retry_at_bytes = self.log.bytes().saturating_mul(2);
        effects.send(
            host.worker,
            WorkerOrder::Save(Save {
                id,
                must_persist: request.is_some(),
            }),
        );
    }

    /// Whether the save `id` is what its host is working on.
    pub(in crate::head) fn is_awaiting(&self, id: SnapshotId) -> bool {
        let next = self.place.host().and_then(|host| host.in_flight.front());
        matches!(next, Some(Sent::Save(save)) if save.id == id)
    }

    /// The host has finished the save that [is awaited](Self::is_awaiting). `pins` keep its state.
    pub(in crate::head) fn saved(
        &mut self,
        saved: Result<Saved>,
        pins: Pins,
        effects: &mut Effects,
    ) {
        let host = self.place.host_mut().expect("it has answered");
        let Some(Sent::Save(PendingSave {
            id,
            position,
            request,
        })) = host.in_flight.pop_front()
        else {
            unreachable!("a save was awaited")
        };
        let calls = match saved {
            Ok(Saved::State {
                calls,
                len,
                state,
                checkpoint,
            }) => {
                let snapshot = Snapshot {
                    id,
                    calls,
                    next_serial: host.next_serial,
                    state,
                };
                let log_bytes = self.log.bytes();
                self.secure(
                    Unsecured {
                        snapshot,
                        pins,
                        position,
                        log_bytes,
                        state_bytes: len,
                    },
                    effects,
                );
                checkpoint.map(|()| calls)
            }
            Ok(Saved::Unsupported) => {
                self.snapshots.is_unsupported = true;
                if request.is_none() && self.birth.checkpoint_every.is_none() {
                    return;
                }
                let name = self.type_name();
                Err(Error::codec(format!(
                    "`{name}` has neither serde nor `Codec`, so it has no state to save"
                )))
            }
            Err(error) => Err(error),
        };
        match (request, calls) {
            (Some(request), calls) => self.answer_checkpoint(request, position, calls, effects),
            (None, Err(error)) => self.notify_failure("checkpoint", &error, effects),
            (None, Ok(_)) => {}
        }
    }

    fn notify_failure(&self, what: &str, error: &Error, effects: &mut Effects) {
        let text = format!("a {what} of {} failed: {error}", self.type_name());
        effects.push(Effect::Notice(self.birth.job, text));
    }

    fn answer_checkpoint(
        &mut self,
        request: CallId,
        position: u64,
        calls: Result<u64>,
        effects: &mut Effects,
    ) {
        if position > self.log.start() {
            self.log.skip(position - 1, effects);
        }
        let value = calls
            .and_then(|calls| Ok(codec::encode::<u64>(|sink| calls.write(sink))?.to_payload()));
        let ending = value.map_or_else(Ending::Failed, |value| Ending::Whole(Value::Inline(value)));
        effects.push(Effect::Finish(request, ending));
    }

    /// Makes a snapshot count: now, or once the driver has it.
    fn secure(&mut self, new: Unsecured, effects: &mut Effects) {
        let saving = &mut self.place.host_mut().expect("it has answered").saving;
        if let Some(overtaken) = saving.unsecured.take() {
            effects.unpin(overtaken.pins);
        }
        match new.snapshot.state {
            Some(Value::Stored(_)) => {
                effects.push(Effect::Secure(new.snapshot.id, self.birth.job));
                saving.unsecured = Some(new);
            }
            Some(Value::Inline(_)) => self.commit(new, effects),
            None => {
                self.counts.checkpoints += 1;
                if let Some(old) = self.snapshots.checkpoint.replace(new.snapshot.id) {
                    effects.push(Effect::CheckpointStale(self.birth.pool, old));
                }
                self.commit(new, effects);
            }
        }
    }

    /// The driver has tried to copy a snapshot, which is now at `place`.
    pub(in crate::head) fn snapshot_moved(
        &mut self,
        id: SnapshotId,
        place: Result<Value>,
        effects: &mut Effects,
    ) {
        let Some(host) = self.place.host_mut() else {
            return;
        };
        let Some(mut new) = host.saving.unsecured.take_if(|new| new.snapshot.id == id) else {
            return;
        };
        match place {
            Ok(state) => {
                new.snapshot.state = Some(state);
                self.commit(new, effects);
            }
            Err(error) => {
                effects.unpin(new.pins);
                self.notify_failure("snapshot", &error, effects);
            }
        }
    }

    fn commit(&mut self, new: Unsecured, effects: &mut Effects) {
        self.submissions.trim(new.snapshot.next_serial, effects);
        self.log.cover(new.position, new.log_bytes, effects);
        self.snapshots.state_bytes = new.state_bytes;
        if let Some(host) = self.place.host_mut() {
            host.saving.retry_at_bytes = 0;
        }
        if let Some((_, pins)) = self.snapshots.latest.replace((new.snapshot, new.pins)) {
            effects.unpin(pins);
        }
    }

    /// Past its limit, a log that no snapshot relieves is dropped. The actor runs on, but would not
    /// survive its host.
    #[inline]
    pub(super) fn drop_log_if_hopeless(&mut self, limits: &Limits, effects: &mut Effects) {
        let host = self.place.host().expect("it has answered");
        // One call may pass the limit alone, and a save gets its chance before that counts.
        let has_tried = self.snapshots.is_unsupported || host.saving.retry_at_bytes > 0;
        let is_too_long = self.log.bytes() > limits.log_bytes.max(self.snapshots.state_bytes * 4);
        if (self.log.has_gap() || is_too_long && has_tried) && !host.is_saving() {
            self.log.abandon_answered(effects);
            self.submissions.trim(host.next_serial, effects);
        }
    }
}
