//! The passes for a replica in a group, split where the replicas exchange their sums.

use std::fmt;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward as Differentiate, Ops, OpsKind};
use burn::backend::{
    Autodiff, Backend, DispatchKindConversion as Converts, DispatchTensor, TensorMetadata,
};
use burn::tensor::{GradientCheckpointingStrategy as Strategy, Tensor};

use super::typed::{lift, lower};
use super::{Total, portable, untyped};

/// Normalizes with the group's mean and inverse deviation. `None` if this build cannot name the
/// backend, which a node in Burn's graph needs.
pub fn normalize<const D: usize>(
    input: Tensor<D>,
    [gamma, beta]: [Tensor<1>; 2],
    [mean, inv_std]: [Tensor<1>; 2],
    total: Total,
) -> Option<Tensor<D>> {
    use burn::backend::DispatchDevice;

    let balanced = input.gradient_checkpointing_strategy() == Some(Strategy::Balanced);
    let device = mean.device();
    let plain = input.clone().without_autodiff();
    let [plain_gamma, plain_beta] = [&gamma, &beta].map(|it| it.clone().without_autodiff());
    let scale = plain_gamma.clone() * inv_std.clone();
    let output = portable::affine(plain.clone(), mean.clone(), scale, plain_beta).into_dispatch();
    let saved = Saved {
        input: plain.into_dispatch(),
        vectors: [plain_gamma, mean, inv_std],
        total,
    };
    let tracked = [
        input.into_dispatch(),
        gamma.into_dispatch(),
        beta.into_dispatch(),
    ];

    macro_rules! on {
        ($backend:ty) => {
            match balanced {
                true => node::<$backend, BalancedCheckpointing>(tracked, saved, output),
                false => node::<$backend, NoCheckpointing>(tracked, saved, output),
            }
        };
    }
    #[allow(unreachable_patterns, reason = "the build may have no other backend")]
    Some(Tensor::from_dispatch(match device.as_dispatch() {
        #[cfg(feature = "kernels")]
        DispatchDevice::Cube(_) => on!(burn::backend::Cube),
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => on!(burn::backend::Flex),
        #[cfg(feature = "serve")]
        DispatchDevice::Remote(_) => on!(burn::backend::Remote),
        _ => return None,
    }))
}

#[derive(Clone)]
struct Saved {
    input: DispatchTensor,
    /// γ, the mean and the inverse deviation.
    vectors: [Tensor<1>; 3],
    total: Total,
}

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct Node;

impl<B: Backend> Differentiate<B, 3> for Node
where
    DispatchTensor: Converts<B>,
{
    type State = Saved;

    fn backward(self, ops: Ops<Saved, 3>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (saved, upstream) = (ops.state, lift::<B>(grads.consume::<B>(&ops.node)));
        let (shape, tensors) = (
            saved.input.shape(),
            [saved.input, upstream].map(untyped::rank_3),
        );
        let total = |sums, _| (saved.total)(sums);
        let (input_grad, own) = portable::backward(tensors, saved.vectors, total);

        let [gamma_grad, beta_grad] = own.map(Tensor::into_dispatch);
        let results = [untyped::reshaped(input_grad, shape), gamma_grad, beta_grad];
        for (parent, grad) in ops.parents.into_iter().zip(results) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, lower::<B>(grad));
            }
        }
    }
}

fn node<B: Backend, C: CheckpointStrategy>(
    tracked: [DispatchTensor; 3],
    saved: Saved,
    output: DispatchTensor,
) -> DispatchTensor
where
    DispatchTensor: Converts<B> + Converts<Autodiff<B, C>>,
{
    let (tracked, output) = (tracked.map(lower::<Autodiff<B, C>>), lower::<B>(output));
    // Bound by compute, so checkpointing never runs it again.
    let node = Differentiate::<B, 3>::prepare::<C>(Node, tracked.each_ref().map(|it| it.node()));
    lift::<Autodiff<B, C>>(match node.compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish(saved, output),
        OpsKind::UnTracked(node) => node.finish(output),
    })
}
