//! The process that forks the head and the workers, reaps them, and cleans up after them.
//!
//! Each child leads a process group, which takes what its tasks started along when it ends. None is
//! in the terminal's group, so Ctrl-C reaches only the driver, whose end then ends the rest.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::child::{Child, Failures, Job};
use super::plan::Plan;
use super::signals::ChildExits;
use crate::error::{Error, Result};
use crate::id::PeerId;
use crate::linux;
use crate::net::frame;
use crate::net::rendezvous::{HEAD_SOCKET, Rendezvous};
use crate::net::stream::Stream;
use crate::process::allow_many_descriptors;
use crate::protocol::{self, FromHead, Hello, Role, SupervisorOrder, ToHead, Welcome};
use crate::util::uninterrupted;

/// How long the others get to flush their output and delete checkpoints.
const GRACE: Duration = Duration::from_millis(1200);
/// Workers that keep ending this soon are replaced no faster than this.
const CRASH_LOOP: Duration = Duration::from_millis(100);
const FREE_CRASHES: u32 = 32;
/// Stands for a worker that could not be forked.
const NO_PROCESS: Pid = Pid::from_raw(0);

struct Supervisor<'a> {
    plan: Plan,
    lifeline: &'a Stream,
    /// The link to the head.
    head: Stream,
    exits: ChildExits,
    failures: Failures,
    children: Vec<Process>,
    quick_crashes: u32,
    /// The driver hears of one child's end only, because it listens only while it starts.
    has_told_driver: bool,
}

struct Process {
    pid: Pid,
    forked: Instant,
    /// What it has said went wrong.
    failure: Option<Error>,
}

pub(super) fn run(plan: Plan, lifeline: Stream) {
    // Sending fails only if the driver has gone, and serving only if it or the head has.
    let report = |outcome: Result<()>| frame::send(&lifeline, &outcome);
    let (mut supervisor, head) = match Supervisor::new(plan, &lifeline) {
        Ok(prepared) => prepared,
        Err(cause) => return drop(report(Err(Error::io("local mode did not start", cause)))),
    };
    let started = supervisor.start(head);
    let has_started = started.is_ok();
    if report(started).is_ok() && has_started {
        let _ = supervisor.serve();
        supervisor.read_failures();
    }
    supervisor.clean_up();
}

/// A child that has ended. nix's `waitpid` would reap one that a real-time signal killed, and then
/// fail without saying which.
fn reap_any() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the kernel writes only to `status`.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

/// What left its group has become our child by now, or does when its parent dies.
fn kill_descendants() {
    loop {
        let mut killed = linux::process::children();
        killed.retain(|&child| kill(child, Signal::SIGKILL).is_ok());
        killed.retain(|&child| uninterrupted(|| waitpid(child, None)).is_ok());
        if killed.is_empty() {
            return;
        }
    }
}

impl<'a> Supervisor<'a> {
    /// Also returns what its head needs.
    fn new(plan: Plan, lifeline: &'a Stream) -> io::Result<(Self, Job)> {
        allow_many_descriptors();
        linux::process::adopt_orphans()?;
        let listener = Rendezvous::Run(plan.run).listen(HEAD_SOCKET)?;
        let (ours, theirs) = UnixStream::pair()?;
        let head = Job::Head {
            listener: listener.as_fd().try_clone_to_owned()?,
            link: theirs.into(),
        };
        let supervisor = Self {
            plan,
            lifeline,
            head: Stream::Unix(ours),
            exits: ChildExits::watch()?,
            failures: Failures::new()?,
            children: Vec::new(),
            quick_crashes: 0,
            has_told_driver: false,
        };
        Ok((supervisor, head))
    }

    fn start(&mut self, head: Job) -> Result<()> {
        let hello = Hello {
            peer: PeerId::random(),
            role: Role::Supervisor,
        };
        frame::send(&self.head, &hello)?;
        self.fork(head)?;
        for _ in 0..self.plan.workers {
            self.fork(Job::Worker)?;
        }
        Ok(())
    }

    fn fork(&mut self, job: Job) -> Result<()> {
        let ours = [self.lifeline.as_fd(), self.head.as_fd(), self.exits.as_fd()];
        let withheld: Vec<_> = ours
            .iter()
            .chain(&self.failures.descriptors())
            .map(AsRawFd::as_raw_fd)
            .collect();
        let pid = Child::new(job, &self.failures)?.start(&self.plan, &withheld)?;
        self.children.push(Process {
            pid,
            forked: Instant::now(),
            failure: None,
        });
        Ok(())
    }

    /// Returns when the driver or the head has gone.
    fn serve(&mut self) -> io::Result<()> {
        frame::receive::<Result<Welcome>>(&self.head)?.map_err(io::Error::other)?;
        loop {
            let sources = [
                self.lifeline.as_fd(),
                self.head.as_fd(),
                self.exits.as_fd(),
                self.failures.as_fd(),
            ];
            let mut watched = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
            uninterrupted(|| poll(&mut watched, PollTimeout::NONE))?;
            let [driver_is_gone, has_order, ..] = watched.map(|source| source.any() == Some(true));
            if driver_is_gone {
                return Ok(());
            }
            self.exits.clear();
            self.read_failures();
            while let Some((child, status)) = self.reap() {
                self.child_ended(child, status)?;
            }
            if has_order && let FromHead::Supervisor(order) = frame::receive(&self.head)? {
                self.obey(order)?;
            }
        }
    }

    fn read_failures(&mut self) {
        while let Some((pid, cause)) = self.failures.next() {
            let summary = Error::new(cause.kind(), format!("local mode did not start: {cause}"));
            self.tell_driver(Err(summary));
            if let Some(child) = self.children.iter_mut().find(|child| child.pid == pid) {
                child.failure = Some(cause);
            }
        }
    }

    fn tell_driver(&mut self, outcome: Result<()>) {
        if !std::mem::replace(&mut self.has_told_driver, true) {
            let _ = frame::send(self.lifeline, &outcome);
        }
    }

    fn child_ended(&mut self, child: Process, status: ExitStatus) -> io::Result<()> {
        self.tell_driver(Ok(()));
        let is_quick_crash = !status.success() && child.forked.elapsed() < CRASH_LOOP;
        self.quick_crashes = if is_quick_crash {
            self.quick_crashes + 1
        } else {
            0
        };
        let failure = match child.failure {
            Some(cause) => Some(cause.to_string()),
            None => (!status.success()).then(|| format!("it ended with {status}")),
        };
        self.report_exit(child.pid, status.signal(), failure)
    }

    fn obey(&mut self, order: SupervisorOrder) -> io::Result<()> {
        match order {
            SupervisorOrder::Fork => {
                if self.quick_crashes > FREE_CRASHES {
                    thread::sleep(CRASH_LOOP);
                }
                if let Err(cause) = self.fork(Job::Worker) {
                    // To the head this is a worker that ended before it joined.
                    self.quick_crashes += 1;
                    self.report_exit(NO_PROCESS, None, Some(cause.to_string()))?;
                }
            }
            SupervisorOrder::Kill(protocol::Pid(pid)) => {
                // One that has been reaped has been reported, and its number may be another's.
                let pid = Pid::from_raw(pid as i32);
                if self.children.iter().any(|child| child.pid == pid) {
                    let _ = kill(pid, Signal::SIGKILL);
                }
            }
        }
        Ok(())
    }

    fn report_exit(
        &self,
        pid: Pid,
        signal: Option<i32>,
        failure: Option<String>,
    ) -> io::Result<()> {
        let report = ToHead::Exited {
            pid: protocol::Pid(pid.as_raw() as u32),
            signal,
            failure,
        };
        frame::send(&self.head, &report)
    }

    /// The next child of ours that has ended.
    fn reap(&mut self) -> Option<(Process, ExitStatus)> {
        loop {
            let (pid, status) = reap_any()?;
            // Any other is an orphan of some task's.
            if let Some(position) = self.children.iter().position(|child| child.pid == pid) {
                let _ = killpg(pid, Signal::SIGKILL);
                // It may have said why since we last looked.
                self.read_failures();
                return Some((self.children.swap_remove(position), status));
            }
        }
    }

    fn clean_up(mut self) {
        // The head then dismisses the workers and ends. What fails from now on fails for that.
        self.head.shutdown(std::net::Shutdown::Both);
        self.has_told_driver = true;
        let deadline = Instant::now() + GRACE;
        while !self.children.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if self.reap().is_none() {
                let mut exits = [PollFd::new(self.exits.as_fd(), PollFlags::POLLIN)];
                let _ = poll(&mut exits, left.as_millis() as u16 + 1);
                self.exits.clear();
            }
        }
        for child in &self.children {
            let _ = killpg(child.pid, Signal::SIGKILL);
        }
        kill_descendants();
    }
}
