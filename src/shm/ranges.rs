//! A set of free byte ranges.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Range {
    pub(super) start: u64,
    pub(super) len: u64,
}

/// Neighbours are merged, and the smallest range that fits is used first.
#[derive(Default)]
pub(super) struct Ranges {
    by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
}

impl Ranges {
    pub(super) fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    pub(super) fn insert(&mut self, Range { mut start, mut len }: Range) {
        if let Some((&before, &its_len)) = self.by_start.range(..start).next_back()
            && before + its_len == start
        {
            len += self.remove(before);
            start = before;
        }
        if self.by_start.contains_key(&(start + len)) {
            len += self.remove(start + len);
        }
        self.by_start.insert(start, len);
        self.by_len.insert((len, start));
    }

    pub(super) fn take(&mut self, len: u64) -> Option<Range> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        let spare = self.remove(start) - len;
        if spare > 0 {
            self.insert(Range {
                start: start + len,
                len: spare,
            });
        }
        Some(Range { start, len })
    }

    /// Takes the smallest range, or `limit` bytes of it.
    pub(super) fn take_smallest(&mut self, limit: u64) -> Option<Range> {
        self.take(self.by_len.first()?.0.min(limit))
    }

    fn remove(&mut self, start: u64) -> u64 {
        let len = self.by_start.remove(&start).expect("a range of this set");
        self.by_len.remove(&(len, start));
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_byte_is_given_out_twice_and_all_merge_again() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut free = Ranges::default();
            let mut taken = Vec::<Range>::new();
            free.insert(Range {
                start: 0,
                len: 1000,
            });
            for _ in 0..300 {
                if random.bool() && !taken.is_empty() {
                    free.insert(taken.swap_remove(random.usize(..taken.len())));
                } else if let Some(new) = free.take(random.u64(1..100)) {
                    let is_apart = |old: &Range| {
                        old.start + old.len <= new.start || new.start + new.len <= old.start
                    };
                    assert!(taken.iter().all(is_apart), "seed {seed}");
                    taken.push(new);
                }
            }
            for range in taken {
                free.insert(range);
            }
            assert_eq!(
                free.take(1000),
                Some(Range {
                    start: 0,
                    len: 1000
                }),
                "seed {seed}"
            );
        }
    }
}
