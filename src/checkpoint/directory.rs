//! Checkpoints as files that only their owner can read, and that a crash leaves whole or absent.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Storage;

pub(super) struct Directory(PathBuf);

impl Directory {
    pub(super) fn open(path: &str) -> Result<Self, String> {
        // An environment file or a manifest does not expand `~`, so it would become a folder.
        if Path::new(path).starts_with("~") {
            return Err("only a shell expands `~`; give the whole path".into());
        }
        // A task may change the working directory later.
        let folder = std::path::absolute(path).map_err(|error| error.to_string())?;
        match folder.ancestors().find(|path| path.exists()) {
            Some(file) if !file.is_dir() => Err(format!("{} is not a directory", file.display())),
            _ => Ok(Self(folder)),
        }
    }

    fn create(&self) -> io::Result<()> {
        let missing = self
            .0
            .ancestors()
            .take_while(|folder| !folder.exists())
            .count();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        // A new folder survives a power cut only once its parent is synced.
        for parent in self.0.ancestors().skip(1).take(missing) {
            sync_folder(parent)?;
        }
        Ok(())
    }

    fn temporary(&self, name: &str) -> PathBuf {
        self.0.join(name).with_added_extension("tmp")
    }
}

impl Storage for Directory {
    fn locate(&self, name: &str) -> String {
        self.0.join(name).display().to_string()
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> io::Result<()> {
        self.create()?;
        let temporary = self.temporary(name);
        // Reusing a file would keep its mode, or follow a link that it had been replaced with.
        remove(&temporary)?;
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary)?;
        let written = parts.iter().try_for_each(|part| file.write_all(part));
        written
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::rename(&temporary, self.0.join(name)))
            .inspect_err(|_| _ = remove(&temporary))?;
        sync_folder(&self.0)
    }

    fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(name))
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        // The temporary file goes first, so that a writer's rename cannot escape both removals.
        remove(&self.temporary(name)).and(remove(&self.0.join(name)))
    }
}

fn remove(file: &Path) -> io::Result<()> {
    ignoring(ErrorKind::NotFound, fs::remove_file(file))
}

/// Some network file systems cannot sync a folder, and leave that to their servers.
fn sync_folder(folder: &Path) -> io::Result<()> {
    ignoring(ErrorKind::InvalidInput, File::open(folder)?.sync_all())
}

fn ignoring(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == kind => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::checkpoint::{Checkpoints, LABEL, Label};

    const NAME: &str = "actor-7-2.checkpoint";

    fn open(folder: &Path) -> Checkpoints {
        Checkpoints::open(folder.to_str().unwrap()).unwrap()
    }

    fn files(folder: &Path) -> Vec<std::ffi::OsString> {
        fs::read_dir(folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect()
    }

    #[test]
    fn the_first_write_makes_a_private_folder_with_one_private_file() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("not/yet");
        let checkpoints = open(&folder);
        checkpoints.delete(7, 2).unwrap();
        assert!(files(root.path()).is_empty());

        for state in [&b"state"[..], b""] {
            checkpoints.write(&LABEL, state).unwrap();
            assert_eq!(open(&folder).read(&LABEL).unwrap(), state);
        }
        assert_eq!(files(&folder), [NAME]);
        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
        assert_eq!((mode(&folder), mode(&folder.join(NAME))), (0o700, 0o600));
    }

    #[test]
    fn a_torn_write_is_never_read_and_is_cleared_away() {
        let folder = tempfile::tempdir().unwrap();
        let checkpoints = open(folder.path());
        let tear = || fs::write(folder.path().join(format!("{NAME}.tmp")), "DISTA").unwrap();
        tear();
        assert_eq!(
            checkpoints.read(&LABEL).unwrap_err().kind(),
            crate::ErrorKind::Io
        );
        checkpoints.write(&LABEL, b"state").unwrap();
        tear();
        assert_eq!(checkpoints.read(&LABEL).unwrap(), b"state");
        checkpoints.delete(7, 2).unwrap();
        assert!(files(folder.path()).is_empty());
    }

    #[test]
    fn a_failed_write_names_the_file_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join(NAME)).unwrap();
        let error = open(folder.path()).write(&LABEL, b"state").unwrap_err();
        assert!(error.to_string().contains(NAME), "{error}");
        assert_eq!(files(folder.path()), [NAME]);
    }

    #[test]
    fn a_refusal_names_the_file_and_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        let checkpoints = open(folder.path());
        checkpoints.write(&LABEL, b"state").unwrap();
        let error = checkpoints
            .read(&Label { calls: 12, ..LABEL })
            .unwrap_err()
            .to_string();
        let file = folder.path().join(NAME);
        let start = format!(
            "cannot use checkpoint {}: it is {LABEL}, not ",
            file.display()
        );
        assert!(error.starts_with(&start), "{error}");
    }
}
