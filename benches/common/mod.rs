//! What dista's benchmark shares with its Rust peers, so that both are measured alike.

pub mod batch;
pub mod figure;
pub mod measure;

/// Any failure ends the workload, so its kind does not matter.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A name, and the function that measures it.
pub type Workload = (&'static str, fn() -> Result<Vec<figure::Figure>>);

/// Every system gets this many workers, of one slot each.
pub const WORKERS: usize = 2;
