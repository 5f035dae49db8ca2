//! The passes of a replica in a group. They use the kernels of the plain passes, with every replica's totals in place of the
//! threads' partial results.

use burn::tensor::DType;
use burn_amp_core::extension::launch::{bind, blank, units};
use burn_amp_core::extension::{Buffers, counted};
use burn_cubecl::kernel::into_contiguous;
use cubecl::prelude::*;

use super::layout::Layout;
use super::merge::{self, Partial, Partials, Teams};
use super::{backward, forward};
use crate::ops::types::{Gradients, Merge, Normalize, PER_CHANNEL, Totals};

/// Merges each channel's partial results into one.
#[cube(launch_unchecked)]
pub fn condense(
    partials: &[Partial],
    totals: &mut [Partial],
    teams: Teams,
    count: f32,
    #[comptime] moments: bool,
) {
    let total = merge::total(partials, &teams, moments);
    if total.leads {
        let mut partial = Partial::new(0.0);
        partial.insert(0usize, total.first);
        partial.insert(1usize, total.second);
        partial.insert(2usize, count);
        totals[total.channel] = partial;
    }
}

pub fn totals(_: &Totals, mut inputs: Buffers) -> Buffers {
    let input = inputs.remove(0);
    let (channels, moments) = (input.meta.shape()[1], inputs.is_empty());
    let totals = blank(&input, [PER_CHANNEL * channels], DType::F32);
    let count = input.meta.num_elements() / channels;
    let partials = match <[_; 2]>::try_from(inputs) {
        Ok([upstream, mean]) => {
            backward::launch_sums(&Layout::of([input, upstream]), &into_contiguous(mean))
        }
        Err(_) => forward::launch_moments(&Layout::of([input])),
    };
    let count = if moments { count as f32 } else { 0.0 };
    // SAFETY: there is a total for each channel.
    unsafe {
        condense::launch_unchecked(
            &totals.client,
            partials.grid(),
            units(),
            partials.bind(),
            bind(&totals),
            partials.teams(),
            count,
            moments,
        );
    }
    vec![totals]
}

pub fn merge(op: &Merge, inputs: Buffers) -> Buffers {
    let [totals, running @ ..] = counted::<_, 4>(inputs).map(into_contiguous);
    let partials = Partials::of_replicas(totals, running[0].meta.num_elements());
    forward::launch_statistics(op.settings, &partials, op.values, &running).into()
}

pub fn normalize(_: &Normalize, inputs: Buffers) -> Buffers {
    let [input, vectors @ ..] = counted::<_, 5>(inputs);
    let (layout, vectors) = (Layout::of([input]), vectors.map(into_contiguous));
    vec![forward::launch_normalize(&layout, vectors.each_ref())]
}

pub fn gradients(op: &Gradients, inputs: Buffers) -> Buffers {
    let [input, upstream, vectors @ ..] = counted::<_, 7>(inputs);
    let [gamma, mean, inv_std, own, all] = vectors.map(into_contiguous);
    let [own, all] = [own, all].map(|totals| {
        let partials = Partials::of_replicas(totals, gamma.meta.num_elements());
        backward::launch_terms(&partials, [&gamma, &inv_std], op.values)
    });
    let [gamma_grad, beta_grad, ..] = own.views;
    let input_grad = backward::launch_input_grad(&Layout::of([input, upstream]), &mean, &all);
    vec![input_grad, gamma_grad, beta_grad]
}
