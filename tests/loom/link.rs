//! An uplink with the real `Turns` and `Pump`, over a modelled socket.
//!
//! A message is the number of the result that it completes. No sleep on the socket times out, so
//! a lost wake-up is a deadlock, which loom reports.

use std::mem::take;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use loom::sync::Condvar;

use crate::pump::{Duties, Pump};
use crate::sync::{AtomicBool, Mutex, lock};
use crate::turns::{Interest, Socket, Turns, Waker};

const RESULTS: usize = 3;
pub const INTERVAL: Duration = Duration::from_millis(1);

pub struct Link {
    turns: Turns<()>,
    pump: Pump,
    kernel: Mutex<Kernel>,
    kernel_changed: Condvar,
    results: [Mutex<Slot>; RESULTS],
    /// Requests that are not yet written.
    outbox: Mutex<Vec<usize>>,
    is_closed: AtomicBool,
    /// Whether a leader tries one read before it sleeps.
    pub spins: bool,
    /// What the pump is told about the time of the last write.
    pub since_last_write: Duration,
}

/// The socket and the two event descriptors.
#[derive(Default)]
struct Kernel {
    unread: Vec<usize>,
    is_shut_down: bool,
    is_leader_interrupted: bool,
    is_pump_interrupted: bool,
}

#[derive(Default)]
struct Slot {
    is_complete: bool,
    waker: Option<Waker>,
}

impl Link {
    pub fn new() -> Self {
        Self {
            turns: Turns::new(()),
            pump: Pump::default(),
            kernel: Mutex::default(),
            kernel_changed: Condvar::new(),
            results: Default::default(),
            outbox: Mutex::default(),
            is_closed: AtomicBool::new(false),
            spins: false,
            since_last_write: INTERVAL,
        }
    }

    /// Returns whether `result` was complete by `deadline`.
    pub fn wait_until(&self, result: usize, deadline: Option<Instant>) -> bool {
        let check = |waker: &Waker| {
            let mut slot = lock(&self.results[result]);
            slot.waker = Some(waker.clone());
            slot.is_complete.then_some(())
        };
        self.turns.wait(self, deadline, check).is_some()
    }

    pub fn wait(&self, result: usize) {
        assert!(self.wait_until(result, None));
    }

    pub fn poll(&self) {
        self.turns.poll(self);
    }

    /// Completes `result` from this process, with no message.
    pub fn complete(&self, result: usize) {
        let mut slot = lock(&self.results[result]);
        slot.is_complete = true;
        let waker = slot.waker.take();
        drop(slot);
        if let Some(waker) = waker {
            waker.wake(|| self.interrupt_leader());
        }
    }

    /// The head sends `result`.
    pub fn deliver(&self, result: usize) {
        self.change_kernel(|kernel| kernel.unread.push(result));
    }

    /// Leaves a request for the pump to write. The head answers it at once.
    pub fn request_soon(&self, result: usize) {
        lock(&self.outbox).push(result);
        let interrupt = || self.change_kernel(|kernel| kernel.is_pump_interrupted = true);
        self.pump.nudge(interrupt);
    }

    /// Runs the pump until it has seen `results` complete, or the link is closed.
    pub fn pump_until(&self, results: &[usize]) {
        let mut duties = PumpDuties {
            link: self,
            results,
        };
        self.pump.run(&mut duties, INTERVAL);
    }

    /// Ends the link, and with it every wait.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.change_kernel(|kernel| kernel.is_shut_down = true);
        for result in 0..RESULTS {
            self.complete(result);
        }
    }

    fn change_kernel(&self, change: impl FnOnce(&mut Kernel)) {
        change(&mut lock(&self.kernel));
        self.kernel_changed.notify_all();
    }

    fn sleep_on(&self, interrupt: fn(&mut Kernel) -> &mut bool) {
        let mut kernel = lock(&self.kernel);
        while !take(interrupt(&mut kernel)) && kernel.unread.is_empty() && !kernel.is_shut_down {
            kernel = self.kernel_changed.wait(kernel).unwrap();
        }
    }
}

impl Socket for Link {
    type Reader = ();

    fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Writes nothing, so that a request depends on the pump alone.
    fn flush(&self) -> bool {
        true
    }

    fn read(&self, (): &mut ()) -> bool {
        let messages = take(&mut lock(&self.kernel).unread);
        for &result in &messages {
            self.complete(result);
        }
        !messages.is_empty()
    }

    fn spin(&self, reader: &mut (), is_woken: impl Fn() -> bool) -> bool {
        self.spins && (self.read(reader) || is_woken())
    }

    fn sleep(&self, _: Option<Instant>, _: Interest) {
        self.sleep_on(|kernel| &mut kernel.is_leader_interrupted);
    }

    fn interrupt_leader(&self) {
        self.change_kernel(|kernel| kernel.is_leader_interrupted = true);
    }
}

struct PumpDuties<'a> {
    link: &'a Link,
    results: &'a [usize],
}

impl Duties for PumpDuties<'_> {
    fn perform(&mut self) -> Option<Instant> {
        self.link.poll();
        let is_complete = |&result: &usize| lock(&self.link.results[result]).is_complete;
        (!self.results.iter().all(is_complete)).then(Instant::now)
    }

    fn since_last_write(&self) -> Duration {
        self.link.since_last_write
    }

    fn flush(&self) -> bool {
        let requests = take(&mut *lock(&self.link.outbox));
        for result in requests {
            self.link.deliver(result);
        }
        true
    }

    fn sleep(&self, _: Instant) -> bool {
        self.link.sleep_on(|kernel| &mut kernel.is_pump_interrupted);
        true
    }
}
