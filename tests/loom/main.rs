//! The uplink's hand-overs between threads, in the interleavings that loom finds.
//!
//! Each test passes by ending: a thread that is left asleep is a deadlock.
//! `LOOM_MAX_PREEMPTIONS=N` searches deeper.

mod link;
#[path = "../../src/net/uplink/pump.rs"]
mod pump;
mod sync;
#[path = "../../src/net/uplink/turns.rs"]
mod turns;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::link::Link;

/// Runs `threads` beside each other on a new link, with up to `preemptions` in each execution.
fn explore(preemptions: usize, new_link: fn() -> Link, threads: &'static [fn(&Link)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        let link = Arc::new(new_link());
        let mut others = Vec::new();
        for thread in &threads[1..] {
            let link = Arc::clone(&link);
            others.push(loom::thread::spawn(move || thread(&link)));
        }
        threads[0](&link);
        for other in others {
            other.join().unwrap();
        }
    });
}

fn spinning() -> Link {
    let mut link = Link::new();
    link.spins = true;
    link
}

fn just_written() -> Link {
    let mut link = Link::new();
    link.since_last_write = Duration::ZERO;
    link
}

/// The head sends the second result only after the first waiter has left.
fn wait_then_deliver(link: &Link) {
    link.deliver(0);
    link.wait(0);
    link.deliver(1);
}

#[test]
fn a_wake_up_reaches_a_leader() {
    for new_link in [Link::new, spinning] {
        explore(5, new_link, &[|link| link.wait(0), |link| link.complete(0)]);
    }
}

#[test]
fn a_wake_up_reaches_a_follower_while_the_leader_sleeps_on() {
    explore(
        2,
        Link::new,
        &[
            |link| link.wait(0),
            |link| {
                link.wait(1);
                link.complete(0);
            },
            |link| link.complete(1),
        ],
    );
}

#[test]
fn a_leader_that_leaves_hands_over() {
    for new_link in [Link::new, spinning] {
        explore(4, new_link, &[wait_then_deliver, |link| link.wait(1)]);
    }
}

#[test]
fn a_follower_that_is_woken_to_lead_and_leaves_hands_over() {
    explore(
        2,
        Link::new,
        &[
            wait_then_deliver,
            |link| {
                link.wait(1);
                link.deliver(2);
            },
            |link| link.wait(2),
        ],
    );
}

#[test]
fn a_poll_hands_over() {
    explore(
        5,
        Link::new,
        &[
            |link| link.wait(0),
            |link| {
                link.poll();
                link.deliver(0);
            },
        ],
    );
}

#[test]
fn a_wait_that_times_out_hands_over() {
    explore(
        4,
        Link::new,
        &[
            |link| link.wait(0),
            |link| {
                assert!(!link.wait_until(1, Some(Instant::now())));
                link.deliver(0);
            },
        ],
    );
}

#[test]
fn closing_ends_every_wait() {
    explore(
        2,
        Link::new,
        &[|link| link.wait(0), |link| link.wait(1), Link::close],
    );
}

#[test]
fn no_nudge_is_lost() {
    for new_link in [Link::new, just_written] {
        explore(
            4,
            new_link,
            &[
                |link| link.pump_until(&[0, 1]),
                |link| {
                    link.request_soon(0);
                    link.request_soon(1);
                },
            ],
        );
    }
}

#[test]
fn no_nudge_is_lost_between_two_senders() {
    explore(
        2,
        Link::new,
        &[
            |link| link.pump_until(&[0, 1]),
            |link| link.request_soon(0),
            |link| link.request_soon(1),
        ],
    );
}

#[test]
fn the_pump_and_a_waiter_share_the_socket() {
    explore(
        3,
        Link::new,
        &[
            |link| link.pump_until(&[1]),
            |link| {
                link.request_soon(0);
                link.wait(0);
                link.close();
            },
        ],
    );
}
