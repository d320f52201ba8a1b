//! Refuses a path that would name another file in a worker than it does here.
//!
//! A path is never rewritten: a task may join it to another, or give it back as a key.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::Session;
use crate::codec::Sink;
use crate::error::{Error, Result};

/// A working folder, whatever it is called now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Folder {
    device: u64,
    inode: u64,
}

impl Folder {
    fn current() -> Option<Self> {
        let metadata = fs::metadata(".").ok()?;
        Some(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
        })
    }
}

impl Session {
    /// Takes the current folder as the one in which workers start a job.
    pub(crate) fn note_workers_folder(&self) {
        if let Some(folder) = Folder::current() {
            self.workers_folder.get_or_init(|| folder);
        }
    }

    /// Costs nothing unless `value` holds a path that depends on who opens it.
    #[inline]
    pub(super) fn check_paths(&self, value: &Sink<'_>) -> Result<()> {
        match value.dependent_path() {
            Some(path) => self.check_path(path),
            None => Ok(()),
        }
    }

    #[cold]
    fn check_path(&self, path: &Path) -> Result<()> {
        if path.is_absolute() {
            return Err(Error::config(format!(
                "the path {path:?} names a descriptor of this process, which workers do not have; \
                 read it here and pass the data, or save it to a file"
            )));
        }
        if self.has_left_workers_folder() {
            let caller = if self.home().is_some() {
                "a task"
            } else {
                "the driver"
            };
            return Err(Error::config(format!(
                "the path {path:?} is relative, but {caller} has changed folder since the workers \
                 started; pass `std::path::absolute(path)?`, or change folder before `start`"
            )));
        }
        Ok(())
    }

    /// Whether a task that is given a relative path would find the file that its caller means.
    pub(crate) fn check_folder(&self) -> Result<()> {
        if self.has_left_workers_folder() {
            return Err(Error::config(
                "an argument is a relative path, but another task has changed this worker's folder; \
                 pass `std::path::absolute(path)?`",
            ));
        }
        Ok(())
    }

    fn has_left_workers_folder(&self) -> bool {
        self.workers_folder
            .get()
            .is_some_and(|&theirs| Folder::current() != Some(theirs))
    }
}
