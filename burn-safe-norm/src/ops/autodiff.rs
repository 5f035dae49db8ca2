//! Joins the two passes in Burn's autodiff graph, as one node.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward as Differentiate, Ops, OpsKind};
use burn::backend::autodiff::{Autodiff, NodeId};
use burn::backend::tensor::FloatTensor;

use super::{Backward, Forward, Run};

#[derive(Debug)]
struct Node;

impl<B: Run<Backward, 5, 3>> Differentiate<B, 3> for Node {
    /// The input and γ, which checkpointing may recompute, then the mean and the inverse deviation.
    type State = ([NodeId; 2], [FloatTensor<B>; 2]);

    fn backward(self, ops: Ops<Self::State, 3>, grads: &mut Gradients, saved: &mut Checkpointer) {
        let (nodes, [mean, inv_std]) = ops.state;
        let [input, gamma] = nodes.map(|node| saved.retrieve_node_output(node));
        let upstream = grads.consume::<B>(&ops.node);
        let results = B::run(Backward, [input, upstream, gamma, mean, inv_std]);
        for (parent, grad) in ops.parents.into_iter().zip(results) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad);
            }
        }
    }
}

/// Takes the input, γ and β, and the running state. Returns the output and the new running state.
pub fn train<B, C>(
    op: Forward,
    tracked: [FloatTensor<Autodiff<B, C>>; 3],
    [mean, variance, rejected]: [FloatTensor<B>; 3],
) -> (FloatTensor<Autodiff<B, C>>, [FloatTensor<B>; 3])
where
    B: Run<Forward, 6, 6> + Run<Backward, 5, 3>,
    C: CheckpointStrategy,
{
    let [input, gamma, beta] = tracked.each_ref().map(|it| it.primitive().clone());
    let [output, mean, inv_std, running @ ..] =
        B::run(op, [input, gamma, beta, mean, variance, rejected]);

    // Bound by compute, so checkpointing never runs it again and the batch counts once.
    let node = Differentiate::<B, 3>::prepare::<C>(Node, tracked.each_ref().map(|it| it.node()));
    let output = match node.compute_bound().stateful() {
        OpsKind::Tracked(mut node) => {
            let nodes = [node.checkpoint(&tracked[0]), node.checkpoint(&tracked[1])];
            node.finish((nodes, [mean, inv_std]), output)
        }
        OpsKind::UnTracked(node) => node.finish(output),
    };
    (output, running)
}
