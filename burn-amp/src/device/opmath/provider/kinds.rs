//! What each of Fusion's operations does to the values that it reads.

use burn::backend::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::DType;
use burn_ir::{
    BaseOperationIr as Base, BoolOperationIr, FloatOperationIr as Float,
    ModuleOperationIr as Layer, NumericOperationIr as Numeric, OperationIr as Op, TensorId,
    TensorIr, TensorStatus,
};

/// In Fusion's relative shapes, every length is replaced by a number, and a length of 1 by this one.
pub const ONE: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// It makes or drops a tensor, and runs nothing.
    Bookkeeping,
    /// Nothing is known of it. It is a segment by itself.
    Opaque,
    /// It takes half operands, sums in f32 and stores half. It begins a segment.
    Product,
    /// It runs as written, since its result is exact or has no f32 form.
    AsWritten,
    /// A cast between float types.
    Cast,
    /// It changes a shape or strides.
    View,
    /// It copies, picks or matches values, so it is exact in any type.
    Move,
    Sum,
    /// All the rest, which runs in f32.
    Arithmetic,
}

pub fn is_half(tensor: &TensorIr) -> bool {
    matches!(tensor.dtype, DType::F16 | DType::BF16)
}

pub fn has_half(op: &Op) -> bool {
    op.inputs().chain(op.outputs()).any(is_half)
}

/// Whether it is the gradient of a convolution's input or weight, without groups and not in f64. On tensor cores Burn's kernels for those
/// can be wrong.
pub fn is_dense_conv_gradient(op: &Op) -> bool {
    use Layer::*;
    let groups = match op {
        Op::Module(Conv1dXBackward(it)) => it.options.groups,
        Op::Module(Conv2dXBackward(it)) => it.options.groups,
        Op::Module(Conv3dXBackward(it)) => it.options.groups,
        Op::Module(Conv1dWeightBackward(it)) => it.options.groups,
        Op::Module(Conv2dWeightBackward(it)) => it.options.groups,
        Op::Module(Conv3dWeightBackward(it)) => it.options.groups,
        _ => return false,
    };
    groups == 1 && op.outputs().all(|it| it.dtype != DType::F64)
}

/// The settings of an interpolation whose gradient `op` is, if Burn has no kernel for that.
pub fn lacking_interpolation(op: &Op) -> Option<InterpolateOptions> {
    let Op::Module(Layer::InterpolateBackward(it)) = op else {
        return None;
    };
    let options = InterpolateOptions::from(it.options.clone());
    let is_nearest = matches!(
        options.mode,
        InterpolateMode::Nearest | InterpolateMode::NearestExact
    );
    (!is_nearest).then_some(options)
}

/// The tensors that `op` is the last to read.
pub fn consumed(op: &Op) -> impl Iterator<Item = TensorId> {
    let is_last = |input: &&TensorIr| input.status == TensorStatus::ReadWrite;
    op.inputs().filter(is_last).map(|input| input.id)
}

/// Relative ids are handed out in the program's order, so this sorts operations back into it.
pub fn place(op: &Op) -> Option<TensorId> {
    op.outputs().map(|it| it.id).max()
}

pub fn kind(op: &Op) -> Kind {
    match op {
        Op::Init(_) | Op::Drop(_) => Kind::Bookkeeping,
        Op::Custom(_) | Op::Distributed(_) => Kind::Opaque,
        Op::BaseFloat(Base::Cast(_)) => Kind::Cast,
        Op::BaseFloat(op) | Op::BaseInt(op) | Op::BaseBool(op) => of_base(op),
        Op::NumericFloat(_, op) => of_numeric(op),
        Op::Float(_, op) => of_float(op),
        Op::Module(op) => of_layer(op),
        Op::Bool(BoolOperationIr::IntoFloat(_)) => Kind::AsWritten,
        Op::NumericInt(..) | Op::Int(_) | Op::Bool(_) | Op::Activation(_) => Kind::Arithmetic,
    }
}

fn of_base(op: &Base) -> Kind {
    use Base::*;
    match op {
        Reshape(_) | SwapDims(_) | Permute(_) | Expand(_) => Kind::View,
        Flip(_) | Unfold(_) | Slice(_) | SliceAssign(_) | Select(_) | Gather(_) | GatherNd(_)
        | RepeatDim(_) | Cat(_) | All(_) | Any(_) | AllDim(_) | AnyDim(_) => Kind::Move,
        // A marker such as -9,999 must match the value that it was rounded to.
        EqualElem(_) | NotEqualElem(_) => Kind::Move,
        Empty(_) | Zeros(_) | Ones(_) => Kind::AsWritten,
        _ => Kind::Arithmetic,
    }
}

fn of_numeric(op: &Numeric) -> Kind {
    use Numeric::*;
    match op {
        Sum(_) | SumDim(_) | SumDims(_) | Mean(_) | MeanDim(_) => Kind::Sum,
        ArgMax(_) | ArgMin(_) | ArgTopK(_) | TopK(_) | TopKWithIndices(_) | CumMin(_)
        | CumMax(_) | Sort(_) | SortWithIndices(_) | ArgSort(_) | Pad(_) => Kind::Move,
        _ if is_extreme(op) => Kind::Move,
        _ => Kind::Arithmetic,
    }
}

fn of_float(op: &Float) -> Kind {
    use Float::*;
    match op {
        Matmul(_) => Kind::Product,
        Random(_) | Quantize(_) | Dequantize(_) => Kind::AsWritten,
        Round(_) | Floor(_) | Ceil(_) | Trunc(_) | IntoInt(_) | IsNan(_) | IsInf(_) => Kind::Move,
        _ => Kind::Arithmetic,
    }
}

fn of_layer(op: &Layer) -> Kind {
    use Layer::*;
    // Where windows barely overlap, a value of the gradient is the sum of four terms at most.
    let is_routed = |size: &[usize], stride: &[usize]| {
        let mut axes = size.iter().zip(stride);
        axes.all(|(size, stride)| *size <= 2 * stride)
    };
    match op {
        Conv1d(_) | Conv2d(_) | Conv3d(_) | Attention(_) => Kind::Product,
        ConvTranspose1d(_) | ConvTranspose2d(_) | ConvTranspose3d(_) => Kind::Product,
        Conv1dXBackward(_) | Conv2dXBackward(_) | Conv3dXBackward(_) => Kind::Product,
        Conv1dWeightBackward(_) | Conv2dWeightBackward(_) | Conv3dWeightBackward(_) => {
            Kind::Product
        }
        Conv1dBiasBackward(_) | Conv2dBiasBackward(_) | Conv3dBiasBackward(_) => Kind::Sum,
        MaxPool1d(_) | MaxPool1dWithIndices(_) | MaxPool2d(_) | MaxPool2dWithIndices(_) => {
            Kind::Move
        }
        MaxPool1dWithIndicesBackward(it) if is_routed(&[it.kernel_size], &[it.stride]) => {
            Kind::Move
        }
        MaxPool2dWithIndicesBackward(it) if is_routed(&it.kernel_size, &it.stride) => Kind::Move,
        _ => Kind::Arithmetic,
    }
}

/// Whether it gives the largest or the smallest value along an axis, or of all.
pub fn is_extreme(op: &Numeric) -> bool {
    use Numeric::*;
    matches!(op, Max(_) | MaxDim(_) | MaxDimWithIndices(_))
        || matches!(op, Min(_) | MinDim(_) | MinDimWithIndices(_))
        || matches!(op, MaxAbs(_) | MaxAbsDim(_))
}

pub fn is_square(op: &Op) -> bool {
    matches!(op, Op::NumericFloat(_, Numeric::Mul(it)) if it.lhs.id == it.rhs.id)
}

/// Whether a value that is too large or too small for f16 in its input makes one in its result, and the other way round. A
/// square does not count, since it takes ordinary values out of range.
pub fn passes_size_on(op: &Op) -> bool {
    use Numeric::*;
    match op {
        Op::NumericFloat(_, Mul(_)) => !is_square(op),
        Op::NumericFloat(_, Add(_) | Sub(_) | Div(_) | Abs(_))
        | Op::NumericFloat(_, AddScalar(_) | SubScalar(_) | MulScalar(_) | DivScalar(_))
        | Op::Float(_, Float::Sqrt(_) | Float::PowfScalar(_))
        | Op::Module(Layer::AvgPool1d(_) | Layer::AvgPool2d(_)) => true,
        Op::NumericFloat(_, op) if is_extreme(op) => false,
        _ => matches!(kind(op), Kind::View | Kind::Move | Kind::Cast),
    }
}

/// Whether it replaces some values, and leaves the others as they are.
pub fn is_mask_or_clamp(op: &Op) -> bool {
    matches!(
        op,
        Op::BaseFloat(Base::MaskFill(_) | Base::MaskWhere(_))
            | Op::NumericFloat(_, Numeric::Clamp(_))
    )
}
