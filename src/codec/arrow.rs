//! Record batches as Arrow IPC streams, aligned so that a reader can use them where they lie.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::StreamEncoder;
use arrow_schema::ArrowError;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::compact::compact;
use super::{Beside, Data, Fault, Sink, Source};

const ALIGNMENT: usize = 64;
/// The name by which our serializer and deserializer know a batch inside a struct.
pub(super) const FIELD_MARK: &str = "dista::batch";

thread_local! {
    /// serde has no way to pass a batch, so one waits here for the very next call.
    static PASSING: Cell<Option<RecordBatch>> = const { Cell::new(None) };
}

#[diagnostic::do_not_recommend]
impl Data<Beside<RecordBatch>> for RecordBatch {
    fn write<'a>(&'a self, sink: &mut Sink<'a>) -> Result<(), Fault> {
        write(self, sink)
    }

    fn read(source: &mut Source<'_>) -> Result<Self, Fault> {
        read(source)
    }
}

fn to_ipc(batch: &RecordBatch) -> Result<Vec<Buffer>, ArrowError> {
    let mut encoder = StreamEncoder::try_new(batch.schema_ref())?;
    let mut buffers = encoder.encode(&compact(batch)?)?;
    buffers.extend(encoder.finish()?);
    Ok(buffers)
}

/// Validates the batch, whoever wrote it, and copies nothing.
fn from_ipc(mut stream: Buffer) -> Result<RecordBatch, ArrowError> {
    let batch = StreamDecoder::new()
        .with_require_alignment(true)
        .decode(&mut stream)?;
    batch.ok_or_else(|| ArrowError::IpcError("the stream holds no batch".into()))
}

pub(super) fn write(batch: &RecordBatch, sink: &mut Sink<'_>) -> Result<(), Fault> {
    struct Piece(Buffer);

    impl AsRef<[u8]> for Piece {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    let buffers = to_ipc(batch).map_err(Fault::new)?;
    sink.scalar(&buffers.iter().map(Buffer::len).sum::<usize>());
    // The padding's own length takes one byte.
    let unpadded = sink.len() + 1;
    let padding = unpadded.next_multiple_of(ALIGNMENT) - unpadded;
    sink.scalar(&[0u8; ALIGNMENT][..padding]);
    for buffer in buffers {
        sink.adopt(Piece(buffer));
    }
    Ok(())
}

pub(super) fn read(source: &mut Source<'_>) -> Result<RecordBatch, Fault> {
    let (len, _padding): (usize, &[u8]) = source.scalar()?;
    let bytes = source.take(len)?;
    let stream = match source.owner {
        // SAFETY: `bytes` lie within `owner`, which keeps them valid and unchanged, and the buffer
        // keeps a clone of it.
        Some(owner) => unsafe {
            let start = NonNull::from(bytes).cast();
            Buffer::from_custom_allocation(start, len, Arc::new(Arc::clone(owner)))
        },
        None => Buffer::from(bytes),
    };
    from_ipc(stream).map_err(Fault::new)
}

pub(super) fn hand_over(batch: RecordBatch) {
    PASSING.set(Some(batch));
}

pub(super) fn handed_over(name: &str) -> Option<RecordBatch> {
    (name == FIELD_MARK).then(|| PASSING.take()).flatten()
}

/// A batch as a field. Formats other than ours see its IPC stream as bytes.
struct Field(RecordBatch);

impl Serialize for Field {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Ipc<'a>(&'a RecordBatch);

        impl Serialize for Ipc<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let buffers = to_ipc(self.0).map_err(serde::ser::Error::custom)?;
                let pieces: Vec<_> = buffers.iter().map(Buffer::as_slice).collect();
                pieces.concat().serialize(serializer)
            }
        }

        hand_over(self.0.clone());
        let written = serializer.serialize_newtype_struct(FIELD_MARK, &Ipc(&self.0));
        PASSING.take();
        written
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_newtype_struct(FIELD_MARK, FieldVisitor)
            .map(Self)
    }
}

struct FieldVisitor;

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = RecordBatch;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a record batch")
    }

    fn visit_unit<E: de::Error>(self) -> Result<RecordBatch, E> {
        PASSING
            .take()
            .ok_or_else(|| E::invalid_type(de::Unexpected::Unit, &self))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<RecordBatch, D::Error> {
        from_ipc(Vec::<u8>::deserialize(from)?[..].into()).map_err(de::Error::custom)
    }
}

/// Puts a `RecordBatch` in a serde struct: `#[serde(with = "dista::batch")]`.
pub mod batch {
    use super::{Deserialize, Deserializer, Field, RecordBatch, Serialize, Serializer};

    /// Called by serde.
    pub fn serialize<S: Serializer>(batch: &RecordBatch, to: S) -> Result<S::Ok, S::Error> {
        Field(batch.clone()).serialize(to)
    }

    /// Called by serde.
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<RecordBatch, D::Error> {
        Field::deserialize(from).map(|field| field.0)
    }
}

/// Puts a `Vec<RecordBatch>` in a serde struct: `#[serde(with = "dista::batches")]`.
pub mod batches {
    use super::{Deserialize, Deserializer, Field, RecordBatch, Serializer};

    /// Called by serde.
    pub fn serialize<S: Serializer>(batches: &[RecordBatch], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(batches.iter().cloned().map(Field))
    }

    /// Called by serde.
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<RecordBatch>, D::Error> {
        let fields = Vec::<Field>::deserialize(from)?;
        Ok(fields.into_iter().map(|field| field.0).collect())
    }
}
