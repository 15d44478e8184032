//! Hands a tree's tensors to a model's constructor.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::Init as Hint;
use candle_nn::var_builder::SimpleBackend;

use crate::ops::to_dtype;
use crate::tensor::lock;
use crate::tree::FieldKind;

/// The shapes of a checkpoint's tensors, by name.
pub type Stored = Arc<HashMap<String, Shape>>;

/// The `VarBuilder`'s back end.
pub struct Supply {
    tensors: HashMap<String, Tensor>,
    stored: Stored,
    given: Mutex<HashSet<String>>,
}

impl Supply {
    pub fn new(tensors: HashMap<String, Tensor>, stored: Stored) -> Self {
        Self { tensors, stored, given: Mutex::default() }
    }
}

impl SimpleBackend for Supply {
    fn get(&self, shape: Shape, path: &str, _: Hint, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = self.tensors.get(path).ok_or_else(|| not_found(path))?;
        lock(&self.given).insert(path.into());
        fitted(path, tensor, &shape, dtype, device)
    }

    fn get_unchecked(&self, path: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = self.tensors.get(path).ok_or_else(|| not_found(path))?;
        self.get(tensor.shape().clone(), path, Hint::default(), dtype, device)
    }

    /// The answer of the first run, so that the constructor goes the same way.
    fn contains_tensor(&self, path: &str) -> bool {
        self.stored.contains_key(path) || lock(&self.given).contains(path)
    }
}

pub fn not_found(path: &str) -> Error {
    Error::CannotFindTensor { path: path.into() }
}

/// `tensor` as it is asked for: itself, or a copy that its gradient goes through.
#[expect(clippy::disallowed_methods, reason = "candle's own copy between devices has a gradient")]
pub fn fitted(path: &str, tensor: &Tensor, shape: &Shape, dtype: DType, device: &Device) -> Result<Tensor> {
    if tensor.shape() != shape {
        bail!("the model asks for {path} in shape {:?}, but it has shape {:?}", shape.dims(), tensor.dims())
    }
    let moved = tensor.to_device(device)?;
    let given = if moved.dtype() == dtype { moved } else { to_dtype(&moved, dtype)? };
    if given.id() != tensor.id() && matches!(FieldKind::by_name(path), FieldKind::Buffer) {
        bail!("the model asks for {path} in another dtype or on another device, so it would update a copy")
    }
    Ok(given)
}
