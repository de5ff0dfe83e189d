//! One description of a call of the op, and the means to run and judge it.

use std::fmt;

use burn::{
    backend::DispatchTensor,
    tensor::{DType, Tensor},
};
use burn_recurrent::{
    Documents, Error,
    ops::{Attention, AttentionInputs, KeyValueCache, Path, attention},
};

use crate::{
    ops::harness::Tensors,
    support::{Array, Arrays, Layout, Random, Report, Target, Tolerance, backward, gradient, targets, track},
};

/// The query heads, the key heads and their size.
pub type Heads = [usize; 3];

/// A call and the cotangents of its results, held on the host.
#[derive(Clone, Debug)]
pub struct Case {
    pub documents: Documents,
    /// The length of each sequence's cache. If all are 0, there is none.
    pub cached: Vec<usize>,
    /// `q`, `k`, `v`, and the cache's `keys` and `values`.
    pub inputs: Arrays,
    /// For any of `y` and the final cache's `keys` and `values`.
    pub cotangents: Arrays,
    pub scale: Option<f64>,
    /// Of `q`, `k`, `v` and the cotangent of `y`.
    pub layout: Layout,
}

pub fn rows(batch: usize, time: usize) -> Documents {
    Documents::from_padded_lengths(&vec![time; batch], time).unwrap()
}

pub fn packed(lengths: &[usize]) -> Documents {
    Documents::from_lengths(lengths).unwrap()
}

/// Every target but the reference.
pub fn kernels() -> Vec<Target> {
    targets().into_iter().filter(|target| target.path != Path::Reference).collect()
}

impl Case {
    /// Random values that are exact in every dtype.
    pub fn seeded(documents: Documents, [query_heads, key_heads, size]: Heads, cached: &[usize]) -> Self {
        let ([batch, time], past) = (documents.dims(), cached.iter().sum::<usize>());
        let mut random = Random::new((time + past) as u64);
        let mut draw = |(name, shape): (&str, &[usize])| {
            (name.to_owned(), random.normal(shape).rounded(DType::BF16).rounded(DType::F16))
        };
        let (queries, keys) = ([batch, time, query_heads, size], [batch, time, key_heads, size]);
        let mut inputs = Arrays::from([("q", &queries[..]), ("k", &keys), ("v", &keys)].map(&mut draw));
        if past > 0 {
            inputs.extend(["keys", "values"].map(|name| draw((name, &[past, key_heads, size]))));
        }
        let cotangents = [draw(("y", &queries))].into();
        Self { documents, cached: cached.into(), inputs, cotangents, scale: None, layout: Layout::Contiguous }
    }

    /// Has the loss read the final cache too.
    pub fn reading_the_cache(mut self) -> Self {
        let tokens = self.documents.spans().map(|span| span.len()).chain(self.cached.clone()).sum();
        let (mut random, shape) = (Random::new(1), &self.inputs["k"].shape);
        for name in ["keys", "values"] {
            let cotangent = random.normal(&[tokens, shape[2], shape[3]]);
            self.cotangents.insert(name.into(), cotangent.rounded(DType::BF16).rounded(DType::F16));
        }
        self
    }

    pub fn forward_only(self) -> Self {
        Self { cotangents: Arrays::new(), ..self }
    }

    pub fn suits(&self, target: &Target) -> bool {
        !target.is_chunked() || self.inputs["q"].shape[3].is_multiple_of(8)
    }

    pub fn call(&self, tensors: &Tensors) -> Result<Attention, Error> {
        let [q, k, v] = ["q", "k", "v"].map(|name| tensors.get(name));
        let cache = tensors
            .optional("keys")
            .map(|keys| KeyValueCache::new(keys, tensors.get("values"), &self.cached));
        let call = attention(AttentionInputs { q, k, v }).with_scale(self.scale);
        Ok(call.with_state(cache.transpose()?).with_documents(&self.documents))
    }

    pub fn upload(&self, target: &Target) -> Tensors {
        let is_tracked = !self.cotangents.is_empty();
        let device = if is_tracked { target.device.clone().autodiff() } else { target.device.clone() };
        let upload = |(name, array): (&String, &Array)| {
            let tensor = self.layout_of(array).upload(array, &device, target.dtype);
            (name.clone(), if is_tracked { track(tensor) } else { tensor })
        };
        Tensors(self.inputs.iter().map(upload).collect())
    }

    /// Returns `out.y`, each other `out.*` that has a cotangent, and every `grad.*`.
    pub fn run(&self, target: &Target) -> Result<Arrays, String> {
        let tensors = self.upload(target);
        let results = self.call(&tensors).and_then(|call| call.with_path(target.path).run());
        let (y, cache) = results.map_err(|error| error.to_string())?;
        assert_eq!(y.dtype(), target.dtype);
        let mut outputs = vec![("y", y.into_dispatch())];
        if self.cotangents.contains_key("keys") {
            let (keys, values) = cache.to_tensors().unwrap();
            outputs.extend([("keys", keys.into_dispatch()), ("values", values.into_dispatch())]);
        }
        let pair = |(name, output): &(&str, DispatchTensor)| {
            let array = self.cotangents.get(*name)?;
            Some((output.clone(), self.layout_of(array).upload(array, &target.device, target.dtype)))
        };
        let pairs = Vec::from_iter(outputs.iter().filter_map(pair));
        let mut results = Arrays::from_iter(
            outputs.into_iter().map(|(name, y)| (format!("out.{name}"), Array::download(y))),
        );
        if !pairs.is_empty() {
            let gradients = backward(pairs);
            for (name, leaf) in &tensors.0 {
                results.extend(
                    gradient(leaf, &gradients).map(|grad| (format!("grad.{name}"), Array::download(grad))),
                );
            }
        }
        Ok(results)
    }

    pub fn oracle(&self) -> Arrays {
        self.run(&Target::oracle()).expect("the reference runs every case")
    }

    /// Compares the results of each target that the case suits with `want`.
    pub fn check_against(&self, want: &Arrays, targets: &[Target], report: &mut Report) {
        for target in targets.iter().filter(|target| self.suits(target)) {
            if let Some(got) = report.attempt(self, target, || self.run(target)) {
                report.compare(self, target, &got, want, |name| tolerance(name, target.dtype));
            }
        }
    }

    fn layout_of(&self, array: &Array) -> Layout {
        if array.shape.len() == 4 { self.layout } else { Layout::Contiguous }
    }
}

/// The same bounds as the recurrences have.
pub fn tolerance(result: &str, dtype: DType) -> Tolerance {
    match dtype {
        DType::F64 => Tolerance::F64,
        DType::F32 => Tolerance::F32,
        _ if result.starts_with("out.") => Tolerance::Rms(0.005),
        _ => Tolerance::Rms(0.008),
    }
}

/// Compares each case's results on every kernel with the reference's in f64.
pub fn check(cases: impl IntoIterator<Item = Case>) {
    let mut report = Report::default();
    for case in cases {
        case.check_against(&case.oracle(), &kernels(), &mut report);
    }
}

/// A tensor's tokens from `start` on.
pub fn tokens<const D: usize>(x: &Tensor<D>, start: usize, length: usize) -> Tensor<D> {
    x.clone().narrow(1, start, length)
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (q, k, count) = (&self.inputs["q"].shape, &self.inputs["k"].shape, self.documents.count());
        write!(f, "attention of {q:?} to {} heads, in {count} sequences after {:?}", k[2], self.cached)?;
        write!(f, ", {:?}", self.layout)
    }
}
