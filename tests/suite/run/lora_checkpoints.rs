//! A LoRA run keeps its base once, and each checkpoint adds only what has learnt.

use std::fs;

use burn::tensor::DType;
use burn_recurrent::{
    checkpoints::{self, Export},
    run::BASE_FOLDER,
};
use safetensors::{Dtype, SafeTensors};

use super::{
    assert_same, copy, cpu, files,
    process::Desk,
    tuning::{JOB, desk},
};
use crate::blocks::harness::{refused, weights};

const LAST: &str = "checkpoints/step-00000006";

/// With a model in bf16 in `half`, and the flags that tune it.
fn half_desk() -> (Desk, String) {
    let desk = desk();
    let export = Export::new().with_dtype(DType::BF16).with_tokenizer_of(desk.path("source"));
    export.write(&checkpoints::load(desk.path("source"), &cpu()).unwrap(), desk.path("half")).unwrap();
    let flags =
        "--data answers.jsonl --lora 2 --train-in-full head --steps 6 --save-every 3 --learning-rate 0.03";
    (desk, format!("{} {flags}", JOB.replace("source", "half")))
}

#[test]
fn the_base_keeps_its_dtype_and_checkpoints_hold_none_of_it() {
    let (desk, job) = half_desk();
    desk.run(&format!("{job} --out whole"));
    desk.run(&format!("{job} --out broken --stop-after 3"));
    let start = weights(&checkpoints::load(desk.path("half"), &cpu()).unwrap());
    fs::remove_dir_all(desk.path("half")).unwrap();
    let early = weights(&checkpoints::load(desk.path("broken"), &cpu()).unwrap());
    desk.run("--resume --out broken");
    assert_same(&desk.path("broken"), &desk.path("whole"));

    let (run, moved) = (files(&desk.path("whole")), copy(&desk.path("whole")));
    let base = SafeTensors::deserialize(&run[&format!("{BASE_FOLDER}/model.safetensors")]).unwrap();
    assert_eq!(base.tensor("blocks.0.block.key.weight").unwrap().dtype(), Dtype::BF16);
    assert!(!run.contains_key(&format!("{LAST}/model.safetensors")));
    let [first, last, ending] = ["checkpoints/step-00000003", LAST, ""]
        .map(|name| weights(&checkpoints::load(moved.path().join(name), &cpu()).unwrap()));
    assert!(first == early && first != last && last == ending);
    assert!(
        last["embedding.weight"] == start["embedding.weight"] && last["head.weight"] != start["head.weight"]
    );

    let alone = copy(&desk.path("whole").join(LAST));
    refused(checkpoints::load(&alone, &cpu()), &["holds only adapters", "is missing", "back in its run"]);
    fs::copy(desk.path("source/model.safetensors"), moved.path().join(BASE_FOLDER).join("model.safetensors"))
        .unwrap();
    refused(checkpoints::load(moved.path().join(LAST), &cpu()), &["holds only adapters", "is another model"]);
}
