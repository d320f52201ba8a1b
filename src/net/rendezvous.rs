//! A folder in which the processes of one host find each other's Unix sockets.
//!
//! Reaching a holder through the store's folder is the proof that it shares memory with us.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::stream::{Listener, Stream};
use crate::id::{PeerId, unique_name};

const PREFIX: &str = "dista-";
/// The socket of the head, in the private folder of local mode.
pub(crate) const HEAD_SOCKET: &str = "head.sock";
/// A younger entry may belong to a process that is still starting.
const SWEEP_AGE: Duration = Duration::from_secs(5);

pub(crate) struct Rendezvous {
    folder: File,
}

/// The name of a holder's socket.
pub(crate) fn socket_name(holder: PeerId) -> String {
    format!("{PREFIX}{holder}.sock")
}

/// A name for the private folder of one local runtime.
pub(crate) fn folder_name() -> String {
    format!("{PREFIX}{}.run", unique_name())
}

impl Rendezvous {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(|folder| Self { folder })
    }

    /// A socket's path may have only 107 bytes, so it starts at the open folder.
    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new("/proc/self/fd")
            .join(self.folder.as_raw_fd().to_string())
            .join(name)
    }

    pub(crate) fn listen(&self, name: &str) -> io::Result<Listener> {
        let listener = UnixListener::bind(self.path(name))?;
        fs::set_permissions(self.path(name), Permissions::from_mode(0o600))?;
        Ok(Listener::Unix(listener))
    }

    pub(crate) fn connect(&self, name: &str) -> io::Result<Stream> {
        Stream::unix(UnixStream::connect(self.path(name))?)
    }

    pub(crate) fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }

    /// Removes what killed processes have left: sockets that nobody has open, and their folders.
    pub(crate) fn sweep(&self) {
        for entry in fs::read_dir(self.path("")).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let path = entry.path();
            let is_old = || {
                let made = entry.metadata().and_then(|metadata| metadata.modified());
                made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > SWEEP_AGE))
            };
            let Some(name) = name
                .to_str()
                .filter(|name| name.starts_with(PREFIX) && is_old())
            else {
                continue;
            };
            if name.ends_with(".sock") && is_abandoned(&path) {
                let _ = fs::remove_file(path);
            } else if name.ends_with(".run") && is_abandoned(&path.join(HEAD_SOCKET)) {
                let _ = fs::remove_dir_all(path);
            }
        }
    }
}

/// Probes with a datagram socket. A live listener gives another error, and notices nothing.
fn is_abandoned(socket: &Path) -> bool {
    let attempt = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    attempt.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
