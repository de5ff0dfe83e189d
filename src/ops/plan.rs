//! Chooses how a call is computed, from its shapes, its dtype and the device's properties alone.

use std::fmt;

use burn::{
    backend::{DispatchDevice, flex::FlexTensor},
    tensor::{DType, Device},
};
#[cfg(feature = "gpu")]
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kernels::common::Planned;

use super::backend::AnyKernel;
use crate::Error;

/// A way to compute an op. All of them compute the same function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The equations token by token in Burn's tensor operations. Slow, and runs on any backend.
    Reference,
    /// Native code for the Flex backend, vectorised and threaded.
    Cpu,
    /// CubeCL kernels that compute in f32 on any GPU.
    Portable,
    /// CubeCL kernels that turn chunks of tokens into tensor-core products, for bf16 and f16 on CUDA.
    /// On request they also run on Vulkan's cooperative matrices, where they take f32 and round it to bf16.
    TensorCore,
    /// The [`TensorCore`](Self::TensorCore) kernels on f32 tensors, with plain loops for their products.
    /// It checks them without the hardware, and is only taken on request.
    #[doc(hidden)]
    EmulatedTensorCore,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reference => "reference",
            Self::Cpu => "CPU",
            Self::Portable => "portable",
            Self::TensorCore => "tensor-core",
            Self::EmulatedTensorCore => "emulated tensor-core",
        })
    }
}

/// The path that a call takes, and why it takes no faster one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    path: Path,
    fallback_reason: Option<String>,
}

impl Plan {
    /// The path that the call takes.
    pub fn path(&self) -> Path {
        self.path
    }

    /// Why the fastest path for this device and dtype was passed over, if it was.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} path", self.path)?;
        self.fallback_reason.iter().try_for_each(|reason| write!(f, " ({reason})"))
    }
}

/// A checked call's sizes, from which each path makes a kernel or says why it cannot.
pub(crate) trait Plannable {
    /// Of the activations.
    fn dtype(&self) -> DType;

    /// Whether tensor cores are the fastest path for half precision.
    fn suits_tensor_cores(&self) -> bool;

    fn cpu(&self) -> Planned<FlexTensor>;

    #[cfg(feature = "gpu")]
    fn portable(&self, device: &CubeDevice) -> Planned<CubeTensor>;

    #[cfg(feature = "gpu")]
    fn chunked(&self, device: &CubeDevice, emulate: bool) -> Planned<CubeTensor>;
}

/// Plans a call whose tensors do not exist yet. The problem's sizes must be ones that the op accepts.
pub(crate) fn plan_ahead(
    context: &'static str,
    problem: &dyn Plannable,
    device: &Device,
    forced: Option<Path>,
) -> Result<Plan, Error> {
    Ok(choose(context, problem, &device.clone().without_autodiff(), forced)?.0)
}

/// Returns the plan and its kernel. The reference has none.
pub(super) fn choose(
    context: &'static str,
    problem: &dyn Plannable,
    device: &Device,
    forced: Option<Path>,
) -> Result<(Plan, Option<AnyKernel>), Error> {
    let device = device.as_dispatch();
    let (candidates, mut fallback_reason) = match forced {
        Some(path) => (vec![path], None),
        None => candidates(problem, device),
    };
    let mut refusal = String::new();
    for path in candidates {
        match kernel(path, problem, device) {
            Ok(kernel) => return Ok((Plan { path, fallback_reason }, kernel)),
            Err(reason) => refusal = format!("the {path} path cannot run this call: {reason}"),
        }
        fallback_reason.get_or_insert_with(|| refusal.clone());
    }
    Err(Error::unsupported(context, refusal))
}

/// The paths to try, fastest first. A size past a kernel's limits is an error, since the reference
/// would need far more memory still.
fn candidates(problem: &dyn Plannable, device: &DispatchDevice) -> (Vec<Path>, Option<String>) {
    let reference = |reason: &str| (vec![Path::Reference], Some(reason.to_owned()));
    match (device, problem.dtype()) {
        (DispatchDevice::Flex(_), _) => (vec![Path::Cpu], None),
        _ if !is_cube(device) => reference("this build has no kernels for this backend"),
        (_, DType::F64) => reference("the GPU kernels do not compute in f64"),
        (_, DType::BF16 | DType::F16) if problem.suits_tensor_cores() => {
            (vec![Path::TensorCore, Path::Portable], None)
        }
        _ => (vec![Path::Portable], None),
    }
}

fn is_cube(device: &DispatchDevice) -> bool {
    match device {
        #[cfg(feature = "gpu")]
        DispatchDevice::Cube(_) => true,
        _ => false,
    }
}

fn kernel(path: Path, problem: &dyn Plannable, device: &DispatchDevice) -> Result<Option<AnyKernel>, String> {
    let kernel = match (path, device) {
        (Path::Reference, _) => return Ok(None),
        (Path::Cpu, DispatchDevice::Flex(_)) => AnyKernel::Flex(problem.cpu()?),
        (Path::Cpu, _) => return Err("it needs the Flex device".into()),
        #[cfg(feature = "gpu")]
        (Path::Portable, DispatchDevice::Cube(device)) => AnyKernel::Cube(problem.portable(device)?),
        #[cfg(feature = "gpu")]
        (Path::TensorCore | Path::EmulatedTensorCore, DispatchDevice::Cube(device)) => {
            AnyKernel::Cube(problem.chunked(device, path == Path::EmulatedTensorCore)?)
        }
        _ => return Err("it needs a GPU device, and the `wgpu` or `cuda` feature".into()),
    };
    Ok(Some(kernel))
}

pub(super) fn warn_of_fallback(op: &str, plan: &Plan) {
    if plan.fallback_reason.is_some() {
        kernels::common::warn_once(format!("{op} takes the {plan}"));
    }
}
