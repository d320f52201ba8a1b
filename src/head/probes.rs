//! Readers that have failed to fetch a value, and wait to learn whether its holder lives.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::effect::Effects;
use super::objects::Objects;
use crate::error::Error;
use crate::id::{ObjectId, PeerId};
use crate::protocol::{Answer, HolderOrder, Ticket};

#[derive(Default)]
pub(super) struct Probes {
    /// For each holder, one question for each probe that it has not answered.
    open: FxHashMap<PeerId, VecDeque<Question>>,
}

/// Where are these values now?
pub(super) struct Question {
    pub(super) reader: PeerId,
    pub(super) ticket: Ticket,
    pub(super) ids: Vec<ObjectId>,
}

impl Question {
    fn answer(self, objects: &Objects, effects: &mut Effects) {
        let place = |id| {
            objects
                .outcome(id)
                .unwrap_or_else(|| Err(Error::released(id)))
        };
        let places = self.ids.into_iter().map(place).collect();
        effects.answer(self.reader, self.ticket, Ok(Answer::Located(places)));
    }
}

impl Probes {
    /// If a value is still with `holder`, the answer waits for that holder's word, or its death.
    pub(super) fn ask(
        &mut self,
        holder: PeerId,
        question: Question,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        let is_there = |&id: &ObjectId| {
            objects
                .stored(id)
                .is_some_and(|it| it.holder().peer == holder)
        };
        if question.ids.iter().any(is_there) {
            self.open.entry(holder).or_default().push_back(question);
            effects.send(holder, HolderOrder::Probe);
        } else {
            question.answer(objects, effects);
        }
    }

    /// Each probe answers the question that caused it, and no later one.
    pub(super) fn holder_answered(
        &mut self,
        holder: PeerId,
        objects: &Objects,
        effects: &mut Effects,
    ) {
        if let Some(question) = self.open.get_mut(&holder).and_then(VecDeque::pop_front) {
            question.answer(objects, effects);
        }
    }

    pub(super) fn holder_left(&mut self, holder: PeerId, objects: &Objects, effects: &mut Effects) {
        for question in self.open.remove(&holder).unwrap_or_default() {
            question.answer(objects, effects);
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.open.values().all(VecDeque::is_empty)
    }
}
