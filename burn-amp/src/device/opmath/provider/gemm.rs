//! Convolutions on tensor cores, as Burn's matrix products. Each function gives `None` for a case that it does not serve.

use std::ops::Range;

use burn::backend::Slice;
use burn::backend::ops::{ConvOptions, FloatTensorOps};
use burn::tensor::{DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::conv::{self, ConvStrategy::ImplicitGemm};
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::kernel::{into_contiguous, slice, untile};
use burn_cubecl::ops::numeric::zeros;
use burn_cubecl::ops::{
    permute, permute_nchw_to_nhwc, permute_nchw_to_nhwc_shape, permute_nhwc_to_nchw, reshape,
};
use burn_cubecl::tensor::CubeTensor;
use cubecl::zspace::metadata::Metadata;

use crate::device::opmath::kernels::conv::check_shapes;
use crate::device::opmath::kernels::sum::sum;
use crate::device::speed::accelerates;

/// A product needs about this many results to occupy every multiprocessor of a large GPU.
const RESULTS_TO_FILL: usize = 1 << 21;
/// A shorter sum is not worth a piece of its own.
const LEAST_TERMS: usize = 512;
/// The most elements of unrolled windows that exist at a time, unless one row of a sample has more.
const MOST_UNROLLED: usize = 1 << 26;

/// For any other convolution, Burn's implicit GEMM passes the work to a kernel that sums in half.
fn is_served<const N: usize>(tensor: &CubeTensor, options: &ConvOptions<N>) -> bool {
    options.groups == 1 && !options.is_asymmetric() && accelerates(&tensor.client, tensor.dtype)
}

pub fn forward<const N: usize>(
    x: &CubeTensor,
    weight: &CubeTensor,
    bias: Option<&CubeTensor>,
    options: ConvOptions<N>,
    shape: &Shape,
) -> Option<CubeTensor> {
    check_shapes(x.meta.shape(), weight.meta.shape(), shape, options.groups);
    if !is_served(x, &options) {
        return None;
    }
    let (x, weight) = (x.clone(), weight.clone());
    conv::conv_forward(x, weight, bias.cloned(), options, ImplicitGemm).ok()
}

/// Burn's kernel for the input's gradient pads the output's channels to a multiple of 8, and does not always check its reads there.
pub fn has_whole_channels(grad: &CubeTensor) -> bool {
    grad.meta.shape()[1].is_multiple_of(8)
}

/// Burn's kernel takes no stride. So a stride becomes zeros between the gradient's positions, if that wastes little.
pub fn to_input<const N: usize>(
    grad: &CubeTensor,
    weight: &CubeTensor,
    mut options: ConvOptions<N>,
    shape: &Shape,
) -> Option<CubeTensor> {
    let (taps, narrow) = (weight.meta.shape(), grad.meta.shape());
    check_shapes(shape, taps, narrow, options.groups);
    let wastes_little = options.stride.iter().product::<usize>() <= 8;
    if !(is_served(grad, &options) && has_whole_channels(grad) && wastes_little) {
        return None;
    }
    let mut grad = grad.clone();
    if options.stride != [1; N] {
        let reach = |axis: usize| options.dilation[axis] * (weight.meta.shape()[2 + axis] - 1);
        let unstrided = std::array::from_fn(|axis| {
            shape[2 + axis] + 2 * options.padding_begin()[axis] - reach(axis)
        });
        let last = permute_nchw_to_nhwc(grad);
        grad = permute_nhwc_to_nchw(among_zeros(last, unstrided, [0; N], options.stride));
        options.stride = [1; N];
    }
    conv::conv_data_backward(grad, weight.clone(), shape.clone(), options, ImplicitGemm).ok()
}

/// A product of the output's gradient and the input's unrolled windows. Burn's implicit GEMM for this is wrong unless the weight's rows
/// and columns are both whole tiles, or neither is.
///
/// A small weight has a few very long sums, which would leave most of the GPU idle. Those are cut into pieces, whose f32 results are added.
pub fn to_weight<const N: usize>(
    x: &CubeTensor,
    grad: &CubeTensor,
    options: ConvOptions<N>,
    shape: &Shape,
) -> Option<CubeTensor> {
    check_shapes(x.meta.shape(), shape, grad.meta.shape(), options.groups);
    if !is_served(x, &options) {
        return None;
    }
    let [x, grad] = [x, grad].map(|it| permute_nchw_to_nhwc(untile(it.clone())));
    let (batch, height) = (grad.meta.shape()[0], grad.meta.shape()[1]);
    let (outputs, window) = (shape[0], shape.num_elements() / shape[0]);
    let unrolled = grad.meta.num_elements() / outputs * window;
    let mut partial_sums = Vec::new();
    for samples in cut(batch, unrolled) {
        let x = padded(part(&x, 0, samples.clone()), options.padding_begin());
        let grad = part(&grad, 0, samples);
        for rows in cut(height, unrolled / batch) {
            let [skipped, left] = [rows.start, height - rows.end].map(|it| it * options.stride[0]);
            let x = part(&x, 1, skipped..x.meta.shape()[1] - left);
            let grad = part(&grad, 1, rows);
            let windows = windows(x, grad.meta.shape(), shape, &options);
            partial_sums.push(summed_products(grad, windows, unrolled <= MOST_UNROLLED)?);
        }
    }
    let mut total = match partial_sums.len() {
        1 => partial_sums.remove(0),
        _ => CubeBackend::float_cat(partial_sums, 0),
    };
    if total.meta.shape()[0] > 1 {
        let one_piece = Shape::new([1, outputs, window]);
        [_, total] = sum(vec![total], &[0], false, one_piece, x.dtype);
    }
    let channels_last = permute_nchw_to_nhwc_shape(shape.clone());
    Some(permute_nhwc_to_nchw(reshape(total, channels_last)))
}

/// `[pieces, outputs, window]`. It is f32, unless it is one piece and the `only` one.
fn summed_products(grad: CubeTensor, windows: CubeTensor, only: bool) -> Option<CubeTensor> {
    let outputs = *grad.meta.shape().last()?;
    let terms = grad.meta.num_elements() / outputs;
    let window = windows.meta.num_elements() / terms;
    let most_pieces = (terms / LEAST_TERMS).min(RESULTS_TO_FILL / (outputs * window));
    let pieces = (1..=most_pieces).rfind(|count| terms.is_multiple_of(*count));
    let pieces = pieces.unwrap_or(1);
    let is_final = pieces == 1 && only;
    let dtype = if is_final { grad.dtype } else { DType::F32 };
    let in_pieces = |tensor, width| reshape(tensor, Shape::new([pieces, terms / pieces, width]));
    let grad = permute(in_pieces(grad, outputs), &[0, 2, 1]);
    let windows = in_pieces(windows, window);
    matmul(grad, windows, None, MatmulStrategy::default(), dtype).ok()
}

/// Cuts an axis whose windows have `unrolled` elements into ranges that have about [`MOST_UNROLLED`] at most.
fn cut(len: usize, unrolled: usize) -> impl Iterator<Item = Range<usize>> {
    let step = len.div_ceil(unrolled.div_ceil(MOST_UNROLLED));
    let range = move |first| first..len.min(first + step);
    (0..len).step_by(step).map(range)
}

fn part(tensor: &CubeTensor, axis: usize, range: Range<usize>) -> CubeTensor {
    let mut ranges: Vec<_> = tensor.meta.shape().iter().map(|len| 0..*len).collect();
    if ranges[axis] == range {
        return tensor.clone();
    }
    ranges[axis] = range;
    slice(tensor.clone(), &ranges)
}

/// Zeros whose images have these `sizes`, with the positions of the channels-last `tensor` from `starts` on, `steps` apart.
fn among_zeros<const N: usize>(
    tensor: CubeTensor,
    sizes: [usize; N],
    starts: [usize; N],
    steps: [usize; N],
) -> CubeTensor {
    let mut shape = tensor.meta.shape().clone();
    let mut places: Vec<_> = shape.iter().map(|len| Slice::from(0..*len)).collect();
    for axis in 0..N {
        let end = starts[axis] + (shape[1 + axis] - 1) * steps[axis] + 1;
        let (start, step) = (starts[axis] as isize, steps[axis] as isize);
        places[1 + axis] = Slice::new(start, Some(end as isize), step);
        shape[1 + axis] = sizes[axis];
    }
    let zeros = zeros(tensor.device.clone(), shape, tensor.dtype);
    CubeBackend::float_slice_assign(zeros, &places, tensor)
}

fn padded<const N: usize>(x: CubeTensor, padding: [usize; N]) -> CubeTensor {
    if padding == [0; N] {
        return x;
    }
    let sizes = std::array::from_fn(|axis| x.meta.shape()[1 + axis] + 2 * padding[axis]);
    among_zeros(x, sizes, padding, [1; N])
}

/// What each position of the `output` reads of the padded `x` under a weight of this `shape`: `[batch, positions.., taps.., channels]`.
/// Both `x` and `output` are channels-last.
fn windows<const N: usize>(
    mut x: CubeTensor,
    output: &Shape,
    shape: &Shape,
    options: &ConvOptions<N>,
) -> CubeTensor {
    if shape[2..] == [1; N] && options.stride == [1; N] {
        return x;
    }
    let (sizes, strides) = (x.meta.shape(), x.meta.strides());
    let positions = (0..N).map(|axis| (output[1 + axis], strides[1 + axis] * options.stride[axis]));
    let taps = (0..N).map(|axis| (shape[2 + axis], strides[1 + axis] * options.dilation[axis]));
    let [batch, channels] = [0, N + 1].map(|axis| [(sizes[axis], strides[axis])]);
    let axes = batch.into_iter().chain(positions).chain(taps);
    let (sizes, strides): (Vec<_>, Vec<_>) = axes.chain(channels).unzip();
    x.meta = Box::new(Metadata::new(Shape::from(sizes), strides));
    into_contiguous(x)
}
