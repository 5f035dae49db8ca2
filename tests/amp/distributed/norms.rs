//! BatchNorm's statistics across processes.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use burn_safe_norm::{BatchNorm, SyncGroup};

use super::super::harness::assert_says;
use super::super::norm::{layer, statistics};
use super::super::support::*;
use super::steps::spread;
use super::{assert_alike, on_ranks, on_ranks_of};

#[derive(Module, Debug)]
struct Net {
    linear: Linear,
    norms: [BatchNorm; 2],
}

impl Net {
    fn wrapped(device: &Device) -> MixedPrecision<Self> {
        let net = Self {
            linear: seeded(LinearConfig::new(2, 3).init(device)),
            norms: [layer(3, device), layer(3, device)],
        };
        in_half(Precision::F32).init(net).unwrap()
    }

    fn loss(&self, samples: &[f32]) -> Tensor<1> {
        let values: Vec<_> = samples.iter().flat_map(|it| [*it, it * it]).collect();
        let x = typed(
            &values,
            [samples.len(), 2],
            DType::F32,
            &self.linear.weight.device(),
        );
        let x = if samples.is_empty() {
            Tensor::empty([0, 3], &x.device())
        } else {
            self.linear.forward(x)
        };
        let output = self.norms[1].forward(self.norms[0].forward(x).tanh());
        if samples.is_empty() {
            Tensor::zeros([1], &output.device())
        } else {
            output.exp().mean()
        }
    }

    fn numbers(&self) -> Vec<f32> {
        let norms = self
            .norms
            .iter()
            .flat_map(|it| [values(it.gamma.val()), statistics(it)].concat());
        values(self.linear.weight.val())
            .into_iter()
            .chain(norms)
            .collect()
    }
}

#[test]
fn ranks_with_unequal_empty_and_no_batches_normalize_as_one_process() {
    on_ranks(3, |world| {
        let (device, group) = (
            world.device().autodiff(),
            SyncGroup::across(world.rank(), world.norm_exchange()),
        );
        for sharded in [false, true] {
            let (mut one, mut its) = (Net::wrapped(&device), FusedSgdConfig::new().init());
            let (mut model, mut optim) = (
                spread(Net::wrapped(&device), sharded, &world),
                FusedSgdConfig::new().init(),
            );
            // Each rank's micro-batches.
            let steps: [[&[&[f32]]; 3]; 5] = [
                [&[&[0.1]], &[&[0.9]], &[&[-0.7]]],
                [&[&[0.3, -0.2, 1.1]], &[&[]], &[&[0.5]]],
                [&[], &[&[0.4]], &[&[-1.0, 0.8]]],
                [&[&[], &[0.2, 0.6]], &[&[1.0, 0.1], &[-0.5]], &[&[-0.3]]],
                // The singleton rule goes by the total.
                [&[&[0.7]], &[], &[&[]]],
            ];
            for ranks in steps {
                let together = |turn: usize| {
                    ranks
                        .iter()
                        .filter_map(|it| it.get(turn))
                        .flat_map(|it| it.to_vec())
                        .collect::<Vec<_>>()
                };
                let (batches, mut whole) = ([together(0), together(1)], ScaledGradients::default());
                for batch in batches.iter().filter(|it| !it.is_empty()) {
                    whole
                        .accumulate(one.backward(
                            one.loss(batch) * batch.len() as f32 / batches.concat().len() as f32,
                        ))
                        .unwrap();
                }
                one.step(&mut its, 0.3, whole).unwrap();

                let (guard, mut grads) =
                    (group.enter(world.rank()).unwrap(), RankGradients::default());
                for batch in ranks[world.rank()] {
                    grads
                        .accumulate(model.backward(model.loss(batch), batch.len()))
                        .unwrap();
                }
                guard.finish().unwrap();
                model.step(&mut optim, 0.3, grads).unwrap();
                assert_close(&model.numbers(), &one.numbers(), 1e-4);
                assert_alike(&world, &model.numbers());
            }
            assert_eq!(
                world.all_gather(model.norms[0].fallbacks()).unwrap(),
                [1, 0, 0]
            );
        }
    });
}

#[test]
fn without_a_group_all_get_the_running_statistics_of_the_lowest_rank_with_data() {
    on_ranks_of(&[BackendChoice::Cpu], 3, |world| {
        let (one, mut model) = (
            Net::wrapped(&cpu()),
            spread(Net::wrapped(&cpu()), false, &world),
        );
        let batch: &[f32] = [&[][..], &[0.1, 0.5], &[2.0, -3.0]][world.rank()];
        model
            .step(
                &mut FusedSgdConfig::new().init(),
                0.0,
                model.backward(model.loss(batch), batch.len()),
            )
            .unwrap();
        _ = one.loss(&[0.1, 0.5]);
        assert_eq!(model.numbers(), one.numbers());
    });
}

#[test]
fn ranks_in_different_layers_and_a_wrong_use_are_errors_and_the_next_step_works() {
    on_ranks_of(&[BackendChoice::Cpu], 2, |world| {
        let (rank, group) = (
            world.rank(),
            SyncGroup::across(world.rank(), world.norm_exchange()),
        );
        let (mut model, x) = (
            spread(Net::wrapped(&cpu()), false, &world),
            Tensor::<2>::ones([2, 3], &cpu()),
        );
        assert_says(&group.enter(1 - rank).unwrap_err(), &["another process"]);

        let guard = group.enter(rank).unwrap();
        assert!(values(model.norms[rank].forward(x.clone()))[0].is_nan());
        assert_says(
            &guard.finish().unwrap_err(),
            &["ranks 0 and 1", "different norms"],
        );

        // One leaves the last layer out, and so is in its backward pass too early.
        let guard = group.enter(rank).unwrap();
        let loss = model.norms[..=rank]
            .iter()
            .fold(x.clone(), |x, it| it.forward(x))
            .sum();
        drop(model.backward(loss, 2));
        assert_says(&guard.finish().unwrap_err(), &["different norms"]);

        let guard = group.enter(rank).unwrap();
        _ = layer(3, &cpu()).forward(x);
        assert_says(&guard.finish().unwrap_err(), &["in no `Distributed` model"]);

        let guard = group.enter(rank).unwrap();
        let grads = model.backward(model.loss(&[rank as f32]), 1);
        guard.finish().unwrap();
        model
            .step(&mut FusedSgdConfig::new().init(), 0.1, grads)
            .unwrap();
        assert_eq!(model.report().unwrap().outcome(), Some(Outcome::Applied));

        // A graph that no backward pass frees must not keep the job from ending.
        let guard = group.enter(rank).unwrap();
        _ = model.loss(&[rank as f32]);
        guard.finish().unwrap();
    });
}
