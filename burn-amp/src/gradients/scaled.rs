//! Gradients that know which scale made them, and over how many samples.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::ParamGroup;
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension;

use crate::error::{Error, Result};
use crate::ops::Unscale;
use crate::params::{Parameter, Table, Values, groups};
use crate::scale::{Portion, Scaler};

/// The gradients of one or more backward passes, with their losses and the scale that made them. Every driver gives and takes
/// this one type.
///
/// They cannot be read in this form, and so cannot be unscaled twice or by the wrong scale. The default value holds nothing. It is where
/// [`accumulate`](Self::accumulate) starts from, and what a rank without data passes to `step`.
#[derive(Clone, Debug, Default)]
#[must_use = "gradients do nothing until they are passed to `step`"]
pub struct ScaledGradients {
    /// Every float parameter of the module, with or without a gradient.
    pub(crate) entries: Vec<Entry>,
    /// `None` once the gradients are unscaled, and so in f32.
    pub(crate) scale: Option<Tensor<1>>,
    /// Without a count, the step takes the gradients as they are.
    pub(crate) count: Option<Count>,
    pub(crate) losses: Vec<Loss>,
    /// What went wrong in `backward`, kept for the first call that can return an error.
    pub(crate) fault: Option<Error>,
    /// The same in all the parts that `split_off` has made of one backward pass.
    pub(crate) pass: Option<u64>,
    /// The step clips their norm, so a part that is split off needs the others too.
    pub(crate) are_clipped: bool,
    /// The loss gave gradients, if not to these parameters then to others that it was computed from.
    pub(crate) reached_any: bool,
    /// The module's table is kept alive until the step, which then finds it again.
    pub(crate) table: Option<Arc<Table>>,
    /// The processes that have the rest of the batch.
    pub(crate) ranks: Option<Arc<dyn OtherRanks>>,
}

/// Gradients, each with the index of its entry.
type Placed = Vec<(usize, DispatchTensor)>;

const ONE_COUNT: &str = "only one of these gradients has a count, so there is no way to weigh them. Call `with_count` on each";

/// The samples behind some gradients.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub samples: usize,
    /// The gradients are the sum over their samples, divided by this. Replicas that run a backward pass together all use one
    /// divisor, since a shared norm mixes their gradients.
    pub divisor: usize,
    /// The sum of the divisors of all its backward passes. Divided by this, the sum fits half precision if each pass did.
    pub safe_divisor: usize,
}

impl Count {
    /// A divisor of zero says that the gradients count for nothing.
    pub fn new(samples: usize, divisor: usize) -> Self {
        Self {
            samples,
            divisor,
            safe_divisor: divisor,
        }
    }
}

/// The loss of one backward pass, before scaling. Several elements count as their sum.
#[derive(Clone, Debug)]
pub struct Loss {
    pub value: Tensor<1>,
    /// Zero if it has no count.
    pub samples: usize,
}

/// The share of `losses` in the mean over so many `samples`. Without counts it is their sum.
pub fn mean_loss(losses: &[Loss], samples: usize) -> Option<Tensor<1>> {
    let share = |loss: &Loss| match loss.value.dims() {
        [1] if loss.samples == samples => loss.value.clone(),
        _ if loss.samples == samples => loss.value.clone().sum(),
        _ => loss.value.clone().sum() * (loss.samples as f64 / samples as f64),
    };
    losses.iter().map(share).reduce(Tensor::add)
}

pub trait OtherRanks: Debug + Send + Sync {
    /// Makes this rank's unscaled mean that of all ranks. `own` is how it has fared so far.
    fn average(&self, grads: &mut ScaledGradients, own: Result<()>) -> Result<()>;
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub param: Arc<Parameter>,
    pub grad: Option<DispatchTensor>,
    /// Earlier values that the user replaced. They are still checked, since clipping by value, for
    /// one, makes an overflow look finite.
    pub replaced: Vec<DispatchTensor>,
    /// Of a running statistic, its value before the step's first batch.
    pub earlier: Option<DispatchTensor>,
    /// `split_off` has given it to another optimizer. Its gradient is here only to count in the norm.
    pub is_foreign: bool,
}

impl Entry {
    pub fn new(param: &Arc<Parameter>) -> Self {
        Self {
            param: param.clone(),
            grad: None,
            replaced: Vec::new(),
            earlier: None,
            is_foreign: false,
        }
    }

    /// What the other part of a split has in its place.
    fn as_foreign(&self) -> Self {
        Self {
            grad: self.grad.clone(),
            is_foreign: true,
            ..Self::new(&self.param)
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

    pub(crate) fn check_fault(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn device(&self) -> Option<Device> {
        self.losses.first().map(|loss| loss.value.device())
    }

    pub(crate) fn samples(&self) -> usize {
        self.count.map_or(0, |count| count.samples)
    }

    /// How many times larger they are than the mean over their samples.
    pub(crate) fn excess(&self) -> f64 {
        self.count
            .map_or(1.0, |it| it.samples as f64 / it.divisor as f64)
    }

    /// Says that the loss was the mean over `count` samples or tokens. After [`accumulate`](Self::accumulate), the step then takes
    /// the mean over all of them, however unequal the micro-batches are. With a count of 0 the loss is ignored.
    ///
    /// [`Distributed`](crate::Distributed) and [`DataParallel`](crate::DataParallel) take the count in their `backward`.
    pub fn with_count(mut self, count: usize) -> Self {
        if self.count.is_some() {
            return Self::failed(Error::Count("these gradients have a count already".into()));
        }
        if count == 0 || self.losses.is_empty() {
            return self.fault.map_or_else(Self::default, Self::failed);
        }
        self.losses.iter_mut().for_each(|loss| loss.samples = count);
        self.count = Some(Count::new(count, count));
        self
    }

    /// Adds the gradients of another micro-batch, in f32, each unscaled by its own scale. One bad
    /// loss or gradient in any of them skips the whole step.
    ///
    #[doc = crate::example::start!()]
    /// let mut grads = ScaledGradients::default();
    /// for x in Tensor::<2>::ones([8, 2], &device).split(3, 0) {
    ///     let [rows, _] = x.dims();
    ///     let loss = model.forward(model.cast(x)).mean();
    ///     grads.accumulate(model.backward(loss).with_count(rows))?;
    /// }
    /// model.step(&mut optim, 0.1, grads)?;
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the two are on different devices, disagree about the shape of a parameter, or only one has a count.
    pub fn accumulate(&mut self, mut other: ScaledGradients) -> Result<()> {
        self.check_fault().and(other.check_fault())?;
        let Some(device) = other.device() else {
            return Ok(());
        };
        let Some(ours) = self.device() else {
            *self = other;
            return Ok(());
        };
        if ours != device {
            let problem = format!("cannot add gradients on {device:?} to gradients on {ours:?}");
            return Err(Error::Mismatch(problem));
        }
        let ratio = match (self.count, other.count) {
            (Some(ours), Some(theirs)) => ours.divisor as f64 / theirs.divisor as f64,
            (None, None) => 1.0,
            _ => return Err(Error::Count(ONE_COUNT.into())),
        };
        let mut sum = self.clone();
        sum.divide(1.0)?;
        let scale = other.scale_times(ratio, &device);
        let grads = sum.take_in(&mut other)?.into_iter();
        let (added, fresh) = grads.partition(|(at, _)| sum.entries[*at].grad.is_some());
        sum.add_unscaled(added, &scale)?;
        sum.add_unscaled(fresh, &scale)?;
        sum.losses.extend(other.losses);
        *self = sum;
        Ok(())
    }

    /// Takes over all of `other` but its losses and its gradients. Returns those.
    pub(super) fn take_in(&mut self, other: &mut Self) -> Result<Placed> {
        let known: HashMap<_, _> = self.entries.iter().map(|it| it.param.id).zip(0..).collect();
        let mut grads = Vec::new();
        for entry in other.entries.drain(..) {
            let at = known.get(&entry.param.id).copied().unwrap_or_else(|| {
                self.entries.push(Entry::new(&entry.param).as_foreign());
                self.entries.len() - 1
            });
            let target = &mut self.entries[at];
            // Parts that are joined again would otherwise have each gradient twice.
            match (target.is_foreign, entry.is_foreign) {
                (true, false) => *target = Entry::new(&entry.param),
                (false, true) => continue,
                _ => {}
            }
            target.replaced.extend(entry.replaced);
            target.earlier = target.earlier.take().or(entry.earlier);
            if let Some(grad) = entry.grad {
                target.param.expect_shape(&grad.shape())?;
                grads.push((at, grad));
            }
        }
        if let Some((ours, theirs)) = self.count.as_mut().zip(other.count) {
            ours.samples += theirs.samples;
            ours.safe_divisor += theirs.safe_divisor;
        }
        self.count = self.count.or(other.count);
        self.pass = self.pass.or(other.pass);
        self.table = self.table.take().or(other.table.take());
        self.ranks = self.ranks.take().or(other.ranks.take());
        self.are_clipped |= other.are_clipped;
        self.reached_any |= other.reached_any;
        Ok(grads)
    }

    /// Moves the gradients of `group` into a value of their own, for another optimizer. Any path of a
    /// tied parameter selects it.
    ///
    /// Each part is skipped or applied by itself. `max_grad_norm` clips the norm of all parts together, as it would without
    /// the split. The scale moves once for them all, if they are stepped one after another.
    pub fn split_off(&mut self, group: &ParamGroup) -> ScaledGradients {
        static PASSES: AtomicU64 = AtomicU64::new(0);
        let selected =
            |it: &mut Entry| !it.is_foreign && groups::selects(group, it.param.id, &it.param.paths);
        let mut entries: Vec<_> = self.entries.extract_if(.., selected).collect();
        if entries.is_empty() && !self.entries.is_empty() {
            let places: Vec<_> = self.params().map(|it| (it.id, it.path())).collect();
            let warning = groups::unmatched("split_off", group, &places);
            for (table, warning) in self.table.iter().zip(warning) {
                table.warnings.once(warning);
            }
        }
        if self.are_clipped {
            let taken: Vec<_> = entries.iter().map(Entry::as_foreign).collect();
            entries.extend(self.entries.iter().map(Entry::as_foreign));
            self.entries.extend(taken);
        }
        self.pass
            .get_or_insert_with(|| PASSES.fetch_add(1, Ordering::Relaxed));
        Self {
            entries,
            ..self.clone()
        }
    }

    /// Divides the gradients by their scale and by `factor`, in f32.
    pub(crate) fn divide(&mut self, factor: f64) -> Result<()> {
        let changes = self.scale.is_some() || factor != 1.0;
        let Some(device) = self.device().filter(|_| changes) else {
            return Ok(());
        };
        let scale = self.scale_times(factor, &device);
        self.scale = None;
        let entries = self.entries.iter_mut().enumerate();
        let grads = entries.filter_map(|(at, entry)| Some((at, entry.grad.take()?)));
        let grads = grads.collect();
        self.add_unscaled(grads, &scale)
    }

    /// The entries that `grads` point to either all have a gradient already, or none has.
    fn add_unscaled(&mut self, grads: Placed, scale: &Tensor<1>) -> Result<()> {
        if grads.is_empty() {
            return Ok(());
        }
        let (places, grads): (Vec<_>, Vec<_>) = grads.into_iter().unzip();
        let sums = places.iter().filter_map(|at| self.entries[*at].grad.take());
        let op = Unscale { grads: grads.len() };
        let scale = scale.clone().into_dispatch();
        let inputs = std::iter::once(scale).chain(grads).chain(sums).collect();
        for (at, sum) in places.into_iter().zip(extension::run(op, inputs)?) {
            self.entries[at].grad = Some(sum);
        }
        Ok(())
    }

    pub(crate) fn scale_times(&self, factor: f64, device: &Device) -> Tensor<1> {
        match self.scale.clone() {
            Some(scale) if factor == 1.0 => scale,
            Some(scale) => scale * factor,
            None => Tensor::full([1], factor, (device, DType::F32)),
        }
    }

    /// The entries that their step is to update.
    pub(crate) fn own(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.is_foreign)
    }

    pub(crate) fn params(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        self.own().map(|entry| &entry.param)
    }

    /// Leaves only the [`own`](Self::own) entries, and returns the others' gradients.
    pub(crate) fn take_foreign(&mut self) -> Vec<DispatchTensor> {
        let foreign = self.entries.extract_if(.., |entry| entry.is_foreign);
        foreign.filter_map(|entry| entry.grad).collect()
    }

    /// Tells them which scaler's step they are for.
    pub(crate) fn meant_for(mut self, scaler: &Scaler) -> Self {
        self.are_clipped = scaler.clips();
        self
    }

    /// The parameters that have a gradient.
    pub(crate) fn reached(&self) -> impl Iterator<Item = &Arc<Parameter>> {
        let reached = self.own().filter(|entry| entry.grad.is_some());
        reached.map(|entry| &entry.param)
    }

    /// Optimizers are told apart by the parameters that they are given. That key is saved in records, so it must
    /// never change.
    pub(crate) fn portion(&self) -> Portion {
        let mix = |id: u64| (id ^ (id >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // Loading a record does not restore the ids of running states.
        let weights = self.params().filter(|it| !it.is_statistic);
        let ids = weights.map(|it| mix(it.id.val()));
        Portion {
            optimizer: ids.fold(0, u64::wrapping_add),
            pass: self.pass,
        }
    }

    /// Takes each gradient out, to the index that its parameter has in `table`.
    pub(crate) fn take_by_index(&mut self, table: &Table) -> Vec<Option<DispatchTensor>> {
        let mut tensors = vec![None; table.params.len()];
        for entry in &mut self.entries {
            if let Some(at) = table.index_of(entry.param.id) {
                tensors[at] = entry.grad.take();
            }
        }
        tensors
    }

    pub(crate) fn take_statistics(&mut self) -> Values {
        let earlier = |entry: &mut Entry| Some((entry.param.id, entry.earlier.take()?));
        self.entries.iter_mut().filter_map(earlier).collect()
    }
}
