//! Hosting an actor, on a thread of its own, so that its type need not be `Send`.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::calls::Seat;
use super::execute::{Inputs, Outcome, Runnable};
use super::pool::spawn_roomy;
use super::{Worker, heap, panics};
use crate::checkpoint::{Checkpoints, Label};
use crate::client::IdSource;
use crate::codec::{Encoded, Sink};
use crate::error::{Error, Result};
use crate::id::{Id, Origin};
use crate::net::uplink::Waker;
use crate::protocol::{Hosting, Run, Saved, Snapshot, WorkerReport};
use crate::registry::{Function, Persistence};
use crate::util::{lock, warn};

const IDLE: Duration = Duration::from_secs(1);
/// Shorter than for tasks: an actor's queue cannot be shared, so others may be idle and waiting.
const WRITE_INTERVAL: Duration = Duration::from_micros(500);

pub(super) enum Step {
    Call(Run),
    Save { id: Id, must_persist: bool },
    End,
}

#[derive(Default)]
pub(super) struct Mailbox(Mutex<Mail>);

#[derive(Default)]
struct Mail {
    steps: VecDeque<Step>,
    /// The actor's thread, while it has no step.
    sleeper: Option<Waker>,
}

impl Mailbox {
    fn take(&self, waker: Option<&Waker>) -> Option<Step> {
        let Mail { steps, sleeper } = &mut *lock(&self.0);
        steps.pop_front().or_else(|| {
            *sleeper = waker.cloned();
            None
        })
    }

    fn has_ended(&self) -> bool {
        matches!(lock(&self.0).steps.front(), Some(Step::End))
    }

    /// Whether `call`, which has just been taken, is among the `abandoned`.
    fn claim_abandoned(&self, call: Id, abandoned: &mut FxHashSet<Id>) -> bool {
        let is_abandoned = abandoned.remove(&call);
        // The others had ended when the order came, and would stay for the actor's whole life.
        if lock(&self.0).steps.is_empty() {
            abandoned.clear();
        }
        is_abandoned
    }
}

/// An actor, as its thread knows it.
struct Actor<'a> {
    worker: &'a Worker,
    mailbox: &'a Mailbox,
    ids: Arc<IdSource>,
    type_name: &'static str,
    persistence: Option<Persistence>,
    /// `None` until the constructor has run.
    state: Option<Box<dyn Any>>,
    /// How many methods have run.
    calls: u64,
}

fn no_uri() -> Error {
    Error::config("DISTA_CHECKPOINT_URI is not set; give the workers a directory or an s3:// URI")
}

impl Worker {
    pub(super) fn host(self: Arc<Self>, hosting: Hosting) {
        let (mailbox, worker, origin) =
            (Arc::<Mailbox>::default(), Arc::clone(&self), hosting.actor);
        *lock(&self.mailbox) = Some(Arc::clone(&mailbox));
        self.set_hosting(true);
        if let Err(cause) = spawn_roomy("actor", move || Actor::live(&worker, &mailbox, hosting)) {
            self.session
                .uplink
                .send(WorkerReport::RestoreFailed(origin, cause.into()));
        }
    }

    #[inline]
    pub(super) fn post(&self, step: Step) {
        // An ending worker has let its actor go, and may still hear from the head.
        if let Some(mailbox) = lock(&self.mailbox).as_ref() {
            self.deliver(mailbox, step);
        }
    }

    #[inline]
    fn deliver(&self, mailbox: &Mailbox, step: Step) {
        let Mail { steps, sleeper } = &mut *lock(&mailbox.0);
        if let Step::End = step {
            steps.clear();
        }
        steps.push_back(step);
        if let Some(sleeper) = sleeper.take() {
            self.session.uplink.wake(&sleeper);
        }
    }

    /// The actor, if there is one, starts nothing more and deletes a checkpoint that it is writing.
    pub(super) fn end_actor(&self) {
        if let Some(mailbox) = lock(&self.mailbox).take() {
            self.deliver(&mailbox, Step::End);
        }
    }

    pub(super) fn unhost(&self) {
        self.end_actor();
        self.evict_actor_call();
        self.set_hosting(false);
    }

    pub(super) fn delete_checkpoint(self: Arc<Self>, actor: Origin, serial: u64) {
        let errand = self.life.errand();
        Arc::clone(&self).session.chores.run(move || {
            self.delete_now(actor, serial);
            self.session
                .uplink
                .send(WorkerReport::CheckpointDeleted { actor, serial });
            drop(errand);
        });
    }

    fn delete_now(&self, actor: Origin, serial: u64) {
        if let Some(Err(error)) = self
            .checkpoints
            .as_ref()
            .map(|place| place.delete(actor.0, serial))
        {
            warn(format_args!("dista worker: {error}"));
        }
    }
}

impl<'a> Actor<'a> {
    fn live(
        worker: &'a Worker,
        mailbox: &'a Mailbox,
        Hosting {
            actor: origin,
            constructor,
            snapshot,
        }: Hosting,
    ) {
        let constructor = Function::with_id(constructor);
        let mut actor = Self {
            worker,
            mailbox,
            ids: IdSource::new(
                origin,
                snapshot.as_ref().map_or(0, |snapshot| snapshot.next_serial),
            ),
            type_name: constructor
                .name
                .rsplit_once("::")
                .map_or("", |(type_name, _)| type_name),
            persistence: (constructor.persistence)(),
            state: None,
            calls: 0,
        };
        if let Some(Err(cause)) = snapshot.map(|snapshot| actor.restore(snapshot)) {
            return worker
                .session
                .uplink
                .send(WorkerReport::RestoreFailed(origin, cause));
        }
        loop {
            match actor.next_step() {
                Step::Call(run) => actor.call(run),
                Step::Save { id, must_persist } => {
                    let saved = actor.save(id, must_persist);
                    worker
                        .session
                        .uplink
                        .send(WorkerReport::Saved(id, saved.into()));
                }
                Step::End => break,
            }
        }
        panics::discard(actor.state);
    }

    fn next_step(&self) -> Step {
        let (session, take) = (&self.worker.session, |waker: &Waker| {
            self.mailbox.take(Some(waker))
        });
        let step = self
            .mailbox
            .take(None)
            .or_else(|| session.wait(Some(Instant::now() + IDLE), take));
        step.unwrap_or_else(|| {
            heap::give_back();
            session.wait_forever(take)
        })
    }

    fn call(&mut self, run: Run) {
        let (worker, id, start) = (self.worker, run.id, Instant::now());
        let is_method = self.state.is_some();
        let mut pool = worker.pool.state();
        if !pool.abandoned.is_empty() && self.mailbox.claim_abandoned(id, &mut pool.abandoned) {
            drop(pool);
            let skipped = Outcome::NotRun(Error::cancelled());
            return worker.report(id, skipped, start..start, 0, WRITE_INTERVAL);
        }
        worker.begin_call(&mut pool, &run, Seat::Actor);
        drop(pool);

        let outcome = worker.execute(
            Runnable {
                run,
                inputs: Inputs::AtHand,
            },
            &self.ids,
            &mut self.state,
        );
        let end = Instant::now();
        self.calls += u64::from(is_method && matches!(outcome, Outcome::Ran(_)));
        let mut pool = worker.pool.state();
        worker.end_call(&mut pool, id);
        pool.durations.record((end - start).as_nanos() as u64);
        drop(pool);
        worker.report(id, outcome, start..end, 0, WRITE_INTERVAL);
    }

    fn label(&self, snapshot: Id) -> Label<'static> {
        Label {
            actor: self.ids.origin().0,
            serial: snapshot.serial,
            type_name: self.type_name,
            calls: self.calls,
        }
    }

    fn restore(
        &mut self,
        Snapshot {
            id, calls, state, ..
        }: Snapshot,
    ) -> Result<()> {
        self.worker.setup.wait().clone()?;
        self.calls = calls;
        let bytes = match state {
            Some(state) => self.worker.session.load_one(id, state)?,
            None => Encoded::Inline(self.checkpoints()?.read(&self.label(id))?[..].into()),
        };
        let restore = self.persistence.expect("it was saved").restore;
        self.state = Some(panics::catch(|| restore(bytes.source()))?);
        Ok(())
    }

    fn checkpoints(&self) -> Result<&Checkpoints> {
        self.worker.checkpoints.as_ref().ok_or_else(no_uri)
    }

    /// Saves to the checkpoint URI, or else hands the state to the head to keep.
    fn save(&self, id: Id, must_persist: bool) -> Result<Saved> {
        if must_persist {
            self.checkpoints()?;
        }
        let Some(Persistence { save, .. }) = self.persistence else {
            return Ok(Saved::Unsupported);
        };
        let state = self
            .state
            .as_deref()
            .ok_or_else(|| Error::codec("the actor has not started"))?;
        let encoded = panics::catch(|| save(state))?;
        let checkpoint = self
            .worker
            .checkpoints
            .as_ref()
            .map(|place| self.write(place, id, &encoded));
        let exchange = &self.worker.session.exchange;
        let state = match checkpoint {
            Some(Ok(())) => None,
            _ => Some(exchange.publish(id, exchange.prepare(&encoded)?)),
        };
        Ok(Saved::State {
            calls: self.calls,
            len: encoded.len() as u64,
            state,
            checkpoint: checkpoint.unwrap_or(Ok(())),
        })
    }

    fn write(&self, place: &Checkpoints, id: Id, state: &Sink<'_>) -> Result<()> {
        let (_errand, mut bytes) = (self.worker.life.errand(), Vec::with_capacity(state.len()));
        // The head's order to delete the file may have come and gone, here or on another worker.
        let check_wanted = || {
            if self.mailbox.has_ended() || self.worker.session.uplink.has_ended() {
                self.worker.delete_now(self.ids.origin(), id.serial);
                return Err(Error::cancelled());
            }
            Ok(())
        };
        check_wanted()?;
        state.append_to(&mut bytes);
        let written = place.write(&self.label(id), &bytes);
        check_wanted().and(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abandoned_calls_are_forgotten_once_none_can_be_in_the_mailbox() {
        let id = |serial| Id {
            origin: Origin(1),
            serial,
        };
        let (mailbox, mut abandoned) = (Mailbox::default(), FxHashSet::from_iter([0, 2].map(id)));
        lock(&mailbox.0).steps.push_back(Step::Save {
            id: id(9),
            must_persist: false,
        });
        assert!(!mailbox.claim_abandoned(id(1), &mut abandoned));
        mailbox.take(None);
        assert!(mailbox.claim_abandoned(id(2), &mut abandoned));
        assert!(abandoned.is_empty());
    }
}
