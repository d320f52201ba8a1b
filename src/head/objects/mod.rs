//! Objects: who needs each, where it is, and when it can go.
//!
//! Only its owner can have a ref to an object. So an object lives while its owner holds that ref,
//! while a call or an actor pins it, and until the call that makes it has ended.

mod holders;
#[cfg(test)]
mod invariants;

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::ops::Deref;

use rustc_hash::FxHashMap;

use self::holders::Holders;
use super::effect::{Effect, Effects};
use crate::error::{Error, ErrorKind, Result};
use crate::id::{ActorId, CallId, IdMap, Namespace, ObjectId, Owner, PeerId};
use crate::protocol::{
    Ending, FromHead, HolderOrder, Payload, Run, Settlement, Stored, Value, WorkerOrder,
};

#[derive(Default)]
pub(super) struct Objects {
    objects: IdMap<ObjectId, Object>,
    holders: Holders,
    inline_bytes: u64,
    /// For each long error text, by its address: how many objects share it.
    long_errors: FxHashMap<usize, u64>,
}

struct Object {
    state: State,
    pins: u32,
    /// Which of its call's results it is.
    part: u32,
    /// Its owner has a ref to it.
    is_held: bool,
}

// Millions may be held.
const _: () = assert!(size_of::<Object>() <= 48);

/// An object has readers for as long as it can still fail.
enum State {
    Pending(Vec<Reader>),
    Inline(Payload),
    #[allow(
        clippy::box_collection,
        reason = "few have readers, and millions may be held"
    )]
    Stored(Stored, Option<Box<Vec<Reader>>>),
    Failed(Error),
}

/// Who must hear when an object settles or is lost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reader {
    Call(CallId),
    /// A replay of this actor.
    Actor(ActorId),
}

/// Keeps objects alive. Only [`Objects`] makes one, and it must be given back there.
#[derive(Default)]
#[must_use]
pub(super) struct Pins(Box<[ObjectId]>);

impl Deref for Pins {
    type Target = [ObjectId];

    fn deref(&self) -> &[ObjectId] {
        &self.0
    }
}

impl State {
    fn outcome(&self) -> Option<Result<Value>> {
        match self {
            Self::Pending(_) => None,
            Self::Inline(bytes) => Some(Ok(Value::Inline(bytes.clone()))),
            Self::Stored(stored, _) => Some(Ok(Value::Stored(stored.clone()))),
            Self::Failed(error) => Some(Err(error.clone())),
        }
    }

    fn readers(&mut self) -> Option<&mut Vec<Reader>> {
        match self {
            Self::Pending(readers) => Some(readers),
            Self::Stored(_, readers) => Some(readers.get_or_insert_default()),
            Self::Inline(_) | Self::Failed(_) => None,
        }
    }
}

impl From<Result<Value>> for State {
    #[inline]
    fn from(outcome: Result<Value>) -> Self {
        match outcome {
            Ok(Value::Inline(bytes)) => Self::Inline(bytes),
            Ok(Value::Stored(stored)) => Self::Stored(stored, None),
            Err(error) => Self::Failed(error),
        }
    }
}

impl Object {
    fn is_pending(&self) -> bool {
        matches!(self.state, State::Pending(_))
    }

    fn is_garbage(&self) -> bool {
        !self.is_held && self.pins == 0 && !self.is_pending()
    }

    /// Readers that have ended stay listed until they outnumber the pins.
    fn add_reader(&mut self, reader: Reader, is_alive: impl Fn(Reader) -> bool) {
        let most = 2 * self.pins as usize + 4;
        let Some(readers) = self.state.readers() else {
            return;
        };
        if readers.len() > most {
            // A call is listed once for each time that it names the object, but an actor need not be.
            let mut actors = BTreeSet::new();
            readers.retain(|&other| {
                let is_repeat = matches!(other, Reader::Actor(actor) if !actors.insert(actor));
                !is_repeat && (other == reader || is_alive(other))
            });
        }
        // Most objects have one reader.
        readers.reserve_exact(usize::from(readers.is_empty()));
        readers.push(reader);
    }
}

impl Objects {
    pub(super) fn len(&self) -> usize {
        self.objects.len()
    }

    /// The size of the inline values and of the long errors.
    pub(super) fn inline_bytes(&self) -> u64 {
        self.inline_bytes
    }

    pub(super) fn contains(&self, id: ObjectId) -> bool {
        self.objects.contains(id)
    }

    /// `None` if it is pending or gone.
    pub(super) fn outcome(&self, id: ObjectId) -> Option<Result<Value>> {
        self.objects.get(id)?.state.outcome()
    }

    pub(super) fn stored(&self, id: ObjectId) -> Option<&Stored> {
        match &self.objects.get(id)?.state {
            State::Stored(stored, _) => Some(stored),
            _ => None,
        }
    }

    /// The size of its value, if it has one.
    pub(super) fn size(&self, id: ObjectId) -> u64 {
        match &self.objects[id].state {
            State::Inline(bytes) => bytes.len() as u64,
            State::Stored(stored, _) => stored.len,
            State::Pending(_) | State::Failed(_) => 0,
        }
    }

    pub(super) fn pin_count(&self, id: ObjectId) -> u32 {
        self.objects[id].pins
    }

    /// The unfinished call that makes `id`.
    pub(super) fn maker(&self, id: ObjectId) -> Option<CallId> {
        let object = self.objects.get(id).filter(|object| object.is_pending())?;
        Some(CallId::of_first_result(
            id.namespace.object(id.serial - u64::from(object.part)),
        ))
    }

    /// The call that reads the pending object `id`, if no other does, and its owner never will.
    pub(super) fn sole_reader(&self, id: ObjectId) -> Option<CallId> {
        let Object {
            state: State::Pending(readers),
            is_held: false,
            ..
        } = self.objects.get(id)?
        else {
            return None;
        };
        let mut calls = readers.iter().filter_map(|reader| match *reader {
            Reader::Call(call) => Some(call),
            Reader::Actor(_) => None,
        });
        calls.next().filter(|_| calls.next().is_none())
    }

    /// As [`maker`](Self::maker), unless the owner has released `id`, which ends any wait for it.
    pub(super) fn awaited_maker(&self, id: ObjectId) -> Option<CallId> {
        self.maker(id).filter(|_| self.objects[id].is_held)
    }

    #[inline]
    pub(super) fn first_failure(&self, ids: &[ObjectId]) -> Option<Error> {
        ids.iter()
            .find_map(|&id| match &self.objects.get(id)?.state {
                State::Failed(error) => Some(error.clone()),
                _ => None,
            })
    }

    /// How many of a new call's inputs are pending, unless one has failed or was released.
    #[inline]
    pub(super) fn count_pending(&self, inputs: &[ObjectId]) -> Result<u32> {
        let mut pending = 0;
        for &input in inputs {
            let object = self.objects.get(input).filter(|object| object.is_held);
            match &object.ok_or_else(|| Error::released(input))?.state {
                State::Pending(_) => pending += 1,
                State::Failed(error) => return Err(error.clone()),
                State::Inline(_) | State::Stored(..) => {}
            }
        }
        Ok(pending)
    }

    /// What one of a call's inputs adds to the message that sends the call.
    fn wire_bytes(&self, input: ObjectId) -> u64 {
        match &self.objects[input].state {
            State::Inline(bytes) => bytes.len() as u64 + 20,
            _ => 100,
        }
    }

    /// What [`send_run`](Self::send_run) would send, roughly.
    #[inline]
    pub(super) fn run_bytes(&self, arguments: &Payload, inputs: &Pins) -> u64 {
        let inputs = inputs.iter().map(|&input| self.wire_bytes(input));
        arguments.len() as u64 + inputs.sum::<u64>()
    }

    /// Sends `run` to `worker`, with the values of `inputs`.
    #[inline]
    pub(super) fn send_run(
        &self,
        worker: PeerId,
        mut run: Run,
        inputs: &Pins,
        frame_bytes: u64,
        effects: &mut Effects,
    ) {
        let mut in_frame = 0;
        for &input in inputs.iter() {
            if in_frame > frame_bytes {
                effects.send(worker, WorkerOrder::Inputs(std::mem::take(&mut run.inputs)));
                in_frame = 0;
            }
            let Some(Ok(value)) = self.outcome(input) else {
                unreachable!("only a call whose inputs have values is sent")
            };
            in_frame += self.wire_bytes(input);
            run.inputs.push((input, value));
        }
        effects.send(worker, WorkerOrder::Run(run));
    }

    /// The stored objects that `holder` answers for, in order.
    pub(super) fn held_by(&self, holder: PeerId) -> impl Iterator<Item = ObjectId> {
        self.holders.objects_of(holder)
    }

    pub(super) fn count_held_by(&self, holder: PeerId) -> usize {
        self.holders.count_of(holder)
    }

    pub(super) fn bytes_held_by(&self, holder: PeerId) -> u64 {
        self.holders.bytes_of(holder)
    }

    /// Records the pending results of a new call.
    #[inline]
    pub(super) fn declare(&mut self, call: CallId, results: u32) {
        for (id, part) in call.results(results).zip(0..) {
            let state = State::Pending(Vec::new());
            self.objects.insert(
                id,
                Object {
                    state,
                    pins: 0,
                    part,
                    is_held: true,
                },
            );
        }
    }

    /// Records a value that no call makes.
    pub(super) fn put(&mut self, id: ObjectId, outcome: Result<Value>) {
        self.account_for(id, &outcome);
        self.objects.insert(
            id,
            Object {
                state: outcome.into(),
                pins: 0,
                part: 0,
                is_held: true,
            },
        );
    }

    /// Records a value that has no owner, and so lives by the pin alone.
    pub(super) fn put_pinned(&mut self, id: ObjectId, value: Value) -> Pins {
        self.put(id, Ok(value));
        let object = &mut self.objects[id];
        object.is_held = false;
        object.pins = 1;
        Pins([id].into())
    }

    /// `is_alive` says which earlier readers still exist.
    #[inline]
    pub(super) fn pin(
        &mut self,
        ids: Vec<ObjectId>,
        reader: Reader,
        is_alive: impl Fn(Reader) -> bool,
    ) -> Pins {
        for &id in &ids {
            let object = &mut self.objects[id];
            object.pins += 1;
            object.add_reader(reader, &is_alive);
        }
        Pins(ids.into())
    }

    #[inline]
    pub(super) fn unpin(&mut self, pins: Pins, effects: &mut Effects) {
        for id in pins.0 {
            let object = &mut self.objects[id];
            object.pins -= 1;
            if object.is_garbage() {
                self.free(id, effects);
            }
        }
    }

    /// The owner has a ref to `id` again.
    pub(super) fn hold(&mut self, id: ObjectId) {
        if let Some(object) = self.objects.get_mut(id) {
            object.is_held = true;
        }
    }

    #[inline]
    pub(super) fn release(&mut self, id: ObjectId, effects: &mut Effects) {
        let Some(object) = self.objects.get_mut(id) else {
            return;
        };
        object.is_held = false;
        if object.is_garbage() {
            self.free(id, effects);
        }
    }

    /// The process that had these refs has gone.
    pub(super) fn release_all(&mut self, namespace: Namespace, effects: &mut Effects) {
        let objects = self.objects.in_namespace(namespace);
        let held = objects
            .filter(|(_, object)| object.is_held)
            .map(|(id, _)| id);
        for id in held.collect::<Vec<_>>() {
            self.release(id, effects);
        }
    }

    /// Gives an object its outcome: for the first time, or because it has moved or is lost.
    #[inline]
    pub(super) fn settle(&mut self, id: ObjectId, outcome: Result<Value>, effects: &mut Effects) {
        self.account_for(id, &outcome);
        let object = &mut self.objects[id];
        let was_pending = object.is_pending();
        tell_owner(id, object, &outcome, effects);

        let mut before = std::mem::replace(&mut object.state, outcome.into());
        let readers = before.readers().map(std::mem::take).unwrap_or_default();
        for &reader in &readers {
            match (reader, &object.state) {
                (Reader::Call(call), State::Failed(error)) => {
                    effects.push(Effect::InputFailed(call, error.clone()));
                }
                (Reader::Call(call), _) if was_pending => effects.push(Effect::InputReady(call)),
                (Reader::Actor(actor), State::Failed(_)) if !was_pending => {
                    effects.push(Effect::ReplayInputLost(actor, id));
                }
                _ => {}
            }
        }
        if !readers.is_empty()
            && let Some(kept) = object.state.readers()
        {
            *kept = readers;
        }
        let is_garbage = object.is_garbage();
        self.drop_value(id, before, effects);
        if is_garbage {
            self.free(id, effects);
        }
    }

    /// Every value that `holder` had has gone with it, for the reason `how`.
    pub(super) fn lose(&mut self, holder: PeerId, how: &str, effects: &mut Effects) {
        for id in self.held_by(holder).collect::<Vec<_>>() {
            let text = format!("result {id} lost: its worker went away: {how}");
            self.settle(id, Err(Error::new(ErrorKind::Lost, text)), effects);
        }
    }

    /// `peer` keeps a copy of `id`, and must hear when that is freed.
    pub(super) fn add_copy(&mut self, id: ObjectId, peer: PeerId, effects: &mut Effects) {
        if self.contains(id) {
            self.holders.add_copy(id, peer);
        } else {
            effects.send(peer, HolderOrder::Free(id));
        }
    }

    /// Tells `holder` to let go of `id`, unless that is the place where the object is.
    pub(super) fn discard(&self, id: ObjectId, holder: PeerId, effects: &mut Effects) {
        if self
            .stored(id)
            .is_none_or(|stored| stored.holder().peer != holder)
        {
            effects.send(holder, HolderOrder::Free(id));
        }
    }

    /// Throws away results that nobody is waiting for.
    pub(super) fn discard_results(&self, call: CallId, ending: &Ending, effects: &mut Effects) {
        for (id, value) in call.results(u32::MAX).zip(ending.values()) {
            if let Some(stored) = value.stored() {
                self.discard(id, stored.holder().peer, effects);
            }
        }
    }

    #[inline]
    fn account_for(&mut self, id: ObjectId, outcome: &Result<Value>) {
        match outcome {
            Ok(Value::Inline(bytes)) => self.inline_bytes += bytes.len() as u64,
            Ok(Value::Stored(stored)) => self.holders.add(stored.holder().peer, id, stored.len),
            Err(error) => {
                if let Some(text) = error.long_text() {
                    let sharers = self.long_errors.entry(text.as_ptr().addr()).or_default();
                    self.inline_bytes += if *sharers == 0 { text.len() as u64 } else { 0 };
                    *sharers += 1;
                }
            }
        }
    }

    /// `old` is no longer the state of `id`.
    #[inline]
    fn drop_value(&mut self, id: ObjectId, old: State, effects: &mut Effects) {
        match old {
            State::Inline(bytes) => self.inline_bytes -= bytes.len() as u64,
            State::Stored(stored, _) => {
                let holder = stored.holder().peer;
                self.holders.subtract(holder, stored.len);
                if self
                    .stored(id)
                    .is_none_or(|now| now.holder().peer != holder)
                {
                    self.holders.remove(holder, id);
                    effects.send(holder, HolderOrder::Free(id));
                }
            }
            State::Failed(error) => {
                if let Some(text) = error.long_text()
                    && let Entry::Occupied(mut sharers) =
                        self.long_errors.entry(text.as_ptr().addr())
                {
                    *sharers.get_mut() -= 1;
                    if *sharers.get() == 0 {
                        sharers.remove();
                        self.inline_bytes -= text.len() as u64;
                    }
                }
            }
            State::Pending(_) => {}
        }
    }

    #[inline]
    fn free(&mut self, id: ObjectId, effects: &mut Effects) {
        let object = self.objects.remove(id).expect("a known object");
        self.drop_value(id, object.state, effects);
        for peer in self.holders.take_copies(id) {
            effects.send(peer, HolderOrder::Free(id));
        }
    }
}

/// `object` is about to have this outcome.
#[inline]
fn tell_owner(id: ObjectId, object: &Object, outcome: &Result<Value>, effects: &mut Effects) {
    let settlement = if object.is_held {
        outcome.clone().into()
    } else if object.is_pending() {
        Settlement::Released
    } else {
        return;
    };
    match id.owner() {
        Owner::Peer(peer) => effects.send(peer, FromHead::Settled(id, settlement)),
        Owner::Actor(actor) => {
            let new_value = outcome.as_ref().ok().filter(|_| object.is_pending());
            effects.push(Effect::ActorResult(
                actor,
                id,
                settlement.into(),
                new_value.map_or(0, Value::len),
            ));
        }
        Owner::Nobody => {}
    }
}
