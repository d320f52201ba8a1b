//! A process's link to the head, shared by all its threads.
//!
//! Handing a message to another thread costs more than the message, so a thread that waits for
//! something reads the socket itself, and one that sends writes it itself. [`turns`] decides which
//! waiter reads.
//!
//! A background thread, the [`pump`], does whatever nobody else has done within its interval. So
//! heartbeats, orders and unwritten messages never depend on user code returning.

mod pump;
mod sync;
mod turns;

use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use self::pump::{Duties, Pump};
pub(crate) use self::turns::Waker;
use self::turns::{Interest, Socket, Turns};
use super::address;
use super::frame::{Fill, FrameReader, FrameWriter};
use super::spin::Spinner;
use super::stream::Stream;
use crate::protocol::{BEATS_PER_KEEPALIVE, FromHead, ToHead, Welcome};
use crate::util::lock;

/// More than this is written at once, however recent the last write.
const FLUSH_BYTES: usize = 64 << 10;
/// A reader stops after this many full buffers, to let its own business go on.
const MAX_READS: usize = 16;

/// What a process does with the head's messages. No method may wait.
pub(crate) trait Handler: Send + Sync {
    /// Takes messages, in order. Only one thread at a time calls this.
    fn receive(&self, messages: &mut Vec<FromHead>);

    /// The link has ended. Called once.
    fn closed(&self, why: &str);

    /// Does what is due, and says when more will be.
    fn tick(&self, now: Instant) -> Option<Instant>;
}

pub(crate) struct Uplink {
    stream: Stream,
    keepalive: Duration,
    outbox: Mutex<Outbox>,
    turns: Turns<Inbox>,
    pump: Pump,
    leader_interrupt: Interrupt,
    pump_interrupt: Interrupt,
    /// The head has sent something since the last heartbeat.
    has_heard: AtomicBool,
    is_closed: AtomicBool,
}

struct Outbox {
    frames: FrameWriter,
    flushed_at: Instant,
    preface: Option<Box<dyn Fn() -> Vec<ToHead> + Send>>,
    /// How many of the pending bytes the socket has refused. The rest have had no preface yet.
    refused: usize,
}

struct Inbox {
    frames: FrameReader,
    messages: Vec<FromHead>,
    spinner: Spinner,
}

/// Ends a thread's current [`Uplink::sleep`], or else its next one.
struct Interrupt(EventFd);

impl Interrupt {
    fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(EventFd::from_flags(flags)?))
    }

    fn raise(&self) {
        let _ = self.0.write(1);
    }

    fn clear(&self) {
        let _ = self.0.read();
    }
}

impl Uplink {
    pub(crate) fn new(stream: Stream, welcome: Welcome) -> io::Result<Arc<Self>> {
        stream.set_nonblocking(true)?;
        let outbox = Outbox {
            frames: FrameWriter::default(),
            flushed_at: Instant::now(),
            preface: None,
            refused: 0,
        };
        let inbox = Inbox {
            frames: FrameReader::default(),
            messages: Vec::new(),
            spinner: Spinner::new(),
        };
        Ok(Arc::new(Self {
            stream,
            keepalive: welcome.keepalive,
            outbox: Mutex::new(outbox),
            turns: Turns::new(inbox),
            pump: Pump::default(),
            leader_interrupt: Interrupt::new()?,
            pump_interrupt: Interrupt::new()?,
            has_heard: AtomicBool::new(true),
            is_closed: AtomicBool::new(false),
        }))
    }

    pub(crate) fn keepalive(&self) -> Duration {
        self.keepalive
    }

    /// Where this process reaches the head, unless that is a Unix socket.
    pub(crate) fn head_ip(&self) -> Option<IpAddr> {
        address::peer_ip(&self.stream)
    }

    /// Sends `message` now.
    pub(crate) fn send(&self, message: impl Into<ToHead>) {
        self.send_batched(&message.into(), |_| true);
    }

    /// Sends `message` with the next one, or within the pump's interval.
    #[inline]
    pub(crate) fn send_soon(&self, message: &ToHead) {
        self.send_batched(message, |_| false);
    }

    /// Sends `message` now if `is_due` says so, given the time of the last write, and else soon.
    /// Returns whether it wrote.
    #[inline]
    pub(crate) fn send_batched(&self, message: &ToHead, is_due: impl Fn(Instant) -> bool) -> bool {
        if self.is_closed.load(Relaxed) {
            return false;
        }
        let mut outbox = lock(&self.outbox);
        let before = outbox.frames.pending_bytes();
        outbox.frames.push(message);
        let has_filled = before / FLUSH_BYTES != outbox.frames.pending_bytes() / FLUSH_BYTES;
        let is_due = has_filled || is_due(outbox.flushed_at);
        if is_due {
            self.write(&mut outbox);
        }
        drop(outbox);
        self.nudge();
        is_due
    }

    /// Writes what the socket takes. Returns whether that was everything.
    pub(crate) fn flush(&self) -> bool {
        let mut outbox = lock(&self.outbox);
        if outbox.frames.pending_bytes() > 0 {
            self.write(&mut outbox);
        }
        outbox.frames.pending_bytes() == 0
    }

    /// From now on, each write starts with what `preface` gives. It must not wait, or use the link.
    pub(crate) fn set_preface(&self, preface: impl Fn() -> Vec<ToHead> + Send + 'static) {
        lock(&self.outbox).preface = Some(Box::new(preface));
    }

    /// Writes now, even if there may be nothing but the preface.
    pub(crate) fn send_preface(&self) {
        self.write(&mut lock(&self.outbox));
        self.nudge();
    }

    fn write(&self, outbox: &mut Outbox) {
        let preface = outbox.preface.as_ref().map_or_default(|preface| preface());
        if !preface.is_empty() {
            outbox.frames.insert(outbox.refused, &preface);
        }
        outbox.flushed_at = Instant::now();
        outbox.frames.flush_or_drop(&self.stream);
        outbox.refused = outbox.frames.pending_bytes();
    }

    /// Has the pump look at the link, and call [`Handler::tick`], within its interval.
    #[inline]
    pub(crate) fn nudge(&self) {
        self.pump.nudge(|| self.pump_interrupt.raise());
    }

    /// Makes a waiting thread look at its condition again.
    pub(crate) fn wake(&self, waker: &Waker) {
        waker.wake(|| self.leader_interrupt.raise());
    }

    /// Waits until `check` gives a value, or until `deadline`. `check` must leave the waker with
    /// whoever can change its answer.
    pub(crate) fn wait<T>(
        &self,
        handler: &dyn Handler,
        deadline: Option<Instant>,
        check: impl FnMut(&Waker) -> Option<T>,
    ) -> Option<T> {
        self.turns.wait(&self.socket(handler), deadline, check)
    }

    /// Handles what has arrived, unless another thread is doing so. Never waits.
    pub(crate) fn poll(&self, handler: &dyn Handler) {
        self.turns.poll(&self.socket(handler));
    }

    fn socket<'a>(&'a self, handler: &'a dyn Handler) -> HandledSocket<'a> {
        HandledSocket {
            uplink: self,
            handler,
        }
    }

    /// Blocks until the socket is ready or `interrupt` is raised. Returns whether either was.
    fn sleep(&self, interrupt: &Interrupt, deadline: Option<Instant>, interest: Interest) -> bool {
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, interest == Interest::ReadOrWrite);
        let mut watched = [
            PollFd::new(self.stream.as_fd(), events),
            PollFd::new(interrupt.0.as_fd(), PollFlags::POLLIN),
        ];
        let timeout = deadline.map(|end| end.saturating_duration_since(Instant::now()).into());
        let ready = ppoll(&mut watched, timeout, None);
        if watched[1].any() == Some(true) {
            interrupt.clear();
        }
        ready.is_ok_and(|count| count > 0)
    }

    /// Reads without blocking. Returns whether anything happened.
    fn read(&self, inbox: &mut Inbox, handler: &dyn Handler) -> bool {
        let mut has_read = false;
        for _ in 0..MAX_READS {
            let fill = inbox.frames.fill(&self.stream).and_then(|fill| {
                while let Some(message) = inbox.frames.next()? {
                    inbox.messages.push(message);
                }
                Ok(fill)
            });
            if matches!(fill, Ok(Fill::Nothing)) {
                break;
            }
            has_read = true;
            self.has_heard.store(true, Relaxed);
            handler.receive(&mut inbox.messages);
            match fill {
                Ok(Fill::Full) => continue,
                Ok(_) => {}
                Err(cause) => self.close(handler, &cause.to_string()),
            }
            break;
        }
        has_read
    }

    /// Whether the link has ended, even if no thread has read that far yet.
    pub(crate) fn has_ended(&self) -> bool {
        let hang_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
        let mut watched = [PollFd::new(self.stream.as_fd(), hang_up)];
        self.is_closed.load(SeqCst)
            || ppoll(&mut watched, Some(Duration::ZERO.into()), None) == Ok(1)
    }

    /// Ends the link, if it has not ended.
    pub(crate) fn close(&self, handler: &dyn Handler, why: &str) {
        if !self.is_closed.swap(true, SeqCst) {
            self.stream.shutdown(Shutdown::Both);
            handler.closed(why);
        }
    }

    /// Starts the pump, which runs until the link ends. `interval` is the longest that a message
    /// waits for it.
    pub(crate) fn start(
        self: &Arc<Self>,
        handler: Arc<dyn Handler>,
        interval: Duration,
    ) -> io::Result<JoinHandle<()>> {
        let uplink = Arc::clone(self);
        let run = move || {
            let mut duties = PumpDuties::new(&uplink, &*handler);
            uplink.pump.run(&mut duties, interval);
        };
        thread::Builder::new().name("dista-pump".into()).spawn(run)
    }
}

/// The link as its waiters use it, with the handler that takes what they read.
struct HandledSocket<'a> {
    uplink: &'a Uplink,
    handler: &'a dyn Handler,
}

impl Socket for HandledSocket<'_> {
    type Reader = Inbox;

    #[inline]
    fn is_closed(&self) -> bool {
        self.uplink.is_closed.load(Relaxed)
    }

    #[inline]
    fn flush(&self) -> bool {
        self.uplink.flush()
    }

    #[inline]
    fn read(&self, inbox: &mut Inbox) -> bool {
        self.uplink.read(inbox, self.handler)
    }

    fn spin(&self, inbox: &mut Inbox, is_woken: impl Fn() -> bool) -> bool {
        let mut spinner = inbox.spinner;
        let has_news = spinner.poll(|| self.read(inbox) || is_woken());
        inbox.spinner = spinner;
        has_news
    }

    fn sleep(&self, deadline: Option<Instant>, interest: Interest) {
        let uplink = self.uplink;
        uplink.sleep(&uplink.leader_interrupt, deadline, interest);
    }

    fn interrupt_leader(&self) {
        self.uplink.leader_interrupt.raise();
    }
}

/// The pump's work: reading, heartbeats, and the handler's timers.
struct PumpDuties<'a> {
    uplink: &'a Uplink,
    handler: &'a dyn Handler,
    next_beat: Instant,
    /// How many heartbeats in a row have found that the head sent nothing.
    silent_beats: u32,
}

impl<'a> PumpDuties<'a> {
    fn new(uplink: &'a Uplink, handler: &'a dyn Handler) -> Self {
        Self {
            uplink,
            handler,
            next_beat: Instant::now() + uplink.keepalive / BEATS_PER_KEEPALIVE,
            silent_beats: 0,
        }
    }
}

impl Duties for PumpDuties<'_> {
    fn perform(&mut self) -> Option<Instant> {
        let uplink = self.uplink;
        if uplink.is_closed.load(SeqCst) {
            return None;
        }
        uplink.poll(self.handler);
        let now = Instant::now();
        if now >= self.next_beat {
            self.next_beat = now + uplink.keepalive / BEATS_PER_KEEPALIVE;
            if uplink.has_heard.swap(false, Relaxed) {
                self.silent_beats = 0;
            } else {
                self.silent_beats += 1;
            }
            if self.silent_beats >= BEATS_PER_KEEPALIVE {
                let why = format!("it was silent for {:?}", uplink.keepalive);
                uplink.close(self.handler, &why);
                return None;
            }
            lock(&uplink.outbox).frames.push(&ToHead::Heartbeat);
        }
        let due = self.handler.tick(now);
        Some(due.map_or(self.next_beat, |due| due.min(self.next_beat)))
    }

    fn since_last_write(&self) -> Duration {
        lock(&self.uplink.outbox).flushed_at.elapsed()
    }

    fn flush(&self) -> bool {
        self.uplink.flush()
    }

    fn sleep(&self, deadline: Instant) -> bool {
        let uplink = self.uplink;
        uplink.sleep(&uplink.pump_interrupt, Some(deadline), Interest::Read)
    }
}

#[cfg(test)]
impl Uplink {
    /// A link with no pump, and the head's end of it.
    pub(crate) fn unattended() -> (Arc<Self>, std::os::unix::net::UnixStream) {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let welcome = Welcome {
            keepalive: Duration::from_secs(10),
            now: Duration::ZERO,
            budget_share: 0,
        };
        (Self::new(Stream::Unix(ours), welcome).unwrap(), theirs)
    }
}
