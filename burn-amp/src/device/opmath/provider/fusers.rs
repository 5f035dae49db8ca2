//! Burn's five fusers, which write every fused kernel.

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::CubeOptimization;
use burn_cubecl_fusion::optim::elemwise::ElementWiseFuser;
use burn_cubecl_fusion::optim::matmul::MatmulFuser;
use burn_cubecl_fusion::optim::nhwc_relayout::NHWCRelayoutFuser;
use burn_cubecl_fusion::optim::reduce::{ReduceFuser, ReduceSettings};
use burn_cubecl_fusion::optim::reduce_broadcasted::ReduceBroadcastedFuser;
use burn_fusion::OperationFuser;
use burn_ir::OperationIr as Op;

use crate::device::speed::{accelerates, is_tuned};

pub type Fuser = Box<dyn OperationFuser<CubeOptimization>>;

/// None of them has seen an operation.
pub struct Fusers {
    pub elementwise: Fuser,
    /// A matrix product, and elementwise operations after it.
    pub matmul: Fuser,
    /// A reduction along one axis, and elementwise operations on either side.
    pub reduction: Fuser,
    /// Several reductions along the last axis, as in a softmax.
    pub rows: Fuser,
    /// Elementwise operations that write channels-last, and then a pooling.
    pub relayout: Fuser,
    device: CubeDevice,
}

impl Fusers {
    pub fn new(device: &CubeDevice) -> Self {
        let device = || device.clone();
        Self {
            elementwise: Box::new(ElementWiseFuser::new(device())),
            matmul: Box::new(MatmulFuser::new(device())),
            reduction: Box::new(ReduceFuser::new(device(), ReduceSettings::Always)),
            rows: Box::new(ReduceBroadcastedFuser::new(device())),
            relayout: Box::new(NHWCRelayoutFuser::new(device())),
            device: device(),
        }
    }

    /// Without autotune, [`matmul`](Self::matmul) has a kernel only for tensor cores. It would try that at each call, and then run its parts.
    pub fn fuses_product(&self, dtype: DType) -> bool {
        is_tuned() || accelerates(&self.device.client(), dtype)
    }

    /// In the order of Burn's registry, which decides between equal scores.
    pub fn all(self) -> Vec<Fuser> {
        const _: () = assert!(burn_cubecl::fusion::BUILTIN_NAMES.len() == 5);
        let (elementwise, matmul) = (self.elementwise, self.matmul);
        vec![
            elementwise,
            matmul,
            self.reduction,
            self.rows,
            self.relayout,
        ]
    }
}

/// A copy of `fuser` that has taken all of `ops`, if it can.
pub fn having_taken(fuser: &Fuser, ops: &[Op]) -> Option<Fuser> {
    let mut fuser = fuser.clone_dyn();
    for (at, op) in ops.iter().enumerate() {
        fuser.fuse(op);
        if fuser.len() != at + 1 {
            return None;
        }
    }
    Some(fuser)
}
