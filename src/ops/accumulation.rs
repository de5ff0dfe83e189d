//! What the products on a GPU keep between the batches of a step: their weights as they round them, and the sums of
//! those weights' gradients, which each backward adds to in place.
//!
//! A product knows a weight by its node in Burn's graph. It leaves that node out of its own, so Burn finds only the
//! gradients of the weight's other uses.

use std::{
    cell::RefCell,
    collections::HashMap,
    iter::zip,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use burn::{
    backend::{DispatchDevice, DispatchTensor, autodiff::NodeId},
    tensor::{DType, Device, Tensor},
};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::{
    common::{
        Spec,
        gpu::{copy, cube::empty, running_sum},
    },
    gradients::{accumulate::new_sum, buckets::clear_failure},
    matmul::{self, accumulating::Accumulating},
};

use super::backend::{
    node_on_gpu,
    untracked::{launched, like_first_on_gpu, on_gpu},
};

thread_local! {
    static ENTERED: RefCell<Option<Accumulator>> = const { RefCell::new(None) };
}

/// The buffers stay at their addresses, so a graph can replay the products of any batch.
#[derive(Clone)]
pub(crate) struct Accumulator(Arc<Mutex<State>>);

struct State {
    device: CubeDevice,
    /// `[1]`: what multiplies the gradients of a backward.
    factor: DispatchTensor,
    keeps_rounded: bool,
    /// This step's weights that learn, and the index of each.
    indices: HashMap<NodeId, usize>,
    products: Vec<Product>,
}

struct Product {
    /// The index and the shape of each weight.
    weights: Vec<(usize, Spec)>,
    kernel: Arc<dyn Accumulating>,
    sum: DispatchTensor,
    rounded: Option<DispatchTensor>,
}

/// A product that is to sum its weights' gradients.
pub(super) struct Claim {
    accumulator: Accumulator,
    weights: Vec<(usize, Spec)>,
    values: Vec<DispatchTensor>,
    pub kernel: Arc<dyn Accumulating>,
}

/// Until it is dropped, this thread's products use the accumulator.
pub(crate) struct Entered(Option<Accumulator>);

impl Drop for Entered {
    fn drop(&mut self) {
        ENTERED.set(self.0.take());
    }
}

impl Accumulator {
    /// `None` off a GPU. Unless it `keeps_rounded` weights, each product rounds its own again.
    pub fn new(device: &Device, keeps_rounded: bool) -> Option<Self> {
        let plain = device.clone().without_autodiff();
        let DispatchDevice::Cube(device) = plain.as_dispatch() else { return None };
        let zero = |()| Tensor::<1>::zeros([1], (&plain, DType::F32)).into_dispatch();
        Some(Self(Arc::new(Mutex::new(State {
            device: device.clone(),
            factor: plain.memory_persistent_allocations((), zero),
            keeps_rounded,
            indices: HashMap::new(),
            products: Vec::new(),
        }))))
    }

    /// Clears the sums and rounds the weights. Each comes as its leaves, of which a tied one has several. They must
    /// have the same order in every step.
    pub fn begin_step(&self, weights: &[Vec<Tensor<1>>]) {
        self.set_factor(None);
        let mut state = self.state();
        state.indices.clear();
        for (index, leaves) in weights.iter().enumerate() {
            let nodes = leaves.iter().filter_map(|leaf| node_on_gpu(leaf.clone().into_dispatch()));
            state.indices.extend(nodes.map(|node| (node, index)));
        }
        for product in &state.products {
            let value = |(index, _): &(usize, _)| weights[*index][0].clone().inner().into_dispatch();
            let values = Vec::from_iter(product.weights.iter().map(value));
            scale(&product.sum, &state.factor);
            if let Some(rounded) = &product.rounded {
                round(&product.kernel, values, rounded);
            }
        }
    }

    /// Sets the `[1]` factor of the backwards that follow. Without one, they add nothing.
    pub fn set_factor(&self, factor: Option<Tensor<1>>) {
        let target = self.state().factor.clone();
        // Burn does not know of the writes in place, and could move its queued work past them.
        let run_queue = |tensors, work: fn(&[CubeTensor])| {
            launched(like_first_on_gpu("set_factor", tensors, move |tensors| {
                work(&tensors);
                tensors[0].clone()
            }));
        };
        run_queue(vec![target.clone()], |_| ());
        let tensors = [target].into_iter().chain(factor.map(Tensor::into_dispatch)).collect();
        run_queue(tensors, |tensors| copy::overwrite(&tensors[0], tensors.get(1).cloned()));
    }

    pub fn enter(&self) -> Entered {
        Entered(ENTERED.replace(Some(self.clone())))
    }

    /// Runs `work`, in which a backward launches what it always does, but adds nothing.
    pub fn dry_run<T>(&self, work: impl FnOnce() -> T) -> T {
        let factor = self.state().factor.clone();
        let factor = Tensor::from_dispatch(super::backend::graph::duplicate(factor));
        self.set_factor(None);
        let result = work();
        // Whatever failed meanwhile has left the buffers as they were.
        for Product { sum, rounded, .. } in &self.state().products {
            on_gpu(
                "clear_failures",
                [sum].into_iter().chain(rounded).cloned().collect(),
                Vec::new(),
                |buffers| {
                    buffers.iter().for_each(clear_failure);
                    Vec::new()
                },
            );
        }
        self.set_factor(Some(factor));
        result
    }

    /// The sums times any `[1]` share, each with its weight's index. They hold until the next step begins.
    pub fn finish(&self, share: Option<Tensor<1>>) -> Vec<(usize, Tensor<1>)> {
        if share.is_some() {
            self.set_factor(share);
            let state = self.state();
            state.products.iter().for_each(|product| scale(&product.sum, &state.factor));
        }
        self.set_factor(None);
        let sums = |product: &Product| {
            let (indices, specs): (Vec<_>, _) = product.weights.iter().cloned().unzip();
            let kernel = product.kernel.clone();
            let sums = on_gpu("weight_sums", vec![product.sum.clone()], specs, move |sum| {
                kernel.weight_sums(&sum[0])
            });
            zip(indices, sums.into_iter().map(Tensor::from_dispatch))
        };
        self.state().products.iter().flat_map(sums).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Claim {
    /// For the product of `x` with `weights`, whose results have these `widths`. There is none unless this thread has
    /// [entered](Accumulator::enter) an accumulator that knows all the weights. `x` must take a gradient, or there
    /// would be no backward.
    pub fn new(x: &Spec, weights: &[Tensor<2>], widths: &[usize]) -> Option<Self> {
        let accumulator = ENTERED.with_borrow(Option::clone)?;
        let state = accumulator.state();
        let describe = |weight: &Tensor<2>| {
            let index = *state.indices.get(&node_on_gpu(weight.clone().into_dispatch())?)?;
            (weight.dtype() == DType::F32).then(|| (index, Spec::new(weight.dims(), DType::F32)))
        };
        let described: Vec<_> = weights.iter().map(describe).collect::<Option<_>>()?;
        let specs = Vec::from_iter(described.iter().map(|(_, spec)| spec.clone()));
        let kernel = matmul::gpu::accumulating(&state.device, x, &specs, widths)?;
        drop(state);
        let values = weights.iter().map(|weight| weight.clone().without_autodiff().into_dispatch()).collect();
        Some(Self { accumulator, weights: described, values, kernel })
    }

    /// The kernel's inputs after `x`.
    pub fn operands(self) -> [DispatchTensor; 3] {
        let Self { accumulator, weights, mut values, kernel } = self;
        let mut state = accumulator.state();
        let is_same = |product: &Product| {
            product.weights == weights
                && (product.kernel.sum_len(), product.kernel.rounded())
                    == (kernel.sum_len(), kernel.rounded())
        };
        let position = state.products.iter().position(is_same).unwrap_or_else(|| {
            let product = Product::new(weights, kernel.clone(), &values, state.keeps_rounded);
            state.products.push(product);
            state.products.len() - 1
        });
        let Product { sum, rounded, .. } = &state.products[position];
        let rounded = rounded.clone().unwrap_or_else(|| match kernel.rounded() {
            Some(spec) => newly_rounded(&kernel, values, spec, false),
            None => values.remove(0),
        });
        [rounded, sum.clone(), state.factor.clone()]
    }
}

impl Product {
    fn new(
        weights: Vec<(usize, Spec)>,
        kernel: Arc<dyn Accumulating>,
        values: &[DispatchTensor],
        keeps_rounded: bool,
    ) -> Self {
        let spec = Spec::new([kernel.sum_len()], DType::F32);
        let mut sum = on_gpu("new_sum", values.into(), vec![spec.clone()], move |values| {
            vec![new_sum(&values[0], spec.shape.clone())]
        });
        let rounded = kernel.rounded().filter(|_| keeps_rounded);
        let rounded = rounded.map(|spec| newly_rounded(&kernel, values.into(), spec, true));
        Self { weights, kernel, sum: sum.remove(0), rounded }
    }
}

/// A matrix that `lasts` is kept out of the pools that the activations come from.
fn newly_rounded(
    kernel: &Arc<dyn Accumulating>,
    weights: Vec<DispatchTensor>,
    spec: Spec,
    lasts: bool,
) -> DispatchTensor {
    let kernel = kernel.clone();
    let mut rounded = on_gpu("round_weights", weights, vec![spec.clone()], move |weights| {
        let allocate = |()| empty(&weights[0], &spec);
        let rounded =
            if lasts { weights[0].client.memory_persistent_allocation((), allocate) } else { allocate(()) };
        kernel.round(&weights, &rounded);
        vec![rounded]
    });
    rounded.remove(0)
}

fn round(kernel: &Arc<dyn Accumulating>, weights: Vec<DispatchTensor>, rounded: &DispatchTensor) {
    let kernel = kernel.clone();
    on_gpu(
        "round_weights",
        [rounded.clone()].into_iter().chain(weights).collect(),
        Vec::new(),
        move |tensors| {
            kernel.round(&tensors[1..], &tensors[0]);
            Vec::new()
        },
    );
}

fn scale(sum: &DispatchTensor, factor: &DispatchTensor) {
    on_gpu("scale_sum", vec![sum.clone(), factor.clone()], Vec::new(), |tensors| {
        running_sum::scale(&tensors[0], &tensors[1]);
        Vec::new()
    });
}
