use std::{env, fs, path::Path};

use burn::tensor::{DType, Device};
use burn_recurrent::{
    checkpoints::{Export, Format, save},
    models::{Architecture, LanguageModelConfig},
};
use tempfile::tempdir;

use super::{case, load};
use crate::support::in_fresh_process_with;

fn status_bytes(key: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    1024.0 * line.split_whitespace().next().unwrap().parse::<f64>().unwrap()
}

#[test]
fn loading_takes_little_more_than_one_copy_of_the_weights() {
    let copies = |source: &Path| {
        let test = concat!(module_path!(), "::loading_takes_little_more_than_one_copy_of_the_weights");
        let answer = in_fresh_process_with(test, &[("TEST_MODEL", source.to_str().unwrap())], || {
            // This brings the code into memory.
            load(case("mamba_ssm_f16")).unwrap();
            let (before, model) = (status_bytes("VmRSS:"), load(env::var("TEST_MODEL").unwrap()).unwrap());
            ((status_bytes("VmHWM:") - before) / (4 * model.config().parameters().unwrap()) as f64)
                .to_string()
        });
        answer.map(|answer| answer.parse::<f64>().unwrap())
    };
    if env::var_os("TEST_MODEL").is_some() {
        copies(Path::new(""));
        return;
    }

    // The head is half of the model, comes last, and is transposed.
    let config = LanguageModelConfig::preset(Architecture::Mamba2, 100_000, 64, 1).with_tied_head(false);
    let (model, folder) = (config.init_with_seed(0, &Device::flex()), tempdir().unwrap());
    save(&model, folder.path().join("own")).unwrap();
    for format in [Format::Mamba2, Format::MambaSsm] {
        let export = Export::new().with_format(format).with_dtype(DType::BF16);
        export.write(&model, folder.path().join(format.to_string())).unwrap();
    }
    // PyTorch's files are read a whole tensor at a time, which is a quarter of a copy here.
    for (name, limit) in [("own", 1.15), ("mamba2", 1.15), ("mamba-ssm", 1.4)] {
        let copies = copies(&folder.path().join(name)).unwrap();
        assert!((0.9..limit).contains(&copies), "{name} took {copies:.2} copies");
    }
}
