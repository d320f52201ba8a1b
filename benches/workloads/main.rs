//! dista's side of the benchmarks: `workloads [WORKLOAD ...]`, or all of them if none is named.

mod actors;
#[path = "../common/mod.rs"]
mod common;
mod end_to_end;
mod large;
mod lifecycle;
mod processes;
mod scale;
mod survey;
mod tasks;

use std::env;
use std::process::Command;
use std::time::Duration;

use dista::Runtime;

use common::measure::with_busy_cores;
use common::{Result, WORKERS, Workload};

/// These run in local mode, and as the driver of a cluster.
const ANYWHERE: &[Workload] = &[
    ("task_sync", tasks::task_sync),
    ("task_sync_busy", || with_busy_cores(tasks::task_sync)),
    ("task_flood", || tasks::task_flood(WORKERS)),
    ("as_completed", tasks::as_completed),
    ("chain", tasks::chain),
    ("fan_in", tasks::fan_in),
    ("efficiency_10us", || {
        tasks::efficiency(Duration::from_micros(10))
    }),
    ("efficiency_100us", || {
        tasks::efficiency(Duration::from_micros(100))
    }),
    ("efficiency_1000us", || {
        tasks::efficiency(Duration::from_micros(1000))
    }),
    ("actor_sync", actors::actor_sync),
    ("actor_flood", actors::actor_flood),
    ("put_big", large::put_big),
    ("pass_big", large::pass_big),
    ("shuffle", large::shuffle),
    ("fetch_big", large::fetch_big),
    ("groupby", end_to_end::groupby),
    ("many_refs", scale::many_refs),
    ("many_results", scale::many_results),
    ("strings", survey::strings),
    ("vectors", survey::vectors),
    ("structs", survey::structs),
    ("batches", survey::batches),
    ("graphs", survey::graphs),
    ("mixed_lengths", survey::mixed_lengths),
    ("nested", survey::nested),
];

/// These start, inspect or kill the cluster's processes.
const LOCAL_ONLY: &[Workload] = &[
    ("start", lifecycle::start),
    ("idle_memory", lifecycle::idle_memory),
    ("recovery", lifecycle::recovery),
    ("many_queued", scale::many_queued),
    ("many_parts", scale::many_parts),
    ("many_workers", || tasks::task_flood(200)),
    ("actor_checkpoints", actors::actor_checkpoints),
    ("floods", survey::floods),
];

fn main() -> Result<()> {
    if is_set("DISTA_ROLE") {
        Runtime::start()?;
        unreachable!("a head or a worker serves until it exits");
    }
    let local_only = if is_set("DISTA_HEAD") {
        &[]
    } else {
        LOCAL_ONLY
    };
    let workloads = || ANYWHERE.iter().chain(local_only);

    let names: Vec<_> = env::args().skip(1).filter(|arg| arg != "--bench").collect();
    match names.as_slice() {
        [] => run_apart(workloads().map(|(name, _)| *name)),
        [wanted] => {
            let Some((_, measure)) = workloads().find(|(name, _)| name == wanted) else {
                let known: Vec<_> = workloads().map(|(name, _)| *name).collect();
                return Err(format!("no workload {wanted} here; try {}", known.join(" ")).into());
            };
            for figure in measure()? {
                figure.print(wanted, "dista");
            }
            Ok(())
        }
        _ => run_apart(names.iter().map(String::as_str)),
    }
}

/// Gives each workload a process of its own, so that none inherits another's heap or failure.
fn run_apart<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut failed = Vec::new();
    for name in names {
        if !Command::new(env::current_exe()?)
            .arg(name)
            .status()?
            .success()
        {
            failed.push(name);
        }
    }
    if failed.is_empty() {
        Ok(())
    } else {
        Err(format!("failed: {}", failed.join(" ")).into())
    }
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// A fresh runtime with default settings.
fn runtime() -> dista::Result<Runtime> {
    Runtime::builder().workers(WORKERS).start()
}
