//! Where the processes of one host find each other's Unix sockets.
//!
//! On a cluster that is the store's folder: reaching a holder through it is the proof that it shares
//! memory with us. Local mode needs no proof, and has no other way to a holder. So its sockets have
//! no files, which a logout or a cleaner of temporary folders could remove.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::stream::{Listener, Stream};
use crate::id::{PeerId, random_bytes};
use crate::linux::descriptors::path_of;
use crate::linux::socket::{connect_abstract, is_own_user, listen_abstract};
use crate::util::hex;

const PREFIX: &str = "dista-";
/// The socket of local mode's head.
pub(crate) const HEAD_SOCKET: &str = "head.sock";
/// A younger entry may belong to a process that is still starting.
const SWEEP_AGE: Duration = Duration::from_secs(5);

pub(crate) enum Rendezvous {
    Folder(File),
    Run(RunId),
}

/// Sets the sockets of one local runtime apart from those of others.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct RunId([u8; 8]);

impl RunId {
    pub(crate) fn random() -> Self {
        Self(random_bytes())
    }

    /// The full name of this run's socket `name`.
    pub(crate) fn address(self, name: &str) -> String {
        format!("{PREFIX}{}/{name}", hex(&self.0))
    }
}

/// The name of a holder's socket.
pub(crate) fn socket_name(holder: PeerId) -> String {
    format!("{PREFIX}{holder}.sock")
}

/// A socket's path may have only 107 bytes, so it starts at the open folder.
fn path_in(folder: &File, name: &str) -> PathBuf {
    path_of(folder).join(name)
}

impl Rendezvous {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self::Folder)
    }

    pub(crate) fn listen(&self, name: &str) -> io::Result<Listener> {
        match self {
            Self::Folder(folder) => {
                let path = path_in(folder, name);
                let listener = UnixListener::bind(&path)?;
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
                Ok(Listener::Unix(listener))
            }
            Self::Run(run) => listen_abstract(&run.address(name)).map(Listener::OwnUser),
        }
    }

    pub(crate) fn connect(&self, name: &str) -> io::Result<Stream> {
        match self {
            Self::Folder(folder) => Stream::unix(UnixStream::connect(path_in(folder, name))?),
            Self::Run(run) => {
                let socket = connect_abstract(&run.address(name))?;
                // Anybody may take the name of a process that has ended.
                is_own_user(&socket).ok_or(ErrorKind::ConnectionRefused)?;
                Stream::unix(socket)
            }
        }
    }

    pub(crate) fn remove(&self, name: &str) {
        if let Self::Folder(folder) = self {
            let _ = fs::remove_file(path_in(folder, name));
        }
    }

    /// Removes what killed processes have left: sockets that nobody has open.
    pub(crate) fn sweep(&self) {
        let Self::Folder(folder) = self else {
            return;
        };
        for entry in fs::read_dir(path_of(folder))
            .into_iter()
            .flatten()
            .flatten()
        {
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
            }
        }
    }
}

/// Probes with a datagram socket. A live listener gives another error, and notices nothing.
fn is_abandoned(socket: &Path) -> bool {
    let attempt = UnixDatagram::unbound().and_then(|probe| probe.connect(socket));
    attempt.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
