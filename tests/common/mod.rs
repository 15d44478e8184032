//! What the tests and `check_device` share: the table of ops, layouts, devices and comparisons.

#![allow(dead_code, reason = "each user takes a part")]

pub mod bounds;
pub mod checks;
pub mod functions;
pub mod layers;
pub mod line;
pub mod maker;
pub mod models;
pub mod quantized;
pub mod recipe;
pub mod step;
pub mod table;
pub mod tilings;
pub mod transformers;
pub mod vision;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_layers::{Generator, Init, NormalOptions};
use table::Op;

pub const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// Every device that the build has. A feature whose device is missing is a failure, not a skip.
pub fn devices() -> Vec<Device> {
    // Opening a GPU loads candle's kernels again. Its handles belong to one thread's stream.
    thread_local!(static DEVICES: Vec<Device> = open_devices());
    DEVICES.with(Vec::clone)
}

fn open_devices() -> Vec<Device> {
    vec![
        Device::Cpu,
        #[cfg(feature = "cuda")]
        Device::new_cuda(0).expect("the cuda feature is on, so there must be a CUDA device"),
        #[cfg(feature = "metal")]
        Device::new_metal(0).expect("the metal feature is on, so there must be a Metal device"),
    ]
}

/// Each device with each float dtype that it has.
pub fn targets() -> Vec<(Device, DType)> {
    let pairs = devices().into_iter().flat_map(|device| FLOATS.map(|dtype| (device.clone(), dtype)));
    pairs.filter(|(device, dtype)| computes_in(device, *dtype)).collect()
}

/// Metal has no f64, and candle has no bf16 kernels below sm_80.
pub fn computes_in(device: &Device, dtype: DType) -> bool {
    match (device, dtype) {
        (Device::Metal(_), DType::F64) => false,
        #[cfg(feature = "cuda")]
        (Device::Cuda(device), DType::BF16) => {
            !matches!(device.cuda_stream().context().compute_capability(), Ok((..8, _)))
        }
        _ => true,
    }
}

/// The gap between 1 and the next value.
pub fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => half::f16::EPSILON.into(),
        _ => half::bf16::EPSILON.into(),
    }
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    if tensor.elem_count() == 0 {
        return Vec::new();
    }
    let on_host = tensor.detach().to_device(&Device::Cpu).unwrap();
    on_host.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

/// Casts on the host, where every dtype exists.
pub fn place(tensor: &Tensor, device: &Device, dtype: DType) -> Tensor {
    tensor.to_dtype(dtype).unwrap().to_device(device).unwrap()
}

pub fn vector(values: &[f64], device: &Device, dtype: DType) -> Tensor {
    place(&Tensor::new(values, &Device::Cpu).unwrap(), device, dtype)
}

pub fn random(shape: impl Into<Shape>, seed: u64) -> Tensor {
    Init::Normal(NormalOptions::default()).sample(shape, DType::F32, &Device::Cpu, &mut Generator::new(seed)).unwrap()
}

/// Fails unless each value is within `absolute + relative · |expected|`. NaN equals NaN.
pub fn check_close(actual: &[f64], expected: &[f64], relative: f64, absolute: f64) -> Result<()> {
    ensure!(actual.len() == expected.len(), "{} values, but expected {}", actual.len(), expected.len());
    for (index, (&a, &e)) in actual.iter().zip(expected).enumerate() {
        let close =
            a == e || (a.is_nan() && e.is_nan()) || (e.is_finite() && (a - e).abs() <= absolute + relative * e.abs());
        ensure!(close, "element {index} is {a:e}, but expected {e:e}");
    }
    Ok(())
}

pub fn largest(values: &[f64]) -> f64 {
    values.iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| largest.max(value.abs()))
}

/// The output, and then each input's gradient through `Tensor::backward`, given the output's.
pub fn through_autograd(
    run: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
    inputs: &[Tensor],
    upstream: &Tensor,
) -> Result<Vec<Tensor>> {
    let variables: Vec<Tensor> =
        inputs.iter().map(|input| Ok(Var::from_tensor(input)?.into_inner())).collect::<Result<_>>()?;
    let output = run(&variables)?;
    let gradients = output.broadcast_mul(&upstream.to_dtype(output.dtype())?)?.backward()?;
    let gradient =
        |variable| gradients.get(variable).cloned().ok_or_else(|| anyhow::anyhow!("an input got no gradient"));
    std::iter::once(Ok(output)).chain(variables.iter().map(gradient)).collect()
}

/// A way to store a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Contiguous,
    /// Contiguous, but starting at an address that is not aligned.
    Offset,
    /// With gaps between the rows, which stay aligned.
    Narrowed,
    /// With the last two dimensions swapped in memory.
    Transposed,
    /// With all dimensions in reverse order in memory.
    Reversed,
    /// The first slice along dimension 0, repeated without being stored again. It changes the values.
    Broadcast,
}

pub const LAYOUTS: [Layout; 6] =
    [Layout::Contiguous, Layout::Offset, Layout::Narrowed, Layout::Transposed, Layout::Reversed, Layout::Broadcast];

impl Layout {
    /// Autograd tracks the result if it tracks `x`.
    pub fn store(self, x: &Tensor) -> candle_core::Result<Tensor> {
        let Some(last) = x.rank().checked_sub(1) else { return Ok(x.clone()) };
        let reversed: Vec<usize> = (0..x.rank()).rev().collect();
        match self {
            Self::Contiguous => x.contiguous(),
            Self::Offset => x.flatten_all()?.pad_with_zeros(0, 1, 0)?.narrow(0, 1, x.elem_count())?.reshape(x.shape()),
            Self::Narrowed => x.pad_with_zeros(last, 8, 8)?.contiguous()?.narrow(last, 8, x.dim(last)?),
            Self::Transposed => {
                x.transpose(last.saturating_sub(1), last)?.contiguous()?.transpose(last.saturating_sub(1), last)
            }
            Self::Reversed => x.permute(&reversed[..])?.contiguous()?.permute(reversed),
            Self::Broadcast => x.narrow(0, 0, 1)?.contiguous()?.broadcast_as(x.shape()),
        }
    }
}

/// One run of an op, on seeded inputs that are the same on every device.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub shape: [usize; 3],
    pub dtype: DType,
    pub layout: Layout,
    /// Whether to copy each tensor back to contiguous storage, to have the same values in the plain layout.
    pub compacted: bool,
    pub seed: u64,
    /// The one input that is tracked, for which most ops have another kernel. Otherwise all are.
    pub only_tracked: Option<usize>,
}

impl Trial {
    pub fn new(shape: [usize; 3], dtype: DType, layout: Layout) -> Self {
        Self { shape, dtype, layout, compacted: false, seed: 0, only_tracked: None }
    }

    /// The output and each tracked input's gradient. The backward kernels get the upstream gradient in the layout too.
    pub fn run(self, op: &Op, device: &Device) -> Result<Vec<Vec<f64>>> {
        let arrange = |tensor: Tensor| -> Result<Tensor> {
            let stored = self.layout.store(&tensor)?;
            Ok(if self.compacted { stored.force_contiguous()? } else { stored })
        };
        let is_tracked = |index: usize| self.only_tracked.is_none_or(|only| only == index);
        let input = |(index, input): (usize, &table::Input)| {
            // Weights are small, so that sums over a row stay near 1.
            let scale = if matches!(input, table::Input::Square) { 1.0 / (self.shape[2] as f64).sqrt() } else { 2.0 };
            let values = (random(input.shape(&self.shape), 100 * self.seed + index as u64) * scale)?;
            let placed = place(&values, device, self.dtype);
            arrange(if is_tracked(index) { Var::from_tensor(&placed)?.into_inner() } else { placed })
        };
        let inputs: Vec<Tensor> = op.inputs.iter().enumerate().map(input).collect::<Result<_>>()?;
        let (output, backward) = candle_layers::testing::isolate_backward(|| (op.run)(&inputs))?;
        let gradients = backward(&arrange(place(&random(output.shape(), 100 * self.seed + 99), device, self.dtype))?)?;
        let tracked = (0..inputs.len()).filter(|&index| is_tracked(index)).count();
        ensure!(gradients.iter().flatten().count() == tracked, "the gradients are not those of the tracked inputs");
        Ok(std::iter::once(&output).chain(gradients.iter().flatten()).map(values).collect())
    }
}

/// The message of an error, which there must be.
pub fn message<T, E: std::fmt::Display>(result: std::result::Result<T, E>) -> String {
    result.map(drop).expect_err("this should have been refused").to_string()
}

/// Asserts that an error's message has each of some phrases.
#[track_caller]
pub fn assert_refused<T, E: std::fmt::Display>(result: std::result::Result<T, E>, phrases: &[&str]) {
    let message = message(result);
    let first_lines = message.split("   0: ").next().unwrap();
    for phrase in phrases {
        assert!(first_lines.contains(phrase), "{phrase:?} is not in: {first_lines}");
    }
}

/// One of PyTorch's answers, from the file that `tests/pytorch/write_answers.py` writes.
pub fn answer(name: &str) -> Tensor {
    find_answer(name).unwrap_or_else(|| panic!("no answer for {name}; run tests/pytorch/write_answers.py"))
}

pub fn find_answer(name: &str) -> Option<Tensor> {
    use std::collections::HashMap;
    use std::sync::LazyLock;

    static ANSWERS: LazyLock<HashMap<String, Tensor>> =
        LazyLock::new(|| candle_core::safetensors::load("tests/data/pytorch.safetensors", &Device::Cpu).unwrap());
    ANSWERS.get(name).cloned()
}

/// The size of a file, or of all those below a folder.
pub fn bytes_in(path: &std::path::Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| bytes_in(&entry.unwrap().path())).sum(),
        Err(_) => path.metadata().unwrap().len(),
    }
}
