//! Starting the head or a worker, and hearing why it failed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, close, fork, setpgid};

use super::launch::{self, Part};
use super::plan::Plan;
use super::signals;
use crate::error::{Error, Result};
use crate::net::stream::{Listener, Stream};
use crate::net::{descriptor, frame};
use crate::process::exit;
use crate::{head, linux, protocol, worker};

/// Room for the longest error.
const MAX_FAILURE_BYTES: usize = 72 << 10;

/// What a child is started with.
pub(super) struct Child {
    job: Job,
    /// The sending end of [`Failures`].
    failures: UnixDatagram,
}

pub(super) enum Job {
    Head { listener: OwnedFd, link: OwnedFd },
    Worker,
}

impl Child {
    pub(super) fn new(job: Job, failures: &Failures) -> io::Result<Self> {
        let failures = failures.sender.try_clone()?;
        Ok(Self { job, failures })
    }

    /// Starts it in a process group of its own, without the descriptors `withheld`.
    pub(super) fn start(self, plan: &Plan, withheld: &[RawFd]) -> Result<Pid> {
        if linux::process::has_one_thread() {
            self.fork(plan, withheld)
        } else {
            self.rerun(plan)
        }
    }

    fn fork(self, plan: &Plan, withheld: &[RawFd]) -> Result<Pid> {
        // SAFETY: the caller has seen that this is the only thread, so the child may do anything.
        match unsafe { fork() }.map_err(|cause| Error::io("cannot fork", cause))? {
            ForkResult::Child => launch::to_the_end(|| {
                signals::forget_children()?;
                // Their owners are never used or dropped, because this never returns.
                for &number in withheld {
                    let _ = close(number);
                }
                let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
                self.serve(plan);
                Ok(())
            }),
            ForkResult::Parent { child } => {
                // Both sides do this, so that it holds whichever runs first.
                let _ = setpgid(child, child);
                Ok(child)
            }
        }
    }

    /// A constructor has started a thread. A fork would lack that thread, and have its locks held
    /// for ever. A fresh run is in the state that a fork is meant to copy, with its own thread.
    fn rerun(self, plan: &Plan) -> Result<Pid> {
        let (pid, channel) = launch::rerun(&[])?;
        if let Err(cause) = self.send(&channel, plan) {
            let _ = kill(pid, Signal::SIGKILL);
            return Err(Error::io("a new process did not start", cause));
        }
        Ok(pid)
    }

    fn send(&self, channel: &Stream, plan: &Plan) -> io::Result<()> {
        match &self.job {
            Job::Head { listener, link } => {
                launch::assign(channel, Part::Head, plan)?;
                descriptor::send(channel, listener)?;
                descriptor::send(channel, link)?;
            }
            Job::Worker => launch::assign(channel, Part::Worker, plan)?,
        }
        descriptor::send(channel, &self.failures)
    }

    pub(super) fn receive_head(channel: Stream) -> io::Result<Self> {
        let listener = descriptor::receive(&channel)?.into();
        let link = descriptor::receive(&channel)?.into();
        Self::receive(Job::Head { listener, link }, channel)
    }

    pub(super) fn receive_worker(channel: Stream) -> io::Result<Self> {
        Self::receive(Job::Worker, channel)
    }

    fn receive(job: Job, channel: Stream) -> io::Result<Self> {
        let failures = OwnedFd::from(descriptor::receive(&channel)?).into();
        Ok(Self { job, failures })
    }

    /// Returns only if all went well.
    pub(super) fn serve(self, plan: &Plan) {
        // The head's sockets outlast its report. Or the first report could be a worker's, which
        // only says that the head has gone.
        let _sockets = match &self.job {
            Job::Head { listener, link } => Some([listener.try_clone(), link.try_clone()]),
            Job::Worker => None,
        };
        if let Err(cause) = self.job.serve(plan) {
            let failure = (protocol::Pid(std::process::id()), cause);
            let mut message = Vec::new();
            // If the supervisor has gone, the run is over and nobody asks why.
            let _ = frame::send(&mut message, &failure).and_then(|()| self.failures.send(&message));
            exit(1);
        }
    }
}

impl Job {
    fn serve(self, plan: &Plan) -> Result<()> {
        let config = plan.config()?;
        match self {
            Self::Head { listener, link } => head::serve_local(
                &config,
                &plan.build,
                &plan.token,
                Listener::OwnUser(listener.into()),
                Stream::Unix(link.into()),
            ),
            Self::Worker => {
                linux::overflow::install()?;
                let build = plan.build.clone();
                match worker::serve_local(&config, build, plan.token.clone(), plan.run)? {}
            }
        }
    }
}

/// Where children say why they are about to exit. All share one socket, so that the supervisor's
/// descriptors do not grow with their number.
pub(super) struct Failures {
    receiver: UnixDatagram,
    sender: UnixDatagram,
}

impl Failures {
    pub(super) fn new() -> io::Result<Self> {
        let (receiver, sender) = UnixDatagram::pair()?;
        receiver.set_nonblocking(true)?;
        Ok(Self { receiver, sender })
    }

    pub(super) fn next(&self) -> Option<(Pid, Error)> {
        let mut message = vec![0; MAX_FAILURE_BYTES];
        let len = self.receiver.recv(&mut message).ok()?;
        let (protocol::Pid(pid), cause) = frame::receive(&message[..len]).ok()?;
        Some((Pid::from_raw(pid as i32), cause))
    }

    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.receiver.as_fd(), self.sender.as_fd()]
    }
}

impl AsFd for Failures {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }
}
