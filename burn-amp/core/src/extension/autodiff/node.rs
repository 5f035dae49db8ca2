//! A layer's node, which takes part in Burn's gradient checkpointing.

use std::fmt;
use std::sync::Arc;

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::retro_forward::RetroForward;
use burn::backend::autodiff::checkpoint::state::BackwardStates;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, DispatchKindConversion as Converts, DispatchTensor};
use burn::tensor::{GradientCheckpointingStrategy as Strategy, Tensor};

use super::{Grads, NAMELESS, for_backend, in_graph, lift, lower, no_parent, strategy_of};
use crate::extension::Tensors;

const MOST_PARENTS: usize = 5;

type Forward = Arc<dyn Fn(Tensors) -> DispatchTensor + Send + Sync>;

struct Gradient(Box<dyn FnOnce(Tensors, DispatchTensor) -> Grads + Send>);

crate::debug_as_name!(Gradient);

/// The float tensors that an output was computed from, and what its backward pass needs of them.
pub struct Node {
    parents: Tensors,
    kept: usize,
    forward: Option<Forward>,
}

impl Node {
    pub fn of(parents: impl IntoIterator<Item = DispatchTensor>) -> Self {
        Self {
            parents: parents.into_iter().collect(),
            kept: 0,
            forward: None,
        }
    }

    /// The backward pass gets the values of the first `kept` parents. Checkpointing may recompute those.
    #[must_use]
    pub fn keeping(self, kept: usize) -> Self {
        Self { kept, ..self }
    }

    /// Lets checkpointing drop the output, and make it again from the values of all parents. Checkpointing holds on to most parents
    /// anyway, so without this it would keep both.
    #[must_use]
    pub fn remade_by(
        self,
        forward: impl Fn(Tensors) -> DispatchTensor + Send + Sync + 'static,
    ) -> Self {
        let forward: Option<Forward> = Some(Arc::new(forward));
        Self { forward, ..self }
    }

    /// Makes `output`, which was computed without autodiff, the result of the parents. From the kept values and the output's
    /// gradient, `backward` gives the parents' in their order. It may leave out any that is not tracked.
    pub fn attach<const D: usize, G: IntoIterator<Item: Into<Option<DispatchTensor>>>>(
        mut self,
        output: DispatchTensor,
        backward: impl FnOnce(Tensors, DispatchTensor) -> G + Send + 'static,
    ) -> Tensor<D> {
        let Some(strategy) = strategy_of(&self.parents) else {
            return Tensor::from_dispatch(output);
        };
        self.forward.take_if(|_| strategy != Strategy::Balanced);
        let gradient = Gradient(Box::new(|kept, upstream| {
            let grads = backward(kept, upstream);
            grads.into_iter().map(Into::into).collect()
        }));
        Tensor::from_dispatch(self.attach_boxed(output, strategy, gradient))
    }

    fn attach_boxed(
        self,
        output: DispatchTensor,
        strategy: Strategy,
        gradient: Gradient,
    ) -> DispatchTensor {
        let attach: Option<fn(_, _, _) -> _> = for_backend!(&output, strategy, attach_on);
        attach.expect(NAMELESS)(self, output, gradient)
    }
}

fn attach_on<B: Backend, C: CheckpointStrategy>(
    node: Node,
    output: DispatchTensor,
    gradient: Gradient,
) -> DispatchTensor
where
    DispatchTensor: Converts<B> + Converts<Autodiff<B, C>>,
{
    assert!(
        node.parents.len() <= MOST_PARENTS,
        "a node has too many parents"
    );
    let parents: Vec<_> = node.parents.into_iter().map(in_graph::<B, C>).collect();
    let output = lower::<B>(output);
    let guards = std::array::from_fn(|at| match parents.get(at) {
        Some(parent) => parent.node(),
        None => no_parent::<B, C>(&output),
    });
    let prepared = Backward::<B, MOST_PARENTS>::prepare::<C>(gradient, guards);
    let tracked = || parents.iter().filter(|it| it.is_tracked());
    let prepared = match node.forward.filter(|_| tracked().next().is_some()) {
        Some(forward) => {
            let source = |it: &FloatTensor<Autodiff<B, C>>| match it.is_tracked() {
                true => Source::Graph(it.id()),
                false => Source::Held(it.primitive().clone()),
            };
            let remake = Remake::<B>(forward, parents.iter().map(source).collect());
            prepared
                .memory_bound()
                .retro_forward(remake)
                .parents(tracked())
        }
        None => prepared.compute_bound(),
    };
    lift::<Autodiff<B, C>>(match prepared.stateful() {
        OpsKind::Tracked(mut prepared) => {
            let kept = parents[..node.kept]
                .iter()
                .map(|it| prepared.checkpoint(it));
            let kept = kept.collect();
            prepared.finish(kept, output)
        }
        OpsKind::UnTracked(prepared) => prepared.finish(output),
    })
}

impl<B: Backend> Backward<B, MOST_PARENTS> for Gradient
where
    DispatchTensor: Converts<B>,
{
    type State = Vec<NodeId>;

    fn backward(
        self,
        ops: Ops<Self::State, MOST_PARENTS>,
        grads: &mut Gradients,
        saved: &mut Checkpointer,
    ) {
        let restore = |id| lift::<B>(saved.retrieve_node_output(id));
        let kept = ops.state.into_iter().map(restore).collect();
        let results = self.0(kept, lift::<B>(grads.consume::<B>(&ops.node)));
        for (parent, grad) in ops.parents.into_iter().zip(results) {
            if let Some((parent, grad)) = parent.zip(grad) {
                grads.register::<B>(parent.id, lower::<B>(grad));
            }
        }
    }
}

/// Where a parent's value is. Burn saves only those that are tracked.
enum Source<B: Backend> {
    Graph(NodeId),
    Held(FloatTensor<B>),
}

struct Remake<B: Backend>(Forward, Vec<Source<B>>);

impl<B: Backend> fmt::Debug for Remake<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Remake")
    }
}

impl<B: Backend> RetroForward for Remake<B>
where
    DispatchTensor: Converts<B>,
{
    fn forward(&self, states: &mut BackwardStates, output: NodeId) {
        let values = self.1.iter().map(|source| match source {
            Source::Graph(id) => lift::<B>(states.get_state(id)),
            Source::Held(value) => lift::<B>(value.clone()),
        });
        let value = lower::<B>(self.0(values.collect()));
        states.save(output, value);
    }
}
