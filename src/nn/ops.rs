//! Functions of tensors, and dropout. Each `_slow` function is its fast one, which here has a gradient.

use candle_core::shape::Dim;
use candle_core::{D, ModuleT, Result, Tensor, bail};
pub use candle_nn::ops::Identity;

pub use self::{layer_norm as layer_norm_slow, rms_norm as rms_norm_slow};
use super::attention::scores::Scores;
use super::construction::Construction;
use super::layer_norm::normalise;
use crate::activation::{self, DropoutOptions, ELUOptions, LeakyReLUOptions, LogSoftmaxOptions, SoftmaxOptions};
pub use crate::layer::{pixel_shuffle, pixel_unshuffle};
use crate::ops::{PadMode, contiguous, mul, pad};
use crate::random::Stream;

/// `eˣ / Σ eˣ` along `dim`.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "softmax")?;
    contiguous(&activation::softmax(xs, SoftmaxOptions::default().dim(dim as isize))?)
}

/// [`softmax`] along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// `x − ln Σ eˣ` along `d`.
pub fn log_softmax<D: Dim>(xs: &Tensor, d: D) -> Result<Tensor> {
    let dim = d.to_index(xs.shape(), "log_softmax")?;
    contiguous(&activation::log_softmax(xs, LogSoftmaxOptions::default().dim(dim as isize))?)
}

/// `x · σ(x)`
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    contiguous(&activation::silu(xs, Default::default())?)
}

/// `silu(a) · b`, where `a` is the first half of the last dimension and `b` the second.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    contiguous(&activation::swiglu(xs, Default::default())?)
}

/// `1 / (1 + e⁻ˣ)`
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    contiguous(&activation::sigmoid(xs, Default::default())?)
}

/// `(x + 3) / 6`, clamped between 0 and 1.
pub fn hard_sigmoid(xs: &Tensor) -> Result<Tensor> {
    contiguous(&activation::hardsigmoid(xs, Default::default())?)
}

/// `x · tanh(ln(1 + eˣ))`
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    contiguous(&activation::mish(xs, Default::default())?)
}

/// `x` if `x > 0`, and otherwise `negative_slope · x`.
pub fn leaky_relu(xs: &Tensor, negative_slope: f64) -> Result<Tensor> {
    contiguous(&activation::leaky_relu(xs, LeakyReLUOptions::default().negative_slope(negative_slope))?)
}

/// `gamma · x` if `x > 0`, and otherwise `gamma · alpha · (eˣ − 1)`.
pub fn selu(xs: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    let unscaled = activation::elu(xs, ELUOptions::default().alpha(alpha.into()))?;
    contiguous(&mul(&unscaled, f64::from(gamma))?)
}

/// One call of a [`Dropout`] in training, with a seed from the system.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    Dropout { drop_p, stream: Stream::default() }.forward(xs, true)
}

/// In training, zeroes each element with chance `drop_p` and divides the others by `1 − drop_p`.
///
/// In a [`Trainable`](crate::Trainable) it is seeded, and a run resumes it. Otherwise its seed is from the system.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
    stream: Stream,
}

impl Dropout {
    /// The forward pass checks the chance.
    pub fn new(drop_p: f32) -> Self {
        let stream = Construction::with_current(|construction| construction.stream.clone());
        Self { drop_p, stream: stream.unwrap_or_default() }
    }

    /// `xs` itself, unless `train` is set.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train && !(0.0..1.0).contains(&self.drop_p) {
            bail!("dropout: drop_p must be at least 0 and less than 1, but is {}", self.drop_p)
        }
        match DropoutOptions::default().p(self.drop_p.into()).call(train, &self.stream) {
            Some(mask) => contiguous(&mask.apply(xs)?),
            None if train => contiguous(xs),
            None => Ok(xs.clone()),
        }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}

/// `x / √(mean(x²) + eps) · alpha`, over the last dimension.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(xs, alpha, None, eps.into(), false)
}

/// `(x − mean) / √(variance + eps) · alpha + beta`, over the last dimension.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(xs, alpha, Some(beta), eps.into(), true)
}

/// Repeats each edge of the last two dimensions `amount` times.
pub fn replication_pad2d(xs: &Tensor, amount: usize) -> Result<Tensor> {
    contiguous(&pad(xs, &[isize::try_from(amount)?; 4], PadMode::Replicate)?)
}

/// `softmax(q · kᵀ · scale + mask) · v`, of tensors `(batch, heads, length, size)`. It runs on every device.
///
/// `k` and `v` may have fewer heads. With `do_causal` the last query is at the last key. A `softcapping` other than 1
/// turns each score `s` into `softcapping · tanh(s / softcapping)`.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let mut scores = Scores::new([q, k, v], scale)?;
    scores.softcap = (softcapping != 1.0).then_some(softcapping);
    mask.map_or(Ok(()), |mask| scores.set_mask(mask))?;
    scores.ahead = do_causal.then_some(0);
    contiguous(&scores.attend()?)
}
