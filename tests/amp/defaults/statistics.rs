//! Running statistics that evaluation can use.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use burn_safe_norm::{BatchNorm, BatchNormConfig, SyncGroup};

use super::super::harness::{alone, assert_says, local_device_sets, stderr_of};
use super::super::support::*;
use super::unscaled;

/// A bias before a norm.
#[derive(Module, Debug)]
pub struct Head {
    pub bias: Param<Tensor<1>>,
    pub norm: BatchNorm,
    later: BatchNorm,
}

impl Head {
    pub fn new(device: &Device) -> Self {
        let (bias, norm) = (
            Param::from_tensor(vector(&[0.0], device)),
            BatchNormConfig::new(1).init(device),
        );
        Self {
            bias,
            norm,
            later: BatchNormConfig::new(1).init(device),
        }
    }

    pub fn loss(&self, batch: &[f32]) -> Tensor<1> {
        let x = vector(batch, &self.bias.device()) + self.bias.val().cast(DType::F32);
        self.norm.forward(x.unsqueeze_dim::<2>(1)).exp().mean()
    }

    pub fn mean(&self) -> f32 {
        values(self.norm.running_mean.value())[0]
    }
}

#[test]
fn a_channel_that_is_the_same_at_every_pixel_of_one_sample_falls_back() {
    for device in norm_devices() {
        let norm = BatchNormConfig::new(2).init(&device);
        let varied = typed(&[1.0, 3.0], [1, 1, 1, 2], DType::F32, &device).repeat(&[1, 1, 8, 4]);
        let batch = |level: f32| {
            Tensor::cat(
                vec![
                    Tensor::<4>::full([1, 1, 8, 8], level, &device),
                    varied.clone(),
                ],
                1,
            )
        };
        (0..60).for_each(|step| drop(norm.forward(batch((step % 2) as f32))));

        let input = batch(1.0).detach().require_grad();
        let trained = norm.forward(input.clone());
        let slopes = values(input.grad(&trained.clone().sum().backward()).unwrap());
        let evaluated = values(norm.valid().forward(input.inner()));
        assert_close(&values(trained), &evaluated, 5e-3);
        assert_close(&evaluated[62..66], &[1.0, 1.0, -1.0, 1.0], 5e-3);
        assert_close(&slopes[62..66], &[1.0, 1.0, 0.0, 0.0], 1e-3);
    }
}

#[test]
fn the_rounding_that_is_left_of_a_constant_is_no_spread() {
    for device in norm_devices() {
        let norm = BatchNormConfig::new(1).init(&device);
        _ = norm.forward(typed(&[1e-6, -1e-6], [1, 1, 2], DType::F32, &device));
        assert_eq!(values(norm.running_var.value()), [1.0]);
    }
}

#[test]
fn a_channel_that_is_the_same_in_several_samples_is_normalized_as_by_burn() {
    for device in norm_devices() {
        let norm = BatchNormConfig::new(1).init(&device);
        assert_eq!(
            values(norm.forward(Tensor::<3>::full([2, 1, 2], 5.0, &device))),
            [0.0; 4]
        );
        assert_close(&values(norm.running_mean.value()), &[0.5], 1e-6);
    }
}

#[test]
fn a_norm_that_only_the_second_device_runs_keeps_what_it_learns() {
    for (devices, shares) in local_device_sets(2)
        .iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        let mut model = DataParallel::new(unscaled(Head::new(&devices[0])), devices).unwrap();
        let (group, mut optim) = (SyncGroup::new(2).unwrap(), FusedSgdConfig::new().init());
        for _ in 0..10 {
            let passes = model.backward(3, |replica| {
                let _guard = shares.then(|| group.enter(replica.rank())).transpose()?;
                Ok(match replica.rank() {
                    0 => replica.backward(replica.bias.val().cast(DType::F32), 1),
                    _ => replica.backward(replica.loss(&[9.0, 11.0]), 2),
                }?)
            });
            model.step(&mut optim, 0.0, passes.unwrap().0).unwrap();
        }
        assert_close(
            &[model.finish().unwrap().mean()],
            &[10.0 * (1.0 - 0.9f32.powi(10))],
            1e-5,
        );
    }
}

#[test]
fn a_batch_that_counts_for_nothing_still_passes_gradients_through_a_shared_norm() {
    for devices in local_device_sets(2) {
        let model = in_half(Precision::F32)
            .init(Head::new(&devices[0]))
            .unwrap();
        let (mut model, group) = (
            DataParallel::new(model, &devices).unwrap(),
            SyncGroup::new(2).unwrap(),
        );
        for micro_batches in [1, 2] {
            let passes = model.backward(4 * micro_batches - 2, |replica| {
                let guard = group.enter(replica.rank())?;
                let (batch, count) = [([1.0, 2.0], 2), ([4.0, 7.0], 0)][replica.rank()];
                for count in &[count, 2][..micro_batches] {
                    let loss = replica.loss(&batch);
                    // A later layer has nothing, as a detector's head for an image without boxes.
                    _ = replica
                        .later
                        .forward(Tensor::<2>::zeros([*count, 1], replica.device()));
                    replica.backward(loss, *count)?;
                }
                Ok(guard.finish()?)
            });
            model
                .step(&mut FusedSgdConfig::new().init(), 1.0, passes.unwrap().0)
                .unwrap();
            assert_close(&values(model.masters().bias.val()), &[0.0], 1e-5);
        }
        assert_eq!(model.report().unwrap().applied_steps(), 2);
    }
}

#[test]
fn a_step_that_fails_after_the_norm_has_run_leaves_its_statistics_as_they_were() {
    alone(&[("SIMULATED_CUDA_MIB", "128")], || {
        for (device, kind) in [
            (gpu(), Kind::Fused),
            (gpu(), Kind::Stock),
            (gpu().amp(Precision::F16).unwrap(), Kind::Fused),
        ] {
            let (mut model, mut optim) = (unscaled(Head::new(&device)), kind.sgd());
            let mut step = |width: usize| {
                let loss = model.loss(&[9.0, 11.0]).unsqueeze::<2>();
                // The product is a tensor of its own, and no device has room for it.
                let square = loss
                    .clone()
                    .expand([width, 1])
                    .matmul(loss.expand([1, width]));
                let grads = model.backward(square.mean());
                (
                    optim.step(&mut model, 0.0, grads).is_ok(),
                    model.finish().unwrap().mean(),
                )
            };
            let name = DeviceSet::name_of(&gpu()).to_lowercase();
            let too_wide = if name.contains("llvmpipe") || name.contains("simulated") {
                1 << 14
            } else {
                1 << 19
            };
            assert_eq!(
                [step(2), step(too_wide), step(2)],
                [(true, 1.0), (false, 1.0), (true, 1.9)]
            );
        }
    });
}

#[test]
fn a_hundred_fallbacks_in_a_row_name_the_layer_on_standard_error_once_for_each_model() {
    let said = stderr_of(&[], || {
        for device in devices() {
            let (mut model, mut optim) =
                (unscaled(Head::new(&device)), FusedSgdConfig::new().init());
            for step in 0..120 {
                let grads =
                    model.backward(model.loss(if step == 0 { &[1.0, 2.0] } else { &[1.0] }));
                model.step(&mut optim, 0.0, grads).unwrap();
            }
        }
    });
    if let Some(said) = said {
        assert_says(&said, &["too few values"]);
        assert_eq!(said.matches("the BatchNorm `norm`").count(), 2, "{said}");
    }
}
