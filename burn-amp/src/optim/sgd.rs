//! SGD, with the settings, defaults and arithmetic of Burn's.

use burn::grad_clipping::GradientClippingConfig;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;

use super::config::{Recipe, optimizer_config};
use super::formula::*;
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
        let share = |field, value: f64| {
            checked(field, value, "from 0 to 1", |it| (0.0..=1.0).contains(&it))
        };
        let recipe = match &self.momentum {
            Some(config) => {
                let sgd = Sgd {
                    momentum: share("momentum", config.momentum)? as f32,
                    gain: (1.0 - share("dampening", config.dampening)?) as f32,
                    nesterov: config.nesterov.into(),
                };
                Recipe::new(sgd, &["momentum.velocity"])
            }
            None => Recipe::new(
                Sgd {
                    gain: 1.0,
                    ..Sgd::default()
                },
                &[],
            ),
        };
        let penalty = self.weight_decay.as_ref().map_or(0.0, |it| it.penalty);
        recipe.regularized(penalty, &self.gradient_clipping)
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
        let direction = select(
            this.nesterov == 0.0,
            it.moment_1,
            grad + it.moment_1 * this.momentum,
        );
        it.weight -= direction * rates.step_size;
    }
}
