//! What must hold of the objects between any two events.

use super::{Objects, State};
use crate::id::{CallId, ObjectId, PeerId};

impl Objects {
    /// `pinned` has each object once for each pin that another table keeps.
    pub(in crate::head) fn check(
        &self,
        pinned: &[ObjectId],
        is_unfinished: impl Fn(CallId) -> bool,
        is_member: impl Fn(PeerId) -> bool,
    ) {
        let mut inline_bytes = 0;
        let mut stored_totals = (0, 0);
        let mut pins = 0;
        for (id, object) in self.objects.iter() {
            if object.pins > 0 {
                let count = pinned.iter().filter(|&&other| other == id).count();
                assert_eq!(object.pins as usize, count, "the pins of {id:?}");
                pins += count;
            }
            assert!(!object.is_garbage(), "nobody needs {id:?}");
            match &object.state {
                State::Pending(_) => {
                    assert!(
                        self.maker(id).is_some_and(&is_unfinished),
                        "nothing makes {id:?}"
                    );
                }
                State::Inline(bytes) => inline_bytes += bytes.len() as u64,
                State::Stored(stored, _) => {
                    let holder = stored.holder().peer;
                    assert!(is_member(holder), "{id:?} went with its holder");
                    assert!(self.held_by(holder).any(|held| held == id));
                    stored_totals = (stored_totals.0 + 1, stored_totals.1 + stored.len);
                }
                State::Failed(_) => {}
            }
        }
        assert_eq!(pins, pinned.len(), "some of {pinned:?} are not pinned");
        assert_eq!(self.inline_bytes, inline_bytes);
        assert_eq!(self.holders.totals(), stored_totals);
        assert!(self.holders.copied().all(|id| self.contains(id)));
    }
}
