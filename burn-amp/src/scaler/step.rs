//! One optimizer step: matching gradients to weights, and what an optimizer has to do with them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::watch::Step;
use super::{Journal, LossScaler, ScaledGradients, Warning};
use crate::error::{Error, Result};
use crate::ops::tensor::{device_of, unshared};
use crate::ops::{self, Check, Evidence, Readback, Verdict};
use crate::rule::{FINITE_BITS, SQUARABLE_BITS, State};
use crate::settings::checked;
use crate::walk;

/// An optimizer that a [`LossScaler`] can drive: any of Burn's, as a `ModuleOptimizer`, or a
/// [`FusedOptimizer`](crate::FusedOptimizer). It cannot be implemented outside this crate; implement
/// Burn's `Optimizer` instead.
pub trait AmpOptimizer: Updater {}

impl<O: Updater> AmpOptimizer for O {}

pub trait Updater {
    /// Whether it may square a gradient that it has not clipped.
    fn squares(&self) -> bool;

    /// Judges the step, and updates the weights unless it is skipped. `module` is the one that the
    /// job was drawn from.
    fn update<M: Module>(&mut self, job: Job<'_>, module: &M) -> Result<Done>;
}

/// Values of parameters, without autodiff.
pub type Values = HashMap<ParamId, DispatchTensor>;

/// A step that has passed every check on the host.
pub struct Job<'a> {
    pub(crate) check: Check,
    pub(crate) evidence: Evidence<DispatchTensor>,
    /// One for each counted gradient.
    pub(crate) params: Vec<Trained>,
    pub(crate) rates: &'a ModuleLearningRate,
    pub(crate) device: &'a Device,
    pub(crate) journal: &'a Journal,
}

pub struct Trained {
    pub id: ParamId,
    /// One for each of its places.
    pub paths: Vec<String>,
    /// In f32.
    pub weight: DispatchTensor,
    /// The type of its working copy, if it has one.
    pub half: Option<DType>,
    pub lr: f32,
}

pub struct Done {
    pub(crate) record: Readback,
    /// See [`Step::decided`].
    pub(crate) decided: Option<State>,
    pub(crate) scale: DispatchTensor,
    /// New f32 weights. Empty if the step is known to be skipped.
    pub(crate) weights: Values,
    /// New working copies, for the weights that have one.
    pub(crate) halves: Values,
}

impl Done {
    pub(crate) fn new(verdict: Verdict<DispatchTensor>) -> Self {
        Self {
            record: Readback::new(verdict.record),
            decided: None,
            scale: verdict.scale,
            weights: Values::new(),
            halves: Values::new(),
        }
    }

    /// There is a half for each of `params` that has the type of one.
    pub(crate) fn with(
        mut self,
        params: &[(ParamId, Option<DType>)],
        weights: Vec<DispatchTensor>,
        halves: Vec<DispatchTensor>,
    ) -> Self {
        let narrowed = params.iter().filter(|(_, half)| half.is_some());
        self.halves.extend(narrowed.map(|(id, _)| *id).zip(halves));
        self.weights
            .extend(params.iter().map(|(id, _)| *id).zip(weights));
        self
    }
}

impl LossScaler {
    /// Steps `module`, whose parameters in `masters` are half-precision copies of those.
    pub(crate) fn step_with_masters<M: Module>(
        &mut self,
        optim: &mut impl AmpOptimizer,
        rates: &ModuleLearningRate,
        (module, masters): (&mut M, &mut Values),
        mut grads: ScaledGradients,
    ) -> Result<()> {
        self.statistics.verify(module, &mut grads, &self.device)?;
        self.statistics.repair(module, &grads.entries);
        self.poll()?;
        grads.check_fault()?;
        if grads.entries.iter().all(|entry| entry.grad.is_none()) {
            self.trail.no_gradients = true;
            self.trail.health.note_gradients(&grads);
            self.note(self.trail.start.state()?);
            return self.trail.health.check(self.settings.patience);
        }

        let params = self.match_weights(&grads, module, masters, rates)?;
        let key = grads.optimizer_key();
        let ids: Vec<_> = params.iter().map(|param| param.id).collect();
        self.trail.health.note_gradients(&grads);
        // Gradients that come to the same optimizer again are a clone, and count as a new pass.
        let same_pass =
            |(pass, keys): &&(u64, Vec<u64>)| grads.pass == Some(*pass) && !keys.contains(&key);
        let earlier_parts = self
            .trail
            .pass
            .as_ref()
            .filter(same_pass)
            .map_or(&[][..], |it| &it.1);
        let pass = grads
            .pass
            .map(|pass| (pass, [earlier_parts, &[key]].concat()));
        let clipped = (1..=SQUARABLE_BITS).contains(&self.settings.max_grad_norm.to_bits());
        let (evidence, paths) = self.evidence(grads, key);
        let job = Job {
            check: Check {
                settings: self.settings,
                counted: params.len(),
                grad_limit: if optim.squares() && !clipped {
                    SQUARABLE_BITS
                } else {
                    FINITE_BITS
                },
                same_pass: !earlier_parts.is_empty(),
            },
            evidence,
            params,
            rates,
            device: &self.device,
            journal: &self.journal,
        };
        let done = optim.update(job, module)?;

        let (mut working, mut old) = (done.halves, Vec::new());
        for (id, weight) in done.weights {
            match masters.get_mut(&id) {
                Some(master) => old.push(std::mem::replace(master, weight)),
                None => drop(working.insert(id, weight)),
            }
        }
        if let Some(before) = self.trail.optimizers.get(&key).filter(|it| it.ids != ids) {
            let mut idle: HashSet<_> = before.ids.iter().copied().collect();
            ids.iter().for_each(|id| _ = idle.remove(id));
            set_apart(idle, module, masters, &mut working);
        }
        if !working.is_empty() {
            *module = walk::exchange(module.clone(), &working, &mut old);
        }
        // A parameter that sat this step out may have been moved to another device.
        old.retain(|tensor| tensor.device() == *self.device.as_dispatch());
        ops::release(old);

        let (words, decided) = (done.record, done.decided);
        let step = Arc::new(Step {
            words,
            paths,
            ids,
            decided,
        });
        self.trail.scale = Tensor::from_dispatch(done.scale);
        (self.trail.no_gradients, self.trail.pass) = (false, pass);
        self.trail.optimizers.insert(key, step.clone());
        self.trail.watch.push(step.clone());
        self.trail.latest = step;
        if !ops::can_launch(&ops::Unscale, &self.device) {
            // The portable version has waited for the device already.
            self.trail.latest.state()?;
        }
        self.poll()
    }

    /// The kernels do no bounds checks, so they rely on the checks here.
    fn match_weights(
        &self,
        grads: &ScaledGradients,
        module: &impl Module,
        masters: &Values,
        rates: &ModuleLearningRate,
    ) -> Result<Vec<Trained>> {
        let mut places = FirstPlaces {
            found: HashMap::with_capacity(grads.entries.len()),
            half_frozen: None,
        };
        walk::visit(module, &mut places);
        if let Some(path) = places.half_frozen {
            return Err(Error::parameter(&path, walk::HALF_FROZEN));
        }

        let entries = grads.entries.iter();
        let with_grad = entries.filter_map(|entry| Some((entry, entry.grad.as_ref()?)));
        let trained = with_grad.map(|(entry, grad)| {
            let refuse = |problem: String| Err(Error::parameter(&entry.path, problem));
            let Some((paths, value, _)) = places.found.remove(&entry.id) else {
                return refuse(
                    "has a gradient but is not in the module given to `step`. Pass the module that \
                     `backward` was given, or use `split_off`"
                        .into(),
                );
            };
            let (weight, half) = match masters.get(&entry.id) {
                Some(master) => (master.clone(), Some(value.dtype())),
                None => (value, None),
            };
            entry.expect_shape(grad, &weight.shape())?;
            if weight.dtype() != DType::F32 {
                return refuse(format!(
                    "is {}, but updates need f32 weights. Wrap the module in `MixedPrecision`",
                    weight.dtype().name()
                ));
            }
            let mut devices = [device_of(&weight), device_of(grad)].into_iter();
            if let Some(other) = devices.find(|device| *device != self.device) {
                let ours = &self.device;
                return refuse(format!(
                    "is on {other:?}, but the loss scaler is on {ours:?}"
                ));
            }
            let rate = |path: &String| rates.lr_from_param(entry.id, Some(path)) as f32;
            let lr = rate(&paths[0]);
            if let Some(other) = paths[1..].iter().find(|it| rate(it).to_bits() != lr.to_bits()) {
                let message = format!(
                    "`{0}` and `{other}` are tied, and their groups have different learning rates. That of `{0}` counts",
                    paths[0]
                );
                self.raise(Warning::UnmatchedGroup, message);
            }
            let valid = |lr: f32| lr.is_finite() && lr >= 0.0;
            Ok(Trained {
                id: entry.id,
                lr: checked("learning rate", lr, "finite and not negative", valid)?,
                paths,
                weight,
                half,
            })
        });
        trained.collect()
    }

    /// The gradients that count come first, then those that were replaced.
    fn evidence(
        &self,
        mut grads: ScaledGradients,
        key: u64,
    ) -> (Evidence<DispatchTensor>, Vec<Arc<str>>) {
        let scale = grads.scale_or_one(&self.device);
        let mut tensors = Vec::with_capacity(grads.entries.len());
        for entry in &mut grads.entries {
            tensors.extend(entry.grad.take().map(|grad| (grad, entry.path.clone())));
        }
        for entry in grads.entries {
            tensors.extend(
                entry
                    .replaced
                    .into_iter()
                    .map(|old| (old, entry.path.clone())),
            );
        }
        let (tensors, paths) = tensors.into_iter().unzip();
        let losses = match grads.losses.len() {
            1 => grads.losses.remove(0),
            _ => Tensor::cat(grads.losses, 0),
        };
        let own = self.trail.optimizers.get(&key).unwrap_or(&self.trail.start);
        let evidence = Evidence {
            grads: tensors,
            scale: scale.into_dispatch(),
            losses: losses.into_dispatch(),
            shared: self.trail.latest.words.tensor(),
            own: own.words.tensor(),
        };
        (evidence, paths)
    }
}

struct FirstPlaces {
    /// Each id's paths and value, and whether it is trained.
    found: HashMap<ParamId, (Vec<String>, DispatchTensor, bool)>,
    half_frozen: Option<String>,
}

impl walk::EachParam for FirstPlaces {
    fn param<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let value = param.base();
        let trained = value.is_tracked();
        let first = || (Vec::new(), value.inner().into_dispatch(), trained);
        let (paths, _, first_is_trained) = self.found.entry(param.id).or_insert_with(first);
        paths.push(path.to_owned());
        if *first_is_trained != trained {
            self.half_frozen.get_or_insert_with(|| path.to_owned());
        }
    }
}

/// The weights that one launch writes share a buffer. A parameter that stops getting gradients would
/// keep all of that buffer alive, so it moves to memory of its own.
fn set_apart(
    mut idle: HashSet<ParamId>,
    module: &impl Module,
    masters: &mut Values,
    working: &mut Values,
) {
    walk::visit(module, &mut |id, _: &str, value: DispatchTensor| {
        if idle.remove(&id) && value.dtype().is_float() {
            working.insert(id, unshared(value));
            masters
                .entry(id)
                .and_modify(|master| *master = unshared(master.clone()));
        }
    });
}
