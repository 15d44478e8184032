//! Seeded random tensors. They are drawn on the host, so a seed gives the same numbers on every device.

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};

use crate::init::{Init, NormalOptions, UniformOptions};
use crate::random::Generator;
use crate::tensor::{broadcast_shape, check_float, elements, reserve, upload, with_size};

/// Uniform numbers from `[0, 1)`. In f32 and f64 they are those that `torch.rand` draws from the same seed.
pub fn rand(shape: impl Into<Shape>, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Tensor> {
    draw("rand", Init::Uniform(UniformOptions::default()), shape.into(), dtype, device, generator)
}

/// Standard normal numbers. In f32 and f64 they are those that `torch.randn` draws from the same seed.
pub fn randn(shape: impl Into<Shape>, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Tensor> {
    draw("randn", Init::Normal(NormalOptions::default()), shape.into(), dtype, device, generator)
}

fn draw(
    name: &str,
    init: Init,
    shape: Shape,
    dtype: DType,
    device: &Device,
    generator: &mut Generator,
) -> Result<Tensor> {
    check_float(name, dtype)?;
    init.sample(shape, dtype, device, generator).map_err(|cause| Error::msg(format!("{name}: {cause}")))
}

/// For a vector of `weights`, or each row of a matrix of them, `samples` ids in u32. Each is drawn with a chance in
/// proportion to its weight, and without `replacement` at most once. On a GPU the host waits for the weights.
pub fn multinomial(weights: &Tensor, samples: usize, replacement: bool, generator: &mut Generator) -> Result<Tensor> {
    const NAME: &str = "multinomial";
    check_float(NAME, weights.dtype())?;
    let (&[classes @ 1..=0xffff_ffff] | &[_, classes @ 1..=0xffff_ffff]) = weights.dims() else {
        bail!("{NAME}: the weights must be a vector or a matrix with some classes, but have shape {:?}", weights.dims())
    };
    if samples == 0 {
        bail!("{NAME}: there must be at least one sample")
    }
    let shape = broadcast_shape(NAME, &[&with_size(weights.dims(), weights.rank() - 1, samples)])?;
    let all = elements::<f64>(weights)?;
    if let Some(weight) = all.iter().find(|weight| !(0.0..f64::INFINITY).contains(weight)) {
        bail!("{NAME}: the weights must be finite and not negative, but one is {weight}")
    }
    let needed = if replacement { 1 } else { samples };
    if let Some(row) = all.chunks(classes).position(|row| row.iter().filter(|&&weight| weight > 0.0).count() < needed) {
        bail!("{NAME}: row {row} needs at least {needed} weights above 0")
    }

    let mut ids = reserve(shape.elem_count()).map_err(|cause| Error::msg(format!("{NAME}: {cause}")))?;
    for row in all.chunks(classes) {
        let draw = if replacement { with_replacement } else { without_replacement };
        draw(row, samples, generator, &mut ids);
    }
    upload(&Tensor::from_vec(ids, shape, &Device::Cpu)?, weights.device())
}

fn uniform(generator: &mut Generator) -> f64 {
    let mut value = [0.0];
    generator.fill_uniform(&mut value, 0.0, 1.0);
    value[0]
}

fn with_replacement(weights: &[f64], samples: usize, generator: &mut Generator, ids: &mut Vec<u32>) {
    // As shares of the largest, so that their sum can't overflow.
    let largest = weights.iter().copied().fold(0.0, f64::max);
    let mut total = 0.0;
    let ends = Vec::from_iter(weights.iter().map(|weight| {
        total += weight / largest;
        total
    }));
    for _ in 0..samples {
        let point = uniform(generator) * total;
        ids.push(ends.partition_point(|&end| end <= point) as u32);
    }
}

/// Each class waits for an exponential time at the rate of its weight, and the first to come are the samples.
fn without_replacement(weights: &[f64], samples: usize, generator: &mut Generator, ids: &mut Vec<u32>) {
    let possible = weights.iter().zip(0..).filter(|(weight, _)| **weight > 0.0);
    let log_time = |weight: f64, uniform: f64| libm::log(-libm::log1p(-uniform)) - libm::log(weight);
    let mut times = Vec::from_iter(possible.map(|(&weight, id)| (log_time(weight, uniform(generator)), id)));
    let by_time = |a: &(f64, u32), b: &(f64, u32)| a.0.total_cmp(&b.0);
    times.select_nth_unstable_by(samples - 1, by_time);
    times[..samples].sort_by(by_time);
    ids.extend(times[..samples].iter().map(|&(_, id)| id));
}
