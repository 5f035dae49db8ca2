//! A node of Burn's has one output, and a constant number of parents. So a chain of links ties the parents to a hub, and each
//! output hangs from that.

use std::sync::{Arc, Mutex};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::{
    Autodiff, Backend, DispatchKindConversion as Converts, DispatchTensor, TensorMetadata,
};

use super::{Grads, NAMELESS, for_backend, lift, lower, no_parent, rankless, strategy_of};
use crate::extension::Tensors;
use crate::lock;

type Gradient = Box<dyn FnOnce(Grads) -> Grads + Send>;

/// Makes `outputs`, which have no autodiff, the results of `parents`. From the gradients of those outputs that the loss depends on,
/// `backward` gives the parents'. It must hold no tracked tensor.
pub fn attach_many(
    parents: Tensors,
    outputs: Tensors,
    backward: impl FnOnce(Grads) -> Grads + Send + 'static,
) -> Tensors {
    let Some((strategy, first)) = strategy_of(&parents).zip(outputs.first()) else {
        return outputs;
    };
    let attach: Option<fn(_, _, Gradient) -> _> = for_backend!(first, strategy, attach_on);
    attach.expect(NAMELESS)(parents, outputs, Box::new(backward))
}

enum Step {
    /// Makes a parent's own step wait for the hub. No gradient passes through it.
    Link,
    Hub(Box<dyn FnOnce(&mut Gradients) + Send>),
    /// Leaves its gradient for the hub, at this place.
    Output(Arc<Mutex<Grads>>, usize),
}

crate::debug_as_name!(Step);

impl<B: Backend> Backward<B, 2> for Step
where
    DispatchTensor: Converts<B>,
{
    type State = ();

    fn backward(self, ops: Ops<(), 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        match self {
            Self::Link => {}
            Self::Hub(run) => run(grads),
            Self::Output(places, at) => {
                lock(&places)[at] = Some(lift::<B>(grads.consume::<B>(&ops.node)));
            }
        }
    }
}

fn attach_on<B: Backend, C: CheckpointStrategy>(
    parents: Tensors,
    outputs: Tensors,
    backward: Gradient,
) -> Tensors
where
    DispatchTensor: Converts<B> + Converts<Autodiff<B, C>>,
{
    // Every node needs a value, which nothing reads.
    let filler = lower::<B>(outputs[0].clone());
    let none = || no_parent::<B, C>(&filler);
    let node = |step, parents, value| {
        let prepared = Backward::<B, 2>::prepare::<C>(step, parents);
        prepared.compute_bound().stateless(value)
    };
    let (mut chain, mut targets) = (none(), Vec::new());
    let numbered = parents.into_iter().enumerate();
    for (at, parent) in numbered.filter(|it| rankless(&it.1).is_tracked()) {
        let is_leaf = rankless(&parent).is_require_grad();
        let it = lower::<Autodiff<B, C>>(parent);
        chain = node(Step::Link, [chain, it.node()], filler.clone()).node();
        targets.push((at, it.id(), is_leaf, it.shape(), it.device(), it.dtype()));
    }
    let places = Arc::new(Mutex::new(vec![None; outputs.len()]));
    let upstream = places.clone();
    let hub = Step::Hub(Box::new(move |grads| {
        let upstream = std::mem::take(&mut *lock(&upstream));
        let mut results = backward(upstream);
        for (at, id, is_leaf, shape, device, dtype) in targets {
            match results[at].take() {
                Some(grad) => grads.register::<B>(id, lower::<B>(grad)),
                None if is_leaf => {}
                // The step of any other parent panics if it finds no gradient.
                None => grads.register::<B>(id, B::float_zeros(shape, &device, dtype.into())),
            }
        }
    }));
    let hub = node(hub, [chain, none()], filler.clone());
    let hang = |(at, output)| {
        let step = Step::Output(places.clone(), at);
        lift::<Autodiff<B, C>>(node(step, [hub.node(), none()], lower::<B>(output)))
    };
    outputs.into_iter().enumerate().map(hang).collect()
}
