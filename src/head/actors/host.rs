//! An actor's stay on one worker: sending it the log, and taking its answers.

use std::collections::VecDeque;

use super::actor::{Actor, Surroundings};
use super::log::{Fate, Trace};
use super::snapshots::{PendingSave, Saving};
use crate::error::{ErrorKind, Result};
use crate::head::effect::{Effect, Effects, Reason};
use crate::head::objects::Objects;
use crate::head::placement::{Cost, WINDOW_NANOS};
use crate::head::settings::Limits;
use crate::id::{CallId, PeerId};
use crate::protocol::{Ending, FunctionId, RunKind, Target};

pub(super) struct Host {
    pub(super) worker: PeerId,
    /// The position of the next call to send.
    pub(super) next: u64,
    /// What it has been sent, in the order that it answers.
    pub(super) in_flight: VecDeque<Sent>,
    /// The expected cost of that.
    load: u64,
    /// The serial of the next id that the actor makes there.
    pub(super) next_serial: u64,
    pub(super) saving: Saving,
    /// Its worker drains, and it can go elsewhere.
    pub(super) is_moving: bool,
}

pub(super) enum Sent {
    /// An attempt at the call at this position of the log.
    Call {
        id: CallId,
        position: u64,
        cost: Cost,
    },
    Save(PendingSave),
}

impl Host {
    pub(super) fn new(worker: PeerId, next: u64, next_serial: u64) -> Self {
        Self {
            worker,
            next,
            in_flight: VecDeque::new(),
            load: 0,
            next_serial,
            saving: Saving::default(),
            is_moving: false,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// The call that it is running, and its position.
    #[inline]
    pub(super) fn running(&self) -> Option<(CallId, u64)> {
        match *self.in_flight.front()? {
            Sent::Call { id, position, .. } => Some((id, position)),
            Sent::Save(_) => None,
        }
    }

    pub(super) fn saves(&self) -> impl Iterator<Item = &PendingSave> {
        self.in_flight.iter().filter_map(|sent| match sent {
            Sent::Save(save) => Some(save),
            Sent::Call { .. } => None,
        })
    }

    pub(super) fn is_ready_to_move(&self) -> bool {
        self.is_moving && !self.is_busy() && self.saving.unsecured.is_none()
    }
}

impl Actor {
    /// Moves on by one call of the log, if the host has room. Returns whether it did.
    #[inline]
    pub(super) fn send_next(
        &mut self,
        surroundings: Surroundings<'_>,
        effects: &mut Effects,
    ) -> Result<bool> {
        let Surroundings {
            objects,
            costs,
            is_wanted,
            ..
        } = surroundings;
        let Some(host) = self.place.host_mut() else {
            return Ok(false);
        };
        let has_room =
            host.in_flight.len() < surroundings.pipeline as usize || host.load < WINDOW_NANOS;
        if host.next == self.log.end() || !has_room || host.is_moving || surroundings.is_congested {
            return Ok(false);
        }
        let position = host.next;
        host.next += 1;
        let entry = &self.log[position];
        let id = entry.id;
        let spec = &entry.spec;
        match (entry.fate, objects.first_failure(&spec.inputs)) {
            (Fate::Skipped, _) => {}
            (Fate::Open, _) if !is_wanted(id) => self.log.skip(position, effects),
            (Fate::Open, Some(error)) => {
                self.log.skip(position, effects);
                effects.push(Effect::Abort(id, Reason::Input(error)));
            }
            (_, Some(error)) => {
                return Err(self.death(format_args!(
                    "cannot be restored, as a call's input failed: {error}"
                )));
            }
            _ if matches!(spec.target, Target::Checkpoint(_)) => self.send_save(Some(id), effects),
            (fate, None) => {
                let kind = if matches!(fate, Fate::Answered(_)) {
                    RunKind::Replay
                } else {
                    RunKind::Actor
                };
                let cost = costs.estimate(
                    spec.function,
                    objects.run_bytes(&spec.arguments, &spec.inputs),
                );
                host.in_flight.push_back(Sent::Call { id, position, cost });
                host.load += cost.nanos();
                host.saving.unsaved_calls += u64::from(matches!(spec.target, Target::Method(_)));
                let frame_bytes = surroundings.limits.input_frame_bytes;
                objects.send_run(
                    host.worker,
                    spec.to_run(id, kind),
                    &spec.inputs,
                    frame_bytes,
                    effects,
                );
            }
        }
        Ok(true)
    }

    /// The function of the running call, unless that is a replay.
    #[inline]
    pub(in crate::head) fn running_for_the_first_time(&self) -> Option<FunctionId> {
        let entry = &self.log[self.place.host()?.running()?.1];
        (!matches!(entry.fate, Fate::Answered(_))).then_some(entry.spec.function)
    }

    /// The host has finished the [running](Self::running) call.
    #[inline]
    pub(in crate::head) fn call_ended(
        &mut self,
        ending: Ending,
        objects: &Objects,
        limits: &Limits,
        effects: &mut Effects,
    ) -> Result<()> {
        let host = self.place.host_mut().expect("it is running a call");
        let Some(Sent::Call { id, position, cost }) = host.in_flight.pop_front() else {
            unreachable!("it is running a call")
        };
        host.load -= cost.nanos();
        let trace = Trace {
            next_serial: host.next_serial,
            has_failed_io: matches!(&ending, Ending::Failed(error) if error.kind() == ErrorKind::Io),
        };
        let entry = &self.log[position];
        if let Err(why) = self.submissions.check_end(entry.fate, &ending, trace) {
            effects.push(Effect::Discard(id, ending));
            return Err(self.unrestorable(why));
        }
        if let Fate::Answered(_) = entry.fate {
            return Ok(());
        }
        let fate = match ending {
            Ending::NotRun(_) => Fate::Skipped,
            _ => Fate::Answered(trace),
        };
        effects.push(Effect::Finish(id, ending));
        self.failed_hosts = 0;
        self.log.answer(position, fate, objects);
        self.drop_log_if_hopeless(limits, effects);
        Ok(())
    }
}
