//! Getting a process without threads, from a program that may have some. Linux only.
//!
//! A child that is forked beside other threads inherits their locks, held for ever. So only a
//! program with one thread and no signal handlers forks. Any other runs its own executable again,
//! which becomes the supervisor before `main`.

use std::ffi::{OsStr, c_char, c_int};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, slice};

use nix::libc;
use nix::unistd::{ForkResult, Pid, fork};

use super::supervisor;
use crate::error::{Error, Result};
use crate::net::stream::Stream;
use crate::process::{exit, flush_output};
use crate::registry::is_in_main_executable;

/// Set for the executable's second run, whose standard input is the lifeline.
const MARKER: &str = "DISTA_SUPERVISOR";

/// Starts a supervisor. Returns its id, and our end of the lifeline.
pub(super) fn supervisor() -> Result<(Pid, Stream)> {
    let failed = |cause| Error::io("cannot start local mode", cause);
    let (ours, theirs) = UnixStream::pair().map_err(failed)?;
    let pid = if is_safe_to_fork() {
        by_fork(theirs)
    } else if is_in_main_executable() {
        by_exec(theirs)
    } else {
        return Err(Error::config(
            "dista is in a shared library of a program that has threads or signal handlers, so local \
             mode cannot make workers; start the runtime before those, or set DISTA_HEAD",
        ));
    };
    Ok((pid.map_err(failed)?, Stream::Unix(ours)))
}

fn is_safe_to_fork() -> bool {
    // Rust catches these two to report stack overflows, and the C library keeps 32 to 34.
    const HARMLESS: u64 = 1 << (libc::SIGSEGV - 1) | 1 << (libc::SIGBUS - 1) | 0b111 << 31;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::trim)
    };
    let handled = field("SigCgt:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    field("Threads:") == Some("1") && handled.is_some_and(|signals| signals & !HARMLESS == 0)
}

fn by_fork(lifeline: UnixStream) -> io::Result<Pid> {
    // Or each child would write it again.
    flush_output();
    // SAFETY: this process has one thread, so the child may do anything.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => become_supervisor(lifeline),
    }
}

fn by_exec(lifeline: UnixStream) -> io::Result<Pid> {
    // Naming the hook keeps it in the executable.
    std::hint::black_box(&BEFORE_MAIN);
    let (mut command, mut arguments) = (Command::new("/proc/self/exe"), env::args_os());
    command
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .process_group(0);
    // The kernel cuts the name at 15 bytes, which may be inside a character.
    let name = fs::read("/proc/self/comm")?;
    command.env(MARKER, OsStr::from_bytes(name.trim_ascii_end()));
    Ok(Pid::from_raw(
        command.stdin(OwnedFd::from(lifeline)).spawn()?.id() as i32,
    ))
}

type Constructor = extern "C" fn(c_int, *const *const c_char, *const *const c_char);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: Constructor = before_main;

extern "C" fn before_main(
    count: c_int,
    arguments: *const *const c_char,
    environment: *const *const c_char,
) {
    unsafe extern "C" {
        static __init_array_end: [Constructor; 0];
    }

    let Some(name) = env::var_os(MARKER) else {
        return;
    };
    // SAFETY: no other thread exists yet.
    unsafe { env::remove_var(MARKER) };
    let _ = fs::write("/proc/self/comm", name.as_encoded_bytes());

    // We never return, and tasks may rely on the static constructors that come after ours.
    let next = (&raw const BEFORE_MAIN).expose_provenance() + size_of::<Constructor>();
    let later = ((&raw const __init_array_end).addr() - next) / size_of::<Constructor>();
    // SAFETY: the linker has laid out constructors from ours up to that symbol.
    for constructor in unsafe { slice::from_raw_parts(next as *const Constructor, later) } {
        constructor(count, arguments, environment);
    }
    match io::stdin().as_fd().try_clone_to_owned() {
        Ok(lifeline) => become_supervisor(lifeline.into()),
        Err(_) => exit(1),
    }
}

fn become_supervisor(lifeline: UnixStream) -> ! {
    supervisor::in_child(|| {
        let_go_of_descriptors(lifeline.as_raw_fd())?;
        supervisor::run(Stream::Unix(lifeline))
    })
}

/// Holding the program's pipes, sockets and locks would keep them from ever closing. They are
/// pointed at `/dev/null` rather than closed, because a static may still name them. A file that is
/// open for appending is a log, and stays.
fn let_go_of_descriptors(lifeline: RawFd) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let numbers = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let kept = [
        libc::STDOUT_FILENO,
        libc::STDERR_FILENO,
        lifeline,
        null.as_raw_fd(),
    ];
    for number in numbers
        .filter(|number| !kept.contains(number))
        .collect::<Vec<RawFd>>()
    {
        // SAFETY: every descriptor stays open and valid for whatever owns it.
        unsafe {
            let flags = libc::fcntl(number, libc::F_GETFL);
            if flags >= 0 && (flags & libc::O_APPEND == 0 || number == libc::STDIN_FILENO) {
                libc::dup3(
                    null.as_raw_fd(),
                    number,
                    if number == libc::STDIN_FILENO {
                        0
                    } else {
                        libc::O_CLOEXEC
                    },
                );
            }
        }
    }
    Ok(())
}
