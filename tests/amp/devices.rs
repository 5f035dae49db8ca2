//! Finding devices.

use burn_amp::*;

use super::harness::{NO_ADAPTER, alone};

#[test]
fn with_no_gpu_in_sight_auto_takes_the_cpu_and_the_others_say_what_was_tried() {
    alone(&NO_ADAPTER, || {
        let auto = DeviceSet::find(BackendChoice::Auto).unwrap();
        assert_eq!((auto.backend(), auto.is_gpu()), (BackendChoice::Cpu, false));
        assert_eq!(DeviceSet::name_of(&auto.first().unwrap()), "CPU");

        let message = |backend| DeviceSet::find(backend).unwrap_err().to_string();
        assert!(message(BackendChoice::Wgpu).contains("mesa-vulkan-drivers"));
        let gpu = message(BackendChoice::Gpu);
        assert!(
            gpu.contains("\n  cuda: ") && gpu.contains("\n  wgpu: no adapter"),
            "{gpu}"
        );
        assert!(gpu.contains("docker run --gpus all"), "{gpu}");

        let cuda = message(BackendChoice::Cuda);
        let reasons: &[&str] = match cfg!(feature = "cuda") {
            true => &["no NVIDIA driver", "CUDA_VISIBLE_DEVICES is \"\""],
            false => &["Turn on burn-amp's `cuda` feature"],
        };
        assert!(reasons.iter().any(|reason| cuda.contains(reason)), "{cuda}");
    });
}

#[test]
fn on_wgpu_a_software_adapter_is_never_taken_for_a_gpu() {
    let wgpu = DeviceSet::find(BackendChoice::Wgpu).unwrap();
    let software = DeviceSet::name_of(&wgpu.first().unwrap()).contains("llvmpipe");
    assert_eq!(wgpu.is_gpu(), !software);
    match DeviceSet::find(BackendChoice::Gpu) {
        Ok(found) => assert!(found.backend() == BackendChoice::Cuda || !software),
        Err(error) => assert!(software && error.to_string().contains("only a software adapter")),
    }
}

#[test]
fn on_wgpu_and_the_cpu_every_rank_has_a_device_and_a_wrong_count_lists_what_there_is() {
    for backend in [BackendChoice::Cpu, BackendChoice::Wgpu] {
        let devices = DeviceSet::find(backend).unwrap();
        let all = devices.take(devices.count()).unwrap();
        for rank in [0, 1, 7, usize::MAX] {
            assert_eq!(devices.for_rank(rank).unwrap(), all[rank % all.len()]);
        }
        for count in [0, devices.count() + 1] {
            let message = devices.take(count).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("asked for {count} devices")),
                "{message}"
            );
            assert!(message.contains(&DeviceSet::name_of(&all[0])), "{message}");
        }
    }
}
