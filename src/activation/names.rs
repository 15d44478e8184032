//! Reads an [`Activation`] from the names that PyTorch, Hugging Face and candle-nn use.

use std::str::FromStr;

use candle_core::{Error, Result};

use super::any::Activation;
use super::exponential::{ELU, ELUOptions};
use super::gated::SwiGLU;
use super::gelu::{GELU, GELUApproximation, GELUOptions};
use super::piecewise::{Hardsigmoid, Hardswish, LeakyReLU, LeakyReLUOptions, ReLU, ReLU6, SquaredReLU};
use super::sigmoid::{Mish, SiLU, Sigmoid};
use crate::config::{
    Checked, Invalid, Json, Setting, same_name, serde_by_setting, split_type, unknown_name, with_type,
};

/// Other names for an activation: the name, the type, and whether it is GELU's tanh approximation.
const ALIASES: &[(&str, &str, bool)] = &[
    ("gelu_accurate", "gelu", true),
    ("gelu_fast", "gelu", true),
    ("gelu_new", "gelu", true),
    ("gelu_python", "gelu", false),
    ("gelu_python_tanh", "gelu", true),
    ("gelu_pytorch_tanh", "gelu", true),
    ("linear", "identity", false),
    ("new_gelu", "gelu", true),
    ("swish", "silu", false),
];

impl Activation {
    /// `None` if no activation has that name or alias.
    pub(crate) fn named(name: &str, mut fields: Json) -> Option<Checked<Self>> {
        let Some(&(_, type_name, is_tanh)) = ALIASES.iter().find(|(alias, ..)| same_name(name, alias)) else {
            return Self::from_fields(name, fields);
        };
        if is_tanh && let Json::Object(fields) = &mut fields {
            if fields.iter().any(|(key, _)| key == "approximate") {
                let conflict = Invalid::new("this name already says which; use the type gelu");
                return Some(Err(conflict.within("approximate")));
            }
            fields.push(("approximate".into(), GELUApproximation::Tanh.write()));
        }
        Self::from_fields(type_name, fields)
    }
}

impl Setting for Activation {
    fn read(json: Json) -> Checked<Self> {
        let (name, fields) = split_type(json)?;
        let known = Self::TYPES.iter().copied().chain(ALIASES.iter().map(|(alias, ..)| *alias));
        Self::named(&name, fields).unwrap_or_else(|| Err(unknown_name("activation", &name, &Vec::from_iter(known))))
    }

    fn write(&self) -> Json {
        with_type(self.type_name(), self.options().write())
    }
}

serde_by_setting!(Activation);

/// Reads a bare name, and gives that activation its default options.
impl FromStr for Activation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::read(Json::Text(name.into())).map_err(Error::msg)
    }
}

/// The same function. A NaN option, which candle-nn accepts, is an error in the forward pass.
impl From<candle_nn::Activation> for Activation {
    fn from(activation: candle_nn::Activation) -> Self {
        use candle_nn::Activation as Theirs;
        match activation {
            Theirs::Gelu => GELU::default().into(),
            Theirs::NewGelu | Theirs::GeluPytorchTanh => {
                GELU::unchecked(GELUOptions::default().approximate(GELUApproximation::Tanh)).into()
            }
            Theirs::Relu => ReLU::default().into(),
            Theirs::Relu2 => SquaredReLU::default().into(),
            Theirs::Relu6 => ReLU6::default().into(),
            Theirs::Silu | Theirs::Swish => SiLU::default().into(),
            Theirs::Sigmoid => Sigmoid::default().into(),
            Theirs::HardSigmoid => Hardsigmoid::default().into(),
            Theirs::HardSwish => Hardswish::default().into(),
            Theirs::Swiglu => SwiGLU::default().into(),
            Theirs::Mish => Mish::default().into(),
            Theirs::Elu(alpha) => ELU::unchecked(ELUOptions::default().alpha(alpha)).into(),
            Theirs::LeakyRelu(slope) => LeakyReLU::unchecked(LeakyReLUOptions::default().negative_slope(slope)).into(),
        }
    }
}
