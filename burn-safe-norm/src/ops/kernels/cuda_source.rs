//! Every kernel, in every variant, through the CUDA compilers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use offline_cuda::*;

use super::forward::{Numbers, NumbersLaunch};
use super::merge::{Storing, Teams, TeamsLaunch};
use super::walk::{Extents, ExtentsLaunch, Form, Strides, StridesLaunch};
use super::{backward, forward};

#[test]
fn the_kernels_over_elements_become_cuda_for_every_type_width_and_form() {
    let extents = || described::<Extents>(ExtentsLaunch::new(0, 0, 0, 0, 0, 0, 0, 0, 0, 0));
    let strides = || described::<Strides>(StridesLaunch::new(0, 0, 0, 0));
    let form = |interleaved, split, by_position| Form {
        interleaved,
        split,
        by_position,
    };
    let forms = [
        ("planar", form(false, false, false)),
        ("planar-split", form(false, true, false)),
        ("interleaved", form(true, false, false)),
        ("interleaved-split", form(true, true, false)),
        ("by-position", form(true, false, true)),
    ];
    for (dtype, width, access) in widths() {
        let elem = dtype_to_storage_type(dtype);
        for (label, form) in forms {
            let pooled = form.interleaved || width > 1;
            let storing = Storing { form, pooled };
            let name = |kernel| format!("{kernel}-{access}-{label}");
            let moments = kernel!(forward::moments::Moments:
                BUFFER, BUFFER, extents(), strides(), width, storing, elem);
            emit(&name("moments"), moments, dtype);

            let normalize = kernel!(forward::normalize::Normalize:
                BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, BUFFER,
                extents(), strides(), strides(), width, form, elem);
            emit(&name("normalize"), normalize, dtype);

            let sums = kernel!(backward::sums::Sums:
                BUFFER, BUFFER, BUFFER, BUFFER, extents(), strides(), strides(), width, storing, elem);
            emit(&name("sums"), sums, dtype);

            let input_grad = kernel!(backward::input_grad::InputGrad:
                BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, (),
                extents(), strides(), strides(), strides(), width, form, elem);
            emit(&name("input_grad"), input_grad, dtype);
        }
    }
}

#[test]
fn the_kernels_over_channels_become_cuda() {
    let teams = || described::<Teams>(TeamsLaunch::new(0, 0, 0));
    let numbers = described::<Numbers>(NumbersLaunch::new(0.0, 0.0, 0.0, 0.0, 0.0));
    let statistics = kernel!(forward::statistics::Statistics:
        BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, teams(), numbers, ());
    emit("statistics", statistics, DType::F32);

    let terms = kernel!(backward::terms::Terms: BUFFER, BUFFER, BUFFER, BUFFER, teams(), (), ());
    emit("terms", terms, DType::F32);

    for (moments, name) in [(true, "condense-all-moments"), (false, "condense-all-sums")] {
        let condense =
            kernel!(super::shared::condense::Condense: BUFFER, BUFFER, teams(), (), moments);
        emit(name, condense, DType::F32);
    }
}
