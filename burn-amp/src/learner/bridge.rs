//! Puts the state of an optimizer that `Learner` cannot hold into its checkpoints.
//!
//! `Learner` gets one of Burn's optimizers, with a group that has state for one made-up parameter. Saving and loading that
//! state saves and loads the real optimizer.

use std::sync::Arc;

use burn::module::ParamGroup;
use burn::optim::{
    DynOptimizer, DynState, ModuleOptimizer, OptimizerRecord, SgdConfig, StateSink, StateSource,
};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, TensorData};
use burn_amp_core::lock;
use burn_pack::{Scalar, Writer};

use super::run::Run;
use crate::checkpoint::{Checkpoint, PIECE_BYTES, Problem};
use crate::error::Error;

/// The id of the made-up parameter.
const ID: &str = "0";
const FOREIGN: &str = "the checkpoint has the state of an optimizer that was given to `Learner::new`. Resume it in the same way";

pub fn bridge(run: Arc<Run>) -> ModuleOptimizer {
    let entry = Writer::new(Vec::new()).with_scalar(&format!("{ID}.__rank"), Scalar::UInt(1));
    let entry = entry.into_bytes().expect("a scalar can be written");
    let entry = OptimizerRecord::from_bytes(entry).expect("it has just been written");
    let group = Bridge(run);
    let optim = SgdConfig::new()
        .init()
        .with_group(ParamGroup::all(), group, None);
    optim.load_record(entry)
}

struct Bridge(Arc<Run>);

impl Bridge {
    fn save(&self) -> Result<Vec<u8>, Problem> {
        let all = lock(&self.0.optimizers);
        let parts = all.iter().map(|it| it.optimizer.save());
        let (parts, state) = (parts.collect::<Result<_, _>>()?, Vec::new());
        let writer = Checkpoint { parts, state }.into_writer()?;
        Ok(writer.into_bytes()?.to_vec())
    }

    fn load(&self, bytes: Vec<u8>) -> Result<(), Problem> {
        let (saved, mut all) = (Checkpoint::from_bytes(bytes)?, lock(&self.0.optimizers));
        if saved.parts.len() != all.len() {
            return Err("it has another number of optimizers".into());
        }
        let mut pairs = all.iter_mut().zip(saved.parts);
        pairs.try_for_each(|(own, saved)| own.optimizer.load(saved))
    }
}

impl DynOptimizer for Bridge {
    fn step_dyn(
        &self,
        _: usize,
        _: f64,
        _: BridgeTensor,
        _: BridgeTensor,
        _: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        unreachable!("the model steps the real optimizer")
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _: &DynState, out: &mut StateSink) {
        // Burn's own optimizers panic here too. Going on would replace a good checkpoint with one that has no state.
        let saved = self.save();
        let bytes = saved.unwrap_or_else(|problem| panic!("cannot save the optimizer: {problem}"));
        for (at, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            let data = TensorData::new(piece.to_vec(), [piece.len()]);
            out.push_tensor(prefix, &format!("burn_amp.{at}"), data);
        }
    }

    fn state_unflatten(
        &self,
        rank: usize,
        prefix: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        if prefix != ID {
            self.0.stop(Error::record(FOREIGN));
            return None;
        }
        let pieces = (0..).map_while(|at| source.take_tensor(prefix, &format!("burn_amp.{at}")));
        let bytes = Vec::from_iter(pieces.map(|piece| piece.as_bytes().to_vec())).concat();
        if !bytes.is_empty() {
            self.0.stop_unless(self.load(bytes).map_err(Error::record));
        }
        Some(DynState::create((), rank))
    }
}
