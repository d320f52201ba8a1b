//! What the kernel says about memory, which no accounting of ours can get wrong.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

pub const MIB: usize = 1 << 20;

/// The resident memory that a process shares with no file.
pub fn private_bytes(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    kib.unwrap().trim().parse::<usize>().unwrap() << 10
}

/// The pages or blocks that a file has, whatever its length.
pub fn occupied_bytes(file: &Path) -> usize {
    fs::metadata(file).unwrap().blocks() as usize * 512
}

/// Whether `bytes` are all `byte`. Quick even without optimisation.
pub fn is_filled_with(bytes: &[u8], byte: u8) -> bool {
    bytes.first() == Some(&byte) && bytes[1..] == bytes[..bytes.len() - 1]
}
