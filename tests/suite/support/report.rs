use std::{
    collections::BTreeMap,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use super::{Arrays, Tolerance, devices, targets::is_narrowed};

/// Collects a test's failures, so that one run shows all of them. Dropping it fails the test if
/// there were any or if it compared nothing, and prints the worst half-precision errors.
pub struct Report {
    comparisons: usize,
    failures: usize,
    /// Whether this run leaves out what the test needs, so that there may be nothing to compare.
    may_be_empty: bool,
    /// For the test of this type, whose failures are deliberate.
    quiet: bool,
    /// By target and then by tensor: the error that came nearest its limit, and that limit.
    margins: BTreeMap<String, BTreeMap<String, (f64, f64)>>,
}

impl Default for Report {
    /// For a test that has something to compare on the CPU.
    fn default() -> Self {
        Self::new(is_narrowed())
    }
}

impl Report {
    /// For a test that has nothing to compare without one of these devices.
    pub fn needing(needed: &[&str]) -> Self {
        Self::new(is_narrowed() || !devices().iter().any(|(name, _)| needed.contains(name)))
    }

    fn new(may_be_empty: bool) -> Self {
        Self { comparisons: 0, failures: 0, may_be_empty, quiet: false, margins: BTreeMap::new() }
    }

    pub fn fail(&mut self, case: impl Display, target: impl Display, message: impl Display) {
        // Printed at once, in case the run is cut short.
        if !self.quiet {
            println!("FAIL {case} on {target}: {message}");
        }
        self.failures += 1;
    }

    /// Runs `work`, recording its error or its panic as a failure.
    pub fn attempt<T>(
        &mut self,
        case: impl Display,
        target: impl Display,
        work: impl FnOnce() -> Result<T, String>,
    ) -> Option<T> {
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            Err(format!("panicked: {text:.300}"))
        });
        result.map_err(|message| self.fail(case, target, message)).ok()
    }

    /// As [`attempt`](Self::attempt), for work that makes a comparison of its own.
    pub fn verify(
        &mut self,
        case: impl Display,
        target: impl Display,
        work: impl FnOnce() -> Result<(), String>,
    ) {
        self.comparisons += 1;
        self.attempt(case, target, work);
    }

    /// Compares every tensor in `want` with its namesake in `got`.
    pub fn compare(
        &mut self,
        case: impl Display,
        target: impl Display,
        got: &Arrays,
        want: &Arrays,
        mut tolerance: impl FnMut(&str) -> Tolerance,
    ) {
        assert!(!want.is_empty(), "{case} expects nothing");
        self.comparisons += 1;
        let mut wrong = String::new();
        for (name, want) in want {
            let tolerance = tolerance(name);
            let result = got.get(name).ok_or("is missing".into()).and_then(|got| tolerance.check(got, want));
            match (result, tolerance) {
                (Err(message), _) => wrong += &format!("\n    {name} {message}"),
                (Ok(error), Tolerance::Rms(limit)) => {
                    let margins = self.margins.entry(target.to_string()).or_default();
                    let worst = margins.entry(name.clone()).or_insert((error, limit));
                    if error / limit > worst.0 / worst.1 {
                        *worst = (error, limit);
                    }
                }
                _ => {}
            }
        }
        if !wrong.is_empty() {
            self.fail(case, target, wrong);
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let test = thread::current().name().unwrap_or_default().to_owned();
        for (target, margins) in &self.margins {
            let margins =
                margins.iter().map(|(name, (error, limit))| format!(" {name} {error:.4}/{limit:.3}"));
            println!("MARGIN {test} on {target}:{}", margins.collect::<String>());
        }
        if !thread::panicking() {
            assert!(self.failures == 0, "{} checks failed: see the FAIL lines", self.failures);
            if self.comparisons == 0 {
                assert!(self.may_be_empty, "the test compared nothing");
                println!("SKIP {test}: a check needs a device or a path that this run leaves out");
            }
        }
    }
}

#[test]
#[should_panic(expected = "3 checks failed")]
fn a_report_goes_on_after_failures_and_then_fails() {
    let arrays = |value| Arrays::from([("y".into(), super::Array::full(&[1], value))]);
    let mut report = Report::new(false);
    report.quiet = true;
    report.attempt("a deliberate panic", "the host", || -> Result<(), String> { panic!("deliberate") });
    report.compare("a deliberate error", "the host", &arrays(1.0), &arrays(2.0), |_| Tolerance::F32);
    report.compare("a deliberate gap", "the host", &Arrays::new(), &arrays(2.0), |_| Tolerance::F32);
    report.compare("a match", "the host", &arrays(2.0), &arrays(2.0), |_| Tolerance::F32);
}

#[test]
#[should_panic(expected = "the test compared nothing")]
fn a_report_that_compared_nothing_fails() {
    Report::new(false).attempt("a run whose result nobody reads", "the host", || Ok(1));
}
