//! The parameters and buffers of a norm over channels.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

use crate::backend::cast;
use crate::init::Init;
use crate::layer::norm::reset_affine;
use crate::layer::parameter::parameter;
use crate::ops::{ChannelNorm, Running};
use crate::random::Generator;
use crate::tensor::{check_float, overwrite, parameters};
use crate::tree::{Field, FieldKind, Visitor, VisitorMut};

const COUNTER: &str = "num_batches_tracked";

/// Which tensors a layer has.
#[derive(Clone, Copy)]
pub struct TensorSpec {
    pub channels: usize,
    pub affine: bool,
    /// It counts only with `affine`.
    pub bias: bool,
    pub statistics: bool,
}

impl TensorSpec {
    pub fn elements(self) -> usize {
        let vectors =
            usize::from(self.affine) + usize::from(self.affine && self.bias) + 2 * usize::from(self.statistics);
        self.channels.saturating_mul(vectors)
    }

    pub fn build(self, name: &str, dtype: DType, device: &Device) -> Result<Tensors> {
        check_float(name, dtype)?;
        let constant = |_: &str, init: Init| parameter(&init, self.channels, dtype, device, &mut Generator::new(0));
        self.gather(constant, || Tensor::zeros((), DType::I64, device))
    }

    /// A file needn't have the count of batches, which then starts at zero.
    pub fn build_from(self, builder: VarBuilder) -> Result<Tensors> {
        let get = |name: &str, init: Init| {
            builder.get_with_hints(self.channels, name, candle_nn::Init::Const(f64::from(init == Init::Ones)))
        };
        let counter = || match builder.get_with_hints_dtype((), COUNTER, candle_nn::Init::Const(0.0), DType::I64) {
            // It stays shared, as the other buffers do.
            Ok(variable) if variable.is_variable() => Ok(variable.detach()),
            // A copy, because training counts in place.
            Ok(stored) => stored.affine(1.0, 0.0),
            Err(_) if !builder.contains_tensor(COUNTER) => Tensor::zeros((), DType::I64, builder.device()),
            Err(error) => Err(error),
        };
        self.gather(get, counter)
    }

    fn gather(
        self,
        get: impl Fn(&str, Init) -> Result<Tensor>,
        counter: impl Fn() -> Result<Tensor>,
    ) -> Result<Tensors> {
        // A variable stays shared, so that a `VarMap` saves what training has made of it. Other tensors are copied.
        let buffer = |name: &str, init: Init| -> Result<Tensor> {
            let values = get(name, init)?;
            if values.is_variable() { Ok(values.detach()) } else { Ok(cast(&values, values.dtype())?.into_tensor()) }
        };
        let weight = if self.affine { Some(get("weight", Init::Ones)?) } else { None };
        let bias = if self.affine && self.bias { Some(get("bias", Init::Zeros)?) } else { None };
        parameters::register(weight.iter().chain(&bias));
        let statistics = if self.statistics {
            let mean = buffer("running_mean", Init::Zeros)?;
            let variance = buffer("running_var", Init::Ones)?;
            Some(Statistics { mean, variance, batches: counter()? })
        } else {
            None
        };
        Ok(Tensors { weight, bias, statistics, borrows_statistics: false, spans_ranks: false })
    }
}

#[derive(Clone, Debug)]
pub struct Statistics {
    pub mean: Tensor,
    pub variance: Tensor,
    pub batches: Tensor,
}

#[derive(Clone, Debug)]
pub struct Tensors {
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub statistics: Option<Statistics>,
    pub borrows_statistics: bool,
    /// Whether a BatchNorm has been converted to take the statistics of all ranks.
    pub spans_ranks: bool,
}

impl Tensors {
    pub fn running(&self, momentum: Option<f64>) -> Option<Running<'_>> {
        let Statistics { mean, variance, batches } = self.statistics.as_ref()?;
        Some(Running { mean, variance, batches: Some(batches), momentum, is_updated: !self.borrows_statistics })
    }

    pub fn batch_norm(&self, name: &'static str, momentum: Option<f64>, eps: f64, training: bool) -> ChannelNorm<'_> {
        let (weight, bias) = (self.weight.as_ref(), self.bias.as_ref());
        ChannelNorm { name, groups: None, weight, bias, running: self.running(momentum), training, eps, centred: true }
    }

    pub fn reset(&self, generator: &mut Generator) -> Result<()> {
        reset_affine(self.weight.as_ref(), self.bias.as_ref(), generator)?;
        let Some(Statistics { mean, variance, batches }) = &self.statistics else { return Ok(()) };
        Init::Ones.fill(variance, generator)?;
        Init::Zeros.fill(mean, generator)?;
        overwrite(batches, &Tensor::new(0i64, &Device::Cpu)?)
    }
}

/// They are members of the layer itself, under PyTorch's names.
impl Field for Tensors {
    fn visit_field<'a>(&'a self, _: &str, _: FieldKind, visitor: Visitor<'_, 'a>) {
        self.weight.visit_field("weight", FieldKind::Parameter, visitor);
        self.bias.visit_field("bias", FieldKind::Parameter, visitor);
        if let Some(Statistics { mean, variance, batches }) = &self.statistics {
            for (name, buffer) in [("running_mean", mean), ("running_var", variance), (COUNTER, batches)] {
                buffer.visit_field(name, FieldKind::Buffer, visitor);
            }
        }
    }

    fn visit_field_mut(&mut self, _: &str, _: FieldKind, visitor: VisitorMut) -> Result<()> {
        self.weight.visit_field_mut("weight", FieldKind::Parameter, visitor)?;
        self.bias.visit_field_mut("bias", FieldKind::Parameter, visitor)?;
        let Some(Statistics { mean, variance, batches }) = &mut self.statistics else { return Ok(()) };
        for (name, buffer) in [("running_mean", mean), ("running_var", variance), (COUNTER, batches)] {
            buffer.visit_field_mut(name, FieldKind::Buffer, visitor)?;
        }
        Ok(())
    }
}
