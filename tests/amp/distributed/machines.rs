//! Jobs on several machines, all of which are this one.

use std::process::Command;

use burn::tensor::{DType, Tensor};
use burn_amp::*;

use super::super::support::*;
use super::steps::spread;
use super::{assert_alike, launched, mpirun};

/// Ranks of different machines talk through TCP on loopback, and those of one through shared memory.
fn on_machines(slots: &[usize], placement: &str) -> Command {
    let host = |(at, slots)| format!("127.0.0.{}:{slots}", at + 2);
    let hosts: Vec<_> = slots.iter().enumerate().map(host).collect();
    let agent = std::path::absolute("tests/amp/distributed/enter-machine").unwrap();
    let mut command = mpirun();
    command
        .env("OMPI_MCA_btl", "self,vader,tcp")
        .env("OMPI_MCA_btl_tcp_if_include", "lo");
    command.args(["--host", &hosts.join(","), "--map-by", placement]);
    command.args(["--mca", "plm_rsh_agent"]).arg(agent);
    command
}

/// The bytes that this rank sends to other machines during `work`.
fn leaving(world: &World, work: impl FnOnce()) -> u64 {
    if world.backend() == BackendChoice::Cuda {
        #[cfg(feature = "simulated")]
        return super::super::simulated::counted("bytes to other machines", work);
    }
    // Linux counts what is written to sockets, and shared memory needs no such call.
    let written = || {
        let counts = std::fs::read_to_string("/proc/self/io").unwrap();
        counts
            .lines()
            .find_map(|it| it.strip_prefix("wchar: ")?.parse::<u64>().ok())
            .unwrap()
    };
    let before = written();
    work();
    written() - before
}

/// A real NCCL would not share one GPU among machines.
fn backends() -> &'static [BackendChoice] {
    &[BackendChoice::Cpu, BackendChoice::Cuda][..1 + usize::from(cfg!(feature = "simulated"))]
}

#[test]
fn a_machine_sends_no_more_than_in_a_ring() {
    const ELEMENTS: usize = 8 << 15;
    launched(
        || on_machines(&[4, 4], "slot"),
        backends(),
        8,
        |world| {
            for sharded in [false, true] {
                let start = wrap(
                    Weights::new(&[&vec![0.0; ELEMENTS]], &world.device().autodiff()),
                    modest(),
                );
                let (mut model, mut optim) =
                    (spread(start, sharded, &world), FusedSgdConfig::new().init());
                let grads = model.backward(model.sum(), 1);
                let own = leaving(&world, || model.step(&mut optim, 0.5, grads).unwrap());

                // A ring leaves each machine once, with 2 (N − 1) / N of the f16 gradients. Half of them must go each way.
                let (bytes, ring) = (2.0 * ELEMENTS as f64, 2.0 * 7.0 / 8.0);
                for machine in world.all_gather(own).unwrap().chunks(4) {
                    let share = machine.iter().sum::<u64>() as f64 / bytes;
                    println!(
                        "a machine sends {share:.3} times the gradients' bytes, and {:.3} times a ring's",
                        share / ring
                    );
                    assert!((1.0..=1.1 * ring).contains(&share), "{share}");
                }
            }
        },
    );
}

#[test]
fn unequal_machines_with_mixed_ranks_give_the_weighted_mean_also_near_the_end_of_the_range() {
    // Ranks 0, 2 and 4 share a machine.
    launched(
        || on_machines(&[3, 2], "node"),
        backends(),
        5,
        |world| {
            let (device, rank) = (world.device().autodiff(), world.rank());
            let pattern: Vec<_> = (0..1000).map(|at| (at % 97) as f32 / 2.0).collect();
            for sharded in [false, true] {
                let start = wrap(Weights::new(&[&[0.0; 1000]], &device), modest());
                let (mut model, mut optim) =
                    (spread(start, sharded, &world), FusedSgdConfig::new().init());
                let mut expected = vec![0.0; 1000];
                // In the second step the smaller machine has no samples.
                for samples in [[1, 2, 3, 4, 6], [1, 0, 2, 0, 1]] {
                    // At the scale of 1,024 a gradient is up to 61,440, and no sum of two would fit.
                    let gradient: Tensor<1> = vector(&pattern, &device) + 3.0 * rank as f32;
                    let loss = (model.w[0].val().cast(DType::F32) * gradient).sum();
                    model
                        .step(&mut optim, 1.0, model.backward(loss, samples[rank]))
                        .unwrap();
                    let weighted: usize = samples
                        .iter()
                        .zip(0..)
                        .map(|(count, rank)| count * 3 * rank)
                        .sum();
                    let offset = weighted as f32 / samples.iter().sum::<usize>() as f32;
                    expected
                        .iter_mut()
                        .zip(&pattern)
                        .for_each(|(weight, it)| *weight -= it + offset);
                }
                let (masters, working) = (
                    model.finish().unwrap().values().concat(),
                    model.values().concat(),
                );
                assert_close(&masters, &expected, 1e-3);
                assert_close(&working, &expected, 2e-3);
                assert_alike(&world, &[masters, working].concat());
            }
        },
    );
}
