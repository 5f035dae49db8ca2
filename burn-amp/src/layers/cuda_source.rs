//! Every kernel of the layers through the CUDA compilers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use offline_cuda::*;

use super::cross_entropy::kernels::{
    Numbers, NumbersLaunch, Options, logits_grad, losses, mean_loss,
};
use super::dropout::kernels::dropout;
use super::embedding::kernels::{chunk_sums, list_lookups, merge_lookups, table_grad};

#[test]
fn cross_entropy_becomes_cuda_for_every_type_width_and_option() {
    let numbers = || described::<Numbers>(NumbersLaunch::new(0, 0, 0.0, 0.0, 0.0));
    for (dtype, width, access) in widths() {
        for (weighted, smoothed, index, form) in [
            (false, false, DType::I32, "plain"),
            (true, false, DType::I64, "weighted"),
            (false, true, DType::I64, "smoothed"),
            (true, true, DType::I32, "both"),
        ] {
            let options = Options { weighted, smoothed };
            let types = [dtype, index].map(dtype_to_storage_type);
            let forward = kernel!(losses::Losses:
                BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, row_teams!(), numbers(), (), width, options, types);
            emit(&format!("losses-{access}-{form}"), forward, dtype);

            let backward = kernel!(logits_grad::LogitsGrad:
                BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, row_teams!(), numbers(), width, options, types);
            emit(&format!("logits_grad-{access}-{form}"), backward, dtype);
        }
    }
    let mean = kernel!(mean_loss::MeanLoss: BUFFER, BUFFER, BUFFER, (), ());
    emit("mean_loss", mean, DType::F32);
}

#[test]
fn dropout_and_the_embeddings_gradient_become_cuda_for_every_type_and_width() {
    for (dtype, width, access) in widths() {
        let elem = dtype_to_storage_type(dtype);
        let mask =
            kernel!(dropout::Dropout: BUFFER, BUFFER, BUFFER, (), (), (), (), (), width, elem);
        emit(&format!("dropout-{access}"), mask, dtype);

        let chunks =
            kernel!(chunk_sums::ChunkSums: BUFFER, BUFFER, BUFFER, row_teams!(), (), width, elem);
        emit(&format!("chunk_sums-{access}"), chunks, dtype);

        let table = kernel!(table_grad::TableGrad: BUFFER, BUFFER, BUFFER, BUFFER, row_teams!(), (), (), width, elem);
        emit(&format!("table_grad-{access}"), table, dtype);
    }
    let list =
        kernel!(list_lookups::ListLookups: BUFFER, BUFFER, (), dtype_to_storage_type(DType::I64));
    emit("list_lookups", list, DType::F32);
    let merge = kernel!(merge_lookups::MergeLookups: BUFFER, BUFFER, (), ());
    emit("merge_lookups", merge, DType::F32);
}
