//! Reading and replacing the parameters of a module, whatever their rank.

use std::collections::HashMap;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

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

/// Gives new values to the parameters in `values`. Each keeps its autodiff settings, and the places
/// of a tied parameter share one autodiff leaf, so that its gradient arrives summed.
pub fn replace<M: Module>(module: M, values: &HashMap<ParamId, DispatchTensor>) -> M {
    exchange(module, values, &mut Vec::new())
}

/// As [`replace`], and adds the old values to `old`.
pub fn exchange<M: Module>(
    module: M,
    values: &HashMap<ParamId, DispatchTensor>,
    old: &mut Vec<DispatchTensor>,
) -> M {
    module.map(&mut Replace {
        values,
        old,
        leaves: HashMap::with_capacity(values.len()),
    })
}

struct Replace<'a> {
    values: &'a HashMap<ParamId, DispatchTensor>,
    old: &'a mut Vec<DispatchTensor>,
    leaves: HashMap<ParamId, DispatchTensor>,
}

impl ModuleMapper for Replace<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let value = self.values.get(&id);
        let Some(value) = value.filter(|value| value.shape() == param.shape()) else {
            return param;
        };
        param.map(|old| {
            self.old.push(old.clone().inner().into_dispatch());
            let mut new = Tensor::from_dispatch(value.clone());
            if let Some(strategy) = old.gradient_checkpointing_strategy() {
                new = new
                    .autodiff()
                    .with_gradient_checkpointing_strategy(strategy);
            }
            // A mapper's arithmetic leaves a weight tracked, but no longer a leaf.
            if !old.is_tracked() {
                return new;
            }
            let leaf = self.leaves.entry(id).or_insert_with(|| {
                let leaf = new.require_grad();
                match old.is_distributed() {
                    true => leaf.set_distributed(id).into_dispatch(),
                    false => leaf.into_dispatch(),
                }
            });
            Tensor::from_dispatch(leaf.clone())
        })
    }
}
