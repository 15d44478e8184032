//! Finds the parameters of a model whose gradients are missing or wrong.

use candle_core::{Error, Result, Tensor, bail};

use super::probe::{Claim, DIRECTIONS, Differences, Probe};
use super::report::GradientReport;
use crate::autograd::is_recording;
use crate::tensor::is_half;
use crate::tree::{Layer, quantized_parts};

/// A parameter is tried with these shares of its step, for as long as it is in doubt.
const SHARES: [f64; 3] = [1.0, 1.0 / 4.0, 1.0 / 16.0];
/// The steps of this many parameters together may meet curvature, so a shorter one is tried before they are halved.
const LARGE_GROUP: usize = 16;

/// Names each trainable parameter of `model` whose gradient of `loss` is missing or wrong. It finds one that is a
/// quarter off, unless that parameter hardly moves the loss.
///
/// `model` may be a `VarMap`. `loss` runs the forward pass, in f32 or f64, and must give the same value each time: one
/// batch, and empty caches. This crate's dropout repeats its masks. The weights move a little meanwhile, and then
/// they, the running statistics and the random streams are as they were.
///
/// It moves all parameters at once in a few random directions: twelve forward passes and one backward, if all agree.
/// It halves a group that fails until it has the culprits, which adds about a dozen passes for each. A deep network of
/// ReLUs in f32 takes several for each parameter even if it is sound, since the steps cross its kinks.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_layers::{Generator, Init, check_gradients};
///
/// let variables = candle_nn::VarMap::new();
/// let mut generator = Generator::new(0);
/// let builder = Init::Normal(Default::default()).var_builder(&variables, DType::F32, &Device::Cpu, &mut generator);
/// let first = candle_nn::linear_no_bias(4, 4, builder.pp("first"))?;
/// let norm = candle_nn::rms_norm(4, 1e-6, builder.pp("norm"))?; // it cuts the graph
///
/// let x = Tensor::new(&[[0.1f32, -0.2, 0.3, 0.4]], &Device::Cpu)?;
/// let report = check_gradients(&variables, || {
///     let hidden = first.forward(&x)?;
///     (norm.forward(&hidden)? + hidden)?.sum_all()
/// })?;
/// assert_eq!(report.missing, ["norm.weight"]);
/// assert_eq!(report.wrong, ["first.weight"]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn check_gradients(model: &dyn Layer, mut loss: impl FnMut() -> Result<Tensor>) -> Result<GradientReport> {
    check(model, &mut loss).map_err(|cause| Error::msg(format!("check_gradients: {cause}")))
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Agrees,
    Differs,
    Unclear,
}

fn check(model: &dyn Layer, loss: &mut dyn FnMut() -> Result<Tensor>) -> Result<GradientReport> {
    let mut variables = model.named_parameters();
    // A quantised weight's scales stay in a half type whatever it computes in.
    let quantized = quantized_parts(model);
    variables.retain(|(_, parameter)| !quantized.contains_key(&parameter.id()));
    if let Some((name, half)) = variables.iter().find(|(_, parameter)| is_half(parameter.dtype())) {
        bail!("{name} is in {}, which is too coarse for finite differences; use f32", half.dtype().as_str())
    }
    variables.retain(|(_, parameter)| parameter.is_variable());
    if variables.is_empty() {
        bail!("this {} has no trainable parameter", model.name())
    }
    if !is_recording() {
        bail!("there are no gradients under `no_grad`")
    }
    let mut probe = Probe::new(&variables, &model.buffers(), loss)?;
    let claims = probe.claims_at_next_point()?;

    let mut verdicts =
        Vec::from_iter(claims.iter().map(|claim| if claim.is_finite() { Verdict::Agrees } else { Verdict::Differs }));
    let mut finite = Vec::from_iter(claims.iter().copied().filter(Claim::is_finite));
    // A group is held to its least threshold, so like goes with like.
    finite.sort_by(|first, second| first.threshold.total_cmp(&second.threshold));
    judge_group(&mut probe, &finite, &mut verdicts)?;

    // A kink or a jump that lies close by can look like a fault, but won't at another point.
    finite.retain(|claim| verdicts[claim.index] != Verdict::Agrees);
    if !finite.is_empty() {
        let later = probe.claims_at_next_point()?;
        for Claim { index, .. } in finite {
            verdicts[index] = match (verdicts[index], judge(&mut probe, later[index])?) {
                (_, Verdict::Agrees) => Verdict::Agrees,
                (Verdict::Differs, Verdict::Differs) => Verdict::Differs,
                _ => Verdict::Unclear,
            };
        }
    }

    let mut report = GradientReport::default();
    for (claim, (name, _)) in claims.iter().zip(variables) {
        let list = match (verdicts[claim.index], claim.has_gradient) {
            (Verdict::Agrees, true) if claim.is_testable => &mut report.right,
            (Verdict::Agrees, false) => &mut report.unused,
            (Verdict::Differs, true) => &mut report.wrong,
            (Verdict::Differs | Verdict::Unclear, false) => &mut report.missing,
            (Verdict::Agrees | Verdict::Unclear, true) => &mut report.uncertain,
        };
        list.push(name);
    }
    Ok(report)
}

/// Sets the verdict of each of `claims` that doesn't agree. They are in the order of their thresholds.
fn judge_group(probe: &mut Probe, claims: &[Claim], verdicts: &mut [Verdict]) -> Result<()> {
    let threshold = match *claims {
        [] => return Ok(()),
        [claim] => return judge(probe, claim).map(|verdict| verdicts[claim.index] = verdict),
        [least, ..] => least.threshold,
    };
    for direction in 0..DIRECTIONS {
        let mut agrees_at =
            |share| probe.differences(claims, direction, share).map(|seen| seen.error.abs() <= threshold);
        let agrees = agrees_at(SHARES[0])? || (claims.len() >= LARGE_GROUP && agrees_at(SHARES[1])?);
        if !agrees {
            let (first, second) = claims.split_at(claims.len() / 2);
            judge_group(probe, first, verdicts)?;
            return judge_group(probe, second, verdicts);
        }
    }
    Ok(())
}

fn judge(probe: &mut Probe, claim: Claim) -> Result<Verdict> {
    if !claim.is_finite() {
        return Ok(Verdict::Differs);
    }
    for direction in 0..DIRECTIONS {
        let verdict = judge_direction(probe, claim, direction)?;
        if verdict != Verdict::Agrees {
            return Ok(verdict);
        }
    }
    Ok(Verdict::Agrees)
}

/// A wrong gradient is off by as much at any step, where the loss is straight. The error that curvature makes shrinks
/// with the step, and that of rounding grows.
fn judge_direction(probe: &mut Probe, claim: Claim, direction: usize) -> Result<Verdict> {
    let mut earlier = f64::NAN;
    for share in SHARES {
        let Differences { error, bend } = probe.differences(&[claim], direction, share)?;
        if error.abs() <= claim.threshold {
            return Ok(Verdict::Agrees);
        }
        let is_steady = (error - earlier).abs() <= error.abs() / 8.0 + claim.threshold / 4.0;
        if is_steady && bend.abs() <= error.abs() / 3.0 {
            return Ok(Verdict::Differs);
        }
        earlier = error;
    }
    Ok(Verdict::Unclear)
}
