//! The secret that the members of a cluster share.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::error::{Error, Result};
use crate::id::{random_bytes, unique_name};
use crate::util::hex;

const WHAT_TO_GIVE: &str = "give this user a copy of the cluster's token";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Token {
    secret: String,
    /// Where it came from, for the message that a refused peer shows.
    pub(crate) source: String,
}

impl Token {
    /// One that only this process and its children know.
    pub(crate) fn random() -> Self {
        Self {
            secret: hex(&random_bytes::<32>()),
            source: "this process".into(),
        }
    }

    /// The configured token, or else the user's own, which is made on first use.
    pub(crate) fn find(config: &Config) -> Result<Self> {
        match (&config.token, &config.token_file) {
            (Some(secret), _) => Self::new(secret.expose(), "DISTA_TOKEN".into()),
            (None, Some(file)) => Self::read(file, format!("DISTA_TOKEN_FILE {}", file.display())),
            (None, None) => {
                let remedy = "set DISTA_TOKEN or DISTA_TOKEN_FILE";
                let file = default_file().ok_or_else(|| {
                    Error::config(format!(
                        "there is no home folder to keep a token in; {remedy}"
                    ))
                })?;
                create_if_missing(&file).map_err(|cause| {
                    Error::config(format!("cannot make {}: {cause}; {remedy}", file.display()))
                })?;
                Self::read(&file, file.display().to_string())
            }
        }
    }

    fn read(file: &Path, source: String) -> Result<Self> {
        let secret = fs::read_to_string(file).map_err(|cause| {
            Error::config(format!(
                "cannot read the token in {source}: {cause}; {WHAT_TO_GIVE}"
            ))
        })?;
        Self::new(&secret, source)
    }

    fn new(secret: &str, source: String) -> Result<Self> {
        // Editors add line ends and byte order marks.
        match secret.trim_start_matches('\u{feff}').trim() {
            "" => Err(Error::config(format!(
                "the token in {source} is empty; {WHAT_TO_GIVE}"
            ))),
            secret => Ok(Self {
                secret: secret.to_owned(),
                source,
            }),
        }
    }

    pub(super) fn secret(&self) -> &[u8] {
        self.secret.as_bytes()
    }
}

fn default_file() -> Option<PathBuf> {
    let xdg = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let folder = xdg.filter(|path| path.is_absolute());
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(folder.join("dista/token"))
}

/// Several processes may do this at once. The file appears whole or not at all, and the first
/// process to link it wins.
fn create_if_missing(file: &Path) -> io::Result<()> {
    if file.try_exists()? {
        return Ok(());
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(file.parent().expect("in a folder"))?;
    let draft = file.with_extension(unique_name());
    let mut writer = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?;
    let linked = writeln!(writer, "{}", Token::random().secret)
        .and_then(|()| writer.sync_all())
        .and_then(|()| fs::hard_link(&draft, file));
    fs::remove_file(&draft)?;
    match linked {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}
