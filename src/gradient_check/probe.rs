//! Moves a model's weights, and measures how far the loss strays from what the gradients foretell.

use candle_core::{DType, Result, Tensor, Var, bail};

use crate::activation::{RReLUFuncOptions, rrelu};
use crate::autograd::{backward_retaining_graph, run_again};
use crate::backend::{cast, filled};
use crate::ops::{add, mul, norm, sum_all};
use crate::random::Stream;
use crate::tensor::{Named, elements};

/// How many random directions each parameter is moved in.
pub const DIRECTIONS: usize = 3;
/// The longest step, as a share of its tensor's root mean square.
const RADIUS: f64 = 0.01;
/// How far each parameter's step should move the loss, in units of the loss's rounding error.
const SIGNAL: f64 = 400.0;
/// The share of that by which a right gradient may be off.
const TOLERANCE: f64 = 0.05;
/// The least error that counts, in the same units.
const FLOOR: f64 = 10.0;

/// The share by which two runs' losses may differ, as they do where a GPU adds in any order.
const MOST_JITTER: f64 = 1e-5;

/// A model, and its loss. The weights go back to what they were when it is dropped.
pub struct Probe<'a> {
    loss: &'a mut dyn FnMut() -> Result<Tensor>,
    weights: Vec<Weight>,
    /// With their original values. candle-nn's BatchNorm moves its statistics even in a replay.
    buffers: Vec<(Var, Tensor)>,
    /// The number of the point that the weights are at.
    point: usize,
    /// The loss there.
    value: f64,
}

/// What a step each way shows, scaled up to a whole step.
pub struct Differences {
    /// The loss's change, less the change that the gradients claim.
    pub error: f64,
    /// How far the loss is from a straight line.
    pub bend: f64,
}

struct Weight {
    variable: Var,
    original: Tensor,
    /// Its values at the point.
    centre: Tensor,
    /// The root mean square, or 1 for zeros.
    size: f64,
}

/// What the backward pass says of one parameter at a point, and so how to test it.
#[derive(Clone, Copy)]
pub struct Claim {
    pub index: usize,
    pub has_gradient: bool,
    /// The loss's slope in each direction.
    slopes: [f64; DIRECTIONS],
    /// The root mean square of its elements' steps.
    step: f64,
    /// The error past which the claim is doubted.
    pub threshold: f64,
    /// Whether a gradient that was wholly wrong would pass that by a wide margin.
    pub is_testable: bool,
}

impl Claim {
    pub fn is_finite(&self) -> bool {
        self.slopes.iter().all(|slope| slope.is_finite())
    }
}

impl<'a> Probe<'a> {
    pub fn new(variables: &[Named], buffers: &[Tensor], loss: &'a mut dyn FnMut() -> Result<Tensor>) -> Result<Self> {
        let mut weights = Vec::new();
        for (name, tensor) in variables {
            let original = copy_of(tensor)?;
            let size = number(&norm(&original)?)? / (original.elem_count().max(1) as f64).sqrt();
            if !size.is_finite() {
                bail!("{name} is not finite")
            }
            let size = if size == 0.0 { 1.0 } else { size };
            weights.push(Weight { variable: Var::from_tensor(tensor)?, centre: original.clone(), original, size });
        }
        let movable = buffers.iter().filter(|buffer| buffer.is_variable() && buffer.dtype().is_float());
        let buffers = movable.map(|buffer| Ok((Var::from_tensor(buffer)?, copy_of(buffer)?))).collect::<Result<_>>()?;
        Ok(Self { loss, weights, buffers, point: 0, value: f64::NAN })
    }

    /// Moves to a new point near the original weights, and runs a backward pass there.
    ///
    /// The originals won't do: zeros sit on a ReLU's kink, and hide all gradients behind them, as in a new adapter.
    pub fn claims_at_next_point(&mut self) -> Result<Vec<Claim>> {
        self.point += 1;
        for index in 0..self.weights.len() {
            let shift = self.shift(index, DIRECTIONS, RADIUS * self.weights[index].size)?;
            let weight = &mut self.weights[index];
            weight.centre = add(&weight.original, &shift)?;
            weight.variable.set(&weight.centre)?;
        }
        let loss = self.run_loss()?;
        let value = number(&loss)?;
        if !value.is_finite() {
            bail!("the loss is {value}")
        }
        let mut gradients = backward_retaining_graph(&loss)?;
        let dtype = loss.dtype();
        drop(loss);
        self.value = value;
        self.check_repeats()?;

        let mut measured = Vec::new();
        let mut squares = 0.0;
        for (index, weight) in self.weights.iter().enumerate() {
            let gradient = gradients.remove(&weight.variable).map(|gradient| gradient.detach());
            let mut slopes = [0.0; DIRECTIONS];
            let mut length = 0.0;
            if let Some(gradient) = &gradient {
                length = number(&norm(gradient)?)?;
                for (direction, slope) in slopes.iter_mut().enumerate() {
                    *slope = number(&mul(gradient, &self.shift(index, direction, 1.0)?)?)?;
                }
            }
            if length.is_finite() {
                squares += (length * weight.size * half_ulp(weight.variable.dtype())).powi(2);
            }
            measured.push((gradient.is_some(), slopes, length));
        }
        // The loss is rounded, so is each weight that moves, and so is all that lies between them.
        let rounding = 2.0 * half_ulp(dtype) * value.abs() + squares.sqrt() + self.roughness()?;

        let claim = |(index, (has_gradient, slopes, length)): (usize, (bool, _, f64))| {
            let size = self.weights[index].size;
            // With no gradient the question is only whether the loss moves, which a short step could hide.
            let step =
                if has_gradient { (SIGNAL * rounding / length).min(RADIUS * size) } else { RADIUS * size.max(1.0) };
            let signal = step * length;
            let threshold = (TOLERANCE * signal).max(FLOOR * rounding);
            Claim { index, has_gradient, slopes, step, threshold, is_testable: signal > 3.0 * threshold }
        };
        Ok(measured.into_iter().enumerate().map(claim).collect())
    }

    fn check_repeats(&mut self) -> Result<()> {
        let first = self.value;
        let second = number(&self.run_loss()?)?;
        if second.is_nan() || (second - first).abs() > MOST_JITTER * first.abs() {
            bail!(
                "the loss was {first} and then {second}, for the same weights; use one batch, empty the model's caches \
                 at each call, and draw no random numbers with candle"
            )
        }
        Ok(())
    }

    /// The rounding error of the forward pass: the second difference of steps that are too short to meet any curvature.
    /// They are long enough for f32, in which a model in f64 may have parts.
    fn roughness(&mut self) -> Result<f64> {
        let steps = self.weights.iter().map(|weight| 8.0 * half_ulp(DType::F32) * weight.size);
        let steps = Vec::from_iter(steps.enumerate());
        let mut largest = 0f64;
        for direction in 0..2 {
            let [ahead, behind] = self.losses_around(&steps, direction)?;
            largest = largest.max((ahead.midpoint(behind) - self.value).abs());
        }
        Ok(largest)
    }

    /// Moves all these parameters at once, by this `share` of their steps.
    pub fn differences(&mut self, claims: &[Claim], direction: usize, share: f64) -> Result<Differences> {
        let steps = Vec::from_iter(claims.iter().map(|claim| (claim.index, share * claim.step)));
        let [ahead, behind] = self.losses_around(&steps, direction)?;
        let claimed: f64 = claims.iter().map(|claim| claim.slopes[direction] * claim.step).sum();
        Ok(Differences {
            error: (ahead - behind) / (2.0 * share) - claimed,
            bend: (ahead.midpoint(behind) - self.value) / share,
        })
    }

    /// The loss after these weights have taken these steps, and after they have taken them backwards.
    fn losses_around(&mut self, steps: &[(usize, f64)], direction: usize) -> Result<[f64; 2]> {
        let mut loss_at = |sign: f64| {
            for &(index, step) in steps {
                let Weight { variable, centre, .. } = &self.weights[index];
                variable.set(&add(centre, &self.shift(index, direction, sign * step)?)?)?;
            }
            number(&self.run_loss()?)
        };
        let losses = [loss_at(1.0)?, loss_at(-1.0)?];
        for &(index, _) in steps {
            let Weight { variable, centre, .. } = &self.weights[index];
            variable.set(centre)?;
        }
        Ok(losses)
    }

    /// A uniform step for each element of a weight, of this root mean square. It is drawn again at each call, to spare
    /// memory.
    fn shift(&self, index: usize, direction: usize, length: f64) -> Result<Tensor> {
        let like = &self.weights[index].original;
        let seed = (self.point * (DIRECTIONS + 1) + direction) * self.weights.len() + index;
        // RReLU's slopes are this crate's one way to draw on the device.
        let minus_ones = filled(-1.0, (), like.dtype(), like.device())?.broadcast_as(like.shape())?;
        let reach = 3f64.sqrt();
        let options = RReLUFuncOptions::default().lower(-reach).upper(reach).training(true).seed(seed as u64);
        mul(&rrelu(&minus_ones, options)?, length)
    }

    /// As a replay, in which each dropout draws the same mask every time, and no running statistics move.
    fn run_loss(&mut self) -> Result<Tensor> {
        let stream = Stream::new(Some(u64::MAX));
        let loss = run_again(std::iter::repeat_with(move || stream.next_key()), &mut *self.loss)?;
        if !matches!(loss.dtype(), DType::F32 | DType::F64) {
            bail!("the loss is in {}, which is too coarse for finite differences; use f32", loss.dtype().as_str())
        }
        Ok(loss)
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        let weights = self.weights.iter().map(|weight| (&weight.variable, &weight.original));
        for (variable, original) in weights.chain(self.buffers.iter().map(|(buffer, original)| (buffer, original))) {
            // The two fit each other, so only a device that has failed can refuse.
            let _ = variable.set(original);
        }
    }
}

fn copy_of(tensor: &Tensor) -> Result<Tensor> {
    Ok(cast(&tensor.detach(), tensor.dtype())?.into_tensor())
}

/// The most that rounding changes a number by, as a share of it.
fn half_ulp(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::EPSILON / 2.0 } else { f64::from(f32::EPSILON) / 2.0 }
}

/// The sum of the elements.
fn number(tensor: &Tensor) -> Result<f64> {
    Ok(elements::<f64>(&sum_all(&tensor.detach())?)?[0])
}
