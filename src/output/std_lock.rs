//! Rust's lock on stdout or stderr, taken with a time limit.
//!
//! User code may hold that lock while it waits for us, and the standard library cannot try it. So a
//! thread of our own takes it, and only that thread is ever stuck.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::protocol::StdStream;
use crate::util::spawn;

const PATIENCE: Duration = Duration::from_millis(250);
/// Code that has kept the lock once is likely to keep it around each of its waits.
const LATER_PATIENCE: Duration = Duration::from_millis(5);
const NEVER: usize = usize::MAX;
/// A thread that is stuck needs no more requests than this.
const MAX_REQUESTS: usize = 64;

pub(crate) struct StdLock {
    stream: StdStream,
    /// Runs whenever the stream has been flushed.
    after_flush: fn(),
    /// The thread starts on first use, and ends with this value.
    requests: OnceLock<Sender<Request>>,
    served: Arc<AtomicUsize>,
    /// What `served` was when a wait last ran out. Nobody waits again until it has moved.
    stuck_at: AtomicUsize,
}

struct Request {
    granted: Sender<()>,
    released: Receiver<()>,
}

impl StdLock {
    pub(crate) fn new(stream: StdStream, after_flush: fn()) -> Self {
        Self {
            stream,
            after_flush,
            requests: OnceLock::new(),
            served: Arc::default(),
            stuck_at: AtomicUsize::new(NEVER),
        }
    }

    /// Runs `work` with the stream flushed and locked, or without that if somebody keeps the lock.
    pub(crate) fn with(&self, work: impl FnOnce()) {
        let served = self.served.load(SeqCst);
        let patience = match self.stuck_at.load(SeqCst) {
            NEVER => PATIENCE,
            stuck_at if stuck_at == served => return work(),
            _ => LATER_PATIENCE,
        };
        let (grant, _release) = self.request();
        if grant
            .recv_timeout(patience)
            .is_err_and(|error| error.is_timeout())
        {
            self.stuck_at.store(served, SeqCst);
        }
        work();
    }

    pub(crate) fn flush(&self) {
        self.with(|| {});
    }

    pub(crate) fn flush_soon(&self) {
        self.request();
    }

    /// The lock is held from a message on the first channel until the second is dropped.
    fn request(&self) -> (Receiver<()>, Sender<()>) {
        let (granted, grant) = bounded(1);
        let (release, released) = bounded(1);
        let requests = self.requests.get_or_init(|| self.start());
        let _ = requests.try_send(Request { granted, released });
        (grant, release)
    }

    fn start(&self) -> Sender<Request> {
        let (sender, requests) = bounded::<Request>(MAX_REQUESTS);
        let stream = self.stream;
        let after_flush = self.after_flush;
        let served = Arc::clone(&self.served);
        // Without the thread, every request is dropped, and so ends at once.
        let _ = spawn("flush", move || {
            for request in requests {
                let mut lock: Box<dyn Write> = match stream {
                    StdStream::Stdout => Box::new(io::stdout().lock()),
                    StdStream::Stderr => Box::new(io::stderr().lock()),
                };
                let _ = lock.flush();
                after_flush();
                served.fetch_add(1, SeqCst);
                let _ = request.granted.send(());
                let _ = request.released.recv();
            }
        });
        sender
    }
}
