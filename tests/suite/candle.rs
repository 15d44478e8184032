//! The rows of `docs/candle.md`: candle's gradient fails against finite differences, and the remedy's doesn't.

use anyhow::{Context, Result};
use candle_core::{DType, Module, Tensor};
use candle_layers::functional::{avg_pool2d, conv_transpose1d, conv1d, conv2d, interpolate, max_pool2d};
use candle_layers::*;
use candle_nn::{ops, rotary_emb};

use crate::CPU;
use crate::common::*;

type Function = fn(&Tensor) -> candle_core::Result<Tensor>;

fn fixed(shape: &[usize]) -> Tensor {
    random(shape, 1).to_dtype(DType::F64).unwrap()
}

fn places() -> Tensor {
    Tensor::new(&[2u32, 0], CPU).unwrap()
}

/// How `check_gradient` reports a gradient that is wrong, and one that is dropped.
const WRONG: &str = "but finite differences give";
const DROPPED: &str = "no gradient reaches the input";

/// A name, an input's shape, a phrase of the fault's error, candle's op and the remedy.
#[rustfmt::skip]
const ROWS: &[(&str, &[usize], &str, Function, Function)] = &[
    ("conv1d", &[2, 1, 3], WRONG,
        |x| x.conv1d(&fixed(&[2, 1, 2]), 0, 1, 1, 1),
        |x| conv1d(x, &fixed(&[2, 1, 2]), None, Default::default())),
    ("strided conv2d", &[1, 1, 2, 3], "shape mismatch",
        |x| x.conv2d(&fixed(&[1, 1, 2, 2]), 0, 2, 1, 1),
        |x| conv2d(x, &fixed(&[1, 1, 2, 2]), None, Conv2dFuncOptions::default().stride(2))),
    ("conv_transpose1d", &[1, 1, 2], "backward is not supported for conv-transpose1d",
        |x| x.conv_transpose1d(&fixed(&[1, 1, 3]), 0, 0, 1, 1, 1),
        |x| conv_transpose1d(x, &fixed(&[1, 1, 3]), None, Default::default())),
    ("max_pool2d", &[1, 1, 2, 2], WRONG, |x| x.max_pool2d(2), |x| max_pool2d(x, MaxPool2dOptions::new(2))),
    ("avg_pool2d", &[1, 1, 1, 5], WRONG, |x| x.avg_pool2d((1, 2)), |x| avg_pool2d(x, AvgPool2dOptions::new([1, 2]))),
    ("overlapping pool", &[1, 1, 3, 3], "backward not supported for avgpool2d",
        |x| x.avg_pool2d_with_stride(2, 1),
        |x| avg_pool2d(x, AvgPool2dOptions::new(2).stride(1))),
    ("upsample_nearest2d", &[1, 1, 2, 2], WRONG,
        |x| x.upsample_nearest2d(4, 4)?.broadcast_add(&x.sum_all()?),
        |x| interpolate(x, UpsampleOptions::default().size(4))?.broadcast_add(&x.sum_all()?)),
    ("upsample_bilinear2d", &[1, 1, 2, 2], "backward not supported for upsample_bilinear2d",
        |x| x.upsample_bilinear2d(4, 4, false),
        |x| interpolate(x, UpsampleOptions::default().size(4).mode(UpsampleMode::Bilinear))),
    ("scatter_add", &[3], WRONG,
        |x| x.scatter_add(&Tensor::new(&[2u32, 0, 2], CPU)?, &fixed(&[3]), 0),
        |x| x.index_add(&Tensor::new(&[2u32, 0, 2], CPU)?, &fixed(&[3]), 0)),
    ("scatter_add with fewer ids", &[3], "shape mismatch in scatter",
        |x| x.scatter_add(&places(), &fixed(&[2]), 0),
        |x| x.index_add(&places(), &fixed(&[2]), 0)),
    ("scatter", &[3], WRONG,
        |x| x.scatter(&places(), &fixed(&[2]), 0),
        |x| {
            let kept = x.ones_like()?.scatter(&places(), &fixed(&[2]).zeros_like()?, 0)?;
            (x * kept)?.index_add(&places(), &fixed(&[2]), 0)
        }),
    ("max", &[1], WRONG,
        |x| x.repeat(2)?.max(0),
        |x| x.repeat(2)?.gather(&x.repeat(2)?.argmax_keepdim(0)?, 0)),
    ("softmax_last_dim", &[2, 3], DROPPED, ops::softmax_last_dim, |x| softmax(x, SoftmaxOptions::default().dim(-1))),
    ("rope", &[1, 1, 2, 4], DROPPED,
        |x| rotary_emb::rope(x, &fixed(&[2, 2]), &fixed(&[2, 2])),
        |x| functional::rotary_embedding(x, &fixed(&[2, 2]), &fixed(&[2, 2]), Default::default())),
];

#[test]
fn each_fault_is_still_there_and_each_remedy_works() -> Result<()> {
    for (name, shape, fault, theirs, remedy) in ROWS {
        let x = random(*shape, 0).to_dtype(DType::F64)?;
        check_close(&values(&remedy(&x)?), &values(&theirs(&x)?), 0.0, 1e-12).context(*name)?;
        let error = message(check_gradient(theirs, &x));
        assert!(error.contains(fault), "{name}: {error}");
        check_gradient(remedy, &x).context(*name)?;
    }
    Ok(())
}

#[test]
fn the_fused_norms_still_cut_the_graph() -> Result<()> {
    let x = candle_core::Var::from_tensor(&random((2, 3), 0))?;
    let layer_norm = candle_nn::LayerNorm::new(random(3, 1), random(3, 2), 1e-5);
    let rms_norm = candle_nn::RmsNorm::new(random(3, 1), 1e-5);
    assert!(!layer_norm.forward(&x)?.track_op() && !rms_norm.forward(&x)?.track_op());
    assert!(LayerNorm::from(layer_norm).forward(&x)?.track_op() && RMSNorm::from(rms_norm).forward(&x)?.track_op());
    Ok(())
}

#[test]
fn candle_sums_the_gradient_of_an_embedding_in_its_half_type() -> Result<()> {
    let weight = candle_core::Var::ones((1, 1), DType::BF16, CPU)?;
    let theirs = candle_nn::Embedding::new(weight.as_tensor().clone(), 1);
    let ids = Tensor::zeros(1024, DType::U32, CPU)?;
    let gradient = |y: Tensor| y.backward().map(|gradients| values(gradients.get(&weight).unwrap()));
    assert_eq!(gradient(theirs.forward(&ids)?)?, [256.0]);
    assert_eq!(gradient(Embedding::from(theirs).forward(&ids)?)?, [1024.0]);
    Ok(())
}
