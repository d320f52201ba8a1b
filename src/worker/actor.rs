//! Hosting an actor, on a thread of its own, so that its type need not be `Send`.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use super::core::{Next, StayId, Step};
use super::execute::{Place, Task};
use super::pool::{IDLE, spawn_for_user_code};
use super::{Worker, panics};
use crate::checkpoint::{Checkpoints, Label};
use crate::client::IdSource;
use crate::codec::{Encoded, Sink};
use crate::error::{Error, Result};
use crate::heap;
use crate::id::SnapshotId;
use crate::net::uplink::Waker;
use crate::protocol::{Hosting, Run, Save, Saved, Snapshot, WorkerReport};
use crate::registry::{Function, Persistence};
use crate::util::warn;

/// An actor, as its thread knows it.
struct Actor<'a> {
    worker: &'a Arc<Worker>,
    stay: StayId,
    ids: Arc<IdSource>,
    type_name: &'static str,
    persistence: Option<Persistence>,
    /// `None` until the constructor has run.
    state: Option<Box<dyn Any>>,
    /// How many methods have run.
    calls: u64,
}

impl Worker {
    pub(super) fn host(self: &Arc<Self>, stay: StayId, hosting: Hosting) {
        let worker = Arc::clone(self);
        let actor = hosting.actor;
        if let Err(cause) =
            spawn_for_user_code("actor", move || Actor::live(&worker, stay, hosting))
        {
            self.session
                .uplink
                .send(WorkerReport::RestoreFailed(actor, cause.into()));
        }
    }

    pub(super) fn delete_checkpoint(self: &Arc<Self>, checkpoint: SnapshotId) {
        let worker = Arc::clone(self);
        let exit_delay = self.life.delay_exit();
        self.session.background.run(move || {
            worker.delete_now(checkpoint);
            worker
                .session
                .uplink
                .send(WorkerReport::CheckpointDeleted(checkpoint));
            drop(exit_delay);
        });
    }

    fn delete_now(&self, SnapshotId { actor, serial }: SnapshotId) {
        if let Some(place) = &self.checkpoints
            && let Err(error) = place.delete(actor.number(), serial)
        {
            warn(format_args!("dista worker: {error}"));
        }
    }
}

impl<'a> Actor<'a> {
    fn live(worker: &'a Arc<Worker>, stay: StayId, hosting: Hosting) {
        let constructor = Function::with_id(hosting.constructor);
        let next_serial = hosting
            .snapshot
            .as_ref()
            .map_or(0, |snapshot| snapshot.next_serial);
        let mut actor = Self {
            worker,
            stay,
            ids: IdSource::new(hosting.actor.into(), next_serial),
            type_name: constructor
                .name
                .rsplit_once("::")
                .map_or("", |(type_name, _)| type_name),
            persistence: (constructor.persistence)(),
            state: None,
            calls: 0,
        };
        if let Some(snapshot) = hosting.snapshot
            && let Err(cause) = actor.restore(snapshot)
        {
            return worker
                .session
                .uplink
                .send(WorkerReport::RestoreFailed(hosting.actor, cause));
        }
        // A worker that exits lets the state be dropped first, but does not wait for a method.
        let mut exit_delay = worker.life.delay_exit();
        while let Next::Step(step) = actor.await_step() {
            match step {
                Step::Call(run) => {
                    drop(exit_delay);
                    actor.call(run);
                    exit_delay = worker.life.delay_exit();
                }
                Step::Save(save) => worker
                    .session
                    .uplink
                    .send(WorkerReport::Saved(save.id, actor.save(save).into())),
            }
        }
        panics::discard(actor.state);
    }

    fn await_step(&self) -> Next {
        let session = &self.worker.session;
        let take = |waker: &Waker| self.take_step(Some(waker));
        let next = self
            .take_step(None)
            .or_else(|| session.wait(Some(Instant::now() + IDLE), take));
        next.unwrap_or_else(|| {
            heap::give_back();
            session.wait_forever(take)
        })
    }

    /// If there is no step, this leaves `waker`.
    #[inline]
    fn take_step(&self, waker: Option<&Waker>) -> Option<Next> {
        let mut state = self.worker.state();
        let next = state.core.next_step(self.stay, self.worker.clock.now());
        if let Some(waker) = waker.filter(|_| next.is_none()) {
            state.sleeping_actor = Some((self.stay, waker.clone()));
        }
        self.worker.carry_out(&mut state);
        next
    }

    fn call(&mut self, run: Run) {
        let is_method = self.state.is_some();
        let has_run = self.worker.run(
            Task { run, fetched: None },
            Place::Actor(&self.ids, &mut self.state),
            self.worker.clock.now(),
        );
        self.calls += u64::from(is_method && has_run);
    }

    fn label(&self, snapshot: SnapshotId) -> Label<'static> {
        Label {
            actor: snapshot.actor.number(),
            serial: snapshot.serial,
            type_name: self.type_name,
            calls: self.calls,
        }
    }

    fn restore(&mut self, snapshot: Snapshot) -> Result<()> {
        self.calls = snapshot.calls;
        let bytes = match snapshot.state {
            Some(state) => self.worker.session.load_one(snapshot.id.object(), state)?,
            None => Encoded::Inline(self.checkpoints()?.read(&self.label(snapshot.id))?[..].into()),
        };
        let restore = self.persistence.expect("it was saved").restore;
        self.state = Some(panics::catch(|| restore(bytes.source()))?);
        Ok(())
    }

    fn checkpoints(&self) -> Result<&Checkpoints> {
        self.worker.checkpoints.as_ref().ok_or_else(|| {
            Error::config(
                "DISTA_CHECKPOINT_URI is not set; give the workers a directory or an s3:// URI",
            )
        })
    }

    /// Saves to the checkpoint URI, or else hands the state to the head to keep.
    fn save(&self, Save { id, must_persist }: Save) -> Result<Saved> {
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
            _ => Some(exchange.publish(id.object(), exchange.prepare(&encoded)?)),
        };
        Ok(Saved::State {
            calls: self.calls,
            len: encoded.len() as u64,
            state,
            checkpoint: checkpoint.unwrap_or(Ok(())),
        })
    }

    fn write(&self, place: &Checkpoints, id: SnapshotId, state: &Sink<'_>) -> Result<()> {
        let _exit_delay = self.worker.life.delay_exit();
        // The head's order to delete the file may have come and gone, here or on another worker.
        let check_wanted = || {
            let has_ended = self.worker.state().core.has_ended(self.stay);
            if has_ended || self.worker.session.uplink.has_ended() {
                self.worker.delete_now(id);
                return Err(Error::cancelled());
            }
            Ok(())
        };
        check_wanted()?;
        let mut bytes = Vec::with_capacity(state.len());
        state.append_to(&mut bytes);
        let written = place.write(&self.label(id), &bytes);
        check_wanted().and(written)
    }
}
