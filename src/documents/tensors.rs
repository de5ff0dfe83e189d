//! Masks and pooling for tensors of `[batch, time, channels]`.

use burn::tensor::{Bool, DType, Device, IndexingUpdateOp, Int, Tensor, TensorData};

use super::{CONTEXT, Documents};
use crate::Error;

impl Documents {
    /// `[batch, time]`: true at each token of a document, and false at padding.
    pub fn mask(&self, device: &Device) -> Tensor<2, Bool> {
        let flags = Vec::from_iter(self.sequences.padding().into_iter().map(|is_padding| !is_padding));
        Tensor::from_data(TensorData::new(flags, self.dims()), device)
    }

    /// Sets the padding of `[batch, time, channels]` to zero, whatever it held. No gradient passes there.
    ///
    /// Call it before a layer that knows nothing of documents, such as one of Burn's norms. A NaN in the
    /// padding would otherwise reach the gradients of that layer's weights, as NaN times zero.
    pub fn zero_padding(&self, x: Tensor<3>) -> Result<Tensor<3>, Error> {
        let dims @ [batch, time, _] = self.check_covers(&x)?;
        if !self.sequences.has_padding() {
            return Ok(x);
        }
        let padding = TensorData::new(self.sequences.padding(), [batch, time, 1]);
        let padding = Tensor::<3, Bool>::from_data(padding, &x.device());
        Ok(x.mask_fill(padding.expand(dims), 0.0))
    }

    /// The mean over each document's tokens, from `[batch, time, channels]` to `[documents, channels]`.
    /// An empty document gives zeros. Half precision is summed in f32.
    ///
    /// ```
    /// use burn::tensor::{Device, Tensor};
    /// use burn_recurrent::Documents;
    ///
    /// let x = Tensor::from_data([[[1.0], [3.0], [f32::NAN]], [[2.0], [4.0], [9.0]]], &Device::flex());
    /// let documents = Documents::from_padded_lengths(&[2, 3], 3)?;
    /// assert!(documents.mean_pool(x.clone())?.into_data().iter::<f32>().eq([2.0, 5.0]));
    /// assert!(documents.last_token_pool(x)?.into_data().iter::<f32>().eq([3.0, 9.0]));
    /// # Ok::<(), burn_recurrent::Error>(())
    /// ```
    pub fn mean_pool(&self, x: Tensor<3>) -> Result<Tensor<2>, Error> {
        let ([batch, time, channels], count, dtype) = (x.dims(), self.count(), x.dtype());
        let (device, wide) = (x.device(), if dtype == DType::F64 { DType::F64 } else { DType::F32 });
        let x = self.zero_padding(x)?.cast(wide);
        let sums = if count == batch && self.spans().enumerate().all(|(row, span)| span.start == row * time) {
            x.sum_dim(1).squeeze_dim(1)
        } else {
            // The padding is zero, so it may count towards any document.
            let mut owners = vec![0; batch * time];
            self.spans().enumerate().for_each(|(document, span)| owners[span].fill(document));
            let (sums, owners) =
                (Tensor::zeros([count, channels], (&device, wide)), indices(owners, &device));
            sums.select_assign(0, owners, x.flatten::<2>(0, 1), IndexingUpdateOp::Add)
        };
        let lengths = Vec::from_iter(self.spans().map(|span| span.len().max(1) as f32));
        Ok((sums / Tensor::<2>::from_data(TensorData::new(lengths, [count, 1]), (&device, wide))).cast(dtype))
    }

    /// Each document's last token, from `[batch, time, channels]` to `[documents, channels]`. An empty
    /// document gives zeros.
    ///
    /// A reverse direction has read only one token there, so [`mean_pool`](Self::mean_pool) suits two
    /// directions better.
    pub fn last_token_pool(&self, x: Tensor<3>) -> Result<Tensor<2>, Error> {
        let ([.., channels], count, device) = (self.check_covers(&x)?, self.count(), x.device());
        let lasts = indices(self.spans().map(|span| span.end.saturating_sub(1)), &device);
        let is_empty = TensorData::new(Vec::from_iter(self.spans().map(|span| span.is_empty())), [count, 1]);
        let is_empty = Tensor::<2, Bool>::from_data(is_empty, &device).expand([count, channels]);
        Ok(x.flatten::<2>(0, 1).select(0, lasts).mask_fill(is_empty, 0.0))
    }

    fn check_covers(&self, x: &Tensor<3>) -> Result<[usize; 3], Error> {
        let (dims, [batch, time]) = (x.dims(), self.dims());
        if dims[..2] == [batch, time] {
            return Ok(dims);
        }
        let needed = format!("[{batch}, {time}, channels], as the `documents` cover");
        Err(Error::invalid(CONTEXT, "x", format!("has shape {dims:?}"), needed))
    }
}

fn indices(indices: impl IntoIterator<Item = usize>, device: &Device) -> Tensor<1, Int> {
    let indices = Vec::from_iter(indices.into_iter().map(|index| index as i32));
    let count = indices.len();
    Tensor::from_data(TensorData::new(indices, [count]), device)
}
