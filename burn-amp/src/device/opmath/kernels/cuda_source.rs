//! The convolutions and the sum through the CUDA compilers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use cubecl::prelude::Sequence;
use offline_cuda::*;

use super::bits::{pack_bits, unpack_bits};
use super::conv::{Layout, Steps, Window, convolution, layout, weight_sums};
use super::random::{Law, draw};
use super::sum::{self, Axis, strided_sum};

#[test]
fn the_convolutions_and_the_sum_become_cuda_for_both_half_types() {
    let tensor = || described::<Layout>(layout(&[1; 3], &[1; 3]));
    let steps = || described::<Steps>(Window::new(&[1], &[0], &[1], 1).steps());
    let axes = |count| described::<Sequence<Axis>>(sum::described(&vec![(1, [1; 2]); count]));
    for dtype in [DType::F16, DType::BF16] {
        let (elem, name) = (dtype_to_storage_type(dtype), dtype.name());
        for (tile, form) in [(1, "single"), (4, "tiled")] {
            for transposed in [false, true] {
                let kernel = kernel!(convolution::Convolution:
                    BUFFER, BUFFER, BUFFER, BUFFER, tensor(), tensor(), tensor(), steps(), (), (), (), tile, transposed, true, elem);
                let name = format!("convolution-{form}-{name}-{transposed}");
                emit(&name, kernel, dtype);
            }
            let kernel = kernel!(weight_sums::WeightSums:
                BUFFER, BUFFER, BUFFER, tensor(), tensor(), tensor(), steps(), (), (), tile, tile, elem);
            emit(&format!("weight_sums-{form}-{name}"), kernel, dtype);
        }
        for input in [dtype, DType::F32] {
            let types = [input, dtype, dtype].map(dtype_to_storage_type);
            let kernel = kernel!(strided_sum::StridedSum:
                BUFFER, BUFFER, BUFFER, BUFFER, row_teams!(), axes(1), axes(2), (), (), (), true, true, types);
            let name = format!("strided_sum-scalar-{}-{name}", input.name());
            emit(&name, kernel, dtype);
        }
    }
}

#[test]
fn the_kernels_of_a_graph_become_cuda() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::I32] {
        for law in [Law::Uniform, Law::Bernoulli, Law::Normal] {
            let kernel = kernel!(draw::Draw: BUFFER, BUFFER, (), (), (), (), 4, law, dtype_to_storage_type(dtype));
            emit(&format!("draw-all-{}-{law:?}", dtype.name()), kernel, dtype);
        }
    }
    emit(
        "touch",
        kernel!(crate::device::graph::touch::Touch: BUFFER, ()),
        DType::U32,
    );
}

#[test]
fn masks_as_bits_become_cuda() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::I32] {
        let (elem, name) = (dtype_to_storage_type(dtype), dtype.name());
        let pack = kernel!(pack_bits::PackBits: BUFFER, BUFFER, (), (), elem);
        emit(&format!("pack_bits-scalar-{name}"), pack, dtype);
        let unpack = kernel!(unpack_bits::UnpackBits: BUFFER, BUFFER, (), (), elem);
        emit(&format!("unpack_bits-scalar-{name}"), unpack, dtype);
    }
}
