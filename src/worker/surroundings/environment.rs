//! Changes a worker's environment while other threads may be reading it.
//!
//! `set_var` edits the list in place, and may free it under a reader. This builds a new list, swaps
//! one pointer and frees nothing, so a reader sees the old list or the new one.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CString, OsString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::process::Command;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use crate::util::lock;

/// What each variable that we have changed was at first.
static ORIGINALS: Mutex<BTreeMap<&str, Option<OsString>>> = Mutex::new(BTreeMap::new());

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Sets each variable, or removes it for `None`.
pub(super) fn change(changes: &[(&'static str, Option<OsString>)]) {
    let mut originals = lock(&ORIGINALS);
    if changes.iter().all(|(name, new)| env::var_os(name) == *new) {
        return;
    }
    let mut variables: Vec<_> = env::vars_os().collect();
    for (name, value) in changes {
        originals.entry(name).or_insert_with(|| env::var_os(name));
        variables.retain(|(other, _)| other != name);
        variables.extend(value.clone().map(|value| (name.into(), value)));
    }
    let entries = variables.into_iter().map(|(mut entry, value)| {
        entry.extend(["=".into(), value]);
        let entry = CString::new(entry.into_vec()).expect("variables hold no NUL");
        entry.into_raw()
    });
    let list = entries.chain([ptr::null_mut()]).collect::<Vec<_>>().leak();
    // SAFETY: POSIX lets a program point `environ` at a list of its own. Both lists stay valid for
    // ever. Whoever else writes the environment has promised that no other thread uses it.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }.store(list.as_mut_ptr(), SeqCst);
}

/// Whether the process started with a value for `name`.
pub(super) fn was_given(name: &str) -> bool {
    let original = lock(&ORIGINALS).get(name).cloned();
    let original = original.unwrap_or_else(|| env::var_os(name));
    original.is_some_and(|value| !value.is_empty())
}

/// Undoes every change, for `command`.
pub(super) fn restore(command: &mut Command) {
    for (name, value) in &*lock(&ORIGINALS) {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}
