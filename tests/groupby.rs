//! `examples/groupby.rs`, as a program, on Parquet files of every usual kind.

#![cfg(feature = "arrow")]

mod common;

use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch, StringArray, UInt64Array};
use arrow_schema::{DataType, DataType::*, TimeUnit};
use common::{Process, Scratch};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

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
        let scratch = Scratch::new();
        let path = scratch.path().join("table.parquet");
        let batch = RecordBatch::try_from_iter([("v", values), ("k", keys)]).unwrap();
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_max_row_group_row_count(Some(2))
            .build();
        let file = File::create(&path).unwrap();
        let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties)).unwrap();
        writer.write(&batch).unwrap();
        writer.close().unwrap();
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
fn snappy_zstd_and_gzip_are_read() {
    let (zstd, gzip) = (
        Compression::ZSTD(<_>::default()),
        Compression::GZIP(<_>::default()),
    );
    for compression in [Compression::SNAPPY, zstd, gzip] {
        let table = Table::compressed(column("a b a", &Utf8), column("1 2 3", &Int64), compression);
        assert_eq!(table.totals(), "a,2,4\nb,1,2\n", "{compression}");
    }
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
