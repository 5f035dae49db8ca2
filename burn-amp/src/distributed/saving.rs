//! The whole of a run that several ranks hold: at its end, and in checkpoints.

use std::path::Path;

use burn::module::Module;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checks;
use super::model::Distributed;
use crate::checkpoint::{self, CheckpointPart, Kind, Part, Problem};
use crate::error::{Error, Result};
use crate::ops::decision::checksum;
use crate::optim::any::AmpOptimizer;
use crate::precision::MixedPrecision;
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

    /// As [`MixedPrecision::load_checkpoint`]. Every rank reads the file.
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

    fn to_part(&self, writes: bool) -> Result<Part, Problem> {
        self.whole_model(writes)?.to_part(writes)
    }

    fn with_part(&self, part: Part) -> Result<Self, Problem> {
        let model = self.model.with_part(part)?;
        Ok(Self::wrap(model, self.is_sharded, &self.world)?)
    }
}
