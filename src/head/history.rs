//! The most recent calls and fetches, for the timeline.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::error::Error;
use crate::id::Origin;
use crate::protocol::{Activity, Build, FunctionId, Span, Timeline, Timing, Track};

const MAX_ENTRIES: usize = 1 << 17;
const MAX_ERROR_BYTES: usize = 300;

/// A worker, as history remembers it.
pub(super) struct Site {
    pub(super) address: String,
    pub(super) node: String,
    pub(super) build: Rc<Build>,
}

struct Entry {
    driver: Origin,
    site: Rc<Site>,
    function: FunctionId,
    activity: Activity,
    timing: Timing,
    error: Option<Box<str>>,
}

#[derive(Default)]
pub(super) struct History {
    entries: VecDeque<Entry>,
    dropped: u64,
}

impl History {
    #[inline]
    pub(super) fn record(
        &mut self,
        driver: Origin,
        site: &Rc<Site>,
        function: FunctionId,
        activity: Activity,
        timing: Timing,
        error: Option<&Error>,
    ) {
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
            self.dropped += 1;
        }
        let error = error.map(Error::to_string);
        let error = error.map(|text| text[..text.floor_char_boundary(MAX_ERROR_BYTES)].into());
        self.entries.push_back(Entry {
            driver,
            site: Rc::clone(site),
            function,
            activity,
            timing,
            error,
        });
    }

    pub(super) fn timeline(&self, driver: Option<Origin>) -> Timeline {
        let mut timeline = Timeline {
            dropped: self.dropped,
            ..Timeline::default()
        };
        let (mut tracks, mut names) = (FxHashMap::default(), FxHashMap::default());
        for entry in self
            .entries
            .iter()
            .filter(|entry| driver.is_none_or(|driver| entry.driver == driver))
        {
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
                    timeline
                        .names
                        .push(build.functions[entry.function.0 as usize].clone());
                    timeline.names.len() as u32 - 1
                });
            let (activity, timing, error) = (
                entry.activity,
                entry.timing,
                entry.error.as_deref().map(Into::into),
            );
            timeline.spans.push(Span {
                track,
                name,
                activity,
                timing,
                error,
            });
        }
        timeline
    }
}
