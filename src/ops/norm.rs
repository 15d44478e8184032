//! The forward and backward passes of LayerNorm and RMSNorm.

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::autograd::record;
use crate::backend::{Kernel, Launch, sum_partials};
use crate::formula::{Real, Row, RowMap, pass};
use crate::tensor::check_same_dtype;

/// One normalisation, over the trailing dimensions `shape`.
pub struct Normalisation<'a> {
    pub name: &'static str,
    pub shape: &'a [usize],
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub eps: f64,
    /// Whether the mean is subtracted.
    pub centred: bool,
}

/// Forward and backward, without and then with a mean and a bias.
static PLAIN: [Kernel; 2] = [Kernel::rows::<Forward<false>, 2, 2>(), Kernel::rows::<Backward<false>, 3, 2>()];
static FULL: [Kernel; 2] = [Kernel::rows::<Forward<true>, 3, 2>(), Kernel::rows::<Backward<true>, 3, 2>()];

/// On Metal, candle's `ones` panics for a length of zero, and `affine` doesn't.
fn ones(length: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::zeros(length, dtype, device)?.affine(1.0, 1.0)
}

impl Normalisation<'_> {
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        self.check(x)?;
        let Self { name, shape, weight, bias, eps, centred } = self;
        let batch = &x.dims()[..x.rank() - shape.len()];
        let (count, length) = (batch.iter().product::<usize>(), shape.iter().product::<usize>());
        // Keeping the batch's dimensions spares a strided input its copy.
        let rows = if shape.len() == 1 { x.detach() } else { x.detach().reshape((count, length))? };
        let flat = |tensor: Option<&Tensor>, otherwise: fn(_, _, _) -> Result<Tensor>| {
            tensor.map_or_else(|| otherwise(length, x.dtype(), x.device()), |tensor| tensor.detach().reshape(length))
        };
        let (scale, is_full) = (flat(weight, ones)?, centred || bias.is_some());
        let shift = is_full.then(|| flat(bias, Tensor::zeros)).transpose()?;

        let [forward, backward] = if is_full { &FULL } else { &PLAIN };
        let options = [eps, f64::from(u8::from(centred))];
        let launch = Launch::new(name, forward, &rows).options(&options).read(&rows)?.read(&scale)?;
        let [y] = shift.iter().try_fold(launch, Launch::read)?.write(x.dtype()).run()?;

        let inputs: Vec<&Tensor> = [Some(x), weight, bias].into_iter().flatten().collect();
        let (dims, parameters) = (x.shape().clone(), [weight.cloned(), bias.cloned()]);
        record(name, &inputs, y.with_shape(x.shape()), move |_, grad| {
            let grad = if grad.shape() == rows.shape() { grad.clone() } else { grad.reshape(rows.shape())? };
            let launch = Launch::new(name, backward, &rows).options(&options).read(&rows)?.read(&scale)?.read(&grad)?;
            let launch = launch.write(grad.dtype()).column_sums();
            let (by_x, partials) = if is_full {
                launch.column_sums().run().map(|[by_x, by_weight, by_bias]| (by_x, vec![by_weight, by_bias]))?
            } else {
                launch.run().map(|[by_x, by_weight]| (by_x, vec![by_weight]))?
            };
            let mut gradients = vec![Some(by_x.with_shape(&dims).into_tensor())];
            for (partials, parameter) in partials.into_iter().zip(&parameters) {
                if let Some(parameter) = parameter {
                    gradients.push(parameter.track_op().then(|| sum_partials(partials, parameter)).transpose()?);
                }
            }
            Ok(gradients)
        })
    }

    fn check(&self, x: &Tensor) -> Result<()> {
        let Self { name, shape, eps, .. } = *self;
        if eps.is_nan() || eps < 0.0 {
            bail!("{name}: eps must be at least 0, but is {eps}")
        }
        if shape.is_empty() || !x.dims().ends_with(shape) {
            bail!("{name}: the input's shape {:?} does not end with normalized_shape {shape:?}", x.dims())
        }
        for (role, tensor) in [("weight", self.weight), ("bias", self.bias)] {
            let Some(tensor) = tensor else { continue };
            if tensor.dims() != shape {
                bail!("{name}: the {role} has shape {:?}, but normalized_shape is {shape:?}", tensor.dims())
            }
            check_same_dtype(name, ("input", x), (role, tensor))?;
        }
        Ok(())
    }
}

/// What turns a row's elements into ones of mean 0 and variance 1.
#[derive(Clone, Copy)]
struct Moments<R, const CENTRED: bool> {
    /// 1, or less if the row's squares could overflow. The other fields describe the row times this.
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
        let [size, mean] = pass!(row.sums(|inputs| [inputs[0].abs() * (share * 0.5), inputs[0] * (share * 0.5)]));
        let shrink = (R::from(SAFE_SIZE) / size).min(1.0);
        let zero = R::from(0.0);
        let mut moments = Self { shrink, rough_mean: mean * shrink * 2.0 * centre, drift: zero, inverse_std: zero };

        let [drift, square] = pass!(row.sums(|inputs| {
            let deviation = moments.deviation(inputs[0]);
            [deviation, deviation.square()]
        }));
        if CENTRED {
            moments.drift = drift / row.length() * centre;
        }
        let variance = (square / row.length() - moments.drift.square()).max(0.0);
        // The floor keeps a constant row finite when eps is zero or has shrunk away.
        moments.inverse_std =
            R::from(1.0) / (variance + eps * shrink * shrink).max(if R::IS_F64 { 1e-300 } else { 1e-37 }).sqrt();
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

struct Forward<const FULL: bool>;

impl RowMap<2, 2> for Forward<false> {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 2>, options: [R; 2]) {
        let moments = Moments::<R, false>::of(row, options);
        pass!(row.write(|[x, weight]| ([moments.normalise(x) * weight], [])));
    }
}

impl RowMap<3, 2> for Forward<true> {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options: [R; 2]) {
        let moments = Moments::<R, true>::of(row, options);
        pass!(row.write(|[x, weight, bias]| ([moments.normalise(x).mul_add(weight, bias)], [])));
    }
}

struct Backward<const FULL: bool>;

impl<const FULL: bool> RowMap<3, 2> for Backward<FULL> {
    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 3>, options @ [_, centre]: [R; 2]) {
        let moments = Moments::<R, FULL>::of(row, options);
        let [along, total] = pass!(row.sums(|[x, weight, grad]| [grad * weight * moments.normalise(x), grad * weight]));
        let (along, mean) = (along / row.length(), total / row.length() * centre);
        let factor = moments.inverse_std * moments.shrink;
        if FULL {
            pass!(row.write(|[x, weight, grad]| {
                let normal = moments.normalise(x);
                ([normal.mul_add(-along, grad.mul_add(weight, -mean)) * factor], [grad * normal, grad])
            }));
        } else {
            pass!(row.write(|[x, weight, grad]| {
                let normal = moments.normalise(x);
                ([normal.mul_add(-along, grad * weight) * factor], [grad * normal])
            }));
        }
    }
}
