//! The enum over all activations.

use std::fmt::Display;

use candle_core::{Device, ModuleT, Result, Tensor, bail};

use super::exponential::*;
use super::gated::*;
use super::gelu::*;
use super::piecewise::*;
use super::prelu::PReLU;
use super::random::RReLU;
use super::sigmoid::*;
use super::softmax::*;
use super::xielu::XIELU;
use crate::config::{Checked, Invalid, Json, Setting, same_name};
use crate::ops::{Unary, mul};
use crate::tensor::elements;
use crate::tree::{Layer, display_as_layer};

macro_rules! activations {
    ($($name:ident = $tag:literal,)*) => {
        /// Any built-in activation.
        ///
        /// It reads from `{"type": "leaky_relu", "negative_slope": 0.2}`, or from a bare name: PyTorch's function or
        /// class name, or Hugging Face's `hidden_act`, in any letter case. So it can be a field of a model's config.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Activation {
            $(#[doc = concat!("`\"", $tag, "\"`")] $name($name),)*
        }

        $(impl From<$name> for Activation {
            fn from(module: $name) -> Self {
                Self::$name(module)
            }
        })*

        impl Activation {
            pub(crate) const TYPES: &[&str] = &[$($tag),*];

            /// `None` if no activation has that name.
            pub(super) fn from_fields(name: &str, fields: Json) -> Option<Checked<Self>> {
                $(if same_name(name, $tag) || same_name(name, stringify!($name)) {
                    let module = Setting::read(fields).and_then(|options| $name::new(options).map_err(Invalid::new));
                    return Some(module.map(Self::$name));
                })*
                None
            }

            pub(crate) fn type_name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $tag,)*
                }
            }

            pub(super) fn options(&self) -> &dyn Setting {
                match self {
                    $(Self::$name(module) => module.options(),)*
                }
            }

            /// The activation that `layer` is, if it is one.
            pub(crate) fn from_layer(layer: &dyn Layer) -> Option<Self> {
                None$(.or_else(|| layer.downcast_ref().cloned().map(Self::$name)))*
            }
        }

        impl ModuleT for Activation {
            fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
                match self {
                    $(Self::$name(module) => module.forward_t(x, train),)*
                }
            }
        }

        impl Layer for Activation {
            fn wrapped(&self) -> Option<&dyn Layer> {
                match self {
                    $(Self::$name(module) => Some(module),)*
                }
            }

            fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
                match self {
                    $(Self::$name(module) => Some(module),)*
                }
            }
        }
    };
}

activations! {
    CELU = "celu",
    ELU = "elu",
    GeGLU = "geglu",
    GELU = "gelu",
    GELU10 = "gelu_10",
    GLU = "glu",
    Hardshrink = "hardshrink",
    Hardsigmoid = "hardsigmoid",
    Hardswish = "hardswish",
    Hardtanh = "hardtanh",
    Identity = "identity",
    Laplace = "laplace",
    LeakyReLU = "leaky_relu",
    LogSigmoid = "logsigmoid",
    LogSoftmax = "log_softmax",
    Mish = "mish",
    PReLU = "prelu",
    QuickGELU = "quick_gelu",
    ReGLU = "reglu",
    ReLU = "relu",
    ReLU6 = "relu6",
    RReLU = "rrelu",
    SELU = "selu",
    Sigmoid = "sigmoid",
    SiLU = "silu",
    Softmax = "softmax",
    Softmax2d = "softmax2d",
    Softmin = "softmin",
    Softplus = "softplus",
    Softshrink = "softshrink",
    Softsign = "softsign",
    SqrtSoftplus = "sqrtsoftplus",
    SquaredReLU = "relu2",
    SwiGLU = "swiglu",
    Tanh = "tanh",
    Tanhshrink = "tanhshrink",
    Threshold = "threshold",
    XIELU = "xielu",
}

display_as_layer!(Activation);

impl Activation {
    /// The forward pass in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, self.is_training())
    }

    /// `self(gate) · up`, as in a Llama block. It is one kernel for SiLU, GELU, ReLU and Sigmoid.
    pub fn gated(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        match self {
            Self::SiLU(_) => swiglu_pair(gate, up),
            Self::GELU(module) => geglu_pair(gate, up, *module.options()),
            Self::ReLU(_) => reglu_pair(gate, up),
            Self::Sigmoid(_) => glu_pair(gate, up),
            _ => {
                let opened = match self.next_call(self.is_training()) {
                    Some(call) => call.apply(gate)?,
                    None => self.forward(gate)?,
                };
                if opened.shape() != up.shape() {
                    bail!("{self}: the gate has shape {:?} but the other input has {:?}", opened.dims(), up.dims())
                }
                mul(&opened, up)
            }
        }
    }

    /// `1 / √E[f(z)²]` for a standard normal `z`: the gain that keeps the signal's size from layer to layer.
    ///
    /// Only elementwise activations have one. RReLU counts with its mean slope, and PReLU with its first.
    pub fn gain(&self) -> Result<f64> {
        let Some(call) = self.as_formula() else { bail!("{self} is not elementwise, so it has no gain") };
        gain_of(call, self)
    }

    /// The function of one number that the activation starts as in evaluation, if it is elementwise.
    pub(crate) fn as_formula(&self) -> Option<Unary> {
        let leaky = |slope| Some(LeakyReLUOptions::default().negative_slope(slope).unary());
        match self {
            Self::Identity(_) => leaky(1.0),
            Self::PReLU(module) => leaky(module.options().init),
            _ => self.next_call(false),
        }
    }
}

/// Integrates by the midpoint rule, whose cells end at round numbers, where the kinks usually are.
pub(super) fn gain_of(call: Unary, name: &dyn Display) -> Result<f64> {
    const REACH: f64 = 8.0;
    const CELL: f64 = 1.0 / 8192.0;
    let cells = (2.0 * REACH / CELL) as u32;
    let points: Vec<f64> = (0..cells).map(|cell| (f64::from(cell) + 0.5) * CELL - REACH).collect();
    let inputs = Tensor::new(&points[..], &Device::Cpu)?;
    let values = elements::<f64>(&call.apply(&inputs)?)?;
    let integral: f64 = points.iter().zip(values).map(|(z, value)| value * value * libm::exp(-0.5 * z * z)).sum();
    let mean_square = integral * CELL / std::f64::consts::TAU.sqrt();
    if !mean_square.is_normal() {
        bail!("{name} has no gain: the mean square of its output is {mean_square}")
    }
    Ok(mean_square.sqrt().recip())
}
