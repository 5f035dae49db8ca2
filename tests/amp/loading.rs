//! Whatever saves must load, and loading changes only what it was called on.

use std::fs;

use burn::module::{Module, ModuleMapper, Param};
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;

use super::harness::assert_says;
use super::norm::{column, layer, statistics};
use super::support::*;

fn adamw() -> FusedOptimizer {
    FusedAdamWConfig::new().init()
}

struct NewIds;

impl ModuleMapper for NewIds {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        Param::from_tensor(param.val())
    }
}

fn stepped(values: &[&[f32]], device: &Device) -> (MixedPrecision<Weights>, FusedOptimizer) {
    let (mut model, mut optim) = (wrap(Weights::new(values, device), modest()), adamw());
    let grads = model.backward(model.sum());
    model.step(&mut optim, 0.1, grads).unwrap();
    (model, optim)
}

#[test]
fn a_linear_layer_in_column_layout_loads_and_trains_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for device in devices() {
        for outputs in [5, 3] {
            let new = || {
                wrap(
                    LinearConfig::new(3, outputs)
                        .with_layout(LinearLayout::Col)
                        .init(&device),
                    modest(),
                )
            };
            let step = |model: &mut MixedPrecision<Linear>, optim: &mut FusedOptimizer| {
                let output = model
                    .forward(model.cast(Tensor::<2>::from_floats([[1.0, 2.0, -3.0]], &device)));
                let grads = model.backward(output.cast(DType::F32).square().mean());
                model.step(optim, 0.1, grads).unwrap();
                values(model.masters().weight.val())
            };
            let (mut model, mut optim) = (new(), adamw());
            let first = step(&mut model, &mut optim);
            model.save_checkpoint(&path, &optim, &()).unwrap();
            assert_eq!(
                values(
                    new()
                        .load_record(model.clone().into_record())
                        .masters()
                        .weight
                        .val()
                ),
                first
            );

            let (mut resumed, mut its_optim) = (new(), adamw());
            resumed
                .load_checkpoint::<()>(&path, &mut its_optim)
                .unwrap();
            assert_eq!(
                step(&mut resumed, &mut its_optim),
                step(&mut model, &mut optim)
            );
            // It is saved as before, too.
            resumed.save_checkpoint(&path, &its_optim, &()).unwrap();
            model.load_checkpoint::<()>(&path, &mut optim).unwrap();
            assert_eq!(
                step(&mut resumed, &mut its_optim),
                step(&mut model, &mut optim)
            );
        }
    }
}

#[test]
fn a_file_with_other_ties_is_refused_with_the_parameters() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for device in devices() {
        let new = |tied: bool| {
            let mut net = Weights::new(&[&[1.0], &[2.0], &[3.0]], &device);
            if tied {
                net.w[2] = net.w[0].clone();
            }
            wrap(net, modest())
        };
        for (saved, message) in [
            (true, "tied in the file, and not in this model"),
            (false, "tied in this model, and not in the file"),
        ] {
            new(saved).save_checkpoint(&path, &adamw(), &()).unwrap();
            let mut other = new(!saved);
            let error = other
                .load_checkpoint::<()>(&path, &mut adamw())
                .unwrap_err();
            assert_says(&error, &["`w.0` and `w.2`", message]);
            assert_eq!(other.w[0].id == other.w[2].id, !saved);
            new(saved)
                .load_checkpoint::<()>(&path, &mut adamw())
                .unwrap();
        }
    }
}

#[test]
fn loading_into_a_clone_leaves_the_running_statistics_of_the_original() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for device in devices() {
        let model = wrap(layer(1, &device), modest());
        model.save_checkpoint(&path, &adamw(), &()).unwrap();
        let record = model.clone().into_record();
        let _ = model.forward(column(&[8.0, 12.0], &device));

        let mut best = model.clone();
        best.load_checkpoint::<()>(&path, &mut adamw()).unwrap();
        for loaded in [best, model.clone().load_record(record)] {
            assert_eq!(statistics(&loaded), [0.0, 1.0]);
        }
        assert_close(&statistics(&model), &[1.0, 1.3], 1e-6);
    }
}

#[test]
fn another_models_optimizer_is_refused_at_the_save() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for device in devices() {
        let [(generator, _), (_, of_critic)] = [(); 2].map(|()| stepped(&[&[1.0]], &device));
        let error = generator
            .save_checkpoint(&path, &of_critic, &())
            .unwrap_err();
        assert_says(&error, &["cannot write", "none of this model's parameters"]);
        assert!(!path.exists());

        // Its own is accepted, also once the parameters that it stepped are gone, as LoRA's are by a merge.
        let (model, optim) = stepped(&[&[1.0]], &device);
        model
            .map(&mut NewIds)
            .save_checkpoint(&path, &optim, &())
            .unwrap();
        fs::remove_file(&path).unwrap();
    }
}

#[test]
#[cfg(unix)]
fn a_symbolic_link_stays_and_its_target_is_written() {
    use std::os::unix::fs::symlink;

    let folder = tempfile::tempdir().unwrap();
    let [link, target, circle] = ["latest", "store/run", "circle"].map(|it| folder.path().join(it));
    fs::create_dir(target.parent().unwrap()).unwrap();
    symlink("store/run", &link).unwrap();
    let (mut model, mut optim) = stepped(&[&[1.0]], &cpu());
    // At first the target does not exist.
    for state in [1, 2] {
        model.save_checkpoint(&link, &optim, &state).unwrap();
        assert!(link.is_symlink());
        assert_eq!(
            model.load_checkpoint::<i32>(&target, &mut optim).unwrap(),
            state
        );
    }
    symlink("circle", &circle).unwrap();
    assert_says(
        &model.save_checkpoint(&circle, &optim, &()).unwrap_err(),
        &["loop"],
    );
}

#[test]
#[cfg(unix)]
fn a_folder_that_someone_else_has_locked_is_saved_to() {
    let folder = tempfile::tempdir().unwrap();
    let lock = fs::File::open(folder.path()).unwrap();
    lock.lock().unwrap();
    let (model, optim) = stepped(&[&[1.0]], &cpu());
    model
        .save_checkpoint(folder.path().join("run"), &optim, &())
        .unwrap();
    assert!(folder.path().join("run").exists());
}

/// Locks and scratch files tell threads apart as they do processes.
#[test]
fn two_writers_of_one_path_both_succeed_and_the_file_is_one_of_theirs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let new = |writer: usize| {
        wrap(
            Weights::new(&[&vec![writer as f32; 1 << 18]], &cpu()),
            modest(),
        )
    };
    on_threads(2, |writer| {
        let (model, mut reader) = (new(writer), new(2));
        for _ in 0..40 {
            model.save_checkpoint(&path, &adamw(), &writer).unwrap();
            let found: usize = reader.load_checkpoint(&path, &mut adamw()).unwrap();
            assert_eq!(reader.values()[0][99], found as f32);
        }
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
