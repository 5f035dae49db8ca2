//! A fused step's launches, in their order.

use std::sync::Arc;

use burn::tensor::DType;
use burn_amp_core::extension::launch::{self, packed};
use burn_amp_core::extension::{Buffers, Fallible};
use burn_amp_core::lock;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;
use cubecl::zspace::metadata::Metadata;

use super::batch::Homes;
use super::compact::{self, CompactLaunches};
use super::scan::{Output, ScanLaunches};
use super::table::Table;
use super::update::{self, Destination, UpdateLaunches};
use super::uploads::Layout;
use super::{decide, empty_like, prepare};
use crate::device::queue;
use crate::ops::types::{Target, Update, next};

pub fn launch(op: &Update, inputs: Buffers) -> Fallible<Buffers> {
    let (inputs, mut state) = op.operands(inputs);
    let inputs = inputs.laid_out();
    state.steps = packed(state.steps);
    state.averaged = state.averaged.map(|counts| counts.map(packed));
    state.masters = state.masters.into_iter().map(packed).collect();
    state.moments = state.moments.into_iter().map(packed).collect();
    let needed = |(weight, target): (&CubeTensor, &Target)| match op.compact {
        true => Some(compact::padded(weight.clone())),
        false => target.master.is_none().then(|| packed(weight.clone())),
    };
    let mut read: Vec<_> = state.weights.iter().zip(&*op.targets).map(needed).collect();
    let homes = op.resident.as_ref().map(|_| Homes::of(&state.weights));
    let overwritten = homes.as_ref().map_or(Vec::new(), |_| state.weights.clone());
    if !op.consumes_weights {
        // The old half weights of whole masters end here, so the new ones get their memory.
        state.weights.clear();
    }

    // A launch with a lost buffer would take the masters with it. So every allocation comes first.
    let (client, launches) = (&inputs.scale.client, Launches::of(op, &inputs.grads, homes));
    let Launches { scan, update, .. } = &*launches;
    let (whole, compact) = match update {
        Updates::Whole(plan) => (plan.allocate(client, &overwritten), Vec::new()),
        Updates::Compact(plan) => (
            update::Fresh::default(),
            plan.allocate(op, client, &overwritten),
        ),
    };
    let layout = Layout {
        partials: scan.of_tensor.clone(),
        step_counts: state.steps.meta.num_elements(),
    };
    let mut uploads = layout.buffers(op, client)?.into_iter();
    let [requests] = next(&mut uploads);
    let (table, decision) = match uploads.next() {
        None => inputs.allocate(&op.check, op.targets.len()),
        Some(decided) => inputs.around(Table::over(decided, op.check.words())),
    };
    let partials = uploads
        .next()
        .unwrap_or_else(|| scan.allocate(client).remove(0));
    let new_steps = empty_like(&state.steps);
    let new_averaged = state
        .averaged
        .as_ref()
        .map(|counts| counts.each_ref().map(empty_like));
    let stores = state.masters.iter().chain(&state.moments);
    let tensors = inputs.all().chain(read.iter().flatten()).chain(stores);
    let tensors = tensors.chain(&decision).chain([&state.steps, &new_steps]);
    let tensors = tensors.chain(state.averaged.iter().chain(&new_averaged).flatten());
    let mut handles: Vec<_> = tensors.map(|tensor| &tensor.handle).collect();
    handles.extend(whole.handles().chain(&compact));
    handles.extend([&partials, &requests]);
    let without = |lost: Handle| {
        decision.clone().map(|it| CubeTensor {
            handle: lost.clone(),
            ..it
        })
    };
    if let Err(error) = queue::check(client, handles.iter().copied()) {
        let is_lost =
            |handle: &&Handle| op.consumes_weights && queue::check(client, [*handle]).is_err();
        let decision = without(handles.into_iter().find(is_lost).ok_or(error)?.clone());
        return Ok(state.after(decision));
    }
    state.weights.clear();

    if op.decision.is_none() {
        let buffers = std::slice::from_ref(&partials);
        scan.launch([&inputs.grads, &[]], &inputs.scale, buffers);
        decide::launch(&op.check, &inputs, (&partials, scan.partials), &decision);
    }
    op.method.apply(prepare::Launch {
        requests: &requests,
        partials: &partials,
        scale: &inputs.scale,
        steps: [&state.steps, &new_steps],
        table: &table,
        op,
    });
    if let (Some(rate), Some(old), Some(new)) = (op.averaging, &state.averaged, &new_averaged) {
        prepare::launch_averages(&requests, [old, new], &table, rate);
    }
    let mut lost = None;
    match update {
        Updates::Whole(plan) => {
            let [wide, narrow] = op.method.apply(update::Launch {
                plan,
                fresh: whole,
                grads: &inputs.grads,
                weights: &read,
                masters: &state.masters,
                moments: &state.moments,
                table: &table,
                limit: Some(op.clipping.value),
                has_averages: op.averaging.is_some(),
            });
            let pairs = narrow.into_iter().zip(wide);
            state.weights = pairs.filter_map(|(narrow, wide)| narrow.or(wide)).collect();
        }
        Updates::Compact(plan) => {
            let launched = op.method.apply(compact::Launch {
                op,
                plan,
                fresh: compact,
                grads: &inputs.grads,
                weights: &mut read,
                corrections: &state.masters,
                moments: &state.moments,
                table: &table,
            });
            lost = launched.err().map(without);
            state.weights.extend(read.into_iter().flatten());
        }
    }
    (state.steps, state.averaged) = (new_steps, new_averaged);
    Ok(state.after(lost.unwrap_or(decision)))
}

/// The launches of an update with certain targets, for as long as its gradients keep their layouts.
struct Launches {
    layouts: Vec<(Metadata, DType, bool)>,
    homes: Option<Homes>,
    scan: ScanLaunches,
    update: Updates,
}

enum Updates {
    Whole(UpdateLaunches),
    Compact(CompactLaunches),
}

impl Launches {
    fn of(op: &Update, grads: &[CubeTensor], homes: Option<Homes>) -> Arc<Self> {
        let aligned = launch::is_aligned;
        let layouts = || grads.iter().map(|it| (&*it.meta, it.dtype, aligned(it)));
        let holds = |known: &Arc<Launches>| {
            let mut pairs = known.layouts.iter().zip(layouts());
            known.homes == homes
                && known.layouts.len() == grads.len()
                && pairs.all(|((a, b, c), now)| (a, *b, *c) == now)
        };
        let mut kept = lock(&op.launches);
        let known = kept.take().and_then(|it| it.downcast().ok());
        let launches = known.filter(holds).unwrap_or_else(|| {
            let destination = |it: &Target| Destination {
                master: it.master.map(|(place, _)| place),
                half: it.half(),
                moments: it.moments,
            };
            let destinations = op.targets.iter().map(destination).collect();
            let owned = |(meta, dtype, aligned): (&Metadata, _, _)| (meta.clone(), dtype, aligned);
            // The gradients that the user replaced come last, and are only scanned.
            let (applied, planes) = (&grads[..op.targets.len()], op.planes().len());
            Arc::new(Launches {
                layouts: layouts().map(owned).collect(),
                scan: ScanLaunches::new(grads, Output::None),
                update: match op.compact {
                    true => Updates::Compact(CompactLaunches::new(op, applied, homes.as_ref())),
                    false => Updates::Whole(UpdateLaunches::new(
                        applied,
                        destinations,
                        planes,
                        homes.as_ref(),
                    )),
                },
                homes,
            })
        });
        *kept = Some(launches.clone());
        launches
    }
}
