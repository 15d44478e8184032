//! What candle gets wrong, and programs that were written against candle-nn's layers. The numbers are PyTorch's.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::functional::{avg_pool2d, max_pool2d};
use candle_layers::*;
use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig, VarBuilder, VarMap};

use super::counting;
use crate::CPU;
use crate::common::*;

/// The output and each gradient of `sum(y · counting)`.
fn results(run: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>, inputs: &[Tensor]) -> Result<Vec<Vec<f64>>> {
    let upstream = counting(run(inputs)?.shape());
    Ok(through_autograd(run, inputs, &upstream)?.iter().map(values).collect())
}

/// Both ways for candle-nn's layer to get the right gradients, which must agree.
fn mended<Stock, Ours>(stock: impl Fn(Tensor) -> Stock, x: Tensor, weight: Tensor) -> Result<Vec<Vec<f64>>>
where
    Stock: Layer + Module + Clone,
    Ours: From<Stock> + Module,
{
    let inputs = [x, weight];
    let converted = results(|x| Ours::from(stock(x[1].clone())).forward(&x[0]), &inputs)?;
    let in_a_sequential = |x: &[Tensor]| Sequential::new().with(stock(x[1].clone())).forward(&x[0]);
    assert_eq!(results(in_a_sequential, &inputs)?, converted);
    assert!(in_a_sequential(&inputs)?.is_contiguous());
    Ok(converted)
}

#[test]
fn candle_nns_convolutions_get_the_right_gradients() -> Result<()> {
    let plain = |weight| candle_nn::Conv1d::new(weight, None, Conv1dConfig::default());
    let found = mended::<_, Conv1d>(plain, counting((2, 1, 3)), counting((2, 1, 2)))?;
    assert_eq!(found[1..], [vec![10.0, 28.0, 20.0, 26.0, 68.0, 44.0], vec![55.0, 69.0, 79.0, 101.0]]);
    let swapped = Conv1d::from(plain(counting((2, 2, 2)).transpose(0, 1)?));
    assert_eq!(values(&swapped.forward(&counting((1, 2, 3)))?), [55.0, 69.0, 79.0, 101.0]);

    let strided = |weight| candle_nn::Conv2d::new(weight, None, Conv2dConfig { stride: 2, ..Default::default() });
    let found = mended::<_, Conv2d>(strided, counting((1, 1, 2, 3)), counting((1, 1, 2, 2)))?;
    assert_eq!(found[1..], [vec![1.0, 2.0, 0.0, 3.0, 4.0, 0.0], vec![1.0, 2.0, 4.0, 5.0]]);

    let config = ConvTranspose1dConfig { stride: 2, ..Default::default() };
    let transposed = |weight| candle_nn::ConvTranspose1d::new(weight, None, config);
    let found = mended::<_, ConvTranspose1d>(transposed, counting((1, 1, 2)), counting((1, 1, 3)))?;
    assert_eq!(found[1..], [vec![14.0, 26.0], vec![7.0, 10.0, 13.0]]);
    Ok(())
}

#[test]
fn candle_nns_configs_mean_the_same_here() -> Result<()> {
    let map = VarMap::new();
    let builder = VarBuilder::from_varmap(&map, DType::F32, CPU);
    let x = random((2, 4, 7, 7), 0);
    let config = Conv2dConfig { stride: 2, padding: 3, dilation: 2, groups: 2, ..Default::default() };
    let ours = conv2d(4, 6, 3, config, builder.pp("plain"))?;
    let theirs = candle_nn::conv2d(4, 6, 3, config, builder.pp("plain"))?;
    check_close(&values(&ours.forward(&x)?), &values(&theirs.forward(&x)?), 0.0, 1e-5)?;

    let config = ConvTranspose2dConfig { stride: 3, padding: 1, dilation: 2, output_padding: 2 };
    let ours = conv_transpose2d(4, 3, 2, config, builder.pp("transposed"))?;
    let theirs = candle_nn::conv_transpose2d(4, 3, 2, config, builder.pp("transposed"))?;
    check_close(&values(&ours.forward(&x)?), &values(&theirs.forward(&x)?), 0.0, 1e-5)?;

    let ours = group_norm(2, 4, 1e-5, builder.pp("norm"))?;
    let theirs = candle_nn::group_norm(2, 4, 1e-5, builder.pp("norm"))?;
    check_close(&values(&ours.forward(&x)?), &values(&theirs.forward(&x)?), 0.0, 1e-5)?;
    assert_refused(conv1d(2, 2, 1, Conv1dConfig { groups: 0, ..Default::default() }, builder), &["groups", "0"]);
    Ok(())
}

#[test]
fn what_only_candle_takes_still_runs_in_a_sequential() -> Result<()> {
    let config = ConvTranspose1dConfig { output_padding: 2, ..Default::default() };
    let layer = candle_nn::ConvTranspose1d::new(counting((1, 1, 1)), None, config);
    assert_eq!(values(&Sequential::new().with(layer).forward(&counting((1, 1, 2)))?), [1.0, 2.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn pools_send_the_gradient_where_pytorch_does() -> Result<()> {
    let of_max = |x: &[f64], side: usize, options| -> Result<Vec<f64>> {
        let x = vector(x, CPU, DType::F32).reshape((1, 1, side, side))?;
        Ok(results(|x| max_pool2d(&x[0], options), &[x])?.remove(1))
    };
    let whole = MaxPool2dOptions::new(2);
    assert_eq!(of_max(&[1.0, 4.0, 3.0, 2.0], 2, whole)?, [0.0, 1.0, 0.0, 0.0]);
    assert_eq!(of_max(&[4.0, 4.0, 3.0, 2.0], 2, whole)?, [1.0, 0.0, 0.0, 0.0]);
    assert_eq!(of_max(&[f64::NEG_INFINITY; 4], 2, whole)?, [1.0, 0.0, 0.0, 0.0]);
    assert_eq!(of_max(&[f64::NAN, 9.0, f64::NAN, 9.0], 2, whole)?, [0.0, 0.0, 1.0, 0.0]);
    let overlapping = MaxPool2dOptions::new(3).stride(1).padding(1);
    let x = [1.0, 5.0, 2.0, 7.0, 3.0, 4.0, 0.0, 6.0, 9.0];
    assert_eq!(of_max(&x, 3, overlapping)?, [0.0, 3.0, 0.0, 14.0, 0.0, 0.0, 0.0, 0.0, 28.0]);

    let found = results(|x| avg_pool2d(&x[0], AvgPool2dOptions::new([1, 2])), &[counting((1, 1, 1, 5))])?;
    assert_eq!(found[1], [0.5, 0.5, 1.0, 1.0, 0.0]);
    Ok(())
}

#[test]
fn a_maximum_is_the_same_with_and_without_a_gradient() -> Result<()> {
    let x =
        vector(&[1.0, f64::NAN, 3.0, -2.0, f64::NEG_INFINITY, f64::NEG_INFINITY], CPU, DType::F32).reshape((1, 6))?;
    let pool = |x: &[Tensor]| functional::max_pool1d(&x[0], MaxPool1dOptions::new(2));
    let expected = [f64::NAN, 3.0, f64::NEG_INFINITY];
    check_close(&values(&pool(std::slice::from_ref(&x))?), &expected, 0.0, 0.0)?;
    check_close(&results(pool, &[x])?[0], &expected, 0.0, 0.0)?;

    // Both of this window's elements are padding.
    let empty = |x: &[Tensor]| functional::max_pool1d(&x[0], MaxPool1dOptions::new(2).dilation(2).padding(1));
    assert_eq!(results(empty, &[counting((2, 1))])?, [[f64::NEG_INFINITY; 2], [0.0; 2]]);
    Ok(())
}
