//! Memory does not grow with the corpus. With larger sizes, this measures the figures in `docs/data.md`.
#![cfg(target_os = "linux")]

use std::{
    env,
    fs::{self, File},
    io::Write,
    path::Path,
    time::Instant,
};

use burn_recurrent::data::{CorpusConfig, LoaderConfig, Tokenizer};

use super::{Folder, json_lines, novel};
use crate::support::in_fresh_process_with;

const FILE: &str = "TEST_DATA_FILE";
/// Allowed beyond a tenth more than the smallest corpus takes, since what
/// the threads hold at the peak varies.
const SLACK_MB: f64 = 8.0;

fn megabytes(field: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
    value.trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Returns the peak of all resident memory while tokenising, the anonymous memory while loading, and a report.
fn measure(path: &Path) -> (f64, f64, String) {
    let tokenizer = Tokenizer::open(env::var("TEST_TOKENIZER").unwrap_or("bytes".into())).unwrap();
    let config = CorpusConfig::new([path]).with_cache(path.with_file_name("cache"));
    let timed_open = || (Instant::now(), config.open(&tokenizer).unwrap(), Instant::now());
    let (start, _, end) = timed_open();
    let (peak, speed) =
        (megabytes("VmHWM:"), path.metadata().unwrap().len() as f64 / 1e6 / (end - start).as_secs_f64());
    let (start, corpus, end) = timed_open();
    let reopening = (end - start).as_secs_f64();

    let loader = LoaderConfig::new(32, 2048).shuffled(&corpus).unwrap();
    let (start, mut loading) = (Instant::now(), 0f64);
    let steps = loader.prefetch(0, Some(0..32)).take(loader.steps_per_epoch().min(2000) as usize);
    let steps = steps.inspect(|_| loading = loading.max(megabytes("RssAnon:")));
    let rate = steps.map(|rows| rows[0].counted_targets()).sum::<usize>() as f64
        / 1e6
        / start.elapsed().as_secs_f64();
    let report = format!(
        "tokenising {speed:.1} MB/s in {peak:.0} MB; reopening {reopening:.2} s; loading {rate:.0}M tokens/s in {loading:.0} MB"
    );
    (peak, loading, report)
}

#[test]
fn memory_does_not_grow_with_the_corpus() {
    let test = concat!(module_path!(), "::memory_does_not_grow_with_the_corpus");
    let work = || serde_json::json!(measure(env::var(FILE).unwrap().as_ref())).to_string();
    if env::var_os(FILE).is_some() {
        in_fresh_process_with(test, &[], work);
        return;
    }
    let novel = novel();
    let records: Vec<_> =
        novel.lines().collect::<Vec<_>>().chunks(64).map(|lines| lines.join("\n")).collect();
    for (name, block) in [("records.jsonl", json_lines(&records)), ("one.txt", novel)] {
        let mut smallest = None;
        for size in env::var("TEST_MEGABYTES").unwrap_or("8,48".into()).split(',') {
            let folder = Folder::new();
            let (path, blocks) =
                (folder.path(name), size.parse::<usize>().unwrap() * 1_000_000 / block.len());
            let mut file = File::create(&path).unwrap();
            (0..blocks).for_each(|_| file.write_all(block.as_bytes()).unwrap());
            let variables = [(FILE, path.to_str().unwrap()), ("RAYON_NUM_THREADS", "2")];
            let answer = in_fresh_process_with(test, &variables, work).unwrap();
            let (peak, loading, report): (f64, f64, String) = serde_json::from_str(&answer).unwrap();
            println!("{name}, {size} MB: {report}");
            let (least_peak, least_loading) = *smallest.get_or_insert((peak, loading));
            assert!(peak < least_peak * 1.1 + SLACK_MB && loading < least_loading * 1.1 + SLACK_MB);
        }
    }
}
