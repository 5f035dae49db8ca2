//! The one way in which tensors are summed over devices and ranks, and sent to them.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor};
use burn_amp_core::extension::{Spec, Tensors, spec};

use super::layout::{Bucket, Placement};
use crate::error::Result;

/// One for each of a rank's devices.
pub type Vectors = Vec<Tensor<1>>;

/// A list of tensors, with gaps for those that nobody has.
pub type Sparse = Vec<Option<DispatchTensor>>;

/// Moves vectors among the devices of one process, which is then the only rank, or among ranks with one device each. It does so by
/// copies, through NCCL or through MPI.
///
/// A rank passes its error in place of its vector, and all then get one.
pub trait Collective: Send + Sync {
    /// `terms` has a bucket from each of this rank's devices. Their sum is taken in f32, and the ranks' sums are averaged with these
    /// `weights`. Returns the `whole` result, or only this rank's slice.
    fn sum(&self, terms: Result<Vectors>, weights: &[f32], whole: bool) -> Result<Tensor<1>>;

    /// The vector as the rank `root` has it, on each of this rank's devices.
    fn broadcast(&self, own: Result<Tensor<1>>, root: usize) -> Result<Vectors>;

    /// The vectors of all ranks, one after another.
    fn all_gather(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        own
    }

    /// The bucket of which each rank has its `own` slice.
    fn join_slices(&self, own: Result<Tensor<1>>) -> Result<Tensor<1>> {
        own
    }

    /// The type in which one of this rank's devices, given by its index, packs tensors of `dtype` for `sum`.
    fn term_type(&self, _device: usize, dtype: DType) -> DType {
        dtype
    }
}

/// One device's terms of a sum. Those that it lacks count as zeros.
pub struct Member {
    pub device: Device,
    pub tensors: Sparse,
}

impl Member {
    fn pack(&mut self, bucket: &Bucket, dtype: DType) -> Result<Tensor<1>> {
        let take = |part: &Placement| {
            // Expanded, they take no memory.
            let zeros = || Tensor::<1>::zeros([1], (&self.device, dtype));
            let own = self.tensors[part.index].take();
            own.unwrap_or_else(|| zeros().expand([part.shape.num_elements()]).into_dispatch())
        };
        bucket.pack(bucket.parts.iter().map(take).collect(), dtype)
    }
}

/// A sum of lists of tensors, a bucket at a time.
pub struct Sum<'a> {
    pub buckets: &'a [Bucket],
    /// This rank's slice of each bucket, if it is to get no more.
    pub slices: Option<&'a [Bucket]>,
    /// Of each rank.
    pub weights: &'a [f32],
    /// For each index, whether any member of any rank has that tensor. The others have no sum.
    pub wanted: &'a [bool],
}

impl Sum<'_> {
    /// The whole sum of each tensor that has one of the `specs`, among so many `ranks`.
    pub fn of_all(
        specs: Vec<Option<Spec>>,
        ranks: usize,
        weights: &[f32],
        collective: &dyn Collective,
        members: &mut [Member],
    ) -> Result<Sparse> {
        let wanted = &Vec::from_iter(specs.iter().map(Option::is_some));
        let (buckets, slices) = (&Bucket::all_for(specs, ranks), None);
        Sum {
            buckets,
            slices,
            weights,
            wanted,
        }
        .run(collective, members)
    }

    pub fn run(&self, collective: &dyn Collective, members: &mut [Member]) -> Result<Sparse> {
        let mut sums = vec![None; self.wanted.len()];
        for (bucket, kept) in self.buckets.iter().zip(self.slices.unwrap_or(self.buckets)) {
            if bucket.parts.iter().any(|part| self.wanted[part.index]) {
                let types = (0..).map(|device| collective.term_type(device, bucket.dtype));
                let pack = |(member, dtype): (&mut Member, _)| member.pack(bucket, dtype);
                let terms = members.iter_mut().zip(types).map(pack).collect();
                let sum = collective.sum(terms, self.weights, self.slices.is_none())?;
                kept.unpack(sum, &mut sums)?;
            }
        }
        let pairs = sums.into_iter().zip(self.wanted);
        Ok(pairs.map(|(sum, wanted)| sum.filter(|_| *wanted)).collect())
    }
}

/// The float `tensors` as the rank `root` has them, for each of this rank's devices. None may be empty.
pub fn broadcast(way: &dyn Collective, tensors: Tensors, root: usize) -> Result<Vec<Tensors>> {
    let mut received = Vec::new();
    for bucket in Bucket::all_for(tensors.iter().map(|it| Some(spec(it))), 1) {
        let parts = bucket.parts.iter().map(|it| tensors[it.index].clone());
        let copies = way.broadcast(bucket.pack(parts.collect(), bucket.dtype), root)?;
        received.resize(copies.len(), vec![None; tensors.len()]);
        for (copy, all) in copies.into_iter().zip(&mut received) {
            bucket.unpack(copy, all)?;
        }
    }
    let whole = |all: Vec<_>| all.into_iter().flatten().collect();
    Ok(received.into_iter().map(whole).collect())
}
