//! What the feature `autotune` keeps between runs.

use burn::tensor::Tensor;

use super::harness::stderr_of;
use super::support::*;

const FOLDER: &str = "BURN_AMP_TEST_FOLDER";

#[test]
fn a_second_run_neither_tunes_nor_compiles_unless_the_program_turns_the_cache_off() {
    let folder = tempfile::tempdir().unwrap();
    let env = [
        (FOLDER, folder.path().to_str().unwrap()),
        ("CUBECL_DEBUG_LOG", "stderr"),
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
