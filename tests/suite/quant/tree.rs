//! Quantised layers in the tree.

use anyhow::Result;
use candle_core::{DType, Module};
use candle_layers::quant::{self, QuantizeOptions};
use candle_layers::*;

use super::{Model, ids, names};
use crate::common::*;
use crate::{CPU, snapshot};

#[test]
fn a_model_keeps_its_ties_and_its_count_and_has_the_names_of_mlx() -> Result<()> {
    let model = Model::quantized(0)?;
    let expected = "embed.weight embed.scales embed.biases up.weight up.scales up.biases up.bias down.weight down.bias \
                    norm.weight";
    assert_eq!(names(&model).join(" "), expected);
    assert_eq!(model.parameter_count(), Model::new(0)?.parameter_count());
    assert_eq!(model.trainable_variables().len(), 4);
    assert_eq!(
        model.up.summary(),
        "Linear(in_features=64, out_features=24, bias=true, quantized=4 bits in groups of 64)  # 1560 parameters, 1536 frozen"
    );
    assert_eq!(names(&model.dequantized()?), names(&Model::new(0)?));
    Ok(())
}

#[test]
fn layers_can_have_settings_of_their_own() -> Result<()> {
    let mut model = Model::new(0)?;
    quant::quantize(&mut model.up, &QuantizeOptions::default().bits(8).group_size(32))?;
    quant::quantize(&mut model, &QuantizeOptions::default())?;
    let formats = Vec::from_iter(quant::formats(&model).iter().map(|(path, format)| format!("{path}: {format}")));
    assert_eq!(
        formats,
        ["embed: 4 bits in groups of 64", "lm_head: 4 bits in groups of 64", "up: 8 bits in groups of 32"]
    );
    Ok(())
}

#[test]
fn a_cast_or_a_copy_leaves_the_stored_tensors_as_they_are() -> Result<()> {
    let model = Model::quantized(0)?;
    let mut copy = model.deep_clone()?;
    copy.to_dtype(DType::BF16)?;
    assert_eq!(copy.states(&ids())?.dtype(), DType::BF16);
    assert_eq!(snapshot(&copy.embed), snapshot(&model.embed));
    assert_eq!(names(&copy), names(&model));
    assert_eq!(model.inference_copy()?.logits()?, model.logits()?);
    Ok(())
}

#[test]
fn a_quantised_weight_is_neither_trained_nor_drawn_until_it_is_dequantised() -> Result<()> {
    let mut model = Model::quantized(0)?;
    assert_refused(model.unfreeze(""), &["embed.weight", "quantised", "dequantize"]);
    assert_refused(model.unfreeze("up.scales"), &["up.scales", "quantised"]);
    assert_refused(model.reset(&mut Generator::new(0)), &["embed.weight", "quantised", "dequantize"]);
    assert_eq!(snapshot(&model), snapshot(&Model::quantized(0)?));
    quant::dequantize(&mut model)?;
    model.unfreeze("")?;
    assert_eq!(model.trainable_variables().len(), 6);
    Ok(())
}

#[test]
fn quantising_one_of_two_tied_layers_is_found() -> Result<()> {
    let mut model = Model::new(0)?;
    quant::quantize(&mut model.embed, &QuantizeOptions::default())?;
    assert_refused(model.deep_clone(), &["embed.weight", "lm_head.weight", "tied"]);
    Ok(())
}

#[test]
fn a_weight_that_anything_else_holds_or_changes_stays_a_float() -> Result<()> {
    #[derive(Clone)]
    struct Shared {
        model: Model,
        table: candle_core::Tensor,
        renormed: Embedding,
    }
    impl_layer!(Shared { model, table, renormed });

    let model = Model::new(0)?;
    let renormed = EmbeddingOptions::new(2, 64).max_norm(1.0).build(DType::F32, CPU, &mut Generator::new(0))?;
    let mut shared = Shared { table: model.embed.weight().clone(), model, renormed };
    quant::quantize(&mut shared, &QuantizeOptions::default())?;
    assert_eq!(Vec::from_iter(quant::formats(&shared).into_keys()), ["model.up"]);
    Ok(())
}

#[test]
fn the_crates_own_blocks_run_quantised() -> Result<()> {
    let options = TransformerEncoderLayerOptions::new(64, 2).dim_feedforward(64).dropout(0.0);
    let mut block = options.build(DType::F32, CPU, &mut Generator::new(0))?;
    quant::quantize(&mut block, &QuantizeOptions::default())?;
    assert_eq!(quant::formats(&block).len(), 3);
    let x = place(&random((3, 2, 64), 0), CPU, DType::F32);
    let y = block.forward(&x)?;
    quant::dequantize(&mut block)?;
    check_close(&values(&y), &values(&block.forward(&x)?), 0.0, 1e-5)
}

#[test]
fn a_trainable_says_that_it_needs_floats() -> Result<()> {
    let mut model =
        Trainable::new(DType::F32, CPU, &mut Generator::new(0), |builder| nn::linear(64, 2, builder.pp("a")))?;
    quant::quantize(&mut model, &QuantizeOptions::default())?;
    assert_refused(model.instance(), &["a is quantised", "Trainable"]);
    quant::dequantize(&mut model)?;
    assert_eq!(model.instance()?.forward(&place(&random((1, 64), 0), CPU, DType::F32))?.dims(), [1, 2]);
    Ok(())
}
