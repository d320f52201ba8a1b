//! Getting values' bytes, wherever they have gone since we heard of them.

use std::collections::BTreeMap;

use super::Session;
use crate::codec::Encoded;
use crate::error::Result;
use crate::id::ObjectId;
use crate::protocol::{Answer, Contact, Query, Value};
use crate::transfer::Keep;

/// How often a holder that the head still trusts is tried. A link may have aged, or this process
/// may have been suspended, so once is not enough.
const ATTEMPTS: u32 = 2;

/// Values that one holder is to be asked for.
struct Fetch {
    holder: Contact,
    positions: Vec<usize>,
    ids: Vec<ObjectId>,
}

impl Session {
    #[inline]
    pub(crate) fn load_one(&self, id: ObjectId, value: Value) -> Result<Encoded> {
        match value {
            Value::Inline(bytes) => Ok(Encoded::Inline(bytes)),
            stored => self.load(vec![(id, stored)], Keep::No).remove(0),
        }
    }

    /// The bytes of each value, in order. A failed fetch is referred to the head, which knows
    /// whether the value has moved or is lost.
    pub(crate) fn load(&self, values: Vec<(ObjectId, Value)>, keep: Keep) -> Vec<Result<Encoded>> {
        let mut loaded = Vec::with_capacity(values.len());
        let mut fetches = BTreeMap::new();
        let route = |fetches: &mut BTreeMap<_, Fetch>, position, id, value, attempt: u32| {
            let stored = match value {
                Value::Inline(bytes) => return Some(Ok(Encoded::Inline(bytes))),
                Value::Stored(stored) => stored,
            };
            let found = self
                .exchange
                .at_hand(id)
                .map(|bytes| bytes.map(Encoded::Shared));
            if found.is_none() {
                let holder = stored.holder().clone();
                // Each process takes the holders in an order of its own, so none is mobbed.
                let key = (
                    attempt,
                    holder.peer.number() ^ self.exchange.peer().number(),
                );
                let fetch = fetches.entry(key).or_insert(Fetch {
                    holder,
                    positions: vec![],
                    ids: vec![],
                });
                fetch.positions.push(position);
                fetch.ids.push(id);
            }
            found
        };
        for (position, (id, value)) in values.into_iter().enumerate() {
            loaded.push(route(&mut fetches, position, id, value, 1));
        }
        while let Some((
            (attempt, _),
            Fetch {
                holder,
                positions,
                ids,
            },
        )) = fetches.pop_first()
        {
            let mut failed = Vec::new();
            for ((position, &id), bytes) in positions
                .into_iter()
                .zip(&ids)
                .zip(self.exchange.fetch(&holder, &ids, keep))
            {
                if bytes.is_err() {
                    failed.push((position, id));
                }
                loaded[position] = Some(bytes.map(Encoded::Shared));
            }
            for ((position, id), now) in failed.iter().copied().zip(self.locate(&holder, &failed)) {
                let has_stayed = |value: &Value| {
                    value
                        .stored()
                        .is_some_and(|now| now.holder().peer == holder.peer)
                };
                match now {
                    Err(error) => loaded[position] = Some(Err(error)),
                    Ok(value) if has_stayed(&value) && attempt == ATTEMPTS => {}
                    Ok(value) => {
                        let attempt = if has_stayed(&value) { attempt + 1 } else { 1 };
                        loaded[position] = route(&mut fetches, position, id, value, attempt);
                    }
                }
            }
        }
        loaded
            .into_iter()
            .map(|bytes| bytes.expect("every fetch was run"))
            .collect()
    }

    fn locate(&self, holder: &Contact, failed: &[(usize, ObjectId)]) -> Vec<Result<Value>> {
        if failed.is_empty() {
            return Vec::new();
        }
        let query = Query::Locate {
            holder: holder.peer,
            ids: failed.iter().map(|&(_, id)| id).collect(),
        };
        self.ask(query).map_or_else(
            |error| vec![Err(error); failed.len()],
            Answer::into_locations,
        )
    }
}
