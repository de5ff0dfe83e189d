//! Who may write to a run's folder.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Seek, Write},
    path::Path,
};

use super::{
    BASE_FOLDER, RunError, base,
    config::Described,
    curve::CURVE_FILE,
    events::EVENTS_FOLDER,
    identity::Identity,
    metrics::{self, METRICS_FILE},
    parent::PARENT_FOLDER,
    saves,
};
use crate::{
    checkpoints::{
        CONFIG_FILE, CheckpointError, START_STATES_FILE, WEIGHTS_FILE, invalid, io_error,
        sidecars::TOKENIZER_META,
        steps::{LOCK_FILE, RUN_FILE, STEPS_FOLDER},
    },
    data::Tokenizer,
    durable::{PARTIAL, is_in_use, write_whole},
};

/// What a run has to show for its steps.
const RESULTS: [&str; 6] =
    [METRICS_FILE, STEPS_FOLDER, CONFIG_FILE, WEIGHTS_FILE, START_STATES_FILE, CURVE_FILE];
/// What it writes before its first step, besides the caller's files.
const PREPARATIONS: [&str; 7] =
    [RUN_FILE, BASE_FOLDER, PARENT_FOLDER, EVENTS_FOLDER, TOKENIZER_META, "tokenizer.json", "rwkv_vocab.txt"];
/// Format 1 did not list the caller's files. These were `pretrain`'s.
const FORMAT_1_FILES: [&str; 5] = [
    "flags.toml",
    "chat_template.jinja",
    "tokenizer_config.json",
    "generation_config.json",
    "base_config.json",
];

pub(super) fn is_reserved(name: &str) -> bool {
    name == LOCK_FILE || RESULTS.contains(&name) || PREPARATIONS.contains(&name) || saves::has_file(name)
}

/// Whether this names a file in the folder itself, and fits on a line.
pub(super) fn is_plain(name: &str) -> bool {
    Path::new(name).file_name() == Some(name.as_ref()) && !name.contains(char::is_control)
}

/// The right to write. The system takes it back when the process ends, however it ends.
pub(super) struct Claim {
    /// It lists the caller's files before they are written, a name to a line, so that they can be cleared away.
    lock: File,
    /// Some cluster file systems have no locks.
    pub is_locked: bool,
}

impl Claim {
    /// Refuses to replace any file, but for those of a run that never finished a step.
    pub fn fresh<'a>(
        folder: &Path,
        own_files: impl Iterator<Item = &'a String>,
    ) -> Result<Self, CheckpointError> {
        let refuse = |found: Option<&str>, advice: &str| match found {
            Some(name) if !folder.join(RUN_FILE).exists() && !folder.join(LOCK_FILE).exists() => {
                Err(invalid(folder)(format!("holds {name}, which a run would replace: {advice}")))
            }
            Some(name) => Err(invalid(folder)(format!("holds an earlier run's {name}: {advice}"))),
            None => Ok(()),
        };
        let has = |name: &&str| folder.join(name).symlink_metadata().is_ok();
        if !has(&LOCK_FILE) {
            let mut names = own_files.map(String::as_str).chain(RESULTS).chain(PREPARATIONS);
            refuse(names.find(has), "name another folder")?;
        }
        fs::create_dir_all(folder).map_err(io_error(folder))?;
        let claim = Self::lock(folder)?;
        let is_empty = |name: &&str| *name == METRICS_FILE && metrics::has_no_step(&folder.join(name));
        refuse(
            RESULTS.into_iter().find(|name| has(name) && !is_empty(name)),
            "resume it, or name another folder",
        )?;
        Ok(claim)
    }

    pub fn existing(folder: &Path) -> Result<Self, CheckpointError> {
        if !folder.join(RUN_FILE).exists() && !folder.join(STEPS_FOLDER).exists() {
            return Err(invalid(folder)(format!("holds no run to resume: it has no {RUN_FILE}")));
        }
        Self::lock(folder)
    }

    /// Removes all that an earlier run wrote before it finished a step, and nothing else.
    pub fn clear(&self, folder: &Path) -> Result<(), CheckpointError> {
        let listed = (&self.lock).rewind().and_then(|()| io::read_to_string(&self.lock));
        let listed = listed.map_err(io_error(&folder.join(LOCK_FILE)))?;
        let is_format_1 = listed.is_empty() && folder.join(TOKENIZER_META).exists();
        let own = listed.lines().chain(FORMAT_1_FILES.into_iter().filter(|_| is_format_1));
        let own = own.filter(|name| is_plain(name) && !is_reserved(name));
        [BASE_FOLDER, PARENT_FOLDER].into_iter().try_for_each(|name| base::remove(folder, name))?;
        // Without `run.json`, nobody resumes what a kill leaves of this.
        for path in [RUN_FILE].into_iter().chain(own).chain(PREPARATIONS).map(|name| folder.join(name)) {
            let removed = match path.ends_with(EVENTS_FOLDER) {
                true => fs::remove_dir_all(&path),
                false => fs::remove_file(&path),
            };
            match removed {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(io_error(&path)(error)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Clears away what a kill left half written, and describes the run. `run.json` comes last, so a
    /// folder that has it can be resumed.
    pub fn prepare(&self, folder: &Path, config: &Described) -> Result<(), RunError> {
        for folder in [folder, &folder.join(STEPS_FOLDER)].into_iter().filter(|folder| folder.exists()) {
            remove_partial(folder).map_err(io_error(folder))?;
        }
        let names = config.files.keys().chain(config.model_files.keys()).map(String::as_str);
        self.list(names.chain([RUN_FILE])).map_err(io_error(&folder.join(LOCK_FILE)))?;
        if let Some((_, corpus)) = config.corpora.first() {
            let tokenizer = corpus.tokenizer();
            if !Tokenizer::load(folder).is_ok_and(|saved| saved.fingerprint() == tokenizer.fingerprint()) {
                tokenizer.save(folder)?;
            }
        }
        for (name, contents) in config.files.iter().chain(&config.model_files) {
            write_whole(&folder.join(name), &contents[..])?;
        }
        Ok(Identity::of(config).write(folder)?)
    }

    fn list<'a>(&self, names: impl Iterator<Item = &'a str>) -> io::Result<()> {
        let (mut file, text) = (&self.lock, String::from_iter(names.flat_map(|name| [name, "\n"])));
        file.rewind()?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)?;
        file.sync_all()
    }

    fn lock(folder: &Path) -> Result<Self, CheckpointError> {
        let path = folder.join(LOCK_FILE);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(io_error(&path))?;
        let is_locked = match file.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => {
                return Err(invalid(folder)("is in use by a run that is still going".into()));
            }
            Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => false,
            Err(TryLockError::Error(error)) => return Err(io_error(&path)(error)),
        };
        Ok(Self { lock: file, is_locked })
    }
}

impl Drop for Claim {
    /// A child process that is being started holds a copy of the file for a moment, and so of the lock.
    fn drop(&mut self) {
        self.lock.unlock().ok();
    }
}

fn remove_partial(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // An export may be on its way into the run's folder.
        if entry.file_name().to_string_lossy().starts_with(PARTIAL) && !is_in_use(&entry.path()) {
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())
            } else {
                fs::remove_file(entry.path())
            }?;
        }
    }
    Ok(())
}
