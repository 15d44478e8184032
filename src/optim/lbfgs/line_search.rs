//! A search for a distance that meets the strong Wolfe conditions. It tries the distances that PyTorch's does.

use candle_core::{Result, Tensor};

/// The share of the fall that the first slope promises which a point must reach.
const ENOUGH_FALL: f64 = 1e-4;
/// The share of the first slope's size that it may keep.
const FLAT_ENOUGH: f64 = 0.9;
/// A bracket is given up once the weights differ by less across it.
const LEAST_CHANGE: f64 = 1e-9;

/// What was found at some distance along the direction.
#[derive(Clone)]
pub struct Point {
    pub distance: f64,
    /// Infinite wherever it or the gradient isn't finite, so that the search turns back.
    pub loss: f64,
    pub slope: f64,
    pub gradient: Tensor,
}

pub struct Search<'a> {
    pub start: Point,
    /// The size of the direction's largest element.
    pub direction_size: f64,
    /// How many more points it may try after the first.
    pub spare_trials: usize,
    pub evaluate: &'a mut dyn FnMut(f64) -> Result<Point>,
}

impl Search<'_> {
    /// The best point, from a first trial at `distance`.
    pub fn run(mut self, distance: f64) -> Result<Point> {
        let mut nearer = self.start.clone();
        let mut point = (self.evaluate)(distance)?;
        let mut extensions = 0;
        while self.spare_trials > 0 {
            let has_risen = extensions > 1 && point.loss >= nearer.loss;
            if has_risen || !self.has_fallen(&point) {
                return self.zoom(nearer, point);
            }
            if self.is_flat(&point) {
                return Ok(point);
            }
            if point.slope >= 0.0 {
                return self.zoom(nearer, point);
            }
            let least = point.distance + 0.01 * (point.distance - nearer.distance);
            let further = cubic_minimum(&nearer, &point, [least, 10.0 * point.distance]);
            nearer = std::mem::replace(&mut point, self.try_at(further)?);
            extensions += 1;
        }
        Ok(if self.start.loss <= point.loss { self.start } else { point })
    }

    /// Narrows a bracket that holds a good point.
    fn zoom(mut self, first: Point, second: Point) -> Result<Point> {
        let (mut low, mut high) = if first.loss <= second.loss { (first, second) } else { (second, first) };
        let mut was_near_an_end = false;
        while self.spare_trials > 0 && (high.distance - low.distance).abs() * self.direction_size >= LEAST_CHANGE {
            let [left, right] = [low.distance.min(high.distance), low.distance.max(high.distance)];
            let mut distance = cubic_minimum(&low, &high, [left, right]);
            // Trials that keep close to an end hardly narrow the bracket.
            let margin = 0.1 * (right - left);
            let gap = (right - distance).min(distance - left);
            let is_pushed_in = gap < margin && (was_near_an_end || gap <= 0.0);
            if is_pushed_in {
                distance = distance.clamp(left + margin, right - margin);
            }
            was_near_an_end = gap < margin && !is_pushed_in;

            let point = self.try_at(distance)?;
            if !self.has_fallen(&point) || point.loss >= low.loss {
                high = point;
                if high.loss < low.loss {
                    std::mem::swap(&mut low, &mut high);
                }
            } else if self.is_flat(&point) {
                return Ok(point);
            } else if point.slope * (high.distance - low.distance) >= 0.0 {
                high = std::mem::replace(&mut low, point);
            } else {
                low = point;
            }
        }
        Ok(low)
    }

    fn try_at(&mut self, distance: f64) -> Result<Point> {
        self.spare_trials -= 1;
        (self.evaluate)(distance)
    }

    fn has_fallen(&self, point: &Point) -> bool {
        point.loss <= self.start.loss + ENOUGH_FALL * point.distance * self.start.slope
    }

    fn is_flat(&self, point: &Point) -> bool {
        point.slope.abs() <= -FLAT_ENOUGH * self.start.slope
    }
}

/// Where the cubic with two points' losses and slopes is least, held within `bounds`. If it has no minimum, their middle.
fn cubic_minimum(a: &Point, b: &Point, [least, most]: [f64; 2]) -> f64 {
    let (left, right) = if a.distance <= b.distance { (a, b) } else { (b, a) };
    let width = right.distance - left.distance;
    let bend = left.slope + right.slope - 3.0 * (right.loss - left.loss) / width;
    let root = (bend * bend - left.slope * right.slope).sqrt();
    let minimum = right.distance - width * (right.slope + root - bend) / (right.slope - left.slope + 2.0 * root);
    if minimum.is_nan() { least.midpoint(most) } else { minimum.max(least).min(most) }
}
