//! The clock and the processes, from a seed's start until nothing is left.

use std::time::Duration;

use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::env::{Env, NEVER, Store};
use super::link::Upward;
use super::oracle::Oracle;
use super::plan::Plan;
use super::program::{Author, FUNCTIONS};
use super::script::{Context, Script, Stop};
use super::server::Server;
use super::session::{Session, address, pid};
use super::tally::{Event, Tally};
use super::worker::{Setup, Worker};
use crate::id::PeerId;
use crate::protocol::{self, Build, FromHead, Hello, Member, Pid, SupervisorOrder, ToHead};

/// How often a cluster's provider looks whether a build needs a worker.
const PROVIDER_INTERVAL: Duration = Duration::from_millis(10);
/// Whatever has not settled by now never will.
/// A waiter may be run a hundred times before its excuses end, which alone can take over 10 s.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_STEPS: u32 = 300_000;

pub(super) struct World<'a> {
    pub(super) env: Env<'a>,
    pub(super) server: Server,
    /// In local mode the supervisor is the first.
    pub(super) processes: Vec<Process>,
}

pub(super) struct Process {
    pub(super) session: Session,
    pub(super) role: Role,
    pub(super) life: Life,
    build: usize,
    /// When it has something to do, if no message comes first.
    pub(super) due: Duration,
    /// The head no longer has its link.
    pub(super) is_cut_off: bool,
}

pub(super) enum Role {
    Driver(Box<Script>),
    Worker(Box<Worker>),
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
    Restarted,
    Crashed,
}

impl Process {
    fn wakes_at(&self) -> Duration {
        match self.life {
            Life::Running => self.due.min(self.session.due()),
            Life::FrozenUntil(time) => time,
            Life::Ended => NEVER,
        }
    }

    pub(super) fn cut_off(&mut self, env: &mut Env<'_>) {
        self.is_cut_off = true;
        self.session.down.push(env, None);
    }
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
        oracle: Oracle::new(&plan),
        tally,
        stores: Vec::new(),
        saved_states: Vec::new(),
        checkpoints: FxHashMap::default(),
        is_traced,
    };
    let server = Server::new(&plan.head, seed.is_multiple_of(16));
    let mut world = World {
        env,
        server,
        processes: Vec::new(),
    };
    world.populate(&drivers);
    world.run();
}

impl World<'_> {
    fn populate(&mut self, drivers: &[usize]) {
        let &Plan {
            is_local,
            builds,
            workers,
            ..
        } = self.env.plan;
        if is_local {
            self.env.tally.note(Event::LocalMode);
            self.start(Role::Supervisor, 0, |_, _| protocol::Role::Supervisor);
            // Its link is there before the head starts.
            self.processes[0].session.up.expedite();
        }
        for number in 0..workers {
            self.start_worker(number % builds);
        }
        for (number, &body) in drivers.iter().enumerate() {
            let role = Role::Driver(Script::of_driver(body).into());
            self.start(role, number % builds, |_, member| {
                protocol::Role::Driver(member)
            });
        }
    }

    pub(super) fn start_worker(&mut self, build: usize) {
        let env = &mut self.env;
        let slots = env.rng.u32(1..=env.plan.max_slots);
        let setup = match env.rng.u8(..4) {
            0 if env.plan.has_bad_setups => Setup::Fails,
            1 | 2 if env.plan.has_bad_setups => Setup::Crashes,
            _ => Setup::Passes,
        };
        let worker = Worker::new(
            slots as usize,
            env.plan.worker_limits,
            (env.now + env.delay() * 2, setup),
        );
        self.start(Role::Worker(worker.into()), build, |peer, member| {
            protocol::Role::Worker {
                member,
                address: address(peer),
                slots,
            }
        });
    }

    fn start(
        &mut self,
        role: Role,
        build: usize,
        greet: impl Fn(PeerId, Member) -> protocol::Role,
    ) {
        let peer = PeerId::from_number(self.env.stores.len() as u64);
        self.env.stores.push(Store::default());
        let member = Member {
            build: Build {
                digest: build.to_string(),
                program: String::new(),
                functions: FUNCTIONS.map(String::from).into(),
            },
            node: self.env.rng.char('a'..='b').into(),
            pid: pid(peer),
        };
        let session = Session::open(
            &mut self.env,
            Hello {
                peer,
                role: greet(peer, member),
            },
        );
        let due = session.up.due();
        self.processes.push(Process {
            session,
            role,
            life: Life::Running,
            build,
            due,
            is_cut_off: false,
        });
    }

    fn run(mut self) {
        let mut faults = self.env.plan.faults.clone();
        let mut provider_due = PROVIDER_INTERVAL;
        for _ in 0..MAX_STEPS {
            let head_due = self
                .processes
                .iter()
                .map(|process| process.session.up.due())
                .fold(self.server.due, Ord::min);
            let wakings = self.processes.iter().map(Process::wakes_at).zip(0..);
            let (process_due, index) = wakings.min().unwrap_or((NEVER, 0));
            let fault_due = faults.last().map_or(NEVER, |&(time, _)| time);
            let due = head_due.min(process_due).min(fault_due).min(provider_due);
            self.env.now = self.env.now.max(due);
            if due == process_due {
                self.step_process(index);
            } else if due == head_due {
                self.step_head();
            } else if due == fault_due {
                let (_, fault) = faults.pop().expect("it is due");
                self.env.trace(format_args!("{fault:?}"));
                if !self.server.is_finished {
                    self.inject(fault);
                }
            } else {
                provider_due += PROVIDER_INTERVAL;
                let Some(leftover) = self.leftover() else {
                    return;
                };
                assert!(self.env.now < PATIENCE, "these never went: {leftover}");
                self.provide();
            }
        }
        panic!("time stands still");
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
        let has_stopped = self.server.is_finished;
        for Process {
            session,
            role,
            life,
            ..
        } in &self.processes
        {
            let store = self.env.store(session.peer);
            match role {
                _ if *life == Life::Ended => {}
                Role::Driver(_) => return Some("a driver's refs"),
                Role::Worker(worker) if has_stopped || !worker.is_idle() => return Some("workers"),
                _ if store.held.len() + store.copies.len() > 0 => return Some("stored values"),
                _ => {}
            }
        }
        // A local head ends with its driver, and cannot make up for a worker that dies just then.
        let head = &self.server.head;
        let is_excused = |&file| has_stopped && head.means_to_delete(file);
        let files = (!self.env.checkpoints.keys().all(is_excused)).then_some("checkpoint files");
        head.leftover().filter(|_| !has_stopped).or(files)
    }

    fn step_head(&mut self) {
        self.server.turn(&mut self.env, &mut self.processes);
        self.processes.retain(|process| {
            process.life != Life::Ended
                || process.session.up.len() > 0
                || matches!(process.role, Role::Supervisor)
        });
    }

    fn step_process(&mut self, index: usize) {
        let process = &mut self.processes[index];
        if let Life::FrozenUntil(_) = std::mem::replace(&mut process.life, Life::Running) {
            self.env.store(process.session.peer).is_unreachable = false;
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
            let Some(message) = message else {
                // What came before the end of the link is still obeyed.
                if let Role::Worker(worker) = role {
                    worker.note_results(&mut self.env, session);
                }
                return Err(Exit::Dismissed);
            };
            match (message, role) {
                (FromHead::Worker(order), Role::Worker(worker)) => {
                    worker.obey(&mut self.env, session, order)
                }
                (FromHead::Supervisor(SupervisorOrder::Fork), _) => self.start_worker(0),
                (FromHead::Supervisor(SupervisorOrder::Kill(victim)), _) => self.kill(victim),
                (message, Role::Worker(worker)) => {
                    session.receive(&mut self.env, message);
                    worker.note_results(&mut self.env, session);
                }
                (message, _) => session.receive(&mut self.env, message),
            }
        }
        Ok(())
    }

    fn kill(&mut self, victim: Pid) {
        let is_victim =
            |process: &Process| pid(process.session.peer) == victim && process.life != Life::Ended;
        if let Some(index) = self.processes.iter().position(is_victim) {
            self.end(index, Exit::Crashed);
        }
    }

    fn work(&mut self, index: usize) -> Result<(), Exit> {
        let Process {
            session, role, due, ..
        } = &mut self.processes[index];
        let env = &mut self.env;
        session.finish_adoptions(env);
        *due = match role {
            Role::Worker(worker) => worker.work(env, session)?,
            Role::Driver(script) => match script.poll(&mut Context {
                env,
                session,
                home: None,
            }) {
                Stop::Ended(_) => return Err(Exit::Dismissed),
                stop => stop.due(),
            },
            Role::Supervisor => NEVER,
        };
        Ok(())
    }

    pub(super) fn end(&mut self, index: usize, exit: Exit) {
        let env = &mut self.env;
        let process = &mut self.processes[index];
        let Session {
            peer, ref mut up, ..
        } = process.session;
        process.life = Life::Ended;
        env.store(peer).is_unreachable = true;
        env.trace(format_args!("{} ends", peer.number()));
        if exit == Exit::Crashed {
            let written = env.rng.usize(..=up.len());
            env.tally
                .add(Event::CrashLosingMessages, (written < up.len()).into());
            up.truncate(written);
        }
        up.push(env, Upward::Closed);
        env.tally
            .add(Event::WorkerRestarted, (exit == Exit::Restarted).into());
        if env.plan.is_local && matches!(process.role, Role::Worker(_)) {
            let signal = (exit == Exit::Crashed).then_some(9);
            self.processes[0].session.send(
                env,
                ToHead::Exited {
                    pid: pid(peer),
                    signal,
                    failure: None,
                },
            );
        } else if exit == Exit::Restarted {
            let build = process.build;
            self.start_worker(build);
        }
    }
}
