//! Looks into single batches: the audit before a run, and the diagnosis after a divergence.

use anyhow::Result;
use burn::module::Module;
use burn::tensor::Tensor;
use burn_amp::MixedPrecision;

use super::program::say;

/// Prints the findings, and returns how many there are.
pub fn audit<N: Module>(
    model: &MixedPrecision<N>,
    loss_of: impl Fn(&MixedPrecision<N>) -> Tensor<1>,
) -> Result<usize> {
    let audit = model.audit(loss_of)?;
    for finding in audit.findings() {
        say(format_args!("audit: {finding}"));
    }
    if audit.findings().is_empty() {
        say(format_args!(
            "audit: in the first batch, {} agrees with f32",
            model.precision()
        ));
    }
    Ok(audit.findings().len())
}

/// Replays `batches` until one fails. Each is the number of a step, counted from 0, and samples of that.
pub fn diagnosis<N: Module>(
    model: &MixedPrecision<N>,
    batches: Vec<(usize, Vec<usize>)>,
    loss_of: impl Fn(&MixedPrecision<N>, usize, &[usize]) -> Tensor<1>,
) -> String {
    for (step, samples) in batches {
        match model.diagnose(|model| loss_of(model, step, &samples)) {
            Ok(Some(found)) => {
                return format!(
                    "The batch of step {} has the samples {samples:?}.\n{found}",
                    step + 1
                );
            }
            Ok(None) => {}
            Err(error) => return format!("There is no diagnosis: {error}"),
        }
    }
    "In a replay, the batches of the first bad step and of the last are finite.".to_owned()
}
