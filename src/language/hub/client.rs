//! Requests to a hub. Redirects are followed here, since the hub states a file's hash in the first
//! answer, and since each address needs its own decision on the token and the proxy.

use std::env;
use std::fmt::Display;
use std::sync::Arc;

use tensorkiln_ir::{bail, ensure};
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, ProxyProtocol};

use super::Hub;
use crate::{Error, ErrorKind, Result};

const MAX_REDIRECTS: usize = 10;

/// A file on its way, and what the hub says of it.
pub(super) struct Answer {
    pub(super) body: Body,
    pub(super) commit: Option<String>,
    pub(super) length: Option<u64>,
    /// From the Hugging Face Hub, this is a hash of the contents.
    pub(super) tag: Option<String>,
    /// Whether the body's end is marked, so that a closed connection cannot pass for it.
    pub(super) is_framed: bool,
    /// Where in the file the body starts.
    pub(super) start: u64,
}

/// Why a download stopped.
pub(super) struct Failure {
    pub(super) error: Error,
    /// Whether the same request may well succeed in a moment.
    pub(super) is_transient: bool,
}

impl Failure {
    pub(super) fn transient(cause: impl Display) -> Self {
        Self { error: Error::of(ErrorKind::Io, cause), is_transient: true }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { error: error.into(), is_transient: false }
    }
}

/// Asks for `path` under the hub's address, from byte `from` on if the server can do that. `None`
/// if the hub has no such file.
pub(super) fn get(hub: &Hub, path: &str, from: u64) -> Result<Option<Answer>, Failure> {
    let mut address = parse(&format!("{}/{path}", hub.endpoint.trim_end_matches('/')))?;
    let home = origin(&address);
    let (mut commit, mut length, mut tag) = (None, None, None);
    for _ in 0..=MAX_REDIRECTS {
        let is_home = origin(&address) == home;
        let mut request = agent(hub, &address)?.get(&address).header("Accept-Encoding", "identity");
        if let Some(token) = hub.token.as_ref().filter(|_| is_home) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(Failure::transient)?;
        let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        commit = commit.or(header("x-repo-commit"));
        tag = tag.or(header("x-linked-etag"));
        length = length.or(header("x-linked-size").and_then(|size| size.parse().ok()));
        match (response.status().as_u16(), header("location")) {
            (status @ (200 | 206), _) => {
                let (start, total) = match header("content-range").filter(|_| status == 206) {
                    Some(range) => parse_range(&range, from)?,
                    None => (0, response.body().content_length()),
                };
                // A storage service's own tag may look like a hash, and be another one.
                let is_hub = is_home || header("x-repo-commit").is_some();
                let tag = tag.or(header("etag").filter(|_| is_hub));
                let tag =
                    tag.map(|it| it.trim_start_matches("W/").trim_matches('"').to_lowercase());
                let is_framed = header("transfer-encoding").is_some();
                let length = length.or(total);
                return Ok(Some(Answer {
                    body: response.into_body(),
                    commit,
                    length,
                    tag,
                    is_framed,
                    start,
                }));
            }
            (301..=303 | 307 | 308, Some(location)) => address = follow(&address, &location)?,
            // What is there already is as long as the file, or longer.
            (416, _) if from > 0 => return get(hub, path, 0),
            (404, _) if tag.is_none() && (is_home || commit.is_none()) => return Ok(None),
            (status @ (401 | 403), _) if is_home => bail!(
                "the hub refuses it with status {status}: the name is wrong, or the model needs a \
                 token, from `hf auth login` or in HF_TOKEN"
            ),
            (status, _) => {
                let error = Error::of(
                    ErrorKind::Io,
                    format!("{} answers with status {status}", origin(&address).1),
                );
                return Err(Failure { error, is_transient: matches!(status, 408 | 429 | 500..) });
            }
        }
    }
    bail!("it is redirected more than {MAX_REDIRECTS} times")
}

/// The start and the file's length in a `Content-Range`, which must be the one asked for.
fn parse_range(range: &str, from: u64) -> Result<(u64, Option<u64>)> {
    let is_asked = range.starts_with(&format!("bytes {from}-"));
    ensure!(is_asked, "the server sends {range:?}, where the bytes from {from} on were asked for");
    Ok((from, range.rsplit_once('/').and_then(|(_, total)| total.parse().ok())))
}

fn parse(address: &str) -> Result<Uri> {
    let is_web = |uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https"));
    let uri = address.parse().ok().filter(is_web);
    uri.ok_or_else(|| Error::new(format!("{address:?} is not an http or https address")))
}

/// Whether it is https, its host, and its port.
fn origin(address: &Uri) -> (bool, String, u16) {
    let is_secure = address.scheme_str() == Some("https");
    let port = address.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    (is_secure, address.host().unwrap_or_default().to_lowercase(), port)
}

fn follow(from: &Uri, location: &str) -> Result<Uri> {
    let scheme = from.scheme_str().unwrap_or_default();
    let site = format!("{scheme}://{}", from.authority().map_or("", |it| it.as_str()));
    let has_scheme = location.split(['/', '?']).next().is_some_and(|start| start.ends_with(':'));
    let to = parse(&match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{site}{location}"),
        [b'?', ..] => format!("{site}{}{location}", from.path()),
        _ => format!("{site}{}/{location}", from.path().rsplit_once('/').unwrap_or_default().0),
    })?;
    ensure!(origin(&to).0 || !origin(from).0, "it is redirected from https to http");
    Ok(to)
}

/// The proxy that the environment sets for `address`. One that cannot be used is an error, where
/// ureq's own choice would be to connect without it.
fn proxy(address: &Uri) -> Result<Option<Proxy>> {
    let variable = |name: &str| {
        [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| {
            let value = env::var_os(&name)?.to_string_lossy().trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        })
    };
    let names = match origin(address).0 {
        true => ["https_proxy", "all_proxy", "http_proxy"],
        false => ["http_proxy", "all_proxy", "https_proxy"],
    };
    let Some((name, value)) = names.into_iter().find_map(variable) else { return Ok(None) };
    let (_, exempt) = variable("no_proxy").unwrap_or_default();
    let exempt = exempt.split(',').map(str::trim).filter(|host| !host.is_empty());
    let matcher = exempt.fold(Proxy::builder(ProxyProtocol::Http), |it, host| it.no_proxy(host));
    if matcher.build().map_err(Error::new)?.is_no_proxy(address) {
        return Ok(None);
    }
    // The value is not shown, since it may hold a password.
    let is_http = |it: &Proxy| matches!(it.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
    match Proxy::new(&value).ok().filter(is_http) {
        None => bail!("{name} is set, but not to the address of an http or https proxy"),
        proxy => Ok(proxy),
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far sooner")]
fn agent(hub: &Hub, address: &Uri) -> Result<Agent> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy(address)?)
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(hub.timeout))
        .timeout_connect(Some(hub.timeout))
        .timeout_recv_response(Some(hub.timeout))
        .timeout_per_read(Some(hub.timeout))
        .timeout_per_write(Some(hub.timeout));
    Ok(config.build().into())
}
