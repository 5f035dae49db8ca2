//! Stands for [the link](super::link) in a build without MPI, where none can be made.

use std::convert::Infallible;
use std::time::Duration;

use crate::device::nccl::Route;

type Linked<T> = Result<T, String>;

pub struct Link {
    pub rank: usize,
    pub size: usize,
    pub machine: (usize, usize),
    never: Infallible,
}

impl Link {
    pub fn start(_: Duration) -> Linked<Self> {
        Err("MPI is not in this build. Install one, such as Debian's libopenmpi-dev with libclang-dev, and turn on the feature `mpi`".to_owned())
    }

    pub fn blocking<T>(&self, _: &'static str, _: impl FnOnce() -> Linked<T>) -> Linked<T> {
        match self.never {}
    }

    pub fn max<const N: usize>(&self, _: [u32; N], _: bool) -> Linked<[u32; N]> {
        match self.never {}
    }

    pub fn exchange<B>(&self, _: &Route, _: B, _: B) -> Linked<[B; 2]> {
        match self.never {}
    }

    pub fn all_gather<B>(&self, _: B, _: B) -> Linked<[B; 2]> {
        match self.never {}
    }

    pub fn broadcast<B>(&self, _: B, _: usize) -> Linked<B> {
        match self.never {}
    }
}
