//! The gradient of an interpolation, which Burn's GPU backends have only for the nearest neighbour.
//!
//! An interpolation is linear, and works on each axis by itself. So its gradient is a product with a constant matrix from each side.
//! Burn's own forward pass makes those matrices, so they fit it in every mode.

use burn::backend::TensorMetadata;
use burn::backend::ops::{
    BoolTensorOps, FloatTensorOps, IntTensorOps, InterpolateOptions, ModuleOps,
};
use burn::tensor::{BoolStore, FloatDType, IntDType, Shape};
use burn_cubecl::CubeBackend as B;
use burn_cubecl::tensor::CubeTensor;

/// `grad` has the shape `[batch, channels, height, width]`, and so has `input`.
pub fn backward(input: &Shape, grad: CubeTensor, options: &InterpolateOptions) -> CubeTensor {
    let [batch, channels, height, width] = grad.shape().dims();
    let images = batch * channels;
    if input.num_elements() == 0 || height * width == 0 {
        return B::float_zeros(input.clone(), &grad.device, grad.dtype.into());
    }
    // Takes the last axis back to `len`, and swaps it with the one before.
    let reduce = |rows: CubeTensor, len: usize| {
        let [_, others, resized] = rows.shape().dims();
        let weights = weights(len, resized, &rows, options);
        let reduced = B::float_matmul(
            B::float_reshape(rows, [images * others, resized].into()),
            weights,
        );
        B::float_swap_dims(
            B::float_reshape(reduced, [images, others, len].into()),
            1,
            2,
        )
    };
    let rows = B::float_reshape(grad, [images, height, width].into());
    B::float_reshape(reduce(reduce(rows, input[3]), input[2]), input.clone())
}

/// How much of each of `len` values goes into each of the `resized` ones, as `[resized, len]`.
fn weights(
    len: usize,
    resized: usize,
    like: &CubeTensor,
    options: &InterpolateOptions,
) -> CubeTensor {
    let places = B::int_arange(0..len as i64, &like.device, IntDType::I32);
    let along = |shape: [usize; 4]| {
        B::int_expand(
            B::int_reshape(places.clone(), shape.into()),
            [1, len, len, 1].into(),
        )
    };
    let same = B::int_equal(along([1, len, 1, 1]), along([1, 1, len, 1]), BoolStore::U32);
    let identity = B::bool_into_float(same, FloatDType::from(like.dtype));
    let weights = B::interpolate(identity, [resized, 1], options.clone());
    B::float_swap_dims(B::float_reshape(weights, [len, resized].into()), 0, 1)
}
