//! Nodes of our own in Burn's autodiff graph: [`Node`] for a layer, and [`attach_many`] for any number of parents and outputs.

mod many;
mod node;

use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::ops::NodeGuard;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, BackendTensor, DispatchKindConversion as Converts,
    DispatchTensor,
};
use burn::tensor::{GradientCheckpointingStrategy as Strategy, Tensor};

pub use many::attach_many;
pub use node::Node;

/// A gradient for each tensor of a list, if it has one.
pub type Grads = Vec<Option<DispatchTensor>>;

/// Gives the generic `$function` for the backend of `$tensor` and for `$strategy`. `None` if this build cannot name the backend.
macro_rules! for_backend {
    ($tensor:expr, $strategy:expr, $function:ident) => {{
        use burn::backend::autodiff::checkpoint::strategy::{
            BalancedCheckpointing, NoCheckpointing,
        };
        macro_rules! on {
            ($backend:ty) => {
                Some(match $strategy {
                    burn::tensor::GradientCheckpointingStrategy::Balanced => {
                        $function::<$backend, BalancedCheckpointing>
                    }
                    _ => $function::<$backend, NoCheckpointing>,
                })
            };
        }
        match burn::backend::TensorMetadata::device($tensor) {
            #[cfg(feature = "kernels")]
            burn::backend::DispatchDevice::Cube(_) => on!(burn::backend::Cube),
            #[cfg(feature = "flex")]
            burn::backend::DispatchDevice::Flex(_) => on!(burn::backend::Flex),
            #[cfg(feature = "serve")]
            burn::backend::DispatchDevice::Remote(_) => on!(burn::backend::Remote),
            _ => None,
        }
    }};
}
use for_backend;

const NAMELESS: &str = "callers check that this build can name the backend";

/// Whether this build can name the backend of `tensor`, which a node needs. It can wherever an operation has a route.
pub fn can_attach(tensor: &DispatchTensor) -> bool {
    fn nothing<B, C>() {}

    let found: Option<fn()> = for_backend!(tensor, Strategy::Balanced, nothing);
    found.is_some()
}

/// A float tensor, for a call that never looks at its rank.
pub fn rankless(tensor: &DispatchTensor) -> Tensor<1> {
    Tensor::from_dispatch(tensor.clone())
}

/// That of the first of `tensors` that has autodiff.
pub fn strategy_of(tensors: &[DispatchTensor]) -> Option<Strategy> {
    let mut tensors = tensors.iter();
    tensors.find_map(|it| rankless(it).gradient_checkpointing_strategy())
}

/// A parent as Burn's graph has it. One without autodiff gets a node that nothing tracks.
fn in_graph<B: Backend, C: CheckpointStrategy>(
    tensor: DispatchTensor,
) -> FloatTensor<Autodiff<B, C>>
where
    DispatchTensor: Converts<B> + Converts<Autodiff<B, C>>,
{
    match rankless(&tensor).is_tracked() {
        true => lower::<Autodiff<B, C>>(tensor),
        false => Autodiff::<B, C>::from_inner(lower::<B>(super::plain(&rankless(&tensor)))),
    }
}

/// Fills a place among a node's parents, whose number is a constant.
fn no_parent<B: Backend, C: CheckpointStrategy>(like: &FloatTensor<B>) -> NodeGuard {
    Autodiff::<B, C>::from_inner(like.clone()).node()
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
