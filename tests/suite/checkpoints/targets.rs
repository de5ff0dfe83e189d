//! Where an export may go, and what an interrupted one leaves.

#[path = "../../../examples/export/main.rs"]
mod example;

use std::{
    env,
    fs::{self, File},
    path::Path,
};

use burn_recurrent::checkpoints::{CONFIG_FILE, Export, WEIGHTS_FILE};
use clap::Parser;
use tempfile::tempdir;

use super::{assert_same, case, load};
use crate::{blocks::harness::refused, support::in_fresh_process};

fn names(folder: impl AsRef<Path>) -> String {
    let entries =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(entries);
    names.sort();
    names.join(" ")
}

/// A mount point cannot be replaced or renamed into, so it needs what the working directory does.
#[test]
#[cfg(unix)]
fn an_existing_folder_is_filled_and_stays_the_same_folder() {
    use std::os::unix::fs::{MetadataExt, symlink};

    let test = concat!(module_path!(), "::an_existing_folder_is_filled_and_stays_the_same_folder");
    in_fresh_process(test, || {
        let (model, root) = (load(case("mamba2")).unwrap(), tempdir().unwrap());
        for folder in ["here", "linked", "disk/lost+found", "clone/.git"] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        symlink("linked", root.path().join("link")).unwrap();
        env::set_current_dir(root.path().join("here")).unwrap();
        for (target, kept) in [(".", ""), ("../link", ""), ("../disk/", "lost+found"), ("../clone/.", ".git")]
        {
            let inode = || fs::metadata(target).unwrap().ino();
            let before = inode();
            Export::new().write(&model, target).unwrap();
            assert_same(&load(target).unwrap(), &model);
            assert_eq!(inode(), before, "{target}");
            let added = names(target).replace(kept, "").replace("  ", " ");
            assert_eq!(added.trim(), format!("{CONFIG_FILE} {WEIGHTS_FILE}"));
            refused(Export::new().write(&model, target), &["exists already"]);
        }
        assert!(root.path().join("link").is_symlink());
        Export::new().write(&model, "../new/.").unwrap();
        assert_eq!(names(&root), "clone disk here link linked new");
        String::new()
    });
}

#[test]
fn the_name_of_a_file_never_becomes_a_folder() {
    let (model, root) = (load(case("mamba2")).unwrap(), tempdir().unwrap());
    for kind in ["gguf", "GGUF", "safetensors", "bin", "onnx", "tar.gz"] {
        let target = root.path().join(format!("x.{kind}"));
        refused(Export::new().write(&model, target), &[kind, "a folder or a .pth file"]);
    }
    Export::new().write(&model, root.path().join("mamba-0.1b")).unwrap();
    assert_eq!(names(&root), "mamba-0.1b");
}

#[test]
fn the_next_export_removes_what_a_killed_one_left_and_nothing_of_a_live_one() {
    let (model, root) = (load(case("rwkv7_pth_bf16")).unwrap(), tempdir().unwrap());
    let write = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, text)).unwrap();
        File::options().append(true).open(path).unwrap()
    };
    let live = [write(".partial-live01", ""), write(".partial-live02/lock", "")];
    live.iter().for_each(|file| file.lock().unwrap());
    write(".partial-notes.txt", "a user's");
    let mut want = ".partial-live01 .partial-live02 .partial-notes.txt".to_owned();
    for target in ["a", "b.pth"] {
        // The first release staged a folder without a lock.
        for leftover in
            [".partial-dead01", ".partial-dead02/contents/config.json", ".partial-dead03/config.json"]
        {
            write(leftover, "half");
        }
        Export::new().write(&model, root.path().join(target)).unwrap();
        want += &format!(" {target}");
        assert_eq!(names(&root), want);
    }

    // This one is killed as it moves its files into an existing folder.
    let lock = write("c/.partial-moving/lock", "tokenizer.json\nmodel.pth");
    write("c/.partial-moving/contents/model.pth", "whole");
    write("c/tokenizer.json", "moved");
    lock.lock().unwrap();
    refused(Export::new().write(&model, root.path().join("c")), &["holds"]);
    assert_eq!(names(root.path().join("c")), ".partial-moving tokenizer.json");
    lock.unlock().unwrap();
    Export::new().write(&model, root.path().join("c")).unwrap();
    assert_same(&load(root.path().join("c")).unwrap(), &model);
    assert!(
        !names(root.path().join("c")).contains("tokenizer")
            && !names(root.path().join("c")).contains("partial")
    );
}

#[test]
fn a_place_that_cannot_be_written_is_refused_before_anything_is() {
    let (root, model) = (tempdir().unwrap(), case("rwkv7"));
    fs::write(root.path().join("taken"), "mine").unwrap();
    let export = |out: &str, logits: &str| {
        let [out, logits] = [out, logits].map(|name| root.path().join(name));
        let mut line = vec![Path::new("export")];
        for (flag, path) in [("--model", &model), ("--out", &out), ("--logits", &logits)] {
            line.extend([Path::new(flag), path.as_path()]);
        }
        example::export(example::Flags::parse_from(line)).map_err(|error| format!("{error:#}"))
    };
    refused(export("out", "taken"), &["--logits", "exists already"]);
    refused(export("out", "absent/logits"), &["--logits", "folder does not exist"]);
    refused(export("out", "out"), &["--logits", "--out"]);
    refused(export("a.pth/", "logits"), &["a.pth would be one file"]);
    assert_eq!(names(root.path()), "taken");
    export("out", "out/logits").unwrap();
    assert!(root.path().join("out/logits").is_file());
}
