//! The parameter shapes of each case.

pub type Shapes = Vec<Vec<usize>>;

pub fn of(case: &str, is_gpu: bool) -> Shapes {
    match case {
        "small" => vec![vec![1024]; 160],
        "large" => vec![vec![65_536]; 160],
        "base" => vec![vec![8192]; 160],
        "tensors-x10" => vec![vec![8192]; 1600],
        "size-x10" => vec![vec![81_920]; 160],
        "resnet50" | "resnet50-channels-last" => resnet50(),
        _ => gpt2(is_gpu),
    }
}

/// 161 tensors, 25,557,032 values.
fn resnet50() -> Shapes {
    let conv_norm = |out, input, size| [vec![out, input, size, size], vec![out], vec![out]];
    let mut shapes = conv_norm(64, 3, 7).to_vec();
    let mut input = 64;
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            shapes.extend(conv_norm(width, input, 1));
            shapes.extend(conv_norm(width, width, 3));
            shapes.extend(conv_norm(4 * width, width, 1));
            if block == 0 {
                shapes.extend(conv_norm(4 * width, input, 1));
            }
            input = 4 * width;
        }
    }
    shapes.extend([vec![2048, 1000], vec![1000]]);
    shapes
}

/// 148 tensors, 124,439,808 values. Mesa cannot bind the whole table of tokens, so off a real GPU it is
/// two tensors.
fn gpt2(is_gpu: bool) -> Shapes {
    const D: usize = 768;
    let norm = || [vec![D], vec![D]];
    let linear = |input, out| [vec![input, out], vec![out]];
    let rows: &[usize] = if is_gpu {
        &[50_257, 1024]
    } else {
        &[25_129, 25_128, 1024]
    };
    let mut shapes: Shapes = rows.iter().map(|rows| vec![*rows, D]).collect();
    for _ in 0..12 {
        let attention = [norm(), linear(D, 3 * D), linear(D, D)];
        let mlp = [norm(), linear(D, 4 * D), linear(4 * D, D)];
        shapes.extend(attention.into_iter().chain(mlp).flatten());
    }
    shapes.extend(norm());
    shapes
}
