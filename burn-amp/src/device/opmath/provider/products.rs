//! Chooses a kernel for a product in half that sums in f32.
//!
//! Burn's matrix products all do. Some of its convolutions and its plain attention do not, and autotune would choose by time alone.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::cast;
use burn_cubecl::kernel::conv::{self, ConvStrategy::ImplicitGemm};
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{ModuleOperationIr as Layer, OperationIr as Op};

use super::attention;
use super::tensors::Context;
use crate::device::extension::launch::{fits, is_software};
use crate::device::opmath::kernels::conv::{Window, convolve, weight_gradient};

/// `burns` runs the operation as Burn would, on the tensors that it is given.
pub fn run(
    op: &Op,
    inputs: Vec<CubeTensor>,
    context: &mut Context,
    burns: impl Fn(Vec<CubeTensor>, &mut Context) -> Vec<CubeTensor>,
) -> Vec<CubeTensor> {
    let Op::Module(layer) = op else {
        return burns(inputs, context);
    };
    let outputs = op.outputs().map(|it| context.tensors[&it.id].shape.clone());
    let shape = outputs.last().expect("a product has a result");
    let hardware = &inputs[0].client.properties().hardware;
    let is_usual = |it: &Shape| it.num_elements() > 0 && fits(hardware, it);
    let is_usual = is_usual(&shape) && inputs.iter().all(|it| is_usual(it.meta.shape()));
    let is_usual = is_usual && !(is_software(hardware) && is_too_long(layer, &inputs));
    if let Some(output) = is_usual.then(|| in_half(layer, &inputs, shape)).flatten() {
        return vec![output];
    }
    burns(inputs.into_iter().map(widened).collect(), context)
}

/// Mesa ends a thread's loops after 65,535 rounds, and one of a convolution takes a round for each tap of each channel.
fn is_too_long(layer: &Layer, inputs: &[CubeTensor]) -> bool {
    let weight = inputs.get(1).map(|it| it.meta.shape());
    let weight = weight.filter(|it| it.num_dims() > 2 && !matches!(layer, Layer::Attention(_)));
    weight.is_some_and(|it| it.num_elements() / it[0].min(it[1]) > 1 << 14)
}

pub fn widened(tensor: CubeTensor) -> CubeTensor {
    match tensor.dtype.is_float() {
        true => cast(tensor, DType::F32),
        false => tensor,
    }
}

fn in_half(layer: &Layer, inputs: &[CubeTensor], shape: Shape) -> Option<CubeTensor> {
    use Layer::*;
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

/// Whether the device has tensor cores that take this tensor's type and sum in f32.
pub fn has_tensor_cores(tensor: &CubeTensor) -> bool {
    let [operand, sum] = [tensor.dtype, DType::F32].map(dtype_to_storage_type);
    let mut shapes = tensor.client.properties().features.matmul.cmma.iter();
    shapes.any(|it| it.a_type == operand && it.b_type == operand && it.cd_type == sum)
}

/// For any other convolution, Burn's implicit GEMM passes the work to a kernel that sums in half.
fn takes_gemm<const N: usize>(tensor: &CubeTensor, options: &ConvOptions<N>) -> bool {
    options.groups == 1 && !options.is_asymmetric() && has_tensor_cores(tensor)
}

fn window<const N: usize>(options: &ConvOptions<N>) -> Window {
    let padding = options.padding_begin();
    Window::new(&options.stride, &padding, &options.dilation, options.groups)
}

fn forward<const N: usize>(
    inputs: &[CubeTensor],
    options: ConvOptions<N>,
    shape: Shape,
) -> CubeTensor {
    let (x, weight, bias, window) = (&inputs[0], &inputs[1], inputs.get(2), window(&options));
    let gemm = takes_gemm(x, &options).then(|| {
        conv::conv_forward(
            x.clone(),
            weight.clone(),
            bias.cloned(),
            options,
            ImplicitGemm,
        )
        .ok()
    });
    let own = || convolve(x, weight, bias, window, shape, false);
    gemm.flatten().unwrap_or_else(own)
}

fn to_input<const N: usize>(
    inputs: &[CubeTensor],
    options: ConvOptions<N>,
    shape: Shape,
) -> CubeTensor {
    let (weight, grad, window) = (&inputs[1], &inputs[2], window(&options));
    // It pads the output's channels to a multiple of 8, and does not always check its reads there.
    let is_whole = grad.meta.shape()[1].is_multiple_of(8);
    let gemm = (takes_gemm(grad, &options) && options.stride == [1; N] && is_whole).then(|| {
        conv::conv_data_backward(
            grad.clone(),
            weight.clone(),
            shape.clone(),
            options,
            ImplicitGemm,
        )
        .ok()
    });
    let own = || convolve(grad, weight, None, window, shape, true);
    gemm.flatten().unwrap_or_else(own)
}

fn to_weight<const N: usize>(
    inputs: &[CubeTensor],
    options: ConvOptions<N>,
    shape: Shape,
) -> CubeTensor {
    let (x, grad, window) = (&inputs[0], &inputs[2], window(&options));
    let gemm = takes_gemm(x, &options).then(|| {
        conv::conv_weight_backward(
            x.clone(),
            grad.clone(),
            shape.clone(),
            options,
            ImplicitGemm,
        )
        .ok()
    });
    let own = || weight_gradient(x, grad, window, shape);
    gemm.flatten().unwrap_or_else(own)
}

fn transposed<const N: usize>(
    inputs: &[CubeTensor],
    options: ConvTransposeOptions<N>,
    shape: Shape,
) -> CubeTensor {
    let window = Window::new(
        &options.stride,
        &options.padding,
        &options.dilation,
        options.groups,
    );
    convolve(&inputs[0], &inputs[1], inputs.get(2), window, shape, true)
}
