//! What a build needs to be fast on a GPU: a cache of its kernels, autotune, and the compiler that reaches all of the hardware.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};
use burn_cubecl::kernel::conv::ConvStrategy;
use cubecl::client::Client;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use serde::{Deserialize, Serialize};

use crate::dtype::Precision;
use crate::notice::warn_once;

/// Whether Burn was built with its feature `autotune`.
pub fn is_tuned() -> bool {
    !matches!(ConvStrategy::default(), ConvStrategy::Direct)
}

/// Whether the device has tensor cores that take this type and sum in f32.
pub fn has_tensor_cores(client: &Client, dtype: DType) -> bool {
    let [operand, sum] = [dtype, DType::F32].map(burn::backend::cubecl::dtype_to_storage_type);
    let mut shapes = client.properties().features.matmul.cmma.iter();
    shapes.any(|it| it.a_type == operand && it.b_type == operand && it.cd_type == sum)
}

/// Whether Burn may round the operands of an f32 product to TF32 there.
pub fn has_tf32(client: &Client) -> bool {
    let tf32 = cubecl::ir::ElemType::Float(cubecl::ir::FloatKind::TF32);
    client.properties().supports_type(tf32)
}

/// Whether Burn's products of this type can run on tensor cores there.
pub fn accelerates(client: &Client, dtype: DType) -> bool {
    has_tensor_cores(client, dtype) || dtype == DType::F32 && has_tf32(client)
}

/// CubeCL's configuration with `compilation.cache` on. That field exists only if some crate of the program has turned on Burn's
/// feature `persistence`, so we reach it through serde.
fn caching(config: &CubeClRuntimeConfig) -> Option<CubeClRuntimeConfig> {
    let mut fields = serde_json::to_value(config).ok()?;
    *fields.pointer_mut("/compilation/cache")? = true.into();
    serde_json::from_value(fields).ok()
}

/// CubeCL's configuration file, read so that `cache = false` differs from no setting.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Written {
    #[serde(default)]
    compilation: WrittenCompilation,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct WrittenCompilation {
    cache: Option<bool>,
}

impl RuntimeConfig for Written {
    fn storage() -> &'static cubecl_environment::sync::Mutex<Option<std::sync::Arc<Self>>> {
        use cubecl_environment::sync::Mutex;
        static LOADED: Mutex<Option<std::sync::Arc<Written>>> = Mutex::new(None);
        &LOADED
    }

    fn file_names() -> &'static [&'static str] {
        CubeClRuntimeConfig::file_names()
    }

    fn section_file_names() -> &'static [(&'static str, &'static str)] {
        CubeClRuntimeConfig::section_file_names()
    }
}

/// Has CubeCL keep compiled kernels between runs, unless the application has decided that itself.
pub fn cache_kernels() {
    // CubeCL tells builds apart by this id. Without one, it would run the kernels of an earlier build.
    if buildid::build_id().is_some()
        && Written::get().compilation.cache.is_none()
        && let Some(config) = caching(&CubeClRuntimeConfig::from_current_dir().override_from_env())
    {
        CubeClRuntimeConfig::try_set(config);
    }
}

/// What a build has, as far as it bears on one GPU's speed.
#[derive(Clone, Copy)]
struct Build {
    tunes: bool,
    caches: bool,
    /// A compiler that would reach more of this GPU: its feature, and what it adds.
    better_compiler: Option<&'static str>,
}

const UNTUNED: &str =
    "`autotune`, which chooses each product's kernel by timing it, and keeps kernels between runs";
const UNCACHED: &str = "`autotune`, without which every run tunes and compiles its kernels anew";
const NVRTC: &str = "`nvrtc`, for products with asynchronous copies, and with TMA from the H100 on";
const VULKAN: &str = "`vulkan`, without which wgpu uses no tensor cores";
const METAL: &str = "`metal`, without which wgpu uses no matrix instructions";

impl Build {
    fn of(client: &Client) -> Self {
        let features = &client.properties().features;
        let lacks_metal = cfg!(target_vendor = "apple") && !cfg!(feature = "metal");
        let lacks_vulkan = cfg!(any(target_os = "linux", windows)) && !cfg!(feature = "vulkan");
        let better_compiler = match client.name() {
            // Tensor cores for bf16 and asynchronous copies both came with the A100.
            "cuda" if has_tensor_cores(client, DType::BF16) && !features.copy_async => Some(NVRTC),
            "wgpu<wgsl>" if lacks_metal => Some(METAL),
            "wgpu<wgsl>" if lacks_vulkan => Some(VULKAN),
            _ => None,
        };
        Self {
            tunes: is_tuned(),
            caches: caching(&CubeClRuntimeConfig::default()).is_some(),
            better_compiler,
        }
    }

    fn advice(self) -> Option<String> {
        let autotune = match (self.tunes, self.caches) {
            (false, _) => Some(UNTUNED),
            (true, false) => Some(UNCACHED),
            (true, true) => None,
        };
        let missing: Vec<_> = autotune.into_iter().chain(self.better_compiler).collect();
        let slow = "this build is slower on a GPU than it could be. Turn on burn-amp's feature";
        (!missing.is_empty()).then(|| format!("{slow} {}", missing.join("; and ")))
    }
}

/// Says once what would make training in `precision` faster on `device`, if that is a GPU of this process.
pub fn warn_if_slow(device: &Device, precision: Precision) {
    #[cfg(feature = "serve")]
    if let Some(Some(local)) = super::host::Host::of(device, |host| host.local.clone()) {
        return warn_if_slow(&local, precision);
    }
    let DispatchDevice::Cube(cube) = device.clone().without_autodiff().as_dispatch().clone() else {
        return;
    };
    let client = cube.client();
    #[cfg(feature = "autotune")]
    if cubecl_environment::persistence::Database::open_active().is_none() {
        warn_once(format!(
            "every run tunes and compiles its kernels anew, because their cache {} cannot be opened. It must be writable and on a \
             local disk. Name such a folder in cubecl.toml, as `environment.path.directory = \"folder\"`",
            cubecl_environment::environment::path().display()
        ));
    }
    // Subgroups as narrow as a processor's vectors mean a software adapter.
    if client.properties().hardware.plane_size_max <= 8 {
        return;
    }
    Build::of(&client).advice().into_iter().for_each(warn_once);
    if precision == Precision::Bf16
        && has_tensor_cores(&client, DType::F16)
        && !has_tensor_cores(&client, DType::BF16)
    {
        warn_once("this GPU's tensor cores take f16 and not bf16, so its products are faster with `Precision::F16`".to_owned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_names_each_missing_feature_and_a_complete_build_gets_none() {
        let advice = |tunes, caches, better_compiler| {
            Build {
                tunes,
                caches,
                better_compiler,
            }
            .advice()
        };
        assert_eq!(advice(true, true, None), None);
        let all = advice(false, false, Some(NVRTC)).unwrap();
        assert!(all.contains(UNTUNED) && all.contains(NVRTC), "{all}");
        assert!(advice(true, false, None).unwrap().contains("anew"));
        let tuned = advice(true, true, Some(VULKAN)).unwrap();
        assert!(!tuned.contains("autotune"));
    }
}
