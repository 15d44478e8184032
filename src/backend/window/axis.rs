//! Which inputs each output reads along one axis.

/// The largest size, kernel, stride, dilation or padding along an axis. Sums of a few products of two fit in an
/// `isize`.
pub const MAX_EXTENT: usize = 1 << 30;

/// A kernel that slides along an axis. What lies outside the input is left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slide {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Before the first element.
    pub padding: usize,
}

impl Slide {
    /// Along an axis that a tensor lacks.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, padding: 0 };

    /// The element that `tap` meets at the output `place`, unless that is padding.
    pub fn element(self, place: usize, tap: usize) -> Option<usize> {
        (place * self.stride + tap * self.dilation).checked_sub(self.padding).filter(|&element| element < self.input)
    }

    /// Each tap that meets the input at the output `place`, with the element that it meets.
    fn taps(self, place: usize) -> impl ExactSizeIterator<Item = (usize, usize)> {
        let start = place * self.stride;
        let first_at = |element: usize| (element + self.padding).saturating_sub(start).div_ceil(self.dilation);
        let taps = first_at(0)..first_at(self.input).min(self.kernel);
        taps.map(move |tap| (tap, start + tap * self.dilation - self.padding))
    }
}

/// What an average is divided by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Divisor {
    /// The elements of the input in the window.
    Inside,
    /// Those of the padding too, which is the same at both ends.
    Padded,
    Fixed(f64),
}

/// What lies beyond an axis's ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Border {
    Reflect,
    Replicate,
    Circular,
}

/// The output `place` lies at `scale · place + offset` in the input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub scale: f64,
    pub offset: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Slide(Slide),
    Average(Slide, Divisor),
    /// Windows that cover the input evenly, with the weights of an average.
    Adaptive,
    /// The element at `⌊(place + shift) · scale⌋`.
    Nearest {
        scale: f64,
        shift: f64,
    },
    Linear(Stretch),
    Cubic(Stretch),
    Pad {
        before: usize,
        border: Border,
    },
    /// Every `step`th element, from `first` down.
    Descend {
        first: usize,
        step: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub rule: Rule,
}

/// One input that an output reads.
#[derive(Clone, Copy)]
pub struct Tap {
    pub input: usize,
    /// Its place in a sliding kernel, or in an adaptive window.
    pub number: usize,
    pub weight: f64,
}

impl From<Slide> for Axis {
    fn from(slide: Slide) -> Self {
        Self { input: slide.input, output: slide.output, rule: Rule::Slide(slide) }
    }
}

impl Axis {
    /// One more than the largest [`Tap::number`].
    pub fn kernel(&self) -> usize {
        match self.rule {
            Rule::Slide(slide) => slide.kernel,
            Rule::Adaptive => self.input.min(self.input.div_ceil(self.output.max(1)) + 1),
            _ => 1,
        }
    }

    /// Visits the taps of the output `place`, in order.
    pub fn taps(&self, place: usize, mut visit: impl FnMut(Tap)) {
        let last = self.input as isize - 1;
        // Leaving out a weight of zero keeps an infinite neighbour from giving NaN.
        let mut weigh = |input: isize, weight: f64| {
            if weight != 0.0 {
                visit(Tap { input: input.clamp(0, last) as usize, number: 0, weight });
            }
        };
        match self.rule {
            Rule::Slide(slide) => {
                slide.taps(place).for_each(|(number, input)| visit(Tap { input, number, weight: 1.0 }))
            }
            Rule::Average(slide, divisor) => {
                let divisor = match divisor {
                    Divisor::Inside => slide.taps(place).len() as f64,
                    Divisor::Padded => slide.kernel.min(slide.input + 2 * slide.padding - place * slide.stride) as f64,
                    Divisor::Fixed(divisor) => divisor,
                };
                slide.taps(place).for_each(|(_, input)| weigh(input as isize, 1.0 / divisor));
            }
            Rule::Adaptive => {
                let window = place * self.input / self.output..((place + 1) * self.input).div_ceil(self.output);
                let weight = 1.0 / window.len() as f64;
                window.enumerate().for_each(|(number, input)| visit(Tap { input, number, weight }));
            }
            // In f32, which decides PyTorch's choice where the product is nearly whole.
            Rule::Nearest { scale, shift } => {
                weigh(((place as f64 + shift) * f64::from(scale as f32)) as f32 as isize, 1.0);
            }
            Rule::Linear(Stretch { scale, offset }) => {
                let position = (scale * place as f64 + offset).clamp(0.0, last as f64);
                weigh(position as isize, 1.0 - position.fract());
                weigh(position as isize + 1, position.fract());
            }
            Rule::Cubic(Stretch { scale, offset }) => {
                let position = scale * place as f64 + offset;
                for neighbour in [-1.0, 0.0, 1.0, 2.0].map(|step| position.floor() + step) {
                    weigh(neighbour as isize, cubic_weight((neighbour - position).abs()));
                }
            }
            Rule::Pad { before, border } => {
                let position = place as isize - before as isize;
                match border {
                    Border::Reflect => weigh(last - (last - position.abs()).abs(), 1.0),
                    Border::Replicate => weigh(position, 1.0),
                    Border::Circular => weigh(position.rem_euclid(last + 1), 1.0),
                }
            }
            Rule::Descend { first, step } => weigh((first - place * step) as isize, 1.0),
        }
    }
}

/// Keys's cubic, with PyTorch's slope at a distance of 1. The distance is at most 2.
fn cubic_weight(distance: f64) -> f64 {
    const SLOPE: f64 = -0.75;
    if distance <= 1.0 {
        ((SLOPE + 2.0) * distance - (SLOPE + 3.0)) * distance * distance + 1.0
    } else {
        SLOPE * (distance - 1.0) * (distance - 2.0) * (distance - 2.0)
    }
}

/// One to three axes as three, with `unit` in front.
pub fn three<T: Copy>(of_each: &[T], unit: T) -> [T; 3] {
    let mut all = [unit; 3];
    all[3 - of_each.len()..].copy_from_slice(of_each);
    all
}
