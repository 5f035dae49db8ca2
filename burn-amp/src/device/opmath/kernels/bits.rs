//! A tensor of zeros and ones at one bit for each. Neighbouring values go to neighbouring words, so that all accesses are dense.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_amp_core::extension::launch::{bind, blank, fits, grid, thread_index, units};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::ElemType;
use cubecl::prelude::*;

/// A thread has one of the words.
#[cube(launch_unchecked)]
pub fn pack_bits<E: Numeric>(
    values: &[E],
    words: &mut [u32],
    len: u32,
    count: u32,
    #[define(E)] _elem: ElemType,
) {
    let at = thread_index();
    if at < count {
        let mut word = 0u32;
        for bit in 0..32u32 {
            let value = values[(bit * count + at).min(len - 1) as usize];
            word |= u32::cast_from(value != E::from_int(0)) << bit;
        }
        words[at as usize] = word;
    }
}

/// A thread has one of the values.
#[cube(launch_unchecked)]
pub fn unpack_bits<E: Numeric>(
    words: &[u32],
    values: &mut [E],
    len: u32,
    count: u32,
    #[define(E)] _elem: ElemType,
) {
    let at = thread_index();
    if at < len {
        values[at as usize] = E::cast_from((words[(at % count) as usize] >> (at / count)) & 1);
    }
}

pub struct Bits {
    words: CubeTensor,
    shape: Shape,
    dtype: DType,
}

impl Bits {
    /// `None` if the tensor is empty, or too large for the kernels.
    pub fn of(values: &CubeTensor) -> Option<Self> {
        let (shape, dtype, client) = (values.meta.shape().clone(), values.dtype, &values.client);
        let len = shape.num_elements();
        (len > 0 && fits(&client.properties().hardware, &shape)).then_some(())?;
        let (count, values) = (len.div_ceil(32), into_contiguous(values.clone()));
        let (words, elem) = (
            blank(&values, [count], DType::U32),
            dtype_to_storage_type(dtype),
        );
        // SAFETY: threads stay within the words, and read no further than the last value.
        unsafe {
            pack_bits::launch_unchecked(
                client,
                grid(count),
                units(),
                bind(&values),
                bind(&words),
                len as u32,
                count as u32,
                elem,
            );
        }
        Some(Self {
            words,
            shape,
            dtype,
        })
    }

    pub fn unpacked(self) -> CubeTensor {
        let (len, count) = (self.shape.num_elements(), self.words.meta.num_elements());
        let (values, elem) = (
            blank(&self.words, self.shape, self.dtype),
            dtype_to_storage_type(self.dtype),
        );
        // SAFETY: threads stay within the values, each of which has a word.
        unsafe {
            unpack_bits::launch_unchecked(
                &values.client,
                grid(len),
                units(),
                bind(&self.words),
                bind(&values),
                len as u32,
                count as u32,
                elem,
            );
        }
        values
    }
}
