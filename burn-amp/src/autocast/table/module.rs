use super::*;

impl<B: Backend> ModuleOps<Self> for Amp<B> {
    delegate! {
        batch_norm (a: F<B>, b: F<B>, c: F<B>, d: F<B>, e: F<B>, f: f64) -> F<B>;
        batch_norm_train (a: F<B>, b: F<B>, c: F<B>, d: f64) -> BatchNormTrain<Self>;
        batch_norm_train_backward
            (a: F<B>, b: F<B>, c: F<B>, d: F<B>, e: f64, f: F<B>) -> BatchNormTrainBackward<Self>;
        embedding (a: F<B>, b: I<B>) -> F<B>;
        embedding_backward (a: F<B>, b: F<B>, c: I<B>) -> F<B>;
        linear (a: F<B>, b: F<B>, c: Option<F<B>>) -> F<B>;
        linear_x_backward linear_weight_backward adaptive_avg_pool2d_backward
        adaptive_avg_pool3d_backward adaptive_avg_pool1d_backward
            (a: F<B>, b: F<B>) -> F<B>;
        linear_bias_backward (a: F<B>) -> F<B>;
        conv1d (a: F<B>, b: F<B>, c: Option<F<B>>, d: ConvOptions<1>) -> F<B>;
        conv1d_x_backward conv1d_weight_backward
            (a: F<B>, b: F<B>, c: F<B>, d: ConvOptions<1>) -> F<B>;
        conv1d_bias_backward conv2d_bias_backward conv3d_bias_backward
        conv_transpose1d_bias_backward conv_transpose2d_bias_backward conv_transpose3d_bias_backward
            (a: F<B>, b: F<B>, c: F<B>) -> F<B>;
        conv2d (a: F<B>, b: F<B>, c: Option<F<B>>, d: ConvOptions<2>) -> F<B>;
        conv2d_x_backward conv2d_weight_backward
            (a: F<B>, b: F<B>, c: F<B>, d: ConvOptions<2>) -> F<B>;
        deform_conv2d
            (a: F<B>, b: F<B>, c: F<B>, d: Option<F<B>>, e: Option<F<B>>, f: DeformConvOptions<2>)
             -> F<B>;
        deform_conv2d_backward
            (a: F<B>, b: F<B>, c: F<B>, d: Option<F<B>>, e: Option<F<B>>, f: F<B>,
             g: DeformConvOptions<2>) -> DeformConv2dBackward<Self>;
        conv3d (a: F<B>, b: F<B>, c: Option<F<B>>, d: ConvOptions<3>) -> F<B>;
        conv3d_x_backward conv3d_weight_backward
            (a: F<B>, b: F<B>, c: F<B>, d: ConvOptions<3>) -> F<B>;
        conv_transpose1d (a: F<B>, b: F<B>, c: Option<F<B>>, d: ConvTransposeOptions<1>) -> F<B>;
        conv_transpose1d_x_backward (a: F<B>, b: F<B>, c: ConvTransposeOptions<1>) -> F<B>;
        conv_transpose1d_weight_backward
            (a: F<B>, b: F<B>, c: F<B>, d: ConvTransposeOptions<1>) -> F<B>;
        conv_transpose2d (a: F<B>, b: F<B>, c: Option<F<B>>, d: ConvTransposeOptions<2>) -> F<B>;
        conv_transpose2d_x_backward (a: F<B>, b: F<B>, c: ConvTransposeOptions<2>) -> F<B>;
        conv_transpose2d_weight_backward
            (a: F<B>, b: F<B>, c: F<B>, d: ConvTransposeOptions<2>) -> F<B>;
        conv_transpose3d (a: F<B>, b: F<B>, c: Option<F<B>>, d: ConvTransposeOptions<3>) -> F<B>;
        conv_transpose3d_x_backward (a: F<B>, b: F<B>, c: ConvTransposeOptions<3>) -> F<B>;
        conv_transpose3d_weight_backward
            (a: F<B>, b: F<B>, c: F<B>, d: ConvTransposeOptions<3>) -> F<B>;
        unfold4d (a: F<B>, b: [usize; 2], c: UnfoldOptions) -> F<B>;
        fold4d (a: F<B>, b: [usize; 2], c: [usize; 2], d: UnfoldOptions) -> F<B>;
        avg_pool1d (a: F<B>, b: usize, c: usize, d: usize, e: bool, f: bool) -> F<B>;
        avg_pool1d_backward
            (a: F<B>, b: F<B>, c: usize, d: usize, e: usize, f: bool, g: bool) -> F<B>;
        avg_pool2d (a: F<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: bool, f: bool) -> F<B>;
        avg_pool2d_backward
            (a: F<B>, b: F<B>, c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool, g: bool) ->
             F<B>;
        adaptive_avg_pool2d (a: F<B>, b: [usize; 2]) -> F<B>;
        adaptive_avg_pool3d (a: F<B>, b: [usize; 3]) -> F<B>;
        adaptive_avg_pool1d (a: F<B>, b: usize) -> F<B>;
        max_pool1d (a: F<B>, b: usize, c: usize, d: usize, e: usize, f: bool) -> F<B>;
        max_pool1d_with_indices
            (a: F<B>, b: usize, c: usize, d: usize, e: usize, f: bool, g: IntDType) ->
             MaxPool1dWithIndices<Self>;
        max_pool1d_with_indices_backward
            (a: F<B>, b: usize, c: usize, d: usize, e: usize, f: bool, g: F<B>, h: I<B>) ->
             MaxPool1dBackward<Self>;
        max_pool2d
            (a: F<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool) -> F<B>;
        max_pool2d_with_indices
            (a: F<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool,
             g: IntDType) -> MaxPool2dWithIndices<Self>;
        max_pool2d_with_indices_backward
            (a: F<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool, g: F<B>,
             h: I<B>) -> MaxPool2dBackward<Self>;
        interpolate (a: F<B>, b: [usize; 2], c: InterpolateOptions) -> F<B>;
        interpolate_backward (a: F<B>, b: F<B>, c: [usize; 2], d: InterpolateOptions) -> F<B>;
        layer_norm (a: F<B>, b: F<B>, c: Option<F<B>>, d: f64) -> F<B>;
        ctc_loss (a: F<B>, b: I<B>, c: I<B>, d: I<B>, e: usize) -> F<B>;
        ctc_loss_backward (a: F<B>, b: I<B>, c: I<B>, d: I<B>, e: F<B>, f: usize) -> F<B>;
    }

    fn attention(
        query: F<B>,
        key: F<B>,
        value: F<B>,
        mask: Option<M<B>>,
        bias: Option<F<B>>,
        options: AttentionModuleOptions,
    ) -> F<B> {
        // A bias often holds a mask, such as -1e9, that half cannot. In parts, it is added in f32.
        if bias.is_some() && query.mark.precision != Precision::F32 {
            return guarded::<B, _>(|| {
                attention::attention_fallback::<Self>(query, key, value, mask, bias, options)
            });
        }
        delegate!(@call attention(query, key, value, mask, bias, options))
    }

    fn has_ctc_loss_backward() -> bool {
        B::has_ctc_loss_backward()
    }
}
