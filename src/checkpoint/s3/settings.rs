//! Reads the `AWS_*` variables and the files that they name. It asks no metadata service.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rusty_s3::{Bucket, Credentials, UrlStyle};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Proxy, ProxyProtocol};

/// Looks a variable up. Tests bring their own, because they share the process's.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The first of `names` that is set and not blank.
fn variable(environment: Environment, names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| environment(name));
    values
        .map(|value| value.trim().to_owned())
        .find(|value| !value.is_empty())
}

pub(super) fn bucket(name: &str, environment: Environment) -> Result<Bucket, String> {
    let is_name = |text: &str| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_plain)
    };
    if !is_name(name) {
        return Err("expected s3://bucket/prefix, with no credentials, host or port".into());
    }
    let region = variable(environment, &["AWS_REGION", "AWS_DEFAULT_REGION"]);
    let region = region.unwrap_or("us-east-1".into());
    if !is_name(&region) {
        return Err(format!(
            "AWS_REGION is {region:?}, but must be a name such as eu-west-1"
        ));
    }
    let endpoint = variable(environment, &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]);
    // Amazon's certificates cover one more label, so a name with dots has to go in the path.
    let is_label = name
        .bytes()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let style = if is_label && endpoint.is_none() {
        UrlStyle::VirtualHost
    } else {
        UrlStyle::Path
    };
    let domain = if region.starts_with("cn-") {
        "amazonaws.com.cn"
    } else {
        "amazonaws.com"
    };
    let endpoint = endpoint.unwrap_or_else(|| format!("https://s3.{region}.{domain}"));
    let url = endpoint.parse().ok();
    url.and_then(|url| Bucket::new(url, style, name.to_owned(), region).ok())
        .ok_or(
            "AWS_ENDPOINT_URL (or AWS_ENDPOINT_URL_S3) must be an http:// or https:// URL".into(),
        )
}

/// The proxy for the bucket's scheme. ureq would take the first that is set, for any scheme.
pub(super) fn proxy(bucket: &Bucket, environment: Environment) -> Result<Option<Proxy>, String> {
    let url = bucket.base_url();
    let is_exempt = |proxy: Proxy| {
        url.as_str()
            .parse()
            .is_ok_and(|uri| proxy.is_no_proxy(&uri))
    };
    let is_direct = matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
        || Proxy::try_from_env().is_some_and(is_exempt);
    let name = format!("{}_PROXY", url.scheme().to_uppercase());
    let proxy = variable(
        environment,
        &[&name.to_lowercase(), &name, "all_proxy", "ALL_PROXY"],
    );
    let Some(proxy) = proxy.filter(|_| !is_direct) else {
        return Ok(None);
    };
    let is_usable =
        |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
    let unusable = || format!("{name} (or ALL_PROXY) must be an http:// or https:// URL");
    Proxy::new(&proxy)
        .ok()
        .filter(is_usable)
        .map(Some)
        .ok_or_else(unusable)
}

pub(super) fn tls(environment: Environment) -> Result<TlsConfig, String> {
    let roots = match variable(environment, &["AWS_CA_BUNDLE"]) {
        Some(file) => roots(&file).map_err(|why| format!("AWS_CA_BUNDLE is {file}: {why}"))?,
        None => RootCerts::WebPki,
    };
    // Handed over rather than installed, because the process's default is the program's to choose.
    #[expect(
        deprecated,
        reason = "ring has no post-quantum algorithms, but is a smaller build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(TlsConfig::builder()
        .root_certs(roots)
        .unversioned_rustls_crypto_provider(provider)
        .build())
}

fn roots(file: &str) -> Result<RootCerts, String> {
    let pem = fs::read(file).map_err(|error| error.to_string())?;
    let certificates = parse_pem(&pem)
        .map_while(Result::ok)
        .filter_map(|item| match item {
            PemItem::Certificate(certificate) => Some(certificate),
            _ => None,
        });
    let certificates: Vec<_> = certificates.collect();
    if certificates.is_empty() {
        return Err("it holds no PEM certificate".into());
    }
    Ok(certificates.into())
}

/// Where credentials come from.
pub(super) enum Keys {
    Variables(Credentials),
    /// Read for every request, so that something else can renew a session while we run.
    File {
        path: PathBuf,
        profile: String,
    },
}

impl Keys {
    pub(super) fn find(environment: Environment) -> Result<Self, String> {
        let variable = |name: &str| variable(environment, &[name]);
        if let Some(found) = credentials(variable) {
            return found.map(Self::Variables);
        }
        let missing = "no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        let path = variable("AWS_SHARED_CREDENTIALS_FILE")
            .or_else(|| Some(variable("HOME")? + "/.aws/credentials"))
            .and_then(|path| std::path::absolute(path).ok())
            .ok_or(missing)?;
        let keys = Self::File {
            path,
            profile: variable("AWS_PROFILE").unwrap_or("default".into()),
        };
        keys.current().map_err(|why| format!("{missing} ({why})"))?;
        Ok(keys)
    }

    pub(super) fn current(&self) -> Result<Credentials, String> {
        match self {
            Self::Variables(credentials) => Ok(credentials.clone()),
            Self::File { path, profile } => fs::read_to_string(path)
                .map_err(|error| error.to_string())
                .and_then(|file| {
                    credentials(|name| entry(&file, profile, name))
                        .unwrap_or_else(|| Err(format!("no keys in profile {profile}")))
                })
                .map_err(|why| format!("{}: {why}", path.display())),
        }
    }
}

/// A key without its secret, or the reverse, is an error. Falling back to the next source could
/// sign requests as somebody else.
fn credentials(value: impl Fn(&str) -> Option<String>) -> Option<Result<Credentials, String>> {
    match (value("AWS_ACCESS_KEY_ID"), value("AWS_SECRET_ACCESS_KEY")) {
        (Some(key), Some(secret)) => Some(Ok(match value("AWS_SESSION_TOKEN") {
            Some(token) => Credentials::new_with_token(key, secret, token),
            None => Credentials::new(key, secret),
        })),
        (None, None) => None,
        _ => Some(Err(
            "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set".into(),
        )),
    }
}

/// The value of `name`, in any letter case, under `[profile]` in a credentials file.
fn entry(file: &str, profile: &str, name: &str) -> Option<String> {
    let section = |line: &str| Some(line.strip_prefix('[')?.split_once(']')?.0.trim() == profile);
    let lines = file.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines
        .skip_while(|line| section(line) != Some(true))
        .take_while(|line| section(line) != Some(false))
        .filter_map(|line| line.split_once('='))
        .find(|(key, _)| key.trim().eq_ignore_ascii_case(name))
        .and_then(|(_, value)| value.split_whitespace().next().map(str::to_owned))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn given(pairs: &[(&str, &str)]) -> impl Fn(&str) -> Option<String> {
        |name| {
            pairs
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.to_owned())
        }
    }

    #[test]
    fn the_endpoint_follows_the_variables() {
        let url = |name, pairs| bucket(name, &given(pairs)).map(|it| it.base_url().to_string());
        assert_eq!(
            url("b", &[]).unwrap(),
            "https://b.s3.us-east-1.amazonaws.com/"
        );
        let regions = [("AWS_REGION", " "), ("AWS_DEFAULT_REGION", "eu-west-1")];
        assert_eq!(
            url("a.b", &regions).unwrap(),
            "https://s3.eu-west-1.amazonaws.com/a.b/"
        );
        let both = [
            ("AWS_ENDPOINT_URL", "http://all"),
            ("AWS_ENDPOINT_URL_S3", "http://s3:90/x"),
        ];
        assert_eq!(url("b", &both).unwrap(), "http://s3:90/x/b/");

        assert!(
            url("b", &[("AWS_ENDPOINT_URL", "minio:9000")])
                .unwrap_err()
                .contains("http://")
        );
        assert!(
            url("b", &[("AWS_REGION", "eu/west")])
                .unwrap_err()
                .contains("AWS_REGION")
        );
    }

    #[test]
    fn variables_win_over_the_file_which_is_read_afresh() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |token: &str| {
            let text = format!(
                "\u{feff}[default]\naws_access_key_id=other\naws_secret_access_key=other\n\
                 [ work ] # note\r\n# aws_access_key_id = old\nAWS_ACCESS_KEY_ID = key\r\n\
                 aws_secret_access_key = secret # note\naws_session_token = {token}\n\
                 [last]\naws_session_token = other"
            );
            fs::write(&file, text).unwrap();
        };
        let path = ("AWS_SHARED_CREDENTIALS_FILE", file.path().to_str().unwrap());
        write("first");
        let keys = Keys::find(&given(&[path, ("AWS_PROFILE", "work")])).unwrap();
        write("second==");
        assert_eq!(
            keys.current(),
            Ok(Credentials::new_with_token("key", "secret", "second=="))
        );

        let current = |pairs: &[_]| Keys::find(&given(pairs))?.current();
        let key = ("AWS_ACCESS_KEY_ID", "a");
        let secret = ("AWS_SECRET_ACCESS_KEY", "b");
        assert_eq!(current(&[path]), Ok(Credentials::new("other", "other")));
        assert_eq!(
            current(&[path, key, secret]),
            Ok(Credentials::new("a", "b"))
        );
        assert!(current(&[path, key]).unwrap_err().contains("only one"));
        assert!(
            current(&[path, ("AWS_PROFILE", "play")])
                .unwrap_err()
                .contains("profile play")
        );
        assert!(current(&[]).unwrap_err().starts_with("no S3 credentials"));
    }

    #[test]
    fn the_proxy_follows_the_endpoints_scheme() {
        let host = |endpoint, pairs: &[_]| {
            let bucket = bucket("b", &given(&[("AWS_ENDPOINT_URL", endpoint)])).unwrap();
            proxy(&bucket, &given(pairs)).map(|proxy| Some(proxy?.host().to_owned()))
        };
        let secure = ("HTTPS_PROXY", "secure:3128");
        let socks = ("ALL_PROXY", "socks5://all");
        assert_eq!(
            host("https://s3.test", &[secure, socks]),
            Ok(Some("secure".into()))
        );
        assert_eq!(host("http://s3.test", &[secure]), Ok(None));
        assert_eq!(host("https://localhost", &[secure]), Ok(None));
        assert!(
            host("http://s3.test", &[secure, socks])
                .unwrap_err()
                .starts_with("HTTP_PROXY")
        );
    }

    #[test]
    fn a_bundle_must_hold_a_certificate() {
        let empty = tempfile::NamedTempFile::new().unwrap();
        let error = tls(&given(&[("AWS_CA_BUNDLE", empty.path().to_str().unwrap())])).unwrap_err();
        assert!(error.starts_with("AWS_CA_BUNDLE"), "{error}");
    }
}
