//! A limit on memory that the kernel enforces, for a process and all of its children.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};

/// Stacks and the allocator's reserves take about this much address space, and no memory.
const MIN_ADDRESS_SPACE: usize = 1 << 30;

/// Drop the processes first, so that their cgroup can be removed.
pub enum Cap {
    /// All of the processes together, with their shared memory.
    Cgroup(PathBuf),
    /// Each process alone, as by `ulimit -v`.
    AddressSpace(usize),
}

impl Cap {
    /// A cgroup if this user can make one, and else `ulimit -v` of at least 1 GiB.
    pub fn new(bytes: usize) -> Self {
        Self::cgroup(bytes).unwrap_or(Self::AddressSpace(bytes.max(MIN_ADDRESS_SPACE)))
    }

    /// A new cgroup below this process's own, whose limits therefore still hold.
    pub fn cgroup(bytes: usize) -> Option<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!(
            "dista-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Relaxed)
        );
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            let (root, limit, swap) = match controllers {
                "" => ("/sys/fs/cgroup", "memory.max", "memory.swap.max"),
                "memory" => (
                    "/sys/fs/cgroup/memory",
                    "memory.limit_in_bytes",
                    "memory.swappiness",
                ),
                _ => return None,
            };
            let parent = Path::new(root).join(group);
            parent.join("cgroup.procs").exists().then_some(())?;
            let folder = parent.join(&name);
            fs::create_dir(&folder).ok()?;
            let cap = Self::Cgroup(folder.clone());
            fs::write(folder.join(limit), bytes.to_string()).ok()?;
            let _ = fs::write(folder.join(swap), "0");
            Some(cap)
        })
    }

    /// Makes `command` start under this cap.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        match self {
            Self::Cgroup(folder) => {
                let members = folder.join("cgroup.procs");
                let members = File::options().write(true).open(members).unwrap();
                // SAFETY: the child makes one system call, and allocates nothing.
                unsafe { command.pre_exec(move || (&members).write_all(b"0")) }
            }
            &Self::AddressSpace(bytes) => {
                let limit = move || Ok(setrlimit(Resource::RLIMIT_AS, bytes as _, bytes as _)?);
                // SAFETY: as above.
                unsafe { command.pre_exec(limit) }
            }
        }
    }

    /// How many processes the kernel has killed for want of memory. A retry can hide that.
    pub fn kills(&self) -> usize {
        let Self::Cgroup(folder) = self else { return 0 };
        let events = fs::read_to_string(folder.join("memory.events"))
            .or_else(|_| fs::read_to_string(folder.join("memory.oom_control")))
            .unwrap();
        let count = events
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill "));
        count.unwrap().parse().unwrap()
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        let Self::Cgroup(folder) = self else { return };
        // A driver's children end a moment after it.
        for _ in 0..500 {
            if fs::remove_dir(&folder).is_ok() {
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}
