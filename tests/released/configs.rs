//! A model described as data: `ModelConfig` and `LayerConfig`.

use candle_core::{DType, Result};
use candle_layers::{
    DropoutOptions, Functional, Generator, Init, Layer, LayerConfig, LayerNormOptions, LinearOptions, ModelConfig,
    RMSNormOptions, ReLU, Sequential,
};

use crate::check::{CPU, Folder, close, matrix, reads_as};

const JSON: &str = r#"{"layers": [
    {"type": "linear", "in_features": 2, "out_features": 2, "init": "eye", "bias_init": "ones"},
    "relu",
    {"type": "dropout", "p": 0.25},
    {"type": "layer_norm", "normalized_shape": [2], "eps": 16},
    {"type": "sequential", "layers": [{"type": "rms_norm", "normalized_shape": [2], "eps": 0.64}]}
]}"#;

pub fn run(folder: &Folder) -> Result<()> {
    let mut nested = ModelConfig::default();
    nested.layers.push(LayerConfig::RMSNorm(RMSNormOptions::new(vec![2]).eps(0.64)));
    let config = ModelConfig::new([
        LayerConfig::Linear(LinearOptions::new(2, 2).init(Init::Eye).bias_init(Init::Ones)),
        LayerConfig::Activation(ReLU::default().into()),
        LayerConfig::Dropout(DropoutOptions::default().p(0.25)),
        LayerConfig::LayerNorm(LayerNormOptions::new(vec![2]).eps(16.0)),
        LayerConfig::Sequential(nested),
    ]);
    let (json, layers): (serde_json::Value, &Vec<LayerConfig>) = (JSON.parse().unwrap(), &config.layers);
    reads_as!(json, config.clone());
    reads_as!("relu", layers[1].clone());
    std::fs::write(folder.join("config.json"), JSON)?;
    assert_eq!(ModelConfig::from_file(folder.join("config.json"))?, config);

    // (−3, 5) becomes (−2, 6), then (0, 6), then (−3, 3) / √(9 + 16), then that over √(0.36 + 0.64).
    let (x, expected) = (matrix([[-3.0, 5.0]]), [-0.6, 0.6]);
    let mut model: Sequential = config.build(DType::F64, CPU, &mut Generator::new(0))?;
    model.eval();
    close(&model.forward(&x)?, &expected);
    assert_eq!(ModelConfig::describing(&model), Some(config));

    model.save(folder.join("described.safetensors"))?;
    let mut opened = Sequential::open(folder.join("described.safetensors"), CPU)?;
    opened.eval();
    close(&opened.forward(&x)?, &expected);
    assert_eq!(ModelConfig::describing(&opened.with(Functional::new(|x| x.neg()))), None);
    Ok(())
}
