//! One file of a store, and the ranges in it.
//!
//! A range is *cold* (it has no pages), *in use* (a [`Draft`] or an [`Extent`] owns it) or *warm*
//! (free, with its pages kept). Filling a warm range is several times faster than a cold one.
//!
//! Only dropping its owner frees a range. Every reader holds that owner: directly in this process,
//! and through a lease in another. So bytes never change under a reader.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use memmap2::{Advice, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate, posix_fallocate};
use nix::libc::O_TMPFILE;

use super::budget::address_space;
use super::copy::copy;
use super::ranges::{Range, Ranges};
use super::view::{Tier, View};
use crate::codec::{Shared, page_bytes};
use crate::id::unique_name;
use crate::util::{lock, spawn, uninterrupted};

/// Warm pages go back once nothing has been stored for this long.
const IDLE: Duration = Duration::from_secs(1);
/// The most that a memory file spans, so that a generous budget can still be mapped whole.
const MAX_SPAN_BYTES: u64 = 512 << 30;
const DISK_WRITE_BYTES: usize = 1 << 20;

pub(super) struct Arena {
    view: View,
    tier: Tier,
    budget: u64,
    space: Mutex<Space>,
}

struct Space {
    cold: Ranges,
    warm: Ranges,
    /// The bytes that are warm or in use.
    resident: u64,
    last_allocation: Instant,
    /// Whether a thread is in `trim_when_idle`.
    has_trimmer: bool,
}

fn unnamed_file(folder: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    if let Ok(file) = options.clone().custom_flags(O_TMPFILE).open(folder) {
        return Ok(file);
    }
    // Some file systems, such as NFS, have no unnamed files. A process that is killed between these
    // two calls leaves an empty file behind.
    let path = folder.join(format!("dista-{}.store", unique_name()));
    let file = options.create_new(true).open(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

impl Arena {
    pub(super) fn create(folder: &Path, tier: Tier, budget: u64) -> io::Result<Arc<Self>> {
        let file = unnamed_file(folder)?;
        let (span, whole) = match tier {
            Tier::Disk => (budget, None),
            Tier::Memory => {
                // Twice the budget leaves room for the gaps between values. Holes cost nothing.
                let span = (budget.min(MAX_SPAN_BYTES / 2) * 2)
                    .max(1)
                    .next_multiple_of(page_bytes() as u64);
                file.set_len(span)?;
                let whole = address_space().is_none().then(|| MmapRaw::map_raw(&file));
                (span, whole.transpose()?)
            }
        };
        let mut cold = Ranges::default();

        cold.insert(Range {
            start: 0,
            len: span,
        });
        let space = Space {
            cold,
            warm: Ranges::default(),
            resident: 0,
            last_allocation: Instant::now(),
            has_trimmer: false,
        };
        Ok(Arc::new(Self {
            view: View::new(file, whole),
            tier,
            budget,
            space: Mutex::new(space),
        }))
    }

    pub(super) fn allocate(self: &Arc<Self>, len: u64) -> io::Result<Draft> {
        // Ranges start on a page, so that each can give its pages back alone.
        let rounded = len.max(1).next_multiple_of(page_bytes() as u64);
        let warm = {
            let mut space = lock(&self.space);
            space.last_allocation = Instant::now();
            space.warm.take(rounded)
        };
        let range = warm.map_or_else(|| self.take_cold(rounded), Ok)?;
        Ok(Draft {
            extent: Extent {
                arena: Arc::clone(self),
                range,
                len,
            },
            written: 0,
        })
    }

    /// Whether more than one part in `parts` of the budget is taken.
    pub(super) fn is_fuller_than_one_in(&self, parts: u64) -> bool {
        lock(&self.space).resident >= self.budget / parts
    }

    fn take_cold(&self, len: u64) -> io::Result<Range> {
        if len > self.budget {
            return Err(io::ErrorKind::StorageFull.into());
        }
        // No warm range fits. Freeing as many warm bytes keeps the file within its peak of use.
        self.cool(len);
        let range = {
            let mut space = lock(&self.space);
            (space.resident + len <= self.budget).ok_or(io::ErrorKind::StorageFull)?;
            let range = space.cold.take(len).ok_or(io::ErrorKind::StorageFull)?;
            space.resident += range.len;
            range
        };
        self.reserve(range).inspect_err(|_| self.give_back(range))?;
        if let Some(whole) = &self.view.whole {
            // This only saves a fault for each page, so it may fail.
            let _ = whole.advise_range(Advice::PopulateWrite, range.start as usize, len as usize);
        }
        Ok(range)
    }

    /// Writing through a mapping into a full folder would be SIGBUS. This is an error instead.
    fn reserve(&self, range: Range) -> io::Result<()> {
        let offset = |bytes: u64| bytes.try_into().or(Err(io::ErrorKind::FileTooLarge));
        // Where offsets have 32 bits, the end must fit too.
        offset(range.start + range.len)?;
        let (start, len) = (offset(range.start)?, offset(range.len)?);
        match uninterrupted(|| posix_fallocate(&self.view.file, start, len)) {
            // musl does not emulate the call. A plain write reports a full disk by itself.
            Err(Errno::EOPNOTSUPP) if self.view.whole.is_none() => Ok(()),
            reserved => Ok(reserved?),
        }
    }

    /// Turns up to `limit` warm bytes cold.
    fn cool(&self, mut limit: u64) {
        while limit > 0 {
            let Some(range) = lock(&self.space).warm.take_smallest(limit) else {
                return;
            };
            self.give_back(range);
            limit -= range.len;
        }
    }

    /// Frees the pages of `range`. That is slow, so no lock is held meanwhile.
    fn give_back(&self, range: Range) {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // A file system without holes keeps the blocks, and the range is still good for reuse.
        let _ = fallocate(&self.view.file, punch, range.start as _, range.len as _);
        let mut space = lock(&self.space);
        space.resident -= range.len;
        space.cold.insert(range);
    }

    pub(super) fn trim(&self) {
        self.cool(u64::MAX);
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.view.file.as_raw_fd()
    }

    pub(super) fn resident_bytes(&self) -> u64 {
        lock(&self.space).resident
    }

    fn release(self: &Arc<Self>, range: Range) {
        let mut space = lock(&self.space);
        space.warm.insert(range);
        if !space.has_trimmer {
            let arena = Arc::downgrade(self);
            space.has_trimmer = spawn("janitor", move || Self::trim_when_idle(&arena)).is_ok();
        }
    }

    fn trim_when_idle(arena: &Weak<Self>) {
        loop {
            thread::sleep(IDLE / 4);
            let Some(arena) = arena.upgrade() else { return };
            if lock(&arena.space).last_allocation.elapsed() >= IDLE {
                arena.trim();
            }
            let mut space = lock(&arena.space);
            space.has_trimmer = !space.warm.is_empty();
            if !space.has_trimmer {
                return;
            }
        }
    }
}

/// A range that is being written, from its start to its end.
pub(crate) struct Draft {
    extent: Extent,
    written: u64,
}

impl Draft {
    /// The part that is not yet written, if it is mapped.
    fn unwritten(&mut self) -> Option<&mut [u8]> {
        let Extent { arena, range, len } = &self.extent;
        let whole = arena.view.whole.as_ref()?;
        let start = (range.start + self.written) as usize;
        let len = (len - self.written) as usize;
        // SAFETY: the range lies in the writable mapping, has its pages, and is this draft's alone.
        Some(unsafe { std::slice::from_raw_parts_mut(whole.as_mut_ptr().add(start), len) })
    }

    /// Fills the draft from `source`, straight into memory if it is there.
    pub(crate) fn read_from(mut self, mut source: impl Read) -> io::Result<Extent> {
        if let Some(unwritten) = self.unwritten() {
            source.read_exact(unwritten)?;
        } else {
            let mut source =
                BufReader::with_capacity(DISK_WRITE_BYTES, source.take(self.extent.len));
            if io::copy(&mut source, &mut self)? < self.extent.len {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(self.extent)
    }

    pub(crate) fn write_from<'a>(
        mut self,
        mut pieces: impl Iterator<Item = &'a [u8]>,
    ) -> io::Result<Extent> {
        pieces.try_for_each(|piece| self.write_all(piece))?;
        assert_eq!(
            self.written, self.extent.len,
            "the pieces are as long as was said"
        );
        Ok(self.extent)
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        assert!(
            self.written + bytes.len() as u64 <= self.extent.len,
            "a draft cannot grow"
        );
        let position = self.extent.range.start + self.written;
        match self.unwritten() {
            Some(unwritten) => copy(bytes, &mut unwritten[..bytes.len()]),
            None => self.extent.file().write_all_at(bytes, position)?,
        }
        self.written += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A stored value. Its bytes stay as they are until it is dropped.
pub(crate) struct Extent {
    arena: Arc<Arena>,
    range: Range,
    len: u64,
}

impl Extent {
    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn start(&self) -> u64 {
        self.range.start
    }

    pub(crate) fn tier(&self) -> Tier {
        self.arena.tier
    }

    pub(crate) fn file(&self) -> &File {
        &self.arena.view.file
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.arena.descriptor()
    }

    /// Fills `out` with the bytes from `offset` on.
    pub(crate) fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        assert!(offset + out.len() as u64 <= self.len, "a read stays inside");
        let start = self.range.start + offset;
        let Some(whole) = &self.arena.view.whole else {
            return self.file().read_exact_at(out, start);
        };
        // SAFETY: these bytes lie in the mapping, and stay as they are while this extent lives.
        out.copy_from_slice(unsafe {
            std::slice::from_raw_parts(whole.as_ptr().add(start as usize), out.len())
        });
        Ok(())
    }

    pub(crate) fn bytes(self: &Arc<Self>) -> io::Result<Shared> {
        // SAFETY: the range is written and given back only after this extent is dropped.
        unsafe {
            self.arena
                .view
                .bytes(self.range.start, self.len, Arc::clone(self))
        }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.arena.release(self.range);
    }
}
