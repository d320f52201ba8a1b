//! Paths that are not UTF-8, which serde refuses.
//!
//! Such a path is written as a string would be: its length, then its bytes. Every other value
//! is encoded as if these functions did not exist.

use std::any::{TypeId, type_name};
use std::borrow::Cow;
use std::ffi::OsStr;
use std::mem::{ManuallyDrop, transmute_copy};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use serde::de::Visitor;

use super::{Fault, Source};

#[inline]
pub(super) fn as_path<T: ?Sized>(value: &T) -> Option<&Path> {
    // A collection hands its elements to serde by reference.
    macro_rules! try_types {
        (@one $type:ty) => {
            if typeid::of::<T>() == TypeId::of::<$type>() {
                // SAFETY: `T` is this type up to lifetimes. The type is covariant in them, and the
                // path is borrowed for no longer than `value` is.
                return Some(unsafe { &*std::ptr::from_ref(value).cast::<$type>() });
            }
        };
        ($($type:ty),*) => {$(
            try_types!(@one $type);
            try_types!(@one &$type);
        )*};
    }
    try_types!(
        PathBuf,
        &Path,
        Box<Path>,
        Arc<Path>,
        Rc<Path>,
        Cow<'_, Path>
    );
    None
}

/// Reads a path, if `V` is serde's own visitor for a `PathBuf`. Otherwise it gives back `refusal`.
#[cold]
pub(super) fn read<'de, V: Visitor<'de>>(
    source: &mut Source<'_>,
    refusal: Fault,
) -> Result<V::Value, Fault> {
    // A user's visitor may check or change the path, so it must not be bypassed.
    let is_serdes = type_name::<V>().starts_with("serde_core::");
    if !is_serdes || typeid::of::<V::Value>() != TypeId::of::<PathBuf>() {
        return Err(refusal);
    }
    let path = PathBuf::from(OsStr::from_bytes(source.scalar()?));
    // SAFETY: `V::Value` is `PathBuf`, and the original is not dropped.
    Ok(unsafe { transmute_copy(&ManuallyDrop::new(path)) })
}
