//! Where the provider is not in charge, the module computes in f32.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::super::harness::{alone, assert_says, warned};
use super::super::support::*;

/// As a program would that opens its own device.
fn own_device() -> Device {
    cfg_select! {
        feature = "cuda" => if backend() == BackendChoice::Cuda { Device::cuda(0) } else { Device::wgpu(Default::default()) },
        _ => Device::wgpu(Default::default()),
    }
}

pub fn use_a_gpu_first() {
    assert_eq!(values(vector(&[1.0], &own_device()) + 1.0), [2.0]);
}

/// A wrapper with the default settings, and what `init` has said.
fn wrapped(device: &Device) -> (MixedPrecision<Linear>, String) {
    let (net, mut model) = (LinearConfig::new(2, 1).init(device), None);
    let said = warned(|| model = MixedPrecisionConfig::new(Precision::F16).init(net).ok());
    (model.unwrap(), said)
}

/// It also trains, skips a bad batch and moves its scale.
#[track_caller]
fn assert_computes_in(mut model: MixedPrecision<Linear>, expected: Precision) {
    let device = model.devices().remove(0);
    assert_eq!(
        (model.precision(), model.computes_in()),
        (Precision::F16, expected)
    );
    let mut optim = FusedSgdConfig::new().init();
    for value in [1e-3, f32::NAN] {
        let output = model.forward(model.cast(Tensor::<2>::full([1, 2], value, &device)));
        assert_eq!(output.dtype(), expected.dtype());
        let grads = model.backward(output.cast(DType::F32).sum() * 1e-2);
        model.step(&mut optim, 0.1, grads).unwrap();
    }
    let grads = model
        .scaler()
        .backward_with(vector(&[1.0], &device), &*model, |_| {
            let mut grads = burn::optim::GradientsParams::new();
            grads.register(
                model.weight.id,
                Tensor::<2>::full([2, 1], f32::INFINITY, &device.clone().inner()),
            );
            grads
        });
    for _ in 0..2 {
        model.step(&mut optim, 0.1, grads.clone()).unwrap();
    }
    let report = model.report().unwrap();
    assert_eq!((report.applied_steps(), report.skipped_steps()), (1, 3));
    assert!(report.scale() < 65_536.0 && report.scale() > 1.0);
}

#[test]
fn on_the_cpu_it_computes_in_f32_and_says_so_once_unless_half_is_asked_for() {
    alone(&[], || {
        let (model, said) = wrapped(&cpu());
        assert_says(&said, &["computing in f32, not f16", "with_half_on_cpu"]);
        assert_eq!(said.lines().count(), 1);
        assert_computes_in(model, Precision::F32);

        let net = LinearConfig::new(2, 1).init(&cpu());
        assert_computes_in(in_half(Precision::F16).init(net).unwrap(), Precision::F16);
    });
}

#[test]
fn a_wrapper_follows_its_device_and_a_server_tells_for_its_own() {
    let on_gpu = wrapped(&cpu()).0.fork(&gpu());
    assert_computes_in(on_gpu.clone().fork(&cpu()), Precision::F32);
    assert_computes_in(on_gpu, Precision::F16);
    assert_says(
        &DataParallel::new(wrapped(&gpu()).0, &[gpu(), cpu()])
            .err()
            .unwrap(),
        &["devices", "in one precision"],
    );

    alone(&[], || {
        for (device, expected) in [(cpu(), Precision::F32), (gpu(), Precision::F16)] {
            let served = Server::new([device]).host().unwrap().remove(0).autodiff();
            assert_computes_in(wrapped(&served).0, expected);
        }
    });
}

#[test]
fn a_program_that_opens_its_own_gpu_computes_in_half_after_install() {
    alone(&[], || {
        install().unwrap();
        use_a_gpu_first();
        install().unwrap();
        let (model, said) = wrapped(&own_device().autodiff());
        assert_eq!(said, "");
        assert_computes_in(model, Precision::F16);
    });
}

#[test]
fn after_an_earlier_operation_on_a_gpu_both_modes_sum_in_f32_and_name_the_cure() {
    alone(&[], || {
        use_a_gpu_first();
        assert!(matches!(install(), Err(DeviceError::TooLate)));
        let (model, said) = wrapped(&gpu());
        assert_says(
            &said,
            &["computing in f32, not f16", "`burn_amp::install()`"],
        );
        assert_computes_in(model, Precision::F32);

        let said = warned(|| super::products::assert_autocast_sums_in_f32(&gpu(), Precision::F16));
        assert_says(
            &said,
            &["runs its products in f32", "`burn_amp::install()`"],
        );
    });
}

#[test]
fn with_a_cap_on_fusions_explorations_it_computes_in_f32_and_names_the_cap() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(
            folder.path().join("burn.toml"),
            "[fusion.beam_search]\nmax_explorations = 5\n",
        )
        .unwrap();
        std::env::set_current_dir(&folder).unwrap();
        let (model, said) = wrapped(&gpu());
        assert_says(&said, &["computing in f32, not f16", "`max_explorations`"]);
        assert_computes_in(model, Precision::F32);
    });
}
