//! Values come back equal, or the call fails with a `Codec` error.

mod common;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ffi::OsStr;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::{assert_fails, local};
use dista::{Client, Codec, Error, ErrorKind, Json, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

/// Sends a value to a task that returns it.
macro_rules! echo {
    ($client:expr, $type:ty, $value:expr) => {{
        #[dista::task]
        fn echo(value: $type) -> $type {
            value
        }
        let value: &$type = &$value;
        $client.get(&echo::remote(&$client, value))
    }};
}

macro_rules! assert_equal {
    ($client:expr, $type:ty, $value:expr) => {
        assert_eq!(echo!($client, $type, $value), Ok($value))
    };
}

/// Derives what every value here needs.
macro_rules! values {
    ($($item:item)*) => {$(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)*};
}

/// Sends a value through this process's codec alone.
fn put_and_get<T: dista::Data<How>, How>(client: &Client, value: &T) -> Result<T> {
    client.get(&client.put(value))
}

#[track_caller]
fn assert_refused<T: dista::Data<How>, How>(client: &Client, value: T) {
    assert_fails(
        put_and_get(client, &value),
        ErrorKind::Codec,
        std::any::type_name::<T>(),
    );
}

#[dista::task]
fn pid() -> u32 {
    std::process::id()
}

#[test]
fn standard_types_come_back_equal() {
    type Scalars = (bool, char, i8, u64, i128, f32, (), String);
    type Others = (
        Option<Option<u8>>,
        [u16; 3],
        Box<str>,
        PathBuf,
        Duration,
        IpAddr,
    );
    type Collections = (
        HashMap<(u8, u8), Vec<String>>,
        BTreeSet<i32>,
        VecDeque<u64>,
        Vec<()>,
    );
    let rt = local(1);
    assert_equal!(
        rt,
        Scalars,
        (true, '€', -128, u64::MAX, i128::MIN, 0.1, (), "a\0é".into())
    );
    let address = "::1".parse().unwrap();
    assert_equal!(
        rt,
        Others,
        (
            Some(None),
            [1, 2, 3],
            "b".into(),
            "/c".into(),
            Duration::MAX,
            address
        )
    );
    let map = || HashMap::from([((1, 2), vec![String::new()])]);
    assert_equal!(
        rt,
        Collections,
        (map(), [-1, 7].into(), [u64::MAX].into(), vec![(); 3])
    );
    let outcomes = || vec![Ok(1), Err("no".to_owned())];
    assert_equal!(rt, Vec<std::result::Result<u8, String>>, outcomes());
}

fn latin_1_path() -> PathBuf {
    OsStr::from_bytes(b"/caf\xe9/\xff").into()
}

#[dista::task]
fn joined(one: PathBuf, many: Vec<PathBuf>) -> Vec<PathBuf> {
    many.iter().map(|path| one.join(path)).collect()
}

#[test]
fn a_path_that_is_not_utf_8_comes_back_equal_wherever_it_is() {
    values! {
        struct Folder(PathBuf);
        enum Input { File(Box<Path>), Tree { root: Folder, skipped: BTreeSet<PathBuf> } }
    }
    let rt = local(1);
    let odd = latin_1_path;
    assert_equal!(rt, PathBuf, odd());
    assert_equal!(rt, Option<PathBuf>, Some(odd()));
    assert_equal!(rt, Vec<PathBuf>, vec!["é".into(), odd(), "".into()]);
    assert_equal!(rt, Vec<Option<PathBuf>>, vec![None, Some(odd())]);
    assert_equal!(rt, HashMap<PathBuf, PathBuf>, [(odd(), odd())].into());
    assert_equal!(rt, std::borrow::Cow<'static, Path>, odd().into());
    let tree = || Input::Tree {
        root: Folder(odd()),
        skipped: [odd()].into(),
    };
    assert_equal!(rt, Vec<Input>, vec![Input::File(odd().into()), tree()]);

    let parts = joined::remote_many(&rt, odd().as_path(), &[PathBuf::from("a")], 1);
    assert_eq!(rt.get(&parts[0]), Ok(odd().join("a")));
    assert_refused(&rt, Json(odd()));
}

#[test]
fn a_path_that_is_not_utf_8_never_becomes_a_string() {
    values! {
        struct Name(#[serde(deserialize_with = "through_text")] PathBuf);
    }
    fn through_text<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<PathBuf, D::Error> {
        String::deserialize(from).map(PathBuf::from)
    }
    assert_refused(&local(1), Name(latin_1_path()));
}

#[test]
fn attributes_that_change_no_data_are_carried() {
    values! {
        #[serde(transparent)]
        struct Id { inner: Vec<u32> }

        #[serde(rename_all = "kebab-case")]
        enum Shape {
            #[serde(skip)]
            Never,
            #[serde(alias = "dot")]
            Point,
            #[serde(rename = "o")]
            Circle(f64),
            Line(i8, i8),
            Square { #[serde(alias = "a", alias = "z")] side: u8 },
            #[serde(other)]
            Unknown,
        }

        #[serde(rename = "Other", rename_all = "camelCase", deny_unknown_fields)]
        struct Record {
            #[serde(alias = "key", rename = "ID")]
            id: Id,
            #[serde(default)]
            line_count: u32,
            #[serde(default, alias = "remark", skip_serializing_if = "Option::is_none")]
            note: Option<String>,
            shapes: Vec<Shape>,
        }
    }
    let rt = local(1);
    let square = Shape::Square { side: 3 };
    let shapes = vec![
        Shape::Point,
        Shape::Circle(0.5),
        Shape::Line(1, -1),
        square,
        Shape::Unknown,
    ];
    let record = Record {
        id: Id {
            inner: vec![1, 300],
        },
        line_count: 7,
        note: Some("n".into()),
        shapes,
    };
    assert_equal!(rt, Record, record.clone());
    assert_refused(&rt, Shape::Never);
}

#[test]
fn a_skipped_field_comes_back_as_its_default() {
    values! { struct Cached { before: u8, #[serde(skip)] cache: u8, after: u8 } }
    let rt = local(1);
    let back = echo!(
        rt,
        Cached,
        Cached {
            before: 1,
            cache: 2,
            after: 3
        }
    );
    assert_eq!(
        back,
        Ok(Cached {
            before: 1,
            cache: 0,
            after: 3
        })
    );
}

#[test]
fn fields_that_go_only_one_way_are_refused() {
    values! {
        struct Sometimes { #[serde(default, skip_serializing_if = "Option::is_none")] a: Option<u8>, b: u8 }
        struct Unwritten { a: u8, #[serde(default, skip_serializing)] b: u8 }
        struct Unread { #[serde(skip_deserializing)] a: u8, b: u8 }
        struct Crossed { #[serde(skip_serializing)] a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Aliased { #[serde(skip_serializing, alias = "c")] a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Pair(u8, #[serde(default, skip_serializing)] u8);
        enum Inside { Fields { #[serde(skip_deserializing)] a: u8, b: u8 } }
    }
    let rt = local(1);
    assert_refused(&rt, Sometimes { a: None, b: 0 });
    assert_refused(&rt, (Unwritten { a: 1, b: 2 }, 3u8));
    assert_refused(&rt, vec![Unread { a: 1, b: 2 }; 2]);
    assert_refused(&rt, Crossed { a: 1, b: 2 });
    assert_refused(&rt, Aliased { a: 1, b: 2 });
    assert_refused(&rt, Pair(1, 2));
    assert_refused(&rt, Inside::Fields { a: 1, b: 2 });
}

#[test]
fn a_variant_that_is_not_read_never_becomes_another() {
    values! {
        enum Level { #[serde(skip_deserializing)] Secret, Low, #[serde(other)] Unknown }
    }
    let rt = local(1);
    assert_equal!(rt, Level, Level::Low);
    assert_refused(&rt, Level::Secret);
}

#[test]
fn self_describing_shapes_are_refused_with_advice_and_travel_as_json() {
    values! {
        #[serde(untagged)]
        enum Untagged { Number(u8), Text(String) }
        #[serde(tag = "type")]
        enum Tagged { Move { x: i8 } }
        #[serde(tag = "type", content = "body")]
        enum Adjacent { Stop, Go(u8) }
        struct Flat { id: u8, #[serde(flatten)] rest: BTreeMap<String, f64> }
        struct Sparse { #[serde(skip_serializing_if = "Option::is_none")] note: Option<u8> }
    }
    let rt = local(1);
    macro_rules! check {
        ($($type:ty = $value:expr;)*) => {$(
            let refused = echo!(rt, $type, $value);
            assert_fails(refused.clone(), ErrorKind::Codec, stringify!($type));
            assert_fails(refused, ErrorKind::Codec, "dista::Json");
            assert_equal!(rt, Json<$type>, Json($value));
        )*};
    }
    check! {
        Untagged = Untagged::Text("7".into());
        Tagged = Tagged::Move { x: -1 };
        Adjacent = Adjacent::Stop;
        Flat = Flat { id: 1, rest: [("third".into(), 1.0 / 3.0)].into() };
        Sparse = Sparse { note: None };
        Value = json!({ "list": [1, null, "é", 0.1], "large": u64::MAX });
    }
}

#[test]
fn what_json_would_change_is_refused() {
    let rt = local(1);
    assert_equal!(
        rt,
        Json<Option<Vec<Option<f32>>>>,
        Json(Some(vec![None, Some(0.1)]))
    );
    assert_refused(&rt, Json(f64::INFINITY));
    assert_refused(&rt, Json(vec![Some(f32::NAN)]));
    assert_refused(&rt, Json((1, Some(None::<u8>))));
    assert_refused(&rt, Json(Some(Value::Null)));
    assert_refused(&rt, Json(BTreeMap::from([((1, 2), 3)])));
}

#[test]
fn a_type_may_write_bytes_and_read_a_vector() {
    fn as_bytes<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(bytes)
    }
    values! { struct Blob { #[serde(serialize_with = "as_bytes")] bytes: Vec<u8>, end: u8 } }
    let rt = local(1);
    assert_equal!(
        rt,
        Blob,
        Blob {
            bytes: vec![1, 2, 255],
            end: 4
        }
    );
    assert_equal!(rt, std::ffi::CString, c"text".to_owned());
}

/// Panics when it is written if it is true, and else when it is read.
#[derive(Debug)]
struct Touchy(bool);

impl Serialize for Touchy {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        assert!(!self.0, "do not write me");
        to.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Touchy {
    fn deserialize<D: Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        panic!("do not read me")
    }
}

#[dista::task]
fn make_touchy(when_written: bool) -> Touchy {
    Touchy(when_written)
}

#[test]
fn a_panic_in_serde_code_is_a_codec_error_and_the_worker_lives() {
    let rt = local(1);
    let worker = rt.get(&pid::remote(&rt));
    for (when_written, text) in [(true, "do not write me"), (false, "do not read me")] {
        assert_fails(
            echo!(rt, Touchy, Touchy(when_written)),
            ErrorKind::Codec,
            text,
        );
        assert_fails(
            rt.get(&make_touchy::remote(&rt, when_written)),
            ErrorKind::Codec,
            text,
        );
    }
    assert_eq!(rt.get(&pid::remote(&rt)), worker);
}

values! { struct Chain(Option<Box<Chain>>); }

#[dista::task]
fn chain(links: usize) -> Chain {
    (0..links).fold(Chain(None), |rest, _| Chain(Some(rest.into())))
}

#[dista::task]
fn two_chains(links: usize) -> Vec<Chain> {
    vec![chain(links), chain(links)]
}

#[dista::task]
fn json_chain(links: usize) -> Json<Value> {
    Json((0..links).fold(Value::Null, |rest, _| Value::Array(vec![rest])))
}

#[test]
fn a_deep_value_is_equal_or_refused_and_the_worker_lives() {
    let rt = local(1);
    let worker = rt.get(&pid::remote(&rt));
    assert_equal!(rt, Chain, chain(200));
    for links in (8..=20).map(|power| 1 << power) {
        // Dropping the deepest of these would overflow this thread's stack.
        let value = std::mem::ManuallyDrop::new(chain(links));
        for back in [echo!(rt, Chain, value), rt.get(&chain::remote(&rt, links))] {
            match back {
                Ok(back) => assert!(back == *value && links < 1 << 20),
                refused => assert_fails(refused, ErrorKind::Codec, "nested too deeply"),
            }
        }
    }
    let parts = two_chains::remote_many(&rt, 1 << 20, 2);
    assert_fails(rt.get(&parts[1]), ErrorKind::Codec, "nested too deeply");
    assert_eq!(rt.get(&json_chain::remote(&rt, 100)), Ok(json_chain(100)));
    assert_fails(
        rt.get(&json_chain::remote(&rt, 200)),
        ErrorKind::Codec,
        "recursion limit",
    );
    assert_fails(
        rt.get(&json_chain::remote(&rt, 1 << 20)),
        ErrorKind::Codec,
        "nested too deeply",
    );
    assert_eq!(rt.get(&pid::remote(&rt)), worker);
}

/// Text that decodes only if it is ASCII.
#[derive(Clone, Debug, PartialEq)]
struct Ascii(String);

impl Codec for Ascii {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0.as_bytes());
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        match str::from_utf8(bytes) {
            Ok(text) if text.is_ascii() => Ok(Self(text.into())),
            _ => Err(Error::codec("it is not ASCII")),
        }
    }
}

#[dista::task]
fn words(text: Ascii) -> Vec<Ascii> {
    text.0.split(' ').map(|word| Ascii(word.into())).collect()
}

#[dista::task]
fn sentence(words: Vec<Ascii>) -> Ascii {
    Ascii(
        words
            .into_iter()
            .map(|word| word.0)
            .collect::<Vec<_>>()
            .join(" "),
    )
}

#[test]
fn codec_types_travel_alone_and_in_vectors_and_options() {
    let rt = local(1);
    let of = |len| Ascii("x".repeat(len));
    assert_equal!(rt, Ascii, of(0));
    assert_equal!(rt, Option<Ascii>, None);
    assert_equal!(
        rt,
        Vec<Option<Ascii>>,
        vec![Some(of(1)), None, Some(of(5000)), Some(of(0))]
    );
    assert_equal!(
        rt,
        Option<Vec<Vec<Ascii>>>,
        Some(vec![vec![], vec![of(100_000), of(2)]])
    );
    let parts = words::remote_many(&rt, Ascii("a b c".into()), 3);
    assert_eq!(
        rt.get(&sentence::remote(&rt, &parts)),
        Ok(Ascii("a b c".into()))
    );
    assert_eq!(
        rt.get(&sentence::remote(&rt, &[of(1), of(2)][..])),
        Ok(Ascii("x xx".into()))
    );
}

#[test]
fn a_codec_that_fails_gives_its_reason_and_its_type() {
    let rt = local(1);
    let failed = rt.get(&words::remote(&rt, Ascii("é".into())));
    assert_fails(failed, ErrorKind::Codec, "Ascii`: it is not ASCII");
}

#[test]
fn vectors_of_numbers_come_back_equal_wherever_they_are() {
    values! {
        struct Newtype<T>(Vec<T>);
        struct Places<T> {
            field: Vec<T>,
            nested: Vec<Vec<T>>,
            newtype: Newtype<T>,
            optional: Option<Vec<T>>,
            ring: VecDeque<T>,
            slice: Box<[T]>,
            after: T,
        }
    }
    let rt = local(1);
    macro_rules! check {
        ($($number:ty)*) => {$(for len in [0, 1, 3, 1000, 20_000] {
            #[dista::task]
            fn same(numbers: Vec<$number>) -> Vec<$number> {
                numbers
            }
            let extremes = [<$number>::MIN, <$number>::MAX, 1 as $number];
            let numbers: Vec<_> = extremes.into_iter().cycle().take(len).collect();
            assert!(rt.get(&same::remote(&rt, &numbers)).unwrap() == numbers);
            assert!(rt.get(&same::remote(&rt, &numbers[..])).unwrap() == numbers);
            assert!(rt.get(&same::remote(&rt, &extremes)).unwrap() == extremes);
            let places = Places {
                field: numbers.clone(),
                nested: vec![vec![], numbers.clone(), extremes.into()],
                newtype: Newtype(numbers.clone()),
                optional: Some(numbers.clone()),
                ring: numbers.clone().into(),
                slice: numbers.into(),
                after: <$number>::MAX,
            };
            assert!(put_and_get(&rt, &places).unwrap() == places);
        })*};
    }
    check!(u8 i8 u16 i16 u32 i32 u64 i64 usize u128 f32 f64);
}

#[test]
fn floats_keep_every_bit() {
    let rt = local(1);
    let odd = [
        -0.0,
        f64::INFINITY,
        f64::from_bits(0x7ff8_0000_0000_1234),
        f64::from_bits(1),
    ];
    let (list, array) = echo!(rt, (Vec<f64>, [f64; 4]), (odd.into(), odd)).unwrap();
    assert!(
        list.iter()
            .chain(&array)
            .map(|x| x.to_bits())
            .eq(odd.repeat(2).iter().map(|x| x.to_bits()))
    );
}

#[dista::task]
fn reversed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.reverse();
    bytes
}

#[test]
fn a_result_is_stored_from_just_over_64_kib() {
    const LENGTH_BYTES: usize = 3;
    let rt = local(2);
    for len in (64 << 10) - 8..(64 << 10) + 8 {
        let bytes: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
        let result = reversed::remote(&rt, reversed::remote(&rt, &bytes));
        assert!(rt.get(&result).unwrap() == bytes);
        assert_eq!(
            rt.location(&result).unwrap().is_some(),
            len + LENGTH_BYTES > 64 << 10,
            "{len}"
        );
    }
}

#[test]
fn a_large_put_stays_with_the_driver_and_outlives_its_readers() {
    let rt = local(1);
    let bytes = vec![7u8; 1 << 20];
    let shared = rt.put(&bytes);
    assert_eq!(rt.location(&shared).unwrap().unwrap().address, "driver");
    rt.check(&reversed::remote(&rt, &shared)).unwrap();
    let worker = rt.get(&pid::remote(&rt)).unwrap();
    assert!(common::send_signal(
        worker,
        nix::sys::signal::Signal::SIGKILL
    ));
    assert!(rt.get(&reversed::remote(&rt, &shared)).unwrap() == bytes);
    assert!(rt.get(&shared).unwrap() == bytes);
}
