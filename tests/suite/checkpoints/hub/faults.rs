//! Servers that fail, processes that die, and caches that hold an earlier failure.

use std::{
    fs::{self, File},
    thread,
    time::{Duration, Instant},
};

use super::{
    Hub, answers, assert_says, loaded, published,
    server::Fault::{self, *},
};

const WEIGHTS: &str = "model.safetensors";
const GENERATION: &str = "generation_config.json";
const TASKS: &str = "locate own/model; load own/model";

fn whole() -> String {
    format!("config.json {GENERATION}\n{}", loaded("mamba2"))
}

/// The cases mostly wait, so they run at once.
fn each<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(|| check(case)))));
}

#[track_caller]
fn wait_until(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happens");
        thread::sleep(Duration::from_millis(5));
    }
}

fn has_part_of(hub: &Hub, bytes: u64) -> bool {
    hub.cached(".incomplete").iter().any(|path| fs::metadata(path).is_ok_and(|file| file.len() == bytes))
}

#[test]
fn one_fault_of_any_kind_is_overcome() {
    let anywhere = [Status(404), Status(429), Status(503), Page, Reset];
    let in_a_body = [Hole, Cut(100), CutUnseen(100)];
    let cases = anywhere.map(|fault| ("HEAD", fault)).into_iter();
    each(
        cases.chain(anywhere.into_iter().chain(in_a_body).map(|fault| ("GET", fault))),
        |(method, fault)| {
            let hub = Hub::new();
            ["config.json", GENERATION, WEIGHTS]
                .iter()
                .for_each(|file| hub.server.fail(method, file, [fault]));
            assert_eq!((hub.run(TASKS), hub.server.mend()), (whole(), 0), "{fault:?} on {method}");
        },
    );
}

#[test]
fn a_mirror_s_bare_404_means_absent_if_the_list_of_files_agrees() {
    let hub = Hub::new();
    hub.server.state().is_mirror = true;
    assert_eq!(hub.run(TASKS), whole());
}

#[test]
fn a_lasting_fault_is_an_error_and_is_not_cached() {
    let cases = [
        ("GET", WEIGHTS, Hole, "is damaged: its hash is"),
        ("GET", GENERATION, Hole, "is damaged: its hash is"),
        ("GET", GENERATION, Page, "is a web page"),
        ("GET", GENERATION, Status(404), "404"),
        ("GET", WEIGHTS, CutUnseen(0), "broke off"),
        ("HEAD", "config.json", Page, "is not the hub's"),
        ("HEAD", GENERATION, Status(404), "404"),
        ("HEAD", GENERATION, Status(429), "429"),
        ("HEAD", WEIGHTS, Status(500), "500"),
    ];
    each(cases, |(method, file, fault, cause)| {
        let hub = Hub::new();
        hub.server.fail(method, file, [fault; 20]);
        let task = if file == GENERATION { "locate own/model" } else { "load own/model" };
        assert_says(&hub.run(task), &[file, "cannot be fetched", cause]);
        assert!(
            hub.cached(&format!("/{file}")).is_empty() && hub.cached(".incomplete").is_empty(),
            "{fault:?}"
        );
        hub.server.mend();
        let mended = hub.run(TASKS);
        assert_says(&mended, &[GENERATION, &loaded("mamba2")]);
    });
}

#[test]
fn a_download_goes_on_where_it_broke_off() {
    let many = Vec::from_iter((0..=8).map(|part| part * 500));
    let cases: [(&[Fault], &[usize]); 4] = [
        (&[Cut(500); 8], &many),
        (&[Cut(1000), IgnoredRange], &[0, 1000]),
        // Nothing shows which part has the hole.
        (&[Cut(1000), Hole], &[0, 1000, 0]),
        (&[Stall(1000)], &[0, 1000]),
    ];
    each(cases, |(faults, starts)| {
        let hub = Hub::new();
        hub.server.state().is_stalling = true;
        hub.server.fail("GET", WEIGHTS, faults.iter().copied());
        let timeout = if faults == [Stall(1000)] { "3" } else { "" };
        assert_eq!(answers(hub.start(TASKS, &[("HF_HUB_DOWNLOAD_TIMEOUT", timeout)])), whole());
        assert_eq!(hub.server.downloads(WEIGHTS), starts, "{faults:?}");
        hub.server.state().is_stalling = false;
    });
}

#[test]
fn several_processes_download_a_file_once() {
    let hub = Hub::new();
    hub.server.state().is_stalling = true;
    hub.server.fail("GET", WEIGHTS, [Stall(1000)]);
    let ranks = [(); 4].map(|()| hub.start("load own/model", &[]));
    let asks = |(method, file, _): &&(String, String, _)| method == "HEAD" && file == WEIGHTS;
    wait_until(|| hub.server.state().requests.iter().filter(asks).count() == ranks.len());
    hub.server.state().is_stalling = false;
    assert_eq!(ranks.map(answers), [(); 4].map(|()| loaded("mamba2")));
    assert_eq!(["config.json", WEIGHTS].map(|file| hub.server.downloads(file)), [[0], [0]]);
}

#[test]
fn what_a_killed_download_left_is_resumed_or_removed() {
    for (next, starts) in [("mamba2", [0, 1000]), ("rwkv7", [0, 0])] {
        let hub = Hub::new();
        hub.server.state().is_stalling = true;
        hub.server.fail("GET", WEIGHTS, [Stall(1000)]);
        let mut killed = hub.start("load own/model", &[]);
        wait_until(|| has_part_of(&hub, 1000));

        // A live download is no leftover.
        hub.server.publish("own/model", "other", published("mamba_ssm_f16"));
        assert_eq!(hub.run("load own/model@other"), loaded("mamba_ssm_f16"));
        assert!(has_part_of(&hub, 1000));

        killed.kill().and_then(|()| killed.wait()).unwrap();
        File::create(hub.cache(&format!("snapshots/{}/.a1B2c3.incomplete", hub.commit))).unwrap();
        hub.server.publish("own/model", "main", published(next));
        assert_eq!(hub.run("load own/model"), loaded(next));
        assert_eq!((hub.server.downloads(WEIGHTS), hub.cached(".incomplete")), (starts.into(), Vec::new()));
        hub.server.state().is_stalling = false;
    }
}

/// The first release kept plain files that it had not checked, and took any 404 for an absent file.
#[test]
#[cfg(unix)]
fn a_cache_of_the_first_release_is_kept_where_it_is_right() {
    let (hub, mut files) = (Hub::new(), published("mamba2"));
    let write = |path: String, bytes: &[u8]| {
        fs::create_dir_all(hub.cache(&path).parent().unwrap()).unwrap();
        fs::write(hub.cache(&path), bytes).unwrap();
    };
    let snapshot = |file: &str| format!("snapshots/{}/{file}", hub.commit);
    write("refs/main".into(), hub.commit.as_bytes());
    ["config.json", WEIGHTS].iter().for_each(|&file| write(snapshot(file), &files[file]));
    assert_eq!(answers(hub.start("load own/model", super::OFFLINE)), loaded("mamba2"));

    let weights = files.get_mut(WEIGHTS).unwrap();
    weights.iter_mut().rev().take(400).for_each(|byte| *byte = 0);
    write(snapshot(WEIGHTS), weights);
    write(snapshot("chat_template.jinja"), b"<html>Sign in</html>");
    write(format!(".no_exist/{}/{GENERATION}", hub.commit), b"");
    assert_eq!(hub.run(TASKS), format!("config.json {GENERATION} {WEIGHTS}\n{}", loaded("mamba2")));
    assert_eq!(["config.json", WEIGHTS].map(|file| hub.server.downloads(file).len()), [0, 1]);
    assert!(!hub.cache(&format!(".no_exist/{}/{GENERATION}", hub.commit)).exists());
}

#[test]
fn a_mirror_that_states_no_hash_is_held_to_its_size() {
    let hub = Hub::new();
    hub.server.fail("HEAD", GENERATION, [NoHash]);
    hub.server.fail("GET", GENERATION, [Page, CutUnseen(50)]);
    assert_eq!(hub.run(TASKS), whole());
    let cached = fs::read(hub.cache(&format!("snapshots/{}/{GENERATION}", hub.commit))).unwrap();
    assert_eq!(cached, published("mamba2")[GENERATION]);
}
