//! How a worker's process ends: drained, stopped, or started afresh.
//!
//! Running the executable again is the one way to be rid of a head's work, because a thread in user
//! code cannot be stopped. In local mode the worker exits instead, and another is forked.

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use crossbeam_channel::bounded;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::uio::writev;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::getpid;
use signal_hook::consts::SIGTERM;
use signal_hook::low_level;

use super::Worker;
use super::descendants::Mark;
use super::keeper::Keeper;
use crate::net::rendezvous::socket_name;
use crate::process::{exit, flush_output};
use crate::protocol::{Dismissal, WorkerReport};
use crate::util::{announce, counted, spawn, warn};

/// How long an ending worker waits for an actor to be dropped, and for checkpoints that are being
/// written or deleted.
const CLEANUP_PATIENCE: Duration = Duration::from_secs(3);
/// How long it waits for stdout, whose lock a stuck task may hold.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(500);
/// How long it waits for the children that it has killed.
const REAPING_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Life {
    is_local: bool,
    drain_limit: Duration,
    is_ending: AtomicBool,
    /// Set by the signal's handler itself, so that no thread's delay can hide it.
    is_terminated: Arc<AtomicBool>,
    /// Has a clone for each piece of work that should finish before the process ends.
    exit_delays: Arc<()>,
    mark: Mark,
    _keeper: Option<Keeper>,
}

impl Life {
    pub(super) fn new(
        is_local: bool,
        drain_limit: Duration,
        mark: Mark,
        keeper: Option<Keeper>,
    ) -> Self {
        let is_terminated = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGTERM, Arc::clone(&is_terminated)).expect("it has a handler");
        Self {
            is_local,
            drain_limit,
            is_ending: AtomicBool::new(false),
            is_terminated,
            exit_delays: Arc::new(()),
            mark,
            _keeper: keeper,
        }
    }

    pub(super) fn delay_exit(&self) -> impl Send + use<> {
        Arc::clone(&self.exit_delays)
    }
}

pub(super) const DRAINED: &str = "dista worker: drained";

impl Worker {
    /// Returns to one thread only. One ending causes others, as the head hangs up on hearing of it.
    fn claim_ending(&self) {
        while self.life.is_ending.swap(true, SeqCst) {
            thread::park();
        }
        self.relay.release();
    }

    /// The drain has run out of time.
    pub(super) fn overrun(&self) -> ! {
        self.claim_ending();
        let tasks = counted(self.state().core.unfinished(), "running task");
        let (results, bytes) = self.session.exchange.holdings();
        let actor = if self.state().core.is_hosting() {
            ", and an actor"
        } else {
            ""
        };
        let remedy = match (results, actor) {
            (0, "") => "",
            _ => "; handing over needs another worker of this build, which can reach this one",
        };
        warn(format_args!(
            "dista worker: not drained within {:?} (DISTA_DRAIN_SECONDS); leaving behind {tasks} and {} of {bytes} bytes{actor}{remedy}",
            self.life.drain_limit,
            counted(results, "result"),
        ));
        self.session.uplink.send(WorkerReport::Overrun);
        self.wind_up(None);
        exit(1)
    }

    pub(super) fn dismissed(&self, reason: Dismissal) -> ! {
        self.claim_ending();
        let has_drained = reason == Dismissal::Drained || self.is_draining();
        self.wind_up(has_drained.then_some(DRAINED));
        if reason == Dismissal::Restart && !has_drained && !self.life.is_local {
            warn("dista worker: starting afresh, to be rid of a task that does not return");
            start_afresh(self);
        }
        exit(0)
    }

    pub(super) fn rejoin(&self, why: &str) -> ! {
        if self.life.is_local || self.is_draining() {
            self.dismissed(Dismissal::Stop);
        }
        self.claim_ending();
        warn(format_args!(
            "dista worker: lost the head ({why}); dropping its work and rejoining"
        ));
        self.wind_up(None);
        start_afresh(self)
    }

    fn is_draining(&self) -> bool {
        self.state().core.is_draining()
    }

    pub(super) fn remove_socket(&self) {
        let exchange = &self.session.exchange;
        if let Some(folder) = exchange.neighbours() {
            folder.remove(&socket_name(exchange.peer()));
        }
    }

    /// Frees what would outlive the process: its socket's name, and the pages of its store that a
    /// reader's mapping would keep.
    fn wind_up(&self, last_words: Option<&'static str>) {
        // A checkpoint that is being written is then deleted again.
        self.state().core.unhost(self.clock.now());
        self.remove_socket();
        let exchange = &self.session.exchange;
        exchange.close();
        exchange.store().trim();

        let deadline = Instant::now() + CLEANUP_PATIENCE;
        while Arc::strong_count(&self.life.exit_delays) > 1 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        let (done, finished) = bounded::<()>(0);
        let _ = spawn("output", move || {
            if let Some(line) = last_words {
                announce(line);
            }
            flush_output();
            drop(done);
        });
        let _ = finished.recv_timeout(OUTPUT_PATIENCE);
    }
}

fn leave() -> ! {
    // SAFETY: stdout stays open, and `io::stdout` may allocate.
    let stdout = unsafe { BorrowedFd::borrow_raw(nix::libc::STDOUT_FILENO) };
    let _ = writev(
        stdout,
        &[IoSlice::new(DRAINED.as_bytes()), IoSlice::new(b"\n")],
    );
    low_level::exit(0)
}

/// The keeper would end them too, but only their parent can reap them.
fn end_descendants(mark: Mark) {
    let mut killed = Vec::new();
    mark.kill_all(getpid(), |process| killed.push(process));
    let deadline = Instant::now() + REAPING_PATIENCE;
    for process in killed {
        while waitpid(process, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn start_afresh(worker: &Worker) -> ! {
    let life = &worker.life;
    end_descendants(life.mark);
    // The new process must not miss a SIGTERM. Until `exec` another thread takes it, and ends this
    // process, which has nothing left to hand over. After that it waits for the new handler.
    // SAFETY: `leave` only calls `writev` and `_exit`, which a signal handler may.
    let _ = unsafe { low_level::register(SIGTERM, || leave()) };
    let _ = SigSet::from(Signal::SIGTERM).thread_block();
    if life.is_terminated.load(SeqCst) {
        leave();
    }
    // The path keeps the process's name. The link still works if the file has been replaced.
    let path = env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .unwrap_or("/proc/self/exe".into());
    let mut arguments = env::args_os();
    let mut command = Command::new(path);
    command
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments);
    worker.surroundings.restore(&mut command);
    // Or this keeper would take the next one for a task's child.
    life.mark.remove();
    let cause = command.exec();
    warn(format_args!("dista worker: cannot start afresh: {cause}"));
    exit(1)
}
