//! Losses of the distance between an input and a target of the same shape and dtype.

use candle_core::{Result, Tensor};

use super::criterion::Criterion;
use super::pointwise::{Kernels, Pointwise, check_pair};
use super::reduction::Reduction;
use crate::config::{Options, options, require};
use crate::formula::{Real, mul_or_zero};

options! {
    /// The options of [`mse_loss_with`].
    MSEOptions {
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`l1_loss_with`].
    L1Options {
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
    }
    check { reduction.check_plain()?; }
}

options! {
    /// The options of [`smooth_l1_loss_with`].
    SmoothL1Options {
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
        /// The distance at which the parabola ends.
        beta: f64 = 1.0,
    }
    check {
        reduction.check_plain()?;
        require!(beta >= 0.0, beta, "at least 0");
    }
}

options! {
    /// The options of [`huber_loss_with`].
    HuberOptions {
        /// How the elements' losses are combined.
        reduction: Reduction = Reduction::Mean,
        /// The distance at which the parabola ends.
        delta: f64 = 1.0,
    }
    check {
        reduction.check_plain()?;
        require!(delta > 0.0, delta, "more than 0");
    }
}

/// The mean of `d²`, where `d` is `input − target`.
pub fn mse_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    mse_loss_with(input, target, MSEOptions::default())
}

/// [`mse_loss`], with options.
pub fn mse_loss_with(input: &Tensor, target: &Tensor, options: MSEOptions) -> Result<Tensor> {
    options.loss(input, target)
}

/// The mean of `|d|`, where `d` is `input − target`.
pub fn l1_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    l1_loss_with(input, target, L1Options::default())
}

/// [`l1_loss`], with options.
pub fn l1_loss_with(input: &Tensor, target: &Tensor, options: L1Options) -> Result<Tensor> {
    options.loss(input, target)
}

/// The mean of `d² / 2β` where `|d| < β`, and of `|d| − β/2` elsewhere. `d` is `input − target`, and β is 1.
pub fn smooth_l1_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    smooth_l1_loss_with(input, target, SmoothL1Options::default())
}

/// [`smooth_l1_loss`], with options.
pub fn smooth_l1_loss_with(input: &Tensor, target: &Tensor, options: SmoothL1Options) -> Result<Tensor> {
    options.loss(input, target)
}

/// The mean of `d² / 2` where `|d| < δ`, and of `δ·(|d| − δ/2)` elsewhere. `d` is `input − target`, and δ is 1.
pub fn huber_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    huber_loss_with(input, target, HuberOptions::default())
}

/// [`huber_loss`], with options.
pub fn huber_loss_with(input: &Tensor, target: &Tensor, options: HuberOptions) -> Result<Tensor> {
    options.loss(input, target)
}

impl Criterion for MSEOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "mse_loss";
        let Self { reduction } = self.clone().checked(NAME)?;
        Huber { threshold: f64::INFINITY, curvature: 2.0, slope: 0.0 }.apply(NAME, input, target, reduction)
    }
}

impl Criterion for L1Options {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "l1_loss";
        let Self { reduction } = self.clone().checked(NAME)?;
        Huber { threshold: 0.0, curvature: 0.0, slope: 1.0 }.apply(NAME, input, target, reduction)
    }
}

impl Criterion for SmoothL1Options {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "smooth_l1_loss";
        let Self { reduction, beta } = self.clone().checked(NAME)?;
        Huber { threshold: beta, curvature: beta.recip(), slope: 1.0 }.apply(NAME, input, target, reduction)
    }
}

impl Criterion for HuberOptions {
    fn loss(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const NAME: &str = "huber_loss";
        let Self { reduction, delta } = self.clone().checked(NAME)?;
        Huber { threshold: delta, curvature: 1.0, slope: delta }.apply(NAME, input, target, reduction)
    }
}

/// A parabola up to a distance of `threshold`, and straight lines beyond.
struct Huber {
    threshold: f64,
    curvature: f64,
    slope: f64,
}

impl Huber {
    fn apply(self, name: &'static str, input: &Tensor, target: &Tensor, reduction: Reduction) -> Result<Tensor> {
        static KERNELS: Kernels = Kernels::of::<Huber, 2, 3>();
        check_pair(name, input, target)?;
        KERNELS.apply(name, &[input, target], [self.threshold, self.curvature, self.slope], reduction)
    }
}

impl Pointwise<2> for Huber {
    #[inline(always)]
    fn loss<R: Real>([x, target]: [R; 2], [threshold, curvature, slope]: [R; 3], share: R) -> R {
        let distance = (x - target).abs();
        let on_parabola = mul_or_zero(distance, curvature * share * 0.5) * distance;
        R::select(distance.greater(threshold), threshold.mul_add(-0.5, distance) * (slope * share), on_parabola)
    }

    #[inline(always)]
    fn slopes<R: Real>([x, target]: [R; 2], [threshold, curvature, slope]: [R; 3]) -> [R; 2] {
        let difference = x - target;
        let on_line = R::select(difference.less(0.0), -slope, slope);
        let along_input = R::select(difference.abs().greater(threshold), on_line, mul_or_zero(difference, curvature));
        [along_input, -along_input]
    }
}
