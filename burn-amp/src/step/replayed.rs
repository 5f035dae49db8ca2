//! The host's part in a step whose launches are a graph.

use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::Tensor;

use super::plan::{StepPlan, Weights, learning_rates};
use super::prepared::Stepped;
use super::{Runner, Stepper, conclude, coverage};
use crate::device::readback::Readback;
use crate::error::{Error, Result};
use crate::gradients::ScaledGradients;
use crate::optim::any::OptimizerMut;
use crate::scale::{Coverage, Portion, Rate, Upcoming};

/// What all replays of a step have in common.
pub struct Outline {
    portion: Portion,
    coverage: Vec<Coverage>,
    plan: Arc<StepPlan>,
}

impl Stepper {
    /// Gives the device a step's work, from this `scale` and these `records`, and keeps only its plan. The rates are for `runner`
    /// to replace. Returns the step's record and the next scale.
    pub fn rehearse<M: Module>(
        &mut self,
        (scale, records): (Tensor<1>, [DispatchTensor; 2]),
        runner: Runner,
        optim: OptimizerMut,
        weights: Weights<M>,
        grads: ScaledGradients,
    ) -> Result<(Outline, [DispatchTensor; 2])> {
        grads.check_fault()?;
        if grads.reached().next().is_none() {
            let problem = "the closure's loss has reached no parameter. Compute it from the model that the closure is given, \
                and check that this is not frozen";
            return Err(Error::NoGradients(problem.into()));
        }
        let (portion, coverage) = (grads.portion(), coverage(&grads));
        let mut stand_in = Self::new(self.scaler.standing_in(scale, records));
        (stand_in.plans, stand_in.runner) = (self.plans.clone(), Some(runner));
        stand_in.step(optim, Rate::Given(0.0.into()), weights, grads, None)?;
        self.plans = stand_in.plans;
        let (plan, scaler) = (self.plans[&portion.optimizer].clone(), stand_in.scaler);
        let left = [
            scaler.latest().words.tensor(),
            scaler.scale().into_dispatch(),
        ];
        Ok((
            Outline {
                portion,
                coverage,
                plan,
            },
            left,
        ))
    }

    /// Takes a step with `replay`. That gets the scale, the records and the rates, and returns what [`rehearse`](Self::rehearse) does.
    pub fn replay(
        &mut self,
        Outline {
            portion,
            coverage,
            plan,
        }: &Outline,
        mut rate: Rate,
        replay: impl FnOnce([DispatchTensor; 3], Upcoming, Vec<f32>) -> Result<[DispatchTensor; 2]>,
    ) -> Result<()> {
        let scaler = &mut self.scaler;
        scaler.poll()?;
        let upcoming = rate.upcoming(scaler.latest_of(*portion))?;
        let lrs = learning_rates(&plan.params, &upcoming.rates, &scaler.warnings)?;
        let (scale, [shared, own]) = (scaler.scale().into_dispatch(), scaler.records(*portion));
        let [record, scale] = replay([scale, shared, own], upcoming, lrs)?;
        scaler.note_gradients(coverage, true);
        let stepped = Stepped::new(Readback::new(record), plan.params.clone(), scale);
        conclude(scaler, *portion, stepped, rate)
    }
}
