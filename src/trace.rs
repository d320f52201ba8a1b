//! Writes a timeline in the Chrome trace format: a process for each worker, a thread for each slot.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::protocol::{Activity, Span, Timeline};

/// Returns how many calls the trace has.
pub(crate) fn write(timeline: &Timeline, path: &Path) -> Result<usize> {
    File::create(path)
        .and_then(|file| write_to(timeline, BufWriter::new(file)))
        .map_err(|cause| Error::io(format!("cannot write {}", path.display()), cause))?;
    let is_call = |span: &&Span| matches!(span.activity, Activity::Task | Activity::ActorCall);
    Ok(timeline.spans.iter().filter(is_call).count())
}

fn write_to(timeline: &Timeline, mut file: impl Write) -> io::Result<()> {
    let Timeline {
        tracks,
        spans,
        dropped,
        ..
    } = timeline;
    let processes = tracks.iter().zip(1..).map(|(track, pid)| {
        label(
            "process_name",
            pid,
            0,
            format!("{} on {}", track.address, track.node),
        )
    });
    let threads: BTreeSet<_> = spans
        .iter()
        .map(|span| (span.track + 1, thread(span)))
        .collect();
    let threads = threads
        .into_iter()
        .map(|(pid, (tid, name))| label("thread_name", pid, tid, name));
    let warning = spans.first().filter(|_| *dropped > 0).map(|oldest| {
        let name = format!("{dropped} earlier entries were dropped");
        json!({"name": name, "ph": "i", "s": "g", "ts": micros(oldest.timing.start_nanos)})
    });
    let events = processes.chain(threads).chain(warning);

    write!(
        file,
        r#"{{"otherData":{{"dropped":{dropped}}},"traceEvents":["#
    )?;
    for (index, event) in events
        .chain(spans.iter().map(|span| slice(timeline, span)))
        .enumerate()
    {
        write!(file, "{}\n{event}", if index == 0 { "" } else { "," })?;
    }
    writeln!(file, "\n]}}")?;
    file.flush()
}

/// A thread id that no other process has, as Perfetto wants, and its name.
fn thread(span: &Span) -> (u64, String) {
    let (kind, name) = match span.activity {
        Activity::Task => (0, format!("slot {}", span.timing.thread)),
        Activity::ActorCall => (1, "actor".into()),
        Activity::Fetch => (2, format!("fetch {}", span.timing.thread)),
        Activity::Loss => (3, "lost".into()),
    };
    (
        (u64::from(span.track) + 1) << 18 | kind << 16 | u64::from(span.timing.thread),
        name,
    )
}

fn label(what: &str, pid: u32, tid: u64, name: String) -> Value {
    json!({"name": what, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}})
}

fn slice(timeline: &Timeline, span: &Span) -> Value {
    let function = &timeline.names[span.name as usize];
    let (category, name) = match span.activity {
        Activity::Task => ("task", function.clone()),
        Activity::ActorCall => ("actor", function.clone()),
        Activity::Fetch => ("fetch", format!("fetch for {function}")),
        Activity::Loss => ("lost", format!("lost {function}")),
    };
    json!({
        "name": name, "cat": category, "ph": "X", "pid": span.track + 1, "tid": thread(span).0,
        "ts": micros(span.timing.start_nanos), "dur": micros(span.timing.nanos),
        "args": span.error.as_ref().map_or(json!({}), |error| json!({"error": error})),
    })
}

fn micros(nanos: u64) -> f64 {
    nanos as f64 / 1e3
}
