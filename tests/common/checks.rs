//! All that a back end is asked to compute, by the emulator's tests and by `check_device`. It follows from the table
//! and the cases.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_layers::{AsLayer, Custom, Dropout, Formula, Layer, RReLU, Real};

use super::bounds::{Check, Tolerance};
use super::line::{Line, higher_gradients};
use super::maker::Maker;
use super::models::KINDS;
use super::step::{adapted_pass, faults, mixed_graph, optimiser_steps, training_steps};
use super::table::{ELEMENTWISE, Input, Medley, Op};
use super::{
    LAYOUTS, Layout, Trial, functions, layers, place, quantized, random, recipe, tilings, transformers, values, vector,
    vision,
};

type Steps = fn(&Device, DType, u64) -> Result<Vec<Vec<f64>>>;

const MODELS: [(&str, Steps, Tolerance); 7] = [
    ("AdamW", optimiser_steps, Tolerance::SHORT_OP),
    ("a training step", training_steps, Tolerance::SeveralOps),
    ("faults in a step", faults, Tolerance::SeveralOps),
    ("a graph with candle's ops", mixed_graph, Tolerance::SeveralOps),
    ("LoRA", adapted_pass, Tolerance::SeveralOps),
    ("quantised rows", quantized::rows, Tolerance::Exact),
    ("quantised products", quantized::products, Tolerance::OneOp { product_terms: 320 }),
];

pub fn all_checks(ops: &[Op], dtype: DType, flushes_subnormals: bool) -> Vec<Check<'_>> {
    let mut checks = kernel_checks(ops, dtype, flushes_subnormals);
    checks.extend(model_checks(dtype, flushes_subnormals));
    checks
}

/// Whole models, and whole training steps.
pub fn model_checks(dtype: DType, flushes_subnormals: bool) -> Vec<Check<'static>> {
    let check = |(name, work, tolerance): (&str, Steps, Tolerance)| {
        Check::new(format!("{name}: {dtype:?}"), dtype, tolerance, move |device, seed| work(device, dtype, seed))
    };
    let trained = KINDS.map(|(name, build)| {
        let work = move |device: &Device, seed| build(device, dtype, seed)?.train();
        Check::new(format!("training {name}: {dtype:?}"), dtype, Tolerance::SeveralOps, work)
    });
    trained.into_iter().chain(MODELS.map(check)).map(|check| check.flushing(flushes_subnormals)).collect()
}

/// Single ops and layers.
pub fn kernel_checks(ops: &[Op], dtype: DType, flushes_subnormals: bool) -> Vec<Check<'_>> {
    let mut checks = edge_checks(dtype, flushes_subnormals);
    for op in ops {
        checks.extend(trials(op, dtype).into_iter().map(|trial| Check::of_trial(op, trial)));
    }
    checks.extend(tilings::checks(dtype));
    // Half types take their higher derivatives in f32 too.
    if dtype == DType::F32 {
        checks.extend(higher_derivative_checks(ops));
    }
    for case in vision::cases() {
        let name = format!("{}, {:?}", case.layer, case.shape);
        checks.push(of_case(name, dtype, case.tolerance(), move |device, seed| {
            case.run(device, dtype, Layout::Contiguous, seed)
        }));
    }
    for case in transformers::cases() {
        let name = format!("{case:?}");
        checks.push(of_case(name, dtype, case.tolerance(), move |device, seed| {
            case.run(device, dtype, Layout::Contiguous, seed)
        }));
    }
    for case in layers::cases() {
        let name = format!("{case:?}");
        checks.push(of_case(name, dtype, Tolerance::SeveralOps, move |device, seed| {
            case.run(device, dtype, Layout::Contiguous, seed)
        }));
    }
    for case in recipe::cases().into_iter().filter(|case| !matches!(case, recipe::Case::Schedule { .. })) {
        let name = format!("{case:?}");
        checks.push(of_case(name, dtype, case.tolerance(), move |device, seed| {
            case.run(device, dtype, Layout::Contiguous, seed)
        }));
    }
    // Each dtype has kernels of its own, which the emulator must compile.
    for case in functions::cases().into_iter().filter(|_| matches!(dtype, DType::F32 | DType::BF16)) {
        let name = format!("{case:?}");
        checks.push(of_case(name, dtype, case.tolerance(), move |device, seed| {
            case.run(device, dtype, Layout::Contiguous, seed)
        }));
    }
    checks.into_iter().map(|check| check.flushing(flushes_subnormals)).collect()
}

fn of_case(
    name: String,
    dtype: DType,
    tolerance: Tolerance,
    run: impl Fn(&Device, u64) -> Result<Vec<Tensor>> + 'static,
) -> Check<'static> {
    Check::new(format!("{name}: {dtype:?}"), dtype, tolerance, move |device, seed| {
        Ok(run(device, seed)?.iter().map(values).collect())
    })
}

/// The elementwise activations are launched alike, so the first stands for the rest.
fn is_like_the_first_elementwise(op: &Op) -> bool {
    ELEMENTWISE[1..].iter().any(|row| row.json == op.name)
}

fn higher_derivative_checks(ops: &[Op]) -> Vec<Check<'_>> {
    const DTYPE: DType = DType::F32;
    fn check<'a>(name: String, run: impl Fn(&mut Line, &Device) -> Result<Vec<Tensor>> + 'a) -> Check<'a> {
        Check::new(
            format!("{name}: {DTYPE:?}, higher derivatives"),
            DTYPE,
            Tolerance::SeveralOps,
            move |device, seed| Ok(vec![higher_gradients(&|line| run(line, device), seed, device, DTYPE)?]),
        )
    }
    fn maker<'a>(line: &'a mut Line, device: &'a Device) -> Maker<'a> {
        Maker::new(device, DTYPE, Layout::Contiguous, 0).moving_along(line)
    }

    let ops = ops.iter().filter(|op| !is_like_the_first_elementwise(op));
    let mut checks = Vec::from_iter(ops.map(|op| check(op.name.into(), |line, device| op.along(line, device, DTYPE))));
    for case in transformers::cases().into_iter().filter(|case| !case.is_a_layer()) {
        checks.push(check(format!("{case:?}"), move |line, device| case.outputs(&mut maker(line, device))));
    }
    for case in recipe::cases().into_iter().filter(recipe::Case::is_differentiable) {
        checks.push(check(format!("{case:?}"), move |line, device| case.clone().outputs(&mut maker(line, device))));
    }
    checks
}

fn trials(op: &Op, dtype: DType) -> Vec<Trial> {
    let contiguous = |shape| Trial::new(shape, dtype, Layout::Contiguous);
    // Rows that fill whole packs, and rows that leave a tail.
    let whole_packs = contiguous([2, 5, 48]);
    let mut trials = vec![whole_packs, contiguous([6, 3, 14])];
    if is_like_the_first_elementwise(op) {
        return trials;
    }
    trials.extend(LAYOUTS.map(|layout| Trial::new([4, 5, 24], dtype, layout)));
    // Long sums along rows, and down columns.
    trials.push(contiguous([2, 6, 528]));
    if !op.inputs.contains(&Input::Square) {
        trials.push(contiguous([2, 2, 2600]));
    }
    if op.inputs.contains(&Input::Features) {
        trials.push(contiguous([40, 30, 8]));
    }
    if op.inputs.len() > 1 {
        trials.extend((0..op.inputs.len()).map(|index| Trial { only_tracked: Some(index), ..whole_packs }));
    }
    trials
}

/// Each elementwise formula's value and its three derivatives, where formulas change course.
fn edge_checks(dtype: DType, flushes_subnormals: bool) -> Vec<Check<'static>> {
    let mut layers = Vec::from_iter(ELEMENTWISE.iter().map(|row| (row.json, row.activation().boxed())));
    layers.push(("rrelu, training", RReLU::default().with_seed(1).boxed()));
    layers.push(("dropout", Dropout::default().with_seed(2).boxed()));
    layers.push(("custom", Custom::new(Medley, [1.5]).unwrap().boxed()));
    layers.push(("sine", Custom::new(Sine, []).unwrap().boxed()));

    let check = |(name, layer): (&str, Box<dyn Layer>)| {
        let call = layer.next_call(true);
        Check::new(
            format!("{name}: {dtype:?}, at the edges"),
            dtype,
            Tolerance::Exact,
            move |device, seed| -> Result<_> {
                let call = call.context("the layer is not elementwise")?;
                let x = edges(device, dtype, flushes_subnormals);
                let grad = place(&random(x.shape(), seed + 1), device, dtype);
                let mut tensors = Vec::new();
                for order in 0..=if call.is_piecewise_linear() { 1 } else { 3 } {
                    tensors.push(values(&call.derivative(&[&x, &grad, &grad, &grad][..=order])?.into_tensor()));
                }
                Ok(tensors)
            },
        )
    };
    layers.into_iter().map(check).collect()
}

/// Large numbers take a path of their own, which `Medley` clamps away.
struct Sine;

impl Formula for Sine {
    const NAME: &str = "Sine";
    const OPTIONS: [&str; 0] = [];

    #[inline(always)]
    fn value<R: Real>(x: R, _: [R; 0]) -> R {
        x.sin()
    }
}

/// Awkward values and then some ordinary ones, not a round number of them. A subnormal that is taken for zero lies on
/// the other side of a kink, so a back end that flushes gets none.
fn edges(device: &Device, dtype: DType, flushes_subnormals: bool) -> Tensor {
    let tiny = if flushes_subnormals { 1e-30 } else { 1e-42 };
    let sizes = [0.0, tiny, 1e-20, 1e-7, 0.5, 1.0, 3.0, 6.0, 13.5, 20.0, 88.0, 100.0, 200.0, 6e4, 3e38, f64::INFINITY];
    let signed = sizes.into_iter().flat_map(|size| [size, -size]);
    let ordinary = values(&random(110, 0)).into_iter().map(|value| 4.0 * value);
    vector(&Vec::from_iter(signed.chain([f64::NAN]).chain(ordinary)), device, dtype)
}
