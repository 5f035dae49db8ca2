//! The layers that normalize along the last axis.

use burn::module::{Content, DisplaySettings, Module, ModuleDisplay, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::{KeepF32, config, or_panic};

use crate::error::Error;
use crate::module::joining;
use crate::ops::rows::{self, RowForward};
use crate::settings::Kind;

const LAYER_NORM: Kind = Kind("LayerNorm");
const RMS_NORM: Kind = Kind("RmsNorm");

config! {
    /// Settings of a [`LayerNorm`], as Burn's config has them.
    LayerNormConfig(d_model: usize) version 1 {
        /// The length of the last axis.
        pub d_model: usize,
        /// Added to the variance before its root is taken. Default: 1e-5.
        pub epsilon: f64 = 1e-5 => with_epsilon,
        /// Whether the layer has an offset. Default: on.
        pub bias: bool = true => with_bias,
    }
}

config! {
    /// Settings of an [`RmsNorm`], as Burn's config has them.
    RmsNormConfig(d_model: usize) version 1 {
        /// The length of the last axis.
        pub d_model: usize,
        /// Added to the mean square before its root is taken. Default: 1e-5.
        pub epsilon: f64 = 1e-5 => with_epsilon,
    }
}

/// Brings each row, along the last axis, to a mean of 0 and a variance of 1, and then scales and shifts it.
///
/// It computes in f32, whatever the input's type, and its parameters stay f32 inside burn-amp's `MixedPrecision`.
/// A constant row gives `beta`. A row whose variance is not finite in f32 gives NaN. Its records are those of
/// Burn's layer.
// burn-store recognizes the layer by the name of this struct.
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct LayerNorm {
    /// The learned scale.
    pub gamma: Param<Tensor<1>>,
    /// The learned offset, unless the config had no `bias`.
    pub beta: Option<Param<Tensor<1>>>,
    epsilon: f64,
    keep_f32: KeepF32,
}

/// Divides each row, along the last axis, by its root mean square, and then scales it.
///
/// It computes in f32, whatever the input's type, and its parameter stays f32 inside burn-amp's `MixedPrecision`.
/// A row whose mean square is not finite in f32 gives NaN. Its records are those of Burn's layer.
// burn-store recognizes the layer by the name of this struct.
#[derive(Module, Debug)]
#[module(custom_display)]
pub struct RmsNorm {
    /// The learned scale.
    pub gamma: Param<Tensor<1>>,
    /// Added to the mean square before its root is taken.
    pub epsilon: f64,
    keep_f32: KeepF32,
}

impl LayerNormConfig {
    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] names the first setting that is out of range.
    pub fn try_init(&self, device: &Device) -> Result<LayerNorm, Error> {
        let zeros = || Param::from_tensor(Tensor::zeros([self.d_model], (device, DType::F32)));
        Ok(LayerNorm {
            gamma: gamma(LAYER_NORM, self.d_model, self.epsilon, device)?,
            beta: self.bias.then(zeros),
            epsilon: self.epsilon,
            keep_f32: KeepF32,
        })
    }
}

impl RmsNormConfig {
    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] names the first setting that is out of range.
    pub fn try_init(&self, device: &Device) -> Result<RmsNorm, Error> {
        Ok(RmsNorm {
            gamma: gamma(RMS_NORM, self.d_model, self.epsilon, device)?,
            epsilon: self.epsilon,
            keep_f32: KeepF32,
        })
    }
}

fn gamma(kind: Kind, len: usize, epsilon: f64, device: &Device) -> Result<Param<Tensor<1>>, Error> {
    kind.check("d_model", len, len >= 1, "at least 1")?;
    kind.check_epsilon(epsilon)?;
    let ones = Tensor::ones([len], (device, DType::F32));
    Ok(Param::from_tensor(ones))
}

/// A layer, as its forward pass sees it.
struct Parts<'a> {
    kind: Kind,
    gamma: &'a Param<Tensor<1>>,
    beta: Option<&'a Param<Tensor<1>>>,
    epsilon: f64,
    centred: bool,
}

impl LayerNorm {
    fn parts(&self) -> Parts<'_> {
        Parts {
            kind: LAYER_NORM,
            gamma: &self.gamma,
            beta: self.beta.as_ref(),
            epsilon: self.epsilon,
            centred: true,
        }
    }
}

impl RmsNorm {
    fn parts(&self) -> Parts<'_> {
        Parts {
            kind: RMS_NORM,
            gamma: &self.gamma,
            beta: None,
            epsilon: self.epsilon,
            centred: false,
        }
    }
}

impl Parts<'_> {
    fn forward<const D: usize>(self, input: Tensor<D>) -> Result<Tensor<D>, Error> {
        let (kind, gamma, shape) = (self.kind, self.gamma.val(), input.shape());
        let [d_model] = gamma.dims();
        kind.check_epsilon(self.epsilon)?;
        if let Some([len]) = self.beta.map(|it| it.dims()) {
            let value = format_args!("{len} long where `gamma` is {d_model}");
            kind.check("beta", value, len == d_model, "as long as `gamma`")?;
        }
        if shape.last() != Some(&d_model) {
            let kind = kind.0;
            return Err(Error::Width {
                kind,
                d_model,
                shape,
            });
        }
        kind.check_input(&input, &gamma)?;
        if shape.num_elements() == 0 {
            return Ok(input);
        }

        // Cast, in case a record or a mapper has narrowed them.
        let input = joining(input, &gamma);
        let wide = |it: Tensor<1>| joining(it.cast(DType::F32), &input);
        let (gamma, beta) = (wide(gamma), self.beta.map(|it| wide(it.val())));
        let op = RowForward {
            epsilon: self.epsilon as f32,
            centred: self.centred,
        };
        Ok(rows::normalize(op, input, gamma, beta))
    }

    fn shown(self, mut content: Content) -> Content {
        content = content.add("d_model", &self.gamma.dims()[0]);
        content = content.add("epsilon", &self.epsilon);
        match self.centred {
            true => content.add("bias", &self.beta.is_some()),
            false => content,
        }
    }
}

macro_rules! alike {
    ($($layer:ident, $config:ident;)+) => {$(
        impl $config {
            /// A layer with f32 parameters, whatever the default type of `device` is.
            ///
            /// # Panics
            ///
            /// Where [`try_init`](Self::try_init) returns an error.
            #[track_caller]
            pub fn init(&self, device: &Device) -> $layer {
                or_panic(self.try_init(device))
            }
        }

        impl $layer {
            /// Input and output are `[..., d_model]`, with the same type. It never waits for the device.
            ///
            /// # Panics
            ///
            /// Where [`try_forward`](Self::try_forward) returns an error, as Burn's layer does.
            #[track_caller]
            pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
                or_panic(self.try_forward(input))
            }

            /// As [`forward`](Self::forward), for input that may not fit the layer.
            ///
            /// # Errors
            ///
            /// If the input has another last axis, a type other than f32, f16 and bf16, or another device.
            pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>, Error> {
                self.parts().forward(input)
            }
        }

        /// It reads as Burn's layer does.
        impl ModuleDisplay for $layer {
            fn custom_settings(&self) -> Option<DisplaySettings> {
                Some(DisplaySettings::new().with_new_line_after_attribute(false))
            }

            fn custom_content(&self, content: Content) -> Option<Content> {
                Some(self.parts().shown(content))
            }
        }
    )+};
}

alike! {
    LayerNorm, LayerNormConfig;
    RmsNorm, RmsNormConfig;
}
