//! Keeps compiled CUDA kernels between runs, in `cubecl` under the user's cache folder.
//!
//! CubeCL's store takes several processes at once, and works from memory where it cannot write.

use std::{env, fs::File, io::Read};

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// A linker puts its notes straight after the program's headers.
const HEADER_BYTES: u64 = 8 << 10;

/// Does nothing once CubeCL has read its settings, or where a file gives them.
pub fn enable() {
    if has_settings_file() {
        return;
    }
    if cfg!(target_os = "linux") && !has_build_id() {
        return log::warn!("compiled kernels are not kept: link this program with `-Wl,--build-id`");
    }
    let settings = serde_json::json!({
        "compilation": { "cache": true },
        "environment": { "name": "burn-recurrent", "path": "global", "records": { "level": "off" } },
    });
    let settings: CubeClRuntimeConfig =
        serde_json::from_value(settings).expect("these are CubeCL's settings");
    CubeClRuntimeConfig::try_set(settings.override_from_env());
}

fn has_settings_file() -> bool {
    let sections = CubeClRuntimeConfig::section_file_names().iter().map(|(name, _)| name);
    let mut names = CubeClRuntimeConfig::file_names().iter().chain(sections);
    env::current_dir()
        .is_ok_and(|here| names.any(|name| here.ancestors().any(|folder| folder.join(name).exists())))
}

/// CubeCL tells one build's kernels from another's by this note alone, and would otherwise serve stale ones.
fn has_build_id() -> bool {
    let (mut header, note) = (Vec::new(), [3u32.to_ne_bytes(), *b"GNU\0"].concat());
    let read = env::current_exe()
        .and_then(File::open)
        .and_then(|file| file.take(HEADER_BYTES).read_to_end(&mut header));
    read.is_ok() && header.windows(note.len()).any(|window| window == note)
}
