//! BatchNorm's statistics across processes.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor};
use burn_amp::*;
use burn_safe_norm::BatchNorm;

use super::super::harness::assert_says;
use super::super::norm::{layer, statistics};
use super::super::support::*;
use super::steps::spread;
use super::{assert_alike, on_ranks, on_ranks_of};

#[derive(Module, Debug)]
struct Net {
    linear: Linear,
    norms: [BatchNorm; 2],
    recomputes: bool,
}

impl Net {
    fn wrapped(device: &Device) -> MixedPrecision<Self> {
        let net = Self {
            linear: seeded(LinearConfig::new(2, 3).init(device)),
            norms: [layer(3, device), layer(3, device)],
            recomputes: false,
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
        let both =
            |norms: &[BatchNorm; 2], x: Tensor<2>| norms[1].forward(norms[0].forward(x).tanh());
        let output = match self.recomputes {
            true => recompute(&self.norms, x, both),
            false => both(&self.norms, x),
        };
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
        let device = world.device().autodiff();
        world.sync_norms();
        for (sharded, recomputes) in [(false, false), (true, false), (true, true)] {
            let (mut one, mut its) = (Net::wrapped(&device), FusedSgdConfig::new().init());
            let net = Net {
                recomputes,
                ..Net::wrapped(&device).masters()
            };
            let (mut model, mut optim) = (
                spread(in_half(Precision::F32).init(net).unwrap(), sharded, &world),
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

                let mut grads = ScaledGradients::default();
                for batch in ranks[world.rank()] {
                    grads
                        .accumulate(model.backward(model.loss(batch), batch.len()))
                        .unwrap();
                }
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
        let rank = world.rank();
        world.sync_norms();
        let (mut model, x) = (
            spread(Net::wrapped(&cpu()), false, &world),
            Tensor::<2>::ones([2, 3], &cpu()),
        );
        let mut optim = FusedSgdConfig::new().init();
        let output = model.norms[rank].forward(x.clone());
        assert!(values(output.clone())[0].is_nan());
        let error = model
            .step(&mut optim, 0.1, model.backward(output.sum(), 2))
            .unwrap_err();
        assert_says(&error, &["ranks 0 and 1", "different norms"]);

        // Only rank 1 runs the last layer. A layer that is in no model of the world keeps to itself.
        let own = layer(3, &cpu());
        _ = own.forward(x.clone() * rank as f32);
        assert_eq!(statistics(&own)[0] == 0.0, rank == 0);
        let loss = model.norms[..=rank]
            .iter()
            .fold(x, |x, it| it.forward(x))
            .sum();
        model
            .step(&mut optim, 0.1, model.backward(loss, 2))
            .unwrap();
        assert_eq!(model.report().unwrap().applied_steps(), 1);

        // A graph that no backward pass frees must not keep the job from ending.
        _ = model.loss(&[rank as f32]);
    });
}

#[test]
fn the_devices_of_several_processes_normalize_as_one_device() {
    on_ranks(2, |world| {
        world.sync_norms();
        let device = world.device().autodiff();
        let devices = match world.backend() {
            // `share_first` would give every rank GPU 0, but each rank's model is on its own GPU.
            burn_amp::BackendChoice::Cuda => vec![world.device(); 2],
            backend => DeviceSet::find(backend).unwrap().share_first(2).unwrap(),
        };
        let (mut one, mut its) = (Net::wrapped(&device), FusedSgdConfig::new().init());
        let model = spread(Net::wrapped(&device), true, &world);
        let (mut model, mut optim) = (
            DataParallel::new(model, &devices).unwrap(),
            FusedSgdConfig::new().init(),
        );
        // Then one device has nothing, and then one process.
        for batch in [&[0.1, 0.9, -0.7, 0.3, 0.5][..], &[0.4, -1.0, 0.8], &[0.7]] {
            one.step(&mut its, 0.3, one.backward(one.loss(batch)))
                .unwrap();
            let own = world.share(batch);
            let work = |replica: &mut Replica<Net>| match replica.share(own) {
                [] => Ok(()),
                part => Ok(replica.backward(replica.loss(part), part.len())?),
            };
            let (grads, _) = model.backward(own.len(), work).unwrap();
            model.step(&mut optim, 0.3, grads).unwrap();
            assert_close(&model.numbers(), &one.numbers(), 1e-4);
            assert_alike(&world, &model.numbers());
        }
    });
}
