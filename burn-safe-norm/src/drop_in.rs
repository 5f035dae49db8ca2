//! What lets BatchNorm stand in for Burn's: the conversion, and the same display.

use burn::module::{Content, DisplaySettings, Module, ModuleDisplay, ModuleMapper, Param};
use burn::tensor::{DType, Tensor};
use burn_amp_core::KeepF32;

use crate::layer::BatchNorm;
use crate::settings::MIN_VALUES;

/// Keeps the parameters with their ids, the running statistics, the settings and a `freeze`. The
/// statistics are copied, so a clone of Burn's layer does not see this one's updates.
/// Half-precision values become f32.
impl From<burn::nn::BatchNorm> for BatchNorm {
    fn from(layer: burn::nn::BatchNorm) -> Self {
        // Both calls take in pending updates, and return a state of its own under the same id.
        let autodiff = layer.running_mean.value().is_autodiff();
        let states = [layer.running_mean, layer.running_var];
        let [running_mean, running_var] = states.map(|state| match autodiff {
            true => state.valid().train(),
            false => state.valid(),
        });
        Self {
            gamma: layer.gamma,
            beta: layer.beta,
            training: layer.training,
            running_mean,
            running_var,
            momentum: layer.momentum,
            epsilon: layer.epsilon,
            min_values: MIN_VALUES,
            unbiased_running_var: false,
            keep_f32: KeepF32,
            history: Default::default(),
        }
        .map(&mut Widen)
    }
}

struct Widen;

impl ModuleMapper for Widen {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| match tensor.dtype() {
            DType::F32 => tensor,
            _ => {
                let trained = tensor.is_require_grad();
                tensor.cast(DType::F32).detach().set_require_grad(trained)
            }
        })
    }
}

/// With the default settings it reads as Burn's layer does.
impl ModuleDisplay for BatchNorm {
    fn custom_settings(&self) -> Option<DisplaySettings> {
        Some(DisplaySettings::new().with_new_line_after_attribute(false))
    }

    fn custom_content(&self, mut content: Content) -> Option<Content> {
        content = content.add("num_features", &self.gamma.dims()[0]);
        for (name, value) in [("momentum", self.momentum), ("epsilon", self.epsilon)] {
            content = content.add(name, &value);
        }
        if self.min_values != MIN_VALUES {
            content = content.add("min_values", &self.min_values);
        }
        if self.unbiased_running_var {
            content = content.add("unbiased_running_var", &true);
        }
        if !self.training.is_enabled() {
            content = content.add("training", &self.training);
        }
        Some(content)
    }
}
