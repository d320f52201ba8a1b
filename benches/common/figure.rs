//! One measured number, and the line that reports it.

pub struct Figure {
    suffix: &'static str,
    pub value: f64,
    unit: &'static str,
}

impl Figure {
    /// A workload's main figure.
    pub fn new(value: f64, unit: &'static str) -> Self {
        Self::extra("", value, unit)
    }

    /// A further figure, reported under the workload's name followed by `suffix`.
    pub fn extra(suffix: &'static str, value: f64, unit: &'static str) -> Self {
        Self {
            suffix,
            value,
            unit,
        }
    }

    pub fn print(&self, workload: &str, system: &str) {
        let Self {
            suffix,
            value,
            unit,
        } = self;
        println!("{workload}{suffix}\t{system}\t{value:.3}\t{unit}");
    }
}
