//! Attention in memory that grows with the length.

mod passes;

use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{Bool, Tensor};
use burn_amp_core::extension::autodiff::{Node, can_attach};
use burn_amp_core::extension::{Tensors, counted, plain};
use burn_amp_core::or_panic;

use super::dropout::Dropout;
use super::expect;
use crate::error::Result;
use crate::settings::checked;
use passes::Passes;

const LAYER: &str = "attention";

/// Burn's `attention`, in memory that grows with the length and not with its square. It holds the scores of a few queries at a time, and
/// the backward pass makes them again from the queries and the keys.
///
/// | Argument | Shape |
/// |---|---|
/// | `query` | `[batch, heads, queries, depth]` |
/// | `key` | `[batch, key_heads, keys, depth]`, where `key_heads` divides `heads`. Neighbouring heads share their keys |
/// | `value` | `[batch, key_heads, keys, value_depth]` |
/// | `mask`, which is true for what to hide, and `bias` | `[batch, heads, queries, keys]`, with 1 for any axis that it is the same along |
///
/// So padding is `[batch, 1, 1, keys]`. With `is_causal`, the last query sees the last key. A query that sees no key gives zeros.
///
/// ```
/// use burn::tensor::Tensor;
/// use burn::tensor::ops::AttentionModuleOptions;
/// use burn_amp::layers::attention;
/// # let device = burn_amp::DeviceSet::find(burn_amp::BackendChoice::Auto)?.first()?;
///
/// let (query, key) = (Tensor::ones([1, 4, 16, 8], &device), Tensor::ones([1, 2, 16, 8], &device));
/// let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
/// let output = attention(query, key.clone(), key, None, None, causal);
/// assert_eq!(output.dims(), [1, 4, 16, 8]);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
///
/// # Panics
///
/// Where [`try_attention`] returns an error.
#[doc(alias = "scaled_dot_product_attention")]
#[track_caller]
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    or_panic(try_attention(query, key, value, mask, bias, options, None))
}

/// As [`attention`], with `dropout` on the weights.
///
/// # Panics
///
/// Where [`try_attention`] returns an error.
#[track_caller]
pub fn attention_with_dropout(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
    dropout: &Dropout,
) -> Tensor<4> {
    or_panic(try_attention(
        query,
        key,
        value,
        mask,
        bias,
        options,
        Some(dropout),
    ))
}

/// As [`attention`] or [`attention_with_dropout`], for input that may not fit.
///
/// # Errors
///
/// [`Error::Input`](crate::Error::Input) if the shapes, the types or the devices do not agree, and
/// [`Error::InvalidSetting`](crate::Error::InvalidSetting) for a scale or a cap that is out of range.
pub fn try_attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
    dropout: Option<&Dropout>,
) -> Result<Tensor<4>> {
    let operands = [query, key, value];
    check(&operands, mask.as_ref(), bias.as_ref(), options)?;
    let dropout = dropout.filter(|it| operands.iter().any(|operand| it.is_on(operand)));
    let passes = Passes::new(&operands, mask.map(Tensor::without_autodiff), options);
    if !can_attach(&plain(&operands[0])) {
        // Burn differentiates each operation.
        let thin =
            |weights: Tensor<3>, _| dropout.iter().fold(weights, |it, layer| layer.forward(it));
        return Ok(passes.forward(operands, bias, thin).0);
    }

    let drawn = dropout.map(|it| it.draw(&operands[0]));
    let thin = move |weights: Tensor<3>, chunk| {
        drawn
            .iter()
            .fold(weights, |it, mask| mask.numbered(chunk).apply(it))
    };
    let values = operands.clone().map(Tensor::without_autodiff);
    let (output, statistics) =
        passes.forward(values, bias.clone().map(Tensor::without_autodiff), &thin);
    let wants_bias = bias.as_ref().is_some_and(Tensor::is_tracked);
    let parents: Tensors = operands
        .into_iter()
        .chain(bias)
        .map(Tensor::into_dispatch)
        .collect();
    let backward = move |kept: Tensors, upstream| {
        let mut kept: Vec<_> = kept.into_iter().map(Tensor::from_dispatch).collect();
        let (bias, upstream) = (kept.split_off(3).pop(), Tensor::from_dispatch(upstream));
        let grads = passes.backward(
            counted(kept),
            (bias, wants_bias),
            thin,
            statistics,
            upstream,
        );
        grads.into_iter().map(Tensor::into_dispatch)
    };
    let kept = parents.len();
    Ok(Node::of(parents)
        .keeping(kept)
        .attach(output.into_dispatch(), backward))
}

fn check(
    operands: &[Tensor<4>; 3],
    mask: Option<&Tensor<4, Bool>>,
    bias: Option<&Tensor<4>>,
    options: AttentionModuleOptions,
) -> Result<()> {
    checked(
        "scale",
        options.scale.unwrap_or(1.0),
        "finite",
        f64::is_finite,
    )?;
    let is_cap = |it: f64| it > 0.0 && it.is_finite();
    checked(
        "softcap",
        options.softcap.unwrap_or(1.0),
        "finite and positive",
        is_cap,
    )?;

    let [query, key, value] = operands.each_ref().map(Tensor::dims);
    let agree = query[0] == key[0] && query[3] == key[3] && key[..3] == value[..3];
    expect(
        LAYER,
        agree && key[1] > 0 && query[1].is_multiple_of(key[1]),
        || {
            format!(
                "takes queries, keys and values of shape [batch, heads, length, depth], where the keys' heads divide the queries', \
             but got {query:?}, {key:?} and {value:?}"
            )
        },
    )?;
    let scores = [query[0], query[1], query[2], key[2]];
    for (name, shape) in [
        ("mask", mask.map(Tensor::dims)),
        ("bias", bias.map(Tensor::dims)),
    ] {
        let shape = shape.unwrap_or(scores);
        expect(
            LAYER,
            shape
                .iter()
                .zip(scores)
                .all(|(own, whole)| [1, whole].contains(own)),
            || {
                format!(
                    "takes a {name} of shape {scores:?}, or with 1 for some of those, but got {shape:?}"
                )
            },
        )?;
    }
    let (dtype, device) = (operands[0].dtype(), operands[0].device().without_autodiff());
    let types = operands.each_ref().map(Tensor::dtype);
    expect(LAYER, dtype.is_float() && types == [dtype; 3], || {
        format!(
            "takes queries, keys and values of one float type, but got {}",
            types.map(|it| it.name()).join(", ")
        )
    })?;
    let floats = operands.iter().chain(bias).map(Tensor::device);
    for other in floats
        .chain(mask.map(Tensor::device))
        .map(|it| it.without_autodiff())
    {
        expect(LAYER, other == device, || {
            format!("got queries on {device:?}, and another tensor on {other:?}")
        })?;
    }
    Ok(())
}
