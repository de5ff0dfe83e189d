//! What is computed for each channel of each token, as a list of steps.

use burn::tensor::DType;

/// Which row of a tensor belongs to a token. Where there is none, a load gives 0 and a store does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Its own.
    Token,
    /// Its own, which has one number for each group of channels. What is stored must be the same in all of those.
    Group,
    /// That of the token before it in its sequence.
    Previous,
    /// That of the token after it in its sequence.
    Next,
    /// Its sequence's, if it is the first token.
    First,
    /// Its sequence's, if it is the last token.
    Last,
    /// The only one, of a weight. A store adds up all tokens.
    Channel,
}

impl Place {
    fn follows_sequences(self) -> bool {
        !matches!(self, Self::Token | Self::Group | Self::Channel)
    }

    /// Whether a store writes a row for every token, padding included.
    pub(super) fn fills_tokens(self) -> bool {
        matches!(self, Self::Token | Self::Group)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Exp,
    Sigmoid,
    Tanh,
    Sin,
    Cos,
    Softplus,
    SquaredRelu,
    Root,
    InverseRoot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    /// The greater operand, or NaN if the first is.
    Max,
    /// 1 if the first operand is less, and otherwise 0.
    Less,
}

/// One step. Its operands are the indices of earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    /// From the input of this index.
    Load(usize, Place),
    /// The bits of an f64.
    Constant(u64),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    /// The sum over the channel's group.
    Sum(usize),
}

impl Node {
    pub fn operands(self) -> impl Iterator<Item = usize> {
        let operands = match self {
            Self::Load(..) | Self::Constant(_) => [None; 2],
            Self::Unary(_, x) | Self::Sum(x) => [Some(x), None],
            Self::Binary(_, left, right) => [Some(left), Some(right)],
        };
        operands.into_iter().flatten()
    }

    pub(super) fn map_operands(self, mut map: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Load(..) | Self::Constant(_) => self,
            Self::Unary(function, x) => Self::Unary(function, map(x)),
            Self::Binary(function, left, right) => Self::Binary(function, map(left), map(right)),
            Self::Sum(x) => Self::Sum(map(x)),
        }
    }
}

/// One result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    pub node: usize,
    pub place: Place,
    pub dtype: DType,
    pub is_kept: bool,
}

impl Store {
    /// Has the backward read this result, so that the inputs which led to it need not be kept. Its
    /// rounding then reaches the gradients.
    pub fn kept(self) -> Self {
        Self { is_kept: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    pub nodes: Vec<Node>,
    pub stores: Vec<Store>,
    /// How many nodes at the start are known to be the same for every token.
    pub uniform: usize,
}

/// The order in which [`Program::only`] puts nodes. With the loads together, a GPU waits for them once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Uniform,
    Load,
    Arithmetic,
}

impl Program {
    /// Whether it matters where sequences begin and end. Such a program also loads padding as 0.
    pub fn follows_sequences(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Load(_, place) if place.follows_sequences()))
            || self.stores.iter().any(|store| store.place.follows_sequences())
    }

    pub(super) fn kept(&self) -> impl Iterator<Item = Store> {
        self.stores.iter().copied().filter(|store| store.is_kept)
    }

    /// Whether it matters where groups begin and end.
    pub fn has_sums(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Sum(_) | Node::Load(_, Place::Group)))
            || self.stores.iter().any(|store| store.place == Place::Group)
    }

    /// The rows that this input has: one for each token, one for each sequence, or one in all.
    pub fn place_of(&self, input: usize) -> Place {
        let place = self.nodes.iter().find_map(|node| match *node {
            Node::Load(index, place) if index == input => Some(place),
            _ => None,
        });
        match place.expect("every input is loaded") {
            Place::Previous | Place::Next => Place::Token,
            place => place,
        }
    }

    /// The program of just these stores, and the former index of each of its inputs.
    pub(super) fn only(&self, stores: &[Store]) -> (Self, Vec<usize>) {
        let mut is_needed = vec![false; self.nodes.len()];
        stores.iter().for_each(|store| is_needed[store.node] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if is_needed[index] {
                node.operands().for_each(|operand| is_needed[operand] = true);
            }
        }
        let stages = self.stages();
        let mut order: Vec<_> = (0..self.nodes.len()).filter(|&index| is_needed[index]).collect();
        order.sort_by_key(|&index| stages[index]);

        let (mut moved, mut inputs, mut nodes) = (vec![0; self.nodes.len()], Vec::new(), Vec::new());
        for &index in &order {
            moved[index] = nodes.len();
            nodes.push(match self.nodes[index] {
                Node::Load(input, place) => {
                    let position = inputs.iter().position(|&known| known == input).unwrap_or(inputs.len());
                    inputs.extend((position == inputs.len()).then_some(input));
                    Node::Load(position, place)
                }
                node => node.map_operands(|operand| moved[operand]),
            });
        }
        let stores = stores.iter().map(|store| Store { node: moved[store.node], ..*store }).collect();
        let uniform = order.partition_point(|&index| stages[index] == Stage::Uniform);
        (Self { nodes, stores, uniform }, inputs)
    }

    fn stages(&self) -> Vec<Stage> {
        let mut stages = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            stages.push(match node {
                Node::Load(_, Place::Channel) => Stage::Uniform,
                Node::Load(..) => Stage::Load,
                Node::Sum(_) => Stage::Arithmetic,
                _ if node.operands().all(|operand| stages[operand] == Stage::Uniform) => Stage::Uniform,
                _ => Stage::Arithmetic,
            });
        }
        stages
    }
}
