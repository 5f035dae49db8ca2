//! How a step moves an average. As the scale rule, this is ordinary Rust that also becomes part of the kernels.
//!
//! After `n` applied steps, the weight of step `k` counts `decay^(n - k)` times as much as the latest. A parameter without a gradient
//! keeps its value, so its average catches up with those steps when it is next moved or read.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::DType;
use burn_amp_core::extension::{Fallible, counted};
#[cfg(feature = "kernels")]
use cubecl::prelude::*;
use serde::{Deserialize, Serialize};

use crate::device::tensor::{device_of, flatten, from_floats, read_floats, read_words, unflatten};
#[cfg(not(feature = "kernels"))]
use crate::optim::formula::select;

const EXPONENT: u32 = 0x7f80_0000;
const LAST_BIT: f32 = f32::EPSILON;

/// One parameter's numbers for one step.
#[derive(Clone, Copy, Default)]
#[cfg_attr(feature = "kernels", derive(CubeType))]
pub struct Shares {
    /// Of the old weight, for the steps that the parameter has sat out.
    pub idle: f32,
    /// Of the new weight.
    pub latest: f32,
    /// From -0.5 to 0.5. From step to step it turns by the golden ratio.
    pub dither: f32,
}

/// `1 - (1 - rate)^steps`, without a subtraction that would cost a small rate its digits.
#[cfg_attr(feature = "kernels", cube)]
fn mass(rate: f32, steps: u32) -> f32 {
    let mut total = 0.0f32;
    let mut doubled = rate;
    let mut rest = steps;
    while rest != 0 {
        if rest & 1 == 1 {
            total += doubled * (1.0 - total);
        }
        doubled *= 2.0 - doubled;
        rest >>= 1;
    }
    total
}

/// For the applied step `now`, counted from 1, and an average that was last moved by the earlier step `since`, or by none.
#[cfg_attr(feature = "kernels", cube)]
pub fn shares(rate: f32, since: u32, now: u32) -> Shares {
    let mut idle = 1.0f32;
    let mut latest = 1.0f32;
    if since != 0 {
        idle = mass(rate, now - 1 - since) / mass(rate, now - 1);
    }
    if now > 1 {
        latest = rate / mass(rate, now);
    }
    let turn = ((now & 0xffff) * 40_503) & 0xffff;
    Shares {
        idle,
        latest,
        dither: (turn as f32 + 0.5) / 65_536.0 - 0.5,
    }
}

/// The average after a step has taken the weight from `old` to `new`. It rounds up or down in proportion, since rounding to
/// the nearest would lose every change below half of its last bit.
#[cfg_attr(feature = "kernels", cube)]
#[inline(always)]
pub fn blend(average: f32, old: f32, new: f32, shares: &Shares) -> f32 {
    let caught_up = (old - average) * shares.idle;
    let change = caught_up + (new - average - caught_up) * shares.latest;
    let last_bit = f32::from_bits(average.to_bits() & EXPONENT) * LAST_BIT;
    let moved = select(
        change == 0.0,
        average,
        average + (change + last_bit * shares.dither),
    );
    select(shares.latest == 1.0, new, moved)
}

/// [`blend`] for one tensor that no fused update moves. It changes nothing unless `now` is after `since`.
///
/// - In: the average, the old values and the new, all in f32; then `since` and `now`, as one word each.
/// - Out: the average.
#[derive(Serialize, Deserialize)]
pub struct Blend {
    pub rate: f32,
}

burn_amp_core::operation!(Blend, "burn_amp::blend", |op, inputs| {
    outputs: [(inputs[0].shape(), DType::F32)],
    portable: [on_host(op.rate, counted(inputs))?],
    fits: |hardware, average| burn_amp_core::extension::launch::fits(hardware, average),
    launch: [kernel::launch(op.rate, counted(inputs))],
    accept: {
        use burn_amp_core::extension::{remote, vector};
        let (values, word) = ((remote::leading(&inputs, 1)?.0, DType::F32), vector(1, DType::I32));
        let inputs = remote::conform(inputs, &[vec![values; 3], vec![word; 2]].concat())?;
        match inputs[3..].iter().all(|it| it.dtype() == DType::I32) {
            true => Ok(inputs),
            false => Err("a count of steps is not i32".to_owned()),
        }
    },
});

fn on_host(
    rate: f32,
    [average, old, new, since, now]: [DispatchTensor; 5],
) -> Fallible<DispatchTensor> {
    let (since, now) = (read_words(since)?[0], read_words(now)?[0]);
    if now <= since {
        return Ok(average);
    }
    let (shape, device, shares) = (
        average.shape(),
        device_of(&average),
        shares(rate, since, now),
    );
    let [averages, old, new] = [average, old, new].map(|it| read_floats(flatten(it)));
    let mut averages = averages?;
    for ((average, old), new) in averages.iter_mut().zip(old?).zip(new?) {
        *average = blend(*average, old, new, &shares);
    }
    Ok(unflatten(from_floats(averages, &device), shape))
}

#[cfg(feature = "kernels")]
pub mod kernel {
    use burn::tensor::DType;
    use burn_amp_core::extension::launch::{bind, blank, grid, packed, thread_index, units};
    use burn_cubecl::tensor::CubeTensor;
    use cubecl::prelude::*;

    use super::{blend, shares};

    /// Elements for each thread, which works out the shares once.
    const WORK: usize = 16;

    /// Per element it reads 12 bytes and writes 4.
    #[cube(launch_unchecked)]
    pub fn blend_all(
        averages: &[f32],
        old: &[f32],
        new: &[f32],
        since: &[u32],
        now: &[u32],
        output: &mut [f32],
        rate: f32,
        len: u32,
        threads: u32,
    ) {
        if thread_index() < threads {
            let has_moved = now[0] > since[0];
            let shares = shares(rate, since[0], now[0].max(since[0] + 1));
            for at in range_stepped(thread_index(), len, threads) {
                let average = averages[at as usize];
                let moved = blend(average, old[at as usize], new[at as usize], &shares);
                output[at as usize] = select(has_moved, moved, average);
            }
        }
    }

    pub fn launch(rate: f32, inputs: [CubeTensor; 5]) -> CubeTensor {
        let [averages, old, new, since, now] = inputs.map(packed);
        let output = blank(&averages, averages.meta.shape().clone(), DType::F32);
        let len = averages.meta.num_elements();
        let threads = len.div_ceil(WORK);
        // SAFETY: a thread stays below `len`, which is the length of all four tensors of floats.
        unsafe {
            blend_all::launch_unchecked(
                &output.client,
                grid(threads),
                units(),
                bind(&averages),
                bind(&old),
                bind(&new),
                bind(&since),
                bind(&now),
                bind(&output),
                rate,
                len as u32,
                threads as u32,
            );
        }
        output
    }
}
