//! Ray's tasks and actors for Rust, with no async executor.
//!
//! Mark a function, call it remotely, and it runs in another process or pod:
//!
//! ```
//! #[dista::task]
//! fn square(x: i64) -> i64 {
//!     x * x
//! }
//!
//! fn main() -> dista::Result<()> {
//!     let rt = dista::Runtime::start()?;
//!     let r = square::remote(&rt, 7);
//!     assert_eq!(rt.get(&square::remote(&rt, &r))?, 2401);
//!     Ok(())
//! }
//! ```
//!
//! Every process runs the same binary, and [`Runtime::start`] picks its role from the environment.
//! [`Client`] has everything that a program calls.

mod admin;
mod checkpoint;
mod client;
mod codec;
mod config;
mod error;
mod head;
mod heap;
mod id;
mod linux;
mod local;
mod logging;
mod metrics;
mod net;
mod output;
mod process;
mod protocol;
mod registry;
mod runtime;
pub mod scale;
mod shm;
#[cfg(test)]
mod simulation;
mod trace;
mod transfer;
mod util;
mod worker;

pub use dista_macros::{actor, setup, task};

pub use self::admin::Admin;
pub use self::client::{ActorHandle, Argument, Client, Location, ObjectRef, Refs};
#[cfg(feature = "arrow")]
pub use self::codec::arrow::{batch, batches};
pub use self::codec::{Codec, Data, Json};
pub use self::config::{Builder, Role};
pub use self::error::{Error, ErrorKind, Result};
pub use self::protocol::{BuildStats, DriverStats, Stats, WorkerStats};
pub use self::runtime::Runtime;

/// What the macros' output and the `dista` command use. It changes without notice.
#[doc(hidden)]
pub mod __private {
    pub use {linkme, serde};

    pub use crate::client::Handle;
    pub use crate::config::time as parse_time;
    pub use crate::id::ActorId;
    pub use crate::registry::{
        DISTA_FUNCTIONS, DISTA_SETUPS, Failure, Function, Parts, Setup, Type,
    };
    pub use crate::util::{Printable, counted};

    pub mod traits {
        pub use crate::registry::{
            NoResult as _, NotSaved as _, SavedByCodec as _, SavedBySerde as _, Single as _,
            ViaBox as _, ViaDeref as _, ViaDisplay as _,
        };
    }
}

/// Runs the samples in the README and the guide.
#[cfg(all(doctest, feature = "arrow"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guide.md")]
struct Manual;
