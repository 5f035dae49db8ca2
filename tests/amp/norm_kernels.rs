//! burn-safe-norm's kernels against its portable version, and what they launch and keep.

use burn::module::{Param, RunningState};
use burn::tensor::{DType, Device, Distribution, Tensor, s};
use burn_amp::Precision;
use log::Level;
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::counts::launches;
use super::harness::{alone, logged};
use super::kernels::seeded;
use super::norm::{layer, statistics};
use super::support::*;

#[derive(Clone, Debug)]
enum Layout {
    /// The axes as they lie in memory, and the padding on either side of each innermost row.
    Stored(Vec<usize>, usize),
    /// The gradient of a spatial mean looks like this.
    Broadcast,
}

/// Burn copies a slice unless what it cuts off is a multiple of the device's alignment.
pub const PITCH: usize = 256;
const PLANAR: [usize; 5] = [0, 1, 2, 3, 4];
const CHANNELS_LAST: [usize; 5] = [0, 2, 3, 4, 1];

fn layouts() -> impl Strategy<Value = Layout> {
    let order = prop_oneof![
        3 => Just(PLANAR.to_vec()),
        3 => Just(CHANNELS_LAST.to_vec()),
        1 => Just(PLANAR.to_vec()).prop_shuffle(),
    ];
    let gap = prop::sample::select(vec![0, 0, 0, PITCH]);
    prop_oneof![
        8 => (order, gap).prop_map(|(order, gap)| Layout::Stored(order, gap)),
        1 => Just(Layout::Broadcast),
    ]
}

fn shapes() -> impl Strategy<Value = [usize; 5]> {
    let size = || prop::sample::select(vec![1, 1, 2, 3, 4, 7, 8, 16]);
    prop_oneof![
        4 => [(8usize..40).boxed(), size().boxed(), (1usize..3).boxed(), size().boxed(), size().boxed()],
        1 => (8usize..3000, size()).prop_map(|(batch, channels)| [batch, channels, 1, 1, 1]),
        1 => (8usize..20, 100usize..600).prop_map(|(batch, channels)| [batch, channels, 1, 1, 1]),
        1 => (1usize..4, 30usize..200).prop_map(|(channels, side)| [1, channels, 1, side, side]),
    ]
}

impl Layout {
    fn random(&self, shape: [usize; 5], seed: u64, dtype: DType, device: &Device) -> Tensor<5> {
        let stored = |shape: [usize; 5]| {
            let mut rng = StdRng::seed_from_u64(seed);
            let count = shape.iter().product();
            let values: Vec<f32> = (0..count).map(|_| rng.random_range(-2.0..4.0)).collect();
            typed(&values, shape, dtype, &device.clone().inner())
        };
        let tensor = match self {
            Self::Broadcast => stored([shape[0], shape[1], 1, 1, shape[4]]).expand(shape),
            Self::Stored(order, gap) => {
                let [a, b, c, d, e] = std::array::from_fn(|at| shape[order[at]]);
                let position = |axis| order.iter().position(|it| *it == axis).unwrap();
                let mut rows = stored([a, b, c, d, e]);
                if *gap > 0 && a * b * c * d < 4000 {
                    let pad = Tensor::full([a, b, c, d, *gap], f32::NAN, (&rows.device(), dtype));
                    let padded = Tensor::cat(vec![pad.clone(), rows, pad], 4);
                    rows = padded.slice(s![.., .., .., .., *gap..gap + e]);
                }
                rows.permute(PLANAR.map(position))
            }
        };
        Tensor::from_inner(tensor)
    }
}

type Case = ([usize; 5], Layout, Option<Layout>, u64);

/// The output and the input's gradient, then the parameters' gradients, then the statistics.
fn run((shape, layout, other, seed): &Case, dtype: DType, device: &Device) -> [Vec<f32>; 3] {
    let mut norm = layer(shape[1], device);
    let ramp: Vec<_> = (0..shape[1]).map(|at| (at as f32).cos()).collect();
    [norm.gamma, norm.beta] = [(); 2].map(|()| Param::from_tensor(vector(&ramp, device)));

    if seed % 8 == 0 {
        norm.running_mean = RunningState::new(vector(&ramp, device));
        norm.training = Param::from_bool(false);
    }

    let input = layout.random(*shape, *seed, dtype, device).require_grad();
    let upstream = other
        .as_ref()
        .unwrap_or(layout)
        .random(*shape, !seed, dtype, device);
    let output = norm.forward(input.clone());
    let grads = backward_from(output.clone(), upstream);

    let count = (shape.iter().product::<usize>() / shape[1]) as f32;
    let averaged = [&norm.gamma, &norm.beta].map(|it| values(it.grad(&grads).unwrap() / count));
    let elementwise = [values(output), values(input.grad(&grads).unwrap())];
    [elementwise.concat(), averaged.concat(), statistics(&norm)]
}

/// Backward with `upstream` as the output's gradient, in the very layout that it has.
pub fn backward_from<const D: usize>(
    output: Tensor<D>,
    upstream: Tensor<D>,
) -> burn::tensor::Gradients {
    use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
    use burn::backend::autodiff::grads::Gradients;
    use burn::backend::autodiff::ops::{Backward, Ops};
    use burn::backend::{
        Autodiff, Backend, BackendTensor, Cube, DispatchKindConversion, DispatchTensor,
    };

    #[derive(Debug)]
    struct Inject<B: Backend>(B::FloatTensorPrimitive);
    impl<B: Backend> Backward<B, 1> for Inject<B> {
        type State = ();
        fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
            grads.register::<B>(ops.parents[0].as_ref().unwrap().id, self.0);
        }
    }

    if output.device() == cpu() {
        return (output * upstream).backward();
    }
    let [output, upstream] = [output, upstream].map(|tensor| {
        let lower = <DispatchTensor as DispatchKindConversion<Autodiff<Cube>>>::try_into_backend;
        lower(tensor.into_dispatch()).unwrap().float()
    });
    let node =
        Inject::<Cube>(upstream.into_primitive()).prepare::<NoCheckpointing>([output.node()]);
    let root = BackendTensor::<Autodiff<Cube>>::Float(
        node.compute_bound().stateless(output.into_primitive()),
    );
    Tensor::<D>::from_dispatch(DispatchTensor::from_backend(root)).backward()
}

fn cases() -> impl Strategy<Value = Case> {
    (
        shapes(),
        layouts(),
        prop::option::of(layouts()),
        any::<u64>(),
    )
}

pub fn agrees_with_the_portable_version(count: u32, device: &Device) {
    for precision in Precision::supported_by(device) {
        let rounding = match precision {
            Precision::F32 => 2e-5,
            Precision::F16 => 1e-3,
            _ => 1e-2,
        };
        seeded(count, cases(), |case| {
            let [actual, expected] = [device, &cpu()].map(|it| run(&case, precision.dtype(), it));
            assert_close(&actual[0], &expected[0], rounding);
            assert_close(&actual[1], &expected[1], 1e-5);
            assert_close(&actual[2], &expected[2], 1e-5);
        });
    }
}

#[test]
fn kernels_agree_with_the_portable_version_on_random_shapes_and_layouts() {
    agrees_with_the_portable_version(100, &gpu());
}

/// At this limit a software adapter also shares out the work as a real GPU does.
#[test]
fn on_wgpu_kernels_agree_with_the_portable_version_under_the_default_limit_on_bindings() {
    alone(&[], || {
        agrees_with_the_portable_version(50, &with_bindings(8));
    });
}

#[test]
fn on_wgpu_without_room_for_the_kernels_burn_differentiates_the_portable_version_after_one_warning()
{
    let warnings = logged(Level::Warn, || {
        agrees_with_the_portable_version(4, &with_bindings(7))
    });
    let [warning] = warnings.try_into().unwrap();
    assert!(warning.contains("without the fused kernels"), "{warning}");
}

#[test]
fn the_same_batch_gives_the_same_results_bit_for_bit() {
    seeded(5, cases(), |case| {
        assert_eq!(
            run(&case, DType::F16, &gpu()),
            run(&case, DType::F16, &gpu())
        );
    });
}

#[test]
fn forward_and_backward_take_six_launches_and_copy_nothing_in_any_usual_layout() {
    alone(&[], || {
        let usual = [
            (PLANAR, 0),
            (CHANNELS_LAST, 0),
            (PLANAR, PITCH),
            (CHANNELS_LAST, PITCH),
        ];
        let usual = usual.map(|(order, gap)| Layout::Stored(order.to_vec(), gap));
        let (norm, shape) = (layer(8, &gpu()), [4, 8, 1, 7, 7]);
        let _ = values(norm.forward(Tensor::<2>::ones([2, 8], &gpu())));

        for (layout, other) in usual
            .iter()
            .flat_map(|it| usual.iter().map(move |other| (it, other)))
        {
            let input = layout.random(shape, 0, DType::F16, &gpu()).require_grad();
            let upstream = other.random(shape, 1, DType::F16, &gpu());
            let mut grads = None;
            let names = launches(&gpu(), || {
                grads = Some(backward_from(norm.forward(input.clone()), upstream));
            });
            let ours = names
                .iter()
                .filter(|it| it.contains("burn_safe_norm"))
                .count();
            // Burn seeds every backward pass with a tensor of ones.
            assert!(
                ours == 6 && names.len() <= 7,
                "{layout:?}, {other:?}: {names:#?}"
            );
        }
    });
}

#[test]
fn nothing_of_the_inputs_size_is_kept_for_backward_but_the_input() {
    alone(&[], || {
        let in_use = || {
            gpu().sync().unwrap();
            gpu().memory_pool_usage().unwrap().bytes_in_use
        };
        let input = Tensor::<4>::random([16, 8, 64, 64], Distribution::Default, &gpu());
        let input = input.cast(DType::F16).detach().require_grad();
        let (norm, bytes) = (layer(8, &gpu()), 16 * 8 * 64 * 64 * 2);
        let before = in_use();
        let _output = norm.forward(input.clone());
        let added = in_use() - before;
        assert!((bytes..bytes + bytes / 50).contains(&added), "{added}");
    });
}
