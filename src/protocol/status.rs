//! What the head tells operators.

use serde::{Deserialize, Serialize};

use super::Timing;

/// The state of a cluster. `dista status --json` prints this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Tasks that have their inputs and no slot, including those sent ahead to a worker.
    pub tasks_ready: u64,
    /// Tasks that wait for inputs.
    pub tasks_waiting: u64,
    /// Tasks that have started and not ended.
    pub tasks_running: u64,
    /// Actors that need a worker.
    pub actors_waiting: u64,
    /// Tasks and methods that have given their results since the head started.
    pub tasks_done: u64,
    /// Tasks and methods that have ended in an error.
    pub tasks_failed: u64,
    /// How often a task was queued again because its worker went away.
    pub tasks_retried: u64,
    /// Connected drivers.
    pub drivers: u64,
    /// The least number of tasks that the head keeps in flight for each slot.
    pub pipeline: u64,
    /// Whether the head has a checkpoint URI.
    pub checkpoints: bool,
    /// The workers, in the order that they joined within each build.
    pub workers: Vec<WorkerStats>,
    /// The programs that have a driver or a worker here.
    pub builds: Vec<BuildStats>,
}

/// The state of one worker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerStats {
    /// Where others fetch from it, and its name in `dista drain`.
    pub address: String,
    /// Its label for placement.
    pub node: String,
    /// Its build.
    pub registry: String,
    /// Its process id on its own host.
    pub pid: u64,
    /// How many tasks it runs at once.
    pub slots: u64,
    /// The calls that it has started, including those that wait for others.
    pub running: u64,
    /// How long it has had nothing to do.
    pub idle_seconds: f64,
    /// The size of the stored results that it alone holds.
    pub held_bytes: u64,
    /// The id of the actor that it hosts, or 0.
    pub actor: u64,
    /// The type of that actor, or nothing.
    pub actor_type: String,
    /// Whether it is handing its work over.
    pub draining: bool,
    /// Why it does not run tasks as it should, such as a setup function that failed.
    pub problem: Option<String>,
}

/// One program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BuildStats {
    /// Its identity, as in [`WorkerStats::registry`].
    pub registry: String,
    /// The name of its executable.
    pub program: String,
    /// Its drivers.
    pub drivers: Vec<DriverStats>,
}

/// The progress of one driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DriverStats {
    /// The node that it runs on.
    pub node: String,
    /// Its process id there.
    pub pid: u64,
    /// Tasks and methods submitted by it and by its tasks and actors.
    pub submitted: u64,
    /// Those that have given their results.
    pub done: u64,
    /// Those that have ended in an error.
    pub failed: u64,
    /// Why its work is waiting, if it is.
    pub waiting: Option<String>,
}

/// Recent history, with names given once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Timeline {
    pub(crate) tracks: Vec<Track>,
    pub(crate) names: Vec<String>,
    pub(crate) spans: Vec<Span>,
    /// How many older spans the head has forgotten.
    pub(crate) dropped: u64,
}

/// A worker, which may have left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Track {
    pub(crate) address: String,
    pub(crate) node: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Span {
    /// Indexes [`Timeline::tracks`].
    pub(crate) track: u32,
    /// Indexes [`Timeline::names`].
    pub(crate) name: u32,
    pub(crate) activity: Activity,
    pub(crate) timing: Timing,
    pub(crate) error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Activity {
    Task,
    ActorCall,
    Fetch,
    /// The moment at which a task went with its worker. Its slot and start went too.
    Loss,
}
