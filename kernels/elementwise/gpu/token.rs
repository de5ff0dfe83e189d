//! A token's position in its sequence, and the row that it accesses at each [`Place`].

use cubecl::prelude::*;

use crate::elementwise::{Mark, Place};

#[derive(CubeType)]
pub struct Token {
    index: usize,
    /// A [`Mark`].
    mark: u32,
}

#[cube]
impl Token {
    /// Without `marks`, each `time` tokens are a sequence.
    pub fn new(
        index: usize,
        time: usize,
        marks: &ComptimeOption<Box<[u32]>>,
        #[comptime] follows_sequences: bool,
    ) -> Token {
        let mark = if follows_sequences { mark_of(index, time, marks) } else { Mark::IN_SEQUENCE.runtime() };
        Token { index, mark }
    }

    /// Whether the token has a row at `place`, as in [`Mark::row`]. A first token has no previous one, for
    /// example.
    pub fn meets(&self, #[comptime] place: Place) -> bool {
        let (flags, needed) = comptime!(match place {
            Place::Token | Place::Group | Place::Channel => (0, 0),
            Place::Previous => (Mark::FIRST, 0),
            Place::Next => (Mark::LAST, 0),
            Place::First => (Mark::FIRST, Mark::FIRST),
            Place::Last => (Mark::LAST, Mark::LAST),
        });
        self.mark & comptime!(flags | Mark::IN_SEQUENCE) == comptime!(needed | Mark::IN_SEQUENCE)
    }

    /// The token's row at `place`. If it has none, this is some row that is safe to load.
    pub fn row(&self, #[comptime] place: Place) -> usize {
        match place {
            Place::Previous => self.index - usize::cast_from(self.meets(place)),
            Place::Next => self.index + usize::cast_from(self.meets(place)),
            Place::First | Place::Last => (self.mark >> Mark::FLAG_BITS) as usize,
            _ => self.index,
        }
    }
}

#[cube]
fn mark_of(token: usize, time: usize, marks: &ComptimeOption<Box<[u32]>>) -> u32 {
    #[comptime]
    match marks {
        ComptimeOption::Some(marks) => marks[token],
        ComptimeOption::None => {
            let edges = select(token.is_multiple_of(time), Mark::FIRST, 0u32)
                | select(token % time + 1 == time, Mark::LAST, 0u32);
            ((token / time) as u32) << Mark::FLAG_BITS | edges | Mark::IN_SEQUENCE
        }
    }
}
