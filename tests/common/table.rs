//! The table of ops. Every test that crosses ops with dtypes, layouts or devices runs over it, as does `check_device`.
//!
//! `tests/pytorch/write_answers.py` reads the JSON strings in this file, so run it after adding a row.

use std::cell::Cell;
use std::f64::consts::{FRAC_1_SQRT_2, PI};

use candle_core::{DType, Device, ModuleT, Result, Tensor};
use candle_layers::loss::{self, BCEWithLogitsOptions, CrossEntropyOptions, Reduction};
use candle_layers::*;

use super::line::Line;
use super::place;
use super::vision::pattern;

/// An elementwise activation, with its value and slope by the textbook, in f64.
pub struct Elementwise {
    pub json: &'static str,
    pub value: fn(f64) -> f64,
    pub slope: fn(f64) -> f64,
}

impl Elementwise {
    pub fn activation(&self) -> Activation {
        serde_json::from_str(self.json).unwrap()
    }

    /// Rows that set no number are at the default options, for which the accuracy bounds are stated.
    pub fn has_defaults(&self) -> bool {
        !self.json.split(": ").skip(1).any(|value| value.starts_with(|c: char| c == '-' || c.is_ascii_digit()))
    }
}

const fn row(json: &'static str, value: fn(f64) -> f64, slope: fn(f64) -> f64) -> Elementwise {
    Elementwise { json, value, slope }
}

fn pick(condition: bool, yes: f64, no: f64) -> f64 {
    if condition { yes } else { no }
}

pub fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn soft(x: f64) -> f64 {
    if x > 700.0 { x } else { x.exp().ln_1p() }
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * libm::erfc(-x * FRAC_1_SQRT_2)
}

/// Twice the argument of tanh in GELU's approximation, and with `cubic = 3` that times `x` of its slope.
fn gelu_argument(x: f64, cubic: f64) -> f64 {
    (8.0 / PI).sqrt() * (x + cubic * 0.044715 * x * x * x)
}

fn gated_slope(z: f64, w: f64) -> f64 {
    logistic(z) * (1.0 + w * logistic(-z))
}

fn normal_density(x: f64) -> f64 {
    (-0.5 * x * x).exp() / (2.0 * PI).sqrt()
}

#[allow(clippy::approx_constant, reason = "`transformers` rounds it so")]
pub fn laplace_score(x: f64) -> f64 {
    (x - 0.707107) / 0.282095
}

fn tanhshrink(x: f64) -> f64 {
    if x.abs() < 0.01 { x * x * x * (1.0 / 3.0 - x * x * (2.0 / 15.0 - x * x * 17.0 / 315.0)) } else { x - x.tanh() }
}

const SELU: (f64, f64) = (1.0507009873554805, 1.6732632423543772);

#[rustfmt::skip]
pub const ELEMENTWISE: &[Elementwise] = &[
    row(r#"{"type": "relu"}"#, |x| x.max(0.0), |x| pick(x > 0.0, 1.0, 0.0)),
    row(r#"{"type": "relu6"}"#, |x| x.clamp(0.0, 6.0), |x| pick(x > 0.0 && x < 6.0, 1.0, 0.0)),
    row(r#"{"type": "relu2"}"#, |x| x.max(0.0).powi(2), |x| 2.0 * x.max(0.0)),
    row(r#"{"type": "leaky_relu"}"#, |x| pick(x > 0.0, x, 0.01 * x), |x| pick(x > 0.0, 1.0, 0.01)),
    row(r#"{"type": "leaky_relu", "negative_slope": -2}"#, |x| pick(x > 0.0, x, -2.0 * x), |x| pick(x > 0.0, 1.0, -2.0)),
    row(r#"{"type": "leaky_relu", "negative_slope": 0}"#, |x| x.max(0.0), |x| pick(x > 0.0, 1.0, 0.0)),
    row(r#"{"type": "rrelu"}"#, |x| pick(x > 0.0, x, x * 11.0 / 48.0), |x| pick(x > 0.0, 1.0, 11.0 / 48.0)),
    row(r#"{"type": "hardtanh"}"#, |x| x.clamp(-1.0, 1.0), |x| pick(x.abs() < 1.0, 1.0, 0.0)),
    row(r#"{"type": "hardtanh", "min_val": -2.5, "max_val": 0.5}"#, |x| x.clamp(-2.5, 0.5), |x| pick(x > -2.5 && x < 0.5, 1.0, 0.0)),
    row(r#"{"type": "hardsigmoid"}"#, |x| (x + 3.0).clamp(0.0, 6.0) / 6.0, |x| pick(x.abs() < 3.0, 1.0 / 6.0, 0.0)),
    row(r#"{"type": "hardswish"}"#, |x| x * (x + 3.0).clamp(0.0, 6.0) / 6.0, |x| pick(x <= -3.0, 0.0, pick(x < 3.0, (x + 1.5) / 3.0, 1.0))),
    row(r#"{"type": "hardshrink"}"#, |x| pick(x.abs() > 0.5, x, 0.0), |x| pick(x.abs() > 0.5, 1.0, 0.0)),
    row(r#"{"type": "hardshrink", "lambd": -1}"#, |x| x, |_| 1.0),
    row(r#"{"type": "softshrink"}"#, |x| x.signum() * (x.abs() - 0.5).max(0.0), |x| pick(x.abs() > 0.5, 1.0, 0.0)),
    row(r#"{"type": "threshold", "threshold": 1, "value": -7}"#, |x| pick(x > 1.0, x, -7.0), |x| pick(x > 1.0, 1.0, 0.0)),
    row(r#"{"type": "elu"}"#, |x| pick(x > 0.0, x, x.exp_m1()), |x| pick(x > 0.0, 1.0, x.exp())),
    row(r#"{"type": "elu", "alpha": -0.5}"#, |x| pick(x > 0.0, x, -0.5 * x.exp_m1()), |x| pick(x > 0.0, 1.0, -0.5 * x.exp())),
    row(r#"{"type": "selu"}"#, |x| SELU.0 * pick(x > 0.0, x, SELU.1 * x.exp_m1()), |x| SELU.0 * pick(x > 0.0, 1.0, SELU.1 * x.exp())),
    row(r#"{"type": "celu"}"#, |x| pick(x > 0.0, x, x.exp_m1()), |x| pick(x > 0.0, 1.0, x.exp())),
    row(r#"{"type": "celu", "alpha": 2}"#, |x| pick(x > 0.0, x, 2.0 * (x / 2.0).exp_m1()), |x| pick(x > 0.0, 1.0, (x / 2.0).exp())),
    row(r#"{"type": "sigmoid"}"#, logistic, |x| logistic(x) * logistic(-x)),
    row(r#"{"type": "logsigmoid"}"#, |x| -soft(-x), |x| logistic(-x)),
    row(r#"{"type": "softplus"}"#, |x| if x > 20.0 { x } else { soft(x) }, |x| pick(x > 20.0, 1.0, logistic(x))),
    row(r#"{"type": "softplus", "beta": -4, "threshold": 6}"#, |x| pick(x < -1.5, x, soft(-4.0 * x) / -4.0), |x| pick(x < -1.5, 1.0, logistic(-4.0 * x))),
    row(r#"{"type": "silu"}"#, |x| x * logistic(x), |x| gated_slope(x, x)),
    row(r#"{"type": "mish"}"#, |x| x * soft(x).tanh(), |x| soft(x).tanh() + x * logistic(x) / soft(x).cosh().powi(2)),
    row(r#"{"type": "tanh"}"#, f64::tanh, |x| x.cosh().powi(-2)),
    row(r#"{"type": "tanhshrink"}"#, tanhshrink, |x| x.tanh().powi(2)),
    row(r#"{"type": "softsign"}"#, |x| x / (1.0 + x.abs()), |x| (1.0 + x.abs()).powi(-2)),
    row(r#"{"type": "gelu"}"#, |x| x * normal_cdf(x), |x| normal_cdf(x) + x * normal_density(x)),
    row(r#"{"type": "gelu", "approximate": "tanh"}"#, |x| x * logistic(gelu_argument(x, 1.0)), |x| gated_slope(gelu_argument(x, 1.0), gelu_argument(x, 3.0))),
    row(r#"{"type": "quick_gelu"}"#, |x| x * logistic(1.702 * x), |x| gated_slope(1.702 * x, 1.702 * x)),
    row(r#"{"type": "gelu_10"}"#, |x| (x * normal_cdf(x)).min(10.0), |x| pick(x > 10.0, 0.0, normal_cdf(x) + x * normal_density(x))),
    row(r#"{"type": "laplace"}"#, |x| normal_cdf(laplace_score(x)), |x| normal_density(laplace_score(x)) / 0.282095),
    row(r#"{"type": "sqrtsoftplus"}"#, |x| pick(x > 20.0, x, soft(x)).sqrt(), |x| pick(x > 20.0, 0.5 / x.sqrt(), pick(x < -700.0, 0.0, 0.5 * logistic(x) / soft(x).sqrt()))),
];

/// The activations that mix elements. They are given an even size in every dimension that they halve.
const OVER_A_DIMENSION: &[&str] = &[
    r#"{"type": "softmax", "dim": -1}"#,
    r#"{"type": "softmax", "dim": 0}"#,
    r#"{"type": "softmax"}"#,
    r#"{"type": "softmin", "dim": -2}"#,
    r#"{"type": "log_softmax", "dim": 2}"#,
    r#"{"type": "log_softmax", "dim": 1}"#,
    r#"{"type": "softmax2d"}"#,
    r#"{"type": "glu"}"#,
    r#"{"type": "glu", "dim": 0}"#,
    r#"{"type": "swiglu"}"#,
    r#"{"type": "swiglu", "dim": 0, "gate_first": false}"#,
    r#"{"type": "reglu"}"#,
    r#"{"type": "geglu"}"#,
    r#"{"type": "geglu", "approximate": "tanh"}"#,
];

/// The shape of an input, given that of the first.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    Same,
    /// One value for each element of the last dimension.
    Features,
    /// One value for each element of dimension 1.
    Channels,
    One,
    /// A square matrix over the last dimension.
    Square,
    /// A convolution's kernel of length 3, from and to dimension 1.
    Kernel,
    /// The same for a depthwise convolution.
    DepthwiseKernel,
}

impl Input {
    pub fn shape(self, first: &[usize]) -> Vec<usize> {
        match self {
            Self::Same => first.into(),
            Self::Features => first[first.len() - 1..].into(),
            Self::Channels => vec![first[1]],
            Self::One => vec![1],
            Self::Square => vec![first[first.len() - 1]; 2],
            Self::Kernel => vec![first[1], first[1], 3],
            Self::DepthwiseKernel => vec![first[1], 1, 3],
        }
    }
}

type Function = dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync;

/// Any op, as a function of tensors of which the first has rank 3.
pub struct Op {
    pub name: &'static str,
    pub inputs: &'static [Input],
    pub run: Box<Function>,
    pub sums: Sums,
}

/// The sums in an op whose order a back end may choose. They decide how closely two back ends must agree.
#[derive(Clone, Copy, PartialEq)]
pub enum Sums {
    None,
    /// Only in the gradients of the inputs after the first.
    ForParameters,
    Some,
    /// This many matrix products, one after another, that sum over the last dimension.
    Products(usize),
    /// It is several ops, with matrix products.
    Chain,
}

impl Op {
    /// Its output, with all its inputs moving along `line`. They start from values that every dtype holds.
    pub fn along(&self, line: &mut Line, device: &Device, dtype: DType) -> anyhow::Result<Vec<Tensor>> {
        let input =
            |(input, seed): (&Input, u64)| line.moved(&place(&pattern(input.shape(&[4, 3, 6]), seed), device, dtype));
        let inputs: Vec<Tensor> = self.inputs.iter().zip(0..).map(input).collect::<Result<_>>()?;
        Ok(vec![(self.run)(&inputs)?])
    }

    fn with(self, sums: Sums) -> Self {
        Self { sums, ..self }
    }
}

fn op(
    name: &'static str,
    inputs: &'static [Input],
    run: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Op {
    Op { name, inputs, run: Box::new(run), sums: Sums::None }
}

fn activation_op(json: &'static str) -> Op {
    let activation: Activation = serde_json::from_str(json).unwrap();
    op(json, &[Input::Same], move |x| activation.forward_t(&x[0], false))
}

/// Class `i % classes` for the `i`th sample. The latest are kept, so that timing an op doesn't time their upload.
fn targets(logits: &Tensor) -> Result<Tensor> {
    thread_local!(static LATEST: Cell<Option<(usize, Tensor)>> = const { Cell::new(None) });
    let (batch, classes, width) = logits.dims3()?;
    let fits = |(known_classes, known): &(usize, Tensor)| {
        *known_classes == classes && known.dims() == [batch, width] && known.device().same_device(logits.device())
    };
    let targets = match LATEST.take().filter(fits) {
        Some((_, targets)) => targets,
        None => Tensor::from_iter((0..batch * width).map(|index| (index % classes) as u32), logits.device())?
            .reshape((batch, width))?,
    };
    LATEST.set(Some((classes, targets.clone())));
    Ok(targets)
}

pub fn elementwise_ops() -> Vec<Op> {
    ELEMENTWISE.iter().map(|row| activation_op(row.json)).collect()
}

/// The script that writes PyTorch's answers has a twin of each, under the same name.
#[rustfmt::skip]
pub fn other_ops() -> Vec<Op> {
    use Input::*;
    let cross_entropy = |options: CrossEntropyOptions| move |x: &[Tensor]| loss::cross_entropy_with(&x[0], &targets(&x[0])?, options.clone());
    let bce = |reduction| move |x: &[Tensor]| {
        loss::binary_cross_entropy_with_logits_with(&x[0], &x[1], BCEWithLogitsOptions::default().reduction(reduction))
    };
    let plain = CrossEntropyOptions::default;
    let linear = |x: &[Tensor], at: usize| Linear::new(x[at].clone(), x.get(at + 1).cloned());
    let mut ops = vec![
        op("prelu", &[Same, Channels], |x| prelu(&x[0], &x[1])).with(Sums::ForParameters),
        op("prelu, shared", &[Same, One], |x| prelu(&x[0], &x[1])).with(Sums::ForParameters),
        op("glu pair", &[Same, Same], |x| glu_pair(&x[0], &x[1])),
        op("swiglu pair", &[Same, Same], |x| swiglu_pair(&x[0], &x[1])),
        op("reglu pair", &[Same, Same], |x| reglu_pair(&x[0], &x[1])),
        op("geglu pair", &[Same, Same], |x| geglu_pair(&x[0], &x[1], GELUOptions::default())),
        op("layer_norm", &[Same, Features, Features], |x| LayerNorm::new(x[1].clone(), x[2].clone(), 1e-5).forward_t(&x[0], false)).with(Sums::Some),
        op("layer_norm, no bias", &[Same, Features], |x| LayerNorm::new_no_bias(x[1].clone(), 0.5).forward_t(&x[0], false)).with(Sums::Some),
        op("layer_norm, two dimensions", &[Same], |x| {
            let options = LayerNormOptions::new(x[0].dims()[1..].into()).elementwise_affine(false);
            options.build(DType::F32, x[0].device())?.forward_t(&x[0], false)
        }).with(Sums::Some),
        op("rms_norm", &[Same, Features], |x| RMSNorm::new(x[1].clone(), 1e-6).forward_t(&x[0], false)).with(Sums::Some),
        op("cross_entropy", &[Same], cross_entropy(plain())).with(Sums::Some),
        op("cross_entropy, smoothed", &[Same], cross_entropy(plain().ignore_index(1).label_smoothing(0.25))).with(Sums::Some),
        op("cross_entropy, sum", &[Same], cross_entropy(plain().reduction(Reduction::Sum))).with(Sums::Some),
        op("cross_entropy, none", &[Same], cross_entropy(plain().ignore_index(0).reduction(Reduction::None))).with(Sums::Some),
        op("bce", &[Same, Same], bce(Reduction::Mean)).with(Sums::Some),
        op("bce, none", &[Same, Same], bce(Reduction::None)),
        op("huber", &[Same, Same], |x| loss::huber_loss(&x[0], &x[1])).with(Sums::Some),
        op("nll", &[Same], |x| loss::nll_loss(&x[0], &targets(&x[0])?)).with(Sums::Some),
        op("linear", &[Same, Square, Features], move |x| linear(x, 1).forward_t(&x[0], false)).with(Sums::Products(1)),
        op("linear, no bias", &[Same, Square], move |x| linear(x, 1).forward_t(&x[0], false)).with(Sums::Products(1)),
        op("linear, silu, linear, tanh", &[Same, Square, Features, Square, Features], move |x| {
            Sequential::new().with(linear(x, 1)).with(SiLU::default()).with(linear(x, 3)).with(Tanh::default()).forward(&x[0])
        }).with(Sums::Chain),
    ];
    let sums = |json: &str| if json.contains("soft") { Sums::Some } else { Sums::None };
    ops.extend(OVER_A_DIMENSION.iter().map(|json| activation_op(json).with(sums(json))));
    ops
}

/// They take integers too. `tests/autograd` holds them against candle's own.
pub fn functional_ops() -> Vec<Op> {
    use Input::*;
    use functional::{add, cat, mul, narrow, transpose};
    vec![
        op("add", &[Same, Same], |x| add(&x[0], &x[1])),
        op("add, broadcast", &[Same, Features], |x| add(&x[0], &x[1])).with(Sums::ForParameters),
        op("mul", &[Same, Same], |x| mul(&x[0], &x[1])),
        op("mul, broadcast", &[Same, One], |x| mul(&x[0], &x[1])).with(Sums::ForParameters),
        op("cat", &[Same, Same], |x| cat(x, 2)),
        op("views", &[Same], |x| {
            let turned = transpose(&x[0], 0, 1)?;
            cat(&[narrow(&turned, 0, 1, turned.dim(0)? - 1)?, turned], 0)
        }),
    ]
}

/// A user's formula of three tensors, with no backward of its own.
struct Blend;

impl candle_layers::Elementwise<3, 1> for Blend {
    const NAME: &str = "blend";

    #[inline(always)]
    fn value<R: Real>([a, b, gate]: [R; 3], [power]: [R; 1]) -> R {
        (a * a + 1.0).powf(power) * gate.sigmoid() + b * a
    }
}

/// A row for each mechanism of the tensor functions. `functions.rs` has one for each function.
#[rustfmt::skip]
pub fn mechanism_ops() -> Vec<Op> {
    use Input::*;
    use functional as f;
    let halves = |x: &Tensor, dim| Tensor::from_iter((0..x.dims()[dim] as u32).map(|place| place / 2), x.device());
    vec![
        op("fuse", &[Same, Features, Same], |x| f::fuse(Blend, [&x[0], &x[1], &x[2]], [0.25])).with(Sums::ForParameters),
        op("sum", &[Same], |x| f::sum(&x[0], (0, 2))),
        op("index_add", &[Same, Same], move |x| f::index_add(&x[0], &halves(&x[0], 1)?, &x[1], 1)),
        op("cumsum", &[Same], |x| f::cumsum(&x[0], 2)).with(Sums::Some),
        op("sort", &[Same], |x| Ok(f::sort_last_dim(&x[0], false)?.0)),
        op("matmul, stacks", &[Same, Same], |x| f::matmul(&x[0], &f::t(&x[1])?)).with(Sums::Products(1)),
    ]
}

/// They take the last dimension for a spatial axis. `vision.rs` has the cases that are held against PyTorch.
#[rustfmt::skip]
pub fn spatial_ops() -> Vec<Op> {
    use Input::*;
    use functional::{avg_pool1d, batch_norm, conv1d, group_norm, max_pool1d};
    let same = Conv1dFuncOptions::default().padding(1);
    vec![
        op("conv1d", &[Same, Kernel, Channels], move |x| conv1d(&x[0], &x[1], Some(&x[2]), same)).with(Sums::Products(1)),
        op("conv1d, depthwise", &[Same, DepthwiseKernel], move |x| conv1d(&x[0], &x[1], None, same.groups(x[0].dim(1)?))).with(Sums::Some),
        op("max_pool1d", &[Same], |x| max_pool1d(&x[0], MaxPool1dOptions::new(3).stride(2))),
        op("avg_pool1d", &[Same], |x| avg_pool1d(&x[0], AvgPool1dOptions::new(2))),
        op("batch_norm", &[Same, Channels, Channels], |x| batch_norm(&x[0], None, Some(&x[1]), Some(&x[2]), NormFuncOptions::default())).with(Sums::Some),
        op("group_norm", &[Same, Channels, Channels], |x| group_norm(&x[0], 1, Some(&x[1]), Some(&x[2]), 1e-5)).with(Sums::Some),
    ]
}

/// They take the last two dimensions for positions and a head's size. `transformers.rs` has the cases that are held
/// against PyTorch.
pub fn sequence_ops() -> Vec<Op> {
    use Input::*;
    let causal = AttentionOptions::default().is_causal(true);
    vec![
        op("attention", &[Same, Same, Same], move |x| scaled_dot_product_attention(&x[0], &x[1], &x[2], None, causal))
            .with(Sums::Products(3)),
        op("rotary", &[Same], |x| {
            RotaryEmbedding::new(RotaryEmbeddingOptions::new(x[0].dim(2)?))?.forward_at(&x[0], 0)
        }),
    ]
}

/// A row for each way in which the remaining layers and losses are composed. Each of them has its own case in
/// `vision.rs`, `layers.rs` or `recipe.rs`, which is held against PyTorch.
#[rustfmt::skip]
pub fn composed_ops() -> Vec<Op> {
    use Input::*;
    use functional as f;
    // A trial wants one gradient for an input, however many ops read it.
    let once = |x: &Tensor| f::mul(x, 1.0);
    vec![
        op("adaptive_max_pool1d", &[Same], |x| AdaptiveMaxPool1d::new(AdaptiveMaxPool1dOptions::new(3))?.forward_t(&x[0], false)),
        op("replication_pad1d", &[Same], |x| ReplicationPad1d::new(ReplicationPad1dOptions::new(1))?.forward_t(&x[0], false)),
        op("local_response_norm", &[Same], move |x| f::local_response_norm(&once(&x[0])?, LocalResponseNormOptions::new(3).alpha(0.5))).with(Sums::Some),
        op("pairwise_distance", &[Same, Same], |x| f::pairwise_distance(&x[0], &x[1], PairwiseDistanceOptions::default().eps(0.0))).with(Sums::Some),
    ]
}

/// Ops whose draws PyTorch doesn't share. Each call starts from the same seed.
pub fn random_ops() -> Vec<Op> {
    vec![
        op("rrelu, training", &[Input::Same], |x| {
            rrelu(&x[0], RReLUFuncOptions::default().training(true).seed(1 << 40))
        }),
        op("dropout", &[Input::Same], |x| dropout(&x[0], DropoutFuncOptions::default().p(0.3).seed(5))),
        op("dropout2d", &[Input::Same], |x| functional::dropout2d(&x[0], DropoutFuncOptions::default().p(0.3).seed(6))),
    ]
}

/// A user's formula that needs every primitive that no built-in one does, and has no backward of its own.
pub struct Medley;

impl Formula<1> for Medley {
    const NAME: &str = "Medley";
    const OPTIONS: [&str; 1] = ["a"];

    #[inline(always)]
    fn value<R: Real>(x: R, [a]: [R; 1]) -> R {
        let x = x.clamp(-8.0, 8.0);
        (a * x).sin() * x.cos() + (x * x + 1.0).sqrt().ln() + x.softplus().ln_1p() / (x.exp() + x.sigmoid() + 1.0)
            - x.tanh() * x.erfc()
            + (x * 0.25).exp_m1()
    }
}

pub fn all_ops() -> Vec<Op> {
    let custom = op("custom", &[Input::Same], |x| Custom::new(Medley, [1.5])?.forward_t(&x[0], false));
    [
        elementwise_ops(),
        other_ops(),
        functional_ops(),
        mechanism_ops(),
        spatial_ops(),
        sequence_ops(),
        composed_ops(),
        random_ops(),
        vec![custom],
    ]
    .into_iter()
    .flatten()
    .collect()
}
