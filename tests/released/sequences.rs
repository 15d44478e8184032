//! Embeddings, attention, the transformer layers, `LSTM` and `GRU`, with their functions.

use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_layers::{
    AttentionMasks, AttentionOptions, CausalAlignment, Embedding, EmbeddingFuncOptions, EmbeddingOptions, GRUOptions,
    Generator, LSTMOptions, LSTMState, Layer, MultiheadAttention, MultiheadAttentionOptions, RotaryEmbedding,
    RotaryEmbeddingFuncOptions, RotaryEmbeddingOptions, TransformerDecoderLayer, TransformerDecoderLayerOptions,
    TransformerEncoderLayerOptions, embedding, functional, scaled_dot_product_attention,
};
use candle_nn::VarBuilder;

use crate::check::{CPU, close, copyable, matrix, names, shareable, values};
use crate::making::{holding, is_layer, layer};

fn zeros() -> VarBuilder<'static> {
    VarBuilder::zeros(DType::F64, CPU)
}

pub fn run() -> Result<()> {
    embeddings()?;
    rotary()?;
    attention()?;
    multihead()?;
    transformers()?;
    lstm()?;
    gru()
}

fn embeddings() -> Result<()> {
    let (weight, ids) = (matrix([[1.0, 2.0], [3.0, 4.0]]), Tensor::new(&[1u32, 0], CPU)?);
    close(&functional::embedding(&ids, &weight, EmbeddingFuncOptions::default())?, &[3.0, 4.0, 1.0, 2.0]);
    let tables = [
        Embedding::new(weight.clone(), 2),
        Embedding::from_weight(weight.clone(), EmbeddingFuncOptions::default())?,
        Embedding::from(candle_nn::Embedding::new(weight.clone(), 2)),
        EmbeddingOptions::new(2, 2).build_from(holding([("weight", weight.clone())]))?,
        embedding(2, 2, holding([("weight", weight)]))?,
    ];
    for table in tables {
        close(&Module::forward(&table, &ids)?, &[3.0, 4.0, 1.0, 2.0]);
        close(table.embeddings(), &[1.0, 2.0, 3.0, 4.0]);
        assert_eq!(table.hidden_size(), 2);
    }
    close(layer!(Embedding, EmbeddingOptions::new(1, 2).padding_idx(0)).weight(), &[0.0, 0.0]);
    Ok(())
}

/// The first pair turns by one radian for each position.
fn rotary() -> Result<()> {
    let (x, options) = (matrix([[1.0, 0.0], [1.0, 0.0]]), RotaryEmbeddingOptions::new(2));
    let mut module = RotaryEmbedding::new(options.interleaved(true))?;
    module.set_options(options)?;
    assert_eq!(layer!(RotaryEmbedding, options), module);
    close(&Module::forward(&module, &x)?, &[1.0, 0.0, 1f64.cos(), 1f64.sin()]);
    close(&module.forward_at(&x, 1)?, &[1f64.cos(), 1f64.sin(), 2f64.cos(), 2f64.sin()]);

    let (cos, sin) = (matrix([[0.0], [-1.0]]), matrix([[1.0], [0.0]]));
    let turned = functional::rotary_embedding(&x, &cos, &sin, RotaryEmbeddingFuncOptions::default())?;
    close(&turned, &[0.0, 1.0, -1.0, 0.0]);
    Ok(())
}

/// The query gives the keys the weights 1/4 and 3/4.
fn attention() -> Result<()> {
    let (query, key, value) = (matrix([[3f64.ln()]]), matrix([[0.0], [1.0]]), matrix([[2.0], [4.0]]));
    let (plain, causal) = (AttentionOptions::default(), AttentionOptions::default().is_causal(true));
    let attend = |options: AttentionOptions| scaled_dot_product_attention(&query, &key, &value, None, options);
    close(&attend(plain)?, &[3.5]);
    close(&attend(causal)?, &[2.0]);
    close(&attend(causal.alignment(CausalAlignment::BottomRight))?, &[3.5]);

    let second_attends = Tensor::new(&[[0u8, 1]], CPU)?;
    close(&functional::scaled_dot_product_attention(&query, &key, &value, Some(&second_attends), plain)?, &[4.0]);
    Ok(())
}

/// Queries and keys project to zero, so an output is twice the mean of the inputs that it sees.
fn multihead() -> Result<()> {
    let (x, options) = (matrix([[2.0], [4.0]]), MultiheadAttentionOptions::new(1, 1));
    let built: MultiheadAttention = options.build(DType::F64, CPU, &mut Generator::new(0))?;
    is_layer(&built, "MultiheadAttention");
    assert_eq!(built.options(), &options);
    close(built.in_proj_bias().unwrap(), &[0.0; 3]);

    let tensors = [("in_proj_weight", matrix([[0.0], [0.0], [1.0]])), ("out_proj.weight", matrix([[2.0]]))];
    let attention = options.bias(false).build_from(holding(tensors))?;
    close(attention.in_proj_weight().unwrap(), &[0.0, 0.0, 1.0]);
    close(attention.out_proj().weight(), &[2.0]);

    let (hides_first, hides_later) = (Tensor::new(&[1u8, 0], CPU)?, Tensor::new(&[[0u8, 1], [0, 0]], CPU)?);
    let open = AttentionMasks::default();
    let AttentionMasks { attn_mask, key_padding_mask, is_causal, .. } = open;
    assert!(attn_mask.is_none() && key_padding_mask.is_none() && !is_causal);
    copyable(&open);
    close(&attention.forward(&x, &x, &x, open.attn_mask(&hides_later))?, &[4.0, 6.0]);
    close(&attention.forward(&x, &x, &x, open.key_padding_mask(Some(&hides_first)))?, &[8.0, 8.0]);
    close(&attention.forward_t(&x, &x, &x, open.is_causal(true), false)?, &[4.0, 6.0]);

    let (output, averaged) = attention.forward_with_weights(&x, &x, &x, open, true)?;
    close(&output, &[6.0, 6.0]);
    close(&averaged, &[0.5; 4]);
    assert_eq!(attention.forward_with_weights_t(&x, &x, &x, open, false, true)?.1.dims(), [1, 2, 2]);
    Ok(())
}

/// An attention has 24 parameters here, the feed-forward network 17, and a norm 4. With all of them zero, and the norms
/// first, only the residual path is left.
fn transformers() -> Result<()> {
    let (x, memory) = (matrix([[1.0, 2.0], [3.0, 5.0]]), matrix([[7.0, 9.0]]));
    let (same, open, causal) = (values(&x), AttentionMasks::default(), AttentionMasks::default().is_causal(true));

    let options = TransformerEncoderLayerOptions::new(2, 1).dim_feedforward(3).norm_first(true);
    let encoder = options.build_from(zeros())?;
    assert_eq!(layer!(TransformerEncoderLayer, options).parameter_count(), 24 + 17 + 2 * 4);
    close(&encoder.forward(&x)?, &same);
    close(&ModuleT::forward_t(&encoder, &x, false)?, &same);
    close(&encoder.forward_masked(&x, causal)?, &same);
    close(&encoder.forward_masked_t(&x, causal, false)?, &same);

    let options = TransformerDecoderLayerOptions::new(2, 1).dim_feedforward(3).norm_first(true);
    let built: TransformerDecoderLayer = options.build(DType::F64, CPU, &mut Generator::new(0))?;
    is_layer(&built, "TransformerDecoderLayer");
    assert_eq!((built.options(), built.parameter_count()), (&options, 2 * 24 + 17 + 3 * 4));
    let decoder = options.build_from(zeros())?;
    close(&decoder.forward(&x, &memory, causal, open)?, &same);
    close(&decoder.forward_t(&x, &memory, causal, open, false)?, &same);
    Ok(())
}

/// With parameters of zero every gate is half open, and nothing new enters the cell.
fn lstm() -> Result<()> {
    let (x, options) = (matrix([[9.0]]), LSTMOptions::new(1, 1));
    let parameters = names(layer!(LSTM, options).named_parameters());
    assert_eq!(parameters, ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]);

    let module = options.build_from(zeros())?;
    close(&module.forward(&x)?, &[0.0]);
    close(&ModuleT::forward_t(&module, &x, false)?, &[0.0]);

    let state = LSTMState { h: matrix([[3.0]]), c: matrix([[2.0]]) }.detach();
    shareable(&state);
    let results = [
        module.forward_with_state(&x, Some(&state))?,
        module.forward_with_state_t(&x, Some(&state), false)?,
        functional::lstm(&x, Some(&state), &module.parameters(), options)?,
    ];
    for (output, last) in results {
        close(&output, &[0.5 * 1f64.tanh()]);
        close(&last.h, &[0.5 * 1f64.tanh()]);
        close(&last.c, &[1.0]);
    }
    Ok(())
}

/// With parameters of zero, each step halves the state.
fn gru() -> Result<()> {
    let (x, state, options) = (matrix([[9.0], [9.0]]), matrix([[8.0]]), GRUOptions::new(1, 1));
    assert_eq!(layer!(GRU, options).parameter_count(), 3 * 4);

    let module = options.build_from(zeros())?;
    close(&module.forward(&x)?, &[0.0, 0.0]);
    close(&ModuleT::forward_t(&module, &x, false)?, &[0.0, 0.0]);
    let results = [
        module.forward_with_state(&x, Some(&state))?,
        module.forward_with_state_t(&x, Some(&state), false)?,
        functional::gru(&x, Some(&state), &module.parameters(), options)?,
    ];
    for (output, last) in results {
        close(&output, &[4.0, 2.0]);
        close(&last, &[2.0]);
    }
    Ok(())
}
