//! The layers together, in a model.

use burn::module::Module;
use burn::nn::{self, Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor, activation};
use burn_amp::activations::{Dropout, Gelu, softmax};
use burn_amp::*;
use burn_safe_norm::{LayerNorm, LayerNormConfig, RmsNorm, RmsNormConfig};

use super::super::harness::assert_says;
use super::super::support::*;
use super::{drawn, labels};

/// Its table is also its head.
#[derive(Module, Debug)]
struct Net {
    table: Embedding,
    before: RmsNorm,
    inner: Linear,
    dropout: Dropout,
    after: LayerNorm,
}

impl Net {
    fn new(dropout: f64, device: &Device) -> Self {
        seeded(Self {
            table: EmbeddingConfig::new(6, 16).init(device),
            before: RmsNormConfig::new(16).init(device),
            inner: LinearConfig::new(16, 16).init(device),
            dropout: nn::DropoutConfig::new(dropout).init().into(),
            after: LayerNormConfig::new(16).init(device),
        })
    }

    fn loss(&self, targets: &[i32]) -> Tensor<1> {
        let device = self.table.weight.device();
        let x = self
            .table
            .forward(labels(&[0, 1, 2, 3, 4, 0], &device).unsqueeze());
        let hidden =
            Gelu::new_approximate().forward(self.inner.forward(self.before.forward(x.clone())));
        let x = self
            .after
            .forward(x + self.dropout.forward(softmax(hidden.clone(), -1) + hidden));
        let logits = x
            .flatten::<2>(0, 1)
            .matmul(self.table.weight.val().transpose());
        CrossEntropyLoss::new(Some(0), &device).forward(logits, labels(targets, &device))
    }
}

const NEXT: [i32; 6] = [1, 2, 3, 4, 0, 1];

fn losses(precision: Precision, device: &Device) -> Vec<f32> {
    let config = in_half(precision).with_scaler(modest());
    let (mut model, mut optim) = (
        config.init(Net::new(0.0, device)).unwrap(),
        FusedSgdConfig::new().init(),
    );
    let mut step = |_| {
        let loss = model.loss(&NEXT);
        model
            .step(&mut optim, 0.05, model.backward(loss.clone()))
            .unwrap();
        values(loss)[0]
    };
    let losses = (0..8).map(&mut step).collect();
    let report = model.report().unwrap();
    assert_eq!(
        (report.skipped_steps(), report.warning_messages()),
        (0, Vec::new())
    );
    assert_eq!(model.after.gamma.dtype(), DType::F32);
    losses
}

#[test]
fn a_model_of_them_trains_in_both_modes_and_under_gradient_checkpointing_as_in_f32() {
    let expected = losses(Precision::F32, &cpu());
    assert!(expected[7] < expected[0] / 2.0, "{expected:?}");
    for device in norm_devices().chain(devices().map(Device::gradient_checkpointing)) {
        assert_close(&losses(Precision::F16, &device), &expected, 5e-3);
    }
}

#[test]
fn an_audit_finds_nothing_in_them_and_a_diagnosis_names_the_loss_for_a_stray_target() {
    for device in devices() {
        let model = wrap(Net::new(0.25, &device), modest());
        let audit = model.audit(|model| model.loss(&NEXT)).unwrap();
        assert!(audit.findings().is_empty(), "{audit:?}");
        let found = model
            .diagnose(|model| model.loss(&[1, 2, 3, 4, 6, 1]))
            .unwrap();
        assert_says(
            &found.unwrap(),
            &["forward: `burn_amp::cross_entropy`", "A target is no class"],
        );
    }
}

#[test]
fn the_gradients_of_softmax_and_gelu_are_those_that_burn_derives_in_f32() {
    type Function = fn(Tensor<2>) -> Tensor<2>;
    let pairs: [(Function, Function); 3] = [
        (|x| softmax(x, 0), |x| activation::softmax(x, 0)),
        (
            |x| Gelu::new().forward(x),
            |x| ((x.clone() / 2f32.sqrt()).erf() + 1.0) * x / 2.0,
        ),
        (
            |x| Gelu::new_approximate().forward(x),
            activation::gelu_approximate,
        ),
    ];
    let grad = |function: Function, dtype: DType, device: &Device| {
        let [x, upstream] =
            [0, 1].map(|seed| typed(&drawn(60, seed), [6, 10], DType::F16, device).cast(dtype));
        let x = x.detach().require_grad();
        values(
            x.grad(&(function(x.clone()) * upstream).backward())
                .unwrap(),
        )
    };
    for (device, (ours, burns)) in
        norm_devices().flat_map(|it| pairs.map(|pair| (it.clone(), pair)))
    {
        let expected = grad(burns, DType::F32, &cpu());
        assert_close(&grad(ours, DType::F16, &device), &expected, 1e-3);
    }
}

/// Burn's layer has masters and a working copy in half, and ours only f32 weights.
#[test]
fn a_run_with_burns_layer_norm_resumes_with_ours() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.bpk");
    for device in devices() {
        let [x, upstream] = [0, 1].map(|seed| typed(&drawn(8, seed), [2, 4], DType::F16, &device));
        macro_rules! step {
            ($model:ident, $optim:ident) => {
                let loss = ($model.forward(x.clone()) * upstream.clone())
                    .cast(DType::F32)
                    .sum();
                $model
                    .step(&mut $optim, 0.1, $model.backward(loss))
                    .unwrap();
            };
        }
        let mut burns = wrap(nn::LayerNormConfig::new(4).init(&device), modest());
        let mut ours = wrap(LayerNormConfig::new(4).init(&device), modest());
        let [mut before, mut after] = [(); 2].map(|()| FusedAdamWConfig::new().init());
        step!(burns, before);
        burns.save_checkpoint(&path, &before, &()).unwrap();
        ours.load_checkpoint::<()>(&path, &mut after).unwrap();
        step!(burns, before);
        step!(ours, after);
        assert_close(
            &values(ours.gamma.val()),
            &values(burns.masters().gamma.val()),
            1e-3,
        );
    }
}
