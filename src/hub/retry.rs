//! Tries a request again while its failure may pass.

use std::{fmt::Display, thread, time::Duration};

/// The pause after the first failure. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A server that asks for a longer pause has failed for good. The hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub(super) enum Failure {
    /// Another try would end the same way.
    Lasting(String),
    /// With the pause that the server asked for, if it did.
    Passing(String, Option<Duration>),
    /// A download broke off, but got further than ever before. That starts the count of tries again.
    Advanced(String),
}

impl Failure {
    pub fn lasting(reason: impl Display) -> Self {
        Self::Lasting(reason.to_string())
    }

    pub fn passing(reason: impl Display) -> Self {
        Self::Passing(reason.to_string(), None)
    }
}

/// Gives up after `tries` failures in a row. The error names `url`.
pub(super) fn retry<T>(
    url: &str,
    tries: u32,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, String> {
    let mut failures = 0;
    loop {
        let (reason, asked) = match attempt() {
            Ok(result) => return Ok(result),
            Err(Failure::Lasting(reason)) => return Err(format!("{url} cannot be fetched: {reason}")),
            Err(Failure::Passing(reason, asked)) => (reason, asked),
            Err(Failure::Advanced(reason)) => {
                failures = 0;
                (reason, None)
            }
        };
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << failures));
        failures += 1;
        if pause > LONGEST_PAUSE {
            return Err(format!("{url} cannot be fetched for another {} s: {reason}", pause.as_secs()));
        }
        if failures >= tries {
            return Err(format!("{url} cannot be fetched in {tries} tries: {reason}"));
        }
        log::warn!("{url}: {reason}. Trying again in {pause:?}");
        thread::sleep(pause);
    }
}
