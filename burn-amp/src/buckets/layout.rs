//! Which tensor lies where in which bucket.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Shape, Tensor};
use burn_amp_core::extension::{self, Route, Spec, Tensors};

use crate::device::tensor::cast;
use crate::error::Result;
use crate::ops::{Pack, Span, Unpack};
use crate::params::flat::Place;

/// A bucket of this many elements is 64 MiB in f32, which every device can bind. A larger tensor has its own.
pub const BUCKET_ELEMENTS: usize = 1 << 24;

/// Some tensors of one type.
#[derive(Clone, Debug)]
pub struct Bucket {
    pub dtype: DType,
    pub len: usize,
    pub parts: Vec<Placement>,
}

#[derive(Clone, Debug)]
pub struct Placement {
    /// The tensor's index in the list of all.
    pub index: usize,
    pub offset: usize,
    pub shape: Shape,
}

impl Bucket {
    /// The buckets for a list with such tensors, none of which is empty. Each bucket can be cut into so many aligned `slices`.
    pub fn all_for(tensors: impl IntoIterator<Item = Option<Spec>>, slices: usize) -> Vec<Self> {
        let mut buckets: Vec<Self> = Vec::new();
        for (index, spec) in tensors.into_iter().enumerate() {
            let Some((shape, dtype)) = spec else { continue };
            let room = shape.num_elements().next_multiple_of(Place::ALIGN);
            let fits = |it: &Self| it.dtype == dtype && it.len + room <= BUCKET_ELEMENTS;
            let at = buckets.iter().position(fits).unwrap_or_else(|| {
                let (len, parts) = (0, Vec::new());
                buckets.push(Self { dtype, len, parts });
                buckets.len() - 1
            });
            let (offset, parts) = (buckets[at].len, &mut buckets[at].parts);
            parts.push(Placement {
                index,
                offset,
                shape,
            });
            buckets[at].len += room;
        }
        for bucket in &mut buckets {
            bucket.len = bucket.len.next_multiple_of(slices * Place::ALIGN);
        }
        buckets
    }

    /// Copies its parts, which are `tensors` of any float type, into one vector of `dtype`. There is at least one part.
    pub fn pack(&self, tensors: Tensors, dtype: DType) -> Result<Tensor<1>> {
        let offsets = self.parts.iter().map(|part| part.offset).collect();
        let pack = Pack {
            len: self.len,
            dtype,
            offsets,
        };
        let mut packed = extension::run(pack, tensors)?;
        Ok(Tensor::from_dispatch(packed.remove(0)))
    }

    /// Puts a view of each part into the list of `all`.
    pub fn unpack(&self, packed: Tensor<1>, all: &mut [Option<DispatchTensor>]) -> Result<()> {
        let span = |Placement { offset, shape, .. }| Span { offset, shape };
        let parts: Vec<_> = self.parts.iter().cloned().map(span).collect();
        if !parts.is_empty() {
            let views = extension::run(Unpack { parts }, vec![packed.into_dispatch()])?;
            for (part, view) in self.parts.iter().zip(views) {
                all[part.index] = Some(view);
            }
        }
        Ok(())
    }
}

/// Casts each of `tensors`. On a GPU the small ones share their launches and their memory, since each allocation there takes time with
/// the number of those before it.
pub fn cast_all(tensors: Tensors, dtype: DType) -> Tensors {
    const SMALL: usize = 1 << 14;
    let probe = Unpack { parts: Vec::new() };
    let is_small = |it: &&DispatchTensor| {
        (1..=SMALL).contains(&it.shape().num_elements())
            && it.device() == tensors[0].device()
            && extension::route(&probe, it) == Route::Kernels
    };
    let specs = tensors
        .iter()
        .map(|it| Some(it).filter(is_small).map(extension::spec));
    let mut all = vec![None; tensors.len()];
    for bucket in Bucket::all_for(specs, 1) {
        let parts = bucket.parts.iter().map(|it| tensors[it.index].clone());
        // Whatever it leaves out is cast by itself.
        _ = bucket
            .pack(parts.collect(), dtype)
            .and_then(|packed| bucket.unpack(packed, &mut all));
    }
    let pairs = all.into_iter().zip(tensors);
    pairs
        .map(|(done, tensor)| done.unwrap_or_else(|| cast(tensor, dtype)))
        .collect()
}
