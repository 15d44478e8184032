//! Ops that cut the graph.

use anyhow::{Context, Result};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Module, Tensor, Var};
use candle_layers::functional::{self as f, rotary_embedding, scaled_dot_product_attention};
use candle_layers::*;
use candle_nn::attention::{AttnMask, flash_attn};
use candle_nn::kv_cache::{ConcatKvCache, InterleavedKvCache, KvCache, RotatingKvCache, ScatteredCacheBuilder};
use candle_nn::{ops, rotary_emb};

use super::Function;
use crate::CPU;
use crate::common::*;

/// A batch, heads, positions and one block of a quantised row.
const SHAPE: [usize; 4] = [1, 2, 3, 32];

fn angles() -> Tensor {
    random((3, 16), 1)
}

fn weight() -> Tensor {
    random(32, 1)
}

fn quantised() -> QTensor {
    QTensor::quantize(&(random((2, 32), 1) * 0.125).unwrap(), GgmlDType::Q8_0).unwrap()
}

fn ids() -> Tensor {
    Tensor::zeros(&SHAPE, DType::U32, CPU).unwrap()
}

/// Gives `op` the positions before the heads.
fn by_position(x: &Tensor, op: Function) -> candle_core::Result<Tensor> {
    op(&x.transpose(1, 2)?.contiguous()?)
}

fn written(x: &Tensor, write: fn(&Tensor, &Tensor) -> candle_core::Result<()>) -> candle_core::Result<Tensor> {
    let target = x.zeros_like()?;
    write(&target, x).map(|()| target)
}

fn scattered_cache(x: &Tensor) -> candle_core::Result<Tensor> {
    let mut builder = ScatteredCacheBuilder::new(1, 4, DType::F32, CPU)?;
    builder.make_cache(2, 32)?.append(x, x, &builder.indices_and_mask(3, &[true])?)?.0.narrow(2, 0, 3)
}

/// A name, candle's op and the remedy.
#[rustfmt::skip]
const ROWS: &[(&str, Function, Function)] = &[
    ("LayerNorm",
        |x| candle_nn::LayerNorm::new(weight(), weight(), 1e-5).forward(x),
        |x| LayerNorm::from(candle_nn::LayerNorm::new(weight(), weight(), 1e-5)).forward(x)),
    ("layer_norm",
        |x| ops::layer_norm(x, &weight(), &weight(), 1e-5),
        |x| LayerNorm::from(candle_nn::LayerNorm::new(weight(), weight(), 1e-5)).forward(x)),
    ("RmsNorm",
        |x| candle_nn::RmsNorm::new(weight(), 1e-5).forward(x),
        |x| RMSNorm::from(candle_nn::RmsNorm::new(weight(), 1e-5)).forward(x)),
    ("rms_norm",
        |x| ops::rms_norm(x, &weight(), 1e-5),
        |x| RMSNorm::from(candle_nn::RmsNorm::new(weight(), 1e-5)).forward(x)),
    ("softmax_last_dim", ops::softmax_last_dim, |x| softmax(x, SoftmaxOptions::default().dim(-1))),
    ("rope",
        |x| rotary_emb::rope(x, &angles(), &angles()),
        |x| rotary_embedding(x, &angles(), &angles(), Default::default())),
    ("rope_i",
        |x| rotary_emb::rope_i(x, &angles(), &angles()),
        |x| rotary_embedding(x, &angles(), &angles(), RotaryEmbeddingFuncOptions::default().interleaved(true))),
    ("rope_thd",
        |x| by_position(x, |x| rotary_emb::rope_thd(x, &angles(), &angles()))?.transpose(1, 2),
        |x| rotary_embedding(x, &angles(), &angles(), Default::default())),
    ("flash_attn",
        |x| by_position(x, |x| flash_attn::<f32>(x, x, x, 32f32.sqrt().recip(), AttnMask::None, None, None)),
        |x| scaled_dot_product_attention(x, x, x, None, Default::default())),
    ("KvCache", |x| Ok(KvCache::new(2, 4).append(x, x)?.0), |x| f::cat(&[x], 2)),
    ("RotatingKvCache", |x| Ok(RotatingKvCache::new(2, 4).append(x, x)?.0), |x| f::cat(&[x], 2)),
    ("ConcatKvCache", |x| Ok(ConcatKvCache::new(2).append(x, x)?.0), |x| f::cat(&[x], 2)),
    ("ScatteredKvCache", scattered_cache, |x| f::cat(&[x], 2)),
    ("InterleavedKvCache", |x| InterleavedKvCache::new(32).append(x, x)?.transpose(0, 1), |x| f::cat(&[x, x], 3)),
    ("slice_set", |x| written(x, |target, x| target.slice_set(x, 2, 0)), |x| f::cat(&[x], 2)),
    ("scatter_set",
        |x| written(x, |target, x| target.scatter_set(&ids(), x, 2)),
        |x| f::scatter(&x.zeros_like()?, &ids(), x, 2)),
    ("scatter_add_set",
        |x| written(x, |target, x| target.scatter_add_set(&ids(), x, 2)),
        |x| f::scatter_add(&x.zeros_like()?, &ids(), x, 2)),
    ("QMatMul",
        |x| QMatMul::from_qtensor(quantised())?.forward(x),
        |x| f::linear(x, &quantised().dequantize(CPU)?, None)),
];

#[test]
fn no_gradient_passes_but_through_the_remedy() -> Result<()> {
    let x = Var::from_tensor(&random(&SHAPE, 0))?;
    for &(name, theirs, remedy) in ROWS {
        let (theirs, ours) = (theirs(&x).context(name)?, remedy(&x).context(name)?);
        // That one quantises its input too.
        let tolerance = if name == "QMatMul" { 0.02 } else { 1e-5 };
        check_close(&values(&ours), &values(&theirs), 0.0, tolerance).context(name)?;
        assert!(theirs.backward()?.get(&x).is_none(), "{name}");
        assert!(ours.backward()?.get(&x).is_some(), "{name}");
    }
    Ok(())
}
