//! Arithmetic that records a program in place of computing.

use std::{cell::RefCell, ops};

use burn::tensor::DType;

use super::{Binary, Node, Place, Program, Store, Unary};

#[derive(Default)]
pub struct Recorder {
    nodes: RefCell<Vec<Node>>,
}

/// A number for each channel of each token.
#[derive(Clone, Copy)]
pub struct Value<'r> {
    recorder: &'r Recorder,
    node: usize,
}

impl Recorder {
    /// One that goes on from these nodes.
    pub(super) fn after(nodes: Vec<Node>) -> Self {
        Self { nodes: RefCell::new(nodes) }
    }

    pub fn load(&self, input: usize, place: Place) -> Value<'_> {
        self.record(Node::Load(input, place))
    }

    pub fn constant(&self, value: f64) -> Value<'_> {
        self.record(Node::Constant(value.to_bits()))
    }

    pub fn program(&self, stores: Vec<Store>) -> Program {
        Program { nodes: self.nodes.borrow().clone(), stores, uniform: 0 }
    }

    pub(super) fn value(&self, node: usize) -> Value<'_> {
        Value { recorder: self, node }
    }

    /// A step that was recorded before is not repeated.
    fn record(&self, node: Node) -> Value<'_> {
        let mut nodes = self.nodes.borrow_mut();
        let index = nodes.iter().position(|&known| known == node).unwrap_or(nodes.len());
        if index == nodes.len() {
            nodes.push(node);
        }
        self.value(index)
    }
}

impl Value<'_> {
    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    pub fn sigmoid(self) -> Self {
        self.unary(Unary::Sigmoid)
    }

    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    pub fn tanh(self) -> Self {
        self.unary(Unary::Tanh)
    }

    /// The sine of an angle in radians.
    pub fn sin(self) -> Self {
        self.unary(Unary::Sin)
    }

    /// The cosine of an angle in radians.
    pub fn cos(self) -> Self {
        self.unary(Unary::Cos)
    }

    /// `ln(1 + exp(x))`
    pub fn softplus(self) -> Self {
        self.unary(Unary::Softplus)
    }

    /// `max(x, 0)²`, whose gradient needs only the result.
    pub fn squared_relu(self) -> Self {
        self.unary(Unary::SquaredRelu)
    }

    /// Whether this is the squared ReLU of an input, whose gradient follows from it with no loss of accuracy.
    pub fn needs_only_itself(self) -> bool {
        let nodes = self.recorder.nodes.borrow();
        matches!(nodes[self.node], Node::Unary(Unary::SquaredRelu, x) if matches!(nodes[x], Node::Load(..)))
    }

    pub(super) fn root(self) -> Self {
        self.unary(Unary::Root)
    }

    pub fn inverse_root(self) -> Self {
        self.unary(Unary::InverseRoot)
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub fn at_least(self, least: f64) -> Self {
        self.binary(Binary::Max, self.recorder.constant(least))
    }

    pub fn at_most(self, most: f64) -> Self {
        -(-self).at_least(-most)
    }

    /// The sum over each group of channels, in all of them.
    pub fn sum(self) -> Self {
        self.recorder.record(Node::Sum(self.node))
    }

    /// A result with a row for each token.
    pub fn stored(self, dtype: DType) -> Store {
        self.stored_at(Place::Token, dtype)
    }

    pub fn stored_at(self, place: Place, dtype: DType) -> Store {
        Store { node: self.node, place, dtype, is_kept: false }
    }

    pub(super) fn is_less(self, other: Self) -> Self {
        self.binary(Binary::Less, other)
    }

    /// The value of the next token in the sequence, as if its inputs were 0 past the end.
    pub(super) fn at_next_token(self) -> Self {
        let node = self.recorder.nodes.borrow()[self.node];
        self.recorder.record(match node {
            Node::Load(input, Place::Token) => Node::Load(input, Place::Next),
            Node::Load(_, Place::Channel) => node,
            Node::Load(..) => panic!("a formula must be linear in the previous token"),
            _ => node.map_operands(|operand| self.recorder.value(operand).at_next_token().node),
        })
    }

    fn unary(self, function: Unary) -> Self {
        self.recorder.record(Node::Unary(function, self.node))
    }

    fn binary(self, function: Binary, other: Self) -> Self {
        self.recorder.record(Node::Binary(function, self.node, other.node))
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $function:ident) => {
        impl ops::$trait for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$function, other)
            }
        }

        impl ops::$trait<f64> for Value<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.binary(Binary::$function, self.recorder.constant(other))
            }
        }
    };
}

operator!(Add, add, Add);
operator!(Sub, sub, Subtract);
operator!(Mul, mul, Multiply);

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1.0
    }
}
