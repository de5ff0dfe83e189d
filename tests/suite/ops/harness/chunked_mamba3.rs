//! Mamba-3's chunked form: one decayed attention over each token's own write, and one over the token before.

use std::f64::consts::TAU;

use burn::{
    backend::DispatchTensor,
    tensor::{Tensor, activation::sigmoid},
};

use super::{
    Case, Tensors,
    chunked_form::{ChunkedForm, Matrices, in_chunks, last, or_zeros, tokens},
};

impl ChunkedForm {
    pub(super) fn mamba3(self, case: &Case, tensors: &Tensors) -> Vec<DispatchTensor> {
        let [angle, key, value] = ["angle_state", "key_state", "value_state"]
            .map(|name| or_zeros::<3>(case, tensors, name).unsqueeze_dim(2));
        let start = [or_zeros::<4>(case, tensors, "state").transpose(), angle, key, value];
        let (y, [state, angle, key, value]) =
            in_chunks(case, &tokens(case, tensors), start, |tokens, state| self.mamba3_chunk(tokens, state));
        let parts = [angle, key, value].map(|part| part.squeeze_dim::<3>(2).into_dispatch());
        [y, state.transpose()].map(Tensor::into_dispatch).into_iter().chain(parts).collect()
    }

    fn mamba3_chunk(
        self,
        tokens: &[Matrices],
        [state, angle, key, value]: [Matrices; 4],
    ) -> (Matrices, [Matrices; 4]) {
        let [x, g, dt, trap, turns, b, c, skipped] = <[_; 8]>::try_from(tokens.to_vec()).unwrap();
        let (angles, total) = (angle + turns.cumsum(2), g.clone().cumsum(2));
        let [k, q] = [b, c].map(|vectors| rotated(vectors, &angles));
        let delayed =
            |first: Matrices, x: &Matrices| Tensor::cat(vec![first, x.clone()], 2).narrow(2, 0, x.dims()[2]);
        let own = x.clone() * sigmoid(trap.clone()) * dt.clone();
        let earlier = delayed(value, &x) * sigmoid(-trap) * dt * g.exp();
        let (y_earlier, written) =
            self.decayed_attention([&q, &delayed(key, &k), &earlier, &total], state.zeros_like());
        let (y, state) = self.decayed_attention([&q, &k, &own, &total], state);
        let angle = last(&angles) - (last(&angles).detach() / TAU).floor() * TAU;
        (y + y_earlier + skipped, [state + written, angle, last(&k), last(&x)])
    }
}

fn rotated(x: Matrices, angles: &Matrices) -> Matrices {
    let mut channels: Vec<_> = x.iter_dim(3).collect();
    for (pair, angle) in channels.chunks_mut(2).zip(angles.clone().iter_dim(3)) {
        let (sine, cosine, first, second) =
            (angle.clone().sin(), angle.cos(), pair[0].clone(), pair[1].clone());
        pair[0] = first.clone() * cosine.clone() - second.clone() * sine.clone();
        pair[1] = first * sine + second * cosine;
    }
    Tensor::cat(channels, 3)
}
