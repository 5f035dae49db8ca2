//! Converts between f16 and f32 on the host, eight values to an instruction. `half` makes a call for each eight, and Burn's CPU backend
//! one for each value.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use burn::backend::{Backend, BackendTypes};
use burn::tensor::{DType, f16};
use half::slice::HalfFloatSliceExt;

/// Defines a conversion of slices with one length, from that of `$eight` values and that of the `$rest`.
macro_rules! conversion {
    ($name:ident, $from:ty => $to:ty, $eight:expr, $rest:expr) => {
        pub fn $name(from: &[$from], to: &mut [$to]) {
            let rest: fn(&[$from], &mut [$to]) = $rest;
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("f16c") {
                #[target_feature(enable = "f16c")]
                fn by_eights(from: &[[$from; 8]], to: &mut [[$to; 8]]) {
                    for (from, to) in from.iter().zip(to) {
                        *to = bytemuck::cast($eight(bytemuck::cast(*from)));
                    }
                }
                let (from, to) = (from.as_chunks(), to.as_chunks_mut());
                // SAFETY: the processor has that feature.
                unsafe { by_eights(from.0, to.0) };
                return rest(from.1, to.1);
            }
            rest(from, to);
        }
    };
}

conversion!(widen_f16, f16 => f32, _mm256_cvtph_ps, |from, to| from.convert_to_f32_slice(to));
conversion!(narrow_to_f16, f32 => f16, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, |from, to| to.convert_from_f32_slice(from));

type Float<B> = <B as BackendTypes>::FloatTensorPrimitive;

/// What `B::float_cast` gives.
#[cfg_attr(not(feature = "serve"), allow(dead_code, reason = "autocast uses it"))]
pub fn cast_on<B: Backend>(tensor: Float<B>, dtype: DType) -> Float<B> {
    #[cfg(feature = "flex")]
    {
        use std::any::Any;
        let mut cast = (&tensor as &dyn Any)
            .downcast_ref()
            .and_then(|it| cast_on_cpu(it, dtype));
        if let Some(cast) = (&mut cast as &mut dyn Any)
            .downcast_mut()
            .and_then(Option::take)
        {
            return cast;
        }
    }
    B::float_cast(tensor, dtype.into())
}

#[cfg(feature = "flex")]
fn cast_on_cpu(
    tensor: &Float<burn::backend::Flex>,
    dtype: DType,
) -> Option<Float<burn::backend::Flex>> {
    use burn::backend::ops::FloatTensorOps;
    use burn::backend::{Flex, TensorMetadata};
    use burn::tensor::TensorData;

    let (start, end) = tensor
        .layout()
        .contiguous_offsets()
        .filter(|(start, end)| start < end)?;
    let data = match (tensor.dtype(), dtype) {
        (DType::F16, DType::F32) => {
            let mut values = vec![0.0; end - start];
            widen_f16(&tensor.storage()[start..end], &mut values);
            TensorData::new(values, tensor.shape())
        }
        (DType::F32, DType::F16) => {
            let mut values = vec![f16::ZERO; end - start];
            narrow_to_f16(&tensor.storage()[start..end], &mut values);
            TensorData::new(values, tensor.shape())
        }
        _ => return None,
    };
    Some(Flex::float_from_data(data, &tensor.device()))
}
