//! Scaling a loss, and collecting the gradients that it gives.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Gradients, Tensor};
use burn_amp_core::extension::{plain, without_nan};
use burn_amp_core::norms::{take_shared_values, weightless};

use super::scaled::{Count, Entry, Loss, ScaledGradients};
use crate::device::queue::end_segment;
use crate::device::tensor::{device_of, flatten, unflatten};
use crate::device::{as_scale, ordered};
use crate::error::{Error, Result};
use crate::ops::MAX_ELEMENTS;
use crate::params::Table;
use crate::params::walk::Leaves;

/// A loss, and the scale that its gradients will carry.
pub struct ScaledLoss {
    loss: Tensor<1>,
    scale: Tensor<1>,
    count: Option<Count>,
}

impl ScaledLoss {
    pub fn new<const D: usize>(loss: Tensor<D>, scale: Tensor<1>) -> Result<Self> {
        let values = loss.shape().num_elements();
        if values == 0 {
            return Err(Error::Loss("the loss has no elements".into()));
        }
        let device = loss.device().without_autodiff();
        if device != scale.device() {
            let ours = scale.device();
            let problem = format!("the loss is on {device:?}, but the loss scaler is on {ours:?}");
            return Err(Error::Loss(problem));
        }
        let loss = Self::widened(loss).reshape([values]);
        let count = None;
        Ok(Self { loss, scale, count })
    }

    /// The forward pass ends here, so that it gives the same bits whether or not the program has read the loss.
    pub fn widened<const D: usize>(loss: Tensor<D>) -> Tensor<D> {
        end_segment(plain(&loss));
        loss.cast(DType::F32)
    }

    /// The gradient of `input` at its true size, in f32.
    pub fn unscaled<const D: usize>(
        &self,
        input: &Tensor<D>,
        grads: Option<&Gradients>,
    ) -> Option<Tensor<D>> {
        let grad = input.grad(grads.filter(|_| input.is_require_grad())?)?;
        Some(grad.cast(DType::F32) / self.scale.clone().unsqueeze())
    }

    pub fn value(&self) -> Tensor<1> {
        let scaled = self.loss.clone() * as_scale(self.scale.clone());
        match self.count.filter(|it| it.samples != it.divisor) {
            Some(count) => scaled * (count.samples as f64 / count.divisor as f64),
            None => scaled,
        }
    }

    /// `None` when nothing that the loss depends on is trainable.
    pub fn backward(&self) -> Option<Gradients> {
        self.loss.is_tracked().then(|| self.value().backward())
    }

    /// A driver's whole backward pass, for a working copy and the leaves of its `masters`. `loss` is the mean over the samples of
    /// `count`. It is weighed before the pass: afterwards would be too late for a norm that mixes the replicas' gradients, and for a
    /// gradient that fits half only when weighed.
    pub fn gradients<const D: usize>(
        loss: Tensor<D>,
        scale: Tensor<1>,
        count: Count,
        module: &impl Module,
        masters: &Leaves,
    ) -> ScaledGradients {
        let is_needed = take_shared_values() && loss.shape().num_elements() > 0;
        if count.samples == 0 && !is_needed {
            discard(loss);
            return ScaledGradients::default();
        }
        let loss = match Self::new(loss, scale) {
            Ok(loss) => Self {
                count: Some(count),
                ..loss
            },
            Err(error) => return ScaledGradients::failed(error),
        };
        let run = || loss.collect(module, &mut WithMasters(&mut loss.backward(), masters));
        if count.samples > 0 {
            return run();
        }
        let mut grads = weightless(run);
        for entry in &mut grads.entries {
            entry.grad = entry.grad.take().map(without_nan);
        }
        for loss in &mut grads.losses {
            loss.value = loss.value.zeros_like();
        }
        grads
    }

    pub fn collect(&self, module: &impl Module, source: &mut impl Source) -> ScaledGradients {
        let table = Table::of(module);
        if table.has_wrapper {
            let problem = "the module given to `backward` is, or holds, a `MixedPrecision`, whose masters get no \
                 gradients. Call the wrapper's own `backward`, or `backward_shared`";
            return ScaledGradients::failed(Error::BypassedStep(problem.into()));
        }
        let mut grads = ScaledGradients {
            entries: table.params.iter().map(Entry::new).collect(),
            scale: Some(self.scale.clone()),
            losses: vec![Loss {
                value: self.loss.clone().inner(),
                samples: self.count.map_or(0, |count| count.samples),
            }],
            count: self.count,
            table: Some(table.clone()),
            ..ScaledGradients::default()
        };
        let (places, device) = (table.places.iter(), self.scale.device());
        module.visit(&mut Collector {
            source,
            places,
            device,
            grads: &mut grads,
        });
        grads
    }
}

/// Burn frees the graphs that nobody holds only after a backward pass, so this runs the smallest one.
fn discard<const D: usize>(loss: Tensor<D>) {
    if loss.is_tracked() {
        let device = loss.device();
        drop(loss);
        Tensor::<1>::zeros([1], &device).require_grad().backward();
    }
}

/// Somewhere to take gradients from.
pub trait Source {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Tensor<D>>;
}

impl Source for Option<Gradients> {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        let grads = self.as_mut().filter(|_| param.is_require_grad())?;
        param.grad_remove(grads)
    }
}

/// A backward pass's gradients, with those that reached the masters added to their working copies'.
pub struct WithMasters<'a>(pub &'a mut Option<Gradients>, pub &'a Leaves);

impl Source for WithMasters<'_> {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        let own = Source::take(self.0, param);
        let master = self.1.get::<D>(param.id).zip(self.0.as_mut());
        match master.and_then(|(master, grads)| master.grad_remove(grads)) {
            Some(grad) => {
                // A replica's copy may be on another device than the masters.
                let grad = ordered::to_device(grad, &param.device().without_autodiff());
                let own = own.map(|own| own.cast(DType::F32));
                Some(own.into_iter().fold(grad, Tensor::add))
            }
            None => own,
        }
    }
}

impl Source for GradientsParams {
    fn take<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        self.remove(param.id)
    }
}

struct Collector<'a, S> {
    source: &'a mut S,
    places: std::slice::Iter<'a, usize>,
    device: Device,
    grads: &'a mut ScaledGradients,
}

impl<S: Source> ModuleVisitor for Collector<'_, S> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some(entry) = self.places.next().map(|at| &mut self.grads.entries[*at]) else {
            return;
        };
        if entry.param.is_statistic {
            let value = || param.val().without_autodiff().into_dispatch();
            entry.earlier.get_or_insert_with(value);
        }
        if let Some(grad) = self.source.take(param) {
            self.grads.reached_any = true;
            if let Err(error) = add(entry, grad.inner().into_dispatch(), &self.device) {
                self.grads.fault.get_or_insert(error);
            }
        }
    }
}

fn add(entry: &mut Entry, grad: DispatchTensor, device: &Device) -> Result<()> {
    let (shape, dtype, theirs) = (grad.shape(), grad.dtype(), device_of(&grad));
    let problem = match shape.num_elements() {
        0 => return Ok(()),
        len if len > MAX_ELEMENTS => format!("has more than {MAX_ELEMENTS} elements; split it"),
        _ if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32) => {
            let dtype = dtype.name();
            format!("has a {dtype} gradient; only f16, bf16 and f32 are supported")
        }
        _ if theirs != *device => {
            format!("has its gradient on {theirs:?}, but the loss scaler is on {device:?}")
        }
        _ => {
            entry.param.expect_shape(&shape)?;
            // Loading or forking a module gives each place of a tied parameter its own gradient.
            entry.grad = Some(match entry.grad.take() {
                None => grad,
                Some(other) => unflatten(flatten(other) + flatten(grad), shape),
            });
            return Ok(());
        }
    };
    Err(Error::parameter(entry.param.path(), problem))
}
