//! Turns a function's own error into ours, keeping as much of it as its type allows.
//!
//! The macros call `(&&&Failure::new(error)).convert()`, and method lookup takes the first of the
//! three traits whose bound holds.

use std::cell::Cell;
use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::ops::Deref;

use super::Type;
use crate::error::{Cause, Error, ErrorKind, sources};

/// A function's error, on its way to becoming an [`Error`].
pub struct Failure<E>(Cell<Option<E>>);

impl<E> Failure<E> {
    /// Wraps `error`.
    pub fn new(error: E) -> Self {
        Self(Cell::new(Some(error)))
    }

    fn take(&self) -> E {
        self.0.take().expect("converted once")
    }
}

/// `anyhow::Error` and its like.
pub trait ViaDeref {
    /// Converts it.
    fn convert(&self) -> Error;
}

impl<E: Deref<Target = dyn StdError + Send + Sync>> ViaDeref for &&Failure<E> {
    fn convert(&self) -> Error {
        with_causes(&*self.take())
    }
}

/// Standard errors, boxed or not.
pub trait ViaBox {
    /// Converts it.
    fn convert(&self) -> Error;
}

impl<E: Into<Box<dyn StdError>>> ViaBox for &Failure<E> {
    fn convert(&self) -> Error {
        with_causes(&*self.take().into())
    }
}

/// Anything else that can be shown.
pub trait ViaDisplay<E> {
    /// Converts it.
    fn convert(&self) -> Error
    where
        E: Display;
}

impl<E> ViaDisplay<E> for Failure<E> {
    fn convert(&self) -> Error
    where
        E: Display,
    {
        Error::new(ErrorKind::Task, self.take().to_string())
    }
}

fn with_causes(error: &(dyn StdError + 'static)) -> Error {
    let mut kind = ErrorKind::Task;
    let mut text = String::new();
    // A transparent wrapper hides one of our errors, whose text has these causes already.
    let causes = sources(error).take_while(|cause| !cause.is::<Cause>());
    for cause in std::iter::once(error).chain(causes) {
        // Some errors already end with their cause.
        let part = cause.to_string();
        if !text.ends_with(&part) {
            text += if text.is_empty() { "" } else { ": " };
            text += &part;
        }
        // The text of one of our errors is complete.
        if let Some(ours) = our_kind(cause) {
            kind = ours;
            break;
        }
    }
    Error::new(kind, text).with_causes(sources(error))
}

fn our_kind(error: &(dyn StdError + 'static)) -> Option<ErrorKind> {
    // The `source` of an I/O error skips the error that it wraps.
    match error.downcast_ref::<io::Error>() {
        Some(wrapper) => our_kind(wrapper.get_ref()?),
        None => error.downcast_ref().map(Error::kind),
    }
}

/// Has no implementations. It puts our words on a `Result` that would pass for a value.
#[diagnostic::on_unimplemented(
    message = "this return type is a `Result` under another name",
    label = "its errors would count as results",
    note = "dista recognises failure by the name `Result`: write `Result<T, {Self}>` here"
)]
pub trait NamedResult {}

impl<T, E> Type<Result<T, E>> {
    /// Does not compile.
    pub fn refuse_result(self)
    where
        E: NamedResult,
    {
    }
}

/// Any type but a `Result`.
pub trait NoResult: Sized {
    /// Compiles.
    fn refuse_result(self) {}
}

impl<T> NoResult for Type<T> {}
