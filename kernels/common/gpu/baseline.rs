//! WebGPU's baseline limits, held to on every device so that a test anywhere proves them.

use std::cell::Cell;

use burn::{backend::cubecl::dtype_to_storage_type, tensor::DType};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

/// One more holds the scalar arguments.
const MAX_BUFFERS: usize = 7;
const MAX_UNITS: usize = 256;
const MAX_CUBES_PER_AXIS: usize = 65_535;
pub const MAX_SHARED_BYTES: usize = 16 * 1024;

pub fn element(dtype: DType) -> ElemType {
    dtype_to_storage_type(dtype)
}

/// The source of one launch's grid and buffers, which panics if they pass a limit.
pub struct Launch {
    pub client: Client,
    /// A cube alone counts as a cluster of one.
    clusters: usize,
    cluster_cubes: usize,
    units: usize,
    buffers: Cell<usize>,
}

impl Launch {
    /// `cubes` cubes of `units` units, on the device of `beside`.
    pub fn new(beside: &CubeTensor, cubes: usize, units: usize, shared_bytes: usize) -> Self {
        assert!(units <= MAX_UNITS, "a cube has {units} units");
        assert!(shared_bytes <= MAX_SHARED_BYTES, "a cube has {shared_bytes} bytes of shared memory");
        assert!(cubes <= MAX_CUBES_PER_AXIS.pow(2), "a grid has {cubes} cubes");
        Self {
            client: beside.client.clone(),
            clusters: cubes,
            cluster_cubes: 1,
            units,
            buffers: Cell::new(0),
        }
    }

    /// For a kernel that only Hopper runs, and that may have all of its shared memory.
    pub fn in_clusters(beside: &CubeTensor, clusters: usize, cluster_cubes: usize, units: usize) -> Self {
        Self { cluster_cubes, ..Self::new(beside, clusters, units, 0) }
    }

    /// The grid may be rounded up, so kernels check their `CUBE_POS`.
    pub fn grid(&self) -> CubeCount {
        let rows = self.clusters.div_ceil(MAX_CUBES_PER_AXIS).max(1);
        CubeCount::Static((self.clusters.div_ceil(rows).max(1) * self.cluster_cubes) as u32, rows as u32, 1)
    }

    pub fn dim(&self) -> CubeDim {
        CubeDim::new_1d(self.units as u32)
    }

    /// The tensor's memory, whatever its strides.
    pub fn bind(&self, tensor: &CubeTensor) -> BufferArg {
        self.count_buffer();
        tensor.clone().into_buffer_arg()
    }

    /// An absent tensor gets a placeholder, which the kernel must not touch. A flag then tells the
    /// kernel at run time, and both cases share one compiled kernel.
    pub fn bind_optional(&self, tensor: Option<&CubeTensor>) -> BufferArg {
        const WIDEST_VECTOR_BYTES: usize = 32;
        let Some(tensor) = tensor else {
            self.count_buffer();
            // SAFETY: a length of zero lies within any allocation.
            return unsafe { BufferArg::from_raw_parts(self.client.empty(WIDEST_VECTOR_BYTES), 0) };
        };
        self.bind(tensor)
    }

    fn count_buffer(&self) {
        self.buffers.set(self.buffers.get() + 1);
        assert!(self.buffers.get() <= MAX_BUFFERS, "a kernel binds more than {MAX_BUFFERS} buffers");
    }
}
