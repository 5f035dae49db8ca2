//! What the configs of all fused optimizers have in common.

/// Declares an optimizer's config, which then needs a method `recipe`.
macro_rules! optimizer_config {
    ($(#[$doc:meta])* $name:ident { $($fields:tt)* }) => {
        burn_amp_core::config! {
            $(#[$doc])*
            $name() version 2 {
                $($fields)*
                group_weight_decay: Vec<(burn::module::ParamGroup, f32)> = Vec::new(),
                /// Keeps each moment in 8 bits, and of each master only the 16 that its half weight lacks. With AdamW that makes
                /// about 8 bytes per parameter in all, and not 16. Records are the same either way. Default: off.
                compact_state: bool = false => with_compact_state; since 2,
            }
        }

        impl $name {
            /// Gives the parameters in `group` a weight decay of their own. The last group that
            /// matches a parameter, by any of its paths, counts. One that matches none draws a warning.
            #[must_use]
            pub fn with_group_weight_decay(mut self, group: burn::module::ParamGroup, weight_decay: f32) -> Self {
                self.group_weight_decay.push((group, weight_decay));
                self
            }

            /// The optimizer. If a setting is out of range, its first use returns an
            /// [`Error::InvalidSetting`](crate::Error::InvalidSetting) that names it.
            pub fn init(&self) -> super::FusedOptimizer {
                let recipe = self.recipe().map(|it| Recipe { compact: self.compact_state, settings: crate::settings::listed(self), ..it });
                super::FusedOptimizer::new(recipe.and_then(|it| it.grouped(&self.group_weight_decay)))
            }
        }
    };
}
pub(super) use optimizer_config;
