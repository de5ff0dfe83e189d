use std::fmt;

use burn::tensor::DType;
use burn_recurrent::{Documents, ops::HeadMapping};

use super::{Op, Sizes};
use crate::support::{Array, Arrays, Layout, Target};

/// A call of an op and the cotangents of its outputs, held on the host.
#[derive(Clone, Debug)]
pub struct Case {
    pub label: String,
    pub op: Op,
    pub sizes: Sizes,
    /// Mamba-3's.
    pub angles: usize,
    pub documents: Option<Documents>,
    pub inputs: Arrays,
    /// For the outputs. The loss does not read an output that has none, and with none at all
    /// the call is made without autodiff.
    pub cotangents: Arrays,
    /// The inputs that take no gradient.
    pub frozen: Vec<&'static str>,

    pub min_log_decay: Option<f64>,
    pub scale: Option<f64>,
    pub l2_norm: Option<f64>,
    pub head_mapping: HeadMapping,
    pub silu: bool,

    /// The layout of every input and cotangent.
    pub layout: Layout,
    /// Heads are padded with zeros to a multiple of this for the call, and cropped after it.
    pub head_multiple: usize,
    /// Gives gates, weights and the start state this dtype in place of the target's wide one.
    pub gate_dtype: Option<DType>,
    pub gradient_checkpointing: bool,
}

impl Case {
    /// A case with no tensors and no options yet.
    pub fn empty(op: Op, sizes: Sizes, documents: Option<Documents>) -> Self {
        Self {
            label: String::new(),
            op,
            sizes,
            angles: sizes.key_size.div_ceil(4),
            documents,
            inputs: Arrays::new(),
            cotangents: Arrays::new(),
            frozen: Vec::new(),
            min_log_decay: None,
            scale: None,
            l2_norm: None,
            head_mapping: HeadMapping::default(),
            silu: false,
            layout: Layout::Contiguous,
            head_multiple: 1,
            gate_dtype: None,
            gradient_checkpointing: false,
        }
    }

    pub fn labelled(mut self, label: impl fmt::Display) -> Self {
        self.label += &format!(" {label}");
        self
    }

    /// Drops these inputs, where the op has them. `state` stands for all its parts.
    pub fn without(mut self, inputs: &[&str]) -> Self {
        let is_named = |name: &str| {
            inputs.contains(&name) || (self.op.role(name).is_state() && inputs.contains(&"state"))
        };
        self.inputs.retain(|name, _| !is_named(name));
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

    pub fn padded(self, head_multiple: usize) -> Self {
        // The default scale would follow the padded size.
        let scale = self.scale.or(Some((self.sizes.key_size as f64).powf(-0.5)));
        Self { head_multiple, scale, ..self }.labelled(format_args!("padded to {head_multiple}"))
    }

    pub fn set(&mut self, input: &str, value: impl FnMut(&[usize]) -> f64) {
        self.inputs.insert(input.into(), Array::from_fn(&self.shape(input), value).rounded(DType::F32));
    }

    pub fn sequences(&self) -> usize {
        self.documents.as_ref().map_or(self.sizes.batch, Documents::count)
    }

    pub fn shape(&self, name: &str) -> Vec<usize> {
        self.op.shape(self.op.role(name), self.sizes, self.sequences(), self.angles)
    }

    pub fn padded_sizes(&self) -> Sizes {
        let pad = |size: usize| size.next_multiple_of(self.head_multiple);
        let Sizes { key_size, value_size, .. } = self.sizes;
        let key_size = if self.op == Op::CausalConv { key_size } else { pad(key_size) };
        self.sizes.with_head_sizes(key_size, pad(value_size))
    }

    /// Whether the target's path is meant to take this call.
    pub fn suits(&self, target: &Target) -> bool {
        let Sizes { key_size, value_size, .. } = self.padded_sizes();
        !target.is_chunked() || (key_size.is_multiple_of(8) && value_size.is_multiple_of(8))
    }

    pub fn input_dtype(&self, name: &str, target: &Target) -> DType {
        match self.op.role(name).is_activation() {
            true => target.dtype,
            false => self.gate_dtype.unwrap_or(target.wide_dtype()),
        }
    }

    pub fn output_dtype(name: &str, target: &Target) -> DType {
        if name == "y" { target.dtype } else { target.wide_dtype() }
    }

    /// The same case with the values that the target is given, for an oracle to run in f64.
    pub fn rounded_for(&self, target: &Target) -> Self {
        let mut case =
            Self { layout: Layout::Contiguous, head_multiple: 1, gate_dtype: None, ..self.clone() };
        for (name, array) in &mut case.inputs {
            *array = array.rounded(self.input_dtype(name, target));
        }
        for (name, array) in &mut case.cotangents {
            *array = array.rounded(Self::output_dtype(name, target));
        }
        case
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Sizes { batch, time, key_heads, value_heads, key_size, value_size } = self.sizes;
        write!(f, "{} B{batch} T{time} ", self.op)?;
        match self.op {
            Op::CausalConv => write!(f, "W{key_size} C{value_size}")?,
            _ => write!(f, "H{key_heads}:{value_heads} K{key_size} V{value_size}")?,
        }
        if let Some(documents) = &self.documents {
            write!(f, " documents {:?}", documents.spans().collect::<Vec<_>>())?;
        }
        f.write_str(&self.label)
    }
}
