//! A server checks each operation before its kernels, which check nothing, see it.

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{DispatchDevice, Remote, TensorMetadata, read_sync};
use burn::remote::CustomOpClient;
use burn::tensor::{DType, Device, Shape, TensorData};
use burn_amp::Server;
use burn_ir::{CustomOpIr, ScalarIr, TensorIr};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::counts::launches;
use super::harness::alone;
use super::support::*;

type Spec = (Vec<usize>, DType);

#[derive(Clone, Debug)]
struct Call {
    name: &'static str,
    scalars: Vec<ScalarIr>,
    inputs: Vec<Spec>,
    outputs: Vec<Spec>,
}

impl Call {
    /// Sends it with inputs of zeros, and reads its first output.
    fn send(&self, device: &Device) -> Result<(), String> {
        let DispatchDevice::Remote(remote) = device.as_dispatch() else {
            panic!("a hosted device is remote");
        };
        let input = |(shape, dtype): &Spec| {
            let len = shape.iter().product();
            let data = TensorData::new(vec![0.0f32; len], shape.clone()).convert_dtype(*dtype);
            match dtype.is_float() {
                true => Remote::float_from_data(data, remote).into_ir(),
                false => Remote::int_from_data(data, remote).into_ir(),
            }
        };
        let client = CustomOpClient::new(remote);
        let output = |(shape, dtype): &Spec| {
            TensorIr::uninit(
                client.create_empty_handle(),
                Shape::from(shape.clone()),
                *dtype,
            )
        };
        let mut results = client.register(CustomOpIr {
            id: self.name.to_owned(),
            inputs: self.inputs.iter().map(input).collect(),
            outputs: self.outputs.iter().map(output).collect(),
            scalars: self.scalars.clone(),
        });
        let first = results.remove(0);
        let read = match first.dtype().is_float() {
            true => read_sync(Remote::float_into_data(first)),
            false => read_sync(Remote::int_into_data(first)),
        };
        read.map(drop).map_err(|error| error.to_string())
    }

    fn mutated(&self, rng: &mut StdRng) -> Self {
        let mut call = self.clone();
        let (at, scalar) = (
            rng.random_range(0..call.inputs.len()),
            rng.random_range(0..call.scalars.len().max(1)),
        );
        let (shape, dtype) = &mut call.inputs[at];
        match rng.random_range(0..8) {
            0 => *shape.last_mut().unwrap() /= 2,
            1 => shape[0] += 1 + rng.random_range(0..100),
            2 => shape.insert(0, 2),
            3 => {
                *dtype = if dtype.is_float() {
                    DType::I32
                } else {
                    DType::F32
                }
            }
            4 => drop(call.inputs.remove(at)),
            5 => call.scalars.truncate(scalar),
            _ => {
                let word = [0, 1, 2, 3, 63, 64, 4096, 1 << 31, u64::MAX][rng.random_range(0..9)];
                call.scalars
                    .iter_mut()
                    .skip(scalar)
                    .take(1)
                    .for_each(|it| *it = ScalarIr::UInt(word));
            }
        }
        call
    }
}

/// One sound call of each operation, as `ops/wire.rs` and burn-safe-norm's `remote.rs` lay them out.
fn sound_calls() -> [Call; 6] {
    let (f, i) = (
        |shape: &[usize]| (shape.to_vec(), DType::F32),
        |len: usize| (vec![len], DType::I32),
    );
    let words = |parts: &[&[u64]]| parts.concat().into_iter().map(ScalarIr::UInt).collect();
    let bits = |value: f32| u64::from(value.to_bits());
    let check = [
        bits(1.0),
        bits(4.0),
        bits(2.0),
        bits(0.5),
        9,
        1,
        0,
        0,
        1,
        bits(1e9),
        0,
    ];
    let adam = [
        2,
        0,
        1,
        0,
        0,
        0,
        bits(0.9),
        bits(0.9),
        bits(0.1),
        bits(1e-5),
        0,
        0,
    ];
    let (grad, record) = (f(&[2, 4]), i(84));
    let evidence = vec![
        grad.clone(),
        f(&[1]),
        f(&[1]),
        record.clone(),
        record.clone(),
    ];
    let call = |name, scalars, inputs, outputs| Call {
        name,
        scalars,
        inputs,
        outputs,
    };
    let (image, vector) = (f(&[2, 3, 4]), f(&[3]));
    [
        call(
            "burn_amp::unscale",
            words(&[&[1, 1]]),
            vec![grad.clone(), grad.clone(), f(&[1])],
            vec![grad.clone()],
        ),
        call(
            "burn_amp::check",
            words(&[&check, &[1]]),
            evidence.clone(),
            vec![record.clone(), f(&[1]), grad.clone()],
        ),
        call(
            "burn_amp::update",
            words(&[&check, &adam, &[1, 0, 0, 0, bits(0.1), 0, 0], &[1, 1, 2]]),
            [evidence, vec![grad.clone(), f(&[64]), f(&[64]), i(1)]].concat(),
            vec![
                record.clone(),
                f(&[1]),
                grad.clone(),
                f(&[64]),
                f(&[64]),
                i(1),
            ],
        ),
        call(
            "burn_amp::assign",
            words(&[&[84], &[0; 84], &[1, 0, 1, 1]]),
            vec![grad.clone(), grad.clone(), f(&[1])],
            vec![record, grad],
        ),
        call(
            "burn_safe_norm::forward_1",
            [1e-5, 0.1, 1.0].map(ScalarIr::Float).into(),
            [vec![image.clone()], vec![vector.clone(); 5]].concat(),
            [vec![image.clone()], vec![vector.clone(); 5]].concat(),
        ),
        call(
            "burn_safe_norm::backward_1",
            Vec::new(),
            [vec![image.clone(); 2], vec![vector.clone(); 3]].concat(),
            vec![image, vector.clone(), vector],
        ),
    ]
}

fn served(device: Device) -> Device {
    Server::new([device])
        .with_ops(burn_safe_norm::remote::ops())
        .host()
        .unwrap()
        .remove(0)
}

#[test]
fn an_operation_that_does_not_fit_its_tensors_is_an_error_before_any_launch() {
    alone(&[], || {
        for host in devices() {
            let device = served(host.clone());
            let [unscale, check, update, assign, forward, backward] = sound_calls();
            let with_input = |call: &Call, at: usize, shape: &[usize]| {
                let mut call = call.clone();
                call.inputs[at].0 = shape.to_vec();
                call
            };
            let with_scalar = |call: &Call, at: usize, word: u64| {
                let mut call = call.clone();
                call.scalars[at] = ScalarIr::UInt(word);
                call
            };
            let misfits = [
                (with_input(&forward, 1, &[2]), "tensor 1"),
                (with_input(&backward, 1, &[1, 3, 4]), "tensor 1"),
                (with_input(&unscale, 1, &[2, 2]), "do not match"),
                (with_input(&check, 3, &[15]), "record is too short"),
                (with_scalar(&check, 8, 2), "counts other gradients"),
                (with_input(&update, 5, &[4]), "do not match"),
                (with_input(&update, 7, &[4]), "outside its bank"),
                (with_scalar(&update, 24, 1), "step count"),
                (with_scalar(&update, 25, 1), "outside its bank"),
                (with_scalar(&update, 26, 64), "outside its bank"),
                (with_scalar(&update, 26, 3), "not aligned"),
                (with_input(&assign, 1, &[2]), "do not match"),
            ];
            for (call, reason) in misfits {
                let mut result = Ok(());
                let launched = launches(&host, || result = call.send(&device));
                assert!(
                    result.as_ref().is_err_and(|it| it.contains(reason)),
                    "{call:?}: {result:?}"
                );
                assert_eq!(launched, [""; 0], "{call:?}");
            }
            sound_calls()
                .iter()
                .for_each(|call| call.send(&device).unwrap());
        }
    });
}

/// On the simulated driver, an access out of bounds ends the device.
#[test]
fn a_server_answers_every_mutated_operation_and_then_works_as_before() {
    alone(&[], || {
        let mut rng = StdRng::seed_from_u64(0);
        for host in devices() {
            let (device, mut refused) = (served(host.clone()), 0);
            for call in sound_calls().iter().cycle().take(600) {
                let call = call.mutated(&mut rng);
                if let Err(error) = call.send(&device) {
                    // Anything else would come from past the checks.
                    assert!(
                        error.contains("malformed") || error.contains("the client expects"),
                        "{call:?}: {error}"
                    );
                    refused += 1;
                }
            }
            assert!((300..600).contains(&refused), "{refused}");
            sound_calls()
                .iter()
                .for_each(|call| call.send(&device).unwrap());
        }
    });
}
