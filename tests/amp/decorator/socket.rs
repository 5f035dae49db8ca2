//! The same rows on an autocast device, beside the device that hosts it. On the way, an operation passes
//! through the client's Fusion, the socket and the server's interpreter, and any of them can mistake it.

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{Device, Tensor};
use burn_amp::{Autocast, enter_f32};

use super::super::support::{cpu, gpu, vector};
use super::*;

fn flat(tensor: DispatchTensor) -> Tensor<1> {
    let shape = Shape::new([tensor.shape().num_elements()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, shape))
}

fn added_to(result: DispatchTensor, _: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    vec![Dispatch::float_add_scalar(result, 1.into())]
}

fn gradients(result: DispatchTensor, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    let result = flat(result).cast(DType::F32);
    if inputs.is_empty() || !result.is_tracked() {
        return Vec::new();
    }
    let weights: Vec<_> = (0..result.dims()[0])
        .map(|at| (at % 7 + 1) as f32 / 8.0)
        .collect();
    let grads = (vector(&weights, &result.device()) * result).backward();
    let grad = |input: &DispatchTensor| {
        macro_rules! of_rank {
            ($($rank:literal)+) => {
                match input.rank() {
                    $($rank => Tensor::<$rank>::from_dispatch(input.clone()).grad(&grads).map(Tensor::into_dispatch),)+
                    rank => panic!("no row has an input of rank {rank}"),
                }
            };
        }
        of_rank!(1 2 3 4 5)
    };
    inputs.iter().filter_map(grad).collect()
}

fn entered(input: DispatchTensor) -> DispatchTensor {
    let shape = input.shape();
    Dispatch::float_reshape(enter_f32(flat(input)).into_dispatch(), shape)
}

/// A product that only f32 gets right.
fn multiplied(result: DispatchTensor, inputs: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
    if inputs.is_empty() || result.dtype() != DType::F32 {
        return Vec::new();
    }
    let factor = Tensor::<2>::full([1, 1], 1.0003, &Device::new(result.device()));
    vec![
        flat(result)
            .unsqueeze_dim::<2>(1)
            .matmul(factor)
            .into_dispatch(),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Alone,
    Followed,
    Backward,
    InRegion,
}

fn run(device: &Device, way: Way, halved: bool) -> Vec<Row> {
    let device = if way == Way::Backward {
        device.clone()
    } else {
        device.clone().inner()
    };
    let mut bench = Bench::<Dispatch>::on(device.as_dispatch().clone());
    (bench.halved, bench.alone) = (halved, way == Way::Alone);
    match way {
        Way::Alone => {}
        Way::Followed => bench.sequel = added_to,
        Way::Backward => {
            bench.prelude = |input| Dispatch::float_set_require_grad(input, true);
            bench.sequel = gradients;
        }
        Way::InRegion => {
            (bench.prelude, bench.sequel) = (entered, multiplied);
            // The gradient of a parameter leaves a region by design, and those are all in the other rows.
            return rows::tensor_rows(&bench);
        }
    }
    [rows::tensor_rows(&bench), rows::module_rows(&bench)].concat()
}

fn compare(actual: &[TensorData], expected: &[TensorData], tolerance: f32) -> Result<(), String> {
    // The CPU backend has a type of its own for some indices.
    let outline = |all: &[TensorData]| {
        all.iter()
            .map(|it| {
                (
                    Some(it.dtype()).filter(|it| !it.is_int()),
                    it.shape().clone(),
                )
            })
            .collect::<Vec<_>>()
    };
    let floats = |all: &[TensorData]| {
        all.iter()
            .flat_map(|it| it.iter::<f32>())
            .collect::<Vec<_>>()
    };
    if outline(actual) != outline(expected) {
        return Err(format!(
            "{:?}, expected {:?}",
            outline(actual),
            outline(expected)
        ));
    }
    let far = |(ours, theirs): &(f32, f32)| {
        !(ours == theirs || (ours - theirs).abs() <= tolerance * (1.0 + theirs.abs()))
    };
    let wrong = floats(actual).into_iter().zip(floats(expected)).find(far);
    wrong.map_or(Ok(()), |(ours, theirs)| {
        Err(format!("{ours}, expected {theirs}"))
    })
}

fn sweep(host: Device) {
    let mut problems = Vec::new();
    for way in [Way::Alone, Way::Followed, Way::Backward, Way::InRegion] {
        let expected = run(&host, way, false);
        let failed: Vec<_> = expected
            .iter()
            .filter(|(_, it)| it.is_err())
            .map(|(op, _)| *op)
            .collect();
        // Burn says by a panic that it has no gradient of a gradient.
        let excused = |op: &&str| way == Way::Backward && op.ends_with("_backward");
        problems.extend(
            failed
                .into_iter()
                .filter(|op| !excused(op))
                .map(|op| format!("{op}, {way:?}: the host fails")),
        );

        for precision in Precision::supported_by(&host)
            .into_iter()
            .filter(|it| *it != Precision::F32)
        {
            let (storage, tolerance) = match (way, precision) {
                (Way::InRegion, _) => (&[false][..], 5e-5f32),
                (_, Precision::F16) => (&[false, true][..], 4e-3),
                _ => (&[false, true][..], 3e-2),
            };
            for halved in storage {
                let actual = run(&host.amp(precision).unwrap(), way, *halved);
                for ((op, actual), (_, expected)) in actual.into_iter().zip(&expected) {
                    // Burn makes these from masks or on the host, which no region follows. The manual says so.
                    let leaves_region =
                        ["float_sign", "float_sort", "float_sort_with_indices"].contains(&op);
                    // For this one the CPU backend has a formula of its own.
                    let tolerance = if leaves_region || op == "gelu_backward" {
                        tolerance.max(4e-3)
                    } else {
                        tolerance
                    };
                    if let Ok(expected) = expected
                        && let Err(problem) =
                            actual.and_then(|it| compare(&it, expected, tolerance))
                    {
                        problems.push(format!(
                            "{op}, {way:?}, {precision}, halved {halved}: {problem}"
                        ));
                    }
                }
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn every_operation_passes_the_socket_to_the_cpu() {
    alone(&[], || sweep(cpu()));
}

#[test]
fn every_operation_passes_the_socket_to_the_gpu() {
    alone(&[], || sweep(gpu()));
}
