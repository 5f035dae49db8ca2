//! Choosing and opening GPUs.

use burn_amp::*;
use log::Level;

use super::super::harness::{alone, logged};
use super::super::programs::{Run, program};
use super::super::support::*;
use super::count;

#[test]
fn auto_takes_the_gpus_in_silence_and_their_name_says_that_they_are_simulated() {
    let warnings = logged(Level::Warn, || {
        let found = DeviceSet::find(BackendChoice::Auto).unwrap();
        assert_eq!((found.backend(), found.count()), (BackendChoice::Cuda, 4));
        assert!(DeviceSet::name_of(&found.first().unwrap()).contains("Simulated"));
    });
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn auto_says_once_why_it_passes_over_a_gpu_whose_toolkit_is_not_where_it_is_said_to_be() {
    alone(&[("CUDA_PATH", "/nowhere")], || {
        let warnings = logged(Level::Warn, || {
            for _ in 0..2 {
                let found = DeviceSet::find(BackendChoice::Auto).unwrap();
                assert_ne!(found.backend(), BackendChoice::Cuda);
            }
        });
        let [warning] = warnings.try_into().unwrap();
        let error = DeviceSet::find(BackendChoice::Cuda).unwrap_err();
        assert!(warning.contains("although there is an NVIDIA GPU"));
        for text in [warning, error.to_string()] {
            let remedy = text.contains("set CUDA_PATH");
            assert!(remedy && text.contains("\"/nowhere\""), "{text}");
        }
    });
}

#[test]
fn a_program_with_no_logger_is_told_on_standard_error() {
    const ASKED: &str = "BURN_AMP_TEST_FIND";
    if std::env::var_os(ASKED).is_some() {
        DeviceSet::find(BackendChoice::Auto).unwrap();
        return;
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]);
    let told = Run::of(child.env(ASKED, "1").env("CUDA_PATH", "/nowhere")).err;
    assert!(told.contains("no CUDA toolkit"), "{told}");
}

#[test]
fn a_rank_opens_only_its_own_gpu_and_trains_while_the_first_is_taken() {
    alone(&[("SIMULATED_CUDA_BUSY", "0")], || {
        let found = DeviceSet::find(BackendChoice::Auto).unwrap();
        assert_eq!(found.backend(), BackendChoice::Cuda);
        let device = found.for_rank(2).unwrap().autodiff();
        let mut model = wrap(Weights::new(&[&[1.0]], &device), modest());
        let grads = model.backward(model.sum());
        Kind::Fused.sgd().step(&mut model, 0.5, grads).unwrap();
        assert_eq!(model.finish().unwrap().values(), [[0.5]]);
        let contexts = [1, 2, 3].map(|at| count(&format!("contexts on device {at}")));
        assert_eq!(contexts, [0, 1, 0]);

        let error = found.first().unwrap_err().to_string();
        assert!(error.contains("exclusive mode"), "{error}");
    });
}

#[test]
fn a_trainer_whose_gpu_is_taken_says_so_and_does_not_fall_back() {
    let mut trainer = program("classify", "--steps 1");
    let run = Run::of(trainer.env("SIMULATED_CUDA_BUSY", "0"));
    run.assert_fails(1, &["cannot open cuda device 0", "exclusive mode"]);
}
