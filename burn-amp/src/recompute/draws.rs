//! What a block draws from Burn's generator, which can be seeded but not saved. Our `Dropout` is not concerned: the tape has its seeds.

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension::autodiff::rankless;
use burn_amp_core::extension::{Tensors, plain};

#[cfg(feature = "serve")]
use crate::device::host;
#[cfg(feature = "kernels")]
use crate::device::opmath::{Recording, obstacle};
use crate::device::tensor::flatten;
use crate::params::survey::Survey;

const UNREPEATABLE: &str = "it draws from Burn's random generator, as Burn's `Dropout` does, and only a GPU without autocast can repeat \
    that. Use `burn_amp::activations::Dropout`";

/// Why a block cannot run twice.
type Refusal = &'static str;

pub enum Draws {
    /// The provider keeps what the first run draws.
    #[cfg(feature = "kernels")]
    Recorded(Recording),
    /// The server tells whether the first run has drawn anything.
    #[cfg(feature = "serve")]
    Watched(Device),
    /// Nothing sees a draw. The second run must give the first one's outputs, which the next block usually keeps anyway.
    Compared(Tensors),
}

impl Draws {
    /// Before the first run.
    #[allow(unused_variables, reason = "the build may have only the CPU")]
    pub fn begin(module: &impl Module, device: &Device) -> Result<Self, Refusal> {
        #[cfg(feature = "kernels")]
        if let burn::backend::DispatchDevice::Cube(cube) = device.as_dispatch()
            && obstacle(device).is_none()
        {
            return Ok(Self::Recorded(Recording::begin(cube)));
        }
        #[cfg(feature = "serve")]
        if crate::device::is_hosted(device) {
            host::has_drawn(device);
            return Ok(Self::Watched(device.clone()));
        }
        match Survey::of(module, &[], &Default::default()).uses_burns_generator() {
            true => Err(UNREPEATABLE),
            false => Ok(Self::Compared(Tensors::new())),
        }
    }

    /// After the first run, which gave these `outputs`.
    pub fn end(self, outputs: &Tensors) -> Result<Self, Refusal> {
        match &self {
            #[cfg(feature = "kernels")]
            Self::Recorded(recording) => recording.end(),
            #[cfg(feature = "serve")]
            Self::Watched(device) if host::has_drawn(device) => return Err(UNREPEATABLE),
            #[cfg(feature = "serve")]
            Self::Watched(_) => {}
            Self::Compared(_) => return Ok(Self::Compared(outputs.clone())),
        }
        #[allow(unreachable_code, reason = "the build may have only the CPU")]
        Ok(self)
    }

    /// Takes the second run of a block of `module`.
    pub fn repeat(self, module: &str, block: impl FnOnce() -> Tensors) -> Tensors {
        match self {
            #[cfg(feature = "kernels")]
            Self::Recorded(recording) => recording.replay(block),
            #[cfg(feature = "serve")]
            Self::Watched(_) => block(),
            Self::Compared(first) => {
                let second = block();
                assert!(
                    first.len() == second.len()
                        && first
                            .iter()
                            .zip(&second)
                            .all(|(a, b)| agree(rankless(a), rankless(b))),
                    "under `recompute`, a block of `{module}` has given other outputs in the backward pass than in the forward pass. \
                     If it calls `Tensor::random`, draw those numbers outside the block, and pass them in"
                );
                second
            }
        }
    }
}

/// Burn may take another way to the same result for a tensor that it tracks. Outputs that are not finite cost the step in any case.
fn agree(first: Tensor<1>, second: Tensor<1>) -> bool {
    let tolerance = match first.dtype() {
        DType::F16 | DType::BF16 => 2e-2,
        _ => 1e-4,
    };
    let [first, second] = [first, second].map(|it| flatten(plain(&it)));
    if first.dims() != second.dims() || first.dims() == [0] {
        return first.dims() == second.dims();
    }
    let largest = |it: Tensor<1>| it.abs().max().try_into_scalar::<f32>().unwrap_or(f32::NAN);
    let differs = largest(second - first.clone()) > tolerance * largest(first);
    !differs
}
