//! The graphs of a captured step, one for each shape of batch, and the model's moves onto their memory and off it.

use std::sync::{Arc, Mutex};

use burn::backend::StreamId;
use burn::module::Module;
use burn_amp_core::lock;

use super::batch::Batch;
use super::parts::{self, BatchShape, Dealt, LossOf, MOST_SHAPES};
use super::passes::Script;
use super::several::PassesGraph;
use super::stage::{Changing, Stage, settled_values};
use super::update::{self, UpdateGraph};
use super::whole::{Whole, pinned, stores};
use crate::error::Result;
use crate::gradients::Loss;
use crate::notice::Said;
use crate::optim::any::{AmpOptimizer, OptimizerMut};
use crate::parallel::{DataParallel, Replica};
use crate::params::walk;
use crate::precision::MixedPrecision;
use crate::scale::AmpLearningRate;
use crate::step::Runner;

pub struct Graphs {
    /// For a model on one device.
    wholes: Vec<(BatchShape, Whole)>,
    /// For any other, a graph for each device, and one for the update.
    passes: Vec<(BatchShape, Vec<PassesGraph>)>,
    update: Arc<Mutex<Option<UpdateGraph>>>,
    /// For each device.
    stages: Vec<Stage>,
    /// The model may have tensors over the first stage's memory.
    is_on_stage: bool,
    /// A replay is in order only with the work of the stream that has recorded it.
    stream: StreamId,
    warnings: Said,
}

pub struct Step<'a, M, O, B> {
    pub model: &'a mut DataParallel<M>,
    pub optim: &'a mut O,
    pub loss_of: &'a LossOf<'a, M, B>,
    pub dealt: &'a Dealt<B>,
    pub replayed_steps: &'a mut u64,
}

fn script<'a, M: Module, B>(
    replica: &'a Replica<M>,
    stages: &'a [Stage],
    dealt: &'a Dealt<B>,
    loss_of: &'a LossOf<'a, M, B>,
) -> Script<'a, M, B> {
    let rank = replica.rank();
    let (stage, parts, tensors) = (&stages[rank], &dealt.parts[rank], &dealt.tensors[rank]);
    Script {
        replica,
        stage,
        parts,
        tensors,
        loss_of,
    }
}

fn is_alone<M>(model: &DataParallel<M>) -> bool {
    model.devices.len() == 1 && model.model.world.ranks.is_none()
}

fn find<T>(graphs: &[(BatchShape, T)], shape: &BatchShape) -> Option<usize> {
    graphs.iter().position(|it| it.0 == *shape)
}

impl Graphs {
    pub fn new() -> Self {
        Self {
            wholes: Vec::new(),
            passes: Vec::new(),
            update: Arc::default(),
            stages: Vec::new(),
            is_on_stage: false,
            stream: StreamId::current(),
            warnings: Said::default(),
        }
    }

    /// Whether it has a graph for these parts, or room for one.
    pub fn serves<B>(&self, dealt: &Dealt<B>) -> bool {
        let known = find(&self.wholes, &dealt.shape).or(find(&self.passes, &dealt.shape));
        let serves = known.is_some() || self.wholes.len() + self.passes.len() < MOST_SHAPES;
        if !serves {
            self.warnings.once(format!(
                "a captured step has met more than {MOST_SHAPES} shapes or counts of batches, and takes ordinary steps on the others. Pad \
                 the batches to a few shapes"
            ));
        }
        serves
    }

    pub fn step<M: Module, B: Batch>(
        &mut self,
        step: Step<M, impl AmpOptimizer, B>,
        lr: impl AmpLearningRate,
    ) -> Result<()> {
        self.stream.executes(|| match is_alone(step.model) {
            true => self.step_alone(step, lr),
            false => self.step_together(step, lr),
        })
    }

    fn step_alone<M: Module, B: Batch>(
        &mut self,
        step: Step<M, impl AmpOptimizer, B>,
        lr: impl AmpLearningRate,
    ) -> Result<()> {
        let Step {
            model,
            dealt,
            loss_of,
            ..
        } = step;
        let optim = &mut step.optim.parts();
        dealt.check_devices(&model.devices)?;
        model.model.model.check_ready()?;
        if find(&self.wholes, &dealt.shape).is_some() {
            self.enter_stage(&mut model.model.model, optim)?;
        }
        if find(&self.wholes, &dealt.shape).is_none() {
            self.release(model)?;
            let (replica, model) = (model.at_home()?, &mut model.model.model);
            if self.stages.is_empty() {
                self.stages
                    .push(Stage::new(&Changing::of(model), &**model)?);
            }
            self.stages[0].take_in(&settled_values::<M>(model))?;
            let whole = Whole::record(
                &script(&replica, &self.stages, dealt, loss_of),
                model,
                optim,
            )?;
            self.enter_stage(model, optim)?;
            self.wholes.push((dealt.shape.clone(), whole));
        }
        let at = find(&self.wholes, &dealt.shape).expect("it has just been recorded");
        let (whole, mut loss) = (&mut self.wholes[at].1, None);
        if whole.passes.is_due() {
            whole
                .passes
                .probe(&script(&model.at_home()?, &self.stages, dealt, loss_of))?;
        }
        let stepped = whole.replay(
            (&mut model.model.model, optim),
            (&dealt.tensors[0], lr.into_rate()),
            &mut loss,
        );
        if let Some(value) = loss {
            model.model.losses = vec![Loss {
                value,
                samples: dealt.samples,
            }];
            *step.replayed_steps += 1;
        }
        stepped
    }

    /// Puts the model's weights and running states on the stage, and forgets the graphs whose stores have moved.
    fn enter_stage<M: Module>(
        &mut self,
        model: &mut MixedPrecision<M>,
        optim: &mut OptimizerMut,
    ) -> Result<()> {
        if self.is_on_stage {
            return Ok(());
        }
        let stores = pinned(model, optim)?;
        self.wholes.retain(|it| it.1.holds(&stores, optim));
        let (stage, module) = (&self.stages[0], model.parts_mut().0.module);
        stage.take_in(&settled_values(module))?;
        // Clones share the running states, so the module keeps its own until it leaves the stage.
        let views = stage.weights.views()?;
        (*module, self.is_on_stage) = (walk::replace(module.clone(), &views), true);
        Ok(())
    }

    fn step_together<M: Module, B: Batch>(
        &mut self,
        step: Step<M, impl AmpOptimizer, B>,
        lr: impl AmpLearningRate,
    ) -> Result<()> {
        let Step {
            model,
            optim,
            dealt,
            loss_of,
            ..
        } = step;
        let changing = self.stages.is_empty().then(|| Changing::of(model));
        let run = |replicas: Vec<Replica<M>>| {
            if let Some(changing) = &changing {
                let stages = replicas.iter().map(|it| Stage::new(changing, &**it));
                self.stages = stages.collect::<Result<_>>()?;
            }
            let scripts = replicas
                .iter()
                .map(|it| script(it, &self.stages, dealt, loss_of));
            if find(&self.passes, &dealt.shape).is_none() {
                let graphs = scripts.clone().map(|it| PassesGraph::record(&it));
                self.passes
                    .push((dealt.shape.clone(), graphs.collect::<Result<_>>()?));
            }
            let at = find(&self.passes, &dealt.shape).expect("it has just been recorded");
            let graphs = self.passes[at].1.iter_mut().zip(scripts);
            let grads = graphs.map(|(graph, script)| graph.replay(&script));
            Ok((grads.collect::<Result<_>>()?, ()))
        };
        let checked = dealt.check_devices(&model.devices);
        let passes = checked.and_then(|()| model.backward_by(dealt.samples, dealt.divisor, run));
        let grads = passes.and_then(|(grads, ())| {
            // A shard's weights come back from all ranks, in fresh memory.
            if !self.is_on_stage && !model.is_sharded {
                pinned(&mut model.model.model, &mut optim.parts())?;
                let (views, module) = (
                    self.stages[0].weights.views()?,
                    model.model.model.parts_mut().0.module,
                );
                (*module, self.is_on_stage) = (walk::replace(module.clone(), &views), true);
            }
            *step.replayed_steps += 1;
            Ok(grads)
        });
        let (kept, staged) = (
            self.update.clone(),
            self.stages.first().map(|it| it.weights.buffers.clone()),
        );
        let run = move |op, inputs| {
            update::run(
                &mut lock(&kept),
                staged.as_deref().unwrap_or(&[]),
                op,
                inputs,
            )
        };
        model.model.model.parts_mut().1.runner = Some(Runner(Arc::new(run)));
        let stepped = parts::step(model, optim, lr, grads);
        model.model.model.parts_mut().1.runner = None;
        stepped
    }

    fn flush<M: Module>(&mut self, module: &M) -> Result<()> {
        let wholes = self.wholes.iter_mut().map(|it| &mut it.1.passes);
        let others = self
            .passes
            .iter_mut()
            .flat_map(|it| &mut it.1)
            .map(|it| &mut it.passes);
        wholes.chain(others).try_for_each(|it| it.flush(module))
    }

    /// Gives the model copies of all that it has on the stage.
    pub fn release<M: Module>(&mut self, model: &mut DataParallel<M>) -> Result<()> {
        self.stream.executes(|| {
            self.flush::<M>(model)?;
            if self.is_on_stage {
                let (stage, values) = (&self.stages[0], settled_values::<M>(model));
                let mut copies = stage.weights.copies_of(&values)?;
                if is_alone(model) {
                    copies.extend(stage.states.copies_of(&stage.states.views()?)?);
                }
                let (weights, stepper) = model.model.model.parts_mut();
                *weights.module = walk::replace(weights.module.clone(), &copies);
                stepper
                    .statistics
                    .remember(weights.module, &stepper.scaler.device);
                // Another device's copy may be a view of the same memory.
                model.outdate();
                self.is_on_stage = false;
            }
            Ok(())
        })
    }

    /// The model keeps the stage's memory, so this needs none.
    pub fn discard<M: Module>(mut self, model: &mut DataParallel<M>, mut optim: OptimizerMut) {
        self.stream.executes(|| {
            // Without the memory for them, only the counts of rejected updates are lost.
            _ = self.flush::<M>(model);
            if self.is_on_stage
                && is_alone(model)
                && let Ok(states) = self.stages[0].states.views()
            {
                let _ = model.valid();
                walk::replace(M::clone(model), &states);
            }
            let model = &mut model.model.model;
            stores(model, optim.reborrow())
                .into_iter()
                .for_each(|it| it.unpin());
            let (weights, stepper) = model.parts_mut();
            stepper
                .statistics
                .remember(weights.module, &stepper.scaler.device);
            // Another stream would not wait for what was written in place. A failure shows at the next read.
            _ = stepper.scaler.device.sync();
        });
    }
}
