//! A user's own formula as a module.

use candle_core::{Module, Result, Tensor};

use super::any::gain_of;
use crate::config::{Json, Setting};
use crate::formula::Formula;
use crate::ops::Unary;
use crate::tree::{Layer, Mode, display_as_layer, stored_mode};

/// The module of a [`Formula`], with fused forward and backward kernels for every device.
///
/// ```
/// use candle_core::{Device, Module, Tensor};
/// use candle_layers::{Custom, Formula, Real, check_gradient};
///
/// struct Snake;
///
/// impl Formula<1> for Snake {
///     const NAME: &str = "Snake";
///     const OPTIONS: [&str; 1] = ["a"];
///
///     #[inline(always)]
///     fn value<R: Real>(x: R, [a]: [R; 1]) -> R {
///         x + (a * x).sin().square() / a
///     }
/// }
///
/// let snake = Custom::new(Snake, [2.0])?;
/// assert_eq!(snake.to_string(), "Snake(a=2)");
/// check_gradient(&snake, &Tensor::new(&[-1.5f32, 0.0, 0.7], &Device::Cpu)?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Custom {
    name: &'static str,
    options: Vec<(&'static str, f64)>,
    call: Unary,
    inplace: bool,
    mode: Mode,
}

impl Custom {
    /// The module of `formula` with these options, none of which may be NaN. All options share one compiled kernel.
    pub fn new<F: Formula<N>, const N: usize>(_formula: F, options: [f64; N]) -> Result<Self> {
        let named: Vec<_> = F::OPTIONS.into_iter().zip(options).collect();
        for (name, value) in &named {
            value.check().map_err(|error| error.within(name).of(F::NAME))?;
        }
        Ok(Self {
            name: F::NAME,
            options: named,
            call: Unary::new::<F, N>(options),
            inplace: false,
            mode: Mode::default(),
        })
    }

    /// PyTorch's flag. It changes nothing here: the input is never overwritten.
    #[must_use]
    pub fn inplace(self, inplace: bool) -> Self {
        Self { inplace, ..self }
    }

    /// The names and values of the options.
    pub fn options(&self) -> &[(&'static str, f64)] {
        &self.options
    }

    /// The gain for Kaiming and Xavier initialisation, as [`Activation::gain`](crate::Activation::gain) defines it.
    pub fn gain(&self) -> Result<f64> {
        gain_of(self.call, self)
    }
}

impl Module for Custom {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.call.apply(x)
    }
}

impl Layer for Custom {
    stored_mode!();

    fn name(&self) -> String {
        self.name.into()
    }

    fn own_settings(&self) -> String {
        let options = self.options.iter().map(|&(name, value)| format!("{name}={}", Json::Number(value)));
        options.chain(self.inplace.then(|| "inplace=true".into())).collect::<Vec<_>>().join(", ")
    }

    fn next_call(&self, _: bool) -> Option<Unary> {
        Some(self.call)
    }
}

display_as_layer!(Custom);

impl std::fmt::Debug for Custom {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
