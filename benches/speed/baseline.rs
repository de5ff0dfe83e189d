//! Mamba2's scan as the chunked algorithm of its paper, in Burn's tensor operations. This is how
//! it is written without kernels of one's own.
//!
//! It serves the benchmark's cases alone, which lets it be as fast as it can: one group, whole
//! chunks and no start or final state. Heads are folded into the sides of the products with `B`
//! and `C`, so neither is copied for each head. The gates stay f32 until they scale an activation.
//!
//! Suffixes name the axes: batch and chunk together `z`, token in a chunk `t` and `s`, head `h`,
//! head size `p` and state size `n`.

use burn::tensor::{Bool, Tensor};
use burn_recurrent::ops::SsdInputs;

pub fn ssd(SsdInputs { x, dt, a, b, c }: SsdInputs, chunk: usize) -> Tensor<4> {
    let ([batch, time, heads, size], state_size) = (x.dims(), b.dims()[3]);
    let (chunks, z, dtype) = (time / chunk, batch * time / chunk, x.dtype());
    let [b_ztn, c_ztn] = [b, c].map(|keys| keys.reshape([z, chunk, state_size]));
    let x_zthp = x.reshape([z, chunk, heads, size]);
    let dt_zth = dt.reshape([z, chunk, heads]);
    let log_decay_zth = dt_zth.clone() * a.unsqueeze();
    let (sums_zth, totals_z1h) = (log_decay_zth.clone().cumsum(1), log_decay_zth.sum_dim(1));

    // Within each chunk.
    let [sums_zht, dt_zht] = [&sums_zth, &dt_zth].map(|gates| gates.clone().swap_dims(1, 2));
    let gaps_zhts = sums_zht.clone().unsqueeze_dim::<4>(3) - sums_zht.unsqueeze_dim(2);
    let overlaps_z1ts = c_ztn.clone().matmul(b_ztn.clone().swap_dims(1, 2)).unsqueeze_dim(1);
    let weights_zhts = (causal_exp(gaps_zhts) * dt_zht.unsqueeze_dim(2)).cast(dtype) * overlaps_z1ts;
    let within_zthp = weights_zhts.matmul(x_zthp.clone().swap_dims(1, 2)).swap_dims(1, 2);

    // What each chunk adds to the state.
    let kept_zth = (totals_z1h.clone() - sums_zth.clone()).exp() * dt_zth;
    let written = (x_zthp * kept_zth.cast(dtype).unsqueeze_dim(3)).reshape([z, chunk, heads * size]);
    let added = written.swap_dims(1, 2).matmul(b_ztn).reshape([batch, chunks, heads, size * state_size]);

    // The state that enters each chunk, and what it adds to the outputs.
    let totals = totals_z1h.reshape([batch, chunks, heads]).swap_dims(1, 2);
    let entering = carried(totals).cast(dtype).matmul(added.swap_dims(1, 2)).swap_dims(1, 2);
    let entering = entering.reshape([z, heads * size, state_size]);
    let read_zthp = c_ztn.matmul(entering.swap_dims(1, 2)).reshape([z, chunk, heads, size]);
    (read_zthp * sums_zth.exp().cast(dtype).unsqueeze_dim(3) + within_zthp)
        .reshape([batch, time, heads, size])
}

/// How much of chunk `j`'s writes is left when chunk `i` starts, as `[batch, heads, i, j]`, from
/// each chunk's log-decay. Running sums over a whole sequence would be too coarse to subtract.
fn carried(totals: Tensor<3>) -> Tensor<4> {
    let [batch, heads, chunks] = totals.dims();
    let terms = totals.unsqueeze_dim::<4>(3).expand([batch, heads, chunks, chunks]).tril(-1);
    let at_ends = causal_exp(terms.cumsum(2));
    let at_start = at_ends.clone().narrow(2, 0, 1).zeros_like();
    Tensor::cat(vec![at_start, at_ends], 2).narrow(2, 0, chunks)
}

/// `exp` on and below the diagonal, and zero above it.
fn causal_exp(x: Tensor<4>) -> Tensor<4> {
    let dims @ [.., side] = x.dims();
    let above = Tensor::<2, Bool>::tril_mask([side, side], 0, &x.device());
    x.mask_fill(above.unsqueeze::<4>().expand(dims), f32::MIN).exp()
}
