//! The `dista` command: a generic head, and an operator's view of any head.

mod arguments;
mod status;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use argh::{EarlyExit, FromArgs};
use dista::scale::{Demand, Policy, decide};
use dista::{Admin, Runtime};

use self::arguments::{Command, Dista, Scale, Status};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

enum Failure {
    Misuse(String),
    Dista(dista::Error),
    Output(io::Error),
}

impl From<dista::Error> for Failure {
    fn from(error: dista::Error) -> Self {
        Self::Dista(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

fn main() -> ExitCode {
    let (text, code) = match run(&mut io::stdout()) {
        Ok(()) => return ExitCode::SUCCESS,
        // The reader has seen all that it wants.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Output(error)) => (format!("cannot write the output: {error}"), 1),
        Err(Failure::Dista(error)) => (status::printable(&error.to_string()), 1),
        Err(Failure::Misuse(text)) => {
            let lines: Vec<_> = text.trim_end().lines().map(status::printable).collect();
            (format!("{}\nSee `dista --help`.", lines.join("\n")), 2)
        }
    };
    let _ = writeln!(io::stderr(), "dista: {text}");
    ExitCode::from(code)
}

fn run(out: &mut io::Stdout) -> Result<(), Failure> {
    let words = arguments::words();
    let Dista {
        version,
        head,
        command,
    } = match Dista::from_args(
        &["dista"],
        &words.iter().map(String::as_str).collect::<Vec<_>>(),
    ) {
        Ok(parsed) => parsed,
        Err(EarlyExit {
            output,
            status: Ok(()),
        }) => return Ok(write!(out, "{output}")?),
        Err(EarlyExit { output, .. }) => return Err(Failure::Misuse(output)),
    };
    let connect = |own: Option<String>| {
        own.or(head)
            .map_or_else(|| Runtime::builder().admin(), Admin::connect)
    };
    match command {
        _ if version => writeln!(out, "dista {}", env!("CARGO_PKG_VERSION"))?,
        None => {
            return Err(Failure::Misuse(
                "name a command: head, status, drain, scale, timeline or stop".into(),
            ));
        }
        Some(Command::Head(head)) => {
            let mut settings = Runtime::builder();
            if let Some(port) = head.port {
                settings = settings.port(port);
            }
            settings.serve_any_build(head.pipeline)?;
        }
        Some(Command::Status(options)) => {
            show_status(out, &connect(options.head.clone())?, &options)?
        }
        Some(Command::Drain(drain)) => {
            connect(drain.head)?.drain(&drain.address)?;
            writeln!(out, "draining {}", drain.address.trim())?;
        }
        Some(Command::Scale(scale)) => {
            let policy = policy(&scale)?;
            let demand = Demand::parse(&json(&connect(scale.head)?.status()?))?;
            let now = SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_millis() as f64
                / 1e3;
            let decision = decide(&demand, &policy, now, scale.pending, scale.short_since);
            writeln!(out, "want {}\nstart {}", decision.want, decision.start)?;
            for address in &decision.drain {
                writeln!(out, "drain {}", status::printable(address))?;
            }
            writeln!(out, "short_since {}", decision.short_since)?;
        }
        Some(Command::Timeline(timeline)) => {
            let tasks = connect(timeline.head)?.timeline(&timeline.output)?;
            writeln!(out, "wrote {tasks} tasks to {}", timeline.output.display())?;
        }
        Some(Command::Stop(stop)) => connect(stop.head)?.stop()?,
    }
    Ok(())
}

fn json(stats: &dista::Stats) -> String {
    // JSON allows the control characters from DEL on, but terminals obey some of them.
    let escape = |c: char| {
        if c.is_control() {
            format!("\\u{:04x}", c as u32)
        } else {
            c.into()
        }
    };
    serde_json::to_string(stats)
        .expect("plain data")
        .chars()
        .map(escape)
        .collect()
}

fn show_status(out: &mut io::Stdout, admin: &Admin, options: &Status) -> Result<(), Failure> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    loop {
        let stats = admin.status()?;
        match options {
            Status { json: true, .. } => writeln!(out, "{}", json(&stats))?,
            Status { watch: true, .. } if out.is_terminal() => write!(
                out,
                "{CLEAR_SCREEN}{}",
                status::page(admin.address(), &stats)
            )?,
            _ => write!(out, "{}", status::page(admin.address(), &stats))?,
        }
        if !options.watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

fn policy(scale: &Scale) -> Result<Policy, Failure> {
    if !scale.once {
        return Err(Failure::Misuse(
            "scale needs --once: it only advises, and your loop starts the workers".into(),
        ));
    }
    let default = Policy::default();
    let policy = Policy {
        min_workers: scale
            .min
            .unwrap_or(default.min_workers.min(scale.max.unwrap_or(u64::MAX))),
        max_workers: scale
            .max
            .unwrap_or(default.max_workers.max(scale.min.unwrap_or(0))),
        tasks_per_worker: scale.per.unwrap_or(default.tasks_per_worker),
        up_after: scale.up_after.unwrap_or(default.up_after),
        idle_before_down: scale.idle.unwrap_or(default.idle_before_down),
        max_step: scale.step.unwrap_or(default.max_step),
    };
    match policy.min_workers <= policy.max_workers {
        true => Ok(policy),
        false => Err(Failure::Misuse("--min is above --max".into())),
    }
}
