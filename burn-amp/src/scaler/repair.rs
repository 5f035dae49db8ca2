//! Repairs the running statistics of Burn's BatchNorm, which a batch that is not finite ruins in the
//! forward pass, before any step can be skipped. It happens on the device, with no read.

use std::collections::HashMap;

use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

use super::gradients::Entry;
use crate::ops::ordered;
use crate::walk::{KEEP_F32, Path};

/// The fields of a BatchNorm that hold statistics, and the value that each starts from.
pub const STATISTICS: [(&str, f32); 2] = [("running_mean", 0.0), ("running_var", 1.0)];

/// The statistics after the latest step, by the id of their running state.
#[derive(Clone, Debug, Default)]
pub struct Statistics(HashMap<ParamId, Tensor<1>>);

impl Statistics {
    /// Gives each channel that is not finite its last finite value. Clones share running states, so
    /// this changes `module`.
    pub(super) fn repair(&mut self, module: &impl Module, entries: &[Entry]) {
        let earlier = entries
            .iter()
            .filter_map(|it| Some((it.id, it.earlier.clone()?)));
        let earlier: HashMap<_, _> = earlier.collect();
        if earlier.is_empty() {
            return;
        }
        let mut before = Finder::default();
        module.visit(&mut before);
        if before.found.is_empty() {
            return;
        }
        // The latest batch's update is still pending, and `valid` takes it in.
        let _ = module.valid();
        let before = before.found.into_values().flatten().collect();
        let _ = module.clone().map(&mut Mend {
            before,
            earlier,
            last: self,
        });
    }
}

/// A state before the latest batch, and the value that it starts from.
type Found = (Tensor<1>, f32);

/// Finds the statistics of each BatchNorm but burn-safe-norm's, which has the marker.
#[derive(Default)]
struct Finder {
    path: Path,
    field: Option<(String, f32)>,
    found: HashMap<String, Vec<(ParamId, Found)>>,
}

impl ModuleVisitor for Finder {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.field = None;
        if container == "Struct:BatchNorm" {
            let layer = self.path.as_str();
            if name == KEEP_F32 {
                self.found.remove(layer);
            }
            let field = STATISTICS.iter().find(|(field, _)| *field == name);
            self.field = field.map(|(_, start)| (layer.to_owned(), *start));
        }
        self.path.enter(name);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.field = None;
        self.path.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let (Some((layer, start)), 1) = (self.field.take(), D) {
            let value = Tensor::from_dispatch(param.val().without_autodiff().into_dispatch());
            let states = self.found.entry(layer).or_default();
            states.push((param.id, (value, start)));
        }
    }
}

struct Mend<'a> {
    before: HashMap<ParamId, Found>,
    /// Each state before the step's first batch.
    earlier: HashMap<ParamId, DispatchTensor>,
    last: &'a mut Statistics,
}

impl ModuleMapper for Mend<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let Some((before, start)) = self.before.remove(&id) else {
            return param;
        };
        param.map(|now| {
            let device = now.device();
            let now = Tensor::<1>::from_dispatch(now.without_autodiff().into_dispatch());
            // An earlier micro-batch of this step may have ruined `before` as well. `last` comes
            // last, because a record may have been loaded since.
            let last = self.last.0.remove(&id);
            let last = last.filter(|it| (it.dims(), it.dtype()) == (now.dims(), now.dtype()));
            let last = last.unwrap_or_else(|| now.full_like(start));
            let earlier = self.earlier.remove(&id).map(Tensor::<1>::from_dispatch);
            let values = earlier.into_iter().chain([before, now.clone()]);
            let here = |it: Tensor<1>| ordered::to_device(it, &now.device()).cast(now.dtype());
            let mended = values.fold(here(last), |older, it| finite_or(here(it), older));
            self.last.0.insert(id, mended.clone());

            let mended = Tensor::from_dispatch(mended.into_dispatch());
            match device.gradient_checkpointing_strategy() {
                Some(strategy) => mended
                    .autodiff()
                    .with_gradient_checkpointing_strategy(strategy),
                None => mended,
            }
        })
    }
}

/// A GPU may assume that `x != x` is false, but NaN still fails a comparison with a number.
fn finite_or(value: Tensor<1>, other: Tensor<1>) -> Tensor<1> {
    let finite = value.clone().abs().lower_scalar(f32::INFINITY);
    other.mask_where(finite, value)
}
