//! Tasks in a library crate, which use rayon, `log`, anyhow and child processes.

// What the macros add must pass a strict crate's lints.
#![forbid(unsafe_code)]
#![deny(
    warnings,
    missing_docs,
    unreachable_pub,
    unused_qualifications,
    clippy::pedantic
)]

use std::process::Command;

use anyhow::{Context, Result};
use rayon::prelude::*;

struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let line = format!("{} {}\n", record.level(), record.args());
        eprint!("{line}");
    }

    fn flush(&self) {}
}

/// Sends the log to stderr.
#[dista::setup]
pub fn start_logging() {
    let _ = log::set_logger(&Stderr);
    log::set_max_level(log::LevelFilter::Info);
}

/// Sums the numbers below `end`, on rayon's threads.
#[dista::task]
#[must_use]
pub fn sum_below(end: u64) -> u64 {
    log::info!("summing below {end}");
    (0..end).into_par_iter().sum()
}

/// Has a shell work out `expression`.
///
/// # Errors
///
/// If the shell does not print a number.
#[dista::task]
pub fn calculate(expression: String) -> Result<u64> {
    let output = Command::new("sh")
        .args(["-c", "echo $(($0))"])
        .arg(expression)
        .output()?;
    String::from_utf8(output.stdout)?
        .trim()
        .parse()
        .context("the shell gave no number")
}

/// A running total.
pub struct Total(u64);

#[dista::actor]
impl Total {
    /// Starts from nothing.
    #[must_use]
    pub fn empty() -> Self {
        Self(0)
    }

    /// Returns the new total.
    pub fn add(&mut self, amount: u64) -> u64 {
        self.0 += amount;
        self.0
    }
}

#[cfg(test)]
mod tests {
    use dista::Runtime;

    use super::*;

    #[test]
    fn a_unit_test_starts_a_runtime() -> Result<()> {
        let rt = Runtime::start()?;
        let total = TotalHandle::empty(&rt).add(&rt, sum_below::remote(&rt, 100));
        assert_eq!(rt.get(&total)?, sum_below(100));
        Ok(())
    }

    #[test]
    fn so_does_the_one_beside_it() -> Result<()> {
        let rt = Runtime::start()?;
        let error = rt.get(&calculate::remote(&rt, "1 +")).unwrap_err();
        assert!(error
            .to_string()
            .contains("the shell gave no number: cannot parse"));
        Ok(())
    }
}
