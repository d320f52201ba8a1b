//! A cluster's state, for people.

use dista::__private::{Printable, counted};
use dista::{BuildStats, DriverStats, Stats, WorkerStats};

pub fn printable(text: &str) -> String {
    Printable(text).to_string()
}

pub fn page(head: &str, stats: &Stats) -> String {
    let Stats {
        tasks_running,
        tasks_ready,
        tasks_waiting,
        tasks_done,
        tasks_failed,
        tasks_retried,
        ..
    } = stats;
    let mut lines = vec![
        format!(
            "head {head}: {}, {}",
            counted(stats.workers.len(), "worker"),
            counted(stats.drivers, "driver")
        ),
        format!(
            "tasks: {tasks_running} running, {tasks_ready} ready, {tasks_waiting} waiting for inputs; \
             {tasks_done} done, {tasks_failed} failed, {tasks_retried} retried"
        ),
    ];
    if stats.builds.is_empty() {
        lines.push(format!(
            "\nstart a worker with: DISTA_ROLE=worker DISTA_HEAD={head} ./your-program"
        ));
    }
    for BuildStats {
        registry,
        program,
        drivers,
        ..
    } in &stats.builds
    {
        lines.push(format!("\n{} (build {registry})", Printable(program)));
        lines.extend(drivers.iter().flat_map(driver));
        let workers = stats
            .workers
            .iter()
            .filter(|worker| worker.registry == *registry);
        lines.extend(table(workers.map(worker).collect()));
    }
    lines.join("\n") + "\n"
}

fn driver(
    DriverStats {
        node,
        pid,
        submitted,
        done,
        failed,
        waiting,
        ..
    }: &DriverStats,
) -> Vec<String> {
    let failures = if *failed > 0 {
        format!(", {failed} failed")
    } else {
        String::new()
    };
    let progress = format!(
        "  driver {pid} on {}: {done} of {submitted} done{failures}",
        Printable(node)
    );
    [progress]
        .into_iter()
        .chain(waiting.iter().map(|why| format!("    {}", Printable(why))))
        .collect()
}

fn worker(worker: &WorkerStats) -> [String; 6] {
    let mut state = Vec::from_iter(worker.draining.then(|| "draining".to_owned()));
    state.extend(
        (worker.actor != 0).then(|| format!("actor {} {}", worker.actor_type, worker.actor)),
    );
    state.extend(worker.problem.clone());
    state.push(if worker.running > 0 {
        "busy".into()
    } else {
        format!("idle for {:.0}s", worker.idle_seconds)
    });
    [
        printable(&worker.address),
        printable(&worker.node),
        worker.pid.to_string(),
        format!("{}/{}", worker.running, worker.slots),
        size(worker.held_bytes),
        printable(&state.join(", ")),
    ]
}

fn table(mut rows: Vec<[String; 6]>) -> Vec<String> {
    if rows.is_empty() {
        return vec!["  no workers".into()];
    }
    rows.insert(
        0,
        ["WORKER", "NODE", "PID", "RUNNING", "HOLDS", "STATE"].map(String::from),
    );
    let widths: [_; 6] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; 6]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("  {cell:width$}"))
            .collect::<String>()
    };
    rows.iter()
        .map(|row| line(row).trim_end().to_owned())
        .collect()
}

fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() as usize / 10 {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.1} {}iB",
            bytes as f64 / (1u64 << (10 * power)) as f64,
            &"KMGTPE"[power - 1..power]
        ),
    }
}
