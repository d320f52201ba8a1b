//! How much a store may hold when nobody has said, and what it may map. Linux only.

use std::fs;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use nix::sys::sysinfo::sysinfo;

/// What a job needs beside its stores and tasks: the processes themselves, and the values that the
/// head and the driver keep inline.
const RESERVED_BYTES: u64 = 192 << 20;

/// A process's part of the memory that the stores of a host may use.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    /// A process of a cluster, which does not know its neighbours.
    Whole,
    /// A quarter.
    LocalDriver,
    /// The rest, divided among so many workers.
    LocalWorker { workers: usize },
}

impl Share {
    fn of(self, bytes: u64) -> u64 {
        match self {
            Self::Whole => bytes,
            Self::LocalDriver => bytes / 4,
            Self::LocalWorker { workers } => bytes / 4 * 3 / workers.max(1) as u64,
        }
    }
}

/// Half of the folder, but no more than this process's share of a third of the memory. Shared
/// memory counts against a container's limit, and tasks need the rest.
pub(super) fn default(folder: &Path, share: Share) -> u64 {
    let memory = memory_limit();
    let for_stores = (memory / 3).min(memory.saturating_sub(RESERVED_BYTES) / 2);
    // Whoever limits the address space means to limit memory.
    let for_stores = for_stores.min(ulimit(Resource::RLIMIT_AS).unwrap_or(u64::MAX) / 8);
    share
        .of(for_stores)
        .min(folder_bytes(folder) / 2)
        // A store's file is twice its budget.
        .min(ulimit(Resource::RLIMIT_FSIZE).unwrap_or(u64::MAX) / 4)
}

/// The address space of this process, if it is scarce.
pub(super) fn address_space() -> Option<u64> {
    let of_32_bits = (usize::BITS < 64).then_some(3 << 30);
    let limits = ulimit(Resource::RLIMIT_AS).into_iter().chain(of_32_bits);
    limits.min()
}

/// The memory of the host, or of our cgroup if that is less.
#[allow(clippy::useless_conversion, reason = "its width depends on the target")]
pub(crate) fn memory_limit() -> u64 {
    let host = sysinfo().map_or(u64::MAX, |info| info.ram_total().into());
    cgroup_limit().map_or(host, |limit| limit.min(host))
}

#[allow(clippy::useless_conversion, reason = "its width depends on the target")]
fn folder_bytes(folder: &Path) -> u64 {
    let size = statvfs(folder)
        .map_or_default(|stats| u64::from(stats.blocks()) * u64::from(stats.fragment_size()));
    // A ramfs, and a tmpfs with `size=0`, have no limit and report no blocks.
    if size == 0 { u64::MAX } else { size }
}

#[allow(clippy::useless_conversion, reason = "its width depends on the target")]
fn ulimit(resource: Resource) -> Option<u64> {
    let (soft, _) = getrlimit(resource).ok()?;
    (soft != RLIM_INFINITY).then_some(soft.into())
}

fn cgroup_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    lowest_limit(Path::new("/sys/fs/cgroup"), &memberships)
}

/// The lowest limit of our cgroup and those above it, in either version of the interface.
fn lowest_limit(root: &Path, memberships: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, files): (_, &[&str]) = match controllers {
            // Past `memory.high` the kernel throttles the group, and shared memory cannot be
            // reclaimed to end that.
            "" => (root.to_owned(), &["memory.max", "memory.high"]),
            "memory" => (root.join("memory"), &["memory.limit_in_bytes"]),
            _ => return None,
        };
        Path::new(group)
            .ancestors()
            .flat_map(|group| files.iter().map(move |file| group.join(file)))
            .filter_map(|file| {
                fs::read_to_string(root.join(file))
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
            })
            .min()
    };
    memberships.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_any_ancestor_counts_whether_max_or_high() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("slice/unit")).unwrap();
        let set = |file: &str, limit: &str| fs::write(root.path().join(file), limit).unwrap();
        let limit = || lowest_limit(root.path(), "0::/slice/unit\n");
        set("slice/unit/memory.max", "max\n");
        assert_eq!(limit(), None);
        set("slice/unit/memory.max", "3000\n");
        assert_eq!(limit(), Some(3000));
        set("slice/memory.high", "2000\n");
        assert_eq!(limit(), Some(2000));
    }
}
