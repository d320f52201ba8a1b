//! The clock, the processes and their links, and the loop that stands in for the head's server.

use std::time::Duration;

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::actor::State;
use super::faults::Plan;
use super::oracle::Oracle;
use super::program::{Author, Body, FUNCTIONS};
use super::script::{Poll, Script};
use super::session::{Session, Store, Upward, address, pid};
use super::tally::{Event, Tally};
use super::worker::Worker;
use crate::head::{Head, Settings};
use crate::id::Origin;
use crate::protocol::{
    self, Build, FromHead, Hello, Member, SupervisorOrder, ToHead, WorkerReport,
};

/// Snapshots are named after it.
pub(super) const HEAD: Origin = Origin(u64::MAX);
pub(super) const KEEPALIVE: Duration = Duration::from_millis(200);
/// How often a cluster's provider looks whether a build needs a worker.
const PROVIDER_INTERVAL: Duration = Duration::from_millis(10);
/// Whatever has not settled by now never will.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_STEPS: u32 = 100_000;
const NEVER: Duration = Duration::MAX;

/// What all processes share.
pub(super) struct Env<'a> {
    pub(super) now: Duration,
    pub(super) rng: Rng,
    pub(super) plan: &'a Plan,
    pub(super) bodies: &'a [Body],
    pub(super) oracle: Oracle,
    pub(super) tally: &'a mut Tally,
    /// Indexed by origin.
    stores: Vec<Store>,
    /// A snapshot's word is a position here.
    pub(super) saved_states: Vec<State>,
    /// The checkpoint folder, by actor and serial.
    pub(super) checkpoints: FxHashMap<(Origin, u64), u64>,
}

impl Env<'_> {
    pub(super) fn store(&mut self, process: Origin) -> &mut Store {
        &mut self.stores[process.0 as usize]
    }

    pub(super) fn delay(&mut self) -> Duration {
        Duration::from_micros(self.rng.u64(1..=self.plan.max_delay_micros))
    }
}

pub(super) struct Process {
    pub(super) session: Session,
    pub(super) role: Role,
    pub(super) life: Life,
    build: usize,
    /// When it has something to do, if no message comes first.
    pub(super) due: Duration,
    pub(super) overruns_at: Duration,
    /// The head no longer has its link.
    is_cut_off: bool,
}

pub(super) enum Role {
    Driver(Script),
    Worker(Worker),
    Supervisor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Life {
    Running,
    FrozenUntil(Duration),
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Dismissed,
    Renewed,
    Crashed,
}

impl Process {
    fn wakes_at(&self) -> Duration {
        match self.life {
            Life::Running => self.due.min(self.session.due()).min(self.overruns_at),
            Life::FrozenUntil(time) => time,
            Life::Ended => NEVER,
        }
    }
}

pub(super) struct World<'a> {
    head: Head,
    pub(super) head_due: Duration,
    pub(super) env: Env<'a>,

    /// In local mode the supervisor is the first.
    pub(super) processes: Vec<Process>,
    /// Drivers that are slow to read, and until when.
    pub(super) congestions: Vec<(Origin, Duration)>,
    is_traced: bool,
}

pub(super) fn simulate(seed: u64, is_traced: bool, tally: &mut Tally) {
    let mut rng = Rng::with_seed(seed);
    let plan = Plan::new(&mut rng);
    let steps = rng.usize(2..=40) / plan.drivers;
    let mut author = Author {
        rng: &mut rng,
        mix: plan.mix,
        bodies: Vec::new(),
    };
    let drivers: Vec<_> = (0..plan.drivers).map(|_| author.driver(steps)).collect();
    let bodies = author.bodies;
    let env = Env {
        now: Duration::ZERO,
        rng,
        plan: &plan,
        bodies: &bodies,
        oracle: Oracle::new(plan.mix),
        tally,
        // No real origin is 0.
        stores: vec![Store::default()],
        saved_states: Vec::new(),
        checkpoints: FxHashMap::default(),
    };
    World::new(env, &drivers, is_traced).run();
}

impl<'a> World<'a> {
    fn new(env: Env<'a>, drivers: &[usize], is_traced: bool) -> Self {
        let &Plan {
            is_local,
            builds,
            workers,
            pipeline,
            has_checkpoint_uri,
            ..
        } = env.plan;
        let (keepalive, local_workers) = (KEEPALIVE, is_local.then_some(workers));
        let settings = Settings {
            build: None,
            pipeline,
            keepalive,
            has_checkpoint_uri,
            local_workers,
        };
        let head = Head::new(settings, HEAD);
        let (head_due, processes, congestions) = Default::default();
        let mut world = Self {
            head,
            head_due,
            env,
            processes,
            congestions,
            is_traced,
        };
        if is_local {
            world.env.tally.note(Event::LocalMode);
            world.start(Role::Supervisor, 0, |_, _| protocol::Role::Supervisor);
            // Its link is there before the head starts.
            world.processes[0].session.up.0[0].0 = Duration::ZERO;
        }
        (0..workers).for_each(|number| world.start_worker(number % builds));
        for (number, &body) in drivers.iter().enumerate() {
            let role = Role::Driver(Script::of_driver(body));
            world.start(role, number % builds, |_, member| {
                protocol::Role::Driver(member)
            });
        }
        world
    }

    pub(super) fn start_worker(&mut self, build: usize) {
        let slots = self.env.rng.u32(1..=2);
        self.start(
            Role::Worker(Worker::new(slots as usize)),
            build,
            |origin, member| protocol::Role::Worker {
                member,
                address: address(origin),
                slots,
            },
        );
    }

    fn start(
        &mut self,
        role: Role,
        build: usize,
        greet: impl Fn(Origin, Member) -> protocol::Role,
    ) {
        let origin = Origin(self.env.stores.len() as u64);
        self.env.stores.push(Store::default());
        let (digest, functions) = (build.to_string(), FUNCTIONS.map(String::from).into());
        let member = Member {
            build: Build {
                digest,
                program: String::new(),
                functions,
            },
            node: self.env.rng.char('a'..='b').into(),
            pid: pid(origin),
        };
        let session = Session::open(
            &mut self.env,
            Hello {
                origin,
                role: greet(origin, member),
            },
        );
        let (life, due) = (Life::Running, session.up.due());
        let process = Process {
            session,
            role,
            life,
            build,
            due,
            overruns_at: NEVER,
            is_cut_off: false,
        };
        self.processes.push(process);
    }

    fn run(mut self) {
        let (mut faults, mut provider_due) = (self.env.plan.faults.clone(), PROVIDER_INTERVAL);
        for _ in 0..MAX_STEPS {
            let (mut head_due, mut next) = (self.head_due, (NEVER, 0));
            for (index, process) in self.processes.iter().enumerate() {
                head_due = head_due.min(process.session.up.due());
                next = next.min((process.wakes_at(), index));
            }
            let fault_due = faults.last().map_or(NEVER, |&(time, _)| time);
            let due = head_due.min(next.0).min(fault_due).min(provider_due);
            self.env.now = self.env.now.max(due);
            if due == next.0 {
                self.step_process(next.1);
            } else if due == head_due {
                self.step_head();
            } else if due == fault_due {
                let (_, fault) = faults.pop().expect("it is due");
                self.trace(format_args!("{fault:?}"));
                if !self.head.outbox.is_finished {
                    self.inject(fault);
                }
            } else {
                provider_due += PROVIDER_INTERVAL;
                let Some(leftover) = self.leftover() else {
                    return self.count();
                };
                assert!(self.env.now < PATIENCE, "these never went: {leftover}");
                self.provide();
            }
        }
        panic!("time stands still");
    }

    fn trace(&self, event: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>12?} {event}", self.env.now);
        }
    }

    /// Starts a worker for each build that has none for its tasks, as an autoscaler would.
    fn provide(&mut self) {
        for build in (0..self.env.plan.builds).filter(|_| !self.env.plan.is_local) {
            let serves = |process: &Process| {
                matches!(&process.role, Role::Worker(worker) if worker.is_fit())
                    && process.build == build
                    && process.life != Life::Ended
            };
            if !self.processes.iter().any(serves) {
                self.start_worker(build);
            }
        }
    }

    fn leftover(&mut self) -> Option<&'static str> {
        let has_stopped = self.head.outbox.is_finished;
        for Process {
            session,
            role,
            life,
            ..
        } in &self.processes
        {
            let store = self.env.store(session.origin);
            match role {
                _ if *life == Life::Ended => {}
                Role::Driver(_) => return Some("a driver's refs"),
                Role::Worker(worker) if has_stopped || !worker.is_idle() => return Some("workers"),
                _ if store.held.len() + store.copies.len() > 0 => return Some("stored values"),
                _ => {}
            }
        }
        // A local head ends with its driver, and cannot make up for a worker that dies just then.
        let is_excused = |file| has_stopped && self.head.means_to_delete(file);
        let files = (!self.env.checkpoints.keys().all(is_excused)).then_some("checkpoint files");
        self.head.leftover().filter(|_| !has_stopped).or(files)
    }

    fn count(self) {
        let (counters, tally) = (self.head.counters, self.env.tally);
        tally.add(Event::TaskRetried, counters.retried);
        tally.add(Event::ResultMoved, counters.results_moved);
        tally.add(Event::ActorRestarted, counters.actor_restarts);
        tally.add(Event::ActorMoved, counters.actors_moved);
    }

    fn step_process(&mut self, index: usize) {
        let process = &mut self.processes[index];
        if let Life::FrozenUntil(_) = std::mem::replace(&mut process.life, Life::Running) {
            self.env.store(process.session.origin).is_unreachable = false;
            // Its threads go on before it reads that the head has given up on it.
            if let Err(exit) = self.work(index) {
                return self.end(index, exit);
            }
        }
        if let Err(exit) = self.read(index).and_then(|()| self.work(index)) {
            self.end(index, exit);
        }
    }

    fn read(&mut self, index: usize) -> Result<(), Exit> {
        while let Some(message) = self.processes[index].session.down.pop(self.env.now) {
            let Process { session, role, .. } = &mut self.processes[index];
            match (message.ok_or(Exit::Dismissed)?, role) {
                (FromHead::Worker(order), Role::Worker(worker)) => {
                    worker.obey(&mut self.env, session, order)?;
                }
                (FromHead::Supervisor(SupervisorOrder::Fork), _) => self.start_worker(0),
                (FromHead::Supervisor(SupervisorOrder::Kill(victim)), _) => {
                    let is_victim = |process: &Process| {
                        pid(process.session.origin) == victim && process.life != Life::Ended
                    };
                    let victim = self.processes.iter().position(is_victim);
                    victim.inspect(|&victim| self.end(victim, Exit::Crashed));
                }
                (message, _) => session.receive(&mut self.env, message),
            }
        }
        Ok(())
    }

    fn work(&mut self, index: usize) -> Result<(), Exit> {
        let Process {
            session,
            role,
            due,
            overruns_at,
            ..
        } = &mut self.processes[index];
        session.finish_adoptions(&mut self.env);
        *due = match role {
            _ if *overruns_at <= self.env.now => return Err(self.overrun(index)),
            Role::Worker(worker) => worker.work(&mut self.env, session)?,
            Role::Driver(script) => match script.poll(&mut self.env, session) {
                Poll::Busy(until) => until,
                Poll::Ended(_) => return Err(Exit::Dismissed),
                _ => NEVER,
            },
            Role::Supervisor => NEVER,
        };
        Ok(())
    }

    pub(super) fn end(&mut self, index: usize, exit: Exit) {
        let (env, process) = (&mut self.env, &mut self.processes[index]);
        let (origin, build, up) = (
            process.session.origin,
            process.build,
            &mut process.session.up,
        );
        process.life = Life::Ended;
        env.store(origin).is_unreachable = true;
        if exit == Exit::Crashed {
            let flushed = env.rng.usize(..=up.0.len());
            env.tally
                .add(Event::CrashLosingMessages, (flushed < up.0.len()).into());
            up.0.truncate(flushed);
        }
        up.push(env, Upward::Closed);
        env.tally
            .add(Event::WorkerRenewed, (exit == Exit::Renewed).into());
        if env.plan.is_local && matches!(process.role, Role::Worker(_)) {
            let signal = (exit == Exit::Crashed).then_some(9);
            self.processes[0].session.send(
                env,
                ToHead::Exited {
                    pid: pid(origin),
                    signal,
                },
            );
        } else if exit == Exit::Renewed {
            self.start_worker(build);
        }
        self.trace(format_args!("{} ends", origin.0));
    }

    /// One turn of the server's loop: read, decide, write.
    fn step_head(&mut self) {
        let now = self.env.now;
        self.head.set_time(now);
        for index in 0..self.processes.len() {
            while let Some(message) = self.processes[index].session.up.pop(now) {
                self.hear(index, message);
            }
        }
        for &(driver, until) in &self.congestions {
            self.head.set_congested(driver, now < until);
        }
        self.congestions.retain(|&(_, until)| now < until);
        let due = self.head.decide().max(now + Duration::from_micros(1));
        self.head_due = self
            .congestions
            .iter()
            .fold(due, |due, &(_, until)| due.min(until));
        if self.head.outbox.is_finished {
            self.head_due = NEVER;
            self.head.outbox.closings = self.processes.iter().map(|it| it.session.origin).collect();
        } else {
            self.head.check();
        }
        self.write();
        self.processes.retain(|process| {
            process.life != Life::Ended
                || !process.session.up.0.is_empty()
                || matches!(process.role, Role::Supervisor)
        });
    }

    fn hear(&mut self, index: usize, message: Upward) {
        let Process {
            session: Session { origin, .. },
            is_cut_off,
            ..
        } = self.processes[index];
        let is_refused = is_cut_off || self.head.outbox.closings.contains(&origin);
        match message {
            _ if self.head.outbox.is_finished => {}
            Upward::Message(_) if is_refused => self.env.tally.note(Event::LateMessageRefused),
            _ if is_refused => {}
            Upward::Hello(hello) => {
                let process = &mut self.processes[index];
                process.is_cut_off = self.head.join(hello).is_err();
                assert!(
                    !process.is_cut_off || process.life == Life::Ended,
                    "{origin} is refused"
                );
            }
            Upward::Closed => {
                self.processes[index].is_cut_off = true;
                self.head.closed(origin);
            }
            Upward::Message(message) => {
                self.trace(format_args!("{} -> {message:?}", origin.0));
                self.env.oracle.head_hears(origin, &message, self.env.tally);
                let ended = match &message {
                    ToHead::Worker(WorkerReport::Done(done)) => Some(done.id),
                    _ => None,
                };
                self.head.heard(origin);
                self.head.handle(origin, message);
                if let Some(call) = ended
                    && let Some(actor) = self.head.workers[&origin].actor
                {
                    self.env.oracle.accepted(origin, actor, call);
                }
            }
        }
    }

    fn write(&mut self) {
        let closings = std::mem::take(&mut self.head.outbox.closings);
        let messages = std::mem::take(&mut self.head.outbox.messages);
        let Env {
            oracle,
            stores,
            tally,
            ..
        } = &mut self.env;
        for &peer in &closings {
            oracle.head_drops(peer, stores[peer.0 as usize].held.keys().copied());
        }
        messages
            .iter()
            .for_each(|(to, message)| oracle.head_says(*to, message));
        for call in oracle.condemned.drain(..) {
            assert!(
                self.head.tasks.get(call).is_none(),
                "{call} should have been cancelled"
            );
        }
        for (to, message) in &messages {
            if self.is_traced {
                println!("{:>12} {} <- {message:?}", "", to.0);
            }
            if let FromHead::Settled(id, Some(Err(error))) = message {
                oracle.judge(*to, *id, error, tally);
            }
        }
        let messages = messages
            .into_iter()
            .map(|(to, message)| (to, Some(message)));
        for (to, message) in messages.chain(closings.into_iter().map(|peer| (peer, None))) {
            let is_linked = |it: &&mut Process| it.session.origin == to && !it.is_cut_off;
            let Some(process) = self.processes.iter_mut().find(is_linked) else {
                continue;
            };
            process.is_cut_off = message.is_none();
            let is_fenced = process.is_cut_off
                && !self.head.outbox.is_finished
                && matches!(process.life, Life::FrozenUntil(_));
            self.env
                .tally
                .add(Event::FrozenPeerFenced, is_fenced.into());
            process.session.down.push(&mut self.env, message);
        }
    }
}
