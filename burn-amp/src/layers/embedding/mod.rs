//! An embedding whose gradient needs no table in f32.

#[cfg(feature = "kernels")]
pub mod kernels;
pub mod ops;

use burn::backend::TensorMetadata;
use burn::module::{Module, Param};
use burn::nn::{self, Initializer};
use burn::tensor::module::{embedding, linear};
use burn::tensor::{DType, Device, FloatDType, Int, Tensor};
use burn_amp_core::config;
use burn_amp_core::extension::autodiff::Node;
use burn_amp_core::extension::{Route, pass, plain, route};

use super::linear::dense;
use crate::device::is_cpu;
use ops::TableGrad;

config! {
    /// Settings of an [`Embedding`], as Burn's config has them.
    EmbeddingConfig(n_embedding: usize, d_model: usize) {
        /// The number of rows.
        pub n_embedding: usize,
        /// The length of a row.
        pub d_model: usize,
        /// How the table is filled. Default: from the standard normal distribution.
        pub initializer: Initializer = nn::EmbeddingConfig::new(0, 0).initializer => with_initializer,
    }
}

impl EmbeddingConfig {
    /// The layer, with the values that Burn's would have.
    pub fn init(&self, device: &Device) -> Embedding {
        let config = nn::EmbeddingConfig::new(self.n_embedding, self.d_model);
        let config = config.with_initializer(self.initializer.clone());
        config.init(device).into()
    }
}

/// Burn's `Embedding`, with a faster backward pass that takes less memory. Burn's own adds the lookups one after another, into a whole
/// table in f32. This one adds them in parallel and in a fixed order, and writes the gradient in half.
/// A LoRA adapter is a side path, as in [`Linear`](super::Linear).
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// The table, of shape `[n_embedding, d_model]`.
    pub weight: Param<Tensor<2>>,
}

impl From<nn::Embedding> for Embedding {
    fn from(nn::Embedding { weight }: nn::Embedding) -> Self {
        Self { weight }
    }
}

impl Embedding {
    /// From indices of shape `[batch, length]` to rows of shape `[batch, length, d_model]`. It never waits for the device, so on any but
    /// the CPU an index that is no row gives NaN, and the loss scaler skips the step.
    ///
    /// # Panics
    ///
    /// On the CPU, if an index is no row, as Burn's does.
    pub fn forward(&self, input: Tensor<2, Int>) -> Tensor<3> {
        let Some(adapter) = self.weight.adapter() else {
            return Self::rows_of(self.weight.val(), input);
        };
        let low = Self::rows_of(adapter.a.val(), input.clone()) * adapter.scale;
        let side = linear(low, adapter.b.val(), None);
        Self::rows_of(dense(self.weight.base(), side.dtype()), input) + side
    }

    fn rows_of(table: Tensor<2>, input: Tensor<2, Int>) -> Tensor<3> {
        if is_cpu(&table.device()) || input.shape().num_elements() == 0 {
            return Self::look_up(table, input);
        }
        // As floats, since the number of rows need not fit the indices' own type.
        let numbers: Tensor<2> = input.clone().without_autodiff().cast(FloatDType::F32);
        let too_high = numbers.clone().greater_scalar((table.dims()[0] - 1) as f32);
        let stray = numbers.clone().lower_scalar(0.0).bool_or(too_high);
        let rows = Self::look_up(table, input.mask_fill(stray.clone(), 0));
        let marks = numbers
            .zeros_like()
            .mask_fill(stray, f32::NAN)
            .cast(rows.dtype());
        rows + marks.unsqueeze_dim(2)
    }

    fn look_up(table: Tensor<2>, input: Tensor<2, Int>) -> Tensor<3> {
        let is_ours = matches!(table.dtype(), DType::F16 | DType::BF16) && table.is_tracked();
        if !is_ours {
            return embedding(table, input);
        }
        let ([rows, _], indices) = (table.dims(), input.clone().without_autodiff());
        let (op, values) = (TableGrad { rows }, table.clone().without_autodiff());
        let output = plain(&embedding(values, indices.clone()));
        if output.shape().num_elements() == 0 || route(&op, &output) == Route::Fallback {
            // Burn differentiates a lookup in an f32 copy.
            let half = table.dtype();
            return embedding(table.cast(DType::F32), input).cast(half);
        }
        let indices = indices.into_dispatch();
        let backward = move |_, upstream| pass::<1>(op, vec![upstream, indices]);
        Node::of([table.into_dispatch()]).attach(output, backward)
    }
}
