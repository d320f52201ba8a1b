//! Which binary this is. Linux only.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use nix::libc::{self, dl_phdr_info};
use sha2::{Digest, Sha256};

use super::TABLE;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::protocol::Build;
use crate::util::hex;

const NT_GNU_BUILD_ID: usize = 3;

/// This process's build. An edited task body makes another, although no name has changed.
pub(crate) fn build(config: &Config) -> Result<Build> {
    let mut digest = Sha256::new();
    match &config.build_id {
        Some(id) => digest.update(id),
        None => digest.update(binary_id()?),
    }
    for function in TABLE.iter() {
        digest.update(format!("\0{}\0{}", function.name, function.signature));
    }
    let executable = std::env::args_os()
        .next()
        .map(std::path::PathBuf::from)
        .unwrap_or_default();
    Ok(Build {
        digest: hex(&digest.finalize()[..8]),
        program: executable
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        functions: TABLE
            .iter()
            .map(|function| function.name.to_owned())
            .collect(),
    })
}

/// The linker's build id, or else a hash of the executable.
fn binary_id() -> Result<&'static [u8]> {
    static HASH: OnceLock<[u8; 32]> = OnceLock::new();
    if let Some(id) = own_object().build_id.or(HASH.get().map(|hash| &hash[..])) {
        return Ok(id);
    }
    let executable = std::fs::read("/proc/self/exe")
        .map_err(|cause| Error::io("cannot identify this binary, so set DISTA_BUILD_ID", cause))?;
    Ok(HASH.get_or_init(|| Sha256::digest(executable).into()))
}

/// Whether running the executable again would run this code too.
pub(crate) fn is_in_main_executable() -> bool {
    own_object().objects_before == 0
}

/// The loaded object that dista is linked into.
#[derive(Default)]
struct Object {
    objects_before: usize,
    build_id: Option<&'static [u8]>,
}

fn own_object() -> Object {
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, object: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `object` is the one from below.
        let (info, object) = unsafe { (&*info, &mut *object.cast::<Object>()) };
        // SAFETY: the description points at that many headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let segments = |kind| {
            headers
                .iter()
                .filter(move |header| header.p_type == kind)
                .map(|header| {
                    let start = info.dlpi_addr as usize + header.p_vaddr as usize;
                    start..start + header.p_memsz as usize
                })
        };
        if !segments(libc::PT_LOAD).any(|segment| segment.contains(&(visit as *const ()).addr())) {
            object.objects_before += 1;
            return 0;
        }
        object.build_id = segments(libc::PT_NOTE).find_map(|notes: Range<usize>| {
            // SAFETY: notes are mapped, read-only, for as long as this very code is.
            find_build_id(unsafe {
                std::slice::from_raw_parts(notes.start as *const u8, notes.len())
            })
        });
        1
    }

    let mut object = Object::default();
    // SAFETY: `visit` gets the pointer that it expects, and keeps it no longer than this call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut object).cast()) };
    object
}

fn find_build_id(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let mut word = || Some(u32::from_ne_bytes(notes.split_off(..4)?.try_into().ok()?) as usize);
        let (name_len, content_len, kind) = (word()?, word()?, word()?);
        let name = notes.split_off(..name_len.next_multiple_of(4))?;
        let content = notes.split_off(..content_len.next_multiple_of(4))?;
        if kind == NT_GNU_BUILD_ID && name == b"GNU\0" {
            return Some(&content[..content_len]);
        }
    }
}
