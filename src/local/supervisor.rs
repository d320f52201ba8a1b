//! The process that forks the head and the workers, reaps them, and cleans up after them.
//!
//! Each child leads a process group, which takes what its tasks started along when it ends. None is
//! in the terminal's group, so Ctrl-C reaches only the driver, whose end then ends the rest.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{panic, thread};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, killpg, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, close, fork, setpgid};

use super::Plan;
use crate::error::{Error, ErrorKind, Result};
use crate::id::PeerId;
use crate::net::frame;
use crate::net::rendezvous::{HEAD_SOCKET, Rendezvous};
use crate::net::stream::Stream;
use crate::process::exit;
use crate::protocol::{self, FromHead, Hello, Role, SupervisorOrder, ToHead, Welcome};
use crate::util::{uninterrupted, warn};
use crate::{head, worker};

/// How long the others get to flush their output and delete checkpoints.
const GRACE: Duration = Duration::from_millis(1200);
/// Workers that keep ending this soon are replaced no faster than this.
const CRASH_LOOP: Duration = Duration::from_millis(100);
const FREE_CRASHES: u32 = 32;

struct Supervisor {
    plan: Plan,
    lifeline: Stream,
    signals: SignalFd,
    /// The link to the head, once there is one.
    head: Option<Stream>,
    /// With the time that each was forked.
    children: Vec<(Pid, Instant)>,
    quick_crashes: u32,
}

/// Runs the rest of a forked process's life, which must never return into the driver's code.
pub(super) fn in_child(work: impl FnOnce() -> Result<()>) -> ! {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => exit(0),
        // The runtime has ended before this process could join.
        Ok(Err(error)) if error.kind() == ErrorKind::HeadLost => exit(1),
        Ok(Err(error)) => {
            warn(format_args!(
                "dista: a process of local mode failed: {error}"
            ));
            exit(1)
        }
        Err(_) => exit(101),
    }
}

pub(super) fn run(lifeline: Stream) -> Result<()> {
    let signals = take_charge()?;
    // A broken link means that the driver or the head has gone, which is no news to anybody.
    let Ok(plan) = frame::receive(&lifeline) else {
        return Ok(());
    };
    let mut supervisor = Supervisor {
        plan,
        lifeline,
        signals,
        head: None,
        children: Vec::new(),
        quick_crashes: 0,
    };
    let _ = match supervisor.start() {
        Ok(()) => supervisor.serve(),
        Err(error) => frame::send(&supervisor.lifeline, &Err::<(), _>(error)),
    };
    supervisor.clean_up();
    Ok(())
}

fn take_charge() -> io::Result<SignalFd> {
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    set_child_subreaper(true)?;
    let settings = [
        (Signal::SIGPIPE, SigHandler::SigIgn),
        (Signal::SIGTTOU, SigHandler::SigIgn),
        (Signal::SIGCHLD, SigHandler::SigDfl),
    ];
    for (number, disposition) in settings {
        // SAFETY: neither disposition runs any code.
        unsafe { signal(number, disposition) }?;
    }
    let watched = SigSet::from_iter([
        Signal::SIGCHLD,
        Signal::SIGTERM,
        Signal::SIGINT,
        Signal::SIGHUP,
    ]);
    watched.thread_set_mask()?;
    Ok(SignalFd::with_flags(
        &watched,
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )?)
}

/// A child that has ended. nix's `waitpid` would reap one that a real-time signal killed, and then
/// fail without saying which.
fn reap_any() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the kernel writes only to `status`.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

fn on_new_thread(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| {
        let thread = thread::Builder::new()
            .stack_size(worker::STACK_BYTES)
            .spawn_scoped(scope, work)?;
        thread
            .join()
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

impl Supervisor {
    fn start(&mut self) -> Result<()> {
        let folder = &self.plan.folder;
        let listener = DirBuilder::new()
            .mode(0o700)
            .create(folder)
            .and_then(|()| Rendezvous::open(folder)?.listen(HEAD_SOCKET));
        let listener = listener.map_err(|cause| {
            let store = self.plan.config.store_dir();
            Error::config(format!(
                "cannot use DISTA_STORE_DIR {}: {cause}",
                store.display()
            ))
        })?;
        let (ours, theirs) = UnixStream::pair()?;
        let ours = self.head.insert(Stream::Unix(ours));
        frame::send(
            &*ours,
            &Hello {
                peer: PeerId::random(),
                role: Role::Supervisor,
            },
        )?;
        self.fork(move |plan| {
            head::serve_local(
                &plan.config,
                &plan.build,
                &plan.token,
                listener,
                Stream::Unix(theirs),
            )
        })?;
        (0..self.plan.config.worker_count()).try_for_each(|_| self.fork_worker())?;
        frame::send(&self.lifeline, &Ok::<_, Error>(()))?;
        Ok(())
    }

    fn fork_worker(&mut self) -> Result<()> {
        let is_repeat = self.quick_crashes > 0;
        let serve = |Plan {
                         config,
                         build,
                         token,
                         folder,
                     }: &Plan| {
            let Err(error) = worker::serve_local(config, build.clone(), token.clone(), folder);
            // The one before it has said why.
            if is_repeat { exit(1) } else { Err(error) }
        };
        // This thread has the driver's thread-locals, with which every worker would draw the same
        // random numbers. Tasks need a new one that has glibc's main heap, for only that keeps very
        // large blocks warm. A child's first new thread gets it, unless the forking thread has it.
        on_new_thread(|| self.fork(|plan| on_new_thread(|| serve(plan))))
    }

    fn fork(&mut self, work: impl FnOnce(&Plan) -> Result<()>) -> Result<()> {
        // SAFETY: any other thread here only waits for this one, so the child may do anything.
        match unsafe { fork() }.map_err(|cause| Error::io("cannot fork", cause))? {
            ForkResult::Child => in_child(|| {
                // Their owners are never dropped, because this never returns.
                let ours = [self.lifeline.as_fd(), self.signals.as_fd()]
                    .into_iter()
                    .chain(self.head.as_ref().map(AsFd::as_fd));
                ours.for_each(|descriptor| _ = close(descriptor.as_raw_fd()));
                let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
                let _ = SigSet::empty().thread_set_mask();
                work(&self.plan)
            }),
            ForkResult::Parent { child } => {
                // Both sides do this, so that it holds whichever runs first.
                let _ = setpgid(child, child);
                self.children.push((child, Instant::now()));
                Ok(())
            }
        }
    }

    fn head(&self) -> &Stream {
        self.head.as_ref().expect("started")
    }

    /// Returns when the driver or the head has gone, or on a signal to end.
    fn serve(&mut self) -> io::Result<()> {
        frame::receive::<Result<Welcome>>(self.head())?.map_err(io::Error::other)?;
        loop {
            let sources = [
                self.lifeline.as_fd(),
                self.signals.as_fd(),
                self.head().as_fd(),
            ];
            let mut watched = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
            uninterrupted(|| poll(&mut watched, PollTimeout::NONE))?;
            let [driver_is_gone, _, has_order] = watched.map(|source| source.any() == Some(true));
            if driver_is_gone || self.was_told_to_end()? {
                return Ok(());
            }
            while let Some((pid, signal)) = self.reap() {
                self.report_exit(pid, signal)?;
            }
            if has_order && let FromHead::Supervisor(order) = frame::receive(self.head())? {
                self.obey(order)?;
            }
        }
    }

    fn was_told_to_end(&self) -> io::Result<bool> {
        let mut was_told = false;
        while let Some(signal) = self.signals.read_signal()? {
            was_told |= signal.ssi_signo != Signal::SIGCHLD as u32;
        }
        Ok(was_told)
    }

    fn obey(&mut self, order: SupervisorOrder) -> io::Result<()> {
        match order {
            SupervisorOrder::Fork => {
                if self.quick_crashes > FREE_CRASHES {
                    thread::sleep(CRASH_LOOP);
                }
                if self.fork_worker().is_err() {
                    // To the head this is a worker that ended before it joined, and it asks again.
                    self.quick_crashes += 1;
                    self.report_exit(Pid::from_raw(0), None)?;
                }
            }
            SupervisorOrder::Kill(protocol::Pid(pid)) => {
                // One that has been reaped has been reported, and its number may be another's.
                let child = self
                    .children
                    .iter()
                    .find(|(child, _)| child.as_raw() as u32 == pid);
                if let Some(&(child, _)) = child {
                    let _ = kill(child, Signal::SIGKILL);
                }
            }
        }
        Ok(())
    }

    fn report_exit(&self, pid: Pid, signal: Option<i32>) -> io::Result<()> {
        frame::send(
            self.head(),
            &ToHead::Exited {
                pid: protocol::Pid(pid.as_raw() as u32),
                signal,
            },
        )
    }

    /// The next child of ours that has ended, with the signal that ended it.
    fn reap(&mut self) -> Option<(Pid, Option<i32>)> {
        loop {
            let (pid, status) = reap_any()?;
            // Any other is an orphan of some task's.
            if let Some(position) = self.children.iter().position(|&(child, _)| child == pid) {
                let (_, forked) = self.children.swap_remove(position);
                self.quick_crashes = if !status.success() && forked.elapsed() < CRASH_LOOP {
                    self.quick_crashes + 1
                } else {
                    0
                };
                let _ = killpg(pid, Signal::SIGKILL);
                return Some((pid, status.signal()));
            }
        }
    }

    fn clean_up(&mut self) {
        // The head then dismisses the workers and ends.
        self.head = None;
        let deadline = Instant::now() + GRACE;
        while !self.children.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if self.reap().is_none() {
                let _ = poll(
                    &mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)],
                    left.as_millis() as u16 + 1,
                );
                let _ = self.was_told_to_end();
            }
        }
        self.children
            .iter()
            .for_each(|&(child, _)| _ = killpg(child, Signal::SIGKILL));
        let _ = fs::remove_dir_all(&self.plan.folder);
        // What left its group has become our child by now, or does when its parent dies.
        let list = format!("/proc/self/task/{}/children", std::process::id());
        while let Some(orphans) = fs::read_to_string(&list)
            .ok()
            .filter(|orphans| !orphans.is_empty())
        {
            let orphans = orphans
                .split_whitespace()
                .filter_map(|pid| pid.parse().ok())
                .map(Pid::from_raw);
            let killed: Vec<_> = orphans
                .filter(|&orphan| kill(orphan, Signal::SIGKILL).is_ok())
                .collect();
            if killed
                .iter()
                .filter(|&&orphan| waitpid(orphan, None).is_ok())
                .count()
                == 0
            {
                break;
            }
        }
    }
}
