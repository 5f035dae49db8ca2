//! Queues the operations behind Burn's Fusion, as opaque entries.

use std::fmt;

use burn::backend::{BackendTensor, TensorMetadata};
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
