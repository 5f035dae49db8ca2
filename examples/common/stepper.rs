//! One step of the loop, in the ordinary way or as a graph.

use anyhow::{Context, Result};
use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_amp::{Captured, DataParallel, LossScaler, Schedule};

use super::flags::Corruption;
use super::optimizer::Optimizer;
use super::task::{Batch, Loaded, Part, Task, loss, loss_of_loaded};
use super::{Flags, Hardware};

/// A graph takes no choice from the host. So a batch that is to be spoiled has a mark, and with that a graph of its own.
type Marked<I> = (Loaded<I>, Option<()>);

pub struct Stepper<'a, N: Module, T: Task<N>> {
    task: &'a T,
    hardware: &'a Hardware,
    flags: &'a Flags,
    /// The type of the model's inputs.
    pub dtype: DType,
    way: Way<'a, N, T::Input>,
}

#[allow(clippy::large_enum_variant, reason = "a run has only one")]
enum Way<'a, N: Module, I> {
    Ordinary(DataParallel<N>, Optimizer),
    Captured(Captured<'a, DataParallel<N>, Optimizer, Marked<I>>),
}

impl<'a, N: Module, T: Task<N>> Stepper<'a, N, T> {
    pub fn new(
        (model, optim): (DataParallel<N>, Optimizer),
        (task, dtype): (&'a T, DType),
        hardware: &'a Hardware,
        flags: &'a Flags,
    ) -> Self {
        let corrupt = flags.corrupt;
        let way = match flags.capture {
            true => Way::Captured(model.capture(
                optim,
                move |net, (loaded, mark): Marked<T::Input>| {
                    loss_of_loaded(task, &**net, loaded, dtype, mark.map(|()| corrupt))
                },
            )),
            false => Way::Ordinary(model, optim),
        };
        Self {
            task,
            hardware,
            flags,
            dtype,
            way,
        }
    }

    /// Takes a step on the samples of all ranks. Returns the mean loss, which is still on the device.
    pub fn step(
        &mut self,
        indices: &[usize],
        corruption: Option<Corruption>,
        schedule: &mut Schedule,
    ) -> Result<Tensor<1>> {
        let (task, hardware, dtype) = (self.task, self.hardware, self.dtype);
        let (size, devices) = (self.flags.batch_size.get(), hardware.devices.len());
        // The micro-batches are dealt out to the devices of all ranks in turn.
        let dealt = indices.chunks(size).zip((0..hardware.count()).cycle());
        let own = dealt.filter(|(_, place)| place / devices == hardware.rank());
        let own: Vec<_> = own
            .map(|(indices, place)| (indices, place % devices))
            .collect();
        match &mut self.way {
            Way::Ordinary(model, optim) => {
                let samples = own.iter().map(|(indices, _)| indices.len()).sum();
                let (grads, _) = model.backward(samples, |replica| {
                    let rank = replica.rank();
                    for (indices, _) in own.iter().filter(|(_, device)| *device == rank) {
                        let loss = loss(
                            task,
                            &**replica,
                            (replica.device(), dtype),
                            indices,
                            corruption,
                        );
                        replica.backward(loss, indices.len())?;
                    }
                    Ok(())
                })?;
                model.step(optim, schedule, grads)?;
                model.mean_loss_on_device().context("a step had no samples")
            }
            Way::Captured(step) => {
                let parts = own.into_iter().map(|(indices, device)| {
                    let (part, device) =
                        (Part::Train, &hardware.devices[device].clone().autodiff());
                    let loaded = task.load(Batch {
                        part,
                        indices,
                        device,
                    });
                    ((loaded, corruption.map(drop)), indices.len())
                });
                Ok(
                    match indices.len() == self.flags.step_size(hardware.count()) {
                        true => step.run_parts(parts, schedule)?,
                        false => step.run_uncaptured(parts, schedule)?,
                    },
                )
            }
        }
    }

    pub fn parts(&mut self) -> Result<(&DataParallel<N>, &Optimizer)> {
        match &mut self.way {
            Way::Ordinary(model, optim) => Ok((model, optim)),
            Way::Captured(step) => Ok(step.parts()?),
        }
    }

    /// Also returns the steps that were replayed.
    pub fn into_parts(self) -> (DataParallel<N>, Optimizer, u64) {
        match self.way {
            Way::Ordinary(model, optim) => (model, optim, 0),
            Way::Captured(step) => {
                let (replayed_steps, (model, optim)) = (step.replayed_steps(), step.into_parts());
                (model, optim, replayed_steps)
            }
        }
    }

    pub fn scaler(&self) -> &LossScaler {
        match &self.way {
            Way::Ordinary(model, _) => model.scaler(),
            Way::Captured(step) => step.scaler(),
        }
    }
}
