//! Reading and replacing the parameters of a module, whatever their rank.

use burn_amp_core::lock;
use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{GradientCheckpointingStrategy, Tensor};

use super::Values;

/// A place in a module, spelled as Burn's records and `ParamGroup` spell it.
#[derive(Default)]
pub struct Path {
    text: String,
    parents: Vec<usize>,
}

impl Path {
    pub fn enter(&mut self, name: &str) {
        self.parents.push(self.text.len());
        if !self.text.is_empty() {
            self.text.push('.');
        }
        self.text.push_str(name);
    }

    pub fn exit(&mut self) {
        self.text.truncate(self.parents.pop().unwrap_or(0));
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

/// The container type by which a `MixedPrecision` shows itself to visitors.
pub const WRAPPER: &str = "MixedPrecision";

/// A module with a field of this name keeps all its parameters in f32.
pub const KEEP_F32: &str = "keep_f32";

/// The places of one id all get the same values, so a frozen one would follow a trained one.
pub const HALF_FROZEN: &str = "shares its id with another parameter, and only one of the two is \
    trained. Keep a frozen copy, such as a target network, outside the module that you step, and \
    freeze a tied weight in all its places";

pub const OTHER_SHAPE: &str = "shares its id with a parameter of another shape. Tie weights with \
    `clone`, and transpose in `forward`";

/// A closure that is generic over the rank.
pub trait EachParam {
    fn param<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>);

    /// The parameters that follow are masters, which no loss depends on.
    fn wrapper(&mut self) {}
}

/// Any closure that wants only the value, without autodiff.
impl<F: FnMut(ParamId, &str, DispatchTensor)> EachParam for F {
    fn param<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        self(param.id, path, param.base().inner().into_dispatch());
    }
}

/// Visits every float parameter and running state. A tied parameter is visited at each of its places.
pub fn visit(module: &impl Module, each: &mut impl EachParam) {
    struct Visitor<'a, E>(Path, &'a mut E);

    impl<E: EachParam> ModuleVisitor for Visitor<'_, E> {
        fn enter_module(&mut self, name: &str, container: &str) {
            if container == WRAPPER {
                self.1.wrapper();
            }
            self.0.enter(name);
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.exit();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.param(self.0.as_str(), param);
        }
    }

    module.visit(&mut Visitor(Path::default(), each));
}

/// The value of each parameter, from its first place.
pub fn values(module: &impl Module) -> Values {
    let mut values = Values::new();
    visit(module, &mut |id, _: &str, value: DispatchTensor| {
        _ = values.entry(id).or_insert(value)
    });
    values
}

/// Gives new values to the parameters in `values`. Each keeps its autodiff settings, and the places
/// of a tied parameter share one autodiff leaf, so that its gradient arrives summed.
pub fn replace<M: Module>(module: M, values: &Values) -> M {
    Leaves::default().replace(module, values)
}

/// A tensor's part in autodiff.
#[derive(Clone, Copy)]
pub struct Tracking {
    strategy: Option<GradientCheckpointingStrategy>,
    /// A mapper's arithmetic leaves a weight tracked, but no longer a leaf.
    tracked: bool,
    distributed: bool,
}

impl Tracking {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Self {
        Self {
            strategy: tensor.gradient_checkpointing_strategy(),
            tracked: tensor.is_tracked(),
            // Burn panics at this question without autodiff.
            distributed: tensor.is_tracked() && tensor.is_distributed(),
        }
    }

    /// Gives `value` that part, as the parameter `id`. A leaf that has it already stays the same leaf.
    pub fn apply<const D: usize>(self, id: ParamId, value: DispatchTensor) -> Tensor<D> {
        let mut tensor = Tensor::from_dispatch(value);
        if let Some(strategy) = self.strategy.filter(|_| !tensor.is_autodiff()) {
            tensor = tensor.autodiff();
            tensor = tensor.with_gradient_checkpointing_strategy(strategy);
            if self.tracked {
                tensor = tensor.require_grad();
            }
            if self.tracked && self.distributed {
                tensor = tensor.set_distributed(id);
            }
        }
        tensor
    }
}

/// The autodiff leaves of one generation of masters. Whoever asks for the masters gets the same ones, so
/// that a gradient that reaches them, as a weight penalty's does, can be found.
#[derive(Clone, Debug, Default)]
pub struct Leaves(Arc<Mutex<Values>>);

impl Leaves {
    /// As [`replace`].
    pub fn replace<M: Module>(&self, module: M, values: &Values) -> M {
        let leaves = &mut *lock(&self.0);
        module.map(&mut Replace { values, leaves })
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn get<const D: usize>(&self, id: ParamId) -> Option<Tensor<D>> {
        lock(&self.0).get(&id).cloned().map(Tensor::from_dispatch)
    }
}

struct Replace<'a> {
    values: &'a Values,
    leaves: &'a mut Values,
}

impl ModuleMapper for Replace<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let value = self.values.get(&id);
        let Some(value) = value.filter(|value| value.shape() == param.shape()) else {
            return param;
        };
        param.map(|old| {
            let tracking = Tracking::of(&old);
            if !tracking.tracked {
                return tracking.apply(id, value.clone());
            }
            let new = || tracking.apply::<D>(id, value.clone()).into_dispatch();
            Tensor::from_dispatch(self.leaves.entry(id).or_insert_with(new).clone())
        })
    }
}

/// Prepares `module` for a record. A parameter may be saved in another shape than it has, as a `Linear`'s
/// in column layout is. Burn then accepts the record only until the parameter is first used.
pub fn loadable<M: Module>(module: M) -> M {
    struct AsIfUnused;

    impl ModuleMapper for AsIfUnused {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let saved = param.transform_for_save().shape();
            if saved == param.shape() {
                return param;
            }
            let trained = param.clone().train().is_require_grad();
            let (id, value, on_load) = param.consume();
            let (device, on_save) = (value.device(), on_load.clone());
            Param::uninitialized(id, move |_, _| value, device, trained, saved)
                .load_mapper(move |it| on_load.on_load(it))
                .save_mapper(move |it| on_save.on_save(it))
        }
    }

    module.map(&mut AsIfUnused)
}

/// Gives the parameters at these `paths` ids of their own.
pub fn untie<M: Module>(module: M, paths: &[String]) -> M {
    struct Untie<'a>(Path, &'a [String]);

    impl ModuleMapper for Untie<'_> {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.enter(name);
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.exit();
        }

        fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if self.1.iter().any(|path| path == self.0.as_str()) {
                param.id = ParamId::new();
            }
            param
        }
    }

    module.map(&mut Untie(Path::default(), paths))
}

/// A clone that has running states of its own, which a bare clone would share.
pub fn with_own_states<M: Module>(module: &M) -> M {
    // `train` makes new states, but it also undoes a `valid` on any part.
    let copy = module.clone().train();
    let mut originals = Originals::default();
    module.visit(&mut originals);
    copy.map(&mut originals)
}

/// As a visitor it collects parameters and flags, and as a mapper it puts them back.
#[derive(Default)]
struct Originals(HashMap<ParamId, VecDeque<Box<dyn Any>>>);

impl Originals {
    fn keep(&mut self, id: ParamId, param: impl Any) {
        self.0.entry(id).or_default().push_back(Box::new(param));
    }

    fn restore<P: Any>(&mut self, id: ParamId, param: P) -> P {
        let kept = self.0.get_mut(&id).and_then(VecDeque::pop_front);
        let kept = kept.and_then(|it| it.downcast().ok());
        kept.map_or(param, |it| *it)
    }
}

impl ModuleVisitor for Originals {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.keep(param.id, param.clone());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.keep(flag.id, flag.clone());
    }
}

impl ModuleMapper for Originals {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.restore(param.id, param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.restore(flag.id, flag)
    }
}
