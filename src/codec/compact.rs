//! Cuts a batch loose from the larger one that it was sliced from.
//!
//! IPC writes only a slice's own rows of most columns, but every buffer of a view column and every
//! value of a dictionary. A hundred slices would store their parent a hundred times.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{
    Array, ArrayRef, GenericByteViewArray, RecordBatch, RecordBatchOptions, UInt64Array, make_array,
};
use arrow_schema::{ArrowError, DataType};
use arrow_select::dictionary::garbage_collect_any_dictionary;
use arrow_select::take::take;

/// A smaller dictionary stays whole: it may be a set of categories whose unused members matter.
const KEPT_DICTIONARY_BYTES: usize = 16 << 10;

pub(super) fn compact(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let columns = batch.columns().iter().map(column).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns, &options)
}

fn column(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    match array.data_type() {
        DataType::Utf8View => Ok(views(array.as_string_view())),
        DataType::BinaryView => Ok(views(array.as_binary_view())),
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            if dictionary.values().get_buffer_memory_size() <= KEPT_DICTIONARY_BYTES {
                return Ok(Arc::clone(array));
            }
            children(&garbage_collect_any_dictionary(dictionary)?)
        }
        DataType::Struct(_) | DataType::FixedSizeList(..) if may_share(array) => children(array),
        // A sliced list still has all of its parent's elements, until its rows are taken out.
        _ if may_share(array) => {
            children(&take(array, &UInt64Array::from_iter_values(0..array.len() as u64), None)?)
        }
        _ => Ok(Arc::clone(array)),
    }
}

fn views<T: ByteViewType>(array: &GenericByteViewArray<T>) -> ArrayRef {
    let held: usize = array.data_buffers().iter().map(|buffer| buffer.len()).sum();
    let is_sparse = array.total_buffer_bytes_used() < held - held / 4;
    Arc::new(if is_sparse { array.gc() } else { array.clone() })
}

fn children(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let data = array.to_data();
    let compacted = data.child_data().iter().map(|child| column(&make_array(child.clone())));
    let compacted =
        compacted.map(|child| Ok(child?.to_data())).collect::<Result<_, ArrowError>>()?;
    Ok(make_array(data.into_builder().child_data(compacted).build()?))
}

/// Whether a view or a dictionary is anywhere inside.
fn may_share(array: &ArrayRef) -> bool {
    match array.data_type() {
        DataType::Utf8View | DataType::BinaryView | DataType::Dictionary(..) => true,
        other if other.is_nested() => {
            array.to_data().child_data().iter().any(|child| may_share(&make_array(child.clone())))
        }
        _ => false,
    }
}
