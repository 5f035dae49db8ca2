//! BatchNorm's passes, and their place in Burn's autodiff graph. [`rows`] has those of the other two layers.
//!
//! The input, the output and their gradients are `[batch, channels, ...]` in one type, and never empty.
//! Everything else is an f32 vector with a value per channel.

#[cfg(feature = "kernels")]
mod kernels;
mod passes;
mod portable;
#[cfg(feature = "serve")]
pub mod remote;
pub mod rows;
mod shared;
mod types;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension::autodiff::{Node, can_attach};
use burn_amp_core::extension::{self, Route, Tensors, counted, pass, plain, without_nan};
use burn_amp_core::norms::is_weightless;

pub use portable::with_statistics;
pub use types::{Forward, Running};

use crate::settings::LIBRARY;
use types::Backward;

/// `input` and the parameters are on one autodiff device, and `running` on the same one without autodiff.
pub fn train<const D: usize>(
    op: Forward,
    input: Tensor<D>,
    [gamma, beta]: [Tensor<1>; 2],
    running: Running,
) -> (Tensor<D>, Running) {
    let mut inputs = vec![plain(&input), plain(&gamma), plain(&beta)];
    if extension::route(&op, &inputs[0]) == Route::Fallback {
        // Burn differentiates each operation.
        warn_if_gpu(&running.mean.device());
        let (output, _, running) = portable::forward(op, input, [gamma, beta], running);
        return (output, running);
    }
    inputs.extend(running.into_tensors());
    let [output, mean, inv_std, running @ ..] = pass::<6>(op, inputs);

    let backward = move |mut kept: Tensors, upstream| {
        kept.insert(1, upstream);
        kept.extend([mean, inv_std]);
        pass::<3>(Backward, kept)
    };
    let output = node(input, gamma, beta).attach(output, backward);
    (output, Running::from_tensors(running))
}

/// A pass's place in the graph.
fn node<const D: usize>(input: Tensor<D>, gamma: Tensor<1>, beta: Tensor<1>) -> Node {
    let [gamma, beta] = [gamma, beta].map(Tensor::into_dispatch);
    Node::of([input.into_dispatch(), gamma, beta]).keeping(2)
}

/// A replica's [totals](shared) of the forward pass.
pub fn totals<const D: usize>(input: &Tensor<D>) -> Tensor<1> {
    if input.shape().num_elements() == 0 {
        let len = types::PER_CHANNEL * input.dims()[1];
        return Tensor::zeros([len], (&input.device().without_autodiff(), DType::F32));
    }
    let [totals] = pass(types::Totals, vec![plain(input)]);
    Tensor::from_dispatch(totals)
}

/// From the totals of all replicas, which have so many `values`: the mean and inverse deviation, and the new running state.
pub fn merge(
    settings: Forward,
    totals: Tensor<1>,
    values: usize,
    running: Running,
) -> ([Tensor<1>; 2], Running) {
    let inputs = std::iter::once(totals.into_dispatch()).chain(running.into_tensors());
    let values = values as f32;
    let [mean, inv_std, running @ ..] =
        pass::<5>(types::Merge { settings, values }, inputs.collect());
    let statistics = [mean, inv_std].map(Tensor::from_dispatch);
    (statistics, Running::from_tensors(running))
}

/// The pass of a replica in a group, with what [`merge`] gave. From its totals of the backward pass, `exchange` gives those of all.
///
/// `None` if this build cannot name the backend, which a node in Burn's graph needs.
pub fn normalize<const D: usize>(
    input: Tensor<D>,
    [gamma, beta]: [Tensor<1>; 2],
    statistics: [Tensor<1>; 2],
    values: usize,
    exchange: impl Fn(Tensor<1>) -> Tensor<1> + Send + Sync + 'static,
) -> Option<Tensor<D>> {
    let (statistics, values) = (statistics.map(Tensor::into_dispatch), values as f32);
    let inputs = [plain(&input), plain(&gamma), plain(&beta)];
    let [output] = pass(types::Normalize, [&inputs[..], &statistics].concat());

    let backward = move |kept: Tensors, mut upstream: DispatchTensor| {
        if is_weightless() {
            upstream = without_nan(upstream);
        }
        let ([input, gamma], [mean, inv_std]) = (counted(kept), statistics);
        let summed = vec![input.clone(), upstream.clone(), mean.clone()];
        let [own] = pass(types::Totals, summed);
        let all = exchange(Tensor::from_dispatch(own.clone())).into_dispatch();
        let inputs = vec![input, upstream, gamma, mean, inv_std, own, all];
        pass::<3>(types::Gradients { values }, inputs)
    };
    can_attach(&output).then(|| node(input, gamma, beta).attach(output, backward))
}

fn warn_if_gpu(device: &Device) {
    if let Some(reason) = extension::why_no_kernels(device, LIBRARY) {
        LIBRARY.warn_once(format!(
            "{device:?} runs its norms without the fused kernels, which is slower and takes more memory: {reason}"
        ));
    }
}
