//! A node of our own in Burn's autodiff graph.

use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, BackendTensor, DispatchKindConversion as Converts, DispatchTensor,
    TensorMetadata,
};
use burn::tensor::GradientCheckpointingStrategy as Strategy;

use super::Tensors;

/// Makes `output`, which was computed without autodiff, the result of `parents`. From the values of the
/// first `kept` of them and the output's gradient, `backward` gives a gradient for each.
///
/// Checkpointing may recompute those values, but never `output`. `None` if this build cannot name the backend.
pub fn attach<const N: usize>(
    output: DispatchTensor,
    (parents, kept): ([DispatchTensor; N], usize),
    strategy: Strategy,
    backward: impl Fn(Tensors, DispatchTensor) -> Tensors + Send + Sync + 'static,
) -> Option<DispatchTensor> {
    let node = Node(Arc::new(backward));
    macro_rules! on {
        ($backend:ty) => {
            Some(match strategy {
                Strategy::Balanced => {
                    node.attach::<$backend, BalancedCheckpointing, N>(output, parents, kept)
                }
                _ => node.attach::<$backend, NoCheckpointing, N>(output, parents, kept),
            })
        };
    }
    match output.device() {
        #[cfg(feature = "kernels")]
        burn::backend::DispatchDevice::Cube(_) => on!(burn::backend::Cube),
        #[cfg(feature = "flex")]
        burn::backend::DispatchDevice::Flex(_) => on!(burn::backend::Flex),
        #[cfg(feature = "serve")]
        burn::backend::DispatchDevice::Remote(_) => on!(burn::backend::Remote),
        _ => None,
    }
}

/// Whether [`attach`] works on the backend of `tensor`.
pub fn can_attach(tensor: &DispatchTensor) -> bool {
    match tensor.device() {
        #[cfg(feature = "kernels")]
        burn::backend::DispatchDevice::Cube(_) => true,
        #[cfg(feature = "flex")]
        burn::backend::DispatchDevice::Flex(_) => true,
        #[cfg(feature = "serve")]
        burn::backend::DispatchDevice::Remote(_) => true,
        _ => false,
    }
}

struct Node(Arc<dyn Fn(Tensors, DispatchTensor) -> Tensors + Send + Sync>);

crate::debug_as_name!(Node);

impl Node {
    fn attach<B: Backend, C: CheckpointStrategy, const N: usize>(
        self,
        output: DispatchTensor,
        parents: [DispatchTensor; N],
        kept: usize,
    ) -> DispatchTensor
    where
        DispatchTensor: Converts<B> + Converts<Autodiff<B, C>>,
    {
        let (parents, output) = (parents.map(lower::<Autodiff<B, C>>), lower::<B>(output));
        let node = Backward::<B, N>::prepare::<C>(self, parents.each_ref().map(|it| it.node()));
        lift::<Autodiff<B, C>>(match node.compute_bound().stateful() {
            OpsKind::Tracked(mut node) => {
                let kept = parents[..kept].iter().map(|parent| node.checkpoint(parent));
                let kept = kept.collect();
                node.finish(kept, output)
            }
            OpsKind::UnTracked(node) => node.finish(output),
        })
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Node
where
    DispatchTensor: Converts<B>,
{
    type State = Vec<NodeId>;

    fn backward(self, ops: Ops<Self::State, N>, grads: &mut Gradients, saved: &mut Checkpointer) {
        let restore = |id| lift::<B>(saved.retrieve_node_output(id));
        let kept = ops.state.into_iter().map(restore).collect();
        let results = self.0(kept, lift::<B>(grads.consume::<B>(&ops.node)));
        for (parent, grad) in ops.parents.into_iter().zip(results) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, lower::<B>(grad));
            }
        }
    }
}

pub fn lower<B: Backend>(tensor: DispatchTensor) -> FloatTensor<B>
where
    DispatchTensor: Converts<B>,
{
    let tensor = <DispatchTensor as Converts<B>>::try_into_backend(tensor);
    tensor.expect("all operands are on one device").float()
}

pub fn lift<B: Backend>(tensor: FloatTensor<B>) -> DispatchTensor
where
    DispatchTensor: Converts<B>,
{
    <DispatchTensor as Converts<B>>::from_backend(BackendTensor::Float(tensor))
}
