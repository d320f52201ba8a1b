//! An [`Error`] in a message between processes, where the texts of its sources go with it.
//!
//! Put `#[serde(with = "crate::error::wire")]` on a field that is an `Error` or a `Result`, or any
//! nesting of `Option`, `Box`, `Vec` and `(key, _)` around one.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cause::bounded_texts;
use super::{Error, Result, sources};

pub(crate) fn serialize<S: Serializer>(field: &impl Field, to: S) -> Result<S::Ok, S::Error> {
    field.to_sent().serialize(to)
}

pub(crate) fn deserialize<'de, F: Field, D: Deserializer<'de>>(from: D) -> Result<F, D::Error> {
    F::Received::deserialize(from).map(F::from_received)
}

/// An error that serde sees as its usual fields, followed by the texts of its sources.
pub(crate) struct WithCauses(Error);

impl Serialize for WithCauses {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (&self.0, bounded_texts(sources(&self.0))).serialize(to)
    }
}

impl<'de> Deserialize<'de> for WithCauses {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (error, causes) = <(Error, Vec<String>)>::deserialize(from)?;
        Ok(Self(error.with_causes(causes)))
    }
}

/// A type that holds errors. Its two forms have a [`WithCauses`] in the place of each.
pub(crate) trait Field {
    type Received: DeserializeOwned;

    fn to_sent(&self) -> impl Serialize;

    fn from_received(received: Self::Received) -> Self;
}

impl Field for Error {
    type Received = WithCauses;

    fn to_sent(&self) -> impl Serialize {
        WithCauses(self.clone())
    }

    fn from_received(received: WithCauses) -> Self {
        received.0
    }
}

impl<T: Serialize + DeserializeOwned> Field for Result<T> {
    type Received = Result<T, WithCauses>;

    fn to_sent(&self) -> impl Serialize {
        self.as_ref().map_err(Error::to_sent)
    }

    fn from_received(received: Self::Received) -> Self {
        received.map_err(Error::from_received)
    }
}

impl<F: Field> Field for Option<F> {
    type Received = Option<F::Received>;

    fn to_sent(&self) -> impl Serialize {
        self.as_ref().map(F::to_sent)
    }

    fn from_received(received: Self::Received) -> Self {
        received.map(F::from_received)
    }
}

impl<F: Field> Field for Box<F> {
    type Received = F::Received;

    fn to_sent(&self) -> impl Serialize {
        F::to_sent(self)
    }

    fn from_received(received: Self::Received) -> Self {
        Self::new(F::from_received(received))
    }
}

impl<F: Field> Field for Vec<F> {
    type Received = Vec<F::Received>;

    fn to_sent(&self) -> impl Serialize {
        self.iter().map(F::to_sent).collect::<Vec<_>>()
    }

    fn from_received(received: Self::Received) -> Self {
        received.into_iter().map(F::from_received).collect()
    }
}

impl<K: Serialize + DeserializeOwned, F: Field> Field for (K, F) {
    type Received = (K, F::Received);

    fn to_sent(&self) -> impl Serialize {
        (&self.0, self.1.to_sent())
    }

    fn from_received((key, received): Self::Received) -> Self {
        (key, F::from_received(received))
    }
}
