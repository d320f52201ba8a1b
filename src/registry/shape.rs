//! Treats a `Vec` parameter or result apart from all others, whatever alias it goes by.
//!
//! The macros call these methods on a concrete type. An inherent method wins where it applies, and
//! the trait's is taken otherwise.

use std::marker::PhantomData;

use super::Invocation;
use crate::codec::Data;
use crate::error::Result;

/// Stands for the type `T`.
pub struct Type<T>(PhantomData<T>);

impl<T> Type<T> {
    /// The only value.
    pub const THIS: Self = Self(PhantomData);

    /// Compiles only if a `T` can be sent.
    #[inline]
    pub fn require_data<How>(self)
    where
        T: Data<How>,
    {
    }
}

impl<T> Type<Vec<T>> {
    /// Takes a whole vector, or gathers one from refs.
    pub fn take<How, Each>(self, call: &mut Invocation<'_>) -> Result<Vec<T>>
    where
        Vec<T>: Data<How>,
        T: Data<Each>,
    {
        call.take_gathered()?.map_or_else(|| call.take(), Ok)
    }

    /// Gives a whole vector, or cuts it into parts.
    pub fn give<How, Each>(self, call: &mut Invocation<'_>, value: Vec<T>) -> Result<()>
    where
        Vec<T>: Data<How>,
        T: Data<Each>,
    {
        match call.parts() {
            Some(count) => call.give_parts(value, count),
            None => call.give(value),
        }
    }
}

/// A result that `remote_many` can cut up.
#[diagnostic::on_unimplemented(
    message = "`remote_many` needs a task that returns a `Vec`, and this one returns `{Self}`",
    label = "use `remote` for a single result"
)]
pub trait Parts<Part> {}

#[diagnostic::do_not_recommend]
impl<T> Parts<T> for Vec<T> {}

/// Any type but a `Vec`.
pub trait Single<T>: Sized {
    /// Takes the next argument.
    #[inline]
    fn take<How>(self, call: &mut Invocation<'_>) -> Result<T>
    where
        T: Data<How>,
    {
        call.take()
    }

    /// Gives the result.
    #[inline]
    fn give<How>(self, call: &mut Invocation<'_>, value: T) -> Result<()>
    where
        T: Data<How>,
    {
        call.give(value)
    }
}

impl<T> Single<T> for Type<T> {}
