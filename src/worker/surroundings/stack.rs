//! Gives user code at least the stack that it would have in `main`, or on a thread of its own.

use std::env;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

const USUAL_BYTES: usize = 8 << 20;
/// For `ulimit -s unlimited`. A thread's stack must have a size, which takes only addresses.
const UNLIMITED_BYTES: usize = 1 << 30;
/// Where addresses are limited too, a stack takes no more than one in this many.
const ADDRESS_SHARE: usize = 64;
/// What the arguments, the environment and thread-locals may take from a stack.
const OVERHEAD_BYTES: usize = 512 << 10;

/// The size of a stack on which tasks or methods run.
pub(crate) fn stack_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let for_main = soft_limit(Resource::RLIMIT_STACK).unwrap_or_else(|| {
            let addresses = soft_limit(Resource::RLIMIT_AS).unwrap_or(usize::MAX);
            UNLIMITED_BYTES.min(addresses / ADDRESS_SHARE)
        });
        let typed = env::var("RUST_MIN_STACK").unwrap_or_default();
        USUAL_BYTES.max(for_main).max(typed.parse().unwrap_or(0))
    });
    *BYTES
}

fn soft_limit(resource: Resource) -> Option<usize> {
    let (soft, _) = getrlimit(resource).ok()?;
    usize::try_from(soft).ok().filter(|_| soft != RLIM_INFINITY)
}

pub(in crate::worker) fn is_this_stack_enough() -> bool {
    let mut attributes = MaybeUninit::uninit();
    let mut bytes = 0;
    // SAFETY: the attributes are read and destroyed only if the first call has filled them.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstacksize(attributes.as_ptr(), &raw mut bytes);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    bytes >= stack_bytes() - OVERHEAD_BYTES
}
