//! Muon: momentum, with each step's singular values brought near 1.

use candle_core::{Result, Tensor};

use super::clip::sum_of_squares;
use super::method::{Common, Method, Pending, State, Update, require_non_negative, run_now};
use super::sgd::descend;
use crate::backend::{Kernel, Launch, product, symmetric_product};
use crate::config::{choice, options, require};
use crate::formula::{Map, Real};

const NAME: &str = "Muon";

choice! {
    /// What Muon multiplies the learning rate by, for a matrix of `A` rows and `B` columns.
    MuonScaling, "adjustment" {
        /// `√max(1, A/B)`
        Original = "original",
        /// `0.2·√max(A, B)`, so that AdamW's rate and decay carry over.
        MatchRmsAdamW = "match_rms_adamw",
        /// `√(A/B)`
        SpectralUnclamped = "spectral_unclamped",
    }
}

options! {
    /// PyTorch's `Muon`, which takes only matrices: leave the other parameters to another [group](super::ParamGroup).
    ///
    /// Its Newton-Schulz iteration runs in f32, or in f64 for such weights. PyTorch's runs in bf16.
    MuonOptions {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// Each step takes `lr · weight_decay` of the weight.
        weight_decay: f64 = 0.1,
        /// How much of the gradient's running mean each step keeps.
        momentum: f64 = 0.95,
        /// Whether to use Nesterov momentum.
        nesterov: bool = true,
        /// The iteration maps each singular value `s` to `a·s + b·s³ + c·s⁵`.
        ns_coefficients: [f64; 3] as impl Into<[f64; 3]> = [3.4445, -4.775, 2.0315],
        /// The least that the step is divided by, before the iteration.
        eps: f64 = 1e-7,
        /// How often it is iterated.
        ns_steps: usize = 5,
        /// With none, [`MuonScaling::Original`].
        adjust_lr_fn: Option<MuonScaling> as MuonScaling = None,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        require_non_negative!(lr, weight_decay, momentum, eps);
        require!(ns_coefficients.iter().all(|factor| factor.is_finite()), ns_coefficients, "finite");
        require!(ns_steps < 100, ns_steps, "less than 100");
    }
}

impl Method for MuonOptions {
    fn name(&self) -> &'static str {
        NAME
    }

    fn common(&self) -> Common {
        Common { lr: self.lr, weight_decay: self.weight_decay, is_decoupled: true, maximize: self.maximize }
    }

    fn state(&self, dims: &[usize]) -> Vec<State> {
        State::each(&["momentum_buffer"], dims)
    }

    fn unsupported_shape(&self, dims: &[usize]) -> Option<&'static str> {
        (dims.len() != 2).then_some("Muon takes only matrices, so give the others a group with another optimiser")
    }

    /// The iteration is an odd function, so `maximize` can negate its result instead of its input.
    fn step<'a>(&self, update: Update<'a>) -> Result<Pending<'a>> {
        const KERNEL: Kernel = Kernel::map::<Momentum, _, _, _>();
        let mean = &update.state[0];
        let options = [1.0 - self.momentum, if self.nesterov { self.momentum } else { 1.0 }];
        let launch = Launch::new(NAME, &KERNEL, mean).options(&options).read(update.gradient)?.update(mean)?;
        let [direction] = launch.write(mean.dtype()).run()?;
        let direction = self.orthogonalised(direction.into_tensor())?;

        let (rows, columns) = mean.dims2()?;
        let aspect = rows as f64 / columns as f64;
        let scale = match self.adjust_lr_fn {
            None | Some(MuonScaling::Original) => aspect.max(1.0).sqrt(),
            Some(MuonScaling::MatchRmsAdamW) => 0.2 * (rows.max(columns) as f64).sqrt(),
            Some(MuonScaling::SpectralUnclamped) => aspect.sqrt(),
        };
        // At once, so that only one direction is alive at a time.
        let launch = descend(Update { gradient: &direction, state: &[], ..update }, update.common.lr * scale)?;
        run_now(launch).map(|()| None)
    }
}

impl MuonOptions {
    /// It overwrites `x`.
    fn orthogonalised(&self, mut x: Tensor) -> Result<Tensor> {
        const NORMALISE: Kernel = Kernel::map::<Normalise, _, _, _>();
        const COMBINE: Kernel = Kernel::map::<Combine, _, _, _>();

        let squares = sum_of_squares(&x)?;
        let [] = Launch::new(NAME, &NORMALISE, &x).options(&[self.eps]).update(&x)?.read(&squares)?.run()?;
        let [a, b, c] = self.ns_coefficients;
        let combine = |into: &Tensor, other: &Tensor, factors: [f64; 2]| {
            Launch::new(NAME, &COMBINE, into).options(&factors).update(into)?.read(other)?.run::<0>()
        };
        // Of `xᵀ·x` and `x·xᵀ`, use the smaller as the Gram matrix.
        let is_tall = x.dim(0)? > x.dim(1)?;
        for _ in 0..self.ns_steps {
            let gram = if is_tall { symmetric_product(&x.t()?, &x)? } else { symmetric_product(&x, &x.t()?)? };
            let polynomial = symmetric_product(&gram, &gram)?;
            combine(&polynomial, &gram, [c, b])?;
            let next = if is_tall { product(&x, &polynomial)? } else { product(&polynomial, &x)? };
            combine(&next, &x, [1.0, a])?;
            x = next;
        }
        Ok(x)
    }
}

/// From the gradient and its running mean to the new mean and the step's direction.
struct Momentum;

impl Map<2, 2, 2> for Momentum {
    #[inline(always)]
    fn apply<R: Real>([gradient, mean]: [R; 2], [rate, mean_share]: [R; 2]) -> [R; 2] {
        // A gradient that isn't finite gets here only under `defer_checks`.
        let gradient = R::select(gradient.abs().less(f64::INFINITY), gradient, mean);
        let mean = (gradient - mean).mul_add(rate, mean);
        [mean, (gradient - mean).mul_add(R::from(1.0) - mean_share, mean)]
    }
}

struct Normalise;

impl Map<2, 1, 1> for Normalise {
    #[inline(always)]
    fn apply<R: Real>([x, squares]: [R; 2], [eps]: [R; 1]) -> [R; 1] {
        [R::select(x.equals(0.0), 0.0, x / squares.sqrt().max(eps))]
    }
}

struct Combine;

impl Map<2, 1, 2> for Combine {
    #[inline(always)]
    fn apply<R: Real>([first, second]: [R; 2], [of_first, of_second]: [R; 2]) -> [R; 1] {
        [first.mul_add(of_first, second * of_second)]
    }
}
