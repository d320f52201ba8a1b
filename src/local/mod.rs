//! Local mode: a head and workers in processes of their own, which end with the driver.
//!
//! The driver starts one *supervisor*, which has no threads and so can fork the others safely, at
//! any time. The two share a *lifeline*: when the driver's end closes, for whatever reason, the
//! supervisor ends every process and removes every file.

mod launch;
mod supervisor;

use std::net::Shutdown;
use std::path::PathBuf;

use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::net::frame;
use crate::net::rendezvous::folder_name;
use crate::net::stream::Stream;
use crate::net::token::Token;
use crate::protocol::Build;
use crate::util::uninterrupted;

/// What the driver tells its supervisor.
#[derive(Serialize, Deserialize)]
struct Plan {
    config: Config,
    build: Build,
    token: Token,
    /// Private, and holds the sockets.
    folder: PathBuf,
}

/// The driver's hold on its processes. Dropping it waits until they have ended.
pub(crate) struct LocalCluster {
    supervisor: Pid,
    lifeline: Stream,
    pub(crate) folder: PathBuf,
}

impl LocalCluster {
    /// Returns once the head's socket exists.
    pub(crate) fn start(config: &Config, build: &Build, token: &Token) -> Result<Self> {
        let folder = std::path::absolute(config.store_dir())?.join(folder_name());
        let config = config.clone().with_workers_fixed();
        let plan = Plan {
            config,
            build: build.clone(),
            token: token.clone(),
            folder: folder.clone(),
        };
        let (supervisor, lifeline) = launch::supervisor()?;
        let cluster = Self {
            supervisor,
            lifeline,
            folder,
        };
        let started =
            frame::send(&cluster.lifeline, &plan).and_then(|()| frame::receive(&cluster.lifeline));
        let started: Result<()> =
            started.map_err(|cause| Error::io("local mode did not start", cause))?;
        started.map(|()| cluster)
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        // Closing would not do, if the program has forked a child that has the socket too.
        self.lifeline.shutdown(Shutdown::Write);
        let _ = uninterrupted(|| waitpid(self.supervisor, None));
    }
}
