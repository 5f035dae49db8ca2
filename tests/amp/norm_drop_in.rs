//! burn-safe-norm in the place of Burn's BatchNorm: results, records, freezing and display.

use burn::config::Config;
use burn::module::{Module, ParamGroup};
use burn::nn;
use burn::store::ModuleRecord;
use burn::tensor::{DType, Device, Tensor};
use burn_safe_norm::{BatchNorm, BatchNormConfig};
use burn_store::{ModuleSnapshot, PyTorchToBurnAdapter, PytorchStore, SafetensorsStore};

use super::norm::{column, layer, statistics};
use super::support::*;

fn batch(offset: f32, device: &Device) -> Tensor<3> {
    let values: Vec<_> = (0..24u8)
        .map(|at| (f32::from(at) + offset).sin() * 3.0 + offset)
        .collect();
    typed(&values, [3, 2, 4], DType::F32, device)
}

#[test]
fn it_gives_burns_results_in_training_frozen_and_in_evaluation() {
    for device in devices() {
        let stock = nn::BatchNormConfig::new(2)
            .with_momentum(0.3)
            .with_epsilon(0.1)
            .init(&device);
        let ours = BatchNormConfig::new(2)
            .with_momentum(0.3)
            .with_epsilon(0.1)
            .init(&device);
        let compare = |ours: &BatchNorm, stock: &nn::BatchNorm, input: Tensor<3>| {
            let expected = values(stock.forward(input.clone()));
            assert_close(&values(ours.forward(input)), &expected, 1e-5);
            assert_eq!(ours.to_string(), stock.to_string());
        };
        for offset in [1.0, 5.0] {
            compare(&ours, &stock, batch(offset, &device));
        }
        compare(&ours.valid(), &stock.valid(), batch(2.0, &device).inner());
        let (ours, stock) = (ours.valid().train(), stock.valid().train());
        let before = statistics(&ours);
        compare(
            &ours.clone().freeze(),
            &stock.clone().freeze(),
            batch(3.0, &device),
        );
        assert_eq!(statistics(&ours), before);
        compare(&ours, &stock, batch(4.0, &device));
        assert_ne!(statistics(&ours), before);
    }
}

#[test]
fn with_only_its_parameters_frozen_it_still_learns_statistics_and_passes_gradients() {
    for device in devices() {
        let norm = layer(1, &device).freeze_group(ParamGroup::from_paths(vec!["gamma", "beta"]));
        let input = column(&[1.0, 2.0, 6.0], &device).require_grad();
        let grads = norm.forward(input.clone()).powi_scalar(3).sum().backward();
        assert!(norm.gamma.grad(&grads).is_none());
        assert!(
            values(input.grad(&grads).unwrap())
                .iter()
                .all(|it| it.abs() > 0.1)
        );
        assert_close(&statistics(&norm)[..1], &[0.3], 1e-6);
    }
}

#[test]
fn records_pass_both_ways_and_ours_hold_the_latest_batch() {
    for device in devices() {
        let ours = layer(2, &device);
        let _ = ours.forward(batch(1.0, &device));
        let stock = nn::BatchNormConfig::new(2)
            .init(&device)
            .load_record(ours.clone().into_record());
        assert_eq!(values(stock.running_mean.value()), statistics(&ours)[..2]);

        let _ = (
            stock.forward(batch(7.0, &device)),
            ours.forward(batch(7.0, &device)),
        );
        // A batch from before the load must not come back afterwards.
        let used = layer(2, &device);
        let _ = used.forward(batch(-9.0, &device));
        let loaded = used.load_record(stock.valid().into_record());
        let _ = (
            loaded.forward(batch(2.0, &device)),
            ours.forward(batch(2.0, &device)),
        );
        assert_close(&statistics(&loaded), &statistics(&ours), 1e-5);
    }
}

#[test]
fn a_conversion_keeps_ids_settings_and_the_batch_that_burn_has_pending() {
    for device in devices() {
        let stock = nn::BatchNormConfig::new(1).with_momentum(0.5).init(&device);
        let _ = stock.forward(column(&[9.0, 11.0], &device));
        let ours = BatchNorm::from(stock.clone());
        assert_eq!(
            burn::module::list_param_ids(&ours),
            burn::module::list_param_ids(&stock)
        );
        assert_close(&statistics(&ours), &[5.0, 1.0], 1e-6);

        let _ = ours.forward(column(&[9.0, 11.0], &device));
        assert_close(&statistics(&ours), &[7.5, 1.0], 1e-6);
        assert_close(&values(stock.running_mean.value()), &[5.0], 1e-6);
        assert!(!BatchNorm::from(stock.freeze()).training.is_enabled());
    }
}

#[derive(Module, Debug)]
struct Holder {
    bn: BatchNorm,
}

/// `tests/fixtures/pytorch/record.py` wrote the files.
#[test]
fn pytorch_checkpoints_load_with_no_renaming() {
    for device in devices() {
        let [mut pickled, mut safe] = [(); 2].map(|()| Holder {
            bn: layer(2, &device),
        });
        let file = |name| format!("tests/fixtures/pytorch/batch_norm.{name}");
        pickled
            .load_from(&mut PytorchStore::from_file(file("pt")))
            .unwrap();
        let store = SafetensorsStore::from_file(file("safetensors"));
        safe.load_from(&mut store.with_from_adapter(PyTorchToBurnAdapter))
            .unwrap();

        for Holder { bn } in [pickled, safe] {
            let parameters = [values(bn.gamma.val()), values(bn.beta.val())].concat();
            assert_eq!(parameters, [1.0, 2.0, 3.0, 4.0]);
            assert_eq!(statistics(&bn), [5.0, 6.0, 7.0, 8.0]);
        }
    }
}

#[test]
fn saved_configs_and_records_load_and_so_do_burns_configs() {
    let config = BatchNormConfig::load("tests/fixtures/v1/batch-norm.json").unwrap();
    let record = ModuleRecord::load("tests/fixtures/v1/batch-norm.bpk").unwrap();
    let norm = config.init(&cpu()).load_record(record);
    let shown = "BatchNorm {num_features: 1, momentum: 0.5, epsilon: 0.25, min_values: 3, \
                 unbiased_running_var: true, params: 4}";
    assert_eq!(
        (norm.to_string().as_str(), statistics(&norm)),
        (shown, vec![1.5, 4.0])
    );

    let stock = nn::BatchNormConfig::new(7).with_momentum(0.25);
    let ours = BatchNormConfig::load_binary(stock.to_string().as_bytes()).unwrap();
    assert_eq!(
        ours.init(&cpu()).to_string(),
        stock.init(&cpu()).to_string()
    );

    for (json, expected) in [
        ("\"version\": 2", "format version 2"),
        ("\"eps\": 1", "`eps`"),
    ] {
        let json = format!("{{\"num_features\": 1, {json}}}");
        let error = BatchNormConfig::load_binary(json.as_bytes()).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
