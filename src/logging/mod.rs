//! Carries records of `log` and `tracing` from a worker to the logger of their task's driver.
//!
//! Each call says how much its driver wants, so a record that nobody would read costs what it does
//! in `main`.

#[cfg(feature = "tracing")]
mod tracing;

use std::fmt::Write;

use log::kv::{self, Key, Value, VisitSource};
use log::{Level, Log, Metadata};

use crate::protocol::{Facade, Record, Site, Verbosity};

/// How much this process's logger takes.
#[inline]
pub(crate) fn verbosity() -> Verbosity {
    let level = log::max_level().to_level();
    #[cfg(feature = "tracing")]
    let level = level.max(tracing::wanted_level());
    Verbosity::new(level)
}

/// Gives a record to this process's logger: that of its own facade, or else the other's.
pub(crate) fn emit(record: &Record) {
    #[cfg(feature = "tracing")]
    if tracing::wanted_level().is_some()
        && (record.facade == Facade::Tracing || log::max_level() == log::LevelFilter::Off)
    {
        return tracing::emit(record);
    }
    let site = &record.site;
    let separator = if record.task.is_empty() { "" } else { ": " };
    if site.level <= log::max_level() {
        log::logger().log(
            &log::Record::builder()
                .level(site.level)
                .target(&site.target)
                .module_path(site.module.as_deref())
                .file(site.file.as_deref())
                .line(site.line)
                .args(format_args!("{}{separator}{}", record.task, record.message))
                .build(),
        );
    }
}

/// Gives this process's logger a warning of dista's own.
pub(crate) fn warn(message: String) {
    emit(&Record {
        facade: Facade::Log,
        site: Site {
            level: Level::Warn,
            target: "dista".into(),
            module: None,
            file: None,
            line: None,
        },
        task: String::new(),
        message,
    });
}

/// Takes a worker's records.
pub(crate) type Sink = fn(Facade, Site, String);

/// The facades whose records a worker forwards: those for which it has no logger of the user's.
pub(crate) struct Forwarding {
    has_log: bool,
}

impl Forwarding {
    pub(crate) fn install(sink: Sink) -> Self {
        #[cfg(feature = "tracing")]
        tracing::install(sink);
        let forwarding = Self {
            has_log: log::set_logger(Box::leak(Box::new(Forwarder(sink)))).is_ok(),
        };
        forwarding.set_level(Verbosity::default().level());
        forwarding
    }

    pub(crate) fn set_level(&self, level: Level) {
        if self.has_log {
            log::set_max_level(level.to_level_filter());
        }
        #[cfg(feature = "tracing")]
        tracing::set_level(level);
    }
}

struct Forwarder(Sink);

impl Log for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &log::Record<'_>) {
        let site = Site {
            level: record.level(),
            target: record.target().into(),
            module: record.module_path().map(Into::into),
            file: record.file().map(Into::into),
            line: record.line(),
        };
        let mut message = Message(record.args().to_string());
        let _ = record.key_values().visit(&mut message);
        self.0(Facade::Log, site, message.0);
    }

    fn flush(&self) {}
}

/// A record's text, followed by its fields.
struct Message(String);

impl VisitSource<'_> for Message {
    fn visit_pair(&mut self, key: Key<'_>, value: Value<'_>) -> Result<(), kv::Error> {
        Ok(write!(self.0, " {key}={value}")?)
    }
}
