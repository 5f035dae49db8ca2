//! The kernels against the portable version, on tensors of many sizes, layouts and types.

use std::fmt::Debug;

use burn::module::{Module, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Tensor, s};
use burn_amp::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::harness::alone;
use super::norm_kernels::PITCH;
use super::scaling::diverged;
use super::support::*;

pub fn seeded<S: Strategy<Value: Debug>>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&strategy, |value| {
        test(value);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

#[derive(Module, Debug)]
struct Blocks {
    w: Vec<Param<Tensor<5>>>,
}

#[derive(Clone, Debug)]
enum Layout {
    Packed,
    Permuted(Vec<usize>),
    /// Rows with gaps between them, as CUDA allocates them.
    Pitched,
    Broadcast,
}

#[derive(Clone, Debug)]
struct Block {
    shape: [usize; 5],
    layout: Layout,
    half: bool,
    seed: u64,
}

fn blocks() -> impl Strategy<Value = Vec<Block>> {
    let shape = prop_oneof![
        4 => prop::array::uniform5(1usize..5),
        2 => (1usize..40, 1usize..40).prop_map(|(rows, columns)| [1, 1, 1, rows, 4 * columns]),
        1 => (8_000usize..40_000).prop_map(|len| [1, 1, 1, 1, len]),
    ];
    let layout = prop_oneof![
        3 => Just(Layout::Packed),
        2 => Just(vec![0, 1, 2, 3, 4]).prop_shuffle().prop_map(Layout::Permuted),
        1 => Just(Layout::Pitched),
        1 => Just(Layout::Broadcast),
    ];
    let block = (shape, layout, prop::bool::weighted(0.8), any::<u64>());
    let block = block.prop_map(|(shape, layout, half, seed)| Block {
        shape,
        layout,
        half,
        seed,
    });
    prop::collection::vec(block, 1..70)
}

impl Block {
    fn random(&self, shape: [usize; 5], salt: u64, dtype: DType, device: &Device) -> Tensor<5> {
        let mut rng = StdRng::seed_from_u64(self.seed ^ salt);
        let count = shape.iter().product();
        let values: Vec<f32> = (0..count).map(|_| rng.random_range(-4.0..4.0)).collect();
        // A gradient has no more bits in f32 than in f16.
        let values: Vec<_> = values
            .into_iter()
            .map(|it| {
                if salt > 0 {
                    half::f16::from_f32(it).to_f32()
                } else {
                    it
                }
            })
            .collect();
        typed(&values, shape, dtype, device)
    }

    fn gradient(&self, salt: u64, half: DType, device: &Device) -> Tensor<5> {
        let dtype = if self.half { half } else { DType::F32 };
        let stored = |shape| self.random(shape, salt, dtype, device);
        let [a, b, c, d, e] = self.shape;
        match &self.layout {
            Layout::Packed => stored(self.shape),
            Layout::Permuted(order) => {
                let mut shape = [0; 5];
                (0..5).for_each(|dim| shape[order[dim]] = self.shape[dim]);
                stored(shape).permute(std::array::from_fn::<_, 5, _>(|dim| order[dim]))
            }
            Layout::Pitched => stored([a, b, c, d, e + PITCH]).slice(s![.., .., .., .., ..e]),
            Layout::Broadcast => stored([a, 1, c, 1, e]).expand(self.shape),
        }
    }
}

/// Two steps, the second of two micro-batches. Returns the norms, the masters and the working copy.
fn run(blocks: &[Block], precision: Precision, kind: Kind, device: &Device) -> [Vec<f32>; 3] {
    let weight =
        |block: &Block| Param::from_tensor(block.random(block.shape, 0, DType::F32, device));
    let module = Blocks {
        w: blocks.iter().map(weight).collect(),
    };
    let scaler = LossScalerConfig::new()
        .with_init_scale(3.0)
        .with_max_grad_norm(Some(50.0));
    let mut model = in_half(precision).with_scaler(scaler).init(module).unwrap();
    let mut optim = match kind {
        Kind::Stock => kind.sgd(),
        // An epsilon this large keeps the update sensitive to the size of the gradient.
        Kind::Fused => Optim::Fused(FusedAdamWConfig::new().with_epsilon(0.5).init()),
    };

    let mut norms = Vec::new();
    for salts in [&[1][..], &[2, 3]] {
        let mut sum = ScaledGradients::default();
        for salt in salts {
            let mut grads = GradientsParams::new();
            for (block, param) in blocks.iter().zip(&model.w) {
                let inner = device.clone().inner();
                grads.register(param.id, block.gradient(*salt, precision.dtype(), &inner));
            }
            let loss = vector(&[1.0], device);
            sum.accumulate(model.scaler().backward_with(loss, &*model, |_| grads))
                .unwrap();
        }
        optim.step(&mut model, 0.5, sum).unwrap();
        norms.push(model.report().unwrap().grad_norm().unwrap());
    }
    let all = |module: &Blocks| module.w.iter().flat_map(|it| values(it.val())).collect();
    [norms, all(&model.masters()), all(&model)]
}

/// Three steps in which no product is rounded, so that every device comes to the same codes. Returns the masters.
fn run_compact(blocks: &[Block], precision: Precision, device: &Device) -> Vec<f32> {
    let weight =
        |block: &Block| Param::from_tensor(block.random(block.shape, 0, DType::F32, device));
    let config = in_half(precision).with_scaler(LossScalerConfig::new().with_init_scale(4.0));
    let mut model = config
        .init(Blocks {
            w: blocks.iter().map(weight).collect(),
        })
        .unwrap();
    let mut optim = FusedAdamWConfig::new()
        .with_beta_1(0.5)
        .with_beta_2(0.5)
        .with_compact_state(true)
        .init();
    for salt in 1..4 {
        let mut grads = GradientsParams::new();
        for (block, param) in blocks.iter().zip(&model.w) {
            grads.register(
                param.id,
                block.gradient(salt, precision.dtype(), &device.clone().inner()),
            );
        }
        let grads = model
            .scaler()
            .backward_with(vector(&[1.0], device), &*model, |_| grads);
        model.step(&mut optim, 0.5, grads).unwrap();
    }
    model
        .masters()
        .w
        .iter()
        .flat_map(|it| values(it.val()))
        .collect()
}

pub fn agrees_with_the_portable_version(cases: u32, device: &Device) {
    for precision in Precision::supported_by(device) {
        seeded(cases.div_ceil(3), blocks(), |mut blocks| {
            // Each kind of block compiles a long kernel.
            blocks.truncate(3);
            assert_close(
                &run_compact(&blocks, precision, device),
                &run_compact(&blocks, precision, &cpu()),
                1e-5,
            );
        });
        let rounding = if precision == Precision::Bf16 {
            1e-2
        } else {
            1e-3
        };
        seeded(cases, (blocks(), any::<bool>()), |(blocks, fused)| {
            let kind = if fused { Kind::Fused } else { Kind::Stock };
            let [norms, masters, working] = run(&blocks, precision, kind, device);
            let expected = run(&blocks, precision, kind, &cpu());
            assert_close(&norms, &expected[0], 1e-5);
            assert_close(&masters, &expected[1], 1e-5);
            assert_close(&working, &masters, rounding);
        });
    }
}

#[test]
fn kernels_agree_with_the_portable_version_on_random_lists_of_tensors() {
    agrees_with_the_portable_version(12, &gpu());
}

#[test]
fn on_wgpu_kernels_agree_with_the_portable_version_under_the_default_limit_on_bindings() {
    alone(&[], || {
        agrees_with_the_portable_version(3, &with_bindings(8));
    });
}

/// At this limit a software adapter runs the kernels with the settings of a real GPU.
#[test]
fn on_wgpu_kernels_agree_with_the_portable_version_with_a_gpus_cubes_and_vectors() {
    alone(&[], || {
        agrees_with_the_portable_version(6, &with_bindings(16));
    });
}

#[test]
fn every_f16_value_is_unscaled_exactly() {
    let all: Vec<_> = (0..=u16::MAX).map(half::f16::from_bits).collect();
    let model = Weights::new(&[&vec![0.0; all.len()]], &gpu());
    let scaler = modest().init(&gpu()).unwrap();
    let mut grads = GradientsParams::new();
    let scaled = Tensor::<1>::from_data(all.as_slice(), (&gpu().inner(), DType::F16));
    grads.register(model.w[0].id, scaled);
    let grads = scaler.backward_with(vector(&[1.0], &gpu()), &model, |_| grads);

    let unscaled = values(grads.unscale().unwrap().get(&model.w[0]).unwrap());
    for (half, value) in all.into_iter().zip(unscaled) {
        assert!(
            value == half.to_f32() / 1024.0 || value.is_nan() && half.is_nan(),
            "{half}: {value}"
        );
    }
}

#[test]
fn the_same_gradients_give_the_same_weights_bit_for_bit() {
    seeded(3, blocks(), |blocks| {
        let once = || run(&blocks, Precision::F16, Kind::Fused, &gpu());
        assert_eq!(once(), once());
    });
}

#[test]
fn one_bad_value_is_found_at_any_position_of_any_tensor() {
    // Single values, tails, whole vectors, and sizes around a cube's chunk.
    let mut sizes = vec![1, 3, 8, 13, 16_384, 16_385, 16_392, 33_001];
    sizes.extend([8; 36]);
    let zeros: Vec<_> = sizes.iter().map(|size| vec![0.0; *size]).collect();
    let zeros: Vec<&[f32]> = zeros.iter().map(Vec::as_slice).collect();
    let bad = [f32::INFINITY, f32::NAN, f32::NEG_INFINITY];

    for (device, kind) in setups() {
        let config = LossScalerConfig::new()
            .with_static_scale(1.0)
            .with_patience(Some(1));
        let start = wrap(Weights::new(&zeros, &device), config);
        let mut optim = kind.sgd();
        for tensor in (0..8).chain([30, 43]) {
            let size = sizes[tensor];
            let positions = match size {
                ..=13 => (0..size).collect(),
                _ => vec![0, 511, 16_383, size - 2, size - 1],
            };
            for at in positions {
                let (mut spoiled, mut grads) = (zeros[tensor].to_vec(), zeros.clone());
                spoiled[at] = bad[at % 3];
                grads[tensor] = &spoiled;
                let mut model = start.clone();
                let grads = model.given(model.scaler(), 1.0, &grads, DType::F16);
                let result = optim
                    .step(&mut model, 1.0, grads)
                    .and(model.scaler().check());

                let found = diverged(result.unwrap_err());
                let cause = [Cause::InfiniteGradient, Cause::NanGradient][at % 3 % 2];
                assert_eq!(found.parameters(), [format!("w.{tensor}")], "at {at}");
                assert_eq!(found.cause(), cause, "at {at} of tensor {tensor}");
            }
        }
    }
}
