//! A loss that is chosen by a config.

use candle_core::{Result, Tensor};

use super::binary_cross_entropy::{BCEOptions, BCEWithLogitsOptions};
use super::class_loss::CrossEntropyOptions;
use super::criterion::AnyCriterion;
use super::ctc::CTCOptions;
use super::distance::{HuberOptions, L1Options, MSEOptions, SmoothL1Options};
use super::kl_div::KLDivOptions;
use super::likelihood::{GaussianNLLOptions, PoissonNLLOptions};
use super::margin::{HingeEmbeddingOptions, MarginRankingOptions, MultiMarginOptions};
use super::metric::{CosineEmbeddingOptions, TripletMarginOptions};
use super::nll::NLLOptions;
use crate::config::{IgnoredArgument, Json, tagged};

const DEPRECATED: &[IgnoredArgument] = &[
    IgnoredArgument { name: "size_average", only: Some(Json::Null) },
    IgnoredArgument { name: "reduce", only: Some(Json::Null) },
];

tagged! {
    /// Any loss, with its options.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// use candle_layers::loss::Loss;
    ///
    /// let loss: Loss = serde_json::from_str(r#"{"type": "HuberLoss", "delta": 2}"#)?;
    /// let value = loss.forward(&Tensor::new(&[3f32], &Device::Cpu)?, &Tensor::new(&[0f32], &Device::Cpu)?)?;
    /// assert_eq!(value.to_scalar::<f32>()?, 4.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    Loss: AnyCriterion, "loss", DEPRECATED;
    CrossEntropy(CrossEntropyOptions) = "cross_entropy_loss",
    NLL(NLLOptions) = "nll_loss",
    BCE(BCEOptions) = "bce_loss",
    BCEWithLogits(BCEWithLogitsOptions) = "bce_with_logits_loss",
    MSE(MSEOptions) = "mse_loss",
    L1(L1Options) = "l1_loss",
    SmoothL1(SmoothL1Options) = "smooth_l1_loss",
    Huber(HuberOptions) = "huber_loss",
    KLDiv(KLDivOptions) = "kl_div_loss",
    CTC(CTCOptions) = "ctc_loss",
    PoissonNLL(PoissonNLLOptions) = "poisson_nll_loss",
    GaussianNLL(GaussianNLLOptions) = "gaussian_nll_loss",
    MarginRanking(MarginRankingOptions) = "margin_ranking_loss",
    HingeEmbedding(HingeEmbeddingOptions) = "hinge_embedding_loss",
    MultiMargin(MultiMarginOptions) = "multi_margin_loss",
    CosineEmbedding(CosineEmbeddingOptions) = "cosine_embedding_loss",
    TripletMargin(TripletMarginOptions) = "triplet_margin_loss",
}

impl Loss {
    /// The loss of `input` against `target`.
    pub fn forward(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        self.forward_many(&[input, target])
    }

    /// The loss of all the tensors that its function takes, such as an anchor, a positive and a negative. CTC's
    /// lengths are tensors of integers here.
    pub fn forward_many(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        self.inner().loss_of(tensors)
    }
}
