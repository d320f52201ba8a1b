//! The command line. The doc comments are the help.

use std::num::NonZeroU32;
use std::path::PathBuf;

use argh::FromArgs;

/// Runs a head for dista programs, and watches and steers any head.
#[derive(FromArgs)]
#[argh(
    help_triggers("-h", "--help", "help"),
    example = "\
        dista head &                                             # a head on port 6390\n\
        DISTA_ROLE=worker DISTA_HEAD=localhost:6390 ./program &  # as many workers as you like\n\
        DISTA_HEAD=localhost:6390 ./program                      # the driver\n\
        dista status",
    note = "Every process must have the same token: DISTA_TOKEN, the file DISTA_TOKEN_FILE, or \
            ~/.config/dista/token, which is made on first use. Copy that file to other hosts.",
    error_code(1, "The command failed."),
    error_code(2, "The command line is wrong.")
)]
pub struct Dista {
    /// print the version
    #[argh(switch, short = 'V')]
    pub version: bool,
    /// the head, as host:port (default: DISTA_HEAD, or localhost:6390)
    #[argh(option)]
    pub head: Option<String>,
    #[argh(subcommand)]
    pub command: Option<Command>,
}

#[derive(FromArgs)]
#[argh(subcommand)]
pub enum Command {
    Head(Head),
    Status(Status),
    Drain(Drain),
    Scale(Scale),
    Timeline(Timeline),
    Stop(Stop),
}

/// Run a head that serves any number of programs, each on its own workers.
#[derive(FromArgs)]
#[argh(subcommand, name = "head", help_triggers("-h", "--help", "help"))]
pub struct Head {
    /// the port, or 0 for any (default: DISTA_PORT, or 6390)
    #[argh(option)]
    pub port: Option<u16>,
    /// the least number of tasks in flight for each slot; 1 sends none ahead (default: 2)
    #[argh(option, default = "NonZeroU32::new(2).unwrap()")]
    pub pipeline: NonZeroU32,
}

/// Show programs, drivers and workers, and why anything is waiting.
#[derive(FromArgs)]
#[argh(subcommand, name = "status", help_triggers("-h", "--help", "help"))]
pub struct Status {
    /// the head, as host:port
    #[argh(option)]
    pub head: Option<String>,
    /// show it again every second
    #[argh(switch)]
    pub watch: bool,
    /// print one line of JSON
    #[argh(switch)]
    pub json: bool,
}

/// Have a worker hand over its work and exit, as SIGTERM would.
#[derive(FromArgs)]
#[argh(subcommand, name = "drain", help_triggers("-h", "--help", "help"))]
pub struct Drain {
    /// the head, as host:port
    #[argh(option)]
    pub head: Option<String>,
    /// the worker, as `dista status` lists it
    #[argh(positional)]
    pub address: String,
}

/// Say how many workers to start, and which to drain.
#[derive(FromArgs)]
#[argh(
    subcommand,
    name = "scale",
    help_triggers("-h", "--help", "help"),
    note = "It prints `want N`, `start N`, a `drain ADDRESS` for each idle worker that should go, \
            and `short_since T`. Call it in a loop, act on it, and pass T back the next time."
)]
pub struct Scale {
    /// the head, as host:port
    #[argh(option)]
    pub head: Option<String>,
    /// decide once and exit (required)
    #[argh(switch)]
    pub once: bool,
    /// the fewest workers (default: 1)
    #[argh(option)]
    pub min: Option<u64>,
    /// the most workers (default: 4)
    #[argh(option)]
    pub max: Option<u64>,
    /// tasks for each worker (default: the head's pipeline times a worker's slots)
    #[argh(option)]
    pub per: Option<u64>,
    /// how long workers must be short before more start (default: 5s)
    #[argh(option, from_str_fn(seconds))]
    pub up_after: Option<f64>,
    /// how long a worker must idle before it drains (default: 60s)
    #[argh(option, from_str_fn(seconds))]
    pub idle: Option<f64>,
    /// the most workers to start at once (default: 4)
    #[argh(option)]
    pub step: Option<u64>,
    /// workers that you have started and that have not joined
    #[argh(option, default = "0")]
    pub pending: u64,
    /// what the last call printed as short_since
    #[argh(option, default = "0.0", from_str_fn(seconds))]
    pub short_since: f64,
}

/// Write recent tasks as a Chrome trace, which Perfetto opens.
#[derive(FromArgs)]
#[argh(subcommand, name = "timeline", help_triggers("-h", "--help", "help"))]
pub struct Timeline {
    /// the head, as host:port
    #[argh(option)]
    pub head: Option<String>,
    /// the file to write
    #[argh(option, short = 'o')]
    pub output: PathBuf,
}

/// End the head and all its workers.
#[derive(FromArgs)]
#[argh(subcommand, name = "stop", help_triggers("-h", "--help", "help"))]
pub struct Stop {
    /// the head, as host:port
    #[argh(option)]
    pub head: Option<String>,
}

fn seconds(typed: &str) -> Result<f64, String> {
    let time = dista::__private::parse_time(typed.trim());
    time.map(|time| time.as_secs_f64())
        .map_err(|expected| format!("expected {expected}"))
}

/// The arguments, with `--name=value` as the two words that argh wants.
pub fn words() -> Vec<String> {
    let split = |word: String| match word.split_once('=') {
        Some((name, value)) if name.starts_with("--") => vec![name.into(), value.into()],
        _ => vec![word],
    };
    std::env::args_os()
        .skip(1)
        .flat_map(|word| split(word.to_string_lossy().into_owned()))
        .collect()
}
