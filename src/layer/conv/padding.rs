//! How much a convolution pads its input, and with what.

use crate::backend::{Axis, Border, MAX_EXTENT, Rule};
use crate::config::{Checked, Invalid, Json, PerAxis, Setting, choice, expected, same_name};
use crate::layer::outline::Fitted;

/// How much a convolution pads its input. In a setter a number or an array does too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding<const D: usize> {
    /// This much at both ends of each axis.
    Explicit(PerAxis<D>),
    /// `"same"`: enough to keep the input's size. An odd element goes at the end. The stride must be 1.
    Same,
    /// `"valid"`: none.
    Valid,
}

impl<const D: usize> Padding<D> {
    /// Before and after `axis`, for a kernel that spans `span` elements.
    pub(super) fn amounts(self, axis: usize, span: usize) -> [usize; 2] {
        match self {
            Self::Explicit(amounts) => [amounts[axis]; 2],
            Self::Same => [(span - 1) / 2, span / 2],
            Self::Valid => [0; 2],
        }
    }
}

impl<const D: usize> From<usize> for Padding<D> {
    fn from(amount: usize) -> Self {
        Self::Explicit(amount.into())
    }
}

impl<const D: usize> From<[usize; D]> for Padding<D> {
    fn from(amounts: [usize; D]) -> Self {
        Self::Explicit(amounts.into())
    }
}

impl<const D: usize> Setting for Padding<D> {
    fn read(json: Json) -> Checked<Self> {
        match &json {
            Json::Text(text) if same_name(text, "same") => Ok(Self::Same),
            Json::Text(text) if same_name(text, "valid") => Ok(Self::Valid),
            Json::Text(_) => Err(expected("numbers, \"same\" or \"valid\"", &json)),
            _ => PerAxis::read(json).map(Self::Explicit),
        }
    }

    fn write(&self) -> Json {
        match self {
            Self::Explicit(amounts) => amounts.write(),
            Self::Same => Json::Text("same".into()),
            Self::Valid => Json::Text("valid".into()),
        }
    }

    fn check(&self) -> Checked {
        match self {
            Self::Explicit(amounts) if amounts.iter().any(|&amount| amount > MAX_EXTENT) => {
                Err(Invalid::new(format!("must be at most {MAX_EXTENT}, but is {}", amounts.write())))
            }
            _ => Ok(()),
        }
    }
}

choice! {
    /// What a convolution pads its input with.
    PaddingMode, "padding mode" {
        /// Zeros.
        Zeros = "zeros",
        /// The input's mirror image, without its edge.
        Reflect = "reflect",
        /// The edge.
        Replicate = "replicate",
        /// The input's other end.
        Circular = "circular",
    }
}

impl PaddingMode {
    /// What pads an axis of the size `input`. Zeros need nothing, since a kernel leaves out what lies outside.
    pub(super) fn axis(self, input: usize, [before, after]: [usize; 2]) -> Fitted<Option<Axis>> {
        let (border, most) = match self {
            Self::Zeros => return Ok(None),
            Self::Reflect => (Border::Reflect, input - 1),
            Self::Replicate => (Border::Replicate, MAX_EXTENT),
            Self::Circular => (Border::Circular, input),
        };
        if after > most {
            return Err(format!("\"{self}\" can pad a size of {input} by at most {most}, not {after}"));
        }
        Ok(Some(Axis { input, output: before + input + after, rule: Rule::Pad { before, border } }))
    }
}
