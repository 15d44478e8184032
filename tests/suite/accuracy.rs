//! The CPU's error against exact values. `docs/accuracy.md` states these bounds.

use anyhow::{Result, ensure};
use candle_core::{DType, Module, ModuleT, Tensor, Var};
use candle_layers::{Custom, Formula, Real};
use half::{bf16, f16};

use candle_layers::functional;

use crate::CPU;
use crate::common::table::{ELEMENTWISE, Elementwise, laplace_score, logistic, soft};
use crate::common::values;

/// A dtype's digits, its least normal exponent, and the least magnitude that rounds to infinity.
#[derive(Clone, Copy)]
struct Format(i64, i64, f64);

const F32: Format = Format(24, -126, 3.4028235677973366e38);

impl Format {
    /// The error in units in the last place of the exact value.
    fn ulps(self, actual: f64, exact: f64) -> f64 {
        let Self(digits, least_exponent, overflow) = self;
        let exponent = ((exact.to_bits() >> 52 & 0x7ff) as i64 - 1023).clamp(least_exponent, 127);
        let error = (actual.clamp(-overflow, overflow) - exact.clamp(-overflow, overflow)).abs();
        if error.is_nan() {
            f64::INFINITY
        } else {
            error * f64::from_bits(((1023 - exponent + digits - 1) as u64) << 52)
        }
    }
}

/// The worst errors of one activation.
#[derive(Clone, Copy, Debug, Default)]
struct Errors {
    value_ulps: f64,
    slope_ulps: f64,
    /// Of the GELUs' and Laplace's values and slopes, outside the range in which they are held to ULPs.
    tail_relative: f64,
    /// Of the slopes that cross zero, near there.
    slope_absolute: f64,
}

fn raise(worst: &mut f64, error: f64) {
    if error > *worst {
        *worst = error;
    }
}

impl Errors {
    fn add(&mut self, row: &Elementwise, x: &[f32], with_slopes: bool) -> Result<()> {
        let is_gelu = row.json.contains("gelu");
        let is_in_tail = |x: f32| {
            if row.json.contains("laplace") { laplace_score(x.into()).abs() > 1.0 } else { is_gelu && x < -1.0 }
        };
        let crosses_zero = is_gelu || row.json.contains("silu") || row.json.contains("mish");
        let (input, layer) = (Tensor::new(x, CPU)?, row.activation());
        for (&x, y) in x.iter().zip(layer.forward_t(&input, false)?.to_vec1::<f32>()?) {
            let (exact, y) = ((row.value)(x.into()), f64::from(y));
            if is_in_tail(x) { self.add_tail(y, exact) } else { raise(&mut self.value_ulps, F32.ulps(y, exact)) }
        }
        if with_slopes {
            for (&x, slope) in x.iter().zip(slopes(&layer, &input)?) {
                let exact = (row.slope)(x.into());
                if crosses_zero && (-2.0..-0.25).contains(&x) {
                    raise(&mut self.slope_absolute, (slope - exact).abs());
                } else if is_in_tail(x) {
                    self.add_tail(slope, exact);
                } else {
                    raise(&mut self.slope_ulps, F32.ulps(slope, exact));
                }
            }
        }
        Ok(())
    }

    /// Among the subnormals, a relative error stops meaning anything and 8 ULP is the bound.
    fn add_tail(&mut self, actual: f64, exact: f64) {
        if F32.ulps(actual, exact) > 8.0 {
            raise(&mut self.tail_relative, if actual.is_nan() { f64::INFINITY } else { (actual / exact - 1.0).abs() });
        }
    }

    fn check(self, row: &Elementwise) -> Result<()> {
        let value_bound = if row.json.contains("gelu") { 8.0 } else { 4.0 };
        let holds = self.value_ulps <= value_bound
            && self.slope_ulps <= 8.0
            && self.tail_relative <= 3e-5
            && self.slope_absolute <= 2e-7;
        ensure!(holds, "{}: {self:?}", row.json);
        Ok(())
    }
}

fn slopes(layer: &impl ModuleT, x: &Tensor) -> Result<Vec<f64>> {
    let x = Var::from_tensor(x)?;
    let (_, backward) = candle_layers::testing::isolate_backward(|| layer.forward_t(&x, false))?;
    Ok(backward(&x.ones_like()?)?.iter().flatten().flat_map(values).collect())
}

fn finite(bits: impl Iterator<Item = u32>) -> Vec<f32> {
    bits.map(f32::from_bits).filter(|x| x.is_finite()).collect()
}

/// Every 40,009th float, and an even spread over the range where the curves bend and underflow.
fn sweep() -> Vec<f32> {
    [finite((0..=u32::MAX).step_by(40_009)), (-55_000..55_000).map(|step| step as f32 * 0.002_03).collect()].concat()
}

fn rows_at_defaults() -> impl Iterator<Item = &'static Elementwise> {
    ELEMENTWISE.iter().filter(|row| row.has_defaults())
}

#[test]
fn a_sweep_of_f32_is_within_the_bounds() -> Result<()> {
    let x = sweep();
    rows_at_defaults().try_for_each(|row| {
        let mut errors = Errors::default();
        errors.add(row, &x, true)?;
        errors.check(row)
    })
}

/// Its worst inputs are too rare for the sweep to meet.
#[test]
fn laplace_is_within_the_bounds_at_every_f32_in_the_deviation_below_its_mean() -> Result<()> {
    let row = rows_at_defaults().find(|row| row.json.contains("laplace")).unwrap();
    let mut errors = Errors::default();
    errors.add(row, &finite(0.425f32.to_bits()..0.708f32.to_bits()), false)?;
    errors.check(row)
}

/// Prints the table in the docs. Values are checked at every f32, and slopes at every seventh.
#[test]
#[ignore = "takes about 45 minutes of CPU time, with --release"]
fn every_f32_is_within_the_bounds() -> Result<()> {
    const CHUNK: u32 = 1 << 14;
    let measure = |row: &Elementwise| {
        let mut errors = Errors::default();
        for start in (0..=u32::MAX).step_by(CHUNK as usize) {
            errors.add(row, &finite(start..=start + (CHUNK - 1)), false)?;
            errors.add(row, &finite((start..=start + (CHUNK - 1)).step_by(7)), true)?;
        }
        let Errors { value_ulps, slope_ulps, tail_relative, slope_absolute } = errors;
        let optional = |error: f64| if error == 0.0 { String::new() } else { format!("{error:.1e}") };
        println!(
            "| `{}` | {value_ulps:.2} | {slope_ulps:.2} | {} | {} |",
            row.activation(),
            optional(slope_absolute),
            optional(tail_relative)
        );
        errors.check(row)
    };
    let only = std::env::var("ONLY").unwrap_or_default();
    let is_wanted = |row: &&Elementwise| only.split(',').any(|name| row.json.contains(name));
    for name in only.split(',') {
        ensure!(rows_at_defaults().any(|row| row.json.contains(name)), "{name:?}, in ONLY, matches no activation");
    }
    let queue = std::sync::Mutex::new(rows_at_defaults().filter(is_wanted));
    let work = || Vec::from_iter(std::iter::from_fn(|| queue.lock().unwrap().next()).map(measure));
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..std::thread::available_parallelism()?.get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn every_half_is_within_one_ulp() -> Result<()> {
    let halves = (Tensor::from_iter((0..=u16::MAX).map(f16::from_bits), CPU)?, Format(11, -14, 65520.0));
    let brains = (Tensor::from_iter((0..=u16::MAX).map(bf16::from_bits), CPU)?, Format(8, -126, 3.39617752923046e38));
    for (input, format) in [halves, brains] {
        let points = values(&input);
        for row in ELEMENTWISE {
            let layer = row.activation();
            for (actual, exact) in
                [(values(&layer.forward_t(&input, false)?), row.value), (slopes(&layer, &input)?, row.slope)]
            {
                for (&x, actual) in points.iter().zip(actual) {
                    // The limit at infinity is the value very far out.
                    let is_right = if x.is_nan() {
                        actual.is_nan()
                    } else {
                        format.ulps(actual, exact(x.clamp(-1e80, 1e80))) <= 1.0
                    };
                    ensure!(
                        is_right,
                        "{} gives {actual:e} at {x:e} in {:?}, not {:e}",
                        row.json,
                        input.dtype(),
                        exact(x)
                    );
                }
            }
        }
    }
    Ok(())
}

/// Runs one of `Real`'s functions over some floats, and pairs each result with its input.
macro_rules! primitive {
    ($function:ident, $points:expr) => {{
        struct Primitive;

        impl Formula for Primitive {
            const NAME: &str = stringify!($function);
            const OPTIONS: [&str; 0] = [];

            #[inline(always)]
            fn value<R: Real>(x: R, _: [R; 0]) -> R {
                x.$function()
            }
        }

        let x = Tensor::new(&$points[..], CPU)?;
        assert_eq!(x.dtype(), DType::F32);
        values(&x).into_iter().zip(values(&Custom::new(Primitive, [])?.forward(&x)?))
    }};
}

#[test]
fn the_primitives_keep_their_stated_bounds() -> Result<()> {
    let points = [sweep(), vec![0.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN]].concat();
    macro_rules! within {
        ($($function:ident, $exact:expr, $bound:expr;)*) => {$(
            for (x, actual) in primitive!($function, points) {
                let exact: f64 = $exact(x);
                let is_right = if exact.is_nan() { actual.is_nan() } else { F32.ulps(actual, exact) <= $bound };
                ensure!(is_right, "{}({x:e}) is {actual:e}, not {exact:e}", stringify!($function));
            }
        )*};
    }
    within! {
        exp, f64::exp, 1.5;
        exp_m1, f64::exp_m1, 2.0;
        ln, f64::ln, 1.5;
        ln_1p, f64::ln_1p, 1.5;
        tanh, f64::tanh, 3.0;
        sigmoid, logistic, 3.0;
        softplus, soft, 3.0;
    }
    let points = sweep();
    for (x, actual) in primitive!(erfc, points) {
        let exact = libm::erfc(x);
        ensure!(
            F32.ulps(actual, exact) <= 6.0 || (x > 1.0 && (actual / exact - 1.0).abs() <= 2e-5),
            "erfc({x:e}) is {actual:e}"
        );
    }
    let sines = primitive!(sin, points).map(|(x, actual)| (x, actual, x.sin()));
    for (x, actual, exact) in sines.chain(primitive!(cos, points).map(|(x, actual)| (x, actual, x.cos()))) {
        ensure!((actual - exact).abs() <= if x.abs() <= 1e5 { 2e-7 } else { 1e-6 }, "at {x:e}: {actual:e}");
    }
    Ok(())
}

#[test]
fn powers_and_the_error_function_keep_their_stated_bounds() -> Result<()> {
    let x = Tensor::new(&sweep()[..], CPU)?;
    let points = values(&x);
    for exponent in [2.0f32, 5.0, -3.0, 0.3, -1.7, 20.5, 300.0] {
        let powers = functional::pow(&x, Tensor::new(exponent, CPU)?)?;
        for (&x, actual) in points.iter().zip(values(&powers)) {
            let exact = x.powf(exponent.into());
            let bound = 2.0 + f64::from(exponent.abs());
            let is_right = if exact.is_nan() { actual.is_nan() } else { F32.ulps(actual, exact) <= bound };
            ensure!(is_right, "{x:e} to the power {exponent} is {actual:e}, not {exact:e}");
        }
    }
    let whole = Tensor::arange(-149f32, 128.0, CPU)?;
    let powers_of_two = functional::pow(&Tensor::new(2f32, CPU)?, &whole)?;
    assert_eq!(values(&powers_of_two), Vec::from_iter((-149..128).map(|n| 2f64.powi(n))));
    for (&x, actual) in points.iter().zip(values(&functional::erf(&x)?)) {
        ensure!(F32.ulps(actual, libm::erf(x)) <= 4.0, "erf({x:e}) is {actual:e}");
    }
    Ok(())
}
