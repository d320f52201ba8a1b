//! How much a store may hold when nobody has said. Linux only.

use std::fs;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statvfs::statvfs;
use nix::sys::sysinfo::sysinfo;

/// Half of the folder, but no more than this process's part of a third of the memory. Shared
/// memory counts against a container's limit, and tasks need the rest.
pub(super) fn default(folder: &Path, sharers: usize) -> u64 {
    let size = statvfs(folder).map_or_default(|stats| stats.blocks() * stats.fragment_size());
    let memory = sysinfo().map_or(u64::MAX, |info| info.ram_total());
    let memory = cgroup_limit().map_or(memory, |limit| limit.min(memory));
    // A store's file is twice its budget, and a reader maps all of each store that it reads.
    let ulimit = |resource| getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft);
    let shared = (memory / 3).min(ulimit(Resource::RLIMIT_AS) / 8);
    (size / 2)
        .min(shared / sharers as u64)
        .min(ulimit(Resource::RLIMIT_FSIZE) / 4)
}

/// The lowest limit of our cgroup and those above it, in either version of the interface.
fn cgroup_limit() -> Option<u64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| fs::read_to_string(Path::new(root).join(group).join(file)).ok();
        Path::new(group)
            .ancestors()
            .filter_map(|group| read(group)?.trim().parse().ok())
            .min()
    };
    memberships.lines().filter_map(limit).min()
}
