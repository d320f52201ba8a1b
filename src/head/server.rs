//! The loop around the head: read what has arrived, decide once, write once to each peer.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Waker};
use rustc_hash::FxHashMap;

use super::{Event, Head, Settings};
use crate::heap;
use crate::id::PeerId;
use crate::net::frame::{Fill, FrameReader, FrameWriter};
use crate::net::gate::Gate;
use crate::net::handshake::TokenGuard;
use crate::net::spin::Spinner;
use crate::net::stream::{Listener, Stream};
use crate::net::token::Token;
use crate::protocol::{FromHead, Hello, RecentErrors};

const WAKER: mio::Token = mio::Token(usize::MAX);
/// With this much unread, a driver gets no new results made for it.
const CONGESTED_BYTES: usize = 8 << 20;
/// How long a stopping head tries to get its last words out.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// What other threads bring to the loop.
enum Request {
    Admit(Stream),
    Scrape(Sender<String>),
}

#[derive(Clone)]
struct Handle {
    requests: Sender<Request>,
    waker: Arc<Waker>,
}

impl Handle {
    fn send(&self, request: Request) {
        // Both fail only when the process is ending.
        let _ = self.requests.send(request);
        let _ = self.waker.wake();
    }
}

struct Link {
    stream: Stream,
    /// `None` until it has said hello.
    peer: Option<PeerId>,
    reader: FrameReader,
    writer: FrameWriter,
    recent_errors: RecentErrors,
    is_readable: bool,
    /// The peer has hung up, and no further event will say so.
    is_ending: bool,
    is_blocked: bool,
    is_congested: bool,
}

pub(crate) struct Server {
    head: Head,
    started: Instant,
    poll: Poll,
    handle: Handle,
    requests: Receiver<Request>,
    links: FxHashMap<mio::Token, Link>,
    tokens: FxHashMap<PeerId, mio::Token>,
    next_token: usize,
    /// Events come only on a change, so a link stays here until it has been read dry.
    readable: Vec<mio::Token>,
    unwritten: Vec<mio::Token>,
}

impl Server {
    pub(crate) fn new(settings: Settings, listener: Listener, token: Token) -> io::Result<Self> {
        let poll = Poll::new()?;
        let (sender, requests) = unbounded();
        let handle = Handle {
            requests: sender,
            waker: Waker::new(poll.registry(), WAKER)?.into(),
        };
        let gate_handle = handle.clone();
        let admit = move |stream| gate_handle.send(Request::Admit(stream));
        Gate::spawn(vec![listener], TokenGuard { token, admit })?;
        Ok(Self {
            head: Head::new(settings),
            started: Instant::now(),
            poll,
            handle,
            requests,
            links: FxHashMap::default(),
            tokens: FxHashMap::default(),
            next_token: 0,
            readable: Vec::new(),
            unwritten: Vec::new(),
        })
    }

    /// Renders the head's metrics, from any thread.
    pub(crate) fn scraper(&self) -> impl Fn() -> String + Send + 'static {
        let handle = self.handle.clone();
        move || {
            let (sender, page) = bounded(1);
            handle.send(Request::Scrape(sender));
            page.recv().unwrap_or_default()
        }
    }

    /// Takes a connection that needs no proof, or has given it.
    pub(crate) fn admit(&mut self, stream: Stream) -> io::Result<()> {
        let token = mio::Token(self.next_token);
        self.next_token += 1;
        stream.set_nonblocking(true)?;
        let source = &mut SourceFd(&stream.as_fd().as_raw_fd());
        self.poll
            .registry()
            .register(source, token, Interest::READABLE)?;
        self.links.insert(token, Link::new(stream));
        Ok(())
    }

    /// Serves until the head is stopped.
    pub(crate) fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        let mut spinner = Spinner::new();
        let mut due = Duration::ZERO;
        while !self.head.output().is_finished {
            let mut poll = |timeout| match self.poll.poll(&mut events, Some(timeout)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
                _ => Ok(!events.is_empty()),
            };
            if !self.readable.is_empty() {
                poll(Duration::ZERO)?;
            } else if !spinner.poll(|| poll(Duration::ZERO).unwrap_or(false)) {
                poll(due.saturating_sub(self.started.elapsed()))?;
            }
            if events.is_empty() && self.head.take_recovery() {
                heap::give_back();
            }
            self.head.apply(Event::Time(self.started.elapsed()));
            for event in &events {
                self.note(event);
            }
            self.read();
            self.head.apply(Event::Decide);
            due = self.head.output().wake_at;
            if self.write() {
                due = Duration::ZERO;
            }
        }
        let deadline = Instant::now() + LAST_WORDS;
        for link in self.links.values_mut() {
            while !link.writer.flush_or_drop(&link.stream) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    fn note(&mut self, event: &mio::event::Event) {
        let Some(link) = self.links.get_mut(&event.token()) else {
            while let Ok(request) = self.requests.try_recv() {
                match request {
                    // Dropping it tells the peer to try again.
                    Request::Admit(stream) => drop(self.admit(stream)),
                    Request::Scrape(reply) => drop(reply.send(self.head.metrics())),
                }
            }
            return;
        };
        link.is_ending |= event.is_read_closed() || event.is_error();
        if (event.is_readable() || link.is_ending)
            && !std::mem::replace(&mut link.is_readable, true)
        {
            self.readable.push(event.token());
        }
        if event.is_writable() {
            self.unwritten.push(event.token());
        }
    }

    /// Reads one buffer from each link, so that a flood on one holds up no other.
    fn read(&mut self) {
        let mut readable = std::mem::take(&mut self.readable);
        readable.retain(|&token| {
            self.read_from(token).unwrap_or_else(|_| {
                self.drop_link(token);
                false
            })
        });
        self.readable = readable;
    }

    /// Returns whether there may be more to read.
    fn read_from(&mut self, token: mio::Token) -> io::Result<bool> {
        let Some(link) = self.links.get_mut(&token) else {
            return Ok(false);
        };
        let fill = link.reader.fill(&link.stream)?;
        link.is_readable = fill == Fill::Full || fill == Fill::Some && link.is_ending;
        if link.peer.is_none()
            && let Some(hello) = link.reader.next::<Hello>()?
        {
            let peer = hello.peer;
            self.head.apply(Event::Hello(hello.into()));
            let welcome = self
                .head
                .output()
                .admissions
                .pop()
                .ok_or(io::ErrorKind::ConnectionAborted)?;
            link.writer.push(&welcome);
            link.writer.flush(&link.stream)?;
            welcome.map_err(io::Error::other)?;
            link.peer = Some(peer);
            self.tokens.insert(peer, token);
        }
        if let Some(peer) = link.peer {
            self.head.apply(Event::Heard(peer));
            while let Some(message) = link.reader.next()? {
                self.head.apply(Event::Message(peer, message));
            }
        }
        Ok(link.is_readable)
    }

    fn drop_link(&mut self, token: mio::Token) {
        if let Some(peer) = self.links.remove(&token).and_then(|link| link.peer) {
            self.tokens.remove(&peer);
            self.head.apply(Event::Closed(peer));
        }
    }

    /// Returns whether the head has news of its own to act on.
    fn write(&mut self) -> bool {
        for run in self.head.output().messages.chunk_by_mut(|a, b| a.0 == b.0) {
            let Some(token) = self.tokens.get(&run[0].0) else {
                continue;
            };
            let link = self.links.get_mut(token).expect("a peer's link");
            let was_empty = link.writer.pending_bytes() == 0;
            for (_, message) in run {
                if let FromHead::Settled(_, settlement) = message {
                    link.recent_errors.abbreviate(settlement);
                }
                link.writer.push(message);
            }
            // A link that was not empty is listed already, or waits for its socket.
            if was_empty || link.writer.pending_bytes() > CONGESTED_BYTES && !link.is_congested {
                self.unwritten.push(*token);
            }
        }
        self.head.output().messages.clear();

        let mut has_news = false;
        for token in self.unwritten.drain(..) {
            let Some(link) = self.links.get_mut(&token) else {
                continue;
            };
            link.flush(&self.poll, token);
            let is_congested = link.writer.pending_bytes() > CONGESTED_BYTES;
            if std::mem::replace(&mut link.is_congested, is_congested) != is_congested {
                if let Some(peer) = link.peer {
                    self.head.apply(if is_congested {
                        Event::Congested(peer)
                    } else {
                        Event::Uncongested(peer)
                    });
                }
                has_news = true;
            }
        }
        for peer in self.head.output().closings.drain(..) {
            if let Some(token) = self.tokens.remove(&peer) {
                self.links.remove(&token);
            }
        }
        has_news
    }
}

impl Link {
    fn new(stream: Stream) -> Self {
        Self {
            stream,
            peer: None,
            reader: FrameReader::default(),
            writer: FrameWriter::default(),
            recent_errors: RecentErrors::default(),
            is_readable: false,
            is_ending: false,
            is_blocked: false,
            is_congested: false,
        }
    }

    /// Writes what the socket takes, and asks to hear when it takes more. Asking always would wake
    /// the loop each time that the peer reads.
    fn flush(&mut self, poll: &Poll, token: mio::Token) {
        let is_blocked = !self.writer.flush_or_drop(&self.stream);
        if std::mem::replace(&mut self.is_blocked, is_blocked) != is_blocked {
            let interest = if is_blocked {
                Interest::READABLE | Interest::WRITABLE
            } else {
                Interest::READABLE
            };
            let source = &mut SourceFd(&self.stream.as_fd().as_raw_fd());
            poll.registry()
                .reregister(source, token, interest)
                .expect("a registered socket");
        }
    }
}
