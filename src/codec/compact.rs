//! Cuts a batch loose from the larger one that it was sliced from.
//!
//! IPC writes only a slice's own rows of most columns, but every buffer of a view column and every
//! value of a dictionary, a list view or a dense union. A hundred slices would store their parent
//! a hundred times.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{
    AnyDictionaryArray, Array, ArrayRef, GenericByteViewArray, GenericListViewArray,
    OffsetSizeTrait, RecordBatch, RecordBatchOptions, UInt64Array, downcast_run_array, make_array,
    new_empty_array,
};
use arrow_schema::{ArrowError, DataType};
use arrow_select::dictionary::garbage_collect_any_dictionary;
use arrow_select::take::take;

type Result<T> = std::result::Result<T, ArrowError>;

/// A smaller dictionary stays whole: it may be a set of categories whose unused members matter.
const KEPT_DICTIONARY_BYTES: usize = 16 << 10;

pub(super) fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(column).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns, &options)
}

fn column(array: &ArrayRef) -> Result<ArrayRef> {
    match array.data_type() {
        DataType::Utf8View => Ok(views(array.as_string_view())),
        DataType::BinaryView => Ok(views(array.as_binary_view())),
        DataType::Dictionary(..) => dictionary(array.as_any_dictionary()),
        DataType::ListView(_) => list_views(array.as_list_view::<i32>()),
        DataType::LargeListView(_) => list_views(array.as_list_view::<i64>()),
        _ if !may_share(array) => Ok(Arc::clone(array)),
        DataType::Struct(_) | DataType::FixedSizeList(..) => children(array),
        other if array.is_empty() => Ok(new_empty_array(other)),
        // `pick` would use memory for each row of a run array, however few its runs are.
        _ if has_all_its_runs(array) => children(array),
        // A sliced list still has all of its parent's elements, until its rows are taken out.
        _ => children(&pick(array, 0..array.len())?),
    }
}

fn has_all_its_runs(array: &dyn Array) -> bool {
    downcast_run_array! {
        array => array.values_slice().len() == array.values().len(),
        _ => false,
    }
}

/// Whether so much is unused that a copy is worth its cost.
fn is_sparse(used: usize, held: usize) -> bool {
    used < held - held / 4
}

fn views<T: ByteViewType>(array: &GenericByteViewArray<T>) -> ArrayRef {
    let held = array.data_buffers().iter().map(|buffer| buffer.len()).sum();
    let is_sparse = is_sparse(array.total_buffer_bytes_used(), held);
    Arc::new(if is_sparse { array.gc() } else { array.clone() })
}

fn dictionary(array: &dyn AnyDictionaryArray) -> Result<ArrayRef> {
    if has_at_most(array.values(), KEPT_DICTIONARY_BYTES) {
        children(array)
    } else {
        children(&garbage_collect_any_dictionary(array)?)
    }
}

/// Whether `array` fits in `bytes`. It counts the buffers' lengths, because a mapped buffer has the
/// capacity of its whole batch.
fn has_at_most(array: &dyn Array, bytes: usize) -> bool {
    let mut unseen = vec![array.to_data()];
    let mut total = 0;
    while let Some(data) = unseen.pop() {
        for buffer in data.buffers() {
            total += buffer.len();
        }
        unseen.extend_from_slice(data.child_data());
    }
    total <= bytes
}

fn list_views<O: OffsetSizeTrait>(array: &GenericListViewArray<O>) -> Result<ArrayRef> {
    let used = array.sizes().iter().map(|size| size.as_usize()).sum();
    if !is_sparse(used, array.values().len()) {
        return children(array);
    }
    let (field, offsets, sizes, values, nulls) = array.clone().into_parts();
    let rows = offsets
        .iter()
        .zip(&sizes)
        .map(|(start, size)| (start.as_usize(), size.as_usize()));
    let elements = rows.flat_map(|(start, size)| start..start + size);
    let values = column(&pick(&values, elements)?)?;
    let starts = sizes.iter().scan(O::zero(), |end, &size| {
        Some(std::mem::replace(end, *end + size))
    });
    Ok(Arc::new(GenericListViewArray::try_new(
        field,
        starts.collect(),
        sizes,
        values,
        nulls,
    )?))
}

fn pick(array: &dyn Array, rows: impl Iterator<Item = usize>) -> Result<ArrayRef> {
    let rows: Vec<_> = rows.map(|row| row as u64).collect();
    take(array, &UInt64Array::from(rows), None)
}

fn children(array: &dyn Array) -> Result<ArrayRef> {
    let data = array.to_data();
    let children = data.child_data();
    if !children
        .iter()
        .any(|child| may_share(&make_array(child.clone())))
    {
        return Ok(make_array(data));
    }
    let mut compacted = Vec::with_capacity(children.len());
    for child in children {
        compacted.push(column(&make_array(child.clone()))?.to_data());
    }
    let data = data.into_builder().child_data(compacted).build()?;
    Ok(make_array(data))
}

/// Whether anything inside is of a type that IPC does not cut down to a slice.
fn may_share(array: &dyn Array) -> bool {
    use DataType::{BinaryView, Dictionary, LargeListView, ListView, Union, Utf8View};
    match array.data_type() {
        Utf8View | BinaryView | Dictionary(..) | ListView(_) | LargeListView(_) | Union(..) => true,
        other if other.is_primitive() => false,
        _ => array
            .to_data()
            .child_data()
            .iter()
            .any(|child| may_share(&make_array(child.clone()))),
    }
}
