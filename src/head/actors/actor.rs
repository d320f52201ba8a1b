//! One actor's life: from its constructor's call, from host to host, to its end.
//!
//! A method of [`Actor`] that returns an error says that the actor must end, and why.

use std::fmt::Display;
use std::num::NonZeroU64;

use super::Counts;
use super::host::Host;
use super::log::{Fate, Log};
use super::mailbox::{Caller, Mailbox};
use super::replay::Submissions;
use super::snapshots::Snapshots;
use crate::error::{Error, ErrorKind, Result};
use crate::head::calls::Spec;
use crate::head::effect::{Effect, Effects, Reason};
use crate::head::members::Departure;
use crate::head::objects::Objects;
use crate::head::placement::{Costs, PoolId};
use crate::head::settings::Limits;
use crate::id::{ActorId, CallId, JobId, PeerId};
use crate::protocol::{Abandonment, FunctionId, Hosting, Target, WorkerOrder};
use crate::util::counted;

pub(in crate::head) struct Actor {
    pub(super) birth: Birth,
    pub(super) mailbox: Mailbox,
    pub(super) log: Log,
    pub(super) submissions: Submissions,
    pub(super) snapshots: Snapshots,
    pub(super) place: Place,
    /// How many hosts in a row have died without answering a call.
    pub(super) failed_hosts: u32,
    /// It takes no new calls, and ends when the others have run.
    is_killed: bool,
    pub(super) counts: Counts,
}

/// What never changes about an actor.
pub(in crate::head) struct Birth {
    pub(in crate::head) id: ActorId,
    pub(in crate::head) job: JobId,
    pub(in crate::head) pool: PoolId,
    pub(in crate::head) type_name: String,
    pub(in crate::head) constructor: FunctionId,
    pub(in crate::head) checkpoint_every: Option<NonZeroU64>,
    /// How many hosts in a row may die without answering a call.
    pub(in crate::head) retries: u32,
}

pub(super) enum Place {
    /// It asks for no worker until this constructor has its inputs, lest it take the one that they need.
    AwaitingInputs(CallId),
    Unplaced,
    Hosted(Host),
}

/// What an actor reads of the other tables in order to advance.
#[derive(Clone, Copy)]
pub(in crate::head) struct Surroundings<'a> {
    pub(in crate::head) objects: &'a Objects,
    pub(in crate::head) costs: &'a Costs,
    /// Whether a call's result is still to be given.
    pub(in crate::head) is_wanted: &'a dyn Fn(CallId) -> bool,
    /// The job's driver is not reading its results.
    pub(in crate::head) is_congested: bool,
    pub(in crate::head) pipeline: u32,
    pub(in crate::head) limits: &'a Limits,
}

impl Place {
    pub(super) fn host(&self) -> Option<&Host> {
        match self {
            Self::Hosted(host) => Some(host),
            _ => None,
        }
    }

    pub(super) fn host_mut(&mut self) -> Option<&mut Host> {
        match self {
            Self::Hosted(host) => Some(host),
            _ => None,
        }
    }
}

impl Actor {
    pub(super) fn new(birth: Birth) -> Self {
        Self {
            birth,
            mailbox: Mailbox::default(),
            log: Log::default(),
            submissions: Submissions::default(),
            snapshots: Snapshots::default(),
            place: Place::Unplaced,
            failed_hosts: 0,
            is_killed: false,
            counts: Counts::default(),
        }
    }

    pub(in crate::head) fn job(&self) -> JobId {
        self.birth.job
    }

    pub(in crate::head) fn pool(&self) -> PoolId {
        self.birth.pool
    }

    pub(in crate::head) fn type_name(&self) -> &str {
        &self.birth.type_name
    }

    pub(in crate::head) fn is_killed(&self) -> bool {
        self.is_killed
    }

    pub(super) fn counts(&self) -> Counts {
        self.counts
    }

    pub(in crate::head) fn worker(&self) -> Option<PeerId> {
        Some(self.place.host()?.worker)
    }

    pub(in crate::head) fn is_busy(&self) -> bool {
        self.place.host().is_some_and(Host::is_busy)
    }

    /// The call that its host is running.
    #[inline]
    pub(in crate::head) fn running(&self) -> Option<CallId> {
        Some(self.place.host()?.running()?.0)
    }

    /// The calls that must end before `call` can start: its caller's last one, and whichever the
    /// whole actor waits for.
    pub(super) fn calls_ahead_of(&self, call: CallId) -> [Option<CallId>; 2] {
        let current = match self.place {
            Place::AwaitingInputs(constructor) => Some(constructor),
            Place::Unplaced | Place::Hosted(_) => self.running(),
        };
        [
            self.mailbox.call_before(call),
            current.filter(|&current| current != call),
        ]
    }

    /// The calls for want of whose inputs it is idle, or is about to be.
    pub(in crate::head) fn starved_calls(&self) -> Vec<CallId> {
        match self.place {
            Place::AwaitingInputs(constructor) => vec![constructor],
            _ if self
                .log
                .unanswered()
                .filter(|entry| entry.fate != Fate::Skipped)
                .nth(1)
                .is_some() =>
            {
                Vec::new()
            }
            _ => self.mailbox.first_calls().collect(),
        }
    }

    pub(in crate::head) fn death(&self, why: impl Display) -> Error {
        Error::new(
            ErrorKind::ActorDied,
            format!("actor {} {why}", self.birth.type_name),
        )
    }

    pub(super) fn unrestorable(&self, why: impl Display) -> Error {
        self.death(format_args!("cannot be restored: {why}"))
    }

    /// Takes a new call, the constructor first. `spec` has pins of the actor's own.
    #[inline]
    pub(in crate::head) fn accept(
        &mut self,
        id: CallId,
        caller: Caller,
        spec: Spec,
        has_inputs: bool,
        effects: &mut Effects,
    ) {
        if let Target::Constructor { .. } = spec.target {
            self.log.push(id, spec);
            self.place = Place::AwaitingInputs(id);
        } else if has_inputs && !self.mailbox.has_calls_of(caller) {
            return self.log.push(id, spec);
        } else {
            self.mailbox.push(id, caller, spec);
        }
        if has_inputs {
            self.inputs_ready(id, effects);
        }
    }

    pub(in crate::head) fn inputs_ready(&mut self, call: CallId, effects: &mut Effects) {
        match self.place {
            Place::AwaitingInputs(constructor) if constructor == call => self.seek_host(effects),
            _ => self.mailbox.mark_ready(call, &mut self.log, effects),
        }
    }

    /// A call's ref has failed, whether or not the call has run.
    pub(in crate::head) fn withdraw(
        &mut self,
        call: CallId,
        target: Target,
        error: &Error,
        effects: &mut Effects,
    ) -> Result<()> {
        if let Target::Constructor { .. } = target {
            return Err(failure_to_start(error));
        }
        let was_queued = self.mailbox.withdraw(call, &mut self.log, effects);
        if let Some(host) = self
            .place
            .host()
            .filter(|_| !was_queued && !self.log.has_begun(call))
        {
            effects.send(host.worker, WorkerOrder::Abandon(call, Abandonment::Cancel));
        }
        Ok(())
    }

    pub(in crate::head) fn kill(&mut self) {
        self.is_killed = true;
    }

    pub(in crate::head) fn move_in(&mut self, worker: PeerId, effects: &mut Effects) {
        let snapshot = self.snapshots.latest().cloned();
        let next_serial = snapshot.as_ref().map_or(0, |snapshot| snapshot.next_serial);
        self.place = Place::Hosted(Host::new(worker, self.log.start(), next_serial));
        let hosting = Hosting {
            actor: self.birth.id,
            constructor: self.birth.constructor,
            snapshot,
        };
        effects.send(worker, WorkerOrder::Host(hosting.into()));
    }

    pub(in crate::head) fn set_moving(&mut self, is_moving: bool) {
        if let Some(host) = self.place.host_mut() {
            host.saving.is_wanted |= is_moving;
            host.is_moving = is_moving;
        }
    }

    /// Sends the host what it has room for, and moves or ends the actor if the time has come.
    pub(super) fn advance(
        &mut self,
        surroundings: Surroundings<'_>,
        effects: &mut Effects,
    ) -> Result<()> {
        while self.save_if_due(surroundings.limits, effects)
            || self.send_next(surroundings, effects)?
        {}
        if self.is_killed && self.has_run_everything(surroundings) {
            return Err(self.death("was killed"));
        }
        if self.place.host().is_some_and(Host::is_ready_to_move) {
            self.counts.moves += 1;
            return self.change_host(effects);
        }
        Ok(())
    }

    fn has_run_everything(&self, surroundings: Surroundings<'_>) -> bool {
        let host = self.place.host();
        let mut awaited = self
            .log
            .unanswered()
            .filter(|entry| (surroundings.is_wanted)(entry.id));
        // A constructor alone is not worth waiting for a worker.
        let has_calls = awaited.any(|entry| {
            host.is_some() || !matches!(entry.spec.target, Target::Constructor { .. })
        });
        self.mailbox.is_empty()
            && !has_calls
            && host.is_none_or(|host| host.saving.unsecured.is_none())
    }

    pub(in crate::head) fn restore_failed(&self, cause: &Error) -> Result<()> {
        Err(self.unrestorable(cause))
    }

    /// `how` says how the host went.
    pub(in crate::head) fn host_died(
        &mut self,
        departure: Departure,
        how: &str,
        effects: &mut Effects,
    ) -> Result<()> {
        self.failed_hosts += u32::from(self.is_busy() && departure != Departure::Overrun);
        if self.failed_hosts > self.birth.retries {
            let attempts = counted(self.failed_hosts, "attempt");
            return Err(
                if self.log.has_answers() || self.snapshots.latest().is_some() {
                    self.death(format_args!(
                        "lost its worker without finishing a call ({attempts}): {how}"
                    ))
                } else {
                    failure_to_start(format_args!("{how} ({attempts})"))
                },
            );
        }
        self.restart(how, effects)
    }

    fn restart(&mut self, why: &str, effects: &mut Effects) -> Result<()> {
        self.change_host(effects)?;
        self.counts.restarts += 1;
        let Birth {
            id, job, type_name, ..
        } = &self.birth;
        effects.push(Effect::Notice(
            *job,
            format!("the actor {type_name} {id:?} is being restored, as {why}"),
        ));
        Ok(())
    }

    /// The running method has passed its time limit and does not return. The state is as good as
    /// lost, so the actor is restored as it was before that call.
    pub(in crate::head) fn method_stuck(&mut self, effects: &mut Effects) -> Result<()> {
        let Some((_, position)) = self.place.host().and_then(Host::running) else {
            return Ok(());
        };
        if self.log[position].fate != Fate::Open {
            let why = "a method that had made calls of its own passed its time limit, and does not return";
            return Err(self.unrestorable(why));
        }
        self.log.skip(position, effects);
        self.restart(
            "a method has passed its time limit and does not return",
            effects,
        )
    }

    fn change_host(&mut self, effects: &mut Effects) -> Result<()> {
        self.leave_host(effects);
        if self.log.has_gap() {
            let cause = if self.snapshots.is_unsupported() {
                "its type has neither serde nor `Codec`"
            } else {
                "its state could not be saved"
            };
            return Err(self.unrestorable(format_args!("its log passed its limit, and {cause}")));
        }
        // Freeing a value that the replay will put again could take the new value with it.
        for put in self.submissions.puts(self.birth.id) {
            effects.push(Effect::Hold(put));
        }
        self.seek_host(effects);
        Ok(())
    }

    fn seek_host(&mut self, effects: &mut Effects) {
        self.place = Place::Unplaced;
        effects.push(Effect::NeedsHost(self.birth.id, self.birth.job));
    }

    /// Ends the actor's stay on its worker, dead or alive.
    fn leave_host(&mut self, effects: &mut Effects) {
        let running = self.running();
        let Place::Hosted(host) = std::mem::replace(&mut self.place, Place::Unplaced) else {
            return;
        };
        effects.push(Effect::LeftHost(self.birth.id, host.worker, running));
        // A save that was never reported may have left a file, whole or torn.
        for save in host.saves() {
            effects.push(Effect::CheckpointUnreported(
                self.birth.pool,
                save.id,
                host.worker,
            ));
        }
        if let Some(unsecured) = host.saving.unsecured {
            effects.unpin(unsecured.into_pins());
        }
    }

    pub(super) fn end(mut self, why: &Error, effects: &mut Effects) {
        self.leave_host(effects);
        for call in self
            .log
            .unanswered()
            .map(|entry| entry.id)
            .chain(self.mailbox.calls())
        {
            effects.push(Effect::Abort(call, Reason::Verbatim(why.clone())));
        }
        for put in self.submissions.puts(self.birth.id) {
            effects.push(Effect::Release(put));
        }
        self.mailbox.clear(effects);
        self.log.trim(u64::MAX, effects);
        self.submissions.trim(u64::MAX, effects);
        self.snapshots.clear(self.birth.pool, effects);
    }

    /// Every object that it pins, as often as it does.
    #[cfg(test)]
    pub(in crate::head) fn pinned(&self) -> Vec<crate::id::ObjectId> {
        let unsecured = self
            .place
            .host()
            .and_then(|host| host.saving.unsecured.as_ref());
        let pins = self
            .log
            .pins()
            .chain(self.mailbox.pins())
            .chain(self.submissions.pins());
        let pins = pins
            .chain(self.snapshots.pins())
            .chain(unsecured.map(|it| it.pins()));
        pins.flat_map(|pins| pins.iter().copied()).collect()
    }
}

fn failure_to_start(cause: impl Display) -> Error {
    Error::new(
        ErrorKind::ActorDied,
        format!("actor failed to start: {cause}"),
    )
}
