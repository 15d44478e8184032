//! Draws each scheme's values, on the CPU and in PyTorch's order.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var, bail};
use half::{bf16, f16};

use super::gain::{FanMode, fan_in_and_fan_out};
use super::orthogonal::orthonormalise;
use super::postponed::{is_postponed, is_postponing, makes_placeholders, postpone};
use super::scheme::{Init, KaimingOptions, SparseOptions, TruncNormalOptions, UniformOptions, XavierOptions};
use crate::backend::{fresh_filled, scaled};
use crate::config::Setting;
use crate::random::{Draw, Generator};
use crate::tensor::{
    Backend, Fresh, check_float, check_room, collected, elements, overwrite, parameters, upload, variable_from, zeroed,
};

/// Past this, a shape is surely a mistake.
const MAX_ELEMENTS: usize = 1 << 32;

impl Init {
    /// A new tensor. Given the same seed it holds PyTorch's values, on every device; half types are drawn as f32.
    pub fn sample(
        &self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
    ) -> Result<Tensor> {
        upload(&self.draw(shape.into(), dtype, generator)?.into_tensor(), device)
    }

    /// A new variable, which under [`build_and_load`](crate::build_and_load) isn't drawn yet.
    pub(crate) fn variable(
        &self,
        shape: Shape,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
    ) -> Result<Var> {
        let variable = if is_postponing() && shape.elem_count() > 0 {
            self.postponed_variable(shape, dtype, device, generator)?
        } else if Backend::of(device).is_gpu() {
            variable_from(&self.sample(shape, dtype, device, generator)?)?
        } else {
            self.draw(shape, dtype, generator)?.into_variable()
        };
        parameters::register([&variable]);
        Var::from_tensor(&variable)
    }

    /// A matrix that takes no memory, under [`quant::build_and_load`](crate::quant::build_and_load). Anywhere else there is none.
    pub(crate) fn placeholder(
        &self,
        [rows, columns]: [usize; 2],
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
    ) -> Result<Option<Tensor>> {
        if !makes_placeholders() || rows == 0 || columns < 2 {
            return Ok(None);
        }
        self.check_for(&(rows, columns).into(), dtype)?;
        let column = fresh_filled(f64::NAN, (rows, 1).into(), dtype, device)?.into_variable();
        let placeholder = column.broadcast_as((rows, columns))?;
        postpone(self, &placeholder, generator);
        Ok(Some(placeholder))
    }

    fn postponed_variable(
        &self,
        shape: Shape,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
    ) -> Result<Tensor> {
        self.check_for(&shape, dtype)?;
        let constant = match self {
            Self::Zeros => Some(0.0),
            Self::Ones => Some(1.0),
            Self::Constant(options) => Some(options.val),
            _ => None,
        };
        let variable = fresh_filled(constant.unwrap_or(f64::NAN), shape, dtype, device)?.into_variable();
        if constant.is_none() {
            postpone(self, &variable, generator);
        }
        Ok(variable)
    }

    fn check_for(&self, shape: &Shape, dtype: DType) -> Result<()> {
        let name = self.name();
        self.check().map_err(|error| error.of(name))?;
        let extent = shape.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        if extent.is_none_or(|extent| extent > MAX_ELEMENTS) {
            bail!("{name}: the shape {:?} has more than the limit of {MAX_ELEMENTS} elements", shape.dims())
        }
        check_float(name, dtype)
    }

    /// The values, on the CPU.
    fn draw(&self, shape: Shape, dtype: DType, generator: &mut Generator) -> Result<Fresh> {
        let name = self.name();
        self.check_for(&shape, dtype)?;
        let sample = if dtype == DType::F64 { Sampler::<f64>::sample } else { Sampler::<f32>::sample };
        sample(self, shape, dtype, generator).map_err(|cause| Error::msg(format!("{name}: {cause}")))
    }

    /// Overwrites a `Var`, or any tensor with no gaps or repeats, in place: whatever holds it sees the new values.
    pub fn fill(&self, target: &Tensor, generator: &mut Generator) -> Result<()> {
        if is_postponed(target)? {
            self.check_for(target.shape(), target.dtype())?;
            postpone(self, target, generator);
            return Ok(());
        }
        overwrite(target, &self.draw(target.shape().clone(), target.dtype(), generator)?.into_tensor())
    }

    /// How PyTorch starts the weight of a linear or convolution layer: `U(−b, b)` with `b = 1 / √fan_in`.
    pub(crate) fn default_weight() -> Self {
        Self::KaimingUniform(KaimingOptions::default().a(5f64.sqrt()))
    }

    /// How PyTorch starts the bias of such a layer.
    pub(crate) fn default_bias(fan_in: usize) -> Self {
        let bound = if fan_in == 0 { 0.0 } else { 1.0 / (fan_in as f64).sqrt() };
        Self::Uniform(UniformOptions::default().a(-bound).b(bound))
    }
}

/// Fills a linear or convolution layer's tensors, as PyTorch does where no scheme is named.
pub(crate) fn fill_like_linear(
    (weight, init): (&Tensor, Option<&Init>),
    (bias, bias_init): (Option<&Tensor>, Option<&Init>),
    generator: &mut Generator,
) -> Result<()> {
    let (fan_in, _) = fan_in_and_fan_out(weight.shape())?;
    init.unwrap_or(&Init::default_weight()).fill(weight, generator)?;
    bias.map_or(Ok(()), |bias| bias_init.unwrap_or(&Init::default_bias(fan_in)).fill(bias, generator))
}

/// The values of one tensor while they are drawn. They start as zeros.
struct Sampler<'a, T> {
    values: Vec<T>,
    dims: &'a [usize],
    dtype: DType,
    generator: &'a mut Generator,
}

impl<T: Draw> Sampler<'_, T> {
    fn sample(init: &Init, shape: Shape, dtype: DType, generator: &mut Generator) -> Result<Fresh> {
        let mut sampler = Sampler { values: zeroed::<T>(shape.elem_count())?, dims: shape.dims(), dtype, generator };
        sampler.apply(init)?;
        let values = sampler.values;
        let as_f32 = values.iter().map(|value| value.to_f64() as f32);
        Ok(match dtype {
            DType::F16 => Fresh::from_vec(collected(as_f32.map(f16::from_f32))?, shape),
            DType::BF16 => Fresh::from_vec(collected(as_f32.map(bf16::from_f32))?, shape),
            _ => Fresh::from_vec(values, shape),
        })
    }

    fn apply(&mut self, init: &Init) -> Result<()> {
        match init {
            Init::KaimingUniform(options) => self.centred_uniform(self.kaiming_std(options)?)?,
            Init::KaimingNormal(options) => self.normal(0.0, self.kaiming_std(options)?),
            Init::XavierUniform(options) => self.centred_uniform(self.xavier_std(options)?)?,
            Init::XavierNormal(options) => self.normal(0.0, self.xavier_std(options)?),
            Init::Uniform(options) => self.uniform(options.a, options.b)?,
            Init::Normal(options) => self.normal(options.mean, options.std),
            Init::TruncNormal(options) => self.truncated_normal(*options)?,
            Init::Constant(options) => self.values.fill(T::from_f64(options.val)),
            Init::Dirac(options) => self.dirac(options.groups)?,
            Init::Orthogonal(options) => self.orthogonal(options.gain.value(None)?)?,
            Init::Sparse(options) => self.sparse(*options)?,
            Init::Ones => self.values.fill(T::one()),
            Init::Zeros => {}
            Init::Eye => {
                let (rows, columns) = self.matrix()?;
                for index in 0..rows.min(columns) {
                    self.values[index * columns + index] = T::one();
                }
            }
        }
        Ok(())
    }

    fn kaiming_std(&self, options: &KaimingOptions) -> Result<f64> {
        let (fan_in, fan_out) = fan_in_and_fan_out(self.dims)?;
        let fan = if options.mode == FanMode::FanIn { fan_in } else { fan_out };
        Ok(options.nonlinearity.value(Some(options.a))? / (fan.max(1) as f64).sqrt())
    }

    fn xavier_std(&self, options: &XavierOptions) -> Result<f64> {
        let (fan_in, fan_out) = fan_in_and_fan_out(self.dims)?;
        Ok(options.gain.value(None)? * (2.0 / (fan_in + fan_out).max(1) as f64).sqrt())
    }

    fn matrix(&self) -> Result<(usize, usize)> {
        let &[rows, columns] = self.dims else { bail!("the shape must have 2 dimensions, but is {:?}", self.dims) };
        Ok((rows, columns))
    }

    fn normal(&mut self, mean: f64, std: f64) {
        self.generator.fill_normal(&mut self.values, mean, std);
    }

    fn centred_uniform(&mut self, std: f64) -> Result<()> {
        let bound = 3f64.sqrt() * std;
        self.uniform(-bound, bound)
    }

    fn uniform(&mut self, low: f64, high: f64) -> Result<()> {
        let stored: fn(f64) -> f64 = match self.dtype {
            DType::F16 => |value| f16::from_f32(value as f32).into(),
            DType::BF16 => |value| bf16::from_f32(value as f32).into(),
            _ => |value| T::from_f64(value).to_f64(),
        };
        if ![low, high, high - low].map(stored).iter().all(|value| value.is_finite()) {
            bail!("the range from {low} to {high} is too wide for {}", self.dtype.as_str())
        }
        self.generator.fill_uniform(&mut self.values, low, high);
        if self.dtype != T::DTYPE {
            // Rounding to a half type must not reach the excluded bound either.
            let low = T::from_f64(low);
            let high = stored(high);
            for value in &mut self.values {
                if stored(value.to_f64()) == high {
                    *value = low;
                }
            }
        }
        Ok(())
    }

    /// Rejection sampling. Like PyTorch, it draws the whole tensor again in each round, from the normal if the
    /// bounds hold over 30% of it and otherwise from a uniform between them.
    fn truncated_normal(&mut self, TruncNormalOptions { mean, std, a, b }: TruncNormalOptions) -> Result<()> {
        const MIN_ACCEPTANCE: f64 = 1e-3;
        // At that rate, only rounding can keep an element pending so long.
        const MAX_ROUNDS: usize = 100_000;
        let score = |x: f64| (x - mean) / std;
        let weight_above = |x: f64| 0.5 * libm::erfc(score(x) * FRAC_1_SQRT_2);
        let from_normal = weight_above(a) - weight_above(b) > 0.3;
        let peak = score(mean.clamp(a, b));
        // The density falls from its peak within about this distance.
        let reach = std * (TAU.sqrt() / 2.0).min(1.0 / peak.abs());
        let fits = |x: f64| T::from_f64(x).to_f64().is_finite();
        let uniform_would_do = reach >= MIN_ACCEPTANCE * (b - a) && fits(b - a);
        if !from_normal && !uniform_would_do {
            bail!("N({mean}, {std}²) puts too little weight between a = {a} and b = {b}; narrow the bounds")
        }
        if !fits(mean.abs() + std) {
            bail!("a mean of {mean} and a std of {std} are too large for {}", self.dtype.as_str())
        }

        let mut drawn = zeroed::<T>(self.values.len())?;
        let mut chances = zeroed::<T>(if from_normal { 0 } else { drawn.len() })?;
        let mut pending = collected(0..drawn.len())?;
        for _ in 0..MAX_ROUNDS {
            if pending.is_empty() {
                return Ok(());
            }
            if from_normal {
                self.generator.fill_normal(&mut drawn, mean, std);
            } else {
                self.generator.fill_uniform(&mut drawn, a, b);
                self.generator.fill_uniform(&mut chances, 0.0, 1.0);
            }
            pending.retain(|&index| {
                self.values[index] = drawn[index];
                if from_normal {
                    return drawn[index] < T::from_f64(a) || drawn[index] > T::from_f64(b);
                }
                // A bound may round to the outside, and the test must still be one that can pass.
                let z = score(drawn[index].to_f64().clamp(a, b));
                libm::log(chances[index].to_f64()) > 0.5 * (peak - z) * (peak + z)
            });
        }
        bail!("in {}, no draw falls between a = {a} and b = {b}", self.dtype.as_str())
    }

    fn dirac(&mut self, groups: usize) -> Result<()> {
        if !(3..=5).contains(&self.dims.len()) {
            bail!("the shape must have 3, 4 or 5 dimensions, but is {:?}", self.dims)
        }
        let outputs = self.dims[0];
        let inputs = self.dims[1];
        let kernel = &self.dims[2..];
        if !outputs.is_multiple_of(groups) {
            bail!("groups ({groups}) must divide the {outputs} output channels")
        }
        if self.values.is_empty() {
            return Ok(());
        }
        let kernel_size = kernel.iter().product::<usize>();
        let per_group = outputs / groups;
        let centre = kernel.iter().fold(0, |offset, length| offset * length + length / 2);
        for output in 0..outputs {
            let input = output % per_group;
            if input < inputs {
                self.values[(output * inputs + input) * kernel_size + centre] = T::one();
            }
        }
        Ok(())
    }

    fn orthogonal(&mut self, gain: f64) -> Result<()> {
        let &[rows, _, ..] = self.dims else {
            bail!("the shape must have at least 2 dimensions, but is {:?}", self.dims)
        };
        if !self.values.is_empty() {
            self.normal(0.0, 1.0);
            let wide = collected(self.values.iter().map(|value| value.to_f64()))?;
            let matrix = Tensor::from_vec(wide, (rows, self.values.len() / rows), &Device::Cpu)?;
            self.values = elements(&scaled(&orthonormalise(&matrix)?, gain, DType::F64)?.into_tensor())?;
        }
        Ok(())
    }

    fn sparse(&mut self, SparseOptions { sparsity, std }: SparseOptions) -> Result<()> {
        let (rows, columns) = self.matrix()?;
        self.normal(0.0, std);
        if self.values.is_empty() {
            return Ok(());
        }
        let zeros_per_column = (sparsity * rows as f64).ceil() as usize;
        check_room(rows, DType::U32)?;
        for column in 0..columns {
            for row in self.generator.permutation(rows as u32).into_iter().take(zeros_per_column) {
                self.values[row as usize * columns + column] = T::zero();
            }
        }
        Ok(())
    }
}
