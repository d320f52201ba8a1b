//! Waiting for results.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Client, ObjectRef};
use crate::error::{Error, ErrorKind, Result};
use crate::id::Id;
use crate::protocol::{Ticket, Value};
use crate::transfer::Keep;

/// Collects the positions of some results as they finish.
struct OpenWatch<'a> {
    client: &'a Client,
    ticket: Ticket,
}

impl<'a> OpenWatch<'a> {
    /// A ref of another runtime is unknown here, and so counts as finished.
    fn new<T>(client: &'a Client, refs: &[ObjectRef<T>]) -> Self {
        let ticket = client
            .session
            .table()
            .watch(refs.iter().map(|result| result.claim.id()));
        Self { client, ticket }
    }

    /// The positions that have finished since the last call, once there are `needed` of them or
    /// the deadline has passed. A task gives up its slot meanwhile.
    fn take(&self, needed: usize, deadline: Option<Instant>, on: Option<Id>) -> Result<Vec<usize>> {
        let Client {
            session, parent, ..
        } = self.client;
        let take = |needed, waker| session.table().take_finished(self.ticket, needed, waker);
        if let Some(finished) = take(needed, None) {
            return Ok(finished);
        }
        let running = session.home().zip(*parent);
        if let Some((home, parent)) = running {
            Arc::clone(home).begin_wait(parent.call, on)?;
        }
        let finished = self.block(needed, deadline);
        if let Some((home, parent)) = running {
            home.end_wait(parent.call);
        }
        Ok(finished)
    }

    fn block(&self, needed: usize, deadline: Option<Instant>) -> Vec<usize> {
        let session = &self.client.session;
        let finished = session.wait(deadline, |waker| {
            session
                .table()
                .take_finished(self.ticket, needed, Some(waker))
        });
        finished
            .or_else(|| session.table().take_finished(self.ticket, 0, None))
            .unwrap_or_default()
    }
}

impl Drop for OpenWatch<'_> {
    fn drop(&mut self) {
        self.client.session.table().unwatch(self.ticket);
    }
}

fn after(limit: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(limit?)
}

impl Client {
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
        let (mut values, mut large) = (Vec::with_capacity(refs.len()), Vec::new());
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

    /// Waits for a result and gives its error, if it has one. Fetches nothing.
    pub fn check<T>(&self, result: &ObjectRef<T>) -> Result<()> {
        self.outcome(result, None).map(drop)
    }

    /// Whether a call has finished, well or badly. Never waits.
    pub fn ready<T>(&self, result: &ObjectRef<T>) -> bool {
        let is_ready = || self.session.table().outcome(result.claim.id()).is_some();
        is_ready() || {
            self.session.uplink.flush();
            self.session.uplink.poll(&*self.session);
            is_ready()
        }
    }

    /// The position and the value of each result, as it finishes.
    pub fn as_completed<'a, T>(
        &'a self,
        refs: &'a [ObjectRef<T>],
    ) -> impl ExactSizeIterator<Item = (usize, Result<T>)> + 'a {
        let (watch, mut finished) = (OpenWatch::new(self, refs), Vec::new().into_iter());
        (0..refs.len()).map(move |_| {
            if finished.len() == 0 {
                finished = watch
                    .take(1, None, None)
                    .unwrap_or_else(|_| watch.block(1, None))
                    .into_iter();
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
        let (watch, count, deadline) = (
            OpenWatch::new(self, refs),
            count.min(refs.len()),
            after(limit),
        );
        // There is no error to return, so past the limit on waiters a task keeps its slot.
        let mut finished = watch
            .take(count, deadline, None)
            .unwrap_or_else(|_| watch.block(count, deadline));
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
        if let Some(outcome) = self.session.table().outcome(id) {
            return outcome;
        }
        let watch = OpenWatch::new(self, std::slice::from_ref(result));
        watch.take(1, after(limit), limit.is_none().then_some(id))?;
        self.session.table().outcome(id).unwrap_or_else(|| {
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
