//! How often each fault, and each rare turn of events, really happened.

use std::fmt::{self, Display};

macro_rules! events {
    ($($event:ident,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(super) enum Event {
            $($event,)*
        }

        const EVENTS: &[Event] = &[$(Event::$event,)*];
    };
}

events! {
    LocalMode,
    Join,
    Crash,
    CrashLosingMessages,
    CallKilledItsWorker,
    Freeze,
    FrozenPeerFenced,
    LateMessageRefused,
    DrainBySignal,
    DrainOnRequest,
    DrainCompleted,
    DrainOverrun,
    WorkerIsolated,
    DriverLeftEarly,
    DriverCongested,
    CheckpointWriteFailed,
    TaskRetried,
    TaskGivenBack,
    TaskYielded,
    TaskRanBesideTheSlots,
    BystanderExcused,
    CallWaited,
    ResultPolled,
    CallStuck,
    MethodStuck,
    SlotLent,
    WorkerRestarted,
    FetchFailed,
    InputUnreachable,
    ResultMoved,
    ActorRestarted,
    ActorMoved,
    MethodReplayed,
    SubmissionRepeated,
    ValueReplicated,
    CheckpointWritten,
    SmallSnapshot,
    LargeSnapshot,
    SnapshotRestored,
    ValueChecked,
    WorkerCrowded,
    TooManyWaiters,
    TooManyLocalActors,
    BystanderOutOfExcuses,
    WorkersKeptDyingInSetup,
    DriverHinted,
    DriverAtItsQuota,
    CallAtItsQuota,
    OverdraftGranted,
    BudgetChanged,
    FeederHeldBack,
    InputsInSeveralFrames,
    HistoryDropped,
    ErrorTask,
    ErrorWorkerDied,
    ErrorLost,
    ErrorCancelled,
    ErrorTimedOut,
    ErrorReleased,
    ErrorDeadlock,
    ErrorNoFitWorker,
    ActorKilled,
    ActorWentWithItsMaker,
    ActorFailedToStart,
    ActorLostItsHosts,
    ActorLogPassedItsLimit,
    ActorDiedOfStuckMethod,
    ActorLackedAValue,
}

pub(super) struct Tally([u64; EVENTS.len()]);

impl Default for Tally {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Tally {
    pub(super) fn note(&mut self, event: Event) {
        self.add(event, 1);
    }

    pub(super) fn add(&mut self, event: Event, count: u64) {
        self.0[event as usize] += count;
    }

    pub(super) fn assert_all_fired(&self) {
        for (event, count) in EVENTS.iter().zip(self.0) {
            assert!(count > 0, "{event:?} never happened");
        }
    }
}

impl Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        EVENTS
            .iter()
            .zip(self.0)
            .try_for_each(|(event, count)| writeln!(f, "{count:>10} {event:?}"))
    }
}
