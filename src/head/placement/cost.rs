//! What calls are expected to cost, which decides how many are sent ahead.

use crate::protocol::FunctionId;

/// How much work a slot is sent ahead. It outlasts a time slice of the head or the driver.
pub(in crate::head) const WINDOW_NANOS: u64 = 12_000_000;

/// The time that a call takes, with a nanosecond for each byte that it moves.
#[derive(Clone, Copy, Debug)]
pub(in crate::head) struct Cost(u32);

impl Cost {
    /// Until a function has run, its calls fill the window.
    const UNKNOWN: Self = Self(WINDOW_NANOS as u32);

    fn new(nanos: u64) -> Self {
        // The floor bounds the number of calls in a window.
        Self(nanos.clamp(1_000, u32::MAX.into()) as u32)
    }

    pub(in crate::head) fn nanos(self) -> u64 {
        self.0.into()
    }
}

/// What a call of each of a build's functions has lately cost.
pub(in crate::head) struct Costs(Vec<Option<Cost>>);

impl Costs {
    pub(in crate::head) fn new(functions: usize) -> Self {
        Self(vec![None; functions])
    }

    /// The expected cost of a call that comes with `bytes`.
    #[inline]
    pub(in crate::head) fn estimate(&self, function: FunctionId, bytes: u64) -> Cost {
        let known = self.0.get(function.0 as usize).copied().flatten();
        Cost::new(known.unwrap_or(Cost::UNKNOWN).nanos() + bytes)
    }

    #[inline]
    pub(super) fn observe(&mut self, function: FunctionId, latest: u64) {
        if let Some(cost) = self.0.get_mut(function.0 as usize) {
            *cost = Some(Cost::new(
                cost.map_or(latest, |cost| (cost.nanos() * 7 + latest) / 8),
            ));
        }
    }
}
