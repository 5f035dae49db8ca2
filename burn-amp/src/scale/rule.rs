//! The scale rule and the state that it acts on. It is `GradScaler`'s rule, with a floor and an end:
//!
//! ```text
//! loss not finite:      skip; stalled += 1
//! gradient not finite:  skip; scale = max(scale * backoff, min_scale); at min_scale, stalled += 1
//! norm is a spike:      skip
//! otherwise:            apply; stalled -= 1; after growth_interval of these, scale *= growth
//! stalled >= patience:  diverged
//! ```
//!
//! The headroom rule also returns at once to the scale before a backoff, unless the gradients show that it was too high.
//!
//! This is ordinary Rust. `#[cube]` also compiles it into the deciding kernel, so the CPU and the
//! GPU run the same text. That is why it has integer codes where one would expect enums.

#[cfg(feature = "kernels")]
use cubecl::prelude::*;

/// Codes of [`State::outcome`].
pub mod outcome {
    pub const NONE: u32 = 0;
    pub const APPLIED: u32 = 1;
    pub const OVERFLOW: u32 = 2;
    pub const BAD_LOSS: u32 = 3;
    pub const HALTED: u32 = 4;
    pub const SPIKE: u32 = 5;
}

/// Codes of [`State::floor`].
pub mod floor {
    /// The scale is above `min_scale`, or started there.
    pub const NOT_REACHED: u32 = 0;
    /// The scale has backed off to `min_scale`.
    pub const REACHED: u32 = 1;
    /// It has, and a step was applied there.
    pub const TRAINING: u32 = 2;
}

/// The bits of infinity. With the sign cleared, finite values are below it and NaNs above.
pub const INFINITY_BITS: u32 = 0x7f80_0000;
/// Clears the sign of an f32.
pub const MAGNITUDE_MASK: u32 = 0x7fff_ffff;
/// The bits of the largest finite f32.
pub const FINITE_BITS: u32 = INFINITY_BITS - 1;
/// The bits of 2^63. The square of a larger gradient would make a second moment infinite for good.
pub const SQUARABLE_BITS: u32 = 0x5f00_0000;

/// The headroom rule grows the scale while the largest gradient would stay below this, which is three bits under f16's end.
const ROOMY: f32 = 8188.0;
/// For this many applied steps after one whose largest gradient was above that, an overflow is blamed on the scale.
const TIGHT_STEPS: u32 = 500;
/// The same after a scale has failed as soon as it was regained. Once could be chance.
const DOUBT_STEPS: u32 = 2;
/// Ten bits further down. No overflow of a gradient that we do not see is likely there.
const AMPLE: f32 = 8.0;
/// A step with that much room counts as this many towards a higher aim, so that NaNs in a row do not sink the scale.
const AMPLE_STEPS: u32 = 5;

/// Gradient norms that are kept, to tell a [spike](super::spikes).
const KEPT_NORMS: usize = 128;
/// Once skipped spikes outnumber the usual steps by this many, the level has changed for good, and they are applied.
const SPIKE_PATIENCE: u32 = 8;

/// The checked settings.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "kernels", derive(CubeType, CubeLaunch))]
pub struct Settings {
    pub init_scale: f32,
    pub min_scale: f32,
    pub max_scale: f32,
    pub growth_factor: f32,
    pub backoff_factor: f32,
    pub growth_interval: u32,
    pub hysteresis: u32,
    /// Zero never gives up.
    pub patience: u32,
    /// Zero does not clip.
    pub max_grad_norm: f32,
    /// Zero for the classic rule.
    pub headroom: u32,
    /// In deviations above the mean. Zero is no limit.
    pub spike_threshold: f32,
    /// Over the largest norm. Zero is no limit.
    pub spike_factor: f32,
}

/// What one step's losses and unscaled gradients look like.
#[cfg_attr(feature = "kernels", derive(CubeType))]
pub struct Observed {
    /// The largest bit pattern among the losses, sign cleared.
    pub loss_peak: u32,
    /// The same among the gradients.
    pub grad_peak: u32,
    /// The largest that the optimizer can take.
    pub grad_limit: u32,
    pub norm: f32,
    /// The norm is far above those of the optimizer's latest steps.
    pub is_spike: bool,
    /// The step before this one took another part of the same backward pass.
    pub same_pass: bool,
}

/// The scaler after a step.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "kernels", derive(CubeType, CubeTypeMut))]
pub struct State {
    pub scale: f32,
    /// Applied steps since the scale last moved.
    pub growth_tracker: u32,
    /// Overflows that are left before the scale backs off.
    pub hysteresis_tracker: u32,
    pub diverged: u32,
    pub floor: u32,
    pub applied: u32,
    pub overflows: u32,
    pub bad_losses: u32,
    pub spikes: u32,
    /// The number of the latest applied step, or zero.
    pub last_applied: u32,
    /// The scale that the headroom rule returns to.
    pub aim: f32,
    /// The scale of the latest backward pass that was applied whole, not counting this one.
    pub worked: f32,
    /// The applied steps for which an overflow is still blamed on the scale.
    pub tight: u32,

    // The scale moves once per backward pass, however many optimizers share its gradients.
    /// The scale before the first of them stepped.
    pub pass_scale: f32,
    pub found_inf: u32,

    // Each optimizer has its own copy of these.
    pub stalled: u32,
    /// The first skipped step since the optimizer was last healthy, or zero.
    pub trouble_began: u32,
    /// Applied steps in a row whose gradient norm was exactly zero.
    pub zero_norms: u32,
    /// How far its skipped spikes outnumber the usual steps since.
    pub spike_tracker: u32,
    /// Its place in a schedule, which each applied step advances.
    pub position: u32,

    // These describe the last step alone.
    pub outcome: u32,
    pub loss_peak: u32,
    pub grad_peak: u32,
    pub norm: f32,
    /// What the unscaled gradients are multiplied by.
    pub clip: f32,
}

/// The steps so far, applied or skipped.
#[cfg_attr(feature = "kernels", cube)]
pub fn steps(state: &State) -> u32 {
    state.applied + state.overflows + state.bad_losses + state.spikes
}

/// [`State::worked`], once the latest backward pass has ended.
#[cfg_attr(feature = "kernels", cube)]
pub fn worked(state: &State) -> f32 {
    let mut scale = state.worked;
    if state.outcome == outcome::APPLIED && state.found_inf == 0 {
        scale = state.pass_scale;
    }
    scale
}

/// Runs the rule for one optimizer step that has gradients.
#[cfg_attr(feature = "kernels", cube)]
pub fn advance(state: &mut State, settings: &Settings, found: &Observed) {
    let step = steps(&*state) + 1;
    state.loss_peak = found.loss_peak;
    // Devices differ in the bits of their NaNs.
    state.grad_peak = found.grad_peak.min(INFINITY_BITS + 1);
    state.norm = found.norm;
    state.clip = 1.0;
    if !found.same_pass {
        state.worked = worked(&*state);
        state.pass_scale = state.scale;
        state.found_inf = 0;
    }

    if state.diverged != 0 {
        state.outcome = outcome::HALTED;
    } else {
        if found.loss_peak >= INFINITY_BITS {
            // No scale can mend a bad loss, so the scale stays.
            state.outcome = outcome::BAD_LOSS;
            state.bad_losses += 1;
            state.stalled += 1;
        } else if found.grad_peak > found.grad_limit {
            back_off(state, settings);
        } else if found.is_spike && state.spike_tracker < SPIKE_PATIENCE {
            state.outcome = outcome::SPIKE;
            state.spikes += 1;
            state.spike_tracker += 1;
        } else {
            accept(state, settings);
            state.last_applied = step;
            if !found.is_spike {
                state.spike_tracker = state.spike_tracker.max(1) - 1;
            }
            if settings.headroom != 0 {
                use_headroom(state, settings, found);
            } else if !found.same_pass {
                grow(state, settings);
            }
        }

        if state.outcome != outcome::APPLIED && state.trouble_began == 0 {
            state.trouble_began = step;
        }
        if settings.patience != 0 && state.stalled >= settings.patience {
            state.diverged = 1;
        }
    }
}

#[cfg_attr(feature = "kernels", cube)]
fn back_off(state: &mut State, settings: &Settings) {
    state.outcome = outcome::OVERFLOW;
    state.overflows += 1;
    if state.pass_scale == settings.min_scale {
        state.stalled += 1;
    }

    if state.found_inf == 0 {
        state.found_inf = 1;
        if settings.headroom == 0 {
            state.growth_tracker = 0;
        }
        state.hysteresis_tracker = state.hysteresis_tracker.max(1) - 1;
        state.scale = state.pass_scale;
        if state.hysteresis_tracker == 0 && state.scale != settings.min_scale {
            state.scale = (state.scale * settings.backoff_factor).max(settings.min_scale);
            if state.scale == settings.min_scale {
                state.floor = floor::REACHED;
            }
            // A scale that has worked only for other optimizers since this one's trouble began is too high too.
            let is_starved = state.trouble_began != 0 && state.last_applied > state.trouble_began;
            if is_starved || state.tight != 0 {
                state.aim = state.scale;
                state.tight = 0;
                state.growth_tracker = 0;
            } else if state.pass_scale > state.worked {
                state.tight = DOUBT_STEPS;
            }
        }
    }
}

#[cfg_attr(feature = "kernels", cube)]
fn accept(state: &mut State, settings: &Settings) {
    state.outcome = outcome::APPLIED;
    state.applied += 1;
    state.position += 1;
    state.stalled = state.stalled.max(1) - 1;
    state.clip = clip_factor(state.norm, settings.max_grad_norm);

    if state.stalled == 0 {
        state.trouble_began = 0;
    }
    if state.floor == floor::REACHED && state.pass_scale == settings.min_scale {
        state.floor = floor::TRAINING;
    }
    if state.norm == 0.0 {
        state.zero_norms += 1;
    } else {
        state.zero_norms = 0;
    }
}

#[cfg_attr(feature = "kernels", cube)]
fn grow(state: &mut State, settings: &Settings) {
    state.growth_tracker += 1;
    // It can be past the interval if it was saved under a longer one.
    if state.growth_tracker >= settings.growth_interval {
        state.growth_tracker = 0;
        state.hysteresis_tracker = settings.hysteresis;
        state.scale = (state.scale * settings.growth_factor).min(settings.max_scale);
        state.floor = floor::NOT_REACHED;
    }
}

/// Returns at once to a scale that has worked, while the gradients show room for it.
#[cfg_attr(feature = "kernels", cube)]
fn use_headroom(state: &mut State, settings: &Settings, found: &Observed) {
    let grown = (state.pass_scale * settings.growth_factor).min(settings.max_scale);
    let largest = f32::from_bits(found.grad_peak);
    if !found.same_pass {
        state.tight = state.tight.max(1) - 1;
    }
    if state.pass_scale >= state.aim && largest * state.pass_scale > ROOMY {
        state.tight = TIGHT_STEPS;
    }
    if largest * grown > ROOMY {
        // Where sizes are noisy, most steps have room at a scale that many overflow. So a new aim takes room in every one.
        state.growth_tracker = 0;
        // An earlier part of the same backward pass may have had room.
        state.scale = state.scale.min(state.pass_scale);
    } else if !found.same_pass {
        if state.scale >= state.aim {
            state.growth_tracker += 1;
            if state.aim < settings.init_scale && largest * grown <= AMPLE {
                state.growth_tracker += AMPLE_STEPS - 1;
            }
            if state.growth_tracker >= settings.growth_interval {
                state.growth_tracker = 0;
                state.hysteresis_tracker = settings.hysteresis;
                state.aim = grown;
                if grown > state.scale {
                    state.tight = state.tight.max(1);
                }
            }
        }
        if state.scale < state.aim {
            state.scale = grown.min(state.aim);
            state.floor = floor::NOT_REACHED;
        }
    }
}

/// Which of `count` rates, for the positions from `first` on, is that of a step that has reached `position`.
#[cfg_attr(feature = "kernels", cube)]
pub fn rate_index(position: u32, first: u32, count: u32) -> u32 {
    ((position.max(first) - first).max(1) - 1).min(count - 1)
}

/// The factor that brings `norm` down to `limit`. A limit of zero does not clip.
#[cfg_attr(feature = "kernels", cube)]
pub fn clip_factor(norm: f32, limit: f32) -> f32 {
    let mut factor = 1.0f32;
    if limit != 0.0 && norm > limit {
        factor = limit / norm;
    }
    factor
}

/// Two factors whose product is `1 / scale`, to be applied in turn. Above 2^126 the reciprocal
/// alone is subnormal, and a GPU would flush it, and with it every gradient, to zero.
#[cfg_attr(feature = "kernels", cube)]
pub fn unscale_factors(scale: f32) -> (f32, f32) {
    let mut second = 1.0f32;
    if scale > 1e30 {
        second = 0.0625;
    }
    (1.0 / (scale * second), second)
}

pub const DIVERGED_WORD: usize = 3;
pub const OUTCOME_WORD: usize = 11;
pub const CLIP_WORD: usize = 14;
pub const POSITION_WORD: usize = 23;
/// From here on, the number and the loss of each of the optimizer's latest applied steps, newest first.
pub const HISTORY_WORD: usize = 25;
/// From here on, its latest gradient norms.
pub const NORMS_WORD: usize = HISTORY_WORD + 2 * 32;
/// Words in a stored [`State`] and its history. A step's record continues with two words per gradient
/// tensor. The first is set if it is too large, or if its update was; the second if it holds a NaN.
pub const STATE_WORDS: usize = NORMS_WORD + KEPT_NORMS;

/// Reads the shared fields from the scaler's latest record, and the optimizer's own fields from the
/// latest record of that optimizer.
#[cfg_attr(feature = "kernels", cube)]
pub fn load(shared: &[u32], own: &[u32]) -> State {
    State {
        scale: f32::from_bits(shared[0]),
        growth_tracker: shared[1],
        hysteresis_tracker: shared[2],
        diverged: shared[DIVERGED_WORD],
        floor: shared[4],
        applied: shared[5],
        overflows: shared[6],
        bad_losses: shared[7],
        stalled: own[8],
        trouble_began: own[9],
        zero_norms: own[10],
        outcome: shared[OUTCOME_WORD],
        loss_peak: shared[12],
        norm: f32::from_bits(shared[13]),
        clip: f32::from_bits(shared[CLIP_WORD]),
        grad_peak: shared[15],
        pass_scale: f32::from_bits(shared[16]),
        found_inf: shared[17],
        spikes: shared[18],
        last_applied: shared[19],
        aim: f32::from_bits(shared[20]),
        worked: f32::from_bits(shared[21]),
        spike_tracker: own[22],
        position: own[POSITION_WORD],
        tight: shared[24],
    }
}

#[cfg_attr(feature = "kernels", cube)]
pub fn store(state: &State, words: &mut [u32]) {
    words[0] = state.scale.to_bits();
    words[1] = state.growth_tracker;
    words[2] = state.hysteresis_tracker;
    words[DIVERGED_WORD] = state.diverged;
    words[4] = state.floor;
    words[5] = state.applied;
    words[6] = state.overflows;
    words[7] = state.bad_losses;
    words[8] = state.stalled;
    words[9] = state.trouble_began;
    words[10] = state.zero_norms;
    words[OUTCOME_WORD] = state.outcome;
    words[12] = state.loss_peak;
    words[13] = state.norm.to_bits();
    words[CLIP_WORD] = state.clip.to_bits();
    words[15] = state.grad_peak;
    words[16] = state.pass_scale.to_bits();
    words[17] = state.found_inf;
    words[18] = state.spikes;
    words[19] = state.last_applied;
    words[20] = state.aim.to_bits();
    words[21] = state.worked.to_bits();
    words[22] = state.spike_tracker;
    words[POSITION_WORD] = state.position;
    words[24] = state.tight;
}

/// Carries the history of `own` over to `words`, with this step in it if it was applied.
#[cfg_attr(feature = "kernels", cube)]
#[allow(clippy::manual_memcpy, reason = "a kernel has no `copy_from_slice`")]
pub fn extend_history(state: &State, own: &[u32], words: &mut [u32]) {
    let mut added = 0usize;
    if state.outcome == outcome::APPLIED {
        words[HISTORY_WORD] = state.last_applied;
        words[HISTORY_WORD + 1] = state.loss_peak;
        added = 2;
    }
    for word in HISTORY_WORD + added..NORMS_WORD {
        words[word] = own[word - added];
    }
}
