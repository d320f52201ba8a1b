//! The threads that serve a process's readers: at most [`MAX_THREADS`], and none without a link.
//!
//! A link is armed for one event at a time, so only one thread has its turn.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use rustc_hash::FxHashMap;

use super::Exchange;
use super::serve::{Next, Phase, Reader};
use super::wire::Opening;
use crate::error::Error;
use crate::net::stream::Stream;
use crate::protocol::{Contact, HolderReport};
use crate::util::{lock, spawn};

/// More than one, because a thread may wait for the disk, and one core cannot fill a fast network.
const MAX_THREADS: usize = 4;
/// How often stalled replies are looked for.
const SWEEP_MILLIS: u16 = 1000;

#[derive(Default)]
pub(super) struct Server {
    /// Open while there are threads.
    epoll: Option<Arc<Epoll>>,
    /// The links that wait for an event. One that is having its turn is with its thread.
    waiting: FxHashMap<Token, Reader>,
    links: usize,
    threads: usize,
    tokens: u64,
    last_sweep: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Token(u64);

impl Token {
    fn once(self, flags: EpollFlags) -> EpollEvent {
        EpollEvent::new(flags | EpollFlags::EPOLLONESHOT, self.0)
    }
}

impl Server {
    fn wait_for(&mut self, epoll: &Epoll, token: Token, reader: Reader, flags: EpollFlags) {
        match epoll.modify(&reader.stream, &mut token.once(flags)) {
            Ok(()) => drop(self.waiting.insert(token, reader)),
            Err(_) => self.links -= 1,
        }
    }

    fn sweep(&mut self, epoll: &Epoll, limit: Duration) {
        let interval = Duration::from_millis(SWEEP_MILLIS.into());
        if self.last_sweep.is_some_and(|at| at.elapsed() < interval) {
            return;
        }
        self.last_sweep = Some(Instant::now());
        for (token, reader) in &mut self.waiting {
            if reader.break_off_if_stalled(limit) {
                let _ = epoll.modify(&reader.stream, &mut token.once(EpollFlags::EPOLLIN));
            }
        }
    }
}

impl Exchange {
    /// Takes a connection that has proved the token.
    pub(crate) fn accept(self: &Arc<Self>, stream: Stream) {
        // If this fails the connection is dropped, and the reader tries again.
        let _ = self.serve(stream, Phase::Opening);
    }

    /// Connects to a worker that wants our values, and serves it.
    pub(crate) fn dial_reader(self: &Arc<Self>, reader: Contact) {
        let (exchange, peer) = (Arc::clone(self), reader.peer);
        let failed = move |exchange: &Self, cause: Error| {
            let cause = Error::io("the driver cannot send a large argument", cause);
            exchange.uplink.send(HolderReport::DialFailed(peer, cause));
        };
        // A worker that cannot be reached must hold up no other, so each call has its own thread.
        let spawned = spawn("dial", move || {
            let served = exchange
                .dial(&reader, &Opening::Holder(exchange.peer()))
                .and_then(|stream| Ok(exchange.serve(stream, Phase::Serving)?));
            served.unwrap_or_else(|cause| failed(&exchange, cause));
        });
        spawned.unwrap_or_else(|cause| failed(self, cause.into()));
    }

    fn serve(self: &Arc<Self>, stream: Stream, phase: Phase) -> io::Result<()> {
        let reader = Reader::new(stream, phase)?;
        let mut server = lock(&self.server);
        let epoll = match &server.epoll {
            Some(epoll) => Arc::clone(epoll),
            None => Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
        };
        if server.threads < MAX_THREADS.min(server.links + 1) {
            let exchange = Arc::clone(self);
            let its_epoll = Arc::clone(&epoll);
            match spawn("serve", move || exchange.take_turns(&its_epoll)) {
                Ok(()) => server.threads += 1,
                Err(cause) if server.threads == 0 => return Err(cause),
                Err(_) => {}
            }
        }
        server.epoll = Some(Arc::clone(&epoll));
        server.tokens += 1;
        let token = Token(server.tokens);
        epoll.add(&reader.stream, token.once(EpollFlags::EPOLLIN))?;
        server.waiting.insert(token, reader);
        server.links += 1;
        Ok(())
    }

    fn take_turns(&self, epoll: &Epoll) {
        loop {
            let mut events = [EpollEvent::empty()];
            if epoll.wait(&mut events, SWEEP_MILLIS) == Ok(1) {
                self.take_turn(epoll, Token(events[0].data()));
            }
            let mut server = lock(&self.server);
            server.sweep(epoll, self.uplink.keepalive() * 3);
            if server.threads > server.links {
                server.threads -= 1;
                if server.threads == 0 {
                    server.epoll = None;
                }
                return;
            }
        }
    }

    fn take_turn(&self, epoll: &Epoll, token: Token) {
        // A sweep may have armed the link again while another thread was about to take it.
        let Some(mut reader) = lock(&self.server).waiting.remove(&token) else {
            return;
        };
        let next = reader.turn(self);
        let mut server = lock(&self.server);
        match next {
            Next::Readable => server.wait_for(epoll, token, reader, EpollFlags::EPOLLIN),
            Next::Writable => server.wait_for(epoll, token, reader, EpollFlags::EPOLLOUT),
            Next::Close | Next::ReadFrom(_) => {
                server.links -= 1;
                drop(server);
                let stream = reader.stream;
                let _ = epoll.delete(&stream);
                if let Next::ReadFrom(driver) = next {
                    let stream = stream.set_nonblocking(false).map(|()| stream);
                    self.dialled_by(driver, stream.map_err(Error::from));
                }
            }
        }
    }
}
