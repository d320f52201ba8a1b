//! Running this executable again, and taking over that run before its `main`.
//!
//! The new process has our arguments and environment. What marks it is its standard input:
//! a socket to its parent, with a name that no other has. A variable would have to be removed again,
//! which is unsound once a shared library's constructor has started a thread.

use std::ffi::{CString, c_char, c_int};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::{env, fs, io, slice};

use nix::libc::STDIN_FILENO;
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::SigSet;
use nix::sys::socket::{UnixAddr, bind, getsockname};
use nix::unistd::{Pid, dup2_stdin};

use super::descriptors::{self, placeholder};
use crate::id::unique_name;

/// How the name of a rerun's standard input begins.
const MARK: &str = "dista-rerun-";
/// A rerun's own files would get these numbers, and a path such as `/dev/fd/5` that was meant for
/// one of ours would then open one of those.
const LOW_NUMBERS: RawFd = 64;

/// Starts a rerun in a process group of its own, with `variables` set. Returns its id, and a socket to it.
pub(crate) fn spawn(variables: &[(&str, String)]) -> io::Result<(Pid, UnixStream)> {
    let open = descriptors::list()?;
    let (ours, theirs) = UnixStream::pair()?;
    let name = format!("{MARK}{}", unique_name());
    bind(
        theirs.as_raw_fd(),
        &UnixAddr::new_abstract(name.as_bytes())?,
    )?;

    // Holding the program's pipes, sockets and locks would keep them from ever closing.
    let placeholder = placeholder()?;
    let mut actions = PosixSpawnFileActions::init()?;
    actions.add_dup2(theirs.as_raw_fd(), STDIN_FILENO)?;
    for number in open {
        let is_spared = [STDIN_FILENO, placeholder.as_raw_fd()].contains(&number)
            || descriptors::is_output(number);
        if !is_spared && (number < LOW_NUMBERS || descriptors::is_inheritable(number)) {
            // This fails for a number above a limit that has been lowered since, which then stays.
            let _ = actions.add_dup2(placeholder.as_raw_fd(), number);
        }
    }

    let mut attributes = PosixSpawnAttr::init()?;
    attributes.set_pgroup(Pid::from_raw(0))?;
    attributes.set_sigmask(&SigSet::empty())?;
    attributes.set_flags(
        PosixSpawnFlags::POSIX_SPAWN_SETPGROUP | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK,
    )?;
    let pid = posix_spawn(
        "/proc/self/exe",
        &actions,
        &attributes,
        &arguments()?,
        &environment(variables)?,
    )?;
    Ok((pid, ours))
}

/// As the kernel got them. If the program was started through its loader, that is the executable,
/// and `env::args` lacks the loader's own arguments.
fn arguments() -> io::Result<Vec<CString>> {
    fs::read("/proc/self/cmdline")?
        .split_inclusive(|&byte| byte == 0)
        .map(|argument| {
            Ok(CString::new(
                argument.strip_suffix(b"\0").unwrap_or(argument),
            )?)
        })
        .collect()
}

fn environment(variables: &[(&str, String)]) -> io::Result<Vec<CString>> {
    let given = variables
        .iter()
        .map(|(name, value)| (name.into(), value.into()));
    env::vars_os()
        .filter(|(name, _)| !variables.iter().any(|(given, _)| name == given))
        .chain(given)
        .map(|(name, value)| {
            let parts = [name.as_encoded_bytes(), b"=", value.as_encoded_bytes()];
            Ok(CString::new(parts.concat())?)
        })
        .collect()
}

/// Whether [`spawn`] started this process. Every start of the program pays this one system call.
pub(crate) fn is_this_process() -> bool {
    getsockname::<UnixAddr>(STDIN_FILENO).is_ok_and(|address| {
        address
            .as_abstract()
            .is_some_and(|name| name.starts_with(MARK.as_bytes()))
    })
}

/// Takes the socket to the parent off standard input, so that no child is taken for a rerun.
pub(crate) fn take_channel() -> io::Result<UnixStream> {
    let channel = io::stdin().as_fd().try_clone_to_owned()?;
    dup2_stdin(placeholder()?)?;
    Ok(channel.into())
}

/// A function that the loader calls before `main`, with the arguments and the environment.
pub(crate) type Constructor = extern "C" fn(c_int, Strings, Strings);
pub(crate) type Strings = *const *const c_char;

/// The executable's constructors that the loader would call after `own`.
///
/// # Safety
///
/// `own` must point into the `.init_array` section of the object that this code is linked into.
pub(crate) unsafe fn constructors_after(own: *const Constructor) -> &'static [Constructor] {
    unsafe extern "C" {
        static __init_array_end: [Constructor; 0];
    }

    let next = own.expose_provenance() + size_of::<Constructor>();
    let count = ((&raw const __init_array_end).addr() - next) / size_of::<Constructor>();
    // SAFETY: the linker has laid out constructors from `own` up to that symbol.
    unsafe { slice::from_raw_parts(next as *const Constructor, count) }
}
