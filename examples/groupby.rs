//! `SELECT key, count(*), sum(column) FROM file GROUP BY key ORDER BY key`, as a shuffle.
//!
//! A map task totals one row group of a Parquet file, and deals the totals out by key. A reducer
//! adds up its part from every map task. Parts go from worker to worker as Arrow batches.
//!
//! `cargo run --example groupby -- flights.parquet --by carrier --sum arr_delay`

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::{fs, hash::BuildHasher, path::Path, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail};
use arrow::compute::{cast, concat_batches, sort_to_indices, take, take_record_batch, unary};
use arrow::datatypes::{DataType::*, TimeUnit::Microsecond, *};
use arrow::{array::*, csv::Writer, row::RowConverter, row::Rows, row::SortField};
use parquet::arrow::{arrow_reader::ParquetRecordBatchReader as Reader, *};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::{basic::Type::INT96, file::serialized_reader::ReadOptionsBuilder};
use rustc_hash::{FxBuildHasher, FxHashMap};

pub(crate) const REDUCERS: usize = 8;
const DIGITS: u8 = 76; // Integers and decimals are added exactly, with this many digits.

/// Counts the rows and sums a column for each key of a Parquet file, and prints CSV.
#[derive(Clone, argh::FromArgs, serde::Serialize, serde::Deserialize)]
pub(crate) struct Query {
    /// the file, at a path that every worker can read (default: made-up sales)
    #[argh(positional)]
    pub(crate) file: Option<PathBuf>,
    /// the column to group by
    #[argh(option, default = "\"city\".into()")]
    pub(crate) by: String,
    /// the column to add up
    #[argh(option, default = "\"amount\".into()")]
    pub(crate) sum: String,
}

fn main() -> Result<()> {
    let mut query: Query = argh::from_env();
    let rt = dista::Runtime::start()?;
    query.file = query.file.map(std::path::absolute).transpose()?;
    match io::stdout().write_all(&to_csv(&query.by, &shuffle(&rt, &query)?)?) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()), // as after `| head`
        written => Ok(written?),
    }
}

pub(crate) fn shuffle(rt: &dista::Client, query: &Query) -> Result<Vec<RecordBatch>> {
    let row_groups = query.row_groups()?;
    query.columns(&query.read(row_groups)?.schema())?; // Checks the names before any task runs.
    let maps = Vec::from_fn(row_groups, |n| map::remote_many(rt, query, n, REDUCERS));
    let column = |part| maps.iter().map(|parts| &parts[part]).collect::<Vec<_>>();
    let totals = Vec::from_fn(REDUCERS, |part: usize| reduce::remote(rt, column(part)));

    // This also drops our refs, so that each part is freed once its reducer has run.
    for (done, parts) in maps.into_iter().enumerate() {
        if io::stderr().is_terminal() {
            eprint!("{done} of {row_groups} row groups\r");
            rt.wait(&parts, 1, None);
            eprint!("\x1b[K");
        }
    }
    Ok(rt.get_all(&totals)?)
}

#[dista::task]
pub(crate) fn map(query: Query, row_group: usize) -> Result<Vec<RecordBatch>> {
    let batch = query.read(row_group)?;
    let [keys, values] = query.columns(&batch.schema())?.map(|it| batch.column(it));
    let ones = Int64Array::from_value(1, batch.num_rows());
    let totals = group(&canonical(keys)?, &ones, &widen(values)?)?;

    // This hash is the same in every process.
    let mut dealt = vec![Vec::new(); REDUCERS];
    for (row, key) in (0..).zip(&comparable(totals.column(0))?) {
        dealt[(FxBuildHasher.hash_one(key) >> 32) as usize % REDUCERS].push(row);
    }
    let part = |rows| Ok(take_record_batch(&totals, &Int64Array::from(rows))?);
    dealt.into_iter().map(part).collect()
}

#[dista::task]
pub(crate) fn reduce(parts: Vec<RecordBatch>) -> Result<RecordBatch> {
    let all = concat_batches(&parts[0].schema(), &parts)?;
    group(all.column(0), all.column(1).as_primitive(), all.column(2))
}

/// One row for each key, with its total of `rows` and of `values`. Null is a key like any other.
fn group(keys: &ArrayRef, rows: &Int64Array, values: &ArrayRef) -> Result<RecordBatch> {
    let (mut seen, mut firsts, mut groups) = (FxHashMap::default(), Vec::new(), Vec::new());
    for (row, key) in (0..).zip(&comparable(keys)?) {
        groups.push(*seen.entry(key).or_insert_with(|| {
            firsts.push(row);
            firsts.len() - 1
        }));
    }
    let sums = match values.data_type() {
        Float64 => sum::<Float64Type>(values, &groups, firsts.len())?,
        _ => sum::<Decimal256Type>(values, &groups, firsts.len())?,
    };
    if let Some(exact) = sums.as_primitive_opt::<Decimal256Type>() {
        exact.validate_decimal_precision(DIGITS)?;
    }
    let rows = sum::<Int64Type>(rows, &groups, firsts.len())?;
    let keys = take(keys, &Int64Array::from(firsts), None)?;
    table(["key", "rows", "sum"], [keys, rows, sums])
}

/// Skips nulls, so a group that has nothing else sums to null.
fn sum<T: ArrowPrimitiveType>(values: &dyn Array, groups: &[usize], n: usize) -> Result<ArrayRef> {
    let mut sums = vec![None::<T::Native>; n];
    for (value, &group) in values.as_primitive::<T>().iter().zip(groups) {
        let Some(value) = value else { continue };
        sums[group] = Some(sums[group].unwrap_or_default().add_checked(value)?);
    }
    let sums = PrimitiveArray::<T>::from_iter(sums);
    Ok(Arc::new(sums.with_data_type(values.data_type().clone())))
}

fn widen(values: &ArrayRef) -> Result<ArrayRef> {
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

/// Gives 0.0 and -0.0 the same bits, and every NaN too, so that each makes one group.
fn canonical(keys: &ArrayRef) -> Result<ArrayRef> {
    if !keys.data_type().is_floating() {
        return Ok(keys.clone());
    }
    let merge = |key: f64| if key.is_nan() { f64::NAN } else { key + 0.0 };
    let merged = unary::<Float64Type, _, Float64Type>(cast(keys, &Float64)?.as_primitive(), merge);
    Ok(cast(&merged, keys.data_type())?)
}

/// Keys of any type, as bytes that can be hashed and compared.
fn comparable(keys: &ArrayRef) -> Result<Rows> {
    let converter = RowConverter::new(vec![SortField::new(keys.data_type().clone())])?;
    Ok(converter.convert_columns(std::slice::from_ref(keys))?)
}

fn table(names: [&str; 3], columns: [ArrayRef; 3]) -> Result<RecordBatch> {
    let nullable = (0..3).map(|n| (names[n], columns[n].clone(), true));
    Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
}

impl Query {
    pub(crate) fn row_groups(&self) -> Result<usize> {
        let Some(path) = &self.file else {
            return Ok(16);
        };
        let file = open(path, ReadOptionsBuilder::new())?;
        Ok(file.metadata().num_row_groups().max(1)) // An empty file needs one task, for its schema.
    }

    /// The positions of the key and of the values.
    fn columns(&self, schema: &Schema) -> Result<[usize; 2]> {
        let names: Vec<_> = schema.fields.iter().map(|it| it.name().as_str()).collect();
        let missing = |name| format!("no column {name:?}; there are: {}", names.join(", "));
        let find = |name| schema.index_of(name).ok().with_context(|| missing(name));
        Ok([find(&self.by)?, find(&self.sum)?])
    }

    fn read(&self, row_group: usize) -> Result<RecordBatch> {
        let Some(path) = &self.file else {
            return sales(row_group as i64);
        };
        let only = Box::new(move |_: &_, index| index == row_group);
        let file = open(path, ReadOptionsBuilder::new().with_predicate(only))?;
        let footer = file.metadata().file_metadata();
        let stored = footer.schema_descr();
        let schema = parquet_to_arrow_schema(stored, footer.key_value_metadata())?;
        let wanted = schema.fields.iter().zip(stored.root_schema().get_fields());
        let wanted = Fields::from_iter(wanted.map(|(field, stored)| {
            let is_int96 = stored.is_primitive() && stored.get_physical_type() == INT96;
            Field::new(field.name(), plain(field.data_type(), is_int96), true)
        }));
        let columns = ProjectionMask::roots(stored, self.columns(&schema)?);
        let levels = parquet_to_arrow_field_levels(stored, columns, Some(&wanted))?;
        // Unlike the reader's builder, this does not trust the footer's count of rows.
        let reader = Reader::try_new_with_row_groups(&levels, &file, 1 << 18, None)?;
        let (schema, batches) = (reader.schema(), reader.collect::<Result<Vec<_>, _>>());
        Ok(concat_batches(&schema, &batches?)?)
    }
}

/// The type to read a column as.
fn plain(kind: &DataType, is_int96: bool) -> DataType {
    match kind {
        // Each row group has its own dictionary, and together they may overflow the index type.
        Dictionary(_, values) => plain(values, is_int96),
        // Nanoseconds end in the year 2262, which INT96 does not.
        Timestamp(_, zone) if is_int96 => plain(&Timestamp(Microsecond, zone.clone()), false),
        // Printing a time in a named zone would need a database of zones.
        Timestamp(unit, Some(_)) => Timestamp(*unit, Some("+00:00".into())),
        FixedSizeList(item, _) => List(item.clone()), // `cast` makes text only of a plain list.
        other => other.clone(),
    }
}

fn open(path: &Path, options: ReadOptionsBuilder) -> Result<Arc<dyn FileReader>> {
    let file = fs::File::open(path).with_context(|| {
        let folder = path.ancestors().find(|it| it.is_dir()).unwrap_or(path);
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut names = Vec::from_iter(entries.map(|it| it.file_name().display().to_string()));
        names.sort();
        format!("cannot open {path:?}; {folder:?} has: {}", names.join(", "))
    })?;
    let file = SerializedFileReader::new_with_options(file, options.build());
    let file = file.with_context(|| format!("cannot read {path:?} as Parquet"))?;
    Ok(Arc::new(file))
}

/// One row group of made-up data.
fn sales(row_group: i64) -> Result<RecordBatch> {
    const CITIES: [&str; 5] = ["Accra", "Lima", "Oslo", "Pune", "Suva"];
    let sales = || row_group * 20_000..(row_group + 1) * 20_000;
    let city = StringArray::from_iter_values(sales().map(|n| CITIES[n as usize % 5]));
    let modulo = |m| Arc::new(Int64Array::from_iter_values(sales().map(|n| n % m)));
    let columns: [ArrayRef; 3] = [Arc::new(city), modulo(30_011), modulo(97)];
    table(["city", "customer", "amount"], columns)
}

fn to_csv(by: &str, totals: &[RecordBatch]) -> Result<Vec<u8>> {
    let all = concat_batches(&totals[0].schema(), totals)?;
    let all = take_record_batch(&all, &sort_to_indices(all.column(0), None, None)?)?;
    let [mut keys, rows, sums] = [0, 1, 2].map(|column| all.column(column).clone());
    if keys.data_type().is_nested() {
        keys = cast(&keys, &Utf8)?;
    }
    let all = table([by, "rows", "sum"], [keys, rows, sums])?;
    let (mut csv, mut nulls) = (Vec::new(), Vec::new());
    Writer::new(&mut csv).write(&all)?;

    // The writer prints an empty key as it does a null, which sorts just before it. So quote it.
    Writer::new(&mut nulls).write(&all.slice(0, all.column(0).null_count()))?;
    if csv.get(nulls.len()) == Some(&b',') {
        csv.splice(nulls.len()..nulls.len(), *b"\"\"");
    }
    Ok(csv)
}
