//! Runs the programs as a shell would.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Returns its stdout and stderr. It gets a group of its own, which it may signal.
fn run(program: &str) -> (String, String) {
    let output = Command::new(program).process_group(0).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    (
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_program_keeps_its_pool_logger_signals_and_children() {
    let (stdout, stderr) = run(env!("CARGO_BIN_EXE_threaded"));
    let expected =
        "sum 45\nchild succeeded: true\nsignal 2, then 42\nsignal 15, then 42\nretried 0\n";
    assert_eq!(stdout, expected);
    assert_eq!(stderr, "INFO summing below 5\nINFO summing below 10\n");
}

#[test]
fn an_async_program_calls_from_its_blocking_threads() {
    let (stdout, stderr) = run(env!("CARGO_BIN_EXE_asynchronous"));
    assert_eq!(
        stdout,
        format!("total {}\n", (0..32).map(guest::sum_below).sum::<u64>())
    );
    assert_eq!(stderr.lines().count(), 32, "each task logs once");
}
