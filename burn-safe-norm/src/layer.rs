//! BatchNorm, and the normalization rule.

use std::sync::{Arc, Weak};

use burn::module::{Flag, Module, ModuleMapper, Param, RunningState};
use burn::tensor::{DType, Tensor};
use burn_amp_core::KeepF32;
use burn_amp_core::norms::{Exchange, Layer, Size, exchange_for, note_shared_values};
use burn_amp_core::tape::once;

use crate::error::Error;
use crate::history::History;
use crate::module::joining;
use crate::ops::{self, Forward, Running};
use crate::settings::{BATCH_NORM, check_settings};

/// Batch normalization over every axis but the second. Build it with
/// [`BatchNormConfig`](crate::BatchNormConfig), or convert Burn's layer with `from`.
///
/// With `m` values per channel, in training:
///
/// | Batch | Normalized with | Running statistics |
/// |---|---|---|
/// | `m >= min_values` | its own statistics | updated |
/// | `0 < m < min_values` | the running statistics | unchanged |
/// | `m == 0` | nothing; the output is empty | unchanged |
/// | a channel is the same everywhere, in fewer than `min_values` samples | the running statistics in that channel | that channel's are unchanged |
/// | a channel's statistics are not finite | NaN in that channel | that channel's are unchanged |
///
/// It trains when its input is on an autodiff device, unless it is frozen. Its records are those of
/// Burn's layer. As there, clones share the running statistics, and `valid()` takes a snapshot.
// burn-store recognizes the layer by the name of this struct.
#[derive(Module, Debug)]
#[module(custom_display)]
#[doc(alias = "BatchNorm1d", alias = "BatchNorm2d")]
pub struct BatchNorm {
    /// The learned scale of each channel.
    pub gamma: Param<Tensor<1>>,
    /// The learned offset of each channel.
    pub beta: Param<Tensor<1>>,
    /// Off after `freeze` and `valid`.
    pub training: Param<Flag>,
    /// The running mean, which is always up to date.
    pub running_mean: RunningState<Tensor<1>>,
    /// The running variance, which is always up to date.
    pub running_var: RunningState<Tensor<1>>,
    /// The share of each batch in the running statistics.
    pub momentum: f64,
    /// Added to the variance before its root is taken.
    pub epsilon: f64,
    pub(crate) min_values: usize,
    pub(crate) unbiased_running_var: bool,
    pub(crate) keep_f32: KeepF32,
    pub(crate) history: History,
}

impl BatchNorm {
    /// Normalizes `input`, computing in f32. Outside a [`SyncGroup`](crate::SyncGroup) it never
    /// waits for the device.
    ///
    /// # Shapes
    ///
    /// Input and output are `[batch, num_features, ...]`, with the same type.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error, as Burn's layer does.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        burn_amp_core::or_panic(self.try_forward(input))
    }

    /// As [`forward`](Self::forward), for input that may not fit the layer.
    ///
    /// # Errors
    ///
    /// If the input has the wrong number of channels, a type other than f32, f16 and bf16, or
    /// another device, or if a setting has been changed to a value out of its range.
    pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>, Error> {
        let size = self.size_of(&input)?;
        let training = input.is_autodiff() && self.training.is_enabled();
        // In a recomputed block, `once` stores this in the autodiff graph, which Burn may keep until the process ends.
        // The reference is weak, since MPI is finalized only when the last strong one is dropped.
        let exchange = || exchange_for(self.gamma.id).as_ref().map(Arc::downgrade);
        if training && let Some(exchange) = once(exchange) {
            return Ok(self.in_group(&exchange, input, size));
        }
        Ok(if !training || size.values == 0 {
            self.with_running_statistics(input)
        } else if size.values < self.min_values {
            self.history.lock().count_fallback(&input.dims());
            self.with_running_statistics(input)
        } else {
            self.with_batch_statistics(input, size)
        })
    }

    /// Changes a setting that Burn's layer lacks, as after a conversion. See
    /// [`BatchNormConfig::with_min_values`](crate::BatchNormConfig::with_min_values).
    #[must_use]
    pub fn with_min_values(self, min_values: usize) -> Self {
        Self { min_values, ..self }
    }

    /// Likewise for [`BatchNormConfig::with_unbiased_running_var`](crate::BatchNormConfig::with_unbiased_running_var).
    #[must_use]
    pub fn with_unbiased_running_var(self, unbiased_running_var: bool) -> Self {
        Self {
            unbiased_running_var,
            ..self
        }
    }

    /// Training batches that had too few values per channel. A channel that is the same everywhere is found on the device, and
    /// is not counted. Records do not hold this count.
    pub fn fallbacks(&self) -> u64 {
        self.history.lock().fallbacks
    }

    /// How often a channel's running statistics were left alone because its batch statistics were
    /// not finite, summed over the channels. Waits for the device, and fails if that has. Records do not hold this count.
    pub fn rejected_updates(&self) -> Result<u64, Error> {
        let devices = self.history.lock().rejected.clone();
        let on_device = |counts: Tensor<1>| match counts.try_into_vec_as::<f32>() {
            Ok(counts) => Ok(counts.into_iter().map(|count| count as u64).sum::<u64>()),
            Err(error) => Err(error.to_string()),
        };
        let sum: Result<u64, String> = devices.into_iter().map(on_device).sum();
        sum.map_err(|message| Error::Execution { message })
    }

    fn size_of<const D: usize>(&self, input: &Tensor<D>) -> Result<Size, Error> {
        check_settings(self.epsilon, self.momentum, self.min_values)?;
        let ([channels], shape) = (self.gamma.dims(), input.shape());
        for (field, [len]) in [
            ("beta", self.beta.dims()),
            ("running_mean", self.running_mean.value_sync().dims()),
            ("running_var", self.running_var.value_sync().dims()),
        ] {
            let value = format_args!("{len} long where `gamma` is {channels}");
            BATCH_NORM.check(field, value, len == channels, "as long as `gamma`")?;
        }
        if shape.get(1) != Some(&channels) {
            return Err(Error::Shape { channels, shape });
        }
        BATCH_NORM.check_input(input, &self.gamma)?;
        let values = shape.num_elements() / channels;
        let samples = shape[0].min(values);
        Ok(Size { values, samples })
    }

    /// Cast, in case a record or a mapper has narrowed them.
    fn parameters<const D: usize>(&self, input: &Tensor<D>) -> [Tensor<1>; 2] {
        [&self.gamma, &self.beta].map(|param| joining(param.val().cast(DType::F32), input))
    }

    /// Keep these until the operations on them are queued, and give those clones. Another thread may
    /// replace the shared values at any time, and Burn frees a tensor whose last holder drops it
    /// between another's last use and that use's place in the queue.
    fn statistics<const D: usize>(&self, input: &Tensor<D>) -> [Tensor<1>; 2] {
        let device = input.device().without_autodiff();
        let fetch = |state: &RunningState<Tensor<1>>| {
            let value = state.value_sync().without_autodiff();
            if value.device() == device {
                return value.clone().cast(DType::F32);
            }
            // A fork that shares them has moved them. Between two GPUs, Burn's `to_device` does not
            // wait for the kernels on either side.
            Tensor::from_data(value.clone().into_data(), (&device, DType::F32))
        };
        [&self.running_mean, &self.running_var].map(fetch)
    }

    fn with_running_statistics<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let held = self.statistics(&input);
        let ([mean, variance], parameters) = (held.clone(), self.parameters(&input));
        ops::with_statistics(input, parameters, mean, variance, self.epsilon)
    }

    /// The output of a step that has failed. It depends on the parameters, so `backward` still runs.
    fn spoiled<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.with_running_statistics(input) * f32::NAN
    }

    fn settings(&self, Size { values, samples }: Size, dtype: DType) -> Forward {
        // Values that were spread from one, as by an interpolation, differ by their rounding.
        let rounding = match dtype {
            DType::F16 => 2f32.powi(-11),
            DType::BF16 => 2f32.powi(-8),
            _ => 2f32.powi(-21),
        };
        let correction = match self.unbiased_running_var {
            true => values as f64 / (values - 1) as f64,
            false => 1.0,
        };
        Forward {
            epsilon: self.epsilon as f32,
            momentum: self.momentum as f32,
            correction: correction as f32,
            constant_within: if samples < self.min_values {
                rounding
            } else {
                -1.0
            },
        }
    }

    fn with_batch_statistics<const D: usize>(&self, input: Tensor<D>, size: Size) -> Tensor<D> {
        let mut history = self.history.lock();
        let held = self.statistics(&input);
        history.note_update(&held);
        let [mean, variance] = held.clone();
        let rejected = history.take_rejected(&mean);
        let running = Running {
            mean,
            variance,
            rejected,
        };
        let parameters = self.parameters(&input);
        let settings = self.settings(size, input.dtype());
        let (output, running) = ops::train(settings, input, parameters, running);
        store(&self.running_mean, running.mean);
        store(&self.running_var, running.variance);
        history.rejected.push(running.rejected);
        output
    }

    /// The same rule, on the values of the whole group.
    fn in_group<const D: usize>(
        &self,
        exchange: &Weak<dyn Exchange>,
        input: Tensor<D>,
        own: Size,
    ) -> Tensor<D> {
        // All replicas read before they meet and write after, so shared statistics move only once.
        let held = self.statistics(&input);
        let [mean, variance] = held.clone();
        let layer = Layer {
            id: self.gamma.id,
            address: std::ptr::from_ref::<Tensor<1>>(&self.gamma).addr(),
        };
        let meet = || {
            note_shared_values(own.values > 0);
            exchange.upgrade()?.forward(layer, own, ops::totals(&input))
        };
        let Some(batch) = once(meet) else {
            return self.spoiled(input);
        };
        let values = batch.size.values;
        if values < self.min_values {
            if batch.leads && values > 0 {
                self.history.lock().count_fallback(&input.dims());
            }
            return self.with_running_statistics(input);
        }

        let mut history = self.history.lock();
        history.note_update(&held);
        let before = history.take_rejected(&mean);
        let running = Running {
            mean,
            variance,
            rejected: before.clone(),
        };
        let settings = self.settings(batch.size, input.dtype());
        let (statistics, running) = ops::merge(settings, batch.totals, values, running);
        store(&self.running_mean, running.mean);
        store(&self.running_var, running.variance);
        history.rejected.push(match batch.leads {
            true => running.rejected,
            false => before,
        });
        drop(history);
        if own.values == 0 {
            return self.with_running_statistics(input);
        }

        let parameters = self.parameters(&input);
        let backward = move |own: Tensor<1>| {
            (batch.backward)(own.clone()).unwrap_or_else(|| own.full_like(f32::NAN))
        };
        let output = ops::normalize(input.clone(), parameters, statistics, values, backward);
        output.unwrap_or_else(|| {
            if let Some(exchange) = exchange.upgrade() {
                exchange.fail("is on a backend whose feature burn-safe-norm was built without");
            }
            self.spoiled(input)
        })
    }
}

/// `RunningState::update` would hide the value from records until the next batch, and cost a launch.
/// A mapper sets it at once, for every clone.
fn store(state: &RunningState<Tensor<1>>, value: Tensor<1>) {
    struct Store(Tensor<1>);

    impl ModuleMapper for Store {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| joining(Tensor::from_dispatch(self.0.clone().into_dispatch()), &old))
        }
    }

    let _ = state.clone().map(&mut Store(value));
}
