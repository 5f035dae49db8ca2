//! Any optimizer, as a step sees it.

use burn::module::{Module, ParamId};
use burn::optim::ModuleOptimizer;

use super::average::Average;
use super::fused::FusedOptimizer;
use super::state::{SavedState, Shardable, State, hold};
use crate::error::{Error, Result};
use crate::settings::checked;

/// An optimizer that every driver takes: any of Burn's, as a `ModuleOptimizer`, or a [`FusedOptimizer`], alone
/// or [`Averaged`]. It cannot be implemented outside this crate; implement Burn's `Optimizer` instead.
pub trait AmpOptimizer {
    #[doc(hidden)]
    fn parts(&mut self) -> OptimizerMut<'_>;
}

pub struct OptimizerMut<'a> {
    pub rule: Rule<'a>,
    pub average: Option<&'a mut Average>,
}

pub enum Rule<'a> {
    Burn(&'a mut ModuleOptimizer),
    Fused(&'a mut FusedOptimizer),
}

impl OptimizerMut<'_> {
    pub fn reborrow(&mut self) -> OptimizerMut<'_> {
        let rule = match &mut self.rule {
            Rule::Burn(optim) => Rule::Burn(optim),
            Rule::Fused(optim) => Rule::Fused(optim),
        };
        let average = self.average.as_deref_mut();
        OptimizerMut { rule, average }
    }

    pub fn is_sharded(&self) -> bool {
        matches!(&self.rule, Rule::Fused(optim) if optim.state.sharding.is_some())
    }

    /// Makes sharded state whole again, on the host of each rank that `wants` it. All ranks call it.
    pub fn unshard(&mut self, wants: bool) -> Result<()> {
        let select = |whole| Ok(if wants { whole } else { SavedState::new() });
        if let Rule::Fused(optim) = &mut self.rule
            && optim.state.sharding.is_some()
        {
            optim.state = State::loaded(optim.state.held(select)?);
        }
        if let Some(average) = self.average.as_mut().filter(|it| it.sharding.is_some()) {
            **average = average.with_values(average.held(select)?)?;
        }
        Ok(())
    }

    /// Whether it has been given state or an average for this parameter, which is not on the device yet.
    pub fn has_waiting(&self, id: ParamId) -> bool {
        matches!(&self.rule, Rule::Fused(optim) if optim.state.waiting.contains_key(&id))
            || self
                .average
                .as_ref()
                .is_some_and(|it| it.waiting.contains_key(&id))
    }

    /// Reads what is not on the device yet into the host's memory.
    pub fn hold_waiting(&mut self) -> Result<()> {
        if let Rule::Fused(optim) = &mut self.rule {
            hold(&mut optim.state.waiting)?;
        }
        self.average
            .iter_mut()
            .try_for_each(|it| hold(&mut it.waiting))
    }
}

/// An optimizer without an average.
pub trait Plain {
    fn rule(&mut self) -> Rule<'_>;
}

impl Plain for ModuleOptimizer {
    fn rule(&mut self) -> Rule<'_> {
        Rule::Burn(self)
    }
}

impl Plain for FusedOptimizer {
    fn rule(&mut self) -> Rule<'_> {
        Rule::Fused(self)
    }
}

impl<O: Plain> AmpOptimizer for O {
    fn parts(&mut self) -> OptimizerMut<'_> {
        let (rule, average) = (self.rule(), None);
        OptimizerMut { rule, average }
    }
}

impl<O: Plain> AmpOptimizer for Averaged<O> {
    fn parts(&mut self) -> OptimizerMut<'_> {
        let (rule, average) = (self.optim.rule(), self.average.as_mut());
        OptimizerMut { rule, average }
    }
}

/// A [`FusedOptimizer`](crate::FusedOptimizer) or one of Burn's that also keeps a moving average of the weights, in f32.
///
/// It is the mean of the weights and the running statistics after each applied step, in which each step counts `decay` times as much
/// as the next. The initial weights do not count, by the correction that Adam makes to its moments. A fused optimizer moves it
/// in the update's kernel.
///
#[doc = crate::example::start!()]
/// # let loss = model.forward(model.cast(Tensor::<2>::ones([1, 2], &device))).cast(DType::F32) * 0.01;
/// let mut optim = Averaged::new(FusedAdamWConfig::new().init(), 0.999)?;
/// let grads = model.backward(loss);
/// model.step(&mut optim, 0.1, grads)?;
///
/// let smooth: Linear = optim.average_of(&model.masters())?;
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "EMA", alias = "AveragedModel")]
pub struct Averaged<O> {
    pub(crate) optim: O,
    pub(crate) average: Option<Average>,
}

impl<O> Averaged<O> {
    /// In a long run, each applied step leaves `decay` of the average, and takes the rest from the new weight. With `None` it is just the
    /// optimizer, also in a checkpoint, so a program needs no second type for a run without an average.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidSetting`] unless `decay` is at least 0 and below 1.
    pub fn new(optim: O, decay: impl Into<Option<f64>>) -> Result<Self> {
        let start = |decay| {
            let in_range = |decay| (0.0..1.0).contains(&decay);
            let decay = checked("decay", decay, "at least 0 and below 1", in_range)?;
            Ok::<_, Error>(Average::new((1.0 - decay) as f32, 0, SavedState::new()))
        };
        let average = decay.into().map(start).transpose()?;
        Ok(Self { optim, average })
    }

    /// The optimizer alone. Its record has no average.
    pub fn optimizer(&self) -> &O {
        &self.optim
    }

    /// The f32 `module`, such as a wrapper's [`masters`](crate::MixedPrecision::masters), with the averages in place of
    /// its weights and running statistics, and without autodiff. Weights that no step has updated are `module`'s.
    /// Later steps do not change it. Waits for the device. If the state is sharded, every rank must call it.
    ///
    /// # Errors
    ///
    /// If no average is kept, or `module` is in half or is not the one that this optimizer steps.
    pub fn average_of<M: Module>(&self, module: &M) -> Result<M> {
        Average::put_into(self.average.as_ref(), module)
    }
}
