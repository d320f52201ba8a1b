//! Has a logger, a rayon pool, signal handlers and a child process before it starts dista.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use guest::{calculate, sum_below};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

fn main() -> Result<()> {
    guest::start_logging();
    let end = sum_below(5);
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn()?;

    let rt = dista::Runtime::builder().workers(2).start()?;
    let sum = rt.get(&sum_below::remote(&rt, end))?;
    // The child ends only if no other process holds its input open.
    writeln!(child.stdin.take().context("no pipe")?, "sum {sum}")?;
    println!("child succeeded: {}", child.wait()?.success());

    // Ctrl-C goes to the whole group. The handler is the program's, and the workers work on.
    for name in ["INT", "TERM"] {
        Command::new("sh")
            .args(["-c", "trap '' $0; kill -s $0 0", name])
            .status()?;
        let signal = signals.forever().next().context("no signal")?;
        println!(
            "signal {signal}, then {}",
            rt.get(&calculate::remote(&rt, "6 * 7"))?
        );
    }
    println!("retried {}", rt.stats()?.tasks_retried);
    Ok(())
}
