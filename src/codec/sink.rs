//! Collects an encoded value without copying its large pieces, so that they are copied once: to
//! wherever the value goes.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::path::Path;

use serde::Serialize;

use super::numbers::Numbers;
use super::pages;
use crate::linux::descriptors::{is_output, named_by};
use crate::protocol::Payload;

/// A smaller piece is cheaper to copy than to keep track of.
const MIN_SPLICE_BYTES: usize = 2 << 10;
const MAX_SCRATCH_BYTES: usize = 1 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// An empty buffer that this thread has used before, so that a small call allocates nothing.
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    #[inline]
    pub(crate) fn new() -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        Self(spare.ok().flatten().unwrap_or_default())
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if self.0.capacity() <= MAX_SCRATCH_BYTES {
            self.0.clear();
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.0)));
        }
    }
}

impl Deref for Scratch {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

/// A postcard output that appends to a vector.
pub(crate) struct Append<'a>(pub(crate) &'a mut Vec<u8>);

impl postcard::ser_flavors::Flavor for Append<'_> {
    type Output = ();

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        // Most pieces are one-byte numbers, for which a call to `memcpy` is the whole cost.
        match bytes {
            &[byte] => self.0.push(byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}

type Piece<'a> = Box<dyn AsRef<[u8]> + 'a>;

/// An encoded value, in pieces.
pub struct Sink<'a> {
    copied: Scratch,
    /// Large pieces, each with the position in `copied` where it belongs.
    splices: Vec<(usize, Piece<'a>)>,
    spliced_bytes: usize,
    dependent_path: Option<Box<Path>>,
}

impl<'a> Sink<'a> {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            copied: Scratch::new(),
            splices: Vec::new(),
            spliced_bytes: 0,
            dependent_path: None,
        }
    }

    /// Appends a number, a string or a byte slice as postcard writes it.
    #[inline]
    pub(super) fn scalar<T: Serialize + ?Sized>(&mut self, value: &T) {
        postcard::serialize_with_flavor(value, Append(&mut self.copied)).expect("a scalar");
    }

    #[inline]
    pub(super) fn copy(&mut self, bytes: &[u8]) {
        pages::reserve(&mut self.copied, bytes.len());
        self.copied.extend_from_slice(bytes);
    }

    pub(super) fn adopt(&mut self, piece: impl AsRef<[u8]> + 'a) {
        let bytes = piece.as_ref();
        if bytes.len() < MIN_SPLICE_BYTES {
            self.copy(bytes);
        } else {
            self.spliced_bytes += bytes.len();
            self.splices.push((self.copied.len(), Box::new(piece)));
        }
    }

    /// Appends what a `String` would.
    pub(crate) fn borrowed_text(&mut self, text: &'a str) {
        self.scalar(&text.len());
        self.adopt(text.as_bytes());
    }

    /// Appends what a `PathBuf` would.
    pub(crate) fn path(&mut self, path: &Path) {
        self.scalar(path.as_os_str().as_encoded_bytes());
        let is_descriptor = named_by(path).is_some_and(|number| !is_output(number));
        if is_descriptor || path.is_relative() && self.dependent_path.is_none() {
            self.dependent_path = Some(path.into());
        }
    }

    /// A path in the value whose file depends on the process that opens it: one that names a
    /// descriptor, or else the first relative one.
    #[inline]
    pub(crate) fn dependent_path(&self) -> Option<&Path> {
        self.dependent_path.as_deref()
    }

    /// Appends what a `Vec` of these numbers would.
    #[inline]
    pub(super) fn borrowed_numbers(&mut self, numbers: Numbers<'a>) {
        self.scalar(&numbers.header());
        self.adopt(numbers.bytes);
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.copied.len() + self.spliced_bytes
    }

    /// The bytes, in order.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        let spliced = self.splices.iter().flat_map(move |(end, piece)| {
            let before = &self.copied[start..*end];
            start = *end;
            [before, (**piece).as_ref()]
        });
        let last_splice = self.splices.last().map_or_default(|(end, _)| *end);
        spliced.chain([&self.copied[last_splice..]])
    }

    #[inline]
    pub(crate) fn append_to(&self, out: &mut Vec<u8>) {
        if self.splices.is_empty() {
            return out.extend_from_slice(&self.copied);
        }
        for piece in self.pieces() {
            out.extend_from_slice(piece);
        }
    }

    #[inline]
    pub(crate) fn to_payload(&self) -> Payload {
        if self.splices.is_empty() {
            return self.copied[..].into();
        }
        let mut joined = Scratch::new();
        self.append_to(&mut joined);
        joined[..].into()
    }
}
