//! Which task made which call, and which of those calls have killed workers.
//!
//! A child that crashes often takes its waiting parent with it. The parent runs again and makes the
//! same call under a new id, which must not have new retries: the parent would never get the error.
//! So a child is recognised by its *path*, and its deaths are kept for as long as its root lives.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Spec;
use crate::id::CallId;

#[derive(Default)]
pub(super) struct Families {
    /// For the current attempt at each task that has made calls.
    children_of: FxHashMap<CallId, Children>,
    /// By root.
    crashes: FxHashMap<CallId, FxHashMap<Path, CrashRecord>>,
}

#[derive(Default)]
struct Children {
    unfinished: BTreeSet<CallId>,
    made: u64,
}

/// Where a call stands among the tasks that it descends from.
pub(super) struct Lineage {
    pub(super) parent: CallId,
    /// The first of those tasks.
    pub(super) root: CallId,
    pub(super) depth: u16,
    path: Path,
}

/// A digest of a call's function, its arguments and its position among its parent's calls, and of
/// the same for each ancestor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Path(u64);

pub(super) struct CrashRecord {
    pub(super) deaths: u16,
    /// How the last worker went.
    pub(super) how: String,
}

impl Families {
    /// `ancestry` is the parent's own lineage.
    pub(super) fn add_child(
        &mut self,
        parent: CallId,
        ancestry: Option<&Lineage>,
        id: CallId,
        spec: &Spec,
    ) -> Lineage {
        let children = self.children_of.entry(parent).or_default();
        children.made += 1;
        // An actor must still be killed when the task that kills it is cancelled.
        if spec.target.is_work() {
            children.unfinished.insert(id);
        }
        let position = (ancestry.map(|it| it.path), children.made);
        Lineage {
            parent,
            root: ancestry.map_or(parent, |it| it.root),
            depth: ancestry.map_or(1, |it| it.depth.saturating_add(1)),
            path: Path(FxBuildHasher.hash_one((position, spec.function, &spec.arguments[..]))),
        }
    }

    pub(super) fn take_children(&mut self, parent: CallId) -> BTreeSet<CallId> {
        self.children_of
            .remove(&parent)
            .map_or_default(|children| children.unfinished)
    }

    #[inline]
    pub(super) fn remove(&mut self, id: CallId, lineage: Option<&Lineage>, has_succeeded: bool) {
        if self.is_empty() {
            return;
        }
        self.children_of.remove(&id);
        self.crashes.remove(&id);
        let Some(lineage) = lineage else { return };
        if let Some(siblings) = self.children_of.get_mut(&lineage.parent) {
            siblings.unfinished.remove(&id);
        }
        if has_succeeded && let Some(crashes) = self.crashes.get_mut(&lineage.root) {
            crashes.remove(&lineage.path);
        }
    }

    pub(super) fn crash_record(&self, lineage: &Lineage) -> Option<&CrashRecord> {
        self.crashes.get(&lineage.root)?.get(&lineage.path)
    }

    pub(super) fn record_crash(&mut self, lineage: &Lineage, deaths: u16, how: &str) {
        let record = CrashRecord {
            deaths,
            how: how.to_owned(),
        };
        self.crashes
            .entry(lineage.root)
            .or_default()
            .insert(lineage.path, record);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.children_of.is_empty() && self.crashes.is_empty()
    }
}
