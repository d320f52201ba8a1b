//! Settings, from the builder and the environment, read as people type them.

use std::net::Ipv6Addr;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt};

use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize, Serializer};

use crate::error::{Error, Result};

pub(crate) const DEFAULT_PORT: u16 = 6390;
/// The most workers in local mode, and the most slots in a worker.
const MAX_PARALLELISM: usize = 4096;
/// Longer times are cut to this, so that adding one to an `Instant` cannot overflow.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A part that a process plays in a cluster, other than driving it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Schedules the work of this binary's drivers.
    Head,
    /// Runs tasks, or hosts an actor.
    Worker,
}

/// Declares each setting once: its builder method, its type, its variable and its parser.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($argument:ty): $type:ty = $variable:literal, $parse:expr;)*) => {
        /// Settings for a [`Runtime`](crate::Runtime). Each wins over its environment variable.
        ///
        /// The [token](Self::token) is never shown: `Debug` redacts it, and serde writes `None`.
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[must_use]
        pub struct Builder {
            pub(crate) workers: Option<usize>,
            #[serde(serialize_with = "serialize_as_none")]
            pub(crate) token: Option<Secret>,
            $(pub(crate) $name: Option<$type>,)*
        }

        impl Builder {
            $(
                $(#[$doc])*
                #[doc = concat!("\n\nThe variable is `", $variable, "`.")]
                pub fn $name(mut self, $name: $argument) -> Self {
                    self.$name = Some($name.into());
                    self
                }
            )*

            fn fill_from_environment(&mut self) -> Result<()> {
                $(if self.$name.is_none() {
                    self.$name = variable($variable, $parse)?;
                })*
                if self.token.is_none() {
                    self.token = variable("DISTA_TOKEN", text)?.map(Secret);
                }
                Ok(())
            }
        }
    };
}

settings! {
    /// Makes this process a head or a worker, so that `start` never returns.
    role(Role): Role = "DISTA_ROLE", role;
    /// The head to drive or to serve, as `host:port`. Without one, the runtime is local.
    head(impl Into<String>): String = "DISTA_HEAD", text;
    /// The port that a head listens on: 6390, or any free one for 0.
    port(u16): u16 = "DISTA_PORT", port;
    /// The address that a head, a worker and their metrics listen on. By default, all.
    bind(impl Into<String>): String = "DISTA_BIND", text;
    /// Where others fetch from this worker: a host, or `host:port` to listen on that port. By
    /// default, the address that reaches the head.
    advertise(impl Into<String>): String = "DISTA_ADVERTISE", text;
    /// A label for placement. By default, the host name.
    node(impl Into<String>): String = "DISTA_NODE", text;
    /// A file that holds the token. By default, `dista/token` in the user's config folder.
    token_file(impl Into<PathBuf>): PathBuf = "DISTA_TOKEN_FILE", path;
    /// How long a worker or a driver keeps trying the head: 60 s.
    connect_timeout(Duration): Duration = "DISTA_CONNECT_TIMEOUT", time;
    /// How many tasks a worker runs at once: 1, or one for each core with 0.
    worker_slots(usize): usize = "DISTA_WORKER_SLOTS", count;
    /// How often a task runs again after its worker died: 3.
    task_retries(u32): u32 = "DISTA_TASK_RETRIES", count;
    /// The time limit of every call, from its start. By default, or with 0, there is none.
    task_timeout(Duration): Duration = "DISTA_TASK_TIMEOUT", time;
    /// How long a peer may be silent before the head takes it for dead: 10 s.
    keepalive(Duration): Duration = "DISTA_KEEPALIVE_SECONDS", time;
    /// How long a worker may take to drain: 25 s.
    drain_timeout(Duration): Duration = "DISTA_DRAIN_SECONDS", time;
    /// Where workers write checkpoints: a directory, `file://` or `s3://bucket/prefix`.
    checkpoint_uri(impl Into<String>): String = "DISTA_CHECKPOINT_URI", text;
    /// The folder of the node's store for large results: `/dev/shm`.
    store_dir(impl Into<PathBuf>): PathBuf = "DISTA_STORE_DIR", path;
    /// Whether large results are mapped on one host, rather than sent over sockets: yes.
    shm(bool): bool = "DISTA_SHM", switch;
    /// The bytes that a process stores before it spills. By default, a share of the store's folder
    /// and of the memory limit.
    store_bytes(u64): u64 = "DISTA_STORE_BYTES", size;
    /// Where results spill to. By default the temporary folder, or another if that is no disk.
    spill_dir(impl Into<PathBuf>): PathBuf = "DISTA_SPILL_DIR", path;
    /// A driver's unfinished calls before its `remote` blocks: 100,000, or no limit for 0.
    max_queued(u64): u64 = "DISTA_MAX_QUEUED", count;
    /// The same for the bytes of their arguments: 1 GiB.
    max_queued_bytes(u64): u64 = "DISTA_MAX_QUEUED_BYTES", size;
    /// The bytes of small results and arguments that a head keeps: 64 MiB, or a 32nd of its memory
    /// if that is less. Beyond that they stay with whoever made them.
    head_bytes(u64): u64 = "DISTA_HEAD_BYTES", size;
    /// Stands in for the binary's identity, when one source is built for several architectures.
    build_id(impl Into<String>): String = "DISTA_BUILD_ID", text;
    /// The port on which a head or a worker serves `/metrics`, or any free one for 0.
    metrics_port(u16): u16 = "DISTA_METRICS_PORT", port;
}

impl Builder {
    /// How many workers local mode forks for tasks. By default, one for each available core.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = Some(workers);
        self
    }

    /// The secret that the cluster's processes share.
    ///
    /// The variable is `DISTA_TOKEN`.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(Secret(token.into()));
        self
    }
}

/// Text that can be neither printed nor serialised.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<redacted>")
    }
}

/// Skipping the field would break formats that go by position, such as postcard.
fn serialize_as_none<S: Serializer>(_: &Option<Secret>, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_none()
}

/// Settings that have been completed from the environment, and checked.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Config(Builder);

impl std::ops::Deref for Config {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.0
    }
}

impl Config {
    pub(crate) fn new(mut settings: Builder) -> Result<Self> {
        // A token file that the builder names wins over DISTA_TOKEN too.
        let prefers_file = settings.token.is_none() && settings.token_file.is_some();
        settings.fill_from_environment()?;
        if prefers_file {
            settings.token = None;
        }
        settings.head = settings.head.as_deref().map(head_address).transpose()?;
        settings.bind = settings.bind.as_deref().map(bind_host).transpose()?;
        if let Some(workers) = settings.workers
            && !(1..=MAX_PARALLELISM).contains(&workers)
        {
            let rule = format!("workers must be from 1 to {MAX_PARALLELISM}");
            return Err(Error::config(rule));
        }
        if let Some(slots) = settings.worker_slots
            && slots > MAX_PARALLELISM
        {
            let rule = format!("DISTA_WORKER_SLOTS must be at most {MAX_PARALLELISM}");
            return Err(Error::config(rule));
        }
        if let Some(keepalive) = settings.keepalive
            && keepalive < Duration::from_millis(100)
        {
            let rule = "DISTA_KEEPALIVE_SECONDS must be at least 100ms";
            return Err(Error::config(rule));
        }
        Ok(Self(settings))
    }

    /// Counts the cores now, so that all processes of local mode agree.
    pub(crate) fn with_workers_fixed(self) -> Self {
        Self(Builder {
            workers: Some(self.worker_count()),
            ..self.0
        })
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.workers.unwrap_or_else(cores)
    }

    pub(crate) fn slots(&self) -> usize {
        NonZero::new(self.worker_slots.unwrap_or(1)).map_or_else(cores, NonZero::get)
    }

    pub(crate) fn node(&self) -> String {
        let host = || {
            nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        self.node.clone().unwrap_or_else(host)
    }

    pub(crate) fn connect_timeout(&self) -> Duration {
        seconds_or(self.connect_timeout, 60)
    }

    pub(crate) fn keepalive(&self) -> Duration {
        seconds_or(self.keepalive, 10)
    }

    pub(crate) fn drain_timeout(&self) -> Duration {
        seconds_or(self.drain_timeout, 25)
    }

    pub(crate) fn task_retries(&self) -> u32 {
        self.task_retries.unwrap_or(3)
    }

    pub(crate) fn task_timeout(&self) -> Option<Duration> {
        self.task_timeout.filter(|limit| !limit.is_zero())
    }

    pub(crate) fn store_dir(&self) -> PathBuf {
        self.store_dir.clone().unwrap_or_else(default_store_dir)
    }

    pub(crate) fn spill_dir(&self) -> PathBuf {
        self.spill_dir.clone().unwrap_or_else(env::temp_dir)
    }

    pub(crate) fn shm(&self) -> bool {
        self.shm.unwrap_or(true)
    }

    pub(crate) fn max_queued(&self) -> u64 {
        limit_or(self.max_queued, 100_000)
    }

    pub(crate) fn max_queued_bytes(&self) -> u64 {
        limit_or(self.max_queued_bytes, 1 << 30)
    }
}

pub(crate) fn default_store_dir() -> PathBuf {
    Some(PathBuf::from("/dev/shm"))
        .filter(|folder| is_writable_folder(folder))
        .unwrap_or_else(env::temp_dir)
}

pub(crate) fn is_writable_folder(path: &Path) -> bool {
    path.is_dir() && access(path, AccessFlags::W_OK).is_ok()
}

/// Follows the affinity mask and the cgroup's quota.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

fn seconds_or(time: Option<Duration>, default: u64) -> Duration {
    time.unwrap_or(Duration::from_secs(default)).min(FOREVER)
}

fn limit_or(limit: Option<u64>, default: u64) -> u64 {
    NonZero::new(limit.unwrap_or(default)).map_or(u64::MAX, NonZero::get)
}

/// A parser's error says what it expected.
type Parsed<T> = Result<T, &'static str>;

fn variable<T>(name: &str, parse: impl Fn(&str) -> Parsed<T>) -> Result<Option<T>> {
    let Some(value) = env::var_os(name) else {
        return Ok(None);
    };
    let value = value
        .to_str()
        .ok_or_else(|| Error::config(format!("{name} is not UTF-8")))?;
    let refuse = |expected| Error::config(format!("{name} is {value:?}, but must be {expected}"));
    match value.trim() {
        "" => Ok(None),
        value => parse(value).map(Some).map_err(refuse),
    }
}

fn text(value: &str) -> Parsed<String> {
    Ok(value.to_owned())
}

fn path(value: &str) -> Parsed<PathBuf> {
    Ok(value.into())
}

fn role(value: &str) -> Parsed<Role> {
    match value.to_lowercase().as_str() {
        "head" => Ok(Role::Head),
        "worker" => Ok(Role::Worker),
        _ => Err("head or worker; a driver sets only DISTA_HEAD"),
    }
}

fn switch(value: &str) -> Parsed<bool> {
    match value.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("1 or 0"),
    }
}

fn port(value: &str) -> Parsed<u16> {
    // Kubernetes sets DISTA_PORT=tcp://ADDRESS:PORT in every pod beside a Service called `dista`.
    let linked = value
        .strip_prefix("tcp://")
        .and_then(|address| address.rsplit(':').next());
    linked
        .unwrap_or(value)
        .parse()
        .map_err(|_| "a port from 0 to 65535")
}

/// Drops the commas of `100,000`, but not that of `1,5`, which may mean a fraction.
fn ungrouped(value: &str) -> String {
    let is_group = |part: &str| part.bytes().take_while(u8::is_ascii_digit).count() == 3;
    let grouped = value.split(',').skip(1).all(is_group);
    value.replace(|c| c == '_' || c == ',' && grouped, "")
}

fn count<T: std::str::FromStr>(value: &str) -> Parsed<T> {
    ungrouped(value)
        .parse()
        .map_err(|_| "a whole number, 0 or more")
}

fn size(value: &str) -> Parsed<u64> {
    parse_size::parse_size(ungrouped(value)).map_err(|_| "a size such as 1GiB, 512M or 1000000")
}

/// Reads `25`, `25s`, `500ms` or `2 min`.
pub fn time(value: &str) -> Parsed<Duration> {
    let time = match value.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&value.to_lowercase()).ok(),
    };
    time.ok_or("a time such as 25, 25s or 500ms")
}

/// Splits `host`, `host:port`, `::1` or `[::1]:port`.
pub(crate) fn split_address(address: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match address.rsplit_once(':') {
        Some(_) if address.ends_with(']') || address.parse::<Ipv6Addr>().is_ok() => (address, None),
        Some((host, port)) => (host, Some(port.parse().ok()?)),
        None => (address, None),
    };
    let host = host.trim_matches(['[', ']']);
    // The resolver would take a port on its own, such as 6390, for the address 0.0.24.246.
    let is_number = host.bytes().all(|byte| byte.is_ascii_digit());
    (!is_number && !host.contains(['/', ' '])).then_some((host, port))
}

pub(crate) fn join_address(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// Reads the address of a head, forgiving a scheme and a missing port.
fn head_address(typed: &str) -> Result<String> {
    let address = typed
        .trim()
        .split_once("://")
        .map_or(typed.trim(), |(_, rest)| rest);
    let (host, port) = split_address(address.trim_end_matches('/')).ok_or_else(|| {
        Error::config(format!(
            "the head's address (DISTA_HEAD) is {typed:?}, but must be host:port"
        ))
    })?;
    Ok(join_address(host, port.unwrap_or(DEFAULT_PORT)))
}

fn bind_host(typed: &str) -> Result<String> {
    match split_address(typed) {
        Some((host, None)) => Ok(host.to_owned()),
        _ => Err(Error::config(format!(
            "DISTA_BIND is {typed:?}, but must be a host with no port; a head's port is \
             DISTA_PORT, and a worker's is in DISTA_ADVERTISE"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_counts_and_times_are_read_as_typed() {
        let sizes = ["1GiB", "1 gib", "512M", "1000000", "1,000,000", "1.5kb"].map(size);
        assert_eq!(
            sizes,
            [1 << 30, 1 << 30, 512_000_000, 1_000_000, 1_000_000, 1500].map(Ok)
        );
        let times = ["25", "25s", "25 S", "500MS", "0.5", "1.5s", "2min"].map(time);
        let millis = [25_000, 25_000, 25_000, 500, 500, 1500, 120_000];
        assert_eq!(
            times,
            millis.map(|millis| Ok(Duration::from_millis(millis)))
        );
        assert_eq!(["100,000", "100_000"].map(count), [Ok(100_000); 2]);

        assert!(["-1", "1,5G", "lots"].map(size).iter().all(Result::is_err));
        assert!(["-1", "nan", "soon"].map(time).iter().all(Result::is_err));
    }

    #[test]
    fn a_head_may_be_named_loosely() {
        for (typed, meant) in [
            ("box", "box:6390"),
            (" http://box:7000/ ", "box:7000"),
            ("::1", "[::1]:6390"),
            ("[::1]", "[::1]:6390"),
            ("[::1]:7000", "[::1]:7000"),
        ] {
            assert_eq!(head_address(typed).unwrap(), meant);
        }
        for typed in ["box:port", ":7000", "7000", "box:70000"] {
            assert!(head_address(typed).is_err(), "{typed}");
        }
    }
}
