//! Where a store spills to.

use std::env;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{FsType, TMPFS_MAGIC, statfs};
use nix::unistd::{AccessFlags, access};

use crate::config::Config;

const RAMFS_MAGIC: FsType = FsType(0x8584_58f6_u32 as _);

/// The folder that is set, or else the first usual one that is on a disk. The temporary folder is
/// often a tmpfs, and spilling there would free no memory.
pub(super) fn folder(config: &Config) -> PathBuf {
    let first = config.spill_dir();
    if config.spill_dir.is_some() || is_writable_disk(&first) {
        return first;
    }
    let home = env::home_dir();
    let others = [
        Some("/var/tmp".into()),
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from),
        home.as_ref().map(|home| home.join(".cache")),
        home,
        env::current_dir().ok(),
    ];
    let mut others = others.into_iter().flatten();
    others
        .find(|folder| folder.is_absolute() && is_writable_disk(folder))
        .unwrap_or(first)
}

fn is_writable_disk(folder: &Path) -> bool {
    let is_memory = |kind| [TMPFS_MAGIC, RAMFS_MAGIC].contains(&kind);
    statfs(folder).is_ok_and(|stats| !is_memory(stats.filesystem_type()))
        && access(folder, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}
