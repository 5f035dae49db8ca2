//! Gradients that know which scale made them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Param, ParamGroup};
use burn::tensor::{DType, Device, Tensor};

use super::buckets::Packed;
use super::ops::{Check, Unscale};
use super::plan::Plan;
use crate::device::extension::{self, Tensors};
use crate::device::tensor::device_of;
use crate::error::{Error, Result};
use crate::notice::warn_once;
use crate::params::{Parameter, Table, Values, groups};
use crate::scale::Part;

/// The gradients of one or more backward passes, with their losses and the scale that made them.
///
/// They cannot be read in this form, and so cannot be unscaled twice or by the wrong scale. The
/// default value holds nothing, and is where [`accumulate`](Self::accumulate) starts from.
#[derive(Clone, Debug, Default)]
#[must_use = "gradients do nothing until they are passed to `step`"]
pub struct ScaledGradients {
    /// Every float parameter of the module, with or without a gradient.
    pub(super) entries: Vec<Entry>,
    /// `None` once the gradients are unscaled, and so in f32.
    pub(super) scale: Option<Tensor<1>>,
    pub(super) losses: Vec<Tensor<1>>,
    /// What went wrong in `backward`, kept for the first call that can return an error.
    pub(super) fault: Option<Error>,
    /// The same in all the parts that `split_off` has made of one backward pass.
    pub(super) pass: Option<u64>,
    /// The loss gave gradients, if not to these parameters then to others that it was computed from.
    pub(crate) reached_any: bool,
    /// Kept until the step, which then finds it again.
    pub(super) table: Option<Arc<Table>>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub param: Arc<Parameter>,
    pub grad: Option<DispatchTensor>,
    /// Earlier values that the user replaced. They are still checked, since clipping by value, for
    /// one, makes an overflow look finite.
    pub replaced: Vec<DispatchTensor>,
    /// Of a running statistic, its value before the step's first batch.
    pub earlier: Option<DispatchTensor>,
}

impl Entry {
    pub fn new(param: &Arc<Parameter>) -> Self {
        Self {
            param: param.clone(),
            grad: None,
            replaced: Vec::new(),
            earlier: None,
        }
    }
}

impl ScaledGradients {
    pub(crate) fn failed(error: Error) -> Self {
        Self {
            fault: Some(error),
            ..Self::default()
        }
    }

    pub(super) fn check_fault(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn device(&self) -> Option<Device> {
        self.losses.first().map(Tensor::device)
    }

    /// Adds the gradients of another micro-batch, in f32, each unscaled by its own scale. One bad
    /// loss or gradient in any of them skips the whole step.
    ///
    /// ```
    /// # use burn::nn::LinearConfig;
    /// # use burn::tensor::Tensor;
    /// # use burn_amp::*;
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
    /// # let net = LinearConfig::new(2, 1).init(&device);
    /// # let mut model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
    /// # let mut optim = FusedSgdConfig::new().init();
    /// let mut grads = ScaledGradients::default();
    /// for x in Tensor::<2>::ones([8, 2], &device).chunk(4, 0) {
    ///     let loss = model.forward(model.cast(x)).mean() / 4.0;
    ///     grads.accumulate(model.backward(loss))?;
    /// }
    /// model.step(&mut optim, 0.1, grads)?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the two are on different devices, or disagree about the shape of a parameter.
    pub fn accumulate(&mut self, other: ScaledGradients) -> Result<()> {
        self.check_fault()?;
        other.check_fault()?;
        let (ours, theirs) = match (self.device(), other.device()) {
            (Some(ours), Some(theirs)) => (ours, theirs),
            (Some(_), None) => return Ok(()),
            (None, _) => {
                *self = other;
                return Ok(());
            }
        };
        if ours != theirs {
            let problem = format!("cannot add gradients on {theirs:?} to gradients on {ours:?}");
            return Err(Error::untrainable(problem));
        }

        let mut sum = self.clone().unscale()?.0;
        let ids = sum.entries.iter().enumerate();
        let known: HashMap<_, _> = ids.map(|(at, entry)| (entry.param.id, at)).collect();
        let scale = other.scale_or_one(&ours);
        let (mut added, mut fresh) = (Vec::new(), Vec::new());
        for entry in other.entries {
            let at = known.get(&entry.param.id).copied().unwrap_or_else(|| {
                sum.entries.push(Entry::new(&entry.param));
                sum.entries.len() - 1
            });
            let target = &mut sum.entries[at];
            target.replaced.extend(entry.replaced);
            target.earlier = target.earlier.take().or(entry.earlier);
            entry
                .grad
                .iter()
                .try_for_each(|it| target.param.expect_shape(&it.shape()))?;
            match (entry.grad, &target.grad) {
                (Some(grad), Some(_)) => added.push((at, grad)),
                (Some(grad), None) => fresh.push((at, grad)),
                (None, _) => {}
            }
        }
        sum.add_unscaled(added, &scale)?;
        sum.add_unscaled(fresh, &scale)?;
        sum.losses.extend(other.losses);
        sum.pass = sum.pass.or(other.pass);
        sum.reached_any |= other.reached_any;
        *self = sum;
        Ok(())
    }

    /// The same on another device. Gradients travel in the type that they have.
    pub(crate) fn moved_to(mut self, device: &Device) -> Result<Self> {
        if self.device().is_none_or(|ours| ours == *device) {
            return Ok(self);
        }
        let vectors = self.losses.iter().chain(&self.scale).cloned();
        let grads = self.entries.iter().filter_map(|entry| entry.grad.clone());
        let packed = Packed::new(vectors.map(Tensor::into_dispatch).chain(grads))?;

        let mut moved = packed.to_device(device)?.unpack()?.into_iter();
        for (vector, moved) in self
            .losses
            .iter_mut()
            .chain(&mut self.scale)
            .zip(&mut moved)
        {
            *vector = Tensor::from_dispatch(moved);
        }
        for (grad, moved) in self
            .entries
            .iter_mut()
            .flat_map(|it| &mut it.grad)
            .zip(moved)
        {
            *grad = moved;
        }
        Ok(self)
    }

    /// Moves the gradients of `group` into a value of their own, for another optimizer. Any path of a
    /// tied parameter selects it.
    ///
    /// Each part is skipped or applied by itself, and `max_grad_norm` clips its own norm. The scale moves
    /// once for them all, if they are stepped one after another.
    pub fn split_off(&mut self, group: &ParamGroup) -> ScaledGradients {
        static PASSES: AtomicU64 = AtomicU64::new(0);
        let entries: Vec<_> = self
            .entries
            .extract_if(.., |entry| {
                groups::selects(group, entry.param.id, &entry.param.paths)
            })
            .collect();
        if entries.is_empty() && !self.entries.is_empty() {
            let places: Vec<_> = self
                .entries
                .iter()
                .map(|it| (it.param.id, it.param.path()))
                .collect();
            groups::unmatched("split_off", group, &places)
                .into_iter()
                .for_each(warn_once);
        }
        ScaledGradients {
            entries,
            pass: Some(
                *self
                    .pass
                    .get_or_insert_with(|| PASSES.fetch_add(1, Ordering::Relaxed)),
            ),
            reached_any: self.reached_any,
            scale: self.scale.clone(),
            losses: self.losses.clone(),
            fault: self.fault.clone(),
            table: self.table.clone(),
        }
    }

    /// The true gradients in f32, to read or edit before the step. This does not wait for the device.
    ///
    /// # Errors
    ///
    /// If the backward pass was given a loss or a module that cannot be trained.
    pub fn unscale(mut self) -> Result<UnscaledGradients> {
        self.check_fault()?;
        if let Some(scale) = self.scale.take() {
            let entries = self.entries.iter_mut().enumerate();
            let grads = entries.filter_map(|(at, entry)| Some((at, entry.grad.take()?)));
            let grads = grads.collect();
            self.add_unscaled(grads, &scale)?;
        }
        Ok(UnscaledGradients(self))
    }

    /// The entries that `grads` point to either all have a gradient already, or none has.
    fn add_unscaled(
        &mut self,
        grads: Vec<(usize, DispatchTensor)>,
        scale: &Tensor<1>,
    ) -> Result<()> {
        if grads.is_empty() {
            return Ok(());
        }
        let (places, grads): (Vec<_>, Vec<_>) = grads.into_iter().unzip();
        let sums = places.iter().filter_map(|at| self.entries[*at].grad.take());
        let (op, scale) = (
            Unscale { grads: grads.len() },
            scale.clone().into_dispatch(),
        );
        let inputs = std::iter::once(scale).chain(grads).chain(sums).collect();
        for (at, sum) in places.into_iter().zip(extension::run(op, inputs)?) {
            self.entries[at].grad = Some(sum);
        }
        Ok(())
    }

    fn scale_or_one(&self, device: &Device) -> Tensor<1> {
        let one = || Tensor::ones([1], (device, DType::F32));
        self.scale.clone().unwrap_or_else(one)
    }

    /// Each gradient, with its parameter's path.
    #[cfg(feature = "serve")]
    pub(crate) fn into_named(self) -> Result<impl Iterator<Item = (String, DispatchTensor)>> {
        self.check_fault()?;
        Ok(self
            .entries
            .into_iter()
            .filter_map(|it| Some((it.param.path().to_owned(), it.grad?))))
    }

    pub(super) fn params(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        self.entries.iter().map(|entry| &entry.param)
    }

    /// The parameters that have a gradient.
    pub(super) fn reached(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        self.entries
            .iter()
            .filter(|entry| entry.grad.is_some())
            .map(|entry| &entry.param)
    }

    /// Optimizers are told apart by the parameters that they are given. That key is saved in records, so it must
    /// never change.
    pub(super) fn part(&self) -> Part {
        let mix = |id: u64| (id ^ (id >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // Loading a record does not restore the ids of running states.
        let ids = self
            .params()
            .filter(|it| !it.is_statistic)
            .map(|it| mix(it.id.val()));
        Part {
            optimizer: ids.fold(0, u64::wrapping_add),
            pass: self.pass,
        }
    }

    pub(super) fn take_statistics(&mut self) -> Values {
        let earlier = |entry: &mut Entry| Some((entry.param.id, entry.earlier.take()?));
        self.entries.iter_mut().filter_map(earlier).collect()
    }

    /// The inputs of a [`Check`], and the parameter of each gradient among them. Those that count come
    /// first, then those that were replaced.
    pub(super) fn take_inputs(
        &mut self,
        plan: &Plan,
        records: [DispatchTensor; 2],
        device: &Device,
    ) -> Result<(Tensors, Arc<[Arc<Parameter>]>)> {
        if let Some(other) = self.device().filter(|it| it != device) {
            let problem = format!("is on {other:?}, but the loss scaler is on {device:?}");
            return Err(Error::parameter(plan.params[0].path(), problem));
        }
        let losses = match self.losses.len() {
            1 => self.losses.remove(0),
            _ => Tensor::cat(std::mem::take(&mut self.losses), 0),
        };
        // An update adds the weights, and a few more.
        let mut inputs = Vec::with_capacity(4 * Check::FIXED_INPUTS + 2 * plan.params.len());
        inputs.extend([self.scale_or_one(device), losses].map(Tensor::into_dispatch));
        inputs.extend(records);
        inputs.extend(
            self.entries
                .iter_mut()
                .filter_map(|entry| entry.grad.take()),
        );
        let mut replaced = Vec::new();
        for entry in &mut self.entries {
            replaced.extend(entry.replaced.iter().map(|_| entry.param.clone()));
            inputs.append(&mut entry.replaced);
        }
        Ok(match replaced.is_empty() {
            true => (inputs, plan.params.clone()),
            false => (
                inputs,
                plan.params.iter().cloned().chain(replaced).collect(),
            ),
        })
    }
}

/// Gradients in f32 at their true size, before any clipping. `step` takes them as well.
#[derive(Clone, Debug)]
#[must_use = "gradients do nothing until they are passed to `step`"]
pub struct UnscaledGradients(ScaledGradients);

impl UnscaledGradients {
    #[cfg(feature = "train")]
    pub(crate) fn into_params(
        self,
        module: &impl burn::module::Module,
    ) -> burn::optim::GradientsParams {
        let entries = self.0.entries.into_iter();
        let grads = entries.filter_map(|entry| Some((entry.param.id, entry.grad?)));
        super::stock::ranked(grads.collect(), module)
    }

    /// The gradient of `param`, if it has one. On a step that overflows it is not finite.
    pub fn get<const D: usize>(&self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        let entry = self
            .0
            .entries
            .iter()
            .find(|entry| entry.param.id == param.id)?;
        let grad = entry.grad.clone().filter(|grad| grad.rank() == D)?;
        Some(Tensor::from_dispatch(grad))
    }

    /// Replaces the gradient of `param`. The step is skipped if either the old or the new one is not
    /// finite.
    ///
    /// # Errors
    ///
    /// If `param` has no gradient here, or `grad` has another shape or device.
    pub fn replace<const D: usize>(
        &mut self,
        param: &Param<Tensor<D>>,
        grad: Tensor<D>,
    ) -> Result<()> {
        let entry = self
            .0
            .entries
            .iter_mut()
            .find(|entry| entry.param.id == param.id);
        let Some((old, entry)) = entry.and_then(|entry| Some((entry.grad.clone()?, entry))) else {
            return Err(Error::parameter(
                &param.id.to_string(),
                "has no gradient to replace",
            ));
        };
        let grad = grad.inner().cast(DType::F32).into_dispatch();
        entry.param.expect_shape(&grad.shape())?;
        if device_of(&grad) != device_of(&old) {
            return Err(Error::parameter(
                entry.param.path(),
                "was given a gradient on another device",
            ));
        }
        entry.replaced.push(old);
        entry.grad = Some(grad);
        Ok(())
    }
}

impl From<UnscaledGradients> for ScaledGradients {
    fn from(unscaled: UnscaledGradients) -> Self {
        unscaled.0
    }
}
