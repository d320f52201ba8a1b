//! The Prometheus text format, as far as we use it.

use std::fmt::{Display, Write};

/// Upper bounds, in nanoseconds, from 10 µs to 1,000 s.
const BOUNDS: [u64; 9] = {
    let (mut bounds, mut index) = ([10_000; 9], 1);
    while index < bounds.len() {
        bounds[index] = bounds[index - 1] * 10;
        index += 1;
    }
    bounds
};

/// Counts durations by their power of ten.
#[derive(Clone, Default)]
pub(crate) struct Histogram {
    counts: [u64; BOUNDS.len() + 1],
    sum_nanos: u128,
}

impl Histogram {
    #[inline]
    pub(crate) fn record(&mut self, nanos: u64) {
        self.counts[BOUNDS.iter().take_while(|&&bound| nanos > bound).count()] += 1;
        self.sum_nanos += u128::from(nanos);
    }

    pub(crate) fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}

/// A page of metrics whose names share a prefix.
pub(crate) struct Page {
    prefix: &'static str,
    text: String,
}

impl Page {
    pub(crate) fn new(prefix: &'static str) -> Self {
        Self {
            prefix,
            text: String::new(),
        }
    }

    pub(crate) fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help);
        self.sample(name, "", value);
    }

    pub(crate) fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.counters(name, help, [("", value)]);
    }

    /// Each series comes with its labels in braces.
    pub(crate) fn counters<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: [(&str, u64); N],
    ) {
        self.family(name, "counter", help);
        series
            .into_iter()
            .for_each(|(labels, value)| self.sample(name, labels, value));
    }

    pub(crate) fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.family(name, "histogram", help);
        let bounds = BOUNDS.iter().map(|&nanos| (nanos as f64 / 1e9).to_string());
        let mut total = 0;
        for (bound, count) in bounds.chain(["+Inf".into()]).zip(histogram.counts) {
            total += count;
            self.sample(name, &format!("_bucket{{le=\"{bound}\"}}"), total);
        }
        self.sample(name, "_sum", histogram.sum_nanos as f64 / 1e9);
        self.sample(name, "_count", total);
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let prefix = self.prefix;
        let _ = writeln!(
            self.text,
            "# HELP {prefix}{name} {help}\n# TYPE {prefix}{name} {kind}"
        );
    }

    fn sample(&mut self, name: &str, suffix: &str, value: impl Display) {
        let _ = writeln!(self.text, "{}{name}{suffix} {value}", self.prefix);
    }

    pub(crate) fn finish(self) -> String {
        self.text
    }
}
