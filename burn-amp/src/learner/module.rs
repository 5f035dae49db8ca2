//! [`Supervised`] as a Burn module, whose record has the scaler in it.
//!
//! A record holds only tensors, of shapes that are known before it is loaded. So the scaler's record
//! is JSON, padded with spaces to a fixed length, a byte to an integer, under `burn_amp_scaler`.

use std::fmt;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::Supervised;
use crate::device::ordered;
use crate::error::{Error, Result};
use crate::precision::MixedPrecision;
use crate::step::LossScaler;

const FIELD: &str = "burn_amp_scaler";
const CONTAINER: &str = "Supervised";
const BYTES: usize = 4096;

fn encode(scaler: &LossScaler) -> Result<Vec<u8>> {
    let mut record = scaler.to_record()?;
    loop {
        let text = serde_json::to_vec(&record).map_err(Error::record)?;
        if text.len() <= BYTES {
            return Ok(text);
        }
        if !record.shorten() {
            return Err(Error::record("the loss scaler's state is too long"));
        }
    }
}

fn decode(tensor: Tensor<1, Int>, scaler: &mut LossScaler) -> Result<()> {
    let text = tensor.try_into_vec_as::<i32>().map_err(Error::record)?;
    let text: Vec<u8> = text.into_iter().map(|byte| byte as u8).collect();
    scaler.load_record(serde_json::from_slice(&text).map_err(Error::record)?)
}

impl<M: Module> Supervised<M> {
    /// Lazy, because `Learner` visits the model several times a step and only a record wants the value.
    fn scaler_param(&self) -> Param<Tensor<1, Int>> {
        let (scaler, interrupter) = (self.model.scaler().clone(), self.interrupter.clone());
        let device = scaler.device().clone();
        let value = move |device: &Device, _| {
            let text = encode(&scaler).map_err(|error| interrupter.stop(Some(&error.to_string())));
            let mut text: Vec<_> = text.into_iter().flatten().map(i32::from).collect();
            text.resize(BYTES, b' '.into());
            Tensor::from_data(TensorData::new(text, [BYTES]), (device, DType::I32))
        };
        Param::uninitialized(ParamId::from(0), value, device, false, [BYTES].into())
    }

    fn with(self, change: impl FnOnce(MixedPrecision<M>) -> MixedPrecision<M>) -> Self {
        let model = change(self.model);
        Self { model, ..self }
    }
}

impl<M: Module> Module for Supervised<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.model.visit(visitor);
        visitor.enter_module(FIELD, CONTAINER);
        visitor.visit_int(&self.scaler_param());
        visitor.exit_module(FIELD, CONTAINER);
    }

    fn map<Mapper: ModuleMapper>(self, mapper: &mut Mapper) -> Self {
        let mut mapped = self.with(|model| model.map(mapper));
        mapper.enter_module(FIELD, CONTAINER);
        let param = mapper.map_int(mapped.scaler_param());
        mapper.exit_module(FIELD, CONTAINER);
        if param.is_initialized()
            && let Err(error) = decode(param.val(), mapped.model.scaler_mut())
        {
            mapped.stop(error);
        }
        mapped
    }

    fn materialize(self) -> Self {
        self.with(Module::materialize)
    }

    fn fork(mut self, device: &Device) -> Self {
        let from = self.model.scaler().device();
        self.origin = ordered::races(from, device).then(|| from.clone());
        self.with(|model| model.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.fork(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.model.collect_devices(devices)
    }

    fn valid(&self) -> Self {
        self.clone().with(|model| model.valid())
    }

    fn train(self) -> Self {
        self.with(Module::train)
    }
}

impl<M: fmt::Debug> fmt::Debug for Supervised<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(CONTAINER).field(&self.model).finish()
    }
}

impl<M: fmt::Display> fmt::Display for Supervised<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.model.fmt(f)
    }
}
