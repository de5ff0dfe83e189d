//! Which kind of block a state came from. Shapes cannot tell: an absent part stands for zeros, and
//! a GRU's state has the shape of an Elman cell's.

use super::{Part, State};
use crate::Error;

/// The kind of a final state with a reverse direction, which no block takes.
pub(in crate::blocks) const TWO_DIRECTIONS: &str = "Bidirectional";

impl State {
    /// Records that a block of this kind returned the parts, so that another kind refuses them. Parts that
    /// have a kind already keep it, nested states are left alone, and a part that is set afterwards has none.
    pub fn with_kind(mut self, kind: &'static str) -> Self {
        for (_, part) in self.named.iter_mut().filter(|(name, _)| !name.contains('.')) {
            part.kind.get_or_insert(kind.into());
        }
        self
    }

    /// Refuses a part that another kind of block returned. Nested states are left to their own blocks.
    pub fn check_kind(&self, kind: &'static str) -> Result<(), Error> {
        let own_parts = self.named.iter().filter(|(name, _)| !name.contains('.'));
        let mut kinds = own_parts.filter_map(|(_, part)| part.kind.as_deref());
        kinds.find(|&found| found != kind).map_or(Ok(()), |found| Err(misplaced(kind, found)))
    }

    /// Refuses every part that a block returned, nested or not.
    pub(in crate::blocks) fn check_built_by_hand(&self, context: &'static str) -> Result<(), Error> {
        let found = self.named.values().find_map(|part| part.kind.as_deref());
        found.map_or(Ok(()), |found| Err(misplaced(context, found)))
    }

    /// Whether some of it is where a reverse direction ended, so that no later tokens can follow.
    pub(crate) fn has_two_directions(&self) -> bool {
        self.named.values().any(|part| part.kind.as_deref() == Some(TWO_DIRECTIONS))
    }

    /// The same values, as if they had been set by hand.
    pub(crate) fn without_kinds(self) -> Self {
        self.map_named(|_, part| Part { kind: None, ..part })
    }
}

fn misplaced(context: &'static str, kind: &str) -> Error {
    if kind == TWO_DIRECTIONS {
        let found = "is the final state of two directions, and the reverse one ended at the first token";
        let needed = "to be `None`, or a start state built from `State::default()`";
        return Error::invalid(context, "state", found, needed);
    }
    let found = format!("comes from a `{}`", kind.escape_debug());
    Error::invalid(context, "state", found, "to come from a block of this kind")
}
