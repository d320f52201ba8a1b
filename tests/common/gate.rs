//! Files by which a test and its tasks signal to each other.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{eventually, until};

/// A folder that goes with the test.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        let folder = self.path().join(name);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    pub fn tally(&self, name: &str) -> Tally {
        Tally(self.path().join(name))
    }

    pub fn gate(&self, name: &str) -> Gate {
        Gate {
            arrivals: self.tally(name),
            latch: self.path().join(name).with_extension("open"),
        }
    }
}

/// Counts events across processes, and remembers the process of each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tally(PathBuf);

impl Tally {
    /// Returns how many there are now.
    pub fn mark(&self) -> usize {
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(&self.0)
            .unwrap();
        file.write_all(format!("{}\n", std::process::id()).as_bytes())
            .unwrap();
        self.count()
    }

    pub fn pids(&self) -> Vec<u32> {
        fs::read_to_string(&self.0)
            .unwrap_or_default()
            .lines()
            .map(|pid| pid.parse().unwrap())
            .collect()
    }

    pub fn count(&self) -> usize {
        self.pids().len()
    }
}

/// Holds tasks until the test opens it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gate {
    pub arrivals: Tally,
    latch: PathBuf,
}

impl Gate {
    /// In a task: waits until the gate is open.
    pub fn pass(&self) {
        self.arrivals.mark();
        until("the gate opens", || self.is_open());
    }

    /// Waits until `count` tasks have arrived, and returns the process of the last of those.
    #[track_caller]
    pub fn await_arrival(&self, count: usize) -> u32 {
        eventually("tasks reach the gate", || {
            self.arrivals.pids().get(count - 1).copied()
        })
    }

    pub fn open(&self) {
        File::create(&self.latch).unwrap();
    }

    pub fn is_open(&self) -> bool {
        self.latch.exists()
    }
}
