//! PyTorch's `GRU` and `RNN`, loaded by their own names, on every path.

use burn::tensor::{DType, Device, TensorData};
use burn_recurrent::{
    Documents,
    blocks::{GruConfig, Nonlinearity, RnnConfig},
    ops::Cell,
};

use super::{
    blocks::{Trial, weights},
    case::{Case, is_exact, rows},
};
use crate::{
    fixtures::Counts,
    support::{Array, Arrays, Fixture, Report, Target, Tolerance, targets},
};

pub fn check_fixture(fixture: &Fixture, report: &mut Report, counts: &mut Counts) {
    let Some(layer) = report.attempt(&fixture.name, "reading", || Layer::of(fixture)) else { return };
    for target in targets().into_iter().filter(|target| target.dtype != DType::F16) {
        counts.entry(format!("{target} for {}", fixture.kind)).or_default().ran += 1;
        if !is_exact(&target) {
            // Only the tensor cores round the state.
            let case = layer.projected();
            if target.is_chunked() { case.away_from_the_kink() } else { case }.check_on(&[target], report);
        } else if let Some(got) = report.attempt(&fixture.name, &target, || Ok(layer.run(&target))) {
            report.compare(&fixture.name, &target, &got, &layer.expected(), |_| Tolerance::F32);
        }
    }
}

struct Layer<'a> {
    fixture: &'a Fixture,
    cell: Cell,
    sizes: [usize; 2],
}

/// Evaluates an expression with the layer as a block, whose weights are these arrays.
macro_rules! with_block {
    ($layer:expr, $arrays:expr, $device:expr, |$block:ident| $body:expr) => {{
        let ([inputs, size], attrs) = ($layer.sizes, &$layer.fixture.attrs);
        let (bias, bidirectional) = (attrs["bias"] == true, attrs["bidirectional"] == true);
        let tensors = |name: &str| {
            $arrays(name).map(|array: &Array| TensorData::new(array.values.clone(), array.shape.clone()))
        };
        if $layer.cell == Cell::Gru {
            let config = GruConfig::new(inputs, size).with_bias(bias).with_bidirectional(bidirectional);
            let $block = config.init_from_pytorch(0, tensors, $device).unwrap();
            $body
        } else {
            let nonlinearity =
                if $layer.cell == Cell::Relu { Nonlinearity::Relu } else { Nonlinearity::Tanh };
            let config = RnnConfig::new(inputs, size).with_bias(bias).with_bidirectional(bidirectional);
            let $block =
                config.with_nonlinearity(nonlinearity).init_from_pytorch(0, tensors, $device).unwrap();
            $body
        }
    }};
}

impl<'a> Layer<'a> {
    fn of(fixture: &'a Fixture) -> Result<Self, String> {
        let cell = match (fixture.kind.as_str(), fixture.attrs["nonlinearity"].as_str()) {
            ("gru", _) => Cell::Gru,
            (_, Some("tanh")) => Cell::Tanh,
            (_, Some("relu")) => Cell::Relu,
            (_, other) => return Err(format!("the nonlinearity {other:?} is unknown")),
        };
        let size = |key: &str| fixture.attrs[key].as_u64().ok_or(format!("`{key}` is missing"));
        Ok(Self { fixture, cell, sizes: [size("input_size")? as usize, size("hidden_size")? as usize] })
    }

    fn run(&self, target: &Target) -> Arrays {
        let Fixture { inputs, cotangents, documents, params, .. } = self.fixture;
        let trial =
            Trial { inputs: inputs.clone(), cotangents: cotangents.clone(), documents: documents.clone() };
        with_block!(self, |name| params.get(name), &target.device.clone().autodiff(), |block| {
            trial.run(block.with_path(target.path), target.dtype)
        })
    }

    /// The weights' gradients get our layout as the weights do.
    fn expected(&self) -> Arrays {
        let Fixture { expected, params, .. } = self.fixture;
        let mut results = expected.clone();
        results.retain(|name, _| !params.contains_key(name.trim_start_matches("grad.")));
        let gradient = |name: &str| expected.get(&format!("grad.{name}"));
        results.extend(with_block!(self, gradient, &Device::flex(), |block| weights(&block)));
        results
    }

    /// The call of the op that the block makes, for a path that rounds to be judged on its own inputs.
    fn projected(&self) -> Case {
        let Fixture { inputs, cotangents, documents, params, .. } = self.fixture;
        let weights = with_block!(self, |name| params.get(name), &Device::flex(), |block| weights(&block));
        let (input_layer, hidden_layer) =
            (weights.values().take(weights.len() / 2), weights.values().skip(weights.len() / 2));
        let (input_layer, x) = (Vec::from_iter(input_layer), &inputs["x"]);
        let projected = Array::from_fn(&[x.shape[0], x.shape[1], input_layer[0].shape[1]], |at| {
            let terms =
                (0..x.shape[2]).map(|term| x.at(&[at[0], at[1], term]) * input_layer[0].at(&[term, at[2]]));
            terms.sum::<f64>() + input_layer.get(1).map_or(0.0, |bias| bias.values[at[2]])
        });
        let documents: Documents = documents.clone().unwrap_or_else(|| rows(x.shape[0], x.shape[1]));
        let mut inputs = inputs.clone();
        inputs.insert("x".into(), projected.rounded(DType::F32));
        inputs.extend(["weight".into(), "bias".into()].into_iter().zip(hidden_layer.cloned()));
        Case::of(self.cell, documents, inputs, cotangents.clone()).labelled(&self.fixture.name)
    }
}
