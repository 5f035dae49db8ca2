//! What the feature `autotune` keeps between runs.

use burn::nn::LinearConfig;
use burn::tensor::Tensor;
use burn_amp::{MixedPrecisionConfig, Precision};

use super::harness::stderr_of;
use super::support::*;

const FOLDER: &str = "BURN_AMP_TEST_FOLDER";

#[test]
fn a_second_run_neither_tunes_nor_compiles_unless_the_program_turns_the_cache_off() {
    let folder = tempfile::tempdir().unwrap();
    let env = [
        (FOLDER, folder.path().to_str().unwrap()),
        ("CUBECL_DEBUG_LOG", "stderr"),
        ("RUST_TEST_NOCAPTURE", "1"),
    ];
    let multiply = || {
        std::env::set_current_dir(std::env::var(FOLDER).unwrap()).unwrap();
        let ones = Tensor::<2>::ones([32, 32], &gpu());
        assert_eq!(values(ones.clone().matmul(ones)), [32.0; 1024]);
    };
    // CubeCL keeps no WGSL.
    let keeps_kernels = backend() == burn_amp::BackendChoice::Cuda || cfg!(feature = "vulkan");
    for (settings, tunes, compiles) in [
        ("", true, true),
        ("", false, !keeps_kernels),
        ("compilation.cache = false", false, true),
    ] {
        std::fs::write(
            folder.path().join("cubecl.toml"),
            format!("environment.path = \"local\"\n{settings}"),
        )
        .unwrap();
        let Some(log) = stderr_of(&env, multiply) else {
            return;
        };
        let did = ["Fastest result", "[START_KERNEL_COMPILATION]"].map(|it| log.contains(it));
        assert_eq!(did, [tunes, compiles], "with {settings:?}");
    }
}

#[test]
fn a_cache_that_cannot_be_opened_is_one_warning_that_names_the_setting() {
    let folder = tempfile::tempdir().unwrap();
    let settings = "environment.path.directory = \"cubecl.toml/below-a-file\"";
    std::fs::write(folder.path().join("cubecl.toml"), settings).unwrap();
    let wrap_twice = || {
        std::env::set_current_dir(std::env::var(FOLDER).unwrap()).unwrap();
        for _ in 0..2 {
            let net = LinearConfig::new(2, 1).init(&gpu().autodiff());
            MixedPrecisionConfig::new(Precision::F16).init(net).unwrap();
        }
    };
    let Some(log) = stderr_of(&[(FOLDER, folder.path().to_str().unwrap())], wrap_twice) else {
        return;
    };
    assert_eq!(
        log.matches("environment.path.directory").count(),
        1,
        "{log}"
    );
    assert!(log.contains("below-a-file"), "{log}");
}
