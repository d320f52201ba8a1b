//! dista's Rust peers and the machine's floors: `peers [WORKLOAD ...]`.
//!
//! Runs all workloads if none is named, and skips those that have no peer here.

#[path = "../../../common/mod.rs"]
mod common;
mod floors;
mod pool;
mod rpc;
mod server;

use common::measure::with_busy_cores;
use common::{Result, Workload};

const PEERS: &[(&str, Workload)] = &[
    ("procspawn", ("task_sync", pool::task_sync)),
    (
        "procspawn",
        ("task_sync_busy", || with_busy_cores(pool::task_sync)),
    ),
    ("procspawn", ("task_flood", pool::task_flood)),
    ("tarpc", ("task_flood", rpc::task_flood)),
    ("tarpc", ("actor_sync", rpc::actor_sync)),
    ("tarpc", ("actor_flood", rpc::actor_flood)),
    ("sockets", ("task_sync", floors::round_trip)),
    (
        "sockets",
        ("task_sync_busy", || with_busy_cores(floors::round_trip)),
    ),
    ("memcpy", ("put_big", floors::memcpy)),
    ("one process", ("pass_big", floors::pass_big)),
    ("rayon", ("shuffle", floors::shuffle)),
    ("TCP stream", ("fetch_big", floors::tcp_stream)),
];

fn main() -> Result<()> {
    procspawn::init();
    if let Some(served) = server::serve_if_child() {
        return served;
    }
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    for (system, (workload, measure)) in PEERS {
        if wanted.is_empty() || wanted.iter().any(|name| name == workload) {
            for figure in measure()? {
                figure.print(workload, system);
            }
        }
    }
    Ok(())
}
