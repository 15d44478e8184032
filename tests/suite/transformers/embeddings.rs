//! Learnt and rotary embeddings.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::functional::{embedding, rotary_embedding};
use candle_layers::*;

use super::{random_variable, variable};
use crate::CPU;
use crate::common::*;

#[test]
fn ids_of_every_integer_dtype_choose_rows_and_padding_gets_no_gradient() -> Result<()> {
    let weight = variable(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], (3, 2), DType::F32);
    for dtype in [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64] {
        let ids = Tensor::new(&[0i64, 2, 0], CPU)?.to_dtype(dtype)?;
        for padding_idx in [0, -3] {
            let lookup =
                |x: &[Tensor]| embedding(&ids, &x[0], EmbeddingFuncOptions::default().padding_idx(padding_idx));
            let results = through_autograd(lookup, std::slice::from_ref(&weight), &weight.detach())?;
            assert_eq!(values(&results[0]), [1.0, 2.0, 5.0, 6.0, 1.0, 2.0]);
            assert_eq!(values(&results[1]), [0.0, 0.0, 0.0, 0.0, 3.0, 4.0]);
        }
    }
    Ok(())
}

#[test]
fn the_gradient_is_summed_in_f32() -> Result<()> {
    for (device, dtype) in targets() {
        let layer = EmbeddingOptions::new(2, 1).build(dtype, &device, &mut Generator::new(0))?;
        let y = layer.forward(&Tensor::zeros(4096, DType::U32, &device)?)?;
        assert_eq!(values(autograd::backward(&y)?.get(layer.weight()).unwrap()), [4096.0, 0.0], "{dtype:?}");
    }
    Ok(())
}

#[test]
fn no_ids_and_a_single_id_work() -> Result<()> {
    let layer = Embedding::new(variable(&[1.0, 2.0, 3.0, 4.0], (2, 2), DType::F32), 2);
    assert_eq!(layer.forward(&Tensor::new(1u32, CPU)?)?.to_vec1::<f32>()?, [3.0, 4.0]);
    let nothing = layer.forward(&Tensor::zeros((3, 0), DType::I64, CPU)?)?;
    assert_eq!(nothing.dims(), [3, 0, 2]);
    assert_eq!(values(autograd::backward(&nothing)?.get(layer.weight()).unwrap()), [0.0; 4]);
    Ok(())
}

#[test]
fn a_wrong_id_is_named_and_changes_nothing() -> Result<()> {
    let layer = EmbeddingOptions::new(3, 4).max_norm(0.1).build(DType::F32, CPU, &mut Generator::new(0))?;
    let before = values(layer.weight());
    assert_refused(layer.forward(&Tensor::new(&[0i64, 3], CPU)?), &["id 3 (at position 1)", "3 embeddings"]);
    assert_refused(layer.forward(&Tensor::new(&[-1i32], CPU)?), &["id -1"]);
    assert_refused(layer.forward(&Tensor::new(&[u32::MAX], CPU)?), &["id 4294967295"]);
    assert_refused(layer.forward(&Tensor::new(&[1f32], CPU)?), &["integers", "f32"]);
    assert_refused(layer.forward(&Tensor::new(0u8, CPU)?.broadcast_as(1 << 40)?), &["limit of 268435456"]);
    assert_eq!(values(layer.weight()), before);
    let wide = Embedding::from_weight(Tensor::zeros((1, 1 << 22), DType::F32, CPU)?, EmbeddingFuncOptions::default())?;
    assert_refused(wide.forward(&Tensor::zeros(1 << 22, DType::U8, CPU)?), &["not enough memory"]);

    for padding_idx in [3, -4, i64::MIN] {
        let options = EmbeddingOptions::new(3, 4).padding_idx(padding_idx);
        assert_refused(
            options.build(DType::F32, CPU, &mut Generator::new(0)),
            &["padding_idx", &padding_idx.to_string()],
        );
    }
    Ok(())
}

#[test]
fn a_pair_is_two_halves_or_two_neighbours() -> Result<()> {
    let x = Tensor::new(&[[1f32, 2.0, 3.0, 4.0, 5.0]], CPU)?;
    // In row 1, the first pair turns by a quarter and the second by a half.
    let cos = Tensor::new(&[[1f32, 1.0], [0.0, -1.0]], CPU)?;
    let sin = Tensor::new(&[[0f32, 0.0], [1.0, 0.0]], CPU)?;
    let options = RotaryEmbeddingFuncOptions::default().offset(1);
    assert_eq!(values(&rotary_embedding(&x, &cos, &sin, options)?), [-3.0, -2.0, 1.0, -4.0, 5.0]);
    assert_eq!(values(&rotary_embedding(&x, &cos, &sin, options.interleaved(true))?), [-2.0, 1.0, -3.0, -4.0, 5.0]);

    assert_refused(rotary_embedding(&x, &cos, &sin, options.offset(2)), &["2 positions", "from 2 on"]);
    assert_refused(rotary_embedding(&x.narrow(1, 0, 3)?, &cos, &sin, options), &["2 pairs", "[1, 3]"]);
    assert_refused(rotary_embedding(&x, &random_variable((2, 2), 0), &sin, options), &["cosine is tracked"]);
    assert_refused(RotaryEmbedding::new(RotaryEmbeddingOptions::new(3)), &["dim", "even"]);
    let layer = RotaryEmbedding::new(RotaryEmbeddingOptions::new(4))?;
    assert_refused(layer.forward_at(&x, usize::MAX), &["limit"]);
    assert_refused(layer.forward(&x.narrow(1, 0, 3)?), &["dim (4)", "[1, 3]"]);
    Ok(())
}

#[test]
fn a_token_turns_alike_alone_and_in_its_sequence() -> Result<()> {
    let layer = RotaryEmbedding::new(RotaryEmbeddingOptions::new(512).base(500.0))?;
    let x = random((2, 200, 512), 0);
    let alone: Vec<Tensor> = (0..200).map(|at| layer.forward_at(&x.narrow(1, at, 1)?, at)).collect::<Result<_, _>>()?;
    assert_eq!(values(&Tensor::cat(&alone, 1)?), values(&layer.forward(&x)?));
    Ok(())
}
