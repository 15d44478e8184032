//! A call of each name that computes, on tensors that all come from a `VarBuilder`.

use candle_core::{D, DType, Module, ModuleT, Result, Shape, Tensor};

use super::nn::attention::{self, AttnMask, cpu_flash};
use super::nn::{self, Activation, RNN, VarBuilder, kv_cache, loss, ops, rotary_emb};

pub type Call = (String, Box<dyn Fn(VarBuilder) -> Result<Tensor> + Send + Sync>);

fn call(name: impl ToString, run: impl Fn(VarBuilder) -> Result<Tensor> + Send + Sync + 'static) -> Call {
    (name.to_string(), Box::new(run))
}

fn x(vb: &VarBuilder, shape: impl Into<Shape>) -> Result<Tensor> {
    vb.get(shape, "x")
}

/// `(2, 4, 5, 6)` with the channels last, which our own ops would keep.
fn images(vb: &VarBuilder) -> Result<Tensor> {
    x(vb, (2, 5, 6, 4))?.permute((0, 3, 1, 2))
}

fn integers(vb: &VarBuilder, values: &[u32]) -> Result<Tensor> {
    Tensor::new(values, vb.device())
}

fn joined(parts: &[Tensor]) -> Result<Tensor> {
    Tensor::cat(&parts.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>>>()?, 0)
}

pub fn all() -> Vec<Call> {
    let kinds = [activations(), functions(), layers(), norms(), convolutions(), recurrent(), rotations()];
    kinds.into_iter().chain([attentions(), packed_attentions(), losses(), caches()]).flatten().collect()
}

fn activations() -> Vec<Call> {
    let names = r#"["gelu", "newgelu", "gelu_new", "relu", "relu2", "relu6", "silu", "sigmoid", "hardsigmoid", "swiglu",
        "swish", "mish", "hardswish", {"elu": 0.7}, {"leakyrelu": 0.2}, "gelupytorchtanh", "gelu_pytorch_tanh"]"#;
    let activations: Vec<Activation> = serde_json::from_str(names).unwrap();
    let of = |activation: Activation| {
        call(serde_json::to_string(&activation).unwrap(), move |vb| {
            activation.forward(&(images(&vb)?.contiguous()? * 4.0)?)
        })
    };
    activations.into_iter().chain([Activation::default()]).map(of).collect()
}

fn functions() -> Vec<Call> {
    vec![
        call("softmax", |vb| ops::softmax(&images(&vb)?, 1)),
        call("log_softmax", |vb| ops::log_softmax(&images(&vb)?, D::Minus2)),
        call("softmax_last_dim", |vb| ops::softmax_last_dim(&x(&vb, (3, 5))?)),
        call("silu", |vb| ops::silu(&images(&vb)?)),
        call("swiglu", |vb| ops::swiglu(&images(&vb)?)),
        call("sigmoid", |vb| ops::sigmoid(&images(&vb)?)),
        call("hard_sigmoid", |vb| ops::hard_sigmoid(&images(&vb)?)),
        call("mish", |vb| ops::mish(&images(&vb)?)),
        call("leaky_relu", |vb| ops::leaky_relu(&images(&vb)?, 0.3)),
        call("selu", |vb| ops::selu(&images(&vb)?, 1.5, 0.8)),
        call("dropout", |vb| ops::dropout(&images(&vb)?, 0.0)),
        call("Dropout", |vb| {
            nn::Dropout::new(0.5).forward_t(&nn::Dropout::new(0.5).forward(&images(&vb)?, false)?, false)
        }),
        call("pixel_shuffle", |vb| ops::pixel_shuffle(&x(&vb, (2, 8, 2, 3))?, 2)),
        call("pixel_unshuffle", |vb| ops::pixel_unshuffle(&x(&vb, (2, 2, 4, 6))?, 2)),
        call("replication_pad2d", |vb| ops::replication_pad2d(&images(&vb)?, 1)),
    ]
}

fn layers() -> Vec<Call> {
    vec![
        call("linear", |vb| nn::linear(6, 3, vb.pp("l"))?.forward(&x(&vb, (2, 4, 6))?)),
        call("linear_no_bias", |vb| nn::linear_no_bias(6, 3, vb.pp("l"))?.forward(&x(&vb, (4, 6))?)),
        call("Linear with a bias that broadcasts", |vb| {
            let layer = nn::linear_b(6, 3, false, vb.pp("l"))?;
            assert!(layer.bias().is_none());
            nn::Linear::new(layer.weight().clone(), Some(vb.get((4, 1), "bias")?)).forward(&x(&vb, (4, 6))?)
        }),
        call("embedding", |vb| {
            nn::embedding(4, 3, vb.clone())?.forward(&integers(&vb, &[3, 0, 3, 1])?.reshape((2, 2))?)
        }),
        call("Embedding with padding", |vb| {
            let layer = nn::Embedding::new(x(&vb, (4, 3))?, 3);
            assert_eq!((layer.hidden_size(), layer.embeddings().dims()), (3, &[4, 3][..]));
            layer.forward(&integers(&vb, &[2, u32::MAX, 0])?)?
                + layer.forward(&Tensor::new(&[1, 3, i64::MAX], vb.device())?)?
        }),
        call("prelu", |vb| nn::prelu(Some(4), vb.pp("p"))?.forward(&images(&vb)?)),
        call("prelu of one slope", |vb| nn::prelu(None, vb.pp("p"))?.forward(&images(&vb)?)),
        call("PReLU of each element", |vb| {
            let layer = nn::PReLU::new(vb.get((3, 5), "slopes")?, false);
            assert!(!layer.is_scalar() && layer.weight().rank() == 2);
            layer.forward(&x(&vb, (3, 5))?)
        }),
        call("seq", |vb| {
            let model = nn::seq().add(nn::linear(3, 3, vb.pp("l"))?).add(ops::Identity).add(nn::func(ops::silu));
            model.add_fn(ops::sigmoid).forward(&x(&vb, (2, 3))?)
        }),
    ]
}

fn norms() -> Vec<Call> {
    let mut calls = vec![
        call("layer_norm", |vb| nn::layer_norm(6, 1e-2, vb.pp("n"))?.forward(&images(&vb)?)),
        call("layer_norm_no_bias", |vb| nn::layer_norm_no_bias(6, 1e-2, vb.pp("n"))?.forward(&images(&vb)?)),
        call("layer_norm with its mean", |vb| {
            let config = nn::LayerNormConfig { remove_mean: false, ..Default::default() };
            let layer = nn::layer_norm(6, config, vb.pp("n"))?;
            assert!(!layer.remove_mean() && layer.bias().is_some() && layer.eps() == 1e-5);
            layer.forward(&images(&vb)?)
        }),
        call("LayerNorm with a weight for each row", |vb| {
            nn::LayerNorm::new_no_bias(vb.get((5, 6), "weight")?, 1e-2).forward(&images(&vb)?)
        }),
        call("LayerNorm::new", |vb| {
            nn::LayerNorm::new(vb.get(6, "w")?, vb.get(6, "b")?, 0.1).forward(&x(&vb, (2, 6))?)
        }),
        call("rms_norm", |vb| nn::rms_norm(6, 1e-2, vb.pp("n"))?.forward(&images(&vb)?)),
        call("RmsNorm", |vb| {
            let layer = nn::RmsNorm::new(vb.get(6, "weight")?, 0.1);
            let same = nn::LayerNorm::rms_norm(layer.weight().clone(), layer.eps());
            layer.clone().into_inner().forward(&same.forward(&layer.forward_diff(&x(&vb, (2, 6))?)?)?)
        }),
        call("ops::rms_norm", |vb| ops::rms_norm(&x(&vb, (2, 6))?, &vb.get(6, "w")?, 0.1)),
        call("rms_norm_slow", |vb| ops::rms_norm_slow(&x(&vb, (2, 6))?, &vb.get(1, "w")?, 0.1)),
        call("ops::layer_norm", |vb| ops::layer_norm(&x(&vb, (2, 6))?, &vb.get(6, "w")?, &vb.get(6, "b")?, 0.1)),
        call("layer_norm_slow", |vb| {
            ops::layer_norm_slow(&x(&vb, (2, 6))?, &vb.get(6, "w")?, &vb.get((2, 1), "b")?, 0.1)
        }),
        call("group_norm", |vb| nn::group_norm(2, 4, 1e-2, vb.pp("n"))?.forward(&images(&vb)?)),
        call("GroupNorm", |vb| {
            nn::GroupNorm::new(vb.get((4, 1), "w")?, vb.get(4, "b")?, 4, 1, 0.1)?.forward(&images(&vb)?)
        }),
        call("absorb_bn", |vb| {
            let norm = nn::batch_norm(3, 1e-2, vb.pp("n"))?;
            nn::conv2d(4, 3, 2, Default::default(), vb.pp("c"))?.absorb_bn(&norm)?.forward(&images(&vb)?)
        }),
    ];
    for (train, remove_mean) in [(false, true), (true, true), (true, false)] {
        calls.push(call(format!("batch_norm, train {train}, remove_mean {remove_mean}"), move |vb| {
            let config = nn::BatchNormConfig { remove_mean, ..Default::default() };
            nn::batch_norm(4, config, vb.pp("n"))?.forward_t(&images(&vb)?, train)
        }));
    }
    calls
}

/// The running statistics of each kind of layer after a batch, and its settings.
pub fn running_statistics(batch: &Tensor) -> Result<Tensor> {
    let row = |index| batch.get(index)?.abs();
    let layers = [
        nn::BatchNorm::new(4, row(0)?, row(1)?, row(2)?, row(3)?, 0.1)?,
        nn::BatchNorm::new_no_bias(4, row(0)?, row(1)?, 0.2)?,
        nn::BatchNorm::new_with_momentum(4, row(0)?, row(1)?, row(2)?, row(3)?, 0.1, 0.4)?,
        nn::BatchNorm::new_no_bias_with_momentum(4, row(0)?, row(1)?, 0.1, 0.7)?,
    ];
    let mut parts = Vec::new();
    for layer in layers {
        let settings = [layer.eps() as f32, layer.momentum() as f32, layer.weight_and_bias().is_some().into()];
        parts.extend([layer.forward_train(batch)?, Tensor::new(&settings, batch.device())?]);
        parts.extend([layer.running_mean().clone(), layer.running_var().clone()]);
    }
    joined(&parts)
}

fn convolutions() -> Vec<Call> {
    let line = nn::Conv1dConfig { padding: 2, stride: 2, dilation: 2, groups: 2, cudnn_fwd_algo: None };
    let plane = nn::Conv2dConfig { padding: 1, stride: 2, dilation: 1, groups: 2, cudnn_fwd_algo: None };
    let mut calls = vec![
        call("conv1d", move |vb| nn::conv1d(4, 6, 3, line, vb.pp("c"))?.forward(&x(&vb, (2, 4, 7))?)),
        call("conv1d_no_bias", move |vb| nn::conv1d_no_bias(4, 6, 3, line, vb.pp("c"))?.forward(&x(&vb, (2, 4, 7))?)),
        call("conv2d", move |vb| nn::conv2d(4, 6, 3, plane, vb.pp("c"))?.forward(&images(&vb)?)),
        call("Conv2d", move |vb| {
            let layer = nn::conv2d_no_bias(4, 6, 3, plane, vb.pp("c"))?;
            nn::Conv2d::new(layer.weight().clone(), layer.bias().cloned(), *layer.config()).forward(&images(&vb)?)
        }),
    ];
    for (padding, output_padding) in [(0, 0), (1, 1), (1, 3), (2, 2)] {
        let line = nn::ConvTranspose1dConfig { padding, output_padding, stride: 2, dilation: 1, groups: 2 };
        let plane = nn::ConvTranspose2dConfig { padding, output_padding, stride: 2, dilation: 1 };
        calls.extend([
            call(format!("{line:?}"), move |vb| {
                nn::conv_transpose1d(4, 6, 3, line, vb.pp("c"))?.forward(&x(&vb, (2, 4, 5))?)
            }),
            call(format!("{line:?}, no bias"), move |vb| {
                nn::conv_transpose1d_no_bias(4, 6, 3, line, vb.pp("c"))?.forward(&x(&vb, (2, 4, 5))?)
            }),
            call(format!("{plane:?}"), move |vb| {
                nn::conv_transpose2d(4, 3, 3, plane, vb.pp("c"))?.forward(&images(&vb)?)
            }),
            call(format!("{plane:?}, no bias"), move |vb| {
                nn::conv_transpose2d_no_bias(4, 3, 3, plane, vb.pp("c"))?.forward(&images(&vb)?)
            }),
        ]);
    }
    calls
}

fn recurrent() -> Vec<Call> {
    let backward =
        nn::LSTMConfig { layer_idx: 1, direction: nn::rnn::Direction::Backward, b_hh_init: None, ..Default::default() };
    let lstm = |config| {
        call(format!("{config:?}"), move |vb| {
            let layer = nn::lstm(3, 4, config, vb.pp("r"))?;
            assert_eq!(layer.config().layer_idx, config.layer_idx);
            let states = layer.seq(&x(&vb, (2, 3, 3))?)?;
            joined(&[layer.states_to_tensor(&states)?, states[1].c().clone()])
        })
    };
    let gru = |config| {
        call(format!("{config:?}"), move |vb| {
            let layer = nn::gru(3, 4, config, vb.pp("r"))?;
            assert_eq!(layer.config().b_ih_init.is_some(), config.b_ih_init.is_some());
            layer
                .states_to_tensor(&layer.seq_init(&x(&vb, (2, 3, 3))?, &nn::rnn::GRUState { h: vb.get((2, 4), "h")? })?)
        })
    };
    vec![lstm(Default::default()), lstm(backward), gru(Default::default()), gru(nn::GRUConfig::default_no_bias())]
}

fn rotations() -> Vec<Call> {
    type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;
    let fast: [(_, Rope); 3] =
        [("rope", rotary_emb::rope), ("rope_i", rotary_emb::rope_i), ("rope_thd", rotary_emb::rope_thd)];
    let slow: [(_, Rope); 2] = [("rope_slow", rotary_emb::rope_slow), ("rope_i_slow", rotary_emb::rope_i_slow)];
    let shared = fast.into_iter().chain(slow).map(|rope| (rope, vec![5, 2]));
    let mut calls = Vec::new();
    for ((name, rope), shape) in shared.chain(fast.map(|rope| (rope, vec![2, 3, 2]))) {
        let learnt = shape.clone();
        calls.push(call(format!("{name} by learnt {shape:?}"), move |vb| {
            rope(&x(&vb, (2, 3, 3, 4))?, &vb.get(&learnt[..], "cos")?, &vb.get(&learnt[..], "sin")?)
        }));
        calls.push(call(format!("{name} by {shape:?}"), move |vb| {
            let angles = crate::common::random(&shape[..], 1).to_dtype(vb.dtype())?;
            rope(&x(&vb, (2, 3, 3, 4))?, &angles.cos()?, &angles.sin()?)
        }));
    }
    calls
}

/// Four heads of queries, and two of five keys.
fn heads(vb: &VarBuilder, batch: usize, queries: usize) -> Result<[Tensor; 3]> {
    Ok([vb.get((batch, queries, 4, 8), "q")?, vb.get((batch, 5, 2, 8), "k")?, vb.get((batch, 5, 2, 8), "v")?])
}

fn attentions() -> Vec<Call> {
    let mut calls = Vec::new();
    for (batch, queries) in [(1, 1), (1, 3), (2, 1), (2, 3)] {
        for (mask, max_bias) in
            ["none", "causal", "tensor"].into_iter().flat_map(|mask| [(mask, None), (mask, Some(4.0))])
        {
            for softcap in [None, Some(1.5)] {
                let is_refused = batch > 1 && (softcap.is_some() || mask == "tensor");
                // There candle-nn adds a slope of 1 that nobody asked for.
                let is_faulty = (queries, mask, max_bias) == (1, "causal", None) && softcap.is_some();
                if is_refused || is_faulty {
                    continue;
                }
                let name = format!("flash_attn of {batch} × {queries}, mask {mask}, {max_bias:?}, {softcap:?}");
                calls.push(call(name, move |vb| {
                    let [q, k, v] = heads(&vb, batch, queries)?;
                    let mask = match mask {
                        "none" => AttnMask::None,
                        "causal" => AttnMask::causal_with_offset(1),
                        _ => AttnMask::Mask(vb.get((queries, 5), "mask")?),
                    };
                    match vb.dtype() {
                        DType::F16 => attention::flash_attn::<half::f16>(&q, &k, &v, 0.4, mask, max_bias, softcap),
                        _ => attention::flash_attn::<f32>(&q, &k, &v, 0.4, mask, max_bias, softcap),
                    }
                }));
            }
        }
    }
    calls.push(call("the kernels behind flash_attn", |vb| {
        let [q, k, v] = heads(&vb, 1, 3)?.map(|x| x.to_dtype(DType::F32).unwrap());
        #[allow(deprecated)]
        joined(&[
            cpu_flash::causal::run_causal_attn_cpu::<f32>(&q, &k, &v, 0.4, 2, None, None)?,
            cpu_flash::standard::run_flash_attn_cpu::<f32>(&q, &k, &v, None, 0.4, None, None)?,
            nn::cpu_flash_attention::run_flash_attn_cpu::<f32>(&q, &k, &v, None, 0.3, None, None)?,
        ])
    }));
    calls
}

fn packed_attentions() -> Vec<Call> {
    let functions = [
        ("cpu", attention::flash_attn_varlen_cpu as fn(&_, &_, &_, Option<&_>, &_, &_, _, _, _, _, _, _) -> _),
        ("unfused", nn::varlen_attention::flash_attn_varlen_unfused),
    ];
    let mut calls = Vec::new();
    for (name, attend) in functions {
        for (left, right) in [(None, None), (Some(1), None), (Some(1), Some(1))] {
            for (causal, has_slopes) in [(false, false), (false, true), (true, false), (true, true)] {
                calls.push(call(
                    format!("varlen {name}, {left:?} to {right:?}, causal {causal}, {has_slopes}"),
                    move |vb| {
                        let [q, k, v] = [(5, 4, "q"), (7, 2, "k"), (7, 2, "v")]
                            .map(|(length, heads, name)| vb.get((length, heads, 8), name));
                        let slopes = has_slopes.then_some(Tensor::new(&[0.5f32, 0.2, 0.1, 1.0], vb.device())?);
                        let (queries, keys) = (integers(&vb, &[3, 0, 2])?, integers(&vb, &[3, 0, 4])?);
                        attend(&q?, &k?, &v?, slopes.as_ref(), &queries, &keys, 3, 4, 0.4, causal, left, right)
                    },
                ));
            }
        }
    }
    calls
}

fn losses() -> Vec<Call> {
    let pair = |vb: &VarBuilder| (x(vb, (3, 4)).unwrap(), vb.get((3, 4), "target").unwrap());
    vec![
        call("nll", |vb| loss::nll(&x(&vb, (3, 4))?, &integers(&vb, &[3, u32::MAX, 1])?)),
        call("cross_entropy", |vb| {
            loss::cross_entropy(&x(&vb, (3, 4))?, &integers(&vb, &[3, 0, 1])?.to_dtype(DType::I64)?)
        }),
        call("cross_entropy with padding", |vb| {
            loss::cross_entropy(&x(&vb, (3, 4))?, &integers(&vb, &[u32::MAX, 0, 1])?)
        }),
        call("mse", move |vb| loss::mse(&pair(&vb).0, &pair(&vb).1)),
        call("huber", move |vb| loss::huber(&pair(&vb).0, &pair(&vb).1, 0.7)),
        call("binary_cross_entropy_with_logit", move |vb| {
            loss::binary_cross_entropy_with_logit(&pair(&vb).0, &ops::sigmoid(&pair(&vb).1)?)
        }),
    ]
}

/// Copies of all that `append` gives, for pieces of these lengths. Each is `(batch, 2, length, 3)`.
fn appended(
    vb: &VarBuilder,
    batch: usize,
    lengths: &[usize],
    mut append: impl FnMut(&Tensor, &Tensor) -> Result<Vec<Tensor>>,
) -> Result<Tensor> {
    let mut seen = Vec::new();
    for (index, &length) in lengths.iter().enumerate() {
        let [k, v] = ["k", "v"].map(|name| vb.pp(index).get((batch, 2, length, 3), name));
        for tensor in append(&k?, &v?)? {
            seen.push(tensor.to_dtype(vb.dtype())?.affine(1.0, 0.0)?);
        }
    }
    joined(&seen)
}

fn counts(vb: &VarBuilder, counts: &[usize]) -> Result<Tensor> {
    Tensor::from_iter(counts.iter().map(|&count| count as u32), vb.device())
}

fn caches() -> Vec<Call> {
    vec![
        call("KvCache", |vb| {
            let mut cache = kv_cache::KvCache::new(2, 4);
            appended(&vb, 2, &[3, 1, 1, 7, 2], |k, v| {
                if k.dim(2)? == 2 {
                    cache.reset();
                    assert!(cache.k()?.is_none() && cache.k_cache().all_data().is_none());
                }
                let (k, v) = cache.append(k, v)?;
                let sizes =
                    counts(&vb, &[cache.current_seq_len(), cache.k_cache().max_seq_len(), cache.v_cache().dim()])?;
                Ok(vec![k, v, cache.v()?.unwrap(), cache.k_cache_mut().all_data().clone().unwrap(), sizes])
            })
        }),
        call("Cache", |vb| {
            let mut cache = kv_cache::Cache::new(2, 3);
            appended(&vb, 2, &[2, 2], |k, v| {
                cache.append(k)?;
                cache.append(v)?;
                Ok(vec![cache.current_data()?.unwrap()])
            })
        }),
        call("RotatingKvCache", |vb| {
            let mut cache = kv_cache::RotatingKvCache::new(2, 4);
            appended(&vb, 2, &[1, 2, 3, 1, 3, 6, 2, 4, 3, 3], |k, v| {
                let positions = counts(&vb, &cache.positions(k.dim(2)?))?;
                let mask = cache.attn_mask(k.dim(2)?, vb.device())?;
                let (k, v) = cache.append(k, v)?;
                let sizes = counts(&vb, &[cache.offset(), cache.current_seq_len(), cache.v_cache().max_seq_len()])?;
                let held = [cache.k()?, cache.v()?, cache.k_cache().all_data().clone(), mask];
                Ok([k, v, positions, sizes].into_iter().chain(held.into_iter().flatten()).collect())
            })
        }),
        call("ConcatKvCache", |vb| {
            let mut cache = kv_cache::ConcatKvCache::new(2);
            assert!(cache.is_empty() && cache.k_mut().is_none() && cache.v_mut().is_none());
            appended(&vb, 2, &[3, 1, 2], |k, v| {
                let (k, v) = cache.append(k, v)?;
                let sizes = counts(&vb, &[cache.current_seq_len(), cache.dim()])?;
                Ok(vec![k, v, cache.k().unwrap().clone(), cache.clone().into_inner().unwrap().1, sizes])
            })
        }),
        call("InterleavedKvCache", |vb| {
            let mut cache = kv_cache::InterleavedKvCache::new(3);
            appended(&vb, 1, &[3, 1, 2], |k, v| {
                let all = cache.append(k, v)?;
                Ok(vec![all, cache.kv().unwrap().clone(), counts(&vb, &[cache.current_seq_len(), cache.head_dim()])?])
            })
        }),
        call("ScatteredKvCache", |vb| {
            let mut builder = kv_cache::ScatteredCacheBuilder::new(2, 4, vb.dtype(), vb.device())?;
            let mut cache = builder.make_cache(2, 3)?;
            appended(&vb, 2, &[2, 1, 3, 5, 1], |k, v| {
                let length = k.dim(2)?;
                let places = builder.indices_and_mask(length, &[true, length != 1])?;
                let (k, v) = cache.append(k, v, &places)?;
                Ok(vec![k, v, cache.k().clone(), places.mask().exp()?, counts(&vb, builder.positions())?])
            })
        }),
    ]
}
