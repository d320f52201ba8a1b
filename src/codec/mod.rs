//! Values to bytes and back. A value comes back equal, or there is a `Codec` error.

#[cfg(feature = "arrow")]
pub(crate) mod arrow;
#[cfg(feature = "arrow")]
mod compact;
mod de;
mod fault;
mod json;
mod lossless;
mod numbers;
mod pages;
mod paths;
mod ser;
mod sink;
mod source;
#[cfg(test)]
mod tests;

use std::any::{Any, type_name};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::fault::Fault;
pub use self::json::Json;
pub(crate) use self::pages::page_bytes;
pub use self::sink::Sink;
pub(crate) use self::sink::{Append, Scratch};
pub use self::source::Source;
pub(crate) use self::source::{Encoded, Shared};
use crate::error::{Error, Result};
use crate::util::panic_text;

/// A type's own encoding, in place of serde.
///
/// ```
/// struct Celsius(f32);
///
/// impl dista::Codec for Celsius {
///     fn encode(&self, out: &mut Vec<u8>) {
///         out.extend(self.0.to_le_bytes());
///     }
///
///     fn decode(bytes: &[u8]) -> dista::Result<Self> {
///         Ok(Self(f32::from_le_bytes(bytes.try_into().map_err(dista::Error::codec)?)))
///     }
/// }
/// ```
pub trait Codec: Sized {
    /// Appends this value's bytes to `out`.
    fn encode(&self, out: &mut Vec<u8>);

    /// Reads exactly what `encode` wrote, or fails with [`Error::codec`].
    fn decode(bytes: &[u8]) -> Result<Self>;
}

/// A type that can be an argument or a result: a serde type, a [`Codec`] type, an Arrow
/// `RecordBatch`, or `Vec` and `Option` over those.
///
/// The compiler infers `How`. It only keeps the implementations from overlapping.
///
/// The trait is sealed: its methods take types that other crates cannot name. To send a type of
/// your own, derive serde's traits or implement [`Codec`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent between processes",
    label = "dista cannot encode this",
    note = "derive `serde::Serialize` and `serde::Deserialize`, or implement `dista::Codec`",
    note = "a `RecordBatch` inside a struct needs `#[serde(with = \"dista::batch\")]`",
    note = "an `ObjectRef` is never part of a value: declare the parameter as `T` and pass an \
            `ObjectRef<T>`, or as `Vec<T>` and pass a `Vec`, slice or array of refs"
)]
pub trait Data<How>: Sized + 'static {
    #[doc(hidden)]
    fn write<'a>(&'a self, sink: &mut Sink<'a>) -> Result<(), Fault>;

    #[doc(hidden)]
    fn read(source: &mut Source<'_>) -> Result<Self, Fault>;

    /// Writes what a `Vec` of `items` would.
    #[doc(hidden)]
    fn write_slice<'a>(items: &'a [Self], sink: &mut Sink<'a>) -> Result<(), Fault> {
        sink.scalar(&items.len());
        items.iter().try_for_each(|item| item.write(sink))
    }
}

/// Marks serde types.
pub enum BySerde {}
/// Marks the types that serde does not carry.
pub struct Beside<How>(PhantomData<How>);
/// Marks [`Codec`] types.
pub enum ByCodec {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + 'static> Data<BySerde> for T {
    #[inline]
    fn write<'a>(&'a self, sink: &mut Sink<'a>) -> Result<(), Fault> {
        // A top-level value outlives the sink, so the sink can borrow its bytes.
        if let Some(text) = (self as &dyn Any).downcast_ref::<String>() {
            sink.borrowed_text(text);
        } else if let Some(numbers) = numbers::in_vec(self) {
            sink.borrowed_numbers(numbers);
        } else {
            return ser::write(self, sink);
        }
        Ok(())
    }

    #[inline]
    fn read(source: &mut Source<'_>) -> Result<Self, Fault> {
        de::read(source)
    }

    fn write_slice<'a>(items: &'a [Self], sink: &mut Sink<'a>) -> Result<(), Fault> {
        let Some(numbers) = numbers::in_slice(items) else {
            return ser::write(items, sink);
        };
        sink.borrowed_numbers(numbers);
        Ok(())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Codec + 'static> Data<Beside<ByCodec>> for T {
    fn write<'a>(&'a self, sink: &mut Sink<'a>) -> Result<(), Fault> {
        let mut bytes = Vec::new();
        self.encode(&mut bytes);
        sink.scalar(&bytes.len());
        sink.adopt(bytes);
        Ok(())
    }

    fn read(source: &mut Source<'_>) -> Result<Self, Fault> {
        Self::decode(source.scalar()?).map_err(Fault::new)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Data<Beside<How>>, How> Data<Beside<Vec<How>>> for Vec<T> {
    fn write<'a>(&'a self, sink: &mut Sink<'a>) -> Result<(), Fault> {
        T::write_slice(self, sink)
    }

    fn read(source: &mut Source<'_>) -> Result<Self, Fault> {
        (0..source.scalar::<usize>()?)
            .map(|_| T::read(source))
            .collect()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Data<Beside<How>>, How> Data<Beside<Option<How>>> for Option<T> {
    fn write<'a>(&'a self, sink: &mut Sink<'a>) -> Result<(), Fault> {
        sink.scalar(&self.is_some());
        self.as_ref().map_or(Ok(()), |value| value.write(sink))
    }

    fn read(source: &mut Source<'_>) -> Result<Self, Fault> {
        source
            .scalar::<bool>()?
            .then(|| T::read(source))
            .transpose()
    }
}

/// Encodes a `T` with `write`, which may be user code that fails or panics.
#[inline]
pub(crate) fn encode<'a, T>(
    write: impl FnOnce(&mut Sink<'a>) -> Result<(), Fault>,
) -> Result<Sink<'a>> {
    let mut sink = Sink::new();
    attempt::<T, _>("encode", || write(&mut sink)).map(|()| sink)
}

/// Decodes all of `source`.
#[inline]
pub(crate) fn decode<T: Data<How>, How>(mut source: Source<'_>) -> Result<T> {
    attempt::<T, _>("decode", || {
        let value = T::read(&mut source)?;
        if !source.is_finished() {
            return Err(Fault::shape("it left bytes unread"));
        }
        Ok(value)
    })
}

#[inline]
fn attempt<T, R>(verb: &str, work: impl FnOnce() -> Result<R, Fault>) -> Result<R> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Fault::new(format!("it panicked: {}", panic_text(&*panic)))))
        .map_err(|fault| Error::codec(format!("cannot {verb} `{}`: {fault}", type_name::<T>())))
}
