use std::{any::Any, borrow::Cow};

use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::Tensor,
};

use crate::ops::KeyValueCache;

/// One named part of a state.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub values: Values,
    /// The kind of block that returned it. A part that was set by hand has none.
    pub kind: Option<Cow<'static, str>>,
    /// Which rows have been reset since, if any has. Their zeros cannot say so, since a state may come to zero.
    pub resets: Option<Vec<bool>>,
}

impl Part {
    pub fn new(values: Values) -> Self {
        Self { values, kind: None, resets: None }
    }
}

#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a state has few parts, and a box would allocate at every token"
)]
pub(crate) enum Values {
    Rank2(Tensor<2>),
    Rank3(Tensor<3>),
    Rank4(Tensor<4>),
    Cache(KeyValueCache),
}

impl Values {
    /// `None` unless the tensor has two to four axes.
    pub fn from_dispatch(tensor: DispatchTensor) -> Option<Self> {
        match tensor.rank() {
            2 => Some(Self::Rank2(Tensor::from_dispatch(tensor))),
            3 => Some(Self::Rank3(Tensor::from_dispatch(tensor))),
            4 => Some(Self::Rank4(Tensor::from_dispatch(tensor))),
            _ => None,
        }
    }

    /// `None` for a cache.
    pub fn to_dispatch(&self) -> Option<DispatchTensor> {
        match self {
            Self::Rank2(tensor) => Some(tensor.clone().into_dispatch()),
            Self::Rank3(tensor) => Some(tensor.clone().into_dispatch()),
            Self::Rank4(tensor) => Some(tensor.clone().into_dispatch()),
            Self::Cache(_) => None,
        }
    }

    /// The tensor or the cache, if it is a `T`.
    pub fn get<T: 'static>(&self) -> Option<&T> {
        let any: &dyn Any = match self {
            Self::Rank2(tensor) => tensor,
            Self::Rank3(tensor) => tensor,
            Self::Rank4(tensor) => tensor,
            Self::Cache(cache) => cache,
        };
        any.downcast_ref()
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Rank2(tensor) => tensor.dims()[0],
            Self::Rank3(tensor) => tensor.dims()[0],
            Self::Rank4(tensor) => tensor.dims()[0],
            Self::Cache(cache) => cache.count(),
        }
    }

    /// A tensor of two axes goes through `rank_3` as `[rows, 1, channels]`.
    pub fn map(
        self,
        rank_3: impl Fn(Tensor<3>) -> Tensor<3>,
        rank_4: impl Fn(Tensor<4>) -> Tensor<4>,
    ) -> Self {
        match self {
            Self::Rank2(tensor) => Self::Rank2(rank_3(tensor.unsqueeze_dim(1)).squeeze_dim(1)),
            Self::Rank3(tensor) => Self::Rank3(rank_3(tensor)),
            Self::Rank4(tensor) => Self::Rank4(rank_4(tensor)),
            Self::Cache(cache) => Self::Cache(cache.map(rank_4)),
        }
    }

    /// Changes each tensor of the part called `name`. Those of `3.cache` are `3.keys` and `3.values`.
    pub fn map_tensors(
        self,
        name: &str,
        change: &mut impl FnMut(&str, DispatchTensor) -> DispatchTensor,
    ) -> Self {
        match self {
            Self::Rank2(tensor) => Self::Rank2(Tensor::from_dispatch(change(name, tensor.into_dispatch()))),
            Self::Rank3(tensor) => Self::Rank3(Tensor::from_dispatch(change(name, tensor.into_dispatch()))),
            Self::Rank4(tensor) => Self::Rank4(Tensor::from_dispatch(change(name, tensor.into_dispatch()))),
            Self::Cache(cache) => {
                let (prefix, mut tensors) = (name.trim_end_matches("cache"), ["keys", "values"].into_iter());
                Self::Cache(cache.map(|tensor| {
                    let name = format!("{prefix}{}", tensors.next().expect("a cache has two tensors"));
                    Tensor::from_dispatch(change(&name, tensor.into_dispatch()))
                }))
            }
        }
    }
}
