//! Which of S3's failures are transient, how they are retried, and how all are reported.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Read};
use std::thread;
use std::time::Duration;

use ureq::Body;
use ureq::http::{Response, StatusCode};

use crate::id::random_bytes;

const MAX_ATTEMPTS: u32 = 5;
const MAX_ERROR_PAGE_BYTES: u64 = 16 << 10;
/// The last two are Amazon's and MinIO's words for an upload that was damaged on its way.
const TRANSIENT_CODES: [&str; 4] = [
    "RequestTimeout",
    "OperationAborted",
    "BadDigest",
    "XAmzContentChecksumMismatch",
];

#[derive(Clone, Copy)]
pub(in crate::checkpoint) struct Timeouts {
    /// For looking the host up, and again for connecting to it.
    pub(super) connect: Duration,
    /// For the next byte to move, so that a large state needs no more than a small one.
    pub(super) stall: Duration,
    /// For one whole attempt, against a server that trickles.
    pub(super) attempt: Duration,
    /// The longest pause after the first attempt. It doubles after each.
    pub(super) backoff: Duration,
}

impl Timeouts {
    pub(in crate::checkpoint) const DEFAULT: Self = Self {
        connect: Duration::from_secs(5),
        stall: Duration::from_secs(20),
        attempt: Duration::from_secs(3600),
        backoff: Duration::from_millis(500),
    };

    pub(super) fn retry<T>(&self, attempt: impl Fn() -> Result<T, Failure>) -> io::Result<T> {
        for round in 0..MAX_ATTEMPTS - 1 {
            match attempt() {
                Err(failure) if failure.is_transient() => thread::sleep(self.pause(round)),
                result => return result.map_err(|failure| io::Error::other(failure.to_string())),
            }
        }
        attempt().map_err(|last| io::Error::other(format!("{last}, after {MAX_ATTEMPTS} attempts")))
    }

    /// Half of a pause is random, so that workers that were refused together retry apart.
    fn pause(&self, round: u32) -> Duration {
        let jitter = f64::from(u32::from_le_bytes(random_bytes())) / f64::from(u32::MAX);
        (self.backoff * (1 << round)).mul_f64((1.0 + jitter) / 2.0)
    }
}

/// Why one attempt failed.
pub(super) enum Failure {
    Keys(String),
    Transport(ureq::Error),
    /// `code` is S3's name for the error, and `region` is the bucket's, if S3 told us.
    Refused {
        status: StatusCode,
        code: Option<String>,
        region: Option<String>,
    },
}

/// The body of a response that reports success.
pub(super) fn accepted(response: Response<Body>) -> Result<Body, Failure> {
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let mut page = Vec::new();
    // The status still says enough if the page breaks off.
    let _ = body
        .into_reader()
        .take(MAX_ERROR_PAGE_BYTES)
        .read_to_end(&mut page);
    let page = String::from_utf8_lossy(&page);
    let element = |tag| word(page.split_once(tag)?.1.split_once('<')?.0);
    let region = head
        .headers
        .get("x-amz-bucket-region")
        .and_then(|name| word(name.to_str().ok()?));
    let region = region.or_else(|| element("<Region>"));
    Err(Failure::Refused {
        status: head.status,
        code: element("<Code>"),
        region,
    })
}

fn word(text: &str) -> Option<String> {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    (is_plain && (1..=64).contains(&text.len())).then(|| text.to_owned())
}

impl Failure {
    fn is_transient(&self) -> bool {
        use ureq::Error::{
            ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout,
        };
        match self {
            // The file may be in the middle of a refresh.
            Self::Keys(_) => true,
            // This kind is how a refused certificate arrives.
            Self::Transport(Io(error)) => error.kind() != ErrorKind::InvalidData,
            Self::Transport(error) => {
                matches!(
                    error,
                    Timeout(_)
                        | HostNotFound
                        | ConnectionFailed
                        | ConnectProxyFailed(_)
                        | Protocol(_)
                )
            }
            Self::Refused { status, code, .. } => {
                matches!(status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
                    || code
                        .as_deref()
                        .is_some_and(|code| TRANSIENT_CODES.contains(&code))
            }
        }
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        Self::Transport(error)
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Keys(why) => f.write_str(why),
            // Its text would quote the signed URL.
            Self::Transport(ureq::Error::BadUri(_)) => f.write_str("the endpoint's URL is invalid"),
            Self::Transport(ureq::Error::Timeout(_)) => f.write_str("S3 timed out"),
            Self::Transport(error) => write!(f, "the connection to S3 failed ({error})"),
            Self::Refused {
                status,
                code,
                region,
            } => {
                let name = code
                    .as_deref()
                    .or(status.canonical_reason())
                    .unwrap_or_default();
                write!(f, "S3 answered {} {name}", status.as_u16())?;
                match (status.as_u16(), region) {
                    (300..=400, Some(region)) => write!(f, "; the bucket's AWS_REGION is {region}"),
                    (300..400, None) => f.write_str("; check AWS_REGION and AWS_ENDPOINT_URL"),
                    (403, _) => f.write_str("; check the credentials, their rights and the clock"),
                    _ => Ok(()),
                }
            }
        }
    }
}
