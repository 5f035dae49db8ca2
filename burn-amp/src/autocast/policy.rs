//! Which type each operation computes in. This table is the whole policy.
//!
//! It applies to tensors that the program sees as f32. Any other type passes through untouched, and
//! inside an f32 region everything computes in f32. So it does in a backward pass that has no loss scale, in f16.

use burn::backend::Backend;

/// The type that an operation's operands are brought to.
#[derive(Clone, Copy, PartialEq)]
pub enum Compute {
    /// Half, with sums in f32.
    Half,
    F32,
    /// Half if every tensor is half, none appears twice, and half holds every scalar exactly.
    Widest,
    /// The type of the first operand.
    First,
    /// Whatever the one operand is stored in.
    Stored,
}

/// What becomes of its result.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    AsComputed,
    /// It has the type of the first operand.
    LikeFirst,
    /// It counts as f32, though it is widened only when it is next used.
    Wide,
    /// As `Wide` if the first operand is transposed, as it is in the gradient of a weight. Those of a
    /// recurrent layer are summed over every time step. If the second is, as for a weight on the left,
    /// the result is half, but meets another of its kind in f32.
    WideIfTransposed,
    /// It is known to be transposed.
    Transposed,
    /// If it comes from a vector, it may be a bias.
    Reshaped,
    /// Half if it adds a bias to a product with a weight. Burn sends a linear layer as those two operations.
    HalfIfLinear,
    /// As `Wide`, and it leaves an f32 region, which would otherwise spread through the optimizer.
    ParameterGradient,
}

macro_rules! policy {
    ($($compute:ident, $keep:ident: $($op:ident)+;)+) => {
        /// An operation that is not listed takes its widest operand.
        #[inline(always)]
        pub fn rule(op: &str) -> (Compute, Keep) {
            match op {
                $($(stringify!($op))|+ => (Compute::$compute, Keep::$keep),)+
                _ => (Compute::Widest, Keep::AsComputed),
            }
        }

        #[expect(dead_code, reason = "it makes a misspelt name fail to compile")]
        fn all_are_operations<B: Backend>() {
            $($(let _ = B::$op;)+)+
        }
    };
}

#[cfg(feature = "serve")]
pub fn is_product(op: &str) -> bool {
    rule(op).0 == Compute::Half
}

policy! {
    // Products, which is where half precision is faster.
    Half, AsComputed:
        attention linear linear_x_backward
        conv1d conv2d conv3d conv1d_x_backward conv2d_x_backward conv3d_x_backward
        conv_transpose1d conv_transpose2d conv_transpose3d
        conv_transpose1d_x_backward conv_transpose2d_x_backward conv_transpose3d_x_backward;
    Half, WideIfTransposed: float_matmul;
    Widest, HalfIfLinear: float_add;
    Half, ParameterGradient:
        linear_weight_backward conv1d_weight_backward conv2d_weight_backward conv3d_weight_backward
        conv_transpose1d_weight_backward conv_transpose2d_weight_backward
        conv_transpose3d_weight_backward;

    // Exponentials, logarithms, powers and other functions that leave half's range.
    F32, AsComputed:
        float_exp float_log float_log1p float_recip float_sqrt float_hypot
        float_powf float_powi float_powf_scalar float_powf_scalar_impl
        float_powi_scalar float_powi_scalar_impl
        float_tan float_cosh float_sinh float_acos float_asin float_acosh float_asinh float_atanh
        softmax log_softmax softmin log_sigmoid log_sigmoid_backward;
    // In f16 it is exactly 1 from 8.3 up, and a binary cross-entropy takes the logarithm of the rest.
    F32, AsComputed: sigmoid sigmoid_backward;

    // Reductions, and layers that hold one or that work with coordinates.
    F32, AsComputed:
        float_sum float_sum_dim float_sum_dims float_mean float_mean_dim float_prod float_prod_dim
        float_cumsum float_cumprod float_any float_any_dim float_all float_all_dim
        layer_norm ctc_loss ctc_loss_backward fold4d float_grid_sample_2d
        deform_conv2d deform_conv2d_backward;
    F32, ParameterGradient:
        linear_bias_backward conv1d_bias_backward conv2d_bias_backward conv3d_bias_backward
        conv_transpose1d_bias_backward conv_transpose2d_bias_backward conv_transpose3d_bias_backward
        embedding_backward;
    // These are exact in any type. What is computed from them, as in softmax, is not.
    Stored, Wide:
        float_max float_max_dim float_max_dim_with_indices float_max_abs float_max_abs_dim
        float_min float_min_dim float_min_dim_with_indices;

    // Scaling can leave half's range whatever the scalar, and optimizers build their state from it.
    F32, AsComputed: float_mul_scalar float_div_scalar;
    // So can these. A program that casts its factors to f32 first relies on that, and such a cast never reaches a backend.
    F32, AsComputed: float_mul float_div;

    // Quantized weights have f32 scales.
    F32, AsComputed: quantize quantize_dynamic q_matmul;

    // The result fits in half, and the steps towards it may not.
    F32, LikeFirst:
        batch_norm batch_norm_train batch_norm_train_backward
        gelu gelu_backward hard_sigmoid leaky_relu prelu
        float_tanh float_erf float_sin float_cos float_atan
        avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        avg_pool1d_backward avg_pool2d_backward adaptive_avg_pool1d_backward
        adaptive_avg_pool2d_backward adaptive_avg_pool3d_backward interpolate interpolate_backward;

    // A gradient that is only routed takes the type of its activation.
    First, AsComputed:
        relu_backward max_pool1d_with_indices_backward max_pool2d_with_indices_backward;

    // Values that are only moved.
    Stored, AsComputed:
        float_permute float_flip float_expand float_slice float_select float_gather
        float_gather_nd float_unfold float_repeat_dim float_detach float_set_require_grad;
    Stored, Reshaped: float_reshape;
    Stored, Transposed: float_transpose float_swap_dims;
}
