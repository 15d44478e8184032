//! Weights among a loss's options.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor, bail};

use crate::autograd::requires_grad;
use crate::backend::filled;
use crate::config::{Checked, Invalid, Json, Setting, serde_by_setting};
use crate::tensor::{compute_dtype, convert, download, elements, is_half, transfer};

/// The weights of classes or elements. They convert from an array, a `Vec` or a `Tensor`, and in JSON are a number or
/// nested lists. They get no gradient.
///
/// Give a GPU's loss a tensor of f32 on that GPU. Any other weights are copied there at each call.
#[derive(Clone, Debug)]
pub struct Weights {
    /// The options that hold weights are `UnwindSafe`, and nothing here writes the tensor.
    tensor: Arc<AssertUnwindSafe<Tensor>>,
    /// Whether it was made on the host from a list of numbers, and not given as a tensor.
    is_from_list: bool,
    /// Known only for a list: looking through a tensor would wait for its GPU.
    has_nan: bool,
}

impl Weights {
    /// The weights as a tensor.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// `weights` as an operand beside `input`, or a 1 if there are none. `op` and `field` name them in an error.
    fn operand(weights: &Option<Self>, input: &Tensor, op: &str, field: &str) -> Result<Tensor> {
        let dtype = compute_dtype(input.dtype());
        let Some(weights) = weights else { return filled(1.0, (), dtype, input.device()) };
        if requires_grad(weights.tensor()) {
            bail!("{op}: {field} is tracked, but gets no gradient; detach it")
        }
        let mut tensor = weights.tensor().detach();
        // Metal can't cast from every dtype that it can hold.
        if !weights.is_from_list && tensor.dtype() != dtype && !is_half(tensor.dtype()) {
            tensor = download(&tensor)?;
        }
        transfer(&convert(&tensor, dtype)?, input.device())
    }

    /// [`operand`](Self::operand), for weights that must broadcast to the input.
    pub(super) fn of_elements(weights: &Option<Self>, input: &Tensor, op: &str, field: &str) -> Result<Tensor> {
        let weights = Self::operand(weights, input, op, field)?;
        if weights.layout().broadcast_as(input.shape()).is_err() {
            bail!(
                "{op}: {field} of shape {:?} doesn't broadcast to an input of shape {:?}",
                weights.dims(),
                input.dims()
            )
        }
        Ok(weights)
    }

    /// [`operand`](Self::operand), for one weight to each of `count` classes. It has that shape even without weights.
    pub(super) fn of_classes(weights: &Option<Self>, count: usize, input: &Tensor, op: &str) -> Result<Tensor> {
        let operand = Self::operand(weights, input, op, "weight")?;
        if weights.is_some() && operand.dims() != [count] {
            bail!("{op}: weight has shape {:?}, but must have one element for each of {count} classes", operand.dims())
        }
        operand.broadcast_as(count)
    }

    fn values(&self) -> Option<Vec<f64>> {
        elements(self.tensor()).ok()
    }
}

impl From<Tensor> for Weights {
    fn from(tensor: Tensor) -> Self {
        Self { tensor: AssertUnwindSafe(tensor).into(), is_from_list: false, has_nan: false }
    }
}

impl From<Vec<f64>> for Weights {
    fn from(values: Vec<f64>) -> Self {
        let has_nan = values.iter().any(|value| value.is_nan());
        let tensor = Tensor::new(values, &Device::Cpu).expect("a list is a vector");
        Self { is_from_list: true, has_nan, ..tensor.into() }
    }
}

impl<const N: usize> From<[f64; N]> for Weights {
    fn from(values: [f64; N]) -> Self {
        Vec::from(values).into()
    }
}

impl PartialEq for Weights {
    fn eq(&self, other: &Self) -> bool {
        self.tensor.dims() == other.tensor.dims() && self.values() == other.values()
    }
}

impl Setting for Weights {
    fn read(json: Json) -> Checked<Self> {
        let mut dims = Vec::new();
        let mut items = vec![json];
        while let Some(Json::List(first)) = items.first() {
            let size = first.len();
            let mut inner = Vec::new();
            for item in items {
                match item {
                    Json::List(list) if list.len() == size => inner.extend(list),
                    _ => return Err(Invalid::new("the nested lists must be of equal lengths")),
                }
            }
            dims.push(size);
            items = inner;
        }
        let values: Vec<f64> = items.into_iter().map(f64::read).collect::<Checked<_>>()?;
        let tensor = Tensor::from_vec(values, dims, &Device::Cpu).map_err(Invalid::new)?;
        Ok(Self { is_from_list: true, ..tensor.into() })
    }

    fn write(&self) -> Json {
        fn nested(values: &[f64], dims: &[usize]) -> Json {
            let Some((&size, inner)) = dims.split_first() else { return values[0].write() };
            let stride = values.len() / size.max(1);
            Json::List((0..size).map(|index| nested(&values[index * stride..][..stride], inner)).collect())
        }
        // If the values can't be read, write text that fails to parse. A null would parse as "no weights".
        self.values().map_or(Json::Text("unreadable".into()), |values| nested(&values, self.tensor.dims()))
    }

    fn check(&self) -> Checked {
        if self.has_nan { f64::NAN.check() } else { Ok(()) }
    }
}

serde_by_setting!(Weights);
