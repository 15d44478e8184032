//! The layer that is linear in each of two inputs.

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::parameter::{parameter, stored_parameter};
use crate::config::{Options, options, require};
use crate::init::Init;
use crate::ops::{add, linear, mul_as, reshape, to_dtype, widen};
use crate::random::Generator;
use crate::tensor::{check_same_device, check_same_dtype};
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

const NAME: &str = "bilinear";

options! {
    /// The options of a [`Bilinear`].
    #[derive(Copy)]
    BilinearOptions(
        /// The last size of the first input.
        in1_features: usize,
        /// The last size of the second.
        in2_features: usize,
        /// The last size of the output.
        out_features: usize,
    ) {
        /// Whether there is a bias.
        bias: bool = true,
    }
    check { require!(in1_features > 0, in1_features, "at least 1"); }
}

impl BilinearOptions {
    /// A new layer, with every parameter drawn from `U(−1/√in1_features, 1/√in1_features)`.
    pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Bilinear> {
        self.make(|_, shape| parameter(&self.init(), shape, dtype, device, generator))
    }

    /// A layer around the tensors of `builder`.
    pub fn build_from(&self, builder: VarBuilder) -> Result<Bilinear> {
        self.make(|name, shape| stored_parameter(&builder, name, shape, &self.init()))
    }

    fn init(&self) -> Init {
        Init::default_bias(self.in1_features)
    }

    fn make(&self, mut make: impl FnMut(&str, Vec<usize>) -> Result<Tensor>) -> Result<Bilinear> {
        let options = self.checked("Bilinear")?;
        let weight = make("weight", vec![self.out_features, self.in1_features, self.in2_features])?;
        let bias = self.bias.then(|| make("bias", vec![self.out_features])).transpose()?;
        Ok(Bilinear { options, weight, bias, mode: Mode::default() })
    }
}

/// `x1ᵀ · weight[k] · x2 + bias[k]` for each output `k`, over the last dimensions of two inputs.
#[derive(Clone, Debug)]
pub struct Bilinear {
    options: BilinearOptions,
    weight: Tensor,
    bias: Option<Tensor>,
    mode: Mode,
}

impl Bilinear {
    /// The options.
    pub fn options(&self) -> &BilinearOptions {
        &self.options
    }

    /// The weight, of shape `(out_features, in1_features, in2_features)`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// The output, for inputs whose shapes differ at most in their last sizes.
    pub fn forward(&self, x1: &Tensor, x2: &Tensor) -> Result<Tensor> {
        bilinear(x1, x2, &self.weight, self.bias())
    }
}

/// The forward pass of a [`Bilinear`] with these tensors.
pub fn bilinear(x1: &Tensor, x2: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let &[outputs, first, second] = weight.dims() else {
        bail!("{NAME}: the weight must have 3 dimensions, but has shape {:?}", weight.dims())
    };
    let batch = &x1.dims()[..x1.rank().saturating_sub(1)];
    let expected = [
        ("first input", Some(x1), [batch, &[first]].concat()),
        ("second input", Some(x2), [batch, &[second]].concat()),
        ("bias", bias, vec![outputs]),
    ];
    for (role, tensor, shape) in expected {
        let Some(tensor) = tensor else { continue };
        if tensor.dims() != shape {
            bail!("{NAME}: the {role} must have shape {shape:?}, but has {:?}", tensor.dims())
        }
        check_same_dtype(NAME, ("weight", weight), (role, tensor))?;
        check_same_device(NAME, ("weight", weight), (role, tensor))?;
    }

    let rows = batch.iter().product();
    let by_second = linear(&widen(NAME, x2)?, &reshape(&widen(NAME, weight)?, (outputs * first, second))?, None)?;
    let by_second = reshape(&by_second, (rows, outputs, first))?;
    let sums = mul_as(&by_second, &reshape(x1, (rows, 1, first))?, &(rows, outputs, 1).into(), by_second.dtype())?;
    let mut y = reshape(&sums, [batch, &[outputs]].concat())?;
    if let Some(bias) = bias {
        y = add(&y, widen(NAME, bias)?)?;
    }
    to_dtype(&y, x1.dtype())
}

impl Layer for Bilinear {
    stored_mode!();
    crate::impl_layer!(@members weight: Parameter, bias: Parameter,);

    fn own_settings(&self) -> String {
        self.options.describe()
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        let init = self.options.init();
        std::iter::once(&self.weight).chain(&self.bias).try_for_each(|tensor| init.fill(tensor, generator))
    }
}

display_as_layer!(Bilinear);
