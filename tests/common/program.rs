//! Helper programs: functions of a test binary that tests run as processes of their own.
//!
//! Register one with [`programs!`], and spawn [`this_binary`] with its name. A start-up hook then
//! runs it in place of the test harness.

use std::process::{self, Command};
use std::{env, panic};

use nix::sys::signal::{SigHandler, Signal, signal};

/// The harness refuses this option, so a mistake in the hook cannot run the tests again.
const OPTION: &str = "--program=";
/// Holds the id of the process that runs the program.
const OWNER: &str = "TEST_PROGRAM_PID";

#[linkme::distributed_slice]
pub static PROGRAMS: [(&str, fn())];

/// Registers functions as programs, under their own names.
macro_rules! programs {
    ($($function:ident),+ $(,)?) => {$(
        const _: () = {
            #[linkme::distributed_slice($crate::common::PROGRAMS)]
            static PROGRAM: (&str, fn()) = (stringify!($function), $function);
        };
    )+};
}
pub(crate) use programs;

/// A command that runs one of this binary's [`programs!`]. It exits with 0 if the function
/// returns, and with 101 if it panics.
#[track_caller]
pub fn this_binary(program: &str) -> Command {
    find(program);
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(format!("{OPTION}{program}")).env_remove(OWNER);
    command
}

#[track_caller]
fn find(name: &str) -> fn() {
    let mut found = PROGRAMS.iter().filter(|program| program.0 == name);
    match (found.next(), found.next()) {
        (Some(program), None) => program.1,
        _ => panic!("`programs!` must register `{name}` exactly once"),
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = run_program;

extern "C" fn run_program() {
    let argument = env::args_os().nth(1).unwrap_or_default();
    let Some(name) = argument.to_str().and_then(|it| it.strip_prefix(OPTION)) else {
        return;
    };
    // dista runs the executable again with the same arguments, for two reasons. A worker that
    // restarts itself keeps its process id, and must run the program again. Local mode's
    // supervisor is a new process, which dista's own hook takes over.
    let pid = process::id().to_string();
    if env::var(OWNER).is_ok_and(|owner| owner != pid) {
        return;
    }
    // SAFETY: no other thread exists yet.
    unsafe { env::set_var(OWNER, pid) };
    // Rust does this just before `main`.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) }.unwrap();

    let outcome = panic::catch_unwind(|| find(name)());
    process::exit(if outcome.is_ok() { 0 } else { 101 });
}
