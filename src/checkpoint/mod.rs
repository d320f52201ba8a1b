//! Keeps actors' states where they outlive workers: in a directory or an S3 bucket.
//!
//! A checkpoint is whole and durable once `write` returns, and `read` gives back exactly the state
//! that was asked for or an error. Names are flat and follow from the actor and the serial, so
//! nothing is ever listed.

mod directory;
mod format;
#[cfg(feature = "s3")]
mod s3;

use std::fmt::{self, Display};
use std::io;

use self::directory::Directory;
use crate::error::{Error, ErrorKind, Result};

/// Says which state a checkpoint holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label<'a> {
    pub(crate) actor: u64,
    /// Tells an actor's checkpoints apart. Two writers must never share one.
    pub(crate) serial: u64,
    pub(crate) type_name: &'a str,
    /// How many calls the state covers.
    pub(crate) calls: u64,
}

impl Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            actor,
            serial,
            type_name,
            calls,
        } = self;
        write!(
            f,
            "checkpoint {serial} of actor {actor} ({type_name}) at call {calls}"
        )
    }
}

/// A place that keeps files by name.
trait Storage: Send + Sync {
    /// The file's path or URI, for messages.
    fn locate(&self, name: &str) -> String;

    /// Stores all of `parts` as one file, or none of them.
    fn put(&self, name: &str, parts: &[&[u8]]) -> io::Result<()>;

    fn get(&self, name: &str) -> io::Result<Vec<u8>>;

    /// Succeeds if there is no such file.
    fn delete(&self, name: &str) -> io::Result<()>;
}

/// The place that `DISTA_CHECKPOINT_URI` names. Its methods block.
pub(crate) struct Checkpoints(Box<dyn Storage>);

impl Checkpoints {
    /// Checks `uri` and the settings that go with it. Creates nothing and uses no network.
    pub(crate) fn open(uri: &str) -> Result<Self> {
        // A mistyped URI may hold a password, so it is not repeated.
        storage(uri)
            .map(Self)
            .map_err(|why| Error::config(format!("DISTA_CHECKPOINT_URI: {why}")))
    }

    pub(crate) fn write(&self, label: &Label, state: &[u8]) -> Result<()> {
        let name = file_name(label.actor, label.serial);
        let (header, checksum) = format::wrap(label, state);
        let written = self.0.put(&name, &[&header, state, &checksum]);
        written.map_err(|cause| {
            let remedy = match cause.kind() {
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                    "; set DISTA_CHECKPOINT_URI to a folder that the workers can write"
                }
                _ => "",
            };
            self.error(
                ErrorKind::Io,
                "write",
                &name,
                format_args!("{cause}{remedy}"),
            )
        })
    }

    /// The state that was written with this very label.
    pub(crate) fn read(&self, label: &Label) -> Result<Vec<u8>> {
        let name = file_name(label.actor, label.serial);
        let file = self
            .0
            .get(&name)
            .map_err(|why| self.error(ErrorKind::Io, "read", &name, why))?;
        format::unwrap(label, file).map_err(|why| self.error(ErrorKind::Codec, "use", &name, why))
    }

    /// Removes a checkpoint, or what an interrupted write left of it, if there is either.
    pub(crate) fn delete(&self, actor: u64, serial: u64) -> Result<()> {
        let name = file_name(actor, serial);
        self.0
            .delete(&name)
            .map_err(|cause| self.error(ErrorKind::Io, "delete", &name, cause))
    }

    fn error(&self, kind: ErrorKind, verb: &str, name: &str, cause: impl Display) -> Error {
        Error::new(
            kind,
            format!("cannot {verb} checkpoint {}: {cause}", self.0.locate(name)),
        )
    }
}

fn file_name(actor: u64, serial: u64) -> String {
    format!("actor-{actor}-{serial}.checkpoint")
}

fn storage(uri: &str) -> Result<Box<dyn Storage>, String> {
    let (scheme, rest) = uri.split_once(':').unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    match (scheme.as_str(), rest.strip_prefix("//")) {
        #[cfg(feature = "s3")]
        ("s3", Some(place)) => {
            let environment = |name: &str| std::env::var(name).ok();
            Ok(Box::new(s3::S3::open(
                place,
                &environment,
                s3::Timeouts::DEFAULT,
            )?))
        }
        #[cfg(not(feature = "s3"))]
        ("s3", Some(_)) => Err("s3:// needs dista's cargo feature `s3`".into()),
        ("file", path) => match path.map_or(rest, |path| path.trim_start_matches("localhost")) {
            path if path.starts_with('/') => Ok(Box::new(Directory::open(path)?)),
            _ => Err("file:// needs an absolute path, as in file:///var/lib/dista".into()),
        },
        ("s3", None) | (_, Some(_)) => {
            Err("expected a directory, file:///path or s3://bucket/prefix".into())
        }
        _ => Ok(Box::new(Directory::open(uri)?)),
    }
}

#[cfg(test)]
const LABEL: Label = Label {
    actor: 7,
    serial: 2,
    type_name: "app::Counter",
    calls: 11,
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_has_several_spellings() {
        for uri in ["/a/b", "file:///a/b", "FILE://localhost/a/b/", "file:/a/b"] {
            assert_eq!(storage(uri).unwrap().locate("c"), "/a/b/c");
        }
        let relative = std::env::current_dir().unwrap().join("at-12:30/c");
        assert_eq!(
            storage("at-12:30").unwrap().locate("c"),
            relative.to_str().unwrap()
        );
    }

    #[test]
    fn a_bad_uri_names_the_variable_and_is_not_repeated() {
        let a_file = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        let with_password = "s3://me:hunter2@b";
        for uri in [
            "",
            "~/b",
            "gs://b",
            "file://here",
            "s3:/b",
            "s3://",
            with_password,
            a_file,
        ] {
            let error = Checkpoints::open(uri).err().expect(uri);
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(
                error.to_string().starts_with("DISTA_CHECKPOINT_URI: "),
                "{error}"
            );
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_names_the_variable() {
        // Not even root can make a folder here.
        let error = Checkpoints::open("/sys/dista")
            .unwrap()
            .write(&LABEL, b"")
            .unwrap_err();
        assert!(
            error.to_string().contains("set DISTA_CHECKPOINT_URI"),
            "{error}"
        );
    }

    #[test]
    #[cfg(not(feature = "s3"))]
    fn s3_names_its_feature() {
        assert!(
            storage("s3://bucket")
                .err()
                .unwrap()
                .contains("feature `s3`")
        );
    }
}
