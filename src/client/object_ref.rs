//! A typed claim on a result.

use std::fmt;
use std::sync::Arc;

use super::Session;
use crate::codec::{self, Data, Source};
use crate::error::{Error, Result};
use crate::id::ObjectId;
use crate::protocol::ToHead;

/// A result that exists, or will.
///
/// Pass it to [`get`](crate::Client::get), or to a task in place of a `T`. Dropping its last clone
/// releases the result. That does not cancel the task.
pub struct ObjectRef<T> {
    pub(super) claim: Arc<Claim>,
    pub(super) decode: fn(Source<'_>) -> Result<T>,
}

/// Keeps one result from being released.
pub struct Claim {
    session: Arc<Session>,
    id: ObjectId,
}

impl<T> ObjectRef<T> {
    #[inline]
    pub(super) fn new<How>(session: &Arc<Session>, id: ObjectId) -> Self
    where
        T: Data<How>,
    {
        Self {
            claim: Claim::new(session, id).into(),
            decode: codec::decode,
        }
    }
}

impl Claim {
    pub(super) fn new(session: &Arc<Session>, id: ObjectId) -> Self {
        Self {
            session: Arc::clone(session),
            id,
        }
    }

    pub(super) fn id(&self) -> ObjectId {
        self.id
    }

    /// The id, which means something only in the session that made it.
    #[inline]
    pub(super) fn id_in(&self, session: &Session) -> Result<ObjectId> {
        if !std::ptr::eq(&*self.session, session) {
            return Err(Error::config(format!(
                "result {} belongs to another runtime",
                self.id
            )));
        }
        Ok(self.id)
    }

    #[inline]
    pub(super) fn release(&self) {
        let is_news = self.session.table().release(self.id);
        if is_news {
            self.session.uplink.send_soon(&ToHead::Release(self.id));
        }
    }

    pub(super) fn cancel(&self) {
        self.session.uplink.send_soon(&ToHead::Cancel(self.id));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}

impl<T> Clone for ObjectRef<T> {
    fn clone(&self) -> Self {
        Self {
            claim: Arc::clone(&self.claim),
            decode: self.decode,
        }
    }
}

impl<T> PartialEq for ObjectRef<T> {
    fn eq(&self, other: &Self) -> bool {
        self.claim.id == other.claim.id
    }
}

impl<T> Eq for ObjectRef<T> {}

impl<T> std::hash::Hash for ObjectRef<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.claim.id.hash(state);
    }
}

impl<T> fmt::Debug for ObjectRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ObjectRef({})", self.claim.id)
    }
}

/// One [`ObjectRef`], or a `Vec`, slice or array of them. Nothing else can implement this.
pub trait Refs {
    #[doc(hidden)]
    fn claims(&self) -> impl Iterator<Item = &Claim>;
}

impl<T> Refs for ObjectRef<T> {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        std::iter::once(&*self.claim)
    }
}

impl<R: Refs + ?Sized> Refs for &R {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        R::claims(self)
    }
}

impl<R: Refs> Refs for [R] {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.iter().flat_map(R::claims)
    }
}

impl<R: Refs, const N: usize> Refs for [R; N] {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self[..].claims()
    }
}

impl<R: Refs> Refs for Vec<R> {
    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self[..].claims()
    }
}

/// Has no implementations. It puts our words on serde's complaint about a ref inside a struct.
#[diagnostic::on_unimplemented(
    message = "an `ObjectRef<{Self}>` cannot be part of a value",
    label = "this holds an `ObjectRef`",
    note = "declare a parameter as `T` and pass an `ObjectRef<T>`, or as `Vec<T>` and pass a \
            `Vec`, slice or array of refs"
)]
pub trait RefInValue {
    fn never() -> !;
}

#[doc(hidden)]
impl<T: RefInValue> serde::Serialize for ObjectRef<T> {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        T::never()
    }
}

#[doc(hidden)]
impl<'de, T: RefInValue> serde::Deserialize<'de> for ObjectRef<T> {
    fn deserialize<D: serde::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        T::never()
    }
}
