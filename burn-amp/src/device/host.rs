//! What a client knows about the devices of this crate's servers, and its small requests to them.

use std::sync::{PoisonError, RwLock};

use burn::backend::ops::IntTensorOps;
use burn::backend::{Dispatch, DispatchTensor, RemoteDevice, TensorMetadata, read_sync};
use burn::tensor::{DType, Device, Shape};
use burn_amp_core::extension::remote::send;
use burn_amp_core::extension::{Fallible, Tensors, spec};
pub use burn_amp_core::served::as_remote;
use serde::{Deserialize, Serialize};

use super::error::Obstacle;
use crate::dtype::Precision;

/// What a server says about one of its devices.
#[derive(Clone, Serialize, Deserialize)]
pub struct Host {
    pub autocast: Option<Precision>,
    pub adapter: String,
    pub obstacle: Option<Obstacle>,
    pub ops: Vec<String>,
    /// Filled in by the client.
    #[serde(skip)]
    pub url: String,
    /// The device behind it, if the server is part of this process.
    #[serde(skip)]
    pub local: Option<Device>,
}

static HOSTS: RwLock<Vec<(RemoteDevice, Host)>> = RwLock::new(Vec::new());

impl Host {
    pub fn remember(self, device: RemoteDevice) {
        let mut hosts = HOSTS.write().unwrap_or_else(PoisonError::into_inner);
        hosts.retain(|(known, _)| *known != device);
        hosts.push((device, self));
    }

    /// `None` unless the device is one of this crate's server.
    pub fn of<T>(device: &Device, read: impl FnOnce(&Host) -> T) -> Option<T> {
        let device = as_remote(device)?;
        let hosts = HOSTS.read().unwrap_or_else(PoisonError::into_inner);
        let found = hosts.iter().find(|(known, _)| *known == device);
        found.map(|(_, host)| read(host))
    }
}

/// Gives a word that is read without waiting for the GPU, or the failure of one of its inputs.
pub const VERIFY: &str = "burn_amp::verify";

/// Has the server run all that its Fusion has queued, and check `tensors`. Reading the receipt gives the answer.
pub fn request_check(tensors: Tensors, device: &RemoteDevice) -> DispatchTensor {
    let word = (Shape::new([1]), DType::I32);
    send(device, VERIFY, &[], tensors, vec![word]).remove(0)
}

pub fn verify(tensors: Tensors, device: &RemoteDevice) -> Fallible<()> {
    read_sync(Dispatch::int_into_data(request_check(tensors, device))).map(drop)
}

/// Whether the connection to a device of this crate's server has ended.
pub fn is_lost(device: &Device) -> bool {
    as_remote(device).is_some_and(|device| verify(Vec::new(), &device).is_err())
}

/// Gives a word as [`VERIFY`] does. It fails if the stream has drawn random numbers since the last time, other than a seed of ours.
pub const DRAWN: &str = "burn_amp::drawn";

/// Asks that of a device of this crate's server, about all that this thread has queued. It does not wait for the GPU.
pub fn has_drawn(device: &Device) -> bool {
    let ask = |device: &RemoteDevice| {
        let word = send(
            device,
            DRAWN,
            &[],
            Vec::new(),
            vec![(Shape::new([1]), DType::I32)],
        );
        read_sync(Dispatch::int_into_data(word[0].clone())).is_err()
    };
    // The first question may pass a draw in Fusion's queue.
    as_remote(device).is_some_and(|device| ask(&device) | ask(&device))
}

/// Changes how many f32 regions a tensor is inside, or says that it is a loss scale. Its scalar is a [`Crossing`].
pub const CROSS: &str = "burn_amp::cross";

#[derive(Clone, Copy, Debug)]
pub enum Crossing {
    Leave,
    Enter,
    Scale,
}

impl Crossing {
    /// The depth after the crossing whose number is `word`.
    pub fn apply(word: u64, depth: u8) -> u8 {
        match word {
            _ if word == Self::Enter as u64 => depth.saturating_add(1),
            _ if word == Self::Leave as u64 => depth.saturating_sub(1),
            _ => depth,
        }
    }

    /// `tensor` is on an autocast device, without autodiff.
    pub fn of(self, tensor: DispatchTensor) -> DispatchTensor {
        let device = as_remote(&Device::new(tensor.device()));
        let device = device.expect("an autocast device is remote");
        let outputs = vec![spec(&tensor)];
        send(&device, CROSS, &[self as u64], vec![tensor], outputs).remove(0)
    }
}

/// Controls a replay. Its scalars are a [`Command`] and one number.
pub const WATCH: &str = "burn_amp::watch";

/// Those without a tensor give one word, which the client reads so that no operation can pass them in its queue.
#[derive(Clone, Copy)]
pub enum Command {
    /// The number is the bits of the tolerance.
    Begin,
    /// Gives its tensor back as the parameter with this index.
    Parameter,
    /// Gives its tensor back as the loss scale.
    Scale,
    Backward,
    /// Gives a summary of each of its tensors.
    Summarize,
    End,
}

impl Command {
    pub const ALL: [Self; 6] = {
        use Command::*;
        [Begin, Parameter, Scale, Backward, Summarize, End]
    };
}
