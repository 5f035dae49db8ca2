//! Gradients that know which scale made them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Param, ParamGroup, ParamId};
use burn::tensor::{DType, Device, Shape, Tensor};

use super::repair::is_statistic;
use crate::error::{Error, Result};
use crate::groups;
use crate::notice::warn_once;
use crate::ops::tensor::device_of;
use crate::ops::transfer::Packed;
use crate::ops::{self, Unscale, UnscaleIn};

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
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub id: ParamId,
    pub path: Arc<str>,
    /// The other places of a tied parameter.
    pub aliases: Vec<Arc<str>>,
    /// It should have a gradient, if the loss depends on it.
    pub trainable: bool,
    pub grad: Option<DispatchTensor>,
    /// Earlier values that the user replaced. They are still checked, since clipping by value, for
    /// one, makes an overflow look finite.
    pub replaced: Vec<DispatchTensor>,
    /// Of a running statistic, its value before the step's first batch.
    pub earlier: Option<DispatchTensor>,
}

impl Entry {
    pub fn new(id: ParamId, path: &str) -> Self {
        Self {
            id,
            path: path.into(),
            aliases: Vec::new(),
            trainable: false,
            grad: None,
            replaced: Vec::new(),
            earlier: None,
        }
    }

    /// For the same parameter, with no tensors.
    pub fn blank(&self) -> Self {
        Self {
            aliases: self.aliases.clone(),
            trainable: self.trainable,
            ..Self::new(self.id, &self.path)
        }
    }

    fn is_in(&self, group: &ParamGroup) -> bool {
        let paths: Vec<&str> = std::iter::once(&self.path)
            .chain(&self.aliases)
            .map(|path| &**path)
            .collect();
        groups::selects(group, self.id, &paths)
    }

    pub fn is_statistic(&self) -> bool {
        is_statistic(&self.path)
    }

    pub fn expect_shape(&self, grad: &DispatchTensor, shape: &Shape) -> Result<()> {
        if grad.shape() == *shape {
            return Ok(());
        }
        let (expected, found) = (shape.as_slice(), grad.shape());
        let found = found.as_slice();
        let problem = format!("has shape {expected:?}, but a gradient of shape {found:?}");
        Err(Error::parameter(&self.path, problem))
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
        let known: HashMap<_, _> = ids.map(|(at, entry)| (entry.id, at)).collect();
        let scale = other.scale_or_one(&ours);
        let (mut added, mut fresh) = (Vec::new(), Vec::new());
        for entry in other.entries {
            let at = known.get(&entry.id).copied().unwrap_or_else(|| {
                sum.entries.push(entry.blank());
                sum.entries.len() - 1
            });
            let target = &mut sum.entries[at];
            target.replaced.extend(entry.replaced);
            target.earlier = target.earlier.take().or(entry.earlier);
            match (entry.grad, &target.grad) {
                (Some(grad), Some(earlier)) => {
                    target.expect_shape(&grad, &earlier.shape())?;
                    added.push((at, grad));
                }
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
        let packed = Packed::new(vectors.map(Tensor::into_dispatch).chain(grads));

        let mut moved = packed.to_device(device)?.unpack().into_iter();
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
            .extract_if(.., |entry| entry.is_in(group))
            .collect();
        if entries.is_empty() && !self.entries.is_empty() {
            let places: Vec<_> = self.entries.iter().map(|it| (it.id, &*it.path)).collect();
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
        let inputs = UnscaleIn {
            grads,
            sums: sums.collect(),
            scale: scale.clone().into_dispatch(),
        };
        for (at, sum) in places.into_iter().zip(ops::run(Unscale, inputs)?.sums) {
            self.entries[at].grad = Some(sum);
        }
        Ok(())
    }

    pub(super) fn scale_or_one(&self, device: &Device) -> Tensor<1> {
        let one = || Tensor::ones([1], (device, DType::F32));
        self.scale.clone().unwrap_or_else(one)
    }

    /// Tells optimizers apart by the parameters that they are given. Saved in records, so it must
    /// never change.
    pub(super) fn optimizer_key(&self) -> u64 {
        let mix = |id: u64| (id ^ (id >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // Loading a record does not restore the ids of running states.
        let params = self.entries.iter().filter(|entry| !entry.is_statistic());
        let ids = params.map(|entry| mix(entry.id.val()));
        ids.fold(0, u64::wrapping_add)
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
        let grads = entries.filter_map(|entry| Some((entry.id, entry.grad?)));
        super::stock::ranked(grads.collect(), module)
    }

    /// The gradient of `param`, if it has one. On a step that overflows it is not finite.
    pub fn get<const D: usize>(&self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        let entry = self.0.entries.iter().find(|entry| entry.id == param.id)?;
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
        let entry = self.0.entries.iter_mut().find(|entry| entry.id == param.id);
        let Some((old, entry)) = entry.and_then(|entry| Some((entry.grad.clone()?, entry))) else {
            return Err(Error::parameter(
                &param.id.to_string(),
                "has no gradient to replace",
            ));
        };
        let grad = grad.inner().cast(DType::F32).into_dispatch();
        entry.expect_shape(&grad, &old.shape())?;
        if device_of(&grad) != device_of(&old) {
            return Err(Error::parameter(
                &entry.path,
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
