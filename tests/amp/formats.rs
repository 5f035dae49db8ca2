//! What each format version saved still loads whole. A fixture is never rewritten.

use burn::config::Config;
use burn::module::Module;
use burn::optim::OptimizerRecord;
use burn::store::ModuleRecord;
use burn::tensor::DType;
use burn_amp::*;
use serde_json::{Value, json};

use super::support::*;

fn fixture(name: &str) -> String {
    format!("tests/fixtures/v1/{name}")
}

fn saved_json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

fn parse<C: Config>(json: &Value) -> Result<C, String> {
    C::load_binary(json.to_string().as_bytes()).map_err(|error| error.to_string())
}

/// Whether `again` has every value of `saved`. A version may have risen, and fields have been added.
fn keeps(again: &Value, saved: &Value) -> bool {
    match (again, saved) {
        (Value::Object(again), Value::Object(saved)) => {
            let mut fields = saved.iter().filter(|(name, _)| *name != "version");
            fields.all(|(name, saved)| again.get(name).is_some_and(|it| keeps(it, saved)))
        }
        (Value::Array(again), Value::Array(saved)) => {
            again.len() == saved.len() && again.iter().zip(saved).all(|(a, b)| keeps(a, b))
        }
        _ => again == saved,
    }
}

/// No setting in these fixtures is a default, so a field that was dropped would show.
#[test]
fn saved_json_keeps_every_field_and_a_newer_version_is_refused() {
    fn check<C: Config>(name: &str, newest: u64) {
        let mut saved = saved_json(name);
        let again = serde_json::to_string(&C::load(fixture(name)).unwrap()).unwrap();
        let again: Value = serde_json::from_str(&again).unwrap();
        assert!(
            keeps(&again, &saved) && again["version"] == newest,
            "{again}"
        );

        saved["version"] = json!(newest + 1);
        let error = parse::<C>(&saved).unwrap_err();
        assert!(
            error.contains(&format!("format version {}", newest + 1)),
            "{name}: {error}"
        );
    }
    check::<MixedPrecisionConfig>("mixed-precision.json", 3);
    check::<MixedPrecisionConfig>("../v2/mixed-precision.json", 3);
    check::<MixedPrecisionConfig>("../v3/mixed-precision.json", 3);
    check::<FusedAdamWConfig>("adamw.json", 2);
    check::<FusedAdamWConfig>("../v2/adamw.json", 2);
    check::<FusedAdamConfig>("adam.json", 2);
    check::<FusedAdamConfig>("../v2/adam.json", 2);
    check::<FusedSgdConfig>("sgd.json", 2);
    check::<FusedSgdConfig>("../v2/sgd.json", 2);
    check::<FusedLionConfig>("../lion-v1/lion.json", 2);
    check::<FusedLionConfig>("../v2/lion.json", 2);
    check::<CrossEntropyLossConfig>("../layers-v1/cross-entropy.json", 1);
    check::<burn_safe_norm::LayerNormConfig>("../layers-v1/layer-norm.json", 1);
    check::<burn_safe_norm::RmsNormConfig>("../layers-v1/rms-norm.json", 1);
    check::<LossScalerRecord>("scaler-state.json", 3);
    check::<LossScalerConfig>("../v2/scaler.json", 3);
    check::<LossScalerRecord>("../v2/scaler-state.json", 3);
    check::<LossScalerConfig>("../v3/scaler.json", 3);
    check::<LossScalerRecord>("../v3/scaler-state.json", 3);
}

/// The tuples are version 1's fields, in their order.
#[test]
fn version_1_also_loads_from_a_format_without_names() {
    let config = (
        1u64,
        [8f32, 2.0, 64.0, 4.0, 0.25],
        10u32,
        2u32,
        Some(5u32),
        None::<f32>,
    );
    let wrapper =
        postcard::to_allocvec(&(1u64, Precision::Bf16, config, [0u8; 0].as_slice(), 7u8)).unwrap();
    let (wrapper, rest): (MixedPrecisionConfig, u8) = postcard::from_bytes(&wrapper).unwrap();
    let model = wrapper.init(Weights::new(&[&[0.0]], &cpu())).unwrap();
    assert_eq!((model.precision(), rest), (Precision::Bf16, 7));

    let second =
        postcard::to_allocvec(&(2u64, true, Precision::Bf16, config, [0u8; 0].as_slice())).unwrap();
    let second =
        serde_json::to_value(postcard::from_bytes::<MixedPrecisionConfig>(&second).unwrap())
            .unwrap();
    assert!(
        second["frozen_on_host"] == true
            && second["half_on_cpu"] == false
            && second["precision"] == "bf16"
    );

    let sgd = postcard::to_allocvec(&(1u64, [None::<()>; 3], [0u8; 0].as_slice(), 7u8)).unwrap();
    assert_eq!(
        postcard::from_bytes::<(FusedSgdConfig, u8)>(&sgd)
            .unwrap()
            .1,
        7
    );

    let own = vec![(7u64, 1u32, 2u32, 0u32), (8, 0, 0, 0)];
    let record = (
        1u64,
        Precision::F16,
        16f32,
        [3u32, 1, 0, 20, 2, 1],
        own,
        None::<()>,
    );
    let saved = postcard::to_allocvec(&(config, record, "what follows")).unwrap();

    let (config, record, rest): (LossScalerConfig, LossScalerRecord, &str) =
        postcard::from_bytes(&saved).unwrap();
    let mut scaler = config.init(&cpu()).unwrap();
    assert_eq!(
        (scaler.report().unwrap().scale(), rest),
        (8.0, "what follows")
    );
    scaler.load_record(record).unwrap();
    let report = scaler.report().unwrap();
    assert_eq!(
        (
            report.scale(),
            report.applied_steps(),
            report.skipped_steps()
        ),
        (16.0, 20, 3)
    );

    let newest = LossScalerRecord::load(fixture("../v2/scaler-state.json")).unwrap();
    let again: LossScalerRecord =
        postcard::from_bytes(&postcard::to_allocvec(&newest).unwrap()).unwrap();
    assert_eq!(again, newest);
}

#[test]
fn a_config_may_leave_settings_out_but_not_misspell_them() {
    let short: LossScalerConfig = parse(&json!({ "init_scale": 8 })).unwrap();
    let report = short.init(&cpu()).unwrap().report().unwrap();
    assert_eq!(report.scale(), 8.0);

    let error = parse::<LossScalerConfig>(&json!({ "init_scael": 8 })).unwrap_err();
    assert!(error.contains("unknown field `init_scael`"), "{error}");
}

#[test]
fn a_config_loads_as_windows_saves_it_and_another_encoding_is_named() {
    fn check<C: Config>(json: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        let marked = format!("\u{feff}{json}\r\n");
        std::fs::write(&file, &marked).unwrap();
        assert!(format!("{:?}", C::load(&file).unwrap()).contains("77"));

        let wide: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(&file, wide).unwrap();
        assert!(C::load(&file).unwrap_err().to_string().contains("utf-8"));
    }
    check::<LossScalerConfig>(r#"{"init_scale": 77}"#);
    check::<burn_safe_norm::BatchNormConfig>(r#"{"num_features": 77}"#);
}

#[test]
fn a_saved_divergence_is_still_one() {
    let mut scaler = LossScalerConfig::new().init(&cpu()).unwrap();
    let record = LossScalerRecord::load(fixture("scaler-state.json"));
    scaler.load_record(record.unwrap()).unwrap();
    let Err(Error::Diverged(divergence)) = scaler.check() else {
        panic!("the divergence was lost");
    };
    assert_eq!(divergence.cause(), Cause::NanLoss);
    assert_eq!(scaler.report().unwrap().scale(), 512.0);
}

#[test]
fn an_impossible_scaler_state_is_refused_and_changes_nothing() {
    let mut scaler = modest().init(&cpu()).unwrap();
    for (field, value) in [("scale", 0), ("scale", -1), ("applied", i32::MAX)] {
        let mut saved = saved_json("scaler-state.json");
        saved[field] = json!(value);
        let error = scaler.load_record(parse(&saved).unwrap()).unwrap_err();
        assert!(error.to_string().contains(&value.to_string()), "{error}");
        assert_eq!(scaler.report().unwrap().scale(), 1024.0);
    }
}

/// The fixtures were saved after the first two of these steps.
#[test]
fn a_saved_run_goes_on_as_an_unbroken_one() {
    for device in devices() {
        let start = || wrap(Weights::new(&[&[1.0, -2.0], &[3.0]], &device), modest());
        let adamw = || FusedAdamWConfig::new().with_amsgrad(true).init();
        let step = |model: &mut MixedPrecision<Weights>, optim: &mut FusedOptimizer, g: f32| {
            let grads = model.given(model.scaler(), 1.0, &[&[g, -g], &[512.0]], DType::F16);
            model.step(optim, 0.1, grads).unwrap();
        };
        let (mut unbroken, mut optim) = (start(), adamw());
        for grad in [4096.0, -1024.0, 256.0] {
            step(&mut unbroken, &mut optim, grad);
        }

        let mut resumed = start().load_record(ModuleRecord::load(fixture("model.bpk")).unwrap());
        let mut optim = adamw();
        let record = OptimizerRecord::load(fixture("adamw-state.bpk"));
        optim.load_record(record.unwrap()).unwrap();
        step(&mut resumed, &mut optim, 256.0);

        let weights = |model: MixedPrecision<Weights>| model.masters().values().concat();
        assert_close(&weights(resumed), &weights(unbroken), 1e-6);
    }
}
