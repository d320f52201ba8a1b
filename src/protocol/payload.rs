//! Encoded bytes that travel inside messages.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const SHORT_BYTES: usize = 22;

/// Bytes that are cheap to clone, and need no allocation when they are few.
#[derive(Clone)]
pub(crate) enum Payload {
    Short { len: u8, bytes: [u8; SHORT_BYTES] },
    Long(Arc<[u8]>),
}

impl From<&[u8]> for Payload {
    #[inline]
    fn from(source: &[u8]) -> Self {
        let mut bytes = [0; SHORT_BYTES];
        match bytes.get_mut(..source.len()) {
            Some(prefix) => {
                prefix.copy_from_slice(source);
                Self::Short {
                    len: source.len() as u8,
                    bytes,
                }
            }
            None => Self::Long(source.into()),
        }
    }
}

impl Default for Payload {
    fn default() -> Self {
        Self::Short {
            len: 0,
            bytes: [0; SHORT_BYTES],
        }
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Short { len, bytes } => &bytes[..usize::from(*len)],
            Self::Long(bytes) => bytes,
        }
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}

impl Serialize for Payload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Payload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::from)
    }
}
