//! What the driver tells the other processes of its run.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::{Builder, Config, default_store_dir, is_writable_folder};
use crate::error::Result;
use crate::linux;
use crate::net::rendezvous::RunId;
use crate::net::token::Token;
use crate::protocol::Build;

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    /// Without its paths, because serde refuses one that is not UTF-8.
    settings: Builder,
    store_dir: OsString,
    spill_dir: Option<OsString>,
    pub(super) workers: usize,
    pub(super) build: Build,
    pub(super) token: Token,
    pub(super) run: RunId,
    pub(super) process_name: Vec<u8>,
}

impl Plan {
    pub(super) fn new(config: &Config, build: &Build, token: &Token) -> Self {
        let config = config.clone().with_workers_fixed();
        Self {
            settings: Builder {
                store_dir: None,
                spill_dir: None,
                token_file: None,
                ..Builder::clone(&config)
            },
            store_dir: config.store_dir().into(),
            spill_dir: config.spill_dir.clone().map(OsString::from),
            workers: config.worker_count(),
            build: build.clone(),
            token: token.clone(),
            run: RunId::random(),
            process_name: linux::process::name(),
        }
    }

    /// The settings of a process that starts now.
    pub(super) fn config(&self) -> Result<Config> {
        // The folder may have gone or turned read-only since the driver checked it. Stores are
        // shared by descriptor, so any other will do.
        let store_dir = Some(PathBuf::from(&self.store_dir))
            .filter(|folder| is_writable_folder(folder))
            .unwrap_or_else(default_store_dir);
        Config::new(Builder {
            store_dir: Some(store_dir),
            spill_dir: self.spill_dir.clone().map(PathBuf::from),
            ..self.settings.clone()
        })
    }
}
