//! A segment's tensors while it runs. A plan knows them by relative ids, and the handles are under the real ones.

use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{Handle, TensorId, TensorIr, TensorStatus};
use cubecl::zspace::striding::row_major_contiguous_strides;

use super::kinds::ONE;

pub type Context = burn_fusion::stream::Context<CubeFusionHandle>;
/// Gives Burn's own way to run the operation with this index.
pub type Fallbacks<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

pub fn widened(tensor: CubeTensor) -> CubeTensor {
    match tensor.dtype.is_float() {
        true => burn_cubecl::kernel::cast(tensor, DType::F32),
        false => tensor,
    }
}

pub fn real_id(id: TensorId, context: &Context) -> TensorId {
    context.tensors[&id].id
}

/// Removes the tensor's handle, or the error in its place.
pub fn take(id: TensorId, context: &mut Context) -> Option<CubeFusionHandle> {
    match context.handles.remove_handle(real_id(id, context))? {
        Handle::Existing(handle) => Some(handle),
        _ => None,
    }
}

/// It is removed if its status says that this is the last read.
pub fn fetch(tensor: &TensorIr, context: &mut Context) -> CubeTensor {
    let real = TensorIr {
        status: tensor.status,
        ..context.tensors[&tensor.id].clone()
    };
    context.handles.get_float_tensor::<CubeBackend>(&real)
}

pub fn store(id: TensorId, tensor: CubeTensor, context: &mut Context) {
    let id = real_id(id, context);
    context.handles.register_handle(id, tensor.into());
}

/// An axis of length 1 keeps its stride when it is moved, and Burn's fusers trust it. The fused reduction then writes to the wrong
/// places, and an elementwise kernel that works in place reads from them. So in a contiguous tensor such an axis gets the usual
/// stride, and in any other it becomes the outermost.
pub fn mend_strides(tensor: &TensorIr, context: &mut Context) {
    if !tensor.shape.contains(&ONE) || matches!(tensor.dtype, DType::QFloat(_)) {
        return;
    }
    let real = &context.tensors[&tensor.id];
    let handle = context.handles.get_handle_ref(&real.id);
    let Some(handle) = handle.filter(|it| it.tiles.is_none()) else {
        return;
    };
    let mut strides = handle.strides.clone();
    let usual = row_major_contiguous_strides(&real.shape);
    let (ones, others): (Vec<_>, Vec<_>) =
        (0..strides.len()).partition(|axis| real.shape[*axis] == 1);
    let is_contiguous = others.iter().all(|axis| strides[*axis] == usual[*axis]);
    let ends = others.iter().map(|axis| strides[*axis] * real.shape[*axis]);
    let reach = ends.max();
    for axis in ones {
        strides[axis] = reach.filter(|_| !is_contiguous).unwrap_or(usual[axis]);
    }
    if strides != handle.strides {
        let last_read = TensorStatus::ReadWrite;
        let mut handle = context.handles.get_handle(&real.id, &last_read);
        handle.strides = strides;
        context.handles.register_handle(real.id, handle);
    }
}
