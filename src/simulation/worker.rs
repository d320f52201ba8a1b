//! The real worker core, with a script in place of each thread.

use std::time::Duration;

use super::actor::Hosted;
use super::env::{Env, NEVER};
use super::program::mix;
use super::script::{Context, Script, Stop};
use super::session::{Loads, Session};
use super::tally::Event;
use super::world::Exit;
use crate::client::table::Sleeper;
use crate::error::{Error, ErrorKind, Result};
use crate::id::{CallId, ObjectId};
use crate::protocol::{
    Dismissal, Done, Ending, NotRun, Run, RunKind, Shape, Timing, WaitEnd, WorkerOrder,
    WorkerReport,
};
use crate::worker::core::{self, Activity, Core, Instruction, StayId};

pub(super) struct Worker {
    home: Home,
    slots: usize,
    /// When its setup ends, and how.
    setup: Option<(Duration, Setup)>,
    is_unfit: bool,
    threads: Vec<Thread>,
}

#[derive(Clone, Copy)]
pub(super) enum Setup {
    Passes,
    Fails,
    Crashes,
}

/// What a script can reach of its worker.
pub(super) struct Home {
    pub(super) core: Core<Vec<u64>>,
    /// The task that holds the process's one static lock.
    pub(super) lock: Option<CallId>,
    fetches: Vec<(CallId, Loads)>,
    actors: Vec<Hosted>,
    /// The tasks that the rules allow to run beside those in the slots.
    exempt: Vec<CallId>,
    has_stuck_thread: bool,
    exit: Option<Exit>,
    /// Something has happened that may let a script go on.
    has_news: bool,
}

struct Thread {
    run: Run,
    /// For a method: its actor, and the id that the actor makes next.
    actor: Option<(StayId, ObjectId)>,
    started: Duration,
    progress: Progress,
    stop: Stop,
}

enum Progress {
    Loading(Loads),
    Running(Box<Script>),
}

impl Home {
    /// Follows the core's instructions.
    pub(super) fn carry_out(&mut self, env: &mut Env<'_>, session: &mut Session) {
        for sleeper in session.table.take_woken() {
            let Sleeper::Call(call, end) = sleeper else {
                unreachable!("no thread sleeps")
            };
            self.core.end_wait(call, end, env.now);
            self.exempt.extend((end == WaitEnd::Early).then_some(call));
        }
        while let Some(instruction) = self.core.next_instruction().filter(|_| self.exit.is_none()) {
            self.has_news = true;
            match instruction {
                Instruction::Report(report) => {
                    if let WorkerReport::Blocked(call) | WorkerReport::Stuck(call) = report {
                        self.exempt.push(call);
                    }
                    self.has_stuck_thread |= matches!(report, WorkerReport::Stuck(_));
                    session.send(env, report);
                }
                Instruction::Fetch(task, inputs) => self.fetches.push((task, Loads::new(inputs))),
                Instruction::Resume(_) => {}
                Instruction::Host(stay, hosting) => self.actors.push(Hosted::new(stay, *hosting)),
                Instruction::DeleteCheckpoint(checkpoint) => {
                    env.checkpoints.remove(&checkpoint);
                    session.send(env, WorkerReport::CheckpointDeleted(checkpoint));
                }
                Instruction::Exit(exit) => self.exit = Some(self.leave(env, session, exit)),
            }
        }
    }

    fn leave(&self, env: &mut Env<'_>, session: &mut Session, exit: core::Exit) -> Exit {
        match exit {
            core::Exit::Dismissed(Dismissal::Restart) if !self.core.is_draining() => {
                return Exit::Restarted;
            }
            core::Exit::Dismissed(_) => env
                .tally
                .add(Event::DrainCompleted, self.core.is_draining().into()),
            core::Exit::Overrun => {
                env.tally.note(Event::DrainOverrun);
                session.send(env, WorkerReport::Overrun);
            }
        }
        Exit::Dismissed
    }
}

impl Worker {
    pub(super) fn new(slots: usize, limits: core::Limits, setup: (Duration, Setup)) -> Self {
        let home = Home {
            core: Core::new(slots, limits),
            lock: None,
            fetches: Vec::new(),
            actors: Vec::new(),
            exempt: Vec::new(),
            has_stuck_thread: false,
            exit: None,
            has_news: false,
        };
        Self {
            home,
            slots,
            setup: Some(setup),
            is_unfit: false,
            threads: Vec::new(),
        }
    }

    pub(super) fn is_hosting(&self) -> bool {
        self.home.core.is_hosting()
    }

    fn is_unburdened(&self) -> bool {
        !self.home.core.is_draining() && !self.home.has_stuck_thread && !self.is_hosting()
    }

    /// Whether tasks can count on it.
    pub(super) fn is_fit(&self) -> bool {
        self.is_unburdened() && !self.is_unfit
    }

    pub(super) fn is_idle(&self) -> bool {
        self.is_unburdened() && self.threads.is_empty() && self.home.core.unfinished() == 0
    }

    /// SIGTERM, with `limit` left to drain.
    pub(super) fn terminate(&mut self, now: Duration, limit: Duration) {
        self.home.core.begin_drain_until(now + limit);
    }

    pub(super) fn obey(&mut self, env: &mut Env<'_>, session: &Session, order: WorkerOrder) {
        if let WorkerOrder::Run(Run {
            kind: RunKind::Task(_),
            ..
        })
        | WorkerOrder::Host(_) = order
        {
            assert!(
                self.setup.is_none() && !self.is_unfit,
                "work came before the setup had passed"
            );
            assert!(!self.is_hosting(), "an actor's host was given other work");
        }
        env.tally.add(
            Event::DrainOnRequest,
            matches!(order, WorkerOrder::Drain).into(),
        );
        env.tally.add(
            Event::InputsInSeveralFrames,
            matches!(order, WorkerOrder::Inputs(_)).into(),
        );
        self.home
            .core
            .obey(order, env.now, |id| session.at_hand(env, id).is_some());
    }

    /// A wait may have ended, and the core must hear of that before any later order.
    pub(super) fn note_results(&mut self, env: &mut Env<'_>, session: &mut Session) {
        self.home.carry_out(env, session);
    }

    /// Does all that can be done now. Returns when there is more, if no message comes first.
    pub(super) fn work(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
    ) -> Result<Duration, Exit> {
        self.finish_setup(env, session)?;
        loop {
            self.home.has_news = false;
            self.fetch(env, session);
            self.start_threads(env, session);
            self.run_threads(env, session)?;
            let observe = |task| match self.threads.iter().find(|thread| thread.run.id == task) {
                Some(Thread {
                    stop: Stop::Blocked(activity),
                    ..
                }) => *activity,
                _ => Activity::Working,
            };
            let tick_due = self.home.core.tick(env.now, observe).unwrap_or(NEVER);
            self.home.carry_out(env, session);
            self.home.exit.map_or(Ok(()), Err)?;
            if !self.home.has_news {
                self.check_slots(env);
                let setup_due = self.setup.map_or(NEVER, |(due, _)| due);
                return Ok(self
                    .threads
                    .iter()
                    .map(|thread| thread.stop.due())
                    .fold(tick_due.min(setup_due), Ord::min));
            }
        }
    }

    fn finish_setup(&mut self, env: &mut Env<'_>, session: &mut Session) -> Result<(), Exit> {
        let outcome = match self.setup.take_if(|(due, _)| *due <= env.now) {
            None => return Ok(()),
            Some((_, Setup::Crashes)) => return Err(Exit::Crashed),
            Some((_, Setup::Fails)) => Err(Error::new(ErrorKind::Task, "setup failed")),
            Some((_, Setup::Passes)) => Ok(()),
        };
        self.is_unfit = outcome.is_err();
        session.send(env, WorkerReport::SetUp(outcome));
        Ok(())
    }

    fn fetch(&mut self, env: &mut Env<'_>, session: &mut Session) {
        self.home.carry_out(env, session);
        let Home { fetches, core, .. } = &mut self.home;
        fetches.retain_mut(|(task, loads)| {
            loads
                .poll(env, session)
                .map(|inputs| core.fetched(*task, inputs))
                .is_none()
        });
    }

    fn start_threads(&mut self, env: &mut Env<'_>, session: &mut Session) {
        while let Some(task) = self.home.core.next_task(env.now) {
            self.threads
                .push(Thread::new(task.run, task.fetched, None, env.now));
        }
        self.home.carry_out(env, session);
        let mut actors = std::mem::take(&mut self.home.actors);
        for actor in &mut actors {
            if let Some(run) = actor.next_call(env, session, &mut self.home) {
                self.threads.push(Thread::new(
                    run,
                    None,
                    Some((actor.stay, actor.next_id)),
                    env.now,
                ));
            }
        }
        actors.retain(|actor| !actor.has_ended());
        self.home.actors.splice(..0, actors);
    }

    fn run_threads(&mut self, env: &mut Env<'_>, session: &mut Session) -> Result<(), Exit> {
        let mut position = 0;
        while let Some(thread) = self.threads.get_mut(position) {
            let mut context = Context {
                env,
                session,
                home: Some(&mut self.home),
            };
            match thread.advance(&mut context)? {
                None => position += 1,
                Some(outcome) => {
                    let thread = self.threads.remove(position);
                    self.end(env, session, thread, outcome);
                }
            }
            self.home.carry_out(env, session);
        }
        Ok(())
    }

    /// `outcome` is an error if the function was not entered.
    fn end(
        &mut self,
        env: &mut Env<'_>,
        session: &mut Session,
        mut thread: Thread,
        outcome: Result<Result<u64>>,
    ) {
        let id = thread.run.id;
        let mut next_id = None;
        if let Progress::Running(script) = &mut thread.progress {
            script.drop_refs(&mut Context {
                env,
                session,
                home: None,
            });
            next_id = script.actor_ids;
        }
        self.home.has_news = true;
        self.home.lock.take_if(|holder| *holder == id);
        if let Some((stay, _)) = thread.actor {
            let actor = self
                .home
                .actors
                .iter_mut()
                .find(|actor| actor.stay == stay)
                .expect("its thread lives");
            actor.call_ended(env, session, id, next_id.zip(outcome.as_ref().ok()));
        }
        if !self.home.core.finish(id, env.now) {
            return;
        }
        let ending = match outcome {
            Ok(Ok(_)) if env.oracle.is_constructor(id) => Ending::nothing(),
            Ok(Ok(digest)) => thread.results(env, session, digest),
            Ok(Err(error)) => Ending::Failed(error),
            Err(cause) => Ending::NotRun(NotRun::for_want_of_input(cause)),
        };
        let timing = Timing {
            nanos: (env.now - thread.started).as_nanos() as u64,
            ..Timing::default()
        };
        session.send(env, WorkerReport::Done(Done { id, ending, timing }));
    }

    fn check_slots(&self, env: &mut Env<'_>) {
        let at_work = self
            .threads
            .iter()
            .filter(|it| it.actor.is_none() && !matches!(it.stop, Stop::Waits(_)));
        let in_slots = at_work
            .clone()
            .filter(|thread| !self.home.exempt.contains(&thread.run.id));
        let long_stall = env.plan.worker_limits.stall * 20;
        let is_spare_allowed = at_work
            .clone()
            .any(|thread| thread.started + long_stall <= env.now);
        assert!(
            in_slots.count() <= self.slots + usize::from(is_spare_allowed),
            "more tasks run than there are slots"
        );
        env.tally.add(
            Event::TaskRanBesideTheSlots,
            (at_work.count() > self.slots).into(),
        );
    }
}

impl Thread {
    fn new(
        mut run: Run,
        fetched: Option<Vec<u64>>,
        actor: Option<(StayId, ObjectId)>,
        now: Duration,
    ) -> Self {
        let loads = fetched.map_or_else(
            || Loads::new(std::mem::take(&mut run.inputs)),
            Loads::loaded,
        );
        Self {
            run,
            actor,
            started: now,
            progress: Progress::Loading(loads),
            stop: Stop::Blocked(Activity::Working),
        }
    }

    /// Gives the call's outcome if it has ended, as an error if the function was not entered.
    fn advance(
        &mut self,
        context: &mut Context<'_, '_>,
    ) -> Result<Option<Result<Result<u64>>>, Exit> {
        if let Progress::Loading(loads) = &mut self.progress {
            let inputs = match loads.poll(context.env, context.session) {
                None => return Ok(None),
                Some(Err(cause)) => return Ok(Some(Err(cause))),
                Some(Ok(inputs)) => inputs,
            };
            context.env.oracle.enters(self.run.id);
            context.env.tally.add(
                Event::MethodReplayed,
                (self.run.kind == RunKind::Replay).into(),
            );
            let actor_ids = self.actor.map(|(_, next_id)| next_id);
            self.progress =
                Progress::Running(Script::of_call(&self.run, &inputs, actor_ids).into());
        }
        let Progress::Running(script) = &mut self.progress else {
            unreachable!("it has its inputs")
        };
        match script.poll(context) {
            Stop::Ended(_)
                if context.env.oracle.runs(self.run.id)
                    <= context.env.bodies[script.body].crashes =>
            {
                context.env.tally.note(Event::CallKilledItsWorker);
                Err(Exit::Crashed)
            }
            Stop::Ended(result) => Ok(Some(Ok(result))),
            stop => {
                self.stop = stop;
                Ok(None)
            }
        }
    }

    fn results(&self, env: &mut Env<'_>, session: &Session, digest: u64) -> Ending {
        let id = self.run.id;
        let len = session.stored_size(env.bodies[env.oracle.body_of(id)].stored_bytes);
        let mut part = |(id, part)| session.publish(env, id, mix(digest, part), len);
        match self.run.kind {
            RunKind::Task(Shape::Parts(count)) => {
                Ending::Parts(id.results(count).zip(0..).map(part).collect())
            }
            RunKind::Task(Shape::Whole) | RunKind::Actor => {
                Ending::Whole(part((id.first_result(), 0)))
            }
            RunKind::Replay => Ending::nothing(),
        }
    }
}
