//! The model's passes over prompts and over new tokens, which make logits only for the last token.

use std::fmt::Display;

use burn::{
    module::Module,
    tensor::{DType, Device, Tensor, TensorData},
};

use super::{NAME, Prompt};
use crate::{
    Error,
    blocks::State,
    models::{Flow, LanguageModel, ModelState},
};

/// The most tokens of a prompt in one pass, which bounds its memory. A GPU needs more to be kept busy.
const CPU_PIECE: usize = 512;
const GPU_PIECE: usize = 2048;

/// Where some sequences stand.
#[derive(Clone, Debug)]
pub(super) struct Front {
    /// Of each one's next token: `[sequences, vocabulary]`.
    pub logits: Vec<f32>,
    pub state: ModelState,
}

#[derive(Debug)]
pub(super) struct Passes {
    pub model: LanguageModel,
    pub device: Device,
}

impl Passes {
    pub fn new(model: &LanguageModel) -> Self {
        let model = model.valid();
        Self { device: model.devices().swap_remove(0), model }
    }

    /// Reads each prompt alone, so that no other changes how its sums are rounded.
    pub fn read(&self, prompts: &[Prompt]) -> Result<Front, Error> {
        let is_repeat = |one: &Prompt, next: &Prompt| {
            one.tokens == next.tokens && one.state.is_none() && next.state.is_none()
        };
        let mut fronts = Vec::new();
        for equals in prompts.chunk_by(is_repeat) {
            fronts.extend(std::iter::repeat_n(
                self.on_its_threads(|| self.read_one(&equals[0]))?,
                equals.len(),
            ));
        }
        if fronts.len() == 1 {
            return Ok(fronts.remove(0));
        }
        let block =
            |index| State::join(&Vec::from_iter(fronts.iter().map(|front| &front.state.blocks()[index])));
        let state = ModelState::new((0..fronts[0].state.blocks().len()).map(block).collect());
        Ok(Front { logits: fronts.into_iter().flat_map(|front| front.logits).collect(), state })
    }

    /// Reads one token of each sequence.
    pub fn step(&self, tokens: &[u32], state: ModelState) -> Result<Front, Error> {
        self.on_its_threads(|| {
            let (logits, state) = self.launch_step(self.upload(tokens, [tokens.len(), 1]), state)?;
            Ok(Front { logits: download(logits)?, state })
        })
    }

    /// A step, with no wait for the device.
    pub fn launch_step(&self, ids: Tensor<2>, state: ModelState) -> Result<(Tensor<3>, ModelState), Error> {
        let (flow, state) = self.stack(ids, Some(state))?;
        Ok((self.last_logits(flow)?, state))
    }

    pub fn upload(&self, tokens: &[u32], dims: [usize; 2]) -> Tensor<2> {
        let ids = TensorData::new(Vec::from_iter(tokens.iter().map(|&token| token as f32)), dims);
        Tensor::from_data(ids, (&self.device, DType::F32))
    }

    fn read_one(&self, prompt: &Prompt) -> Result<Front, Error> {
        let plain = |state: State| state.map(Tensor::without_autodiff, Tensor::without_autodiff);
        let (mut state, mut last) = (prompt.state.clone().map(|state| state.map(plain)), None);
        let piece = if self.is_cpu() { CPU_PIECE } else { GPU_PIECE }.min(prompt.tokens.len());
        self.model.plan_stack(&self.model.begin([1, piece], &self.device, None)?, None)?;
        for tokens in prompt.tokens.chunks(piece) {
            let (flow, end) = self.stack(self.upload(tokens, [1, tokens.len()]), state)?;
            (last, state) = (Some(flow), Some(end));
        }
        let (flow, state) = last.zip(state).expect("a prompt has tokens");
        Ok(Front { logits: download(self.last_logits(flow)?)?, state })
    }

    fn stack(&self, ids: Tensor<2>, state: Option<ModelState>) -> Result<(Flow, ModelState), Error> {
        let (pass, states) =
            (self.model.begin(ids.dims(), &self.device, None)?, self.model.start_states(state)?);
        self.model.stack(&pass, ids, None, states)
    }

    fn last_logits(&self, Flow { stream, addend, .. }: Flow) -> Result<Tensor<3>, Error> {
        let [batch, time, width] = stream.dims();
        let last = |x: Tensor<3>| if time == 1 { x } else { x.narrow(1, time - 1, 1) };
        let pass = self.model.begin([batch, 1], &self.device, None)?;
        pass.check_products([[width, self.model.config().vocabulary]])?;
        let flow = Flow { stream: last(stream), addend: addend.map(last), v_first: None };
        let (x, head) = self.model.head_operands(&pass, flow)?;
        pass.product(x, head)
    }

    /// A step is hundreds of short parallel loops. From outside rayon's pool, each would put this thread
    /// to sleep and wake it again. A GPU's work stays here, since each thread has a stream of its own.
    fn on_its_threads<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        if self.is_cpu() { rayon::scope(|_| work()) } else { work() }
    }

    fn is_cpu(&self) -> bool {
        self.device == Device::flex()
    }
}

fn download(logits: Tensor<3>) -> Result<Vec<f32>, Error> {
    logits.try_into_vec_as().map_err(device_failure)
}

pub(super) fn device_failure(error: impl Display) -> Error {
    Error::unsupported(NAME, format!("the device failed: {error}"))
}
