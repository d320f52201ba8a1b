//! `examples/groupby.rs`, as a program, on Parquet files of every usual kind, and some odd ones.

#![cfg(feature = "arrow")]

mod common;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use arrow_array::{Array, ArrayRef, BinaryArray, Float64Array, Int64Array, ListArray};
use arrow_array::{FixedSizeListArray, RecordBatch, StringArray, UInt64Array, types::Int32Type};
use arrow_schema::{DataType, DataType::*, TimeUnit};
use common::{Process, Scratch};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::data_type::{Int64Type, Int96Type};
use parquet::file::properties::WriterProperties;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

/// Only cargo knows where it keeps an example, so it is asked.
static EXAMPLE: LazyLock<PathBuf> = LazyLock::new(|| {
    // Build scripts watch the variables that cargo sets for a test, and would all run again.
    let is_inherited = |name: &str| {
        !["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    };
    let build = Command::new(env!("CARGO"))
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| is_inherited(name)))
        .args([
            "build",
            "--quiet",
            "--example",
            "groupby",
            "--message-format",
            "json",
        ])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    let messages = serde_json::Deserializer::from_slice(&build.stdout).into_iter();
    messages
        .map(Result::<serde_json::Value, _>::unwrap)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .expect("cargo builds the example")
});

fn groupby() -> Command {
    Command::new(&*EXAMPLE)
}

/// A file with the columns `k` and `v`, in row groups of two.
struct Table {
    path: PathBuf,
    _scratch: Scratch,
}

impl Table {
    fn new(keys: impl Array + 'static, values: impl Array + 'static) -> Self {
        Self::compressed(Arc::new(keys), Arc::new(values), Compression::UNCOMPRESSED)
    }

    fn compressed(keys: ArrayRef, values: ArrayRef, compression: Compression) -> Self {
        let batch = RecordBatch::try_from_iter([("v", values), ("k", keys)]).unwrap();
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_max_row_group_row_count(Some(2))
            .build();
        Self::write(|file| {
            let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties)).unwrap();
            writer.write(&batch).unwrap();
            writer.close().unwrap();
        })
    }

    fn write(fill: impl FnOnce(File)) -> Self {
        let scratch = Scratch::new();
        let path = scratch.path().join("table.parquet");
        fill(File::create(&path).unwrap());
        Self {
            path,
            _scratch: scratch,
        }
    }

    fn query(&self, by: &str, sum: &str) -> Result<String, String> {
        run(groupby().arg(&self.path).args(["--by", by, "--sum", sum]))
    }

    /// The lines after the header.
    fn totals(&self) -> String {
        self.query("k", "v")
            .unwrap()
            .strip_prefix("k,rows,sum\n")
            .unwrap()
            .to_owned()
    }
}

/// Its stdout if it succeeds, and else its stderr.
fn run(command: &mut Command) -> Result<String, String> {
    let mut process = Process::spawn(command);
    match process.await_exit().code() {
        Some(0) => Ok(process.stdout()),
        Some(1) if process.stdout().is_empty() => Err(process.stderr()),
        other => panic!("it ended with {other:?}"),
    }
}

/// A column of `kind`, from texts between spaces. `-` is null.
fn column(texts: &str, kind: &DataType) -> ArrayRef {
    let texts: StringArray = texts
        .split(' ')
        .map(|text| (text != "-").then_some(text))
        .collect();
    arrow_cast::cast(&texts, kind).unwrap()
}

#[test]
fn keys_of_every_usual_type_are_grouped_and_sorted_with_null_first() {
    let dictionary = Dictionary(Int32.into(), Utf8.into());
    let cases = [
        (vec![Utf8, LargeUtf8, Utf8View, dictionary], "Z", "a"),
        (vec![Int8, Int32, Int64], "-2", "-1"),
        (vec![UInt16, UInt64], "9", "10"),
        (vec![Float64, Decimal128(5, 1)], "9.5", "10.5"),
        (vec![Boolean], "false", "true"),
        (vec![Date32], "1999-12-31", "2000-01-01"),
        (
            vec![Timestamp(TimeUnit::Microsecond, None)],
            "1999-12-31T23:00:00",
            "2000-01-01T01:00:00",
        ),
    ];
    for (kinds, low, high) in cases {
        for kind in kinds {
            let keys = column(&format!("{high} {low} - {high} - {high}"), &kind);
            let table = Table::new(keys, column("1 2 4 8 16 32", &Int32));
            assert_eq!(
                table.totals(),
                format!(",2,20\n{low},1,2\n{high},3,41\n"),
                "{kind}"
            );
        }
    }
}

#[test]
fn times_in_a_named_zone_are_printed_in_utc() {
    let keys = arrow_array::TimestampMillisecondArray::from(vec![0, 0]).with_timezone("Asia/Tokyo");
    assert_eq!(
        Table::new(keys, column("1 2", &Int8)).totals(),
        "1970-01-01T00:00:00Z,2,3\n"
    );
}

#[test]
fn numbers_of_every_usual_type_are_summed_without_their_nulls() {
    let cases = [
        (
            vec![Int8, Int16, Int32, Int64, UInt8, UInt32, UInt64],
            "100 - 100 - 100",
            "300",
        ),
        (vec![Float32, Float64], "0.5 - 0.25 - -2", "-1.25"),
        (
            vec![Decimal128(3, 2), Decimal256(50, 2)],
            "9.99 - 0.1 - 0.01",
            "10.10",
        ),
    ];
    for (kinds, values, sum) in cases {
        for kind in kinds {
            let table = Table::new(column("a a a b a", &Utf8), column(values, &kind));
            assert_eq!(table.totals(), format!("a,4,{sum}\nb,1,\n"), "{kind}");
        }
    }
}

#[test]
fn sums_are_exact_beyond_64_bits_and_an_error_beyond_76_digits() {
    let keys = || column("a a a", &Utf8);
    let table = Table::new(keys(), UInt64Array::from_value(u64::MAX, 3));
    assert_eq!(
        table.totals(),
        format!("a,3,{}\n", 3 * u128::from(u64::MAX))
    );
    let table = Table::new(keys(), Int64Array::from_value(i64::MIN + 1, 3));
    assert_eq!(
        table.totals(),
        format!("a,3,{}\n", 3 * i128::from(i64::MIN + 1))
    );

    let huge = column(&format!("{} 0 1", "9".repeat(76)), &Decimal256(76, 0));
    let error = Table::new(keys(), huge).query("k", "v").unwrap_err();
    assert!(error.contains("too large"), "{error}");
}

#[test]
fn every_compression_that_arrow_can_write_is_read() {
    for compression in [
        Compression::SNAPPY,
        Compression::GZIP(<_>::default()),
        Compression::BROTLI(<_>::default()),
        Compression::LZ4,
        Compression::LZ4_RAW,
        Compression::ZSTD(<_>::default()),
    ] {
        let table = Table::compressed(column("a b a", &Utf8), column("1 2 3", &Int64), compression);
        assert_eq!(table.totals(), "a,2,4\nb,1,2\n", "{compression}");
    }
}

#[test]
fn all_zeros_are_one_key_and_so_are_all_nans() {
    let other_nan = f64::from_bits(f64::NAN.to_bits() | 1 << 50);
    let keys = Float64Array::from(vec![-0.0, -f64::NAN, 0.0, f64::NAN, other_nan, 0.1]);
    for kind in [Float32, Float64] {
        let keys = arrow_cast::cast(&keys, &kind).unwrap();
        let totals = Table::new(keys, column("1 2 4 8 16 32", &Int8)).totals();
        assert_eq!(totals, "0.0,2,5\n0.1,1,32\nNaN,3,26\n", "{kind}");
    }
}

#[test]
fn row_groups_may_have_more_keys_together_than_their_dictionaries_can_index() {
    let table = Table::write(|file| {
        let batches = ["a", "b", "c"].map(|letter| {
            let keys = Vec::from_fn(100, |n| format!("{letter}{n:02}")).join(" ");
            let keys = column(&keys, &Dictionary(Int8.into(), Utf8.into()));
            let ones = Arc::new(Int64Array::from_value(1, 100));
            RecordBatch::try_from_iter([("k", keys), ("v", ones)]).unwrap()
        });
        let mut writer = ArrowWriter::try_new(file, batches[0].schema(), None).unwrap();
        for batch in &batches {
            writer.write(batch).unwrap();
            writer.flush().unwrap();
        }
        writer.close().unwrap();
    });
    let lines = ["a", "b", "c"].map(|it| Vec::from_fn(100, |n| format!("{it}{n:02},1,1\n")));
    assert_eq!(table.totals(), lines.concat().concat());
}

#[test]
fn int96_times_reach_the_year_9999_and_other_times_keep_their_nanoseconds() {
    let table = Table::write(|file| {
        let schema = "message table { required int96 k; required int64 v; }";
        let schema = Arc::new(parse_message_type(schema).unwrap());
        let mut writer = SerializedFileWriter::new(file, schema, <_>::default()).unwrap();
        let mut group = writer.next_row_group().unwrap();
        let days = [5_373_484, 2_458_850].map(|julian_day| vec![0, 0, julian_day].into());
        let mut keys = group.next_column().unwrap().unwrap();
        let typed = keys.typed::<Int96Type>();
        typed.write_batch(&days, None, None).unwrap();
        keys.close().unwrap();
        let mut values = group.next_column().unwrap().unwrap();
        let typed = values.typed::<Int64Type>();
        typed.write_batch(&[1, 2], None, None).unwrap();
        values.close().unwrap();
        group.close().unwrap();
        writer.close().unwrap();
    });
    assert_eq!(
        table.totals(),
        "2020-01-01T00:00:00,1,2\n9999-12-31T00:00:00,1,1\n"
    );

    let time = "2020-01-01T00:00:00.000000001";
    let keys = column(time, &Timestamp(TimeUnit::Nanosecond, None));
    let totals = Table::new(keys, column("1", &Int8)).totals();
    assert_eq!(totals, format!("{time},1,1\n"));
}

#[test]
fn rows_are_read_although_the_footer_counts_none() {
    let table = Table::new(column("a b a", &Utf8), column("1 2 3", &Int64));
    // In Thrift: the next field is an i64 of 3, and the one after it a list of two row groups.
    let count = [0x16, 3 << 1, 0x19, 0x2c];
    let mut bytes = fs::read(&table.path).unwrap();
    let at = bytes.windows(4).position(|it| it == count).unwrap();
    bytes[at + 1] = 0;
    fs::write(&table.path, bytes).unwrap();
    let file = SerializedFileReader::new(File::open(&table.path).unwrap()).unwrap();
    assert_eq!(file.metadata().file_metadata().num_rows(), 0);

    assert_eq!(table.totals(), "a,2,4\nb,1,2\n");
}

#[test]
fn lists_and_bytes_can_be_keys() {
    let lists = [Some(vec![Some(1), Some(2)]), None, Some(vec![])];
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    let totals = Table::new(lists, column("1 2 3", &Int8)).totals();
    assert_eq!(totals, ",1,2\n[],1,3\n\"[1, 2]\",1,1\n");

    let pair = [Some([Some(1), Some(2)])];
    let pair = FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(pair, 2);
    let totals = Table::new(pair, column("1", &Int8)).totals();
    assert_eq!(totals, "\"[1, 2]\",1,1\n");

    let bytes = BinaryArray::from_vec(vec![b"\xff", b""]);
    let totals = Table::new(bytes, column("1 2", &Int8)).totals();
    assert_eq!(totals, "\"\",1,2\nff,1,1\n");
}

#[test]
fn keys_are_quoted_as_csv_and_an_empty_text_is_not_a_null() {
    let keys = StringArray::from(vec![
        Some("a,b"),
        Some("c\"d"),
        Some("e\nf"),
        Some(""),
        None,
    ]);
    let totals = Table::new(keys, column("1 2 3 4 5", &Int64)).totals();
    assert_eq!(
        totals,
        ",1,5\n\"\",1,4\n\"a,b\",1,1\n\"c\"\"d\",1,2\n\"e\nf\",1,3\n"
    );
}

#[test]
fn a_file_without_rows_gives_only_the_header() {
    assert_eq!(
        Table::new(Int64Array::new_null(0), Int64Array::new_null(0)).totals(),
        ""
    );
}

#[test]
fn a_column_can_be_both_the_key_and_the_sum() {
    let table = Table::new(column("a b c", &Utf8), column("7 7 1", &Int64));
    assert_eq!(
        table.query("v", "v").unwrap(),
        "v,rows,sum\n1,1,1\n7,2,14\n"
    );
}

#[test]
fn a_wrong_file_or_column_is_answered_with_what_exists() {
    let table = Table::new(column("a", &Utf8), column("1", &Int64));
    let cases = [
        (
            table.query("key", "v"),
            "no column \"key\"; there are: v, k",
        ),
        (
            table.query("k", "value"),
            "no column \"value\"; there are: v, k",
        ),
        (
            table.query("v", "k"),
            "--sum needs a column of numbers, not of Utf8",
        ),
        (
            run(groupby().arg(table.path.with_file_name("typo"))),
            "has: table.parquet",
        ),
        (
            run(groupby().arg(std::env::current_exe().unwrap())),
            "as Parquet",
        ),
    ];
    for (outcome, text) in cases {
        let error = outcome.unwrap_err();
        assert!(error.contains(text), "{error}");
    }
}

#[test]
fn without_a_file_it_makes_its_own_data() {
    let csv = run(&mut groupby()).unwrap();
    let accra: i64 = (0..320_000).step_by(5).map(|sale| sale % 97).sum();
    assert!(
        csv.starts_with(&format!("city,rows,sum\nAccra,64000,{accra}\n")),
        "{csv}"
    );
}

#[test]
fn a_reader_that_leaves_early_is_no_error() {
    let table = Table::new(column("a", &Utf8), column("1", &Int64));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = groupby();
    command
        .arg(&table.path)
        .args(["--by", "k", "--sum", "v"])
        .stdin(Stdio::null());
    let output = command.stdout(writer).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}
