//! Work on CubeCL's buffers, which under Fusion is an opaque entry in its queue.

use std::fmt;

use burn::backend::{
    Backend, BackendTensor, Cube, CubeDevice, DispatchKindConversion, DispatchTensor,
    DispatchTensorKind,
};
use burn::tensor::{DType, ExecutionError};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::FusionCubeRuntime;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn_fusion::{Fusion, FusionBackend};

use super::{Fallible, Spec, Tensors};

pub type Buffers = Vec<CubeTensor>;

/// Runs `work` on the buffers of `inputs`, in order with all that this thread has queued. An input that
/// has no other holder is freed when `work` drops it.
pub fn queue(
    name: &'static str,
    inputs: Tensors,
    outputs: Vec<Spec>,
    work: impl Fn(Buffers) -> Fallible<Buffers> + Send + Sync + 'static,
) -> Fallible<Tensors> {
    let (work, device) = (Box::new(work), None);
    run(Job { name, work, device }, inputs, outputs)
}

/// The same without inputs. So buffers become tensors.
pub fn make(
    name: &'static str,
    device: &CubeDevice,
    outputs: Vec<Spec>,
    work: impl Fn() -> Fallible<Buffers> + Send + Sync + 'static,
) -> Fallible<Tensors> {
    let (work, device) = (Box::new(move |_| work()), Some(device.clone()));
    run(Job { name, work, device }, Vec::new(), outputs)
}

fn run(job: Job, inputs: Tensors, outputs: Vec<Spec>) -> Fallible<Tensors> {
    let mut inputs = inputs.into_iter().map(|tensor| match tensor.kind {
        DispatchTensorKind::Cube(tensor) => tensor,
        _ => unreachable!("callers check that all operands are on one device"),
    });
    let mut results = Vec::with_capacity(outputs.len());
    let lift = <DispatchTensor as DispatchKindConversion<Cube>>::from_backend;
    Cube::queue(job, &mut inputs, outputs, &mut |it| results.push(lift(it)))?;
    Ok(results)
}

/// Returns once this thread's work has left Fusion's queue. It does not wait for the GPU.
pub fn drain(device: &CubeDevice) -> Fallible<()> {
    Cube::drain(device)
}

struct Job {
    name: &'static str,
    work: Box<dyn Fn(Buffers) -> Fallible<Buffers> + Send + Sync>,
    /// If it has no input to tell.
    device: Option<CubeDevice>,
}

/// Fusion is the application's choice, so the backend is one of two types.
trait Queue: Backend {
    fn queue(
        job: Job,
        inputs: &mut dyn ExactSizeIterator<Item = BackendTensor<Self>>,
        outputs: Vec<Spec>,
        result: &mut dyn FnMut(BackendTensor<Self>),
    ) -> Fallible<()>;

    fn drain(_: &Self::Device) -> Fallible<()> {
        Ok(())
    }
}

fn typed<B, T>(dtype: DType, tensor: T) -> BackendTensor<B>
where
    B: Backend<IntTensorPrimitive = T, FloatTensorPrimitive = T, BoolTensorPrimitive = T>,
{
    match dtype {
        _ if dtype.is_float() => BackendTensor::Float(tensor),
        DType::Bool(_) => BackendTensor::Bool(tensor),
        _ => BackendTensor::Int(tensor),
    }
}

fn untyped<B, T>(tensor: BackendTensor<B>) -> T
where
    B: Backend<IntTensorPrimitive = T, FloatTensorPrimitive = T, BoolTensorPrimitive = T>,
{
    match tensor {
        BackendTensor::Int(tensor) | BackendTensor::Bool(tensor) => tensor,
        other => other.float(),
    }
}

impl Queue for CubeBackend {
    fn queue(
        job: Job,
        inputs: &mut dyn ExactSizeIterator<Item = BackendTensor<Self>>,
        _: Vec<Spec>,
        result: &mut dyn FnMut(BackendTensor<Self>),
    ) -> Fallible<()> {
        for output in (job.work)(inputs.map(untyped).collect())? {
            result(typed(output.dtype, output));
        }
        Ok(())
    }
}

impl<B> Queue for Fusion<B>
where
    B: FusionBackend<
            FusionRuntime = FusionCubeRuntime,
            FloatTensorPrimitive = CubeTensor,
            IntTensorPrimitive = CubeTensor,
        >,
{
    fn queue(
        job: Job,
        inputs: &mut dyn ExactSizeIterator<Item = BackendTensor<Self>>,
        outputs: Vec<Spec>,
        result: &mut dyn FnMut(BackendTensor<Self>),
    ) -> Fallible<()> {
        let mut inputs = inputs.map(untyped).peekable();
        let of_device = || job.device.as_ref().map(burn_fusion::get_client::<B>);
        let Some(client) = inputs.peek().map(|it| it.client.clone()).or_else(of_device) else {
            return Ok(());
        };
        let declare = |(shape, dtype)| TensorIr::uninit(client.create_empty_handle(), shape, dtype);
        let mut ir = CustomOpIr::new(job.name, &[], &[]);
        ir.inputs = inputs.map(|tensor| tensor.into_ir()).collect();
        ir.outputs = outputs.into_iter().map(declare).collect();
        let entry = Entry::<B>(job, ir.clone(), std::marker::PhantomData);
        for output in client.register(StreamId::current(), OperationIr::Custom(ir), entry) {
            result(typed(output.dtype, output));
        }
        Ok(())
    }

    fn drain(device: &Self::Device) -> Fallible<()> {
        let drained = burn_fusion::get_client::<B>(device).try_sync(|| ());
        drained.map_err(|error| ExecutionError::with_context(format!("{error:?}")))
    }
}

struct Entry<B>(Job, CustomOpIr, std::marker::PhantomData<B>);

impl<B> fmt::Debug for Entry<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name)
    }
}

impl<B> Operation<B::FusionRuntime> for Entry<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor, IntTensorPrimitive = CubeTensor>,
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Fallible<()> {
        // To CubeCL, an integer tensor differs from a float one only in its `dtype`.
        let Self(job, ir, _) = self;
        let inputs = ir.inputs.iter().map(|it| handles.get_float_tensor::<B>(it));
        for (declared, output) in ir.outputs.iter().zip((job.work)(inputs.collect())?) {
            handles.register_float_tensor::<B>(&declared.id, output);
        }
        Ok(())
    }
}
