//! Writes serde values as postcard does, with what a reader needs to notice a misreading.
//!
//! postcard goes by position alone, which some serde attributes upset without any error. So here
//! a struct also carries the number and a digest of its fields, and a variant goes by name.

use serde::ser::{self, Serialize};

use super::fault::{FieldNames, StackMark};
use super::numbers::{self, Header};
use super::{Fault, Sink, paths};

type Written = Result<(), Fault>;

#[inline]
pub(super) fn write<T: Serialize + ?Sized>(value: &T, sink: &mut Sink<'_>) -> Written {
    let top = StackMark::here();
    Writer { sink, top }.value(value)
}

struct Writer<'s, 'a> {
    sink: &'s mut Sink<'a>,
    top: StackMark,
}

impl<'s, 'a> Writer<'s, 'a> {
    #[inline]
    fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        if let Some(path) = paths::as_path(value) {
            self.sink.path(path);
            return Ok(());
        }
        value.serialize(self)
    }

    #[inline]
    fn nested<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        let Some(numbers) = numbers::in_vec(value) else {
            self.top.check()?;
            return self.value(value);
        };
        self.sink.scalar(&numbers.header());
        self.sink.copy(numbers.bytes);
        Ok(())
    }

    #[inline]
    fn open<'w>(&'w mut self, header: u64, len: usize) -> Result<Compound<'w, 's, 'a>, Fault> {
        self.sink.scalar(&header);
        Ok(Compound {
            writer: self,
            missing: len,
            names: FieldNames::default(),
        })
    }
}

fn known(len: Option<usize>) -> Result<usize, Fault> {
    len.ok_or_else(|| Fault::shape("it has a part of unknown length, as `#[serde(flatten)]` makes"))
}

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Written {
            self.sink.scalar(&value);
            Ok(())
        }
    )*};
}

impl<'w, 's, 'a> ser::Serializer for &'w mut Writer<'s, 'a> {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Compound<'w, 's, 'a>;
    type SerializeTuple = Self::SerializeSeq;
    type SerializeTupleStruct = Self::SerializeSeq;
    type SerializeTupleVariant = Self::SerializeSeq;
    type SerializeMap = Self::SerializeSeq;
    type SerializeStruct = Self::SerializeSeq;
    type SerializeStructVariant = Self::SerializeSeq;

    scalars! {
        serialize_bool: bool, serialize_char: char, serialize_str: &str,
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64,
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64,
        serialize_i128: i128, serialize_u128: u128, serialize_f32: f32, serialize_f64: f64
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    /// Writes what a `Vec<u8>` would, because some types write bytes and read a `Vec<u8>`.
    fn serialize_bytes(self, bytes: &[u8]) -> Written {
        let header = Header {
            len: bytes.len(),
            is_raw: true,
        };
        self.sink.scalar(&header.pack());
        self.sink.copy(bytes);
        Ok(())
    }

    fn serialize_none(self) -> Written {
        self.serialize_bool(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        self.sink.scalar(&true);
        self.nested(value)
    }

    fn serialize_unit(self) -> Written {
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Written {
        Ok(())
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Written {
        self.serialize_str(variant)
    }

    #[cfg_attr(not(feature = "arrow"), expect(unused_variables))]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Written {
        #[cfg(feature = "arrow")]
        if let Some(batch) = super::arrow::handed_over(name) {
            return super::arrow::write(&batch, self.sink);
        }
        self.nested(value)
    }

    fn serialize_newtype_variant<T>(self, _: &str, _: u32, variant: &str, value: &T) -> Written
    where
        T: Serialize + ?Sized,
    {
        self.sink.scalar(variant);
        self.nested(value)
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self::SerializeSeq, Fault> {
        let len = known(len)?;
        self.open(Header { len, is_raw: false }.pack(), len)
    }

    fn serialize_tuple(self, len: usize) -> Result<Self::SerializeSeq, Fault> {
        self.open(len as u64, len)
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Self::SerializeSeq, Fault> {
        self.serialize_tuple(len)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        len: usize,
    ) -> Result<Self::SerializeSeq, Fault> {
        self.sink.scalar(variant);
        self.serialize_tuple(len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self::SerializeSeq, Fault> {
        self.serialize_tuple(known(len)?)
    }

    fn serialize_struct(self, _: &str, len: usize) -> Result<Self::SerializeSeq, Fault> {
        self.serialize_tuple(len)
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self::SerializeSeq, Fault> {
        self.serialize_tuple_variant(name, index, variant, len)
    }
}

struct Compound<'w, 's, 'a> {
    writer: &'w mut Writer<'s, 'a>,
    /// Elements announced and not yet written.
    missing: usize,
    names: FieldNames,
}

impl Compound<'_, '_, '_> {
    #[inline]
    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.missing = self.missing.wrapping_sub(1);
        self.writer.nested(value)
    }

    #[inline]
    fn close(self) -> Written {
        (self.missing == 0).ok_or_else(|| Fault::shape("it misstates its length"))
    }
}

macro_rules! positional {
    ($($kind:ident::$method:ident),*) => {$(
        impl ser::$kind for Compound<'_, '_, '_> {
            type Ok = ();
            type Error = Fault;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
                self.element(value)
            }

            #[inline]
            fn end(self) -> Written {
                self.close()
            }
        }
    )*};
}

positional! {
    SerializeSeq::serialize_element, SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field, SerializeTupleVariant::serialize_field
}

macro_rules! named {
    ($($kind:ident),*) => {$(
        impl ser::$kind for Compound<'_, '_, '_> {
            type Ok = ();
            type Error = Fault;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Written {
                self.names = self.names.and(name);
                self.element(value)
            }

            fn skip_field(&mut self, name: &str) -> Written {
                Err(Fault::shape(format!("`skip_serializing_if` leaves out its field `{name}`")))
            }

            #[inline]
            fn end(self) -> Written {
                self.writer.sink.copy(&self.names.to_bytes());
                self.close()
            }
        }
    )*};
}

named!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Compound<'_, '_, '_> {
    type Ok = ();
    type Error = Fault;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Written {
        self.element(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.writer.nested(value)
    }

    fn end(self) -> Written {
        self.close()
    }
}
