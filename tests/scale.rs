//! The scaling policy: worked cases, then what must hold for any cluster.

use dista::ErrorKind;
use dista::scale::{Decision, Demand, Policy, Worker, decide};
use fastrand::Rng;

fn policy() -> Policy {
    Policy {
        min_workers: 0,
        max_workers: 6,
        ..Policy::default()
    }
}

fn idle(address: &str, held_bytes: u64) -> Worker {
    Worker {
        address: address.into(),
        idle_seconds: 61.0,
        held_bytes,
        ..Worker::default()
    }
}

fn busy() -> Worker {
    Worker {
        running: 1,
        ..Worker::default()
    }
}

fn cluster(workers: impl Into<Vec<Worker>>) -> Demand {
    Demand {
        workers: workers.into(),
        ..Demand::default()
    }
}

fn now(demand: &Demand) -> Decision {
    decide(demand, &policy(), 10.0, 0, 0.0)
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let usual = Policy::default();
    assert_eq!(
        (usual.min_workers, usual.max_workers, usual.max_step),
        (1, 4, 4)
    );
    assert_eq!(
        (
            usual.tasks_per_worker,
            usual.up_after,
            usual.idle_before_down
        ),
        (0, 5.0, 60.0)
    );
}

#[test]
fn parsing_fills_in_missing_fields_and_skips_unknown_ones() {
    let demand = Demand::parse(r#"{"new":[1],"workers":[{"idle_seconds":3,"pid":9}]}"#).unwrap();
    assert_eq!(
        demand,
        cluster([Worker {
            idle_seconds: 3.0,
            ..Worker::default()
        }])
    );
    assert_eq!((demand.pipeline, demand.workers[0].slots), (2, 1));
    for bad in ["", "no head", r#"{"tasks_ready":-1}"#, r#"{"workers":3}"#] {
        assert_eq!(Demand::parse(bad).unwrap_err().kind(), ErrorKind::Codec);
    }
}

#[test]
fn an_empty_cluster_starts_a_step_at_once() {
    let got = now(&Demand {
        tasks_ready: 100,
        ..Demand::default()
    });
    assert_eq!(
        got,
        Decision {
            want: 6,
            start: 4,
            drain: vec![],
            short_since: 0.0
        }
    );
}

#[test]
fn a_shortage_must_last_before_more_start() {
    let demand = Demand {
        tasks_ready: 100,
        ..Demand::default()
    };
    let mut last = Decision::default();
    for (now, start, short_since) in [(10.0, 0, 10.0), (13.0, 0, 10.0), (15.0, 2, 0.0)] {
        last = decide(&demand, &policy(), now, 4, last.short_since);
        assert_eq!(
            last,
            Decision {
                want: 6,
                start,
                drain: vec![],
                short_since
            }
        );
    }
}

#[test]
fn a_shortage_counts_afresh_when_the_clock_steps_back() {
    let demand = Demand {
        tasks_ready: 100,
        ..cluster([busy()])
    };
    let mut last = Decision::default();
    for (now, start) in [(7200.0, 0), (3601.0, 0), (3605.0, 0), (3606.0, 4)] {
        last = decide(&demand, &policy(), now, 0, last.short_since);
        assert_eq!(last.start, start, "at {now}");
    }
}

#[test]
fn a_cluster_below_its_minimum_is_filled_at_once() {
    let policy = Policy {
        min_workers: 3,
        ..policy()
    };
    assert_eq!(decide(&cluster([busy()]), &policy, 10.0, 1, 0.0).start, 1);
}

#[test]
fn tasks_that_are_not_ready_start_nothing_and_end_a_shortage() {
    let demand = Demand {
        tasks_waiting: 50,
        tasks_running: 2,
        ..cluster([busy()])
    };
    assert_eq!(
        now(&demand),
        Decision {
            want: 1,
            ..Decision::default()
        }
    );
    let demand = Demand {
        tasks_running: 8,
        ..demand
    };
    assert_eq!(
        decide(&demand, &policy(), 99.0, 0, 1.0),
        Decision {
            want: 4,
            ..Default::default()
        }
    );
}

#[test]
fn want_counts_tasks_by_slots_and_actors_by_workers() {
    let wide = Worker { slots: 4, ..busy() };
    let host = Worker {
        actor: 9,
        ..wide.clone()
    };
    let leaving = Worker {
        draining: true,
        ..host.clone()
    };
    let demand = Demand {
        tasks_ready: 17,
        actors_waiting: 1,
        ..cluster([wide, host, leaving])
    };
    assert_eq!(now(&demand).want, 3 + 1 + 1);
    let policy = Policy {
        tasks_per_worker: 17,
        ..policy()
    };
    assert_eq!(decide(&demand, &policy, 10.0, 0, 0.0).want, 1 + 1 + 1);
}

#[test]
fn the_workers_that_hold_least_go_first() {
    let demand = cluster([
        idle("1st", 500),
        idle("2nd", 0),
        idle("3rd", 100),
        idle("4th", 900),
    ]);
    let policy = Policy {
        min_workers: 1,
        ..policy()
    };
    assert_eq!(
        decide(&demand, &policy, 10.0, 0, 0.0).drain,
        ["2nd", "3rd", "1st"]
    );
}

#[test]
fn the_last_worker_goes_only_when_nothing_needs_it() {
    let empty = cluster([idle("a", 0)]);
    assert_eq!(now(&empty).drain, ["a"]);
    assert!(now(&cluster([idle("a", 10)])).drain.is_empty());
    assert!(decide(&empty, &policy(), 10.0, 1, 0.0).drain.is_empty());
    assert!(
        now(&Demand {
            tasks_waiting: 1,
            ..empty
        })
        .drain
        .is_empty()
    );
}

#[test]
fn each_build_keeps_its_last_worker() {
    let other = Worker {
        registry: "other".into(),
        ..idle("c", 0)
    };
    assert_eq!(
        now(&cluster([idle("a", 10), idle("b", 5), other])).drain,
        ["b"]
    );
}

#[test]
fn an_actors_host_goes_only_with_checkpoints() {
    let demand = cluster([
        Worker {
            actor: 9,
            ..idle("host", 0)
        },
        idle("plain", 10),
    ]);
    assert_eq!(now(&demand).drain, ["plain"]);
    assert_eq!(
        now(&Demand {
            checkpoints: true,
            ..demand
        })
        .drain,
        ["host"]
    );
}

/// Mostly nothing, as in a cluster that could shrink, and now and then absurd.
fn amount(rng: &mut Rng) -> u64 {
    match rng.u8(..40) {
        0 => u64::MAX,
        1..10 => rng.u64(1..20),
        _ => 0,
    }
}

fn random_demand(rng: &mut Rng) -> Demand {
    let workers = (0..rng.u8(..9)).map(|index| Worker {
        address: index.to_string(),
        registry: rng.u8(..3).to_string(),
        slots: amount(rng),
        running: amount(rng),
        idle_seconds: rng.f64() * 200.0,
        held_bytes: amount(rng),
        actor: amount(rng),
        draining: rng.u8(..6) == 0,
    });
    Demand {
        workers: workers.collect(),
        tasks_ready: amount(rng),
        tasks_waiting: amount(rng),
        tasks_running: amount(rng),
        actors_waiting: amount(rng),
        pipeline: amount(rng),
        checkpoints: rng.bool(),
    }
}

#[test]
fn every_decision_is_safe() {
    let (mut starts, mut drains) = (0, 0);
    for seed in 0..50_000 {
        let rng = &mut Rng::with_seed(seed);
        let (demand, pending) = (random_demand(rng), amount(rng));
        let (min_workers, max_workers, max_step) = (rng.u64(..4), rng.u64(..9), rng.u64(..5));
        let tasks_per_worker = amount(rng);
        let policy = Policy {
            min_workers,
            max_workers,
            tasks_per_worker,
            max_step,
            ..policy()
        };
        let got = decide(&demand, &policy, 10.0, pending, rng.u8(..=10).into());
        let holds = |rule: bool, name: &str| assert!(rule, "seed {seed}: {name}: {got:?}");

        let live = demand.workers.iter().filter(|worker| !worker.draining);
        let (going, staying): (Vec<_>, Vec<_>) =
            live.partition(|worker| got.drain.contains(&worker.address));
        let left = staying.len() as u64;
        holds(
            (min_workers.min(max_workers)..=max_workers).contains(&got.want),
            "want in bounds",
        );
        holds(
            got.start == 0 || going.is_empty(),
            "never starts and drains together",
        );
        holds(
            got.start == 0 || left + pending + got.start <= got.want,
            "never past the maximum",
        );
        holds(got.start <= max_step, "one step at most");
        holds(
            going.is_empty() || left >= got.want,
            "never below the minimum",
        );
        holds(
            going.len() == got.drain.len(),
            "drains live workers, once each",
        );
        for worker in &going {
            holds(
                worker.running == 0 && worker.idle_seconds >= 60.0,
                "never a busy worker",
            );
            holds(
                worker.actor == 0 || demand.checkpoints,
                "a host only with checkpoints",
            );
            let has_heir = staying
                .iter()
                .any(|other| other.registry == worker.registry);
            holds(
                has_heir || (worker.held_bytes, worker.actor) == (0, 0),
                "nothing is orphaned",
            );
        }
        starts += u32::from(got.start > 0);
        drains += u32::from(!going.is_empty());
    }
    assert!(
        starts > 1000 && drains > 1000,
        "too little was tried: {starts}, {drains}"
    );
}
