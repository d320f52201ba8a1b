//! The calls that are particular to Linux, behind plain functions. Nothing here knows what a task
//! is.

pub(crate) mod descriptors;
pub(crate) mod overflow;
pub(crate) mod process;
pub(crate) mod rerun;
pub(crate) mod socket;
