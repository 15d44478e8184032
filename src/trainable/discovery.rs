//! The first run of a model's constructor, which makes each tensor that it asks for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init as Hint, VarBuilder};

use super::supply::{Stored, fitted, not_found};
use crate::config::layer_of;
use crate::init::Init;
use crate::nn::construction::Construction;
use crate::random::Generator;
use crate::tensor::{Fresh, lock, variable_from};
use crate::tree::FieldKind;

/// A model's constructor, less its result.
pub type Constructor<'a> = &'a mut dyn FnMut(VarBuilder<'static>) -> Result<()>;

/// A tensor that the constructor asked for.
#[derive(Clone)]
pub struct Request {
    pub path: String,
    pub tensor: Tensor,
    pub init: Init,
    /// Whether it is the weight of a `Linear`, and not of an `Embedding` that a head is tied to.
    pub is_linear_weight: bool,
}

/// Past this many, a checkpoint's names don't fit the model at all, as when they have a prefix.
const MOST_NEW_LAYERS: usize = 8;

/// What the constructor may ask for. Many choose their layers by which requests fail, so it starts narrow.
#[derive(Clone)]
pub enum Offer {
    /// What the checkpoint has in that shape, and any tensor of the layers at these paths.
    StoredAnd(Vec<String>),
    Anything,
}

impl Offer {
    /// The offer to try after the constructor has failed for want of the tensor at `path`.
    pub fn widened(&self, path: &str) -> Self {
        match self {
            Self::StoredAnd(layers) if layers.len() < MOST_NEW_LAYERS => {
                Self::StoredAnd([&layers[..], &[layer_of(path).into()]].concat())
            }
            _ => Self::Anything,
        }
    }

    fn has_new(&self, path: &str) -> bool {
        match self {
            Self::StoredAnd(layers) => layers.iter().any(|layer| layer == layer_of(path)),
            Self::Anything => true,
        }
    }
}

/// The `VarBuilder`'s back end.
#[derive(Clone)]
pub struct Discovery {
    stored: Stored,
    offer: Offer,
    made: Arc<Mutex<Made>>,
}

struct Made {
    requests: Vec<Request>,
    indexes: HashMap<String, usize>,
    generator: Generator,
    last_refused: Option<String>,
}

impl Discovery {
    pub fn new(stored: &Stored, offer: Offer, generator: &Generator) -> Self {
        let made =
            Made { requests: Vec::new(), indexes: HashMap::new(), generator: generator.clone(), last_refused: None };
        Self { stored: stored.clone(), offer, made: Arc::new(Mutex::new(made)) }
    }

    /// What `constructor` asks for, in order, and the generator after their draws.
    pub fn run(&self, dtype: DType, device: &Device, constructor: Constructor) -> Result<(Vec<Request>, Generator)> {
        let builder = VarBuilder::from_backend(Box::new(self.clone()), dtype, device.clone());
        let (result, construction) = Construction::default().run(|| constructor(builder));
        result?;

        let made = lock(&self.made);
        let mut requests = made.requests.clone();
        for Request { tensor, is_linear_weight, .. } in &mut requests {
            let id = tensor.id();
            *is_linear_weight =
                construction.linear_weights.contains(&id) && !construction.embedding_weights.contains(&id);
        }
        Ok((requests, made.generator.clone()))
    }

    /// The path of the last request that the offer didn't cover.
    pub fn last_refused(&self) -> Option<String> {
        lock(&self.made).last_refused.clone()
    }

    /// That of a tensor which has been made, or is stored.
    fn shape_of(&self, path: &str) -> Option<Shape> {
        let made = lock(&self.made);
        let of_made = made.indexes.get(path).map(|&index| made.requests[index].tensor.shape());
        of_made.or(self.stored.get(path)).cloned()
    }
}

impl SimpleBackend for Discovery {
    fn get(&self, shape: Shape, path: &str, hint: Hint, dtype: DType, device: &Device) -> Result<Tensor> {
        let mut made = lock(&self.made);
        if let Some(&index) = made.indexes.get(path) {
            return fitted(path, &made.requests[index].tensor, &shape, dtype, device);
        }
        if self.stored.get(path) != Some(&shape) && !self.offer.has_new(path) {
            made.last_refused = Some(path.into());
            return Err(not_found(path));
        }
        let init = Init::of_hint(hint, &shape);
        let tensor = new_tensor(path, &init, shape, dtype, device, &mut made.generator);
        let tensor = tensor.map_err(|error| error.context(path.to_owned()))?;
        let index = made.requests.len();
        made.indexes.insert(path.into(), index);
        made.requests.push(Request { path: path.into(), tensor: tensor.clone(), init, is_linear_weight: false });
        Ok(tensor)
    }

    fn get_unchecked(&self, path: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let Some(shape) = self.shape_of(path) else {
            bail!("the model asks for {path} without a shape, so it needs a checkpoint that has it")
        };
        self.get(shape, path, Hint::default(), dtype, device)
    }

    fn contains_tensor(&self, path: &str) -> bool {
        self.shape_of(path).is_some()
    }
}

fn new_tensor(
    path: &str,
    init: &Init,
    shape: Shape,
    dtype: DType,
    device: &Device,
    generator: &mut Generator,
) -> Result<Tensor> {
    if !dtype.is_float() {
        return Ok(Fresh::zeros(shape, dtype, device)?.into_tensor());
    }
    match FieldKind::by_name(path) {
        FieldKind::Parameter => Ok(init.variable(shape, dtype, device, generator)?.into_inner()),
        // candle-nn's BatchNorm would copy anything but a variable.
        FieldKind::Buffer => variable_from(&init.sample(shape, dtype, device, generator)?),
    }
}
