//! Wrong numbers that are finite. With half kept on the CPU, they also come from its arithmetic.

use burn::module::Module;
use burn::tensor::activation::sigmoid;
use burn::tensor::{DType, Int, Tensor};
use burn_amp::*;

use super::harness::assert_says;
use super::support::*;

#[track_caller]
fn only(audit: Result<Audit, Error>) -> Finding {
    let audit = audit.unwrap();
    audit.findings().iter().for_each(|it| println!("{it}"));
    assert_eq!(audit.findings().len(), 1);
    audit.findings()[0].clone()
}

#[test]
fn a_sum_that_stops_growing_is_found_and_one_that_the_provider_keeps_in_f32_is_not() {
    let audit = |device| {
        let model = wrap(burn::nn::EmbeddingConfig::new(2, 4).init(&device), modest());
        model.audit(|it| {
            let tokens = Tensor::<2, Int>::zeros([4, 2048], &it.devices()[0]);
            it.forward(tokens).cast(DType::F32).mean()
        })
    };
    let found = only(audit(cpu()));
    assert_eq!(
        (found.pass(), found.gradients().collect()),
        (Pass::Backward, vec!["weight"])
    );
    assert_close(&[found.error()], &[0.75], 0.01);
    assert_says(&found, &["weight is 75% off", "Keep that layer in f32"]);
    assert!(audit(gpu()).unwrap().findings().is_empty());
}

#[test]
fn an_epsilon_that_vanishes_and_a_probability_of_one_are_found() {
    let model = wrap(Weights::new(&[&[0.0, 1.0, 2.0]], &cpu()), modest());
    let found = only(model.audit(|it| {
        (it.w[0].val() + 1e-8)
            .cast(DType::F32)
            .clamp_min(1e-30)
            .log()
            .mean()
    }));
    assert_eq!(
        (found.pass(), found.operation(), found.parameter()),
        (Pass::Forward, "log", Some("w.0"))
    );

    let model = wrap(Weights::new(&[&[0.0, 1.0, 10.0]], &cpu()), modest());
    let wrong = |it: &MixedPrecision<Weights>| -sigmoid(it.w[0].val()).cast(DType::F32) + 1.0;
    let found = only(model.audit(|it| wrong(it).clamp_min(1e-12).log().mean()));
    assert_says(&found, &["the loss is", "`log` with w.0"]);
}

#[test]
fn on_a_gpu_it_blames_a_rounding_only_where_the_run_has_one() {
    let scaler = LossScalerConfig::new().with_static_scale(1.0);
    let model = wrap(Weights::new(&[&[0.0, 1.0, 7.5]], &gpu()), scaler);
    let audit = |through_product: bool| {
        model.audit(|it| {
            let mut share = sigmoid(it.w[0].val()).unsqueeze_dim::<2>(1);
            if through_product {
                share = share.matmul(it.cast(Tensor::ones([1, 1], &it.devices()[0])));
            }
            (-share.cast(DType::F32) + 1.0).log().mean()
        })
    };
    assert!(audit(false).unwrap().findings().is_empty());
    let audit = audit(true).unwrap();
    assert_says(
        &audit.findings()[0],
        &["off f32's", "magnifies how its inputs were rounded"],
    );
}

#[test]
fn a_scale_that_is_too_high_for_now_is_no_finding_and_one_that_is_too_low_is() {
    let weights = || Weights::new(&[&[1.0; 4]], &cpu());
    let model = wrap(weights(), LossScalerConfig::new());
    assert!(
        model
            .audit(|it| it.sum() * 1000.0)
            .unwrap()
            .findings()
            .is_empty()
    );

    let model = wrap(weights(), LossScalerConfig::new().with_static_scale(1.0));
    assert_says(
        &only(model.audit(|it| it.sum() * 1e-8)),
        &["w.0 is 100% off", "Raise the loss scale"],
    );
    assert_says(
        &only(model.audit(|it| it.sum() * 1e6)),
        &["w.0 is not finite", "Lower `min_scale`"],
    );
}

#[test]
fn a_sum_of_single_additions_is_found_and_a_harmless_underflow_is_not_blamed() {
    let model = wrap(Weights::new(&[&[1.0], &[1e-6], &[10.0]], &cpu()), modest());
    let chain =
        |it: &MixedPrecision<Weights>| (0..2500).fold(it.w[1].val().detach(), |sum, _| sum + 1.0);
    let found = only(model.audit(|it| (chain(it) * it.w[0].val()).cast(DType::F32) / 4096.0));
    assert_says(&found, &["18% off", "chain of additions"]);

    let wrong = |it: &MixedPrecision<Weights>| {
        -sigmoid(it.w[2].val() + it.w[1].val()).cast(DType::F32) + 1.0
    };
    let audit = model.audit(|it| wrong(it).clamp_min(1e-12).log()).unwrap();
    assert!(
        !audit.findings().is_empty() && audit.findings().iter().all(|it| it.operation() != "cast")
    );
}
