//! The whole of a run that several ranks hold: at its end, and in checkpoints.

use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checks;
use super::model::{Distributed, Origin};
use crate::checkpoint::{self, CheckpointPart, Kind, Loaded, Marks, Part, Problem, Role};
use crate::error::{Error, Result};
use crate::ops::decision::checksum;
use crate::optim::any::{AmpOptimizer, OptimizerMut, Rule};
use crate::precision::MixedPrecision;
use crate::settings::Listed;
use crate::step::Weights;
use crate::world::{Call, World};

impl<M: Module> Distributed<M> {
    /// The whole model and optimizer as one process would have them. Only rank 0 gets them. What was sharded is in the host's memory.
    ///
    /// # Errors
    ///
    /// If a rank or a device has failed.
    pub fn gather<O: AmpOptimizer + Clone>(
        &self,
        optim: &O,
    ) -> Result<Option<(MixedPrecision<M>, O)>> {
        let (mut optim, wants) = (optim.clone(), self.world.rank() == 0);
        let model = self.whole_model(wants)?;
        optim.parts().unshard(wants)?;
        Ok(wants.then_some((model, optim)))
    }

    /// The model with all its masters, if this rank `wants` them.
    fn whole_model(&self, wants: bool) -> Result<MixedPrecision<M>> {
        let mut model = self.model.clone();
        self.world.agree(Call::Gather, self.check_in_sync())?;
        if let Some((shard, ranks)) = self.shard.as_ref().zip(self.world.ranks.as_ref()) {
            shard.give_back(model.parts_mut().0.masters, ranks, wants)?;
        }
        Ok(model)
    }

    /// As [`MixedPrecision::save_checkpoint`]. Rank 0 writes the file, with its `state`. It loads on any number of ranks, sharded or not.
    pub fn save_checkpoint(
        &self,
        path: impl AsRef<Path>,
        optim: &(impl AmpOptimizer + CheckpointPart),
        state: &impl Serialize,
    ) -> Result<()> {
        checkpoint::save(self, path.as_ref(), optim, state)
    }

    /// As [`MixedPrecision::load_checkpoint`]. Every rank reads the file, and keeps only its part of sharded state.
    pub fn load_checkpoint<S: DeserializeOwned>(
        &mut self,
        path: impl AsRef<Path>,
        optim: &mut (impl AmpOptimizer + CheckpointPart),
    ) -> Result<S> {
        checkpoint::load(self, path.as_ref(), optim)
    }

    /// The plain f32 module, on every rank, if training went well.
    ///
    /// # Errors
    ///
    /// As [`MixedPrecision::finish`] and [`gather`](Self::gather), or if the ranks have come to different weights.
    pub fn finish(&self) -> Result<M> {
        let model = self.whole_model(true)?;
        if self.world.ranks.is_some() && self.shard.is_none() {
            let own = checksum(&*model).map_err(Error::from);
            let all = self.world.agree(Call::Gather, own)?;
            checks::odd_one(&all, |it| *it).map_or(Ok(()), |rank| Err(checks::drifted(rank)))?;
        }
        model.finish()
    }

    pub(super) fn check_in_sync(&self) -> Result<()> {
        let Some(cause) = &self.out_of_sync else {
            return Ok(());
        };
        Err(Error::job(format!(
            "an update has left the ranks with different weights, so resume from a checkpoint: {cause}"
        )))
    }
}

impl<M: Module> CheckpointPart for Distributed<M> {
    fn kind(&self) -> Kind {
        Kind::MixedPrecision
    }

    fn world(&self) -> Option<&World> {
        Some(&self.world)
    }

    fn settings(&self) -> Listed {
        self.model.settings()
    }

    fn to_part(&self) -> Result<Part, Problem> {
        self.world.agree(Call::Gather, self.check_in_sync())?;
        self.model.to_part()
    }

    fn frozen_marks(&self) -> Result<Marks, Problem> {
        self.model.frozen_marks()
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let mut loaded = Self::unjoined(self.model.with_part(part)?, self.is_sharded, &self.world);
        loaded.number = self.number;
        Ok(loaded)
    }

    fn role(&mut self) -> Role<'_> {
        // Every rank comes here before anything can fail on it alone.
        let joined = self.join(Origin::OneFile);
        Role::Model(Box::new(Joined {
            model: self,
            joined,
        }))
    }
}

struct Joined<'a, M> {
    model: &'a mut Distributed<M>,
    joined: Result<()>,
}

impl<M: Module> Loaded for Joined<'_, M> {
    fn admit(&mut self, optim: &mut OptimizerMut) -> Result<()> {
        self.joined.clone()?;
        let Some(layout) = self
            .model
            .layout
            .clone()
            .filter(|_| self.model.shard.is_some())
        else {
            return (&mut self.model.model).admit(optim);
        };
        if !layout.ranges.keys().any(|id| optim.has_waiting(*id))
            || matches!(optim.rule, Rule::Burn(_))
        {
            return Ok(());
        }
        let (shard, _) = self.model.withdraw_shard();
        let admitted = shard.cut(optim).and_then(|()| {
            let (module, masters) = (&mut shard.pieces, &mut shard.masters);
            Weights { module, masters }
                .admit_loaded(optim, |piece| layout.ranges.contains_key(&piece.id))
        });
        self.model.publish_shard();
        admitted
    }

    fn settle(&mut self) -> Result<()> {
        self.joined.clone().and(self.model.model.settle())
    }
}
