//! Names that the program or its other crates have chosen, and that dista must bear.

mod common;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{env, fs, thread};

use common::{Process, Scratch, local, this_binary};

#[linkme::distributed_slice]
static FUNCTIONS: [u8];
#[linkme::distributed_slice(FUNCTIONS)]
static FUNCTION: u8 = 1;

#[linkme::distributed_slice]
static SETUPS: [u8];
#[linkme::distributed_slice(SETUPS)]
static SETUP: u8 = 2;

static IS_SET_UP: AtomicBool = AtomicBool::new(false);

#[dista::setup]
fn set_up() {
    IS_SET_UP.store(true, SeqCst);
}

#[dista::task]
fn slices() -> (bool, Vec<u8>, Vec<u8>) {
    (IS_SET_UP.load(SeqCst), FUNCTIONS.to_vec(), SETUPS.to_vec())
}

#[test]
fn another_crate_may_have_linkme_slices_with_common_names() {
    let rt = local(1);
    assert_eq!(rt.get(&slices::remote(&rt)), Ok((true, vec![1], vec![2])));
}

#[dista::task]
fn process_name() -> Vec<u8> {
    fs::read("/proc/self/comm").unwrap()
}

common::programs![driver];

fn driver() {
    // As in most programs, another thread is there before the runtime.
    thread::spawn(thread::park);
    let rt = local(1);
    assert_eq!(rt.get(&process_name::remote(&rt)), Ok(process_name()));
}

#[test]
fn a_binary_may_have_any_name() {
    // The kernel keeps 15 bytes of a name, which is half way through the last of these letters.
    for name in ["вычислим".as_bytes(), b"caf\xe9"] {
        let scratch = Scratch::new();
        let binary = scratch.path().join(OsStr::from_bytes(name));
        std::os::unix::fs::symlink(env::current_exe().unwrap(), &binary).unwrap();
        let mut command = Command::new(binary);
        let mut driver = Process::spawn(command.args(this_binary("driver").get_args()));
        assert!(driver.await_exit().success(), "{}", name.escape_ascii());
    }
}
