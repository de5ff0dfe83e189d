//! The log-likelihoods of continuations. Those of one question go on from one state.

use std::iter::{repeat_n, zip};

use burn::{
    module::Module,
    tensor::{DType, Int, Tensor, TensorData},
};

use crate::{
    Documents, Error,
    blocks::parts::Pass,
    models::{Flow, LanguageModel, ModelState},
    train::CrossEntropy,
};

/// The most tokens whose logits exist at once.
const HEAD_TOKENS: usize = 256;

/// A context and a continuation.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// The context has at least two of these, with the start token.
    pub tokens: Vec<u32>,
    /// How many of the last ones are the continuation.
    pub scored: usize,
}

pub(super) struct Likelihood {
    pub log_likelihood: f64,
    /// Whether each token was the likeliest in its place.
    pub is_greedy: bool,
}

impl Choice {
    /// The first tokens that all have, and whose predictions none needs: at least the start token.
    pub fn shared(choices: &[Self]) -> usize {
        let common = |choice: &Self| {
            let unscored = &choice.tokens[..choice.tokens.len() - choice.scored - 1];
            zip(unscored, &choices[0].tokens).take_while(|(own, first)| own == first).count()
        };
        choices.iter().map(common).min().unwrap_or(0)
    }
}

/// For each question, of each choice. The model has no autodiff. `is_greedy` is found only if it is wanted.
pub(super) fn likelihoods(
    model: &LanguageModel,
    questions: &[&[Choice]],
    wants_greedy: bool,
) -> Result<Vec<Vec<Likelihood>>, Error> {
    let (mut contexts, mut rests, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    let (mut places, mut targets, mut end) = (Vec::new(), Vec::new(), 0);
    for (row, choices) in questions.iter().enumerate() {
        let shared = Choice::shared(choices);
        contexts.push(&choices[0].tokens[..shared]);
        rows.extend(repeat_n(row, choices.len()));
        for Choice { tokens, scored } in *choices {
            rests.push(&tokens[shared..tokens.len() - 1]);
            end += tokens.len() - 1 - shared;
            places.extend((end - scored..end).map(|place| place as i32));
            targets.extend(tokens[tokens.len() - scored..].iter().map(|token| token.cast_signed()));
        }
    }
    let state = read(model, &contexts, None, |_, _, state| state.select(&rows))?;
    let (x, head) = read(model, &rests, Some(state), |pass, flow, _| model.head_operands(pass, flow))?;

    let (device, mut found) = (x.device(), Vec::new());
    for (places, targets) in zip(places.chunks(HEAD_TOKENS), targets.chunks(HEAD_TOKENS)) {
        let upload =
            |ids: &[i32]| Tensor::<1, Int>::from_data(TensorData::new(ids.to_vec(), [ids.len()]), &device);
        let pass = model.begin([1, places.len()], &device, None)?;
        let logits = pass.product(x.clone().select(1, upload(places)), head.clone())?;
        let likeliest = match wants_greedy {
            true => download(logits.clone().argmax(2).float())?,
            false => vec![f32::NAN; targets.len()],
        };
        let losses = download(CrossEntropy::new().each(logits, upload(targets).unsqueeze())?)?;
        found.extend(zip(
            losses,
            zip(likeliest, targets).map(|(likeliest, &target)| likeliest == target as f32),
        ));
    }
    let mut found = found.into_iter();
    let mut total = |choice: &Choice| {
        let (losses, hits): (Vec<f32>, Vec<bool>) = found.by_ref().take(choice.scored).unzip();
        Likelihood {
            log_likelihood: -losses.into_iter().map(f64::from).sum::<f64>(),
            is_greedy: !hits.contains(&false),
        }
    };
    Ok(questions.iter().map(|choices| choices.iter().map(&mut total).collect()).collect())
}

/// Runs the blocks over these sequences, packed in one row.
fn read<T>(
    model: &LanguageModel,
    sequences: &[&[u32]],
    state: Option<ModelState>,
    then: impl FnOnce(&Pass, Flow, ModelState) -> Result<T, Error>,
) -> Result<T, Error> {
    let documents = Documents::from_lengths(&Vec::from_iter(sequences.iter().map(|tokens| tokens.len())))?;
    let ids = Vec::from_iter(sequences.concat().into_iter().map(|token| token as f32));
    let device = model.devices().swap_remove(0);
    let ids = Tensor::from_data(TensorData::new(ids, documents.dims()), (&device, DType::F32));
    let pass = model.begin(documents.dims(), &device, Some(&documents))?;
    model.plan_stack(&pass, Some(&documents))?;
    let (flow, state) = model.stack(&pass, ids, Some(&documents), model.start_states(state)?)?;
    then(&pass, flow, state)
}

fn download<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, Error> {
    tensor
        .try_into_vec_as()
        .map_err(|error| Error::unsupported("Questions", format!("the device failed: {error}")))
}
