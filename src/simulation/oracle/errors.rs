//! Every error that the head gives must have a cause, and that very cause.

use super::{ActorRecord, CallRecord, Oracle};
use crate::error::{Error, ErrorKind};
use crate::id::{ActorId, ObjectId, Owner};
use crate::protocol::Target;
use crate::simulation::tally::{Event, Tally};

/// An error, as far as its cause goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Claim {
    Kind(ErrorKind),
    /// No worker could be set up.
    Unfit,
    Died(Death),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Death {
    Killed,
    MakerWasCutShort,
    /// For the reason that follows in its text.
    FailedToStart,
    LostItsHosts,
    LogWasDropped,
    MethodWasStuck,
    /// A replay lacked a value, and so failed or went another way.
    LackedAValue,
    /// The actor had ended before the call came, and nothing more is said.
    Gone,
}

impl Claim {
    fn of(error: &Error) -> Self {
        let text = error.to_string();
        let deaths = [
            ("actor failed to start: the worker", Death::LostItsHosts),
            ("actor failed to start", Death::FailedToStart),
            (
                "was killed, as the task that made it",
                Death::MakerWasCutShort,
            ),
            ("lost its worker without finishing", Death::LostItsHosts),
            (
                "cannot be restored: its log passed its limit",
                Death::LogWasDropped,
            ),
            (
                "cannot be restored: a method that had made calls of its own",
                Death::MethodWasStuck,
            ),
            ("cannot be restored", Death::LackedAValue),
            ("the actor was killed, or its driver has left", Death::Gone),
            ("was killed", Death::Killed),
        ];
        // One death may quote another, as a constructor's failure does. The outer one comes first.
        let found = deaths
            .into_iter()
            .filter_map(|(words, death)| Some((text.find(words)?, death)));
        match (error.kind(), found.min_by_key(|&(position, _)| position)) {
            (ErrorKind::ActorDied, Some((_, death))) => Self::Died(death),
            _ if text.contains("setup failed") => Self::Unfit,
            (kind, _) => Self::Kind(kind),
        }
    }

    fn event(self) -> Option<Event> {
        Some(match self {
            Self::Kind(ErrorKind::Task) => Event::ErrorTask,
            Self::Kind(ErrorKind::WorkerDied) => Event::ErrorWorkerDied,
            Self::Kind(ErrorKind::Lost) => Event::ErrorLost,
            Self::Kind(ErrorKind::Cancelled) => Event::ErrorCancelled,
            Self::Kind(ErrorKind::TimedOut) => Event::ErrorTimedOut,
            Self::Kind(ErrorKind::Released) => Event::ErrorReleased,
            Self::Kind(ErrorKind::Deadlock) => Event::ErrorDeadlock,
            Self::Kind(_) | Self::Died(Death::Gone) => return None,
            Self::Unfit => Event::ErrorNoFitWorker,
            Self::Died(Death::Killed) => Event::ActorKilled,
            Self::Died(Death::MakerWasCutShort) => Event::ActorWentWithItsMaker,
            Self::Died(Death::FailedToStart) => Event::ActorFailedToStart,
            Self::Died(Death::LostItsHosts) => Event::ActorLostItsHosts,
            Self::Died(Death::LogWasDropped) => Event::ActorLogPassedItsLimit,
            Self::Died(Death::MethodWasStuck) => Event::ActorDiedOfStuckMethod,
            Self::Died(Death::LackedAValue) => Event::ActorLackedAValue,
        })
    }
}

/// The questions that are being asked, so that no error explains itself.
type Asked = Vec<(ObjectId, Claim)>;

impl Oracle<'_> {
    /// The head has told its owner that the result `id` has failed.
    pub(super) fn judge(&self, id: ObjectId, error: &Error, tally: &mut Tally) {
        let claim = Claim::of(error);
        assert!(
            self.explains(id, claim, &mut Asked::new()),
            "nothing explains that {id:?} failed: {error:?}"
        );
        if let Some(event) = claim.event() {
            tally.note(event);
        }
        let text = error.to_string();
        tally.add(
            Event::TooManyWaiters,
            text.contains("this task cannot wait").into(),
        );
        tally.add(
            Event::TooManyLocalActors,
            text.contains("local mode runs at most").into(),
        );
        tally.add(
            Event::WorkersKeptDyingInSetup,
            text.contains("before its setup functions").into(),
        );
    }

    fn explains(&self, result: ObjectId, claim: Claim, asked: &mut Asked) -> bool {
        if asked.contains(&(result, claim)) {
            return false;
        }
        asked.push((result, claim));
        if claim == Claim::Kind(ErrorKind::Lost) && self.lost.contains(&result) {
            return true;
        }
        let Some(record) = self.makers.get(&result).map(|call| &self.calls[call]) else {
            return false;
        };
        let mut sources = record.call.inputs.iter().chain(&record.children);
        self.is_its_own(record, claim, asked)
            || sources.any(|&source| self.explains(source, claim, asked))
    }

    fn is_its_own(&self, record: &CallRecord, claim: Claim, asked: &mut Asked) -> bool {
        match claim {
            _ if self.jobs[&record.job].has_ended => true,
            Claim::Kind(kind) if kind != ErrorKind::ActorDied && record.causes.contains(&kind) => {
                true
            }
            Claim::Kind(ErrorKind::Cancelled) => record
                .parent_task()
                .is_some_and(|task| self.calls[&task].was_cut_short),
            Claim::Kind(ErrorKind::WorkerDied) => {
                self.charges(record) > record.call.options.retries
            }
            Claim::Kind(ErrorKind::Limit) => {
                record.actor().is_some()
                    && self.plan.is_local
                    && self.actors.len() > self.plan.head.limits.local_actors
            }
            // A method whose actor has ended is told so of each call that it goes on to make.
            Claim::Kind(ErrorKind::ActorDied) => match record.call.id.namespace().owner() {
                Owner::Actor(actor) => self.actors[&actor].host.is_none(),
                _ => false,
            },
            Claim::Kind(_) => false,
            Claim::Unfit => self.has_seen_bad_setup,
            Claim::Died(death) => record
                .actor()
                .is_some_and(|actor| self.has_died(actor, record, death, asked)),
        }
    }

    /// Whether `death` can be why the call `record` to the actor `id` has failed.
    fn has_died(&self, id: ActorId, record: &CallRecord, death: Death, asked: &mut Asked) -> bool {
        let actor = &self.actors[&id];
        // Its constructor's call may have come from a host that the head no longer heard.
        let Some(constructor) = actor.constructor.map(|call| &self.calls[&call]) else {
            return death == Death::Gone;
        };
        let has_left_a_host = actor.hostings > u32::from(actor.host.is_some());
        let came_after_kill = record.causes.contains(&ErrorKind::ActorDied);
        let is_constructor = matches!(record.call.target, Target::Constructor { .. });
        match death {
            Death::Killed => came_after_kill || is_constructor && actor.is_killed,
            Death::Gone => {
                came_after_kill
                    || self.is_its_own(constructor, Claim::Kind(ErrorKind::Cancelled), asked)
            }
            Death::MakerWasCutShort => self.descends_from_a_lost_attempt(constructor),
            Death::FailedToStart => self.has_seen_bad_setup || self.has_failed(constructor, asked),
            Death::LostItsHosts => {
                actor.most_lost_hosts_in_a_row > constructor.call.options.retries
            }
            Death::LogWasDropped => {
                has_left_a_host && actor.has_failed_to_save && self.plan.mix.has_huge_values
            }
            Death::MethodWasStuck => actor.has_had_stuck_method,
            Death::LackedAValue => has_left_a_host && self.has_lacked_a_value(id, actor),
        }
    }

    fn has_failed(&self, constructor: &CallRecord, asked: &mut Asked) -> bool {
        use ErrorKind::{
            Cancelled, Deadlock, Io, Limit, Lost, Released, Task, TimedOut, WorkerDied,
        };
        let kinds = [
            Task, WorkerDied, Lost, Cancelled, TimedOut, Released, Deadlock, Io, Limit,
        ]
        .map(Claim::Kind);
        let deaths = [
            Death::Killed,
            Death::MakerWasCutShort,
            Death::FailedToStart,
            Death::LostItsHosts,
            Death::LogWasDropped,
            Death::MethodWasStuck,
            Death::LackedAValue,
            Death::Gone,
        ];
        let mut claims = kinds.into_iter().chain(deaths.map(Claim::Died));
        claims.any(|claim| self.explains(constructor.call.id.first_result(), claim, asked))
    }

    fn descends_from_a_lost_attempt(&self, call: &CallRecord) -> bool {
        let maker = match call.call.id.namespace().owner() {
            Owner::Actor(actor) => self.actors[&actor].constructor,
            _ => call.parent_task(),
        };
        maker
            .map(|maker| &self.calls[&maker])
            .is_some_and(|it| it.was_cut_short || self.descends_from_a_lost_attempt(it))
    }

    fn has_lacked_a_value(&self, id: ActorId, actor: &ActorRecord) -> bool {
        let mut inputs = self
            .calls
            .values()
            .filter(|call| call.actor() == Some(id))
            .flat_map(|call| &call.call.inputs);
        actor.has_failed_to_fetch
            || inputs.any(|input| self.lost.contains(input))
            || self
                .lost
                .iter()
                .any(|lost| lost.owner() == Owner::Actor(id))
    }
}
