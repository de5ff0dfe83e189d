//! Recognises work that a GPU was given and never did.

use log::Record;

use super::{RunError, memory::out_of_memory};

/// The error to end the process with, if `record` says that a task queued for a GPU has panicked.
///
/// CubeCL only logs such a panic, as in one of its kernel compilers, and then serves the task's outputs as if it had
/// run. So call this from your [logger](log::Log), on warnings of every target. A task that ran out of memory gets
/// the advice last given to [`with_memory_advice`](super::with_memory_advice).
pub fn lost_task(record: &Record) -> Option<RunError> {
    if !record.target().starts_with("cubecl_common::device::handle") {
        return None;
    }
    let message = record.args().to_string();
    let report = message.split_once("CallError(")?.1;
    let cause = report.strip_suffix(')').unwrap_or(report);
    Some(out_of_memory(cause).unwrap_or_else(|| RunError::LostTask { cause: cause.into() }))
}
