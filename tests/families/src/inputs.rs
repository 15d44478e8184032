//! Small configs, and fixed inputs.

use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use candle_layers::{Generator, Init};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub const CPU: &Device = &Device::Cpu;
/// The shape of [`ids`].
pub const BATCH: usize = 2;
pub const LENGTH: usize = 7;

/// The sizes in small.json, under every name that a config has for them, with these `changes`. A null removes a key.
pub fn fields(changes: Value) -> Value {
    let mut fields: Map<String, Value> = serde_json::from_str(include_str!("small.json")).expect("it is valid");
    fields.extend(changes.as_object().expect("they are an object").clone());
    fields.retain(|_, value| !value.is_null());
    fields.into()
}

pub fn parse<T: DeserializeOwned>(config: Value) -> Result<T> {
    serde_json::from_value(config).map_err(Error::wrap)
}

/// A config with small [`fields`].
#[macro_export]
macro_rules! small {
    ($($changes:tt)*) => {
        $crate::inputs::parse($crate::inputs::fields(serde_json::json!({ $($changes)* })))?
    };
}

pub fn ids() -> Tensor {
    ids_below(32, (BATCH, LENGTH))
}

/// They avoid the special ids.
pub fn ids_below(count: u32, shape: impl Into<Shape>) -> Tensor {
    let shape = shape.into();
    let ids = (0..shape.elem_count() as u32).map(|index| 3 + (index * index * 7 + index * 5) % (count - 3));
    Tensor::from_vec(ids.collect(), shape, CPU).expect("they fit")
}

/// A mask that lets every one of the [`ids`] be seen.
pub fn ones() -> Tensor {
    Tensor::ones((BATCH, LENGTH), DType::U32, CPU).expect("it is small")
}

pub fn noise(shape: impl Into<Shape>) -> Tensor {
    let shape = shape.into();
    let seed = shape.elem_count() as u64;
    Init::Normal(Default::default()).sample(shape, DType::F32, CPU, &mut Generator::new(seed)).expect("it is small")
}

pub fn images(side: usize) -> Tensor {
    noise((BATCH, 3, side, side))
}
