//! Refuses a value that JSON would silently change, or that is nested too deeply to write.

use serde::ser::{self, Serialize};

use super::Fault;
use super::fault::StackMark;

type Checked = Result<(), Fault>;

pub(super) fn check<T: Serialize>(value: &T) -> Checked {
    value.serialize(Checker {
        top: StackMark::here(),
        is_in_some: false,
    })
}

#[derive(Clone, Copy)]
struct Checker {
    top: StackMark,
    /// A `null` here would be read as `None`.
    is_in_some: bool,
}

impl Checker {
    fn nested<T: Serialize + ?Sized>(self, value: &T, is_in_some: bool) -> Checked {
        self.top.check()?;
        value.serialize(Self { is_in_some, ..self })
    }

    fn null(self) -> Checked {
        if self.is_in_some {
            return Err(Fault::new("JSON cannot tell `Some` of nothing from `None`"));
        }
        Ok(())
    }
}

/// Methods that have nothing to check.
macro_rules! accept {
    ($($method:ident($($argument:ty),*)),*) => {$(
        fn $method(self, $(_: $argument),*) -> Checked {
            Ok(())
        }
    )*};
}

/// Methods that open a compound.
macro_rules! open {
    ($($method:ident($($argument:ty),*)),*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<Self, Fault> {
            Ok(self)
        }
    )*};
}

impl ser::Serializer for Checker {
    type Ok = ();
    type Error = Fault;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    accept! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_unit_variant(&str, u32, &str)
    }

    open! {
        serialize_seq(Option<usize>), serialize_map(Option<usize>), serialize_tuple(usize),
        serialize_tuple_struct(&str, usize), serialize_tuple_variant(&str, u32, &str, usize),
        serialize_struct(&str, usize), serialize_struct_variant(&str, u32, &str, usize)
    }

    fn serialize_f32(self, number: f32) -> Checked {
        self.serialize_f64(number.into())
    }

    fn serialize_f64(self, number: f64) -> Checked {
        number
            .is_finite()
            .ok_or_else(|| Fault::new(format!("JSON has no {number}")))
    }

    fn serialize_none(self) -> Checked {
        self.null()
    }

    fn serialize_unit(self) -> Checked {
        self.null()
    }

    fn serialize_unit_struct(self, _: &str) -> Checked {
        self.null()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Checked {
        self.nested(value, true)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Checked {
        self.nested(value, self.is_in_some)
    }

    fn serialize_newtype_variant<T>(self, _: &str, _: u32, _: &str, value: &T) -> Checked
    where
        T: Serialize + ?Sized,
    {
        self.nested(value, false)
    }
}

macro_rules! compounds {
    ($($kind:ident { $($method:ident($($name:ty)?)),* })*) => {$(
        impl ser::$kind for Checker {
            type Ok = ();
            type Error = Fault;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Checked {
                self.nested(value, false)
            })*

            fn end(self) -> Checked {
                Ok(())
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(&str) }
    SerializeStructVariant { serialize_field(&str) }
}
