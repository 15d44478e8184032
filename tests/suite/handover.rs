//! What we return, handed to candle's ops. Each must give what it gives for a plain copy, or an error.

use anyhow::{Context, Result};
use candle_core::{D, DType, Module, Tensor, Var};
use candle_layers::functional::{add, avg_pool2d, avg_pool3d, conv1d, conv2d, max_pool1d, narrow, transpose};
use candle_layers::*;
use candle_nn::ops;

use crate::CPU;
use crate::common::*;

type Function = fn(&Tensor) -> candle_core::Result<Tensor>;

fn like(x: &Tensor, shape: &[usize]) -> Tensor {
    place(&random(shape, 1), x.device(), x.dtype())
}

fn ids(x: &Tensor) -> candle_core::Result<Tensor> {
    Tensor::zeros(2, DType::U32, x.device())
}

/// The shapes of an input, and each of our ways to make something of it that need not be row-major.
#[rustfmt::skip]
const OURS: &[(&str, &[&[usize]], Function)] = &[
    ("conv1d", &[&[2, 2, 2], &[2, 3, 4], &[2, 3, 1], &[3, 4]], |x| conv1d(x, &like(x, &[2, x.dim(D::Minus2)?, 1]), None, Default::default())),
    ("max_pool1d", &[&[2, 3, 4]], |x| max_pool1d(x, MaxPool1dOptions::new(2))),
    ("conv2d", &[&[2, 3, 4, 5], &[1, 3, 4, 5], &[2, 3, 1, 5], &[2, 3, 5, 1], &[2, 3, 1, 1], &[3, 4, 5]],
        |x| conv2d(x, &like(x, &[2, x.dim(D::Minus(3))?, 1, 1]), None, Default::default())),
    ("conv2d to one channel", &[&[2, 3, 4, 5]], |x| conv2d(x, &like(x, &[1, 3, 1, 1]), None, Default::default())),
    ("a pool, squeezed", &[&[2, 3, 4, 4]], |x| avg_pool2d(x, AvgPool2dOptions::new([4, 1]))?.squeeze(2)),
    ("a pool and tanh", &[&[2, 3, 4, 4]], |x| tanh(&avg_pool2d(x, AvgPool2dOptions::new(2))?, Default::default())),
    ("avg_pool3d", &[&[2, 3, 2, 2, 2]], |x| avg_pool3d(x, AvgPool3dOptions::new(1))),
    ("tanh of a transpose", &[&[2, 3, 4], &[2, 3, 4, 5]], |x| tanh(&x.transpose(1, D::Minus1)?, Default::default())),
    ("attention over heads", &[&[2, 4, 3, 2], &[1, 4, 3, 2], &[2, 1, 3, 2], &[2, 4, 1, 2], &[4, 3, 2], &[1, 3, 2]], |x| {
        let heads = x.transpose(D::Minus2, D::Minus(3))?;
        scaled_dot_product_attention(&heads, &heads, &heads, None, Default::default())
    }),
    ("rotary", &[&[2, 4, 3, 2], &[2, 1, 3, 2], &[4, 3, 2]],
        |x| RotaryEmbedding::new(RotaryEmbeddingOptions::new(2))?.forward_at(&x.transpose(D::Minus2, D::Minus(3))?, 0)),
    ("an LSTM, batch first", &[&[2, 3, 4], &[2, 1, 4]],
        |x| LSTMOptions::new(4, 2).batch_first(true).build(x.dtype(), x.device(), &mut Generator::new(0))?.forward(x)),
    ("transpose", &[&[2, 3, 4], &[2, 3, 1], &[2, 1, 3], &[2, 3, 4, 5], &[1, 3, 4, 5], &[3, 4]],
        |x| transpose(&add(x, x)?, D::Minus1, D::Minus2)),
    ("narrow", &[&[3, 3, 4], &[3, 3, 4, 5]], |x| narrow(&narrow(&add(x, x)?, 0, 1, 2)?, 1, 1, 1)),
];

#[rustfmt::skip]
const CANDLES: &[(&str, Function)] = &[
    ("Linear", |x| candle_nn::Linear::new(like(x, &[3, x.dim(D::Minus1)?]), None).forward(x)),
    ("matmul by a broadcast", |x| x.matmul(&like(x, &[x.dim(D::Minus1)?, 3]).broadcast_left(&x.dims()[..x.rank() - 2])?)),
    ("matmul of a broadcast", |x| like(x, &[3, x.dim(D::Minus2)?]).broadcast_left(&x.dims()[..x.rank() - 2])?.matmul(x)),
    ("matmul by a stack", |x| x.matmul(&like(x, x.t()?.dims()))),
    ("broadcast_matmul", |x| x.broadcast_matmul(&like(x, &[x.dim(D::Minus1)?, 3]))),
    ("conv1d", |x| x.conv1d(&like(x, &[2, x.dim(1)?, 1]), 0, 1, 1, 1)),
    ("conv1d's kernel", |x| like(x, &[1, x.dim(1)?, 6]).conv1d(x, 0, 1, 1, 1)),
    ("conv2d", |x| x.conv2d(&like(x, &[2, x.dim(1)?, 1, 1]), 0, 1, 1, 1)),
    ("padded conv2d", |x| x.conv2d(&like(x, &[2, x.dim(1)?, 3, 3]), 1, 1, 1, 1)),
    ("conv2d's kernel", |x| like(x, &[1, x.dim(1)?, 6, 6]).conv2d(x, 0, 1, 1, 1)),
    ("conv_transpose1d", |x| x.conv_transpose1d(&like(x, &[x.dim(1)?, 2, 3]), 1, 0, 1, 1, 1)),
    ("conv_transpose2d", |x| x.conv_transpose2d(&like(x, &[x.dim(1)?, 2, 2, 2]), 0, 0, 1, 1)),
    ("avg_pool2d", |x| x.avg_pool2d(1)),
    ("max_pool2d", |x| x.max_pool2d(1)),
    ("upsample_nearest1d", |x| x.upsample_nearest1d(2 * x.dim(D::Minus1)?)),
    ("upsample_nearest2d", |x| x.upsample_nearest2d(2 * x.dim(D::Minus2)?, 2 * x.dim(D::Minus1)?)),
    ("upsample_bilinear2d", |x| x.upsample_bilinear2d(7, 7, false)),
    ("upsample_bilinear2d to its own size", |x| x.upsample_bilinear2d(x.dim(D::Minus2)?, x.dim(D::Minus1)?, false)),
    ("exp, affine and sub", |x| x.exp()? - x.affine(2.0, 1.0)?),
    ("where_cond", |x| x.gt(0.0)?.where_cond(x, &x.sqr()?)),
    ("to_dtype", |x| x.to_dtype(DType::F16)?.to_dtype(x.dtype())),
    ("copy", Tensor::copy),
    ("flatten", |x| x.flatten_from(1)),
    ("sum", |x| x.sum(1)?.sum_keepdim(D::Minus1)),
    ("max", |x| x.max(1)?.min(D::Minus1)),
    ("argmax", |x| x.argmax(D::Minus1)),
    ("cumsum", |x| x.cumsum(1)),
    ("sort_last_dim", |x| Ok(x.sort_last_dim(true)?.0)),
    ("cat", |x| Tensor::cat(&[&Tensor::cat(&[x, x], 0)?, &x.repeat([&[2][..], &vec![1; x.rank() - 1]].concat())?], 1)),
    ("pad", |x| x.pad_with_zeros(1, 1, 2)?.pad_with_same(D::Minus1, 1, 1)),
    ("gather", |x| x.gather(&Tensor::zeros(x.shape(), DType::U32, x.device())?, 1)),
    ("index_select", |x| x.index_select(&ids(x)?, 1)),
    ("index_add", |x| x.index_add(&ids(x)?, &x.index_select(&ids(x)?, 1)?, 1)),
    ("flip", |x| x.flip(&[1])),
    ("softmax", |x| ops::softmax(x, 1)),
    ("softmax_last_dim", |x| ops::softmax_last_dim(&x.detach())),
    ("sigmoid", ops::sigmoid),
    ("rms_norm", |x| ops::rms_norm(&x.detach(), &like(x, &[x.dim(D::Minus1)?]), 1e-5)),
    ("GroupNorm", |x| candle_nn::GroupNorm::new(like(x, &[x.dim(1)?]), like(x, &[x.dim(1)?]), x.dim(1)?, 1, 1e-2)?.forward(x)),
];

/// The pairs that `docs/candle.md` lists: these ops misread every tensor that isn't contiguous.
fn is_known_fault(ours: &str, candles: &str) -> bool {
    let keeps_the_callers_layout = ["attention over heads", "rotary", "an LSTM, batch first", "narrow"].contains(&ours);
    candles == "upsample_bilinear2d to its own size" || (candles == "conv1d's kernel" && keeps_the_callers_layout)
}

/// The output, and the gradient of `x` if candle can give one.
fn results(x: &Tensor, y: &Tensor) -> Vec<Vec<f64>> {
    let gradient = y.mul(&like(y, y.dims())).and_then(|loss| loss.backward()).ok();
    [Some(y), gradient.as_ref().and_then(|gradients| gradients.get(x))].into_iter().flatten().map(values).collect()
}

#[test]
fn no_op_of_candles_misreads_what_we_return() -> Result<()> {
    let mut compared = 0;
    let mut known_faults = std::collections::BTreeSet::new();
    for &(ours, shapes, make) in OURS {
        for (&shape, &(candles, op)) in shapes.iter().flat_map(|shape| CANDLES.iter().map(move |op| (shape, op))) {
            let x = Var::from_tensor(&random(shape, 0))?;
            let returned = make(&x)?;
            let Ok(actual) = op(&returned) else { continue };
            let expected = results(&x, &op(&returned.force_contiguous()?)?);
            let mut pairs = results(&x, &actual).into_iter().zip(expected);
            match pairs.try_for_each(|(actual, expected)| check_close(&actual, &expected, 1e-4, 1e-4)) {
                Err(_) if is_known_fault(ours, candles) => drop(known_faults.insert(candles)),
                outcome => outcome.with_context(|| format!("{ours} of {shape:?}, then {candles}"))?,
            }
            compared += 1;
        }
    }
    assert!(compared > 800, "only {compared} pairs ran");
    assert_eq!(known_faults.len(), 2, "candle has mended a fault");
    Ok(())
}

#[test]
fn a_linear_layer_of_candles_reads_the_output_of_a_convolution() -> Result<()> {
    let x = Tensor::arange(1f32, 9.0, CPU)?.reshape((2, 2, 2))?;
    let same = conv1d(&x, &Tensor::eye(2, DType::F32, CPU)?.unsqueeze(2)?, None, Default::default())?;
    let linear = candle_nn::Linear::new(Tensor::new(&[[1f32, 2.0]], CPU)?, None);
    assert_eq!(values(&linear.forward(&same)?), [5.0, 11.0, 17.0, 23.0]);
    Ok(())
}
