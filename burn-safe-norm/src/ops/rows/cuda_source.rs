//! Every kernel, in every variant, through the CUDA compilers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use offline_cuda::*;

use super::kernels::*;

#[test]
fn the_kernels_over_rows_become_cuda_for_every_type_and_width() {
    for (dtype, width, access) in widths() {
        let elem = dtype_to_storage_type(dtype);
        for (centred, has_beta, form) in [
            (true, true, "layer"),
            (true, false, "unbiased"),
            (false, false, "rms"),
        ] {
            let name = |kernel| format!("{kernel}-{access}-{form}");
            let normalize = kernel!(normalize_rows::NormalizeRows:
                BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, row_teams!(), (), (), (), width, centred, has_beta, elem);
            emit(&name("normalize_rows"), normalize, dtype);
            if centred != has_beta {
                continue;
            }

            let grad = kernel!(rows_grad::RowsGrad:
                BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, row_teams!(), (), (), (), width, centred, elem);
            emit(&name("rows_grad"), grad, dtype);

            let slices = described::<Slices>(SlicesLaunch::new(0, 0, 0, 0, 0));
            let sums = kernel!(column_sums::ColumnSums: BUFFER, BUFFER, BUFFER, BUFFER, slices, width, centred, elem);
            emit(&name("column_sums"), sums, dtype);
        }
    }
    let totals = kernel!(column_totals::ColumnTotals: BUFFER, BUFFER, BUFFER, row_teams!());
    emit("column_totals", totals, DType::F32);
}
