//! Repairs running statistics, which a forward pass changes before any step can be skipped. A batch that
//! is not finite ruins those of Burn's BatchNorm, and a pass that fails on the device those of any.
//! Neither repair needs a read.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Tensor};
use burn_amp_core::norms::{Request, request, take_back_batches};

use super::Values;
use super::walk::{self, KEEP_F32, Path};
use crate::device::ordered;
use crate::device::queue::verify;

/// The fields of a BatchNorm that hold statistics, and the value that each starts from.
const STATISTICS: [(&str, f32); 2] = [("running_mean", 0.0), ("running_var", 1.0)];

/// Whether `path` ends in the name of a BatchNorm's running state.
pub fn is_statistic(path: &str) -> bool {
    let name = path.rsplit('.').next();
    STATISTICS.iter().any(|(field, _)| name == Some(field))
}

/// The statistics of `module` that are on `device`.
pub fn values(module: &impl Module, device: &Device) -> Values {
    let mut values = Values::new();
    walk::visit(module, &mut |id, path: &str, value: DispatchTensor| {
        if is_statistic(path) && value.device() == *device.as_dispatch() {
            values.insert(id, value);
        }
    });
    values
}

/// By the id of their running state.
#[derive(Clone, Debug, Default)]
pub struct Statistics {
    /// Those of Burn's layers after the latest step.
    finite: HashMap<ParamId, Tensor<1>>,
    /// The latest that the device is known to have.
    written: Values,
    /// What the first `backward` of the step that is under way has found. Burn's layers have not taken that batch in by then.
    before: Values,
    /// One of the model's norms has warned that it always falls back.
    has_warned: Arc<AtomicBool>,
}

impl Statistics {
    /// Takes the statistics that `module` has now as those to go back to.
    pub fn remember(&mut self, module: &impl Module, device: &Device) {
        self.written = values(module, device);
        self.keep(module);
    }

    /// Ends a step, whose batches stay in the statistics.
    pub fn keep(&mut self, module: &impl Module) {
        self.before.clear();
        if !self.written.is_empty() {
            request(
                module.clone(),
                Request::KeepBatches(self.has_warned.clone()),
            );
        }
    }

    /// Does both repairs before a step. `earlier` has each statistic as the step's first batch found it.
    pub fn repair(&mut self, module: &impl Module, mut earlier: Values, device: &Device) {
        if earlier.is_empty() {
            return;
        }
        let mut here = earlier.clone();
        here.retain(|_, value| value.device() == *device.as_dispatch());
        let mut ordered: Vec<_> = here.iter().collect();
        // Fusion caches a plan for each order of shapes.
        ordered.sort_unstable_by_key(|(id, _)| id.val());
        let all_written =
            verify(ordered.into_iter().map(|it| it.1.clone()).collect(), device).is_ok();
        here.retain(|_, value| all_written || verify(vec![value.clone()], device).is_ok());
        self.written.extend(here.clone());
        self.before = here;
        if !all_written {
            // The failure may be that of an earlier batch, which never came to a step.
            self.finite.clear();
            self.restore(module, device);
            earlier = self.written.clone();
        }
        self.mend(module, earlier);
    }

    /// Ends a step that has failed: takes its batches out of the statistics of `module`, and of its clones.
    pub fn undo(&mut self, module: &impl Module, device: &Device) {
        let before = std::mem::take(&mut self.before);
        self.undo_to(module, before, device);
    }

    /// The same, with the statistics as they were `before` the step. burn-safe-norm's layers know theirs.
    pub fn undo_to(&mut self, module: &impl Module, mut before: Values, device: &Device) {
        // The failure may have reached what was mended too.
        self.finite.clear();
        self.restore(module, device);
        let mut of_layers = take_back_batches(module);
        walk::visit(module, &mut |id, path: &str, _: DispatchTensor| {
            let value = of_layers
                .remove(path)
                .map(|it| ordered::to_device(it, device));
            before.extend(value.map(|it| (id, it.into_dispatch())));
        });
        before.retain(|_, value| verify(vec![value.clone()], device).is_ok());
        walk::replace(module.clone(), &before);
        self.written.extend(before);
    }

    /// Replaces the statistics of `module`, and of its clones, that a failed forward pass has lost.
    pub fn restore(&self, module: &impl Module, device: &Device) {
        if self.written.is_empty() {
            return;
        }
        let mut lost = Values::new();
        // `valid` takes in the updates that are still pending.
        let module_now = module.valid();
        walk::visit(&module_now, &mut |id, _: &str, value: DispatchTensor| {
            if let Some(written) = self.written.get(&id)
                && value.device() == written.device()
                && verify(vec![value], device).is_err()
            {
                lost.insert(id, written.clone());
            }
        });
        let restored = walk::replace(module.clone(), &lost);
        request(restored, Request::DropLostCounts);
    }

    /// Gives each channel that is not finite its last finite value. Clones share running states, so
    /// this changes `module`.
    fn mend(&mut self, module: &impl Module, earlier: Values) {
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
type Before = (Tensor<1>, f32);

/// Finds the statistics of each BatchNorm but burn-safe-norm's, which has the marker.
#[derive(Default)]
struct Finder {
    path: Path,
    field: Option<(String, f32)>,
    found: HashMap<String, Vec<(ParamId, Before)>>,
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
    before: HashMap<ParamId, Before>,
    /// Each state before the step's first batch.
    earlier: Values,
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
            let last = self.last.finite.remove(&id);
            let last = last.filter(|it| (it.dims(), it.dtype()) == (now.dims(), now.dtype()));
            let last = last.unwrap_or_else(|| now.full_like(start));
            let earlier = self.earlier.remove(&id).map(Tensor::<1>::from_dispatch);
            let values = earlier.into_iter().chain([before, now.clone()]);
            let here = |it: Tensor<1>| ordered::to_device(it, &now.device()).cast(now.dtype());
            let mended = values.fold(here(last), |older, it| finite_or(here(it), older));
            self.last.finite.insert(id, mended.clone());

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
