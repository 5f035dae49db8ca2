//! The fused head against a linear layer and the loss, in f32 on the CPU.

use burn::tensor::module::linear;
use burn_amp::{CrossEntropyLoss, CrossEntropyLossConfig as Config};

use super::super::harness::assert_says;
use super::*;

/// That makes three chunks, of which the last is shorter.
const SIZES: [usize; 3] = [300, 8, 2001];

/// The loss and all gradients. A head without a bias is a table, which is also looked up.
fn run(
    config: &Config,
    has_bias: bool,
    is_fused: bool,
    dtype: DType,
    device: &Device,
) -> Vec<Vec<f32>> {
    let [rows, width, classes] = SIZES;
    let (input, bias) = (
        leaf([rows, width], 0, dtype, device),
        leaf([classes], 2, dtype, device),
    );
    let stored = leaf(
        if has_bias {
            [width, classes]
        } else {
            [classes, width]
        },
        1,
        dtype,
        device,
    );
    let (hidden, weight) = match has_bias {
        true => (input.clone() * 2.0, stored.clone()),
        false => (
            input.clone() + stored.clone().narrow(0, 0, rows),
            stored.clone().transpose(),
        ),
    };
    let targets = tokens([rows], classes as i32, 3, device);
    let targets = targets
        .slice_fill(0..9, 5)
        .slice_fill(9..20, -100)
        .slice_fill(20..21, 2000);
    let (criterion, own_bias) = (config.init(device), has_bias.then(|| bias.clone()));
    let loss = match is_fused {
        true => criterion.forward_linear(hidden, weight, own_bias, targets),
        false => criterion.forward(linear(hidden, weight, own_bias), targets),
    };
    assert_eq!(loss.dtype(), DType::F32);
    let grads = backward(loss.clone() * 4096.0);
    let of_bias = bias.grad(&grads).map(values).unwrap_or_default();
    let [of_input, of_weight] = [input, stored].map(|it| values(it.grad(&grads).unwrap()));
    vec![values(loss), of_input, of_weight, of_bias]
}

#[test]
fn it_gives_the_loss_and_the_gradients_of_whole_logits_with_every_setting() {
    let weights = Some((0..SIZES[2]).map(|it| (it % 4) as f32).collect());
    let smoothed = Config::new().with_smoothing(Some(0.2));
    for (config, has_bias) in [
        (Config::new(), false),
        (Config::new().with_weights(weights.clone()), true),
        (smoothed.clone(), true),
        (
            smoothed
                .with_weights(weights)
                .with_pad_tokens(Some(vec![5])),
            false,
        ),
    ] {
        let expected = run(&config, has_bias, false, DType::F32, &cpu());
        for (device, dtype, tolerance) in settings() {
            assert_near(
                &run(&config, has_bias, true, dtype, &device),
                &expected,
                tolerance,
            );
        }
    }
}

#[test]
fn huge_and_banned_logits_ignored_rows_and_stray_targets_are_as_in_the_plain_loss() {
    for device in devices() {
        let criterion = CrossEntropyLoss::new(None, &device);
        // All of the first chunk is banned.
        let mut bias = vec![f32::NEG_INFINITY; 40_000];
        bias[39_998..].fill(60_000.0);
        let bias = typed(&bias, [40_000], DType::F16, &device);
        let weight = Tensor::<2>::zeros([2, 40_000], (&device, DType::F16)).require_grad();
        let loss_of = |targets: &[i32]| {
            // The last row is always ignored.
            let input = Tensor::ones([targets.len(), 2], (&device, DType::F16));
            let input = input.slice_fill(targets.len() - 1.., f32::NAN);
            criterion.try_forward_linear(
                input,
                weight.clone(),
                Some(bias.clone()),
                Tensor::from_ints(targets, &device),
            )
        };
        for (targets, expected, largest) in
            [(&[39_999, -100][..], 2f32.ln(), 0.5), (&[-100], 0.0, 0.0)]
        {
            let loss = loss_of(targets).unwrap();
            assert_close(&values(loss.clone()), &[expected], 1e-6);
            let grad = values(weight.grad(&loss.backward()).unwrap());
            assert_close(
                &[grad.iter().map(|it| it.abs()).sum(), grad[39_998]],
                &[4.0 * largest, largest],
                1e-6,
            );
        }
        match loss_of(&[40_000, -100]) {
            Ok(loss) => assert!(device != cpu() && values(loss)[0].is_nan()),
            Err(error) => assert_says(&error, &["the target 40000 in row 0"]),
        }
    }
}

#[test]
fn a_table_that_was_not_transposed_and_other_misfits_are_named() {
    let (device, criterion) = (cpu(), CrossEntropyLoss::new(None, &cpu()));
    let refused = |weight: Tensor<2>, bias: Option<usize>, rows| {
        let (bias, targets) = (
            bias.map(|it| Tensor::ones([it], &device)),
            Tensor::zeros([rows], &device),
        );
        criterion
            .try_forward_linear(Tensor::ones([3, 4], &device), weight, bias, targets)
            .unwrap_err()
    };
    let weight = Tensor::<2>::ones([4, 9], &device);
    assert_says(
        &refused(weight.clone().transpose(), None, 3),
        &["[9, 4]", "pass its transpose"],
    );
    assert_says(
        &refused(weight.clone(), Some(4), 3),
        &["9 classes", "a bias for 4"],
    );
    assert_says(&refused(weight.clone(), None, 2), &["[3, 9]", "2 targets"]);
    assert_says(
        &refused(weight.cast(DType::F16), None, 3),
        &["f32 input", "in f16"],
    );
}
