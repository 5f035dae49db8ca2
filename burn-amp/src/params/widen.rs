//! The operation that restores a [compact](super::compact) master.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata, read_sync};
use burn::tensor::DType;
use burn_amp_core::extension::{Fallible, counted};
use serde::{Deserialize, Serialize};

use super::compact::join;
use crate::device::tensor::{device_of, from_floats, read_words, unflatten};

/// - In: a half weight, and its corrections as an integer vector.
/// - Out: the master.
#[derive(Serialize, Deserialize)]
pub struct Widen;

burn_amp_core::operation!(Widen, "burn_amp::widen", |_, inputs| {
    outputs: [(inputs[0].shape(), DType::F32)],
    portable: [widened(counted(inputs))?],
    fits: |hardware, weight| burn_amp_core::extension::launch::fits(hardware, weight),
    launch: [kernel::launch(counted(inputs))],
    accept: match &inputs[..] {
        [weight, corrections] if belong_together(weight, corrections) => Ok(inputs),
        _ => Err("it takes a half weight and a correction for each value".to_owned()),
    },
});

fn widened([weight, corrections]: [DispatchTensor; 2]) -> Fallible<DispatchTensor> {
    let (shape, device) = (weight.shape(), device_of(&weight));
    let is_f16 = weight.dtype() == DType::F16;
    let halves = read_sync(Dispatch::float_into_data(weight))?;
    let corrections = read_words(corrections)?;
    let halves: &[u16] = bytemuck::cast_slice(halves.as_bytes());
    let pairs = halves
        .iter()
        .zip(bytemuck::cast_slice::<_, u16>(&corrections));
    let masters = pairs.map(|(&half, &correction)| join(half.into(), correction.into(), is_f16));
    Ok(unflatten(from_floats(masters.collect(), &device), shape))
}

#[cfg(feature = "serve")]
fn belong_together(weight: &DispatchTensor, corrections: &DispatchTensor) -> bool {
    matches!(weight.dtype(), DType::F16 | DType::BF16)
        && (corrections.dtype(), corrections.rank()) == (DType::I32, 1)
        && (1..=2 * corrections.shape()[0]).contains(&weight.shape().num_elements())
}

#[cfg(feature = "kernels")]
pub mod kernel {
    use burn::backend::cubecl::dtype_to_storage_type;
    use burn::tensor::DType;
    use burn_cubecl::kernel::into_contiguous;
    use burn_cubecl::tensor::CubeTensor;
    use cubecl::ir::ElemType;
    use cubecl::prelude::*;

    use crate::params::compact::{join, split};
    use burn_amp_core::extension::launch::{bind, blank, grid, thread_index, units};

    /// WGSL cannot take the bits of one half value, so they are worked out from the number.
    #[cube(launch_unchecked)]
    pub fn widen<H: Float>(
        halves: &[H],
        corrections: &[u32],
        masters: &mut [f32],
        len: u32,
        #[comptime] is_f16: bool,
        #[define(H)] _half: ElemType,
    ) {
        let at = thread_index();
        if at < len {
            let half = split(f32::cast_from(halves[at as usize]), is_f16);
            let correction = corrections[(at / 2) as usize] >> (at % 2 * 16);
            masters[at as usize] = join(half, correction, is_f16);
        }
    }

    pub fn launch(inputs: [CubeTensor; 2]) -> CubeTensor {
        let [weight, corrections] = inputs.map(into_contiguous);
        let masters = blank(&weight, weight.meta.shape().clone(), DType::F32);
        let len = weight.meta.num_elements();
        // SAFETY: a thread stays below `len`, and there is a correction for each weight.
        unsafe {
            widen::launch_unchecked(
                &weight.client,
                grid(len),
                units(),
                bind(&weight),
                bind(&corrections),
                bind(&masters),
                len as u32,
                weight.dtype == DType::F16,
                dtype_to_storage_type(weight.dtype),
            );
        }
        masters
    }
}
