//! Models by name, from a server on this machine.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
};

use burn_recurrent::{checkpoints::locate, data::Tokenizer};
use tempfile::tempdir;

use super::{assert_same, case, files, load};
use crate::{blocks::harness::refused, support::in_fresh_process_with};

const SHARD: &str = "model-00002-of-00002.safetensors";

/// Serves each fixture as `own/NAME`, and these with the sharded one's files:
///
/// - `own/moving`, whose branch moves on to other files once its index has been fetched;
/// - `own/flaky`, whose first download of the last shard breaks off.
///
/// Every model has a tokenizer. Returns the address, and the paths that have been downloaded.
fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, downloads) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, log) = (format!("http://{}", listener.local_addr().unwrap()), downloads.clone());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let [method, path, _] = Vec::from_iter(request[0].split(' '))[..] else { panic!("{request:?}") };
            let ["", "own", model, "resolve", revision, file] = Vec::from_iter(path.split('/'))[..] else {
                panic!("{path}")
            };
            let mut log = log.lock().unwrap();
            let has_moved = log.contains(&format!("/own/{model}/resolve/main/model.safetensors.index.json"));
            let commit = if model == "moving" && revision == "main" && has_moved { "bbbb" } else { "aaaa" };
            let folder = case(if ["moving", "flaky"].contains(&model) { "qwen3_5_sharded" } else { model });
            let body = match file {
                _ if commit == "bbbb" => Some(b"of another model".into()),
                "tokenizer.json" => fs::read("tests/suite/data/samples/llama-like.json").ok(),
                _ => fs::read(folder.join(file)).ok(),
            };
            let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let headers =
                format!("X-Repo-Commit: {commit}\r\nContent-Length: {}\r\nConnection: close", body.len());
            write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n").unwrap();
            if method == "GET" && !body.is_empty() {
                let breaks = model == "flaky" && file == SHARD && !log.contains(&path.into());
                log.push(path.into());
                stream.write_all(&body[..if breaks { 1000 } else { body.len() }]).unwrap();
            }
        }
    });
    (address, downloads)
}

fn use_the_hub() {
    for name in ["qwen3_5_sharded", "mamba_ssm_f16"] {
        assert_same(&load(format!("own/{name}")).unwrap(), &load(case(name)).unwrap());
    }
    let pth = "own/rwkv7_pth_bf16/model.pth";
    assert_same(&load(pth).unwrap(), &load(case("rwkv7_pth_bf16")).unwrap());
    assert_eq!(Tokenizer::open(pth).unwrap().end_token(), 2);
    assert_eq!(
        Vec::from_iter(files(locate("own/mamba2").unwrap()).keys()),
        ["config.json", "generation_config.json"]
    );
    refused(load("own/rwkv7_pth_bf16"), &["config.json", "owner/name/file.pth"]);
    refused(load("own/rwkv7_pth_bf16/other.pth"), &["is not a file or a folder", "other.pth"]);
    refused(locate("own/absent"), &["own/absent", "config.json"]);
    // These are mistyped paths.
    for path in ["absent", "tests/absent", "absent.pth", "own/absent.pth", "own/absent/folder"] {
        refused(load(path), &[path, "os error"]);
    }

    if env::var("HF_HUB_OFFLINE").unwrap().is_empty() {
        refused(load("own/flaky"), &[SHARD, "cannot be fetched"]);
        assert!(
            files(locate("own/flaky").unwrap()).keys().all(|file| !file.starts_with('.') && file != SHARD)
        );
    }
    for name in ["own/flaky", "own/moving"] {
        assert_same(&load(name).unwrap(), &load(case("qwen3_5_sharded")).unwrap());
    }
}

#[test]
fn a_model_is_fetched_once_whole_and_from_one_commit() {
    let (home, (address, downloads)) = (tempdir().unwrap(), serve());
    for offline in ["", "1"] {
        let variables = [
            ("HF_ENDPOINT", &*address),
            ("HF_HOME", home.path().to_str().unwrap()),
            ("HF_HUB_CACHE", ""),
            ("HF_TOKEN", ""),
            ("HF_HUB_OFFLINE", offline),
            ("NO_PROXY", "127.0.0.1"),
        ];
        let test = concat!(module_path!(), "::a_model_is_fetched_once_whole_and_from_one_commit");
        let work = || {
            use_the_hub();
            String::new()
        };
        let Some(_) = in_fresh_process_with(test, &variables, work) else { return };
    }
    let downloads = downloads.lock().unwrap();
    let times = |path: &String| downloads.iter().filter(|&other| other == path).count();
    let repeated = Vec::from_iter(downloads.iter().filter(|path| times(path) > 1));
    assert_eq!(repeated, [&format!("/own/flaky/resolve/main/{SHARD}"); 2]);
    assert!(downloads.contains(&format!("/own/moving/resolve/aaaa/{SHARD}")));
}
