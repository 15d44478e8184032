//! The constructors, methods and functions of the layers. Where they exist for 1, 2 and 3 axes, one stands for all.

use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};

use crate::{CPU, close, line, matrix, vector};

/// Gives each tensor its initial value.
fn fresh() -> VarBuilder<'static> {
    VarBuilder::from_varmap(&VarMap::new(), DType::F64, CPU)
}

fn zeros() -> VarBuilder<'static> {
    VarBuilder::zeros(DType::F64, CPU)
}

pub fn run() -> Result<()> {
    linear_and_norms()?;
    channel_norms()?;
    convolutions()?;
    pools_and_shapes()?;
    embeddings()?;
    attention()?;
    recurrent()
}

/// (1, 7) has the mean 4, the variance 9 and the mean square 25.
fn linear_and_norms() -> Result<()> {
    let (x, weight, bias) = (matrix([[1.0, 7.0]]), vector(&[5.0, 10.0]), vector(&[1.0, 2.0]));
    close(&line().forward_t(&x, false)?, &[20.0]);
    close(line().bias().unwrap(), &[5.0]);
    assert_eq!(Linear::from(candle_nn::linear(2, 1, zeros())?).options(), LinearOptions::new(2, 1));

    let norm = LayerNorm::from(candle_nn::layer_norm(2, 16.0, fresh())?);
    assert_eq!((norm.eps(), norm.remove_mean(), norm.bias().unwrap().dims()), (16.0, true, norm.weight().dims()));
    close(&LayerNormOptions::new(vec![2]).eps(norm.options().eps).build(DType::F64, CPU)?.forward(&x)?, &[-0.6, 0.6]);
    close(&LayerNorm::new(weight.clone(), bias, 16.0).forward(&x)?, &[-2.0, 8.0]);
    close(&LayerNorm::new_no_bias(weight.clone(), 16.0).forward(&x)?, &[-3.0, 6.0]);
    close(&layer_norm(2, 16.0, fresh())?.forward(&x)?, &[-0.6, 0.6]);
    close(&layer_norm_no_bias(2, 16.0, fresh())?.forward(&x)?, &[-0.6, 0.6]);

    let norm = RmsNorm::from(candle_nn::rms_norm(2, 75.0, fresh())?);
    assert_eq!((norm.eps(), norm.options(), norm.weight().rank()), (75.0, &RMSNormOptions::new(vec![2]).eps(75.0), 1));
    close(&norm.options().build(DType::F64, CPU)?.forward(&x)?, &[0.1, 0.7]);
    close(&RMSNorm::new(weight, 75.0).forward(&x)?, &[0.5, 7.0]);
    close(&rms_norm(2, 75.0, fresh())?.forward(&x)?, &[0.1, 0.7]);
    Ok(())
}

/// (1, 7) has the mean 4 and the variance 9, or 18 without bias. The running ones start as 0 and 1.
fn channel_norms() -> Result<()> {
    let x = Tensor::new(&[[[1f64, 7.0]]], CPU)?;
    let norm: BatchNormNd<1> = BatchNorm1dOptions::new(1).eps(16.0).momentum(0.5).build_from(fresh())?;
    close(&norm.forward(&x)?, &[-0.6, 0.6]);
    let tensors = [norm.weight(), norm.bias(), norm.running_mean(), norm.running_var()].map(Option::unwrap);
    close(&Tensor::cat(&tensors, 0)?, &[1.0, 0.0, 2.0, 9.5]);
    close(norm.num_batches_tracked().unwrap(), &[1.0]);
    close(&InstanceNorm1dOptions::new(1).eps(norm.options().eps).build_from(fresh())?.forward(&x)?, &[-0.6, 0.6]);
    close(&batch_norm(1, 16.0, fresh())?.forward(&x)?, &[-0.6, 0.6]);
    close(BatchNorm::new(1, 16.0, fresh())?.inner().running_var(), &[1.0]);

    let norm = group_norm(1, 1, 16.0, fresh())?;
    close(&GroupNormOptions::new(1, 1).eps(16.0).build_from(fresh())?.forward(&x)?, &[-0.6, 0.6]);
    close(&norm.options().build(DType::F64, CPU, &mut Generator::new(0))?.forward(&x)?, &[-0.6, 0.6]);

    let (weight, bias, options) = (norm.weight(), norm.bias(), NormFuncOptions::default().eps(16.0).momentum(0.5));
    close(&functional::batch_norm(&x, Some((&vector(&[2.0]), &vector(&[9.0]))), weight, bias, options)?, &[-0.2, 1.0]);
    close(&functional::instance_norm(&x, None, weight, bias, options.training(true))?, &[-0.6, 0.6]);
    close(&functional::group_norm(&x, 1, weight, bias, 16.0)?, &[-0.6, 0.6]);
    Ok(())
}

fn convolutions() -> Result<()> {
    let (x, weight) = (Tensor::new(&[[[1f64, 2.0]]], CPU)?, Tensor::new(&[[[1f64, 10.0]]], CPU)?);
    let options = Conv1dFuncOptions::default().stride(1).padding(Padding::Valid).dilation([1]).groups(1);
    let conv: ConvNd<1> = Conv1d::new(weight.clone(), Some(vector(&[0.5])), options);
    close(&functional::conv1d(&x, conv.weight(), conv.bias(), options)?, &[21.5]);
    close(&Conv1dOptions::new(1, 1, 2).padding(1).build_from(zeros())?.forward(&x)?, &[0.0; 3]);
    assert_eq!(conv.options().clone().padding([1]).padding, Padding::Explicit(PerAxis([1])));

    let options = ConvTranspose1dFuncOptions::default().stride(1).padding(0).output_padding(0).dilation(1).groups(1);
    let conv: ConvTransposeNd<1> = ConvTranspose1d::new(weight, None, options);
    close(&functional::conv_transpose1d(&x, conv.weight(), conv.bias(), options)?, &[1.0, 12.0, 20.0]);
    close(&ConvTranspose1dOptions::new(1, 1, 2).build_from(zeros())?.forward(&x)?, &[0.0; 3]);

    let (plain, transposed) = (candle_nn::Conv1dConfig::default(), candle_nn::ConvTranspose1dConfig::default());
    assert_eq!(Conv1dFuncOptions::from(plain), Conv1dFuncOptions::default());
    assert_eq!(conv1d(2, 3, 4, plain, zeros())?.parameter_count(), 27);
    assert_eq!(conv1d_no_bias(2, 3, 4, plain, zeros())?.parameter_count(), 24);
    assert_eq!(conv_transpose1d(2, 3, 4, transposed, zeros())?.parameter_count(), 27);
    assert_eq!(conv_transpose1d_no_bias(2, 3, 4, transposed, zeros())?.parameter_count(), 24);
    assert_eq!(Conv1d::from(candle_nn::conv1d(2, 3, 4, plain, zeros())?).parameter_count(), 27);
    assert_eq!(candle_nn::conv1d(2, 3, 4, plain, zeros())?.parameter_count(), 27);
    Ok(())
}

fn pools_and_shapes() -> Result<()> {
    let x = Tensor::new(&[[[1f64, 3.0]]], CPU)?;
    close(&MaxPool1d::new(MaxPool1dOptions::new(2))?.forward(&x)?, &[3.0]);
    close(&functional::avg_pool1d(&x, AvgPool1dOptions::new(2))?, &[2.0]);
    close(&functional::adaptive_avg_pool2d(&x, AdaptiveAvgPool2dOptions::new([None, Some(1usize)]))?, &[2.0]);
    close(&functional::interpolate(&x, UpsampleOptions::default().scale_factor(2.0))?, &[1.0, 1.0, 3.0, 3.0]);
    assert_eq!(UpsampleOptions::default().size(4).size, Some(OneOrEach::One(4)));
    assert_eq!(UpsampleOptions::default().size([2, 3]).size, Some(OneOrEach::Each(vec![2, 3])));
    assert_eq!(functional::flatten(&x, FlattenOptions::default())?.dims(), [1, 2]);
    assert_eq!(functional::unflatten(&x, UnflattenOptions::new(-1, [2, -1]))?.dims(), [1, 1, 2, 1]);
    close(&functional::narrow(&functional::cat(&[functional::mul(&x, &x)?, x], 2)?, 2, 1, 2)?, &[9.0, 1.0]);
    Ok(())
}

fn embeddings() -> Result<()> {
    let (weight, ids) = (matrix([[1.0, 2.0], [3.0, 4.0]]), Tensor::new(&[1u32], CPU)?);
    let options = EmbeddingFuncOptions::default().padding_idx(0).max_norm(9.0).norm_type(1.0);
    close(&functional::embedding(&ids, &weight, options.scale_grad_by_freq(true).sparse(true))?, &[3.0, 4.0]);
    close(&Embedding::from_weight(weight.clone(), options)?.forward(&ids)?, &[3.0, 4.0]);
    close(Embedding::new(weight, 2).embeddings(), &[1.0, 2.0, 3.0, 4.0]);
    assert_eq!(embedding(3, 2, zeros())?.options().build_from(zeros())?.hidden_size(), 2);
    assert_eq!(Embedding::from(candle_nn::embedding(3, 2, zeros())?).hidden_size(), 2);
    assert_eq!(candle_nn::embedding(3, 2, zeros())?.parameter_count(), 6);

    let (x, cos, sin) = (matrix([[1.0, 0.0]]), matrix([[1.0], [0.0]]), matrix([[0.0], [1.0]]));
    let options = RotaryEmbeddingFuncOptions::default().interleaved(true).offset(1);
    close(&functional::rotary_embedding(&x, &cos, &sin, options)?, &[0.0, 1.0]);
    close(&RotaryEmbedding::new(RotaryEmbeddingOptions::new(2))?.forward_at(&x, 1)?, &[1f64.cos(), 1f64.sin()]);
    Ok(())
}

/// With parameters of zero, all keys weigh the same, and a layer whose norms come first changes nothing.
fn attention() -> Result<()> {
    let (x, mask, open) = (matrix([[2.0], [4.0]]), Tensor::new(&[[0u8, 1], [0, 1]], CPU)?, AttentionMasks::default());
    let options = AttentionOptions::default().scale(1.0).enable_gqa(false).dropout_p(0.0).seed(7);
    let options = options.sliding_window(2).alignment(CausalAlignment::BottomRight);
    close(&functional::scaled_dot_product_attention(&x, &x, &x, Some(&mask), options)?, &[4.0, 4.0]);

    let options = MultiheadAttentionOptions::new(1, 1).dropout(0.0).bias(true).batch_first(true).kdim(1).vdim(1);
    let layer = options.add_bias_kv(false).add_zero_attn(false).build_from(zeros())?;
    assert_eq!(layer.options().build(DType::F64, CPU, &mut Generator::new(0))?.out_proj().parameter_count(), 2);
    assert_eq!((layer.in_proj_weight().unwrap().rank(), layer.in_proj_bias().unwrap().rank()), (2, 1));
    close(&layer.forward(&x, &x, &x, open)?, &[0.0; 2]);
    close(&layer.forward_t(&x, &x, &x, open, false)?, &[0.0; 2]);
    close(&layer.forward_with_weights(&x, &x, &x, open, true)?.1, &[0.5; 4]);
    close(&layer.forward_with_weights_t(&x, &x, &x, open.attn_mask(&mask), true, false)?.1, &[1.0, 0.0, 1.0, 0.0]);
    assert!(open.attn_mask.is_none() && open.key_padding_mask.is_none() && !open.is_causal);

    let encoder = TransformerEncoderLayerOptions::new(1, 1).norm_first(true).build_from(zeros())?;
    close(&encoder.forward_masked_t(&encoder.forward(&x)?, open, false)?, &[2.0, 4.0]);
    let options = TransformerDecoderLayerOptions::new(1, 1).dim_feedforward(3).dropout(0.0).activation(GELU::default());
    let decoder = options.layer_norm_eps(1.0).batch_first(true).norm_first(true).bias(false).build_from(zeros())?;
    assert_eq!(decoder.options().build(DType::F64, CPU, &mut Generator::new(0))?.parameter_count(), 2 * 4 + 6 + 3);
    close(&decoder.forward(&x, &x, open, open)?, &[2.0, 4.0]);
    close(&decoder.forward_t(&x, &x, open, open, false)?, &[2.0, 4.0]);
    Ok(())
}

/// With parameters of zero, a step halves the state.
fn recurrent() -> Result<()> {
    let (x, state) = (matrix([[9.0]]), LSTMState { h: matrix([[8.0]]), c: matrix([[2.0]]) });
    let (lstm, gru) = (LSTMOptions::new(1, 1).build_from(zeros())?, GRUOptions::new(1, 1).build_from(zeros())?);
    close(&lstm.forward(&gru.forward_t(&x, false)?)?, &[0.0]);
    close(&lstm.forward_with_state_t(&x, Some(&state), false)?.1.c, &[1.0]);
    close(&functional::lstm(&x, Some(&state), &lstm.parameters(), *lstm.options())?.1.c, &[1.0]);
    close(&gru.forward_with_state(&x, Some(&state.h))?.1, &[4.0]);
    close(&functional::gru(&x, Some(&state.h), &gru.parameters(), *gru.options())?.1, &[4.0]);
    Ok(())
}
