//! The layers with weights, `Sequential`, and candle-nn's own layers as members of the tree.

use std::fmt::{Debug, Display};

use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_layers::{
    BatchNorm, Functional, Generator, Init, Layer, LayerNorm, LayerNormOptions, Linear, LinearOptions, RMSNorm,
    RMSNormOptions, ReLU, RmsNorm, Sequential, layer_norm, layer_norm_no_bias, rms_norm,
};
use candle_nn::{
    BatchNormConfig, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding, LayerNormConfig, VarBuilder, VarMap,
};

use crate::check::{CPU, close, matrix, names, vector};

fn builder() -> VarBuilder<'static> {
    VarBuilder::from_varmap(&VarMap::new(), DType::F64, CPU)
}

/// Checks the traits that all of the crate's layers have.
#[track_caller]
fn is_layer(layer: &(impl Layer + ModuleT + Clone + Debug + Display), name: &str, parameters: &[&str]) {
    assert!(layer.to_string().starts_with(&format!("{name}(")));
    assert_eq!(names(layer.named_parameters()), parameters);
}

pub fn run() -> Result<()> {
    linear()?;
    layer_norms()?;
    rms_norms()?;
    batch_norm()?;
    sequential()?;
    stock()
}

fn linear() -> Result<()> {
    let (x, weight, bias) = (matrix([[1.0, 10.0]]), matrix([[1.0, 2.0], [3.0, 4.0]]), vector(&[0.5, -0.5]));
    let layer = Linear::new(weight.clone(), Some(bias));
    close(&Module::forward(&layer, &x)?, &[21.5, 42.5]);
    close(layer.weight(), &[1.0, 2.0, 3.0, 4.0]);
    close(layer.bias().unwrap(), &[0.5, -0.5]);
    is_layer(&layer, "Linear", &["weight", "bias"]);
    close(&Linear::from(candle_nn::Linear::new(weight, None)).forward(&x)?, &[21.0, 43.0]);

    let options = LinearOptions::new(2, 3).init(Init::Eye).bias_init(Init::Ones);
    let built: Linear = options.build(DType::F64, CPU, &mut Generator::new(0))?;
    close(&built.forward(&x)?, &[2.0, 11.0, 1.0]);
    assert_eq!(built.options(), options);
    Ok(())
}

fn layer_norms() -> Result<()> {
    // The mean is 4 and the variance 9, so with an eps of 16 the divisor is 5.
    let (x, weight, bias) = (matrix([[1.0, 7.0]]), vector(&[5.0, 10.0]), vector(&[1.0, 2.0]));
    let layer = LayerNorm::new(weight.clone(), bias.clone(), 16.0);
    close(&Module::forward(&layer, &x)?, &[-2.0, 8.0]);
    close(layer.weight(), &[5.0, 10.0]);
    close(layer.bias().unwrap(), &[1.0, 2.0]);
    assert_eq!((layer.eps(), layer.remove_mean()), (16.0, true));
    is_layer(&layer, "LayerNorm", &["weight", "bias"]);
    close(&LayerNorm::new_no_bias(weight.clone(), 16.0).forward(&x)?, &[-3.0, 6.0]);
    close(&LayerNorm::from(candle_nn::LayerNorm::new(weight, bias, 16.0)).forward(&x)?, &[-2.0, 8.0]);

    let options = LayerNormOptions::new(vec![2]).eps(16.0);
    assert_eq!(layer.options(), &options);
    let made: [LayerNorm; 3] =
        [options.build(DType::F64, CPU)?, layer_norm(2, 16.0, builder())?, layer_norm_no_bias(2, 16.0, builder())?];
    for (layer, has_bias) in made.iter().zip([true, true, false]) {
        close(&layer.forward(&x)?, &[-0.6, 0.6]);
        assert_eq!(layer.bias().is_some(), has_bias);
    }
    assert!(!layer_norm(2, LayerNormConfig { remove_mean: false, ..Default::default() }, builder())?.remove_mean());
    Ok(())
}

fn rms_norms() -> Result<()> {
    // The mean square is 25, so with an eps of 75 the divisor is 10.
    let (x, weight) = (matrix([[1.0, 7.0]]), vector(&[10.0, 20.0]));
    let layer: RmsNorm = RMSNorm::new(weight.clone(), 75.0);
    close(&Module::forward(&layer, &x)?, &[1.0, 14.0]);
    close(layer.weight(), &[10.0, 20.0]);
    assert_eq!(layer.eps(), 75.0);
    is_layer(&layer, "RMSNorm", &["weight"]);
    close(&RmsNorm::from(candle_nn::RmsNorm::new(weight, 75.0)).forward(&x)?, &[1.0, 14.0]);

    let options = RMSNormOptions::new(vec![2]).eps(75.0);
    assert_eq!(layer.options(), &options);
    let made: [RMSNorm; 2] = [options.build(DType::F64, CPU)?, rms_norm(2, 75.0, builder())?];
    for layer in made {
        close(&layer.forward(&x)?, &[0.1, 0.7]);
    }
    Ok(())
}

fn batch_norm() -> Result<()> {
    // The mean is 4 and the variance 9, or 18 without bias. The running ones start as 0 and 1.
    let x = matrix([[1.0], [7.0]]);
    let layer = BatchNorm::new(1, BatchNormConfig { eps: 16.0, momentum: 0.5, ..Default::default() }, builder())?;
    close(&BatchNorm::forward(&layer, &x)?, &[-0.6, 0.6]);
    let inner: &candle_nn::BatchNorm = layer.inner();
    close(inner.running_mean(), &[2.0]);
    close(inner.running_var(), &[9.5]);
    is_layer(&layer, "BatchNorm", &["weight", "bias"]);
    assert_eq!(names(layer.named_buffers()), ["running_mean", "running_var"]);
    close(&BatchNorm::new(1, 3.0, builder())?.forward_t(&x, false)?, &[0.5, 3.5]);
    Ok(())
}

fn sequential() -> Result<()> {
    let x = matrix([[3.0]]);
    assert!(Sequential::default().is_empty());
    close(&Sequential::new().forward(&x)?, &[3.0]);

    let add_one = Functional::new(|x| x + 1.0);
    close(&Module::forward(&add_one, &x)?, &[4.0]);
    is_layer(&add_one, "Functional", &[]);
    assert!(!add_one.is_serializable());

    let mut model = Sequential::new().with(Linear::new(matrix([[2.0], [-2.0]]), None)).with(ReLU::default());
    model.push(add_one);
    assert_eq!((model.len(), model.is_empty()), (3, false));
    close(&Sequential::forward(&model, &x)?, &[7.0, 1.0]);
    close(&model.forward_t(&x, false)?, &[7.0, 1.0]);
    is_layer(&model, "Sequential", &["0.weight"]);
    model.get_mut(1).unwrap().eval();
    assert!(!model.get(1).unwrap().is_training());
    assert!(model.get(3).is_none());
    Ok(())
}

fn stock() -> Result<()> {
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F64, CPU);
    let layers: [(Box<dyn Layer>, usize); 6] = [
        (Box::new(candle_nn::Linear::new(ones(&[2, 3])?, Some(ones(&[2])?))), 8),
        (Box::new(Conv1d::new(ones(&[1, 2, 3])?, None, Default::default())), 6),
        (Box::new(Conv2d::new(ones(&[1, 2, 3, 3])?, None, Default::default())), 18),
        (Box::new(ConvTranspose1d::new(ones(&[1, 2, 2])?, None, Default::default())), 4),
        (Box::new(ConvTranspose2d::new(ones(&[1, 3, 2, 2])?, None, Default::default())), 12),
        (Box::new(Embedding::new(ones(&[5, 2])?, 2)), 10),
    ];
    for (mut layer, count) in layers {
        layer.to_dtype(DType::F32)?;
        let (name, weight) = &layer.named_parameters()[0];
        assert_eq!((name.as_str(), weight.dtype(), layer.parameter_count()), ("weight", DType::F32, count));
    }

    let map = VarMap::new();
    candle_nn::batch_norm(2, 1e-5, VarBuilder::from_varmap(&map, DType::F64, CPU).pp("norm"))?;
    assert_eq!(names(map.named_parameters()), ["norm.bias", "norm.weight"]);
    assert_eq!(names(map.named_buffers()), ["norm.running_mean", "norm.running_var"]);
    Ok(())
}
