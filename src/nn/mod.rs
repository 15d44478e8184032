//! candle-nn 0.11.1 on this crate's ops: the same names, signatures and outputs, with the right gradients.
//!
//! One line ports a model, and docs/porting.md lists the few differences. [`Trainable`](crate::Trainable) then gives it
//! checkpoints, freezing and LoRA, and [`check_gradients`](crate::check_gradients) finds any fault that is left in its
//! calls of `Tensor`'s own methods.
//!
//! ```
//! use candle_layers::nn as candle_nn;
//! # use candle_core::{DType, Device, Module, Tensor};
//!
//! let variables = candle_nn::VarMap::new();
//! let builder = candle_nn::VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
//! let norm = candle_nn::rms_norm(3, 1e-6, builder)?;
//! let y = norm.forward(&Tensor::new(&[1f32, 2., 3.], &Device::Cpu)?)?;
//! assert!(y.backward()?.get(norm.weight()).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```

// A result is contiguous wherever candle-nn's is, since the model's next op may be one that takes nothing else.

pub mod activation;
pub mod attention;
pub mod batch_norm;
pub(crate) mod construction;
pub mod conv;
pub mod embedding;
pub mod group_norm;
pub mod kv_cache;
pub mod layer_norm;
pub mod linear;
pub mod loss;
pub mod moe;
pub mod ops;
pub mod optim;
pub mod rnn;
pub mod rotary_emb;
mod wrapper;

/// The old name of [`attention::varlen`].
pub mod varlen_attention {
    pub use super::attention::varlen::*;
}

/// The old home of [`attention::cpu_flash::standard::run_flash_attn_cpu`].
pub mod cpu_flash_attention {
    pub use super::attention::cpu_flash::standard::run_flash_attn_cpu;
}

pub use activation::{Activation, PReLU, prelu};
pub use batch_norm::{BatchNorm, BatchNormConfig, batch_norm};
pub use conv::{
    Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, ConvTranspose1d, ConvTranspose1dConfig, ConvTranspose2d,
    ConvTranspose2dConfig, conv_transpose1d, conv_transpose1d_no_bias, conv_transpose2d, conv_transpose2d_no_bias,
    conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use embedding::{Embedding, embedding};
pub use group_norm::{GroupNorm, group_norm};
pub use layer_norm::{LayerNorm, LayerNormConfig, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use ops::Dropout;
pub use optim::{AdamW, Optimizer, ParamsAdamW, SGD};
pub use rnn::{GRU, GRUConfig, LSTM, LSTMConfig, RNN, gru, lstm};

// These have no op that a gradient goes through.
pub use candle_nn::{
    Func, FuncT, Init, Module, ModuleT, Sequential, VarBuilder, VarMap, encoding, func, func_t, init, sampling, seq,
    sequential, var_builder, var_map,
};
