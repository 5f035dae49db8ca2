//! Cross-entropy on half logits.

mod head;
#[cfg(feature = "kernels")]
pub mod kernels;
mod ops;
mod portable;
pub mod types;

use burn::module::Module;
use burn::tensor::{DType, Device, Int, Shape, Tensor};
use burn_amp_core::extension::autodiff::{Node, can_attach};
use burn_amp_core::extension::{Route, Tensors, pass, plain, route};
use burn_amp_core::{config, or_panic};

use super::expect;
use crate::device::tensor::from_floats;
use crate::error::Result;
use crate::settings::checked;
use types::{Loss, LossGrad, UNLABELLED};

const LAYER: &str = "CrossEntropyLoss";

config! {
    /// Settings of a [`CrossEntropyLoss`]. They are those of Burn's config, and a file that it saved loads too.
    CrossEntropyLossConfig() version 1 {
        /// Targets whose rows do not count. As in PyTorch, -100 never does. Default: none.
        pad_tokens: Option<Vec<usize>> = None => with_pad_tokens,
        /// A weight for each class, which may be 0. The mean is taken over the targets' weights. Default: none.
        weights: Option<Vec<f32>> = None => with_weights,
        /// The share of each label, from 0 to 1, that is spread evenly over all classes. Default: none.
        smoothing: Option<f32> = None => with_smoothing,
        /// Off if the input holds probabilities. Those go through plain tensor operations in f32. Default: on.
        logits: bool = true => with_logits,
    }
}

impl CrossEntropyLossConfig {
    /// The loss. It holds no tensor, and so works on any device, not only on this one.
    ///
    /// # Panics
    ///
    /// Where [`try_init`](Self::try_init) returns an error, as Burn's does.
    #[track_caller]
    pub fn init(&self, device: &Device) -> CrossEntropyLoss {
        or_panic(self.try_init(device))
    }

    /// As [`init`](Self::init), for settings that come from a file or a user.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] names the first setting that is out of range.
    pub fn try_init(&self, _: &Device) -> Result<CrossEntropyLoss> {
        let is_share = |it: f32| (0.0..=1.0).contains(&it);
        let smoothing = self.smoothing.unwrap_or(0.0);
        checked("smoothing", smoothing, "from 0 to 1", is_share)?;
        for weight in self.weights.iter().flatten() {
            let is_weight = |it: f32| it == 0.0 || it > 0.0 && it.is_normal();
            checked("weights", *weight, "finite, and positive or 0", is_weight)?;
        }
        // As in Burn, a negative token can be given by its bits.
        let token = |it: &usize| {
            let fits = |it: isize| i32::try_from(it).is_ok();
            checked("pad_tokens", it.cast_signed(), "below 2^31", fits).map(|it| it as i32)
        };
        let ignored = self.pad_tokens.iter().flatten().map(token);
        Ok(CrossEntropyLoss {
            ignored: ignored.collect::<Result<_>>()?,
            weights: self.weights.clone(),
            smoothing,
            logits: self.logits,
        })
    }
}

/// Burn's `CrossEntropyLoss`, for logits in f16, bf16 or f32. It computes in f32 and returns f32.
///
/// The backward pass keeps the logits and two numbers per row, and applies the loss scale before it narrows the
/// gradient. Logits may be minus infinity. If every target is ignored, the loss and the gradient are zero.
///
/// ```
/// # use burn::tensor::{DType, Int, Tensor};
/// # use burn_amp::*;
/// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?;
/// let logits = Tensor::<2>::from_floats([[60_000.0, 60_000.0, f32::NEG_INFINITY]], &device);
/// let targets = Tensor::<1, Int>::from_ints([1], &device);
/// let loss = CrossEntropyLossConfig::new().init(&device).forward(logits.cast(DType::F16), targets);
/// assert!((loss.into_scalar::<f32>() - 2f32.ln()).abs() < 1e-6);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Module, Debug)]
pub struct CrossEntropyLoss {
    ignored: Vec<i32>,
    weights: Option<Vec<f32>>,
    pub(super) smoothing: f32,
    logits: bool,
}

impl CrossEntropyLoss {
    /// The default loss, which ignores the rows whose target is `pad_index`.
    pub fn new(pad_index: Option<usize>, device: &Device) -> Self {
        let tokens = pad_index.map(|it| vec![it]);
        let config = CrossEntropyLossConfig::new().with_pad_tokens(tokens);
        config.init(device)
    }

    /// The mean loss of `[rows, classes]` logits and `[rows]` targets. It never waits for the device, so on any but
    /// the CPU a target that is no class gives NaN, and the loss scaler skips the step.
    ///
    /// # Panics
    ///
    /// Where [`try_forward`](Self::try_forward) returns an error, as Burn's does.
    #[track_caller]
    pub fn forward(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        or_panic(self.try_forward(logits, targets))
    }

    /// As [`forward`](Self::forward), for input that may not fit.
    ///
    /// # Errors
    ///
    /// [`Error::Input`] if the shapes, the number of class weights or the devices do not agree, if the logits are
    /// f64, or on the CPU if a target is no class.
    pub fn try_forward(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Result<Tensor<1>> {
        self.check(logits.dims(), &logits, &targets)?;
        let ([rows, classes], device) = (logits.dims(), logits.device().without_autodiff());
        if rows == 0 {
            return Ok(of_no_rows(logits));
        }

        let (op, weights) = self.settings(&device);
        let (first, targets) = (plain(&logits), targets.without_autodiff());
        if !self.logits || route(&op, &first) == Route::Fallback {
            // Burn differentiates each operation.
            let labels = portable::Labels::new(&op, targets, weights, classes);
            return Ok(match self.logits {
                true => labels.of_logits(logits).0,
                false => labels.of_probabilities(logits),
            });
        }

        let mut labels = vec![targets.into_dispatch()];
        labels.extend(weights.map(Tensor::into_dispatch));
        let [loss, statistics] = pass(op.clone(), [vec![first], labels.clone()].concat());
        let backward = move |mut kept: Tensors, upstream| {
            kept.extend([upstream, statistics]);
            kept.extend(labels);
            pass::<1>(LossGrad(op), kept)
        };
        Ok(Node::of([logits.into_dispatch()])
            .keeping(1)
            .attach(loss, backward))
    }

    /// The mean loss of logits with the classes on their second axis, such as `[batch, classes, height, width]`, and targets without
    /// that axis. Each target counts as a row of [`forward`](Self::forward).
    ///
    /// # Panics
    ///
    /// If the shapes do not agree, or where [`try_forward`](Self::try_forward) returns an error.
    #[track_caller]
    pub fn forward_per_pixel<const D: usize, const E: usize>(
        &self,
        logits: Tensor<D>,
        targets: Tensor<E, Int>,
    ) -> Tensor<1> {
        let (logits, targets) = or_panic(as_rows(logits, targets));
        self.forward(logits, targets)
    }

    /// The loss of each target, times its class's weight, for the shapes of [`forward`](Self::forward) or
    /// [`forward_per_pixel`](Self::forward_per_pixel). It is 0 where the target is ignored. This goes through plain operations in f32,
    /// which save no memory.
    ///
    /// # Panics
    ///
    /// As `forward_per_pixel`.
    #[track_caller]
    pub fn forward_no_reduction<const D: usize, const E: usize>(
        &self,
        logits: Tensor<D>,
        targets: Tensor<E, Int>,
    ) -> Tensor<E> {
        let shape = targets.shape();
        let (logits, targets) = or_panic(as_rows(logits, targets));
        or_panic(self.check(logits.dims(), &logits, &targets));
        let ([rows, classes], device) = (logits.dims(), logits.device());
        if rows == 0 {
            return Tensor::zeros(shape, (&device, DType::F32));
        }
        let (op, weights) = self.settings(&device.without_autodiff());
        let labels = portable::Labels::new(&op, targets.without_autodiff(), weights, classes);
        labels.of_each(logits, self.logits).reshape(shape)
    }

    /// With the class weights.
    fn settings(&self, device: &Device) -> (Loss, Option<Tensor<1>>) {
        let mean = |weights: &Vec<f32>| {
            weights.iter().map(|it| f64::from(*it)).sum::<f64>() / weights.len() as f64
        };
        let op = Loss {
            ignored: self.ignored.clone(),
            smoothing: self.smoothing,
            mean_weight: self.weights.as_ref().map(|it| mean(it) as f32),
        };
        (op, self.weights.clone().map(|it| from_floats(it, device)))
    }

    /// For logits of this shape, with the type and the device of `like`.
    fn check(
        &self,
        [rows, classes]: [usize; 2],
        like: &Tensor<2>,
        targets: &Tensor<1, Int>,
    ) -> Result<()> {
        let ([labels], dtype) = (targets.dims(), like.dtype());
        let [device, other] = [like.device(), targets.device()].map(Device::without_autodiff);
        let weights = self.weights.as_ref().map_or(classes, Vec::len);
        let problem = if rows != labels || classes == 0 {
            format!(
                "takes logits of shape [rows, classes] and a target for each row, but got [{rows}, {classes}] \
                 and {labels} targets"
            )
        } else if weights != classes {
            format!("has weights for {weights} classes, but the logits have {classes}")
        } else if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            format!("takes f32, f16 or bf16 logits, but got {}", dtype.name())
        } else if device != other {
            format!("got logits on {device:?}, and targets on {other:?}")
        } else if let Some((row, target)) = self.stray(targets, classes) {
            let last = classes - 1;
            format!("got the target {target} in row {row}, but the classes are from 0 to {last}")
        } else {
            return Ok(());
        };
        expect(LAYER, false, || problem)
    }

    /// The first target that is neither a class nor ignored, where looking costs no wait.
    fn stray(&self, targets: &Tensor<1, Int>, classes: usize) -> Option<(usize, i64)> {
        if !crate::device::is_cpu(&targets.device()) {
            return None;
        }
        let ignored = self.ignored.iter().chain([&UNLABELLED]);
        let is_ignored = |target| ignored.clone().any(|it| i64::from(*it) == target);
        let data = targets.to_data();
        let mut targets = data.iter::<f64>().map(|it| it as i64).enumerate();
        targets.find(|(_, it)| !(0..classes as i64).contains(it) && !is_ignored(*it))
    }
}

/// A row of logits for each target.
fn as_rows<const D: usize, const E: usize>(
    logits: Tensor<D>,
    targets: Tensor<E, Int>,
) -> Result<(Tensor<2>, Tensor<1, Int>)> {
    let (shape, of_targets) = (logits.dims(), targets.dims());
    let fits = D == E + 1 && shape[0] == of_targets[0] && shape[2..] == of_targets[1..];
    expect(LAYER, fits, || {
        format!(
            "takes logits of shape [batch, classes, ...] and targets of shape [batch, ...], but got {shape:?} and {of_targets:?}"
        )
    })?;
    let (rows, pixels) = (
        of_targets.iter().product(),
        shape[2..].iter().product::<usize>(),
    );
    let logits = logits.reshape(Shape::new([shape[0], shape[1], pixels]));
    let logits = Tensor::<3>::swap_dims(logits, 1, 2).reshape(Shape::new([rows, shape[1]]));
    Ok((logits, targets.reshape(Shape::new([rows]))))
}

/// Zero, with the logits in the graph so that `backward` runs. Under Fusion, Burn's sum of nothing can spoil other gradients.
fn of_no_rows(logits: Tensor<2>) -> Tensor<1> {
    let zero = Tensor::<1>::zeros([1], (&logits.device().without_autodiff(), DType::F32));
    if logits.is_autodiff() && !can_attach(&plain(&logits)) {
        return logits.cast(DType::F32).sum();
    }
    // The empty logits serve as their own gradient.
    let node = Node::of([logits.into_dispatch()]).keeping(1);
    node.attach(zero.into_dispatch(), |logits, _| logits)
}
