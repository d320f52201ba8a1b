//! Runs a [`Body`](super::program::Body) as a user's code would run against a client.

use std::time::Duration;

use super::env::{Env, NEVER};
use super::program::{Callee, Step, WaitKind, mix};
use super::session::{Load, Session, to_payload, to_words};
use super::tally::Event;
use super::worker::Home;
use crate::client::table::{Account, Goal, Size};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, ObjectId};
use crate::protocol::{
    Call, FunctionId, Options, Parent, Query, Run, Target, Ticket, ToHead, WorkerReport,
};
use crate::worker::core::Activity;

/// How often a task that runs until it is cancelled looks.
const POLL_INTERVAL: Duration = Duration::from_micros(700);

pub(super) struct Script {
    pub(super) body: usize,
    /// `None` for a driver, which goes on after an error.
    parent: Option<Parent>,
    /// A method makes its actor's ids, and all else its process's.
    pub(super) actor_ids: Option<ObjectId>,
    position: usize,
    refs: Vec<ObjectId>,
    handles: Vec<ActorId>,
    watch: Option<OpenWatch>,
    getting: Option<Load>,
    replicating: Option<(ObjectId, Ticket)>,
    busy_until: Duration,
    digest: u64,
}

struct OpenWatch {
    ticket: Ticket,
    taken: usize,
    is_waiting: bool,
    deadline: Option<Duration>,
}

/// The process in which a script runs.
pub(super) struct Context<'a, 'e> {
    pub(super) env: &'a mut Env<'e>,
    pub(super) session: &'a mut Session,
    pub(super) home: Option<&'a mut Home>,
}

/// Why a script does not go on.
pub(super) enum Stop {
    /// It uses the CPU until then.
    Computes(Duration),
    /// It waits for a message, for a slot, or until then.
    Waits(Duration),
    Blocked(Activity),
    Ended(Result<u64>),
}

impl Stop {
    pub(super) fn due(&self) -> Duration {
        match *self {
            Self::Computes(time) | Self::Waits(time) => time,
            Self::Blocked(_) | Self::Ended(_) => NEVER,
        }
    }
}

impl Script {
    pub(super) fn of_driver(body: usize) -> Self {
        Self {
            body,
            parent: None,
            actor_ids: None,
            position: 0,
            refs: Vec::new(),
            handles: Vec::new(),
            watch: None,
            getting: None,
            replicating: None,
            busy_until: Duration::ZERO,
            digest: body as u64,
        }
    }

    pub(super) fn of_call(run: &Run, inputs: &[u64], actor_ids: Option<ObjectId>) -> Self {
        let mut arguments = to_words(&run.arguments);
        let body = arguments.next().expect("a body's number");
        Self {
            parent: Some(run.as_parent()),
            actor_ids,
            handles: arguments.map(ActorId::from_number).collect(),
            digest: inputs.iter().fold(body, |digest, &word| mix(digest, word)),
            ..Self::of_driver(body as usize)
        }
    }

    /// Runs until it cannot go on.
    pub(super) fn poll(&mut self, context: &mut Context<'_, '_>) -> Stop {
        let body = &context.env.bodies[self.body];
        while context.env.now >= self.busy_until {
            let Some(step) = body.steps.get(self.position) else {
                let failure = body
                    .fails
                    .then(|| Error::new(ErrorKind::Task, "as planned"));
                return Stop::Ended(failure.map_or(Ok(self.digest), Err));
            };
            if let Err(stop) = self.take(context, step) {
                return stop;
            }
            self.position += 1;
        }
        Stop::Computes(self.busy_until)
    }

    pub(super) fn drop_refs(&mut self, context: &mut Context<'_, '_>) {
        self.close_watch(context);
        for &id in &self.refs {
            context.session.release(context.env, id);
        }
    }

    fn take(&mut self, context: &mut Context<'_, '_>, step: &Step) -> Result<(), Stop> {
        match *step {
            Step::Call {
                callee,
                body,
                ref inputs,
                options,
            } => self.call(context, callee, body, inputs, options)?,
            Step::Put { word, stored_bytes } => self.put(context, word, stored_bytes)?,
            Step::Get { result, expected } => self.get(context, self.refs[result], expected)?,
            Step::Wait { ref results, kind } => {
                let ids: Vec<_> = results.iter().map(|&result| self.refs[result]).collect();
                self.wait(context, &ids, kind)?;
            }
            Step::Release(result) => context.session.release(context.env, self.refs[result]),
            Step::Cancel(result) => context
                .session
                .send(context.env, ToHead::Cancel(self.refs[result])),
            Step::Compute(time) => self.busy_until = context.env.now + time,
            Step::Hang(activity) => return Err(Stop::Blocked(activity)),
            Step::RunUntilCancelled => {
                let (home, call) = self
                    .running(&mut context.home)
                    .expect("only a task does this");
                home.core.offer_slot(call, || context.env.now);
                if home.core.lacks_slot(call) {
                    context.env.tally.note(Event::TaskYielded);
                    return Err(Stop::Waits(NEVER));
                }
                home.core
                    .is_cancelled(call)
                    .ok_or(Stop::Computes(context.env.now + POLL_INTERVAL))?;
                return Err(Stop::Ended(Err(Error::cancelled())));
            }
            Step::Lock => {
                let (home, call) = self
                    .running(&mut context.home)
                    .expect("only a task does this");
                (*home.lock.get_or_insert(call) == call)
                    .ok_or(Stop::Blocked(Activity::BlockedOnLock))?;
            }
        }
        Ok(())
    }

    fn running<'h>(&self, home: &'h mut Option<&mut Home>) -> Option<(&'h mut Home, CallId)> {
        Some((home.as_deref_mut()?, self.parent?.call))
    }

    fn wait(
        &mut self,
        context: &mut Context<'_, '_>,
        ids: &[ObjectId],
        kind: WaitKind,
    ) -> Result<(), Stop> {
        // A timed wait begins as a poll does.
        if matches!(kind, WaitKind::Timed(_))
            && let Some((home, call)) = self.running(&mut context.home)
        {
            home.core.want(call, ids.to_vec());
            home.carry_out(context.env, context.session);
        }
        let watch = self.watch.get_or_insert_with(|| OpenWatch {
            ticket: context.session.table.watch(ids.iter().copied()),
            taken: 0,
            is_waiting: false,
            deadline: if let WaitKind::Timed(limit) = kind {
                Some(context.env.now + limit)
            } else {
                None
            },
        });
        let ticket = watch.ticket;
        match kind {
            WaitKind::Count(count) => self.await_goal(context, ids, Goal::Count(count))?,
            WaitKind::Timed(_) => self.await_goal(context, ids, Goal::Count(ids.len()))?,
            WaitKind::AllOrFailure => self.await_goal(context, ids, Goal::AllOrFailure)?,
            WaitKind::OneByOne => {
                while self
                    .watch
                    .as_ref()
                    .is_some_and(|watch| watch.taken < ids.len())
                {
                    self.await_goal(context, ids, Goal::Count(1))?;
                    let finished = context.session.table.take_finished(ticket);
                    self.watch.as_mut().expect("it is open").taken += finished.len();
                }
            }
        }
        self.close_watch(context);
        Ok(())
    }

    /// One wait on the open watch, in the steps that the client takes.
    fn await_goal(
        &mut self,
        context: &mut Context<'_, '_>,
        ids: &[ObjectId],
        goal: Goal,
    ) -> Result<(), Stop> {
        let Context { env, session, home } = context;
        let mut running = self.running(home);
        let watch = self.watch.as_mut().expect("it is open");
        if !session.table.has_met(watch.ticket, goal) {
            if !watch.is_waiting
                && let Some((home, call)) = &mut running
            {
                let wait = session.table.describe_wait(
                    watch.ticket,
                    ids.iter().copied(),
                    goal,
                    watch.deadline.is_some(),
                );
                if let Err(error) = home.core.begin_wait(*call, wait, env.now) {
                    env.oracle.gives_cause(*call, error.kind());
                    return Err(Stop::Ended(Err(error)));
                }
                session.table.begin_wait(watch.ticket, goal, *call);
                home.carry_out(env, session);
            }
            watch.is_waiting = true;
            let deadline = watch.deadline.unwrap_or(NEVER);
            (env.now >= deadline).ok_or(Stop::Waits(deadline))?;
            session.table.stop_waiting(watch.ticket);
        }
        if let Some((home, call)) = running {
            home.carry_out(env, session);
            (!home.core.lacks_slot(call)).ok_or(Stop::Waits(NEVER))?;
        }
        watch.is_waiting = false;
        Ok(())
    }

    fn close_watch(&mut self, context: &mut Context<'_, '_>) {
        if let Some(OpenWatch { ticket, .. }) = self.watch.take()
            && context.session.table.unwatch(ticket)
            && let Some(parent) = self.parent
        {
            context
                .session
                .send(context.env, WorkerReport::Unwatched(parent.call, ticket));
        }
    }

    fn put(
        &mut self,
        context: &mut Context<'_, '_>,
        word: u64,
        stored_bytes: Option<u64>,
    ) -> Result<(), Stop> {
        let Context { env, session, .. } = context;
        if self.replicating.is_none() {
            let id = self.new_refs(session, 1);
            let outcome = Ok(session.publish(env, id, word, stored_bytes));
            session.table.insert_settled(id, outcome.clone());
            session.send(
                env,
                ToHead::Put {
                    id,
                    outcome,
                    parent: self.parent.map(|parent| parent.call),
                },
            );
            if self.actor_ids.is_some() && stored_bytes.is_some() {
                env.oracle.must_outlive_its_host(id);
                self.replicating = Some((id, session.ask(env, Query::Replicate(id))));
            }
        }
        if let Some((id, ticket)) = self.replicating {
            match session
                .table
                .take_answer(ticket, None)
                .ok_or(Stop::Blocked(Activity::Working))?
            {
                Ok(_) => env.tally.note(Event::ValueReplicated),
                Err(_) => env.oracle.stays_with_its_host(id),
            }
            self.replicating = None;
        }
        Ok(())
    }

    fn get(
        &mut self,
        context: &mut Context<'_, '_>,
        id: ObjectId,
        expected: Option<u64>,
    ) -> Result<(), Stop> {
        if self.getting.is_none() {
            self.wait(context, &[id], WaitKind::Count(1))?;
            match context.session.table.outcome(id).expect("it was awaited") {
                Ok(value) => self.getting = Some(Load::new(id, value)),
                Err(error) => return self.fail(error),
            }
        }
        let load = self.getting.as_mut().expect("set above");
        let loaded = context
            .session
            .poll(context.env, load)
            .ok_or(Stop::Blocked(Activity::Working))?;
        self.getting = None;
        match loaded {
            Ok(word) => {
                assert_eq!(
                    Some(word),
                    expected,
                    "{id:?} is not what a sequential run gives"
                );
                context.env.tally.note(Event::ValueChecked);
                self.digest = mix(self.digest, word);
                Ok(())
            }
            Err(error) => {
                if let Some(parent) = self.parent.filter(|_| error.kind() == ErrorKind::Io) {
                    context.env.oracle.gives_cause(parent.call, ErrorKind::Io);
                }
                self.fail(error)
            }
        }
    }

    fn fail(&self, error: Error) -> Result<(), Stop> {
        self.parent.is_none().ok_or(Stop::Ended(Err(error)))
    }

    fn call(
        &mut self,
        context: &mut Context<'_, '_>,
        callee: Callee,
        body: usize,
        inputs: &[usize],
        options: Options,
    ) -> Result<(), Stop> {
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
        let id = CallId::of_first_result(self.actor_ids.unwrap_or(context.session.next_id));
        self.insert(context, id, target)?;
        let Context { env, session, .. } = context;
        let mut arguments = vec![body as u64];
        arguments.extend(self.handles[..handles].iter().map(|handle| handle.number()));
        let call = Call {
            id,
            target,
            function: FunctionId(function),
            arguments: to_payload(&arguments),
            inputs: inputs.iter().map(|&input| self.refs[input]).collect(),
            options,
            parent: self.parent,
        };
        self.new_refs(session, target.results());
        if let Target::Constructor { .. } = target {
            self.handles.push(ActorId::made_by(id));
        }
        session.send(env, ToHead::Submit(call));
        Ok(())
    }

    /// Records a call in the table, once its account has room.
    fn insert(
        &mut self,
        context: &mut Context<'_, '_>,
        id: CallId,
        target: Target,
    ) -> Result<(), Stop> {
        let mut charge =
            Account::for_call(id, target, self.parent).map(|account| (account, Size::default()));
        loop {
            if self.watch.is_some() {
                match self.await_goal(context, &[], Goal::Room) {
                    // A task that cannot wait goes on.
                    Err(Stop::Ended(_)) => charge = None,
                    waited => waited?,
                }
                self.close_watch(context);
            }
            let Err(ticket) = context
                .session
                .table
                .try_insert(id, target.results(), charge)
            else {
                return Ok(());
            };
            context.env.tally.note(
                self.parent
                    .map_or(Event::DriverAtItsQuota, |_| Event::CallAtItsQuota),
            );
            self.watch = Some(OpenWatch {
                ticket,
                taken: 0,
                is_waiting: false,
                deadline: None,
            });
        }
    }

    fn new_refs(&mut self, session: &mut Session, count: u32) -> ObjectId {
        let next = self.actor_ids.as_mut().unwrap_or(&mut session.next_id);
        let first = *next;
        next.serial += u64::from(count);
        self.refs
            .extend(CallId::of_first_result(first).results(count));
        first
    }
}
