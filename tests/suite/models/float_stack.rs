//! `Stack` as a block, and users' blocks in a stack and in a language model.

use burn::{
    config::Config,
    module::{Module, ModuleVisitor, Param},
    nn::{Linear, LinearConfig},
    tensor::{DType, Device, Tensor},
};
use burn_recurrent::{
    Documents, Error,
    blocks::{
        Block, GatedAttentionConfig, GatedMlpConfig, GruConfig, LearnedStart, Mamba2Config, Precision, Role,
        Stackable, State, WithRole,
        parts::{Fill, Init},
    },
    check::{ContractCheck, GradientCheck},
    checkpoints::{self, Export, Format},
    data::{Corpus, LoaderConfig, Tokenizer},
    models::{Architecture, BlockConfig, LanguageModel, LanguageModelConfig, Stack, StackConfig},
    ops::Path,
    run::RunConfig,
    train::{Batch, MuonConfig, Schedule, TrainerConfig, Tuning},
};

use super::{hybrid, tokens, with_random_weights};
use crate::{
    blocks::harness::{randomised, refused, set_weights, weights},
    support::{Array, Random, Tolerance, in_fresh_process},
};

/// A running sum of projections, in Burn's operations alone. It takes no documents.
#[derive(Module, Debug)]
struct Summer {
    input: Linear,
    output: WithRole<Linear>,
}

#[derive(Config, Debug, PartialEq)]
struct SummerConfig {
    width: usize,
    outputs: usize,
    #[config(default = false)]
    tied: bool,
    /// Whether `input` is made by Burn, which draws from the device's generator.
    #[config(default = false)]
    unseeded: bool,
}

impl Block for Summer {
    fn try_forward(
        &self,
        x: Tensor<3>,
        _: Option<&Documents>,
        state: Option<State>,
    ) -> Result<(Tensor<3>, State), Error> {
        let (time, sums) = (x.dims()[1], self.input.forward(x).cumsum(1));
        let start = state.and_then(|mut state| state.take_part::<2>("sum"));
        let sums = start.into_iter().fold(sums, |sums, start| sums + start.unsqueeze_dim(1));
        let end = State::default().with_part("sum", sums.clone().narrow(1, time - 1, 1).squeeze_dim::<2>(1));
        Ok((self.output.forward(sums.tanh()), end))
    }
}

impl Stackable for SummerConfig {
    type Block = Summer;

    const NAME: &'static str = "Summer";

    fn validate(&self) -> Result<(), Error> {
        Ok(())
    }

    fn build(&self, init: &mut Init) -> Summer {
        let [input, output] =
            [self.width, self.outputs].map(|outputs| init.linear(self.width, outputs, Fill::Normal(0.3)));
        let input =
            if self.unseeded { LinearConfig::new(self.width, self.width).init(init.device()) } else { input };
        let output = if self.tied { input.clone() } else { output };
        Summer { input, output: WithRole::new(output, Role::NO_PROJECTION) }
    }

    fn width(&self) -> usize {
        self.width
    }

    fn is_causal(&self) -> bool {
        true
    }

    fn precision(&self) -> Precision {
        Precision::Input
    }

    fn set_precision(&mut self, _: Precision) {}

    fn configure(&self, block: Summer, _: Option<Path>) -> Summer {
        block
    }
}

fn input(dims: [usize; 3], dtype: DType, device: &Device) -> Tensor<3> {
    Random::new(1).normal(&dims).to_tensor(device, dtype)
}

fn random_stack(config: &StackConfig, device: &Device) -> Stack {
    let stack = config.init_with_seed(0, device);
    let random = randomised(&weights(&stack), &mut Random::new(0));
    set_weights(stack, &random, DType::F32)
}

fn every_kind() -> StackConfig {
    let mut blocks = hybrid(10, 4).blocks;
    blocks.extend([GruConfig::new(4, 4).into(), GatedAttentionConfig::new(4).with_head_size(4).into()]);
    StackConfig::new(4, blocks)
}

fn model_of(block: SummerConfig) -> LanguageModelConfig {
    LanguageModelConfig::new(Architecture::GatedDelta, 256, 4, vec![BlockConfig::custom(block)])
}

fn mixed_model() -> LanguageModelConfig {
    let blocks = vec![BlockConfig::custom(SummerConfig::new(4, 4)), GruConfig::new(4, 4).into()];
    LanguageModelConfig::new(Architecture::GatedDelta, 256, 4, blocks)
}

#[test]
fn a_stack_is_a_language_model_without_its_ends() {
    let (device, config) = (Device::flex(), hybrid(10, 4));
    let model = with_random_weights(&config, &device, DType::F32);
    let mut all = weights(&model);
    let [table, head] = ["embedding.weight", "head.weight"]
        .map(|name| all.remove(name).unwrap().to_tensor::<2>(&device, DType::F32));
    let stack = set_weights(StackConfig::new(4, config.blocks).init(&device), &all, DType::F32);

    let ids = tokens(1, [3, 1, 4, 1, 5], &device);
    let (y, _) = stack.forward(table.select(0, ids.clone().squeeze_dim(0)).unsqueeze(), None);
    let want = Array::from_tensor(model.forward(ids, None).0);
    Tolerance::F32.check(&Array::from_tensor(y.matmul(head.unsqueeze())), &want).unwrap();
}

#[test]
fn a_stack_passes_both_checks() {
    let device = Device::flex();
    let (stack, x) = (every_kind().init_with_seed(0, &device), input([2, 6, 4], DType::F64, &device));
    let report = ContractCheck::new().run(&stack, x.clone()).unwrap();
    assert!(report.passed(), "{report}");
    let check = GradientCheck::new().with_documents(Documents::from_padded_lengths(&[6, 3], 6).unwrap());
    let report = check.against_reference(&stack, x).unwrap();
    assert!(report.passed(), "{report}");
}

#[test]
fn many_layers_of_rwkv7_take_episodes_from_a_learned_start() {
    let device = Device::flex();
    let config = StackConfig::new(4, hybrid(10, 4).blocks);
    let block = LearnedStart::new(config.init(&device), 4).unwrap();
    let random = randomised(&weights(&block), &mut Random::new(0));
    let (block, x) = (set_weights(block, &random, DType::F32), input([1, 5, 4], DType::F32, &device));

    let (_, earlier) = block.forward(x.clone(), None);
    let resets = [false, false, true, false, false];
    let (y, _) = block.try_forward_with_resets(x.clone(), &resets, Some(earlier.clone())).unwrap();
    let episodes =
        [block.forward(x.clone().narrow(1, 0, 2), Some(earlier)).0, block.forward(x.narrow(1, 2, 3), None).0];
    let want = Array::from_tensor(Tensor::cat(episodes.into(), 1));
    Tolerance::F32.check(&Array::from_tensor(y), &want).unwrap();
}

#[test]
fn dropout_acts_only_in_training() {
    let (device, config) =
        (Device::flex().autodiff(), StackConfig::new(4, vec![GatedMlpConfig::new(4).into()]));
    let [plain, dropping] =
        [0.0, 0.5].map(|dropout| random_stack(&config.clone().with_dropout(dropout), &device));
    let x = input([2, 8, 4], DType::F32, &device);
    let run = |stack: &Stack, x: &Tensor<3>| Array::from_tensor(stack.forward(x.clone(), None).0);
    assert_ne!(run(&dropping, &x), run(&plain, &x));
    assert_eq!(run(&dropping.valid(), &x.clone().inner()), run(&plain, &x));
}

#[test]
fn burns_records_keep_their_paths() {
    #[derive(Default)]
    struct Paths(Vec<String>, Vec<String>);

    impl ModuleVisitor for Paths {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.push(name.into());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, _: &Param<Tensor<D>>) {
            self.1.push(self.0.join("."));
        }
    }

    let device = Device::flex();
    let (model, mut paths) = (with_random_weights(&hybrid(10, 4), &device, DType::F32), Paths::default());
    model.visit(&mut paths);
    for path in
        ["blocks.0.block.Mamba2.input.weight", "blocks.1.pre_norm.weight", "final_norm.weight", "head.weight"]
    {
        assert!(paths.1.iter().any(|found| found == path), "{path} is not among {:?}", paths.1);
    }
    let loaded = hybrid(10, 4).init(&device).load_record(model.clone().into_record());
    assert_eq!(weights(&loaded), weights(&model));
    assert_eq!(model.num_params(), hybrid(10, 4).parameters().unwrap());
    assert!(model.to_string().contains("Mamba2"));
}

#[test]
fn a_run_of_a_users_block_and_a_gru_resumes_exactly_with_carried_states() {
    let device = Device::flex().autodiff();
    let corpus =
        Corpus::from_texts("verse", &[&"Water, water, every where. ".repeat(20)], &Tokenizer::bytes());
    let corpus = corpus.unwrap();
    let loader = LoaderConfig::new(2, 4).with_windows(4).shuffled(&corpus).unwrap();
    let trainer = TrainerConfig::recipe(Architecture::GatedDelta).with_muon(Some(MuonConfig::new()));
    let config = RunConfig::new(mixed_model(), trainer, Schedule::new(1e-2, 4), [2, 4]).with_quiet(true);
    let train = |stops: &[usize]| {
        let (folder, mut model) = (tempfile::tempdir().unwrap(), None);
        for &stop in stops {
            let config = config.clone().with_corpus("data", &corpus).with_stop_after(stop);
            let opened = if model.is_none() {
                config.start(&folder, &device)
            } else {
                config.resume(&folder, &device)
            };
            let (mut run, mut trainer) = opened.unwrap();
            while let Some(step) = run.next_step(&trainer).unwrap() {
                let batch = Batch::from_rows(&loader.read(step as u64 - 1, 0..2), &device);
                run.record(trainer.step(run.learning_rate(), batch).unwrap()).unwrap();
            }
            model = Some(trainer.into_model());
        }
        weights(&model.unwrap())
    };
    assert_eq!(train(&[2, 4]), train(&[4]));
}

#[test]
fn lora_follows_the_roles_of_a_users_block() {
    let model = mixed_model().init(&Device::flex().autodiff());
    let adapted = weights(&Tuning::lora(2, 2.0).apply(model, 0).unwrap());
    let targets = Vec::from_iter(adapted.keys().filter_map(|name| name.strip_suffix(".weight.lora.up")));
    assert_eq!(targets, ["blocks.0.block.input", "blocks.1.block.hidden", "blocks.1.block.input"]);
}

#[test]
fn a_users_tied_weights_stay_tied_through_a_checkpoint_and_training() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex().autodiff());
    let model = model_of(SummerConfig::new(4, 4).with_tied(true)).init(&device);
    refused(Tuning::lora(2, 2.0).apply(model.clone(), 0), &["ties `blocks.0.block.output.weight`"]);
    checkpoints::save(&model, &folder).unwrap();

    let loaded = checkpoints::load(&folder, &device).unwrap();
    let mut trainer = TrainerConfig::recipe(Architecture::GatedDelta).init(loaded).unwrap();
    trainer.step(0.1, Batch::new(tokens(1, [1, 2], &device), tokens(1, [2, 3], &device))).unwrap();
    let (before, after) = (weights(&model), weights(&trainer.into_model()));
    assert_ne!(after["blocks.0.block.input.weight"], before["blocks.0.block.input.weight"]);
    assert_eq!(after["blocks.0.block.input.weight"], after["blocks.0.block.output.weight"]);
}

#[test]
fn muon_follows_the_roles_of_a_users_block() {
    let device = Device::flex().autodiff();
    let model = model_of(SummerConfig::new(4, 4)).init_with_seed(0, &device);
    let [plain, with_muon] = [None, Some(MuonConfig::new())].map(|muon| {
        let config = TrainerConfig::recipe(Architecture::GatedDelta).with_muon(muon);
        let mut trainer = config.init(model.clone()).unwrap();
        trainer.step(0.1, Batch::new(tokens(1, [1, 2], &device), tokens(1, [2, 3], &device))).unwrap();
        weights(&trainer.into_model())
    });
    let differs = |name: &&String| Tolerance::F32.check(&with_muon[*name], &plain[*name]).is_err();
    assert_eq!(Vec::from_iter(plain.keys().filter(differs)), ["blocks.0.block.input.weight"]);
}

#[test]
fn a_stored_block_is_found_by_its_name() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex());
    let model = mixed_model().init(&device);
    checkpoints::save(&model, &folder).unwrap();
    let loaded = checkpoints::load(&folder, &device).unwrap();
    assert_eq!((loaded.config(), weights(&loaded)), (model.config(), weights(&model)));

    for format in ["mamba2", "mamba-ssm", "rwkv7", "rwkv7-pth", "gated-deltanet", "qwen3.5"] {
        let out = tempfile::tempdir().unwrap();
        let export = Export::new().with_format(format.parse::<Format>().unwrap());
        let name = if format.ends_with("pth") { "model.pth" } else { "model" };
        assert!(export.write(&model, out.path().join(name)).is_err(), "{format} cannot hold these blocks");
    }

    let path = folder.path().join(checkpoints::CONFIG_FILE);
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("Summer", "Winter")).unwrap();
    refused(checkpoints::load(&folder, &device), &["\"Winter\"", "BlockConfig::register"]);
}

#[test]
fn what_a_stack_or_a_model_cannot_take_is_named() {
    let device = Device::flex().autodiff();
    let model = |block: BlockConfig| LanguageModelConfig::new(Architecture::GatedDelta, 10, 4, vec![block]);
    let two_directions = BlockConfig::from(GruConfig::new(4, 2).with_bidirectional(true));
    StackConfig::new(4, vec![two_directions.clone()]).validate().unwrap();
    refused(model(two_directions).validate(), &["`Gru` at index 0", "causal"]);
    refused(model(GruConfig::new(4, 3).into()).validate(), &["`hidden_size` is 3"]);
    refused(every_kind().with_dropout(1.0).validate(), &["StackConfig", "`dropout` is 1"]);

    let narrow: LanguageModel = model(BlockConfig::custom(SummerConfig::new(4, 3))).init(&device);
    refused(narrow.try_forward(tokens(1, [1, 2], &device), None, None), &["`Summer`", "returns [1, 2, 3]"]);
    let recomputing = TrainerConfig::recipe(Architecture::GatedDelta).with_recompute(true);
    refused(recomputing.init(mixed_model().init(&device)), &["`recompute`", "`Summer`"]);

    let mamba = Mamba2Config::new(4).with_head_size(4).with_state_size(4);
    let x = input([1, 2, 4], DType::F32, &device);
    let (_, state) = mamba.init(&device).forward(x.clone(), None);
    let stack = StackConfig::new(4, vec![mamba.into()]).init(&device);
    refused(stack.try_forward(x, None, Some(state)), &["Stack", "has the part `history`"]);
}

/// In its own process, since other tests draw from the device's generator.
#[test]
fn a_runs_seed_reaches_layers_that_burn_initialises() {
    in_fresh_process(concat!(module_path!(), "::a_runs_seed_reaches_layers_that_burn_initialises"), || {
        let blocks = vec![BlockConfig::custom(SummerConfig::new(4, 4).with_unseeded(true))];
        let model = LanguageModelConfig::new(Architecture::Mamba2, 5, 4, blocks);
        let job = RunConfig::new(
            model,
            TrainerConfig::recipe(Architecture::Mamba2),
            Schedule::new(0.01, 1),
            [1, 1],
        );
        let [first, again, other] = [1, 1, 2].map(|seed| {
            let (folder, job) = (tempfile::tempdir().unwrap(), job.clone().with_seed(seed).with_quiet(true));
            let (_, trainer) = job.start(&folder, &Device::flex().autodiff()).unwrap();
            weights(&trainer.into_model())["blocks.0.block.input.weight"].clone()
        });
        assert!(first == again && first != other);
        String::new()
    });
}
