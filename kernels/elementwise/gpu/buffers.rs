//! Any number of buffers of any float dtype, as one argument of a kernel.

use burn::tensor::{DType, bf16, f16};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::common::gpu::pairs;

/// A buffer's list, and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    F32(usize),
    Bf16(usize),
    F16(usize),
    /// bf16 that is loaded as [`pairs`].
    Pairs(usize),
    /// f32 that is indexed by numbers. Each fills a whole vector.
    Scalars(usize),
}

/// A vector has `N` numbers, which are `W` pairs.
#[derive(CubeLaunch, CubeType)]
pub struct Buffers<N: Size, W: Size> {
    f32s: Sequence<Box<[Vector<f32, N>]>>,
    bf16s: Sequence<Box<[Vector<bf16, N>]>>,
    f16s: Sequence<Box<[Vector<f16, N>]>>,
    pairs: Sequence<Box<[Vector<u32, W>]>>,
    scalars: Sequence<Box<[f32]>>,
}

/// Returns the argument, and where each tensor is in it. A tensor's flag says that it holds [`Slot::Scalars`].
pub fn bind<'a, N: Size, W: Size>(
    tensors: impl Iterator<Item = (&'a CubeTensor, bool)>,
    in_pairs: bool,
) -> (BuffersLaunch<N, W>, Vec<Slot>) {
    let (mut lists, mut slots): ([Vec<BufferArg>; 5], Vec<Slot>) = Default::default();
    for (tensor, has_scalars) in tensors {
        let (list, slot): (usize, fn(usize) -> Slot) = match tensor.dtype {
            _ if has_scalars => (4, Slot::Scalars),
            DType::BF16 if in_pairs => (3, Slot::Pairs),
            DType::BF16 => (1, Slot::Bf16),
            DType::F16 => (2, Slot::F16),
            _ => (0, Slot::F32),
        };
        slots.push(slot(lists[list].len()));
        lists[list].push(tensor.clone().into_buffer_arg());
    }
    let [f32s, bf16s, f16s, pairs, scalars] = lists.map(Vec::into_iter);
    (
        BuffersLaunch::new(
            f32s.collect(),
            bf16s.collect(),
            f16s.collect(),
            pairs.collect(),
            scalars.collect(),
        ),
        slots,
    )
}

/// A load in flight, held in the one list that has its dtype. Widening it to f32 waits for the load.
#[derive(CubeType)]
pub struct Pending<N: Size, W: Size> {
    f32s: Sequence<RuntimeCell<Vector<f32, N>>>,
    bf16s: Sequence<RuntimeCell<Vector<bf16, N>>>,
    f16s: Sequence<RuntimeCell<Vector<f16, N>>>,
    pairs: Sequence<RuntimeCell<Vector<u32, W>>>,
}

#[cube]
impl<N: Size, W: Size> Pending<N, W> {
    pub fn widened(&self, #[comptime] slot: Slot) -> Vector<f32, N> {
        match slot {
            Slot::F32(_) => self.f32s.index(0usize).read(),
            Slot::Scalars(_) => self.f32s.index(0usize).read(),
            Slot::Bf16(_) => Vector::cast_from(self.bf16s.index(0usize).read()),
            Slot::F16(_) => Vector::cast_from(self.f16s.index(0usize).read()),
            Slot::Pairs(_) => pairs::widened::<u32, W, N>(self.pairs.index(0usize).read()),
        }
    }
}

#[cube]
impl<N: Size, W: Size> Buffers<N, W> {
    pub fn request(&self, #[comptime] slot: Slot, at: usize) -> Pending<N, W> {
        let mut pending = Pending::<N, W> {
            f32s: Sequence::new(),
            bf16s: Sequence::new(),
            f16s: Sequence::new(),
            pairs: Sequence::new(),
        };
        match slot {
            Slot::F32(index) => pending.f32s.push(RuntimeCell::new(self.f32s.index(index)[at])),
            Slot::Bf16(index) => pending.bf16s.push(RuntimeCell::new(self.bf16s.index(index)[at])),
            Slot::F16(index) => pending.f16s.push(RuntimeCell::new(self.f16s.index(index)[at])),
            Slot::Pairs(index) => pending.pairs.push(RuntimeCell::new(self.pairs.index(index)[at])),
            Slot::Scalars(index) => {
                pending.f32s.push(RuntimeCell::new(Vector::new(self.scalars.index(index)[at])))
            }
        }
        pending
    }

    pub fn write(&mut self, #[comptime] slot: Slot, at: usize, value: Vector<f32, N>) {
        match slot {
            Slot::F32(index) => self.f32s.index_mut(index)[at] = value,
            Slot::Bf16(index) => self.bf16s.index_mut(index)[at] = Vector::cast_from(value),
            Slot::F16(index) => self.f16s.index_mut(index)[at] = Vector::cast_from(value),
            Slot::Scalars(index) => self.scalars.index_mut(index)[at] = value.extract(0usize),
            Slot::Pairs(_) => panic!("pairs are only read"),
        }
    }
}

/// Puts each of the `new` vectors into the registers of the `old` one.
#[cube]
pub fn replace<N: Size, W: Size>(old: &Sequence<Pending<N, W>>, new: &Sequence<Pending<N, W>>) {
    #[unroll]
    for index in 0..old.len() {
        let (old, new) = (old.index(index), new.index(index));
        copy(&old.f32s, &new.f32s);
        copy(&old.bf16s, &new.bf16s);
        copy(&old.f16s, &new.f16s);
        copy(&old.pairs, &new.pairs);
    }
}

#[cube]
fn copy<T: CubePrimitive>(to: &Sequence<RuntimeCell<T>>, from: &Sequence<RuntimeCell<T>>) {
    #[unroll]
    for index in 0..to.len() {
        to.index(index).store(from.index(index).read());
    }
}
