//! A fused step's launches, in their order.

use std::sync::Arc;

use burn::tensor::DType;
use burn_amp_core::lock;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;
use cubecl::zspace::metadata::Metadata;

use super::batch::{self, packed};
use super::scan::{self, Output};
use super::table::Table;
use super::update::{self, Destination};
use super::{compact, decide, empty_like, prepare};
use crate::device::queue;
use crate::ops::types::{Target, Update, Updated};
use burn_amp_core::extension::Fallible;
use burn_amp_core::extension::cube::Buffers;

pub fn launch(op: &Update, inputs: Buffers) -> Fallible<Buffers> {
    let (
        inputs,
        Updated {
            mut weights,
            masters,
            moments,
            steps,
        },
    ) = op.operands(inputs);
    let (inputs, steps) = (inputs.laid_out(), packed(steps));
    let [masters, moments] =
        [masters, moments].map(|it| it.into_iter().map(packed).collect::<Buffers>());
    let needed = |(weight, target): (&CubeTensor, &Target)| match op.compact {
        true => Some(compact::padded(weight.clone())),
        false => target.master.is_none().then(|| packed(weight.clone())),
    };
    let mut read: Vec<_> = weights.iter().zip(&*op.targets).map(needed).collect();
    if !op.frugal {
        // The old half weights of whole masters end here, so the new ones get their memory.
        weights.clear();
    }

    // A launch with a lost buffer would take the masters with it. So every allocation comes first.
    let (client, launches) = (&inputs.scale.client, Launches::of(op, &inputs.grads));
    let Launches { scan, update, .. } = &*launches;
    let (whole, compact) = match update {
        Updates::Whole(plan) => (plan.allocate(client), Vec::new()),
        Updates::Compact(plan) => (update::Fresh::default(), plan.allocate(op, client)),
    };
    let ((table, decision), (partials, of_target)) = match &op.decision {
        None => (
            inputs.allocate(&op.check, op.targets.len()),
            (scan.allocate(client).remove(0), scan.of_tensor.clone()),
        ),
        Some(given) => (
            inputs.around(Table::applying(
                client,
                &given.record(&op.check),
                op.targets.len(),
            )),
            prepare::partials_of(&given.norms, client),
        ),
    };
    let (requests, new_steps) = (
        prepare::requests(op, &of_target, &steps),
        empty_like(&steps),
    );
    let tensors = inputs
        .all()
        .chain(read.iter().flatten())
        .chain(&masters)
        .chain(&moments);
    let tensors = tensors
        .chain(&decision)
        .chain([&steps, &new_steps])
        .map(|it| &it.handle);
    let handles: Vec<_> = tensors
        .chain(whole.handles())
        .chain(&compact)
        .chain([&partials, &requests])
        .collect();
    let without = |lost: Handle| {
        decision.clone().map(|it| CubeTensor {
            handle: lost.clone(),
            ..it
        })
    };
    if let Err(error) = queue::check(client, handles.iter().copied()) {
        let lost = handles
            .into_iter()
            .find(|it| op.frugal && queue::check(client, [*it]).is_err());
        let decision = without(lost.ok_or(error)?.clone());
        return Ok(Updated {
            weights,
            masters,
            moments,
            steps,
        }
        .after(decision));
    }
    weights.clear();

    if op.decision.is_none() {
        scan.launch(
            [&inputs.grads, &[]],
            &inputs.scale,
            std::slice::from_ref(&partials),
        );
        decide::launch(&op.check, &inputs, (&partials, scan.partials), &decision);
    }
    op.method.apply(prepare::Launch {
        requests: &requests,
        partials: &partials,
        scale: &inputs.scale,
        steps: [&steps, &new_steps],
        table: &table,
        op,
    });
    let mut lost = None;
    match update {
        Updates::Whole(plan) => {
            let [wide, narrow] = op.method.apply(update::Launch {
                plan,
                fresh: whole,
                grads: &inputs.grads,
                weights: &read,
                masters: &masters,
                moments: &moments,
                table: &table,
                limit: Some(op.clipping.value),
                averaging: op.averaging,
            });
            weights.extend(
                narrow
                    .into_iter()
                    .zip(wide)
                    .filter_map(|(narrow, wide)| narrow.or(wide)),
            );
        }
        Updates::Compact(plan) => {
            let launched = op.method.apply(compact::Launch {
                op,
                plan,
                fresh: compact,
                grads: &inputs.grads,
                weights: &mut read,
                corrections: &masters,
                moments: &moments,
                table: &table,
            });
            lost = launched.err().map(without);
            weights.extend(read.into_iter().flatten());
        }
    }
    Ok(Updated {
        weights,
        masters,
        moments,
        steps: new_steps,
    }
    .after(lost.unwrap_or(decision)))
}

/// The launches of an update with certain targets, for as long as its gradients keep their layouts.
struct Launches {
    layouts: Vec<(Metadata, DType, bool)>,
    scan: scan::Plan,
    update: Updates,
}

enum Updates {
    Whole(update::Plan),
    Compact(compact::Plan),
}

impl Launches {
    fn of(op: &Update, grads: &[CubeTensor]) -> Arc<Self> {
        let layouts = || {
            grads
                .iter()
                .map(|it| (&*it.meta, it.dtype, batch::is_aligned(it)))
        };
        let holds = |known: &Arc<Launches>| {
            let mut pairs = known.layouts.iter().zip(layouts());
            known.layouts.len() == grads.len() && pairs.all(|((a, b, c), now)| (a, *b, *c) == now)
        };
        let mut kept = lock(&op.launches);
        let known = kept.take().and_then(|it| it.downcast().ok());
        let launches = known.filter(holds).unwrap_or_else(|| {
            let destination = |it: &Target| Destination {
                master: it.master.map(|(place, _)| place),
                half: it.half(),
                moments: it.moments,
            };
            Arc::new(Launches {
                layouts: layouts()
                    .map(|(meta, dtype, aligned)| (meta.clone(), dtype, aligned))
                    .collect(),
                scan: scan::Plan::new(grads, Output::None),
                update: match op.compact {
                    true => Updates::Compact(compact::Plan::new(op, grads)),
                    false => Updates::Whole(update::Plan::new(
                        grads,
                        op.targets.iter().map(destination).collect(),
                        op.planes().len(),
                    )),
                },
            })
        });
        *kept = Some(launches.clone());
        launches
    }
}
