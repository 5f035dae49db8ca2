//! Moves many tensors between devices in a few large transfers.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{Device, ExecutionError, Shape, Tensor};

use super::ordered;
use super::tensor::{read_floats, reshaped, unflatten};

/// A bucket of this many elements is 64 MiB in f32, which every device can bind.
const BUCKET_ELEMENTS: usize = 1 << 24;

/// Float tensors of one device, joined into a few flat ones of each type.
pub struct Packed {
    buckets: Vec<Tensor<1>>,
    /// The bucket, first element and shape of each tensor.
    places: Vec<(usize, usize, Shape)>,
}

impl Packed {
    /// None of `tensors` may be empty.
    pub fn new(tensors: impl IntoIterator<Item = DispatchTensor>) -> Self {
        let mut buckets: Vec<(Vec<Tensor<1>>, usize)> = Vec::new();
        let mut places = Vec::new();
        for tensor in tensors {
            let shape = tensor.shape();
            let len = shape.num_elements();
            let has_room = |(parts, used): &(Vec<Tensor<1>>, usize)| {
                parts[0].dtype() == tensor.dtype() && used + len <= BUCKET_ELEMENTS
            };
            let at = buckets.iter().position(has_room).unwrap_or_else(|| {
                buckets.push((Vec::new(), 0));
                buckets.len() - 1
            });
            let (parts, used) = &mut buckets[at];
            places.push((at, *used, shape));
            parts.push(reshaped(tensor));
            *used += len;
        }
        let join = |(mut parts, _): (Vec<Tensor<1>>, usize)| match parts.len() {
            1 => parts.remove(0),
            _ => Tensor::cat(parts, 0),
        };
        Self {
            buckets: buckets.into_iter().map(join).map(outside_regions).collect(),
            places,
        }
    }

    pub fn buckets(&self) -> &[Tensor<1>] {
        &self.buckets
    }

    pub fn to_device(&self, device: &Device) -> Result<Self, ExecutionError> {
        let buckets = self.buckets.iter().map(|it| transfer(it.clone(), device));
        Ok(self.with(buckets.collect::<Result<_, _>>()?))
    }

    /// Room for the same tensors on `device`.
    pub fn empty_on(&self, device: &Device) -> Self {
        let empty = |like: &Tensor<1>| Tensor::empty(like.shape(), (device, like.dtype()));
        self.with(
            self.buckets
                .iter()
                .map(empty)
                .map(outside_regions)
                .collect(),
        )
    }

    fn with(&self, buckets: Vec<Tensor<1>>) -> Self {
        let places = self.places.clone();
        Self { buckets, places }
    }

    /// The tensors, in their order.
    pub fn unpack(&self) -> Vec<DispatchTensor> {
        let part = |(bucket, start, shape): &(usize, usize, Shape)| {
            let range = *start..start + shape.num_elements();
            unflatten(self.buckets[*bucket].clone().slice([range]), shape.clone())
        };
        self.places.iter().map(part).collect()
    }
}

/// One gradient from an f32 region would put its whole bucket inside, and so the whole model.
fn outside_regions(bucket: Tensor<1>) -> Tensor<1> {
    #[cfg(feature = "serve")]
    if crate::device::autocast(&bucket.device()).is_some() {
        let bucket = bucket.without_autodiff().into_dispatch();
        return Tensor::from_dispatch(super::host::Crossing::LeaveAll.of(bucket));
    }
    bucket
}

fn transfer(tensor: Tensor<1>, to: &Device) -> Result<Tensor<1>, ExecutionError> {
    let [elements] = tensor.dims();
    log::trace!("moving {} bytes", elements * tensor.dtype().size());
    // Burn's target waits without limit for a source that has died, and between two servers it needs
    // each to reach the other. A read gives an error instead, and works through tunnels.
    #[cfg(feature = "serve")]
    {
        use super::host::{Host, as_remote};
        use super::tensor::read_error;

        let from = tensor.device();
        if from != *to && (as_remote(&from).is_some() || as_remote(to).is_some()) {
            let [ours, theirs] = [&from, to].map(|it| Host::of(it, |host| host.url.clone()));
            if ours.is_none() || ours != theirs {
                let dtype = tensor.dtype();
                let data = tensor.try_into_data();
                let data = data.map_err(|error| read_error(&from, error))?;
                return Ok(Tensor::from_data(data, (to, dtype)));
            }
            from.sync().map_err(|error| read_error(&from, error))?;
        }
    }
    // CubeCL refuses to send what a failed kernel was to write, and the receiver then waits for ever.
    if ordered::races(&tensor.device(), to) {
        read_floats(tensor.clone().slice(0..1))?;
    }
    Ok(ordered::to_device(tensor, to))
}
