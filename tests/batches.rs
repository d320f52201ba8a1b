//! Arrow batches: they come back equal, slices are stored alone, and readers copy nothing.

#![cfg(feature = "arrow")]

mod common;

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type, UInt8Type};
use arrow_array::*;
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field, FieldRef, Schema, UnionFields};
use common::{MIB, assert_fails, is_filled_with, local, private_bytes};
use dista::{Client, ErrorKind, Json};
use serde::{Deserialize, Serialize};

fn batch_of(column: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([("column", column, true)]).unwrap()
}

#[dista::task]
fn echo(batch: RecordBatch) -> RecordBatch {
    batch
}

#[dista::task]
fn filled(len: usize, byte: u8) -> RecordBatch {
    batch_of(Arc::new(UInt8Array::from(vec![byte; len])))
}

fn bytes_of(batch: &RecordBatch) -> &[u8] {
    batch.column(0).as_primitive::<UInt8Type>().values()
}

fn held_bytes(client: &Client) -> usize {
    client
        .stats()
        .unwrap()
        .workers
        .iter()
        .map(|worker| worker.held_bytes as usize)
        .sum()
}

/// Distinct texts of `width` bytes, and some nulls.
fn texts(rows: usize, width: usize) -> StringArray {
    let padding = "x".repeat(width - 8);
    (0..rows)
        .map(|row| (row % 11 != 3).then(|| format!("{row:08}{padding}")))
        .collect()
}

fn views(rows: usize, width: usize) -> ArrayRef {
    Arc::new(StringViewArray::from(&texts(rows, width)))
}

fn dictionary(values: ArrayRef) -> ArrayRef {
    let keys = (0..values.len() as i32)
        .rev()
        .map(|key| (key % 13 != 5).then_some(key));
    Arc::new(DictionaryArray::new(keys.collect::<Int32Array>(), values))
}

fn field(name: &str, of: &ArrayRef) -> FieldRef {
    Field::new(name, of.data_type().clone(), true).into()
}

fn nulls(rows: usize) -> Option<NullBuffer> {
    Some((0..rows).map(|row| row % 7 != 2).collect())
}

fn numbers(rows: usize) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(0..rows as i32))
}

fn union(inner: ArrayRef, is_dense: bool) -> ArrayRef {
    let (rows, other) = (inner.len(), numbers(inner.len()));
    let fields = UnionFields::from_iter([(2, field("a", &inner)), (5, field("b", &other))]);
    let kinds = (0..rows)
        .map(|row| if row % 3 == 0 { 5 } else { 2 })
        .collect();
    let offsets = is_dense.then(|| (0..rows as i32).collect());
    Arc::new(UnionArray::try_new(fields, kinds, offsets, vec![inner, other]).unwrap())
}

/// Puts a column inside another of as many rows.
type Nesting = (&'static str, fn(ArrayRef) -> ArrayRef);

/// The lengths of `rows` lists that have as many elements in all.
fn lengths(rows: usize) -> impl Iterator<Item = usize> {
    [2, 0].into_iter().cycle().take(rows)
}

const NESTINGS: [Nesting; 11] = [
    ("alone", |inner| inner),
    ("dictionary", dictionary),
    ("list", |inner| {
        let (rows, field) = (inner.len(), field("item", &inner));
        Arc::new(ListArray::new(
            field,
            OffsetBuffer::from_lengths(lengths(rows)),
            inner,
            nulls(rows),
        ))
    }),
    ("large list", |inner| {
        let (offsets, field) = (
            OffsetBuffer::from_lengths(lengths(inner.len())),
            field("item", &inner),
        );
        Arc::new(LargeListArray::new(field, offsets, inner, None))
    }),
    ("fixed list", |inner| {
        let rows = inner.len();
        Arc::new(FixedSizeListArray::new(
            field("item", &inner),
            1,
            inner,
            nulls(rows),
        ))
    }),
    ("list view", |inner| {
        let rows = inner.len();
        let starts = (0..rows as i32).rev().map(|row| row & !1).collect();
        let sizes = lengths(rows).map(|len| len as i32).collect();
        Arc::new(ListViewArray::new(
            field("item", &inner),
            starts,
            sizes,
            inner,
            nulls(rows),
        ))
    }),
    ("struct", |inner| {
        let rows = inner.len();
        Arc::new(StructArray::new(
            [field("a", &inner)].into(),
            vec![inner],
            nulls(rows),
        ))
    }),
    ("map", |inner| {
        let (rows, key) = (
            inner.len(),
            Field::new("key", DataType::Int32, false).into(),
        );
        let entries =
            StructArray::from(vec![(key, numbers(rows)), (field("value", &inner), inner)]);
        let field = Field::new("entries", entries.data_type().clone(), false).into();
        let offsets = OffsetBuffer::from_lengths(lengths(rows));
        Arc::new(MapArray::new(field, offsets, entries, nulls(rows), false))
    }),
    ("sparse union", |inner| union(inner, false)),
    ("dense union", |inner| union(inner, true)),
    ("runs", |inner| {
        let ends = Int32Array::from_iter_values((2..=inner.len() as i32).step_by(2));
        Arc::new(RunArray::try_new(&ends, &inner.slice(0, ends.len())).unwrap())
    }),
];

/// Each row as text, because `==` is not defined for every nested type.
fn rows_of(batch: &RecordBatch) -> Vec<String> {
    let options = arrow_cast::display::FormatOptions::new().with_null("null");
    let column = arrow_cast::display::ArrayFormatter::try_new(batch.column(0), &options).unwrap();
    (0..batch.num_rows())
        .map(|row| column.value(row).to_string())
        .collect()
}

#[test]
fn a_slice_of_any_nested_column_is_equal_and_leaves_its_parent_behind() {
    const ROWS: usize = 400;
    let rt = local(1);
    let plain: ArrayRef = Arc::new(texts(ROWS, 500));
    let leaves = [
        ("text", plain.clone()),
        ("views", views(ROWS, 500)),
        ("dictionary", dictionary(plain)),
    ];
    let mut failures = Vec::new();
    for (leaf_name, leaf) in leaves {
        for (outer, inner) in NESTINGS
            .iter()
            .flat_map(|outer| NESTINGS.iter().map(move |inner| (outer, inner)))
        {
            let name = format!("{} of {} of {leaf_name}", outer.0, inner.0);
            let whole = batch_of(outer.1(inner.1(leaf.clone())));
            if name
                .replace("alone of ", "")
                .contains("dictionary of dictionary")
            {
                // IPC has no way to write this.
                assert_fails(rt.get(&rt.put(&whole)), ErrorKind::Codec, "RecordBatch");
                continue;
            }
            for (start, len) in [(0, ROWS), (0, 6), (101, 9), (ROWS - 1, 1), (33, 0)] {
                let slice = whole.slice(start, len);
                let stored = rt.put(&slice);
                let failure = match rt.get(&stored) {
                    Err(error) => error.to_string(),
                    Ok(back) if back.schema() != slice.schema() => "another schema".into(),
                    Ok(back) if rows_of(&back) != rows_of(&slice) => "other rows".into(),
                    _ if len < ROWS && rt.location(&stored).unwrap().is_some() => "large".into(),
                    _ => continue,
                };
                failures.push(format!("{name}, {len} rows from {start}: {failure}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[dista::task]
fn hundredths(batch: RecordBatch) -> Vec<RecordBatch> {
    let rows = batch.num_rows() / 100;
    (0..100)
        .map(|part| batch.slice(part * rows, rows))
        .collect()
}

#[test]
fn a_batch_of_views_and_dictionaries_cut_in_a_hundred_is_stored_once() {
    const ROWS: usize = 5000;
    let rt = local(1);
    let columns = [
        ("views", views(ROWS, 11_000)),
        ("keys", dictionary(Arc::new(texts(ROWS, 11_000)))),
    ];
    let whole = RecordBatch::try_from_iter(columns).unwrap();
    let parts = hundredths::remote_many(&rt, &whole, 100);
    assert!(rt.get_all(&parts).unwrap() == hundredths(whole));
    let stored = held_bytes(&rt);
    assert!(
        (90_000_000..110_000_000).contains(&stored),
        "{stored} bytes"
    );
}

#[test]
fn a_small_dictionary_keeps_its_unused_members_even_in_a_large_batch() {
    let rt = local(1);
    let sizes = Arc::new(StringArray::from(vec!["small", "medium", "large"]));
    let whole = batch_of(Arc::new(DictionaryArray::new(
        Int8Array::from(vec![2; MIB]),
        sizes,
    )));
    let back = rt
        .get(&echo::remote(&rt, echo::remote(&rt, &whole)))
        .unwrap();
    assert_eq!(back.column(0).as_any_dictionary().values().len(), 3);
}

#[test]
fn a_long_run_costs_no_more_than_a_short_one() {
    const ROWS: i64 = 1 << 40;
    let rt = local(1);
    let run = RunArray::try_new(&Int64Array::from(vec![ROWS]), &views(1, 500)).unwrap();
    let back = rt.get(&echo::remote(&rt, batch_of(Arc::new(run)))).unwrap();
    assert_eq!(back.num_rows(), ROWS as usize);
    assert_eq!(
        back.column(0).to_data().child_data()[1],
        views(1, 500).to_data()
    );
}

#[test]
fn batches_without_rows_or_columns_and_with_metadata_come_back_equal() {
    let rt = local(1);
    let metadata = HashMap::from([("unit".to_owned(), "é\n".to_owned())]);
    let column = Field::new("n", DataType::Int32, false).with_metadata(metadata.clone());
    let schema = Arc::new(Schema::new(vec![column]).with_metadata(metadata));
    let seven_rows = RecordBatchOptions::new().with_row_count(Some(7));
    for batch in [
        RecordBatch::try_new(schema.clone(), vec![numbers(3)]).unwrap(),
        RecordBatch::new_empty(schema),
        RecordBatch::new_empty(Schema::empty().into()),
        RecordBatch::try_new_with_options(Schema::empty().into(), vec![], &seven_rows).unwrap(),
        batch_of(Arc::new(NullArray::new(5))),
        batch_of(Arc::new(
            BooleanArray::from(vec![true, false, false, true]).slice(1, 3),
        )),
    ] {
        assert_eq!(rt.get(&echo::remote(&rt, &batch)), Ok(batch));
    }
}

#[dista::task]
fn present(batches: Vec<Option<RecordBatch>>) -> Option<Vec<RecordBatch>> {
    Some(batches.into_iter().flatten().collect())
}

#[test]
fn vectors_and_options_of_batches_keep_their_own_dictionaries() {
    let rt = local(1);
    let coded =
        |words: [&str; 3]| batch_of(Arc::new(DictionaryArray::<Int8Type>::from_iter(words)));
    let runs = batch_of(Arc::new(RunArray::<Int32Type>::from_iter(["a", "a", "b"])));
    let batches = vec![
        coded(["a", "b", "a"]),
        coded(["c", "c", "a"]),
        runs,
        filled(MIB + 1, 1),
    ];
    let sparse: Vec<_> = batches
        .iter()
        .flat_map(|batch| [None, Some(batch.clone())])
        .collect();
    assert!(rt.get(&present::remote(&rt, sparse)).unwrap() == Some(batches));
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Table {
    name: String,
    #[serde(with = "dista::batch")]
    first: RecordBatch,
    #[serde(with = "dista::batches")]
    rest: Vec<RecordBatch>,
    version: u8,
}

#[dista::task]
fn table(len: usize) -> Table {
    let rest = vec![filled(len / 4, 2), filled(len / 4, 3)];
    Table {
        name: "odd".into(),
        first: filled(len / 2, 1),
        rest,
        version: 9,
    }
}

#[dista::task]
fn numbered(table: Table) -> (u8, Vec<Table>) {
    (1, vec![table; 2])
}

#[test]
fn batches_travel_inside_structs_and_through_other_formats() {
    let rt = local(1);
    for len in [0, 20, MIB + 12] {
        assert!(rt.get(&numbered::remote(&rt, table(len))).unwrap() == numbered(table(len)));
    }
    assert_eq!(rt.get(&rt.put(&Json(table(20)))), Ok(Json(table(20))));
}

#[test]
fn a_batch_is_unchanged_after_its_ref_and_its_runtime_are_gone() {
    let rt = local(1);
    let (result, put) = (filled::remote(&rt, 4 * MIB, 1), rt.put(&filled(4 * MIB, 2)));
    let kept = [rt.get(&result).unwrap(), rt.get(&put).unwrap()];
    rt.release(&result);
    rt.release(&put);
    for byte in 3..20 {
        let other = echo::remote(&rt, filled(4 * MIB, byte));
        assert!(is_filled_with(bytes_of(&rt.get(&other).unwrap()), byte));
    }
    drop(rt);
    assert!(is_filled_with(bytes_of(&kept[0]), 1) && is_filled_with(bytes_of(&kept[1]), 2));
}

/// What a reader had before it took its argument, and has while it holds it.
#[derive(Debug, Serialize, Deserialize)]
struct Usage {
    pid: u32,
    private_bytes: usize,
    fetched: u64,
}

#[dista::task]
fn usage(client: &Client) -> Usage {
    let pid = std::process::id();
    Usage {
        pid,
        private_bytes: private_bytes(pid),
        fetched: client.bytes_fetched(),
    }
}

#[dista::task]
fn read_batch(client: &Client, batch: RecordBatch) -> Usage {
    assert!(is_filled_with(bytes_of(&batch), 1));
    usage(client)
}

#[dista::task]
fn read_table(client: &Client, table: Table) -> Usage {
    assert!(
        is_filled_with(bytes_of(&table.first), 1) && is_filled_with(bytes_of(&table.rest[1]), 3)
    );
    usage(client)
}

#[test]
fn a_reader_on_the_same_host_copies_and_fetches_nothing() {
    let rt = local(1);
    let before = rt.get(&usage::remote(&rt)).unwrap();
    let alone = rt
        .get(&read_batch::remote(&rt, filled(256 * MIB, 1)))
        .unwrap();
    let inside = rt.get(&read_table::remote(&rt, table(64 * MIB))).unwrap();
    for after in [alone, inside] {
        assert_eq!((after.pid, after.fetched), (before.pid, 0));
        assert!(
            after.private_bytes < before.private_bytes + 5 * MIB,
            "{before:?}, then {after:?}"
        );
    }
}

#[test]
fn the_driver_reads_a_result_where_it_lies() {
    let rt = local(1);
    let result = table::remote(&rt, 8 * MIB);
    let tables = [rt.get(&result).unwrap(), rt.get(&result).unwrap()];
    let [first, second] = tables
        .each_ref()
        .map(|table| bytes_of(&table.rest[1]).as_ptr());
    assert_eq!((first, rt.bytes_fetched()), (second, 0));
}
