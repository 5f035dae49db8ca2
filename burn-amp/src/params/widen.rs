//! The operation that restores a [compact](super::compact) master.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata, read_sync};
use burn::tensor::DType;
use serde::{Deserialize, Serialize};

use super::compact::join;
use crate::device::tensor::{device_of, from_floats, read_words, unflatten};
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, counted};

/// - In: a half weight, and its corrections as an integer vector.
/// - Out: the master.
#[derive(Serialize, Deserialize)]
pub struct Widen;

impl Op for Widen {
    const NAME: &'static str = "burn_amp::widen";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        vec![(inputs[0].shape(), DType::F32)]
    }

    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let [weight, corrections] = counted(inputs);
        let (shape, device, is_f16) = (
            weight.shape(),
            device_of(&weight),
            weight.dtype() == DType::F16,
        );
        let (halves, corrections) = (
            read_sync(Dispatch::float_into_data(weight))?,
            read_words(corrections)?,
        );
        let [halves, corrections]: [&[u16]; 2] = [
            bytemuck::cast_slice(halves.as_bytes()),
            bytemuck::cast_slice(&corrections),
        ];
        let pairs = halves.iter().zip(corrections);
        let masters =
            pairs.map(|(half, correction)| join((*half).into(), (*correction).into(), is_f16));
        Ok(vec![unflatten(
            from_floats(masters.collect(), &device),
            shape,
        )])
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, weight: &DispatchTensor) -> bool {
        burn_amp_core::extension::launch::fits(hardware, &weight.shape())
    }

    #[cfg(feature = "kernels")]
    fn launch(
        &self,
        inputs: burn_amp_core::extension::cube::Buffers,
    ) -> Fallible<burn_amp_core::extension::cube::Buffers> {
        Ok(vec![kernel::launch(counted(inputs))])
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        let fits = |weight: &DispatchTensor, corrections: &DispatchTensor| {
            let len = weight.shape().num_elements();
            matches!(weight.dtype(), DType::F16 | DType::BF16)
                && (corrections.dtype(), corrections.rank()) == (DType::I32, 1)
                && (1..=2 * corrections.shape()[0]).contains(&len)
        };
        match &inputs[..] {
            [weight, corrections] if fits(weight, corrections) => Ok(inputs),
            _ => Err("it takes a half weight and a correction for each value".to_owned()),
        }
    }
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
            masters[at as usize] = join(
                half,
                corrections[(at / 2) as usize] >> (at % 2 * 16),
                is_f16,
            );
        }
    }

    pub fn launch(inputs: [CubeTensor; 2]) -> CubeTensor {
        let [weight, corrections] = inputs.map(into_contiguous);
        let (masters, len) = (
            blank(&weight, weight.meta.shape().clone(), DType::F32),
            weight.meta.num_elements(),
        );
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
