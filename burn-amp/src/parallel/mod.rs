//! One model trained on several devices, each with a part of the batch.

mod replica;

use std::collections::HashSet;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{DispatchTensor, StreamId};
use burn::module::{Module, ParamId};
use burn::tensor::Device;

pub use replica::Replica;

use crate::device::nccl::Communicator;
use crate::device::ordered;
use crate::error::{Error, Result, panic_text};
use crate::notice::warn_once;
use crate::params::norm_signal::Signal;
use crate::params::walk;
use crate::precision::MixedPrecision;
use crate::scale::AmpLearningRate;
use crate::settings::checked;
use crate::step::buckets::Packed;
use crate::step::{AmpOptimizer, ScaledGradients};
use replica::Placed;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Trains a [`MixedPrecision`] model on several devices.
///
/// The model's own device is the first replica. It holds the masters, the optimizer's state and the
/// scaler, and makes every decision, so one overflow or bad loss anywhere skips the step everywhere.
/// After each step the others get its weights and running statistics. It dereferences to the model.
///
/// Among CUDA GPUs, gradients and weights travel through NCCL. If that cannot be used, `new` says why.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::Tensor;
/// use burn_amp::{BackendChoice, DataParallel, DeviceSet, FusedSgdConfig, MixedPrecisionConfig, Precision};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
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
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct DataParallel<M> {
    model: MixedPrecision<M>,
    /// The model's, with autodiff.
    device: Device,
    copies: Vec<Placed<M>>,
    /// A replica on a device that an earlier one has too gets a stream of its own. In one stream, the products of each would end
    /// the other's segments at random, and round its temporaries.
    streams: Vec<Option<StreamId>>,
    /// Without one, everything is moved to and from the first device.
    nccl: Option<Communicator>,
    /// What a step can change: the trainable parameters and the running states.
    changing: HashSet<ParamId>,
    /// The copies have the model's weights and scale.
    current: bool,
}

impl<M: Module> DataParallel<M> {
    /// Copies `model`, which is on the first of `devices`, to the others.
    ///
    /// # Errors
    ///
    /// If the model is elsewhere, or a device lacks the precision, differs from the first in
    /// autocast, or has failed. To keep the model then, pass a clone, which copies no data.
    pub fn new(model: MixedPrecision<M>, devices: &[Device]) -> Result<Self> {
        model.check_trainable()?;
        let home = model.scaler().device();
        let plain = devices.iter().map(|it| it.clone().without_autodiff());
        let plain: Vec<_> = plain.collect();
        checked(
            "devices",
            &plain,
            "a list that starts with the model's device",
            |it| it.first() == Some(home),
        )?;
        let autocast = crate::device::autocast;
        checked(
            "devices",
            &plain,
            "all with the same autocast, or all without",
            |it| it.iter().all(|device| autocast(device) == autocast(home)),
        )?;
        for device in &plain[1..] {
            crate::device::check_precision(device, model.precision())?;
        }
        checked(
            "devices",
            &plain,
            "devices on which the model computes in one precision, and not the CPU beside a GPU",
            |it| it.iter().all(|device| model.is_stored_alike_on(device)),
        )?;

        let (device, changing) = model.layout();
        let copy = |to: &Device| Placed::of(&model, to.clone().with_autodiff_context_from(&device));
        Ok(Self {
            copies: plain[1..].iter().map(copy).collect::<Result<_>>()?,
            streams: (0..plain.len())
                .map(|at| plain[..at].contains(&plain[at]).then(StreamId::allocate))
                .collect(),
            nccl: communicator(&plain),
            model,
            device,
            changing,
            current: true,
        })
    }

    /// Runs `work` for every replica at once, each on a thread of its own, and returns their combined
    /// gradients and what `work` returned for each.
    ///
    /// `samples` is the number in the whole step, over all replicas and micro-batches. Each passes its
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
        self.broadcast()?;
        let result = self.on_replicas(samples, work);
        if result.is_err() {
            // No step follows, which would mend what a failed pass has done to the running statistics.
            self.model.scaler().restore_statistics(&*self.model);
            self.current = false;
        }
        result
    }

    fn on_replicas<T: Send>(
        &self,
        samples: usize,
        work: impl Fn(&mut Replica<M>) -> Result<T, Failure> + Sync,
    ) -> Result<(ScaledGradients, Vec<T>)> {
        let first = Placed {
            module: M::clone(&self.model),
            scale: self.model.scaler().scale(),
            device: self.device.clone(),
        };
        let dtype = self.model.stored_dtype();
        let copies = std::iter::once(first).chain(self.copies.iter().cloned());
        let mut replicas = copies.enumerate().map(|(rank, copy)| {
            Replica::new(rank, copy, self.model.leaves().clone(), dtype, samples)
        });

        // Each stream has a memory pool of its own, so the new threads work on this one's.
        let (current, streams) = (StreamId::current(), self.streams.clone());
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        let now = || CLOCK.fetch_add(1, Ordering::SeqCst);
        let begin = Signal::Begin {
            step: now(),
            replicas: self.copies.len() + 1,
        };
        let several = !self.copies.is_empty();
        let run = |mut replica: Replica<M>| {
            // Layers that share their statistics must not wait for a replica that has returned.
            let shares = several && begin.send(&*replica);
            let stream = streams[replica.rank()].unwrap_or(current);
            let output = catch_unwind(AssertUnwindSafe(|| stream.executes(|| work(&mut replica))));
            let ended = shares.then(now);
            if shares {
                let failed = !matches!(output, Ok(Ok(_)));
                Signal::End { failed }.send(&*replica);
            }
            (replica, output, ended)
        };
        let finished: Vec<_> = std::thread::scope(|scope| {
            let first = replicas.next();
            let others: Vec<_> = replicas.map(|it| scope.spawn(|| run(it))).collect();
            let first = first.map(run);
            let others = others.into_iter().map(|thread| thread.join());
            let others = others.map(|it| it.unwrap_or_else(|it| std::panic::resume_unwind(it)));
            first.into_iter().chain(others).collect()
        });

        let (mut done, mut failures) = (Vec::new(), Vec::new());
        for (replica, output, ended) in finished {
            let rank = replica.rank();
            match output {
                Ok(Ok(output)) => done.push((replica, output)),
                Ok(Err(error)) => failures.push(((1, ended), rank, error.to_string())),
                Err(panic) => failures.push((
                    (0, None),
                    rank,
                    format!("it panicked: {}", panic_text(&*panic)),
                )),
            }
        }
        // A panic, or else the first error, is more likely the cause of the others than their effect.
        failures.sort();
        if let Some((_, rank, mut message)) = failures.first().cloned() {
            let alike = failures.iter().filter(|(.., theirs)| *theirs == message);
            let rank = alike.fold(rank, |lowest, (_, other, _)| lowest.min(*other));
            for (_, other, theirs) in &failures {
                if !message.contains(theirs) {
                    message += &format!(". Replica {other} failed too: {theirs}");
                }
            }
            return Err(Error::Replica { rank, message });
        }
        let counted: usize = done.iter().map(|(replica, _)| replica.samples()).sum();
        if counted != samples {
            return Err(Error::untrainable(format!(
                "the step was to have {samples} samples, but the replicas passed {counted} to `backward`"
            )));
        }

        let parts = done
            .into_iter()
            .map(|(it, output)| (it.into_grads(), output));
        let (parts, outputs) = parts.unzip();
        Ok((self.sum(parts)?, outputs))
    }

    fn sum(&self, parts: Vec<ScaledGradients>) -> Result<ScaledGradients> {
        let home = self.model.scaler().device();
        if let Some(nccl) = &self.nccl {
            let others = self.copies.iter().map(Placed::plain_device);
            let devices: Vec<_> = std::iter::once(home.clone()).chain(others).collect();
            return ScaledGradients::all_reduce(parts, &devices, nccl);
        }
        let mut sum = ScaledGradients::default();
        for part in parts {
            sum.accumulate(part.moved_to(home)?)?;
        }
        Ok(sum)
    }

    /// Steps the model, and sends its weights to the other devices.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::step`], or if another device has failed.
    pub fn step(
        &mut self,
        optim: &mut impl AmpOptimizer,
        lr: impl AmpLearningRate,
        grads: impl Into<ScaledGradients>,
    ) -> Result<()> {
        self.current = false;
        self.model.step(optim, lr, grads)?;
        self.broadcast()
    }

    /// The model alone. To change it between steps, take it out and wrap it again.
    pub fn into_model(self) -> MixedPrecision<M> {
        self.model
    }

    fn broadcast(&mut self) -> Result<()> {
        if self.current || self.copies.is_empty() {
            return Ok(());
        }
        let (mut left, mut ids, mut values) = (self.changing.clone(), Vec::new(), Vec::new());
        walk::visit(&*self.model, &mut |id, _: &str, value: DispatchTensor| {
            if left.remove(&id) {
                ids.push(id);
                values.push(value);
            }
        });
        values.push(self.model.scaler().scale().into_dispatch());
        let packed = Packed::new(values)?;
        let targets = self.copies.iter().map(Placed::plain_device);
        let sent: Vec<_> = match &self.nccl {
            Some(nccl) => {
                let sent: Vec<_> = targets
                    .map(|to| packed.empty_on(&to))
                    .collect::<Result<_, _>>()?;
                let ranks = std::iter::once(&packed).chain(&sent).map(Packed::buckets);
                nccl.broadcast(&ranks.collect::<Vec<_>>())?;
                sent
            }
            None => (targets.map(|to| packed.to_device(&to))).collect::<Result<_, _>>()?,
        };
        for (copy, packed) in self.copies.iter_mut().zip(&sent) {
            copy.receive(&ids, packed)?;
        }
        self.current = true;
        Ok(())
    }
}

fn communicator(devices: &[Device]) -> Option<Communicator> {
    let made = Communicator::of(devices)?.map_err(|reason| {
        let route = match ordered::races(&devices[0], &devices[devices.len() - 1]) {
            true => "the first GPU",
            false => "the host",
        };
        warn_once(format!(
            "gradients and weights go through {route}, which is slower than NCCL's all-reduce: {reason}"
        ));
    });
    made.ok()
}

impl<M> Deref for DataParallel<M> {
    type Target = MixedPrecision<M>;

    fn deref(&self) -> &MixedPrecision<M> {
        &self.model
    }
}
