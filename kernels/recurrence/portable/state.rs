//! A state in the registers of a cube, and what one token does to it.
//!
//! The columns of a state are independent. A cube takes [`LANES`] quads of them, and divides the rows among
//! `parts` groups of units. A read of the state is then reduced over the parts: by shuffles where a plane holds them
//! all, and otherwise in shared memory.

use cubecl::prelude::*;

use super::layout::*;
use crate::common::gpu::baseline::MAX_SHARED_BYTES;

pub const LANES: usize = 8;
const MAX_STAGE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub form: Form,
    pub backward: bool,
    /// Whether the sweep finds the summaries of [`segments`](super::segments), and nothing else.
    pub summarises: bool,
    pub parts: usize,
    /// The quads of each key that one unit reads.
    pub quads: usize,
    /// The tokens that are in shared memory together. It divides [`CHUNK`], and is at most `parts`.
    pub stage: usize,
    /// How many lanes have all their parts in one plane. With none, the parts meet in shared memory.
    pub plane_lanes: usize,
}

impl Config {
    /// Units can shuffle values within runs of `shuffle_width`.
    pub fn new(form: Form, key_size: usize, shuffle_width: usize) -> Self {
        let parts = match key_size {
            ..=16 => 4,
            17..=128 => 8,
            _ => 16,
        };
        let quads = key_size.div_ceil(4 * parts);
        let plane_lanes = if form.has_probe() { (shuffle_width / parts).min(LANES) } else { 0 };
        let stage = parts.min(MAX_STAGE);
        let mut config = Self { form, backward: false, summarises: false, parts, quads, stage, plane_lanes };
        while config.shared_bytes() > MAX_SHARED_BYTES {
            config.stage /= 2;
        }
        config
    }

    pub fn padded_keys(self) -> usize {
        4 * self.parts * self.quads
    }

    pub fn units(self) -> usize {
        self.parts * LANES
    }

    pub fn shared_bytes(self) -> usize {
        let per_token = self.token_quads() + LANES + 1 + self.units();
        (self.stage * per_token + self.partial_quads()) * QUAD_BYTES
    }

    pub fn token_quads(self) -> usize {
        slot_count(self.form) * self.parts * self.quads
    }

    pub fn partial_quads(self) -> usize {
        if self.form.has_probe() && self.plane_lanes == 0 { 2 * self.units() } else { 1 }
    }
}

/// One unit's rows of a state, for one quad of columns, and the staged tokens' keys in shared memory.
#[derive(CubeType)]
pub struct State {
    pub rows: Array<Quad>,
    pub keys: Shared<[Quad]>,
    pub part: usize,
    #[cube(comptime)]
    pub config: Config,
}

#[cube]
impl State {
    /// Which row of the whole state `rows[i]` is. Parts interleave, so that their reads of shared
    /// memory fall in different banks.
    pub fn row(&self, #[comptime] i: usize) -> usize {
        4 * self.part + comptime!(i / 4 * 4 * self.config.parts + i % 4)
    }

    fn key(&self, step: usize, #[comptime] slot: usize, #[comptime] quad: usize) -> Quad {
        let offset = comptime!((slot * self.config.quads + quad) * self.config.parts);
        self.keys[step * comptime!(self.config.token_quads()) + self.part + offset]
    }

    /// This unit's share of `Mᵀkey`.
    fn read(&self, step: usize, #[comptime] slot: usize) -> Quad {
        let mut sum = Quad::new(0.0f32);
        #[unroll]
        for quad in 0..comptime!(self.config.quads) {
            let key = self.key(step, slot, quad);
            #[unroll]
            for i in 0..4usize {
                sum = add_scaled(sum, key.extract(i), self.rows[4 * quad + i]);
            }
        }
        sum
    }

    /// `M += key ⊗ value`
    fn write(&mut self, step: usize, #[comptime] slot: usize, value: Quad) {
        #[unroll]
        for quad in 0..comptime!(self.config.quads) {
            let key = self.key(step, slot, quad);
            #[unroll]
            for i in 0..4usize {
                self.rows[4 * quad + i] = add_scaled(self.rows[4 * quad + i], key.extract(i), value);
            }
        }
    }

    fn decay(&mut self, step: usize, gate: Quad) {
        #[unroll]
        for quad in 0..comptime!(self.config.quads) {
            let decays = if comptime!(self.config.form.has_gates()) {
                Quad::new(gate.extract(GATE_DECAY))
            } else {
                self.key(step, DECAY, quad)
            };
            #[unroll]
            for i in 0..4usize {
                self.rows[4 * quad + i] *= Quad::new(decays.extract(i));
            }
        }
    }

    /// Sums `share` over all parts. Every part gets the same bits.
    fn total(&self, partials: &mut Shared<[Quad]>, step: usize, share: Quad) -> Quad {
        let (parts, plane_lanes) = comptime!((self.config.parts, self.config.plane_lanes));
        if comptime!(plane_lanes > 0) {
            let mut sum = share;
            #[unroll]
            for level in 0..comptime!(parts.ilog2() as usize) {
                sum += plane_shuffle_xor(sum, comptime!((plane_lanes << level) as u32));
            }
            sum
        } else {
            // Steps take the halves in turn, so one barrier is enough.
            let half = step % 2 * comptime!(self.config.units());
            partials[half + UNIT_POS as usize] = share;
            sync_cube();
            sum_parts(&*partials, half + UNIT_POS as usize % LANES, parts)
        }
    }

    /// Applies a token. Returns this unit's share of the output, and the probe.
    pub fn forward(
        &mut self,
        partials: &mut Shared<[Quad]>,
        step: usize,
        value: Quad,
        gate: Quad,
    ) -> (Quad, Quad) {
        let mut probe = value;
        if comptime!(self.config.form == Form::LowRank) {
            probe = self.total(partials, step, self.read(step, PROBE));
            self.decay(step, gate);
            self.write(step, CORRECTION, probe);
            self.write(step, KEY, value);
        } else {
            if comptime!(self.config.form == Form::Delta) {
                let recalled = self.total(partials, step, self.read(step, KEY));
                probe = add_scaled(value, -gate.extract(GATE_DECAY), recalled);
            }
            self.decay(step, gate);
            self.write(step, KEY, probe * Quad::new(gate.extract(GATE_STRENGTH)));
        }
        (self.read(step, QUERY), probe)
    }

    /// Backpropagates the state's gradient through a token. Returns this unit's share of the value's
    /// gradient, not yet scaled by the strength, and the gradient of what the probe read from the state.
    pub fn backward(
        &mut self,
        partials: &mut Shared<[Quad]>,
        step: usize,
        grad: Quad,
        gate: Quad,
    ) -> (Quad, Quad) {
        self.write(step, QUERY, grad);
        let share = self.read(step, KEY);
        let mut probe = share;
        if comptime!(self.config.form == Form::LowRank) {
            probe = self.total(partials, step, self.read(step, CORRECTION));
            self.decay(step, gate);
            self.write(step, PROBE, probe);
        } else if comptime!(self.config.form == Form::Delta) {
            probe = self.total(partials, step, share) * Quad::new(-gate.extract(GATE_STRENGTH));
            self.write(step, KEY, probe);
            self.decay(step, gate);
        } else {
            self.decay(step, gate);
        }
        (share, probe)
    }
}

/// This unit's part and its lane. Neighbours share a part, and so their reads of the keys.
#[cube]
pub fn place(#[comptime] config: Config) -> (usize, usize) {
    let (parts, plane_lanes) = comptime!((config.parts, config.plane_lanes));
    if comptime!(plane_lanes > 0) {
        let unit = (PLANE_POS * PLANE_DIM + UNIT_POS_PLANE) as usize;
        (unit / plane_lanes % parts, unit / comptime!(plane_lanes * parts) * plane_lanes + unit % plane_lanes)
    } else {
        (UNIT_POS as usize / LANES, UNIT_POS as usize % LANES)
    }
}

/// Of one lane, whose first part's share is at `own`.
#[cube]
pub fn sum_parts(shares: &Shared<[Quad]>, own: usize, #[comptime] parts: usize) -> Quad {
    let mut sum = shares[own];
    #[unroll]
    for part in 1..parts {
        sum += shares[own + part * LANES];
    }
    sum
}
