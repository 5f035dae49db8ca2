//! Saving a run, and going on from it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::optim::OptimizerRecord;
use burn::store::ModuleRecord;
use burn_pack::{Reader, Tensor, Writer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::MixedPrecision;
use crate::checkpoint::{Checkpoint, Problem};
use crate::error::{Error, Result, panic_text};
use crate::optim::FusedOptimizer;
use crate::params::{Table, walk};

impl<M: Module> MixedPrecision<M> {
    /// Saves the masters, running statistics, scaler and optimizer in one file, with `state`, which is
    /// anything else that the run needs to go on, such as its place in the data. Waits for the device.
    ///
    /// The file is replaced in one step, so a crash leaves either the old one or the new. A symbolic link
    /// stays, and its target is replaced.
    ///
    /// ```
    /// # use burn::nn::LinearConfig;
    /// # use burn_amp::*;
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let device = DeviceSet::find(BackendChoice::Auto)?.first()?.autodiff();
    /// # let net = LinearConfig::new(2, 1).init(&device);
    /// # let mut model = MixedPrecisionConfig::new(Precision::F16).init(net)?;
    /// # let mut optim = FusedAdamWConfig::new().init();
    /// # let path = std::env::temp_dir().join(format!("run-{}.bpk", std::process::id()));
    /// model.save_checkpoint(&path, &optim, &100)?;
    ///
    /// let step: u64 = model.load_checkpoint(&path, &mut optim)?;
    /// assert_eq!(step, 100);
    /// # Ok(std::fs::remove_file(path)?)
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if the file cannot be written, the device has failed, or `optim` has
    /// stepped only another model. An earlier file is then as it was.
    pub fn save_checkpoint(
        &self,
        path: impl AsRef<Path>,
        optim: &FusedOptimizer,
        state: &impl Serialize,
    ) -> Result<()> {
        let path = path.as_ref();
        guarded("write", path, || {
            // A merge of LoRA's factors leaves none of the parameters that were stepped.
            let has_stepped = self.scaler().stepped_ids().any(|id| optim.state.has(id));
            if !has_stepped && optim.state.belongs_elsewhere(&Table::of(&**self)) {
                return Err("the optimizer's state belongs to none of this model's parameters. Pass the optimizer that steps it".into());
            }
            self.scaler().restore_statistics(&**self);
            let scaler = serde_json::to_string(&self.scaler().to_record()?)?;
            // `valid` takes in the updates of running states that are still pending.
            let module = self.masters().valid().into_record().into_bytes()?;
            let mut checkpoint = Checkpoint {
                weights: Reader::from_bytes(module)?.into_tensors()?,
                optimizer: optim.to_record()?.into_bytes()?,
                state: Vec::new(),
                moments: optim.recipe()?.moments.len().to_string(),
                scaler,
            };
            ciborium::into_writer(state, &mut checkpoint.state)?;
            checkpoint.write(path)
        })
    }

    /// Continues from [`save_checkpoint`](Self::save_checkpoint), and returns the `state` that was
    /// saved. The device and the precision may differ from those of the run that saved it.
    ///
    /// Clones of the model and of the optimizer stay as they are.
    /// The parameters take the saved ids, so make a `ParamGroup` of ids only afterwards.
    ///
    /// # Errors
    ///
    /// [`Error::Checkpoint`] if the file is missing, damaged, from a newer release, or from another
    /// model, one with other tied weights, or another kind of optimizer. The model and the optimizer are then unchanged.
    pub fn load_checkpoint<S: DeserializeOwned>(
        &mut self,
        path: impl AsRef<Path>,
        optim: &mut FusedOptimizer,
    ) -> Result<S> {
        let path = path.as_ref();
        guarded("load", path, || {
            let Checkpoint {
                weights,
                optimizer,
                state,
                scaler,
                moments,
            } = Checkpoint::read(path)?;
            let ties = check_ties(&**self, &weights);
            let record = ModuleRecord::from_bytes(Writer::new(weights).into_bytes()?)?;
            let model = self.clone().try_load_record(record);
            let mut model = model.map_err(|error| format!("it is from another model. {error}"))?;
            ties?;
            let state = ciborium::from_reader(&*state)
                .map_err(|error| format!("it is from another program: {error}"))?;
            if moments != optim.recipe()?.moments.len().to_string() {
                return Err("it is from another kind of optimizer".into());
            }

            let mut loaded = optim.clone();
            loaded.load_record(OptimizerRecord::from_bytes(optimizer)?)?;
            let scaler = serde_json::from_str(&scaler)?;
            model.scaler_mut().load_record(scaler)?;

            (*self, *optim) = (model, loaded);
            Ok(state)
        })
    }
}

/// Loading gives each parameter its saved id, and an id is what ties two places.
fn check_ties(module: &impl Module, saved: &[Tensor]) -> Result<(), String> {
    let saved: HashMap<_, _> = saved
        .iter()
        .map(|it| (it.name.as_str(), it.param_id))
        .collect();
    let (mut firsts_here, mut firsts_there, mut result) = (HashMap::new(), HashMap::new(), Ok(()));
    walk::visit(module, &mut |id, path: &str, _: DispatchTensor| {
        let Some((&path, saved_id)) = saved.get_key_value(path) else {
            return;
        };
        let here = *firsts_here.entry(id).or_insert(path);
        let there = *firsts_there.entry(saved_id).or_insert(path);
        if here != there && result.is_ok() {
            let (other, tied, untied) = match here == path {
                true => (there, "the file", "this model"),
                false => (here, "this model", "the file"),
            };
            result = Err(format!(
                "`{other}` and `{path}` are tied in {tied}, and not in {untied}"
            ));
        }
    });
    result
}

/// Burn's records report a device that has failed by panicking.
fn guarded<T>(
    action: &'static str,
    path: &Path,
    work: impl FnOnce() -> Result<T, Problem>,
) -> Result<T> {
    let problem = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(problem)) => problem.to_string(),
        Err(panic) => panic_text(&*panic).to_owned(),
    };
    Err(Error::Checkpoint {
        action,
        path: path.to_owned(),
        problem,
    })
}
