//! Giving a fresh run of the executable a part to play in place of `main`.

use std::ffi::c_int;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::child::Child;
use super::plan::Plan;
use super::{signals, supervisor};
use crate::error::{Error, Result};
use crate::linux;
use crate::linux::rerun::{Constructor, Strings, constructors_after};
use crate::net::frame;
use crate::net::stream::Stream;
use crate::process::{exit, flush_output};
use crate::registry::is_in_main_executable;
use crate::util::warn;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Part {
    Supervisor,
    Head,
    Worker,
}

/// Starts a process that waits for [`assign`].
pub(super) fn rerun(variables: &[(&str, String)]) -> Result<(Pid, Stream)> {
    // Naming the hook keeps it in the executable.
    std::hint::black_box(&BEFORE_MAIN);
    let (pid, channel) = linux::rerun::spawn(variables)
        .map_err(|cause| Error::io("local mode cannot run the executable again", cause))?;
    Ok((pid, Stream::Unix(channel)))
}

pub(super) fn assign(channel: &Stream, part: Part, plan: &Plan) -> io::Result<()> {
    frame::send(channel, &(part, plan))
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: Constructor = before_main;

extern "C" fn before_main(count: c_int, arguments: Strings, environment: Strings) {
    if !linux::rerun::is_this_process() || !is_in_main_executable() {
        return;
    }
    to_the_end(|| {
        signals::outlast_requests_to_stop()?;
        let channel = Stream::Unix(linux::rerun::take_channel()?);
        // We never return, and tasks may rely on the constructors that come after ours.
        // SAFETY: the static is in that section.
        for constructor in unsafe { constructors_after(&raw const BEFORE_MAIN) } {
            constructor(count, arguments, environment);
        }
        // Or each child would write what they printed again.
        flush_output();
        play(channel)
    })
}

fn play(channel: Stream) -> Result<()> {
    // A broken link means that the parent has gone, which is no news to anybody.
    let Ok((part, plan)) = frame::receive::<(Part, Plan)>(&channel) else {
        return Ok(());
    };
    linux::process::set_name(&plan.process_name);
    match part {
        Part::Supervisor => supervisor::run(plan, channel),
        Part::Head => Child::receive_head(channel)?.serve(&plan),
        Part::Worker => Child::receive_worker(channel)?.serve(&plan),
    }
    Ok(())
}

/// Runs the rest of a process's life, which must never return into the code that came before.
pub(super) fn to_the_end(work: impl FnOnce() -> Result<()>) -> ! {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => exit(0),
        Ok(Err(error)) => {
            warn(format_args!(
                "dista: a process of local mode failed: {error}"
            ));
            exit(1)
        }
        Err(_) => exit(101),
    }
}
