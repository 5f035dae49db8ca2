//! How much of half's range each gradient uses.

use std::fmt;

use burn::tensor::DType;

use super::LossScaler;
use crate::device::tensor::{flatten, read_floats};
use crate::dtype::Precision;
use crate::error::Result;
use crate::gradients::ScaledGradients;

/// What [`LossScaler::ranges`] finds. It prints as a table.
#[derive(Clone, Debug)]
pub struct RangeReport {
    precision: Precision,
    scale: f32,
    gradients: Vec<GradientRange>,
}

/// One parameter's gradient, times the loss scale, in the type that the model computes it in.
#[derive(Clone, Debug)]
pub struct GradientRange {
    path: String,
    largest: f32,
    headroom_bits: Option<f32>,
    zero_share: f32,
    subnormal_share: f32,
}

impl LossScaler {
    /// How near each of `grads` is to overflowing and to vanishing. This copies them to the host, so ask only now and then.
    /// Gradients that have been unscaled or accumulated are taken at the current scale.
    ///
    #[doc = crate::example::start!()]
    /// # let loss = model.forward(model.cast(Tensor::<2>::ones([1, 2], &device))).cast(DType::F32) * 0.01;
    /// let grads = model.backward(loss);
    /// println!("{}", model.scaler().ranges(&grads)?);
    /// # Ok::<_, Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the backward pass or the device has failed.
    pub fn ranges(&self, grads: &ScaledGradients) -> Result<RangeReport> {
        grads.check_fault()?;
        let scale = read_floats(grads.scale.clone().unwrap_or_else(|| self.scale()))?[0];
        let factor = match grads.scale {
            Some(_) => 1.0,
            None => scale / grads.excess() as f32,
        };
        let (precision, mut gradients) = (self.stepper.scaler.precision, Vec::new());
        // Under autocast every parameter is f32, and its gradient may still have been in half.
        let has_halves = grads.entries.iter().any(|it| it.param.dtype != DType::F32);
        for entry in grads.own() {
            let is_kept = has_halves && entry.param.dtype == DType::F32;
            let own = if is_kept { Precision::F32 } else { precision };
            if let Some(grad) = entry.grad.clone() {
                let values = read_floats(flatten(grad))?.into_iter();
                let sizes = values.map(|value| value.abs() * factor);
                gradients.push(GradientRange::of(entry.param.path(), sizes, own));
            }
        }
        Ok(RangeReport {
            precision,
            scale,
            gradients,
        })
    }
}

impl RangeReport {
    /// The loss scale that the values include.
    pub fn scale(&self) -> f32 {
        self.scale
    }

    /// Each parameter that has a gradient, in the module's order.
    pub fn gradients(&self) -> &[GradientRange] {
        &self.gradients
    }
}

impl GradientRange {
    fn of(path: &str, sizes: impl ExactSizeIterator<Item = f32>, precision: Precision) -> Self {
        let (count, (normal, subnormal)) = (sizes.len() as f64, precision.smallest());
        let (mut largest, mut zeros, mut subnormals) = (0, 0u32, 0u32);
        for size in sizes {
            largest = size.abs().to_bits().max(largest);
            let vanishes = size <= subnormal / 2.0;
            zeros += u32::from(vanishes);
            subnormals += u32::from(!vanishes && size < normal);
        }
        let largest = f32::from_bits(largest);
        Self {
            path: path.to_owned(),
            largest,
            headroom_bits: precision.bits_above(largest),
            zero_share: (f64::from(zeros) / count) as f32,
            subnormal_share: (f64::from(subnormals) / count) as f32,
        }
    }

    /// The parameter's path in the module.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The largest size of a value. It is NaN if one is.
    pub fn largest(&self) -> f32 {
        self.largest
    }

    /// How often that could be doubled without an overflow. `None` if it is zero or not finite.
    pub fn headroom_bits(&self) -> Option<f32> {
        self.headroom_bits
    }

    /// The share of values that are zero, from 0 to 1.
    pub fn zero_share(&self) -> f32 {
        self.zero_share
    }

    /// The share that are subnormal, and so have lost digits.
    pub fn subnormal_share(&self) -> f32 {
        self.subnormal_share
    }
}

impl fmt::Display for RangeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths = self.gradients.iter().map(|it| it.path.chars().count());
        let width = paths.fold("parameter".len(), usize::max);
        let (precision, scale, heading) = (self.precision, self.scale, "parameter");
        writeln!(f, "gradients in {precision} at a loss scale of {scale}")?;
        write!(
            f,
            "{heading:width$}   largest  bits left    zero  subnormal"
        )?;
        for row in &self.gradients {
            let bits = row.headroom_bits.map(|bits| format!("{bits:.1}"));
            let (path, largest, bits) = (&row.path, row.largest, bits.as_deref().unwrap_or("-"));
            let (zero, subnormal) = (100.0 * row.zero_share, 100.0 * row.subnormal_share);
            write!(f, "\n{path:width$}  {largest:8.2e}  {bits:>9}")?;
            write!(f, "  {zero:5.1}%  {subnormal:8.1}%")?;
        }
        Ok(())
    }
}
