//! Sinusoids that are added to a sequence.

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_amp_core::{config, or_panic};

use super::{expect, wide};
use crate::error::Result;
use crate::settings::checked;

config! {
    /// Settings of a [`PositionalEncoding`], as Burn's config has them.
    PositionalEncodingConfig(d_model: usize) {
        /// The longest sequence. Default: 5,000.
        pub max_sequence_size: usize = 5_000 => with_max_sequence_size,
        /// The length of a position's vector, which is even.
        pub d_model: usize,
        /// The ratio of the highest frequency to the lowest. Default: 10,000.
        pub max_timescale: usize = 10_000 => with_max_timescale,
    }
}

impl PositionalEncodingConfig {
    /// The layer.
    ///
    /// # Panics
    ///
    /// Where [`try_init`](Self::try_init) returns an error, as Burn's does.
    #[track_caller]
    pub fn init(&self, device: &Device) -> PositionalEncoding {
        or_panic(self.try_init(device))
    }

    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`](crate::Error::InvalidSetting) names the first setting that is out of range.
    pub fn try_init(&self, device: &Device) -> Result<PositionalEncoding> {
        let (length, width) = (self.max_sequence_size, self.d_model);
        checked("max_sequence_size", length, "at least 1", |it| it > 0)?;
        let least = "at least `max_sequence_size`";
        checked("max_timescale", self.max_timescale, least, |it| {
            it >= length
        })?;
        let rates = frequencies(width, self.max_timescale as f64)?;
        let wave = |at: usize, column: usize| {
            let angle = at as f64 * rates[column / 2];
            [angle.sin(), angle.cos()][column % 2]
        };
        Ok(PositionalEncoding {
            table: table([length, width], wave, device),
        })
    }
}

/// The angle per position of each pair in a vector of `d_model`. They fall from 1 towards 1 over `base`.
pub fn frequencies(d_model: usize, base: f64) -> Result<Vec<f64>> {
    checked("d_model", d_model, "even, and not 0", |it| {
        it > 0 && it.is_multiple_of(2)
    })?;
    let pairs = (0..d_model).step_by(2);
    Ok(pairs
        .map(|at| base.powf(-(at as f64) / d_model as f64))
        .collect())
}

/// A matrix in f32. The host fills it, since a GPU's sine is coarse for large angles.
pub fn table(shape: [usize; 2], value: impl Fn(usize, usize) -> f64, device: &Device) -> Tensor<2> {
    let values = (0..shape[0] * shape[1]).map(|at| value(at / shape[1], at % shape[1]) as f32);
    Tensor::from_data(
        TensorData::new(values.collect(), shape),
        (device, DType::F32),
    )
}

/// Burn's `PositionalEncoding`, for input of any float type. Its table is f32 on every device, and records do not hold it.
#[derive(Module, Debug)]
pub struct PositionalEncoding {
    table: Tensor<2>,
}

impl PositionalEncoding {
    /// Adds the sinusoids to `[batch, length, d_model]`. The output has the input's type.
    ///
    /// # Panics
    ///
    /// If the sequence is too long or its vectors have another length, as Burn's does.
    #[track_caller]
    pub fn forward(&self, input: Tensor<3>) -> Tensor<3> {
        let (shape @ [_, length, width], [most, d_model]) = (input.dims(), self.table.dims());
        or_panic(expect(
            "PositionalEncoding",
            length <= most && width == d_model,
            || format!("takes input of shape [batch, up to {most}, {d_model}], but got {shape:?}"),
        ));
        if shape.contains(&0) {
            return input;
        }
        let (dtype, input) = (input.dtype(), wide(input));
        let waves = self.table.clone().without_autodiff().narrow(0, 0, length);
        (waves.cast(input.dtype()).unsqueeze() + input).cast(dtype)
    }
}
