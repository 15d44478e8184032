//! Convolutions, pools, the norms over channels, and the other layers of images, with their functions.

use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_layers::{
    AdaptiveAvgPool1dOptions, AdaptiveAvgPool2dOptions, AdaptiveAvgPool3dOptions, AvgPool1dOptions, AvgPool2dOptions,
    AvgPool3dOptions, Conv1dOptions, Dropout2d, Dropout2dOptions, DropoutFuncOptions, Flatten, FlattenOptions,
    GroupNormOptions, Init, MaxPool1dOptions, MaxPool2dOptions, MaxPool3dOptions, NormFuncOptions, Padding,
    PaddingMode, UnflattenOptions, UpsampleMode, UpsampleOptions, batch_norm, functional, group_norm,
};
use candle_nn::{VarBuilder, VarMap};

use crate::check::{CPU, close, values, vector};
use crate::making::{holding, layer};

/// A row is a layer, its generic type, its two kinds of options, its function, a kernel size, and the output.
macro_rules! convolutions {
    ($($name:ident: $generic:ty, $options:ident, $call:ident, $function:ident, $kernel:expr => $expected:expr;)*) => {$(
        let (axes, call) = ($kernel.len(), candle_layers::$call::default());
        let (x, weight, bias) = (along(&[1.0, 2.0, 3.0], axes), along(&[1.0, 10.0], axes), vector(&[0.5]));
        close(&functional::$function(&x, &weight, Some(&bias), call)?, &$expected);

        let made: $generic = candle_layers::$name::new(weight.clone(), Some(bias.clone()), call);
        close(&Module::forward(&made, &x)?, &$expected);
        close(made.weight(), &[1.0, 10.0]);
        close(made.bias().unwrap(), &[0.5]);

        let options = candle_layers::$options::new(1, 1, $kernel);
        close(&options.build_from(holding([("weight", weight), ("bias", bias)]))?.forward(&x)?, &$expected);
        assert_eq!(layer!($name, options).options(), made.options());
    )*};
}

/// A row is a layer, its function's options, candle-nn's config, the two constructors, and the number of axes.
macro_rules! like_candle {
    ($($name:ident, $call:ident, $config:ident, $with_bias:ident, $without:ident, $axes:literal;)*) => {$(
        let (x, config) = (along(&[3.0], $axes), candle_nn::$config::default());
        let stored = || holding([("weight", along(&[2.0], $axes)), ("bias", vector(&[0.5]))]);
        close(&candle_layers::$with_bias(1, 1, 1, config, stored())?.forward(&x)?, &[6.5]);
        close(&candle_layers::$without(1, 1, 1, config, stored())?.forward(&x)?, &[6.0]);
        close(&candle_layers::$name::from(candle_nn::$with_bias(1, 1, 1, config, stored())?).forward(&x)?, &[6.5]);
        assert_eq!(candle_layers::$call::from(config), candle_layers::$call::default());
    )*};
}

/// Checks a layer that has only options, and its function, on (1, 2, 3, 4). It gives the layer.
macro_rules! stateless {
    ($name:ident, $function:ident, $options:expr, $axes:literal, $expected:expr) => {{
        let (x, mut module) = (along(&[1.0, 2.0, 3.0, 4.0], $axes), layer!($name, $options));
        close(&functional::$function(&x, $options)?, &$expected);
        module.set_options($options)?;
        assert_eq!(module, candle_layers::$name::new($options)?);
        close(&Module::forward(&module, &x)?, &$expected);
        module
    }};
}

/// A row is a layer, its generic type, its options, the number of axes, and the batches that one pass counts.
macro_rules! norms {
    ($($name:ident: $generic:ty, $options:ident, $axes:literal => $batches:literal;)*) => {$(
        let options = candle_layers::$options::new(1).eps(16.0).momentum(0.5).affine(true).track_running_stats(true);
        let (x, norm): (Tensor, $generic) = (along(&[1.0, 7.0], $axes), layer!($name, options));
        close(&norm.forward(&x)?, &[-0.6, 0.6]);
        close(norm.weight().unwrap(), &[1.0]);
        close(norm.bias().unwrap(), &[0.0]);
        close(norm.running_mean().unwrap(), &[2.0]);
        close(norm.running_var().unwrap(), &[9.5]);
        close(norm.num_batches_tracked().unwrap(), &[$batches]);
        close(&options.eps(3.0).build_from(fresh())?.forward_t(&x, false)?, &[0.5, 3.5]);
    )*};
}

/// One sample with one channel, whose values lie along the last of its spatial axes.
fn along(values: &[f64], axes: usize) -> Tensor {
    let mut dims = vec![1; axes + 1];
    dims.push(values.len());
    vector(values).reshape(dims).unwrap()
}

fn fresh() -> VarBuilder<'static> {
    VarBuilder::from_varmap(&VarMap::new(), DType::F64, CPU)
}

pub fn run() -> Result<()> {
    convolutions()?;
    padding()?;
    pools()?;
    shapes()?;
    norms()?;
    dropout()
}

fn convolutions() -> Result<()> {
    use candle_layers::{ConvNd, ConvTransposeNd};

    let (gathered, spread) = ([21.5, 32.5], [1.5, 12.5, 23.5, 30.5]);
    convolutions! {
        Conv1d: ConvNd<1>, Conv1dOptions, Conv1dFuncOptions, conv1d, [2] => gathered;
        Conv2d: ConvNd<2>, Conv2dOptions, Conv2dFuncOptions, conv2d, [1, 2] => gathered;
        Conv3d: ConvNd<3>, Conv3dOptions, Conv3dFuncOptions, conv3d, [1, 1, 2] => gathered;
        ConvTranspose1d: ConvTransposeNd<1>, ConvTranspose1dOptions, ConvTranspose1dFuncOptions, conv_transpose1d,
            [2] => spread;
        ConvTranspose2d: ConvTransposeNd<2>, ConvTranspose2dOptions, ConvTranspose2dFuncOptions, conv_transpose2d,
            [1, 2] => spread;
        ConvTranspose3d: ConvTransposeNd<3>, ConvTranspose3dOptions, ConvTranspose3dFuncOptions, conv_transpose3d,
            [1, 1, 2] => spread;
    }
    like_candle! {
        Conv1d, Conv1dFuncOptions, Conv1dConfig, conv1d, conv1d_no_bias, 1;
        Conv2d, Conv2dFuncOptions, Conv2dConfig, conv2d, conv2d_no_bias, 2;
        ConvTranspose1d, ConvTranspose1dFuncOptions, ConvTranspose1dConfig,
            conv_transpose1d, conv_transpose1d_no_bias, 1;
        ConvTranspose2d, ConvTranspose2dFuncOptions, ConvTranspose2dConfig,
            conv_transpose2d, conv_transpose2d_no_bias, 2;
    }
    Ok(())
}

/// The kernel sums two neighbours.
fn padding() -> Result<()> {
    let (x, sums) = (along(&[1.0, 2.0, 4.0], 1), || Conv1dOptions::new(1, 1, 2).bias(false).init(Init::Ones));
    let padded = |mode: PaddingMode| sums().padding(1).padding_mode(mode);
    close(&layer!(Conv1d, sums().padding(Padding::<1>::Valid)).forward(&x)?, &[3.0, 6.0]);
    close(&layer!(Conv1d, sums().padding(Padding::<1>::Same)).forward(&x)?, &[3.0, 6.0, 4.0]);
    close(&layer!(Conv1d, padded(PaddingMode::Zeros)).forward(&x)?, &[1.0, 3.0, 6.0, 4.0]);
    close(&layer!(Conv1d, padded(PaddingMode::Reflect)).forward(&x)?, &[3.0, 3.0, 6.0, 6.0]);
    close(&layer!(Conv1d, padded(PaddingMode::Replicate)).forward(&x)?, &[2.0, 3.0, 6.0, 8.0]);
    close(&layer!(Conv1d, padded(PaddingMode::Circular)).forward(&x)?, &[5.0, 3.0, 6.0, 5.0]);
    Ok(())
}

fn pools() -> Result<()> {
    use candle_layers::{AdaptiveAvgPoolNd, AvgPoolNd, MaxPoolNd};

    let (largest, means) = ([2.0, 4.0], [1.5, 3.5]);
    let _: MaxPoolNd<1> = stateless!(MaxPool1d, max_pool1d, MaxPool1dOptions::new(2), 1, largest);
    stateless!(MaxPool2d, max_pool2d, MaxPool2dOptions::new([1, 2]), 2, largest);
    stateless!(MaxPool3d, max_pool3d, MaxPool3dOptions::new([1, 1, 2]), 3, largest);
    let _: AvgPoolNd<1> = stateless!(AvgPool1d, avg_pool1d, AvgPool1dOptions::new(2), 1, means);
    stateless!(AvgPool2d, avg_pool2d, AvgPool2dOptions::new([1, 2]), 2, means);
    stateless!(AvgPool3d, avg_pool3d, AvgPool3dOptions::new([1, 1, 2]), 3, means);
    let _: AdaptiveAvgPoolNd<1> =
        stateless!(AdaptiveAvgPool1d, adaptive_avg_pool1d, AdaptiveAvgPool1dOptions::new(1), 1, [2.5]);
    stateless!(AdaptiveAvgPool2d, adaptive_avg_pool2d, AdaptiveAvgPool2dOptions::new([1, 2]), 2, means);
    stateless!(AdaptiveAvgPool3d, adaptive_avg_pool3d, AdaptiveAvgPool3dOptions::new([1, 1, 2]), 3, means);
    Ok(())
}

fn shapes() -> Result<()> {
    let doubling = || UpsampleOptions::default().scale_factor(2.0);
    stateless!(Upsample, interpolate, doubling(), 1, [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0]);
    let halfway = || UpsampleOptions::default().size(7).mode(UpsampleMode::Linear).align_corners(true);
    stateless!(Upsample, interpolate, halfway(), 1, [1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0]);

    let same = [1.0, 2.0, 3.0, 4.0];
    let flatten = stateless!(Flatten, flatten, FlattenOptions::default(), 2, same);
    assert_eq!(flatten, Flatten::default());
    assert_eq!(flatten.forward(&along(&same, 2))?.dims(), [1, 4]);
    let unflatten = stateless!(Unflatten, unflatten, UnflattenOptions::new(-1, [2, -1]), 1, same);
    assert_eq!(unflatten.forward(&along(&same, 1))?.dims(), [1, 1, 2, 2]);
    Ok(())
}

/// (1, 7) has the mean 4 and the variance 9, or 18 without bias. So with an eps of 16 the divisor is 5.
fn norms() -> Result<()> {
    use candle_layers::{BatchNormNd, InstanceNormNd};

    norms! {
        BatchNorm1d: BatchNormNd<1>, BatchNorm1dOptions, 1 => 1.0;
        BatchNorm2d: BatchNormNd<2>, BatchNorm2dOptions, 2 => 1.0;
        BatchNorm3d: BatchNormNd<3>, BatchNorm3dOptions, 3 => 1.0;
        InstanceNorm1d: InstanceNormNd<1>, InstanceNorm1dOptions, 1 => 0.0;
        InstanceNorm2d: InstanceNormNd<2>, InstanceNorm2dOptions, 2 => 0.0;
        InstanceNorm3d: InstanceNormNd<3>, InstanceNorm3dOptions, 3 => 0.0;
    }

    let (x, options) = (along(&[1.0, 7.0], 1), GroupNormOptions::new(1, 1).eps(16.0));
    close(&batch_norm(1, 16.0, fresh())?.forward(&x)?, &[-0.6, 0.6]);
    for norm in [layer!(GroupNorm, options), options.build_from(fresh())?, group_norm(1, 1, 16.0, fresh())?] {
        close(&Module::forward(&norm, &x)?, &[-0.6, 0.6]);
        close(norm.weight().unwrap(), &[1.0]);
        close(norm.bias().unwrap(), &[0.0]);
    }

    let (weight, bias, mean, variance) = (vector(&[5.0]), vector(&[1.0]), vector(&[2.0]), vector(&[9.0]));
    let (weight, bias, call) = (Some(&weight), Some(&bias), NormFuncOptions::default().eps(16.0));
    close(&functional::batch_norm(&x, Some((&mean, &variance)), weight, bias, call)?, &[0.0, 6.0]);
    close(&functional::instance_norm(&x, None, weight, bias, call.training(true))?, &[-2.0, 4.0]);
    close(&functional::group_norm(&x, 1, weight, bias, 16.0)?, &[-2.0, 4.0]);
    Ok(())
}

fn dropout() -> Result<()> {
    let x = Tensor::ones((1, 64, 1, 2), DType::F64, CPU)?;
    let mut module = layer!(Dropout2d, Dropout2dOptions::default()).with_seed(7);
    let dropped = values(&module.forward(&x)?);
    assert!(dropped.chunks(2).all(|channel| channel == [0.0; 2] || channel == [2.0; 2]));
    assert!(dropped.contains(&0.0) && dropped.contains(&2.0));
    close(&functional::dropout2d(&x, DropoutFuncOptions::default().seed(7))?, &dropped);

    assert_eq!(Dropout2d::new(Dropout2dOptions::default())?, Dropout2d::default());
    module.set_options(Dropout2dOptions::default().p(1.0))?;
    close(&module.forward_t(&x, true)?, &[0.0; 128]);
    close(&module.forward_t(&x, false)?, &[1.0; 128]);
    Ok(())
}
