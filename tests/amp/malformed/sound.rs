//! A call of each operation that a server accepts.

use burn::tensor::{DType, Shape};
use serde::Serialize;

use super::{Call, Spec};

pub fn encoded(settings: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(settings).unwrap()
}

/// The settings of a check that counts so many of its one gradient.
pub fn checking(counted: usize) -> impl Serialize {
    let rule = (
        [2f32, 1.0, 4.0, 2.0, 0.5],
        [9u32, 1, 0],
        0f32,
        1u32,
        [6f32, 1e3],
    );
    (
        rule,
        1usize,
        counted,
        0usize,
        1e9f32.to_bits(),
        false,
        Some(0u32),
    )
}

/// Those of AdamW on one parameter, with the index, arena and offset of its master and of its moments.
pub fn updating(master: [usize; 3], moments: [usize; 3]) -> Vec<u8> {
    updating_as(master, moments, false, None)
}

fn updating_as(
    master: [usize; 3],
    moments: [usize; 3],
    compact: bool,
    decision: Option<(Vec<[u8; 4]>, Vec<f32>)>,
) -> Vec<u8> {
    let (adam, clipping) = ((1u32, [0.9f32, 0.9, 1e-5, 1.0, 0.0]), [f32::MAX, 0.0]);
    let targets = vec![(Some((master, DType::F16)), moments, 0f32)];
    encoded(&(
        checking(1),
        adam,
        2usize,
        compact,
        decision,
        clipping,
        1usize,
        targets,
        vec![0.1f32],
        0u32,
        None::<f32>,
    ))
}

/// One sound call of each operation, as `step/ops.rs` and burn-safe-norm's `passes.rs` lay them out.
pub fn sound_calls() -> [Call; 6] {
    let (f, i) = (
        |shape: &[usize]| (shape.to_vec(), DType::F32),
        |len: usize| (vec![len], DType::I32),
    );
    let (grad, record) = (f(&[2, 4]), i(219));
    let checked = vec![
        f(&[1]),
        f(&[1]),
        record.clone(),
        record.clone(),
        grad.clone(),
    ];
    let updated = vec![
        (vec![2, 4], DType::F16),
        f(&[128]),
        f(&[128]),
        f(&[128]),
        i(1),
    ];
    let call = |name, settings, inputs, outputs| Call {
        name,
        settings,
        inputs,
        outputs,
    };
    let (image, vector) = (f(&[2, 3, 4]), f(&[3]));
    [
        call(
            "burn_amp::unscale",
            encoded(&1usize),
            vec![f(&[1]), grad.clone(), grad.clone()],
            vec![grad.clone()],
        ),
        call(
            "burn_amp::check",
            encoded(&checking(1)),
            checked.clone(),
            vec![record.clone(), f(&[1]), grad.clone()],
        ),
        call(
            "burn_amp::update",
            updating([0; 3], [0; 3]),
            [checked, updated.clone()].concat(),
            [vec![record.clone(), f(&[1])], updated].concat(),
        ),
        call(
            "burn_amp::assign",
            encoded(&(vec![[0u8; 4]; 219], vec![None::<DType>])),
            vec![grad.clone(), grad.clone()],
            vec![record, grad],
        ),
        call(
            "burn_safe_norm::forward_3",
            encoded(&[1e-5f32, 0.1, 1.0, 1e-3]),
            [vec![image.clone()], vec![vector.clone(); 5]].concat(),
            [vec![image.clone()], vec![vector.clone(); 5]].concat(),
        ),
        call(
            "burn_safe_norm::backward_3",
            Vec::new(),
            [vec![image.clone(); 2], vec![vector.clone(); 3]].concat(),
            vec![image, vector.clone(), vector],
        ),
    ]
}

/// Those of the layers, as each one's operations lay them out.
pub fn sound_layer_calls() -> [Call; 6] {
    let of = |dtype| move |shape: &[usize]| (shape.to_vec(), dtype);
    let (f, i) = (of(DType::F32), of(DType::I32));
    let call = |name, settings, inputs, outputs| Call {
        name,
        settings,
        inputs,
        outputs,
    };
    let (rows, vector, loss) = (
        f(&[2, 4]),
        f(&[4]),
        encoded(&(vec![1i32], 0.1f32, Some(1f32))),
    );
    [
        call(
            "burn_amp::cross_entropy",
            loss.clone(),
            vec![rows.clone(), i(&[2]), vector.clone()],
            vec![f(&[1]), f(&[6])],
        ),
        call(
            "burn_amp::cross_entropy_backward",
            loss,
            vec![rows.clone(), f(&[1]), f(&[6]), i(&[2]), vector.clone()],
            vec![rows.clone()],
        ),
        call(
            "burn_amp::dropout",
            encoded(&(9u32, 2f32)),
            vec![rows.clone(), i(&[2])],
            vec![rows.clone()],
        ),
        call(
            "burn_amp::embedding_backward",
            encoded(&2usize),
            vec![f(&[2, 3, 4]), i(&[2, 3])],
            vec![rows.clone()],
        ),
        call(
            "burn_safe_norm::row_forward_1",
            encoded(&(1e-5f32, true)),
            vec![rows.clone(), vector.clone(), vector.clone()],
            vec![rows.clone(), vector.clone()],
        ),
        call(
            "burn_safe_norm::row_backward_1",
            encoded(&(true, true)),
            vec![rows.clone(), rows.clone(), vector.clone(), vector.clone()],
            vec![rows, vector.clone(), vector],
        ),
    ]
}

/// Those of compact state, buckets and averages.
pub fn sound_storage_calls() -> [Call; 7] {
    let of = |dtype| move |shape: &[usize]| (shape.to_vec(), dtype);
    let (f, h, i) = (of(DType::F32), of(DType::F16), of(DType::I32));
    let call = |name, settings, inputs, outputs| Call {
        name,
        settings,
        inputs,
        outputs,
    };
    let (record, updated) = (
        i(&[219]),
        vec![h(&[2, 4]), i(&[64]), i(&[64]), i(&[8]), i(&[1])],
    );
    let checked = vec![f(&[1]), f(&[1]), record.clone(), record.clone(), f(&[2, 4])];
    let decided = updating_as(
        [0; 3],
        [0; 3],
        true,
        Some((vec![[1, 0, 0, 0]; 217], vec![1.0])),
    );
    let parts = vec![(0usize, Shape::new([2, 4])), (128, Shape::new([3]))];
    [
        call(
            "burn_amp::update",
            decided,
            [checked, updated.clone()].concat(),
            [vec![record, f(&[1])], updated].concat(),
        ),
        call(
            "burn_amp::widen",
            Vec::new(),
            vec![h(&[2, 4]), i(&[4])],
            vec![f(&[2, 4])],
        ),
        call(
            "burn_amp::blend",
            encoded(&0.1f32),
            [vec![f(&[2, 4]); 3], vec![i(&[1]); 2]].concat(),
            vec![f(&[2, 4])],
        ),
        call(
            "burn_amp::summarize",
            Vec::new(),
            vec![f(&[1]), h(&[2, 4])],
            vec![i(&[4])],
        ),
        call(
            "burn_amp::pack",
            encoded(&(256usize, DType::F16, vec![0usize, 128])),
            vec![h(&[2, 4]), f(&[3])],
            vec![h(&[256])],
        ),
        call(
            "burn_amp::unpack",
            encoded(&parts),
            vec![h(&[256])],
            vec![h(&[2, 4]), h(&[3])],
        ),
        call(
            "burn_amp::mean",
            encoded(&vec![0.5f32; 2]),
            vec![h(&[256])],
            vec![h(&[128])],
        ),
    ]
}

/// Those of a norm in a group of two.
pub fn sound_group_calls() -> [Call; 6] {
    let f = |shape: &[usize]| (shape.to_vec(), DType::F32);
    let call = |name, settings, inputs: &[Vec<Spec>], outputs| Call {
        name,
        settings,
        inputs: inputs.concat(),
        outputs,
    };
    let (images, vectors) = (
        |count| vec![f(&[2, 3, 4]); count],
        |count| vec![f(&[3]); count],
    );
    let merging = |totals| {
        call(
            "burn_safe_norm::merge_2",
            encoded(&[1e-5f32, 0.1, 1.0, 1e-3, 16.0]),
            &[vec![f(&[totals])], vectors(3)],
            vectors(5),
        )
    };
    [
        call(
            "burn_safe_norm::totals_2",
            Vec::new(),
            &[images(1)],
            vec![f(&[12])],
        ),
        call(
            "burn_safe_norm::totals_2",
            Vec::new(),
            &[images(2), vectors(1)],
            vec![f(&[12])],
        ),
        merging(12),
        merging(24),
        call(
            "burn_safe_norm::normalize_2",
            Vec::new(),
            &[images(1), vectors(4)],
            images(1),
        ),
        call(
            "burn_safe_norm::gradients_2",
            encoded(&16f32),
            &[images(2), vectors(3), vec![f(&[12]), f(&[24])]],
            [images(1), vectors(2)].concat(),
        ),
    ]
}
