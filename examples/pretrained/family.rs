//! What differs between two kinds of language model.

use anyhow::{Result, ensure};
use burn::module::Module;
use burn::tensor::{Device, Int, Tensor};
use burn_amp::CrossEntropyLoss;
use burn_store::{ModuleAdapter, SafetensorsStore};
use serde_json::Value;

/// The sizes that the shared code needs.
pub struct Extent {
    pub vocabulary: usize,
    pub positions: usize,
    pub width: usize,
}

/// A model's settings, from its `config.json` and the flags.
pub trait Family: Sync {
    type Net: Module;

    fn extent(&self) -> Extent;
    /// With weights that are yet to be loaded, for sequences up to this `length`.
    fn net(&self, length: usize, device: &Device) -> Self::Net;

    /// Gives a file's tensors the network's names and layouts, and then takes them through `cast`.
    fn reading(store: SafetensorsStore, cast: impl ModuleAdapter + 'static) -> SafetensorsStore;
    /// The other way.
    fn writing(store: SafetensorsStore) -> SafetensorsStore;
    /// Whether a file may have this tensor, which the network has no use for.
    fn is_spare(name: &str) -> bool;

    /// From `[batch, length]` to `[batch, length, width]`.
    fn hidden(net: &Self::Net, tokens: Tensor<2, Int>) -> Tensor<3>;
    /// From rows of that to `[rows, vocabulary]`.
    fn logits(net: &Self::Net, hidden: Tensor<2>) -> Tensor<2>;

    fn loss(net: &Self::Net, hidden: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        CrossEntropyLoss::new(None, &hidden.device()).forward(Self::logits(net, hidden), targets)
    }

    /// Whether [`adapted`](Self::adapted) freezes the pretrained weights.
    fn has_adapters(&self) -> bool {
        false
    }

    /// The loaded network as it is trained.
    fn adapted(&self, net: Self::Net, _seed: u64) -> Self::Net {
        net
    }
}

/// Fails unless each of these settings is missing from `config`, or has one of the values that the trainer implements.
pub fn expect_settings(config: &Value, implemented: &[(&str, &[Value])]) -> Result<()> {
    for (name, values) in implemented {
        let found = config.get(name).unwrap_or(&values[0]);
        ensure!(
            values.contains(found),
            "its `{name}` is {found}, and this trainer has only {}",
            values[0]
        );
    }
    Ok(())
}

/// Fails unless the `counts` and the number of `layers` are those of some model, and the `shares` are from 0 to below 1.
pub fn expect_ranges(counts: &[usize], layers: usize, shares: &[f64]) -> Result<()> {
    ensure!(
        counts.iter().all(|it| (1..1 << 24).contains(it)) && layers < 1 << 12,
        "a size is zero, or far too large"
    );
    ensure!(
        shares.iter().all(|it| (0.0..1.0).contains(it)),
        "a dropout or the epsilon is not from 0 to below 1"
    );
    Ok(())
}
