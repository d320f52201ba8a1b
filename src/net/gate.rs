//! Keeps unauthenticated connections away from the rest of a process.
//!
//! A gate accepts connections on a thread of its own and reads each one's opening bytes. A
//! connection is *pending* until the gate's [`Guard`] admits or rejects it. The number of pending
//! connections, their bytes and their time are all bounded. A new one evicts the oldest, so silent
//! ones cannot lock others out.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use nix::libc::{EMFILE, ENFILE};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::stream::{Listener, Stream};
use crate::util::spawn;

const MAX_PENDING: usize = 128;
const OPENING_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to stay away from a listener when the process has run out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Decides who passes a gate.
pub(crate) trait Guard: Send + 'static {
    /// What is remembered about a connection until it is judged.
    type Visit: Send;

    /// The most that is read from a connection before it is admitted.
    const OPENING_BYTES: usize;

    /// What a connection is told when the process has no descriptor for it. With nothing to tell,
    /// it is left to wait for one.
    const NO_ROOM: Option<&[u8]> = None;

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

struct Pending<V> {
    stream: Stream,
    visit: V,
    opening: Vec<u8>,
    deadline: Instant,
}

pub(crate) struct Gate<G: Guard> {
    listeners: Vec<Listener>,
    guard: G,
    /// Oldest first.
    pending: VecDeque<Pending<G::Visit>>,
    /// A descriptor to give up for a moment, in order to say [`Guard::NO_ROOM`].
    spare: Option<OwnedFd>,
}

impl<G: Guard> Gate<G> {
    /// Guards `listeners` for the rest of the process's life.
    pub(crate) fn spawn(listeners: Vec<Listener>, guard: G) -> io::Result<()> {
        for listener in &listeners {
            listener.set_nonblocking()?;
        }
        let mut gate = Self {
            listeners,
            guard,
            pending: VecDeque::new(),
            spare: None,
        };
        gate.reserve_spare()?;
        spawn("gate", move || {
            loop {
                gate.turn();
            }
        })
    }

    fn turn(&mut self) {
        let ready = self.wait();
        let (listeners, pending) = ready.split_at(self.listeners.len());
        let now = Instant::now();
        for &is_readable in pending {
            let mut connection = self.pending.pop_front().expect("one flag for each");
            let verdict = if is_readable {
                self.read_opening(&mut connection)
            } else {
                Verdict::Undecided
            };
            match verdict {
                Verdict::Undecided if now < connection.deadline => {
                    self.pending.push_back(connection)
                }
                Verdict::Admit if connection.stream.set_nonblocking(false).is_ok() => {
                    self.guard.admit(connection.stream, connection.opening);
                }
                _ => {}
            }
        }
        for index in (0..listeners.len()).filter(|&index| listeners[index]) {
            self.accept(index);
        }
    }

    /// Which of the listeners, then which of the pending connections, have something to read.
    fn wait(&self) -> Vec<bool> {
        let listeners = self.listeners.iter().map(AsFd::as_fd);
        let pending = self
            .pending
            .iter()
            .map(|connection| connection.stream.as_fd());
        let mut watched: Vec<_> = listeners
            .chain(pending)
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let timeout = self.pending.front().map(|oldest| {
            let left = oldest.deadline.saturating_duration_since(Instant::now());
            left.as_millis() as u16 + 1
        });
        // After an interruption nothing is marked, and the next turn waits again.
        let _ = poll(&mut watched, PollTimeout::from(timeout));
        watched.iter().map(|fd| fd.any().unwrap_or(true)).collect()
    }

    fn accept(&mut self, listener: usize) {
        let stream = match self.listeners[listener].accept() {
            Ok(stream) => stream,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Err(error) => {
                if matches!(error.raw_os_error(), Some(EMFILE | ENFILE)) {
                    self.turn_away(listener);
                } else {
                    self.pending.pop_front();
                }
                return thread::sleep(ACCEPT_PAUSE);
            }
        };
        // Serving it may take one more descriptor, and by then it could not be told.
        if let Some(words) = G::NO_ROOM
            && stream.as_fd().try_clone_to_owned().is_err()
        {
            let _ = (&stream).write_all(words);
            return;
        }
        let prepared = stream.set_nonblocking(true);
        let Ok(visit) = prepared.and_then(|()| self.guard.greet(&stream)) else {
            return;
        };
        if self.pending.len() == MAX_PENDING {
            self.pending.pop_front();
        }
        self.pending.push_back(Pending {
            stream,
            visit,
            opening: Vec::new(),
            deadline: Instant::now() + OPENING_TIMEOUT,
        });
    }

    /// Without descriptors, the oldest pending connection makes room. If there is none, the new one
    /// is told why it cannot come in, or it would take the silence for something else.
    fn turn_away(&mut self, listener: usize) {
        let unlucky = match self.pending.pop_front() {
            Some(oldest) => Some(oldest.stream),
            None => self
                .spare
                .take()
                .map(drop)
                .and_then(|()| self.listeners[listener].accept().ok()),
        };
        if let Some((stream, words)) = unlucky.zip(G::NO_ROOM) {
            let _ = (&stream).write_all(words);
        }
        // Another thread may have taken the number. Then the next refusal tries again.
        let _ = self.reserve_spare();
    }

    fn reserve_spare(&mut self) -> io::Result<()> {
        if self.spare.is_none()
            && G::NO_ROOM.is_some()
            && let Some(listener) = self.listeners.first()
        {
            self.spare = Some(listener.as_fd().try_clone_to_owned()?);
        }
        Ok(())
    }

    fn read_opening(&mut self, connection: &mut Pending<G::Visit>) -> Verdict {
        let room = G::OPENING_BYTES - connection.opening.len();
        let read = (&connection.stream)
            .take(room as u64)
            .read_to_end(&mut connection.opening);
        let may_send_more = read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let verdict = self
            .guard
            .judge(&connection.visit, &connection.opening, &connection.stream);
        if verdict == Verdict::Undecided && !may_send_more {
            Verdict::Reject
        } else {
            verdict
        }
    }
}
