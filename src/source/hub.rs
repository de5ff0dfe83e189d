//! Gets a model's files from the Hugging Face hub, through the cache that its other clients use.

use std::{
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::header::{AUTHORIZATION, LOCATION},
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::is_word;
use crate::durable;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const MAX_REDIRECTS: usize = 5;
const BRANCH: &str = "main";
/// A smaller download shows no progress.
const LARGE_BYTES: u64 = 16 << 20;
const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";

pub struct Hub {
    model: String,
    endpoint: String,
    token: Option<String>,
    is_offline: bool,
    /// The model's folder in the cache.
    cache: PathBuf,
    agent: Agent,
}

impl Hub {
    pub fn from_environment(model: &str) -> Self {
        let home = variable("HF_HOME").map(PathBuf::from).unwrap_or_else(|| {
            let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
            caches.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache")).join("huggingface")
        });
        let cache = Cache::new(variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let timeout = Some(Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()));
        #[allow(
            deprecated,
            reason = "it lacks post-quantum key exchange, but the other provider builds for minutes"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let agent = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        Self {
            model: model.into(),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or(DEFAULT_ENDPOINT)
                .trim_end_matches('/')
                .into(),
            token: variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token()),
            is_offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
            cache: cache.path().join(Repo::model(model.into()).folder_name()),
            agent: agent.build().into(),
        }
    }

    /// The cached files, which are all of one commit.
    pub fn folder(&self) -> PathBuf {
        self.cache.join("snapshots").join(self.pinned_commit().as_deref().unwrap_or(BRANCH))
    }

    /// Returns nothing if the model has no such file, or if the hub is off and the cache has none.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>, String> {
        if !file.split('/').all(is_word) {
            return Err(format!("{file:?} is no name for a file of {}", self.model));
        }
        let (pinned, cached) = (self.pinned_commit(), self.folder().join(file));
        if cached.is_file() {
            return Ok(Some(cached));
        }
        if pinned.as_ref().is_some_and(|commit| self.absence_mark(commit, file).exists()) {
            return Ok(None);
        }
        if self.is_offline {
            log::warn!("HF_HUB_OFFLINE is set, so {} counts as having no {file}", self.model);
            return Ok(None);
        }

        let url = |revision: &str| format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.model);
        let advice = if pinned.is_some() { ". HF_HUB_OFFLINE=1 uses the cached files alone" } else { "" };
        let failed = |error: ureq::Error| format!("{} cannot be fetched: {error}{advice}", url(BRANCH));
        let latest = self.commit(&url(BRANCH)).map_err(failed)?;
        // A model that has changed since its first file was fetched must not be mixed with its past.
        let outdated = pinned.as_deref().filter(|&pinned| latest.as_ref().is_some_and(|new| new != pinned));
        let url = url(outdated.unwrap_or(BRANCH));
        let response = self.authorized(self.agent.get(&url)).call().map_err(failed)?;
        let body = match response.status().as_u16() {
            200 => Some(response.into_body()),
            404 => None,
            401 | 403 => {
                return Err(format!("{url} gave {}: check the name, or set HF_TOKEN", response.status()));
            }
            _ => return Err(format!("{url} gave {}", response.status())),
        };
        self.keep(pinned.or(latest).as_deref(), file, body)
            .map_err(|error| format!("{url} cannot be fetched into {}: {error}", self.cache.display()))
    }

    /// Why [`get`](Self::get) returned nothing.
    pub fn lacks(&self, file: &str) -> String {
        match self.is_offline {
            true => format!("HF_HUB_OFFLINE is set and {} has no {file}", self.cache.display()),
            false => format!("{} has no such model with a {file}", self.endpoint),
        }
    }

    /// The hub states the commit in its answer to HEAD, before any redirect to another host.
    fn commit(&self, url: &str) -> Result<Option<String>, ureq::Error> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.authorized(self.agent.head(&url)).config().max_redirects(0).build().call()?;
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            match (header("x-repo-commit"), header(LOCATION.as_str())) {
                (Some(commit), _) if is_commit(commit) => {
                    return Ok(Some(commit.into()));
                }
                (None, Some(path)) if path.starts_with('/') => url = format!("{}{path}", self.endpoint),
                _ => break,
            }
        }
        Ok(None)
    }

    fn authorized(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        self.token
            .iter()
            .fold(request, |request, token| request.header(AUTHORIZATION, format!("Bearer {token}")))
    }

    fn keep(&self, commit: Option<&str>, file: &str, body: Option<Body>) -> io::Result<Option<PathBuf>> {
        if let Some(commit) = commit {
            if self.pinned_commit().is_none() {
                write_whole(&self.reference(), commit.as_bytes())?;
            }
            if body.is_none() {
                write_whole(&self.absence_mark(commit, file), io::empty())?;
            }
        }
        let Some(body) = body else { return Ok(None) };
        let progress = match body.content_length() {
            Some(length @ LARGE_BYTES..) => ProgressBar::new(length),
            _ => ProgressBar::hidden(),
        };
        let style = ProgressStyle::with_template(PROGRESS).expect("the template is valid");
        let progress = progress.with_style(style).with_finish(ProgressFinish::AndClear);
        let path = self.folder().join(file);
        write_whole(&path, progress.with_message(file.to_owned()).wrap_read(body.into_reader()))?;
        Ok(Some(path))
    }

    fn pinned_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.reference()).ok()?;
        is_commit(commit.trim()).then(|| commit.trim().into())
    }

    fn reference(&self) -> PathBuf {
        self.cache.join("refs").join(BRANCH)
    }

    fn absence_mark(&self, commit: &str, file: &str) -> PathBuf {
        self.cache.join(".no_exist").join(commit).join(file)
    }
}

fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

fn write_whole(path: &Path, mut contents: impl Read) -> io::Result<()> {
    let folder = durable::folder_of(path);
    fs::create_dir_all(folder)?;
    let mut file = durable::stage(folder, ".", ".incomplete")?;
    io::copy(&mut contents, file.as_file_mut())?;
    durable::commit(file, path)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
