//! What a seed's cluster is like, and what happens to it.

use std::time::Duration;

use fastrand::Rng;

use super::program::Mix;
use super::session::address;
use super::tally::Event;
use super::world::{Exit, KEEPALIVE, Life, Role, World};
use crate::protocol::{Query, WorkerReport};

pub(super) struct Plan {
    pub(super) is_local: bool,
    pub(super) builds: usize,
    pub(super) drivers: usize,
    pub(super) workers: usize,
    pub(super) pipeline: u32,
    pub(super) has_checkpoint_uri: bool,
    pub(super) max_delay_micros: u64,
    pub(super) mix: Mix,
    /// Latest first.
    pub(super) faults: Vec<(Duration, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Join,
    Drain,
    DrainOnRequest,
    Congest,
    Crash,
    Freeze,
    Overrun,
    DriverLeaves,
}

/// These must fail nothing and repeat nothing.
const GENTLE: &[Fault] = &[
    Fault::Join,
    Fault::Drain,
    Fault::Drain,
    Fault::DrainOnRequest,
    Fault::Congest,
];
const HARSH: &[Fault] = &[
    Fault::Crash,
    Fault::Crash,
    Fault::Crash,
    Fault::Freeze,
    Fault::Overrun,
    Fault::DriverLeaves,
];

impl Plan {
    pub(super) fn new(rng: &mut Rng) -> Self {
        let (is_local, is_harsh) = (rng.u8(..5) == 0, rng.u8(..4) > 0);
        let drivers = if is_local || rng.u8(..4) > 0 { 1 } else { 2 };
        let (mut faults, mut time) = (Vec::new(), Duration::ZERO);
        for _ in 0..rng.usize(1..=8) {
            let max_gap_micros = [1_000, 8_000, 16_000, 40_000][rng.usize(..4)];
            time += Duration::from_micros(rng.u64(..max_gap_micros));
            let kinds = if is_harsh && rng.u8(..3) > 0 {
                HARSH
            } else {
                GENTLE
            };
            faults.insert(0, (time, kinds[rng.usize(..kinds.len())]));
        }
        Self {
            is_local,
            builds: rng.usize(1..=drivers),
            drivers,
            workers: rng.usize(1..=3),
            pipeline: rng.u32(1..=3),
            has_checkpoint_uri: rng.bool(),
            max_delay_micros: [50, 500, 3_000][rng.usize(..3)],
            mix: Mix {
                has_actors: rng.u8(..3) > 0,
                has_cycles: rng.u8(..5) == 0,
                has_crashes: is_harsh && rng.bool(),
                has_huge_values: rng.u8(..3) == 0,
            },
            faults,
        }
    }
}

impl World<'_> {
    pub(super) fn inject(&mut self, fault: Fault) {
        let worker = self.pick(|role| matches!(role, Role::Worker(_)));
        // Half the time, aim where there is the most to lose.
        let host = self.pick(|role| matches!(role, Role::Worker(worker) if worker.actor.is_some()));
        let worker = host.filter(|_| self.env.rng.bool()).or(worker);
        let driver = self.pick(|role| matches!(role, Role::Driver(_)));
        let (is_local, env) = (self.env.plan.is_local, &mut self.env);
        match (fault, worker, driver) {
            (Fault::Join, ..) if !is_local => {
                env.tally.note(Event::Join);
                let build = env.rng.usize(..env.plan.builds);
                self.start_worker(build);
            }
            (Fault::Drain | Fault::Overrun, Some(index), _) => {
                let process = &mut self.processes[index];
                let Role::Worker(worker) = &mut process.role else {
                    unreachable!("picked")
                };
                env.tally
                    .add(Event::DrainBySignal, (!worker.is_draining).into());
                worker.begin_drain(env, &mut process.session);
                process.due = env.now;
                if let Fault::Overrun = fault {
                    process.overruns_at = env.now + env.delay() * 2;
                }
            }
            (Fault::DrainOnRequest, Some(worker), Some(driver)) => {
                let query = Query::Drain(address(self.processes[worker].session.origin));
                self.processes[driver].session.ask(env, query);
                self.processes[driver].session.ask(env, Query::Status);
            }
            (Fault::Congest, _, Some(driver)) => {
                env.tally.note(Event::DriverCongested);
                let until = env.now + env.delay() * 10;
                self.congestions
                    .push((self.processes[driver].session.origin, until));
                self.head_due = env.now;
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
                env.store(process.session.origin).is_unreachable = true;
            }
            (Fault::DriverLeaves, _, Some(driver)) if !is_local => {
                env.tally.note(Event::DriverLeftEarly);
                self.end(driver, Exit::Crashed);
            }
            _ => {}
        }
    }

    pub(super) fn overrun(&mut self, index: usize) -> Exit {
        self.env.tally.note(Event::DrainOverrun);
        self.processes[index]
            .session
            .send(&mut self.env, WorkerReport::Overrun);
        Exit::Dismissed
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
