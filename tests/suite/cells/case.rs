//! A call of `rnn` held on the host, and the means to run and judge it.

use std::{collections::BTreeMap, fmt, ops::Range};

use burn::{
    backend::{Dispatch, DispatchTensor, TensorMetadata, ops::FloatTensorOps},
    tensor::{DType, Tensor},
};
use burn_recurrent::{
    Documents,
    ops::{Cell, Path, RnnInputs, rnn},
};

use crate::support::{
    Array, Arrays, Layout, Random, Report, Target, Tolerance, backward, gradient, targets, track,
};

pub const CELLS: [Cell; 4] = [Cell::Gru, Cell::GruResetBefore, Cell::Tanh, Cell::Relu];
pub const INPUTS: [&str; 4] = ["x", "weight", "bias", "state"];

#[derive(Clone)]
pub struct Case {
    pub label: String,
    pub cell: Cell,
    pub documents: Documents,
    pub inputs: Arrays,
    /// For `y` and `state`. With neither, the call is made without autodiff.
    pub cotangents: Arrays,
    pub frozen: Vec<&'static str>,
    /// Of every input and cotangent.
    pub layout: Layout,
    pub gradient_checkpointing: bool,
}

pub fn rows(batch: usize, time: usize) -> Documents {
    Documents::from_padded_lengths(&vec![time; batch], time).unwrap()
}

/// Every target but the reference, and those that differ from another only in how they load and store.
pub fn kernels() -> Vec<Target> {
    let is_main = |target: &Target| {
        !matches!(
            (target.path, target.dtype),
            (Path::Reference, _) | (_, DType::F16) | (Path::Portable, DType::BF16)
        )
    };
    targets().into_iter().filter(is_main).collect()
}

/// Whether nothing is rounded to 16 bits. The emulation rounds its operands as the hardware does.
pub fn is_exact(target: &Target) -> bool {
    !target.is_half() && !target.is_chunked()
}

pub fn tolerance(target: &Target, result: &str) -> Tolerance {
    match (is_exact(target), target.dtype) {
        (true, DType::F64) => Tolerance::F64,
        (true, _) => Tolerance::F32,
        _ => Tolerance::Rms(if result.starts_with("out.") { 0.005 } else { 0.008 }),
    }
}

/// Compares each case's results on the [`kernels`] with those of the reference in f64.
pub fn check(cases: impl IntoIterator<Item = Case>) {
    let mut report = Report::default();
    cases.into_iter().for_each(|case| case.check_on(&kernels(), &mut report));
}

impl Case {
    /// A case with every input and both cotangents, whose weights are as in a fresh block.
    pub fn random(cell: Cell, [directions, size]: [usize; 2], documents: Documents) -> Self {
        let ([batch, time], channels) = (documents.dims(), directions * cell.gates() * size);
        let (state, bound) = ([documents.count(), directions, size], (size as f32).powf(-0.5));
        let mut random = Random::new((time * size) as u64);
        let (x, weight) =
            (random.normal(&[batch, time, channels]), random.uniform(&[size, channels], -bound..bound));
        let inputs = [x, weight, random.uniform(&[channels], -0.5..0.5), random.uniform(&state, -1.0..1.0)];
        let cotangents =
            [("y", random.normal(&[batch, time, directions * size])), ("state", random.normal(&state))];
        let cotangents = cotangents.map(|(name, array)| (name.into(), array)).into();
        Self::of(cell, documents, INPUTS.map(String::from).into_iter().zip(inputs).collect(), cotangents)
            .away_from_the_kink()
    }

    /// Keeps a ReLU's sums far from zero, where any rounding would switch a whole gradient on or off.
    pub fn away_from_the_kink(mut self) -> Self {
        if self.cell == Cell::Relu {
            let x = self.inputs["x"].map(|x| x + 2.0 * x.signum()).rounded(DType::F32);
            let weight = self.inputs["weight"].map(|weight| weight / 4.0);
            self.inputs.extend([("x".into(), x), ("weight".into(), weight)]);
        }
        self
    }

    pub fn of(cell: Cell, documents: Documents, inputs: Arrays, cotangents: Arrays) -> Self {
        let (label, frozen, layout) = (String::new(), Vec::new(), Layout::Contiguous);
        Self { label, cell, documents, inputs, cotangents, frozen, layout, gradient_checkpointing: false }
    }

    pub fn labelled(mut self, label: impl fmt::Display) -> Self {
        self.label += &format!(" {label}");
        self
    }

    pub fn without(mut self, inputs: &[&str]) -> Self {
        self.inputs.retain(|name, _| !inputs.contains(&name.as_str()));
        self.labelled(format_args!("without {inputs:?}"))
    }

    /// Makes the loss read only these outputs.
    pub fn reading(mut self, outputs: &[&str]) -> Self {
        self.cotangents.retain(|name, _| outputs.contains(&name.as_str()));
        self.labelled(format_args!("reading {outputs:?}"))
    }

    pub fn with_layout(mut self, layout: Layout) -> Self {
        for array in self.inputs.values_mut().chain(self.cotangents.values_mut()) {
            *array = layout.values(array);
        }
        Self { layout, ..self }.labelled(format_args!("{layout:?}"))
    }

    /// Sets the inputs and the cotangents of all tokens outside these spans.
    pub fn with_other_tokens(mut self, spans: &[Range<usize>], value: f64) -> Self {
        let time = self.documents.dims()[1];
        for array in [self.inputs.get_mut("x"), self.cotangents.get_mut("y")].into_iter().flatten() {
            let is_own = |at: &[usize]| spans.iter().any(|span| span.contains(&(at[0] * time + at[1])));
            *array = Array::from_fn(&array.shape, |at| if is_own(at) { array.at(at) } else { value });
        }
        self
    }

    /// Returns `out.y`, `out.state` and a `grad.*` for each input that takes a gradient.
    pub fn run(&self, target: &Target) -> Result<Arrays, String> {
        let device = match (self.cotangents.is_empty(), self.gradient_checkpointing) {
            (true, _) => target.device.clone(),
            (false, false) => target.device.clone().autodiff(),
            (false, true) => target.device.clone().autodiff().gradient_checkpointing(),
        };
        let is_tracked = |name: &str| !self.cotangents.is_empty() && !self.frozen.contains(&name);
        let mut leaves = BTreeMap::new();
        for (name, array) in &self.inputs {
            let tensor = self.layout.upload(array, &device, dtype_of(name, target));
            leaves.insert(name.as_str(), if is_tracked(name) { track(tensor) } else { tensor });
        }
        // Checkpointing drops the result of a reshape, and computes it again for the backward.
        let reshaped = |leaf: &DispatchTensor| match self.gradient_checkpointing {
            true => Dispatch::float_reshape(leaf.clone(), leaf.shape()),
            false => leaf.clone(),
        };
        let input = |name| leaves.get(name).map(reshaped);
        let [x, weight] = ["x", "weight"].map(|name| input(name).expect("a case has this input"));
        let (x, weight) = (Tensor::from_dispatch(x), Tensor::from_dispatch(weight));
        let (y, state) = rnn(RnnInputs { cell: self.cell, x, weight })
            .with_bias(input("bias").map(Tensor::from_dispatch))
            .with_state(input("state").map(Tensor::from_dispatch))
            .with_documents(&self.documents)
            .with_path(target.path)
            .run()
            .map_err(|error| error.to_string())?;

        let (mut pairs, mut results) = (Vec::new(), Arrays::new());
        let mut record = |kind: &str, name: &str, tensor: DispatchTensor| {
            assert_eq!(tensor.dtype(), dtype_of(name, target), "the dtype of {kind}.{name}");
            results.insert(format!("{kind}.{name}"), Array::download(tensor));
        };
        for (name, output) in [("y", y.into_dispatch()), ("state", state.into_dispatch())] {
            if let Some(cotangent) = self.cotangents.get(name) {
                pairs.push((output.clone(), self.layout.upload(cotangent, &target.device, output.dtype())));
            }
            record("out", name, output);
        }
        if !pairs.is_empty() {
            let gradients = backward(pairs);
            for (name, leaf) in leaves.iter().filter(|(name, _)| is_tracked(name)) {
                // Burn gives no gradient to an input that the loss does not depend on.
                let zeros = || self.inputs[*name].map(|_| 0.0).upload(&target.device, leaf.dtype());
                record("grad", name, gradient(leaf, &gradients).unwrap_or_else(zeros));
            }
        }
        Ok(results)
    }

    /// Burn's autodiff of the reference in f64, on the values that the target is given.
    pub fn oracle(&self, target: &Target) -> Arrays {
        let mut case = Self { layout: Layout::Contiguous, ..self.clone() };
        for (name, array) in case.inputs.iter_mut().chain(&mut case.cotangents) {
            let is_operand = name == "weight" && target.is_chunked();
            *array = array.rounded(if is_operand { DType::BF16 } else { dtype_of(name, target) });
        }
        case.run(&Target::oracle()).expect("the reference runs every case")
    }

    pub fn check_on(&self, targets: &[Target], report: &mut Report) {
        // Cases are exact in f32, so the exact targets share an oracle.
        let mut exact = None;
        for target in targets {
            let Some(got) = report.attempt(self, target, || self.run(target)) else { continue };
            let want = match is_exact(target) {
                true => &*exact.get_or_insert_with(|| self.oracle(target)),
                false => &self.oracle(target),
            };
            report.compare(self, target, &got, want, |name| tolerance(target, name));
        }
    }
}

fn dtype_of(name: &str, target: &Target) -> DType {
    if matches!(name, "x" | "y") { target.dtype } else { target.wide_dtype() }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans: Vec<_> = self.documents.spans().take(8).collect();
        let (dims, weight) = (self.documents.dims(), &self.inputs["weight"].shape);
        write!(f, "{:?} {dims:?} weight {weight:?} documents {spans:?}{}", self.cell, self.label)
    }
}
