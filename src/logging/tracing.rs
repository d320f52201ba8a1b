//! The same for `tracing`. Events are forwarded, and spans are not.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use tracing_core::callsite::{self, Callsite, Identifier};
use tracing_core::field::{Field, FieldSet, Value, Visit, display};
use tracing_core::span::{self, Attributes, Id};
use tracing_core::{
    Dispatch, Event, Interest, Kind, Level, LevelFilter, Metadata, Subscriber, dispatcher,
};

use super::Sink;
use crate::protocol::{Facade, Record, Site};
use crate::util::lock;

/// A record of `log` may name any target, and what describes a site can never be freed.
const MAX_SITES: usize = 16_384;

/// The `log::Level` that is forwarded now, and the most verbose that ever was.
static LEVEL: AtomicUsize = AtomicUsize::new(0);
static PEAK_LEVEL: AtomicUsize = AtomicUsize::new(0);

#[inline]
fn to_log(level: Level) -> log::Level {
    match level {
        Level::ERROR => log::Level::Error,
        Level::WARN => log::Level::Warn,
        Level::INFO => log::Level::Info,
        Level::DEBUG => log::Level::Debug,
        Level::TRACE => log::Level::Trace,
    }
}

fn from_log(level: log::Level) -> Level {
    match level {
        log::Level::Error => Level::ERROR,
        log::Level::Warn => Level::WARN,
        log::Level::Info => Level::INFO,
        log::Level::Debug => Level::DEBUG,
        log::Level::Trace => Level::TRACE,
    }
}

#[inline]
pub(super) fn wanted_level() -> Option<log::Level> {
    LevelFilter::current().into_level().map(to_log)
}

pub(super) fn emit(record: &Record) {
    let metadata = RemoteSite::find(&record.site).metadata();
    dispatcher::get_default(|dispatch| {
        if *metadata.level() <= LevelFilter::current() && dispatch.enabled(metadata) {
            let message = display(&record.message);
            let task = (!record.task.is_empty()).then_some(&record.task as &dyn Value);
            let values = [Some(&message as &dyn Value), task];
            let values = metadata.fields().value_set_all(&values);
            dispatch.event(&Event::new(metadata, &values));
        }
    });
}

/// Stands in the driver for a statement that ran in a worker, so that filters see its target.
struct RemoteSite(OnceLock<Metadata<'static>>);

impl RemoteSite {
    fn find(site: &Site) -> &'static Self {
        static SITES: LazyLock<Mutex<FxHashMap<Site, &RemoteSite>>> = LazyLock::new(Mutex::default);

        let mut sites = lock(&SITES);
        let site = if sites.len() < MAX_SITES || sites.contains_key(site) {
            site.clone()
        } else {
            Site {
                level: site.level,
                target: "dista".into(),
                module: None,
                file: None,
                line: None,
            }
        };
        sites.entry(site).or_insert_with_key(Self::register)
    }

    fn register(site: &Site) -> &'static Self {
        let site = Box::leak(Box::new(site.clone()));
        let this = Box::leak(Box::new(Self(OnceLock::new())));
        let _ = this.0.set(Metadata::new(
            "task event",
            &site.target,
            from_log(site.level),
            site.file.as_deref(),
            site.line,
            site.module.as_deref(),
            FieldSet::new(&["message", "task"], Identifier(this)),
            Kind::EVENT,
        ));
        callsite::register(this);
        this
    }

    fn metadata(&self) -> &Metadata<'static> {
        self.0.get().expect("it is registered")
    }
}

impl Callsite for RemoteSite {
    fn set_interest(&self, _: Interest) {}

    fn metadata(&self) -> &Metadata<'_> {
        Self::metadata(self)
    }
}

pub(super) fn install(sink: Sink) {
    // Even a subscriber that is refused would have its say in which events are enabled.
    if dispatcher::get_default(|current| current.is::<tracing_core::subscriber::NoSubscriber>()) {
        let _ = dispatcher::set_global_default(Dispatch::new(Forwarder(sink)));
    }
}

pub(super) fn set_level(level: log::Level) {
    LEVEL.store(level as usize, Relaxed);
    if PEAK_LEVEL.fetch_max(level as usize, Relaxed) < level as usize {
        callsite::rebuild_interest_cache();
    }
}

struct Forwarder(Sink);

impl Subscriber for Forwarder {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.is_span() {
            Interest::never()
        } else {
            Interest::sometimes()
        }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !metadata.is_span() && to_log(*metadata.level()) as usize <= LEVEL.load(Relaxed)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        let peak = log::Level::iter().find(|&level| level as usize == PEAK_LEVEL.load(Relaxed));
        Some(peak.map(from_log).into())
    }

    fn event(&self, event: &Event<'_>) {
        let metadata = event.metadata();
        let site = Site {
            level: to_log(*metadata.level()),
            target: metadata.target().into(),
            module: metadata.module_path().map(Into::into),
            file: metadata.file().map(Into::into),
            line: metadata.line(),
        };
        let mut fields = Fields::default();
        event.record(&mut fields);
        self.0(Facade::Tracing, site, fields.message + &fields.others);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

#[derive(Default)]
struct Fields {
    message: String,
    others: String,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.others, " {name}={value:?}"),
        };
    }
}
