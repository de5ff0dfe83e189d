//! Lets one GPU test the plans of others. `docs/testing.md` has the names.

use std::{env, sync::LazyLock};

/// The kind of GPU that this one poses as. It is empty unless a test or a benchmark says so.
pub fn plan_as() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| env::var("BURN_RECURRENT_PLAN_AS").unwrap_or_default());
    &NAME
}
