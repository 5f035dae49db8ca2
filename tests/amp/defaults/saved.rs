//! What is saved is what was trained.

use burn::module::{Module, ModuleMapper, Param};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::Tensor;
use burn_amp::*;

use super::super::harness::{assert_says, warned};
use super::super::support::*;
use super::unscaled;

#[test]
fn a_half_copy_or_the_optimizer_of_another_model_is_not_saved() {
    for device in devices() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [model, mut other] = [(); 2].map(|()| unscaled(Weights::new(&[&[1.0]], &device)));
        for half in [&*model, &*model.valid()] {
            let saved = CheckpointWriter::new().module("m", half).save(&file, &());
            assert_says(&saved.unwrap_err(), &["f32 masters"]);
        }
        let (mut fused, mut burns) = (
            FusedAdamConfig::new().init(),
            burn::optim::AdamConfig::new().init(),
        );
        other
            .step(&mut fused, 0.1, other.backward(other.sum()))
            .unwrap();
        other
            .step(&mut burns, 0.1, other.backward(other.sum()))
            .unwrap();
        let writer = || CheckpointWriter::new().part("m", &model);
        for writer in [writer().part("o", &fused), writer().part("o", &burns)] {
            assert_says(&writer.save(&file, &()).unwrap_err(), &["belongs to none"]);
        }
    }
}

#[test]
fn resuming_with_other_settings_names_them() {
    for device in devices() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut model = unscaled(Weights::new(&[&[1.0]], &device));
        let tuned = || {
            FusedAdamWConfig::new()
                .with_beta_2(0.95)
                .with_weight_decay(0.1)
                .init()
        };
        let mut optim = tuned();
        model
            .step(&mut optim, 0.1, model.backward(model.sum()))
            .unwrap();
        model.save_checkpoint(&file, &optim, &()).unwrap();
        let mut resume = |mut optim: FusedOptimizer| {
            warned(|| model.load_checkpoint(&file, &mut optim).unwrap())
        };
        assert_eq!(resume(tuned()), "");
        assert_says(
            &resume(FusedAdamWConfig::new().init()),
            &["beta_2", "0.95", "0.999", "weight_decay", "0.1"],
        );
    }
}

#[test]
fn a_mapper_that_changes_tied_weights_differently_loses_neither() {
    struct Count(f32);
    impl ModuleMapper for Count {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1.0;
            param.map(|weight| weight + self.0)
        }
    }
    for device in devices() {
        let mut net = Weights::new(&[&[0.0]], &device);
        net.w.push(net.w[0].clone());
        let mut model = unscaled(net).map(&mut Count(0.0));
        assert_eq!(model.finish().unwrap().values(), [[1.0], [2.0]]);
        let stepped = model.step(
            &mut FusedSgdConfig::new().init(),
            0.1,
            model.backward(model.sum()),
        );
        assert_says(&stepped.unwrap_err(), &["w.1", "tied"]);
    }
}

#[test]
fn burns_own_loop_after_a_proper_step_is_an_error_at_the_end() {
    for device in devices() {
        let (mut model, mut optim) = (
            unscaled(Weights::new(&[&[1.0]], &device)),
            SgdConfig::new().init(),
        );
        model
            .step(&mut optim, 0.1, model.backward(model.sum()))
            .unwrap();
        for _ in 0..3 {
            let grads = GradientsParams::from_grads(model.sum().backward(), &model);
            model = optim.step(0.1, model, grads);
        }
        assert_says(&model.finish().unwrap_err(), &["Burn's own training loop"]);
    }
}

#[test]
fn a_bare_module_loads_a_clone_that_has_come_apart_and_half_weights_of_its_own() {
    for device in devices() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let build = |change: f32| {
            let mut net = Weights::new(&[&[1.0], &[2.0]], &device).valid();
            net.w[1] = net.w[1]
                .clone()
                .map(|it| it.cast(burn::tensor::DType::F16) + change);
            net.w.push(net.w[0].clone().map(|it| it + change));
            net
        };
        CheckpointWriter::new()
            .module("m", &build(4.0))
            .save(&file, &())
            .unwrap();
        let mut net = build(0.0);
        CheckpointReader::new()
            .module("m", &mut net)
            .load::<()>(&file)
            .unwrap();
        assert_eq!(net.values(), [[1.0], [6.0], [5.0]]);
    }
}
