//! Checks and counts class indices, on the host or on their GPU.

use candle_core::{DType, Result, Tensor, bail};

use crate::backend::{Kernel, Launch};
use crate::formula::{Real, Row, RowMap, pass};
use crate::ops::{Check, is_deferred};
use crate::tensor::elements;

const NAME: &str = "cross_entropy";
/// Kernels see integers as f32, which holds all those up to this size.
const MOST_EXACT: usize = 1 << f32::MANTISSA_DIGITS;

/// How many targets are not ignored.
pub enum Counted {
    OnHost(usize),
    /// A scalar: the number of all targets over the number of those.
    OnDevice {
        all_over_counted: Tensor,
    },
}

pub struct Targets<'a> {
    pub indices: &'a Tensor,
    pub class_count: usize,
    pub ignore_index: i64,
}

impl Targets<'_> {
    /// Refuses a target that is out of range, now or when `defer_checks` ends. A count on the device is in `dtype`.
    pub fn check_and_count(&self, dtype: DType) -> Result<Counted> {
        let Self { indices, class_count, ignore_index } = *self;
        if !indices.dtype().is_int() {
            bail!("{NAME}: the targets must be integer class indices, but have dtype {}", indices.dtype().as_str())
        }
        if class_count > MOST_EXACT {
            bail!("{NAME}: {class_count} classes are more than the limit of {MOST_EXACT}")
        }
        let is_exact =
            (1..=MOST_EXACT).contains(&indices.elem_count()) && ignore_index.unsigned_abs() < MOST_EXACT as u64;
        if is_deferred(indices.device()) && is_exact { self.on_device(dtype) } else { self.on_host() }
    }

    fn on_host(&self) -> Result<Counted> {
        let indices = elements::<i64>(self.indices)?;
        let is_wrong = |&index: &i64| index != self.ignore_index && !(0..self.class_count as i64).contains(&index);
        if let Some(position) = indices.iter().position(is_wrong) {
            bail!("{}", out_of_range(indices[position], position, self.class_count))
        }
        Ok(Counted::OnHost(indices.iter().filter(|&&index| index != self.ignore_index).count()))
    }

    fn on_device(&self, dtype: DType) -> Result<Counted> {
        const KERNEL: Kernel = Kernel::rows::<Survey, _, _>();
        let row = self.indices.detach().flatten_all()?;
        let options = [self.class_count as f64, self.ignore_index as f64];
        let launch = Launch::new(NAME, &KERNEL, &row).options(&options).read(&row)?;
        let results = (0..4).fold(launch, |launch, _| launch.row_results(dtype)).run()?;
        let [all_over_counted, failed, target, position] = results.map(|result| result.with_shape(()).into_tensor());

        let describe = |class_count, [target, position]: [f64; 2]| {
            let rounded = if target.abs() < MOST_EXACT as f64 { "" } else { "of about " };
            out_of_range(format_args!("{rounded}{target}"), position as usize, class_count)
        };
        Check { op: NAME, limit: self.class_count, describe }.defer(&failed, [&target, &position])?;
        Ok(Counted::OnDevice { all_over_counted })
    }
}

fn out_of_range(target: impl std::fmt::Display, position: usize, class_count: usize) -> String {
    format!("{NAME}: target {target} (at position {position}) is out of range for {class_count} classes")
}

/// Whether a target adds nothing to the loss. One that is out of range is refused elsewhere.
#[inline(always)]
pub fn is_ignored<R: Real>(target: R, ignore_index: R, class_count: R) -> R::Mask {
    target.equals(ignore_index) | target.less(0.0) | target.greater_eq(class_count)
}

/// Over all targets as one row: their number over that of the counted ones, whether one is wrong, and the first such
/// with its position.
struct Survey;

impl RowMap<2, 2> for Survey {
    const INTEGER_INPUTS: &[usize] = &[0];
    const NUMBERS_COLUMNS: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, [class_count, ignore_index]: [R; 2]) {
        let length = row.length();
        let first_wrong = -pass!(row.max(|[target, position]| {
            let is_wrong = is_ignored(target, ignore_index, class_count) & !target.equals(ignore_index);
            -R::select(is_wrong, position, length)
        }));
        let [counted, wrong_target] = pass!(row.sums(|[target, position]| [
            R::select(is_ignored(target, ignore_index, class_count), 0.0, 1.0),
            R::select(position.equals(first_wrong), target, 0.0),
        ]));
        row.finish([length / counted.max(1.0), length - first_wrong, wrong_target, first_wrong]);
    }
}
