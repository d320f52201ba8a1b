//! A panic in user code is that call's result. A panic in ours ends the process, so that the head
//! sees a dead worker and not a silent one.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use crate::error::{Error, ErrorKind, Result};
use crate::util::panic_text;

thread_local! {
    static IS_IN_USER_CODE: Cell<bool> = const { Cell::new(false) };
    static LAST_PLACE: Cell<Option<String>> = const { Cell::new(None) };
}

/// Wraps the hook that is there, which still reports the panics of users' own threads.
pub(super) fn install_hook() {
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        // If panics abort, nothing will catch this one, and its message must not be lost.
        if IS_IN_USER_CODE.get() && cfg!(panic = "unwind") {
            return LAST_PLACE.set(info.location().map(ToString::to_string));
        }
        earlier(info);
        if thread::current()
            .name()
            .is_some_and(|name| name.starts_with("dista-"))
        {
            std::process::abort();
        }
    }));
}

#[inline]
pub(super) fn catch<T>(user_code: impl FnOnce() -> Result<T>) -> Result<T> {
    IS_IN_USER_CODE.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(user_code));
    IS_IN_USER_CODE.set(false);
    // Taken in any case, or a panic that the code caught itself would lend its place to a later one.
    let place = LAST_PLACE.take();
    result.unwrap_or_else(|panic| {
        let place = place
            .map(|place| format!(" at {place}"))
            .unwrap_or_default();
        Err(Error::new(
            ErrorKind::Panicked,
            format!("panicked{place}: {}", panic_text(&*panic)),
        ))
    })
}

/// Drops a user's value when no call is there to fail.
pub(super) fn discard<T>(value: T) {
    let _ = catch(|| {
        drop(value);
        Ok(())
    });
}
