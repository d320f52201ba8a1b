//! Why a value cannot be encoded or decoded, and the checks that both directions share.

use std::fmt::{self, Display};

/// The stack that one value's nesting may use: thousands of levels, and a quarter of the smallest
/// stack that Rust gives a thread.
const MAX_STACK_BYTES: usize = 512 << 10;

const TOO_DEEP: &str = "it is nested too deeply";

/// The cause of a `Codec` error, before the type is named.
#[derive(Debug)]
pub struct Fault(Box<str>);

impl Fault {
    #[cold]
    pub(super) fn new(why: impl Display) -> Self {
        Self(why.to_string().into())
    }

    /// For a serde shape that only a self-describing format can carry.
    #[cold]
    pub(super) fn shape(why: impl Display) -> Self {
        Self::new(format!(
            "{why}; wrap it in `dista::Json`, which carries such shapes"
        ))
    }

    pub(crate) fn is_too_deep(&self) -> bool {
        &*self.0 == TOO_DEEP
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Fault {}

impl serde::ser::Error for Fault {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}

impl serde::de::Error for Fault {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}

/// Where on the stack a walk over a value began. Bytes are counted rather than levels, because
/// the size of a level depends on the type and the build.
#[derive(Clone, Copy)]
pub(super) struct StackMark(usize);

impl StackMark {
    #[inline]
    pub(super) fn here() -> Self {
        let local = 0u8;
        Self((&raw const local).addr())
    }

    #[inline]
    pub(super) fn check(self) -> Result<(), Fault> {
        match self.0.abs_diff(Self::here().0) {
            ..MAX_STACK_BYTES => Ok(()),
            _ => Err(Fault::new(TOO_DEEP)),
        }
    }
}

/// A digest of a struct's field names. postcard goes by position, so it would confuse a field
/// that is only written with one that is only read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct FieldNames(u32);

impl FieldNames {
    #[inline]
    pub(super) fn and(self, name: &str) -> Self {
        let mix = |digest: u32, byte: u8| (digest ^ u32::from(byte)).wrapping_mul(0x9e37_79b1);
        Self(
            self.0
                ^ name
                    .bytes()
                    .fold(1, |digest, byte| mix(digest, byte).rotate_left(15)),
        )
    }

    /// Whether these `count` names are all among `known`, which also lists any aliases.
    #[inline]
    pub(super) fn are_among(self, count: usize, known: &[&str]) -> bool {
        if known.len() <= count {
            return self
                == known
                    .iter()
                    .fold(Self::default(), |names, name| names.and(name));
        }
        // A digest is the xor of its names' digests, so elimination finds whether some of the
        // known names give this one.
        let reduce = |basis: &[u32], digest| basis.iter().fold(digest, |d: u32, b| d.min(d ^ b));
        let mut basis = Vec::with_capacity(known.len());
        for name in known {
            basis.push(reduce(&basis, Self::default().and(name).0));
        }
        reduce(&basis, self.0) == 0
    }

    pub(super) fn to_bytes(self) -> [u8; 4] {
        self.0.to_le_bytes()
    }

    pub(super) fn from_bytes(bytes: [u8; 4]) -> Self {
        Self(u32::from_le_bytes(bytes))
    }
}
