//! Queues the operations behind Burn's Fusion, as opaque entries.

use std::fmt;
use std::sync::mpsc;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{BackendTensor, TensorMetadata, read_sync};
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn_fusion::{ExecutionError, Fusion, FusionBackend, FusionTensor};

use super::readback::Inbox;
use super::{AmpOps, Launch};

impl<B: FusionBackend + AmpOps> AmpOps for Fusion<B> {
    fn run<O: Launch>(op: O, inputs: O::In<BackendTensor<Self>>) -> O::Out<BackendTensor<Self>> {
        let inputs = O::map_in(inputs, |tensor| match tensor {
            BackendTensor::Int(tensor) => tensor,
            other => other.float(),
        });
        let client = O::anchor(&inputs).client.clone();

        let mut ir = CustomOpIr::new(O::NAME, &[], &[]);
        let specs = O::map_in(inputs, |tensor| {
            let spec = (tensor.shape(), tensor.dtype);
            ir.inputs.push(tensor.into_ir());
            spec
        });
        let outputs = O::map_out(op.output_specs(&specs), |(shape, dtype)| {
            let output = TensorIr::uninit(client.create_empty_handle(), shape, dtype);
            ir.outputs.push(output);
            ir.outputs.len() - 1
        });
        let mut position = 0..;
        let inputs = O::map_in(specs, |_| position.next().unwrap_or_default());

        let described = OperationIr::Custom(ir.clone());
        let execute = move |handles: &mut HandleContainer<B::Handle>| {
            let tensors = O::map_in(inputs.clone(), |at| fetch::<B>(handles, &ir.inputs[at]));
            let mut outputs = ir.outputs.iter();
            O::map_out(B::run(op.clone(), tensors), |tensor| {
                let id = &outputs.next().expect("one result per declared output").id;
                match tensor {
                    BackendTensor::Int(tensor) => handles.register_int_tensor::<B>(id, tensor),
                    other => handles.register_float_tensor::<B>(id, other.float()),
                }
            });
        };
        let entry = Entry(O::NAME, execute);
        let mut results = client
            .register(StreamId::current(), described, entry)
            .into_iter();

        O::map_out(outputs, |_| {
            let tensor = results.next().expect("one tensor per declared output");
            if tensor.dtype.is_float() {
                BackendTensor::Float(tensor)
            } else {
                BackendTensor::Int(tensor)
            }
        })
    }

    fn verify(tensors: Vec<FusionTensor<B::FusionRuntime>>) -> Result<(), ExecutionError> {
        const NAME: &str = "burn_amp::verify";
        let Some(first) = tensors.first() else {
            return Ok(());
        };
        let client = first.client.clone();
        let witness = TensorIr::uninit(client.create_empty_handle(), first.shape(), first.dtype);
        let inputs: Vec<_> = tensors.into_iter().map(FusionTensor::into_ir).collect();
        let described = CustomOpIr::new(NAME, &inputs, std::slice::from_ref(&witness));
        let (sender, fetched) = mpsc::channel();
        let execute = move |handles: &mut HandleContainer<B::Handle>| {
            let fetch = |input| handles.get_float_tensor::<B>(input);
            let tensors: Vec<_> = inputs.iter().map(fetch).collect();
            handles.register_float_tensor::<B>(&witness.id, tensors[0].clone());
            _ = sender.send(tensors);
        };
        let described = OperationIr::Custom(described);
        let mut witness = client.register(StreamId::current(), described, Entry(NAME, execute));
        let drained = client.try_sync(|| ());
        drained.map_err(|error| ExecutionError::with_context(format!("{error:?}")))?;
        match fetched.try_recv() {
            Ok(tensors) => B::verify(tensors),
            // Fusion skips an entry whose input was never written, and gives the reason to its outputs.
            Err(_) => read_sync(Self::float_into_data(witness.remove(0))).map(drop),
        }
    }

    fn start_read(tensor: FusionTensor<B::FusionRuntime>, inbox: Inbox) {
        const NAME: &str = "burn_amp::start_read";
        let client = tensor.client.clone();
        let input = tensor.into_ir();
        let described = CustomOpIr::new(NAME, std::slice::from_ref(&input), &[]);
        let execute = move |handles: &mut HandleContainer<B::Handle>| {
            B::start_read(handles.get_int_tensor::<B>(&input), inbox.clone());
        };
        let described = OperationIr::Custom(described);
        client.register(StreamId::current(), described, Entry(NAME, execute));
    }

    #[cfg(feature = "cuda")]
    fn resolve(tensor: FusionTensor<B::FusionRuntime>) -> burn_cubecl::tensor::CubeTensor {
        B::resolve(tensor.client.clone().resolve_tensor_float::<B>(tensor))
    }

    fn release(tensors: Vec<FusionTensor<B::FusionRuntime>>) {
        const NAME: &str = "burn_amp::release";
        let Some(client) = tensors.first().map(|tensor| tensor.client.clone()) else {
            return;
        };
        let inputs: Vec<_> = tensors.into_iter().map(FusionTensor::into_ir).collect();
        let described = OperationIr::Custom(CustomOpIr::new(NAME, &inputs, &[]));
        // Fetching a tensor for its last use takes it out of the container.
        let execute = move |handles: &mut HandleContainer<B::Handle>| {
            inputs
                .iter()
                .for_each(|input| drop(fetch::<B>(handles, input)));
        };
        client.register(StreamId::current(), described, Entry(NAME, execute));
    }
}

fn fetch<B: FusionBackend>(
    handles: &mut HandleContainer<B::Handle>,
    tensor: &TensorIr,
) -> BackendTensor<B> {
    if tensor.dtype.is_float() {
        BackendTensor::Float(handles.get_float_tensor::<B>(tensor))
    } else {
        BackendTensor::Int(handles.get_int_tensor::<B>(tensor))
    }
}

/// A named closure in the queue.
struct Entry<F>(&'static str, F);

impl<F> fmt::Debug for Entry<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl<R, F> Operation<R> for Entry<F>
where
    R: burn_fusion::FusionRuntime,
    F: Fn(&mut HandleContainer<R::FusionHandle>) + Send + Sync,
{
    fn execute(
        &self,
        handles: &mut HandleContainer<R::FusionHandle>,
    ) -> Result<(), ExecutionError> {
        (self.1)(handles);
        Ok(())
    }
}
