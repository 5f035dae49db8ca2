//! Chooses a kernel for a product in half that sums in f32.
//!
//! Burn's matrix products all do. Some of its convolutions and its plain attention do not, and autotune would choose by time alone.
//! The gradients of an f32 convolution come here too where some of autotune's candidates are wrong.

use burn::backend::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, Shape};
use burn_amp_core::extension::launch::{fits, is_software};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::ModuleOperationIr::{self as Layer, *};
use burn_ir::OperationIr as Op;
use cubecl::std::tensor::{MatrixBatchLayout, matrix_batch_layout};

use super::tensors::{Context, widened};
use super::{attention, gemm};
use crate::device::opmath::kernels::conv::{Window, convolve, weight_gradient};
use crate::device::speed::{has_tensor_cores, is_tuned};

/// `burns` runs the operation as Burn would, on the tensors that it is given.
pub fn run(
    op: &Op,
    inputs: Vec<CubeTensor>,
    context: &mut Context,
    burns: impl Fn(Vec<CubeTensor>, &mut Context) -> Vec<CubeTensor>,
) -> Vec<CubeTensor> {
    let Op::Module(layer) = op else {
        return match lacks_shared_memory(&inputs[0]) {
            true => burns(inputs.into_iter().map(widened).collect(), context),
            false => burns(inputs.into_iter().map(as_matrices).collect(), context),
        };
    };
    let is_to_input = matches!(
        layer,
        Conv1dXBackward(_) | Conv2dXBackward(_) | Conv3dXBackward(_)
    );
    if inputs[0].dtype == DType::F32 && is_to_input && gemm::has_whole_channels(&inputs[2]) {
        return burns(inputs, context);
    }
    let outputs = op.outputs().map(|it| context.tensors[&it.id].shape.clone());
    let shape = outputs.last().expect("a product has a result");
    let hardware = &inputs[0].client.properties().hardware;
    let is_usual = |it: &Shape| it.num_elements() > 0 && fits(hardware, it);
    let is_usual = is_usual(&shape) && inputs.iter().all(|it| is_usual(it.meta.shape()));
    let is_usual = is_usual && !(is_software(hardware) && is_too_long(layer, &inputs));
    if let Some(output) = is_usual.then(|| chosen(layer, &inputs, shape)).flatten() {
        return vec![output];
    }
    burns(inputs.into_iter().map(widened).collect(), context)
}

/// A copy of an operand whose batch axes lie inside its matrices, as those of attention's heads do. Burn would make one for each
/// kernel that it tries.
fn as_matrices(operand: CubeTensor) -> CubeTensor {
    let layout = matrix_batch_layout(operand.meta.strides(), None);
    match operand.dtype.is_float() && layout == MatrixBatchLayout::HighlyPermuted {
        true => into_contiguous(operand),
        false => operand,
    }
}

/// Mesa ends a thread's loops after 65,535 rounds, and one of a convolution takes a round for each tap of each channel.
fn is_too_long(layer: &Layer, inputs: &[CubeTensor]) -> bool {
    let weight = inputs.get(1).map(|it| it.meta.shape());
    let weight = weight.filter(|it| it.num_dims() > 2 && !matches!(layer, Layer::Attention(_)));
    weight.is_some_and(|it| it.num_elements() / it[0].min(it[1]) > 1 << 14)
}

fn chosen(layer: &Layer, inputs: &[CubeTensor], shape: Shape) -> Option<CubeTensor> {
    Some(match layer {
        Conv1d(it) => forward::<1>(inputs, it.options.clone().into(), shape),
        Conv2d(it) => forward::<2>(inputs, it.options.clone().into(), shape),
        Conv3d(it) => forward::<3>(inputs, it.options.clone().into(), shape),
        Conv1dXBackward(it) => to_input::<1>(inputs, it.options.clone().into(), shape),
        Conv2dXBackward(it) => to_input::<2>(inputs, it.options.clone().into(), shape),
        Conv3dXBackward(it) => to_input::<3>(inputs, it.options.clone().into(), shape),
        Conv1dWeightBackward(it) => to_weight::<1>(inputs, it.options.clone().into(), shape),
        Conv2dWeightBackward(it) => to_weight::<2>(inputs, it.options.clone().into(), shape),
        Conv3dWeightBackward(it) => to_weight::<3>(inputs, it.options.clone().into(), shape),
        ConvTranspose1d(it) => transposed::<1>(inputs, it.options.clone().into(), shape),
        ConvTranspose2d(it) => transposed::<2>(inputs, it.options.clone().into(), shape),
        ConvTranspose3d(it) => transposed::<3>(inputs, it.options.clone().into(), shape),
        Attention(it) => attention::run(inputs, it),
        _ => return None,
    })
}

/// Without tensor cores and autotune, Burn's matrix product takes tiles as wide as a vector. With 8 halves that needs more shared
/// memory than a T4 or a GTX has, and with 4 floats it fits.
fn lacks_shared_memory(operand: &CubeTensor) -> bool {
    const NEEDED: usize = 69_632;
    let hardware = &operand.client.properties().hardware;
    hardware.max_vector_size >= 8
        && hardware.max_shared_memory_size < NEEDED
        && !(is_tuned() || has_tensor_cores(&operand.client, operand.dtype))
}

fn window<const N: usize>(options: &ConvOptions<N>) -> Window {
    let padding = options.padding_begin();
    Window::new(&options.stride, &padding, &options.dilation, options.groups)
}

fn forward<const N: usize>(on: &[CubeTensor], options: ConvOptions<N>, to: Shape) -> CubeTensor {
    let (x, weight, bias, window) = (&on[0], &on[1], on.get(2), window(&options));
    gemm::forward(x, weight, bias, options, &to)
        .unwrap_or_else(|| convolve(x, weight, bias, window, to, false))
}

fn to_input<const N: usize>(on: &[CubeTensor], options: ConvOptions<N>, to: Shape) -> CubeTensor {
    let (weight, grad, window) = (&on[1], &on[2], window(&options));
    gemm::to_input(grad, weight, options, &to)
        .unwrap_or_else(|| convolve(grad, weight, None, window, to, true))
}

fn to_weight<const N: usize>(on: &[CubeTensor], options: ConvOptions<N>, to: Shape) -> CubeTensor {
    let (x, grad, window) = (&on[0], &on[2], window(&options));
    gemm::to_weight(x, grad, options, &to).unwrap_or_else(|| weight_gradient(x, grad, window, to))
}

fn transposed<const N: usize>(
    inputs: &[CubeTensor],
    options: ConvTransposeOptions<N>,
    shape: Shape,
) -> CubeTensor {
    let (stride, padding) = (&options.stride, &options.padding);
    let window = Window::new(stride, padding, &options.dilation, options.groups);
    convolve(&inputs[0], &inputs[1], inputs.get(2), window, shape, true)
}
