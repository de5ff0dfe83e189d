//! Start values for weights. They are drawn on the host, so that they do not depend on the device.

use burn::{
    module::{Param, ParamId},
    nn::Linear,
    tensor::{DType, Device, Distribution, Tensor, TensorData},
};
use kernels::orthogonal::orthogonal_rows;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::{Open01, StandardNormal};
use rayon::prelude::*;

/// The random values that one task draws.
const RUN: usize = 1 << 15;

/// How a tensor is filled.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fill {
    /// With this value everywhere.
    Constant(f64),
    /// With this standard deviation.
    Normal(f64),
    /// Between minus and plus this bound.
    Uniform(f64),
    /// A matrix whose rows or columns, whichever are fewer, are orthogonal and of this length.
    Orthogonal(f64),
}

impl Fill {
    /// PyTorch's default for the weights and biases of linear layers and convolutions.
    pub fn fan_in(inputs: usize) -> Self {
        Self::Uniform((inputs as f64).powf(-0.5))
    }
}

/// Makes a module's f32 parameters, one after another. Before a checkpoint is loaded, it gives placeholders
/// that take no memory.
///
/// # Panics
///
/// Its methods panic if a size is 0, or if a [`Fill`] is not finite or has an empty range.
#[derive(Debug)]
pub struct Init {
    rng: Option<StdRng>,
    device: Device,
}

impl Init {
    /// One whose seed follows [`Device::seed`].
    pub fn new(device: &Device) -> Self {
        Self::seeded(draw_seed(device), device)
    }

    /// One seed gives the same values on every device.
    pub fn seeded(seed: u64, device: &Device) -> Self {
        Self { rng: Some(StdRng::seed_from_u64(seed)), device: device.clone() }
    }

    /// Makes parameters that have shapes but take no memory, for a checkpoint to replace.
    pub(crate) fn placeholders(device: &Device) -> Self {
        Self { rng: None, device: device.clone() }
    }

    /// Where the parameters are made.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A parameter of this shape.
    pub fn tensor<const D: usize>(&mut self, dims: [usize; D], fill: Fill) -> Param<Tensor<D>> {
        let is_sound = match fill {
            Fill::Constant(value) | Fill::Normal(value) | Fill::Orthogonal(value) => value.is_finite(),
            Fill::Uniform(bound) => bound > 0.0 && bound.is_finite(),
        };
        assert!(is_sound, "Init: {fill:?} cannot fill a parameter");
        self.param(dims, |rng| {
            let count = dims.iter().product();
            match fill {
                Fill::Constant(value) => vec![value as f32; count],
                Fill::Normal(deviation) => normal(rng, count, deviation),
                Fill::Uniform(bound) => draws(rng, count, |rng| rng.random_range(-bound..bound)),
                Fill::Orthogonal(gain) => orthogonal(rng, dims[0], count / dims[0], gain),
            }
        })
    }

    /// A linear layer without a bias, whose weight is `[inputs, outputs]`.
    pub fn linear(&mut self, inputs: usize, outputs: usize, fill: Fill) -> Linear {
        Linear { weight: self.tensor([inputs, outputs], fill), bias: None }
    }

    /// A vector whose values follow from their indices.
    pub fn vector(&mut self, length: usize, value: impl Fn(usize) -> f64) -> Param<Tensor<1>> {
        self.param([length], |_| (0..length).map(|index| value(index) as f32).collect())
    }

    /// The logarithms of decay rates that are uniform between `least` and 16, ends excluded.
    pub fn log_decay_rates(&mut self, heads: usize, least: f64) -> Param<Tensor<1>> {
        self.quantiles(heads, |quantile| (least + (16.0 - least) * quantile).ln())
    }

    /// Biases that softplus turns into step sizes, log-uniform from 0.001 to 0.1.
    pub fn step_biases(&mut self, heads: usize) -> Param<Tensor<1>> {
        self.quantiles(heads, |quantile| (0.001 * 100f64.powf(quantile)).exp_m1().ln())
    }

    fn quantiles(&mut self, length: usize, value: impl Fn(f64) -> f64) -> Param<Tensor<1>> {
        self.param([length], |rng| (0..length).map(|_| value(rng.sample(Open01)) as f32).collect())
    }

    fn param<const D: usize>(
        &mut self,
        dims: [usize; D],
        values: impl FnOnce(&mut StdRng) -> Vec<f32>,
    ) -> Param<Tensor<D>> {
        assert!(!dims.contains(&0), "Init: a parameter of shape {dims:?} would be empty");
        let Some(rng) = &mut self.rng else {
            let zeros = move |device: &Device, tracked| {
                Tensor::zeros(dims, (device, DType::F32)).set_require_grad(tracked)
            };
            return Param::uninitialized(ParamId::new(), zeros, self.device.clone(), true, dims.into());
        };
        Param::from_tensor(Tensor::from_data(TensorData::new(values(rng), dims), (&self.device, DType::F32)))
    }
}

/// A seed from the device's own generator.
pub(crate) fn draw_seed(device: &Device) -> u64 {
    let draws = Tensor::<1>::random([4], Distribution::Default, (device, DType::F32)).into_data();
    draws.iter::<f32>().fold(0, |seed, draw| seed << 16 ^ (draw * 65536.0) as u64)
}

/// Each run of values has its own generator, so the number of threads changes nothing.
fn draws(rng: &mut StdRng, count: usize, draw: impl Fn(&mut StdRng) -> f64 + Sync) -> Vec<f32> {
    let mut values = vec![0.0; count];
    let runs: Vec<_> = values.chunks_mut(RUN).map(|run| (run, StdRng::from_rng(rng))).collect();
    runs.into_par_iter().for_each(|(run, mut rng)| run.fill_with(|| draw(&mut rng) as f32));
    values
}

fn normal(rng: &mut StdRng, count: usize, deviation: f64) -> Vec<f32> {
    draws(rng, count, |rng| deviation * rng.sample::<f64, _>(StandardNormal))
}

fn orthogonal(rng: &mut StdRng, rows: usize, columns: usize, gain: f64) -> Vec<f32> {
    let vectors = orthogonal_rows(normal(rng, rows * columns, 1.0), rows.max(columns), gain as f32);
    if rows <= columns {
        return vectors;
    }
    (0..rows * columns)
        .into_par_iter()
        .map(|index| vectors[index % columns * rows + index / columns])
        .collect()
}
