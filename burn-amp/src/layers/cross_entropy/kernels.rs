//! The passes as CubeCL kernels: two launches forward, and one backward.
//!
//! Each pass reads the logits once, and the backward pass writes their gradient: 6 bytes per logit in half precision.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_amp_core::extension::launch::{
    UNITS, bind, bind_handle, blank, nan_unless, thread_index, units,
};
use burn_amp_core::extension::rows::{
    self, Pair, Rows, Teams, across, pair, seat, sum_of_lanes, widened,
};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::ir::{ElemType, HardwareProperties};
use cubecl::prelude::*;

use super::types::{Loss, UNLABELLED};
use crate::layers::index_of;

/// Each thread looks through all of them.
const MOST_IGNORED: usize = 1024;
/// Values that a thread loads before it uses any. That keeps the bus busy even if a row, like one of GPT-2's
/// 50,257 logits, is no whole number of vectors.
const GROUP: usize = 8;
/// In the statistics of a row that is ignored, in place of a logarithm that is never negative.
const IGNORED_ROW: f32 = -1.0;
/// Below any logit but minus infinity. Starting from that, a row would subtract it from itself.
const LOWEST: f32 = f32::MIN;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Options {
    pub weighted: bool,
    pub smoothed: bool,
}

#[derive(CubeType, CubeLaunch)]
pub struct Numbers {
    pub pitch: u32,
    pub classes: i32,
    /// The label's share for the target, for each class, and for all of those by their weights.
    pub hard: f32,
    pub soft: f32,
    pub all_soft: f32,
}

/// The value number `at` from the vector `from` on.
#[cube]
fn element<F: Float, N: Size>(buffer: &[Vector<F, N>], from: u32, at: u32) -> f32 {
    let width = N::value();
    let vector = widened::<F, N>(buffer, from + at / width as u32);
    let mut found = vector.extract(0usize);
    #[unroll]
    for lane in 1..width {
        let is_wanted = at % width as u32 == lane as u32;
        found = select(is_wanted, vector.extract(lane), found);
    }
    found
}

/// A member's next vectors from `first` on. Past the row's end, they repeat its last.
#[cube]
fn group<F: Float, N: Size>(
    buffer: &[Vector<F, N>],
    from: u32,
    first: u32,
    teams: &Teams,
) -> Sequence<Vector<f32, N>> {
    let width = N::value();
    let mut group = Sequence::<Vector<f32, N>>::new();
    #[unroll]
    for next in 0..comptime!(GROUP / width) {
        let at = (first + next as u32 * teams.size).min(teams.vectors - 1);
        group.push(widened::<F, N>(buffer, from + at));
    }
    group
}

/// One pass over a row finds its largest logit and the sum relative to that, which is scaled down whenever a
/// larger one comes. Each cube leaves its rows' loss and weight.
#[cube(launch_unchecked)]
pub fn losses<F: Float, I: Int, N: Size>(
    logits: &[Vector<F, N>],
    targets: &[I],
    weights: &[Vector<f32, N>],
    ignored: &[i32],
    statistics: &mut [Pair],
    partials: &mut [Pair],
    teams: Teams,
    numbers: Numbers,
    ignored_count: u32,
    #[comptime] options: Options,
    #[define(F, I)] _types: [ElemType; 2],
) {
    let width = N::value();
    let count = comptime!(GROUP / width);
    let seat = seat(&teams);
    let class = index_of::<I>(targets[seat.row as usize]);
    let mut counts = class != UNLABELLED;
    for at in 0..ignored_count {
        counts = counts && ignored[at as usize] != class;
    }
    let is_class = class >= 0 && class < numbers.classes;
    let from = seat.row * numbers.pitch;
    let target = u32::cast_from(select(is_class, class, 0i32));
    let own = element::<F, N>(logits, from, target);
    let mut weight = 1.0f32;
    if options.weighted {
        weight = element::<f32, N>(weights, 0u32, target);
    }
    // These wait in shared memory, since `ptxas` spills a register that a loop has no use for.
    let mut waiting = Shared::<[Pair]>::new_slice(UNITS as usize);
    waiting[UNIT_POS_X as usize] = pair(own, select(is_class, weight, -1.0f32));

    let mut top = f32::new(LOWEST);
    let mut sum = 0.0f32;
    // How far the logits lie below the target's, by their weights.
    let mut below = 0.0f32;
    let end = select(counts, seat.end, 0u32);
    for first in range_stepped(seat.member, end, teams.size * count as u32) {
        let group = group::<F, N>(logits, from, first, &teams);
        let mut higher = top;
        #[unroll]
        for next in 0..count {
            #[unroll]
            for lane in 0..width {
                higher = higher.max(group[next].extract(lane));
            }
        }
        sum *= (top - higher).exp();
        top = higher;
        #[unroll]
        for next in 0..count {
            let at = first + next as u32 * teams.size;
            let odds = (group[next] - Vector::new(top)).exp();
            sum += select(at < end, sum_of_lanes(odds), 0.0f32);
            if options.smoothed {
                let mut gaps = Vector::<f32, N>::new(own) - group[next];
                if options.weighted {
                    gaps *= weights[at.min(end - 1) as usize];
                }
                below += select(at < end, sum_of_lanes(gaps), 0.0f32);
            }
        }
    }
    let peak = across(Pair::new(top), teams.size, true).extract(0usize);
    let sums = across(pair(sum * (top - peak).exp(), below), teams.size, false);
    let of_target = waiting[UNIT_POS_X as usize];
    let (own, weight) = (of_target.extract(0usize), of_target.extract(1usize).abs());
    let log_sum = nan_unless(of_target.extract(1usize) >= 0.0, sums.extract(0usize).ln());
    if seat.leads {
        statistics[seat.row as usize] = select(counts, pair(peak, log_sum), Pair::new(IGNORED_ROW));
    }

    let mut loss = (numbers.hard * weight + numbers.all_soft) * (peak - own + log_sum);
    if options.smoothed {
        loss += numbers.soft * sums.extract(1usize);
    }
    let own = select(seat.leads && counts, pair(loss, weight), Pair::new(0.0));
    let all = across(own, UNITS, false);
    if seat.leads && UNIT_POS_X == 0 {
        partials[(thread_index() / UNITS) as usize] = all;
    }
}

/// One cube.
#[cube(launch_unchecked)]
pub fn mean_loss(
    partials: &[Pair],
    loss: &mut [f32],
    statistics: &mut [Pair],
    count: u32,
    rows: u32,
) {
    let mut own = Pair::new(0.0);
    for at in range_stepped(UNIT_POS_X, count, UNITS) {
        own += partials[at as usize];
    }
    let all = across(own, UNITS, false);
    if UNIT_POS_X == 0 {
        let weight = all.extract(1usize);
        let share = select(weight > 0.0, 1.0 / weight, 0.0f32);
        loss[0] = all.extract(0usize) * share;
        statistics[rows as usize] = Pair::new(share);
    }
}

#[cube(launch_unchecked)]
pub fn logits_grad<F: Float, I: Int, N: Size>(
    logits: &[Vector<F, N>],
    targets: &[I],
    weights: &[Vector<f32, N>],
    statistics: &[Pair],
    upstream: &[f32],
    output: &mut [Vector<F, N>],
    teams: Teams,
    numbers: Numbers,
    #[comptime] options: Options,
    #[define(F, I)] _types: [ElemType; 2],
) {
    let width = N::value();
    let count = comptime!(GROUP / width);
    let seat = seat(&teams);
    let class = index_of::<I>(targets[seat.row as usize]);
    let target = u32::cast_from(select(class >= 0 && class < numbers.classes, class, 0i32));
    let both = statistics[seat.row as usize];
    let (peak, log_sum) = (both.extract(0usize), both.extract(1usize));
    // The loss scale is in `upstream`.
    let gain = upstream[0] * statistics[teams.rows as usize].extract(0usize);
    let mut hard = numbers.hard;
    if options.weighted {
        hard *= element::<f32, N>(weights, 0u32, target);
    }

    for first in range_stepped(seat.member, seat.end, teams.size * count as u32) {
        let group = group::<F, N>(logits, seat.row * numbers.pitch, first, &teams);
        #[unroll]
        for next in 0..count {
            let at = first + next as u32 * teams.size;
            if at < seat.end {
                let odds = (group[next] - Vector::new(peak) - Vector::new(log_sum)).exp();
                let mut grad = odds * Vector::new(hard + numbers.all_soft);
                #[unroll]
                for lane in 0..width {
                    let is_target = at * width as u32 + lane as u32 == target;
                    grad.insert(lane, grad.extract(lane) - select(is_target, hard, 0.0f32));
                }
                if options.smoothed {
                    let mut soft = Vector::<f32, N>::new(numbers.soft);
                    if options.weighted {
                        soft *= weights[at as usize];
                    }
                    grad -= soft;
                }
                let is_ignored = log_sum == IGNORED_ROW;
                let grad = select(is_ignored, Vector::new(0.0f32), grad * Vector::new(gain));
                output[(seat.row * teams.vectors + at) as usize] = Vector::cast_from(grad);
            }
        }
    }
}

/// The inputs of either pass, as its kernel takes them.
struct Batch {
    rows: Rows<1>,
    targets: CubeTensor,
    weights: Option<CubeTensor>,
}

impl Batch {
    fn new(logits: CubeTensor, targets: CubeTensor, weights: Option<CubeTensor>) -> Self {
        let (targets, weights) = (into_contiguous(targets), weights.map(into_contiguous));
        Self {
            rows: Rows::of([logits], &Vec::from_iter(&weights)),
            targets,
            weights,
        }
    }

    /// A binding that the kernel does not read must still hold one of its vectors.
    fn or_unread(&self, buffer: Option<BufferArg>) -> BufferArg {
        buffer.unwrap_or_else(|| bind(&blank(&self.targets, [GROUP], DType::F32)))
    }

    fn numbers(&self, op: &Loss) -> NumbersLaunch {
        NumbersLaunch::new(
            self.rows.pitches[0],
            self.rows.len as i32,
            1.0 - op.smoothing,
            op.smoothing / self.rows.len as f32,
            op.smoothing * op.mean_weight.unwrap_or(1.0),
        )
    }

    fn options(&self, op: &Loss) -> Options {
        let (weighted, smoothed) = (self.weights.is_some(), op.smoothing > 0.0);
        Options { weighted, smoothed }
    }

    fn types(&self) -> [ElemType; 2] {
        [self.rows.elem(), dtype_to_storage_type(self.targets.dtype)]
    }
}

/// The tensors of a pass, and the class weights if there are any.
type Inputs<const N: usize> = ([CubeTensor; N], Option<CubeTensor>);

pub fn fits(op: &Loss, hardware: &HardwareProperties, logits: &Shape) -> bool {
    rows::fits(hardware, logits, 1) && op.ignored.len() <= MOST_IGNORED
}

pub fn forward(op: &Loss, ([logits, targets], weights): Inputs<2>) -> [CubeTensor; 2] {
    let batch = Batch::new(logits, targets, weights);
    let (rows, crew) = (&batch.rows, batch.rows.crew(1));
    let [loss, statistics, partials] = [1, 2 * rows.count + 2, 2 * crew.cubes()]
        .map(|len| blank(&batch.targets, [len], DType::F32));
    let upload = || rows.client().create_from_slice(i32::as_bytes(&op.ignored));
    let upload = || bind_handle(&upload(), DType::I32);
    // SAFETY: threads stay within the rows, and read at a target only if it is a class. The layer has checked that
    // there is a target for each row, and a weight for each class.
    unsafe {
        losses::launch_unchecked(
            rows.client(),
            crew.grid(),
            units(),
            rows.width,
            bind(&rows.operands[0]),
            bind(&batch.targets),
            batch.or_unread(batch.weights.as_ref().map(bind)),
            batch.or_unread((!op.ignored.is_empty()).then(upload)),
            bind(&statistics),
            bind(&partials),
            crew.teams(),
            batch.numbers(op),
            op.ignored.len() as u32,
            batch.options(op),
            batch.types(),
        );
        mean_loss::launch_unchecked(
            rows.client(),
            CubeCount::new_single(),
            units(),
            bind(&partials),
            bind(&loss),
            bind(&statistics),
            crew.cubes() as u32,
            rows.count as u32,
        );
    }
    [loss, statistics]
}

pub fn backward(op: &Loss, (inputs, weights): Inputs<4>) -> CubeTensor {
    let [logits, upstream, statistics, targets] = inputs;
    let batch = Batch::new(logits, targets, weights);
    let statistics = into_contiguous(statistics);
    let (rows, crew, output) = (&batch.rows, batch.rows.crew(1), batch.rows.output());
    // SAFETY: as in the forward pass, which wrote the statistics.
    unsafe {
        logits_grad::launch_unchecked(
            rows.client(),
            crew.grid(),
            units(),
            rows.width,
            bind(&rows.operands[0]),
            bind(&batch.targets),
            batch.or_unread(batch.weights.as_ref().map(bind)),
            bind(&statistics),
            bind(&upstream),
            bind(&output),
            crew.teams(),
            batch.numbers(op),
            batch.options(op),
            batch.types(),
        );
    }
    output
}
