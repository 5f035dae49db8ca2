//! Many tensors as a few flat ones, which is how they travel between devices.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape, Tensor};
use serde::{Deserialize, Serialize};

use crate::device::extension::{self, Fallible, Tensors, spec};
use crate::device::tensor::{cast, device_of, reshaped, unflatten};
use crate::device::transfer::transfer;
use crate::params::flat::Place;

/// A bucket of this many elements is 64 MiB in f32, which every device can bind. A larger tensor has its own.
pub const BUCKET_ELEMENTS: usize = 1 << 24;

/// Copies tensors into a bucket, in its type. What lies between them is not defined.
///
/// - In: the tensors, in any layout.
/// - Out: the bucket.
#[derive(Serialize, Deserialize)]
pub struct Pack {
    pub len: usize,
    pub dtype: DType,
    /// Rising multiples of [`Place::ALIGN`].
    pub offsets: Vec<usize>,
}

/// - In: a bucket.
/// - Out: views of its parts.
#[derive(Serialize, Deserialize)]
pub struct Unpack {
    /// Each has an offset as in [`Pack`].
    pub parts: Vec<(usize, Shape)>,
}

/// The weighted sum of equal slices, in their order and in f32.
///
/// - In: a vector with a slice for each weight. Its length is a multiple of [`Place::ALIGN`].
/// - Out: one slice, in the same type.
#[derive(Serialize, Deserialize)]
pub struct Mean {
    pub weights: Vec<f32>,
}

/// The portable [`Pack`], which keeps the values on their device.
pub fn concatenate(op: &Pack, tensors: Tensors) -> DispatchTensor {
    let (device, mut parts, mut end) = (device_of(&tensors[0]), Vec::new(), 0);
    let gap = |len: usize| (len > 0).then(|| Tensor::zeros([len], (&device, op.dtype)));
    for (tensor, offset) in tensors.into_iter().zip(&op.offsets) {
        parts.extend(gap(offset - end));
        end = offset + tensor.shape().num_elements();
        parts.push(reshaped(cast(tensor, op.dtype)));
    }
    parts.extend(gap(op.len - end));
    Tensor::cat(parts, 0).into_dispatch()
}

/// The portable [`Unpack`].
pub fn slices(op: &Unpack, bucket: DispatchTensor) -> Tensors {
    let bucket = Tensor::<1>::from_dispatch(bucket);
    let part = |(start, shape): &(usize, Shape)| {
        unflatten(
            bucket.clone().slice(*start..start + shape.num_elements()),
            shape.clone(),
        )
    };
    op.parts.iter().map(part).collect()
}

/// Some tensors of one type.
#[derive(Clone, Debug)]
pub struct Bucket {
    pub dtype: DType,
    pub len: usize,
    /// Each one's place in the list of all, its offset here, and its shape.
    pub parts: Vec<(usize, usize, Shape)>,
}

impl Bucket {
    /// The buckets for such tensors, none of which is empty. Each bucket can be cut into so many aligned `slices`.
    pub fn all_for(tensors: impl IntoIterator<Item = (Shape, DType)>, slices: usize) -> Vec<Self> {
        let mut buckets: Vec<Self> = Vec::new();
        for (index, (shape, dtype)) in tensors.into_iter().enumerate() {
            let room = shape.num_elements().next_multiple_of(Place::ALIGN);
            let fits = |it: &Self| it.dtype == dtype && it.len + room <= BUCKET_ELEMENTS;
            let at = buckets.iter().position(fits).unwrap_or_else(|| {
                buckets.push(Self {
                    dtype,
                    len: 0,
                    parts: Vec::new(),
                });
                buckets.len() - 1
            });
            let bucket = &mut buckets[at];
            bucket.parts.push((index, bucket.len, shape));
            bucket.len += room;
        }
        buckets
            .iter_mut()
            .for_each(|it| it.len = it.len.next_multiple_of(slices * Place::ALIGN));
        buckets
    }

    /// `tensors` are its parts, in any float type. There is at least one.
    pub fn pack(&self, tensors: Tensors) -> Fallible<Tensor<1>> {
        let offsets = self.parts.iter().map(|(_, offset, _)| *offset).collect();
        let op = Pack {
            len: self.len,
            dtype: self.dtype,
            offsets,
        };
        Ok(Tensor::from_dispatch(
            extension::run(op, tensors)?.remove(0),
        ))
    }

    /// Each part, with its place in the list of all.
    pub fn unpack(
        &self,
        packed: Tensor<1>,
    ) -> Fallible<impl Iterator<Item = (usize, DispatchTensor)>> {
        let parts: Vec<_> = self
            .parts
            .iter()
            .map(|(_, offset, shape)| (*offset, shape.clone()))
            .collect();
        let views = match parts.is_empty() {
            true => Vec::new(),
            false => extension::run(Unpack { parts }, vec![packed.into_dispatch()])?,
        };
        Ok(self.parts.iter().map(|(index, ..)| *index).zip(views))
    }
}

/// Float tensors of one device, in buckets.
pub struct Packed {
    layout: Vec<Bucket>,
    buckets: Vec<Tensor<1>>,
}

impl Packed {
    /// None of `tensors` may be empty.
    pub fn new(tensors: impl IntoIterator<Item = DispatchTensor>) -> Fallible<Self> {
        let mut tensors: Vec<_> = tensors.into_iter().map(Some).collect();
        let layout = Bucket::all_for(tensors.iter().flatten().map(spec), 1);
        let pack = |it: &Bucket| {
            it.pack(
                it.parts
                    .iter()
                    .filter_map(|(index, ..)| tensors[*index].take())
                    .collect(),
            )
        };
        Ok(Self {
            buckets: layout.iter().map(pack).collect::<Fallible<_>>()?,
            layout,
        })
    }

    pub fn buckets(&self) -> &[Tensor<1>] {
        &self.buckets
    }

    /// The same tensors, in what `change` makes of each bucket.
    pub fn map<E>(&self, change: impl FnMut(Tensor<1>) -> Result<Tensor<1>, E>) -> Result<Self, E> {
        Ok(Self {
            buckets: self
                .buckets
                .iter()
                .cloned()
                .map(change)
                .collect::<Result<_, E>>()?,
            layout: self.layout.clone(),
        })
    }

    pub fn to_device(&self, device: &Device) -> Fallible<Self> {
        self.map(|it| transfer(it, device))
    }

    /// Room for the same tensors on `device`.
    pub fn empty_on(&self, device: &Device) -> Fallible<Self> {
        self.map(|it| Ok(Tensor::empty(it.shape(), (device, it.dtype()))))
    }

    /// The tensors, in their order.
    pub fn unpack(&self) -> Fallible<Tensors> {
        let mut tensors = Vec::new();
        for (layout, bucket) in self.layout.iter().zip(&self.buckets) {
            tensors.extend(layout.unpack(bucket.clone())?);
        }
        tensors.sort_unstable_by_key(|(index, _)| *index);
        Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }
}
