//! Keeps one job's change of working folder from any other job.

use std::collections::VecDeque;
use std::env;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::fchdir;

use crate::id::JobId;

/// A worker does not hear when a job ends, so it remembers the folders of this many.
const MAX_REMEMBERED: usize = 64;

/// A working folder. It can be entered again even after it was renamed.
pub(super) struct Folder {
    handle: Option<OwnedFd>,
    path: Option<PathBuf>,
}

impl Folder {
    pub(super) fn current() -> Self {
        Self {
            handle: open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok(),
            path: env::current_dir().ok(),
        }
    }

    pub(super) fn enter(&self) {
        if let Some(handle) = &self.handle {
            let _ = fchdir(handle);
        }
    }
}

/// Lets jobs take turns with one working folder.
#[derive(Default)]
pub(super) struct Turns {
    job: Option<JobId>,
    /// Where jobs had moved to when their turn ended. One of their tasks may still be waiting.
    moved: VecDeque<(JobId, Folder)>,
}

impl Turns {
    pub(super) fn switch_to(&mut self, job: JobId, home: &Folder) {
        let Some(last) = self.job.replace(job).filter(|&last| last != job) else {
            return;
        };
        if env::current_dir().ok() != home.path {
            self.moved.truncate(MAX_REMEMBERED - 1);
            self.moved.push_front((last, Folder::current()));
            home.enter();
        }
        let position = self.moved.iter().position(|(other, _)| *other == job);
        if let Some((_, folder)) = position.and_then(|position| self.moved.remove(position)) {
            folder.enter();
        }
    }
}
