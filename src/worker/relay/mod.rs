//! Sends what a worker's calls print and log to their drivers.
//!
//! Stdout and stderr are pipes, so C code and child processes are heard too. Each write to the head
//! first empties them, which puts text ahead of any result that was made after it, at no cost for
//! each call. They are also emptied whenever another job's call starts. The relay's own thread
//! causes a write as soon as there is text, and alone writes the worker's own output, which may block.

mod calls;
mod crash;
mod outbox;
mod pipe;

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{io, process, ptr, thread};

use log::Level;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

pub(super) use self::calls::Call;
use self::calls::{Audience, Calls};
pub(super) use self::crash::SignalStack;
use self::outbox::Outbox;
use self::pipe::{Buffer, Pipe};
use crate::id::{CallId, JobId};
use crate::logging::Forwarding;
use crate::net::uplink::Uplink;
use crate::output::{StdLock, write_lines};
use crate::protocol::{
    Facade, Omission, Printed, Record, Site, StdStream, ToHead, Verbosity, WorkerReport,
};
use crate::util::{lock, spawn, uninterrupted};

/// Rust and C keep an unfinished line in their buffers, and getting it out takes another thread. So
/// a result waits for that at most this often. Otherwise the pump's next round sees to it.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);
/// How many milliseconds an ending process waits for the relay's thread.
const SETTLE_MILLIS: u32 = 500;

static RELAY: OnceLock<Relay> = OnceLock::new();

thread_local! {
    /// The job and the name of the call that this thread runs.
    static CURRENT: Cell<Option<(JobId, &'static str)>> = const { Cell::new(None) };
}

pub(super) struct Relay {
    pid: u32,
    pipes: [Pipe; 2],
    /// Has both pipes. It is asked before each write to the head, and answers sooner than `poll`.
    readable_pipes: Epoll,
    state: Mutex<State>,
    stdout: StdLock,
    forwarding: OnceLock<Forwarding>,
    /// Wakes the relay's thread.
    wake: EventFd,
    /// How often that thread has been asked to [settle](Self::settle), and how many it has answered.
    asked: AtomicUsize,
    answered: AtomicUsize,
}

struct State {
    calls: Calls,
    buffers: [Buffer; 2],
    outbox: Outbox,
    /// What is due in the worker's own output.
    own_text: [Vec<u8>; 2],
    route: Route,
    log_level: Level,
    flushed_at: Option<Duration>,
    /// A call has ended since then.
    needs_flush: bool,
}

/// Where a job's text goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// In local mode, the worker's own output is the driver's.
    Driver,
    Both,
    /// The worker is ending.
    OwnOutput,
}

/// What becomes of a line that has not ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unfinished {
    Hold,
    Send,
}

unsafe extern "C" {
    #[link_name = "stdout"]
    static mut C_STDOUT: *mut libc::FILE;
}

fn flush_c_stdout() {
    // SAFETY: the C library keeps this stream valid, and locks it.
    unsafe { libc::fflush(C_STDOUT) };
}

impl Relay {
    /// Makes the pipes, which nothing writes to until [`start`](Self::start).
    pub(super) fn new(is_local: bool) -> io::Result<Self> {
        let state = State {
            calls: Calls::default(),
            buffers: [Buffer::new()?, Buffer::new()?],
            outbox: Outbox::default(),
            own_text: Default::default(),
            route: if is_local { Route::Driver } else { Route::Both },
            log_level: Verbosity::default().level(),
            flushed_at: None,
            needs_flush: false,
        };
        let pipes = [Pipe::new(StdStream::Stdout)?, Pipe::new(StdStream::Stderr)?];
        let readable_pipes = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (index, pipe) in (0..).zip(&pipes) {
            readable_pipes.add(&pipe.reader, EpollEvent::new(EpollFlags::EPOLLIN, index))?;
        }
        Ok(Self {
            pid: process::id(),
            pipes,
            readable_pipes,
            state: state.into(),
            stdout: StdLock::new(StdStream::Stdout, flush_c_stdout),
            forwarding: OnceLock::new(),
            wake: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            asked: AtomicUsize::new(0),
            answered: AtomicUsize::new(0),
        })
    }

    /// What [`write_remains`](Self::write_remains) needs open.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let pipes = self.pipes.iter();
        pipes.flat_map(|pipe| [pipe.reader.as_raw_fd(), pipe.own_output.as_raw_fd()])
    }

    /// In the keeper: writes what the worker had not passed on. It neither allocates nor locks.
    pub(super) fn write_remains(&mut self) {
        if let Ok(state) = self.state.get_mut() {
            for (buffer, pipe) in state.buffers.iter_mut().zip(&self.pipes) {
                buffer.write_remains(pipe);
            }
        }
    }

    /// Takes over stdout and stderr.
    pub(super) fn start(self, uplink: &Arc<Uplink>) -> io::Result<&'static Self> {
        let relay = RELAY.get_or_init(|| self);
        let link = Arc::clone(uplink);
        spawn("relay", move || relay.serve(&link))?;
        uplink.set_preface(|| relay.preface());
        flush_c_stdout();
        // SAFETY: as in `flush_c_stdout`. On a pipe, C would otherwise keep whole lines back.
        unsafe { libc::setvbuf(C_STDOUT, ptr::null_mut(), libc::_IOLBF, 0) };
        relay.pipes.iter().try_for_each(Pipe::capture)?;
        crash::install_handlers();
        Ok(relay)
    }

    /// Call this after the setup functions, so that a logger of theirs wins.
    pub(super) fn forward_records(&self) {
        self.forwarding.get_or_init(|| {
            Forwarding::install(|facade, site, message| {
                RELAY.wait().add_record(facade, site, message)
            })
        });
    }

    #[inline]
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// This thread is about to run `call`. Returns whether another job's call ran last.
    #[inline]
    pub(super) fn begin(&self, call: Call) -> bool {
        CURRENT.set(Some((call.job, call.name)));
        self.add_running(call, self.state())
    }

    /// The call that this thread ran has returned, and is about to be reported.
    #[inline]
    pub(super) fn end(&self, id: CallId, now: Duration) {
        CURRENT.set(None);
        let mut state = self.state();
        state.needs_flush = state.flushed_at.is_some_and(|at| now < at + FLUSH_INTERVAL);
        if !state.needs_flush {
            state.flushed_at = Some(now);
            drop(state);
            self.stdout.flush();
            state = self.state();
        }
        if self.remove_running(id, &mut state).is_none() {
            state.calls.waiting.remove(&id);
        }
    }

    /// A call waits, so what is printed meanwhile is another's.
    pub(super) fn pause(&self, id: CallId) {
        let mut state = self.state();
        if let Some(call) = self.remove_running(id, &mut state) {
            state.calls.waiting.insert(id, call);
        }
    }

    /// A call goes on. Returns its job, if another job's call ran last.
    pub(super) fn resume(&self, id: CallId) -> Option<JobId> {
        let mut state = self.state();
        let call = state.calls.waiting.remove(&id)?;
        self.add_running(call, state).then_some(call.job)
    }

    #[inline]
    fn add_running<'a>(&'a self, call: Call, mut state: MutexGuard<'a, State>) -> bool {
        let is_change = state.calls.audience != Audience::Job(call.job);
        if is_change {
            if state.calls.running.is_empty() {
                drop(state);
                self.stdout.flush();
                state = self.state();
            }
            let unfinished = state.unfinished();
            self.collect(&mut state, unfinished);
        }
        state.calls.running.push(call);
        if is_change {
            state.calls.audience = state.calls.next_audience();
        }
        if call.log_level != state.log_level {
            let levels = state.calls.running.iter().map(|call| call.log_level);
            state.log_level = levels.fold(call.log_level, Ord::max);
            if let Some(forwarding) = self.forwarding.get() {
                forwarding.set_level(state.log_level);
            }
        }
        is_change
    }

    #[inline]
    fn remove_running(&self, id: CallId, state: &mut State) -> Option<Call> {
        if state.calls.audience != Audience::Several {
            return state.calls.stop_running(id);
        }
        self.collect(state, Unfinished::Send);
        let call = state.calls.stop_running(id);
        state.calls.audience = state.calls.next_audience();
        call
    }

    /// Gets out the unfinished line of a call that did not wait for that.
    pub(super) fn tick(&self) {
        let mut state = self.state();
        if state.calls.running.is_empty() && std::mem::take(&mut state.needs_flush) {
            self.stdout.flush_soon();
        }
    }

    fn add_record(&self, facade: Facade, site: Site, message: String) {
        let mut state = self.state();
        let Some((job, task)) = CURRENT.get().or_else(|| state.calls.guess()) else {
            return;
        };
        let record = Printed::Record(Box::new(Record {
            facade,
            site,
            task: task.into(),
            message,
        }));
        let was_empty = state.outbox.is_empty();
        state.outbox.push(job, record, Omission::RecordFlood);
        if was_empty && !state.outbox.is_empty() {
            let _ = self.wake.write(1);
        }
    }

    /// What must reach the head before anything that is queued for it.
    fn preface(&self) -> Vec<ToHead> {
        let mut state = self.state();
        let unfinished = state.unfinished();
        self.collect(&mut state, unfinished);
        let State { outbox, calls, .. } = &mut *state;
        let due = outbox.take(|job| calls.running.iter().any(|call| call.job == job));
        due.into_iter()
            .map(|(job, printed)| WorkerReport::Printed(job, printed).into())
            .collect()
    }

    /// Empties the pipes, and queues their text for the audience.
    fn collect(&self, state: &mut State, unfinished: Unfinished) {
        let mut events = [EpollEvent::empty(); 2];
        let count = uninterrupted(|| self.readable_pipes.wait(&mut events, PollTimeout::ZERO));
        let events = &events[..count.unwrap_or(0)];
        for stream in StdStream::BOTH {
            let index = stream as usize;
            let buffer = &mut state.buffers[index];
            if events.iter().any(|event| event.data() == index as u64) {
                buffer.fill(&self.pipes[index]);
            }
            if unfinished == Unfinished::Send {
                buffer.end_line();
            }
            if state.route_text(stream) {
                let _ = self.wake.write(1);
            }
        }
    }

    fn serve(&self, uplink: &Uplink) {
        loop {
            let [stdout, stderr] = self.pipes.each_ref().map(|pipe| readable(&pipe.reader));
            let mut watched = [stdout, stderr, readable(&self.wake)];
            let _ = poll(&mut watched, PollTimeout::NONE);
            let _ = self.wake.read();
            let asked = self.asked.load(SeqCst);
            if asked != self.answered.load(SeqCst) {
                self.collect(&mut self.state(), Unfinished::Send);
            }
            uplink.send_preface();
            self.write_own_output();
            self.answered.store(asked, SeqCst);
        }
    }

    fn write_own_output(&self) {
        for (index, pipe) in self.pipes.iter().enumerate() {
            let mut state = self.state();
            let text = std::mem::take(&mut state.own_text[index]);
            let taken = state.buffers[index].taken();
            drop(state);
            write_lines(pipe.own_output.as_fd(), &text);
            self.state().buffers[index].discard(taken);
        }
    }

    /// Waits a little for all that has been printed to be passed on. A signal handler may call this.
    fn settle(&self) {
        // A child that a task has forked has our handlers, and no relay.
        if process::id() != self.pid {
            return;
        }
        let ticket = self.asked.fetch_add(1, SeqCst) + 1;
        let _ = self.wake.write(1);
        for _ in 0..SETTLE_MILLIS * 4 {
            if self.answered.load(SeqCst) >= ticket {
                break;
            }
            thread::sleep(Duration::from_micros(250));
        }
    }

    /// Gives stdout and stderr back, so that the worker's own last lines stay with it.
    pub(super) fn release(&self) {
        self.state().route = Route::OwnOutput;
        self.pipes.iter().for_each(Pipe::release);
        self.settle();
    }
}

fn readable(source: &impl AsFd) -> PollFd<'_> {
    PollFd::new(source.as_fd(), PollFlags::POLLIN)
}

impl State {
    /// Only a call that is running can still finish a line.
    fn unfinished(&self) -> Unfinished {
        if self.calls.running.is_empty() && self.calls.audience != Audience::Nobody {
            Unfinished::Send
        } else {
            Unfinished::Hold
        }
    }

    /// Queues a buffer's new lines for whoever should have them. Returns whether there were any.
    fn route_text(&mut self, stream: StdStream) -> bool {
        let text = self.buffers[stream as usize].take();
        if text.is_empty() {
            return false;
        }
        let audience = match self.route {
            Route::OwnOutput => Audience::Nobody,
            Route::Driver | Route::Both => self.calls.audience,
        };
        if self.route == Route::Both || !matches!(audience, Audience::Job(_)) {
            self.own_text[stream as usize].extend_from_slice(text);
        }
        let printed = Printed::Text(stream, text.into());
        match audience {
            Audience::Nobody => {}
            Audience::Job(job) => self.outbox.push(job, printed, Omission::TextFlood),
            Audience::Several => {
                let mut jobs: Vec<_> = self.calls.running.iter().map(|call| call.job).collect();
                jobs.sort_unstable();
                jobs.dedup();
                for job in jobs {
                    self.outbox
                        .omit(job, printed.lines(), Omission::SharedWorker);
                }
            }
        }
        true
    }
}
