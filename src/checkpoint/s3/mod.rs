//! Checkpoints as objects in S3, or in a store that speaks its protocol.
//!
//! A signed URL is as good as a password for its object, and S3's error pages quote the request,
//! so neither is ever put in an error.

mod retry;
mod settings;
#[cfg(test)]
mod tests;

use std::io::{self, Read};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rusty_s3::{Bucket, S3Action};
use sha2::{Digest, Sha256};
use ureq::{Agent, SendBody};

pub(super) use self::retry::Timeouts;
use self::retry::{Failure, accepted};
use self::settings::{Environment, Keys};
use super::Storage;

/// The most that S3 takes in one request.
const MAX_OBJECT_BYTES: u64 = 5 << 30;
/// A larger body waits for `100 Continue`. Otherwise a refusal would reach us as a broken pipe.
const EXPECT_CONTINUE_BYTES: u64 = 64 << 10;
/// As much as S3 lets a clock be wrong. Only the start of a request has to be in time.
const SIGNATURE_LIFE: Duration = Duration::from_secs(15 * 60);
const CHECKSUM_HEADER: &str = "x-amz-checksum-sha256";

pub(super) struct S3 {
    bucket: Bucket,
    /// Empty, or ends with a slash.
    prefix: String,
    keys: Keys,
    agent: Agent,
    timeouts: Timeouts,
}

impl S3 {
    /// Opens `place`, which is `bucket` or `bucket/prefix`.
    pub(super) fn open(
        place: &str,
        environment: Environment,
        timeouts: Timeouts,
    ) -> Result<Self, String> {
        let (name, prefix) = place.split_once('/').unwrap_or((place, ""));
        let bucket = settings::bucket(name, environment)?;
        let folders = prefix.split('/').filter(|folder| !folder.is_empty());
        if folders.clone().any(|folder| matches!(folder, "." | "..")) {
            return Err("an S3 prefix cannot contain . or ..".into());
        }
        let config = Agent::config_builder()
            .tls_config(settings::tls(environment)?)
            .proxy(settings::proxy(&bucket, environment)?)
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(timeouts.connect))
            .timeout_connect(Some(timeouts.connect))
            .timeout_per_read(Some(timeouts.stall))
            .timeout_per_write(Some(timeouts.stall))
            .timeout_global(Some(timeouts.attempt));
        Ok(Self {
            bucket,
            prefix: folders.flat_map(|folder| [folder, "/"]).collect(),
            keys: Keys::find(environment)?,
            agent: config.build().new_agent(),
            timeouts,
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

impl Storage for S3 {
    fn locate(&self, name: &str) -> String {
        format!("s3://{}/{}", self.bucket.name(), self.key(name))
    }

    fn put(&self, name: &str, parts: &[&[u8]]) -> io::Result<()> {
        let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
        if length > MAX_OBJECT_BYTES {
            return Err(io::Error::other(
                "it is over 5 GiB, the limit in S3: use a directory",
            ));
        }
        // S3 must not accept a damaged upload, because the last good one is deleted next.
        let checksum = parts
            .iter()
            .fold(Sha256::new(), Sha256::chain_update)
            .finalize();
        let key = self.key(name);
        let checksum = BASE64_STANDARD.encode(checksum);
        self.timeouts.retry(|| {
            let credentials = self.keys.current().map_err(Failure::Keys)?;
            let mut action = self.bucket.put_object(Some(&credentials), &key);
            action.headers_mut().insert(CHECKSUM_HEADER, &checksum);
            let url = action.sign(SIGNATURE_LIFE);
            let mut request = self
                .agent
                .put(url.as_str())
                .header(CHECKSUM_HEADER, &checksum)
                .header("content-length", length);
            if length > EXPECT_CONTINUE_BYTES {
                request = request.header("expect", "100-continue");
            }
            accepted(request.send(SendBody::from_reader(&mut chained(parts)))?).map(drop)
        })
    }

    fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        let key = self.key(name);
        self.timeouts.retry(|| {
            let credentials = self.keys.current().map_err(Failure::Keys)?;
            let url = self
                .bucket
                .get_object(Some(&credentials), &key)
                .sign(SIGNATURE_LIFE);
            let body = accepted(self.agent.get(url.as_str()).call()?)?;
            Ok(body
                .into_with_config()
                .limit(MAX_OBJECT_BYTES)
                .read_to_vec()?)
        })
    }

    fn delete(&self, name: &str) -> io::Result<()> {
        let key = self.key(name);
        self.timeouts.retry(|| {
            let credentials = self.keys.current().map_err(Failure::Keys)?;
            let url = self
                .bucket
                .delete_object(Some(&credentials), &key)
                .sign(SIGNATURE_LIFE);
            let response = self.agent.delete(url.as_str()).call()?;
            if response.status() != 404 {
                accepted(response)?;
            }
            Ok(())
        })
    }
}

fn chained<'a>(parts: &[&'a [u8]]) -> Box<dyn Read + 'a> {
    parts.iter().fold(Box::new(io::empty()), |before, &part| {
        Box::new(before.chain(part))
    })
}
