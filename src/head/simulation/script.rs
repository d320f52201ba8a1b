//! Runs a [`Body`](super::program::Body) as a user's code would run against a client.

use std::collections::VecDeque;
use std::time::Duration;

use super::program::{Callee, Step, mix};
use super::session::{Load, Session, to_payload, to_words};
use super::tally::Event;
use super::world::Env;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{Id, Origin};
use crate::protocol::{Call, FunctionId, Options, Parent, Query, Run, Target, Ticket, ToHead};

pub(super) struct Script {
    pub(super) body: usize,
    /// `None` for a driver, which goes on after an error.
    parent: Option<Parent>,
    /// A method makes its actor's ids, and all else its process's.
    pub(super) actor_ids: Option<Id>,
    inputs: VecDeque<Load>,
    has_entered: bool,
    position: usize,
    refs: Vec<Id>,
    handles: Vec<Origin>,
    getting: Option<Load>,
    entrusting: Option<(Id, Ticket)>,
    busy_until: Duration,
    digest: u64,
}

pub(super) enum Poll {
    Busy(Duration),
    /// Only a message can wake it, but it keeps its slot.
    Blocked,
    Waits(Id),
    /// It has its inputs, and its function is about to run.
    Enters,
    NotRun(Error),
    Ended(Result<u64>),
}

impl Script {
    pub(super) fn of_driver(body: usize) -> Self {
        Self {
            body,
            parent: None,
            actor_ids: None,
            inputs: VecDeque::new(),
            has_entered: true,
            position: 0,
            refs: Vec::new(),
            handles: Vec::new(),
            getting: None,
            entrusting: None,
            busy_until: Duration::ZERO,
            digest: body as u64,
        }
    }

    pub(super) fn of_call(run: Run, actor_ids: Option<Id>) -> Self {
        let mut arguments = to_words(&run.arguments);
        let body = arguments.next().expect("a body's number") as usize;
        Self {
            parent: Some(Parent {
                call: run.id,
                driver: run.driver.unwrap_or(run.id.origin),
            }),
            actor_ids,
            inputs: run
                .inputs
                .into_iter()
                .map(|(id, value)| Load::new(id, value))
                .collect(),
            has_entered: false,
            handles: arguments.map(Origin).collect(),
            ..Self::of_driver(body)
        }
    }

    /// Runs until it cannot go on.
    pub(super) fn poll(&mut self, env: &mut Env<'_>, session: &mut Session) -> Poll {
        while let Some(load) = self.inputs.front_mut() {
            match session.poll(env, load) {
                None => return Poll::Blocked,
                Some(Err(error)) => return Poll::NotRun(error),
                Some(Ok(word)) => self.digest = mix(self.digest, word),
            }
            self.inputs.pop_front();
        }
        if !std::mem::replace(&mut self.has_entered, true) {
            return Poll::Enters;
        }
        let body = &env.bodies[self.body];
        while env.now >= self.busy_until {
            let Some(step) = body.steps.get(self.position) else {
                let failure = body
                    .fails
                    .then(|| Error::new(ErrorKind::Task, "as planned"));
                return Poll::Ended(failure.map_or(Ok(self.digest), Err));
            };
            if let Some(pause) = self.take(env, session, step) {
                return pause;
            }
            self.position += 1;
        }
        Poll::Busy(self.busy_until)
    }

    pub(super) fn drop_refs(&self, env: &mut Env<'_>, session: &mut Session) {
        self.refs.iter().for_each(|&id| session.release(env, id));
    }

    /// Returns what stops it from going past `step`, if anything does.
    fn take(&mut self, env: &mut Env<'_>, session: &mut Session, step: &Step) -> Option<Poll> {
        match *step {
            Step::Call {
                callee,
                body,
                ref inputs,
                options,
            } => {
                self.call(env, session, callee, body, inputs, options);
            }
            Step::Put { word, stored_bytes } => return self.put(env, session, word, stored_bytes),
            Step::Get { result, expected } => return self.get(env, session, result, expected),
            Step::Check(result) => {
                let id = self.refs[result];
                return session.refs[&id].is_none().then_some(Poll::Waits(id));
            }
            Step::Release(result) => session.release(env, self.refs[result]),
            Step::Cancel(result) => session.send(env, ToHead::Cancel(self.refs[result])),
            Step::Compute(time) => self.busy_until = env.now + time,
            Step::Hang => return Some(Poll::Blocked),
        }
        None
    }

    fn put(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        word: u64,
        stored_bytes: Option<u64>,
    ) -> Option<Poll> {
        if self.entrusting.is_none() {
            let id = self.new_refs(session, 1);
            let outcome = Ok(session.publish(env, id, word, stored_bytes));
            session.refs.insert(id, Some(outcome.clone()));
            let parent = self.parent.map(|parent| parent.call);
            session.send(
                env,
                ToHead::Put {
                    id,
                    outcome,
                    parent,
                },
            );
            if self.actor_ids.is_some() && stored_bytes.is_some() {
                env.oracle.entrusted.insert(id);
                self.entrusting = Some((id, session.ask(env, Query::Entrust(id))));
            }
        }
        let (id, ticket) = self.entrusting?;
        match session.answers.remove(&ticket) {
            None => return Some(Poll::Blocked),
            Some(Ok(_)) => env.tally.note(Event::ValueEntrusted),
            Some(Err(_)) => env.oracle.stranded.push(id),
        }
        self.entrusting = None;
        None
    }

    fn get(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        result: usize,
        expected: Option<u64>,
    ) -> Option<Poll> {
        let id = self.refs[result];
        let outcome = match session.refs[&id].clone() {
            None => return Some(Poll::Waits(id)),
            Some(Err(error)) if self.getting.is_none() => Err(error),
            Some(outcome) => {
                let load = self
                    .getting
                    .get_or_insert_with(|| Load::new(id, outcome.unwrap()));
                let Some(loaded) = session.poll(env, load) else {
                    return Some(Poll::Blocked);
                };
                self.getting = None;
                loaded
            }
        };
        match outcome {
            Ok(word) => {
                assert_eq!(
                    Some(word),
                    expected,
                    "{id} is not what a sequential run gives"
                );
                env.tally.note(Event::ValueChecked);
                self.digest = mix(self.digest, word);
                None
            }
            Err(error) => self.parent.map(|_| Poll::Ended(Err(error))),
        }
    }

    fn call(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        callee: Callee,
        body: usize,
        inputs: &[usize],
        options: Options,
    ) {
        let all = self.handles.len();
        let (target, function, handles) = match callee {
            Callee::Task { shape, is_slow } => (Target::Task(shape), is_slow.into(), all),
            Callee::Constructor { checkpoint_every } => {
                (Target::Constructor { checkpoint_every }, 2, all)
            }
            Callee::Method { actor, handles } => (Target::Method(self.handles[actor]), 3, handles),
            Callee::Checkpoint(actor) => (Target::Checkpoint(self.handles[actor]), 0, 0),
            Callee::Kill(actor) => (Target::Kill(self.handles[actor]), 0, 0),
        };
        let mut arguments = vec![body as u64];
        arguments.extend(self.handles[..handles].iter().map(|handle| handle.0));
        let (function, arguments) = (FunctionId(function), to_payload(&arguments));
        let inputs = inputs.iter().map(|&input| self.refs[input]).collect();
        let (id, parent) = (self.new_refs(session, target.results()), self.parent);
        if let Target::Constructor { .. } = target {
            self.handles.push(Origin::of_actor(id));
        }
        let call = Call {
            id,
            target,
            function,
            arguments,
            inputs,
            options,
            parent,
        };
        session.send(env, ToHead::Submit(call));
    }

    fn new_refs(&mut self, session: &mut Session, count: u32) -> Id {
        let next = self.actor_ids.as_mut().unwrap_or(&mut session.next_id);
        let first = *next;
        next.serial += u64::from(count);
        for id in first.parts(count) {
            self.refs.push(id);
            session.refs.insert(id, None);
        }
        first
    }
}
