//! The cases against PyTorch's f64 answers, and new layers against its seeded weights.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_layers::*;

use crate::cases::{Answered, check_random, check_stored};
use crate::common::layers::{Case, cases};
use crate::common::*;
use crate::{CPU, snapshot};

impl Answered for Case {
    const FAMILY: &str = "layers";
    const LEAST_SIZE: f64 = 0.0;

    fn results(&self, device: &Device, dtype: DType, layout: Layout) -> Result<Vec<Tensor>> {
        self.run(device, dtype, layout, 0)
    }

    fn steps(&self, _: bool, dtype: DType) -> f64 {
        if dtype.size_in_bytes() == 2 { 3.0 } else { 32.0 }
    }
}

#[test]
fn values_and_gradients() -> Result<()> {
    assert_eq!(check_stored(&cases())?, 0);
    Ok(())
}

#[test]
#[ignore = "needs the file that tests/pytorch/layer_cases.py writes; .ci/run runs it"]
fn random_cases() -> Result<()> {
    check_random::<Case>()
}

/// Each is drawn in turn from one stream, so that a wrong count of draws shows in the next.
#[test]
fn a_seed_gives_pytorchs_weights_under_its_names() -> Result<()> {
    let generator = &mut Generator::new(10);
    let block = TransformerEncoderLayerOptions::new(4, 2).dim_feedforward(3);
    let transformer = TransformerOptions::default()
        .d_model(4)
        .nhead(2)
        .num_encoder_layers(2)
        .num_decoder_layers(2)
        .dim_feedforward(3);
    let layers = vec![
        BilinearOptions::new(3, 2, 4).build(DType::F32, CPU, generator)?.boxed(),
        EmbeddingBagOptions::new(5, 4).padding_idx(1).build(DType::F32, CPU, generator)?.boxed(),
        TransformerEncoderOptions::new(block, 2).build(DType::F32, CPU, generator)?.boxed(),
        transformer.build(DType::F32, CPU, generator)?.boxed(),
        RNNOptions::new(2, 3).num_layers(2).bidirectional(true).build(DType::F32, CPU, generator)?.boxed(),
        RNNCellOptions::new(2, 3).build(DType::F32, CPU, generator)?.boxed(),
        LSTMCellOptions::new(2, 3).build(DType::F32, CPU, generator)?.boxed(),
        GRUCellOptions::new(2, 3).bias(false).build(DType::F32, CPU, generator)?.boxed(),
    ];
    let built = snapshot(&layers);
    assert_eq!(values(&answer("seeded layers")), [built.len() as f64]);
    for (name, actual) in &built {
        check_close(actual, &values(&answer(&format!("seeded layers/{name}"))), 0.0, 1e-6)?;
    }
    Ok(())
}
