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
        let used = self.0.abs_diff(Self::here().0);
        (used < MAX_STACK_BYTES).ok_or_else(|| Fault::new(TOO_DEEP))
    }
}

/// A digest of a struct's field names. postcard goes by position, so it would confuse a field
/// that is only written with one that is only read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct FieldNames(u32);

impl FieldNames {
    /// Adds `name`. The digest is the xor of its names' hashes, so their order does not count.
    #[inline]
    pub(super) fn and(self, name: &str) -> Self {
        Self(self.0 ^ hash(name))
    }

    /// Whether these `count` names are all among `known`, which also lists any aliases.
    #[inline]
    pub(super) fn are_among(self, count: usize, known: &[&str]) -> bool {
        if known.len() > count {
            return is_xor_of_some(self.0, known);
        }
        // There is no alias, so every known name must have been written.
        let mut all = Self::default();
        for name in known {
            all = all.and(name);
        }
        self == all
    }

    pub(super) fn to_bytes(self) -> [u8; 4] {
        self.0.to_le_bytes()
    }

    pub(super) fn from_bytes(bytes: [u8; 4]) -> Self {
        Self(u32::from_le_bytes(bytes))
    }
}

#[inline]
fn hash(name: &str) -> u32 {
    let mut hash = 1u32;
    for byte in name.bytes() {
        hash ^= u32::from(byte);
        hash = hash.wrapping_mul(0x9e37_79b1).rotate_left(15);
    }
    hash
}

/// Whether the hashes of some of `names` xor to `digest`.
///
/// Trying every subset would take exponential time. This is Gaussian elimination instead, with each
/// hash as a vector of bits: `digest` is such an xor exactly if the hashes reduce it to zero.
fn is_xor_of_some(digest: u32, names: &[&str]) -> bool {
    let mut basis = Vec::with_capacity(names.len());
    for name in names {
        basis.push(reduce(hash(name), &basis));
    }
    reduce(digest, &basis) == 0
}

/// Clears the highest bit of each vector of `basis` from `bits`, by xor with that vector.
fn reduce(mut bits: u32, basis: &[u32]) -> u32 {
    for vector in basis {
        // The xor is the smaller one exactly if `bits` has the vector's highest bit.
        bits = bits.min(bits ^ vector);
    }
    bits
}
