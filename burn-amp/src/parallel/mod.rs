//! One model trained on several devices, each with a part of the batch.

mod replica;
mod threads;

use std::collections::HashSet;
use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use burn::backend::{StreamId, TensorMetadata};
use burn::module::{Module, ParamId};
use burn::tensor::Device;
use burn_amp_core::extension::Tensors;
use serde::de::DeserializeOwned;

pub use replica::Replica;

use crate::buckets::{Collective, Copies, among_devices, changed};
use crate::checkpoint::{self, CheckpointPart, Kind, Marks, Part, Problem, Role};
use crate::device::tensor::{reshaped, unflatten};
use crate::device::transfer::transfer;
use crate::device::{autocast, check_precision};
use crate::distributed::Distributed;
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::optim::any::AmpOptimizer;
use crate::params::{Values, walk};
use crate::precision::{Change, MixedPrecision, forward_module};
use crate::scale::AmpLearningRate;
use crate::settings::{Listed, checked};
use crate::world::World;
use replica::WorkingCopy;
use threads::{Failure, Manner};

/// Trains a model on several devices of this process. The model is a [`MixedPrecision`], or a [`Distributed`] one if other
/// processes take part too. It dereferences to the model, and is a Burn module as that is.
///
/// The model's own device is the first replica. It holds the masters, the optimizer's state and the
/// scaler, and makes every decision, so one overflow or bad loss anywhere skips the step everywhere.
/// After each step the others get its weights and running statistics.
///
/// Among CUDA GPUs, gradients and weights travel through NCCL. If that cannot be used, `new` says why.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::Tensor;
/// use burn_amp::{BackendChoice, DataParallel, DeviceSet, FusedSgdConfig, MixedPrecisionConfig, Precision};
///
/// let devices = DeviceSet::find(BackendChoice::Auto)?.share_first(2)?;
/// let net = LinearConfig::new(2, 1).init(&devices[0].clone().autodiff());
/// let model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
/// let mut model = DataParallel::new(model, &devices)?;
/// let mut optim = FusedSgdConfig::new().init();
///
/// // Three samples on the first device, and one on the second.
/// let (grads, _) = model.backward(4, |replica| {
///     let samples = [3, 1][replica.rank()];
///     let x = Tensor::<2>::ones([samples, 2], replica.device());
///     let loss = replica.forward(replica.cast(x)).square().mean();
///     replica.backward(loss, samples)?;
///     Ok(())
/// })?;
/// model.step(&mut optim, 0.1, grads)?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct DataParallel<M> {
    pub(crate) model: Distributed<M>,
    /// Without autodiff.
    pub(crate) devices: Vec<Device>,
    /// A replica on a device that an earlier one has too gets a stream of its own. In one stream, the products of each would end
    /// the other's segments at random, and round its temporaries.
    streams: Vec<Option<StreamId>>,
    collective: Arc<dyn Collective>,
    /// `None` after a mapper, until they are needed.
    copies: Option<Copied<M>>,
}

/// The model on the other devices.
#[derive(Clone)]
struct Copied<M> {
    copies: Vec<WorkingCopy<M>>,
    /// The model's device, with its kind of autodiff.
    home: Device,
    /// What a step can change.
    changing: HashSet<ParamId>,
    /// The running states among those. There are none without copies.
    states: Vec<ParamId>,
    /// The module has a layer that draws random numbers, and taking turns has not failed.
    is_random: Arc<AtomicBool>,
    /// They have the model's weights and scale.
    is_current: bool,
}

impl<M: Module> DataParallel<M> {
    /// Copies `model`, which is on the first of `devices`, to the others.
    ///
    /// # Errors
    ///
    /// If the model is elsewhere, or a device lacks the precision, differs from the first in
    /// autocast, or has failed. To keep the model then, pass a clone, which copies no data.
    pub fn new(model: impl Into<Distributed<M>>, devices: &[Device]) -> Result<Self> {
        let mut new = Self::uncopied(model.into(), devices);
        new.refresh()?;
        Ok(new)
    }

    pub(crate) fn uncopied(model: Distributed<M>, devices: &[Device]) -> Self {
        let devices = Vec::from_iter(devices.iter().cloned().map(Device::without_autodiff));
        let is_repeated = |at: usize| devices[..at].contains(&devices[at]);
        let stream = |at: usize| is_repeated(at).then(StreamId::allocate);
        Self {
            streams: (0..devices.len()).map(stream).collect(),
            collective: among_devices(devices.clone()),
            model,
            devices,
            copies: None,
        }
    }

    /// Runs `work` for every replica at once, each on a thread of its own, and returns their combined
    /// gradients and what `work` returned for each.
    ///
    /// `samples` is the number that this process has in the step, over all replicas and micro-batches. Each passes its
    /// own number to [`Replica::backward`], and the result is the gradient of the mean loss over all
    /// of them, summed in f32. A replica with no samples need not call it.
    ///
    /// # Errors
    ///
    /// [`Error::Replica`] if `work` fails or panics anywhere, and other errors if a device fails or
    /// the numbers of samples do not add up. The weights are then unchanged.
    pub fn backward<T: Send>(
        &mut self,
        samples: usize,
        work: impl Fn(&mut Replica<M>) -> Result<T, Failure> + Sync,
    ) -> Result<(ScaledGradients, Vec<T>)> {
        self.refresh()?;
        let divisor = self.model.divisor(samples)?;
        self.backward_on_threads(samples, Some(divisor), work)
    }

    pub(crate) fn backward_on_threads<T: Send>(
        &mut self,
        samples: usize,
        divisor: Option<usize>,
        work: impl Fn(&mut Replica<M>) -> Result<T, Failure> + Sync,
    ) -> Result<(ScaledGradients, Vec<T>)> {
        let (streams, syncs_norms) = (self.streams.clone(), self.model.world.syncs_norms());
        let takes_turns = self.refresh()?.is_random.clone();
        let manner = Manner {
            syncs_norms,
            takes_turns,
        };
        self.backward_by(samples, divisor, |replicas| {
            threads::run(replicas, &streams, manner, work)
        })
    }

    /// `run` gives each replica's gradients. Without a `divisor` for all passes, it sets that of each.
    pub(crate) fn backward_by<T>(
        &mut self,
        samples: usize,
        divisor: Option<usize>,
        run: impl FnOnce(Vec<Replica<M>>) -> Result<(Vec<ScaledGradients>, T)>,
    ) -> Result<(ScaledGradients, T)> {
        let Copied {
            copies,
            home,
            states,
            ..
        } = self.refresh()?.clone();
        let all: Vec<_> = std::iter::once(WorkingCopy::at_home(&self.model, home))
            .chain(copies)
            .collect();
        let before: Vec<_> = all.iter().map(|copy| copy.states(&states)).collect();
        let replica =
            |(rank, copy)| Replica::new(rank, all.len(), copy, &self.model, divisor.unwrap_or(1));
        let replicas = all.iter().cloned().enumerate().map(replica).collect();
        let result = run(replicas).and_then(|(parts, outputs)| {
            let counts: Vec<_> = parts.iter().map(ScaledGradients::samples).collect();
            let counted: usize = counts.iter().sum();
            if counted != samples {
                return Err(Error::Count(format!(
                    "the step was to have {samples} samples, but the replicas passed {counted} to `backward`"
                )));
            }
            let mut sum = ScaledGradients::sum_over(parts, &self.devices, &*self.collective)?;
            sum.count.iter_mut().zip(divisor).for_each(|(it, divisor)| it.safe_divisor = divisor);
            let with_samples = all.iter().zip(&before).zip(counts).map(|(copy, count)| (count > 0).then_some(copy));
            self.adopt_states(&states, with_samples.collect())?;
            Ok((self.model.with_ranks(sum), outputs))
        });
        if result.is_err() {
            // No step follows, which would take the batches out of the running statistics.
            let before = states.iter().copied().zip(before[0].clone()).collect();
            let (weights, stepper) = self.model.model.parts_mut();
            stepper
                .statistics
                .undo_to(weights.module, before, &self.devices[0]);
            weights.masters.restore(weights.module, &self.devices[0]);
            self.outdate();
        }
        result
    }

    /// Gives the model each running state from the first replica whose samples have changed it. Each of those that had
    /// samples comes with its states before them. Waits for the device, unless only the first had any.
    fn adopt_states(
        &self,
        ids: &[ParamId],
        replicas: Vec<Option<(&WorkingCopy<M>, &Tensors)>>,
    ) -> Result<()> {
        if replicas[1..].iter().all(Option::is_none) {
            return Ok(());
        }
        let (mut open, mut adopted) = (vec![true; ids.len()], Values::new());
        for (rank, replica) in replicas.into_iter().enumerate() {
            let Some((copy, before)) = replica.filter(|_| open.contains(&true)) else {
                continue;
            };
            let now = copy.states(ids);
            for (at, has_changed) in changed(before, &now)?.into_iter().enumerate() {
                if has_changed && std::mem::take(&mut open[at]) && rank > 0 {
                    let value = transfer(reshaped(now[at].clone()), &self.devices[0])?;
                    adopted.insert(ids[at], unflatten(value, now[at].shape()));
                }
            }
        }
        if !adopted.is_empty() {
            // Clones share their running states.
            walk::replace(M::clone(&self.model), &adopted);
        }
        Ok(())
    }

    /// Steps the model, and sends its weights to the other devices.
    ///
    /// # Errors
    ///
    /// As [`Distributed::step`], or if another device has failed.
    pub fn step(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl AmpLearningRate,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        // A model that has been changed gets all its weights from rank 0 in this step.
        self.copies.take_if(|_| self.model.is_changed);
        self.outdate();
        self.model.step(optim, lr, grads)?;
        self.refresh().map(drop)
    }

    /// As [`Distributed::clear_divergence`].
    pub fn clear_divergence(&mut self) -> Result<()> {
        self.outdate();
        self.model.clear_divergence()
    }

    /// As [`Distributed::load_checkpoint`].
    pub fn load_checkpoint<S: DeserializeOwned>(
        &mut self,
        path: impl AsRef<Path>,
        optim: &mut (impl AmpOptimizer + CheckpointPart),
    ) -> Result<S> {
        checkpoint::load(self, path.as_ref(), optim)
    }

    /// The model alone, on the first device.
    pub fn into_model(self) -> MixedPrecision<M> {
        self.model.model
    }

    fn with(mut self, change: impl Change<Distributed<M>>, _is_mapped: bool) -> Self {
        self.copies = None;
        self.model = change(self.model);
        self
    }

    /// After any change to the model.
    pub(crate) fn forget_copies(&mut self) {
        self.copies = None;
    }

    /// The first replica.
    #[cfg(feature = "kernels")]
    pub(crate) fn at_home(&mut self) -> Result<Replica<M>> {
        let home = self.refresh()?.home.clone();
        let copy = WorkingCopy::at_home(&self.model, home);
        Ok(Replica::new(0, self.devices.len(), copy, &self.model, 1))
    }

    pub(crate) fn outdate(&mut self) {
        self.copies.iter_mut().for_each(|it| it.is_current = false);
    }

    fn refresh(&mut self) -> Result<&Copied<M>> {
        let copied = match &mut self.copies {
            Some(copied) => copied,
            none => none.insert(Copied::of(&self.model, &self.devices)?),
        };
        if !copied.is_current && !copied.copies.is_empty() {
            let changing = |id| copied.changing.contains(&id);
            WorkingCopy::update(&mut copied.copies, &self.model, changing, &*self.collective)?;
        }
        copied.is_current = true;
        Ok(copied)
    }
}

impl<M: Module> Copied<M> {
    fn of(model: &MixedPrecision<M>, devices: &[Device]) -> Result<Self> {
        model.check_trainable()?;
        let first = model.scaler().device();
        let require = |expected, holds: bool| checked("devices", devices, expected, |_| holds);
        let is_home = devices.first() == Some(first);
        require("a list that starts with the model's device", is_home)?;
        let casts_alike = devices.iter().all(|it| autocast(it) == autocast(first));
        require("all with the same autocast, or all without", casts_alike)?;
        for device in &devices[1..] {
            check_precision(device, model.precision())?;
        }
        let expected =
            "devices on which the model computes in one precision, and not the CPU beside a GPU";
        let stores_alike = devices.iter().all(|it| model.is_stored_alike_on(it));
        require(expected, stores_alike)?;

        let home = model.training_device();
        let copies = WorkingCopy::place(model, &home, &Copies(devices.to_vec()))?;
        let (changing, survey) = (model.changing_ids(), model.survey());
        let states = survey
            .found
            .iter()
            .filter(|it| it.is_running_state && !copies.is_empty());
        let mut states: Vec<_> = states
            .map(|it| it.id)
            .filter(|id| changing.contains(id))
            .collect();
        states.sort_unstable_by_key(ParamId::val);
        states.dedup();
        Ok(Self {
            is_random: Arc::new(survey.draws_random_numbers().into()),
            copies,
            home,
            changing,
            states,
            is_current: true,
        })
    }
}

forward_module!(DataParallel);

impl<M: Module> CheckpointPart for DataParallel<M> {
    fn kind(&self) -> Kind {
        self.model.kind()
    }

    fn world(&self) -> Option<&World> {
        self.model.world()
    }

    fn settings(&self) -> Listed {
        self.model.settings()
    }

    fn to_part(&self) -> Result<Part, Problem> {
        self.model.to_part()
    }

    fn frozen_marks(&self) -> Result<Marks, Problem> {
        self.model.frozen_marks()
    }

    fn role(&mut self) -> Role<'_> {
        self.model.role()
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let loaded = self.model.with_part(part)?;
        Ok(self.clone().with(|_| loaded, true))
    }
}

impl<M: fmt::Debug> fmt::Debug for DataParallel<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DataParallel({:?} on {:?})", self.model, self.devices)
    }
}

impl<M> Deref for DataParallel<M> {
    type Target = Distributed<M>;

    fn deref(&self) -> &Distributed<M> {
        &self.model
    }
}
