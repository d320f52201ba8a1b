//! Vectors of numbers as one copy of their memory, wherever they are in a value.
//!
//! serde hands over one element at a time, so these are recognised by their type.

use std::any::TypeId;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, transmute_copy};

use serde::de::DeserializeSeed;

use super::{Source, pages};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "numbers travel as little-endian memory"
);

/// Runs `$body` once for each number type, which it sees as `$number`.
macro_rules! for_each_number {
    ($number:ident => $body:block) => {
        for_each_number!($number, $body, u8 u16 u32 u64 i8 i16 i32 i64 f32 f64)
    };
    ($number:ident, $body:block, $($type:ty)*) => {{$({
        type $number = $type;
        $body
    })*}};
}

/// Opens every sequence.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) len: usize,
    /// The elements are numbers at their full width.
    pub(super) is_raw: bool,
}

impl Header {
    pub(super) fn pack(self) -> u64 {
        (self.len as u64) << 1 | u64::from(self.is_raw)
    }

    pub(super) fn unpack(bits: u64) -> Self {
        Self {
            len: (bits >> 1) as usize,
            is_raw: bits & 1 == 1,
        }
    }
}

pub(super) struct Numbers<'a> {
    len: usize,
    pub(super) bytes: &'a [u8],
}

impl Numbers<'_> {
    pub(super) fn header(&self) -> u64 {
        Header {
            len: self.len,
            is_raw: true,
        }
        .pack()
    }
}

#[inline]
pub(super) fn in_slice<T: 'static>(items: &[T]) -> Option<Numbers<'_>> {
    for_each_number!(N => {
        if TypeId::of::<T>() == TypeId::of::<N>() {
            // SAFETY: `T` is a number, so the slice is initialised bytes with no padding.
            let bytes = unsafe {
                std::slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items))
            };
            return Some(Numbers { len: items.len(), bytes });
        }
    });
    None
}

#[inline]
pub(super) fn in_vec<T: ?Sized>(value: &T) -> Option<Numbers<'_>> {
    for_each_number!(N => {
        if typeid::of::<T>() == TypeId::of::<Vec<N>>() {
            // SAFETY: `T` is `Vec<N>` up to lifetimes, and `Vec<N>` has none.
            return in_slice(unsafe { &*std::ptr::from_ref(value).cast::<Vec<N>>() });
        }
    });
    None
}

/// Reads a raw sequence in one step, if `S` is serde's own seed for a vector of numbers.
#[inline]
pub(super) fn read_vec<'de, S: DeserializeSeed<'de>>(source: &mut Source<'_>) -> Option<S::Value> {
    for_each_number!(N => {
        if typeid::of::<S>() == TypeId::of::<PhantomData<Vec<N>>>() {
            let mut ahead = Source::new(source.rest());
            let header = Header::unpack(ahead.scalar().ok()?);
            if !header.is_raw {
                return None;
            }
            let bytes = ahead.take(header.len.checked_mul(size_of::<N>())?).ok()?;
            source.take(source.rest().len() - ahead.rest().len()).ok()?;
            let mut numbers = Vec::<N>::new();
            pages::reserve(&mut numbers, header.len);
            // SAFETY: the new vector has room for exactly these bytes, and any bytes are numbers.
            unsafe {
                bytes.as_ptr().copy_to_nonoverlapping(numbers.as_mut_ptr().cast(), bytes.len());
                numbers.set_len(header.len);
            }
            // SAFETY: the value of the seed `PhantomData<Vec<N>>` is `Vec<N>`, and the original
            // is not dropped.
            return Some(unsafe { transmute_copy(&ManuallyDrop::new(numbers)) });
        }
    });
    None
}
