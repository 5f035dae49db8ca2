//! A call of every operation.

use super::*;

pub(super) fn tensor_rows<B: Backend>(b: &Bench<B>) -> Vec<Row> {
    let (f, i, m) = (|it| b.f(it), |it| b.i(it), |it| b.m(it));
    let masks = get_or_init_device_settings::<B>(&b.device).bool_dtype;
    let (x, y, d) = (|| b.x(&[3, 3], 0), || b.x(&[3, 3], 5), &b.device);
    let n = || b.ints(&[4, -2, 7, 1, 9, 3, -5, 8, 6], &[3, 3]);
    let k = || b.ints(&[1, 2, 3, 2, 1, 3, 3, 1, 2], &[3, 3]);
    let t = || B::int_greater_elem(n(), 3.into(), masks);
    let u = || B::int_greater_elem(k(), 1.into(), masks);
    let at = || b.ints(&[0, 1, 2, 2, 0, 1, 1, 2, 0], &[3, 3]);
    let (pick, cells) = (
        || b.ints(&[2, 0, 1], &[3]),
        || b.ints(&[0, 1, 2, 2], &[2, 2]),
    );
    let (size, flat, tall) = (
        || Shape::new([3, 3]),
        || Shape::new([9]),
        || Shape::new([2, 3, 3]),
    );
    let (part, whole) = (
        [Slice::from(1..3), Slice::from(0..2)],
        [Slice::from(0..3), Slice::from(0..3)],
    );
    let (half, two, pad) = (Scalar::from(0.5), Scalar::from(2), [(1, 0), (0, 2)]);
    let seeded = |distribution| {
        B::seed(d, 7);
        distribution
    };
    rows! {
        float_from_data ([1.5f32].into(), d) => f;
        float_random (size(), seeded(Distribution::Default), d, F32) => f;
        float_zeros float_ones (size(), d, F32) => f;
        float_empty (size(), d, F32) => shape_of;
        float_full (size(), half, d, F32) => f;
        float_into_data (x()) => |it| vec![read_sync(it).unwrap()];
        float_to_device (x(), d) => f;
        float_cast (x(), FloatDType::F16) => f;
        float_into_int (B::float_mul_scalar(x(), 8.into()), I32) => i;
        float_repeat_dim float_topk (x(), 1, 2) => f;
        float_swap_dims (x(), 0, 1) => f;
        float_add float_sub float_mul float_div float_remainder float_matmul float_powf float_hypot
        float_atan2 relu_backward prelu gelu_backward sigmoid_backward log_sigmoid_backward
            (x(), y()) => f;
        float_add_scalar float_clamp_min float_clamp_max float_sub_scalar float_mul_scalar
        float_div_scalar float_remainder_scalar float_powf_scalar float_powf_scalar_impl leaky_relu
            (x(), half) => f;
        float_powi_scalar float_powi_scalar_impl (x(), 3.into()) => f;
        float_clamp hard_sigmoid (x(), 0.3.into(), half) => f;
        float_cross (x(), y(), 1) => f;
        float_neg float_recip float_transpose float_detach float_sum float_prod float_mean float_exp
        float_log float_log1p float_sqrt float_abs float_cos float_sin float_tan float_cosh
        float_sinh float_tanh float_acos float_asin float_asinh float_atan float_atanh float_round
        float_floor float_ceil float_trunc float_erf float_max float_min float_max_abs float_sign
        relu gelu sigmoid log_sigmoid (x()) => f;
        float_acosh (B::float_add_scalar(x(), two)) => f;
        float_permute float_flip float_sum_dims (x(), &[1, 0]) => f;
        float_reshape (x(), flat()) => f;
        float_expand (x(), tall()) => f;
        float_gather (1, x(), at()) => f;
        float_scatter (1, b.w(&[3, 3], 1), at(), y(), Add) => f;
        float_scatter_nd (x(), cells(), b.w(&[2], 1), Add) => f;
        float_gather_nd (x(), cells()) => f;
        float_powi (x(), k()) => f;
        float_select (x(), 0, pick()) => f;
        float_select_assign (x(), 0, pick(), y(), Add) => f;
        float_slice (x(), &part) => f;
        float_slice_assign (x(), &part, b.w(&[2, 2], 3)) => f;
        float_mask_where (x(), t(), b.w(&[3, 3], 3)) => f;
        float_mask_fill (x(), t(), 1e30.into()) => f;
        float_mask_select (x(), t()) => |it| b.f(read_sync(it));
        float_equal float_not_equal float_greater float_greater_equal float_lower float_lower_equal
            (x(), y(), masks) => m;
        float_equal_elem float_not_equal_elem float_greater_elem float_greater_equal_elem
        float_lower_elem float_lower_equal_elem (x(), 0.390_63.into(), masks) => m;
        float_set_require_grad (b.w(&[3], 0), true) => f;
        float_is_require_grad (&b.w(&[3], 0)) => |it| b.flag(it);
        float_sum_dim float_prod_dim float_mean_dim float_cumsum float_cumprod float_cummin
        float_cummax float_max_dim float_min_dim float_max_abs_dim softmax log_softmax softmin
            (x(), 1) => f;
        float_cat (vec![x(), b.w(&[3, 3], 2)], 0) => f;
        float_argmax float_argmin (x(), 1, I32) => i;
        float_argtopk (x(), 1, 2, I32) => i;
        float_topk_with_indices (x(), 1, 2, I32) => |it| b.fi(it);
        float_max_dim_with_indices float_min_dim_with_indices (x(), 1, I32) => |it| b.fi(it);
        float_any float_all float_is_nan float_is_inf (x(), masks) => m;
        float_any_dim float_all_dim (x(), 1, masks) => m;
        float_sort (x(), 1, true) => f;
        float_sort_with_indices (x(), 1, true, I32) => |it| b.fi(it);
        float_argsort (x(), 1, true, I32) => i;
        float_unfold (x(), 1, 2, 1) => f;
        float_pad (x(), &pad, PadMode::Constant(1e-9)) => f;

        int_empty (size(), d, I32) => shape_of;
        int_zeros int_ones (size(), d, I32) => i;
        int_full (size(), two, d, I32) => i;
        int_random (size(), seeded(Distribution::Uniform(0.0, 99.0)), d, I32) => i;
        int_arange (2..7, d, I32) => i;
        int_arange_step (2..9, 3, d, I32) => i;
        int_from_data ([3].into(), d) => i;
        int_into_data (n()) => |it| vec![read_sync(it).unwrap()];
        int_to_device (n(), d) => i;
        int_into_float (n(), F32) => f;
        int_reshape (n(), flat()) => i;
        int_expand (n(), tall()) => i;
        int_slice (n(), &part) => i;
        int_slice_assign (n(), &whole, k()) => i;
        int_mask_where (n(), t(), k()) => i;
        int_mask_fill (n(), t(), two) => i;
        int_mask_select (n(), t()) => |it| b.i(read_sync(it));
        int_gather (1, n(), at()) => i;
        int_scatter (1, n(), at(), k(), Add) => i;
        int_scatter_nd (n(), cells(), b.ints(&[5, 6], &[2]), Add) => i;
        int_gather_nd (n(), cells()) => i;
        int_select (n(), 0, pick()) => i;
        int_select_assign (n(), 0, pick(), k(), Add) => i;
        int_repeat_dim int_argtopk int_topk (n(), 1, 2) => i;
        int_swap_dims (n(), 0, 1) => i;
        int_cat (vec![n(), k()], 0) => i;
        int_equal int_not_equal int_greater int_greater_equal int_lower int_lower_equal
            (n(), k(), masks) => m;
        int_equal_elem int_not_equal_elem int_greater_elem int_greater_equal_elem int_lower_elem
        int_lower_equal_elem (k(), two, masks) => m;
        int_add int_sub int_mul int_div int_remainder int_powi int_matmul bitwise_and bitwise_or
        bitwise_xor bitwise_left_shift bitwise_right_shift (n(), k()) => i;
        int_add_scalar int_sub_scalar int_mul_scalar int_div_scalar int_remainder_scalar
        int_powi_scalar int_powi_scalar_impl int_clamp_min int_clamp_max bitwise_and_scalar
        bitwise_or_scalar bitwise_xor_scalar bitwise_left_shift_scalar bitwise_right_shift_scalar
            (n(), two) => i;
        int_clamp (n(), two, 6.into()) => i;
        int_square int_neg int_sum int_prod int_mean int_max int_max_abs int_min int_abs
        int_transpose int_sign bitwise_not (n()) => i;
        int_sum_dim int_prod_dim int_mean_dim int_cumsum int_cumprod int_cummin int_cummax int_argmax
        int_argmin int_max_dim int_max_abs_dim int_min_dim (n(), 1) => i;
        int_topk_with_indices (n(), 1, 2) => |it| b.ii(it);
        int_max_dim_with_indices int_min_dim_with_indices (n(), 1) => |it| b.ii(it);
        int_permute int_flip (n(), &[1, 0]) => i;
        int_any int_all (n(), masks) => m;
        int_any_dim int_all_dim (n(), 1, masks) => m;
        int_sort int_argsort (n(), 1, true) => i;
        int_sort_with_indices (n(), 1, true) => |it| b.ii(it);
        int_unfold (n(), 1, 2, 1) => i;
        int_pad (n(), &pad, PadMode::Edge) => i;

        bool_empty (size(), d, masks) => shape_of;
        bool_zeros bool_ones (size(), d, masks) => m;
        bool_from_data (TensorData::from([true, false]).convert_dtype(masks.into()), d) => m;
        bool_into_data (t()) => |it| vec![read_sync(it).unwrap()];
        bool_into_int (t(), I32) => i;
        bool_into_float (t(), F32) => f;
        bool_to_device (t(), d) => m;
        bool_reshape (t(), flat()) => m;
        bool_expand (t(), tall()) => m;
        bool_slice (t(), &part) => m;
        bool_slice_assign (t(), &whole, u()) => m;
        bool_mask_where (t(), u(), B::bool_not(t())) => m;
        bool_mask_fill (t(), u(), true.into()) => m;
        bool_mask_select (t(), u()) => |it| b.m(read_sync(it));
        bool_gather (1, t(), at()) => m;
        bool_scatter_or (1, t(), at(), u()) => m;
        bool_select (t(), 0, pick()) => m;
        bool_select_or (t(), 0, pick(), u()) => m;
        bool_repeat_dim (t(), 1, 2) => m;
        bool_swap_dims (t(), 0, 1) => m;
        bool_cat (vec![t(), u()], 0) => m;
        bool_equal bool_not_equal bool_and bool_or bool_xor (t(), u()) => m;
        bool_equal_elem bool_not_equal_elem (t(), true.into()) => m;
        bool_not bool_transpose bool_any bool_all (t()) => m;
        bool_permute bool_flip (t(), &[1, 0]) => m;
        bool_any_dim bool_all_dim (t(), 1) => m;
        bool_argwhere (t(), I32) => |it| b.i(read_sync(it));
        bool_unfold (t(), 1, 2, 1) => m;

        tr_execute (TransactionPrimitive::new(vec![x()], vec![], vec![n()], vec![t()])) => |it| {
            let read = read_sync(it).unwrap();
            [read.read_floats, read.read_ints, read.read_bools].concat()
        };
    }
}

/// Those that Burn's server cannot run.
pub(super) fn local_rows<B: Backend>(b: &Bench<B>) -> Vec<Row> {
    let (q, p, i, d) = (|it| b.q(it), |it| b.p(it), |it| b.i(it), &b.device);
    let masks = BoolDType::Native;
    let scheme = QuantScheme::default();
    let [x, y] = [0, 5].map(|salt| move || B::quantize_dynamic(b.x(&[4, 4], salt), &scheme));
    let scales = QuantizationParametersPrimitive {
        scales: b.w(&[1], 0),
        global: None,
    };
    let (half, at) = (Scalar::from(0.5), || {
        b.ints(&[1, 3, 2, 0].repeat(4), &[4, 4])
    });
    rows! {
        int_cast (at(), IntDType::I64) => i;
        quantize (b.x(&[4, 4], 0), &scheme, scales) => q;
        quantize_dynamic (b.x(&[4, 4], 0), &scheme) => q;
        dequantize (x(), F32) => |it| b.f(it);
        q_from_data (read_sync(B::q_into_data(x())).unwrap(), d) => q;
        q_into_data (x()) => |it| b.q(B::q_from_data(read_sync(it).unwrap(), d));
        q_to_device (x(), d) => q;
        q_reshape (x(), Shape::new([16])) => q;
        q_expand (x(), Shape::new([2, 4, 4])) => q;
        q_detach q_transpose q_abs q_max q_min q_max_abs (x()) => q;
        q_set_require_grad (x(), true) => q;
        q_is_require_grad (&x()) => flag;
        q_swap_dims (x(), 0, 1) => q;
        q_repeat_dim q_topk (x(), 0, 2) => q;
        q_permute q_flip (x(), &[1, 0]) => q;
        q_select (x(), 0, b.ints(&[2, 0], &[2])) => q;
        q_slice (x(), &[Slice::from(1..3), Slice::from(0..4)]) => q;
        q_gather (1, x(), at()) => q;
        q_add q_sub q_mul q_div q_powf (x(), y()) => p;
        q_add_scalar q_clamp_min q_clamp_max q_sub_scalar q_mul_scalar q_div_scalar q_powf_scalar
            (x(), half) => p;
        q_powi_scalar (x(), 3.into()) => p;
        q_clamp (x(), 0.3.into(), half) => p;
        q_matmul (TensorPrimitive::Float(b.x(&[4, 4], 1)), TensorPrimitive::QFloat(x())) => p;
        q_neg q_recip q_sum q_prod q_mean q_exp q_log q_log1p q_sqrt q_cos q_sin q_tan q_cosh q_sinh
        q_tanh q_erf (x()) => p;
        q_sum_dim q_prod_dim q_mean_dim q_cumsum q_cumprod q_cummin q_cummax (x(), 0) => p;
        q_powi (x(), at()) => p;
        q_cat (vec![x(), y()], 0) => q;
        q_argmax q_argmin (x(), 1, I32) => i;
        q_argtopk (x(), 1, 2, I32) => i;
        q_topk_with_indices (x(), 0, 2, I32) => |it| b.qi(it);
        q_max_dim q_min_dim q_max_abs_dim (x(), 0) => q;
        q_max_dim_with_indices q_min_dim_with_indices (x(), 0, I32) => |it| b.qi(it);
        q_any q_all (x(), masks) => |it| b.m(it);
        q_any_dim q_all_dim (x(), 1, masks) => |it| b.m(it);
        q_sort (x(), 1, true) => q;
        q_sort_with_indices (x(), 1, true, I32) => |it| b.qi(it);
        q_argsort (x(), 1, true, I32) => i;
    }
}

pub(super) fn module_rows<B: Backend>(b: &Bench<B>) -> Vec<Row> {
    let (f, v) = (|it| b.f(it), |salt| b.w(&[2], salt));
    let dims = |side: usize, rank: usize| [vec![2, 2], vec![side; rank]].concat();
    // An input, a gradient of some side, and a kernel.
    let x = |rank| b.x(&dims(4, rank), 0);
    let g = |side, rank| b.x(&dims(side, rank), 3);
    let w = |rank| b.w(&dims(2, rank), 1);
    fn conv<const N: usize>() -> ConvOptions<N> {
        ConvOptions::new([1; N], [0; N], [1; N], 1)
    }
    fn up<const N: usize>() -> ConvTransposeOptions<N> {
        ConvTransposeOptions::new([1; N], [0; N], [0; N], [1; N], 1)
    }
    let deform = || DeformConvOptions::new([1, 1], [0, 0], [1, 1], 1, 1);
    let (offsets, mask) = (|| b.x(&[2, 8, 3, 3], 2), || Some(b.x(&[2, 4, 3, 3], 4)));
    let unfold = || UnfoldOptions::new([1, 1], [0, 0], [1, 1]);
    let nearest = || InterpolateOptions::new(InterpolateMode::Nearest);
    let (tokens, matrix) = (|| b.ints(&[2, 0, 2, 1], &[2, 2]), || b.w(&[3, 2], 1));
    let found_1d = B::max_pool1d_with_indices(x(1), 2, 2, 0, 1, false, I32).indices;
    let (twos, zeros, ones) = ([2, 2], [0, 0], [1, 1]);
    let found_2d = B::max_pool2d_with_indices(x(2), twos, twos, zeros, ones, false, I32).indices;
    let lengths = |len| b.ints(&[len, len], &[2]);
    let log_odds = || B::log_softmax(b.x(&[4, 2, 3], 0), 2);
    rows! {
        batch_norm (x(2), v(1), v(2), v(3), v(4), 1e-5) => f;
        batch_norm_train (x(2), v(1), v(2), 1e-5) => |it| b.all([it.output, it.mean, it.variance]);
        batch_norm_train_backward (x(2), v(1), v(2), v(3), 1e-5, g(4, 2))
            => |it| b.all([it.x_grad, it.gamma_grad, it.beta_grad]);
        layer_norm (g(2, 1), v(1), Some(v(2)), 1e-5) => f;
        embedding (matrix(), tokens()) => f;
        embedding_backward (matrix(), g(2, 1), tokens()) => f;
        linear (g(3, 1), matrix(), Some(v(1))) => f;
        linear_x_backward (matrix(), g(2, 1)) => f;
        linear_weight_backward (g(3, 1), g(2, 1)) => f;
        linear_bias_backward (g(2, 1)) => f;
        conv1d (x(1), w(1), Some(v(1)), conv()) => f;
        conv2d (x(2), w(2), Some(v(1)), conv()) => f;
        conv3d (x(3), w(3), None, conv()) => f;
        conv1d_x_backward conv1d_weight_backward (x(1), w(1), g(3, 1), conv()) => f;
        conv2d_x_backward conv2d_weight_backward (x(2), w(2), g(3, 2), conv()) => f;
        conv3d_x_backward conv3d_weight_backward (x(3), w(3), g(3, 3), conv()) => f;
        conv1d_bias_backward conv_transpose1d_bias_backward (x(1), v(1), g(3, 1)) => f;
        conv2d_bias_backward conv_transpose2d_bias_backward (x(2), v(1), g(3, 2)) => f;
        conv3d_bias_backward conv_transpose3d_bias_backward (x(3), v(1), g(3, 3)) => f;
        conv_transpose1d (x(1), w(1), Some(v(1)), up()) => f;
        conv_transpose2d (x(2), w(2), Some(v(1)), up()) => f;
        conv_transpose3d (x(3), w(3), None, up()) => f;
        conv_transpose1d_x_backward (w(1), g(5, 1), up()) => f;
        conv_transpose2d_x_backward (w(2), g(5, 2), up()) => f;
        conv_transpose3d_x_backward (w(3), g(5, 3), up()) => f;
        conv_transpose1d_weight_backward (x(1), w(1), g(5, 1), up()) => f;
        conv_transpose2d_weight_backward (x(2), w(2), g(5, 2), up()) => f;
        conv_transpose3d_weight_backward (x(3), w(3), g(5, 3), up()) => f;
        deform_conv2d (x(2), offsets(), w(2), mask(), Some(v(1)), deform()) => f;
        deform_conv2d_backward (x(2), offsets(), w(2), mask(), Some(v(1)), g(3, 2), deform()) => |it| {
            let optional = it.mask_grad.into_iter().chain(it.bias_grad);
            b.all(optional.chain([it.x_grad, it.offset_grad, it.weight_grad]))
        };
        unfold4d (x(2), twos, unfold()) => f;
        fold4d (b.x(&[2, 8, 9], 0), [4, 4], twos, unfold()) => f;
        avg_pool1d (x(1), 2, 2, 0, true, false) => f;
        avg_pool1d_backward (x(1), g(2, 1), 2, 2, 0, true, false) => f;
        avg_pool2d (x(2), twos, twos, zeros, true, false) => f;
        avg_pool2d_backward (x(2), g(2, 2), twos, twos, zeros, true, false) => f;
        adaptive_avg_pool1d (x(1), 2) => f;
        adaptive_avg_pool2d (x(2), twos) => f;
        adaptive_avg_pool3d (x(3), [2; 3]) => f;
        adaptive_avg_pool1d_backward (x(1), g(2, 1)) => f;
        adaptive_avg_pool2d_backward (x(2), g(2, 2)) => f;
        adaptive_avg_pool3d_backward (x(3), g(2, 3)) => f;
        max_pool1d (x(1), 2, 2, 0, 1, false) => f;
        max_pool2d (x(2), twos, twos, zeros, ones, false) => f;
        max_pool1d_with_indices (x(1), 2, 2, 0, 1, false, I32) => |it| b.fi((it.output, it.indices));
        max_pool2d_with_indices (x(2), twos, twos, zeros, ones, false, I32)
            => |it| b.fi((it.output, it.indices));
        max_pool1d_with_indices_backward (x(1), 2, 2, 0, 1, false, w(1), found_1d) => |it| b.f(it.x_grad);
        max_pool2d_with_indices_backward (x(2), twos, twos, zeros, ones, false, w(2), found_2d)
            => |it| b.f(it.x_grad);
        interpolate (x(2), [6, 6], nearest()) => f;
        interpolate_backward (x(2), g(6, 2), [6, 6], nearest()) => f;
        float_grid_sample_2d (x(2), g(2, 2), GridSampleOptions::default()) => f;
        attention (x(2), g(4, 2), x(2), None, Some(b.w(&dims(4, 2), 2)), Default::default()) => f;
        ctc_loss (log_odds(), b.ints(&[1, 2, 2, 1], &[2, 2]), lengths(4), lengths(2), 0) => f;
        has_ctc_loss_backward () => flag;
    }
}
