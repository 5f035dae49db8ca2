//! Burn's own fused kernels, for code without a half tensor.

use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeOptimization, FusedOperation};
use burn_fusion::NumOperations;

use super::tensors::{Context, Fallbacks};

/// It runs as Burn would run it, unless a tensor is empty. A kernel whose largest result is empty is never launched, and its other
/// results would hold whatever their memory did.
pub struct Checked {
    kernel: Option<CubeOptimization>,
    len: usize,
}

impl From<CubeOptimization> for Checked {
    fn from(kernel: CubeOptimization) -> Self {
        let (len, kernel) = (kernel.num_ops_fused(), Some(kernel));
        Self { kernel, len }
    }
}

impl FusedOperation for Checked {
    const NAME: &'static str = "burn_amp::checked";
    /// Only Burn's registry could restore the kernel, so a restored one runs unfused.
    type State = usize;

    fn num_ops_fused(&self) -> usize {
        self.len
    }

    fn max_relative_shape_id(&self) -> Option<usize> {
        self.kernel.as_ref()?.max_relative_shape_id()
    }

    fn run(&mut self, context: &mut Context, fallback: Fallbacks) {
        let has_empty = context.shapes_relative2global.values().any(|it| *it == 0);
        match self.kernel.as_mut().filter(|_| !has_empty) {
            Some(kernel) => kernel.run(context, fallback),
            None => (0..self.len).for_each(|at| fallback(at).run(context)),
        }
    }

    fn to_state(&self) -> usize {
        self.len
    }

    fn from_state(_: &CubeDevice, len: usize) -> Self {
        Self { kernel: None, len }
    }
}
