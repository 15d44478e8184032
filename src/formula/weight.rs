//! From attention's scores to its weights.

use super::real::Real;

/// What the search for a row's largest score starts from. It is finite, so a wholly masked row has no weight at all.
#[inline(always)]
pub fn lowest_score<R: Real>() -> R {
    R::from(if R::IS_F64 { f64::MIN } else { f32::MIN.into() })
}

/// `e^(score − max)`. An infinite score takes the whole row. A weight that is nearly subnormal is 0, because many
/// chips multiply those slowly.
#[inline(always)]
pub fn attention_weight<R: Real>(score: R, max: R) -> R {
    let least = if R::IS_F64 { -700.0 } else { -80.0 };
    let gap = R::select(score.equals(max), 0.0, score - max);
    gap.scaled_exp() * R::select(gap.less(least), 0.0, R::UNSCALE)
}

/// What turns weights that sum to `total` into shares. A wholly masked row gets none.
#[inline(always)]
pub fn share_of<R: Real>(total: R) -> R {
    R::select(total.equals(0.0), 0.0, R::from(1.0) / total)
}

/// `weight · gradient`. A hidden key stops even a gradient that has overflowed.
#[inline(always)]
pub fn weighted<R: Real>(weight: R, gradient: R) -> R {
    R::select(weight.equals(0.0), 0.0, weight * gradient)
}
