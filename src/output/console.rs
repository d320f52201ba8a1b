//! Shows a driver what its tasks print and log.
//!
//! The thread that reads the link only queues it, for a write or a logger may block. A thread that
//! is about to hand a result to the user first waits for the queues. Text and records have a queue
//! each, so that a logger which is stuck holds up no text.

use std::io;
use std::os::fd::AsFd;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use super::lane::{Destination, Item, Lane};
use super::{BYTES_PER_SECOND, StdLock, write_lines};
use crate::id::PeerId;
use crate::logging;
use crate::protocol::{Omission, Printed, StdStream};
use crate::util::{Printable, counted};

/// How long a result waits for output that makes no progress. The logger may want a lock that the
/// waiting thread holds.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Console {
    text: Lane,
    records: Lane,
}

impl Console {
    pub(crate) fn new() -> Self {
        Self {
            text: Lane::new::<Terminal>(),
            records: Lane::new::<Logger>(),
        }
    }

    pub(crate) fn show(&self, worker: Option<PeerId>, printed: Printed) {
        let lane = match printed {
            Printed::Record(_) | Printed::Omitted(_, Omission::RecordFlood) => &self.records,
            Printed::Text(..) | Printed::Omitted(..) => &self.text,
        };
        lane.push((worker, printed));
    }

    /// Shows a line of dista's own on stderr, after what tasks have printed so far.
    pub(crate) fn notice(&self, text: &str) {
        let line = format!("dista: {}\n", Printable(text));
        self.show(
            None,
            Printed::Text(StdStream::Stderr, line.as_bytes().into()),
        );
    }

    /// Waits until what has arrived has been shown, or the deadline has passed.
    #[inline]
    pub(crate) fn catch_up(&self, deadline: Option<Instant>) {
        for lane in [&self.text, &self.records] {
            if lane.is_behind() {
                lane.catch_up(PATIENCE, deadline);
            }
        }
    }

    /// As [`catch_up`](Self::catch_up), but waits for a slow reader for as long as `println!` would.
    pub(crate) fn finish(&self) {
        self.text.catch_up(Duration::MAX, None);
        self.records.catch_up(PATIENCE, None);
    }
}

fn explain(count: u64, why: Omission) -> String {
    let lines = counted(count, "line");
    let rate = format!("a worker forwards {} MiB a second", BYTES_PER_SECOND >> 20);
    match why {
        Omission::TextFlood => format!("left out {lines} of tasks' output: {rate}"),
        Omission::RecordFlood => format!("left out {}: {rate}", counted(count, "log record")),
        Omission::SharedWorker => format!(
            "left out {lines} printed while a worker ran tasks of several drivers at once; see \
             that worker's own output"
        ),
        Omission::SlowDriver => {
            format!("left out {lines} of tasks' output: this driver did not keep up")
        }
    }
}

/// The driver's stdout and stderr.
struct Terminal {
    locks: [StdLock; 2],
    /// The worker whose text each stream ends with, if that is not a whole line.
    unfinished: [Option<PeerId>; 2],
}

impl Default for Terminal {
    fn default() -> Self {
        Self {
            locks: StdStream::BOTH.map(|stream| StdLock::new(stream, || {})),
            unfinished: [None; 2],
        }
    }
}

impl Terminal {
    fn write(&mut self, worker: Option<PeerId>, stream: StdStream, text: &[u8]) {
        let write = |text: &[u8]| match stream {
            StdStream::Stdout => write_lines(io::stdout().as_fd(), text),
            StdStream::Stderr => write_lines(io::stderr().as_fd(), text),
        };
        let unfinished = &mut self.unfinished[stream as usize];
        // The lock keeps this text out of the middle of the program's own lines.
        self.locks[stream as usize].with(|| {
            if unfinished.is_some() && *unfinished != worker {
                write(b"\n");
            }
            write(text);
        });
        *unfinished = worker.filter(|_| !text.ends_with(b"\n"));
    }
}

impl Destination for Terminal {
    fn show(&mut self, (worker, printed): Item) {
        match printed {
            Printed::Text(stream, text) => self.write(worker, stream, &text),
            Printed::Omitted(count, why) => {
                let line = format!("dista: {}\n", explain(count, why));
                self.write(None, StdStream::Stderr, line.as_bytes());
            }
            Printed::Record(_) => unreachable!("records have their own lane"),
        }
    }
}

/// Whatever logger the driver has at the moment.
#[derive(Default)]
struct Logger;

impl Destination for Logger {
    fn show(&mut self, (_, printed): Item) {
        // A logger that panics has said so itself, and may take the next record.
        let _ = catch_unwind(|| match printed {
            Printed::Record(record) => logging::emit(&record),
            Printed::Omitted(count, why) => logging::warn(explain(count, why)),
            Printed::Text(..) => unreachable!("text has its own lane"),
        });
    }
}
