//! One actor by itself, with no head around it.

use std::assert_matches;

use super::*;
use crate::head::calls::Spec;
use crate::head::members::Departure;
use crate::head::objects::{Objects, Pins};
use crate::head::placement::{Costs, PoolId};
use crate::head::settings::Limits;
use crate::id::PeerId;
use crate::protocol::{Build, Ending, FromHead, FunctionId, RunKind, Target, WorkerOrder};

const DRIVER: PeerId = PeerId::from_number(1);
const CRASH: Departure = Departure::Died { signal: None };

struct Bench {
    actor: Actor,
    objects: Objects,
    effects: Effects,
}

fn call(serial: u64) -> CallId {
    CallId::of_first_result(JobId::started_by(DRIVER).namespace().object(serial))
}

impl Bench {
    /// An actor whose constructor, call 0, has run.
    fn new(retries: u32) -> Self {
        let build = Build {
            digest: String::new(),
            program: String::new(),
            functions: Vec::new(),
        };
        let actor = Actor::new(Birth {
            id: ActorId::made_by(call(0)),
            job: JobId::started_by(DRIVER),
            pool: PoolId::of(&build),
            type_name: "Counter".into(),
            constructor: FunctionId(0),
            checkpoint_every: None,
            retries,
        });
        let mut bench = Self {
            actor,
            objects: Objects::default(),
            effects: Effects::default(),
        };
        bench.accept(0, None, true);
        assert_eq!(bench.move_in(), [(0, RunKind::Actor)]);
        bench.answer();
        bench
    }

    fn accept(&mut self, serial: u64, task: Option<CallId>, has_inputs: bool) {
        let target = match serial {
            0 => Target::Constructor {
                checkpoint_every: None,
            },
            _ => Target::Method(ActorId::made_by(call(0))),
        };
        let spec = Spec {
            job: self.actor.job(),
            target,
            function: FunctionId(0),
            arguments: Default::default(),
            inputs: Pins::default(),
            options: Default::default(),
        };
        let caller = Caller {
            namespace: DRIVER.into(),
            task,
        };
        self.actor
            .accept(call(serial), caller, spec, has_inputs, &mut self.effects);
    }

    fn move_in(&mut self) -> Vec<(u64, RunKind)> {
        self.actor
            .move_in(PeerId::from_number(2), &mut self.effects);
        self.advance()
    }

    /// The calls that the host is sent.
    fn advance(&mut self) -> Vec<(u64, RunKind)> {
        let surroundings = Surroundings {
            objects: &self.objects,
            costs: &Costs::new(1),
            is_wanted: &|_| true,
            is_congested: false,
            pipeline: 10,
            limits: &Limits::default(),
        };
        self.actor.advance(surroundings, &mut self.effects).unwrap();
        let runs =
            self.effects
                .output
                .messages
                .drain(..)
                .filter_map(|(_, message)| match message {
                    FromHead::Worker(WorkerOrder::Run(run)) => {
                        Some((run.id.first_result().serial, run.kind))
                    }
                    _ => None,
                });
        runs.collect()
    }

    fn answer(&mut self) {
        let limits = Limits::default();
        self.actor
            .call_ended(Ending::nothing(), &self.objects, &limits, &mut self.effects)
            .unwrap();
    }
}

#[test]
fn a_call_that_lacks_inputs_holds_up_only_its_own_caller() {
    let mut bench = Bench::new(3);
    bench.accept(1, None, false);
    bench.accept(2, None, true);
    bench.accept(3, Some(call(99)), true);
    assert_eq!(bench.advance(), [(3, RunKind::Actor)]);
    assert_eq!(
        bench.actor.calls_ahead_of(call(2)),
        [Some(call(1)), Some(call(3))]
    );
    bench.actor.inputs_ready(call(1), &mut bench.effects);
    assert_eq!(bench.advance(), [(1, RunKind::Actor), (2, RunKind::Actor)]);
}

#[test]
fn a_new_host_replays_what_was_answered_and_leaves_out_a_stuck_method() {
    let mut bench = Bench::new(3);
    for serial in 1..=3 {
        bench.accept(serial, None, true);
    }
    bench.advance();
    bench.answer();
    bench.actor.method_stuck(&mut bench.effects).unwrap();
    assert_eq!(
        bench.move_in(),
        [
            (0, RunKind::Replay),
            (1, RunKind::Replay),
            (3, RunKind::Actor)
        ]
    );
}

#[test]
fn only_hosts_that_die_in_a_row_at_work_end_it() {
    let mut bench = Bench::new(1);
    bench
        .actor
        .host_died(CRASH, "idle", &mut bench.effects)
        .unwrap();
    bench.move_in();
    bench
        .actor
        .host_died(CRASH, "first", &mut bench.effects)
        .unwrap();
    bench.move_in();
    let death = bench.actor.host_died(CRASH, "second", &mut bench.effects);
    assert_matches!(death, Err(why) if why.to_string().ends_with("(2 attempts): second"));
}
