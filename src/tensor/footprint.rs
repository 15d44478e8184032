//! Which elements of its storage a tensor reads, in whatever order.

use candle_core::{Layout, Tensor};

#[derive(Clone, Debug, PartialEq)]
pub struct Footprint {
    pub start: usize,
    /// From the shortest stride up. Axes that continue each other are one, and those that don't move are left out.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    stride: usize,
    size: usize,
}

impl Axis {
    fn reach(&self) -> usize {
        self.stride * (self.size - 1)
    }
}

impl Footprint {
    pub fn of(layout: &Layout) -> Self {
        let all = layout.stride().iter().zip(layout.dims()).map(|(&stride, &size)| Axis { stride, size });
        let mut moving = Vec::from_iter(all.filter(|axis| axis.stride > 0 && axis.size > 1));
        moving.sort_by_key(|axis| axis.stride);
        let mut axes: Vec<Axis> = Vec::new();
        for axis in moving {
            match axes.last_mut() {
                Some(inner) if inner.stride * inner.size == axis.stride => inner.size *= axis.size,
                _ => axes.push(axis),
            }
        }
        Self { start: layout.start_offset(), axes }
    }

    /// One past the last element.
    pub fn end(&self) -> usize {
        self.start + self.axes.iter().map(Axis::reach).sum::<usize>() + 1
    }

    pub fn covers(&self, other: &Self) -> bool {
        let has_no_gaps = matches!(self.axes[..], [] | [Axis { stride: 1, .. }]);
        self == other || has_no_gaps && self.start <= other.start && other.end() <= self.end()
    }

    /// False only where the two surely share no element, as different rows or different columns of a matrix don't.
    pub fn may_meet(&self, other: &Self) -> bool {
        let are_apart_within = |period: usize| match (self.within(period), other.within(period)) {
            (Some((start, end)), Some((other_start, other_end))) => end <= other_start || other_end <= start,
            _ => false,
        };
        let mut periods = self.axes.iter().chain(&other.axes).map(|axis| axis.stride).chain([usize::MAX]);
        !periods.any(are_apart_within)
    }

    /// Where the offsets start and end, modulo `period`. `None` if they wrap around.
    fn within(&self, period: usize) -> Option<(usize, usize)> {
        let start = self.start % period;
        let reach: usize = self.axes.iter().filter(|axis| axis.stride % period != 0).map(Axis::reach).sum();
        (start + reach < period).then_some((start, start + reach + 1))
    }
}

/// The permutation of its dimensions that makes `tensor` contiguous, if one does.
pub fn storage_order(tensor: &Tensor) -> Option<Vec<usize>> {
    let mut order = Vec::from_iter(0..tensor.rank());
    if !tensor.is_contiguous() {
        order.sort_by_key(|&dim| std::cmp::Reverse(tensor.stride()[dim]));
    }
    tensor.layout().permute(&order).ok()?.is_contiguous().then_some(order)
}
