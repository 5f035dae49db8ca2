//! Statistics across devices.

use std::time::Duration;

use burn::module::Module;
use burn::tensor::Device;
use burn_safe_norm::{BatchNorm, Error, SyncGroup};

use super::harness::device_sets;
use super::norm::{column, layer, statistics};
use super::support::*;

/// Each replica's output, and its layer afterwards.
fn normalize(devices: &[Device], shards: &[&[f32]]) -> Vec<(Vec<f32>, BatchNorm)> {
    let (group, id) = (
        SyncGroup::new(shards.len()).unwrap(),
        layer(1, &cpu()).gamma.id,
    );
    on_threads(shards.len(), |rank| {
        let mut norm = layer(1, &devices[rank]);
        norm.gamma.id = id;
        let guard = group.enter(rank).unwrap();
        let output = norm.forward(column(shards[rank], &devices[rank]));
        guard.finish().unwrap();
        (
            if shards[rank].is_empty() {
                Vec::new()
            } else {
                values(output)
            },
            norm,
        )
    })
}

#[test]
fn statistics_are_weighted_by_count_and_stable() {
    let cases: [(&[&[f32]], f32, f32); 4] = [
        (&[&[0.0], &[4.0, 4.0, 4.0]], 3.0, 3.0),
        (&[&[], &[1.0, 3.0]], 2.0, 1.0),
        (&[&[1.0], &[3.0], &[5.0], &[7.0]], 4.0, 5.0),
        (&[&[10_000.0], &[10_001.0]], 10_000.5, 0.25),
    ];
    for devices in device_sets(4) {
        for (shards, mean, variance) in cases {
            for ((output, norm), shard) in normalize(&devices, shards).iter().zip(shards) {
                let expected: Vec<_> = shard
                    .iter()
                    .map(|it| (it - mean) / variance.sqrt())
                    .collect();
                assert_close(output, &expected, 1e-4);
                assert_close(&statistics(norm), &[0.1 * mean, 0.9 + 0.1 * variance], 1e-6);
                assert_eq!(norm.fallbacks(), 0);
            }
        }
    }
}

#[test]
fn the_fallback_and_a_rejection_are_the_whole_groups_and_count_once() {
    for devices in device_sets(2) {
        let alone = normalize(&devices, &[&[], &[3.0]]);
        assert_close(&alone[1].0, &[3.0], 1e-5);
        let spoilt = normalize(&devices, &[&[1.0, 2.0], &[f32::INFINITY]]);
        assert!(
            spoilt
                .iter()
                .all(|(output, _)| output.iter().all(|it| it.is_nan()))
        );

        let layers = || alone.iter().chain(&spoilt).map(|(_, norm)| norm);
        assert!(layers().all(|norm| statistics(norm) == [0.0, 1.0]));
        assert_eq!(layers().map(BatchNorm::fallbacks).sum::<u64>(), 1);
        assert_eq!(
            layers()
                .map(|it| it.rejected_updates().unwrap())
                .sum::<u64>(),
            1
        );
    }
}

#[test]
fn replicas_that_share_their_running_statistics_move_them_once_per_batch() {
    let (norm, group) = (layer(1, &cpu()), SyncGroup::new(3).unwrap());
    on_threads(3, |rank| {
        let norm = norm.clone().fork(&cpu());
        for _ in 0..2 {
            let _guard = group.enter(rank).unwrap();
            for _ in 0..2 {
                norm.forward(column(&[9.0 + rank as f32], &cpu()))
                    .backward();
            }
        }
    });
    assert_close(
        &statistics(&norm)[..1],
        &[10.0 * (1.0 - 0.9f32.powi(4))],
        1e-6,
    );
}

/// Replica 0 runs both layers and its backward pass, beside a replica 1 that does `other`.
fn beside(
    other: impl Fn(&SyncGroup, &[BatchNorm; 2]) + Sync,
    seconds: f32,
) -> (Result<(), Error>, Vec<f32>) {
    let group = SyncGroup::new(2)
        .unwrap()
        .with_time_limit(Duration::from_secs_f32(seconds));
    let layers = [layer(1, &cpu()), layer(1, &cpu())];
    let forks = layers.clone().map(|it| it.fork(&cpu()));
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| other(&group, &forks));
        let guard = group.enter(0).unwrap();
        let x = column(&[1.0, 2.0, 6.0], &cpu()).require_grad();
        let grads = layers[1]
            .forward(layers[0].forward(x.clone()))
            .exp()
            .backward();
        let result = guard.finish();
        drop(thread.join());
        (result, values(x.grad(&grads).unwrap()))
    })
}

fn one_sample(norm: &BatchNorm) -> burn::tensor::Tensor<2> {
    norm.forward(column(&[4.0], &cpu()))
}

#[test]
fn the_others_go_on_without_a_replica_that_ends_early() {
    let ways: [fn(&SyncGroup, &[BatchNorm; 2]); 3] = [
        |group, _| group.leave(1),
        |group, _| drop(group.enter(1)),
        |group, layers| {
            let _guard = group.enter(1);
            let _ = one_sample(&layers[0]);
        },
    ];
    for other in ways {
        let (result, grads) = beside(other, 20.0);
        assert!(
            result.is_ok() && grads.iter().all(|it| it.is_finite()),
            "{result:?} {grads:?}"
        );
    }
}

#[test]
fn a_replica_that_skips_a_layer_panics_or_never_comes_is_named_and_the_gradients_are_nan() {
    let skips = |group: &SyncGroup, layers: &[BatchNorm; 2]| {
        let _guard = group.enter(1);
        let _ = one_sample(&layers[1]);
    };
    let panics = |group: &SyncGroup, layers: &[BatchNorm; 2]| {
        let _guard = group.enter(1);
        let _ = layers[1].forward(one_sample(&layers[0]));
        panic!("before the backward pass");
    };
    let cases = [
        (
            beside(skips, 20.0),
            "wait for each other in different layers",
        ),
        (beside(panics, 20.0), "replica 1 panicked"),
        (
            beside(|_, _| (), 0.05),
            "replica 1 did not reach the layer within 50",
        ),
    ];
    for ((result, grads), reason) in cases {
        let message = result.unwrap_err().to_string();
        assert!(
            message.contains(reason) && message.contains("replica 1"),
            "{message}"
        );
        assert!(grads.iter().all(|it| it.is_nan()), "{grads:?}");
    }
}

#[test]
fn misuse_of_a_group_is_an_error() {
    assert!(SyncGroup::new(0).is_err());
    let group = SyncGroup::new(2).unwrap();
    let refusal = |rank| group.enter(rank).unwrap_err().to_string();
    assert!(refusal(2).contains("not in a group of 2"));
    let guard = group.enter(0).unwrap();
    assert!(refusal(1).contains("thread that is in a step already"));
    assert!(on_threads(1, |_| refusal(0))[0].contains("replica 0 is in a step already"));
    drop(guard);
    group.leave(0);
    assert!(refusal(0).contains("has left"));
}

#[test]
fn replicas_that_are_clones_and_not_forks_are_refused_before_they_can_block_each_other() {
    let (norm, group) = (layer(1, &cpu()), SyncGroup::new(2).unwrap());
    let messages = on_threads(2, |rank| {
        let guard = group.enter(rank).unwrap();
        one_sample(&norm.clone()).backward();
        guard.finish().unwrap_err().to_string()
    });
    assert!(
        messages.iter().all(|it| it.contains("Use `fork`")),
        "{messages:?}"
    );
}
