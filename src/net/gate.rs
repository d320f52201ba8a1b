//! Keeps strangers away from the rest of a process.
//!
//! A gate accepts connections on a thread of its own and reads each one's opening bytes. Only what
//! its [`Guard`] admits gets any further. The number of strangers, their bytes and their time are
//! all bounded, and the oldest gives way to a newcomer, so silent ones cannot lock others out.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::stream::{Listener, Stream};

const MAX_STRANGERS: usize = 128;
const PATIENCE: Duration = Duration::from_secs(3);
/// How long to stay away from a listener when the process has run out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Decides who passes a gate.
pub(crate) trait Guard: Send + 'static {
    /// What is remembered about a connection until it is judged.
    type Visit: Send;

    /// The most that is read from a connection before it is admitted.
    const OPENING_BYTES: usize;

    /// Meets a new connection, which does not block.
    fn greet(&mut self, stream: &Stream) -> io::Result<Self::Visit>;

    /// Judges everything that a connection has sent so far.
    fn judge(&mut self, visit: &Self::Visit, opening: &[u8], stream: &Stream) -> Verdict;

    /// Takes over an admitted connection, which blocks again. The gate waits meanwhile.
    fn admit(&mut self, stream: Stream, opening: Vec<u8>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Undecided,
    Admit,
    Reject,
}

struct Stranger<V> {
    stream: Stream,
    visit: V,
    opening: Vec<u8>,
    deadline: Instant,
}

pub(crate) struct Gate<G: Guard> {
    listeners: Vec<Listener>,
    guard: G,
    /// Oldest first.
    strangers: VecDeque<Stranger<G::Visit>>,
}

impl<G: Guard> Gate<G> {
    /// Guards `listeners` for the rest of the process's life.
    pub(crate) fn spawn(listeners: Vec<Listener>, guard: G) -> io::Result<()> {
        listeners.iter().try_for_each(Listener::set_nonblocking)?;
        let mut gate = Self {
            listeners,
            guard,
            strangers: VecDeque::new(),
        };
        thread::Builder::new()
            .name("dista-gate".into())
            .spawn(move || {
                loop {
                    gate.turn();
                }
            })?;
        Ok(())
    }

    fn turn(&mut self) {
        let ready = self.wait();
        let (listeners, strangers) = ready.split_at(self.listeners.len());
        let now = Instant::now();
        for &has_spoken in strangers {
            let mut stranger = self.strangers.pop_front().expect("one flag for each");
            match if has_spoken {
                self.hear(&mut stranger)
            } else {
                Verdict::Undecided
            } {
                Verdict::Undecided if now < stranger.deadline => self.strangers.push_back(stranger),
                Verdict::Admit if stranger.stream.set_nonblocking(false).is_ok() => {
                    self.guard.admit(stranger.stream, stranger.opening);
                }
                _ => {}
            }
        }
        for index in (0..listeners.len()).filter(|&index| listeners[index]) {
            self.accept(index);
        }
    }

    /// Which of the listeners, then which of the strangers, have something to read.
    fn wait(&self) -> Vec<bool> {
        let listeners = self.listeners.iter().map(AsFd::as_fd);
        let strangers = self
            .strangers
            .iter()
            .map(|stranger| stranger.stream.as_fd());
        let mut watched: Vec<_> = listeners
            .chain(strangers)
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let timeout = self.strangers.front().map(|oldest| {
            oldest
                .deadline
                .saturating_duration_since(Instant::now())
                .as_millis() as u16
                + 1
        });
        // After an interruption nothing is marked, and the next turn waits again.
        let _ = poll(&mut watched, PollTimeout::from(timeout));
        watched.iter().map(|fd| fd.any().unwrap_or(true)).collect()
    }

    fn accept(&mut self, listener: usize) {
        let stream = match self.listeners[listener].accept() {
            Ok(stream) => stream,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(_) => {
                self.strangers.pop_front();
                return thread::sleep(ACCEPT_PAUSE);
            }
        };
        if let Ok(visit) = stream
            .set_nonblocking(true)
            .and_then(|()| self.guard.greet(&stream))
        {
            if self.strangers.len() == MAX_STRANGERS {
                self.strangers.pop_front();
            }
            let deadline = Instant::now() + PATIENCE;
            self.strangers.push_back(Stranger {
                stream,
                visit,
                opening: Vec::new(),
                deadline,
            });
        }
    }

    fn hear(&mut self, stranger: &mut Stranger<G::Visit>) -> Verdict {
        let room = G::OPENING_BYTES - stranger.opening.len();
        let read = (&stranger.stream)
            .take(room as u64)
            .read_to_end(&mut stranger.opening);
        let may_say_more = read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        match self
            .guard
            .judge(&stranger.visit, &stranger.opening, &stranger.stream)
        {
            Verdict::Undecided if !may_say_more => Verdict::Reject,
            verdict => verdict,
        }
    }
}
