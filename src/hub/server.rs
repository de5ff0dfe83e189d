//! The hub's HTTP protocol.
//!
//! hf-hub 0.5 has requests of its own, but they have no timeout, check no hash, ignore the system's
//! certificates, and hide the header that tells an absent file from an error.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::{Response, StatusCode, Uri},
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::retry::Failure;

const MAX_REDIRECTS: usize = 10;
const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
/// Git's and Git LFS's, in hex digits.
pub(super) const SHA1_DIGITS: usize = 40;
pub(super) const SHA256_DIGITS: usize = 64;

pub(super) struct Server {
    agent: Agent,
    token: Option<String>,
}

/// What the hub says of a name at a revision.
#[derive(Clone)]
pub(super) struct Entry {
    /// Some mirrors leave it out for a file that is absent.
    pub commit: Option<String>,
    /// Nothing if the commit has no such file.
    pub file: Option<Metadata>,
}

#[derive(Clone)]
pub(super) struct Metadata {
    /// The SHA-256 of a large file, or the name that Git gives a small one. Some mirrors state neither.
    pub hash: Option<String>,
    pub size: Option<u64>,
}

impl Server {
    pub fn new(token: Option<String>, timeout: Duration) -> Self {
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider builds for minutes"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let agent = Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(provider).build())
            .user_agent(USER_AGENT)
            // Sizes and ranges must count the file's own bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout));
        Self { agent: agent.build().into(), token }
    }

    /// The hub describes a large file in its redirect to the host that stores it, so that one is not followed.
    /// A 404 that is not the hub's own is a failure, unless `confirm_absent` then returns an entry.
    pub fn describe(
        &self,
        url: &str,
        confirm_absent: impl FnOnce() -> Option<Entry>,
    ) -> Result<Entry, Failure> {
        let (home, mut url, mut commit) = (origin(url), url.to_owned(), None);
        for _ in 0..MAX_REDIRECTS {
            let request = self.agent.head(&url).config().max_redirects(0).build();
            let response = call(if origin(&url) == home { self.authorized(request) } else { request })?;
            let (status, field) = (response.status(), |name| header(&response, name));
            commit = commit.or(field("x-repo-commit").filter(|commit| is_hex(commit)).map(String::from));
            let metadata = |tag, size| Metadata {
                hash: field(tag).and_then(hash_of),
                size: field(size).and_then(|size| size.parse().ok()),
            };
            let file = match field("location").filter(|_| status.is_redirection()) {
                _ if status == StatusCode::NOT_FOUND && field("x-error-code") == Some("EntryNotFound") => {
                    None
                }
                _ if status == StatusCode::NOT_FOUND && field("x-error-code").is_none() => {
                    return confirm_absent().ok_or_else(|| refusal(&response));
                }
                None if status != StatusCode::OK => return Err(refusal(&response)),
                _ if commit.is_some() && field("x-linked-etag").is_some() => {
                    let is_sized = status.is_redirection() || field("x-linked-size").is_some();
                    Some(metadata("x-linked-etag", if is_sized { "x-linked-size" } else { "content-length" }))
                }
                None => Some(metadata("etag", "content-length")),
                Some(place) => {
                    url = if place.starts_with('/') { origin(&url) + place } else { place.into() };
                    continue;
                }
            };
            if file.is_some() && commit.is_none() {
                let reason =
                    "the answer names no commit, so it is not the hub's: check HF_ENDPOINT and any proxy";
                return Err(Failure::passing(reason));
            }
            return Ok(Entry { commit, file });
        }
        Err(Failure::lasting("it redirects without end"))
    }

    /// The entry of a file that the hub's list of a commit's files, at `url`, does not have.
    pub fn unlisted(&self, url: &str, file: &str) -> Option<Entry> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }

        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let mut response =
            call(self.authorized(self.agent.get(url))).ok().filter(|it| it.status().is_success())?;
        let Listing { sha, siblings } =
            serde_json::from_slice(&response.body_mut().read_to_vec().ok()?).ok()?;
        let is_absent =
            is_hex(&sha) && !siblings.is_empty() && siblings.iter().all(|it| it.rfilename != file);
        is_absent.then_some(Entry { commit: Some(sha), file: None })
    }

    /// Asks for the file from byte `start` on. Returns the byte at which the answer starts, which is 0 if the
    /// server knows no ranges.
    pub fn fetch(&self, url: &str, start: u64) -> Result<(u64, Body), Failure> {
        let mut request = self.authorized(self.agent.get(url));
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let response = call(request)?;
        let is_asked_range = header(&response, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {start}-")));
        match response.status() {
            // No file of a model is one.
            StatusCode::OK if response.body().mime_type() == Some("text/html") => {
                Err(Failure::passing("the answer is a web page: check HF_ENDPOINT and any proxy"))
            }
            StatusCode::OK => Ok((0, response.into_body())),
            StatusCode::PARTIAL_CONTENT if is_asked_range => Ok((start, response.into_body())),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if start > 0 => {
                self.fetch(url, 0)
            }
            _ => Err(refusal(&response)),
        }
    }

    fn authorized(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

pub(super) fn is_hex(text: &str) -> bool {
    (1..=SHA256_DIGITS).contains(&text.len()) && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn hash_of(tag: &str) -> Option<String> {
    let hash = tag.trim_start_matches("W/").trim_matches('"');
    (is_hex(hash) && [SHA1_DIGITS, SHA256_DIGITS].contains(&hash.len())).then(|| hash.to_ascii_lowercase())
}

fn call(request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Failure> {
    use ureq::Error::{BadUri, Http, InvalidProxyUrl, TooManyRedirects};

    request.call().map_err(|error| match error {
        BadUri(_) | Http(_) | InvalidProxyUrl | TooManyRedirects => Failure::lasting(error),
        _ => Failure::passing(error),
    })
}

/// Why an answer with another status than was hoped for is a failure.
fn refusal(response: &Response<Body>) -> Failure {
    let gave = format!("it gave {}", response.status());
    match (response.status().as_u16(), header(response, "x-error-code")) {
        (_, Some("RevisionNotFound")) => Failure::lasting("the model has no such revision"),
        (_, Some("RepoNotFound")) | (401 | 403, _) => {
            Failure::Lasting(format!("{gave}: check the name, or set HF_TOKEN"))
        }
        // The hub gives its own 404s a code. Any other is a proxy's or a mirror's.
        (404 | 408 | 429 | 500.., _) => {
            let seconds = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
            Failure::Passing(gave, seconds.map(Duration::from_secs))
        }
        _ => Failure::Lasting(gave),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, the host and the port.
fn origin(url: &str) -> String {
    let of = |uri: Uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?));
    url.parse().ok().and_then(of).unwrap_or_default()
}
