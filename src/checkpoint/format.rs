//! The bytes of a checkpoint. Numbers are little-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | `DISTACKP` |
//! | 8 | the format's version, which every later format keeps in this place |
//! | 3 × 8 | actor, serial, calls |
//! | 2 × 8 | the lengths of the next two |
//! | any | the type's name |
//! | any | the state |
//! | 32 | the SHA-256 of everything before it |

use std::fmt::{self, Display};

use sha2::{Digest, Sha256};

use super::Label;

const MAGIC: [u8; 8] = *b"DISTACKP";
const VERSION: u64 = 1;
const CHECKSUM_BYTES: usize = 32;

/// Why a file is not the checkpoint that was asked for.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    NotACheckpoint,
    Version(u64),
    Truncated,
    Damaged,
    Foreign { found: String, wanted: String },
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotACheckpoint => f.write_str("it is not a dista checkpoint"),
            Self::Version(version) => {
                write!(
                    f,
                    "it has format version {version}, and this dista reads only {VERSION}"
                )
            }
            Self::Truncated => f.write_str("it is truncated"),
            Self::Damaged => f.write_str("it is damaged: the checksum does not match"),
            Self::Foreign { found, wanted } => write!(f, "it is {found}, not {wanted}"),
        }
    }
}

/// What goes before and after `state`, which may be too large to copy.
pub(super) fn wrap(label: &Label, state: &[u8]) -> (Vec<u8>, [u8; CHECKSUM_BYTES]) {
    let Label {
        actor,
        serial,
        type_name,
        calls,
    } = *label;
    let numbers = [
        VERSION,
        actor,
        serial,
        calls,
        type_name.len() as u64,
        state.len() as u64,
    ];
    let numbers = numbers.map(u64::to_le_bytes);
    let header = [&MAGIC, numbers.as_flattened(), type_name.as_bytes()].concat();
    let checksum = Sha256::new_with_prefix(&header)
        .chain_update(state)
        .finalize();
    (header, checksum.into())
}

/// Cuts `file` down to its state, if it is whole and has the `wanted` label.
pub(super) fn unwrap(wanted: &Label, mut file: Vec<u8>) -> Result<Vec<u8>, Refusal> {
    let mut unread = Unread(&file);
    if unread.bytes(MAGIC.len() as u64)? != MAGIC {
        return Err(Refusal::NotACheckpoint);
    }
    let version = unread.number()?;
    if version != VERSION {
        return Err(Refusal::Version(version));
    }
    let actor = unread.number()?;
    let serial = unread.number()?;
    let calls = unread.number()?;
    let name_bytes = unread.number()?;
    let state_bytes = unread.number()?;
    let type_name = unread.bytes(name_bytes)?;
    let state = unread.bytes(state_bytes)?;
    let end = file.len() - unread.0.len();
    let checksum = unread.bytes(CHECKSUM_BYTES as u64)?;
    if !unread.0.is_empty() || Sha256::digest(&file[..end]).as_slice() != checksum {
        return Err(Refusal::Damaged);
    }
    let found = Label {
        actor,
        serial,
        type_name: &String::from_utf8_lossy(type_name),
        calls,
    };
    if found != *wanted {
        return Err(Refusal::Foreign {
            found: found.to_string(),
            wanted: wanted.to_string(),
        });
    }
    let start = end - state.len();
    file.truncate(end);
    file.drain(..start);
    Ok(file)
}

struct Unread<'a>(&'a [u8]);

impl<'a> Unread<'a> {
    fn bytes(&mut self, count: u64) -> Result<&'a [u8], Refusal> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        self.0.split_off(..count).ok_or(Refusal::Truncated)
    }

    fn number(&mut self) -> Result<u64, Refusal> {
        let bytes = self.bytes(8)?.try_into().expect("eight bytes were taken");
        Ok(u64::from_le_bytes(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::LABEL;

    /// Stands for the files that users already have. Never write it again.
    const VERSION_1: &[u8] = include_bytes!("version-1.checkpoint");
    const STATE: &[u8] = b"total = 51";

    #[test]
    fn version_1_opens_and_is_what_gets_written() {
        assert_eq!(unwrap(&LABEL, VERSION_1.into()).unwrap(), STATE);
        let (header, checksum) = wrap(&LABEL, STATE);
        assert_eq!([&header, STATE, &checksum].concat(), VERSION_1);
    }

    #[test]
    fn a_cut_anywhere_is_noticed() {
        for length in 0..VERSION_1.len() {
            assert_eq!(
                unwrap(&LABEL, VERSION_1[..length].into()),
                Err(Refusal::Truncated)
            );
        }
    }

    #[test]
    fn any_flipped_bit_or_added_byte_is_noticed() {
        for bit in 0..VERSION_1.len() * 8 {
            let mut file = VERSION_1.to_vec();
            file[bit / 8] ^= 1 << (bit % 8);
            match (bit / 8, unwrap(&LABEL, file).unwrap_err()) {
                (0..8, Refusal::NotACheckpoint) | (8..16, Refusal::Version(_)) => {}
                (40..56, Refusal::Truncated) | (16.., Refusal::Damaged) => {}
                unexpected => panic!("{unexpected:?}"),
            }
        }
        assert_eq!(
            unwrap(&LABEL, [VERSION_1, b"\n"].concat()),
            Err(Refusal::Damaged)
        );
    }

    #[test]
    fn a_newer_version_is_named_whatever_follows_it() {
        let refusal = unwrap(&LABEL, [MAGIC, 2u64.to_le_bytes()].concat()).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "it has format version 2, and this dista reads only 1"
        );
    }

    #[test]
    fn every_part_of_the_label_must_match() {
        for wanted in [
            Label { actor: 8, ..LABEL },
            Label { serial: 3, ..LABEL },
            Label {
                type_name: "app::Model",
                ..LABEL
            },
            Label { calls: 12, ..LABEL },
        ] {
            let refusal = unwrap(&wanted, VERSION_1.into()).unwrap_err();
            assert_eq!(refusal.to_string(), format!("it is {LABEL}, not {wanted}"));
        }
    }
}
