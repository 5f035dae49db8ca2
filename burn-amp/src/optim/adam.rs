//! Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019), with the settings, defaults and arithmetic of Burn's.

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::decay::WeightDecayConfig;

use super::config::optimizer_config;
use super::formula::*;
use super::recipe::{Recipe, decay_rate};
use crate::error::Result;
use crate::settings::positive;

optimizer_config! {
    /// Settings of a fused AdamW, as in `FusedAdamWConfig::new().with_weight_decay(0.1).init()`.
    FusedAdamWConfig {
        /// The decay rate of the first moment. Default: 0.9.
        beta_1: f32 = 0.9 => with_beta_1,
        /// The decay rate of the second moment. Default: 0.999.
        beta_2: f32 = 0.999 => with_beta_2,
        /// Added to the denominator. Default: 1e-5, where PyTorch has 1e-8.
        epsilon: f32 = 1e-5 => with_epsilon,
        /// Decoupled weight decay. Default: 1e-4, where PyTorch has 1e-2.
        weight_decay: f32 = 1e-4 => with_weight_decay,
        /// Decays a weight only where the update moves it towards zero as well. Default: off.
        cautious_weight_decay: bool = false => with_cautious_weight_decay,
        /// Divides by the largest second moment so far. Default: off.
        amsgrad: bool = false => with_amsgrad,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        grad_clipping: Option<GradientClippingConfig> = None => with_grad_clipping,
    }
}

optimizer_config! {
    /// Settings of a fused Adam, as in `FusedAdamConfig::new().with_beta_2(0.95).init()`.
    FusedAdamConfig {
        /// The decay rate of the first moment. Default: 0.9.
        beta_1: f32 = 0.9 => with_beta_1,
        /// The decay rate of the second moment. Default: 0.999.
        beta_2: f32 = 0.999 => with_beta_2,
        /// Added to the denominator. Default: 1e-5, where PyTorch has 1e-8.
        epsilon: f32 = 1e-5 => with_epsilon,
        /// Divides by the largest second moment so far. Default: off.
        amsgrad: bool = false => with_amsgrad,
        /// An L2 penalty that is added to the gradient. Default: none.
        weight_decay: Option<WeightDecayConfig> = None => with_weight_decay,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        grad_clipping: Option<GradientClippingConfig> = None => with_grad_clipping,
    }
}

impl FusedAdamWConfig {
    fn recipe(&self) -> Result<Recipe> {
        let adam = Adam {
            decoupled: 1.0,
            cautious: self.cautious_weight_decay.into(),
            ..Adam::new(self.beta_1, self.beta_2, self.epsilon)?
        };
        adam.recipe(self.amsgrad)
            .regularized(self.weight_decay, &self.grad_clipping)
    }
}

impl FusedAdamConfig {
    fn recipe(&self) -> Result<Recipe> {
        let penalty = self.weight_decay.as_ref().map_or(0.0, |it| it.penalty);
        let adam = Adam::new(self.beta_1, self.beta_2, self.epsilon)?;
        adam.recipe(self.amsgrad)
            .regularized(penalty, &self.grad_clipping)
    }
}

numbers! {
    Adam, AdamLaunch {
        beta_1,
        beta_2,
        epsilon,
        /// Weight decay acts on the weight, and not through the gradient.
        decoupled,
        /// It acts only where the weight and the first moment have the same sign.
        cautious,
    }
}

impl Adam {
    fn new(beta_1: f32, beta_2: f32, epsilon: f32) -> Result<Self> {
        Ok(Self {
            beta_1: decay_rate("beta_1", beta_1)?,
            beta_2: decay_rate("beta_2", beta_2)?,
            epsilon: positive("epsilon", epsilon)?,
            ..Self::default()
        })
    }

    fn recipe(self, amsgrad: bool) -> Recipe {
        const MOMENTS: &[&str] = &[
            "momentum.moment_1",
            "momentum.moment_2",
            "momentum.max_moment_2",
        ];
        Recipe {
            time: Some("momentum.time"),
            squares: true,
            ..Recipe::new(self, &MOMENTS[..2 + usize::from(amsgrad)])
        }
    }
}

#[cfg_attr(feature = "kernels", cube)]
impl Formula for Adam {
    fn schedule(this: &Self, lr: f32, step: u32) -> (f32, f32) {
        let step_size = lr / (1.0 - power(this.beta_1, step));
        (step_size, 1.0 / (1.0 - power(this.beta_2, step)).sqrt())
    }

    #[inline(always)]
    fn update(this: &Self, rates: &Rates, it: &mut Element) {
        let grad = it.grad + it.weight * (rates.weight_decay * (1.0 - this.decoupled));
        it.moment_1 = it.moment_1 * this.beta_1 + grad * (1.0 - this.beta_1);
        it.moment_2 = it.moment_2 * this.beta_2 + grad * grad * (1.0 - this.beta_2);
        it.moment_3 = it.moment_2.max(it.moment_3);
        let direction = it.moment_1 / (it.moment_3.sqrt() * rates.correction + this.epsilon);

        let decay = rates.lr * rates.weight_decay * this.decoupled;
        let opposed = decay * (1.0 - this.cautious);
        // CubeCL's CUDA compiler cannot compare two booleans.
        let decay = select(
            it.weight >= 0.0,
            select(it.moment_1 >= 0.0, decay, opposed),
            select(it.moment_1 >= 0.0, opposed, decay),
        );
        it.weight = it.weight - it.weight * decay - direction * rates.step_size;
    }
}
