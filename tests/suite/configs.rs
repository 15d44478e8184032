//! Model configs, as people type them.

use anyhow::Result;
use candle_core::DType;
use candle_layers::*;

use crate::common::*;
use crate::{CPU, network};

fn read(bytes: impl AsRef<[u8]>) -> candle_core::Result<ModelConfig> {
    let file = tempfile::Builder::new().prefix("config").tempfile()?;
    std::fs::write(file.path(), bytes)?;
    ModelConfig::from_file(file.path())
}

fn build(layers: &str) -> candle_core::Result<Sequential> {
    read(format!(r#"{{"layers": [{layers}]}}"#))?.build(DType::F32, CPU, &mut Generator::new(0))
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() -> Result<()> {
    let clean = "{\n\"layers\": [\n{\"type\": \"linear\", \"in_features\": 4, \"out_features\": 2},\n\
        {\"type\": \"hardtanh\", \"min_val\": \"-inf\", \"max_val\": 2.0},\n{\"type\": \"leaky_relu\"}\n]\n}\n";
    let expected: ModelConfig = serde_json::from_str(clean)?;
    let edits = [
        ("\n", "\r\n"),
        ("{\n\"layers", "\u{feff}{\n\"layers"),
        ("2.0", "2"),
        ("\": 4,", "\": 4.0,"),
        ("\"linear\"", "\"Linear\""),
        ("\"leaky_relu\"", "\"nn.LeakyReLU\""),
        ("{\"type\": \"leaky_relu\"}", "\"leaky_relu\", // the last"),
        ("\"-inf\"", "-Infinity"),
        ("\"-inf\"", "\"-Infinity\""),
    ];
    for (from, to) in edits {
        assert!(clean.contains(from));
        assert_eq!(read(clean.replace(from, to))?, expected, "{to}");
    }
    assert_eq!(read(Vec::from_iter(format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes)))?, expected);
    Ok(())
}

#[test]
fn a_config_round_trips_and_describes_its_model() -> Result<()> {
    let config = ModelConfig::from_file("tests/data/network.json")?;
    assert_eq!(serde_json::from_str::<ModelConfig>(&serde_json::to_string(&config)?)?, config);
    let mut model = network(0, DType::F32, CPU);
    assert_eq!(ModelConfig::describing(&model), Some(config));
    model.push(Tanh::default());
    assert_eq!(
        ModelConfig::describing(&model).unwrap().layers.last(),
        Some(&LayerConfig::Activation(Tanh::default().into()))
    );
    Ok(())
}

#[test]
fn two_models_from_one_config_share_nothing() -> Result<()> {
    let config = read(r#"{"layers": ["prelu"]}"#)?;
    let [first, second] = [0, 0].map(|seed| config.build(DType::F32, CPU, &mut Generator::new(seed)).unwrap());
    Init::Zeros.fill(&first.parameters()[0], &mut Generator::new(0))?;
    assert_eq!(values(&second.parameters()[0]), [0.25]);
    Ok(())
}

#[test]
fn an_error_gives_the_path() {
    let linear = r#"{"type": "linear", "in_features": 4, "out_features": 6}"#;
    let cases: &[(&str, &[&str])] = &[
        (r#""relu", "relu", "relu", {"type": "hardtanh", "min_val": 3}"#, &["config", "layers[3].min_val", "3"]),
        (
            r#"{"type": "sequential", "layers": ["relu", {"type": "elu", "alhpa": 1}]}"#,
            &["layers[0].layers[1].alhpa", "alpha"],
        ),
        (
            r#"{"type": "linear", "in_features": 1, "out_features": 1, "init": {"type": "normal", "std": -1}}"#,
            &["layers[0].init.std"],
        ),
        (r#"{"type": "linear", "in_features": -4, "out_features": 1}"#, &["layers[0].in_features", "-4"]),
        (r#"{"type": "linear", "in_features": 1, "out_features": 1, "init": "dirac"}"#, &["layers[0]", "dirac"]),
        (r#""linear""#, &["layers[0].in_features", "missing"]),
        (r#""conv4d""#, &["layers[0].type", "conv4d", "conv2d", "layer_norm", "silu"]),
        (r#"{"type": "elu", "alpha": NaN}"#, &["layers[0].alpha", "NaN"]),
        (r#""relu" "relu""#, &["line 1"]),
        (&format!(r#"{linear}, "relu", {linear}"#), &["layers[2]: linear", "[?, 6]", "in_features is 4, not 6"]),
        (&format!(r#"{linear}, "glu", "glu""#), &["layers[2]", "even size, not 3"]),
        (
            &format!(
                r#"{linear}, {{"type": "sequential", "layers": [{{"type": "rms_norm", "normalized_shape": 5}}]}}"#
            ),
            &["layers[1].layers[0]: rms_norm", "normalized_shape is 5, not 6"],
        ),
    ];
    for (layers, phrases) in cases {
        assert_refused(build(layers), phrases);
    }
    assert_refused(read(""), &["config", "empty"]);
    assert_refused(read("{}"), &["layers", "missing"]);
    assert_refused(ModelConfig::from_file("absent.json"), &["absent.json"]);
    assert_refused(ModelConfig::default().build(DType::I64, CPU, &mut Generator::new(0)), &["i64"]);
}

#[test]
fn absurd_configs_are_refused_at_a_stated_limit() {
    assert_refused(
        build(r#"{"type": "linear", "in_features": 1e9, "out_features": 1e18}"#),
        &["layers[0]", "2147483648 parameters"],
    );
    assert_refused(build(&r#""relu","#.repeat(10_001)), &["10000 layers"]);
    assert_refused(
        build(&r#"{"type": "prelu", "num_parameters": 1048576},"#.repeat(2000)),
        &["layers[16]", "PReLU slopes"],
    );
    let nested = |depth| format!("{}{}", r#"{"type": "sequential", "layers": ["#.repeat(depth), "]}".repeat(depth));
    assert!(build(&nested(32)).is_ok());
    assert_refused(build(&nested(33)), &["32 levels"]);
    assert_refused(build(&nested(100_000)), &["limit"]);
    assert_refused(read(vec![b' '; 17 << 20]), &["16 MiB"]);
    let huge = ModelConfig::new([LayerConfig::Linear(LinearOptions::new(usize::MAX, usize::MAX))]);
    assert_refused(huge.build(DType::F32, CPU, &mut Generator::new(0)), &["limit"]);
}

#[test]
fn a_mutated_config_is_read_or_refused() -> Result<()> {
    let good = std::fs::read("tests/data/network.json")?;
    let mut built = 0;
    for (round, position) in Generator::new(0).permutation(good.len() as u32).into_iter().enumerate() {
        let mut bytes = good.clone();
        bytes[position as usize] = b"09\"{}[],-. \xff"[round % 12];
        if let Ok(config) = read(bytes) {
            assert_eq!(serde_json::from_str::<ModelConfig>(&serde_json::to_string(&config)?)?, config);
            built += usize::from(config.build(DType::F32, CPU, &mut Generator::new(0)).is_ok());
        }
    }
    assert!(built > 0);
    Ok(())
}
