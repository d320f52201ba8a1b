//! Seeded tests of the codec, with whole bytes and with damaged ones.

use std::collections::BTreeMap;
use std::iter::repeat_with;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{Data, Source, decode, encode};
use crate::error::ErrorKind;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Wrapped(Vec<i64>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Unit,
    Scalars(bool, char, i8, u16, i32, u64, i128),
    Text(String),
    Bytes(Vec<u8>),
    Wrapped(Wrapped),
    Optional(Option<Vec<u16>>, u32),
    Boxed(Option<Box<Tree>>),
    List(Vec<Tree>),
    Map(BTreeMap<String, Tree>),
    Named {
        #[serde(alias = "first")]
        left: Box<Tree>,
        right: Box<[Tree; 2]>,
    },
}

fn some<T, C: FromIterator<T>>(random: &mut Rng, mut make: impl FnMut(&mut Rng) -> T) -> C {
    (0..random.usize(..5)).map(|_| make(random)).collect()
}

fn tree(r: &mut Rng, depth: u32) -> Tree {
    let text = |r: &mut Rng| some(r, |r| r.char(..));
    let child = |r: &mut Rng| tree(r, depth - 1);
    match r.u8(if depth == 0 { 0..6 } else { 3..10 }) {
        0 => Tree::Unit,
        1 => {
            let number = r.u64(..) >> r.u32(..64);
            Tree::Scalars(
                r.bool(),
                r.char(..),
                r.i8(..),
                r.u16(..),
                r.i32(..),
                number,
                r.i128(..),
            )
        }
        2 => Tree::Text(text(r)),
        3 => Tree::Bytes(some(r, |r| r.u8(..))),
        4 => Tree::Wrapped(Wrapped(some(r, |r| r.i64(..)))),
        5 => Tree::Optional(r.bool().then(|| some(r, |r| r.u16(..))), r.u32(..)),
        6 => Tree::Boxed(r.bool().then(|| child(r).into())),
        7 => Tree::List(some(r, child)),
        8 => Tree::Map(some(r, |r| (text(r), child(r)))),
        _ => Tree::Named {
            left: child(r).into(),
            right: [child(r), child(r)].into(),
        },
    }
}

fn bytes_of<T: Data<How>, How>(value: &T) -> Vec<u8> {
    encode::<T>(|sink| value.write(sink))
        .unwrap()
        .to_payload()
        .to_vec()
}

fn damaged(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let start = random.usize(..bytes.len());
    let noise: Vec<_> = repeat_with(|| random.u8(..)).take(9).collect();
    match random.u8(..3) {
        0 => bytes[start] ^= 1 << random.u8(..8),
        1 => {
            for (byte, noise) in bytes[start..].iter_mut().zip(noise) {
                *byte = noise;
            }
        }
        _ => {
            for byte in bytes[start..].iter_mut().take(random.usize(1..9)) {
                *byte = 0xff;
            }
        }
    }
    bytes
}

#[test]
fn any_tree_comes_back_equal() {
    for seed in 0..2000 {
        let value = tree(&mut Rng::with_seed(seed), 4);
        assert_eq!(
            decode(Source::new(&bytes_of(&value))),
            Ok(value),
            "seed {seed}"
        );
    }
}

#[test]
fn bytes_that_are_too_few_or_too_many_are_refused() {
    for seed in 0..200 {
        let mut bytes = bytes_of(&tree(&mut Rng::with_seed(seed), 3));
        let whole = bytes.len();
        bytes.push(0);
        for len in (0..whole).chain([whole + 1]) {
            let kind = decode::<Tree, _>(Source::new(&bytes[..len])).map_err(|error| error.kind());
            assert_eq!(
                kind,
                Err(ErrorKind::Codec),
                "seed {seed}, {len} of {whole} bytes"
            );
        }
    }
}

#[test]
fn damaged_bytes_give_a_tree_or_an_error_and_never_a_panic() {
    let mut refused = 0;
    for seed in 0..500 {
        let mut random = Rng::with_seed(seed);
        let bytes = bytes_of(&tree(&mut random, 3));
        for _ in 0..40 {
            if let Err(error) = decode::<Tree, _>(Source::new(&damaged(&bytes, &mut random))) {
                assert!(
                    !error.to_string().contains("panicked"),
                    "seed {seed}: {error}"
                );
                refused += 1;
            }
        }
    }
    assert!(refused > 5000, "only {refused} were refused");
}

#[cfg(feature = "arrow")]
#[test]
fn a_damaged_batch_is_valid_or_refused() {
    use std::sync::Arc;

    use arrow_array::types::{Int8Type, Int32Type};
    use arrow_array::{
        ArrayRef, DictionaryArray, ListArray, RecordBatch, RunArray, StringArray, StringViewArray,
    };

    let words = ["short", "long enough to need a buffer", "short"];
    let lists = [Some(vec![Some(1), None]), None, Some(vec![])];
    let columns: [(_, ArrayRef); _] = [
        ("text", Arc::new(StringArray::from_iter_values(words))),
        ("views", Arc::new(StringViewArray::from_iter_values(words))),
        (
            "keys",
            Arc::new(DictionaryArray::<Int8Type>::from_iter(words)),
        ),
        ("runs", Arc::new(RunArray::<Int32Type>::from_iter(words))),
        (
            "lists",
            Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists)),
        ),
    ];
    let bytes = bytes_of(&RecordBatch::try_from_iter(columns).unwrap());
    let mut refused = 0;
    for seed in 0..10_000 {
        match decode::<RecordBatch, _>(Source::new(&damaged(&bytes, &mut Rng::with_seed(seed)))) {
            Ok(batch) => {
                let checked = batch
                    .columns()
                    .iter()
                    .try_for_each(|c| c.to_data().validate_full());
                assert!(checked.is_ok(), "seed {seed}: {checked:?}");
            }
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 1000, "only {refused} were refused");
}
