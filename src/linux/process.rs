//! This process's name, threads and children.

use std::{fs, io};

use nix::sys::prctl::set_child_subreaper;
use nix::unistd::Pid;

const NAME: &str = "/proc/self/comm";

/// The name that `ps` shows. The kernel cuts it at 15 bytes, which may be within a character.
pub(crate) fn name() -> Vec<u8> {
    let mut name = fs::read(NAME).unwrap_or_default();
    name.pop_if(|last| *last == b'\n');
    name
}

pub(crate) fn set_name(name: &[u8]) {
    // The name is only for people.
    let _ = fs::write(NAME, name);
}

/// Whether the calling thread is the only one. If so, it stays the only one until it starts another.
pub(crate) fn has_one_thread() -> bool {
    fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

/// From now on, a descendant whose parent ends becomes a child of this process.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(true)?)
}

/// The children of the main thread, which is the one that adopts orphans.
pub(crate) fn children() -> Vec<Pid> {
    let list = format!("/proc/self/task/{}/children", std::process::id());
    fs::read_to_string(list)
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|pid| pid.parse().ok().map(Pid::from_raw))
        .collect()
}
