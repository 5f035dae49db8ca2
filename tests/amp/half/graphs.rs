//! Random programs in half on a GPU, beside f32 on the CPU. A new grouping of operations can meet faults of Burn's fusers.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::super::harness::panic_of;
use super::super::support::*;
use super::{half_precisions, is_simulated};

const STEPS: usize = 24;
const LENGTHS: [usize; 7] = [1, 1, 2, 3, 4, 4, 8];

/// Every choice follows from the seed and from shapes, so each device runs the same program.
struct Program {
    rng: StdRng,
    device: Device,
    dtype: DType,
    live: Vec<Tensor<3>>,
    reads: Vec<Vec<f32>>,
    steps: Vec<String>,
}

impl Program {
    fn below(&mut self, end: usize) -> usize {
        self.rng.random_range(0..end)
    }

    fn fresh(&mut self, shape: [usize; 3]) -> Tensor<3> {
        let eighths = (0..shape.iter().product()).map(|_| self.below(17) as f32 / 8.0 - 1.0);
        typed(
            &eighths.collect::<Vec<_>>(),
            shape,
            self.dtype,
            &self.device,
        )
    }

    fn length(&mut self) -> usize {
        LENGTHS[self.below(LENGTHS.len())]
    }

    /// A live tensor that `fits`. It is either kept, or consumed by its reader.
    fn pick(&mut self, fits: impl Fn([usize; 3]) -> bool) -> Option<Tensor<3>> {
        let fitting = (0..self.live.len())
            .rev()
            .filter(|at| fits(self.live[*at].dims()));
        // The latest is the likeliest, so that chains form.
        let fitting: Vec<_> = fitting.collect();
        let at = *fitting.get(self.below(fitting.len() + 1) * self.below(2))?;
        Some(match self.below(3) {
            0 => self.live[at].clone(),
            _ => self.live.remove(at),
        })
    }

    /// One that broadcasts with `shape`.
    fn partner(&mut self, shape: [usize; 3]) -> Tensor<3> {
        let fits = |other: [usize; 3]| {
            (0..3).all(|at| other[at] == shape[at] || other[at].min(shape[at]) == 1)
        };
        self.pick(fits).unwrap_or_else(|| {
            let shape = shape.map(|it| {
                if self.below(3) == 0 {
                    self.length().min(if it == 1 { 8 } else { 1 })
                } else {
                    it
                }
            });
            self.fresh(shape)
        })
    }

    fn indices<const D: usize>(&mut self, shape: [usize; D], end: usize) -> Tensor<D, Int> {
        let indices = (0..shape.iter().product()).map(|_| self.below(end) as i32);
        Tensor::from_data(TensorData::new(indices.collect(), shape), &self.device)
    }

    /// Each step keeps values near 1 and is continuous, so rounding stays small.
    fn step(&mut self) {
        let x = self.pick(|_| true).unwrap_or_else(|| {
            let shape = [(); 3].map(|()| self.length());
            self.fresh(shape)
        });
        let (shape, axis, other, choice) = (x.dims(), self.below(3), self.below(3), self.below(34));
        self.steps
            .push(format!("{choice} on {shape:?} along {axis} and {other}"));
        let with_length =
            |len: usize| std::array::from_fn(|at| if at == axis { len } else { shape[at] });
        let result = match choice {
            0 | 1 => (x + self.partner(shape)) * 0.5,
            2 => (self.partner(shape) - x) / 2.0,
            3 | 4 => x * self.partner(shape),
            5 => x / (self.partner(shape).abs() + 1.0),
            6 => (x.clone() * x * -1.0).exp(),
            7 => x.tanh(),
            8 => (x.abs() + 1.0).log(),
            9 => x.clone().mask_fill(x.lower_elem(0.25), 0.25),
            10 => x.cast(DType::F32).sin().cast(self.dtype),
            11 => x.cosh() - 1.0,
            12 | 13 => x.swap_dims(axis, other),
            14 => x.permute([1, 2, 0]),
            15 => x.reshape([shape[other], shape[(other + 2) % 3], shape[(other + 1) % 3]]),
            16 => x.mean_dim(axis).expand(with_length(self.length())),
            17 | 18 => x.sum_dim(axis) / shape[axis] as f32,
            19 => x.mean_dim(axis),
            20 => x.max_dim(axis),
            21 => {
                x.sum_dims(&[axis, (axis + 1) % 3]) / (shape[axis] * shape[(axis + 1) % 3]) as f32
            }
            22 => x.clone() * x.mean().reshape([1, 1, 1]),
            23 => x.narrow(axis, shape[axis] / 2, shape[axis].div_ceil(2)),
            24 => {
                let len = self.length();
                x.select(axis, self.indices([len], shape[axis]))
            }
            25 => {
                let len = self.length();
                x.gather(axis, self.indices(with_length(len), shape[axis]))
            }
            26 if shape[axis] < 8 => Tensor::cat(vec![x.clone() * 0.5, x], axis),
            27 => x.flip([axis as isize]),
            28 => x.cumsum(axis) / shape[axis] as f32,
            29 => {
                let len = self.length();
                x.matmul(self.fresh([1, shape[2], len])) / shape[2] as f32
            }
            30 => burn::tensor::activation::softmax(x, axis),
            31 => {
                let ones = Tensor::ones(shape, (&self.device, self.dtype));
                ones * x.min_dim(axis)
            }
            32 => return self.reads.push(values(x)),
            _ => return drop(x),
        };
        self.live.push(result);
    }

    fn run(seed: u64, device: Device, dtype: DType) -> Self {
        let mut program = Self {
            rng: StdRng::seed_from_u64(seed),
            device: device.without_autodiff(),
            dtype,
            live: Vec::new(),
            reads: Vec::new(),
            steps: Vec::new(),
        };
        (0..STEPS).for_each(|_| program.step());
        for tensor in std::mem::take(&mut program.live) {
            assert_eq!(tensor.dtype(), dtype);
            program.reads.push(values(tensor));
        }
        program
    }
}

#[test]
fn random_programs_give_the_results_of_f32() {
    let seeds = match std::env::var("BURN_AMP_GRAPHS") {
        Ok(count) => count.parse().unwrap(),
        Err(_) if is_simulated() => 20,
        Err(_) => 60,
    };
    let mut problems = Vec::new();
    for dtype in half_precisions(&gpu()).map(|it| it.dtype()) {
        let tolerance = if dtype == DType::F16 { 0.005 } else { 0.04 };
        for seed in 0..seeds {
            let expected = Program::run(seed, cpu(), DType::F32);
            let checked = panic_of(|| {
                let actual = Program::run(seed, gpu(), dtype);
                assert_close(&actual.reads.concat(), &expected.reads.concat(), tolerance);
            });
            problems.extend(
                checked
                    .err()
                    .map(|it| format!("seed {seed} in {dtype:?}: {it}\n{:?}", expected.steps)),
            );
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}
