//! The table of tasks, constructors and methods. The macros fill it at link time, so every process
//! of one binary has the same one.

mod failure;
mod identity;
mod invocation;
mod shape;
mod state;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use linkme::distributed_slice;

pub use self::failure::*;
pub(crate) use self::identity::{build, is_in_main_executable};
pub use self::invocation::Invocation;
pub(crate) use self::invocation::{Context, Decoded, Output};
pub use self::shape::*;
pub use self::state::*;
use crate::client::{Client, Submission};
use crate::error::Result;
use crate::protocol::FunctionId;

// linkme names a linker section after each slice, and all the crates in a program share those
// names. Hence the prefix.

/// In link order.
#[distributed_slice]
pub static DISTA_FUNCTIONS: [&'static Function];

/// In link order.
#[distributed_slice]
pub static DISTA_SETUPS: [Setup];

/// A task, a constructor or a method.
pub struct Function {
    pub(crate) name: &'static str,
    signature: &'static str,
    /// Tells apart functions of one name, in different blocks of one module.
    position: (u32, u32),
    pub(crate) run: fn(&mut Invocation<'_>) -> Result<()>,
    /// For a constructor: how its type's state is saved, if it can be.
    pub(crate) persistence: fn() -> Option<Persistence>,
    id: AtomicU32,
}

/// A function marked `#[dista::setup]`.
pub struct Setup {
    /// Its qualified name.
    pub name: &'static str,
    /// Calls it.
    pub run: fn() -> Result<()>,
}

static TABLE: LazyLock<Vec<&Function>> = LazyLock::new(|| {
    let mut table = DISTA_FUNCTIONS.to_vec();
    table.sort_by_key(|function| (function.name, function.position));
    table
        .iter()
        .zip(0..)
        .for_each(|(function, id)| function.id.store(id, Relaxed));
    table
});

impl Function {
    /// Describes a function for the table.
    pub const fn new(
        name: &'static str,
        signature: &'static str,
        position: (u32, u32),
        run: fn(&mut Invocation<'_>) -> Result<()>,
        persistence: fn() -> Option<Persistence>,
    ) -> Self {
        Self {
            name,
            signature,
            position,
            run,
            persistence,
            id: AtomicU32::new(0),
        }
    }

    /// Begins a call of this function.
    #[inline]
    pub fn call<'a>(&self, client: &'a Client) -> Submission<'a> {
        // A client exists only after `build` has numbered the table.
        Submission::new(client, FunctionId(self.id.load(Relaxed)))
    }

    pub(crate) fn with_id(id: FunctionId) -> &'static Self {
        TABLE[id.0 as usize]
    }
}

/// In the order of their names.
pub(crate) fn setups() -> Vec<&'static Setup> {
    let mut setups: Vec<_> = DISTA_SETUPS.iter().collect();
    setups.sort_by_key(|setup| setup.name);
    setups
}
