//! BatchNorm with the statistics of all ranks' batches together.

use candle_core::{Result, Shape, Tensor, bail};

use super::forward::ChannelNorm;
use super::sets::Sets;
use crate::autograd::{Op, Term, is_recomputing};
use crate::backend::cast;
use crate::backend::collective::other_ranks;
use crate::ops::arithmetic::{add, mul, mul_as, sub};
use crate::ops::broadcast::sum_to;
use crate::ops::dtype::{to_dtype, widen};
use crate::ops::math::rsqrt;
use crate::ops::views::reshape;

impl ChannelNorm<'_> {
    /// [`apply`](Self::apply) in training, where there are other ranks. A rank's batch may be empty.
    pub fn apply_across_ranks(self, x: &Tensor) -> Result<Tensor> {
        let name = self.name;
        self.check(x)?;
        let sets = Sets::new(name, x, None)?;
        let channels = Shape::from([&[1, sets.channels], &vec![1; x.rank() - 2][..]].concat());
        let per_channel = |tensor| reshape(&widen(name, tensor)?, &channels);

        let wide = widen(name, x)?;
        let (sums, count) = sum_over_ranks(name, &sum_to(&wide, &channels, sets.wide)?, sets.size() as f64)?;
        if count < 2.0 {
            bail!("{name}: the statistics need more than one value for each channel, but all ranks have {count}")
        }
        let mean = mul(&sums, count.recip())?;
        let deviations = sub(&wide, &mean)?;
        let (squares, _) = sum_over_ranks(name, &mul_as(&deviations, &deviations, &channels, sets.wide)?, 0.0)?;
        let mut scale = rsqrt(&add(&mul(&squares, count.recip())?, self.eps)?)?;
        if let Some(weight) = self.weight {
            scale = mul(&scale, per_channel(weight)?)?;
        }
        let mut y = mul(&deviations, scale)?;
        if let Some(bias) = self.bias {
            y = add(&y, per_channel(bias)?)?;
        }
        let y = to_dtype(&y, x.dtype())?;

        if let Some(running) = self.running.filter(|running| running.is_updated && !is_recomputing()) {
            let as_row = |statistic: Tensor| statistic.reshape((1, sets.channels));
            running.count_batch()?;
            running.update(sets, running.mean, &as_row(mean.detach())?)?;
            running.update(sets, running.variance, &as_row(mul(&squares.detach(), (count - 1.0).recip())?)?)?;
        }
        Ok(y)
    }
}

/// The sums of `x` and of `number`. Every rank's loss depends on them, so the backward pass is such a sum too.
fn sum_over_ranks(name: &'static str, x: &Tensor, number: f64) -> Result<(Tensor, f64)> {
    let Some(ranks) = other_ranks(name)? else {
        bail!("{name}: the backward pass must run within `parallel::run` too")
    };
    let op = Op::new(name, &[x])?;
    let (sums, total) = ranks.sum(name, &x.detach(), number)?;
    let sums = op.record(cast(&sums, sums.dtype())?, move |grad| {
        Ok(vec![Some(Term::made_by_op(sum_over_ranks(name, &grad, 0.0)?.0))])
    })?;
    Ok((sums, total))
}
