//! Puts an export in its place, whole or not at all, and overwrites nothing.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use crate::{
    checkpoints::{CheckpointError, files, invalid, io_error},
    durable::{self, PARTIAL, StagedFolder, folder_of},
    hub::has_extension,
};

/// Whoever names a target so expects one file, of a kind that is not written here.
const OTHER_FILES: [&str; 18] = [
    "gguf",
    "ggml",
    "safetensors",
    "st",
    "bin",
    "onnx",
    "ckpt",
    "npz",
    "h5",
    "pkl",
    "mpk",
    "bpk",
    "json",
    "zip",
    "tar",
    "gz",
    "tgz",
    "zst",
];
/// An empty disk has this folder.
const LOST_AND_FOUND: &str = "lost+found";

pub(super) fn write_file(
    target: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), CheckpointError> {
    refuse_existing(target)?;
    durable::remove_leftovers(folder_of(target));
    Ok(files::stage(target, write)?.commit_new()?)
}

/// `fill` writes the files in a temporary folder. `weights` names the one without which nothing loads.
pub(in crate::checkpoints) fn write_folder(
    target: &Path,
    weights: &str,
    fill: impl FnOnce(&Path) -> Result<(), CheckpointError>,
) -> Result<(), CheckpointError> {
    // Drops a last `/` or `/.`.
    let target = &PathBuf::from_iter(target.components());
    if target.is_dir() {
        return fill_existing(target, weights, fill);
    }
    if has_extension(target, &OTHER_FILES) {
        let kind = target.extension().unwrap_or_default().display();
        return Err(invalid(target)(format!(
            "is named as a .{kind} file, but an export is a folder or a .pth file: name a folder, and \
             convert that if need be"
        )));
    }
    refuse_existing(target)?;
    let parent = folder_of(target);
    fs::create_dir_all(parent).map_err(io_error(parent))?;
    durable::remove_leftovers(parent);
    let staged = StagedFolder::new(parent).map_err(io_error(target))?;
    fill(&staged.path())?;
    staged.commit(target).map_err(io_error(target))
}

/// The folder itself stays, since it may be the working directory, a mount point or the end of a link.
fn fill_existing(
    target: &Path,
    weights: &str,
    fill: impl FnOnce(&Path) -> Result<(), CheckpointError>,
) -> Result<(), CheckpointError> {
    durable::roll_back(target);
    durable::remove_leftovers(target);
    durable::remove_leftovers(folder_of(target));
    refuse_occupied(target, None)?;
    let staged = StagedFolder::new(target).map_err(io_error(target))?;
    fill(&staged.path())?;
    refuse_occupied(target, Some(staged.outer()))?;
    staged.commit_into_parent(weights).map_err(io_error(target))
}

fn refuse_existing(target: &Path) -> Result<(), CheckpointError> {
    match target.symlink_metadata() {
        Ok(_) => Err(invalid(target)("exists already: export to a new place".into())),
        Err(_) => Ok(()),
    }
}

/// Hidden files, such as a repository's `.git`, may stay. Any other could be taken for a part of the model.
fn refuse_occupied(folder: &Path, own: Option<&Path>) -> Result<(), CheckpointError> {
    for entry in fs::read_dir(folder).map_err(io_error(folder))? {
        let name = entry.map_err(io_error(folder))?.file_name();
        let is_own = own.and_then(Path::file_name) == Some(&name);
        let reason = match name.to_string_lossy() {
            name if name.starts_with(PARTIAL) && !is_own => {
                format!("holds {name}, which another process seems to be writing")
            }
            name if name.starts_with('.') || name == LOST_AND_FOUND => continue,
            name => format!("exists already, and holds {name}: export to a new or empty folder"),
        };
        return Err(invalid(folder)(reason));
    }
    Ok(())
}

/// Refuses a file's name that ends in a slash.
pub(super) fn check_file_name(target: &Path) -> Result<(), CheckpointError> {
    let name = target.file_name().unwrap_or_default();
    if !target.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes()) {
        return Err(invalid(target)(format!(
            "is named as a folder, but {} would be one file: drop the last slash, or give the folder another name",
            name.display()
        )));
    }
    Ok(())
}
