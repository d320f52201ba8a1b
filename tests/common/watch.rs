//! Looking into a cluster while faults are injected.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use dista::WorkerStats;
use nix::sys::signal::Signal;

use super::{Cluster, Process, is_alive, send_signal, until};

/// For tests in which a peer is to be found silent.
pub const SHORT_KEEPALIVE: (&str, &str) = ("DISTA_KEEPALIVE_SECONDS", "1");

impl Cluster {
    /// A cluster whose head serves its metrics.
    pub fn watched(settings: &[(&str, &str)]) -> Self {
        let mut head = Self::role("head");
        head.env("DISTA_METRICS_PORT", "0");
        Self::with_head(head, settings)
    }

    pub fn workers<const N: usize>(&self) -> [Process; N] {
        std::array::from_fn(|_| self.worker())
    }

    /// A series of a watched head, named without `dista_`.
    pub fn head_metric(&self, name: &str) -> u64 {
        let port: u16 = self
            .head
            .await_line("dista metrics on port ")
            .parse()
            .unwrap();
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        let prefix = format!("dista_{name} ");
        page.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .expect(name)
            .parse()
            .unwrap()
    }

    /// What the head says of a worker, if it counts it as one.
    pub fn listing(&self, pid: u32) -> Option<WorkerStats> {
        self.stats()
            .workers
            .into_iter()
            .find(|worker| worker.pid == u64::from(pid))
    }

    /// Kills a worker, and waits until the head knows.
    #[track_caller]
    pub fn kill_worker(&self, pid: u32) {
        assert!(send_signal(pid, Signal::SIGKILL));
        until("the worker is gone", || {
            !is_alive(pid) && self.listing(pid).is_none()
        });
    }

    /// Waits until a watched head has no task, result or actor.
    #[track_caller]
    pub fn await_emptiness(&self) {
        for series in [
            "queue_depth",
            "tasks_waiting",
            "actors",
            "objects",
            "stored_results",
        ] {
            until(&format!("{series} is 0"), || self.head_metric(series) == 0);
        }
        let is_empty =
            |worker: &WorkerStats| worker.held_bytes + worker.running + worker.actor == 0;
        until("the workers are empty", || {
            self.stats().workers.iter().all(is_empty)
        });
    }
}

impl Process {
    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        let is_stopped = |thread: &PathBuf| {
            let status = fs::read_to_string(thread.join("status"));
            status
                .ok()
                .is_none_or(|status| status.contains("State:\tT"))
        };
        let threads = format!("/proc/{}/task", self.pid());
        until("it stops", || files_in(&threads).iter().all(is_stopped));
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// The memory that it has written to and still has.
    pub fn anonymous_bytes(&self) -> u64 {
        super::private_bytes(self.pid()) as u64
    }

    #[track_caller]
    pub fn await_drained(&mut self) {
        assert_eq!(self.await_exit().code(), Some(0));
        assert!(self.stdout().ends_with("dista worker: drained\n"));
    }
}

/// A folder that is missing has none.
pub fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect()
}
