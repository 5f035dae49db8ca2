//! Moves between devices, with the waits that Burn leaves out.
//!
//! Where CubeCL has found NCCL, `to_device` between two GPUs is a send and a receive on streams of their
//! own. The receive does not wait for the target's earlier kernels, which may still use the pooled memory
//! that it takes. The source's later kernels do not wait for the send, and may get its memory from the
//! pool. Either gives wrong bytes, silently. So wait for the target before and after, and keep the source.

use std::sync::{Mutex, MutexGuard};

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{Device, Int, Tensor};

/// Whether a move needs the waits.
pub fn races(from: &Device, to: &Device) -> bool {
    let [from, to] = [from, to].map(|it| it.clone().without_autodiff());
    from != to && may_use_nccl(&from) && may_use_nccl(&to)
}

#[allow(unused_variables, irrefutable_let_patterns, reason = "backends vary")]
fn may_use_nccl(device: &Device) -> bool {
    #[cfg(feature = "kernels")]
    if let burn::backend::DispatchDevice::Cube(device) = device.as_dispatch() {
        return device.client().has_device_transport();
    }
    cfg_select! {
        feature = "serve" => match super::host::Host::of(device, |host| host.local.clone()) {
            Some(Some(local)) => may_use_nccl(&local),
            // A client cannot tell what another process's devices are.
            _ => super::host::as_remote(device).is_some(),
        },
        _ => false,
    }
}

/// Sends and receives match by their order, so two threads must not interleave theirs. Two communicators
/// at work on the same GPUs can also block each other.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    burn_amp_core::lock(&TURN)
}

/// A device that has failed says so again at the next read.
fn between_waits<T: Clone>(source: T, to: &Device, transfer: impl FnOnce(T) -> T) -> T {
    _ = to.sync();
    let moved = transfer(source.clone());
    _ = to.sync();
    drop(source);
    moved
}

/// Runs `transfer`, which moves the tensors of `source` as they lie in memory.
pub fn moving<T: Clone>(source: T, [from, to]: [&Device; 2], transfer: impl FnOnce(T) -> T) -> T {
    if !races(from, to) {
        return transfer(source);
    }
    let _turn = turn();
    between_waits(source, to, transfer)
}

/// `tensor.to_device(to)`.
pub fn to_device<const D: usize>(tensor: Tensor<D>, to: &Device) -> Tensor<D> {
    let from = tensor.device();
    moving(tensor, [&from, to], |tensor| tensor.to_device(to))
}

/// The same for a vector of floats or of integers.
pub fn vector_to(vector: DispatchTensor, to: &Device) -> DispatchTensor {
    if vector.dtype().is_float() {
        return to_device(Tensor::<1>::from_dispatch(vector), to).into_dispatch();
    }
    let words = Tensor::<1, Int>::from_dispatch(vector);
    let from = words.device();
    moving(words, [&from, to], |it| it.to_device(to)).into_dispatch()
}

/// `module.fork(to)`.
pub fn fork<M: Module>(module: M, to: &Device) -> M {
    // Where the module is now says too little: other threads' forks move its running states.
    if !may_use_nccl(&to.clone().without_autodiff()) {
        return module.fork(to);
    }
    let _turn = turn();
    // One by one, since Burn sends a view through a copy that it drops at once. The fork then
    // moves only the tensors that are not parameters.
    between_waits(module.map(&mut OneByOne(to)), to, |module| module.fork(to))
}

struct OneByOne<'a>(&'a Device);

impl ModuleMapper for OneByOne<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !races(&param.lazy_device(), self.0) {
            return param;
        }
        param.map(|tensor| {
            let trained = tensor.is_require_grad();
            let moved = between_waits(tensor, self.0, |it| it.to_device(self.0)).detach();
            if trained { moved.require_grad() } else { moved }
        })
    }
}
