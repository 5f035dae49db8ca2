//! Tells a spike of the gradients' norm from its usual spread. As the scale rule, this also becomes part of a kernel.
//!
//! A record holds the norms of the optimizer's latest applied steps, newest first, and then zeros.

#[cfg(feature = "kernels")]
use cubecl::prelude::*;

use super::rule::{NORMS_WORD, STATE_WORDS, Settings, State, outcome};

/// With fewer, nothing is a spike.
const FEWEST: usize = 8;
/// A deviation counts as at least this share of the mean. Otherwise a very calm run would skip a rise of a few percent.
const LEAST_DEVIATION: f32 = 0.1;

/// Whether `norm` is too far above the largest of those in `own`, or too many deviations above their mean.
#[cfg_attr(feature = "kernels", cube)]
#[allow(clippy::needless_range_loop, reason = "a kernel has no iterators")]
pub fn is_spike(norm: f32, own: &[u32], settings: &Settings) -> bool {
    let mut found = false;
    if own[NORMS_WORD + FEWEST - 1] != 0 {
        let mut largest = 0u32;
        for word in NORMS_WORD..STATE_WORDS {
            largest = largest.max(own[word]);
        }
        if settings.spike_factor != 0.0 && norm / settings.spike_factor > f32::from_bits(largest) {
            found = true;
        } else if settings.spike_threshold != 0.0 {
            found = deviates(norm, own, settings.spike_threshold);
        }
    }
    found
}

#[cfg_attr(feature = "kernels", cube)]
#[allow(clippy::needless_range_loop, reason = "a kernel has no iterators")]
fn deviates(norm: f32, own: &[u32], threshold: f32) -> bool {
    let mut count = 0.0f32;
    let mut mean = 0.0f32;
    // Neither sum can overflow, however large the norms are.
    for word in NORMS_WORD..STATE_WORDS {
        if own[word] != 0 {
            count += 1.0;
            mean += (f32::from_bits(own[word]) - mean) / count;
        }
    }
    let mut squares = 0.0f32;
    for word in NORMS_WORD..STATE_WORDS {
        if own[word] != 0 {
            let off = f32::from_bits(own[word]) / mean - 1.0;
            squares += off * off;
        }
    }
    let deviation = (squares / count).sqrt().max(LEAST_DEVIATION);
    norm / (1.0 + threshold * deviation) > mean
}

/// Carries the norms of `own` over to `words`, with this step's if it was applied.
#[cfg_attr(feature = "kernels", cube)]
#[allow(clippy::manual_memcpy, reason = "a kernel has no `copy_from_slice`")]
pub fn extend_norms(state: &State, own: &[u32], words: &mut [u32]) {
    let mut added = 0usize;
    // A GPU takes a subnormal number for zero.
    if state.outcome == outcome::APPLIED && state.norm >= 1e-37 {
        words[NORMS_WORD] = state.norm.to_bits();
        added = 1;
    }
    for word in NORMS_WORD + added..STATE_WORDS {
        words[word] = own[word - added];
    }
}
