//! Gains and fans, which set the scale of Kaiming and Xavier weights.

use candle_core::{Result, Shape, bail};

use crate::activation::Activation;
use crate::config::{Checked, Invalid, Json, Setting, choice, serde_by_setting, unknown_name};

choice! {
    /// What follows a layer, as far as PyTorch's table of gains knows it. It parses from and prints as PyTorch's name.
    Nonlinearity, "nonlinearity" {
        /// Gain 1.
        Linear = "linear",
        /// Gain 1.
        Conv1D = "conv1d",
        /// Gain 1.
        Conv2D = "conv2d",
        /// Gain 1.
        Conv3D = "conv3d",
        /// Gain 1.
        ConvTranspose1D = "conv_transpose1d",
        /// Gain 1.
        ConvTranspose2D = "conv_transpose2d",
        /// Gain 1.
        ConvTranspose3D = "conv_transpose3d",
        /// Gain 1.
        Sigmoid = "sigmoid",
        /// Gain 5/3.
        Tanh = "tanh",
        /// Gain √2.
        ReLU = "relu",
        /// Gain √(2 / (1 + slope²)).
        LeakyReLU = "leaky_relu",
        /// Gain 3/4.
        SELU = "selu",
    }
}

/// PyTorch's recommended gain. Only [`Nonlinearity::LeakyReLU`] reads `negative_slope`, which defaults to 0.01.
pub fn calculate_gain(nonlinearity: Nonlinearity, negative_slope: Option<f64>) -> f64 {
    use Nonlinearity::*;
    match nonlinearity {
        Linear | Conv1D | Conv2D | Conv3D | ConvTranspose1D | ConvTranspose2D | ConvTranspose3D | Sigmoid => 1.0,
        Tanh => 5.0 / 3.0,
        ReLU => std::f64::consts::SQRT_2,
        LeakyReLU => (2.0 / (1.0 + negative_slope.unwrap_or(0.01).powi(2))).sqrt(),
        SELU => 0.75,
    }
}

/// A gain, or what to take it from.
///
/// In JSON it is a number, a name or an activation's object. A name in PyTorch's table gets PyTorch's gain, so
/// `"tanh"` is 5/3 while `{"type": "tanh"}` is the computed 1.5925.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Gain {
    /// This number.
    Value(f64),
    /// [`calculate_gain`].
    Nonlinearity(Nonlinearity),
    /// [`Activation::gain`].
    Activation(Activation),
}

impl Gain {
    pub(super) fn value(&self, negative_slope: Option<f64>) -> Result<f64> {
        match self {
            Self::Value(gain) => Ok(*gain),
            Self::Nonlinearity(nonlinearity) => Ok(calculate_gain(*nonlinearity, negative_slope)),
            Self::Activation(activation) => activation.gain(),
        }
    }

    pub(super) fn is_negative(&self) -> bool {
        matches!(self, Self::Value(gain) if *gain < 0.0)
    }
}

impl From<f64> for Gain {
    fn from(gain: f64) -> Self {
        Self::Value(gain)
    }
}

impl From<Nonlinearity> for Gain {
    fn from(nonlinearity: Nonlinearity) -> Self {
        Self::Nonlinearity(nonlinearity)
    }
}

impl<A: Into<Activation>> From<A> for Gain {
    fn from(activation: A) -> Self {
        Self::Activation(activation.into())
    }
}

impl Setting for Gain {
    fn read(json: Json) -> Checked<Self> {
        let gain = match &json {
            Json::Object(_) => Self::Activation(Activation::read(json)?),
            Json::Text(name) => match (name.parse(), Activation::named(name, Json::Object(Vec::new()))) {
                (Ok(nonlinearity), _) => Self::Nonlinearity(nonlinearity),
                (_, Some(activation)) => Self::Activation(activation?),
                _ => {
                    let known = Nonlinearity::NAMES.iter().map(|(name, _)| *name);
                    return Err(unknown_name(
                        "nonlinearity",
                        name,
                        &Vec::from_iter(known.chain(["or an activation such as silu"])),
                    ));
                }
            },
            _ => Self::Value(f64::read(json)?),
        };
        gain.check().map(|()| gain)
    }

    fn write(&self) -> Json {
        match self {
            Self::Value(gain) => gain.write(),
            Self::Nonlinearity(nonlinearity) => nonlinearity.write(),
            Self::Activation(activation) => activation.write(),
        }
    }

    fn check(&self) -> Checked {
        match self {
            Self::Value(gain) if !gain.is_finite() => Err(Invalid::new(format!("must be finite, but is {gain}"))),
            Self::Activation(activation) if activation.as_formula().is_none() => {
                Err(Invalid::new(format!("{activation} is not elementwise, so it has no gain")))
            }
            Self::Activation(Activation::PReLU(prelu)) if prelu.options().num_parameters > 1 => {
                Err(Invalid::new("a PReLU's gain depends only on its init; leave num_parameters out"))
            }
            _ => Ok(()),
        }
    }
}

serde_by_setting!(Gain);

choice! {
    /// Which pass Kaiming initialisation keeps the signal's size in.
    FanMode, "mode" {
        /// The forward pass.
        FanIn = "fan_in",
        /// The backward pass.
        FanOut = "fan_out",
    }
}

/// How many inputs feed each output, and the reverse, for a weight of shape `(outputs, inputs, kernel...)`.
pub fn fan_in_and_fan_out(shape: impl Into<Shape>) -> Result<(usize, usize)> {
    let shape = shape.into();
    let [outputs, inputs, kernel @ ..] = shape.dims() else {
        bail!("fan-in and fan-out need a shape of at least 2 dimensions, but it is {:?}", shape.dims())
    };
    let fan = |channels: &usize| kernel.iter().try_fold(*channels, |fan, &size| fan.checked_mul(size));
    match fan(inputs).zip(fan(outputs)) {
        Some(fans) => Ok(fans),
        None => bail!("the fans of shape {:?} are too large", shape.dims()),
    }
}
