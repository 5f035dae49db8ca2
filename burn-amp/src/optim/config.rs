//! The configs. Their settings, defaults and arithmetic are those of Burn's optimizers.

use burn::backend::DispatchTensor;
use burn::grad_clipping::GradientClippingConfig;
use burn::module::{Module, ParamGroup, ParamId};
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;

use super::FusedOptimizer;
use crate::error::Result;
use crate::ops::method::{Hyper, Method};
use crate::settings::{checked, config, positive};
use crate::{groups, walk};

config! {
    /// Settings of a fused AdamW.
    FusedAdamWConfig {
        /// The decay rate of the first moment. Default: 0.9.
        beta_1, with_beta_1: f32 = 0.9,
        /// The decay rate of the second moment. Default: 0.999.
        beta_2, with_beta_2: f32 = 0.999,
        /// Added to the denominator. Default: 1e-5, where PyTorch has 1e-8.
        epsilon, with_epsilon: f32 = 1e-5,
        /// Decoupled weight decay. Default: 1e-4, where PyTorch has 1e-2.
        weight_decay, with_weight_decay: f32 = 1e-4,
        /// Decays a weight only where the update moves it towards zero as well. Default: off.
        cautious_weight_decay, with_cautious_weight_decay: bool = false,
        /// Divides by the largest second moment so far. Default: off.
        amsgrad, with_amsgrad: bool = false,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        grad_clipping, with_grad_clipping: Option<GradientClippingConfig> = None,
    }
    and group_weight_decay: (ParamGroup, f32)
}

config! {
    /// Settings of a fused Adam.
    FusedAdamConfig {
        /// The decay rate of the first moment. Default: 0.9.
        beta_1, with_beta_1: f32 = 0.9,
        /// The decay rate of the second moment. Default: 0.999.
        beta_2, with_beta_2: f32 = 0.999,
        /// Added to the denominator. Default: 1e-5, where PyTorch has 1e-8.
        epsilon, with_epsilon: f32 = 1e-5,
        /// Divides by the largest second moment so far. Default: off.
        amsgrad, with_amsgrad: bool = false,
        /// An L2 penalty that is added to the gradient. Default: none.
        weight_decay, with_weight_decay: Option<WeightDecayConfig> = None,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        grad_clipping, with_grad_clipping: Option<GradientClippingConfig> = None,
    }
    and group_weight_decay: (ParamGroup, f32)
}

config! {
    /// Settings of a fused SGD.
    FusedSgdConfig {
        /// An L2 penalty that is added to the gradient. Default: none.
        weight_decay, with_weight_decay: Option<WeightDecayConfig> = None,
        /// Momentum, dampening and Nesterov's variant. Default: none.
        momentum, with_momentum: Option<MomentumConfig> = None,
        /// Clips each tensor by value or by its own norm, after the scaler's global clipping.
        gradient_clipping, with_gradient_clipping: Option<GradientClippingConfig> = None,
    }
    and group_weight_decay: (ParamGroup, f32)
}

macro_rules! shared_methods {
    ($($name:ident),*) => {$(
        impl $name {
            /// Gives the parameters in `group` a weight decay of their own. The last group that
            /// matches a parameter, by any of its paths, counts. One that matches none draws a warning.
            #[must_use]
            pub fn with_group_weight_decay(mut self, group: ParamGroup, weight_decay: f32) -> Self {
                self.group_weight_decay.push((group, weight_decay));
                self
            }

            /// The optimizer. If a setting is out of range, its first use returns an
            /// [`Error::InvalidSetting`](crate::Error::InvalidSetting) that names it.
            pub fn init(&self) -> FusedOptimizer {
                let recipe = self.recipe();
                FusedOptimizer::new(recipe.and_then(|it| it.grouped(&self.group_weight_decay)))
            }
        }
    )*};
}
shared_methods!(FusedAdamWConfig, FusedAdamConfig, FusedSgdConfig);

impl FusedAdamWConfig {
    fn recipe(&self) -> Result<Recipe> {
        let mut recipe = Recipe::adam(self.beta_1, self.beta_2, self.epsilon, self.amsgrad)?;
        recipe.method.decoupled = true;
        recipe.method.cautious = self.cautious_weight_decay;
        recipe.regularized(self.weight_decay, &self.grad_clipping)
    }
}

impl FusedAdamConfig {
    fn recipe(&self) -> Result<Recipe> {
        Recipe::adam(self.beta_1, self.beta_2, self.epsilon, self.amsgrad)?
            .regularized(penalty(&self.weight_decay), &self.grad_clipping)
    }
}

impl FusedSgdConfig {
    fn recipe(&self) -> Result<Recipe> {
        let mut recipe = Recipe::default();
        if let Some(config) = &self.momentum {
            let share = |field, value: f64| {
                checked(field, value, "from 0 to 1", |it| (0.0..=1.0).contains(&it))
            };
            recipe.method.moments = 1;
            recipe.method.nesterov = config.nesterov;
            recipe.hyper.beta_1 = share("momentum", config.momentum)? as f32;
            recipe.hyper.gain = (1.0 - share("dampening", config.dampening)?) as f32;
        }
        recipe.regularized(penalty(&self.weight_decay), &self.gradient_clipping)
    }
}

fn penalty(config: &Option<WeightDecayConfig>) -> f32 {
    config.as_ref().map_or(0.0, |config| config.penalty)
}

/// The checked settings of any of the three.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub method: Method,
    pub hyper: Hyper,
    weight_decay: f32,
    groups: Vec<(ParamGroup, f32)>,
}

impl Recipe {
    fn adam(beta_1: f32, beta_2: f32, epsilon: f32, amsgrad: bool) -> Result<Self> {
        let rate = |field, value: f32| {
            checked(field, value, "at least 0 and below 1", |it| {
                (0.0..1.0).contains(&it)
            })
        };
        let mut recipe = Self::default();
        recipe.method.moments = if amsgrad { 3 } else { 2 };
        recipe.hyper.beta_1 = rate("beta_1", beta_1)?;
        recipe.hyper.beta_2 = rate("beta_2", beta_2)?;
        recipe.hyper.gain = 1.0 - beta_1;
        recipe.hyper.epsilon = positive("epsilon", epsilon)?;
        Ok(recipe)
    }

    fn regularized(
        mut self,
        decay: f32,
        clipping: &Option<GradientClippingConfig>,
    ) -> Result<Self> {
        self.weight_decay = checked_decay(decay)?;
        match *clipping {
            Some(GradientClippingConfig::Value(limit)) => {
                self.method.clamp = true;
                self.hyper.clip_value = positive("grad_clipping", limit)?;
            }
            Some(GradientClippingConfig::Norm(limit)) => {
                self.hyper.clip_norm = positive("grad_clipping", limit)?;
            }
            None => {}
        }
        Ok(self)
    }

    fn grouped(mut self, groups: &[(ParamGroup, f32)]) -> Result<Self> {
        for (group, decay) in groups {
            self.groups.push((group.clone(), checked_decay(*decay)?));
        }
        Ok(self)
    }

    pub fn weight_decay(&self, id: ParamId, paths: &[String]) -> f32 {
        let mut groups = self.groups.iter().rev();
        let own = groups.find(|(group, _)| groups::selects(group, id, paths));
        own.map_or(self.weight_decay, |(_, decay)| *decay)
    }

    pub fn unmatched_groups(&self, module: &impl Module) -> Vec<String> {
        let mut places = Vec::new();
        walk::visit(module, &mut |id, path: &str, _: DispatchTensor| {
            places.push((id, path.to_owned()))
        });
        let places: Vec<_> = places
            .iter()
            .map(|(id, path)| (*id, path.as_str()))
            .collect();
        let unmatched =
            |(group, _): &_| groups::unmatched("with_group_weight_decay", group, &places);
        self.groups.iter().filter_map(unmatched).collect()
    }
}

fn checked_decay(decay: f32) -> Result<f32> {
    let valid = |decay: f32| decay.is_finite() && decay >= 0.0;
    checked("weight_decay", decay, "finite and not negative", valid)
}
