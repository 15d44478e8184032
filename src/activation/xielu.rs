//! xIELU, the activation of the Apertus models.

use candle_core::op::CmpOp;
use candle_core::{Device, Module, Result, Tensor};

use super::sigmoid::{SoftplusOptions, softplus};
use crate::config::{Options, options, require};
use crate::ops::{Argument, add, compare, expm1, masked_fill, minimum, mul, reshape, sub, to_dtype, where_cond, widen};
use crate::random::Generator;
use crate::tensor::{check_same_device, overwrite, parameters, variable_from};
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

const NAME: &str = "xielu";

options! {
    /// The options of [`XIELU`]. They give its tensors' first values.
    #[derive(Copy)]
    XIELUOptions {
        /// The factor of the square.
        alpha_p_init: f64 = 0.8,
        /// The factor of the exponential.
        alpha_n_init: f64 = 0.8,
        /// The slope at 0.
        beta: f64 = 0.5,
        /// The largest input that the exponential gets.
        eps: f64 = -1e-6,
    }
    check {
        require!(alpha_p_init > 0.0 && alpha_p_init.is_finite(), alpha_p_init, "finite and more than 0");
        require!(beta.is_finite(), beta, "finite");
        require!(alpha_n_init > beta && alpha_n_init.is_finite(), alpha_n_init, "finite and more than beta ({beta})");
    }
}

impl XIELUOptions {
    /// Those of `alpha_p`, `alpha_n`, `beta` and `eps`.
    fn first_values(&self) -> [f64; 4] {
        let inverse_softplus = |y: f64| y + libm::log(-libm::expm1(-y));
        [inverse_softplus(self.alpha_p_init), inverse_softplus(self.alpha_n_init - self.beta), self.beta, self.eps]
    }
}

/// `p·x² + beta·x` if `x > 0`, and otherwise `n·(e^min(x, eps) − 1 − x) + beta·x`, as `transformers` has it.
///
/// It learns `alpha_p` and `alpha_n`, where `p = softplus(alpha_p)` and `n = beta + softplus(alpha_n)`. `beta` and `eps`
/// are buffers. All start as f32 on the CPU, like a [`PReLU`](super::PReLU)'s weight.
#[derive(Clone, Debug)]
pub struct XIELU {
    options: XIELUOptions,
    alpha_p: Tensor,
    alpha_n: Tensor,
    beta: Tensor,
    eps: Tensor,
    mode: Mode,
}

impl XIELU {
    /// A module with these options, if they are valid.
    pub fn new(options: XIELUOptions) -> Result<Self> {
        let options = options.checked("XIELU")?;
        let [alpha_p, alpha_n, beta, eps] = options.first_values().map(|value| Tensor::new(value as f32, &Device::Cpu));
        let [alpha_p, alpha_n] = [variable_from(&alpha_p?.reshape(1)?)?, variable_from(&alpha_n?.reshape(1)?)?];
        parameters::register([&alpha_p, &alpha_n]);
        Ok(Self { options, alpha_p, alpha_n, beta: beta?, eps: eps?, mode: Mode::default() })
    }

    /// The options.
    pub fn options(&self) -> &XIELUOptions {
        &self.options
    }

    fn tensors(&self) -> [&Tensor; 4] {
        [&self.alpha_p, &self.alpha_n, &self.beta, &self.eps]
    }
}

impl Default for XIELU {
    fn default() -> Self {
        Self::new(XIELUOptions::default()).expect("the default options are valid")
    }
}

/// Compares the options.
impl PartialEq for XIELU {
    fn eq(&self, other: &Self) -> bool {
        self.options == other.options
    }
}

impl Module for XIELU {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        check_same_device(NAME, ("input", x), ("layer", &self.alpha_p))?;
        let wide = widen(NAME, x)?;
        let [alpha_p, alpha_n, beta, eps] = self.tensors().map(|tensor| reshape(&to_dtype(tensor, wide.dtype())?, ()));
        let positive = |alpha: Tensor| softplus(&alpha, SoftplusOptions::default());
        let (curvature, fall, beta) = (positive(alpha_p?)?, positive(alpha_n?)?, beta?);

        // Each side sees zeros in place of the other's inputs, so an infinite one can't spoil its gradient.
        let is_positive = compare(&wide, Argument::Number(0.0), CmpOp::Gt)?;
        let above = where_cond(&is_positive, &wide, 0.0)?;
        let below = masked_fill(&wide, &is_positive, 0.0)?;
        let rising = mul(&above, add(&mul(&above, curvature)?, &beta)?)?;
        let exponential = mul(&expm1(&minimum(&below, eps?)?)?, add(&fall, beta)?)?;
        to_dtype(&where_cond(&is_positive, rising, sub(&exponential, mul(&below, fall)?)?)?, x.dtype())
    }
}

impl Layer for XIELU {
    stored_mode!();
    crate::impl_layer!(@members alpha_p: Parameter, alpha_n: Parameter, beta: Buffer, eps: Buffer,);

    fn own_settings(&self) -> String {
        self.options.describe()
    }

    fn reset_own(&mut self, _: &mut Generator) -> Result<()> {
        let mut pairs = self.tensors().into_iter().zip(self.options.first_values());
        pairs.try_for_each(|(tensor, value)| overwrite(tensor, &Tensor::full(value, tensor.shape(), &Device::Cpu)?))
    }
}

display_as_layer!(XIELU);
