//! What an optimizer's arithmetic looks like.
//!
//! It is ordinary Rust for one weight. `#[cube]` also compiles it into the update kernel, so the CPU and the GPU
//! run the same text. Settings are plain numbers, with 0 and 1 for a switch, so that each optimizer is one kernel.

#[cfg(feature = "kernels")]
pub use cubecl::prelude::*;

/// One weight, and what belongs to it. A moment that the optimizer does not keep starts each step at zero.
#[cfg_attr(feature = "kernels", derive(CubeType, CubeTypeMut))]
pub struct Element {
    pub weight: f32,
    /// Unscaled and clipped.
    pub grad: f32,
    pub moment_1: f32,
    /// This and the next are never negative: compact state keeps no sign for them.
    pub moment_2: f32,
    pub moment_3: f32,
}

/// One parameter's numbers for one step.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "kernels", derive(CubeType))]
pub struct Rates {
    pub lr: f32,
    pub weight_decay: f32,
    /// The two results of [`Formula::schedule`].
    pub step_size: f32,
    pub correction: f32,
}

#[cfg_attr(feature = "kernels", cube)]
pub trait Formula: Numbers {
    /// The step size and a correction, for a parameter's update number `step`, counted from 1.
    fn schedule(this: &Self, lr: f32, step: u32) -> (f32, f32);

    /// Changes the weight and its moments.
    fn update(this: &Self, rates: &Rates, it: &mut Element);
}

/// A struct from [`numbers`].
#[cfg(feature = "kernels")]
pub trait Numbers: LaunchArg + Copy + Send + Sync + 'static {
    fn argument(&self) -> Self::RuntimeArg;
}

#[cfg(not(feature = "kernels"))]
pub trait Numbers: Copy + Send + Sync + 'static {}

/// Declares a struct of f32 settings that can go to a kernel and to a server.
macro_rules! numbers {
    ($(#[$doc:meta])* $name:ident, $launch:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "kernels", derive(CubeType, CubeLaunch))]
        pub struct $name {
            $($(#[$field_doc])* pub $field: f32,)*
        }

        impl Numbers for $name {
            #[cfg(feature = "kernels")]
            fn argument(&self) -> $launch {
                $launch::new($(self.$field),*)
            }
        }
    };
}
pub(crate) use numbers;

/// An `if` without a branch.
#[cfg(not(feature = "kernels"))]
pub fn select(condition: bool, then: f32, otherwise: f32) -> f32 {
    if condition { then } else { otherwise }
}

/// By repeated squaring. A GPU's `pow` is allowed an error that is large beside `1 - 0.999^1`.
#[cfg_attr(feature = "kernels", cube)]
pub fn power(base: f32, exponent: u32) -> f32 {
    let mut result = 1.0f32;
    let mut square = base;
    let mut rest = exponent;
    while rest != 0 {
        if rest & 1 == 1 {
            result *= square;
        }
        square *= square;
        rest >>= 1;
    }
    result
}
