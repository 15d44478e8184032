//! candle's gradient fails against finite differences, and the remedy's doesn't.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_layers::functional::{self as f, avg_pool2d, conv_transpose1d, conv1d, conv2d, interpolate, max_pool2d};
use candle_layers::*;

use super::Function;
use crate::CPU;
use crate::common::*;

fn fixed(shape: &[usize]) -> Tensor {
    random(shape, 1).to_dtype(DType::F64).unwrap()
}

fn places() -> Tensor {
    Tensor::new(&[2u32, 0], CPU).unwrap()
}

fn repeated_places() -> Tensor {
    Tensor::new(&[2u32, 0, 2], CPU).unwrap()
}

/// How `check_gradient` reports a gradient that is wrong.
const WRONG: &str = "but finite differences give";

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
    ("upsample_nearest1d", &[1, 1, 2], WRONG,
        |x| x.upsample_nearest1d(4)?.broadcast_add(&x.sum_all()?),
        |x| interpolate(x, UpsampleOptions::default().size(4))?.broadcast_add(&x.sum_all()?)),
    ("scatter_add", &[3], WRONG,
        |x| x.scatter_add(&repeated_places(), &fixed(&[3]), 0),
        |x| f::scatter_add(x, &repeated_places(), &fixed(&[3]), 0)),
    ("scatter_add with fewer ids", &[3], "shape mismatch in scatter",
        |x| x.scatter_add(&places(), &fixed(&[2]), 0),
        |x| f::scatter_add(x, &places(), &fixed(&[2]), 0)),
    ("scatter", &[3], WRONG, |x| x.scatter(&places(), &fixed(&[2]), 0), |x| f::scatter(x, &places(), &fixed(&[2]), 0)),
    ("scatter with repeated ids", &[3], WRONG,
        |x| fixed(&[3]).scatter(&repeated_places(), x, 0),
        |x| f::scatter(&fixed(&[3]), &repeated_places(), x, 0)),
    ("gather with fewer ids", &[3, 3], "shape mismatch in scatter",
        |x| x.gather(&places().unsqueeze(1)?, 1),
        |x| f::gather(x, &places().unsqueeze(1)?, 1)),
    ("max", &[1], WRONG, |x| x.repeat(2)?.max(0), |x| f::max(&x.repeat(2)?, 0)),
    ("min", &[1], WRONG, |x| x.repeat(2)?.min(0), |x| f::min(&x.repeat(2)?, 0)),
    ("unfold", &[4, 2], WRONG, |x| x.unfold(0, 2, 2), |x| f::unfold(x, 0, 2, 2)),
    ("overlapping unfold", &[4], "Shape mismatch", |x| x.unfold(0, 2, 1), |x| f::unfold(x, 0, 2, 1)),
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
