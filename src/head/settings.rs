//! What a head is started with.

use std::time::Duration;

use crate::protocol::Build;

pub(crate) const DEFAULT_PIPELINE: u32 = 2;

#[derive(Clone)]
pub(crate) struct Settings {
    /// The one build that is let in, or `None` for any.
    pub(crate) build: Option<Build>,
    /// The least number of calls in flight for each slot.
    pub(crate) pipeline: u32,
    pub(crate) keepalive: Duration,
    pub(crate) has_checkpoint_uri: bool,
    /// In local mode, how many workers run tasks.
    pub(crate) local_workers: Option<usize>,
    pub(crate) limits: Limits,
}

/// The head's limits. They are settings so that the simulation can make them small enough to reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// For users' inline results, arguments and errors.
    pub(crate) budget_bytes: u64,
    /// With this much input waiting for an actor, the tasks that feed it are held back.
    pub(crate) backlog_bytes: u64,
    /// With this many waiting tasks, a worker starts only what the newest of them waits for.
    pub(crate) crowded_waiters: usize,
    /// How many deaths of its worker a task survives free of charge, while it only waits.
    pub(crate) excused_deaths: u8,
    /// How many workers in a row may die in their setup before that counts as a failed setup.
    pub(crate) setup_deaths: u32,
    /// How long work may have no worker before its driver is told why, or it fails for want of a
    /// fit one.
    pub(crate) no_worker_patience: Duration,
    /// Each takes a process.
    pub(crate) local_actors: usize,
    /// An actor's log is worth a snapshot at this size, or at the size of its state if that is more.
    pub(crate) snapshot_at_bytes: u64,
    /// A log that no snapshot relieves is dropped at this size, or at four times the state's.
    pub(crate) log_bytes: u64,
    /// Inputs beyond this many bytes go to a worker in several frames.
    pub(crate) input_frame_bytes: u64,
    /// The most that one worker is asked to adopt at a time, so that several share a large move.
    pub(crate) move_bytes: u64,
    pub(crate) history_entries: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            budget_bytes: 64 << 20,
            backlog_bytes: 16 << 20,
            crowded_waiters: 128,
            excused_deaths: 100,
            setup_deaths: 4,
            no_worker_patience: Duration::from_secs(5),
            local_actors: 256,
            snapshot_at_bytes: 16 << 20,
            log_bytes: 256 << 20,
            input_frame_bytes: 4 << 20,
            move_bytes: 64 << 20,
            history_entries: 1 << 17,
        }
    }
}
