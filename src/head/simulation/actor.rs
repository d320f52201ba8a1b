//! An actor on a simulated worker. Its state is everything that has happened to it, in order.

use std::collections::VecDeque;

use super::script::Script;
use super::session::{Load, Session};
use super::tally::Event;
use super::worker::Running;
use super::world::Env;
use crate::error::{Error, Result};

use crate::id::{Id, Origin};
use crate::protocol::{Done, Ending, Hosting, Saved, Snapshot, WorkerOrder, WorkerReport};

/// Each call that has run, the constructor first, with a digest of what it read unless it failed.
pub(super) type State = Vec<(Id, Option<u64>)>;

pub(super) struct Hosted {
    next_id: Id,
    pub(super) mailbox: VecDeque<WorkerOrder>,
    pub(super) abandoned: Vec<Id>,
    state: State,
    activity: Activity,
}

enum Activity {
    Restoring(Snapshot, Option<Load>),
    Idle,
    Calling,
    Broken,
}

impl Hosted {
    pub(super) fn new(
        Hosting {
            actor, snapshot, ..
        }: Hosting,
    ) -> Self {
        let serial = snapshot.as_ref().map_or(0, |snapshot| snapshot.next_serial);
        let activity = snapshot.map_or(Activity::Idle, |snapshot| {
            let load = snapshot
                .state
                .clone()
                .map(|state| Load::new(snapshot.id, state));
            Activity::Restoring(snapshot, load)
        });
        let (mailbox, abandoned, state) = Default::default();
        Self {
            next_id: Id {
                origin: actor,
                serial,
            },
            mailbox,
            abandoned,
            state,
            activity,
        }
    }

    pub(super) fn origin(&self) -> Origin {
        self.next_id.origin
    }

    /// Works through the mailbox, up to a call that can start.
    pub(super) fn next_call(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
    ) -> Option<Running> {
        self.restore(env, session);
        while let Activity::Idle = self.activity {
            match self.mailbox.pop_front()? {
                WorkerOrder::Run(run) if self.abandoned.contains(&run.id) => {
                    let (ending, timing) = (Ending::NotRun(Error::cancelled()), Default::default());
                    session.send(
                        env,
                        WorkerReport::Done(Done {
                            id: run.id,
                            ending,
                            timing,
                        }),
                    );
                }
                WorkerOrder::Run(run) => {
                    self.activity = Activity::Calling;
                    return Some(Running::new(run, Some(self.next_id), env.now));
                }
                WorkerOrder::Save { id, must_persist } => {
                    let saved = self.save(env, session, id, must_persist);
                    session.send(env, WorkerReport::Saved(id, saved.into()));
                }
                order => unreachable!("{order:?} is not for an actor"),
            }
        }
        None
    }

    /// `result` is `None` if the function was not entered.
    pub(super) fn call_ended(
        &mut self,
        env: &mut Env<'_>,
        session: &Session,
        call: Id,
        script: &Script,
        result: Option<&Result<u64>>,
    ) {
        (self.activity, self.next_id) = (Activity::Idle, script.actor_ids.expect("a method"));
        if let Some(result) = result {
            self.state.push((call, result.as_ref().ok().copied()));
            env.oracle.witness(session.origin, call, self.state.clone());
        }
    }

    fn restore(&mut self, env: &mut Env<'_>, session: &mut Session) {
        let origin = self.origin();
        let Activity::Restoring(snapshot, load) = &mut self.activity else {
            return;
        };
        let found = match load {
            Some(load) => session.poll(env, load),
            None => {
                let file = env.checkpoints.get(&(origin, snapshot.id.serial));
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
                self.activity = Activity::Idle;
            }
            Some(Err(cause)) => {
                self.activity = Activity::Broken;
                session.send(env, WorkerReport::RestoreFailed(origin, cause));
            }
        }
    }

    fn save(
        &self,
        env: &mut Env<'_>,
        session: &Session,
        id: Id,
        must_persist: bool,
    ) -> Result<Saved> {
        if must_persist && !env.plan.has_checkpoint_uri {
            return Err(Error::config("DISTA_CHECKPOINT_URI is not set"));
        }
        let Some(&(constructor, Some(_))) = self.state.first() else {
            return Err(Error::codec("the actor has not started"));
        };
        let body = &env.bodies[env.oracle.body_of(constructor)];
        if body.is_unsavable {
            return Ok(Saved::Unsupported);
        }
        let (number, calls) = (env.saved_states.len() as u64, self.state.len() as u64 - 1);
        env.saved_states.push(self.state.clone());
        let len = body.stored_bytes.unwrap_or(8);
        let mut checkpoint = Ok(());
        if env.plan.has_checkpoint_uri {
            if env.rng.u8(..8) > 0 {
                env.tally.note(Event::CheckpointWritten);
                // A host that the head has given up on deletes what it has just written.
                if !env.oracle.has_left(session.origin) {
                    env.checkpoints.insert((self.origin(), id.serial), number);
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
        let state = Some(session.publish(env, id, number, body.stored_bytes));
        Ok(Saved::State {
            calls,
            len,
            state,
            checkpoint,
        })
    }
}
