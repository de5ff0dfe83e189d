//! Gets a model's files from the Hugging Face hub, all from one commit.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    mem::replace,
    path::PathBuf,
    sync::{Mutex, MutexGuard, Once, PoisonError},
    time::Duration,
};

use hf_hub::{Cache, Repo, RepoType};
use sha2::{Digest, Sha256};

use super::{
    cache::ModelCache,
    download::{TRIES, download, fault},
    name::is_safe,
    retry::retry,
    server::{Entry, SHA1_DIGITS, Server, is_hex},
};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
/// With a commit in the cache to fall back on, a user without a network should not wait long.
const TRIES_WITH_CACHE: u32 = 2;

/// The commit that each model's folder and revision stand for in this process. A model's tokenizer, weights
/// and template are opened one by one, and its branch may move in between.
static PINS: Mutex<BTreeMap<(PathBuf, String), Pin>> = Mutex::new(BTreeMap::new());

#[derive(Clone)]
struct Pin {
    commit: String,
    /// Whether the commit is the cache's because the hub did not answer.
    is_fallback: bool,
}

pub struct Hub {
    model: String,
    repo: Repo,
    endpoint: String,
    is_offline: bool,
    server: Server,
    cache: ModelCache,
    pin: RefCell<Option<Pin>>,
}

impl Hub {
    pub fn from_environment(model: &str, revision: &str) -> Self {
        let home = variable("HF_HOME").map(PathBuf::from).unwrap_or_else(|| {
            let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
            caches.unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache")).join("huggingface")
        });
        let cache = Cache::new(variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from));
        let token = variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let timeout = Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into());
        let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        let repo = Repo::with_revision(model.into(), RepoType::Model, revision.into());
        let hub = Self {
            is_offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
            server: Server::new(token, timeout),
            cache: ModelCache::new(&cache, &repo),
            pin: RefCell::default(),
            model: model.into(),
            repo,
            endpoint,
        };
        hub.pin.replace(pins().get(&hub.key()).cloned());
        hub
    }

    /// The folder of the files that [`get`](Self::get) has returned.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(self.pin.borrow().as_ref().map_or(self.repo.revision(), |pin| &pin.commit))
    }

    /// Returns nothing if the model has no such file, or if the hub is off and the cache has none.
    pub fn get(&self, file: &str) -> Result<Option<PathBuf>, String> {
        if !is_safe(file) {
            return Err(format!("{file:?} is no name for a file of {}", self.model));
        }
        let Some((Pin { commit, is_fallback }, entry)) = self.resolve(file)? else { return Ok(None) };
        let cached = self.cache.find(&commit, file);
        let path = match cached.filter(|cached| cached.is_checked || is_fallback || self.is_offline) {
            Some(cached) => cached.path,
            None if self.is_offline => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    log::warn!(
                        "HF_HUB_OFFLINE is set, so files that the cache lacks count as absent, such as {file}"
                    );
                });
                None
            }
            None => self.fetch(&commit, file, entry).map_err(|reason| match is_fallback {
                true => format!("{reason}. HF_HUB_OFFLINE=1 uses the cached files alone"),
                false => reason,
            })?,
        };
        // A branch that the cache knows stays where it is until the new commit is whole.
        if path.is_some() && self.cache.last_commit().is_none() {
            self.move_branch();
        }
        Ok(path)
    }

    /// Like [`get`](Self::get), but looks at the branch again if its commit lacks the file.
    pub fn get_newest(&self, file: &str) -> Result<Option<PathBuf>, String> {
        let was_pinned = self.pin.borrow().is_some();
        match self.get(file)? {
            None if was_pinned => {
                self.pin.take();
                pins().remove(&self.key());
                self.get(file)
            }
            found => Ok(found),
        }
    }

    /// Why [`get`](Self::get) returned nothing.
    pub fn lacks(&self, file: &str) -> String {
        let (model, revision) = (&self.model, self.repo.revision());
        match &*self.pin.borrow() {
            _ if self.is_offline => {
                format!("HF_HUB_OFFLINE is set and {} has no {file}", self.cache.folder.display())
            }
            Some(Pin { is_fallback: true, .. }) => {
                format!("{} does not answer, and the cached commit of {model} has no {file}", self.endpoint)
            }
            _ => format!("{revision} of {}/{model} has no {file}", self.endpoint),
        }
    }

    /// Moves the cache's branch to the commit whose weights have loaded, once that has each of the `sidecars`
    /// which was sought at the last one. Removes what interrupted downloads left, which was kept to be resumed.
    pub fn keep_model(&self, sidecars: impl Iterator<Item = &'static str>) {
        let last = self.cache.last_commit().filter(|last| self.cache.snapshot(last) != self.folder());
        let mut sought =
            sidecars.filter(|file| last.as_ref().is_some_and(|last| self.cache.find(last, file).is_some()));
        match sought.try_for_each(|file| self.get(file).map(drop)) {
            Ok(()) => self.move_branch(),
            Err(reason) => log::warn!("{reason}, so the earlier commit stays the one to use offline"),
        }
        self.cache.remove_leftovers();
    }

    /// Moves the cache's branch to the commit whose tokenizer has opened, unless that leaves weights behind.
    pub fn keep_tokenizer(&self) {
        if !self.cache.last_commit().is_some_and(|last| self.cache.has_weights(&last)) {
            self.move_branch();
        }
    }

    fn move_branch(&self) {
        if let (Some(pin), None) = (&*self.pin.borrow(), self.named_commit())
            && let Err(error) = self.cache.set_last_commit(&pin.commit)
        {
            log::warn!("{error}, so this commit will not be found offline");
        }
    }

    /// The commit that the revision stands for, with what the hub said of `file` if it was asked. Without a
    /// commit, `file` is absent.
    fn resolve(&self, file: &str) -> Result<Option<(Pin, Option<Entry>)>, String> {
        if let Some(pin) = self.pin.borrow().clone() {
            return Ok(Some((pin, None)));
        }
        let (commit, is_fallback, entry) = match (self.named_commit(), self.cache.last_commit()) {
            (Some(commit), _) => (commit, false, None),
            (None, None) if self.is_offline => return Ok(None),
            (None, Some(last)) if self.is_offline => (last, false, None),
            (None, last) => {
                let tries = if last.is_some() { TRIES_WITH_CACHE } else { TRIES };
                match (self.describe(self.repo.revision(), file, tries), last) {
                    (Ok(entry), _) => {
                        let Some(commit) = entry.commit.clone() else { return Ok(None) };
                        (commit, false, Some(entry))
                    }
                    (Err(reason), None) => return Err(reason),
                    (Err(reason), Some(last)) => {
                        log::warn!("{reason}. The cached commit {last} is used");
                        (last, true, None)
                    }
                }
            }
        };
        // Another thread may have been first.
        let pin = pins().entry(self.key()).or_insert(Pin { commit, is_fallback }).clone();
        self.pin.replace(Some(pin.clone()));
        let entry = entry.filter(|entry| entry.commit.as_ref() == Some(&pin.commit));
        Ok(Some((pin, entry)))
    }

    /// Brings the cache to what the hub says of a file.
    fn fetch(&self, commit: &str, file: &str, entry: Option<Entry>) -> Result<Option<PathBuf>, String> {
        let entry = entry.map_or_else(|| self.describe(commit, file, TRIES), Ok)?;
        let url = self.url(commit, file);
        if let Some(other) = entry.commit.filter(|stated| stated != commit) {
            return Err(format!("{url} gave a file of another commit, {other}"));
        }
        let Some(metadata) = entry.file else {
            return self.cache.set_absent(commit, file).map(|()| None).map_err(|error| error.to_string());
        };
        let blob = metadata.hash.clone().unwrap_or_else(|| format!("{:x}", Sha256::digest(&url)));
        let path = self.cache.add(
            [commit, file, &blob],
            |found| fault(found, &metadata).is_ok_and(|fault| fault.is_none()),
            |start| download(&self.server, &url, &metadata, start),
        );
        path.map(Some)
    }

    fn describe(&self, revision: &str, file: &str, tries: u32) -> Result<Entry, String> {
        let url = self.url(revision, file);
        let listing = format!("{}/api/models/{}/revision/{}", self.endpoint, self.model, escaped(revision));
        // Some mirrors answer every absent file with a bare 404. A stray one does not come twice.
        let mut has_seen_one = false;
        retry(&url, tries, || {
            let confirm =
                || replace(&mut has_seen_one, true).then(|| self.server.unlisted(&listing, file))?;
            self.server.describe(&url, confirm)
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.model, escaped(revision))
    }

    fn named_commit(&self) -> Option<String> {
        let revision = self.repo.revision();
        (revision.len() == SHA1_DIGITS && is_hex(revision)).then(|| revision.to_ascii_lowercase())
    }

    fn key(&self) -> (PathBuf, String) {
        (self.cache.folder.clone(), self.repo.revision().into())
    }
}

fn escaped(revision: &str) -> String {
    revision.replace('/', "%2F")
}

fn pins() -> MutexGuard<'static, BTreeMap<(PathBuf, String), Pin>> {
    PINS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
