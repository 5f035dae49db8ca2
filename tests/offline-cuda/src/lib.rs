//! Compiles a kernel for CUDA, with no driver: to C++ for NVRTC, and with the feature `llvm` also to
//! PTX through LLVM. `scripts/check-cuda` sets `BURN_AMP_CUDA_SOURCES` to collect the files.

use std::path::Path;
use std::sync::Arc;

use burn::tensor::DType;
use cubecl::ir::{
    DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties, TargetProperties,
};
use cubecl::prelude::*;
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;

pub const BUFFER: BufferCompilationArg = BufferCompilationArg { inplace: None };
pub const FLOATS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];

/// What CubeCL reports for an A100 or an H100, as far as the kernels care.
pub fn device() -> Arc<DeviceProperties> {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 48 << 10,
        max_cube_count: (i32::MAX as u32, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: Some(108),
        num_cpu_cores: None,
        last_level_cache_size: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        max_vector_size: usize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity {
        name: "none".into(),
        fingerprint: "none".into(),
        physical: None,
    };
    let memory = MemoryDeviceProperties::new(1 << 33, 512);
    let timing = cubecl::profile::TimingMethod::Device;
    let mut device = DeviceProperties::new(Default::default(), memory, hardware, timing, identity);
    cubecl_cpp::register_supported_types(&mut device);
    Arc::new(device)
}

pub fn settings(units: u32) -> KernelSettings {
    let dim = CubeDim::new_1d(units);
    KernelSettings::new(dim.into(), ExecutionMode::Unchecked, AddressType::U32)
}

pub fn target() -> Arc<TargetProperties> {
    Arc::default()
}

/// A kernel, from the arguments that follow those of the device. Without a number of threads it has that of the layers.
#[macro_export]
macro_rules! kernel {
    ($units:ident => $type:ty: $($argument:expr),*) => {
        <$type>::new($crate::settings($units), $crate::device(), $crate::target(), $($argument),*)
    };
    ($type:ty: $($argument:expr),*) => {{
        use burn_amp_core::extension::launch::UNITS;
        $crate::kernel!(UNITS => $type: $($argument),*)
    }};
}

/// The narrowest and the widest access to each type, and their names. Those between differ only in a number.
pub fn widths() -> impl Iterator<Item = (DType, usize, String)> {
    FLOATS.into_iter().flat_map(|dtype| {
        let both = [(1, "scalar"), (16 / dtype.size(), "vector")];
        both.map(|(width, access)| (dtype, width, format!("{access}-{}", dtype.name())))
    })
}

/// What a launch would tell the compiler about an argument made of scalars.
pub fn described<A: LaunchArg>(arg: A::RuntimeArg) -> A::CompilationArg {
    let mut launcher = KernelLauncher::new(settings(1));
    let described = A::register(arg, &mut launcher);
    launcher.discard();
    described
}

pub fn emit(name: &str, kernel: impl CubeKernel, dtype: DType) {
    let mut options = CompilationOptions::default();
    options.supports_features.grid_constants = true;
    let definition = kernel.define();
    let units = definition.settings.cube_dim.x;
    let compiled = CppCompiler::<Cuda>::default().compile(definition, &options);
    let source = compiled
        .unwrap_or_else(|error| panic!("{name}: {error}"))
        .to_string();

    assert!(source.contains("__global__"), "{name}");
    assert_eq!(source.contains("__half"), dtype == DType::F16, "{name}");
    assert_eq!(
        source.contains("__nv_bfloat16"),
        dtype == DType::BF16,
        "{name}"
    );
    let Some(folder) = std::env::var_os("BURN_AMP_CUDA_SOURCES") else {
        return;
    };
    let write = |ending: &str, text: &[u8]| {
        let file = format!("{name}.{units}.{ending}");
        std::fs::write(Path::new(&folder).join(file), text).unwrap();
    };
    write("cu", source.as_bytes());
    #[cfg(feature = "llvm")]
    for arch in [80, 90] {
        write(&format!("sm_{arch}.ptx"), &ptx(&kernel, options, arch));
    }
}

#[cfg(feature = "llvm")]
fn ptx(kernel: &impl CubeKernel, cpp: CompilationOptions, arch: u32) -> Vec<u8> {
    use cubecl::cuda::compiler::*;

    let options = CudaCompilationOptions {
        cpp,
        arch: Some(cubecl::ir::nvidia::SmArch::new(arch, true)),
        ptx_version: cubecl_llvm::nvptx::ptx_version::PtxVersion::for_driver(12080),
    };
    let compiled = CudaCompiler::new(CudaBackend::Llvm).compile(kernel.define(), &options);
    let CudaRepresentation::Llvm(module) = compiled.unwrap() else {
        panic!("the compiler was not LLVM");
    };
    let text = module.ptx.iter().take_while(|byte| **byte != 0);
    text.map(|byte| byte.to_ne_bytes()[0]).collect()
}

/// The teams of a kernel that works along rows.
#[macro_export]
macro_rules! row_teams {
    () => {{
        use burn_amp_core::extension::rows::{Teams, TeamsLaunch};
        $crate::described::<Teams>(TeamsLaunch::new(0, 0, 0))
    }};
}
