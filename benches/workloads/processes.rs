//! The processes of a local cluster, and what Linux says that they use.

use std::time::Duration;
use std::{fs, iter};

use dista::Client;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::common::Result;

pub const MIB: f64 = (1 << 20) as f64;

/// This process and its descendants.
pub fn family() -> Result<Vec<Pid>> {
    let parent = |&pid: &Pid| Some(Pid::from_raw(field(pid, "status", "PPid:").ok()? as i32));
    Ok(fs::read_dir("/proc")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .filter(|&pid| iter::successors(Some(pid), parent).any(|ancestor| ancestor == Pid::this()))
        .collect())
}

pub fn workers(client: &Client) -> Result<Vec<Pid>> {
    Ok(client
        .stats()?
        .workers
        .iter()
        .map(|worker| Pid::from_raw(worker.pid as i32))
        .collect())
}

/// The head, and the supervisor beside it, whose memory does not change.
pub fn head(client: &Client) -> Result<Vec<Pid>> {
    let workers = workers(client)?;
    let mut rest = family()?;
    rest.retain(|pid| *pid != Pid::this() && !workers.contains(pid));
    Ok(rest)
}

/// Memory in use now, with each shared page counted once.
pub fn pss_bytes(pids: &[Pid]) -> Result<f64> {
    total_bytes(pids, "smaps_rollup", "Pss:")
}

/// The sum of each process's own peak: an upper bound on their peak together.
pub fn peak_bytes(pids: &[Pid]) -> Result<f64> {
    total_bytes(pids, "status", "VmHWM:")
}

pub fn cpu_time(pids: &[Pid]) -> Result<Duration> {
    pids.iter()
        .map(|&pid| Ok(Duration::from(clock_getcpuclockid(pid)?.now()?)))
        .sum()
}

fn total_bytes(pids: &[Pid], file: &str, label: &str) -> Result<f64> {
    pids.iter()
        .map(|&pid| Ok(field(pid, file, label)? as f64 * 1024.0))
        .sum()
}

/// The number after `label` in one of a process's files.
fn field(pid: Pid, file: &str, label: &str) -> Result<u64> {
    let path = format!("/proc/{pid}/{file}");
    let text = fs::read_to_string(&path)?;
    let value = text
        .split_whitespace()
        .skip_while(|word| *word != label)
        .nth(1);
    Ok(value
        .ok_or_else(|| format!("no {label} in {path}"))?
        .parse()?)
}
