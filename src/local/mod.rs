//! Local mode: a head and workers in processes of their own, which end with the driver.
//!
//! The driver runs its executable again as a *supervisor*, which forks the others. None of them
//! enters `main`, so tasks see no static that it filled, no lock that it holds and no file that it
//! opened. The driver and the supervisor share a *lifeline*: when the driver's end closes, for
//! whatever reason, the supervisor ends every process. There is no file to remove.

mod child;
mod launch;
mod plan;
mod signals;
mod supervisor;

use std::net::Shutdown;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use self::launch::Part;
use self::plan::Plan;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::net::frame;
use crate::net::rendezvous::RunId;
use crate::net::stream::Stream;
use crate::net::token::Token;
use crate::protocol::Build;
use crate::registry::is_in_main_executable;
use crate::util::uninterrupted;
use crate::worker::CoreShare;

/// The driver's hold on its processes. Dropping it waits until they have ended.
pub(crate) struct LocalCluster {
    supervisor: Pid,
    /// The supervisor sends two outcomes at most: of its own start, and of the first child to end.
    lifeline: Stream,
    pub(crate) run: RunId,
}

impl LocalCluster {
    /// Returns once the head's socket exists.
    pub(crate) fn start(config: &Config, build: &Build, token: &Token) -> Result<Self> {
        if !is_in_main_executable() {
            return Err(Error::config(
                "local mode runs the executable again, but dista is in a shared library; link it \
                 into the executable, or set DISTA_HEAD",
            ));
        }
        let plan = Plan::new(config, build, token);
        // A BLAS reads these when it is loaded.
        let share = CoreShare::local(plan.workers, config.slots());
        let variables: Vec<_> = share.variables().collect();
        let (supervisor, lifeline) = launch::rerun(&variables)?;
        let cluster = Self {
            supervisor,
            lifeline,
            run: plan.run,
        };
        launch::assign(&cluster.lifeline, Part::Supervisor, &plan).map_err(did_not_start)?;
        cluster.next_outcome()?;
        Ok(cluster)
    }

    /// Whether the head or a worker has ended. If it could not start, the error says why.
    pub(crate) fn has_lost_a_process(&self) -> Result<bool> {
        let mut lifeline = [PollFd::new(self.lifeline.as_fd(), PollFlags::POLLIN)];
        if poll(&mut lifeline, PollTimeout::ZERO) != Ok(1) {
            return Ok(false);
        }
        self.next_outcome().map(|()| true)
    }

    /// Ends a run that has failed to start. Returns what one of its processes has said was wrong,
    /// or else the `symptom` that the driver saw.
    pub(crate) fn explain(&self, symptom: Error) -> Error {
        self.lifeline.shutdown(Shutdown::Write);
        match frame::receive::<Result<()>>(&self.lifeline) {
            Ok(Err(cause)) => cause,
            _ => symptom,
        }
    }

    fn next_outcome(&self) -> Result<()> {
        frame::receive(&self.lifeline).map_err(did_not_start)?
    }
}

fn did_not_start(cause: std::io::Error) -> Error {
    Error::io("local mode did not start", cause)
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        // Closing would not do, if the program has forked a child that has the socket too.
        self.lifeline.shutdown(Shutdown::Write);
        let _ = uninterrupted(|| waitpid(self.supervisor, None));
    }
}
