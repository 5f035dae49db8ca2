//! Metrics for `Learner`'s dashboard and logs.

use std::sync::Arc;

use burn::tensor::TensorReadError;
use burn::train::metric::state::{FormatOptions, NumericMetricState};
use burn::train::metric::{
    LossInput, LossMetric, Metric, MetricAttributes, MetricMetadata, MetricName, Numeric,
    NumericAttributes, NumericEntry, SerializedEntry,
};

use super::run::Run;
use super::supervised::Supervised;
use crate::scale::StepReport;

type Entry = Result<SerializedEntry, TensorReadError>;

type Reading = fn(&StepReport) -> Option<f64>;

/// A number from the loss scaler's report on each step. Register it with `metric_train_numeric`.
#[derive(Clone)]
pub struct ScalerMetric {
    name: MetricName,
    read: Reading,
    /// An epoch is summed up by its mean, not by its last value.
    averaged: bool,
    run: Arc<Run>,
    batches: u64,
    state: NumericMetricState,
    current: bool,
}

impl ScalerMetric {
    /// The loss scale.
    pub fn loss_scale<M, S>(model: &Supervised<M, S>) -> Self {
        Self::new("Loss Scale", model, |report| Some(report.scale().into()))
    }

    /// The steps skipped since the run began.
    pub fn skipped_steps<M, S>(model: &Supervised<M, S>) -> Self {
        Self::new("Skipped Steps", model, |it| Some(it.skipped_steps() as f64))
    }

    /// The global norm of the gradients before clipping, on the steps that were applied.
    pub fn grad_norm<M, S>(model: &Supervised<M, S>) -> Self {
        Self {
            averaged: true,
            ..Self::new("Gradient Norm", model, |it| it.grad_norm().map(f64::from))
        }
    }

    fn new<M, S>(name: &str, model: &Supervised<M, S>, read: Reading) -> Self {
        Self {
            name: Arc::new(name.to_owned()),
            read,
            averaged: false,
            run: model.run.clone(),
            batches: burn_amp_core::lock(&model.run.feed).batches,
            state: NumericMetricState::new(),
            current: false,
        }
    }

    fn format(&self) -> FormatOptions {
        match self.averaged {
            true => FormatOptions::new(self.name()).precision(3),
            false => FormatOptions::new(self.name()),
        }
    }
}

impl Metric for ScalerMetric {
    type Input = ();

    fn name(&self) -> MetricName {
        self.name.clone()
    }

    fn attributes(&self) -> MetricAttributes {
        MetricAttributes::from(NumericAttributes {
            unit: None,
            higher_is_better: false,
        })
    }

    fn update(&mut self, _: &(), _: &MetricMetadata) -> Entry {
        self.batches += 1;
        let report = self.run.report_after(self.batches);
        let value = report.as_ref().and_then(self.read);
        self.current = value.is_some();
        let Some(value) = value else {
            return Ok(SerializedEntry::not_available(None));
        };
        if !self.averaged {
            self.state.reset();
        }
        self.state.update(value, 1);
        Ok(self.state.compute_update(self.format()))
    }

    fn compute(&mut self) -> Entry {
        Ok(self.state.compute_final(self.format()))
    }

    fn clear(&mut self) {
        self.state.reset();
    }
}

impl Numeric for ScalerMetric {
    fn value(&self) -> Option<NumericEntry> {
        self.current.then(|| self.state.current_value())
    }

    fn running_value(&self) -> Option<NumericEntry> {
        self.current.then(|| self.state.running_value())
    }

    fn final_value(&self) -> NumericEntry {
        self.state.final_value()
    }
}

/// Burn's `LossMetric`, under the same name, without the batches whose loss is not finite. In Burn's,
/// one of those makes the whole epoch's loss NaN.
#[derive(Clone, Default)]
pub struct FiniteLossMetric {
    inner: LossMetric,
    current: bool,
}

impl FiniteLossMetric {
    /// A metric that has seen no batch.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Metric for FiniteLossMetric {
    type Input = LossInput;

    fn name(&self) -> MetricName {
        self.inner.name()
    }

    fn attributes(&self) -> MetricAttributes {
        self.inner.attributes()
    }

    fn update(&mut self, loss: &LossInput, metadata: &MetricMetadata) -> Entry {
        let mut updated = self.inner.clone();
        let entry = updated.update(loss, metadata)?;
        self.current = updated.value().is_some_and(|it| it.current().is_finite());
        if !self.current {
            return Ok(SerializedEntry::not_available(None));
        }
        self.inner = updated;
        Ok(entry)
    }

    fn compute(&mut self) -> Entry {
        self.inner.compute()
    }

    fn clear(&mut self) {
        self.inner.clear();
    }
}

impl Numeric for FiniteLossMetric {
    fn value(&self) -> Option<NumericEntry> {
        self.inner.value().filter(|_| self.current)
    }

    fn running_value(&self) -> Option<NumericEntry> {
        self.inner.running_value().filter(|_| self.current)
    }

    fn final_value(&self) -> NumericEntry {
        self.inner.final_value()
    }
}

burn_amp_core::debug_as_name!(ScalerMetric, FiniteLossMetric);
