//! One rank's gradients on their way to the mean over all ranks, and that mean on its way into a step.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::gradients::{Entry, ScaledGradients};
use crate::device::tensor::{from_floats, read_floats};
use crate::error::Result;
use crate::params::{Table, Values};

/// The gradients of one rank of a [`Distributed`](crate::Distributed) model, with the number of samples behind them.
///
/// The default value has no samples. A rank without data passes that to `step`.
#[derive(Clone, Debug, Default)]
#[must_use = "gradients do nothing until they are passed to `step`"]
pub struct RankGradients {
    grads: ScaledGradients,
    samples: usize,
    /// The step whose scale they carry, while they are a mean over their samples and not a sum.
    mean_at: Option<u64>,
}

/// What a rank brings to a step.
pub struct Share {
    /// The mean over its samples, at the current scale.
    pub grads: Values,
    pub samples: usize,
    /// The sum over its samples.
    pub loss: f64,
    /// The running statistics as the step's first batch found them.
    pub statistics: Values,
}

impl RankGradients {
    pub(crate) fn new(grads: ScaledGradients, samples: usize, step: u64) -> Self {
        Self {
            grads,
            samples,
            mean_at: Some(step),
        }
    }

    /// Adds another micro-batch, in f32 and weighted by its samples. Ranks need not have equally many.
    ///
    /// # Errors
    ///
    /// As [`ScaledGradients::accumulate`].
    pub fn accumulate(&mut self, other: Self) -> Result<()> {
        if self.samples == 0 {
            *self = other;
        } else if other.samples > 0 {
            self.become_sum();
            let mut other = other;
            other.become_sum();
            self.grads.accumulate(other.grads)?;
            self.samples += other.samples;
        }
        self.grads.check_fault()
    }

    fn become_sum(&mut self) {
        if self.mean_at.take().is_some() {
            let (grads, samples) = (&mut self.grads, self.samples as f32);
            grads.scale = grads.scale.take().map(|it| it / samples);
            grads
                .losses
                .iter_mut()
                .for_each(|it| *it = it.clone() * samples);
        }
    }

    /// For the step of this number and `scale`. Waits for the device.
    pub(crate) fn into_share(mut self, step: u64, scale: Tensor<1>) -> Result<Share> {
        self.grads.check_fault()?;
        let (samples, mut loss) = (self.samples, 0.0);
        if samples > 0 {
            let losses = read_floats(Tensor::cat(self.grads.losses.clone(), 0))?;
            let count = if self.mean_at.is_some() { samples } else { 1 };
            loss = losses.into_iter().map(f64::from).sum::<f64>() * count as f64;
        }
        if samples > 0 && self.mean_at != Some(step) {
            self.become_sum();
            let carried = self.grads.scale.take().unwrap_or_else(|| scale.ones_like());
            self.grads.scale = Some(carried * samples as f32 / scale);
            self.grads = self.grads.unscale()?.into();
        }
        let statistics = self.grads.take_statistics();
        let grads = self
            .grads
            .entries
            .into_iter()
            .filter_map(|it| Some((it.param.id, it.grad?)));
        Ok(Share {
            grads: grads.collect(),
            samples,
            loss,
            statistics,
        })
    }
}

impl ScaledGradients {
    /// These gradients of the module of `table`, with earlier `statistics` as in [`Share`].
    pub(crate) fn of(
        table: Arc<Table>,
        [mut grads, mut statistics]: [Values; 2],
        scale: Tensor<1>,
        loss: f32,
    ) -> Self {
        let reached_any = !grads.is_empty();
        let entry = |param| {
            let entry = Entry::new(param);
            Entry {
                grad: grads.remove(&entry.param.id),
                earlier: statistics.remove(&entry.param.id),
                ..entry
            }
        };
        Self {
            entries: table.params.iter().map(entry).collect(),
            losses: vec![from_floats(vec![loss], &scale.device())],
            scale: Some(scale),
            reached_any,
            table: Some(table),
            ..Self::default()
        }
    }
}
