//! What a parameter's place in a store is filled with. Small neighbours that come from the host share an upload and a launch.

use burn::tensor::Device;
use burn_amp_core::extension::Tensors;

use crate::device::tensor::{from_floats, make_room};

/// A value for each plane of the store.
pub enum Filling {
    /// None stands for zeros.
    Tensors(Tensors),
    /// Of a parameter with at most [`SMALL`] elements.
    Floats(Vec<Vec<f32>>),
}

pub const SMALL: usize = 1 << 16;

/// Neighbours that are yet to be uploaded.
#[derive(Default)]
pub struct Run {
    start: usize,
    planes: Vec<Vec<f32>>,
}

impl Run {
    /// Whether a parameter that starts at `offset` can join it.
    pub fn reaches(&self, offset: usize) -> bool {
        let reaches = |plane: &Vec<f32>| self.start + plane.len() == offset && plane.len() < SMALL;
        self.planes.first().is_none_or(reaches)
    }

    /// The parameter takes `room` elements.
    pub fn push(&mut self, offset: usize, room: usize, values: Vec<Vec<f32>>) {
        if self.planes.is_empty() {
            (self.start, self.planes) = (offset, vec![Vec::new(); values.len()]);
        }
        for (plane, values) in self.planes.iter_mut().zip(values) {
            plane.extend(values);
            plane.resize(offset + room - self.start, 0.0);
        }
    }

    /// Empties it. Returns its first element's place, and its planes.
    pub fn upload(&mut self, device: &Device) -> (usize, Tensors) {
        let upload = |plane: Vec<f32>| {
            make_room(&[plane.len()].into(), device);
            from_floats(plane, device).into_dispatch()
        };
        (self.start, self.planes.drain(..).map(upload).collect())
    }
}
