//! What can be done to a cluster from outside.

use super::plan::KEEPALIVE;
use super::session::address;
use super::tally::Event;
use super::world::{Exit, Life, Role, World};
use crate::protocol::Query;

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Join,
    Drain,
    DrainOnRequest,
    Congest,
    Crash,
    Freeze,
    Overrun,
    /// For a while, a worker can reach the head and nobody else.
    Isolate,
    DriverLeaves,
}

/// These must fail nothing and repeat nothing.
pub(super) const GENTLE: &[Fault] = &[
    Fault::Join,
    Fault::Drain,
    Fault::Drain,
    Fault::DrainOnRequest,
    Fault::Congest,
];
pub(super) const HARSH: &[Fault] = &[
    Fault::Crash,
    Fault::Crash,
    Fault::Crash,
    Fault::Freeze,
    Fault::Overrun,
    Fault::Isolate,
    Fault::DriverLeaves,
];

impl World<'_> {
    pub(super) fn inject(&mut self, fault: Fault) {
        let worker = self.pick(|role| matches!(role, Role::Worker(_)));
        // Half the time, aim where there is the most to lose.
        let host = self.pick(|role| matches!(role, Role::Worker(worker) if worker.is_hosting()));
        let worker = host.filter(|_| self.env.rng.bool()).or(worker);
        let driver = self.pick(|role| matches!(role, Role::Driver(_)));
        let env = &mut self.env;
        match (fault, worker, driver) {
            (Fault::Join, ..) if !env.plan.is_local => {
                env.tally.note(Event::Join);
                let build = env.rng.usize(..env.plan.builds);
                self.start_worker(build);
            }
            (Fault::Drain | Fault::Overrun, Some(index), _) => {
                let process = &mut self.processes[index];
                let Role::Worker(worker) = &mut process.role else {
                    unreachable!("picked")
                };
                env.tally.note(Event::DrainBySignal);
                let limit = match fault {
                    Fault::Overrun => env.delay() * 2,
                    _ => env.plan.worker_limits.drain,
                };
                worker.terminate(env.now, limit);
                process.due = env.now;
            }
            (Fault::DrainOnRequest, Some(worker), Some(driver)) => {
                let worker = address(self.processes[worker].session.peer);
                for query in [Query::Drain(worker), Query::Status, Query::Timeline(None)] {
                    self.processes[driver].session.ask(env, query);
                }
            }
            (Fault::Congest, _, Some(driver)) => {
                env.tally.note(Event::DriverCongested);
                let until = env.now + env.delay() * 10;
                self.server
                    .congest(self.processes[driver].session.peer, until);
            }
            (Fault::Crash, Some(worker), _) => {
                env.tally.note(Event::Crash);
                self.end(worker, Exit::Crashed);
            }
            (Fault::Freeze, Some(worker), driver) => {
                env.tally.note(Event::Freeze);
                let victim = driver.filter(|_| env.rng.u8(..8) == 0).unwrap_or(worker);
                let process = &mut self.processes[victim];
                process.life = Life::FrozenUntil(env.now + KEEPALIVE.mul_f64(env.rng.f64() * 2.5));
                env.store(process.session.peer).is_unreachable = true;
            }
            (Fault::Isolate, Some(worker), _) => {
                env.tally.note(Event::WorkerIsolated);
                self.processes[worker].session.isolated_until =
                    env.now + KEEPALIVE.mul_f64(env.rng.f64());
            }
            (Fault::DriverLeaves, _, Some(driver)) if !env.plan.is_local => {
                env.tally.note(Event::DriverLeftEarly);
                self.end(driver, Exit::Crashed);
            }
            _ => {}
        }
    }

    /// A running process whose role passes `test`.
    fn pick(&mut self, test: impl Fn(&Role) -> bool) -> Option<usize> {
        let fits = |&index: &usize| {
            self.processes[index].life == Life::Running && test(&self.processes[index].role)
        };
        let candidates: Vec<_> = (0..self.processes.len()).filter(fits).collect();
        self.env.rng.choice(candidates)
    }
}
