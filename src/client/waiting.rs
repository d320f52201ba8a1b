//! Waiting for results.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::table::Goal;
use super::{Client, ObjectRef};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{CallId, ObjectId};
use crate::protocol::{Settlement, Ticket, Value, WorkerReport};
use crate::transfer::Keep;

thread_local! {
    static RUNNING: Cell<Option<CallId>> = const { Cell::new(None) };
}

/// Runs `body`, whose waits are `call`'s, whichever client they go through.
#[inline]
pub(crate) fn run_as<T>(call: CallId, body: impl FnOnce() -> T) -> T {
    RUNNING.set(Some(call));
    let outcome = body();
    RUNNING.set(None);
    outcome
}

/// Collects the positions of some results as they finish.
struct OpenWatch<'a, T> {
    client: &'a Client,
    refs: &'a [ObjectRef<T>],
    ticket: Ticket,
    waiter: Option<CallId>,
}

fn ids<T>(refs: &[ObjectRef<T>]) -> impl ExactSizeIterator<Item = ObjectId> {
    refs.iter().map(|result| result.claim.id())
}

impl<'a, T> OpenWatch<'a, T> {
    /// A ref of another runtime is unknown here, and so counts as finished.
    fn new(client: &'a Client, refs: &'a [ObjectRef<T>]) -> Self {
        let ticket = client.session.table().watch(ids(refs));
        Self {
            client,
            refs,
            ticket,
            waiter: client.running_call(),
        }
    }

    /// Returns once `goal` is met, or the deadline has passed. Every kind of wait comes here. In a
    /// worker it tells the head what it waits for, and a task gives up its slot meanwhile.
    fn wait(&self, goal: Goal, deadline: Option<Instant>) -> Result<()> {
        let session = &self.client.session;
        let running = session.home().zip(self.waiter);
        let mut table = session.table();
        if table.has_met(self.ticket, goal) {
            return Ok(());
        }
        if let Some((home, call)) = running {
            let wait = table.describe_wait(self.ticket, ids(self.refs), goal, deadline.is_some());
            Arc::clone(home).begin_wait(call, wait)?;
            table.begin_wait(self.ticket, goal, call);
        }
        drop(table);
        let has_met = |waker: &_| session.table().poll(self.ticket, goal, waker).then_some(());
        if session.wait(deadline, has_met).is_none() {
            session.table().stop_waiting(self.ticket);
        }
        if let Some((home, call)) = running {
            home.await_slot(call);
        }
        Ok(())
    }

    /// The positions that have finished since the last call, once there are `count` of them or the
    /// deadline has passed.
    fn take(&self, count: usize, deadline: Option<Instant>) -> Vec<usize> {
        if let Err(refusal) = self.wait(Goal::Count(count), deadline) {
            self.give_up(&refusal);
        }
        let finished = self.client.session.table().take_finished(self.ticket);
        self.client.session.console.catch_up(deadline);
        finished
    }

    /// The caller has no error to return, so the unfinished calls fail with it, for good.
    fn give_up(&self, why: &Error) {
        for result in self.refs {
            let id = result.claim.id();
            let mut table = self.client.session.table();
            if table.is_pending(id) {
                table.settle(id, Settlement::Failed(why.clone()));
                drop(table);
                self.client.cancel(result);
            }
        }
    }
}

impl<T> Drop for OpenWatch<'_, T> {
    fn drop(&mut self) {
        let session = &self.client.session;
        let is_known_to_head = session.table().unwatch(self.ticket);
        if let Some(call) = self.waiter.filter(|_| is_known_to_head) {
            session
                .uplink
                .send_soon(&WorkerReport::Unwatched(call, self.ticket).into());
        }
    }
}

fn after(limit: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(limit?)
}

impl Client {
    /// Waits on a watch for room, and closes it. Returns whether the wait was allowed, and ended in time.
    pub(super) fn await_room(&self, ticket: Ticket, limit: Option<Duration>) -> bool {
        let watch = OpenWatch::<()> {
            client: self,
            refs: &[],
            ticket,
            waiter: self.running_call(),
        };
        watch.wait(Goal::Room, after(limit)).is_ok()
            && self.session.table().has_met(ticket, Goal::Room)
    }

    /// Waits for a result and returns its value. This can be repeated.
    pub fn get<T>(&self, result: &ObjectRef<T>) -> Result<T> {
        self.decode(result, self.outcome(result, None)?)
    }

    /// As [`get`](Self::get), but `TimedOut` if the call has not finished within `limit`. The call
    /// goes on, and the ref stays usable.
    pub fn get_timeout<T>(&self, result: &ObjectRef<T>, limit: Duration) -> Result<T> {
        self.decode(result, self.outcome(result, Some(limit))?)
    }

    /// The values in order, or the first error in that order.
    pub fn get_all<T>(&self, refs: &[ObjectRef<T>]) -> Result<Vec<T>> {
        if self.parent.is_some() {
            self.await_up_to_first_error(refs)?;
        }
        let mut values = Vec::with_capacity(refs.len());
        let mut large = Vec::new();
        for result in refs {
            match self.outcome(result, None)? {
                small @ Value::Inline(_) if large.is_empty() => {
                    values.push(self.decode(result, small)?)
                }
                // From the first large one on, so that each holder is asked once.
                value => large.push((result.claim.id(), value)),
            }
        }
        for (result, encoded) in refs[values.len()..]
            .iter()
            .zip(self.session.load(large, Keep::No))
        {
            values.push((result.decode)(encoded?.source())?);
        }
        Ok(values)
    }

    /// One wait for all of `refs` makes them all urgent, and wants the slot back only once.
    fn await_up_to_first_error<T>(&self, mut refs: &[ObjectRef<T>]) -> Result<()> {
        loop {
            OpenWatch::new(self, refs).wait(Goal::AllOrFailure, None)?;
            let table = self.session.table();
            let Some(failed) = ids(refs).position(|id| table.has_failed(id)) else {
                return Ok(());
            };
            refs = &refs[..failed];
        }
    }

    /// Waits for a result and gives its error, if it has one. Fetches nothing.
    pub fn check<T>(&self, result: &ObjectRef<T>) -> Result<()> {
        self.outcome(result, None).map(drop)
    }

    /// Whether a call has finished, well or badly. Never waits.
    pub fn ready<T>(&self, result: &ObjectRef<T>) -> bool {
        let is_ready = || self.session.table().outcome(result.claim.id()).is_some();
        if is_ready() {
            return true;
        }
        if let Some((home, call)) = self.session.home().zip(self.running_call()) {
            Arc::clone(home).want(call, result.claim.id());
        }
        self.session.uplink.flush();
        self.session.uplink.poll(&*self.session);
        is_ready()
    }

    /// The call that a wait on this thread holds up. A client may outlive the call that it was given
    /// to, as one that an actor keeps does.
    fn running_call(&self) -> Option<CallId> {
        self.parent
            .map(|parent| RUNNING.get().unwrap_or(parent.call))
    }

    /// The position and the value of each result, as it finishes.
    pub fn as_completed<'a, T>(
        &'a self,
        refs: &'a [ObjectRef<T>],
    ) -> impl ExactSizeIterator<Item = (usize, Result<T>)> + 'a {
        let watch = OpenWatch::new(self, refs);
        let mut finished = Vec::new().into_iter();
        (0..refs.len()).map(move |_| {
            if finished.len() == 0 {
                finished = watch.take(1, None).into_iter();
            }
            let position = finished.next().expect("at least one was needed");
            (position, self.get(&refs[position]))
        })
    }

    /// The positions of the finished refs, in order, once there are `count` of them or `limit` has
    /// passed. Fetches nothing.
    pub fn wait<T>(
        &self,
        refs: &[ObjectRef<T>],
        count: usize,
        limit: Option<Duration>,
    ) -> Vec<usize> {
        let mut finished = OpenWatch::new(self, refs).take(count.min(refs.len()), after(limit));
        finished.sort_unstable();
        finished
    }

    #[inline]
    pub(super) fn outcome<T>(
        &self,
        result: &ObjectRef<T>,
        limit: Option<Duration>,
    ) -> Result<Value> {
        let id = result.claim.id_in(&self.session)?;
        let known = self.session.table().outcome(id);
        if let Some(outcome) = known {
            self.session.console.catch_up(after(limit));
            return outcome;
        }
        let deadline = after(limit);
        OpenWatch::new(self, std::slice::from_ref(result)).wait(Goal::Count(1), deadline)?;
        let outcome = self.session.table().outcome(id);
        self.session.console.catch_up(deadline);
        outcome.unwrap_or_else(|| {
            let text = format!(
                "timed out after {:?} waiting for result {id}",
                limit.unwrap_or_default()
            );
            Err(Error::new(ErrorKind::TimedOut, text))
        })
    }

    #[inline]
    fn decode<T>(&self, result: &ObjectRef<T>, value: Value) -> Result<T> {
        (result.decode)(self.session.load_one(result.claim.id(), value)?.source())
    }
}
