//! What a launch takes, and what it refuses before any kernel runs.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::Real;
use candle_layers::testing::*;

use super::CPU;
use crate::common::{assert_refused, values};

/// `factor · x + count`, where `count` holds integers.
struct PlusCount;

impl Map<2, 1, 1> for PlusCount {
    const INTEGER_INPUTS: &[usize] = &[1];

    #[inline(always)]
    fn apply<R: Real>([x, count]: [R; 2], [factor]: [R; 1]) -> [R; 1] {
        [x.mul_add(factor, count)]
    }
}

static PLUS_COUNT: Kernel = Kernel::map::<PlusCount, _, _, _>();

/// The number whose binary digits are the twelve inputs, and three of those digits.
struct Digits;

impl Map<12, 4, 0> for Digits {
    #[inline(always)]
    fn apply<R: Real>(digits: [R; 12], _: [R; 0]) -> [R; 4] {
        let mut number = R::from(0.0);
        for index in 0..12 {
            number = number.mul_add(2.0, digits[index]);
        }
        [number, digits[0], digits[5], digits[11]]
    }
}

/// Each element's share of its row, and the row's sum.
struct Shares;

impl RowMap<1, 0> for Shares {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 0]) {
        let sum = row.sum_and_keep(|[x]| x);
        row.write(|[x]| ([x / sum], []));
        row.finish([sum]);
    }
}

static SHARES: Kernel = Kernel::rows::<Shares, _, _>();

fn floats(count: usize) -> Tensor {
    Tensor::arange(0f32, count as f32, CPU).unwrap()
}

fn plus_count(like: &Tensor) -> Box<Launch<'_>> {
    Launch::new("plus_count", &PLUS_COUNT, like).options(&[0.5])
}

/// On whichever back end is active.
pub fn check_integer_and_many_operands() -> Result<()> {
    // A length that fills whole packs, and one that leaves a tail.
    for length in [64, 37] {
        let x = floats(length);
        let expected = Vec::from_iter((0..length).map(|index| 1.5 * index as f64));
        for dtype in [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64] {
            let counts = x.to_dtype(dtype)?;
            let [sums] = plus_count(&x).read(&x)?.read(&counts)?.write(DType::F32).run()?;
            assert_eq!(values(&sums.into_tensor()), expected, "{dtype:?}");
        }
    }

    const DIGITS: Kernel = Kernel::map::<Digits, _, _, _>();
    let numbers = (0..4096u32).step_by(41);
    let digit = |place: u32| Tensor::from_iter(numbers.clone().map(|number| (number >> place & 1) as f32), CPU);
    let digits: Vec<Tensor> = (0..12).rev().map(digit).collect::<Result<_, _>>()?;
    let launch = digits.iter().try_fold(Launch::new("digits", &DIGITS, &digits[0]), Launch::read)?;
    let outputs: [_; 4] = (0..4).fold(launch, |launch, _| launch.write(DType::F32)).run()?;
    let [number, copies @ ..] = outputs.map(|output| values(&output.into_tensor()));
    assert_eq!(number, Vec::from_iter(numbers.map(f64::from)));
    assert_eq!(copies, [0, 5, 11].map(|index| values(&digits[index])));
    Ok(())
}

#[test]
fn a_kernel_takes_integers_and_sixteen_operands() -> Result<()> {
    check_integer_and_many_operands()
}

#[test]
fn a_wrong_number_of_anything_is_refused() -> Result<()> {
    let x = floats(4);
    let counts = x.to_dtype(DType::U32)?;
    let inputs = || plus_count(&x).read(&x)?.read(&counts);
    assert_refused(plus_count(&x).read(&x)?.write(DType::F32).run::<1>(), &["takes 2 inputs", "with 1"]);
    assert_refused(inputs()?.run::<0>(), &["takes 1 outputs", "with 0"]);
    assert_refused(inputs()?.write(DType::F32).write(DType::F32).run::<2>(), &["takes 1 outputs", "with 2"]);
    assert_refused(inputs()?.write(DType::F32).column_sums().run::<2>(), &["takes 0 column sums"]);
    assert_refused(inputs()?.options(&[]).write(DType::F32).run::<1>(), &["takes 1 options", "with 0"]);
    assert_refused(inputs()?.write(DType::F32).run::<2>(), &["does not make 2 new tensors"]);

    let shares = || Ok::<_, candle_core::Error>(Launch::new("shares", &SHARES, &x).read(&x)?.write(DType::F32));
    assert_refused(shares()?.run::<1>(), &["takes 1 row results", "with 0"]);
    let [_, sum] = shares()?.row_results(DType::F32).run()?;
    assert_eq!(values(&sum.into_tensor()), [6.0]);
    Ok(())
}

#[test]
fn a_wrong_dtype_or_shape_is_refused() -> Result<()> {
    let x = floats(4);
    let counts = x.to_dtype(DType::U32)?;
    let run = |x, counts, dtype| plus_count(x).read(x)?.read(counts)?.write(dtype).run::<1>();
    assert_refused(run(&x, &x, DType::F32), &["input 1 must hold integers", "f32"]);
    assert_refused(run(&counts, &counts, DType::F32), &["plus_count", "u32"]);
    assert_refused(run(&x, &counts, DType::I64), &["plus_count", "i64"]);
    let too_few = counts.narrow(0, 0, 3)?;
    assert_refused(run(&x, &too_few, DType::F32), &["[3]", "[4]"]);
    assert_refused(Launch::new("shares", &SHARES, &x).along(1), &["along dim 1"]);
    assert_refused(plus_count(&x).along(0), &["along dim 0"]);
    Ok(())
}

#[test]
fn an_update_in_which_threads_could_meet_is_refused() -> Result<()> {
    let x = floats(4);
    let broadcast = x.narrow(0, 0, 1)?.broadcast_as(4)?;
    assert_refused(plus_count(&x).update(&broadcast), &["elements overlap"]);
    assert_refused(plus_count(&x).update(&floats(1)), &["can't be updated in place as [4]"]);
    assert_refused(Launch::new("shares", &SHARES, &x).update(&x), &["can't update this operand"]);
    assert_refused(add_into(&x.narrow(0, 0, 3)?, &x.narrow(0, 1, 3)?), &["shares its storage"]);
    assert_eq!(values(&x), [0.0, 1.0, 2.0, 3.0]);
    Ok(())
}

/// Each thread scans a share of every tensor.
#[test]
fn the_first_tensor_that_is_not_finite_is_found_wherever_the_value_lies() -> Result<()> {
    let length = 70_001;
    let finite = Tensor::zeros(length, DType::F32, CPU)?;
    for place in [0, 34_999, 35_008, length - 1] {
        let mut numbers = vec![0f32; length];
        numbers[place] = f32::INFINITY;
        let infinite = Tensor::new(numbers, CPU)?;
        let tensors = [&finite.narrow(0, 0, 0)?, &finite.narrow(0, 1, 3)?, &finite, &infinite, &infinite];
        assert_eq!(first_not_finite(&tensors)?, Some(3), "at {place}");
        assert_eq!(first_not_finite(&tensors[..3])?, None);
    }
    Ok(())
}
