//! A process that dies, or runs out of disk, while it builds the cache spoils nothing.
#![cfg(unix)]

use std::{
    env,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use burn_recurrent::data::{CorpusConfig, Tokenizer};

use super::{Folder, byte_tokens, novel, tokens};

const FOLDER: &str = "TEST_DATA_FOLDER";
const PAUSE: &str = "TEST_PAUSE_AT";
const SAYS: &str = "the builder says: ";

/// In a process that [`start_builder`] started, builds the cache and returns true.
fn is_builder() -> bool {
    let Some(folder) = env::var_os(FOLDER).map(PathBuf::from) else { return false };
    let (pause, mut calls): (usize, _) = (env::var(PAUSE).unwrap().parse().unwrap(), 0);
    let config = CorpusConfig::new([folder.join("a.txt")]).with_cache(folder.join("cache"));
    let result = config.open_with_progress(&Tokenizer::bytes(), |_, _| {
        calls += 1;
        if calls == pause {
            println!("{SAYS}paused");
            thread::sleep(Duration::from_secs(600));
        }
    });
    println!("{SAYS}{}", result.map_or_else(|error| error.to_string(), |_| "done".into()));
    true
}

/// Returns the process, and the first thing that it says.
fn start_builder(test: &str, folder: &Folder, pause: usize, limits: &str) -> (Child, String) {
    let mut child = Command::new("sh")
        .args(["-c", &format!("{limits}\nexec \"$@\""), "sh"])
        .arg(env::current_exe().unwrap())
        .args([&format!("data::interruptions::{test}"), "--exact", "--nocapture"])
        .env(FOLDER, folder.path(""))
        .env(PAUSE, pause.to_string())
        .env("RAYON_NUM_THREADS", "1")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    let said = lines.find_map(|line| Some(line.unwrap().split_once(SAYS)?.1.to_owned())).unwrap();
    (child, said)
}

fn check_recovery(folder: &Folder, text: &str) {
    let corpus = folder.config([folder.path("a.txt")]).open(&Tokenizer::bytes()).unwrap();
    assert!(tokens(&corpus) == byte_tokens(&[text]));
    assert_eq!(folder.cached(".partial").len(), 0);
}

#[test]
fn one_that_waits_takes_over_from_a_killed_builder() {
    if is_builder() {
        return;
    }
    let text = novel().repeat(6);
    for pause in [1, 3, 6] {
        let folder = Folder::new();
        folder.write("a.txt", &text);
        let (mut child, said) =
            start_builder("one_that_waits_takes_over_from_a_killed_builder", &folder, pause, "");
        let files = [".partial", ".tokens"].map(|part| folder.cached(part).len());
        thread::scope(|scope| {
            scope.spawn(|| check_recovery(&folder, &text));
            child.kill().unwrap();
            child.wait().unwrap();
        });
        assert_eq!((&*said, files), ("paused", [1, 0]));
    }
}

#[test]
fn a_full_disk_gives_an_error_and_leaves_no_tokens() {
    if is_builder() {
        return;
    }
    let (folder, text) = (Folder::new(), novel().repeat(6));
    folder.write("a.txt", &text);
    let limits = "trap '' XFSZ; ulimit -f 100";
    let (mut child, said) =
        start_builder("a_full_disk_gives_an_error_and_leaves_no_tokens", &folder, 0, limits);
    assert!(child.wait().unwrap().success());
    assert!(said.contains(".tokens: File too large"), "{said}");
    assert_eq!([".partial", ".tokens"].map(|part| folder.cached(part).len()), [0, 0]);
    check_recovery(&folder, &text);
}
