//! This process's descriptors, and the paths that name them.

use std::fs::{self, File};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::libc;

const FOLDER: &str = "/proc/self/fd";

/// A path that leads to `file`, whether or not it still has a name.
pub(crate) fn path_of(file: impl AsFd) -> PathBuf {
    Path::new(FOLDER).join(file.as_fd().as_raw_fd().to_string())
}

/// Holds on to a file that cannot be opened, such as a socket, for [`path_of`].
pub(crate) fn pin(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)
}

/// The descriptor through which `path` leads, in whichever process opens it.
pub(crate) fn named_by(path: &Path) -> Option<RawFd> {
    // Every path that is sent comes here, and comparing components is slow.
    if !matches!(
        path.as_os_str().as_encoded_bytes(),
        [b'/', b'd' | b'p', b'e' | b'r', ..]
    ) {
        return None;
    }
    if path == Path::new("/dev/stdin") {
        return Some(libc::STDIN_FILENO);
    }
    let rest = ["/dev/fd", FOLDER, "/proc/thread-self/fd"]
        .into_iter()
        .find_map(|folder| path.strip_prefix(folder).ok())?;
    rest.iter().next()?.to_str()?.parse().ok()
}

/// Keeps a descriptor's number taken. It reads as empty, as `/dev/null` does. But it cannot be
/// opened by name, so a path such as `/dev/fd/63` gives an error rather than no data.
pub(crate) fn placeholder() -> io::Result<UnixStream> {
    let (socket, peer) = UnixStream::pair()?;
    // Closing would not do, if another thread is starting a child that has a copy.
    peer.shutdown(Shutdown::Both)?;
    Ok(socket)
}

/// Those that are open. Other threads may change that at any time.
pub(super) fn list() -> io::Result<Vec<RawFd>> {
    let entries = fs::read_dir(FOLDER)?;
    Ok(entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect())
}

/// Whether it stays open in a program that this one starts.
pub(super) fn is_inheritable(number: RawFd) -> bool {
    // SAFETY: this only reads flags, and fails for a number that is not open.
    let flags = unsafe { libc::fcntl(number, libc::F_GETFD) };
    flags >= 0 && flags & libc::FD_CLOEXEC == 0
}

/// Whether it is stdout, stderr, or a log that the shell has opened, as with `3>>log`.
pub(crate) fn is_output(number: RawFd) -> bool {
    if matches!(number, libc::STDOUT_FILENO | libc::STDERR_FILENO) {
        return true;
    }
    // SAFETY: this only reads flags, and fails for a number that is not open.
    let flags = unsafe { libc::fcntl(number, libc::F_GETFL) };
    number != libc::STDIN_FILENO
        && flags >= 0
        && flags & libc::O_APPEND != 0
        && is_inheritable(number)
}
