//! candle-nn, with its own slow op in the place of each fast one that cuts the graph. It is how a model is trained
//! without this project, as far as the benchmark's models need.

use candle_core::{Result, Tensor};
pub use candle_nn::*;

pub use self::layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};

pub mod ops {
    use candle_core::{D, Result, Tensor};
    pub use candle_nn::ops::{layer_norm_slow as layer_norm, rms_norm_slow as rms_norm, *};

    pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
        softmax(x, D::Minus1)
    }
}

pub mod rotary_emb {
    pub use candle_nn::rotary_emb::{rope_i_slow as rope_i, rope_slow as rope, *};
}

pub mod layer_norm {
    pub use candle_nn::LayerNormConfig;

    use super::{Module, Result, Tensor, VarBuilder};

    #[derive(Clone, Debug)]
    pub struct LayerNorm(candle_nn::LayerNorm);

    impl LayerNorm {
        pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
            Self(candle_nn::LayerNorm::new(weight, bias, eps))
        }

        pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
            Self(candle_nn::LayerNorm::new_no_bias(weight, eps))
        }

        pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
            Self(candle_nn::LayerNorm::rms_norm(weight, eps))
        }

        pub fn weight(&self) -> &Tensor {
            self.0.weight()
        }
    }

    impl Module for LayerNorm {
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            match self.0.bias() {
                Some(bias) if self.0.remove_mean() => {
                    super::ops::layer_norm(x, self.weight(), bias, self.0.eps() as f32)
                }
                _ => self.0.forward(x),
            }
        }
    }

    pub fn layer_norm<C: Into<LayerNormConfig>>(size: usize, config: C, vb: VarBuilder) -> Result<LayerNorm> {
        candle_nn::layer_norm(size, config, vb).map(LayerNorm)
    }

    pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
        candle_nn::layer_norm_no_bias(size, eps, vb).map(LayerNorm)
    }

    #[derive(Clone, Debug)]
    pub struct RmsNorm(candle_nn::RmsNorm);

    impl RmsNorm {
        pub fn new(weight: Tensor, eps: f64) -> Self {
            Self(candle_nn::RmsNorm::new(weight, eps))
        }

        pub fn into_inner(self) -> LayerNorm {
            LayerNorm(self.0.into_inner())
        }

        pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
            self.0.forward_diff(x)
        }
    }

    impl Module for RmsNorm {
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            self.forward_diff(x)
        }
    }

    pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
        candle_nn::rms_norm(size, eps, vb).map(RmsNorm)
    }
}
