//! The table's gradient, as an operation.

use std::collections::BTreeMap;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, IndexingUpdateOp, Int, Shape, Tensor, TensorData};
use serde::{Deserialize, Serialize};

#[cfg(feature = "kernels")]
use super::kernels;
use crate::device::tensor::{device_of, flatten, read_error, read_floats};
#[cfg(feature = "kernels")]
use burn_amp_core::extension::cube::Buffers;
#[cfg(feature = "serve")]
use burn_amp_core::extension::remote::{conform, leading};
use burn_amp_core::extension::{Fallible, Op, Spec, Tensors, counted};

/// Sums the gradients of each row's lookups in f32, and rounds once. An index that is no row adds nothing.
///
/// - In: the gradient of `[batch, length, width]`, and the indices of `[batch, length]`.
/// - Out: the gradient of `[rows, width]`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TableGrad {
    pub rows: usize,
}

impl TableGrad {
    fn shape(&self, upstream: &Shape) -> Shape {
        Shape::new([self.rows, upstream[2]])
    }
}

impl Op for TableGrad {
    const NAME: &'static str = "burn_amp::embedding_backward";

    fn outputs(&self, inputs: &[DispatchTensor]) -> Vec<Spec> {
        vec![(self.shape(&inputs[0].shape()), inputs[0].dtype())]
    }

    /// On the host, with f32 sums for only those rows that were looked up.
    fn portable(&self, inputs: Tensors) -> Fallible<Tensors> {
        let [upstream, indices] = counted(inputs);
        let (device, dtype, width) = (device_of(&upstream), upstream.dtype(), upstream.shape()[2]);
        let indices = Tensor::<2, Int>::from_dispatch(indices).try_into_data();
        let indices = indices.map_err(|error| read_error(&device, error))?;
        let grads = read_floats(flatten(upstream))?;

        let mut sums = BTreeMap::<i32, Vec<f32>>::new();
        let lookups = indices.iter::<f64>().zip(grads.chunks_exact(width));
        for (row, grad) in lookups.filter(|(row, _)| (0.0..self.rows as f64).contains(row)) {
            let sum = sums.entry(row as i32).or_insert_with(|| vec![0.0; width]);
            sum.iter_mut()
                .zip(grad)
                .for_each(|(sum, grad)| *sum += grad);
        }
        let mut table = Tensor::<2>::zeros([self.rows, width], (&device, dtype));
        if !sums.is_empty() {
            let (rows, sums): (Vec<_>, Vec<_>) = sums.into_iter().unzip();
            let count = rows.len();
            let sums = Tensor::from_data(
                TensorData::new(sums.concat(), [count, width]),
                (&device, dtype),
            );
            let rows = Tensor::from_data(TensorData::new(rows, [count]), (&device, DType::I32));
            table = table.select_assign(0, rows, sums, IndexingUpdateOp::Add);
        }
        Ok(vec![table.into_dispatch()])
    }

    #[cfg(feature = "kernels")]
    fn fits(&self, hardware: &cubecl::ir::HardwareProperties, upstream: &DispatchTensor) -> bool {
        kernels::fits(hardware, &upstream.shape(), &self.shape(&upstream.shape()))
    }

    #[cfg(feature = "kernels")]
    fn launch(&self, inputs: Buffers) -> Fallible<Buffers> {
        Ok(vec![kernels::launch(self.rows, counted(inputs))])
    }

    #[cfg(feature = "serve")]
    fn accept(&self, inputs: Tensors) -> Result<Tensors, String> {
        let (shape, dtype) = leading(&inputs, 3)?;
        if !(1..=i32::MAX as usize).contains(&self.rows) {
            return Err(format!("the table cannot have {} rows", self.rows));
        }
        let indices = (Shape::new([shape[0], shape[1]]), DType::I32);
        conform(
            inputs,
            &[(Shape::new([shape[0], shape[1], shape[2]]), dtype), indices],
        )
    }
}
