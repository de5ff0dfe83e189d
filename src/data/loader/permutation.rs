//! A seeded permutation that needs no table. Stored runs depend on these exact numbers, so they do
//! not come from `rand`, whose generators may change.

const ROUNDS: u64 = 8;

/// One step of SplitMix64.
pub fn mix(number: u64) -> u64 {
    let z = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// Where `index` goes in the permutation of `0..count` that `key` picks.
///
/// A Feistel network permutes the numbers up to a power of four. It is applied until the result is in range.
pub fn permute(mut index: u64, count: u64, key: u64) -> u64 {
    let half = (count.ilog2() + 1).div_ceil(2);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ mix(key ^ (round << 32 | right)) & mask);
        }
        index = left << half | right;
        if index < count {
            return index;
        }
    }
}
