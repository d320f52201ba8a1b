//! What may be passed for a parameter.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{ObjectRef, Refs, Submission};
use crate::codec::{Data, Fault, Sink};

/// How one parameter is filled. Each is followed by a count of four bytes.
#[derive(Clone, Copy)]
pub(crate) enum Binding {
    /// That many bytes, which follow.
    Bytes,
    /// The next input.
    Ref,
    /// That many inputs, as the elements of a `Vec`.
    Gather,
}

impl Binding {
    #[inline]
    pub(super) fn write(self, count: usize, arguments: &mut Vec<u8>) {
        let [a, b, c, d] = (count as u32).to_le_bytes();
        arguments.extend_from_slice(&[self as u8, a, b, c, d]);
    }

    #[inline]
    pub(crate) fn read(arguments: &mut &[u8]) -> Option<(Self, usize)> {
        let (&[tag, a, b, c, d], rest) = arguments.split_first_chunk()?;
        *arguments = rest;
        let binding = *[Self::Bytes, Self::Ref, Self::Gather].get(usize::from(tag))?;
        Some((binding, u32::from_le_bytes([a, b, c, d]) as usize))
    }
}

/// Something that can be passed for a parameter of type `T`.
///
/// That is `T`, `&T`, `ObjectRef<T>` and `&ObjectRef<T>`; `&str`, `&Path` and `&[X]` for their owned
/// forms; and for a `Vec<X>`, a `Vec`, slice or array of refs to `X`. The compiler infers `How`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a parameter of type `{T}`",
    label = "expected `{T}`, or a ref to one",
    note = "a parameter `T` takes `T`, `&T`, `ObjectRef<T>` or `&ObjectRef<T>`",
    note = "a parameter `Vec<T>` also takes a `Vec`, slice or array of refs to `T`",
    note = "`T` itself needs serde's `Serialize` and `Deserialize`, or `dista::Codec`"
)]
pub trait Argument<T, How> {
    #[doc(hidden)]
    fn bind(&self, call: &mut Submission<'_>);
}

/// Marks an argument that is a value.
pub struct ByValue<How>(How);
/// Marks an argument that is a ref, or several.
pub enum ByRef {}

macro_rules! values {
    ($(impl[$($generic:tt)*] $argument:ty => $parameter:ty, $how:ty, $write:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generic)*> Argument<$parameter, ByValue<$how>> for $argument {
            #[inline]
            fn bind(&self, call: &mut Submission<'_>) {
                call.bind_value::<$parameter>(|sink| $write(self, sink));
            }
        }
    )*};
}

values! {
    impl[T: Data<How>, How] T => T, How, T::write;
    impl[T: Data<How>, How] &T => T, How, T::write;
    impl[T: Data<How>, How] Arc<T> => T, How, T::write;
    impl[T: Data<How>, How] &Arc<T> => T, How, T::write;
    impl[T: Data<How>, How] &[T] => Vec<T>, How, T::write_slice;
    impl[T: Data<How>, How, const N: usize] &[T; N] => Vec<T>, How, write_array;
    impl[] &str => String, (), write_text;
    impl[] &Path => PathBuf, (), write_path;
}

fn write_array<'a, T: Data<How>, How, const N: usize>(
    items: &'a [T; N],
    sink: &mut Sink<'a>,
) -> Result<(), Fault> {
    T::write_slice(items, sink)
}

fn write_text<'a>(text: &'a str, sink: &mut Sink<'a>) -> Result<(), Fault> {
    sink.borrowed_text(text);
    Ok(())
}

fn write_path<'a>(path: &'a Path, sink: &mut Sink<'a>) -> Result<(), Fault> {
    sink.path(path);
    Ok(())
}

macro_rules! refs {
    ($binding:ident, $parameter:ty, $([$($generic:tt)*] $argument:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T, $($generic)*> Argument<$parameter, ByRef> for $argument {
            fn bind(&self, call: &mut Submission<'_>) {
                call.bind_refs(Binding::$binding, self.claims());
            }
        }
    )*};
}

refs!(Ref, T, [] ObjectRef<T>, [] &ObjectRef<T>);
refs!(
    Gather,
    Vec<T>,
    [] Vec<ObjectRef<T>>,
    [] Vec<&ObjectRef<T>>,
    [] &Vec<ObjectRef<T>>,
    [] &Vec<&ObjectRef<T>>,
    [] &[ObjectRef<T>],
    [] &[&ObjectRef<T>],
    [const N: usize] [ObjectRef<T>; N],
    [const N: usize] [&ObjectRef<T>; N],
    [const N: usize] &[ObjectRef<T>; N],
    [const N: usize] &[&ObjectRef<T>; N]
);
