//! A block that keeps only its input, and runs again in the backward pass.
//!
//! The first run is on tensors that nothing tracks, so it leaves no graph. The second is inside a step of Burn's backward pass, which
//! holds the lock of the loss's graph. So it may touch only new leaves, and has a backward pass of its own.

mod arguments;
mod draws;

use std::any::type_name;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Device, GradientCheckpointingStrategy, Tensor};
use burn_amp_core::extension::autodiff::{Grads, attach_many, can_attach, rankless};
use burn_amp_core::extension::{Tensors, plain};
use burn_amp_core::norms::{Request, request};
use burn_amp_core::tape::Tape;

pub use arguments::{Arguments, Each};
use draws::Draws;

use crate::notice::warn_once;
use crate::params::walk::{self, WRAPPER};

/// `block(module, input)`, which keeps only `input` for the backward pass, and runs again there. Call it on each block of a model, inside
/// the model's `forward`. The gradients are those of a plain call, and running statistics move once.
///
/// `block` is a function, or a closure that captures nothing. Pass masks and settings in `input`, and a second module in a tuple with the
/// first. Return all that the loss needs, since a tensor that leaves in another way has no gradient.
///
/// The block must take the same way in both runs. So draw on the host outside it, as for stochastic depth, and pass the choice in. Where
/// the device cannot repeat what the block has drawn from Burn's generator, this is a plain call, and a warning says why.
///
/// ```
/// use burn::nn::{Linear, LinearConfig};
/// use burn::tensor::{Tensor, activation::gelu};
/// use burn_amp::{BackendChoice, DeviceSet, recompute};
///
/// let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
/// let layers: Vec<Linear> = (0..4).map(|_| LinearConfig::new(8, 8).init(&device)).collect();
///
/// let mut x = Tensor::<2>::ones([2, 8], &device);
/// for layer in &layers {
///     x = recompute(layer, (x, 0.5), |layer, (x, gain)| x.clone() + gelu(layer.forward(x)) * gain);
/// }
/// assert!(layers[0].weight.grad(&x.sum().backward()).is_some());
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
///
/// A closure that captured a tensor could block the backward pass, and so does not compile:
///
/// ```compile_fail,E0308
/// # use burn::tensor::{Device, Tensor};
/// # let device = Device::default();
/// # let (layer, x) = (burn::nn::LinearConfig::new(8, 8).init(&device), Tensor::<2>::ones([2, 8], &device));
/// let memory = layer.forward(x.clone());
/// burn_amp::recompute(&layer, x, move |layer, x| layer.forward(x) + memory.clone());
/// ```
///
/// # Panics
///
/// In the backward pass, if the second run turns out to differ from the first. On the CPU that is so for a block that calls
/// `Tensor::random` itself.
#[doc(alias = "checkpoint", alias = "activation_checkpointing")]
pub fn recompute<M: Module + 'static, I: Arguments + 'static, O: Arguments + 'static>(
    module: &M,
    input: I,
    block: fn(&M, I) -> O,
) -> O {
    let saves_nothing = |why: &str| {
        warn_once(format!(
            "`recompute` saves no memory on `{}`, since {why}",
            type_name::<M>()
        ));
    };
    if holds_wrapper(module) {
        saves_nothing("that is or holds a `MixedPrecision`. Pass the module inside, as `&*model`");
        return block(module, input);
    }
    // Unlike a clone, this has running statistics of its own, for the second run to move. It also brings the module's up to date.
    let copy = module.valid();
    let mut found = Found::default();
    let first = (
        input.clone().map_tensors(&mut |it| found.untracked(it)),
        module.clone().map(&mut found),
    );
    let Some(tracked) = found.parents.iter().find(|it| rankless(it).is_tracked()) else {
        return block(module, input);
    };
    let device = Device::new(plain(&rankless(tracked)).device());
    let draws = match can_attach(&plain(&rankless(tracked))) {
        true => Draws::begin(module, &device),
        false => Err("burn-amp was built without the feature of its backend"),
    };
    let Ok(draws) = draws.inspect_err(|why| saves_nothing(why)) else {
        return block(module, input);
    };

    // Plain tensor fields get their autodiff back, by which dropout knows that it trains. `train` can give only the default kind.
    let copy = match rankless(tracked).gradient_checkpointing_strategy() {
        Some(GradientCheckpointingStrategy::Disabled) => copy.train(),
        _ => copy,
    };
    let copy = request(copy, Request::SeparateCounts);
    let (tape, output) = Tape::record(|| block(&first.1, first.0.clone()));
    let outputs = floats(&output);
    let draws = draws.end(&outputs).and_then(|draws| match outputs.iter().any(|it| rankless(it).is_tracked()) {
        true => Err("it uses a tensor with gradients that is neither in its input nor a parameter of its module. Pass that in the input"),
        false => Ok(draws),
    });
    let Ok(draws) = draws.inspect_err(|why| saves_nothing(why)) else {
        let Found { mut parents, flags } = found;
        let parameters = parents.split_off(floats(&input).len());
        let module = request(walk::with_own_states(module), Request::SeparateCounts);
        return block(
            &module.map(&mut Refill(parameters.into_iter(), flags.into_iter())),
            input,
        );
    };

    let values = found
        .parents
        .iter()
        .map(|it| (untracked(it), rankless(it).is_tracked()));
    let second = Second {
        values: values.collect(),
        flags: found.flags,
        input: first.0,
        module: copy,
        block,
        tape,
        draws,
    };
    let outputs = outputs.iter().map(|it| plain(&rankless(it))).collect();
    refilled(
        output,
        &mut attach_many(found.parents, outputs, |upstream| second.run(upstream)).into_iter(),
    )
}

/// All that the second run needs. Nothing in it is tracked.
struct Second<M, I, O> {
    /// The floats of the input and then of the module, and whether each is to have a gradient.
    values: Vec<(DispatchTensor, bool)>,
    flags: Vec<Param<Flag>>,
    input: I,
    module: M,
    block: fn(&M, I) -> O,
    tape: Tape,
    draws: Draws,
}

impl<M: Module, I: Arguments, O: Arguments> Second<M, I, O> {
    fn run(self, upstream: Grads) -> Grads {
        let leaf = |(value, is_tracked)| match is_tracked {
            true => rankless(&value).detach().require_grad().into_dispatch(),
            false => value,
        };
        let leaves: Tensors = self.values.into_iter().map(leaf).collect();
        let mut rest = leaves.clone().into_iter();
        let input = refilled(self.input, &mut rest);
        let module = self.module.map(&mut Refill(rest, self.flags.into_iter()));
        let block = || floats(&self.tape.replay(|| (self.block)(&module, input)));
        let outputs = self.draws.repeat(type_name::<M>(), block);

        // A root that hands each output its gradient, with no arithmetic.
        let used = outputs
            .into_iter()
            .zip(upstream)
            .filter(|it| it.1.is_some());
        let (outputs, upstream): (Tensors, Grads) = used.unzip();
        let root = outputs.first().map(|it| {
            Tensor::<1>::zeros([1], (&rankless(it).device().without_autodiff(), DType::F32))
        });
        let root = attach_many(
            outputs,
            Vec::from_iter(root.map(Tensor::into_dispatch)),
            |_| upstream,
        );
        let root = root.first().map(rankless).filter(Tensor::is_tracked);
        let mut grads = root.map(|it| it.backward());
        let mut take =
            |leaf: Tensor<1>| leaf.grad_remove(grads.as_mut().filter(|_| leaf.is_tracked())?);
        leaves
            .iter()
            .map(|it| take(rankless(it)).map(Tensor::into_dispatch))
            .collect()
    }
}

/// A mapper would see its masters, and not the weights that it computes with.
fn holds_wrapper(module: &impl Module) -> bool {
    struct Search(bool);

    impl ModuleVisitor for Search {
        fn enter_module(&mut self, _: &str, container: &str) {
            self.0 |= container == WRAPPER;
        }
    }

    let mut search = Search(false);
    module.visit(&mut search);
    search.0
}

fn floats(value: &impl Arguments) -> Tensors {
    let mut all = Tensors::new();
    value.clone().map_tensors(&mut |it: DispatchTensor| {
        all.push(it.clone());
        it
    });
    all
}

fn refilled<A: Arguments>(value: A, floats: &mut impl Iterator<Item = DispatchTensor>) -> A {
    value.map_tensors(&mut |old| floats.next().unwrap_or(old))
}

/// It still has autodiff, which is how dropout and norms know that they train. `detach` would make of a leaf another leaf.
fn untracked(tensor: &DispatchTensor) -> DispatchTensor {
    match rankless(tensor).is_tracked() {
        true => rankless(tensor).set_require_grad(false).into_dispatch(),
        false => tensor.clone(),
    }
}

/// Takes tensors out of the graph, and notes them and a module's flags as they were.
#[derive(Default)]
struct Found {
    parents: Tensors,
    flags: Vec<Param<Flag>>,
}

impl Found {
    fn untracked(&mut self, tensor: DispatchTensor) -> DispatchTensor {
        let value = untracked(&tensor);
        self.parents.push(tensor);
        value
    }
}

impl ModuleMapper for Found {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|it| Tensor::from_dispatch(self.untracked(it.into_dispatch())))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.flags.push(flag.clone());
        flag
    }
}

/// Puts tensors and flags into a module, in the order in which they were found.
struct Refill(
    std::vec::IntoIter<DispatchTensor>,
    std::vec::IntoIter<Param<Flag>>,
);

impl ModuleMapper for Refill {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|old| self.0.next().map_or(old, Tensor::from_dispatch))
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.1.next().unwrap_or(flag)
    }
}
