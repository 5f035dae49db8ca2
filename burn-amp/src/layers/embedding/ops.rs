//! The table's gradient, as an operation.

use std::collections::BTreeMap;

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, IndexingUpdateOp, Int, Shape, Tensor, TensorData};
#[cfg(feature = "serve")]
use burn_amp_core::extension::remote::{conform, leading};
use burn_amp_core::extension::{Fallible, counted};
use serde::{Deserialize, Serialize};

#[cfg(feature = "kernels")]
use super::kernels;
use crate::device::tensor::{device_of, flatten, read_error, read_floats};

/// Sums the gradients of each row's lookups in f32, and rounds once. An index that is no row adds nothing.
///
/// - In: the gradient of `[batch, length, width]`, and the indices of `[batch, length]`.
/// - Out: the gradient of `[rows, width]`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TableGrad {
    pub rows: usize,
}

burn_amp_core::operation!(TableGrad, "burn_amp::embedding_backward", |op, inputs| {
    outputs: [(op.shape(&inputs[0].shape()), inputs[0].dtype())],
    portable: [op.on_host(counted(inputs))?],
    fits: |hardware, upstream| kernels::fits(hardware, upstream, &op.shape(upstream)),
    launch: [kernels::launch(op.rows, counted(inputs))],
    accept: {
        let (shape, dtype) = leading(&inputs, 3)?;
        if !(1..=i32::MAX as usize).contains(&op.rows) {
            return Err(format!("the table cannot have {} rows", op.rows));
        }
        let indices = (Shape::new([shape[0], shape[1]]), DType::I32);
        conform(inputs, &[(Shape::new([shape[0], shape[1], shape[2]]), dtype), indices])
    },
});

impl TableGrad {
    fn shape(&self, upstream: &Shape) -> Shape {
        Shape::new([self.rows, upstream[2]])
    }

    /// On the host, with f32 sums for only those rows that were looked up.
    fn on_host(&self, [upstream, indices]: [DispatchTensor; 2]) -> Fallible<DispatchTensor> {
        let (device, dtype, width) = (device_of(&upstream), upstream.dtype(), upstream.shape()[2]);
        let indices = Tensor::<2, Int>::from_dispatch(indices).try_into_data();
        let indices = indices.map_err(|error| read_error(&device, error))?;
        let grads = read_floats(flatten(upstream))?;

        let mut sums = BTreeMap::<i32, Vec<f32>>::new();
        let lookups = indices.iter::<f64>().zip(grads.chunks_exact(width));
        for (row, grad) in lookups.filter(|(row, _)| (0.0..self.rows as f64).contains(row)) {
            let sum = sums.entry(row as i32).or_insert_with(|| vec![0.0; width]);
            std::iter::zip(sum, grad).for_each(|(sum, grad)| *sum += grad);
        }
        let mut table = Tensor::<2>::zeros([self.rows, width], (&device, dtype));
        if !sums.is_empty() {
            let (rows, sums): (Vec<_>, Vec<_>) = sums.into_iter().unzip();
            let count = rows.len();
            let sums = TensorData::new(sums.concat(), [count, width]);
            let sums = Tensor::from_data(sums, (&device, dtype));
            let rows = Tensor::from_data(TensorData::new(rows, [count]), (&device, DType::I32));
            table = table.select_assign(0, rows, sums, IndexingUpdateOp::Add);
        }
        Ok(table.into_dispatch())
    }
}
