//! Where segments end, what they hold while they wait, and how they fail.

use std::sync::{Arc, Mutex};

use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{GroupNormConfig, LinearConfig};
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::super::counts::launches;
use super::super::harness::{alone, stderr_of};
use super::super::support::*;
use super::draw;
use super::rule::{f16, product};

fn bytes_in_use(device: &Device) -> u64 {
    device.sync().unwrap();
    device.memory_pool_usage().unwrap().bytes_in_use
}

#[test]
fn a_run_has_the_same_bits_with_a_read_between_the_passes_and_after_a_resume() {
    let folder = tempfile::tempdir().unwrap();
    for device in [gpu(), gpu().amp(Precision::F16).unwrap()] {
        let start = || {
            let net = TransformerEncoderConfig::new(8, 16, 2, 1)
                .with_dropout(0.0)
                .init(&device);
            (wrap(seeded(net), modest()), FusedAdamWConfig::new().init())
        };
        let train = |reads: bool, resumes: bool| {
            let (mut model, mut optim) = start();
            for step in 0..4 {
                let input = model.cast(typed(&draw(96, 3.0, step), [2, 6, 8], DType::F32, &device));
                let output = model.forward(TransformerEncoderInput::new(input));
                // These are kept for the backward pass, which reads them before its first product.
                let tail = (output.clone() * 0.3).exp();
                let loss = (tail.clone() * output.tanh())
                    .square()
                    .cast(DType::F32)
                    .mean();
                if reads {
                    loss.to_data();
                }
                drop(tail);
                let grads = model.backward(loss);
                model.step(&mut optim, 0.01, grads).unwrap();
                if resumes && step == 1 {
                    let path = folder.path().join("run");
                    model.save_checkpoint(&path, &optim, &()).unwrap();
                    (model, optim) = start();
                    model.load_checkpoint::<()>(&path, &mut optim).unwrap();
                }
            }
            assert_eq!(model.report().unwrap().applied_steps(), 4);
            values(model.finish().unwrap().layers[0].mha.query.weight.val())
        };
        let plain = train(false, false);
        for (reads, resumes) in [(true, false), (false, true), (false, false)] {
            assert_eq!(
                train(reads, resumes),
                plain,
                "reads {reads}, resumes {resumes}"
            );
        }
    }
}

#[test]
fn replicas_on_one_gpu_do_not_cut_each_others_segments() {
    let model = wrap(
        Weights::new(&[&[300.0]], &gpu()),
        LossScalerConfig::new().with_static_scale(1.0),
    );
    let mut model = DataParallel::new(model, &[gpu(), gpu()]).unwrap();
    let (grads, _) = model
        .backward(2, |replica| {
            let mut x = replica.w[0].val();
            for _ in 0..100 {
                // A product of the other replica would round this square to infinity.
                let square = x.square();
                std::thread::yield_now();
                x = square / 300.0;
                x = x
                    .unsqueeze::<2>()
                    .matmul(f16(&[1.0]).unsqueeze().autodiff())
                    .flatten(0, 1);
            }
            let lost = values(x) != [300.0];
            Ok(replica.backward(replica.sum() * if lost { f32::NAN } else { 1.0 }, 1)?)
        })
        .unwrap();
    model
        .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
        .unwrap();
    assert_eq!(model.report().unwrap().applied_steps(), 1);
}

#[test]
fn a_long_stretch_without_a_product_rounds_no_temporary_where_it_is_cut() {
    let mut x = f16(&[300.0]);
    for _ in 0..300 {
        x = (x.square() * 2.0).abs() / 600.0;
    }
    assert_close(&values(x), &[300.0], 1e-3);
}

#[test]
fn a_loop_without_a_product_holds_few_of_its_inputs_and_a_twin_dies_with_its_tensor() {
    alone(&[], || {
        const BYTES: u64 = 1 << 16;
        let (device, batch) = (gpu().inner(), [1.0; BYTES as usize / 2]);
        let burn::backend::DispatchDevice::Cube(cube) = device.as_dispatch() else {
            unreachable!()
        };
        let (before, mut total, mut most) = (bytes_in_use(&device), f16(&[0.0]), 0);
        for _ in 0..100 {
            total = total + f16(&batch).mean();
            // This waits for Fusion to see what has been queued, and does not make it run.
            burn::backend::fusion::get_client::<burn_cubecl::CubeBackend>(cube)
                .run(|| ())
                .unwrap();
            let usage = cube
                .client()
                .memory_report(cubecl::MemoryScope::Device)
                .usage();
            most = most.max(usage.bytes_in_use - before);
        }
        assert_eq!(values(total), [100.0]);
        assert!((BYTES..12 * BYTES).contains(&most), "{most}");

        let before = bytes_in_use(&device);
        let sums = [(); 2].map(|()| f16(&batch).reshape([2, BYTES as usize / 4]).sum_dim(0));
        assert!(bytes_in_use(&device).abs_diff(before + 3 * BYTES) <= 1024);
        let [read, dropped] = sums;
        read.into_data();
        drop(dropped);
        assert!(bytes_in_use(&device) <= before + 1024);
    });
}

/// The operations of each block that Fusion has run as one.
#[derive(Default)]
struct Blocks(Mutex<Vec<Vec<burn_ir::OperationIr>>>);

impl burn::backend::fusion::observer::FusionObserver for Blocks {
    fn registered(&self, _: &burn_ir::OperationIr) {}

    fn block_ran(&self) {}

    fn block_starts(&self, block: burn::backend::fusion::observer::BlockOperations) {
        self.0.lock().unwrap().push(block.iter().cloned().collect());
    }
}

fn blocks(work: impl FnOnce()) -> Vec<Vec<burn_ir::OperationIr>> {
    gpu().sync().unwrap();
    let blocks = Arc::new(Blocks::default());
    let _observation = burn::backend::fusion::observer::FusionObservation::new(blocks.clone());
    work();
    gpu().sync().unwrap();
    blocks.0.lock().unwrap().clone()
}

#[test]
fn our_own_operations_run_alone_and_layers_dropped_at_random_make_no_new_segments() {
    alone(&[], || {
        let block = |_| {
            (
                LinearConfig::new(4, 4).init(&gpu()),
                burn_safe_norm::LayerNormConfig::new(4).init(&gpu()),
            )
        };
        let mut model = wrap((0..10).map(block).collect::<Vec<_>>(), modest());
        let (mut optim, mut seen, mut counts) = (
            FusedAdamWConfig::new().init(),
            std::collections::HashSet::new(),
            Vec::new(),
        );
        for step in 0..40 {
            let ran = blocks(|| {
                // An f32 sum that nothing ends, as of a metric, keeps one of Burn's fusers open.
                let _metric = vector(&[1.0], &gpu()) + 1.0;
                let mut x = model.cast(Tensor::<2>::ones([2, 4], &gpu()));
                for (at, (linear, norm)) in model.iter().enumerate() {
                    if at == 0 || draw(10, 1.0, step)[at] > 0.0 {
                        x = x.clone() + norm.forward(linear.forward(x).tanh());
                    }
                }
                let grads = model.backward(x.cast(DType::F32).square().mean());
                model.step(&mut optim, 0.01, grads).unwrap();
            });
            let is_custom =
                |op: &burn_ir::OperationIr| matches!(op, burn_ir::OperationIr::Custom(_));
            assert!(ran.iter().flatten().any(is_custom));
            for block in ran {
                assert!(
                    block.len() == 1 || !block.iter().any(is_custom),
                    "{block:#?}"
                );
                let name = |op| format!("{op:?}").split('{').next().unwrap().to_owned();
                seen.insert(block.into_iter().map(name).collect::<Vec<_>>());
            }
            counts.push(seen.len());
        }
        assert_eq!(counts[19], counts[39], "{counts:?}");
    });
}

#[test]
fn an_operation_that_fails_spares_the_rest_of_its_segment() {
    let x = typed(&[1.0; 4], [1, 1, 2, 2], DType::F16, &gpu().inner()) + 1.0;
    // The weight has three channels too many.
    let weight = typed(&[1.0; 4], [1, 4, 1, 1], DType::F16, &gpu().inner());
    let (x, weight) = (x.into_dispatch(), weight.into_dispatch());
    let options = burn::tensor::ops::ConvOptions::new([1; 2], [0; 2], [1; 2], 1);
    let lost = <burn::backend::Dispatch as burn::backend::ops::ModuleOps<_>>::conv2d(
        x.clone(),
        weight,
        None,
        options,
    );
    let lost = Tensor::<4>::from_dispatch(lost).sum() * 2.0;
    let spared = Tensor::<4>::from_dispatch(x).flatten::<1>(0, 3) * 2.0;
    let error = lost.try_into_data().unwrap_err().to_string();
    assert!(
        error.contains("cannot have a weight of [1, 4, 1, 1]"),
        "{error}"
    );
    assert_eq!(values(spared), [4.0; 4]);
    product();
}

/// The launches of a few passes in f32 with most kinds of operation, and the bits of the gradients.
fn f32_program(device: &Device) -> String {
    let encoder = seeded(
        TransformerEncoderConfig::new(8, 16, 2, 1)
            .with_dropout(0.0)
            .init(device),
    );
    let conv = seeded(burn::nn::conv::Conv2dConfig::new([2, 4], [3, 3]).init(device));
    let norm = GroupNormConfig::new(2, 4).init(device);
    let mut account = String::new();
    for step in 0..3 {
        let names = launches(device, || {
            let x = typed(&draw(96, 3.0, step), [2, 6, 8], DType::F32, device);
            let x = encoder
                .forward(TransformerEncoderInput::new(x))
                .unsqueeze::<4>();
            let x = burn::nn::pool::MaxPool2dConfig::new([2, 2])
                .init()
                .forward(norm.forward(conv.forward(x)).tanh());
            let loss = interpolate(
                x,
                InterpolateOptions::new(InterpolateMode::Nearest).with_output_size([4, 4]),
            )
            .square()
            .mean();
            if step == 1 {
                loss.to_data();
            }
            let grad = encoder.layers[0].mha.query.weight.grad(&loss.backward());
            account += &format!("{:?}", values(grad.unwrap()));
        });
        assert!(names.len() > 100);
        account += &names.join(" ");
    }
    account
}

#[test]
#[cfg_attr(
    feature = "autotune",
    ignore = "autotune's own launches depend on timings"
)]
fn a_program_without_a_half_tensor_has_exactly_burns_launches_and_results() {
    const WITHOUT: &str = "BURN_AMP_TEST_WITHOUT";
    let run = |env: &[(&str, &str)]| {
        stderr_of(env, || {
            let is_late = std::env::var_os(WITHOUT).is_some();
            if is_late {
                super::in_charge::use_a_gpu_first();
            }
            let account = f32_program(&gpu());
            assert_eq!(install().is_err(), is_late);
            std::io::Write::write_all(&mut std::io::stderr(), format!("<<{account}>>").as_bytes())
                .unwrap();
        })
    };
    let Some(with) = run(&[]) else { return };
    let account = |text: &str| text[text.find("<<").unwrap()..text.rfind(">>").unwrap()].to_owned();
    assert_eq!(account(&with), account(&run(&[(WITHOUT, "1")]).unwrap()));
}
