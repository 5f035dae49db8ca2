//! What hides later positions from attention.

use burn::tensor::{DType, Device, Int, Tensor};

/// `[1, 1, length, length]`, with `hidden` where the key comes after the query, and zero elsewhere.
///
/// Burn's `triu` and `arange` upload their positions, which a captured step cannot do. A running sum makes them on the device.
pub fn bias(length: usize, hidden: f32, (device, dtype): (&Device, DType)) -> Tensor<4> {
    let positions = Tensor::<1, Int>::ones([length], device).cumsum(0);
    let is_later = positions
        .clone()
        .reshape([1, length])
        .greater(positions.reshape([length, 1]));
    Tensor::<2>::zeros([length, length], (device, dtype))
        .mask_fill(is_later, hidden)
        .unsqueeze()
}
