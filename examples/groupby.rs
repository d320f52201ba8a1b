//! `SELECT key, count(*), sum(column) FROM file GROUP BY key ORDER BY key`, as a shuffle.
//!
//! A map task totals one row group of a Parquet file, and deals the totals out by key. A reducer
//! adds up its part from every map task. Parts go from worker to worker as Arrow batches.
//!
//! ```text
//! cargo run --example groupby -- flights.parquet --by carrier --sum arr_delay
//! ```

#![allow(
    missing_docs,
    reason = "it is public only so that the benchmarks can time it"
)]

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal256Type, Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, ArrowNativeTypeOp, ArrowPrimitiveType, PrimitiveArray};
use arrow_array::{Int64Array, RecordBatch, RecordBatchReader, StringArray};
use arrow_cast::cast;
use arrow_cast::display::ArrayFormatter;
use arrow_ord::sort::sort_to_indices;
use arrow_row::{RowConverter, Rows, SortField};
use arrow_schema::{DataType, Schema};
use arrow_select::concat::concat_batches;
use arrow_select::take::{take, take_record_batch};
use parquet::arrow::{ProjectionMask, arrow_reader::ParquetRecordBatchReaderBuilder};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub const REDUCERS: usize = 8;

/// Counts the rows and sums a column for each key of a Parquet file, and prints CSV.
#[derive(Clone, argh::FromArgs, serde::Serialize, serde::Deserialize)]
pub struct Query {
    /// the file, at a path that every worker can read (default: made-up sales)
    #[argh(positional)]
    pub file: Option<PathBuf>,
    /// the column to group by
    #[argh(option, default = "\"city\".into()")]
    pub by: String,
    /// the column to add up
    #[argh(option, default = "\"amount\".into()")]
    pub sum: String,
}

fn main() -> Result<()> {
    let mut query: Query = argh::from_env();
    let rt = dista::Runtime::start()?;

    query.file = query.file.map(std::path::absolute).transpose()?;
    print(&query.by, &shuffle(&rt, &query)?).or_else(|error| match error.downcast_ref() {
        // The reader, such as `head`, has seen enough.
        Some::<&io::Error>(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    })
}

pub fn shuffle(rt: &dista::Client, query: &Query) -> Result<Vec<RecordBatch>> {
    let row_groups = query.row_groups()?;
    if row_groups == 0 {
        return Ok(Vec::new());
    }
    let maps: Vec<_> = (0..row_groups)
        .map(|row_group| map::remote_many(rt, query, row_group, REDUCERS))
        .collect();
    let totals: Vec<_> = (0..REDUCERS)
        .map(|part| {
            reduce::remote(
                rt,
                maps.iter().map(|parts| &parts[part]).collect::<Vec<_>>(),
            )
        })
        .collect();

    // This also drops our refs, so that each part is freed once its reducer has run.
    for (done, parts) in maps
        .into_iter()
        .enumerate()
        .filter(|_| io::stderr().is_terminal())
    {
        eprint!("{done} of {row_groups} row groups\r");
        rt.wait(&parts, 1, None);
        eprint!("\x1b[K");
    }
    Ok(rt.get_all(&totals)?)
}

#[dista::task]
pub fn map(query: Query, row_group: usize) -> Result<Vec<RecordBatch>> {
    let batch = query.read(row_group)?;
    let [keys, values] = query
        .columns(&batch.schema())?
        .map(|index| batch.column(index));
    let ones = Int64Array::from_value(1, batch.num_rows());
    let totals = group(&in_utc(keys)?, &ones, &widen(values)?)?;

    // This hash is the same in every process.
    let mut dealt = vec![Vec::new(); REDUCERS];
    for (row, key) in (0..).zip(&comparable(totals.column(0))?) {
        dealt[(FxBuildHasher.hash_one(key) >> 32) as usize % REDUCERS].push(row);
    }
    dealt
        .into_iter()
        .map(|rows| Ok(take_record_batch(&totals, &Int64Array::from(rows))?))
        .collect()
}

#[dista::task]
pub fn reduce(parts: Vec<RecordBatch>) -> Result<RecordBatch> {
    let all = concat_batches(&parts[0].schema(), &parts)?;
    group(all.column(0), all.column(1).as_primitive(), all.column(2))
}

/// One row for each key, with its total of `rows` and of `values`. Null is a key like any other.
fn group(keys: &ArrayRef, rows: &Int64Array, values: &ArrayRef) -> Result<RecordBatch> {
    let (encoded, mut seen, mut firsts) = (comparable(keys)?, FxHashMap::default(), Vec::new());
    let group_of = |(row, key)| {
        *seen.entry(key).or_insert_with(|| {
            firsts.push(row);
            firsts.len() - 1
        })
    };
    let groups: Vec<_> = (0..).zip(&encoded).map(group_of).collect();
    let sums: ArrayRef = match values.data_type() {
        DataType::Float64 => Arc::new(sum::<Float64Type>(values, &groups, firsts.len())?),
        _ => {
            let sums = sum::<Decimal256Type>(values, &groups, firsts.len())?;
            sums.validate_decimal_precision(DIGITS)?;
            Arc::new(sums)
        }
    };
    let rows = Arc::new(sum::<Int64Type>(rows, &groups, firsts.len())?);
    let keys = take(keys, &Int64Array::from(firsts), None)?;
    let columns = [
        ("key", keys, true),
        ("rows", rows, false),
        ("sum", sums, true),
    ];
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

/// Skips nulls, so a group that has nothing else sums to null.
fn sum<T>(values: &dyn Array, groups: &[usize], count: usize) -> Result<PrimitiveArray<T>>
where
    T: ArrowPrimitiveType,
{
    let mut sums = vec![None::<T::Native>; count];
    for (value, &group) in values.as_primitive::<T>().iter().zip(groups) {
        if let Some(value) = value {
            sums[group] = Some(sums[group].unwrap_or_default().add_checked(value)?);
        }
    }
    Ok(PrimitiveArray::from_iter(sums).with_data_type(values.data_type().clone()))
}

/// Integers and decimals are added exactly, with this many digits.
const DIGITS: u8 = 76;

fn widen(values: &ArrayRef) -> Result<ArrayRef> {
    use DataType::*;
    let wide = match *values.data_type() {
        Float16 | Float32 | Float64 => Float64,
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => {
            Decimal256(DIGITS, scale)
        }
        ref other if other.is_integer() => Decimal256(DIGITS, 0),
        ref other => bail!("--sum needs a column of numbers, not of {other}"),
    };
    Ok(cast(values, &wide)?)
}

/// Printing a time in a named zone would need a database of zones.
fn in_utc(keys: &ArrayRef) -> Result<ArrayRef> {
    let DataType::Timestamp(unit, Some(_)) = keys.data_type() else {
        return Ok(keys.clone());
    };
    Ok(cast(
        keys,
        &DataType::Timestamp(*unit, Some("+00:00".into())),
    )?)
}

/// Keys of any type, as bytes that can be hashed and compared.
fn comparable(keys: &ArrayRef) -> Result<Rows> {
    let converter = RowConverter::new(vec![SortField::new(keys.data_type().clone())])?;
    Ok(converter.convert_columns(std::slice::from_ref(keys))?)
}

impl Query {
    /// Also checks the query, before any task runs.
    pub fn row_groups(&self) -> Result<usize> {
        let (schema, row_groups) = match self.file.as_deref().map(open).transpose()? {
            Some(file) => (file.schema().clone(), file.metadata().num_row_groups()),
            None => (sales(0)?.schema(), 16),
        };
        self.columns(&schema).map(|_| row_groups)
    }

    /// The positions of the key and of the values.
    fn columns(&self, schema: &Schema) -> Result<[usize; 2]> {
        let names: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| field.name().as_str())
            .collect();
        let find = |name: &str| {
            let position = names.iter().position(|&it| it == name);
            position.with_context(|| format!("no column {name:?}; there are: {}", names.join(", ")))
        };
        Ok([find(&self.by)?, find(&self.sum)?])
    }

    fn read(&self, row_group: usize) -> Result<RecordBatch> {
        let Some(path) = &self.file else {
            return sales(row_group as i64);
        };
        let file = open(path)?;
        let columns = ProjectionMask::roots(file.parquet_schema(), self.columns(file.schema())?);
        let file = file
            .with_projection(columns)
            .with_row_groups(vec![row_group]);
        let reader = file.with_batch_size(1 << 18).build()?;
        Ok(concat_batches(
            &reader.schema(),
            &reader.collect::<Result<Vec<_>, _>>()?,
        )?)
    }
}

fn open(path: &Path) -> Result<ParquetRecordBatchReaderBuilder<File>> {
    let file = File::open(path).with_context(|| {
        let folder = path.ancestors().find(|it| it.is_dir()).unwrap_or(path);
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries
            .map(|it| it.file_name().display().to_string())
            .collect();
        names.sort();
        format!(
            "cannot open {}; {} has: {}",
            path.display(),
            folder.display(),
            names.join(", ")
        )
    })?;
    ParquetRecordBatchReaderBuilder::try_new(file)
        .with_context(|| format!("cannot read {} as Parquet", path.display()))
}

/// One row group of made-up data.
fn sales(row_group: i64) -> Result<RecordBatch> {
    const CITIES: [&str; 5] = ["Accra", "Lima", "Oslo", "Pune", "Suva"];
    let sales = || row_group * 20_000..(row_group + 1) * 20_000;
    let cities = StringArray::from_iter_values(sales().map(|sale| CITIES[sale as usize % 5]));
    Ok(RecordBatch::try_from_iter([
        ("city", Arc::new(cities) as ArrayRef),
        (
            "customer",
            Arc::new(Int64Array::from_iter_values(
                sales().map(|sale| sale % 30_011),
            )),
        ),
        (
            "amount",
            Arc::new(Int64Array::from_iter_values(sales().map(|sale| sale % 97))),
        ),
    ])?)
}

fn print(key_name: &str, totals: &[RecordBatch]) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    writeln!(out, "{},rows,sum", quoted(key_name))?;
    if let Some(first) = totals.first() {
        let all = concat_batches(&first.schema(), totals)?;
        let text = |column| ArrayFormatter::try_new(all.column(column), &Default::default());
        let (keys, rows, sums) = (text(0)?, text(1)?, text(2)?);
        for &row in sort_to_indices(all.column(0), None, None)?.values() {
            let row = row as usize;
            if all.column(0).is_valid(row) {
                write!(out, "{}", quoted(&keys.value(row).try_to_string()?))?;
            }
            writeln!(out, ",{},{}", rows.value(row), sums.value(row))?;
        }
    }
    Ok(out.flush()?)
}

/// A CSV field. Quotes tell an empty text from a null.
fn quoted(text: &str) -> String {
    match text.is_empty() || text.contains([',', '"', '\n', '\r']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.to_owned(),
    }
}
