//! Takes Burn's random operations over while a graph is made, so that each replay draws other numbers.

use std::sync::{Arc, Mutex};

use burn::backend::StreamId;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Distribution};
use burn_amp_core::extension::launch::blank;
use burn_amp_core::extension::{Fallible, cube};
use burn_amp_core::lock;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{FloatOperationIr as Float, NumericOperationIr as Numeric, OperationIr as Op};

use super::tensors::Context;
use crate::device::opmath::kernels::random::{KEY_WORDS, fill};

static IN_CHARGE: Mutex<Vec<(StreamId, Draws)>> = Mutex::new(Vec::new());

/// The distribution of `op`, if that is random.
pub fn random_settings(op: &Op) -> Option<Distribution> {
    match op {
        Op::Float(_, Float::Random(it)) | Op::NumericInt(_, Numeric::IntRandom(it)) => {
            Some(it.distribution)
        }
        _ => None,
    }
}

/// The random numbers of one graph. They follow from a key, which the device's generator writes between replays.
#[derive(Clone)]
pub struct Draws {
    key: CubeTensor,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// In the latest run.
    count: u32,
    is_used: bool,
    /// No replay has used the key. Rehearsals share it with the first, and so leave the generator where one step does.
    is_fresh: bool,
}

impl Draws {
    pub fn on_device_of(like: &CubeTensor) -> Self {
        let (key, state) = (blank(like, [KEY_WORDS], DType::I32), Arc::default());
        Self { key, state }
    }

    /// Serves the random operations that `code` queues on this stream. Returns how many it has served.
    pub fn serve<T>(&self, code: impl FnOnce() -> T) -> (u32, T) {
        struct Serving<'a>(&'a Draws);

        impl Drop for Serving<'_> {
            fn drop(&mut self) {
                _ = cube::drain(&self.0.key.device);
                lock(&IN_CHARGE).retain(|(_, it)| !Arc::ptr_eq(&it.state, &self.0.state));
            }
        }

        // What was queued before is Burn's.
        _ = cube::drain(&self.key.device);
        lock(&self.state).count = 0;
        lock(&IN_CHARGE).push((StreamId::current(), self.clone()));
        let serving = Serving(self);
        let output = code();
        drop(serving);
        (lock(&self.state).count, output)
    }

    /// Before a replay. A graph without a random operation leaves the generator alone.
    pub fn renew(&self) -> Fallible<()> {
        let mut state = lock(&self.state);
        match !std::mem::take(&mut state.is_fresh) && state.is_used {
            true => self.draw_key(),
            false => Ok(()),
        }
    }

    fn draw_key(&self) -> Fallible<()> {
        let (key, words) = (
            self.key.clone().binding(),
            dtype_to_storage_type(DType::I32),
        );
        let drawn = cubek::random::random_uniform(&self.key.client, 0.0, 2f32.powi(30), key, words);
        drawn.map_err(|error| burn::tensor::ExecutionError::with_context(error.to_string()))
    }
}

/// The result of a random `op`, if its values are `repeated` ones or a graph is being made.
pub fn served(
    op: &Op,
    device: &CubeDevice,
    context: &Context,
    repeated: Option<CubeTensor>,
) -> Option<CubeTensor> {
    let (distribution, stream) = (random_settings(op)?, StreamId::current());
    let is_ours = |it: &&(StreamId, Draws)| it.0 == stream && it.1.key.device == *device;
    let Some(draws) = lock(&IN_CHARGE).iter().find(is_ours).map(|it| it.1.clone()) else {
        return repeated;
    };
    let mut state = lock(&draws.state);
    if !std::mem::replace(&mut state.is_fresh, true) {
        burn_amp_core::or_panic(draws.draw_key());
    }
    let (declared, number) = (op.outputs().next()?, state.count);
    (state.count, state.is_used) = (number + 1, true);
    Some(repeated.unwrap_or_else(|| {
        let shape = context.tensors[&declared.id].shape.clone();
        let output = blank(&draws.key, shape, declared.dtype);
        fill(&output, distribution, &draws.key, number);
        output
    }))
}
