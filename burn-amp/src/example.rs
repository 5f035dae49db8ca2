//! What the examples in the documentation take for granted.

/// Opens an example, with hidden lines that make a `device`, a `net`, a `model` in f16 around it, and an `optim`.
macro_rules! start {
    () => {
        "```
# use burn::{module::Module, nn::{Linear, LinearConfig}, tensor::{DType, Tensor}};
# use burn_amp::*;
# let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
# let net = LinearConfig::new(2, 1).init(&device);
# let mut model = MixedPrecisionConfig::new(Precision::F16).init(net.clone())?;
# let mut optim = FusedAdamWConfig::new().init();"
    };
}
pub(crate) use start;
