//! The most recent calls and fetches, for the timeline, and how long all calls have taken.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::settings::Limits;
use crate::error::Error;
use crate::id::JobId;
use crate::metrics::Histogram;
use crate::protocol::{Activity, Build, FunctionId, Span, Timeline, Timing, Track};

const MAX_ERROR_BYTES: usize = 300;

pub(super) struct History {
    entries: VecDeque<(Entry, Option<Box<str>>)>,
    capacity: usize,
    dropped: u64,
    durations: Histogram,
}

/// A worker, as history remembers it.
pub(super) struct Site {
    pub(super) address: String,
    pub(super) node: String,
    pub(super) build: Rc<Build>,
}

pub(super) struct Entry {
    pub(super) job: JobId,
    pub(super) site: Rc<Site>,
    pub(super) function: FunctionId,
    pub(super) activity: Activity,
    pub(super) timing: Timing,
}

impl History {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            entries: VecDeque::new(),
            capacity: limits.history_entries,
            dropped: 0,
            durations: Histogram::default(),
        }
    }

    pub(super) fn durations(&self) -> &Histogram {
        &self.durations
    }

    #[inline]
    pub(super) fn record(&mut self, entry: Entry, error: Option<&Error>) {
        if matches!(entry.activity, Activity::Task | Activity::ActorCall) {
            self.durations.record(entry.timing.nanos);
        }
        if self.entries.len() == self.capacity {
            self.entries.pop_front();
            self.dropped += 1;
        }
        let error = error.map(|error| {
            let text = error.to_string();
            text[..text.floor_char_boundary(MAX_ERROR_BYTES)].into()
        });
        self.entries.push_back((entry, error));
    }

    /// The history of one job, or of all.
    pub(super) fn timeline(&self, job: Option<JobId>) -> Timeline {
        let mut timeline = Timeline {
            dropped: self.dropped,
            ..Timeline::default()
        };
        let mut tracks = FxHashMap::default();
        let mut names = FxHashMap::default();
        for (entry, error) in &self.entries {
            if job.is_some_and(|job| entry.job != job) {
                continue;
            }
            let Site {
                address,
                node,
                build,
            } = &*entry.site;
            let track = *tracks.entry(Rc::as_ptr(&entry.site)).or_insert_with(|| {
                timeline.tracks.push(Track {
                    address: address.clone(),
                    node: node.clone(),
                });
                timeline.tracks.len() as u32 - 1
            });
            let name = *names
                .entry((Rc::as_ptr(build), entry.function))
                .or_insert_with(|| {
                    timeline.names.push(build.name(entry.function).to_owned());
                    timeline.names.len() as u32 - 1
                });
            timeline.spans.push(Span {
                track,
                name,
                activity: entry.activity,
                timing: entry.timing,
                error: error.as_deref().map(Into::into),
            });
        }
        timeline
    }
}
