//! An actor's thread on a simulated worker. Its state is everything that has happened to it, in order.

use super::env::Env;
use super::session::{Load, Session};
use super::tally::Event;
use super::worker::Home;
use crate::error::{Error, Result};
use crate::id::{CallId, Namespace, ObjectId};
use crate::protocol::{Hosting, Run, Save, Saved, Snapshot, WorkerReport};
use crate::worker::core::{Next, StayId, Step};

/// Each call that has run, the constructor first, with a digest of what it read unless it failed.
pub(super) type State = Vec<(CallId, Option<u64>)>;

pub(super) struct Hosted {
    pub(super) stay: StayId,
    pub(super) next_id: ObjectId,
    state: State,
    phase: Phase,
}

enum Phase {
    Restoring(Snapshot, Option<Load>),
    Idle,
    Calling,
    Ended,
}

impl Hosted {
    pub(super) fn new(
        stay: StayId,
        Hosting {
            actor, snapshot, ..
        }: Hosting,
    ) -> Self {
        let serial = snapshot.as_ref().map_or(0, |snapshot| snapshot.next_serial);
        let phase = snapshot.map_or(Phase::Idle, |snapshot| {
            let load = snapshot
                .state
                .clone()
                .map(|state| Load::new(snapshot.id.object(), state));
            Phase::Restoring(snapshot, load)
        });
        Self {
            stay,
            next_id: Namespace::from(actor).object(serial),
            state: State::new(),
            phase,
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended)
    }

    /// Works through the mailbox, up to a call that can start.
    pub(super) fn next_call(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        home: &mut Home,
    ) -> Option<Run> {
        self.restore(env, session);
        while let Phase::Idle = self.phase {
            let next = home.core.next_step(self.stay, env.now);
            home.carry_out(env, session);
            match next? {
                Next::Step(Step::Call(run)) => {
                    self.phase = Phase::Calling;
                    return Some(run);
                }
                Next::Step(Step::Save(save)) => {
                    let saved = self.save(env, session, save);
                    session.send(env, WorkerReport::Saved(save.id, saved.into()));
                }
                Next::End => self.phase = Phase::Ended,
            }
        }
        None
    }

    /// `ran` has the actor's next id and the call's result, unless the function was not entered.
    pub(super) fn call_ended(
        &mut self,
        env: &mut Env<'_>,
        session: &Session,
        call: CallId,
        ran: Option<(ObjectId, &Result<u64>)>,
    ) {
        self.phase = Phase::Idle;
        if let Some((next_id, result)) = ran {
            self.next_id = next_id;
            self.state.push((call, result.as_ref().ok().copied()));
            env.oracle.witness(session.peer, call, self.state.clone());
        }
    }

    fn restore(&mut self, env: &mut Env<'_>, session: &mut Session) {
        let Phase::Restoring(snapshot, load) = &mut self.phase else {
            return;
        };
        let found = match load {
            Some(load) => session.poll(env, load),
            None => {
                let file = env.checkpoints.get(&snapshot.id);
                Some(
                    file.copied()
                        .ok_or_else(|| Error::io("the checkpoint", "no such file")),
                )
            }
        };
        match found {
            None => {}
            Some(Ok(number)) => {
                env.tally.note(Event::SnapshotRestored);
                self.state = env.saved_states[number as usize].clone();
                assert_eq!(
                    snapshot.calls + 1,
                    self.state.len() as u64,
                    "another snapshot's state"
                );
                self.phase = Phase::Idle;
            }
            Some(Err(cause)) => {
                session.send(env, WorkerReport::RestoreFailed(snapshot.id.actor, cause));
                self.phase = Phase::Ended;
            }
        }
    }

    fn save(
        &self,
        env: &mut Env<'_>,
        session: &Session,
        Save { id, must_persist }: Save,
    ) -> Result<Saved> {
        let has_checkpoint_uri = env.plan.head.has_checkpoint_uri;
        if must_persist && !has_checkpoint_uri {
            return Err(Error::config("DISTA_CHECKPOINT_URI is not set"));
        }
        let Some(&(constructor, Some(_))) = self.state.first() else {
            return Err(Error::codec("the actor has not started"));
        };
        let body = &env.bodies[env.oracle.body_of(constructor)];
        if body.is_unsavable {
            return Ok(Saved::Unsupported);
        }
        let number = env.saved_states.len() as u64;
        env.saved_states.push(self.state.clone());
        let calls = self.state.len() as u64 - 1;
        let len = body.stored_bytes.unwrap_or(8);
        let mut checkpoint = Ok(());
        if has_checkpoint_uri {
            if env.rng.u8(..8) > 0 {
                env.tally.note(Event::CheckpointWritten);
                // A host that the head has given up on deletes what it has just written.
                if !env.oracle.has_left(session.peer) {
                    env.checkpoints.insert(id, number);
                }
                return Ok(Saved::State {
                    calls,
                    len,
                    state: None,
                    checkpoint,
                });
            }
            env.tally.note(Event::CheckpointWriteFailed);
            checkpoint = Err(Error::io("cannot write a checkpoint", "the disk is full"));
        }
        env.tally.note(
            body.stored_bytes
                .map_or(Event::SmallSnapshot, |_| Event::LargeSnapshot),
        );
        let state = Some(session.publish(env, id.object(), number, body.stored_bytes));
        Ok(Saved::State {
            calls,
            len,
            state,
            checkpoint,
        })
    }
}
