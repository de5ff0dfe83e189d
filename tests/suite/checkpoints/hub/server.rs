//! A hub on the loopback address, which fails as it is told to.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// With leave to try again at once, and without the hub's headers.
    Status(u16),
    /// A sign-in page with status 200.
    Page,
    /// The connection closes before any answer.
    Reset,
    /// Zeros in place of some bytes.
    Hole,
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// The same, in an answer that states no length.
    CutUnseen(usize),
    /// After this many bytes, nothing comes while `State::is_stalling` holds.
    Stall(usize),
    IgnoredRange,
    /// An `ETag` that is no hash.
    NoHash,
}

#[derive(Default)]
pub struct State {
    commits: BTreeMap<String, Files>,
    /// For each model and revision.
    references: BTreeMap<[String; 2], String>,
    /// Each strikes the first request that has its method and file.
    faults: Vec<(&'static str, String, Fault)>,
    /// The files that take the place of `main`'s once the file of this name has been downloaded.
    pub next_commit: Option<(&'static str, Files)>,
    pub is_stalling: bool,
    pub is_down: bool,
    /// Whether an absent file gets a 404 without the hub's headers.
    pub is_mirror: bool,
    /// The method, the file and the first byte of each request.
    pub requests: Vec<(String, String, usize)>,
}

#[derive(Clone)]
pub struct Server {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { address: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let shared = server.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = shared.clone();
                thread::spawn(move || server.answer(stream));
            }
        });
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Returns the commit.
    pub fn publish(&self, model: &str, revision: &str, files: Files) -> String {
        self.state().publish(model, revision, files)
    }

    pub fn fail(&self, method: &'static str, file: &str, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.extend(faults.into_iter().map(|fault| (method, file.into(), fault)));
    }

    /// Drops the faults that have not struck, and returns their number.
    pub fn mend(&self) -> usize {
        self.state().faults.drain(..).count()
    }

    /// The first byte of each download of the file.
    pub fn downloads(&self, file: &str) -> Vec<usize> {
        let state = self.state();
        state
            .requests
            .iter()
            .filter(|(method, name, _)| method == "GET" && name == file)
            .map(|it| it.2)
            .collect()
    }

    fn answer(&self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let Some((head, body, fault)) = self.state().answer(&request, &self.address) else { return };
        let length = match fault {
            Some(Fault::CutUnseen(_)) => String::new(),
            _ => format!("Content-Length: {}\r\n", body.len()),
        };
        let body = if request[0].starts_with("HEAD") { &[][..] } else { &body };
        let (first, rest) = match fault {
            Some(Fault::Cut(bytes) | Fault::CutUnseen(bytes)) => (&body[..bytes], &[][..]),
            Some(Fault::Stall(bytes)) => body.split_at(bytes),
            _ => (body, &[][..]),
        };
        // The client may have hung up.
        let _ = stream.write_all(
            &[format!("HTTP/1.1 {head}\r\n{length}Connection: close\r\n\r\n").as_bytes(), first].concat(),
        );
        while !rest.is_empty() && self.state().is_stalling {
            thread::sleep(Duration::from_millis(5));
        }
        let _ = stream.write_all(rest);
    }
}

impl State {
    fn publish(&mut self, model: &str, revision: &str, files: Files) -> String {
        let commit = format!("{:040x}", 0xc0ffee00 + self.commits.len());
        self.commits.insert(commit.clone(), files);
        for revision in [&revision.replace('/', "%2F"), &commit] {
            self.references.insert([model.into(), revision.clone()], commit.clone());
        }
        commit
    }

    /// The status with its headers, the body, and what goes wrong in sending that.
    fn answer(&mut self, request: &[String], address: &str) -> Option<(String, Vec<u8>, Option<Fault>)> {
        let [method, path, _] = Vec::from_iter(request.first()?.split(' '))[..] else {
            panic!("{request:?}")
        };
        let field =
            |name| request.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()));
        let (is_stored, path) = path.strip_prefix("/storage").map_or((false, path), |path| (true, path));
        if let Some((model, revision)) =
            path.strip_prefix("/api/models/").and_then(|rest| rest.split_once("/revision/"))
        {
            let commit = self.references.get(&[model.into(), revision.into()])?;
            let files = Vec::from_iter(
                self.commits[commit].keys().map(|name| serde_json::json!({"rfilename": name})),
            );
            return Some((
                "200 OK".into(),
                serde_json::json!({"sha": commit, "siblings": files}).to_string().into(),
                None,
            ));
        }
        let (model, rest) = path[1..].split_once("/resolve/").unwrap();
        let (revision, file) = rest.split_once('/').unwrap();
        let empty = |head: String| Some((head, Vec::new(), None));
        let refused = |status, code| empty(format!("{status} No\r\nX-Error-Code: {code}"));
        match model {
            _ if self.is_down => return None,
            "renamed" => return empty(format!("307 Moved\r\nLocation: /own/model/resolve/{rest}")),
            "own/gated" if field("authorization: bearer ").is_none_or(|token| token != "made-up") => {
                return refused(401, "GatedRepo");
            }
            _ if !self.references.keys().any(|[known, _]| known == model) => {
                return refused(401, "RepoNotFound");
            }
            _ => {}
        }
        let Some(commit) = self.references.get(&[model.into(), revision.into()]).cloned() else {
            return refused(404, "RevisionNotFound");
        };
        let body = self.commits[&commit].get(file).cloned();
        let is_large = [".safetensors", ".pth", ".bin"].iter().any(|ending| file.ends_with(ending));
        let tag = body
            .as_ref()
            .map(|body| if is_large { format!("{:x}", Sha256::digest(body)) } else { git_hash(body) });
        let redirect = body.as_ref().filter(|_| is_large && !is_stored).map(|body| {
            let linked =
                format!("X-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}", tag.as_ref().unwrap(), body.len());
            format!("302 Found\r\nX-Repo-Commit: {commit}\r\n{linked}\r\nLocation: {address}/storage{path}")
        });
        if let (Some(redirect), "GET") = (&redirect, method) {
            return empty(redirect.clone());
        }

        let start = field("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((method.into(), file.into(), start));
        let place = self.faults.iter().position(|(struck, name, _)| *struck == method && name == file);
        let fault = place.map(|place| self.faults.remove(place).2);
        if let Some((_, files)) = self.next_commit.take_if(|(last, _)| method == "GET" && *last == file) {
            self.publish(model, "main", files);
        }
        match (fault, redirect) {
            (Some(Fault::Reset), _) => return None,
            (Some(Fault::Status(status)), _) => return empty(format!("{status} No\r\nRetry-After: 0")),
            (Some(Fault::Page), _) => {
                return Some((
                    "200 OK\r\nContent-Type: text/html".into(),
                    b"<html>Sign in</html>".into(),
                    None,
                ));
            }
            (_, Some(redirect)) => return empty(redirect),
            _ => {}
        }
        let Some((mut body, tag)) =
            body.zip(tag.map(|tag| if fault == Some(Fault::NoHash) { "v1".into() } else { tag }))
        else {
            if self.is_mirror {
                return empty("404 No".into());
            }
            return empty(format!("404 No\r\nX-Repo-Commit: {commit}\r\nX-Error-Code: EntryNotFound"));
        };
        let (size, headers) = (body.len(), format!("X-Repo-Commit: {commit}\r\nETag: \"{tag}\""));
        if fault == Some(Fault::Hole) {
            body[size - size / 4..][..size / 8].fill(0);
        }
        if start == 0 || fault == Some(Fault::IgnoredRange) {
            return Some((format!("200 OK\r\n{headers}"), body, fault));
        }
        let range = format!("Content-Range: bytes {start}-{}/{size}", size - 1);
        Some((format!("206 Partial\r\n{headers}\r\n{range}"), body.split_off(start), fault))
    }
}

pub fn git_hash(contents: &[u8]) -> String {
    format!("{:x}", Sha1::digest([format!("blob {}\0", contents.len()).as_bytes(), contents].concat()))
}
