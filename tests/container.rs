//! A head and workers as a container runs them: PID 1, with a `/dev/shm` of 64 MB.

mod common;

use std::process::Command;

use common::{Cluster, Gate, Process, eventually, send_signal, until};
use nix::sys::signal::Signal;

#[dista::task]
fn bytes(byte: u8, len: usize) -> Vec<u8> {
    vec![byte; len]
}

#[dista::task]
fn held(gate: Gate) -> u32 {
    gate.pass();
    std::process::id()
}

/// This binary in a role, in PID and mount namespaces of its own.
fn contained(role: &str) -> Command {
    const START: &str = r#"mount -t tmpfs -o size=64m shm /dev/shm && exec "$@""#;
    let (inner, mut command) = (Cluster::role(role), Command::new("unshare"));
    command.args([
        "--pid",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        START,
        "sh",
    ]);
    command
        .arg(inner.get_program())
        .args(inner.get_args())
        .env("DISTA_ROLE", role);
    command
}

/// `unshare` passes no signal on, so this goes to its child. Its exit status is that child's.
fn terminate(container: &Process) {
    let children = format!("/proc/{0}/task/{0}/children", container.pid());
    let init = eventually("it starts", || {
        std::fs::read_to_string(&children).ok()?.trim().parse().ok()
    });
    assert!(send_signal(init, Signal::SIGTERM));
}

#[test]
#[ignore = "needs root, for namespaces"]
fn as_pid_1_a_worker_spills_and_drains_and_a_head_exits_on_sigterm() {
    const LEN: usize = 30_000_000;
    let mut cluster = Cluster::with_head(contained("head"), &[]);
    let worker = || {
        Process::spawn(
            cluster
                .aim(&mut contained("worker"))
                .env_remove("DISTA_STORE_DIR"),
        )
    };
    let (mut first, rt, gate) = (worker(), cluster.driver(), cluster.scratch.gate("gate"));
    let results = [1, 2, 3].map(|byte| bytes::remote(&rt, byte, LEN));
    results.iter().for_each(|result| rt.check(result).unwrap());
    let task = held::remote(&rt, &gate);
    assert_eq!(gate.await_arrival(1), 1);

    terminate(&first);
    until("it drains", || cluster.stats().workers[0].draining);
    let mut second = worker();
    gate.open();
    assert!(first.await_exit().success());
    assert!(first.stdout().contains("dista worker: drained\n"));
    assert_eq!((rt.get(&task).unwrap(), gate.arrivals.count()), (1, 1));
    for (byte, result) in (1..).zip(&results) {
        assert!(rt.get(result).unwrap() == vec![byte; LEN]);
    }
    let stats = cluster.stats();
    assert_eq!((stats.tasks_failed, stats.tasks_retried), (0, 0));

    // It has nobody to hand its results to, so only a second signal ends it.
    terminate(&second);
    until("it drains", || {
        cluster.stats().workers.iter().all(|worker| worker.draining)
    });
    // One that follows the first at once counts as the same.
    std::thread::sleep(std::time::Duration::from_millis(250));
    terminate(&second);
    assert_eq!(second.await_exit().code(), Some(143));
    terminate(&cluster.head);
    assert!(cluster.head.await_exit().success());
}
