//! Draws each activation's value and slope for `docs/activations.md`.

mod common;

use anyhow::Result;
use candle_core::{Device, ModuleT, Tensor, Var};
use candle_layers::{Activation, Layer};
use common::plot::{self, Panel};
use serde_json::json;

/// The first output and its slope as one input varies. Any `others` are held beside it, along the last dimension.
fn panel(activation: serde_json::Value, others: &[f32], varies_first: bool) -> Result<Panel> {
    let activation: Activation = serde_json::from_value(activation)?;
    let reach = match activation.name().as_str() {
        "GELU10" => 12.0,
        "ReLU6" => 8.0,
        _ => 4.0,
    };
    let points: Vec<f32> = (-120..=120).map(|step| step as f32 * reach / 120.0).collect();
    let x = Var::from_slice(&points, (points.len(), 1), &Device::Cpu)?;
    let held = Tensor::new(others, &Device::Cpu)?.broadcast_left(points.len())?;
    let input = Tensor::cat(&if varies_first { [x.as_tensor(), &held] } else { [&held, x.as_tensor()] }, 1)?;
    let y = activation.forward_t(&input, false)?.narrow(1, 0, 1)?;
    let slope = y.backward()?.remove(&x).expect("x is a variable");

    let line = |name: &str, values: &Tensor| -> Result<_> {
        let pairs = points.iter().zip(values.flatten_all()?.to_vec1::<f32>()?);
        Ok((name.to_owned(), pairs.map(|(&x, y)| (x.into(), y.into())).collect()))
    };
    let is_tanh = activation.own_settings().contains("tanh");
    let title = activation.name() + if is_tanh { " (tanh)" } else { "" };
    Ok(Panel { title, axes: ["", ""], lines: vec![line("value", &y)?, line("slope", &slope)?] })
}

fn main() -> Result<()> {
    let elementwise = "relu relu6 relu2 leaky_relu rrelu prelu hardtanh hardsigmoid hardswish hardshrink softshrink elu \
        selu celu sigmoid logsigmoid softplus silu mish tanh tanhshrink softsign gelu gelu_new quick_gelu gelu_10 \
        laplace sqrtsoftplus xielu identity";
    let named = elementwise.split_whitespace().map(|name| json!(name));
    let all = named.chain([json!({"type": "threshold", "threshold": 1, "value": -1})]);
    let panels: Vec<Panel> = all.map(|activation| panel(activation, &[], true)).collect::<Result<_>>()?;
    plot::draw("docs/images/elementwise.svg", &panels, 4, (230, 190))?;

    let gated = ["glu", "swiglu", "geglu", "reglu"].map(|name| panel(json!(name), &[1.0], name != "glu"));
    let over_a_dimension = ["softmax", "softmin", "log_softmax"].map(|name| panel(json!(name), &[0.0], true));
    let panels: Vec<Panel> = gated.into_iter().chain(over_a_dimension).collect::<Result<_>>()?;
    plot::draw("docs/images/mixing.svg", &panels, 4, (230, 190))
}
