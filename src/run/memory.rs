//! Says what to lower when a GPU runs out of memory.

use std::{
    fmt::Debug,
    panic::{self, AssertUnwindSafe},
    sync::{
        Mutex, Once, PoisonError,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use super::RunError;

/// How CubeCL, wgpu and the CUDA driver say it, in lower case and with only the letters.
const SYMPTOMS: [&str; 4] = ["outofmemory", "outofdevicememory", "cantallocate", "buffertoobig"];

/// The panics about memory so far, on any thread.
static PANICS: AtomicUsize = AtomicUsize::new(0);

/// The latest advice, for failures on other threads.
static ADVICE: Mutex<Option<String>> = Mutex::new(None);

/// Runs `work`. If that fails or panics because a GPU is out of memory, the error is
/// [`RunError::OutOfMemory`] with this advice. Any other error or panic passes through.
///
/// A failed allocation shows later, as an error of some read or as a panic on the device's own thread.
/// To see those, this adds to the process's panic hook.
pub fn with_memory_advice<T, E: Debug + From<RunError>>(
    advice: &str,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            PANICS.fetch_add(panic.payload_as_str().is_some_and(is_about_memory).into(), SeqCst);
            earlier(panic);
        }));
    });
    *ADVICE.lock().unwrap_or_else(PoisonError::into_inner) = Some(advice.into());
    let before = PANICS.load(SeqCst);
    // The work is not taken up again after a panic.
    let cause = match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        _ if PANICS.load(SeqCst) > before => "see the panic above".into(),
        Ok(Err(error)) => match line_about_memory(&format!("{error:?}")) {
            Some(line) => line,
            None => return Err(error),
        },
        Err(panic) => panic::resume_unwind(panic),
    };
    Err(RunError::OutOfMemory { advice: advice.into(), cause }.into())
}

/// The error with the latest advice, if `message` is about memory and any was given.
pub(super) fn out_of_memory(message: &str) -> Option<RunError> {
    let cause = line_about_memory(message)?;
    let advice = ADVICE.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
    Some(RunError::OutOfMemory { advice, cause })
}

fn line_about_memory(message: &str) -> Option<String> {
    message.lines().find(|line| is_about_memory(line)).map(|line| line.trim().into())
}

fn is_about_memory(message: &str) -> bool {
    // A path such as `runs/out-of-memory` is the user's word, not the driver's.
    let is_path = |word: &&str| word.trim_end_matches('.').contains(['/', '-', '.']);
    let words = String::from_iter(message.split_whitespace().filter(|word| !is_path(word)));
    let letters = words.to_lowercase().replace(|c: char| !c.is_ascii_alphabetic(), "");
    SYMPTOMS.iter().any(|symptom| letters.contains(symptom))
}
