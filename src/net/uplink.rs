//! A process's link to the head, shared by all its threads.
//!
//! Handing a message to another thread costs more than the message, so a thread that waits for
//! something reads the socket itself, and one that sends writes it itself. One waiter at a time
//! *leads* by reading; the others sleep until they are woken or it is their turn.
//!
//! A background thread, the *pump*, does whatever nobody else has done within its *nap*. So
//! heartbeats, orders and unwritten messages never depend on user code returning.

use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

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

/// Wakes one thread that is in [`Uplink::wait`].
#[derive(Clone)]
pub(crate) struct Waker(Arc<Waiter>);

struct Waiter {
    state: AtomicU8,
    thread: Thread,
}

const AWAKE: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const POLLING: u8 = 3;

impl Waker {
    pub(crate) fn current() -> Self {
        thread_local!(static CURRENT: Waker = Waker::new());
        CURRENT
            .try_with(Self::clone)
            .unwrap_or_else(|_| Self::new())
    }

    fn new() -> Self {
        Self(Arc::new(Waiter {
            state: AtomicU8::new(AWAKE),
            thread: thread::current(),
        }))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn state(&self) -> &AtomicU8 {
        &self.0.state
    }

    /// Whether the thread may sleep, which it may not if it was woken since it last looked.
    fn prepare(&self, sleep: u8) -> bool {
        self.state()
            .compare_exchange(AWAKE, sleep, SeqCst, SeqCst)
            .is_ok()
    }
}

pub(crate) struct Uplink {
    stream: Stream,
    keepalive: Duration,
    outbox: Mutex<Outbox>,
    /// Whoever holds this leads.
    inbox: Mutex<Inbox>,
    followers: Mutex<Vec<Waker>>,
    follower_count: AtomicUsize,
    leader_bell: EventFd,
    pump_bell: EventFd,
    /// Something happened since the pump last looked, so it naps and does not sleep.
    is_active: AtomicBool,
    is_pump_asleep: AtomicBool,
    has_heard: AtomicBool,
    is_closed: AtomicBool,
}

struct Outbox {
    frames: FrameWriter,
    flushed_at: Instant,
}

struct Inbox {
    frames: FrameReader,
    messages: Vec<FromHead>,
    spinner: Spinner,
}

impl Uplink {
    pub(crate) fn new(stream: Stream, welcome: Welcome) -> io::Result<Arc<Self>> {
        stream.set_nonblocking(true)?;
        let bell = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        let (frames, messages, spinner) = (FrameReader::default(), Vec::new(), Spinner::new());
        Ok(Arc::new(Self {
            stream,
            keepalive: welcome.keepalive,
            outbox: Outbox {
                frames: FrameWriter::default(),
                flushed_at: Instant::now(),
            }
            .into(),
            inbox: Inbox {
                frames,
                messages,
                spinner,
            }
            .into(),
            followers: Mutex::default(),
            follower_count: AtomicUsize::new(0),
            leader_bell: bell()?,
            pump_bell: bell()?,
            is_active: AtomicBool::new(false),
            is_pump_asleep: AtomicBool::new(false),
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

    /// Sends `message` with the next one, or within a nap.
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

    fn write(&self, outbox: &mut Outbox) {
        outbox.flushed_at = Instant::now();
        outbox.frames.flush_or_drop(&self.stream);
    }

    /// Has the pump look at the link, and call [`Handler::tick`], within a nap.
    #[inline]
    pub(crate) fn nudge(&self) {
        if !self.is_active.load(SeqCst) {
            self.is_active.store(true, SeqCst);
            if self.is_pump_asleep.swap(false, SeqCst) {
                let _ = self.pump_bell.write(1);
            }
        }
    }

    /// Makes a waiting thread look at its condition again.
    pub(crate) fn wake(&self, waker: &Waker) {
        match waker.state().swap(WOKEN, SeqCst) {
            PARKED => waker.0.thread.unpark(),
            POLLING => drop(self.leader_bell.write(1)),
            _ => {}
        }
    }

    /// Waits until `check` gives a value, or until `deadline`. `check` must leave the waker with
    /// whoever can change its answer.
    pub(crate) fn wait<T>(
        &self,
        handler: &dyn Handler,
        deadline: Option<Instant>,
        mut check: impl FnMut(&Waker) -> Option<T>,
    ) -> Option<T> {
        let waker = Waker::current();
        let mut is_late = false;
        let value = loop {
            waker.state().store(AWAKE, SeqCst);
            let value = check(&waker);
            if value.is_some() || is_late {
                break value;
            }
            // Even a wait of no time reads once.
            is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
            let is_flushed = self.flush();
            match self.try_lead().or_else(|| self.follow(&waker, deadline)) {
                Some(mut inbox) if is_late => drop(self.read(&mut inbox, handler)),
                Some(mut inbox) => self.lead(&mut inbox, handler, &waker, deadline, is_flushed),
                None => {}
            }
        };
        self.pass_lead();
        value
    }

    /// Handles what has arrived, unless another thread is doing so. Never waits.
    pub(crate) fn poll(&self, handler: &dyn Handler) {
        if let Some(mut inbox) = self.try_lead() {
            self.read(&mut inbox, handler);
            drop(inbox);
            self.pass_lead();
        }
    }

    fn try_lead(&self) -> Option<MutexGuard<'_, Inbox>> {
        self.inbox
            .try_lock()
            .ok()
            .filter(|_| !self.is_closed.load(Relaxed))
    }

    fn lead(
        &self,
        inbox: &mut Inbox,
        handler: &dyn Handler,
        waker: &Waker,
        deadline: Option<Instant>,
        is_flushed: bool,
    ) {
        let mut spinner = inbox.spinner;
        let has_news =
            spinner.poll(|| self.read(inbox, handler) || waker.state().load(SeqCst) == WOKEN);
        inbox.spinner = spinner;
        if !has_news && waker.prepare(POLLING) {
            self.sleep(&self.leader_bell, deadline, !is_flushed);
            waker.state().store(AWAKE, SeqCst);
            self.read(inbox, handler);
        }
    }

    /// Sleeps while another thread leads, or takes the lead if that thread has just left.
    fn follow(&self, waker: &Waker, deadline: Option<Instant>) -> Option<MutexGuard<'_, Inbox>> {
        lock(&self.followers).push(waker.clone());
        self.follower_count.fetch_add(1, SeqCst);
        // Pairs with the fence in `pass_lead`: the leaver sees us, or we see that it has left.
        fence(SeqCst);
        let inbox = self.try_lead();
        if inbox.is_none() && waker.prepare(PARKED) {
            match deadline {
                Some(end) => thread::park_timeout(end.saturating_duration_since(Instant::now())),
                None => thread::park(),
            }
        }
        lock(&self.followers).retain(|follower| !follower.is(waker));
        self.follower_count.fetch_sub(1, SeqCst);
        inbox
    }

    fn pass_lead(&self) {
        fence(SeqCst);
        // Its own statement, so that the lead is free again before the follower wakes.
        let is_vacant = self.follower_count.load(Relaxed) > 0 && self.try_lead().is_some();
        if is_vacant && let Some(follower) = lock(&self.followers).last() {
            self.wake(follower);
        }
    }

    /// Blocks until the socket or `bell` is ready. Returns whether either was.
    fn sleep(&self, bell: &EventFd, deadline: Option<Instant>, wants_to_write: bool) -> bool {
        let mut interest = PollFlags::POLLIN;
        interest.set(PollFlags::POLLOUT, wants_to_write);
        let mut watched = [
            PollFd::new(self.stream.as_fd(), interest),
            PollFd::new(bell.as_fd(), PollFlags::POLLIN),
        ];
        let timeout = deadline.map(|end| end.saturating_duration_since(Instant::now()).into());
        let ready = ppoll(&mut watched, timeout, None);
        if watched[1].any() == Some(true) {
            let _ = bell.read();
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

    /// Starts the pump, which runs until the link ends. `nap` is the longest that a message waits
    /// for it.
    pub(crate) fn start(
        self: &Arc<Self>,
        handler: Arc<dyn Handler>,
        nap: Duration,
    ) -> io::Result<JoinHandle<()>> {
        let uplink = Arc::clone(self);
        thread::Builder::new()
            .name("dista-pump".into())
            .spawn(move || uplink.pump(&*handler, nap))
    }

    fn pump(&self, handler: &dyn Handler, nap: Duration) {
        let beat = self.keepalive / BEATS_PER_KEEPALIVE;
        let (mut next_beat, mut silent_beats, mut was_woken) = (Instant::now() + beat, 0, false);
        while !self.is_closed.load(SeqCst) {
            let was_active = self.is_active.swap(false, SeqCst);
            self.poll(handler);
            let now = Instant::now();
            if now >= next_beat {
                next_beat = now + beat;
                silent_beats = if self.has_heard.swap(false, Relaxed) {
                    0
                } else {
                    silent_beats + 1
                };
                if silent_beats >= BEATS_PER_KEEPALIVE {
                    return self.close(handler, &format!("it was silent for {:?}", self.keepalive));
                }
                lock(&self.outbox).frames.push(&ToHead::Heartbeat);
            }
            let due = handler
                .tick(now)
                .map_or(next_beat, |due| due.min(next_beat));
            // A busy thread that has just written will write again, which spares the head a wake-up.
            let since_write = lock(&self.outbox).flushed_at.elapsed();
            if was_active && since_write < nap {
                thread::sleep(nap - since_write);
                continue;
            }
            // Watching the socket while others read it would wake this thread for every message.
            if !self.flush() || was_active || std::mem::take(&mut was_woken) {
                thread::sleep(nap);
                continue;
            }
            self.is_pump_asleep.store(true, SeqCst);
            was_woken =
                !self.is_active.load(SeqCst) && self.sleep(&self.pump_bell, Some(due), false);
            self.is_pump_asleep.store(false, SeqCst);
        }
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
        };
        (Self::new(Stream::Unix(ours), welcome).unwrap(), theirs)
    }
}
