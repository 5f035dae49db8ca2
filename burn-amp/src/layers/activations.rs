//! Drop-ins for the activations of Burn's whose gradients are NaN for large inputs in f16.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{DType, Tensor, activation};

/// Burn's `Gelu`, computed in f32. In f16, Burn's has a NaN gradient for inputs beyond ±40.
#[derive(Module, Default)]
#[non_exhaustive]
pub struct Gelu {
    /// Whether it takes the form with `tanh`.
    pub approximate: bool,
}

impl Gelu {
    /// The exact form.
    pub fn new() -> Self {
        Self::default()
    }

    /// The form with `tanh`.
    pub fn new_approximate() -> Self {
        Self { approximate: true }
    }

    /// The output has the input's type.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let function = if self.approximate {
            activation::gelu_approximate
        } else {
            activation::gelu
        };
        match input.dtype() {
            half @ (DType::F16 | DType::BF16) => function(input.cast(DType::F32)).cast(half),
            _ => function(input),
        }
    }
}

/// Burn takes the exponential of every input, and discards it for positive ones. Where it has overflowed,
/// the gradient is zero times infinity. So `function` sees no positive input here.
fn below_zero<const D: usize>(
    input: Tensor<D>,
    function: impl FnOnce(Tensor<D>) -> Tensor<D>,
) -> Tensor<D> {
    let positive = input.clone().greater_scalar(0);
    function(input.clone().mask_fill(positive.clone(), 0)).mask_where(positive, input)
}

macro_rules! with_alpha {
    ($($layer:ident, $config:ident: $function:ident;)+) => {$(
        #[doc = concat!("Burn's `", stringify!($layer), "`, whose gradient stays finite. In f16, that of Burn's is NaN for inputs above 11.")]
        #[derive(Module)]
        #[non_exhaustive]
        pub struct $layer {
            /// The output tends to `-alpha` for very negative inputs.
            pub alpha: f64,
        }

        #[doc = concat!("Settings of [`", stringify!($layer), "`], as Burn's config has them.")]
        #[derive(Config, Debug)]
        #[non_exhaustive]
        pub struct $config {
            /// Default: 1.
            #[config(default = 1.0)]
            pub alpha: f64,
        }

        impl $config {
            /// The layer.
            pub fn init(&self) -> $layer {
                $layer { alpha: self.alpha }
            }
        }

        impl $layer {
            /// The output has the input's type.
            pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
                below_zero(input, |it| activation::$function(it, self.alpha))
            }
        }
    )+};
}

with_alpha! {
    Elu, EluConfig: elu;
    Celu, CeluConfig: celu;
}

/// Burn's `Selu`, whose gradient stays finite. In f16, that of Burn's is NaN for inputs above 11.
#[derive(Module, Default)]
#[non_exhaustive]
pub struct Selu;

impl Selu {
    /// The layer.
    pub fn new() -> Self {
        Self
    }

    /// The output has the input's type.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        // From Klambauer et al., "Self-Normalizing Neural Networks".
        let (alpha, lambda) = (1.673_263_242_354_377_3, 1.050_700_987_355_480_5);
        Elu { alpha }.forward(input) * lambda
    }
}
