//! The row formulas of LayerNorm and RMSNorm. Their options are `eps`, and 1 or 0 for whether to subtract the mean.

use crate::formula::{Real, Row, RowMap, pass};

/// What turns a row's elements into ones of mean 0 and variance 1.
#[derive(Clone, Copy)]
struct Moments<R, const CENTRED: bool> {
    /// 1, or less if the row's squares could overflow. The other fields describe the row after scaling by it.
    shrink: R,
    rough_mean: R,
    /// What rounding left out of the rough mean.
    drift: R,
    inverse_std: R,
}

impl<R: Real, const CENTRED: bool> Moments<R, CENTRED> {
    /// `centre` is 1 to subtract the mean, and otherwise 0.
    #[inline(always)]
    fn of<const I: usize>(row: &mut impl Row<R, I>, [eps, centre]: [R; 2]) -> Self {
        const SAFE_SIZE: f64 = (1u64 << 30) as f64;
        let share = R::from(1.0) / row.length();
        let [half_size, half_mean] =
            pass!(row.sums(|inputs| [inputs[0].abs() * (share * 0.5), inputs[0] * (share * 0.5)]));
        let shrink = (R::from(SAFE_SIZE) / half_size).min(1.0);
        let zero = R::from(0.0);
        let rough_mean = half_mean * shrink * 2.0 * centre;
        let mut moments = Self { shrink, rough_mean, drift: zero, inverse_std: zero };

        let [drift, square] = pass!(row.sums(|inputs| {
            let deviation = moments.deviation(inputs[0]);
            [deviation, deviation.square()]
        }));
        if CENTRED {
            moments.drift = drift / row.length() * centre;
        }
        let variance = (square / row.length() - moments.drift.square()).max(0.0);
        // The floor keeps a constant row finite when eps is zero or has shrunk away.
        let floor: f64 = if R::IS_F64 { 1e-300 } else { 1e-37 };
        moments.inverse_std = R::from(1.0) / (variance + eps * shrink * shrink).max(floor).sqrt();
        moments
    }

    #[inline(always)]
    fn deviation(self, x: R) -> R {
        if CENTRED { x.mul_add(self.shrink, -self.rough_mean) } else { x * self.shrink }
    }

    #[inline(always)]
    fn normalise(self, x: R) -> R {
        (if CENTRED { self.deviation(x) - self.drift } else { self.deviation(x) }) * self.inverse_std
    }
}

pub struct Scale;

impl RowMap<2, 2> for Scale {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, options: [R; 2]) {
        let moments = Moments::<R, false>::of(row, options);
        pass!(row.write(|[x, weight]| ([moments.normalise(x) * weight], [])));
    }
}

pub struct ScaleAndShift;

impl RowMap<3, 2> for ScaleAndShift {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options: [R; 2]) {
        let moments = Moments::<R, true>::of(row, options);
        pass!(row.write(|[x, weight, bias]| ([moments.normalise(x).mul_add(weight, bias)], [])));
    }
}

/// Writes the input's gradient if `BY_INPUT`. With `BY_PARAMETERS` it sums the weight's, and if `FULL` the bias's.
pub struct Backward<const FULL: bool, const BY_INPUT: bool, const BY_PARAMETERS: bool>;

impl<const FULL: bool, const BY_INPUT: bool, const BY_PARAMETERS: bool> RowMap<3, 2>
    for Backward<FULL, BY_INPUT, BY_PARAMETERS>
{
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options @ [_, centre]: [R; 2]) {
        let moments = Moments::<R, FULL>::of(row, options);
        if !BY_INPUT {
            return match FULL {
                true => pass!(row.write(|[x, _, grad]| ([], [grad * moments.normalise(x), grad]))),
                false => pass!(row.write(|[x, _, grad]| ([], [grad * moments.normalise(x)]))),
            };
        }
        let slopes = Slopes::of(row, moments, centre);
        match (BY_PARAMETERS, FULL) {
            (true, true) => {
                pass!(row.write(|all @ [x, _, grad]| ([slopes.by_input(all)], [grad * moments.normalise(x), grad])));
            }
            (true, false) => {
                pass!(row.write(|all @ [x, _, grad]| ([slopes.by_input(all)], [grad * moments.normalise(x)])));
            }
            (false, _) => pass!(row.write(|all| ([slopes.by_input(all)], []))),
        }
    }
}

/// What the input's gradient needs of its whole row.
#[derive(Clone, Copy)]
struct Slopes<R, const CENTRED: bool> {
    moments: Moments<R, CENTRED>,
    /// The mean of the weighted gradient times the normalised row.
    along: R,
    /// The mean of the weighted gradient.
    mean: R,
}

impl<R: Real, const CENTRED: bool> Slopes<R, CENTRED> {
    #[inline(always)]
    fn of(row: &mut impl Row<R, 3>, moments: Moments<R, CENTRED>, centre: R) -> Self {
        let [along, total] = pass!(row.sums(|[x, weight, grad]| [grad * weight * moments.normalise(x), grad * weight]));
        Self { moments, along: along / row.length(), mean: total / row.length() * centre }
    }

    #[inline(always)]
    fn by_input(self, [x, weight, grad]: [R; 3]) -> R {
        let weighted = if CENTRED { grad.mul_add(weight, -self.mean) } else { grad * weight };
        self.moments.normalise(x).mul_add(-self.along, weighted) * (self.moments.inverse_std * self.moments.shrink)
    }
}
