//! SGD, with the settings, defaults and arithmetic of Burn's.

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;

use super::config::optimizer_config;
use super::formula::*;
use super::recipe::Recipe;
use crate::error::Result;
use crate::settings::checked;

optimizer_config! {
    /// Settings of a fused SGD.
    FusedSgdConfig {
        /// An L2 penalty that is added to the gradient. Default: none.
        weight_decay: Option<WeightDecayConfig> = None => with_weight_decay,
        /// Momentum, dampening and Nesterov's variant. Default: none.
        momentum: Option<MomentumConfig> = None => with_momentum,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        gradient_clipping: Option<GradientClippingConfig> = None => with_gradient_clipping,
    }
}

impl FusedSgdConfig {
    fn recipe(&self) -> Result<Recipe> {
        let is_share = |value: f64| (0.0..=1.0).contains(&value);
        let share = |field, value| checked(field, value, "from 0 to 1", is_share);
        let (mut sgd, mut moments) = (Sgd::default(), &[][..]);
        sgd.gain = 1.0;
        if let Some(config) = &self.momentum {
            sgd.momentum = share("momentum", config.momentum)? as f32;
            sgd.gain = (1.0 - share("dampening", config.dampening)?) as f32;
            (sgd.nesterov, moments) = (config.nesterov.into(), &["momentum.velocity"]);
        }
        let penalty = self.weight_decay.as_ref().map_or(0.0, |it| it.penalty);
        Recipe::new(sgd, moments).regularized(penalty, &self.gradient_clipping)
    }
}

numbers! {
    Sgd, SgdLaunch {
        momentum,
        /// The share of the gradient that enters the velocity.
        gain,
        nesterov,
    }
}

#[cfg_attr(feature = "kernels", cube)]
impl Formula for Sgd {
    fn schedule(this: &Self, lr: f32, step: u32) -> (f32, f32) {
        // The velocity starts from the first gradient, undamped.
        (lr, select(step == 1, 1.0f32, this.gain))
    }

    #[inline(always)]
    fn update(this: &Self, rates: &Rates, it: &mut Element) {
        let grad = it.grad + it.weight * rates.weight_decay;
        it.moment_1 = it.moment_1 * this.momentum + grad * rates.correction;
        let ahead = grad + it.moment_1 * this.momentum;
        let direction = select(this.nesterov == 0.0, it.moment_1, ahead);
        it.weight -= direction * rates.step_size;
    }
}
