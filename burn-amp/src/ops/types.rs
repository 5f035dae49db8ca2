//! The settings and the operands of each operation.

use std::any::Any;
use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Shape, bf16, f16};
use burn_amp_core::extension::{Spec, vector};
use serde::{Deserialize, Serialize};

use crate::optim::Method;
use crate::optim::recipe::Clipping;
use crate::params::flat::Place;
use crate::params::plane::Plane;
use crate::scale::rule::{STATE_WORDS, Settings};

/// The most elements in one tensor. The kernels index with 32 bits.
pub const MAX_ELEMENTS: usize = (1 << 31) - 1;

/// Elements that the scan summarizes together.
pub const SCAN_CHUNK: usize = 16384;

/// 2^-80. After this factor, the squares of 2^31 finite f32 values have a finite sum. Kernels take
/// it as an argument: a compiler that saw the constant could square it first, which gives zero.
pub const SHRINK: f32 = f32::from_bits((127 - 80) << 23);

/// Divides gradients by their scale, in f32, and adds them to running sums if there are any.
///
/// - In: the scale, the gradients, and none or all of their sums.
/// - Out: the new sums.
#[derive(Serialize, Deserialize)]
pub struct Unscale {
    pub grads: usize,
}

/// Looks for values that are not finite, runs the scale rule, and unscales the gradients to f32.
///
/// - In: [`Checked`].
/// - Out: the step's record, the next scale, and the gradients.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub settings: Settings,
    pub grads: usize,
    /// The first so many gradients are the step's own, and make up the norm. Those that follow are only searched.
    pub counted: usize,
    /// The last so many are those of other optimizers. They skip no step, and count in the norm if all are finite.
    pub foreign: usize,
    /// The bits of the largest of those that does not skip the step.
    pub grad_limit: u32,
    /// The latest step took another part of the same backward pass.
    pub same_pass: bool,
    /// The optimizer's place in its schedule, unless that is in its record.
    pub position: Option<u32>,
}

/// What a step is judged on.
pub struct Checked<T> {
    /// The scale that made the gradients, which need not be the current one.
    pub scale: T,
    /// The losses before scaling, as one f32 vector.
    pub losses: T,
    /// The record of the scaler's latest step.
    pub shared: T,
    /// The record of this optimizer's latest step.
    pub own: T,
    pub grads: Vec<T>,
}

/// Judges a step as [`Check`] does and, unless it is skipped, applies an optimizer. A value that would leave its
/// working copy's range stays as it was, and ends the run.
///
/// - In: [`Checked`], then [`Updated`].
/// - Out: the step's record, the next scale, then [`Updated`].
///
/// The kernels overwrite the masters and the moments, whoever else holds them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Update {
    pub check: Check,
    pub method: Method,
    /// For each weight.
    pub moments: usize,
    /// The moments are codes and scales, and the masters only corrections. The kernels then read the half weights.
    pub compact: bool,
    /// Nobody has a spare of the weights. So each launch frees its old ones before the next allocates, and the operation does
    /// not fail, but hands back the weights with a record that is lost.
    #[serde(skip)]
    #[cfg_attr(not(feature = "kernels"), allow(dead_code))]
    pub consumes_weights: bool,
    /// The host has judged the step, and so it is not scanned.
    pub decision: Option<Decision>,
    pub clipping: Clipping,
    pub master_arenas: usize,
    /// One for each counted gradient.
    pub targets: Arc<[Target]>,
    /// One for each target, and again for each further position that the schedule may be at.
    pub lrs: Vec<f32>,
    /// The first of those positions.
    pub first_position: u32,
    /// One minus the decay of the averages, if those are kept.
    pub averaging: Option<f32>,
    #[serde(skip)]
    #[cfg_attr(not(feature = "kernels"), allow(dead_code))]
    pub launches: LaunchCache,
    /// It is for a graph. Its weights are then on a [shelf](super::shelf), and are overwritten too.
    #[serde(skip)]
    #[cfg(feature = "kernels")]
    pub resident: Option<LaunchCache>,
}

/// Where the kernels keep the launches of an [`Update`] from one step to the next.
pub type LaunchCache = Arc<Mutex<Option<Arc<dyn Any + Send + Sync>>>>;

/// A step that is to be applied, as the host has decided from more gradients than the [`Update`] has.
#[derive(Clone, Serialize, Deserialize)]
pub struct Decision {
    /// The first [`STATE_WORDS`] of its record, as in [`Assign`].
    pub state: Vec<[u8; 4]>,
    /// For each target, that of the whole unscaled gradient of which it has a piece.
    pub norms: Vec<f32>,
}

impl Decision {
    /// With no flag set.
    pub fn record(&self, check: &Check) -> Vec<u32> {
        let mut words: Vec<_> = self.state.iter().copied().map(u32::from_le_bytes).collect();
        words.resize(check.words(), 0);
        words
    }
}

/// Scans tensors for the host, as a step scans its gradients.
///
/// - In: the scale, and the tensors.
/// - Out: four words for each [`SCAN_CHUNK`] of each: the sum of the unscaled values' squares, the same after a
///   factor of [`SHRINK`], their largest bit pattern, and the tensor's index.
#[derive(Serialize, Deserialize)]
pub struct Summarize;

/// One parameter's part in an [`Update`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Target {
    /// With the type of its working copy. Without a master, the weight is f32.
    pub master: Option<(Place, DType)>,
    /// The index is also that of its step count.
    pub moments: Place,
    pub weight_decay: f32,
}

#[cfg(any(feature = "kernels", feature = "serve"))]
impl Target {
    pub fn half(&self) -> Option<DType> {
        self.master.map(|(_, half)| half)
    }
}

/// What an [`Update`] changes.
pub struct Updated<T> {
    /// As the module has them.
    pub weights: Vec<T>,
    pub masters: Vec<T>,
    /// Those of the first arena, then those of the second, and so on. In each, the averages come last.
    pub moments: Vec<T>,
    /// How often each parameter has been updated, as one integer vector.
    pub steps: T,
    /// If averages are kept: the steps that they have counted, as one word, and for each parameter the last that has moved its own.
    pub averaged: Option<[T; 2]>,
}

/// Takes the weights that one of Burn's optimizers proposes, as [`Update`] takes its own.
///
/// - In: the proposed weights, then the old ones in f32.
/// - Out: the step's record, the weights in f32, then the working copies of those that have one.
#[derive(Serialize, Deserialize)]
pub struct Assign {
    /// From [`Check`]. As bytes, each word has the same length on the wire.
    pub record: Vec<[u8; 4]>,
    /// The type of each weight's working copy.
    pub halves: Vec<Option<DType>>,
}

/// Copies tensors into a bucket, in its type. What lies between them is not defined.
///
/// - In: the tensors, in any layout.
/// - Out: the bucket.
#[derive(Serialize, Deserialize)]
pub struct Pack {
    pub len: usize,
    pub dtype: DType,
    /// Rising multiples of [`Place::ALIGN`].
    pub offsets: Vec<usize>,
}

/// - In: a bucket.
/// - Out: views of its parts.
#[derive(Serialize, Deserialize)]
pub struct Unpack {
    pub parts: Vec<Span>,
}

/// Where a tensor lies in a bucket. The offset is as in [`Pack`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub offset: usize,
    pub shape: Shape,
}

/// The weighted sum of equal slices, in their order and in f32.
///
/// - In: a vector with a slice for each weight. Its length is a multiple of [`Place::ALIGN`].
/// - Out: one slice, in the same type.
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "NCCL uses it"))]
#[derive(Serialize, Deserialize)]
pub struct Mean {
    pub weights: Vec<f32>,
}

/// The next operands of a list whose length has been checked.
pub fn next<T, const N: usize>(operands: &mut impl Iterator<Item = T>) -> [T; N] {
    [(); N].map(|()| operands.next().expect("the operands have been counted"))
}

impl Check {
    pub const FIXED_INPUTS: usize = 4;

    pub fn operands<T>(&self, inputs: &mut impl Iterator<Item = T>) -> Checked<T> {
        let [scale, losses, shared, own] = next(inputs);
        let grads = inputs.take(self.grads).collect();
        Checked {
            scale,
            losses,
            shared,
            own,
            grads,
        }
    }

    /// The length of the step's record.
    pub fn words(&self) -> usize {
        STATE_WORDS + 2 * self.grads
    }

    pub fn decision(&self) -> [Spec; 2] {
        [vector(self.words(), DType::I32), vector(1, DType::F32)]
    }
}

impl Update {
    /// The buffers in each arena of [`Updated::moments`].
    pub fn planes(&self) -> Vec<Plane> {
        let mut planes = Plane::of_moments(self.moments, self.compact);
        planes.extend(self.averaging.map(|_| Plane::FLOATS));
        planes
    }

    /// How many positions have rates.
    pub fn positions(&self) -> u32 {
        (self.lrs.len() / self.targets.len()) as u32
    }

    pub fn operands<T>(&self, inputs: Vec<T>) -> (Checked<T>, Updated<T>) {
        let mut inputs = inputs.into_iter();
        let averaged = self.averaging.map(|_| next(&mut inputs.by_ref().rev()));
        let averaged = averaged.map(|[since, now]| [now, since]);
        let [steps] = next(&mut inputs.by_ref().rev());
        let checked = self.check.operands(&mut inputs);
        let weights = inputs.by_ref().take(self.targets.len()).collect();
        let masters = inputs.by_ref().take(self.master_arenas).collect();
        let moments = inputs.collect();
        let updated = Updated {
            weights,
            masters,
            moments,
            steps,
            averaged,
        };
        (checked, updated)
    }
}

impl<T> Updated<T> {
    /// The outputs of the [`Update`].
    pub fn after(self, decision: [T; 2]) -> Vec<T> {
        let stores = self.masters.into_iter().chain(self.moments);
        let outputs = decision.into_iter().chain(self.weights).chain(stores);
        let counts = std::iter::once(self.steps).chain(self.averaged.into_iter().flatten());
        outputs.chain(counts).collect()
    }
}

impl Assign {
    pub fn words(&self) -> Vec<u32> {
        let words = self.record.iter();
        words.map(|word| u32::from_le_bytes(*word)).collect()
    }
}

/// The bits of the largest weight whose working copy is finite.
pub fn largest_weight(half: Option<DType>) -> u32 {
    f32::to_bits(match half {
        Some(DType::F16) => f16::MAX.to_f32(),
        Some(_) => bf16::MAX.to_f32(),
        None => f32::MAX,
    })
}
