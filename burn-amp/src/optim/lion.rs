//! Lion (Chen et al., 2023), with the settings, defaults and arithmetic of Burn's.

use burn::grad_clipping::GradientClippingConfig;

use super::config::optimizer_config;
use super::formula::*;
use super::recipe::{Recipe, decay_rate};
use crate::error::Result;

optimizer_config! {
    /// Settings of a fused Lion. It moves each weight by the learning rate, whatever the gradient's size, so
    /// give it a third to a tenth of AdamW's rate. It keeps one moment where AdamW has two.
    FusedLionConfig {
        /// The moment's share in the direction of an update. Default: 0.9.
        beta_1: f32 = 0.9 => with_beta_1,
        /// The decay rate of the moment. Default: 0.99.
        beta_2: f32 = 0.99 => with_beta_2,
        /// Decoupled weight decay. Default: 0.
        weight_decay: f32 = 0.0 => with_weight_decay,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        grad_clipping: Option<GradientClippingConfig> = None => with_grad_clipping,
    }
}

impl FusedLionConfig {
    fn recipe(&self) -> Result<Recipe> {
        let lion = Lion {
            beta_1: decay_rate("beta_1", self.beta_1)?,
            beta_2: decay_rate("beta_2", self.beta_2)?,
        };
        Recipe::new(lion, &["momentum"]).regularized(self.weight_decay, &self.grad_clipping)
    }
}

numbers! {
    Lion, LionLaunch {
        beta_1,
        beta_2,
    }
}

#[cfg_attr(feature = "kernels", cube)]
impl Formula for Lion {
    fn schedule(_this: &Self, lr: f32, _step: u32) -> (f32, f32) {
        (lr, 1.0f32)
    }

    #[inline(always)]
    fn update(this: &Self, rates: &Rates, it: &mut Element) {
        let blend = it.moment_1 * this.beta_1 + it.grad * (1.0 - this.beta_1);
        let sign = select(blend > 0.0, 1.0f32, select(blend < 0.0, -1.0f32, 0.0f32));
        it.moment_1 = it.moment_1 * this.beta_2 + it.grad * (1.0 - this.beta_2);
        it.weight =
            it.weight - it.weight * (rates.lr * rates.weight_decay) - sign * rates.step_size;
    }
}
