use std::{collections::BTreeSet, sync::Mutex};

/// Logs a warning, unless this process has logged the same one before.
pub fn warn_once(warning: String) {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if WARNED.lock().is_ok_and(|mut warned| warned.insert(warning.clone())) {
        log::warn!("{warning}");
    }
}
