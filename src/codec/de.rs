//! Reads what [`ser`](super::ser) wrote, and refuses a type that reads anything else.

use std::marker::PhantomData;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};

use super::fault::{FieldNames, StackMark};
use super::numbers::{self, Header};
use super::{Fault, Source, pages, paths};

type Names = &'static [&'static str];

#[inline]
pub(super) fn read<T: DeserializeOwned>(source: &mut Source<'_>) -> Result<T, Fault> {
    Reader {
        source,
        top: StackMark::here(),
        in_raw_sequence: false,
    }
    .nested(PhantomData)
}

struct Reader<'s, 'de> {
    source: &'s mut Source<'de>,
    top: StackMark,
    in_raw_sequence: bool,
}

impl<'de> Reader<'_, 'de> {
    #[inline]
    fn nested<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        if let Some(numbers) = numbers::read_vec::<S>(self.source) {
            return Ok(numbers);
        }
        self.top.check()?;
        seed.deserialize(self)
    }

    /// Lets `visit` read `len` elements, and checks that it wanted exactly those.
    #[inline]
    fn elements<T>(
        &mut self,
        len: usize,
        is_fixed: bool,
        visit: impl FnOnce(&mut Elements<'_, '_, 'de>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut elements = Elements {
            reader: self,
            left: len,
            is_fixed,
        };
        let value = visit(&mut elements)?;
        (elements.left == 0).ok_or_else(other_fields)?;
        Ok(value)
    }
}

fn other_fields() -> Fault {
    Fault::shape("it reads other fields than it writes, as `skip_serializing` and its kin cause")
}

macro_rules! scalars {
    ($($method:ident: $visit:ident),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            visitor.$visit(self.source.scalar()?)
        }
    )*};
}

macro_rules! integers {
    ($($method:ident: $visit:ident($type:ty)),*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            visitor.$visit(if self.in_raw_sequence {
                <$type>::from_le_bytes(self.source.array()?)
            } else {
                self.source.scalar()?
            })
        }
    )*};
}

macro_rules! undescribed {
    ($($method:ident),*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Fault> {
            Err(Fault::shape("it needs a self-describing format, as tagged and untagged enums do"))
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Reader<'_, 'de> {
    type Error = Fault;

    scalars! {
        deserialize_bool: visit_bool, deserialize_char: visit_char,
        deserialize_i8: visit_i8, deserialize_u8: visit_u8,
        deserialize_i128: visit_i128, deserialize_u128: visit_u128,
        deserialize_f32: visit_f32, deserialize_f64: visit_f64,
        deserialize_str: visit_borrowed_str
    }

    integers! {
        deserialize_i16: visit_i16(i16), deserialize_u16: visit_u16(u16),
        deserialize_i32: visit_i32(i32), deserialize_u32: visit_u32(u32),
        deserialize_i64: visit_i64(i64), deserialize_u64: visit_u64(u64)
    }

    undescribed!(
        deserialize_any,
        deserialize_identifier,
        deserialize_ignored_any
    );

    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text: &str = match self.source.scalar() {
            Ok(text) => text,
            Err(refusal) => return paths::read::<V>(self.source, refusal),
        };
        let mut bytes = Vec::new();
        pages::reserve(&mut bytes, text.len());
        bytes.extend_from_slice(text.as_bytes());
        // SAFETY: these are the bytes of a `str`.
        visitor.visit_string(unsafe { String::from_utf8_unchecked(bytes) })
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Header { len, .. } = Header::unpack(self.source.scalar()?);
        visitor.visit_borrowed_bytes(self.source.take(len)?)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.top.check()?;
        if self.source.scalar()? {
            visitor.visit_some(self)
        } else {
            visitor.visit_none()
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, v: V) -> Result<V::Value, Fault> {
        v.visit_unit()
    }

    #[cfg_attr(not(feature = "arrow"), expect(unused_variables))]
    fn deserialize_newtype_struct<V>(self, name: &str, visitor: V) -> Result<V::Value, Fault>
    where
        V: Visitor<'de>,
    {
        #[cfg(feature = "arrow")]
        if name == super::arrow::FIELD_MARK {
            super::arrow::hand_over(super::arrow::read(self.source)?);
            return visitor.visit_unit();
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Header { len, is_raw } = Header::unpack(self.source.scalar()?);
        self.in_raw_sequence = is_raw;
        let value = self.elements(len, false, |elements| visitor.visit_seq(elements));
        self.in_raw_sequence = false;
        value
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Fault> {
        let len = self.source.scalar()?;
        self.elements(len, true, |elements| visitor.visit_seq(elements))
    }

    fn deserialize_tuple_struct<V>(self, _: &str, len: usize, visitor: V) -> Result<V::Value, Fault>
    where
        V: Visitor<'de>,
    {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let len = self.source.scalar()?;
        self.elements(len, false, |entries| visitor.visit_map(entries))
    }

    #[inline]
    fn deserialize_struct<V>(self, _: &str, fields: Names, visitor: V) -> Result<V::Value, Fault>
    where
        V: Visitor<'de>,
    {
        let len = self.source.scalar()?;
        let value = self.elements(len, true, |elements| visitor.visit_seq(elements))?;
        let written = FieldNames::from_bytes(self.source.array()?);
        written.are_among(len, fields).ok_or_else(other_fields)?;
        Ok(value)
    }

    fn deserialize_enum<V>(self, _: &str, known: Names, visitor: V) -> Result<V::Value, Fault>
    where
        V: Visitor<'de>,
    {
        let name = self.source.scalar()?;
        // `#[serde(other)]` would turn any other name into a different variant.
        if !known.contains(&name) {
            return Err(Fault::new(format!(
                "it writes a variant `{name}` that it does not read"
            )));
        }
        visitor.visit_enum(Variant { reader: self, name })
    }
}

struct Elements<'r, 's, 'de> {
    reader: &'r mut Reader<'s, 'de>,
    left: usize,
    /// A struct or a tuple knows its length, so asking for more is not a way to find the end.
    is_fixed: bool,
}

impl<'de> de::SeqAccess<'de> for Elements<'_, '_, 'de> {
    type Error = Fault;

    #[inline]
    fn next_element_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Fault>
    where
        S: DeserializeSeed<'de>,
    {
        let Some(left) = self.left.checked_sub(1) else {
            return if self.is_fixed {
                Err(other_fields())
            } else {
                Ok(None)
            };
        };
        self.left = left;
        self.reader.nested(seed).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.reader.source.rest().len()))
    }
}

impl<'de> de::MapAccess<'de> for Elements<'_, '_, 'de> {
    type Error = Fault;

    fn next_key_seed<S>(&mut self, seed: S) -> Result<Option<S::Value>, Fault>
    where
        S: DeserializeSeed<'de>,
    {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        self.reader.nested(seed)
    }

    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

struct Variant<'r, 's, 'de> {
    reader: &'r mut Reader<'s, 'de>,
    name: &'de str,
}

impl<'r, 's, 'de> de::EnumAccess<'de> for Variant<'r, 's, 'de> {
    type Error = Fault;
    type Variant = &'r mut Reader<'s, 'de>;

    fn variant_seed<S>(self, seed: S) -> Result<(S::Value, Self::Variant), Fault>
    where
        S: DeserializeSeed<'de>,
    {
        let variant = seed.deserialize(BorrowedStrDeserializer::new(self.name))?;
        Ok((variant, self.reader))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Reader<'_, 'de> {
    type Error = Fault;

    fn unit_variant(self) -> Result<(), Fault> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Fault> {
        self.nested(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Fault> {
        de::Deserializer::deserialize_tuple(self, len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Fault> {
        de::Deserializer::deserialize_struct(self, "", fields, visitor)
    }
}
