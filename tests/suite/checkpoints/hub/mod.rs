//! Models by name, from a server on this machine. Each user of it is a process of its own.

mod faults;
mod server;
mod updates;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use burn_recurrent::{
    checkpoints::{locate, open_tokenizer},
    data::Tokenizer,
    models::LanguageModel,
};
use tempfile::{TempDir, tempdir};
use walkdir::WalkDir;

use self::server::{Files, Server};
use super::{case, files, load};
use crate::blocks::harness::weights;

/// What a child process is to do: `load`, `locate`, `own-tokenizer` or `tokenizer` and a name, with `;` between several.
const TASKS: &str = "TEST_HUB_TASKS";
/// The test that does it.
const HOST: &str = "checkpoints::hub::every_kind_of_source_is_fetched_once_and_then_works_offline";
const ANSWER: &str = "ANSWER ";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

/// A server with the Mamba2 fixture as `own/model`, and an empty cache.
struct Hub {
    server: Server,
    home: TempDir,
    commit: String,
}

impl Hub {
    fn new() -> Self {
        let server = Server::new();
        Self {
            commit: server.publish("own/model", "main", published("mamba2")),
            server,
            home: tempdir().unwrap(),
        }
    }

    fn start(&self, tasks: &str, variables: &[(&str, &str)]) -> Child {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([HOST, "--exact", "--nocapture"]).env(TASKS, tasks).env("NO_PROXY", "127.0.0.1");
        command.env("HF_ENDPOINT", &self.server.address).env("HF_HOME", self.home.path());
        command.envs(["HF_HUB_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"].map(|name| (name, "")));
        command.envs(variables.iter().copied()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn run(&self, tasks: &str) -> String {
        answers(self.start(tasks, &[]))
    }

    fn cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--own--model").join(path)
    }

    /// The cache's paths that hold this text.
    fn cached(&self, part: &str) -> Vec<PathBuf> {
        let paths = WalkDir::new(self.home.path()).into_iter().flatten().map(|entry| entry.into_path());
        paths.filter(|path| path.to_str().unwrap().contains(part)).collect()
    }
}

/// A line for each task.
#[track_caller]
fn answers(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    Vec::from_iter(text.lines().filter_map(|line| Some(line.split_once(ANSWER)?.1))).join("\n")
}

fn perform(task: &str) -> anyhow::Result<String> {
    Ok(match task.trim().split_once(' ').unwrap() {
        ("load", name) => digest(&load(name)?),
        ("locate", name) => Vec::from_iter(files(locate(name)?).into_keys()).join(" "),
        ("own-tokenizer", name) => open_tokenizer(name, None)?.fingerprint().into(),
        (_, name) => format!("ends in {}", Tokenizer::open(name)?.end_token()),
    })
}

fn digest(model: &LanguageModel) -> String {
    let values = weights(model).into_values().flat_map(|array| array.values).flat_map(f64::to_le_bytes);
    format!("weights {:08x}", crc32fast::hash(&Vec::from_iter(values)))
}

/// What loading the fixture gives.
fn loaded(name: &str) -> String {
    digest(&load(case(name)).unwrap())
}

/// A fixture's files, and a tokenizer.
fn published(name: &str) -> Files {
    let mut files = files(case(name));
    files.insert("tokenizer.json".into(), fs::read("tests/suite/data/samples/llama-like.json").unwrap());
    files
}

#[track_caller]
fn assert_says(answer: &str, phrases: &[&str]) {
    assert!(phrases.iter().all(|phrase| answer.contains(phrase)), "{answer:?} lacks one of {phrases:?}");
}

#[test]
fn every_kind_of_source_is_fetched_once_and_then_works_offline() {
    if let Ok(tasks) = env::var(TASKS) {
        for task in tasks.split(';') {
            println!("{ANSWER}{}", perform(task).unwrap_or_else(|error| error.to_string()));
        }
        return;
    }

    let (hub, names) = (Hub::new(), ["qwen3_5_sharded", "mamba_ssm_f16", "rwkv7_pth_bf16"]);
    for name in names {
        hub.server.publish(&format!("own/{name}"), "main", published(name));
    }
    let tasks = "load own/qwen3_5_sharded; load own/mamba_ssm_f16; load own/rwkv7_pth_bf16/model.pth; \
                 tokenizer own/rwkv7_pth_bf16/model.pth; locate own/model; tokenizer renamed";
    let want = names.map(loaded).join("\n") + "\nends in 2\nconfig.json generation_config.json\nends in 2";
    assert_says(&answers(hub.start("load own/model", OFFLINE)), &["HF_HUB_OFFLINE is set"]);
    assert!(hub.server.state().requests.is_empty());
    assert_eq!(hub.run(tasks), want);

    // A later process asks once for each model's branch, and needs no answer.
    hub.server.state().requests.clear();
    assert_eq!(hub.run(tasks), want);
    assert_eq!(Vec::from_iter(hub.server.state().requests.drain(..).map(|request| request.0)), ["HEAD"; 5]);
    assert_eq!(answers(hub.start(tasks, OFFLINE)), want);
    assert!(hub.server.state().requests.is_empty());
    hub.server.state().is_down = true;
    assert_eq!(hub.run(tasks), want);

    // The hub's other clients read this layout. Git gives "hello\n" this name.
    assert_eq!(server::git_hash(b"hello\n"), "ce013625030ba8dba906f756967f9e9ca394464a");
    assert_eq!(fs::read_to_string(hub.cache("refs/main")).unwrap(), hub.commit);
    let config = hub.cache(&format!("snapshots/{}/config.json", hub.commit));
    let blob = Path::new("../../blobs").join(server::git_hash(&fs::read(&config).unwrap()));
    assert!(cfg!(not(unix)) || fs::read_link(config).unwrap() == blob);
}

#[test]
fn a_wrong_name_is_explained_and_a_token_is_sent() {
    let hub = Hub::new();
    hub.server.publish("own/pth", "main", published("rwkv7_pth_bf16"));
    let mut gated = published("mamba2");
    gated.insert("tokenizer_config.json".into(), br#"{"eos_token": "<s>"}"#.into());
    hub.server.publish("own/gated", "main", gated);
    for (task, phrases) in [
        ("load own/pth", &["config.json", "owner/name/file.pth"][..]),
        ("load own/pth/other.pth", &["is not a file or a folder", "has no other.pth"]),
        ("locate own/absent", &["own/absent", "check the name"]),
        ("load own/model@v9", &["no such revision"]),
        ("tokenizer own/gated", &["gave 401 Unauthorized: check the name, or set HF_TOKEN"]),
    ] {
        assert_says(&hub.run(task), phrases);
    }
    assert_eq!(answers(hub.start("tokenizer own/gated", &[("HF_TOKEN", "made-up")])), "ends in 1");

    // These are mistyped paths.
    hub.server.state().requests.clear();
    for path in
        ["absent", "tests/absent", "absent.pth", "own/absent.pth", "own/absent/folder", "own/model@../x"]
    {
        assert_says(&hub.run(&format!("load {path}")), &[path, "os error"]);
    }
    assert!(hub.server.state().requests.is_empty());
}

#[test]
fn a_process_keeps_to_one_commit_and_the_next_follows_the_branch() {
    let hub = Hub::new();
    hub.server.state().next_commit = Some(("tokenizer.json", published("rwkv7")));
    assert_eq!(hub.run("tokenizer own/model; load own/model"), format!("ends in 2\n{}", loaded("mamba2")));
    assert_eq!(hub.run("tokenizer own/model; load own/model"), format!("ends in 2\n{}", loaded("rwkv7")));
    assert_eq!(hub.server.downloads("tokenizer.json"), [0], "both commits have the same blob");
    assert_eq!(answers(hub.start("load own/model", OFFLINE)), loaded("rwkv7"));
}

#[test]
fn a_file_that_is_added_later_is_found() {
    let (hub, mut files) = (Hub::new(), published("mamba2"));
    assert_says(&hub.run("load own/model/new.pth; locate own/model"), &["has no new.pth"]);
    files.insert("chat_template.jinja".into(), "{{ messages }}".into());
    hub.server.publish("own/model", "main", files.clone());
    files.insert("new.pth".into(), fs::read(case("rwkv7_pth_bf16/model.pth")).unwrap());
    hub.server.state().next_commit = Some(("chat_template.jinja", files));
    let answer = hub.run("locate own/model; load own/model/new.pth");
    assert_says(&answer, &["chat_template.jinja", &loaded("rwkv7_pth_bf16")]);
}

#[test]
fn a_revision_can_be_named() {
    let hub = Hub::new();
    hub.server.publish("own/model", "main", published("rwkv7"));
    hub.server.publish("own/model", "v1.0", published("gated_deltanet"));
    hub.server.publish("own/model", "refs/pr/3", published("rwkv7_pth_bf16"));
    let names = [&hub.commit, "v1.0", "v1.0/model.safetensors", "refs/pr/3/model.pth", "main"];
    let tasks = names.map(|name| format!("load own/model@{name}")).join(";");
    let want =
        ["mamba2", "gated_deltanet", "gated_deltanet", "rwkv7_pth_bf16", "rwkv7"].map(loaded).join("\n");
    assert_eq!(hub.run(&tasks), want);
    assert_eq!(answers(hub.start(&tasks, OFFLINE)), want);
}

#[test]
fn every_kind_of_saved_tokenizer_is_fetched() {
    for name in ["bytes", "tests/suite/data/samples/llama-like.json", "tests/suite/data/samples/world.txt"] {
        let (tokenizer, folder, hub) = (Tokenizer::open(name).unwrap(), tempdir().unwrap(), Hub::new());
        tokenizer.save(&folder).unwrap();
        let mut all = published("mamba2");
        all.extend(files(&folder));
        all.insert("tokenizer_config.json".into(), br#"{"eos_token": "<s>"}"#.into());
        hub.server.publish("own/model", "main", all.clone());
        hub.server.publish("own/other", "main", all);
        let want = format!("{}\nends in {}", tokenizer.fingerprint(), tokenizer.end_token());
        assert_eq!(hub.run("own-tokenizer own/model; tokenizer own/other"), want, "{name}");
    }
}
