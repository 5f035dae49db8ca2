//! Queues the passes behind Burn's Fusion, as opaque entries.

use std::fmt::Debug;
use std::marker::PhantomData;

use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, Shape};
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, StreamId, TensorIr,
};
use burn_fusion::{ExecutionError, Fusion, FusionBackend};

use super::Run;

impl<B, O, const IN: usize, const OUT: usize> Run<O, IN, OUT> for Fusion<B>
where
    B: FusionBackend + Run<O, IN, OUT>,
    O: Copy + Debug + Send + Sync + 'static,
{
    fn run(op: O, inputs: [FloatTensor<Self>; IN]) -> [FloatTensor<Self>; OUT] {
        let client = inputs[0].client.clone();
        let inputs = inputs.map(|tensor| tensor.into_ir());
        let outputs = std::array::from_fn(|at| {
            let (shape, dtype) = match at {
                0 => (inputs[0].shape.clone(), inputs[0].dtype),
                _ => (Shape::new([inputs[0].shape[1]]), DType::F32),
            };
            TensorIr::uninit(client.create_empty_handle(), shape, dtype)
        });
        let described = CustomOpIr::new(std::any::type_name::<O>(), &inputs, &outputs);
        let entry = Entry::<B, O, IN, OUT> {
            op,
            inputs,
            outputs,
            backend: PhantomData,
        };
        let results = client.register(StreamId::current(), OperationIr::Custom(described), entry);
        results.try_into().expect("one tensor per declared output")
    }
}

#[derive(Debug)]
struct Entry<B, O, const IN: usize, const OUT: usize> {
    op: O,
    inputs: [TensorIr; IN],
    outputs: [TensorIr; OUT],
    backend: PhantomData<B>,
}

impl<B, O, const IN: usize, const OUT: usize> Operation<B::FusionRuntime> for Entry<B, O, IN, OUT>
where
    B: FusionBackend + Run<O, IN, OUT>,
    O: Copy + Debug + Send + Sync,
{
    fn execute(&self, handles: &mut HandleContainer<B::Handle>) -> Result<(), ExecutionError> {
        let inputs = self
            .inputs
            .each_ref()
            .map(|ir| handles.get_float_tensor::<B>(ir));
        for (ir, tensor) in self.outputs.iter().zip(B::run(self.op, inputs)) {
            handles.register_float_tensor::<B>(&ir.id, tensor);
        }
        Ok(())
    }
}
