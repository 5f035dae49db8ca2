//! Every kernel, in every variant, through the CUDA compilers.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;

use super::forward::{Numbers, NumbersLaunch};
use super::merge::{Storing, Teams, TeamsLaunch};
use super::walk::{Extents, ExtentsLaunch, Form, Strides, StridesLaunch};
use super::{backward, forward};
use offline_cuda::*;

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
    for (dtype, (label, form)) in FLOATS
        .into_iter()
        .flat_map(|it| forms.map(|form| (it, form)))
    {
        let elem = dtype_to_storage_type(dtype);
        // The widths in between differ from the widest only in a number.
        for (width, access) in [(1, "scalar"), (16 / dtype.size(), "vector")] {
            let storing = Storing {
                form,
                pooled: form.interleaved || width > 1,
            };
            let name = |kernel| format!("{kernel}-{access}-{}-{label}", dtype.name());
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
    let numbers = described::<Numbers>(NumbersLaunch::new(0.0, 0.0, 0.0, 0.0));
    let statistics = kernel!(forward::statistics::Statistics:
        BUFFER, BUFFER, BUFFER, BUFFER, BUFFER, teams(), numbers, ());
    emit("statistics", statistics, DType::F32);

    let terms = kernel!(backward::terms::Terms: BUFFER, BUFFER, BUFFER, BUFFER, teams(), (), ());
    emit("terms", terms, DType::F32);

    for (moments, name) in [(true, "condense-all-moments"), (false, "condense-all-sums")] {
        emit(
            name,
            kernel!(super::shared::condense::Condense: BUFFER, BUFFER, teams(), (), moments),
            DType::F32,
        );
    }
}
