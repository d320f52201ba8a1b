//! A head and workers of this test binary, over TCP on loopback.

use std::path::PathBuf;
use std::process::Command;

use dista::{Admin, Builder, Runtime, Stats};

use super::{Process, Scratch, programs, this_binary, until};

programs![head_or_worker];

/// What the processes of a test's cluster run. `start` returns only if it cannot serve.
fn head_or_worker() {
    eprintln!("{}", Runtime::start().unwrap_err());
    std::process::exit(1);
}

pub struct Cluster {
    pub head: Process,
    pub address: String,
    /// For the head and every worker.
    settings: Vec<(String, String)>,
    pub scratch: Scratch,
}

impl Cluster {
    pub const TOKEN: &str = "a test's token";

    pub fn start() -> Self {
        Self::with(&[])
    }

    pub fn with(settings: &[(&str, &str)]) -> Self {
        Self::with_head(Self::role("head"), settings)
    }

    /// Runs `head`, which may be the `dista` command, on a free port.
    pub fn with_head(mut head: Command, settings: &[(&str, &str)]) -> Self {
        let scratch = Scratch::new();
        let store = scratch.folder("store");
        let defaults = [
            ("DISTA_TOKEN", Self::TOKEN),
            ("DISTA_BIND", "127.0.0.1"),
            ("DISTA_STORE_DIR", store.to_str().unwrap()),
        ];
        let settings: Vec<_> = defaults
            .iter()
            .chain(settings)
            .map(|&(name, value)| (name.into(), value.into()))
            .collect();
        let head = Process::spawn(head.env("DISTA_PORT", "0").envs(settings.clone()));
        let address = format!(
            "127.0.0.1:{}",
            head.await_line("dista head listening on port ")
        );
        Self {
            head,
            address,
            settings,
            scratch,
        }
    }

    /// This binary in a role.
    pub fn role(role: &str) -> Command {
        let mut command = this_binary("head_or_worker");
        command.env("DISTA_ROLE", role);
        command
    }

    /// Gives `command` what it needs to reach this head.
    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .envs(self.settings.clone())
            .env("DISTA_HEAD", &self.address)
    }

    /// Starts a worker, and waits until it has joined.
    pub fn worker(&self) -> Process {
        self.worker_with(&[])
    }

    pub fn worker_with(&self, settings: &[(&str, &str)]) -> Process {
        let worker = Process::spawn(
            self.aim(&mut Self::role("worker"))
                .envs(settings.iter().copied()),
        );
        until("the worker joins", || {
            self.stats()
                .workers
                .iter()
                .any(|joined| joined.pid == u64::from(worker.pid()))
        });
        worker
    }

    pub fn store_dir(&self) -> PathBuf {
        self.scratch.folder("store")
    }

    /// The settings of a driver in this process.
    pub fn builder(&self) -> Builder {
        Runtime::builder()
            .head(&self.address)
            .token(Self::TOKEN)
            .store_dir(self.store_dir())
    }

    pub fn driver(&self) -> Runtime {
        self.builder().start().unwrap()
    }

    pub fn admin(&self) -> Admin {
        self.builder().admin().unwrap()
    }

    pub fn stats(&self) -> Stats {
        self.admin().status().unwrap()
    }
}
