//! How an actor's state is saved, if its type allows that at all.
//!
//! The macros call `(&&&Type::<Actor>::THIS).persistence()`, and method lookup takes the first of
//! the three traits whose bound holds.

use std::any::Any;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Type;
use crate::codec::{self, Codec, Data, Sink, Source};
use crate::error::Result;

/// Saves and restores one type of actor.
#[derive(Clone, Copy)]
pub struct Persistence {
    pub(crate) save: fn(&dyn Any) -> Result<Sink<'_>>,
    pub(crate) restore: fn(Source<'_>) -> Result<Box<dyn Any>>,
}

impl Persistence {
    fn of<A: Data<How>, How>() -> Option<Self> {
        Some(Self {
            save: |actor| {
                let actor: &A = actor
                    .downcast_ref()
                    .expect("made by this type's constructor");
                codec::encode::<A>(|sink| actor.write(sink))
            },
            restore: |source| Ok(Box::new(codec::decode::<A, How>(source)?)),
        })
    }
}

/// A serde type.
pub trait SavedBySerde {
    /// How it is saved.
    fn persistence(&self) -> Option<Persistence>;
}

impl<A: Serialize + DeserializeOwned + 'static> SavedBySerde for &&Type<A> {
    fn persistence(&self) -> Option<Persistence> {
        Persistence::of::<A, _>()
    }
}

/// A [`Codec`] type.
pub trait SavedByCodec {
    /// How it is saved.
    fn persistence(&self) -> Option<Persistence>;
}

impl<A: Codec + 'static> SavedByCodec for &Type<A> {
    fn persistence(&self) -> Option<Persistence> {
        Persistence::of::<A, _>()
    }
}

/// Any other type.
pub trait NotSaved {
    /// It is not.
    fn persistence(&self) -> Option<Persistence> {
        None
    }
}

impl<A> NotSaved for Type<A> {}
