//! The custom operations that the server of each remote device has. An unknown one would end the connection.

use std::sync::Mutex;

use burn::backend::{DispatchDevice, RemoteDevice};
use burn::tensor::Device;

use crate::lock;

static OPERATIONS: Mutex<Vec<(RemoteDevice, Vec<String>)>> = Mutex::new(Vec::new());

pub fn as_remote(device: &Device) -> Option<RemoteDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Remote(device) => Some(device.clone()),
        _ => None,
    }
}

/// Takes note that the server of `device` has these operations too.
pub fn add(device: &Device, names: Vec<String>) {
    let entry = as_remote(device).map(|device| (device, names));
    let mut all = lock(&OPERATIONS);
    let new = entry.filter(|entry| !all.contains(entry));
    all.extend(new);
}

pub fn has(device: &RemoteDevice, operation: &str) -> bool {
    let all = lock(&OPERATIONS);
    let own = all.iter().filter(|(known, _)| known == device);
    own.flat_map(|(_, names)| names)
        .any(|name| name == operation)
}
