//! Options, printouts and names.

use anyhow::Result;
use candle_core::{DType, Module, ModuleT};
use candle_layers::*;

use crate::common::table::ELEMENTWISE;
use crate::common::*;
use crate::{CPU, activation};

#[test]
fn modules_print_as_in_pytorch() -> Result<()> {
    let leaky = LeakyReLU::new(LeakyReLUOptions::default().negative_slope(0.42).inplace(true))?;
    assert_eq!(leaky.to_string(), "LeakyReLU(negative_slope=0.42, inplace=true)");
    let hardtanh = Hardtanh::new(HardtanhOptions::default().min_val(-42.42).max_val(0.42))?;
    assert_eq!(hardtanh.to_string(), "Hardtanh(min_val=-42.42, max_val=0.42)");
    assert_eq!(RReLU::new(RReLUOptions::default().lower(0.1).upper(0.4))?.to_string(), "RReLU(lower=0.1, upper=0.4)");
    assert_eq!(SiLU::default().to_string(), "SiLU()");
    assert_eq!(Hardtanh::default().to_string(), "Hardtanh(min_val=-1, max_val=1)");
    assert_eq!(activation(r#""gelu_new""#).to_string(), "GELU(approximate=tanh)");
    assert_eq!(PReLU::default().to_string(), "PReLU(num_parameters=1)");
    assert_eq!(Threshold::new(ThresholdOptions::new(1.0, -1e-9))?.to_string(), "Threshold(threshold=1, value=-1e-9)");
    Ok(())
}

#[test]
fn options_are_checked_wherever_they_enter() -> Result<()> {
    let bad = HardtanhOptions::default().min_val(6.0).max_val(0.0);
    let phrases = ["min_val", "6", "max_val (0)"];
    assert_refused(Hardtanh::new(bad), &phrases);
    assert_refused(hardtanh(&random(2, 0), bad), &phrases);
    assert_refused(serde_json::from_str::<HardtanhOptions>(r#"{"min_val": 6, "max_val": 0}"#), &phrases);
    let mut module = Hardtanh::default();
    assert_refused(module.set_options(bad), &phrases);
    assert_eq!(module.options(), &HardtanhOptions::default());
    module.set_options(HardtanhOptions::default().max_val(0.5))?;
    assert_eq!(values(&module.forward(&vector(&[2.0], CPU, DType::F32))?), [0.5]);

    assert_refused(
        LeakyReLU::new(LeakyReLUOptions::default().negative_slope(f64::NAN)),
        &["LeakyReLU", "negative_slope", "NaN"],
    );
    assert_refused(rrelu(&random(2, 0), RReLUFuncOptions::default().lower(0.4).upper(0.1)), &["lower", "0.4", "0.1"]);
    assert_refused(Dropout::new(DropoutOptions::default().p(1.5)), &["p:", "1.5"]);
    assert_refused(PReLU::default().set_options(PReLUOptions::default().num_parameters(2)), &["num_parameters", "2"]);
    RReLU::new(RReLUOptions::default().lower(0.2).upper(0.2))?;
    Ok(())
}

#[test]
fn bad_json_names_the_field_and_the_value() {
    let cases: &[(&str, &[&str])] = &[
        (r#"{"type": "hardtanh", "min_val": 1, "max_val": 1}"#, &["min_val", "1"]),
        (r#"{"type": "hardtanh", "minval": 0}"#, &["minval", "unknown field", "min_val, max_val, inplace"]),
        (r#"{"type": "hardtanh", "min_val": 0, "min_val": -1}"#, &["duplicate", "min_val"]),
        (r#"{"type": "hardtanh", "min_val": "low"}"#, &["min_val", "low"]),
        (r#"{"type": "elu", "alpha": "nan"}"#, &["alpha", "NaN"]),
        (r#"{"type": "celu", "alpha": 0}"#, &["alpha", "0"]),
        (r#"{"type": "softplus", "beta": 0}"#, &["beta", "0"]),
        (r#"{"type": "softshrink", "lambd": -1}"#, &["lambd", "-1"]),
        (r#"{"type": "threshold", "value": 0}"#, &["threshold", "missing"]),
        (r#"{"type": "tanh", "inplace": true}"#, &["inplace", "there are none"]),
        (r#"{"type": "gelu", "approximate": "fast"}"#, &["approximate", "fast", "none, tanh"]),
        (r#"{"type": "gelu_new", "approximate": "none"}"#, &["approximate"]),
        (r#"{"type": "softmax", "dim": 0.5}"#, &["dim", "0.5"]),
        (r#"{"type": "prelu", "num_parameters": 1e12}"#, &["num_parameters", "at most"]),
        (r#"{"negative_slope": 1}"#, &["type", "missing"]),
        (r#""rleu""#, &["rleu", "relu", "gelu_new", "hardswish"]),
        ("7", &["a name", "7"]),
    ];
    for (json, phrases) in cases {
        assert_refused(serde_json::from_str::<Activation>(json), phrases);
    }
}

#[test]
fn whatever_is_read_round_trips() -> Result<()> {
    let others = [
        r#"{"type": "hardtanh", "min_val": "-inf", "max_val": 0.1}"#,
        r#""softmax""#,
        r#"{"type": "prelu", "init": 0.3}"#,
        r#""geglu""#,
    ];
    for json in ELEMENTWISE.iter().map(|row| row.json).chain(others) {
        assert_eq!(activation(&serde_json::to_string(&activation(json))?), activation(json));
    }
    let written = serde_json::to_string(&activation(others[0]))?;
    assert_eq!(written, r#"{"type":"hardtanh","min_val":"-inf","max_val":0.1,"inplace":false}"#);
    assert_ne!(activation(others[0]), activation(r#""hardtanh""#));
    Ok(())
}

#[test]
fn hugging_face_and_class_names_are_read_in_any_case() -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Config {
        hidden_act: Activation,
    }
    let tanh = "GELU(approximate=tanh)";
    let names = [
        ("gelu", "GELU(approximate=none)"),
        ("gelu_python", "GELU(approximate=none)"),
        ("gelu_new", tanh),
        ("GELU_fast", tanh),
        ("gelu_pytorch_tanh", tanh),
        ("quick_gelu", "QuickGELU()"),
        ("swish", "SiLU()"),
        ("SILU", "SiLU()"),
        ("relu2", "SquaredReLU()"),
        ("linear", "Identity()"),
        ("LeakyReLU", "LeakyReLU(negative_slope=0.01)"),
        ("torch.nn.LogSigmoid", "LogSigmoid()"),
        ("ReLU6", "ReLU6()"),
    ];
    for (name, printed) in names {
        let config: Config = serde_json::from_str(&format!(r#"{{"hidden_act": "{name}"}}"#))?;
        assert_eq!(config.hidden_act.to_string(), printed);
    }
    Ok(())
}

#[test]
fn candle_nn_activations_convert_to_the_same_function() -> Result<()> {
    use candle_nn::Activation::*;
    let x = (random((3, 8), 0) * 4.0)?;
    for stock in [
        Gelu,
        NewGelu,
        Relu,
        Relu2,
        Relu6,
        Silu,
        Sigmoid,
        HardSigmoid,
        Swiglu,
        Swish,
        Mish,
        HardSwish,
        Elu(0.5),
        LeakyRelu(0.2),
        GeluPytorchTanh,
    ] {
        check_close(&values(&Activation::from(stock).forward(&x)?), &values(&stock.forward(&x)?), 1e-5, 1e-5)?;
    }
    assert_refused(Activation::from(Elu(f64::NAN)).forward(&x), &["alpha", "NaN"]);
    Ok(())
}

#[test]
fn any_activation_can_gate() -> Result<()> {
    let (gate, up) = (random(9, 0), random(9, 1));
    for name in ["silu", "gelu", "gelu_new", "relu", "sigmoid", "mish"] {
        let layer: Activation = name.parse()?;
        assert_eq!(values(&layer.gated(&gate, &up)?), values(&(layer.forward_t(&gate, false)? * &up)?), "{name}");
    }
    Ok(())
}

#[test]
fn hugging_faces_rarer_activations_give_its_values() -> anyhow::Result<()> {
    let cases =
        [("gelu_10", [0.3457312, 10.0]), ("laplace", [0.2314211, 1.0]), ("sqrtsoftplus", [0.9869534, 3.4641025])];
    cases.iter().try_for_each(|(name, expected)| {
        let y = name.parse::<Activation>()?.forward(&vector(&[0.5, 12.0], CPU, DType::F64))?;
        check_close(&values(&y), expected, 0.0, 5e-8)
    })
}
