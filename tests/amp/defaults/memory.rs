//! A device that is nearly full, and the memory of a checkpoint.

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use burn_amp::*;

use super::super::harness::alone;
use super::super::support::*;

/// With it, the allocator gives back at once what is freed.
pub const EXACT_MALLOC: (&str, &str) = ("MALLOC_MMAP_THRESHOLD_", "65536");

/// A figure of this process, such as `VmRSS`.
pub fn bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|it| it.starts_with(field)).unwrap();
    1024 * line
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<usize>()
        .unwrap()
}

/// The most that this process holds while `work` runs.
pub fn peak_of(device: &Device, work: impl FnOnce()) -> usize {
    std::fs::write("/proc/self/clear_refs", "5").unwrap();
    work();
    device.sync().unwrap();
    bytes("VmHWM")
}

pub fn large(tensors: usize, len: usize, device: &Device) -> MixedPrecision<Weights> {
    let w = (0..tensors).map(|_| Param::from_tensor(Tensor::ones([len], device)));
    wrap(Weights { w: w.collect() }, modest())
}

#[test]
fn a_save_and_a_load_take_at_most_two_bytes_per_parameter_more_than_a_step() {
    const PARAMS: usize = 24 << 20;
    alone(&[EXACT_MALLOC], || {
        for (device, compact) in devices().flat_map(|it| [(it.clone(), false), (it, true)]) {
            let folder = tempfile::tempdir().unwrap();
            let (path, mut model) = (folder.path().join("run"), large(12, PARAMS / 12, &device));
            let adamw = FusedAdamWConfig::new().with_compact_state(compact).init();
            let mut optim = Averaged::new(adamw, 0.9).unwrap();
            let step = |model: &mut MixedPrecision<Weights>,
                        optim: &mut Averaged<FusedOptimizer>| {
                model
                    .step(optim, 1e-3, model.backward(model.sum()))
                    .unwrap();
            };
            (0..2).for_each(|_| step(&mut model, &mut optim));
            let peaks = [
                peak_of(&device, || step(&mut model, &mut optim)),
                peak_of(&device, || {
                    model.save_checkpoint(&path, &optim, &()).unwrap()
                }),
                peak_of(&device, || {
                    model.load_checkpoint(&path, &mut optim).unwrap()
                }),
                peak_of(&device, || step(&mut model, &mut optim)),
            ];
            let figures = peaks.map(|it| it as f32 / PARAMS as f32);
            println!("compact: {compact}, {figures:?}");
            assert!(
                peaks.iter().all(|it| *it <= peaks[0] + 2 * PARAMS),
                "{figures:?}"
            );
            drop((model, optim));
            device.memory_cleanup();
        }
    });
}

/// Leaves a software adapter so many bytes for `work`. A GPU's own memory has no such limit.
fn with_room<T>(room: u64, device: &Device, work: impl FnOnce() -> T) -> T {
    let set = |most: u64| {
        let limit = libc::rlimit {
            rlim_cur: most,
            rlim_max: libc::RLIM_INFINITY,
        };
        // SAFETY: the pointer is to a live value.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    };
    device.sync().unwrap();
    device.memory_cleanup();
    device.sync().unwrap();
    set(bytes("VmSize") as u64 + room);
    let result = work();
    _ = device.sync();
    set(libc::RLIM_INFINITY);
    result
}

#[test]
fn on_wgpu_one_of_burns_optimizers_keeps_its_state_if_its_update_runs_out_of_memory() {
    alone(&[EXACT_MALLOC], || {
        let (device, mut optim) = (gpu(), Kind::Stock.adamw());
        let mut model = large(6, 1 << 22, &device);
        let grads = model.backward(model.sum());
        optim.step(&mut model, 0.25, grads).unwrap();
        let grads = model.backward(-model.sum());
        let mut attempt = |room| {
            with_room(room, &device, || {
                optim.step(&mut model, 0.25, grads.clone())
            })
        };
        (4..40)
            .map(|it| it * 50_000_000)
            .find(|room| attempt(*room).is_ok())
            .unwrap();
        // Without the first step's moments it would be back at 1.
        assert_close(
            &model.finish().unwrap().values()[5][..1],
            &[0.75 + 0.25 / 19.0],
            1e-3,
        );
    });
}

#[test]
fn on_wgpu_a_full_device_loses_no_weight_of_compact_state() {
    alone(&[EXACT_MALLOC], || {
        let (device, mut optim) = (
            gpu(),
            FusedAdamWConfig::new().with_compact_state(true).init(),
        );
        let mut model = large(6, 1 << 22, &device);
        let mut step = |model: &mut MixedPrecision<Weights>| {
            model.step(&mut optim, 0.25, model.backward(model.sum()))
        };
        let firsts = |net: Weights| net.values().iter().map(|it| it[0]).collect::<Vec<_>>();
        // A kernel takes memory too when it is first used.
        step(&mut model).unwrap();
        assert_close(&firsts(model.finish().unwrap()), &[0.75; 6], 1e-3);
        step(&mut model).unwrap();

        match with_room(30_000_000, &device, || model.finish()) {
            Ok(net) => assert_close(&firsts(net), &[0.5; 6], 1e-3),
            Err(error) => assert!(matches!(error, Error::Execution { .. }), "{error}"),
        }
        assert_close(&firsts(model.finish().unwrap()), &[0.5; 6], 1e-3);
        step(&mut model).unwrap();

        model = with_room(30_000_000, &device, || model.unfreeze());
        step(&mut model).or_else(|_| step(&mut model)).unwrap();
        assert_close(&firsts(model.finish().unwrap()), &[0.0; 6], 1e-3);
    });
}
