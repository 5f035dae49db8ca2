//! [`Supervised`] as a Burn module, whose record has the scaler in it.
//!
//! A record holds only tensors, of shapes that are known before it is loaded. So the scaler's record
//! is JSON, padded with spaces to a fixed length, a byte to an integer, under `burn_amp_scaler`. From its version 3 on, the
//! [backlog](super::backlog) of rates follows it.

use std::any::type_name;
use std::fmt;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_amp_core::lock;
use serde::Deserialize;

use super::backlog::SavedBacklog;
use super::supervised::Supervised;
use crate::device::{autocast, check_precision};
use crate::error::{Error, Result};
use crate::scaler::LossScaler;

const FIELD: &str = "burn_amp_scaler";
const CONTAINER: &str = "Supervised";
const BYTES: usize = 4096;

fn encode(scaler: &LossScaler, mut backlog: SavedBacklog) -> Result<Vec<u8>> {
    let mut record = scaler.to_record()?;
    backlog.rates.truncate(BYTES / 4);
    loop {
        let mut text = serde_json::to_vec(&record).map_err(Error::record)?;
        serde_json::to_writer(&mut text, &backlog).map_err(Error::record)?;
        if text.len() <= BYTES {
            return Ok(text);
        }
        if backlog.rates.pop().is_none() && !record.shorten() {
            return Err(Error::record("the loss scaler's state is too long"));
        }
    }
}

fn decode(tensor: Tensor<1, Int>, scaler: &mut LossScaler) -> Result<SavedBacklog> {
    let text = tensor.try_into_vec_as::<i32>().map_err(Error::record)?;
    let text: Vec<u8> = text.into_iter().map(|byte| byte as u8).collect();
    let mut reader = serde_json::Deserializer::from_slice(&text);
    scaler.load_record(Deserialize::deserialize(&mut reader).map_err(Error::record)?)?;
    let backlog = reader.into_iter().next();
    Ok(backlog
        .transpose()
        .map_err(Error::record)?
        .unwrap_or_default())
}

impl<M: Module, S> Supervised<M, S> {
    /// Lazy, because only a record wants the value, and it waits for the device.
    fn scaler_param(&self) -> Param<Tensor<1, Int>> {
        let (scaler, run) = (lock(&self.model).scaler().clone(), self.run.clone());
        let device = scaler.device().clone();
        let value = move |device: &Device, _| {
            let backlog = lock(&run.backlog).save();
            let text = encode(&scaler, backlog).map_err(|error| run.stop(error));
            let mut text: Vec<_> = text.into_iter().flatten().map(i32::from).collect();
            text.resize(BYTES, b' '.into());
            Tensor::from_data(TensorData::new(text, [BYTES]), (device, DType::I32))
        };
        Param::uninitialized(ParamId::from(0), value, device, false, [BYTES].into())
    }
}

impl<M: Module, S> Module for Supervised<M, S> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        // `Learner` visits the model in every step, to add and move gradients of which it is given none. Lending it the masters would
        // make each step copy them.
        let name = type_name::<V>();
        if name.contains("::ModuleGradsAccumulator<")
            || name.contains("::GradientsParamsChangeDevice<")
        {
            return;
        }
        self.current().visit(visitor);
        visitor.enter_module(FIELD, CONTAINER);
        visitor.visit_int(&self.scaler_param());
        visitor.exit_module(FIELD, CONTAINER);
    }

    fn map<Mapper: ModuleMapper>(self, mapper: &mut Mapper) -> Self {
        let mapped = self.around(self.current().map(mapper));
        mapper.enter_module(FIELD, CONTAINER);
        let param = mapper.map_int(mapped.scaler_param());
        mapper.exit_module(FIELD, CONTAINER);
        if param.is_initialized() {
            let loaded = decode(param.val(), lock(&mapped.model).scaler_mut());
            mapped
                .run
                .stop_unless(loaded.map(|it| lock(&mapped.run.backlog).load(it)));
        }
        mapped
    }

    fn materialize(self) -> Self {
        self.around(self.current().materialize())
    }

    /// `Learner` forks the model for each device in every step. Such a fork needs only the working copy, so the rest is put off.
    fn fork(mut self, device: &Device) -> Self {
        let model = lock(&self.model).clone();
        let casts_alike = autocast(device) == autocast(model.scaler().device());
        if casts_alike
            && model.is_stored_alike_on(device)
            && check_precision(device, model.precision()).is_ok()
        {
            self.forked_to = Some(device.clone());
            return self.clone();
        }
        self.around(model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.fork(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.current().collect_devices(devices)
    }

    /// `Learner` validates before it saves an epoch, so a divergence that the host has not seen yet stops it here.
    fn valid(&self) -> Self {
        let model = self.current();
        self.run.stop_unless(model.scaler().check());
        self.around(model.valid())
    }

    fn train(self) -> Self {
        self.around(self.current().train())
    }
}

impl<M: fmt::Debug, S> fmt::Debug for Supervised<M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(CONTAINER).field(&lock(&self.model)).finish()
    }
}

impl<M: fmt::Display, S> fmt::Display for Supervised<M, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        lock(&self.model).fmt(f)
    }
}
