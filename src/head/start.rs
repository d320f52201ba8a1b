//! How a process becomes a head.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::SIGTERM;

use super::server::Server;
use super::settings::{DEFAULT_PIPELINE, Limits, Settings};
use crate::config::{Config, DEFAULT_PORT};
use crate::error::{Error, Result};
use crate::net::stream::{Listener, Stream};
use crate::net::token::Token;
use crate::net::{address, http};
use crate::process::allow_many_descriptors;
use crate::protocol::Build;
use crate::shm;
use crate::util::announce;

/// Serves `build`, or any build, until the head is stopped.
pub(crate) fn serve_cluster(config: &Config, build: Option<Build>, pipeline: u32) -> Result<()> {
    let token = Token::find(config)?;
    let port = config.port.unwrap_or(DEFAULT_PORT);
    let listener = address::listen(config.bind.as_deref(), port).map_err(|cause| {
        let remedy = match cause.kind() {
            ErrorKind::AddrInUse => {
                "stop what has that port, or set DISTA_PORT to another, or to 0"
            }
            _ => "check DISTA_PORT and DISTA_BIND",
        };
        Error::io(
            format!("the head cannot listen on port {port}"),
            format!("{cause}; {remedy}"),
        )
    })?;
    let port = listener.local_addr()?.port();
    // A handler, because PID 1 ignores a signal that has none.
    signal_hook::flag::register_conditional_shutdown(SIGTERM, 0, Arc::new(AtomicBool::new(true)))?;
    let server = prepare(
        settings(config, build, pipeline),
        Listener::Tcp(listener),
        token,
    )?;
    announce(format_args!("dista head listening on port {port}"));
    http::offer_metrics(
        config.bind.as_deref(),
        config.metrics_port,
        server.scraper(),
    );
    Ok(server.run()?)
}

/// Serves one driver, until it or the supervisor leaves. No signal ends it, because the driver may
/// handle the same signal and go on.
pub(crate) fn serve_local(
    config: &Config,
    build: &Build,
    token: &Token,
    listener: Listener,
    supervisor: Stream,
) -> Result<()> {
    let settings = settings(config, Some(build.clone()), DEFAULT_PIPELINE);
    let settings = Settings {
        local_workers: Some(config.worker_count()),
        ..settings
    };
    let mut server = prepare(settings, listener, token.clone())?;
    server.admit(supervisor)?;
    // Stdout is the driver's.
    if let Some(port) = config
        .metrics_port
        .and_then(|port| http::try_metrics(Some("127.0.0.1"), port, server.scraper()))
    {
        crate::util::warn(format_args!("dista metrics on port {port}"));
    }
    Ok(server.run()?)
}

fn settings(config: &Config, build: Option<Build>, pipeline: u32) -> Settings {
    Settings {
        build,
        pipeline,
        keepalive: config.keepalive(),
        has_checkpoint_uri: config.checkpoint_uri.is_some(),
        local_workers: None,
        limits: Limits {
            budget_bytes: config
                .head_bytes
                .unwrap_or_else(|| Limits::default().budget_bytes.min(shm::memory_limit() / 32)),
            ..Limits::default()
        },
    }
}

fn prepare(settings: Settings, listener: Listener, token: Token) -> Result<Server> {
    allow_many_descriptors();
    Ok(Server::new(settings, listener, token)?)
}
