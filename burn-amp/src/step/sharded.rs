//! One rank's part in a step whose state is sharded.
//!
//! ```text
//! scan the pieces ─► tell all ranks ─► decide on the host ─► update the pieces ─► tell all ranks
//! ```
//!
//! Every host decides from the same numbers, so all have the same record, whatever their devices.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::Module;

use super::decision::{Found, decide, root};
use super::ops::{Check, Decision};
use super::plan::Plan;
use super::{Kind, LossScaler, Parts, ScaledGradients, fused, grad_limit, learning_rates};
use crate::device::readback::Readback;
use crate::device::tensor::{from_floats, from_words, read_words};
use crate::error::Result;
use crate::params::{Masters, Parameter, Table};
use crate::scale::rule::{DIVERGED_WORD, STATE_WORDS, outcome};
use crate::scale::{Rate, Step};

/// The other ranks. Each call gives what all have passed, in their order, or an error if any has passed one. A parameter
/// is known by its place among those that have a gradient.
pub trait Peers {
    fn found(&mut self, own: Result<Vec<(usize, Found)>>) -> Result<Vec<(usize, Found)>>;

    /// After the update: the weights that would have left their range.
    fn strayed(&mut self, own: Result<Vec<usize>>) -> Result<Vec<usize>>;
}

/// Steps this rank's `pieces`, which have the ids and paths of their parameters. `reached` are the whole parameters that
/// have a gradient, and `grads` has it for those of their pieces that are not empty. Returns whether the step was applied.
pub fn step<M: Module>(
    LossScaler { scaler, plans, .. }: &mut LossScaler,
    (mut optim, mut rate): (Parts, Rate),
    (pieces, masters): (&mut M, &mut Masters),
    (mut grads, reached, loss): (ScaledGradients, Arc<[Arc<Parameter>]>, f32),
    peers: &mut impl Peers,
) -> Result<bool> {
    let (part, device) = (grads.part(), scaler.device.clone());
    let places: HashMap<_, _> = reached.iter().map(|it| it.id).zip(0..).collect();
    let own: Vec<usize> = grads.reached().map(|it| places[&it.id]).collect();

    let mut prepared = None;
    let mut prepare = || {
        let upcoming = rate.upcoming(scaler.latest_of(part))?;
        let check = Check {
            settings: scaler.settings,
            grads: reached.len(),
            counted: reached.len(),
            grad_limit: grad_limit(&optim.0, &scaler.settings)?,
            same_pass: false,
            position: upcoming.position,
        };
        let [shared, latest] = scaler.records(part).map(read_words);
        let (records, mut update, mut found) = ([shared?, latest?], None, Vec::new());
        if !own.is_empty() {
            let table = Table::of(pieces);
            let plan = match plans
                .get(&part.optimizer)
                .filter(|it| it.holds(&table, &grads, masters, &optim))
            {
                Some(plan) => plan.clone(),
                None => Arc::new(Plan::new(
                    table,
                    &grads,
                    (&*pieces, &mut *masters),
                    &mut optim,
                    scaler,
                )?),
            };
            plans.insert(part.optimizer, plan.clone());
            let lrs = learning_rates(&plan.params, &upcoming.rates, &scaler.warnings)?;
            let (inputs, _) = grads.take_inputs(&plan, scaler.records(part), &device)?;
            found = Found::in_each(inputs[Check::FIXED_INPUTS..].to_vec(), inputs[0].clone())?;
            update = Some((plan, lrs, upcoming.first, inputs));
        }
        prepared = Some((check, records, update));
        Ok(own.iter().copied().zip(found).collect())
    };
    let mut found = vec![Found::default(); reached.len()];
    for (at, more) in peers.found(prepare())? {
        found[at].absorb(more);
    }
    let (check, records, update) = prepared.expect("no rank has failed");
    let (state, mut record) = decide(&check, &found, &[loss], [&records[0], &records[1]]);

    let is_applied = state.outcome == outcome::APPLIED;
    if is_applied {
        let apply = || {
            let (Some((plan, lrs, first, inputs)), (Kind::Fused(optim), average)) = (update, optim)
            else {
                return Ok(Vec::new());
            };
            let decision = Decision {
                state: record[..STATE_WORDS]
                    .iter()
                    .map(|it| it.to_le_bytes())
                    .collect(),
                norms: own.iter().map(|at| root(found[*at].squares)).collect(),
            };
            let check = Check {
                grads: own.len(),
                counted: own.len(),
                ..check
            };
            let stepped = fused::update(
                (optim, average),
                (check, Some(decision), inputs),
                (&plan, lrs, first),
                (pieces, masters),
            )?;
            let flags = stepped.record.get()?[STATE_WORDS..].chunks_exact(2);
            Ok(own
                .iter()
                .zip(flags)
                .filter(|(_, flags)| flags[0] != 0)
                .map(|(at, _)| *at)
                .collect())
        };
        for at in peers.strayed(apply())? {
            (record[DIVERGED_WORD], record[STATE_WORDS + 2 * at]) = (1, 1);
        }
    }

    let step = Step {
        words: Readback::known(from_words(&record, &device), record),
        params: reached,
        decided: None,
    };
    scaler.push(
        part,
        step,
        from_floats(vec![state.scale], &device).into_dispatch(),
    );
    rate.used(scaler.latest_of(part));
    Ok(is_applied)
}
