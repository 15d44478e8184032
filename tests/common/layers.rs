//! Cases for the layers that take or give several tensors. `tests/pytorch/layer_cases.py` takes the same steps.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Module, Tensor};
use candle_layers::*;
use serde::Deserialize;
use serde_json::{Value, from_value};

use super::Layout;
use super::maker::Maker;

/// Options stay JSON until the case runs, because some are meant to be refused.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub enum Case {
    /// The layer of PyTorch's class `name`, called on the inputs. Those of a cell are its input and its states.
    Call {
        name: String,
        inputs: Vec<Vec<usize>>,
        options: Value,
    },
    Bag {
        ids: Vec<usize>,
        offsets: Option<Vec<usize>>,
        is_weighted: bool,
        options: Value,
    },
    /// A `MaxPool2d` with its indices, and then the `MaxUnpool2d` of the same options.
    Unpool {
        input: Vec<usize>,
        restores_size: bool,
        options: Value,
    },
    AdaptiveIndices {
        input: Vec<usize>,
        options: Value,
    },
}

pub fn cases() -> Vec<Case> {
    serde_json::from_str(include_str!("../data/layers.json")).unwrap()
}

impl Case {
    /// The outputs, and then the gradient of each input and parameter.
    pub fn run(&self, device: &Device, dtype: DType, layout: Layout, seed: u64) -> Result<Vec<Tensor>> {
        let mut maker = Maker::new(device, dtype, layout, seed);
        let outputs = self.clone().outputs(&mut maker)?;
        maker.with_gradients(outputs)
    }

    pub fn outputs(self, maker: &mut Maker) -> Result<Vec<Tensor>> {
        let Maker { device, dtype, .. } = *maker;
        match self {
            Self::Call { name, inputs, options } => {
                let inputs: Vec<Tensor> = inputs.iter().map(|shape| maker.input(shape)).collect::<Result<_>>()?;
                call(maker, &name, &inputs, options)
            }
            Self::Bag { ids, offsets, is_weighted, options } => {
                let options: EmbeddingBagOptions = from_value(options)?;
                let weights = is_weighted.then(|| maker.input(&ids)).transpose()?;
                let ids = maker.layout.store(&maker.indices(&ids, options.num_embeddings)?)?;
                let layer = maker.adopt(options.build(dtype, device, &mut Generator::new(0))?)?;
                Ok(vec![match offsets {
                    Some(offsets) => layer.forward_with_offsets(&ids, &offsets, weights.as_ref())?,
                    None => layer.forward(&ids)?,
                }])
            }
            Self::Unpool { input, restores_size, options } => {
                let pool = MaxPool2d::new(from_value(options.clone())?)?;
                let unpool = MaxUnpool2d::new(from_value(options)?)?;
                let (pooled, indices) = pool.forward_with_indices(&maker.input(&input)?)?;
                let unpooled = match restores_size {
                    true => unpool.forward_with_output_size(&pooled, &indices, &input)?,
                    false => unpool.forward(&pooled, &indices)?,
                };
                Ok(vec![pooled, indices, unpooled])
            }
            Self::AdaptiveIndices { input, options } => {
                let pool = AdaptiveMaxPool2d::new(from_value(options)?)?;
                Ok(<[_; 2]>::from(pool.forward_with_indices(&maker.input(&input)?)?).into())
            }
        }
    }
}

fn call(maker: &mut Maker, name: &str, x: &[Tensor], options: Value) -> Result<Vec<Tensor>> {
    macro_rules! built {
        ($options:ty) => {
            maker.adopt(from_value::<$options>(options)?.build(maker.dtype, maker.device, &mut Generator::new(0))?)?
        };
    }
    Ok(match name {
        "Bilinear" => vec![built!(BilinearOptions).forward(&x[0], &x[1])?],
        "CosineSimilarity" => vec![CosineSimilarity::new(from_value(options)?)?.forward(&x[0], &x[1])?],
        "PairwiseDistance" => vec![PairwiseDistance::new(from_value(options)?)?.forward(&x[0], &x[1])?],
        "RNNCell" => vec![built!(RNNCellOptions).forward(&x[0], x.get(1))?],
        "GRUCell" => vec![built!(GRUCellOptions).forward(&x[0], x.get(1))?],
        "LSTMCell" => {
            let state = x.get(2).map(|c| LSTMState { h: x[1].clone(), c: c.clone() });
            let LSTMState { h, c } = built!(LSTMCellOptions).forward(&x[0], state.as_ref())?;
            vec![h, c]
        }
        _ => bail!("no case is written for {name}"),
    })
}
